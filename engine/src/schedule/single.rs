//! The collectives over one vector when one node serves every rank, whatever the algorithm.

use outboard_proto::Collective;

use super::vector::ChunkedVector;
use super::{Cursor, ScheduleContext};
use crate::round::Round;

#[inline]
pub(super) fn run(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let vector = ChunkedVector::new(context);
    // An operation starts only when every local rank has posted, which is all that an empty one promises.
    let Some(span) = vector.chunks.get(vector.whole, cursor.chunk).filter(|span| span.bytes != 0) else {
        return false;
    };
    let value = match context.signature.collective {
        Collective::Bcast => vector.fetch_root(round, span),
        _ => vector.fold_locals(round, span).end(round, vector.finish()),
    };
    vector.deliver(round, value, span);
    cursor.chunk += 1;
    span.offset + u64::from(span.bytes) < vector.whole.bytes
}
