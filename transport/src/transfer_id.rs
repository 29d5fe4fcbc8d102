//! The name of one asynchronous transfer.

/// The driver's id for one put, expected put or device copy. The public methods call it a ticket.
///
/// Ids are small, so they index tables. The driver reuses an id once its transfer has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TransferId(pub u32);
