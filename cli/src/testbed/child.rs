//! A process that a rank starts, which never outlives it.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::system;

pub const POLL: Duration = Duration::from_millis(20);
/// How long the process gets to stop its own children after SIGTERM, as `mpirun` does.
const GRACE: Duration = Duration::from_secs(3);

pub struct ChildProcess {
    child: Child,
    errors: File,
}

impl ChildProcess {
    pub fn start(command: &mut Command) -> Result<Self> {
        let errors = tempfile::tempfile().context("cannot make a temporary file")?;
        system::die_with_parent(command.stderr(errors.try_clone()?));
        let child =
            command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self { child, errors })
    }

    /// Returns once the agent is ready.
    pub fn start_agent(command: &mut Command) -> Result<Self> {
        let mut agent = Self::start(command)?;
        let mut line = String::new();
        BufReader::new(agent.child.stdout.as_mut().context("it has no pipe")?).read_line(&mut line)?;
        ensure!(line.starts_with("ready"), "an agent cannot start on the host: {}", agent.error_output());
        Ok(agent)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn ends_within(&mut self, time_limit: Duration) -> bool {
        let start = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) {
            if start.elapsed() >= time_limit {
                return false;
            }
            thread::sleep(POLL);
        }
        true
    }

    /// Waits briefly for a process that has failed to exit, and returns the start of its standard error.
    pub fn error_output(&mut self) -> String {
        self.ends_within(GRACE);
        let mut bytes = Vec::new();
        let _ = self.errors.rewind().and_then(|()| (&self.errors).take(4096).read_to_end(&mut bytes));
        summarize_errors(&bytes)
    }
}

/// The first words of a program's error output, without the lines of dashes that Open MPI prints.
pub fn summarize_errors(complaint: &[u8]) -> String {
    let text = String::from_utf8_lossy(complaint);
    let words: Vec<&str> =
        text.split_whitespace().filter(|word| !word.starts_with("----")).take(60).collect();
    if words.is_empty() { "it gave no reason".into() } else { words.join(" ") }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        if !self.ends_within(Duration::ZERO) {
            let _ = kill_process(self.pid(), Signal::TERM);
            if !self.ends_within(GRACE) {
                let _ = self.child.kill().and_then(|()| self.child.wait());
            }
        }
    }
}
