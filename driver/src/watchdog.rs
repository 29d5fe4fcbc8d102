//! Replaces a progress thread that is blocked in a [copy of a client's plain memory](crate::process_copies).
//!
//! Handing every such copy to another thread would cost two wake-ups for each chunk. So the progress thread makes the
//! copy itself, and leaves the driver in a shared place meanwhile. If the watchdog finds the driver there twice for the
//! same copy, it starts a new progress thread, which takes the driver. The old thread stays with the slow client. One copy
//! thus delays the other clients by at most twice [`LOOK_PERIOD`]. A progress thread that finds by itself that its copy
//! was slow has itself replaced in the same way.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use outboard_transport::backoff::Backoff;
use outboard_transport::thread;
use rustix::thread::CpuSet;

use crate::process_copies::{CopySpeed, SlowClientRunner, run_timed};
use crate::{Driver, affinity};

/// A copy that takes this long is waiting for something. The largest chunk takes a few milliseconds.
const LOOK_PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
struct WatchedState {
    /// The driver while its thread makes a copy, and the client of that copy.
    unattended: Option<(Box<Driver>, usize)>,
    /// The number of the latest copy.
    copy: u64,
    /// What each replaced thread does next, by the number of the copy in which it is blocked.
    replaced: Vec<(u64, SlowClientRunner)>,
    /// The watchdog sleeps for as long as no copies are made.
    is_watchdog_asleep: bool,
    has_stopped: bool,
}

struct Watchdog {
    state: Mutex<WatchedState>,
    wake: Condvar,
    has_replaced: Condvar,
    /// The cores on which a thread that is not pinned may run.
    all_cores: CpuSet,
}

/// Runs `driver` until it is stopped. The returned thread is the watchdog, which ends then.
pub(crate) fn spawn(mut driver: Box<Driver>) -> io::Result<JoinHandle<()>> {
    driver.io.process_copies.is_enabled = true;
    let all_cores = rustix::thread::sched_getaffinity(None)?;
    let watchdog = Arc::new(Watchdog {
        state: Mutex::default(),
        wake: Condvar::new(),
        has_replaced: Condvar::new(),
        all_cores,
    });
    let watched = watchdog.clone();
    thread::builder("ob-progress").spawn(move || watched.run_driver(driver))?;
    thread::builder("ob-watchdog").spawn(move || watchdog.watch())
}

impl Watchdog {
    fn state(&self) -> MutexGuard<'_, WatchedState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn watch(self: Arc<Self>) {
        let (mut state, mut last_seen) = (self.state(), 0);
        while !state.has_stopped {
            let is_same_copy = std::mem::replace(&mut last_seen, state.copy) == state.copy;
            if is_same_copy && state.unattended.is_none() {
                state.is_watchdog_asleep = true;
                state = self.wake.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            } else if is_same_copy {
                // If no thread can be started, this is tried again after the next pause.
                let _ = self.replace_thread(last_seen);
            }
            state = self.wake.wait_timeout(state, LOOK_PERIOD).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Starts a thread to replace the one that makes the copy with this number.
    fn replace_thread(self: &Arc<Self>, copy: u64) -> io::Result<()> {
        let this = self.clone();
        thread::builder("ob-progress").spawn(move || this.take_over(copy)).map(drop)
    }

    /// Makes this thread the progress thread, unless the driver has been taken since the copy with this number began.
    fn take_over(self: &Arc<Self>, copy: u64) {
        let mut state = self.state();
        let is_same_copy = state.copy == copy;
        let Some((mut driver, client)) = state.unattended.take_if(|_| is_same_copy) else { return };
        let waker = driver.handle.0.waker.clone();
        state.replaced.push((copy, driver.io.process_copies.set_slow(client, waker)));
        drop(state);
        self.has_replaced.notify_all();
        let job = &driver.io.clients[client].label.job;
        tracing::info!(job, "a client's memory is slow to page in, so its copies move to another thread");
        self.run_driver(driver);
    }

    /// The loop of a progress thread.
    fn run_driver(self: &Arc<Self>, mut driver: Box<Driver>) {
        affinity::pin(driver.core);
        let mut backoff = Backoff::new(driver.spin_time);
        while !driver.is_stopping {
            driver.progress_or_wait(&mut backoff);
            while let Some((client, job)) = driver.io.process_copies.next_job() {
                let is_suspect = driver.io.process_copies.is_suspect(client);
                let copy = self.leave_driver(driver, client);
                let ((work_id, outcome), speed) = run_timed(job, is_suspect);
                if speed == CopySpeed::Slow && self.replace_thread(copy).is_ok() {
                    let is_awaited =
                        |state: &mut WatchedState| state.copy == copy && state.unattended.is_some();
                    drop(self.has_replaced.wait_while(self.state(), is_awaited));
                }
                driver = match self.reclaim_driver(copy) {
                    Ok(driver) => driver,
                    Err(runner) => {
                        // Neither the name nor the cores decide whether the copies are right.
                        let _ = rustix::thread::set_name(c"ob-slow-client");
                        let _ = rustix::thread::sched_setaffinity(None, &self.all_cores);
                        return runner.run((work_id, outcome));
                    }
                };
                let Driver { engine, io, .. } = &mut *driver;
                if speed != CopySpeed::Quick {
                    io.process_copies.set_suspect(client);
                }
                engine.finished(work_id, outcome, io);
            }
        }
        // A blocked copy still uses the driver's memory, and may never end.
        if driver.io.process_copies.has_open_jobs() || driver.io.workers.has_open_jobs() {
            std::mem::forget(driver)
        } else {
            drop(driver)
        }
        self.state().has_stopped = true;
        self.wake.notify_one();
    }

    /// Returns the number of the copy that the calling thread is about to make.
    fn leave_driver(&self, driver: Box<Driver>, client: usize) -> u64 {
        let mut state = self.state();
        (state.unattended, state.copy) = (Some((driver, client)), state.copy + 1);
        if std::mem::take(&mut state.is_watchdog_asleep) {
            self.wake.notify_one();
        }
        state.copy
    }

    /// Takes the driver back after a copy, unless the calling thread has been replaced.
    fn reclaim_driver(&self, copy: u64) -> Result<Box<Driver>, SlowClientRunner> {
        let mut state = self.state();
        match state.replaced.iter().position(|(blocked, _)| *blocked == copy) {
            Some(index) => Err(state.replaced.swap_remove(index).1),
            None => Ok(state.unattended.take().expect("only a replacement takes the driver").0),
        }
    }
}
