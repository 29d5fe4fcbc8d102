//! The back-off of every polling loop: spin, then yield the core, then sleep for growing intervals.
//!
//! ```
//! use std::time::Duration;
//! use outboard_transport::backoff::{Backoff, DEFAULT_SPIN_TIME, SleepRange};
//!
//! const SLEEPS: SleepRange = SleepRange::new(Duration::from_micros(50), Duration::from_millis(1), 16);
//!
//! let worker = std::thread::spawn(|| ());
//! let mut backoff = Backoff::new(DEFAULT_SPIN_TIME);
//! while !worker.is_finished() {
//!     if !backoff.spin() {
//!         std::thread::sleep(backoff.next_sleep(SLEEPS));
//!     }
//! }
//! ```
//!
//! A loop that the kernel can wake needs only [`Backoff::spin`], and then blocks. A loop that retries something slow
//! needs only [`Backoff::next_sleep`].

use std::time::{Duration, Instant};

/// How long a rank polls for a request before it sleeps, unless `OUTBOARD_SPIN` gives another time.
pub const DEFAULT_SPIN_TIME: Duration = Duration::from_micros(300);

/// The number of polls between which the thread only executes a pause instruction. A reply from another core
/// arrives within that many.
const TIGHT_POLLS: u32 = 64;
/// A yield that takes longer than this has let another thread run, so the core is shared.
const SHARED_CORE_YIELD: Duration = Duration::from_micros(3);

/// How long the sleeps of a [`Backoff`] are. Each is a fixed fraction of the time since the first one, so sleeping
/// lengthens a wait by no more than that fraction, and an idle process seldom wakes.
#[derive(Clone, Copy, Debug)]
pub struct SleepRange {
    shortest: Duration,
    longest: Duration,
    divisor: u32,
}

impl SleepRange {
    /// Each sleep is the time since the first sleep divided by `divisor`, but between `shortest` and `longest`.
    pub const fn new(shortest: Duration, longest: Duration, divisor: u32) -> Self {
        assert!(divisor > 0 && shortest.as_nanos() <= longest.as_nanos());
        Self { shortest, longest, divisor }
    }

    /// Every sleep is `interval` long.
    pub const fn fixed(interval: Duration) -> Self {
        Self::new(interval, interval, 1)
    }

    fn after(self, waited: Duration) -> Duration {
        (waited / self.divisor).clamp(self.shortest, self.longest)
    }
}

/// The state of one polling loop's wait. The default value never spins.
#[derive(Debug, Default)]
pub struct Backoff {
    spin_time: Duration,
    tight_polls: u32,
    /// The last yield let another thread run. Tight polling would only keep that thread waiting.
    shares_core: bool,
    yielding_since: Option<Instant>,
    sleeping_since: Option<Instant>,
}

impl Backoff {
    /// A back-off that spins for `spin_time` without work before it tells the caller to sleep. It reads no clock
    /// until the tight polls are used up.
    #[inline]
    pub const fn new(spin_time: Duration) -> Self {
        Self { spin_time, tight_polls: 0, shares_core: false, yielding_since: None, sleeping_since: None }
    }

    /// Starts from what an earlier wait has learnt. On a shared core, the back-off then yields after its very first poll.
    #[inline]
    pub const fn on_shared_core(self, shares_core: bool) -> Self {
        Self { shares_core, ..self }
    }

    /// Whether the last yield let another thread run.
    #[inline]
    pub const fn shares_core(&self) -> bool {
        self.shares_core
    }

    /// Records that the loop found work: it spins again, and its next sleep is the shortest.
    #[inline]
    pub fn reset(&mut self) {
        self.restart_spin();
        self.sleeping_since = None;
    }

    /// Lets the loop spin again, while its sleeps go on growing. This suits work other than the awaited event.
    #[inline]
    pub fn restart_spin(&mut self) {
        (self.tight_polls, self.yielding_since) = (0, None);
    }

    /// Pauses or yields after a poll that found nothing. Returns false, without waiting, once the spin time is over
    /// and the caller should sleep.
    #[inline]
    pub fn spin(&mut self) -> bool {
        if self.tight_polls < TIGHT_POLLS && !self.shares_core && !self.spin_time.is_zero() {
            self.tight_polls += 1;
            std::hint::spin_loop();
            return true;
        }
        let now = Instant::now();
        let has_time = now - *self.yielding_since.get_or_insert(now) < self.spin_time;
        if has_time {
            std::thread::yield_now();
            self.shares_core = now.elapsed() > SHARED_CORE_YIELD;
        }
        has_time
    }

    /// How long the caller should sleep before it polls again.
    #[inline]
    pub fn next_sleep(&mut self, range: SleepRange) -> Duration {
        let now = Instant::now();
        range.after(now - *self.sleeping_since.get_or_insert(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);
    const RANGE: SleepRange = SleepRange::new(Duration::from_nanos(1), Duration::from_secs(1), 1);

    #[test]
    fn a_spin_time_of_zero_never_spins() {
        assert!(!Backoff::new(Duration::ZERO).spin());
        assert!(!Backoff::default().spin());
    }

    #[test]
    fn spinning_lasts_for_the_spin_time_and_starts_again_after_work() {
        let mut backoff = Backoff::new(2 * MS);
        for _ in 0..2 {
            let started = Instant::now();
            while backoff.spin() {}
            assert!(started.elapsed() >= 2 * MS);
            assert!(!backoff.spin());
            backoff.reset();
        }
    }

    #[test]
    fn a_sleep_is_a_fraction_of_the_wait_within_the_range() {
        let range = SleepRange::new(MS, 50 * MS, 8);
        assert_eq!([0, 80, 4000].map(|waited| range.after(waited * MS)), [MS, 10 * MS, 50 * MS]);
        assert_eq!([0, 4000].map(|waited| SleepRange::fixed(MS).after(waited * MS)), [MS, MS]);
    }

    #[test]
    fn only_a_reset_shortens_the_sleeps() {
        let mut backoff = Backoff::default();
        assert_eq!(backoff.next_sleep(RANGE), RANGE.shortest);
        std::thread::sleep(MS);
        backoff.restart_spin();
        assert!(backoff.next_sleep(RANGE) >= MS);
        backoff.reset();
        assert_eq!(backoff.next_sleep(RANGE), RANGE.shortest);
    }
}
