//! Splits the vector among the nodes and then gathers it on all of them, in log n steps each way.

use arrayvec::ArrayVec;
use outboard_proto::{Extent, MAX_RANKS};

use super::knomial::Knomial;
use super::recursive_doubling::Hypercube;
use super::tree::{RingRange, TreeLinks};
use super::vector::{ChunkedVector, Chunks, Span};
use super::{Cursor, ScheduleContext, tag, wrap};
use crate::ids::Node;
use crate::round::{Round, Value};

/// A broadcast is not scattered in smaller pieces.
const MIN_PIECE_BYTES: u64 = 1024;

/// The root deals pieces to the other nodes in turn, and each hands its piece to the rest along a binomial
/// tree. So the root sends the vector once, and every other node sends less than that.
pub(super) fn bcast(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vector, root) = (ChunkedVector::new(context), context.root_node());
    let (node_count, others) = (context.layout.node_count(), context.layout.node_count() - 1);
    let share = vector.whole.bytes.div_ceil(others.into()).max(MIN_PIECE_BYTES);
    let pieces = Chunks(share.min(vector.chunks.0.into()) as u32);
    let Some(span) = pieces.get(vector.whole, cursor.chunk) else { return false };

    let receivers = RingRange { first: 0, size: others, leader: (cursor.chunk % u64::from(others)) as u32 };
    let node_of = |other: u32| Node(wrap(root.0 + 1 + other, node_count));
    let (mut links, tag) = (TreeLinks::default(), tag(0, cursor.chunk));
    let value = if context.node == root {
        links.children.push(node_of(receivers.leader));
        vector.fetch_root(round, span)
    } else {
        links.add(&Knomial(2), receivers, context.distance_from_root() - 1, node_of);
        round.recv(links.parent.unwrap_or(root), tag, span.bytes)
    };
    links.send_down(round, value, tag);
    vector.deliver(round, value, span);
    cursor.next_chunk(pieces.count(vector.whole.bytes))
}

/// Rabenseifner's recursive halving and doubling, on two chunks at a time. Whichever node ends up with an
/// element, its contributions are combined in the same order, so the size of a chunk does not change the
/// result.
pub(super) fn allreduce(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vector, cube) = (&ChunkedVector::new(context), Hypercube::new(context));
    let chunk_pairs = Chunks(vector.chunks.0.saturating_mul(2));
    let Some(chunk_pair) = chunk_pairs.get(vector.whole, cursor.chunk) else { return false };
    let spans = halves(vector, chunk_pair);
    let tags = [0, 1].map(|half| tag(half, cursor.chunk));

    let contributions = [0, 1].map(|half| {
        let fold = vector.fold_locals(round, spans[half]);
        let value = cube.contribution(vector, round, fold, spans[half], tags[half]);
        cube.proxy().inspect(|&proxy| round.send(value, proxy, tags[half]));
        value
    });
    let results = match cube.proxy() {
        Some(proxy) => [0, 1].map(|half| round.recv(proxy, tags[half], spans[half].bytes)),
        None => exchange(context, vector, round, contributions, spans, tags),
    };
    for half in [0, 1] {
        cube.extra().inspect(|&extra| round.send(results[half], extra, tags[half]));
        vector.deliver(round, results[half], spans[half]);
    }
    cursor.next_chunk(chunk_pairs.count(vector.whole.bytes))
}

fn halves(vector: &ChunkedVector<'_>, span: Span) -> [Span; 2] {
    let extent = Extent { offset: span.offset, bytes: span.bytes.into() };
    [0, 1]
        .map(|half| vector.part(extent, half, 2))
        .map(|half| Span { offset: half.offset, bytes: half.bytes as u32 })
}

/// Takes this node's contributions to two halves through recursive halving and doubling, and returns their
/// results.
fn exchange(
    context: &ScheduleContext<'_>,
    vector: &ChunkedVector<'_>,
    round: &mut Round<'_>,
    mut values: [Value; 2],
    mut spans: [Span; 2],
    [halving, doubling]: [u64; 2],
) -> [Value; 2] {
    let cube = Hypercube::new(context);
    // The lower node of a pair keeps the first half.
    let ours = |dimension: u32| usize::from(context.node > cube.partner(dimension));
    let mut given: ArrayVec<u32, { MAX_RANKS.ilog2() as usize }> = ArrayVec::new();
    let mut value = values[0];
    for dimension in 0..cube.dimensions {
        let (partner, ours) = (cube.partner(dimension), ours(dimension));
        if dimension > 0 {
            let [first, second] = spans.map(|span| vector.partial_bytes(span.bytes));
            values = [value.slice(0, first), value.slice(first, second)];
        }
        round.send(values[1 - ours], partner, halving);
        let theirs = vector.recv_partial(round, partner, halving, spans[ours]);
        value = cube.combine(vector, round, dimension, [values[ours], theirs]);
        given.push(spans[1 - ours].bytes);
        spans = halves(vector, spans[ours]);
    }
    for dimension in (0..cube.dimensions).rev() {
        round.send(value, cube.partner(dimension), doubling);
        values = [round.recv(cube.partner(dimension), doubling, given[dimension as usize]); 2];
        values[ours(dimension)] = value;
        if dimension > 0 {
            value = round.join(&values);
        }
    }
    values
}
