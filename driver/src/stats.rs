//! What a driver has done and holds.

/// A driver's figures. The counters start at zero and only grow.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Descriptors taken.
    pub requests_posted: u64,
    /// Requests that succeeded.
    pub requests_done: u64,
    /// Requests that failed.
    pub requests_failed: u64,
    /// Payload handed to fabrics.
    pub bytes_sent: u64,
    /// Payload that arrived from fabrics.
    pub bytes_received: u64,
    /// Times that the progress thread slept.
    pub sleeps: u64,
    /// Clients attached now.
    pub clients: u64,
    /// Teams now.
    pub teams: u64,
    /// Pool slots that hold a value now.
    pub slots_in_use: u64,
}
