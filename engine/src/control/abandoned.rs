//! The teams for which this engine has sent a peer a leave notice, and which it therefore never joins.
//!
//! A leave notice promises that its sender will put nothing more for the team, so the peer frees every slot that it
//! has cleared the sender to write. Some of those clear-to-send headers may still be on their way here. If
//! this engine joined the team now, it would keep them and later write into slots that another job owns: an
//! RDMA write cannot be refused by its target.

use std::collections::VecDeque;

/// An id must be remembered until the headers that crossed the leave notice have arrived, which takes one round
/// trip. Far fewer teams than this can end in that time, even on a connection that stalls for seconds.
const REMEMBERED: usize = 16_384;

/// The ids of the most recently abandoned teams, the newest first.
#[derive(Default)]
pub(crate) struct AbandonedTeams(VecDeque<u64>);

impl AbandonedTeams {
    /// Remembers `id`. Repeated messages for one team do not push other teams out.
    pub fn insert(&mut self, id: u64) {
        if !self.contains(id) {
            self.0.truncate(REMEMBERED - 1);
            self.0.push_front(id);
        }
    }

    pub fn contains(&self, id: u64) -> bool {
        self.0.contains(&id)
    }
}
