//! Threads that share large copies and reductions with the progress thread.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use crossbeam_queue::ArrayQueue;
use outboard_engine::{Outcome, Ticket};

use crate::Config;
use crate::handle::Alarm;
use crate::memory::Job;
use crate::spin::{Spin, pin};

/// A smaller job is done sooner than it is handed over.
const HANDOVER_BYTES: usize = 32 << 10;
/// Jobs for each worker, so that it has the next while the progress thread is busy with one of its own.
const DEPTH: usize = 3;

pub(crate) struct Workers {
    jobs: Option<Sender<(Ticket, Job)>>,
    queue: Receiver<(Ticket, Job)>,
    results: Arc<ArrayQueue<(Ticket, Outcome)>>,
    /// Jobs whose results have not been taken, and the most that there may be.
    open: usize,
    room: usize,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub fn start(config: &Config, alarm: &Arc<Alarm>) -> io::Result<Self> {
        let room = config.workers * DEPTH;
        let (jobs, queue) = crossbeam_channel::bounded(room);
        let results = Arc::new(ArrayQueue::new(room.max(1)));
        let mut workers =
            Self { jobs: Some(jobs), queue: queue.clone(), results, open: 0, room, threads: Vec::new() };
        for index in 0..config.workers {
            let (queue, results, alarm) = (queue.clone(), workers.results.clone(), alarm.clone());
            let (core, spin) = (config.cores.get(index + 1).copied(), config.spin);
            workers.threads.push(thread::Builder::new().name(format!("ob-worker-{index}")).spawn(
                move || {
                    pin(core);
                    while let Some((ticket, job)) = next(&queue, spin) {
                        results.push((ticket, job.run())).expect("there is room for every open job");
                        alarm.ring();
                    }
                },
            )?);
        }
        Ok(workers)
    }

    /// Hands the job to a worker if it is large and one has room, and otherwise runs it here.
    #[inline]
    pub fn run(&mut self, ticket: Ticket, job: Job) -> Outcome {
        match &self.jobs {
            Some(jobs) if self.open < self.room && job.bytes() >= HANDOVER_BYTES => {
                self.open += 1;
                jobs.send((ticket, job)).expect("workers outlive their queue");
                Outcome::Pending
            }
            _ => job.run(),
        }
    }

    /// Runs a job that no worker has taken yet, if there is one.
    #[inline]
    pub fn help(&mut self) -> bool {
        let Some(Ok((ticket, job))) = (self.open > 0).then(|| self.queue.try_recv()) else { return false };
        self.results.push((ticket, job.run())).expect("there is room for every open job");
        true
    }

    #[inline]
    pub fn finished(&mut self) -> Option<(Ticket, Outcome)> {
        (self.open > 0).then(|| self.results.pop()).flatten().inspect(|_| self.open -= 1)
    }

    pub fn has_results(&self) -> bool {
        !self.results.is_empty()
    }
}

fn next(queue: &Receiver<(Ticket, Job)>, patience: Duration) -> Option<(Ticket, Job)> {
    let mut spin = Spin::new(patience);
    while queue.is_empty() && spin.again() {}
    queue.recv().ok()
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
