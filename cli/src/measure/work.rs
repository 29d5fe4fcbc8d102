//! The computing that a rank does during a step.

use std::hint::black_box;

use rustix::time::{ClockId, clock_gettime};

/// Relaxes a small grid `sweeps` times. It stays in the first-level cache, so it competes with the
/// collective for the core and not for memory. `mpi-bench/method.c` has the same loop.
pub fn compute(sweeps: u64) {
    let mut grid = [1.0f64; 64];
    for _ in 0..sweeps {
        let mut last = grid[0];
        for cell in &mut grid[1..] {
            last = 0.5 * (last + *cell);
            *cell = last;
        }
        black_box(&mut grid);
    }
}

/// How many sweeps this core does in a second.
pub fn sweeps_per_second() -> i64 {
    const SWEEPS: u64 = 2000;
    let once = |_| {
        let start = ns(ClockId::ThreadCPUTime);
        compute(SWEEPS);
        (ns(ClockId::ThreadCPUTime) - start).max(1)
    };
    SWEEPS as i64 * 1_000_000_000 / (0..5).map(once).min().unwrap_or(1)
}

/// A clock's reading in nanoseconds.
pub fn ns(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}
