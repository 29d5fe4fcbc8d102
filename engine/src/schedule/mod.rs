//! Schedules: pure functions from a signature, a vertex and a layout to rounds of steps.

use outboard_proto::{Algorithm, Collective, Misuse, Signature};

use crate::Layout;
use crate::round::Round;

/// The algorithms of `collective`, besides `Auto`.
pub fn algorithms(_collective: Collective) -> &'static [Algorithm] {
    &[]
}

/// Checks that a team of `ranks` can run `signature`.
#[inline]
pub fn validate(signature: &Signature, ranks: u32) -> Result<(), Misuse> {
    let Signature { collective, algorithm, .. } = *signature;
    signature.validate(ranks)?;
    if algorithm == Algorithm::Auto || algorithms(collective).contains(&algorithm) {
        Ok(())
    } else {
        Err(Misuse::Algorithm { collective, algorithm })
    }
}

/// How one operation will run. It is the same on every vertex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Never `Auto`.
    pub algorithm: Algorithm,
    /// The k of a tree.
    pub radix: u32,
    /// The most bytes in a value.
    pub chunk_bytes: u32,
}

/// Plans a valid signature whose algorithm is `Auto` or one of its collective's.
pub fn plan(signature: &Signature, layout: &Layout) -> Plan {
    Plan { algorithm: signature.algorithm, radix: 2, chunk_bytes: layout.spec().chunk_bytes }
}

/// All that a schedule depends on.
pub(crate) struct Shape<'a> {
    pub signature: &'a Signature,
    pub layout: &'a Layout,
    pub vertex: u32,
    pub plan: Plan,
}

/// How far a schedule has come. Its size is fixed, and it starts at its default.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {}

/// Writes the next round, and says whether there are more.
pub(crate) fn next_round(_shape: &Shape<'_>, _cursor: &mut Cursor, _round: &mut Round<'_>) -> bool {
    false
}
