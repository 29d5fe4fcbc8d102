//! Vertices exchange all that they have over distances 1, 2, 4 and so on: log n steps, each with the whole vector.

use super::vector::{Fold, Span, Vector};
use super::{Cursor, Shape, tag};
use crate::round::{Round, Value};

/// The largest power of two of the vertices. Each of the others is the guest of the vertex just before it,
/// which takes its contribution and gives it the result.
#[derive(Clone, Copy)]
pub(super) struct Hypercube {
    pub dimensions: u32,
    guests: u32,
    vertex: u32,
}

impl Hypercube {
    #[inline]
    pub fn new(shape: &Shape<'_>) -> Self {
        let dimensions = shape.layout.vertices().ilog2();
        Self { dimensions, guests: shape.layout.vertices() - (1 << dimensions), vertex: shape.vertex }
    }

    /// The vertex whose guest this one is.
    #[inline]
    pub fn host(self) -> Option<u32> {
        (self.vertex < 2 * self.guests && self.vertex & 1 == 1).then_some(self.vertex ^ 1)
    }

    #[inline]
    pub fn guest(self) -> Option<u32> {
        (self.vertex < 2 * self.guests && self.vertex & 1 == 0).then_some(self.vertex ^ 1)
    }

    #[inline]
    pub fn partner(self, dimension: u32) -> u32 {
        let corner = (self.vertex - self.guests.min(self.vertex / 2)) ^ 1 << dimension;
        corner + self.guests.min(corner)
    }

    /// The partial results of this vertex's ranks and its guest's.
    #[inline]
    pub fn contribution(
        self,
        vector: &Vector<'_>,
        round: &mut Round<'_>,
        mut fold: Fold,
        span: Span,
        tag: u64,
    ) -> Value {
        if let Some(guest) = self.guest() {
            fold.add(round, |round| vector.recv_partial(round, guest, tag, span));
        }
        fold.end(round, None)
    }

    /// Combines our value with a partner's. The lower vertex comes first, so it does not matter which does it.
    #[inline]
    pub fn combine(
        self,
        vector: &Vector<'_>,
        round: &mut Round<'_>,
        dimension: u32,
        values: [Value; 2],
    ) -> Value {
        let [ours, theirs] = values;
        let inputs = if self.vertex < self.partner(dimension) { [ours, theirs] } else { [theirs, ours] };
        round.reduce(&inputs, vector.finish().filter(|_| dimension + 1 == self.dimensions))
    }
}

pub(super) fn run(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (vector, cube) = (Vector::new(shape), Hypercube::new(shape));
    let Some(span) = vector.chunks.get(vector.whole, cursor.chunk) else { return false };
    let tag = tag(0, cursor.chunk);

    // The result does not wait for our first send, so that must not read from a buffer that is used in place.
    let mut fold = Fold::default();
    if shape.locals() == 1 && cube.host().is_none() && cube.guest().is_none() && !vector.is_wide() {
        fold.add(round, |round| round.snapshot(0, span.offset, span.bytes));
    } else {
        fold = vector.fold_locals(round, span);
    }
    let mut value = cube.contribution(&vector, round, fold, span, tag);

    if let Some(host) = cube.host() {
        round.send(value, host, tag);
        value = round.recv(host, tag, span.bytes);
    } else {
        for dimension in 0..cube.dimensions {
            let partner = cube.partner(dimension);
            round.send(value, partner, tag);
            let theirs = vector.recv_partial(round, partner, tag, span);
            value = cube.combine(&vector, round, dimension, [value, theirs]);
        }
        if let Some(guest) = cube.guest() {
            round.send(value, guest, tag);
        }
    }
    vector.deliver(round, value, span);
    cursor.next_chunk(vector.chunks.count(vector.whole.bytes))
}
