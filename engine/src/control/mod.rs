//! The protocols that the nodes of a team run besides moving data.
//!
//! | State machine | Its job |
//! |---|---|
//! | [`SignatureLog`] | Checks that all ranks posted the same collectives |
//! | [`LateRankQuery`](late_ranks::LateRankQuery) | Finds the ranks to blame when a deadline passes |
//! | [`Quiesce`](quiesce::Quiesce) | Brings a team to a standstill, and resumes it |
//! | [`Handover`](handover::Handover) | Pauses a team while one of its agents is replaced |
//! | [`Shrink`](shrink::Shrink) | Agrees on the survivors of a failed team |
//!
//! Each takes events through its methods and returns what is to be sent or done. None of them knows the team,
//! the pool or [`Effects`](crate::Effects), so each can be read and tested alone. Most of their messages follow
//! the [`tree`].
//!
//! Two records outlast a team. [`Tombstones`] answer peers that ask about a failed team which this node has
//! left, and [`AbandonedTeams`] keeps this node from joining a team after it has said that it is not in it.

mod abandoned;
pub(crate) mod handover;
pub(crate) mod late_ranks;
mod message;
pub(crate) mod quiesce;
mod rank_set;
pub(crate) mod shrink;
mod signature_log;
mod tombstone;
pub(crate) mod tree;
mod tree_reduce;

pub(crate) use abandoned::AbandonedTeams;
pub(crate) use message::{ControlMessage, FRAGMENT_TAG, MESSAGE_TAG, SIGNATURES_TAG};
pub(crate) use signature_log::{SignatureError, SignatureLog};
pub(crate) use tombstone::{Tombstone, Tombstones};
