//! What the vertices of a team tell each other besides data, and the tree along which they do.

mod ledger;

use outboard_proto::Fault;
use serde::{Deserialize, Serialize};

pub(crate) use ledger::{Ledger, Objection};

/// The tag of a control header whose payload is the runs of a batch of signatures.
pub(crate) const SIGNATURES: u64 = 0;
/// The tag of a control header whose payload is an encoded [`Message`].
pub(crate) const MESSAGE: u64 = 1;

const RADIX: u32 = 4;

/// A control message. New kinds go at the end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// The team has failed, and the sender will put nothing more.
    Failed(Fault),
}

/// The parent and the children of `vertex` in the control tree.
pub(crate) fn neighbours(vertex: u32, vertices: u32) -> impl Iterator<Item = u32> {
    let parent = vertex.checked_sub(1).map(|v| v / RADIX);
    parent.into_iter().chain(vertex * RADIX + 1..vertices.min(vertex * RADIX + RADIX + 1))
}
