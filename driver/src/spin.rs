//! How every thread waits before it sleeps.

use std::time::{Duration, Instant};

/// Polls that only pause. An answer from another core comes within these.
const TIGHT_POLLS: u32 = 64;
/// A yield that takes longer has let another thread run. Then pausing only keeps that one waiting.
const SHARED_YIELD: Duration = Duration::from_micros(3);

/// Paces a polling loop: first tightly, then yielding the core to whoever shares it, and then no more.
#[derive(Debug)]
pub struct Spin {
    patience: Duration,
    polls: u32,
    since: Option<Instant>,
    shares_core: bool,
}

impl Spin {
    /// A pace that gives up after `patience` without work.
    #[inline]
    pub fn new(patience: Duration) -> Self {
        Self { patience, polls: 0, since: None, shares_core: false }
    }

    /// Says that there was work.
    #[inline]
    pub fn reset(&mut self) {
        (self.polls, self.since) = (0, None);
    }

    /// Waits a moment after a poll that found nothing. False once it is time to sleep instead.
    #[inline]
    pub fn again(&mut self) -> bool {
        if self.polls < TIGHT_POLLS && !self.shares_core && !self.patience.is_zero() {
            self.polls += 1;
            std::hint::spin_loop();
            return true;
        }
        let now = Instant::now();
        let patient = now - *self.since.get_or_insert(now) < self.patience;
        if patient {
            std::thread::yield_now();
            self.shares_core = now.elapsed() > SHARED_YIELD;
        }
        patient
    }
}
