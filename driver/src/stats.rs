//! What a driver has done and holds.

use outboard_proto::{Head, Opcode};

/// A driver's statistics. The counters start at zero and only grow.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Requests taken from clients.
    pub requests_posted: u64,
    /// Requests that succeeded.
    pub requests_done: u64,
    /// Requests that failed.
    pub requests_failed: u64,
    /// Bytes of collectives' data handed to the fabrics.
    pub bytes_sent: u64,
    /// Bytes of collectives' data that arrived from the fabrics.
    pub bytes_received: u64,
    /// Bytes written into the pool, and bytes sent or received on the direct path.
    pub payload: outboard_proto::PayloadCounts,
    /// Times that the progress thread slept.
    pub sleeps: u64,
    /// Clients attached now.
    pub clients: u64,
    /// Those of them that each turn polls now. The others are idle, and cost a turn nothing.
    pub polled_clients: u64,
    /// Teams that exist now.
    pub teams: u64,
    /// Pool slots that hold data now.
    pub slots_in_use: u64,
}

impl Stats {
    /// What a descriptor adds to the counts of requests. Those that only form a team add nothing, so that the counts do
    /// not depend on whether a rank joins through its link or through the control API.
    #[inline]
    pub(crate) fn weight(head: &Head) -> u64 {
        u64::from(
            ![Opcode::JoinPart, Opcode::Join, Opcode::Probe]
                .map(|opcode| opcode as u8)
                .contains(&head.opcode),
        )
    }
}
