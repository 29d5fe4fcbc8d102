//! A child process that talks in lines, and never outlives its test.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use super::{TIMEOUT, eventually};

pub struct TestProcess {
    name: String,
    child: Child,
    lines: Receiver<String>,
}

impl TestProcess {
    pub fn start(name: String, command: &mut Command) -> Self {
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (output, errors) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(output).lines().try_for_each(|line| sender.send(line.ok()?).ok())
        });
        let prefix = name.clone();
        thread::spawn(move || {
            BufReader::new(errors)
                .lines()
                .map_while(Result::ok)
                .for_each(|line| eprintln!("[{prefix}] {line}"))
        });
        Self { name, child, lines }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once every thread has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        eventually("it stops", || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
            threads.all(|thread| {
                fs::read_to_string(thread.path().join("stat")).is_ok_and(|s| s.contains(") T "))
            })
        });
    }

    /// The next line that it prints.
    #[track_caller]
    pub fn read_line(&self) -> String {
        let line = self.lines.recv_timeout(TIMEOUT);
        line.inspect_err(|_| thread::sleep(STDERR_DELAY))
            .unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    pub fn write_line(&self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// How many files it has open, and how many of the links' shared mappings.
    pub fn files_and_mappings(&self) -> (usize, usize) {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid())).unwrap();
        (fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count(), maps.matches("memfd:").count())
    }

    /// A figure in KiB from `/proc/PID/status`, such as `RssAnon`.
    pub fn memory_kib(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

/// Long enough for what a failed process printed to be passed on.
pub const STDERR_DELAY: Duration = Duration::from_millis(200);

impl Drop for TestProcess {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// The CPU time of the threads that a process has now.
pub fn cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum())
}
