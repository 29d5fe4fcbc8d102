//! Nodes exchange all that they have over distances 1, 2, 4 and so on: log n steps, each with the whole
//! vector.

use super::vector::{ChunkedVector, Fold, Span};
use super::{Cursor, ScheduleContext, tag};
use crate::ids::{LocalRank, Node};
use crate::round::{Round, Value};

/// The nodes that take part in the exchanges: as many as the largest power of two that the team has.
///
/// Each other node is an *extra*. The node just before an extra is its *proxy*, which takes the extra's
/// contribution and sends it the result. The extras are nodes 1, 3, 5 and so on.
#[derive(Clone, Copy)]
pub(super) struct Hypercube {
    pub dimensions: u32,
    extras: u32,
    node: Node,
}

impl Hypercube {
    #[inline]
    pub fn new(context: &ScheduleContext<'_>) -> Self {
        let dimensions = context.layout.node_count().ilog2();
        Self { dimensions, extras: context.layout.node_count() - (1 << dimensions), node: context.node }
    }

    /// This node's proxy, if this node is an extra.
    #[inline]
    pub fn proxy(self) -> Option<Node> {
        let Node(index) = self.node;
        (index < 2 * self.extras && index & 1 == 1).then_some(Node(index ^ 1))
    }

    /// This node's extra, if this node is a proxy.
    #[inline]
    pub fn extra(self) -> Option<Node> {
        let Node(index) = self.node;
        (index < 2 * self.extras && index & 1 == 0).then_some(Node(index ^ 1))
    }

    /// The node that this one exchanges with in `dimension`.
    #[inline]
    pub fn partner(self, dimension: u32) -> Node {
        let Node(index) = self.node;
        let corner = (index - self.extras.min(index / 2)) ^ 1 << dimension;
        Node(corner + self.extras.min(corner))
    }

    /// The partial results of this node's ranks and its extra's.
    #[inline]
    pub fn contribution(
        self,
        vector: &ChunkedVector<'_>,
        round: &mut Round<'_>,
        mut fold: Fold,
        span: Span,
        tag: u64,
    ) -> Value {
        if let Some(extra) = self.extra() {
            fold.add(round, |round| vector.recv_partial(round, extra, tag, span));
        }
        fold.end(round, None)
    }

    /// Combines our value with a partner's. The lower node's comes first, so both get the same bits.
    #[inline]
    pub fn combine(
        self,
        vector: &ChunkedVector<'_>,
        round: &mut Round<'_>,
        dimension: u32,
        values: [Value; 2],
    ) -> Value {
        let [ours, theirs] = values;
        let inputs = if self.node < self.partner(dimension) { [ours, theirs] } else { [theirs, ours] };
        round.reduce(&inputs, vector.finish().filter(|_| dimension + 1 == self.dimensions))
    }
}

pub(super) fn run(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vector, cube) = (ChunkedVector::new(context), Hypercube::new(context));
    let Some(span) = vector.chunks.get(vector.whole, cursor.chunk) else { return false };
    let tag = tag(0, cursor.chunk);

    // The result does not wait for our first send, so that send must not read a buffer that the result
    // overwrites.
    let mut fold = Fold::default();
    if context.local_count() == 1 && cube.proxy().is_none() && cube.extra().is_none() && !vector.is_wide() {
        fold.add(round, |round| round.snapshot(LocalRank::FIRST, span.offset, span.bytes));
    } else {
        fold = vector.fold_locals(round, span);
    }
    let mut value = cube.contribution(&vector, round, fold, span, tag);

    if let Some(proxy) = cube.proxy() {
        round.send(value, proxy, tag);
        value = round.recv(proxy, tag, span.bytes);
    } else {
        for dimension in 0..cube.dimensions {
            let partner = cube.partner(dimension);
            round.send(value, partner, tag);
            let theirs = vector.recv_partial(round, partner, tag, span);
            value = cube.combine(&vector, round, dimension, [value, theirs]);
        }
        if let Some(extra) = cube.extra() {
            round.send(value, extra, tag);
        }
    }
    vector.deliver(round, value, span);
    cursor.next_chunk(vector.chunks.count(vector.whole.bytes))
}
