//! A thread for a device's slow commands, which would hold up every team if the progress thread made them.

use std::io;
use std::sync::mpsc::{self, Sender};

/// Runs jobs one at a time, in order. The thread ends once every clone has been dropped and the jobs have run. A device
/// may hang, so dropping this waits for nothing, and a job must own all that it uses.
#[derive(Clone)]
pub(crate) struct DeviceThread(Sender<Box<dyn FnOnce() + Send>>);

impl DeviceThread {
    /// Starts the thread.
    pub fn start(name: &str) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        crate::thread::builder(name).spawn(move || jobs.into_iter().for_each(|job| job()))?;
        Ok(Self(sender))
    }

    /// Queues a job.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.0.send(Box::new(job)).expect("a device thread's jobs do not panic");
    }

    /// Has the thread drop `value`.
    pub fn dispose(&self, value: impl Send + 'static) {
        self.run(move || drop(value));
    }

    /// Waits until the jobs that have been queued so far have run.
    #[cfg(feature = "verbs")]
    pub fn wait(&self) {
        let (sender, done) = mpsc::channel::<()>();
        let _ = self.0.send(Box::new(move || drop(sender)));
        let _ = done.recv();
    }
}
