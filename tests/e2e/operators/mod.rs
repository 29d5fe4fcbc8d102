//! What operators see of running agents, and what they can ask of them.

mod drain;
mod metrics;
mod prometheus;
mod status;
mod trace;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Output};
use std::time::Duration;

use outboard::Op;
use serde_json::Value;

use crate::harness::{Agent, Job, OUTBOARD, printed};

/// A job's name that is hard on every format.
const NAME: &str = "t\"1\\\\\" <b>\x1b[2J\n=é";

pub fn outboard(agents: &[Agent], args: &[&str]) -> Command {
    let addresses: Vec<&str> = agents.iter().map(|agent| agent.address.as_str()).collect();
    let mut command = Command::new(OUTBOARD);
    command.args(args).args(["--agent", &addresses.join(",")]);
    command
}

#[track_caller]
pub fn complaint(command: &mut Command) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    assert!(!status.success(), "{command:?} succeeded");
    String::from_utf8(stderr).unwrap()
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&printed(command.arg("--json"))).unwrap()
}

#[track_caller]
fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is no list"))
}

/// The status and the body.
pub fn get(address: &str, path: &str) -> (u16, String) {
    let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
}

/// The metrics, by name and labels.
pub fn scrape(address: &str) -> BTreeMap<String, f64> {
    let (status, page) = get(address, "/metrics");
    assert_eq!(status, 200);
    let samples =
        page.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
}

/// Agents, and where each serves its metrics.
pub fn monitored(count: usize, flags: &[&str]) -> (Vec<Agent>, Vec<String>) {
    let agents = crate::harness::agents(count, &[&["--set", "metrics.listen=127.0.0.1:0"], flags].concat());
    let addresses =
        agents.iter().map(|agent| agent.read_line().strip_prefix("metrics ").unwrap().into()).collect();
    (agents, addresses)
}

/// Allreduces until it is dropped, with rank `slow` late for each.
fn with_a_slow_rank(agents: &[Agent], ranks: usize, slow: usize) -> Job {
    let job = Job::start(agents, ranks, &[("OUTBOARD_JOB", NAME), ("SLOW", &slow.to_string())], |rank| {
        let (_, team) = rank.join();
        team.barrier().unwrap();
        rank.report("here");
        loop {
            if rank.rank == rank.setting::<usize>("SLOW") {
                std::thread::sleep(Duration::from_millis(250));
            }
            team.allreduce(&mut vec![1.0f32; 16 << 10], Op::Sum).unwrap();
        }
    });
    job.arrive();
    job
}
