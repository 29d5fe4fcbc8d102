//! Finds out a limit that no query reports.

use std::io;

use super::RdmaConfig;
use super::raw::{Adapter, CompletionQueue, ProtectionDomain, QueueCapacity, QueuePair};

/// Queues this small test the device's limit, and not that on locked memory.
const CAPACITY: QueueCapacity = QueueCapacity { sends: 1, receives: 1 };

/// Makes `count` queue pairs, each with its own completion queue as on the `rdma` link, and destroys them. A scalable
/// function may allow far fewer than its `max_qp` says. The error of a refusal says how many there were.
pub fn try_queue_pairs(config: &RdmaConfig, count: usize) -> io::Result<()> {
    let domain = ProtectionDomain::new(Adapter::open(config, None, None, "the probe")?)?;
    let make = |_| {
        let completions = CompletionQueue::new(&domain.adapter, CAPACITY.completions())?;
        QueuePair::new(&domain, &completions, CAPACITY, &[], 0, None)
    };
    (0..count).map(make).collect::<io::Result<Vec<_>>>().map(drop)
}
