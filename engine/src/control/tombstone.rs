//! What an engine remembers of the failed teams that it has left, for peers that have not yet learnt of the
//! failure.

use std::collections::VecDeque;

use outboard_proto::Fault;
use serde::{Deserialize, Serialize};

/// The bits of a team's id that it shares with every team that is made from it by shrinking, once or
/// repeatedly.
pub(super) const FAMILY_BITS: u64 = u32::MAX as u64;
/// Forgetting a tombstone is safe. The peer then gets an empty answer, and counts this node as unreachable,
/// not dead.
const REMEMBERED: usize = 1024;

/// The payload of `FrameKind::LeaveNotice`. The payload is empty instead if the team was closed normally or is not
/// remembered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tombstone {
    /// Why the team failed. `None` if it is a shrunk team that the sender never added, because its ranks had
    /// died.
    pub fault: Option<Fault>,
    /// The id of the team's shrunk team, if the sender knows of one. If not, the sender will never be in one.
    pub shrunk_team: Option<u64>,
}

impl Tombstone {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector can grow")
    }
}

/// Tombstones with the ids of their teams, the newest first.
#[derive(Default)]
pub(crate) struct Tombstones(VecDeque<(u64, Tombstone)>);

impl Tombstones {
    pub fn insert(&mut self, id: u64, tombstone: Tombstone) {
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front((id, tombstone));
    }

    /// The payload of the `FrameKind::LeaveNotice` that answers a message for team `id`.
    pub fn payload(&self, id: u64) -> Vec<u8> {
        if let Some((_, tombstone)) = self.0.iter().find(|(known, _)| *known == id) {
            return tombstone.encode();
        }
        // A node that left in the middle of a shrink may be listed in a shrunk team whose id it never learnt.
        // The family bits show that `id` descends from the team that it left, so it can answer that its ranks
        // are dead.
        let is_ancestor =
            |(known, last): &(u64, Tombstone)| (known ^ id) & FAMILY_BITS == 0 && last.shrunk_team.is_none();
        if self.0.iter().any(is_ancestor) { Tombstone::default().encode() } else { Vec::new() }
    }
}
