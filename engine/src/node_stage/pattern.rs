//! Divides a collective between the ranks of a node and their agent.

use outboard_proto::{Algorithm, Collective, Extent, INLINE_BYTES, Signature};

use super::{StageLimits, partial_length};
use crate::{Layout, LocalRank, Node, Rank, schedule};

/// Each rank of a scan folds all the inputs up to its own, so the node's work grows with the square of its ranks.
const MAX_SCAN_RANKS: u32 = 4;

/// One rank's call, after the library has checked it.
#[derive(Clone, Copy, Debug)]
pub struct RankCall<'a> {
    /// What to run.
    pub signature: Signature,
    /// The rank that calls.
    pub rank: Rank,
    /// The length of its input.
    pub input_bytes: u64,
    /// The length of its output.
    pub output_bytes: u64,
    /// The blocks of a `v` collective, as a descriptor has them.
    pub table: &'a [Extent],
    /// Whether the input and the output share memory.
    pub in_place: bool,
}

/// What a descriptor names as one of a rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AgentSide {
    /// The rank's own buffer.
    Own,
    /// Nothing but the buffer's length.
    OnHost,
    /// This many bytes of [`Area::Combined`](super::Area::Combined) for the input, or of
    /// [`Area::Result`](super::Area::Result) for the output.
    Scratch(u64),
}

/// What the ranks of a node do of one collective. It depends only on the signature and the layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Each rank pulls its blocks from the node's inputs, and folds them if the collective reduces. The agent moves the
    /// blocks that enter or leave the node.
    Pull,
    /// The ranks share the chunks of an allreduce or a reduce on a team's only node.
    Fold,
    /// The ranks share the chunks of the node's partial results, which the carrier gives to the agent.
    Combine,
    /// The agent stores the result once, and the ranks copy it out.
    CopyOut,
}

/// Whether `rank` needs nothing from any other rank to finish its part.
pub fn sends_only(signature: &Signature, rank: Rank) -> bool {
    use Collective::*;
    match signature.collective {
        Bcast | Scatter | Scatterv => rank.0 == signature.root,
        Reduce | Gather | Gatherv => rank.0 != signature.root,
        _ => false,
    }
}

impl Pattern {
    /// The pattern of a valid signature on `node`, or `None` if the agent always does all of the collective.
    pub fn of(signature: &Signature, layout: &Layout, node: Node) -> Option<Self> {
        use Collective::*;
        let collective = signature.collective;
        let (local_count, is_alone) = (layout.node_ranks(node).len() as u32, layout.node_count() == 1);
        let has_length = !matches!(collective, Alltoallv | Gatherv | Scatterv);
        // Narrow partial sums are rounded after each call of a kernel, so their bits depend on who folds.
        if local_count < 2 || signature.narrow || (has_length && signature.bytes <= INLINE_BYTES as u64) {
            return None;
        }
        let has_root = || layout.node_of(Rank(signature.root)) == node;
        let is_direct = || is_alone || schedule::plan(signature, layout).algorithm == Algorithm::Direct;
        match collective {
            Allreduce | Reduce if is_alone => Some(Self::Fold),
            Scan | Exscan => (is_alone && local_count <= MAX_SCAN_RANKS).then_some(Self::Pull),
            ReduceScatter | ReduceScatterv | Allgather | Allgatherv if is_alone => Some(Self::Pull),
            Allreduce | Reduce | ReduceScatter | ReduceScatterv => Some(Self::Combine),
            Bcast if has_root() => Some(Self::Pull),
            Bcast | Allgather | Allgatherv => Some(Self::CopyOut),
            Alltoall | Alltoallv => is_direct().then_some(Self::Pull),
            Gather | Gatherv | Scatter | Scatterv => (has_root() && is_direct()).then_some(Self::Pull),
            _ => None,
        }
    }

    /// Whether `call` stays within the scratch that a collective may use. A rank cannot know the other ranks' lengths in
    /// an alltoallv, a gatherv or a scatterv, so there this is true of its own part only.
    pub fn fits(self, call: &RankCall<'_>, layout: &Layout, limits: StageLimits) -> bool {
        let signature = &call.signature;
        let most = match (self, signature.collective) {
            (Self::Fold | Self::Combine, _) => partial_length(signature, call.input_bytes),
            (Self::CopyOut, _) => call.result_bytes(layout),
            (Self::Pull, Collective::Scatter) => signature.bytes * u64::from(layout.ranks()),
            (Self::Pull, Collective::Bcast | Collective::Allgatherv) => signature.bytes,
            (Self::Pull, _) => call.input_bytes,
        };
        most <= limits.area_bytes
    }

