//! Starting, watching and ending the processes of a local job.

use std::collections::HashMap;
use std::process::{ChildStdout, Command};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, set_child_subreaper, wait,
};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGPIPE, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::system;

/// How long processes have to end by themselves before they are killed.
const GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub enum ChildRole {
    Agent(u32),
    Rank(u32),
}

/// All children of this process, including the orphans that it inherits from them. Dropping this ends them.
pub struct Children {
    /// The children that were started here and have not been waited for, so their process ids cannot have been reused.
    live: HashMap<Pid, ChildRole>,
}

impl Children {
    pub fn new() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { live: HashMap::new() })
    }

    pub fn start(
        &mut self,
        role: ChildRole,
        command: &mut Command,
    ) -> io::Result<(Pid, Option<ChildStdout>)> {
        system::die_with_parent(command);
        let child = command.spawn()?;
        let pid = Pid::from_child(&child);
        self.live.insert(pid, role);
        Ok((pid, child.stdout))
    }

    /// Waits until all ranks have succeeded, one has failed, or a signal ends the job; gives the status.
    pub fn supervise(&mut self) -> anyhow::Result<u8> {
        let mut signals = SignalsInfo::<WithRawSiginfo>::new([SIGCHLD, SIGINT, SIGTERM])?;
        loop {
            while let Some((role, status)) = self.reap() {
                match (role, code(status)) {
                    (ChildRole::Rank(_), 0) => {}
                    (ChildRole::Agent(index), _) => eprintln!("outboard: agent {index} {}", describe(status)),
                    (ChildRole::Rank(rank), code) => {
                        let signal = status.terminating_signal();
                        if signal == Some(SIGINT) {
                            // The other ranks got the same Ctrl-C, and may still be cleaning up.
                            self.await_ranks();
                        } else if i32::from(code) != 128 + SIGPIPE && (signal.is_some() || self.has_ranks()) {
                            eprintln!("outboard: rank {rank} {}", describe(status));
                        }
                        return Ok(code);
                    }
                }
            }
            if !self.has_ranks() {
                return Ok(0);
            }
            // A signal from the terminal reaches the ranks directly, so only a signal from a process is passed on.
            let from_a_process = |info: &libc::siginfo_t| info.si_signo != SIGCHLD && info.si_code <= 0;
            if let Some(info) = signals.wait().find(from_a_process) {
                self.end_ranks(if info.si_signo == SIGINT { Signal::INT } else { Signal::TERM });
                return Ok(128 + info.si_signo as u8);
            }
        }
    }

    fn has_ranks(&self) -> bool {
        self.live.values().any(|role| matches!(role, ChildRole::Rank(_)))
    }

    /// The next rank or agent that has ended.
    fn reap(&mut self) -> Option<(ChildRole, WaitStatus)> {
        loop {
            let (pid, status) = wait(WaitOptions::NOHANG).ok()??;
            if let Some(role) = self.live.remove(&pid) {
                return Some((role, status));
            }
        }
    }

    fn await_ranks(&mut self) {
        let start = Instant::now();
        while self.has_ranks() && start.elapsed() < GRACE {
            if self.reap().is_none() {
                thread::sleep(POLL);
            }
        }
    }

    /// Sends `signal` to the ranks, and kills those that are still running after [`GRACE`].
    fn end_ranks(&mut self, signal: Signal) {
        for signal in [signal, Signal::KILL] {
            for (&pid, _) in self.live.iter().filter(|(_, role)| matches!(role, ChildRole::Rank(_))) {
                let _ = kill_process(pid, signal);
                let _ = kill_process(pid, Signal::CONT);
            }
            self.await_ranks();
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.end_ranks(Signal::TERM);
        // Agents have nothing to clean up once their ranks are gone, so they can be killed. Killing a process makes its
        // children ours, so this repeats until none is left.
        let list = format!("/proc/self/task/{}/children", getpid().as_raw_pid());
        let start = Instant::now();
        while start.elapsed() < GRACE {
            while self.reap().is_some() {}
            let adopted = fs::read_to_string(&list).unwrap_or_default();
            let adopted = adopted.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
            let left: Vec<Pid> = adopted.chain(self.live.keys().copied()).collect();
            if left.is_empty() {
                break;
            }
            for pid in left {
                let _ = kill_process(pid, Signal::KILL);
            }
            thread::sleep(POLL);
        }
    }
}

/// The status that a shell would give.
fn code(status: WaitStatus) -> u8 {
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

fn describe(status: WaitStatus) -> String {
    match status.terminating_signal() {
        Some(signal) => {
            format!("was killed by {}", signal_hook::low_level::signal_name(signal).unwrap_or("a signal"))
        }
        None => format!("exited with status {}", code(status)),
    }
}
