//! The ring: each node sends only to the next. The nodes of a topology group are adjacent, so it enters each
//! group once.
//!
//! Every piece of data has an *owner*. The piece's partial results start at the node after the owner, and
//! collect a contribution at each node on their way round to the owner. Finished data starts at the owner and
//! goes round once.
//!
//! A *stripe* is one chunk for each owner, so at each stage a stripe has one transfer on every link. Several
//! stripes go round together, which hides the time of the reductions and the latency.

use outboard_proto::{Collective, Extent};

use super::tables::Blocks;
use super::tree::{self, RingRange, TreeLinks};
use super::vector::{ChunkedVector, Span};
use super::{Cursor, MAX_KEPT, ScheduleContext, tag, wrap};
use crate::Side;
use crate::ids::{LocalRank, Node, Rank};
use crate::round::{Round, Value};

/// Broadcasts or reduces along a line that starts at the root, and finishes the root's group before it leaves
/// it.
pub(super) fn chain(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (node_count, root) = (context.layout.node_count(), context.root_node().0);
    let group = context.layout.nodes_of(context.layout.group_of(root));
    let near = RingRange { first: group.start, size: group.len() as u32, leader: root };
    let all = RingRange { first: 0, size: node_count, leader: group.start };
    let range = |is_near: bool| if is_near { near } else { all };
    let position = range(group.contains(&context.node.0)).position(context.node.0);
    let node_at = |position: u32| Node(range(position < near.size).member(position));

    let mut line = [TreeLinks::default()];
    line[0].parent = position.checked_sub(1).map(node_at);
    line[0].children.extend((position + 1 < node_count).then(|| node_at(position + 1)));
    tree::run(&line, context, cursor, round)
}

/// Runs allreduce, reduce-scatter or allgather. `cursor.item` is the first stripe under way.
pub(super) fn run(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let ring = Ring::new(context, cursor);
    let stage = ring.first_stage + cursor.step;
    // Four stripes go as two and two, so that none is left to go alone.
    let together = match ring.stripes - cursor.item {
        4 => 2,
        left => left.min(MAX_KEPT as u64),
    };
    let stripes = cursor.item..cursor.item + together;

    for (stripe, kept) in stripes.clone().zip(&mut cursor.kept) {
        if let Some(value) = kept.take() {
            round.send(value, context.ahead(1), tag(stage.into(), stripe));
        }
    }
    for (stripe, kept) in stripes.zip(&mut cursor.kept) {
        *kept = ring
            .stage(round, stage, stripe)
            .filter(|_| stage < ring.last_stage)
            .map(|value| round.keep(value, &[context.ahead(1)]));
    }

    cursor.step += 1;
    if stage == ring.last_stage {
        (cursor.item, cursor.step) = (cursor.item + together, 0);
    }
    cursor.item < ring.stripes
}

struct Ring<'a> {
    context: &'a ScheduleContext<'a>,
    vector: ChunkedVector<'a>,
    /// Stages `0..node_count` reduce. The last of them is at the owner, and the stages after it distribute
    /// the result.
    first_stage: u32,
    last_stage: u32,
    stripes: u64,
    /// The stripes that each block takes. The blocks of the i-th ranks of all nodes travel in the same
    /// stripes.
    stripes_per_block: u64,
}

impl<'a> Ring<'a> {
    fn new(context: &'a ScheduleContext<'a>, cursor: &Cursor) -> Self {
        let (vector, node_count) = (ChunkedVector::new(context), context.layout.node_count());
        let (collective, at_owner) = (context.signature.collective, node_count - 1);
        let (blocks, longest) = match collective {
            Collective::Allreduce => (1, vector.part(vector.whole, 0, node_count).bytes),
            _ => (context.layout.max_local_count(), cursor.longest.unwrap_or(context.signature.bytes)),
        };
        let (first_stage, last_stage) = match collective {
            Collective::Allreduce => (0, 2 * at_owner),
            _ if collective.reduces() => (0, at_owner),
            _ => (at_owner, 2 * at_owner),
        };
        let stripes_per_block = vector.chunks.count(longest);
        Self {
            context,
            vector,
            first_stage,
            last_stage,
            stripes: stripes_per_block * u64::from(blocks),
            stripes_per_block,
        }
    }

    /// Writes the steps for the chunk of `stripe` that is on this node at `stage`, and returns its value. It
    /// is `None` if that chunk's owner has no data in the stripe.
    fn stage(&self, round: &mut Round<'_>, stage: u32, stripe: u64) -> Option<Value> {
        let Self { context, vector, .. } = self;
        let node_count = context.layout.node_count();
        let owner = context.behind(wrap(stage + 1, node_count));
        let tag = tag(stage.into(), stripe);
        let span = if context.signature.collective == Collective::Allreduce {
            vector.chunks.get(vector.part(vector.whole, owner.0, node_count), stripe)?
        } else {
            let (local, chunk) = (stripe / self.stripes_per_block, stripe % self.stripes_per_block);
            let rank = *context.layout.node_ranks(owner).get(local as usize)?;
            let block = Blocks::new(context).outgoing(round, LocalRank::FIRST, rank);
            if !context.signature.collective.reduces() {
                let span = vector.chunks.get(Extent { offset: 0, ..block }, chunk)?;
                return Some(self.gather(round, rank, span, tag));
            }
            vector.chunks.get(block, chunk)?
        };

        if stage + 1 < node_count {
            return Some(self.reduce(round, stage, span, tag, None));
        }
        let result = if stage < node_count {
            self.reduce(round, stage, span, tag, vector.finish())
        } else {
            round.recv(context.behind(1), tag, span.bytes)
        };
        vector.deliver(round, result, span);
        Some(result)
    }

    fn reduce(&self, round: &mut Round<'_>, stage: u32, span: Span, tag: u64, finish: Option<u32>) -> Value {
        let Self { context, vector, .. } = self;
        // A node with one rank sends that rank's input as it is. For `f16` and `bf16`, partial results are
        // twice as long.
        let sends_elements = |node: Node| context.layout.node_ranks(node).len() == 1;
        if stage == 0 && finish.is_none() && sends_elements(context.node) {
            return round.fetch(LocalRank::FIRST, Side::Input, span.offset, span.bytes);
        }
        let (mut fold, previous) = (vector.fold_locals(round, span), context.behind(1));
        match stage {
            0 => {}
            1 if sends_elements(previous) => fold.add(round, |round| round.recv(previous, tag, span.bytes)),
            _ => fold.add(round, |round| vector.recv_partial(round, previous, tag, span)),
        }
        fold.end(round, finish)
    }

    /// Gets a piece of the block of `rank`, and stores it for every local rank.
    fn gather(&self, round: &mut Round<'_>, rank: Rank, span: Span, tag: u64) -> Value {
        let (context, blocks) = (self.context, Blocks::new(self.context));
        let value = if context.layout.node_of(rank) == context.node {
            round.fetch(context.layout.local_rank(rank), Side::Input, span.offset, span.bytes)
        } else {
            round.recv(context.behind(1), tag, span.bytes)
        };
        for local in context.locals() {
            round.store(value, local, blocks.incoming(round, local, rank).offset + span.offset);
        }
        value
    }
}
