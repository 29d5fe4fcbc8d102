//! Time as the engine sees it. The engine reads no clock: its caller tells it the time.

/// Nanoseconds on the caller's monotonic clock.
pub type Nanos = u64;

/// The deadline of something that has none.
pub(crate) const NEVER: Nanos = Nanos::MAX;
pub(crate) const MILLISECOND: Nanos = 1_000_000;

/// The time `timeout_ms` milliseconds after `start`.
#[inline]
pub(crate) fn after_ms(start: Nanos, timeout_ms: u32) -> Nanos {
    start + Nanos::from(timeout_ms) * MILLISECOND
}
