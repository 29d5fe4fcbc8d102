//! Gather, scatter and alltoall with each block going straight to the node that wants it.
//!
//! At step d a node sends to the one d ahead and receives from the one d behind, so no two send to the same
//! node at once. Its own blocks come last, while the fabric drains, unless the node stage copies those.

use std::ops::{Range, RangeInclusive};

use outboard_proto::{Collective, Extent, MESSAGE_BYTES};

use super::tables::{Blocks, reject_lengths};
use super::vector::{Chunks, Span};
use super::{Cursor, ScheduleContext, tag};
use crate::Side;
use crate::ids::{LocalRank, Node, Rank};
use crate::round::Round;

/// `cursor.step` counts distances, `cursor.item` the pairs of ranks, and `cursor.chunk` the pieces of their
/// block.
pub(super) fn run(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let direct = Direct::new(context);
    let distances = direct.distances();
    let distance = distances.start() + cursor.step;
    let (to, from) = (context.ahead(distance), context.behind(distance));
    let (outward, inward) = (direct.rank_pairs(context.node, to), direct.rank_pairs(from, context.node));
    let (pair, piece) = (cursor.item, cursor.chunk);

    let more_pieces = if to == context.node {
        !round.has_node_stage() && outward.pair(pair).is_some_and(|locals| direct.copy(round, locals, piece))
    } else {
        let tag = tag(pair, piece);
        let sends = outward.pair(pair).is_some_and(|locals| direct.send(round, to, locals, piece, tag));
        inward.pair(pair).is_some_and(|locals| direct.recv(round, from, locals, piece, tag)) || sends
    };

    if more_pieces {
        cursor.chunk += 1;
    } else if pair + 1 < outward.pairs().max(inward.pairs()) {
        (cursor.item, cursor.chunk) = (pair + 1, 0);
    } else {
        (cursor.step, cursor.item, cursor.chunk) = (cursor.step + 1, 0, 0);
        return distance < *distances.end();
    }
    true
}

/// The blocks from one node to another: one from each of `senders` to each of `receivers`, which are local
/// ranks.
struct RankPairs {
    senders: Range<u32>,
    receivers: Range<u32>,
}

impl RankPairs {
    fn pairs(&self) -> u64 {
        self.senders.len() as u64 * self.receivers.len() as u64
    }

    fn pair(&self, index: u64) -> Option<[LocalRank; 2]> {
        let receivers = self.receivers.len() as u64;
        (index < self.pairs()).then(|| {
            [
                self.senders.start + (index / receivers) as u32,
                self.receivers.start + (index % receivers) as u32,
            ]
            .map(LocalRank)
        })
    }
}

struct Direct<'a> {
    context: &'a ScheduleContext<'a>,
    blocks: Blocks,
    chunks: Chunks,
    /// Whether only the root receives, or only the root sends.
    gathers: bool,
    scatters: bool,
    /// Whether the two ends of a block give its length separately.
    checked: bool,
}

impl<'a> Direct<'a> {
    fn new(context: &'a ScheduleContext<'a>) -> Self {
        use Collective::*;
        let collective = context.signature.collective;
        Self {
            context,
            blocks: Blocks::new(context),
            chunks: Chunks(context.plan.chunk_bytes),
            gathers: matches!(collective, Gather | Gatherv),
            scatters: matches!(collective, Scatter | Scatterv),
            checked: collective.is_vector(),
        }
    }

    /// The distances at which this node has anything to do. A distance of `node_count` stands for its own
    /// blocks.
    fn distances(&self) -> RangeInclusive<u32> {
        let node_count = self.context.layout.node_count();
        match self.context.distance_from_root() {
            from_root @ 1.. if self.scatters => from_root..=from_root,
            from_root @ 1.. if self.gathers => node_count - from_root..=node_count - from_root,
            _ => 1..=node_count,
        }
    }

