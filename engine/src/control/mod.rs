//! What the vertices of a team tell each other besides data, and the tree along which they do.

mod abandoned;
mod ballot;
mod farewell;
mod ledger;
mod tally;

use std::ops::Range;

use outboard_proto::{Fault, Ranks};
use serde::{Deserialize, Serialize};

pub(crate) use abandoned::AbandonedTeams;
pub(crate) use ballot::{Ballot, Proposal, RankSet, Vote, Votes};
pub(crate) use farewell::{Farewell, Farewells};
pub(crate) use ledger::{Ledger, Objection};
pub(crate) use tally::{Merge, Tally};

/// The tag of a control header whose payload is the runs of a batch of signatures.
pub(crate) const SIGNATURES: u64 = 0;
/// The tag of a control header whose payload is an encoded [`Message`], or the end of one.
pub(crate) const MESSAGE: u64 = 1;
/// The tag of a control header whose payload goes on in the next one.
pub(crate) const FRAGMENT: u64 = 2;

const RADIX: u32 = 4;

/// What is known of a vertex that takes no further part in a team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Loss {
    /// It may be running, and may be in a shrunk team.
    Unreachable,
    /// It is in no shrunk team and never will be.
    Dead,
}

/// What has timed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Overdue {
    Operation(u64),
    /// The call with this number, among a rank's calls of quiesce and resume.
    Pause(u64),
}

/// How many operations the ranks have posted and completed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub least_posted: u64,
    pub most_posted: u64,
    pub most_completed: u64,
}

impl Merge for Counts {
    fn merge(&mut self, other: &Self) {
        self.least_posted = self.least_posted.min(other.least_posted);
        self.most_posted = self.most_posted.max(other.most_posted);
        self.most_completed = self.most_completed.max(other.most_completed);
    }
}

impl Merge for Ranks {
    fn merge(&mut self, other: &Self) {
        Ranks::merge(self, other);
    }
}

/// A control message. New kinds go at the end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// The team has failed, perhaps by the loss of a vertex, and the sender will put nothing more.
    Failed(Fault, Option<(u32, Loss)>),
    /// Something has timed out, after this many milliseconds, and the sender is finding out who is late.
    Overdue(Overdue, u32),
    /// The late ranks on the sender's side of the tree.
    Late(Overdue, Ranks),
    /// A rank has called for the quiesce that starts with this step.
    Pausing(u64),
    /// The sender's side of the tree has finished this step of a quiesce.
    Paused(u64, Counts),
    /// Asks for `Flushed`, which then proves that all earlier messages and all finished puts have arrived.
    Flush,
    Flushed,
    Shrink(Vote),
}

/// The parent of `vertex` in the control tree.
pub(crate) fn parent(vertex: u32) -> Option<u32> {
    vertex.checked_sub(1).map(|v| v / RADIX)
}

/// The children of `vertex` in the control tree.
pub(crate) fn children(vertex: u32, vertices: u32) -> Range<u32> {
    vertex * RADIX + 1..vertices.min(vertex * RADIX + RADIX + 1)
}

/// The parent and the children of `vertex` in the control tree.
pub fn neighbours(vertex: u32, vertices: u32) -> impl Iterator<Item = u32> {
    parent(vertex).into_iter().chain(children(vertex, vertices))
}
