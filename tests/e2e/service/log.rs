//! Whatever becomes of standard error, the agent serves on and counts the lines that it loses.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;
use std::slice;

use outboard_proto::control::AttachRequest;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::process::Signal;

use crate::harness::{Agent, Job, OUTBOARD, eventually};
use crate::operators::scrape;
use crate::security::sums;

/// An agent whose standard error goes to `log`, and the address of its metrics.
fn logging_to(log: &Path) -> (Agent, String) {
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$@" 2>"$0""#]).arg(log).arg(OUTBOARD);
    let agent =
        Agent::start_with(command, "a0", &["--set", "log=info", "--set", "metrics.listen=127.0.0.1:0"]);
    let metrics = agent.read_line().strip_prefix("metrics ").unwrap().into();
    (agent, metrics)
}

/// The same with a pipe, whose only reader is returned too.
fn logging_to_a_pipe() -> (Agent, String, File) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log");
    rustix::fs::mkfifoat(CWD, &path, Mode::RWXU).unwrap();
    let pipe = OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&path).unwrap();
    let (agent, metrics) = logging_to(&path);
    (agent, metrics, pipe)
}

fn serves_and_counts_lost_lines(agent: &Agent, metrics: &str) {
    eventually("lost lines are counted", || {
        Job::start(slice::from_ref(agent), 2, &[], sums).finish();
        scrape(metrics)["outboard_log_lines_lost_total"] > 0.0
    });
}

#[test]
fn a_full_disk_or_a_closed_pipe_only_loses_lines() {
    let (agent, metrics) = logging_to("/dev/full".as_ref());
    serves_and_counts_lost_lines(&agent, &metrics);
    let (agent, metrics, pipe) = logging_to_a_pipe();
    drop(pipe);
    serves_and_counts_lost_lines(&agent, &metrics);
}

#[test]
fn a_reader_that_is_stuck_stops_neither_jobs_nor_the_exit() {
    let (mut agent, metrics, pipe) = logging_to_a_pipe();
    let fill = || while (&pipe).write(b"\n").is_ok() {};
    fill();
    // Each refusal is a line, and these are more than the agent queues.
    agent.call(async |mut client| {
        for _ in 0..2100 {
            client.attach(AttachRequest::default()).await.unwrap_err();
        }
    });
    serves_and_counts_lost_lines(&agent, &metrics);

    rustix::fs::fcntl_setfl(&pipe, OFlags::empty()).unwrap();
    assert!(BufReader::new(&pipe).lines().any(|line| line.unwrap().contains("log lines were lost")));

    rustix::fs::fcntl_setfl(&pipe, OFlags::NONBLOCK).unwrap();
    fill();
    agent.signal(Signal::INT);
    eventually("it exits", || agent.status().is_some());
    assert!(agent.status().unwrap().success());
}
