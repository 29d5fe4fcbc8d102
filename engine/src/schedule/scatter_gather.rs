//! Splits the vector among the vertices and then gathers it on all of them, in log n steps each way.

use arrayvec::ArrayVec;
use outboard_proto::{Extent, MAX_RANKS};

use super::knomial::Knomial;
use super::recursive_doubling::Hypercube;
use super::tree::{Circle, Links};
use super::vector::{Chunks, Span, Vector};
use super::{Cursor, Shape, tag, wrap};
use crate::round::{Round, Value};

/// A broadcast is not scattered in smaller pieces.
const MIN_PIECE_BYTES: u64 = 1024;

/// The root deals pieces to the other vertices in turn, and each hands its piece to the rest along a binomial tree.
/// So the root sends the vector once, and every other vertex sends less than that.
pub(super) fn bcast(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vector, root) = (Vector::new(shape), shape.root_vertex());
    let (vertices, others) = (shape.layout.vertices(), shape.layout.vertices() - 1);
    let share = vector.whole.bytes.div_ceil(others.into()).max(MIN_PIECE_BYTES);
    let pieces = Chunks(share.min(vector.chunks.0.into()) as u32);
    let Some(span) = pieces.get(vector.whole, cursor.chunk) else { return false };

    let circle = Circle { first: 0, size: others, leader: (cursor.chunk % u64::from(others)) as u32 };
    let vertex_of = |other: u32| wrap(root + 1 + other, vertices);
    let (mut links, tag) = (Links::default(), tag(0, cursor.chunk));
    let value = if shape.vertex == root {
        links.children.push(vertex_of(circle.leader));
        vector.fetch_root(round, span)
    } else {
        links.add(&Knomial(2), circle, shape.behind(root) - 1, vertex_of);
        round.recv(links.parent.unwrap_or(root), tag, span.bytes)
    };
    links.send_down(round, value, tag);
    vector.deliver(round, value, span);
    cursor.next_chunk(pieces.count(vector.whole.bytes))
}

/// Rabenseifner's recursive halving and doubling, on two chunks at a time. Whichever vertex ends up with an element,
/// its contributions are combined in the same order, so the size of a chunk does not change the result.
pub(super) fn allreduce(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vector, cube) = (&Vector::new(shape), Hypercube::new(shape));
    let stretches = Chunks(vector.chunks.0.saturating_mul(2));
    let Some(stretch) = stretches.get(vector.whole, cursor.chunk) else { return false };
    let spans = halves(vector, stretch);
    let tags = [0, 1].map(|half| tag(half, cursor.chunk));

    let contributions = [0, 1].map(|half| {
        let fold = vector.fold_locals(round, spans[half]);
        let value = cube.contribution(vector, round, fold, spans[half], tags[half]);
        cube.host().inspect(|&host| round.send(value, host, tags[half]));
        value
    });
    let results = match cube.host() {
        Some(host) => [0, 1].map(|half| round.recv(host, tags[half], spans[half].bytes)),
        None => exchange(shape, vector, round, contributions, spans, tags),
    };
    for half in [0, 1] {
        cube.guest().inspect(|&guest| round.send(results[half], guest, tags[half]));
        vector.deliver(round, results[half], spans[half]);
    }
    cursor.next_chunk(stretches.count(vector.whole.bytes))
}

fn halves(vector: &Vector<'_>, span: Span) -> [Span; 2] {
    let extent = Extent { offset: span.offset, bytes: span.bytes.into() };
    [0, 1]
        .map(|half| vector.part(extent, half, 2))
        .map(|half| Span { offset: half.offset, bytes: half.bytes as u32 })
}

/// Turns the hypercube's contributions to two halves into their results.
fn exchange(
    shape: &Shape<'_>,
    vector: &Vector<'_>,
    round: &mut Round<'_>,
    mut values: [Value; 2],
    mut spans: [Span; 2],
    [halving, doubling]: [u64; 2],
) -> [Value; 2] {
    let cube = Hypercube::new(shape);
    // The lower vertex of a pair keeps the first half.
    let ours = |dimension: u32| usize::from(shape.vertex > cube.partner(dimension));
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
