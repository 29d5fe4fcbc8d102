//! Threads that share large copies and reductions with the progress thread.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use crossbeam_queue::ArrayQueue;
use outboard_engine::{Outcome, WorkRequestId};
use outboard_transport::backoff::Backoff;

use crate::memory::QueuedJob;
use crate::poller::ProgressWaker;
use crate::process_copies::ProcessCopies;
use crate::{Config, affinity};

/// A smaller job takes less time to run than to hand to another thread.
const MIN_JOB_BYTES: usize = 32 << 10;
/// This many jobs may be open for each worker, so that it has its next job while the progress thread is busy.
const JOBS_PER_WORKER: usize = 3;

/// The end of the queues that runs jobs. Each worker has a clone, and so has the progress thread.
#[derive(Clone)]
struct JobRunner {
    jobs: Receiver<QueuedJob>,
    results: Arc<ArrayQueue<(WorkRequestId, Outcome)>>,
}

impl JobRunner {
    fn run(&self, job: QueuedJob) {
        self.results.push(job.run()).expect("there is room for the result of every open job");
    }

    /// Polls for a job for `spin_time`, and then sleeps until there is one. Returns `None` when the driver is dropped.
    fn wait_for_job(&self, spin_time: Duration) -> Option<QueuedJob> {
        let mut backoff = Backoff::new(spin_time);
        while self.jobs.is_empty() && backoff.spin() {}
        self.jobs.recv().ok()
    }
}

pub(crate) struct Workers {
    /// This is `None` only during the drop, which stops the workers by closing the channel.
    jobs: Option<Sender<QueuedJob>>,
    runner: JobRunner,
    /// The jobs whose results have not been taken.
    open_jobs: usize,
    max_open_jobs: usize,
    /// Whether a result has been taken since [`are_stalled`](Self::are_stalled) was last called.
    has_finished_job: bool,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub fn start(config: &Config, waker: &Arc<ProgressWaker>) -> io::Result<Self> {
        let max_open_jobs = config.workers * JOBS_PER_WORKER;
        let (sender, jobs) = crossbeam_channel::bounded(max_open_jobs);
        let runner = JobRunner { jobs, results: Arc::new(ArrayQueue::new(max_open_jobs.max(1))) };
        let mut workers = Self {
            jobs: Some(sender),
            runner,
            open_jobs: 0,
            max_open_jobs,
            has_finished_job: false,
            threads: Vec::new(),
        };
        for index in 0..config.workers {
            let (runner, waker) = (workers.runner.clone(), waker.clone());
            let (core, spin_time) = (config.cores.get(index + 1).copied(), config.spin);
            let work = move || {
                affinity::pin(core);
                while let Some(job) = runner.wait_for_job(spin_time) {
                    runner.run(job);
                    waker.wake();
                }
            };
            workers
                .threads
                .push(outboard_transport::thread::builder(format!("ob-worker-{index}")).spawn(work)?);
        }
        Ok(workers)
    }

    /// Whether a job of this size is worth handing over, and there is room for it.
    #[inline]
    pub fn takes(&self, bytes: usize) -> bool {
        self.open_jobs < self.max_open_jobs && bytes >= MIN_JOB_BYTES
    }

    /// Queues a job for which [`takes`](Self::takes) is true.
    #[inline]
    pub fn submit(&mut self, job: QueuedJob) {
        self.open_jobs += 1;
        self.jobs.as_ref().and_then(|jobs| jobs.send(job).ok()).expect("the channel is open until the drop");
    }

    /// Runs one job that no worker has taken yet on the calling thread, or moves it to `copies` if it may block.
    /// Returns false if there was none.
    #[inline]
    pub fn run_queued_job(&mut self, copies: &mut ProcessCopies) -> bool {
        let Some(job) = (self.open_jobs > 0).then(|| self.runner.jobs.try_recv().ok()).flatten() else {
            return false;
        };
        if job.blocks_on.is_some() {
            self.open_jobs -= 1;
            copies.push(job);
        } else {
            self.runner.run(job);
        }
        true
    }

    /// Whether no job has finished since the last call, as when every worker is blocked on a client's memory.
    pub fn are_stalled(&mut self) -> bool {
        !std::mem::take(&mut self.has_finished_job)
    }

    /// Takes the result of a finished job, if there is one.
    #[inline]
    pub fn take_result(&mut self) -> Option<(WorkRequestId, Outcome)> {
        let result = (self.open_jobs > 0).then(|| self.runner.results.pop())??;
        (self.open_jobs, self.has_finished_job) = (self.open_jobs - 1, true);
        Some(result)
    }

    /// Whether a worker may still be using the driver's memory.
    pub fn has_open_jobs(&self) -> bool {
        self.open_jobs > 0
    }

    pub fn has_results(&self) -> bool {
        !self.runner.results.is_empty()
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.jobs = None;
        for thread in self.threads.drain(..) {
            // A worker's panic has been printed already.
            let _ = thread.join();
        }
    }
}