    /// What the descriptor of `call` names as its input and its output.
    pub fn agent_sides(self, call: &RankCall<'_>, layout: &Layout, is_carrier: bool) -> [AgentSide; 2] {
        use AgentSide::*;
        use Collective::*;
        let carried = |bytes: u64| if is_carrier { Scratch(bytes) } else { OnHost };
        let combined = carried(partial_length(&call.signature, call.input_bytes));
        let at_root = if call.rank.0 == call.signature.root { Own } else { OnHost };
        match (self, call.signature.collective) {
            _ if layout.node_count() == 1 => [OnHost; 2],
            (Self::Combine, Allreduce) => [combined, carried(call.output_bytes)],
            (Self::Combine, _) => [combined, Own],
            (Self::CopyOut, _) => [Own, carried(call.result_bytes(layout))],
            (_, Bcast | Scatter | Scatterv) => [at_root, OnHost],
            (_, Gather | Gatherv) => [OnHost, at_root],
            _ => [Own; 2],
        }
    }

    /// How many bytes of `call` the agent fetches and stores on the ranks' route.
    pub fn link_bytes(self, call: &RankCall<'_>, layout: &Layout, is_carrier: bool) -> u64 {
        let ranks = layout.node_ranks(layout.node_of(call.rank));
        let leaves_blocks_out = self == Self::Pull && call.signature.collective != Collective::Bcast;
        let local = ranks.iter().filter(|_| leaves_blocks_out);
        let sent: u64 = local.clone().map(|&rank| call.outgoing(rank).bytes).sum();
        let received: u64 = local.filter_map(|&rank| call.incoming(rank)).map(|block| block.bytes).sum();
        let own = [call.input_bytes.saturating_sub(sent), call.output_bytes.saturating_sub(received)];
        let crossing = |(side, own): (AgentSide, u64)| match side {
            AgentSide::Own => own,
            AgentSide::OnHost => 0,
            AgentSide::Scratch(bytes) => bytes,
        };
        self.agent_sides(call, layout, is_carrier).into_iter().zip(own).map(crossing).sum()
    }

    /// Whether every rank copies its output out of [`Area::Result`](super::Area::Result).
    pub(super) fn copies_out(self, collective: Collective) -> bool {
        self == Self::CopyOut || (self == Self::Combine && collective == Collective::Allreduce)
    }
}

impl RankCall<'_> {
    /// The block of `rank` in a buffer that has one for each rank. `first` is where the table describes that buffer.
    fn block(&self, first: usize, Rank(rank): Rank) -> Extent {
        let bytes = self.signature.bytes;
        match self.signature.collective.is_vector() {
            true => self.table[first + rank as usize],
            false => Extent { offset: bytes * u64::from(rank), bytes },
        }
    }

    /// The part of this rank's input that `reader` needs.
    pub(super) fn outgoing(&self, reader: Rank) -> Extent {
        use Collective::*;
        let (whole, root) = (Extent { offset: 0, bytes: self.input_bytes }, Rank(self.signature.root));
        match self.signature.collective {
            Scatter | Scatterv if self.rank != root => Extent::default(),
            Gather | Gatherv if reader != root => Extent::default(),
            Scan if reader < self.rank => Extent::default(),
            Exscan if reader <= self.rank => Extent::default(),
            Scatter | Scatterv | Alltoall | Alltoallv | ReduceScatter | ReduceScatterv => {
                self.block(0, reader)
            }
            _ => whole,
        }
    }

    /// The part of this rank's output that is a copy of a block of `sender`, if it gets one.
    pub(super) fn incoming(&self, sender: Rank) -> Option<Extent> {
        use Collective::*;
        let (whole, root) = (Extent { offset: 0, bytes: self.output_bytes }, Rank(self.signature.root));
        match self.signature.collective {
            Bcast => (sender == root && self.rank != root).then_some(whole),
            Scatter | Scatterv => (sender == root).then_some(whole),
            Gather | Gatherv => (self.rank == root).then(|| self.block(0, sender)),
            Allgather | Allgatherv | Alltoall => Some(self.block(0, sender)),
            Alltoallv => Some(self.block(self.table.len() / 2, sender)),
            _ => None,
        }
    }

    /// The length of a result in which the blocks lie end to end.
    fn result_bytes(&self, layout: &Layout) -> u64 {
        match self.signature.collective {
            Collective::Allgather => self.signature.bytes * u64::from(layout.ranks()),
            _ => self.signature.bytes,
        }
    }

    /// The blocks of an allgatherv as they lie in [`Area::Result`](super::Area::Result), which is end to end.
    pub fn packed_table(&self) -> Vec<Extent> {
        let packed = self.table.iter().scan(0, |end, block| {
            let offset = std::mem::replace(end, *end + block.bytes);
            Some(Extent { offset, bytes: block.bytes })
        });
        packed.collect()
    }

    pub(super) fn local(&self, layout: &Layout) -> LocalRank {
        layout.local_rank(self.rank)
    }
}
