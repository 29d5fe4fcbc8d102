//! A thread for a device's slow commands, which would hold up every team if the progress thread made them.

use std::io;
use std::sync::mpsc::{self, Sender};

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs one at a time, in order. Once this is dropped, the thread finishes those that are queued and ends. Nothing
/// waits for that, since a device may hang, so a job must own all that it uses.
pub(crate) struct DeviceThread(Sender<Job>);

impl DeviceThread {
    pub fn start(name: &str) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        crate::thread::builder(name).spawn(move || jobs.into_iter().for_each(|job| job()))?;
        Ok(Self(sender))
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.0.send(Box::new(job)).expect("the thread runs until this is dropped");
    }
}
