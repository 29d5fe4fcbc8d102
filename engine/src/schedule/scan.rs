//! Scan and exscan. Contributions are combined in rank order, however the ranks are placed.

use std::ops::Range;

use outboard_proto::{Collective, Op};

use super::bruck::distances;
use super::vector::{ChunkedVector, Fold, Span};
use super::{Cursor, ScheduleContext, tag};
use crate::Side;
use crate::ids::{LocalRank, Node, Rank};
use crate::round::{Round, Value};

/// Passes each chunk's prefix from rank to rank, so that it crosses the fabric wherever the next rank is
/// elsewhere.
pub(super) fn along_ranks(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vector, layout) = (&ChunkedVector::new(context), context.layout);
    let Some(span) = vector.chunks.get(vector.whole, cursor.chunk) else { return false };
    let scan = Scan::new(context, vector, span);
    let mut first = 0;
    for ranks in context.ranks().chunk_by(|rank, next| rank.0 + 1 == next.0) {
        let Rank(start) = ranks[0];
        let (locals, end) = (first..first + ranks.len() as u32, start + ranks.len() as u32);
        first = locals.end;
        let prefix = start.checked_sub(1).map(Rank).map(|before| {
            vector.recv_partial(round, layout.node_of(before), tag(start.into(), cursor.chunk), span)
        });
        if let Some(prefix) = scan.through(round, prefix, locals, None).filter(|_| end < layout.ranks()) {
            round.send(prefix, layout.node_of(Rank(end)), tag(end.into(), cursor.chunk));
        }
    }
    cursor.next_chunk(vector.chunks.count(vector.whole.bytes))
}

/// Hillis and Steele's scan over the nodes, once for each [segment](crate::Layout::segments) of each chunk.
/// The last node then has the total so far, and hands it to the first for the next segment.
pub(super) fn by_doubling(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vector, layout, Node(node)) = (&ChunkedVector::new(context), context.layout, context.node);
    let Some(span) = vector.chunks.get(vector.whole, cursor.chunk) else { return false };
    let (segment, last_node) = (cursor.step as usize, layout.node_count() - 1);
    let ranks = layout.segments()[segment].0
        ..layout.segments().get(segment + 1).map_or(layout.ranks(), |next| next.0);
    let placement = &layout.spec().placement[ranks.start as usize..ranks.end as usize];
    // Whether the `count` nodes up to `last` have anything to contribute.
    let contribute = |last: u32, count: u32| {
        let first = (last + 1).saturating_sub(count);
        let next = placement.get(placement.partition_point(|&node| node < first));
        (first == 0 && segment > 0) || next.is_some_and(|&next| next <= last)
    };
    let tag = |segment: usize| tag(segment as u64, cursor.chunk);

    let locals_below = |rank: u32| context.ranks().partition_point(|other| other.0 < rank) as u32;
    let locals = locals_below(ranks.start)..locals_below(ranks.end);
    let mut fold = Fold::default();
    for local in LocalRank::range(locals.clone()) {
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
        (node == 0 && segment > 0).then(|| vector.recv_partial(round, Node(last_node), tag(segment), span));
    for distance in distances(context) {
        if node + distance <= last_node
            && let Some(value) = combine(round, before, own)
        {
            round.send(value, Node(node + distance), tag(segment));
        }
        if let Some(from) = node.checked_sub(distance).filter(|&from| contribute(from, distance)) {
            let theirs = vector.recv_partial(round, Node(from), tag(segment), span);
            before = combine(round, Some(theirs), before);
        }
    }
    let more_segments = ranks.end < layout.ranks();
    if node == last_node
        && more_segments
        && let Some(total) = combine(round, before, own)
    {
        round.send(total, Node(0), tag(segment + 1));
    }
    Scan::new(context, vector, span).through(round, before, locals, own);

    cursor.step = if more_segments { cursor.step + 1 } else { 0 };
    more_segments || cursor.next_chunk(vector.chunks.count(vector.whole.bytes))
}

struct Scan<'a> {
    context: &'a ScheduleContext<'a>,
    span: Span,
    /// Whether a rank's result serves as the next one's partial results, which saves a pass over it.
    results_are_partials: bool,
}

impl<'a> Scan<'a> {
    fn new(context: &'a ScheduleContext<'a>, vector: &ChunkedVector<'_>, span: Span) -> Self {
        Self { context, span, results_are_partials: !vector.is_wide() && context.signature.op != Op::Avg }
    }

    /// Extends the prefix of the earlier ranks through `locals`, whose ranks are consecutive, and stores
    /// their results.
    ///
    /// `total` is the reduction of the inputs of `locals`, if the prefix was put together by doubling. A
    /// store in place must wait for it, because it reads the same inputs.
    fn through(
        &self,
        round: &mut Round<'_>,
        mut prefix: Option<Value>,
        locals: Range<u32>,
        total: Option<Value>,
    ) -> Option<Value> {
        let Self { context, span, results_are_partials } = *self;
        let inclusive = context.signature.collective == Collective::Scan;
        let mut is_result = results_are_partials && total.is_none();
        let finished = |round: &mut Round<'_>, value: Value, is_result: bool, contributions: u32| {
            if is_result { value } else { round.reduce(&[value], Some(contributions)) }
        };
        for local in LocalRank::range(locals) {
            let Rank(rank) = context.ranks()[local.index()];
            let finish = results_are_partials.then_some(rank + 1);
            // In an exscan, no rank's result includes the last rank's input.
            if !inclusive && rank + 1 == context.layout.ranks() && !round.is_in_place(local) {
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
                // The result overwrites the input but does not depend on every step that reads it, so it must
                // wait.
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
