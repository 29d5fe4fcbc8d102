//! Schedules: pure functions from a signature, a node and a layout to rounds of steps.
//!
//! Each algorithm is a function that writes one round at a time, and keeps its position in a `Cursor`. The
//! `round` module has the steps that it can use. [`plan`] chooses the algorithm, and `next_round` calls it.
//! `docs/extending.md` shows how to add one.
//!
//! Every schedule is free of deadlock for one reason. All nodes write the transfers of an operation in one
//! common order, and the earliest transfer that is not done never needs more than the reserved slots at
//! either end.

mod binomial_blocks;
mod bruck;
mod choice;
mod direct;
mod double_tree;
mod knomial;
mod packet;
mod radix;
mod recursive_doubling;
mod relay;
mod ring;
mod scan;
mod scatter_gather;
mod single;
mod tables;
mod tree;
mod vector;

pub use choice::{MIN_CHUNK_BYTES, Plan, algorithms, has_radix, plan};
use outboard_kernels::MAX_INPUTS;
use outboard_proto::{Algorithm, Collective, Misuse, Signature};

use crate::ids::{LocalRank, Node, Rank};
use crate::round::{Round, Value};
use crate::{Layout, RESERVED_SLOTS};

/// The most values that a schedule keeps from round to round. The reserved slots must hold those, the inputs
/// of one reduction, and its result.
const MAX_KEPT: usize = 3;
const _: () = assert!(MAX_KEPT + MAX_INPUTS < RESERVED_SLOTS as usize);

/// Checks that a team of `ranks` can run `signature`.
#[inline]
pub fn validate(signature: &Signature, ranks: u32) -> Result<(), Misuse> {
    let Signature { collective, algorithm, .. } = *signature;
    signature.validate(ranks)?;
    if algorithm == Algorithm::Auto || algorithms(collective).contains(&algorithm) {
        Ok(())
    } else {
        Err(Misuse::Algorithm { collective, algorithm })
    }
}

/// All that a schedule depends on.
pub(crate) struct ScheduleContext<'a> {
    pub signature: &'a Signature,
    pub layout: &'a Layout,
    pub node: Node,
    pub plan: Plan,
}

impl ScheduleContext<'_> {
    /// The ranks of this node, indexed by [`LocalRank`].
    #[inline]
    fn ranks(&self) -> &[Rank] {
        self.layout.node_ranks(self.node)
    }

    #[inline]
    fn local_count(&self) -> u32 {
        self.ranks().len() as u32
    }

    #[inline]
    fn locals(&self) -> impl Iterator<Item = LocalRank> + use<> {
        LocalRank::range(0..self.local_count())
    }

    #[inline]
    fn root(&self) -> Rank {
        Rank(self.signature.root)
    }

    #[inline]
    fn root_node(&self) -> Node {
        self.layout.node_of(self.root())
    }

    /// The root's local rank, if the root is on this node.
    #[inline]
    fn root_local(&self) -> Option<LocalRank> {
        (self.root_node() == self.node).then(|| self.layout.local_rank(self.root()))
    }

    /// The node `distance` places after this one, with the nodes taken as a ring. `distance` is at most their
    /// number.
    #[inline]
    fn ahead(&self, distance: u32) -> Node {
        Node(wrap(self.node.0 + distance, self.layout.node_count()))
    }

    /// The node `distance` places before this one in that ring.
    #[inline]
    fn behind(&self, distance: u32) -> Node {
        self.ahead(self.layout.node_count() - distance)
    }

    /// How many places this node is after the root's node in that ring.
    #[inline]
    fn distance_from_root(&self) -> u32 {
        let node_count = self.layout.node_count();
        wrap(self.node.0 + node_count - self.root_node().0, node_count)
    }
}

/// `position % size`, without a division, for a position below `2 * size`.
#[inline]
fn wrap(position: u32, size: u32) -> u32 {
    if position >= size { position - size } else { position }
}

/// The tag of a transfer, from two counters of the algorithm's choice. `item` must be below 2^36. Tags repeat
/// only after 2^27 pieces of one item, and far fewer are ever in flight.
#[inline]
fn tag(item: u64, piece: u64) -> u64 {
    (piece << 36 ^ item) & !SETUP_TAG
}

/// Marks the transfers that carry lengths instead of data.
const SETUP_TAG: u64 = 1 << 63;

/// How far a schedule has come. Its size is fixed, and it starts at its default.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    /// The counters of up to three nested loops, to which each algorithm gives its own meaning.
    item: u64,
    step: u32,
    chunk: u64,
    /// The values that the last round has kept for this one.
    kept: [Option<Value>; MAX_KEPT],
    /// The longest block of a `v` collective, once its tables are read and checked.
    longest: Option<u64>,
}

impl Cursor {
    /// Moves on to the next of `chunks`, or back to the first. Says whether there was a next.
    #[inline]
    fn next_chunk(&mut self, chunks: u64) -> bool {
        self.chunk = if self.chunk + 1 < chunks { self.chunk + 1 } else { 0 };
        self.chunk != 0
    }
}

/// Writes the next round, and says whether there are more.
#[inline]
pub(crate) fn next_round(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    use {Algorithm::*, Collective::*};
    let (collective, alone) = (context.signature.collective, context.layout.node_count() == 1);
    if alone && round.has_node_stage() {
        return false;
    } else if collective.is_vector() && cursor.longest.is_none() {
        return tables::read(context, cursor, round);
    }
    match (collective, context.plan.algorithm) {
        (Barrier | Allreduce | Bcast | Reduce | FanIn | FanOut, _) if alone => {
            single::run(context, cursor, round)
        }

        (Scan | Exscan, RecursiveDoubling) if !alone => scan::by_doubling(context, cursor, round),
        (Scan | Exscan, _) => scan::along_ranks(context, cursor, round),

        (Allgather | Allgatherv, Bruck) if !alone => bruck::allgather(context, cursor, round),
        // Bruck's algorithm would send nothing for empty blocks, so the nodes would not wait for each other.
        (Alltoall, Bruck) if !alone && context.signature.bytes == 0 => {
            recursive_doubling::run(context, cursor, round)
        }
        (Alltoall, Bruck) if !alone => bruck::alltoall(context, cursor, round),
        (Alltoallv, Bruck) if !alone => relay::alltoallv(context, cursor, round),
        (Gather | Gatherv, Binomial) if !alone => binomial_blocks::gather(context, cursor, round),
        (Scatter | Scatterv, Binomial) if !alone => binomial_blocks::scatter(context, cursor, round),
        (Alltoall | Alltoallv | Gather | Gatherv | Scatter | Scatterv, _) => {
            direct::run(context, cursor, round)
        }

        (_, RecursiveDoubling) if !alone => recursive_doubling::run(context, cursor, round),
        (_, Knomial | Binomial) => knomial::run(context, cursor, round),
        (_, Radix) => radix::run(context, cursor, round),
        (_, DoubleTree) => double_tree::run(context, cursor, round),
        (Bcast, ScatterGather) => scatter_gather::bcast(context, cursor, round),
        (_, ScatterGather) => scatter_gather::allreduce(context, cursor, round),
        (Bcast | Reduce, _) => ring::chain(context, cursor, round),
        _ => ring::run(context, cursor, round),
    }
}
