//! A wait for other ranks, which says whom it is for while it lasts and when it times out.

use std::time::{Duration, Instant};

/// A rank first reports its wait after this long, or after half of its timeout if that is sooner.
const FIRST_NOTICE: Duration = Duration::from_secs(15);
/// Each later report comes when the wait has become this many times as long.
const NOTICE_GROWTH: u32 = 4;

pub struct Wait {
    rank: usize,
    started: Instant,
    timeout: Duration,
    next_notice: Duration,
}

impl Wait {
    pub fn start(rank: usize, timeout: Duration) -> Self {
        Self { rank, started: Instant::now(), timeout, next_notice: FIRST_NOTICE.min(timeout / 2) }
    }

    pub fn deadline(&self) -> Instant {
        self.started + self.timeout
    }

    /// When [`check`](Self::check) has something to do next.
    pub fn next_check(&self) -> Instant {
        self.started + self.next_notice.min(self.timeout)
    }

    /// Fails if the time is up, and otherwise reports on standard error if that is due. `awaited` says whom this rank
    /// waits for.
    pub fn check(&mut self, awaited: &str) -> Result<(), String> {
        let waited = self.started.elapsed();
        if waited >= self.timeout {
            return Err(format!(
                "timed out after {} waiting for {awaited}",
                humantime::format_duration(self.timeout)
            ));
        }
        if waited >= self.next_notice {
            self.next_notice = waited * NOTICE_GROWTH;
            let (rank, seconds) = (self.rank, waited.as_secs());
            crate::warn(format_args!("rank {rank} has waited {seconds} s at the rendezvous for {awaited}"));
        }
        Ok(())
    }
}
