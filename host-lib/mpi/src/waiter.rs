//! Keeps MPI progressing while a rank waits for the agent. Another rank may be unable to reach the collective until
//! this rank has received a point-to-point message.

use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::time::Duration;

use outboard_transport::backoff::{Backoff, SleepRange};
use rustix::time::{ClockId, clock_gettime};

use crate::layer::Layer;

/// The sleeps are short, because only the agent ends one early. An MPI message for this rank does not.
const SLEEPS: SleepRange = SleepRange::new(Duration::from_micros(50), Duration::from_micros(500), 16);
/// If progressing MPI once takes this much CPU time, MPI is moving data, and the wait goes back to polling.
const BUSY_CPU_TIME: Duration = Duration::from_micros(20);

/// How many windows this process has. Another rank's one-sided call on a window may need this rank to progress MPI, and
/// nothing would end a sleep for it. So a wait never sleeps while there is a window.
static WINDOWS: AtomicIsize = AtomicIsize::new(0);

pub fn count_windows(change: isize) {
    WINDOWS.fetch_add(change, Relaxed);
}

/// The state of one wait.
pub struct Waiter<'a> {
    layer: &'a Layer,
    backoff: Backoff,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(layer: &'a Layer) -> Self {
        Self { layer, backoff: Backoff::new(layer.spin) }
    }

    /// Progresses MPI once. Returns how long the caller may then sleep, or `None` if it should poll again at once.
    #[inline]
    pub fn progress_mpi(&mut self) -> Option<Duration> {
        if self.backoff.spin() {
            self.layer.progress_mpi();
            return None;
        }
        if WINDOWS.load(Relaxed) > 0 {
            // The spin time may be zero, so the core is given up here too.
            std::thread::yield_now();
            self.layer.progress_mpi();
            return None;
        }
        let before = cpu_time();
        self.layer.progress_mpi();
        if cpu_time() - before >= BUSY_CPU_TIME {
            self.backoff.restart_spin();
            return None;
        }
        Some(self.backoff.next_sleep(SLEEPS))
    }
}
