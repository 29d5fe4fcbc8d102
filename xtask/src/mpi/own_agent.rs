//! An agent that `outboard run` does not watch, so that a test may end or replace it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tempfile::TempDir;

use super::job::Job;
use super::library::Mpi;

pub struct OwnAgent {
    pub address: String,
    command: Command,
    process: Child,
    _folder: TempDir,
}

fn spawn(command: &mut Command) -> Result<Child> {
    let mut process = command.spawn()?;
    BufReader::new(process.stdout.take().context("it has a pipe")?).read_line(&mut String::new())?;
    Ok(process)
}

impl OwnAgent {
    pub fn start(mpi: &Mpi, flags: &[&str]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let address = folder.path().join("agent").display().to_string();
        let mut command = Command::new(&mpi.outboard);
        command.args(["agent", "--ready", "--log", "error", "--listen", &address]).args(flags);
        command.args(["--set", &format!("handover_file={address}.json")]).stdout(Stdio::piped());
        Ok(Self { address, process: spawn(&mut command)?, command, _folder: folder })
    }

    /// Points `job` at this agent, and gives it the agent's process id.
    pub fn serve<'a>(&self, job: Job<'a>) -> Job<'a> {
        let job = job.agents(None).set(format!("OUTBOARD_AGENT={}", self.address));
        job.set(format!("AGENT_PID={}", self.process.id()))
    }

    pub fn start_again(&mut self) -> Result<()> {
        spawn(&mut self.command).map(|process| self.process = process)
    }

    /// Runs `test`, and calls `then` if the agent exits meanwhile.
    pub fn when_it_exits(
        &mut self,
        then: fn(&mut Self) -> Result<()>,
        test: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let has_ended = AtomicBool::new(false);
        thread::scope(|scope| {
            let watcher = scope.spawn(|| {
                while !has_ended.load(Relaxed) {
                    if self.process.try_wait()?.is_some() {
                        return then(self);
                    }
                    thread::sleep(Duration::from_millis(5));
                }
                Ok(())
            });
            let outcome = test();
            has_ended.store(true, Relaxed);
            outcome.and(watcher.join().map_err(|_| anyhow!("the watcher has panicked"))?)
        })
    }
}

impl Drop for OwnAgent {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
