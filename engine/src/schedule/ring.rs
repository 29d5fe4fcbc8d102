//! Each vertex sends only to the next. The vertices of a group are adjacent, so a ring enters each group once.
//!
//! Every piece of data has an owner. Partial results start just after it and gather contributions all the way
//! round; finished data starts there and goes round once. A *lane* is one chunk for each owner, so it keeps every
//! link busy for one transfer at each stage. Several lanes go round together, to hide the reduction and the latency.

use outboard_proto::{Collective, Extent};

use super::tables::Blocks;
use super::tree::{self, Circle, Links};
use super::vector::{Span, Vector};
use super::{Cursor, MAX_KEPT, Shape, tag, wrap};
use crate::Side;
use crate::round::{Round, Value};

/// Broadcasts or reduces along a line that starts at the root, and finishes the root's group before it leaves it.
pub(super) fn chain(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vertices, root) = (shape.layout.vertices(), shape.root_vertex());
    let group = shape.layout.vertices_of(shape.layout.group_of(root));
    let near = Circle { first: group.start, size: group.len() as u32, leader: root };
    let all = Circle { first: 0, size: vertices, leader: group.start };
    let circle = |is_near: bool| if is_near { near } else { all };
    let position = circle(group.contains(&shape.vertex)).position(shape.vertex);
    let vertex_at = |position: u32| circle(position < near.size).member(position);

    let mut line = [Links::default()];
    line[0].parent = position.checked_sub(1).map(vertex_at);
    line[0].children.extend((position + 1 < vertices).then(|| vertex_at(position + 1)));
    tree::run(&line, shape, cursor, round)
}

/// Runs allreduce, reduce-scatter or allgather. `cursor.item` is the first lane under way.
pub(super) fn run(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let ring = Ring::new(shape, cursor);
    let stage = ring.first_stage + cursor.step;
    // Four lanes go as two and two, so that none is left to go alone.
    let together = match ring.lanes - cursor.item {
        4 => 2,
        left => left.min(MAX_KEPT as u64),
    };
    let lanes = cursor.item..cursor.item + together;

    for (lane, kept) in lanes.clone().zip(&mut cursor.kept) {
        if let Some(value) = kept.take() {
            round.send(value, shape.ahead(1), tag(stage.into(), lane));
        }
    }
    for (lane, kept) in lanes.zip(&mut cursor.kept) {
        *kept =
            ring.stage(round, stage, lane).filter(|_| stage < ring.last_stage).map(|value| round.keep(value));
    }

    cursor.step += 1;
    if stage == ring.last_stage {
        (cursor.item, cursor.step) = (cursor.item + together, 0);
    }
    cursor.item < ring.lanes
}

struct Ring<'a> {
    shape: &'a Shape<'a>,
    vector: Vector<'a>,
    /// Stages `0..vertices` reduce, and the stages from the last of those on hand out.
    first_stage: u32,
    last_stage: u32,
    lanes: u64,
    /// The lanes that each block takes. The i-th ranks of all vertices share theirs.
    lanes_per_block: u64,
}

impl<'a> Ring<'a> {
    fn new(shape: &'a Shape<'a>, cursor: &Cursor) -> Self {
        let (vector, vertices) = (Vector::new(shape), shape.layout.vertices());
        let (collective, at_owner) = (shape.signature.collective, vertices - 1);
        let (blocks, longest) = match collective {
            Collective::Allreduce => (1, vector.part(vector.whole, 0, vertices).bytes),
            _ => (shape.layout.most_locals(), cursor.longest.unwrap_or(shape.signature.bytes)),
        };
        let (first_stage, last_stage) = match collective {
            Collective::Allreduce => (0, 2 * at_owner),
            _ if collective.reduces() => (0, at_owner),
            _ => (at_owner, 2 * at_owner),
        };
        let lanes_per_block = vector.chunks.count(longest);
        Self {
            shape,
            vector,
            first_stage,
            last_stage,
            lanes: lanes_per_block * u64::from(blocks),
            lanes_per_block,
        }
    }

    /// Makes what this vertex has of a lane at a stage, if the owner has anything in that lane.
    fn stage(&self, round: &mut Round<'_>, stage: u32, lane: u64) -> Option<Value> {
        let Self { shape, vector, .. } = self;
        let vertices = shape.layout.vertices();
        let owner = shape.behind(wrap(stage + 1, vertices));
        let tag = tag(stage.into(), lane);
        let span = if shape.signature.collective == Collective::Allreduce {
            vector.chunks.get(vector.part(vector.whole, owner, vertices), lane)?
        } else {
            let (local, chunk) = (lane / self.lanes_per_block, lane % self.lanes_per_block);
            let rank = *shape.layout.ranks_of(owner).get(local as usize)?;
            let block = Blocks::new(shape).outgoing(round, 0, rank);
            if !shape.signature.collective.reduces() {
                let span = vector.chunks.get(Extent { offset: 0, ..block }, chunk)?;
                return Some(self.gather(round, rank, span, tag));
            }
            vector.chunks.get(block, chunk)?
        };

        if stage + 1 < vertices {
            return Some(self.reduce(round, stage, span, tag, None));
        }
        let result = if stage < vertices {
            self.reduce(round, stage, span, tag, vector.finish())
        } else {
            round.recv(shape.behind(1), tag, span.bytes)
        };
        vector.deliver(round, result, span);
        Some(result)
    }

    fn reduce(&self, round: &mut Round<'_>, stage: u32, span: Span, tag: u64, finish: Option<u32>) -> Value {
        let Self { shape, vector, .. } = self;
        // One rank's input starts its way as it is, which for `f16` and `bf16` is half as long as partial results.
        let sends_elements = |vertex: u32| shape.layout.ranks_of(vertex).len() == 1;
        if stage == 0 && finish.is_none() && sends_elements(shape.vertex) {
            return round.fetch(0, Side::Input, span.offset, span.bytes);
        }
        let (mut fold, previous) = (vector.fold_locals(round, span), shape.behind(1));
        match stage {
            0 => {}
            1 if sends_elements(previous) => fold.add(round, |round| round.recv(previous, tag, span.bytes)),
            _ => fold.add(round, |round| vector.recv_partial(round, previous, tag, span)),
        }
        fold.end(round, finish)
    }

    /// Gets a piece of the block of `rank`, and stores it for every local rank.
    fn gather(&self, round: &mut Round<'_>, rank: u32, span: Span, tag: u64) -> Value {
        let (shape, blocks) = (self.shape, Blocks::new(self.shape));
        let value = if shape.layout.vertex_of(rank) == shape.vertex {
            round.fetch(shape.layout.local_of(rank), Side::Input, span.offset, span.bytes)
        } else {
            round.recv(shape.behind(1), tag, span.bytes)
        };
        for local in 0..shape.locals() {
            round.store(value, local, blocks.incoming(round, local, rank).offset + span.offset);
        }
        value
    }
}
