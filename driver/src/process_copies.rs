//! Copies to and from a client's plain memory, in a driver that [isolates its clients](crate::Config::isolates_clients).
//!
//! Such a copy blocks for as long as the client's pages take to come in, which may be seconds on a network file system.
//! It is therefore queued here, and the progress thread makes it between two turns, where the [watchdog](crate::watchdog)
//! can take the driver away from it. A client whose copy has blocked is *slow*. It has a thread of its own for its
//! copies, until none has been slow for a while.
//!
//! The watchdog misses the copies that block only for a few milliseconds, so each copy is also timed. A copy can be
//! that long merely because its thread was preempted, and it takes two system calls to tell the difference. A first
//! long copy therefore only makes its client a *suspect*, whose copies are examined for a while.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use outboard_engine::{Outcome, WorkRequestId};
use outboard_transport::thread;

use crate::memory::QueuedJob;
use crate::poller::ProgressWaker;

/// A copy is slow if it takes this long and has blocked.
const SLOW_COPY: Duration = Duration::from_millis(1);
/// How long a client keeps its thread after its last slow copy, and how long it stays a suspect.
const PROBATION: Duration = Duration::from_secs(1);

/// How long a copy has taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CopySpeed {
    Quick,
    /// It took as long as a slow one, and is not known to have blocked.
    Long,
    Slow,
}

/// Makes a copy on this thread and times it. Only a copy that `is_examined` can be found slow.
#[inline]
pub(crate) fn run_timed(job: QueuedJob, is_examined: bool) -> ((WorkRequestId, Outcome), CopySpeed) {
    let (switches, started) = (is_examined.then(thread::voluntary_switches), Instant::now());
    let result = job.run();
    let speed = match switches {
        _ if started.elapsed() < SLOW_COPY => CopySpeed::Quick,
        Some(before) if thread::voluntary_switches() != before => CopySpeed::Slow,
        _ => CopySpeed::Long,
    };
    (result, speed)
}

struct CopyResult {
    client: usize,
    was_slow: bool,
    result: (WorkRequestId, Outcome),
}

struct SlowClient {
    client: usize,
    jobs: Sender<QueuedJob>,
    /// The jobs that its thread has been given, and whose results have not been taken.
    open_jobs: usize,
    last_slow_copy: Instant,
}

/// The end of a slow client's queues that its thread holds.
pub(crate) struct SlowClientRunner {
    client: usize,
    jobs: Receiver<QueuedJob>,
    results: Sender<CopyResult>,
    waker: Arc<ProgressWaker>,
}

impl SlowClientRunner {
    /// Reports the result of the copy that blocked, and makes the client's later copies until it is no longer slow.
    pub fn run(self, blocked: (WorkRequestId, Outcome)) {
        let report = |result, was_slow| {
            // This fails only when the driver has stopped.
            let _ = self.results.send(CopyResult { client: self.client, was_slow, result });
            self.waker.wake();
        };
        report(blocked, true);
        for job in &self.jobs {
            let (result, speed) = run_timed(job, true);
            report(result, speed == CopySpeed::Slow);
        }
    }
}

pub(crate) struct ProcessCopies {
    /// If not, the copies are made like any other job, and nothing is queued here.
    pub is_enabled: bool,
    queue: VecDeque<QueuedJob>,
    slow_clients: Vec<SlowClient>,
    /// Each suspect, with the time of its last long copy.
    suspects: Vec<(usize, Instant)>,
    results: (Sender<CopyResult>, Receiver<CopyResult>),
}

impl ProcessCopies {
    pub fn new() -> Self {
        let results = crossbeam_channel::unbounded();
        Self {
            is_enabled: false,
            queue: VecDeque::new(),
            slow_clients: Vec::new(),
            suspects: Vec::new(),
            results,
        }
    }

    #[inline]
    pub fn is_slow(&self, client: usize) -> bool {
        self.slow_clients.iter().any(|slow| slow.client == client)
    }

    #[inline]
    pub fn is_suspect(&mut self, client: usize) -> bool {
        self.suspects.retain(|(_, since)| since.elapsed() < PROBATION);
        self.suspects.iter().any(|&(suspect, _)| suspect == client)
    }

    pub fn set_suspect(&mut self, client: usize) {
        self.suspects.retain(|&(suspect, _)| suspect != client);
        self.suspects.push((client, Instant::now()));
    }

    #[inline]
    pub fn push(&mut self, job: QueuedJob) {
        self.queue.push_back(job);
    }

    /// Takes the next copy for the progress thread, with its client. It hands those of slow clients to their threads.
    #[inline]
    pub fn next_job(&mut self) -> Option<(usize, QueuedJob)> {
        loop {
            let job = self.queue.pop_front()?;
            let client = job.blocks_on.expect("only copies that may block are queued here");
            let Some(slow) = self.slow_clients.iter_mut().find(|slow| slow.client == client) else {
                return Some((client, job));
            };
            slow.open_jobs += 1;
            slow.jobs.send(job).expect("the thread runs until its queue is closed");
        }
    }

    /// Marks as slow the client of the copy that [`next_job`](Self::next_job) gave last. The thread that has made that
    /// copy must call the runner with its result.
    pub fn set_slow(&mut self, client: usize, waker: Arc<ProgressWaker>) -> SlowClientRunner {
        // The queue is bounded by the steps that the client's teams may have open.
        let (sender, jobs) = crossbeam_channel::unbounded();
        self.slow_clients.push(SlowClient {
            client,
            jobs: sender,
            open_jobs: 1,
            last_slow_copy: Instant::now(),
        });
        SlowClientRunner { client, jobs, results: self.results.0.clone(), waker }
    }

    /// Takes the result of a slow client's copy, if there is one, and ends the threads that are no longer needed.
    #[inline]
    pub fn take_result(&mut self) -> Option<(WorkRequestId, Outcome)> {
        if self.slow_clients.is_empty() {
            return None;
        }
        self.slow_clients.retain(|slow| slow.open_jobs > 0 || slow.last_slow_copy.elapsed() < PROBATION);
        let CopyResult { client, was_slow, result } = self.results.1.try_recv().ok()?;
        let slow =
            self.slow_clients.iter_mut().find(|slow| slow.client == client).expect("it has an open job");
        slow.open_jobs -= 1;
        if was_slow {
            slow.last_slow_copy = Instant::now();
        }
        Some(result)
    }

    #[inline]
    pub fn has_queued_jobs(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn has_results(&self) -> bool {
        !self.results.1.is_empty()
    }

    /// Whether another thread may still be using the driver's memory.
    pub fn has_open_jobs(&self) -> bool {
        self.slow_clients.iter().any(|slow| slow.open_jobs > 0)
    }
}
