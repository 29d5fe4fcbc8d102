//! Scan and exscan. Contributions are combined in rank order, however the ranks are placed.

use std::ops::Range;

use outboard_proto::{Collective, Op};

use super::bruck::distances;
use super::vector::{Fold, Span, Vector};
use super::{Cursor, Shape, tag};
use crate::Side;
use crate::round::{Round, Value};

/// Passes each chunk's prefix from rank to rank, so that it crosses the fabric wherever the next rank is elsewhere.
pub(super) fn along_ranks(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vector, layout) = (&Vector::new(shape), shape.layout);
    let Some(span) = vector.chunks.get(vector.whole, cursor.chunk) else { return false };
    let scan = Scan::new(shape, vector, span);
    let mut first = 0;
    for ranks in shape.ranks().chunk_by(|rank, next| rank + 1 == *next) {
        let (locals, end) = (first..first + ranks.len() as u32, ranks[0] + ranks.len() as u32);
        first = locals.end;
        let prefix = ranks[0].checked_sub(1).map(|before| {
            vector.recv_partial(round, layout.vertex_of(before), tag(ranks[0].into(), cursor.chunk), span)
        });
        if let Some(prefix) = scan.through(round, prefix, locals, None).filter(|_| end < layout.ranks()) {
            round.send(prefix, layout.vertex_of(end), tag(end.into(), cursor.chunk));
        }
    }
    cursor.next_chunk(vector.chunks.count(vector.whole.bytes))
}

/// Hillis and Steele's scan over the vertices, once for each [lap](crate::Layout::laps) of each chunk. The last
/// vertex then has the total so far, and hands it to the first for the next lap.
pub(super) fn by_doubling(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vector, layout, vertex) = (&Vector::new(shape), shape.layout, shape.vertex);
    let Some(span) = vector.chunks.get(vector.whole, cursor.chunk) else { return false };
    let (lap, last_vertex) = (cursor.step as usize, layout.vertices() - 1);
    let ranks = layout.laps()[lap]..layout.laps().get(lap + 1).copied().unwrap_or(layout.ranks());
    let placement = &layout.spec().placement[ranks.start as usize..ranks.end as usize];
    // Whether the `count` vertices up to `last` have anything to contribute.
    let contribute = |last: u32, count: u32| {
        let first = (last + 1).saturating_sub(count);
        let next = placement.get(placement.partition_point(|&vertex| vertex < first));
        (first == 0 && lap > 0) || next.is_some_and(|&next| next <= last)
    };
    let tag = |lap: usize| tag(lap as u64, cursor.chunk);

    let local_of = |rank: u32| shape.ranks().partition_point(|&other| other < rank) as u32;
    let locals = local_of(ranks.start)..local_of(ranks.end);
    let mut fold = Fold::default();
    for local in locals.clone() {
        fold.add(round, |round| match locals.len() {
            1 => round.snapshot(local, span.offset, span.bytes),
            _ => round.fetch(local, Side::Input, span.offset, span.bytes),
        });
    }
    let own = (!locals.is_empty()).then(|| fold.end(round, None));

    let combine = |round: &mut Round<'_>, left: Option<Value>, right: Option<Value>| match (left, right) {
        (Some(left), Some(right)) => Some(round.reduce(&[left, right], None)),
        _ => left.or(right),
    };
    let mut before =
        (vertex == 0 && lap > 0).then(|| vector.recv_partial(round, last_vertex, tag(lap), span));
    for distance in distances(shape) {
        if vertex + distance <= last_vertex
            && let Some(value) = combine(round, before, own)
        {
            round.send(value, vertex + distance, tag(lap));
        }
        if let Some(from) = vertex.checked_sub(distance).filter(|&from| contribute(from, distance)) {
            let theirs = vector.recv_partial(round, from, tag(lap), span);
            before = combine(round, Some(theirs), before);
        }
    }
    let more_laps = ranks.end < layout.ranks();
    if vertex == last_vertex
        && more_laps
        && let Some(total) = combine(round, before, own)
    {
        round.send(total, 0, tag(lap + 1));
    }
    Scan::new(shape, vector, span).through(round, before, locals, own);

    cursor.step = if more_laps { cursor.step + 1 } else { 0 };
    more_laps || cursor.next_chunk(vector.chunks.count(vector.whole.bytes))
}

struct Scan<'a> {
    shape: &'a Shape<'a>,
    span: Span,
    /// Whether a rank's result serves as the next one's partial results, which saves a pass over it.
    results_are_partials: bool,
}

impl<'a> Scan<'a> {
    fn new(shape: &'a Shape<'a>, vector: &Vector<'_>, span: Span) -> Self {
        Self { shape, span, results_are_partials: !vector.is_wide() && shape.signature.op != Op::Avg }
    }

    /// Extends the prefix of the earlier ranks through `locals`, whose ranks are consecutive, and stores their results.
    ///
    /// `total` is given if the prefix was put together by doubling. It has read the same inputs.
    fn through(
        &self,
        round: &mut Round<'_>,
        mut prefix: Option<Value>,
        locals: Range<u32>,
        total: Option<Value>,
    ) -> Option<Value> {
        let Self { shape, span, results_are_partials } = *self;
        let inclusive = shape.signature.collective == Collective::Scan;
        let mut is_result = results_are_partials && total.is_none();
        let finished = |round: &mut Round<'_>, value: Value, is_result: bool, contributions: u32| {
            if is_result { value } else { round.reduce(&[value], Some(contributions)) }
        };
        for local in locals {
            let rank = shape.ranks()[local as usize];
            let finish = results_are_partials.then_some(rank + 1);
            // Nobody's result has the last rank's input.
            if !inclusive && rank + 1 == shape.layout.ranks() && !round.is_in_place(local) {
                let result = finished(round, prefix?, is_result, rank);
                round.store(result, local, span.offset);
                return None;
            }
            let next = if let Some(prefix) = prefix {
                let input = round.fetch(local, Side::Input, span.offset, span.bytes);
                round.reduce(&[prefix, input], finish)
            } else {
                let input = round.snapshot(local, span.offset, span.bytes);
                round.reduce(&[input], finish)
            };
            let result = match inclusive {
                true => Some(finished(round, next, results_are_partials, rank + 1)),
                false => prefix.map(|prefix| finished(round, prefix, is_result, rank)),
            };
            match result {
                // The result does not depend on all that reads the input which it overwrites.
                Some(result) if round.is_in_place(local) && (!inclusive || total.is_some()) => {
                    let readers = round.join(&[next, total.unwrap_or(next)].map(|value| value.slice(0, 0)));
                    round.store_after(result, local, span.offset, readers);
                }
                Some(result) => round.store(result, local, span.offset),
                None => {}
            }
            (prefix, is_result) = (Some(next.as_partial()), results_are_partials);
        }
        prefix
    }
}
