//! Closing a team is its last collective: a barrier with a signature of its own.

use outboard_proto::{Collective, Signature};

/// The signature of a close. It differs from a plain barrier's, so a close matches only other closes.
#[inline]
pub(crate) fn closing_signature() -> Signature {
    Signature { shape: 1, ..Signature::new(Collective::Barrier, 0) }
}