    fn rank_pairs(&self, from: Node, to: Node) -> RankPairs {
        let (layout, root) = (self.context.layout, self.context.root());
        let locals = |node: Node, only_root: bool| match only_root {
            false => 0..layout.node_ranks(node).len() as u32,
            true if layout.node_of(root) == node => layout.local_rank(root).0..layout.local_rank(root).0 + 1,
            true => 0..0,
        };
        RankPairs { senders: locals(from, self.scatters), receivers: locals(to, self.gathers) }
    }

    fn outgoing(&self, round: &Round<'_>, local: LocalRank, to_rank: Rank) -> Extent {
        match self.gathers {
            true => Extent { offset: 0, bytes: round.buffer_bytes(local, Side::Input) },
            false => self.blocks.outgoing(round, local, to_rank),
        }
    }

    fn incoming(&self, round: &Round<'_>, local: LocalRank, from_rank: Rank) -> Extent {
        match self.scatters {
            true => Extent { offset: 0, bytes: round.buffer_bytes(local, Side::Output) },
            false => self.blocks.incoming(round, local, from_rank),
        }
    }

    /// A piece of a block that crosses the fabric, and whether there are more. The first piece of a checked
    /// block fits a message, as [`Round::recv_checked`] needs.
    fn piece(&self, block: Extent, index: u64) -> Option<(Span, bool)> {
        let opening = block.bytes.min(self.chunks.0.min(MESSAGE_BYTES as u32).into());
        let span = match index {
            _ if !self.checked => self.chunks.get(block, index)?,
            0 => Span { offset: block.offset, bytes: opening as u32 },
            _ => {
                let rest = Extent { offset: block.offset + opening, bytes: block.bytes - opening };
                self.chunks.get(rest, index - 1).filter(|span| span.bytes != 0)?
            }
        };
        Some((span, span.offset - block.offset + u64::from(span.bytes) < block.bytes))
    }

    fn send(
        &self,
        round: &mut Round<'_>,
        to: Node,
        [sender, receiver]: [LocalRank; 2],
        index: u64,
        tag: u64,
    ) -> bool {
        let block = self.outgoing(round, sender, self.context.layout.node_ranks(to)[receiver.index()]);
        let Some((span, more)) = self.piece(block, index) else { return false };
        let value = round.fetch(sender, Side::Input, span.offset, span.bytes);
        if self.checked && index == 0 {
            round.send_checked(value, to, tag, block.bytes);
        } else {
            round.send(value, to, tag);
        }
        more
    }

    fn recv(
        &self,
        round: &mut Round<'_>,
        from: Node,
        [sender, receiver]: [LocalRank; 2],
        index: u64,
        tag: u64,
    ) -> bool {
        let ranks =
            [self.context.layout.node_ranks(from)[sender.index()], self.context.ranks()[receiver.index()]];
        let block = self.incoming(round, receiver, ranks[0]);
        let Some((span, more)) = self.piece(block, index) else { return false };
        let value = if self.checked && index == 0 {
            round.recv_checked(from, tag, span.bytes, block.bytes, ranks)
        } else {
            round.recv(from, tag, span.bytes)
        };
        round.store(value, receiver, span.offset);
        more
    }

    fn copy(&self, round: &mut Round<'_>, locals: [LocalRank; 2], index: u64) -> bool {
        let ranks = locals.map(|local| self.context.ranks()[local.index()]);
        let (from, to) =
            (self.outgoing(round, locals[0], ranks[1]), self.incoming(round, locals[1], ranks[0]));
        if from.bytes != to.bytes {
            reject_lengths(round, ranks, [from.bytes, to.bytes]);
            return false;
        }
        let Some(span) = self.chunks.get(from, index) else { return false };
        let (value, done) =
            (round.fetch(locals[0], Side::Input, span.offset, span.bytes), span.offset - from.offset);
        round.store(value, locals[1], to.offset + done);
        done + u64::from(span.bytes) < from.bytes
    }
}
