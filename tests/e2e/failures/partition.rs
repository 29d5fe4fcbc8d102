//! Hosts as network namespaces on a bridge, from which some are moved to another. Packets just vanish.

use std::env::current_exe;
use std::ffi::OsStr;
use std::process::Command;
use std::time::{Duration, Instant};

use outboard::{Call, Op};

use super::chaos::{bystander, survivor};
use super::{checked_sum, wait_until_empty};
use crate::harness::{Agent, Job, OUTBOARD, Process, Rank};

/// A network namespace, which ends with the process that holds it.
struct Namespace(Process);

impl Namespace {
    fn new() -> Self {
        let mut holder = Command::new("unshare");
        let holder = Process::start("namespace".into(), holder.args(["--net", "sh", "-c", "echo; exec cat"]));
        holder.hear();
        Self(holder)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/ns/net", self.0.pid())).arg(program);
        command
    }

    fn ip(&self, arguments: &str) {
        assert!(self.command("ip").args(arguments.split(' ')).status().unwrap().success(), "ip {arguments}");
    }
}

struct Cluster {
    agents: Vec<Agent>,
    hosts: Vec<Namespace>,
    switch: Namespace,
    folder: tempfile::TempDir,
}

impl Cluster {
    fn new(size: usize) -> Self {
        let (switch, folder) = (Namespace::new(), tempfile::tempdir().unwrap());
        switch.ip("link add main up type bridge");
        switch.ip("link add island up type bridge");
        let hosts: Vec<Namespace> = (0..size).map(|_| Namespace::new()).collect();
        let start = |(index, host): (usize, &Namespace)| {
            switch.ip(&format!("link add port{index} type veth peer name eth0 netns {}", host.0.pid()));
            switch.ip(&format!("link set port{index} up master main"));
            host.ip(&format!("address add 10.0.0.{}/24 dev eth0", index + 1));
            host.ip("link set eth0 up");
            host.ip("link set lo up");
            let fabric = format!("tcp@10.0.0.{}:0", index + 1);
            let socket = format!("{}/a{index}", folder.path().display());
            let flags =
                ["--listen", &socket, "--fabric", &fabric, "--set", "insecure=true", "--set", "silence=3s"];
            Agent::start_with(host.command(OUTBOARD), &format!("a{index}"), &flags)
        };
        Self { agents: hosts.iter().enumerate().map(start).collect(), hosts, switch, folder }
    }

    /// One rank on each of `hosts`.
    fn start(&self, name: &str, hosts: &[usize], body: fn(&Rank)) -> Job {
        let job = Job::start_with(hosts.len(), body, |rank| {
            let mut command = self.hosts[hosts[rank]].command(current_exe().unwrap());
            command.env("OUTBOARD_AGENT", &self.agents[hosts[rank]].address).env("LIMIT_MS", "600000");
            command.env("OUTBOARD_RENDEZVOUS", self.folder.path().join(name));
            command
        });
        job.arrive();
        job
    }

    fn connect(&self, hosts: &[usize], bridge: &str) {
        hosts.iter().for_each(|host| self.switch.ip(&format!("link set port{host} master {bridge}")));
    }
}

/// Cuts `island`, at most half of the hosts, off in the middle of collectives.
fn check_partition(size: usize, island: &[usize]) {
    let (cluster, all) = (Cluster::new(size), (0..size).collect::<Vec<_>>());
    let rest: Vec<usize> = all.iter().copied().filter(|host| !island.contains(host)).collect();
    let other = cluster.start("other", &rest[..2], bystander);
    let job = cluster.start("job", &all, survivor);
    cluster.connect(island, "island");
    let cut = Instant::now();
    for (rank, error) in job.hear().into_iter().enumerate() {
        let beyond = if island.contains(&rank) { &rest } else { island };
        let names =
            |host: &usize| error == format!("agent a{host}, which serves rank {host}, is unreachable");
        assert!(beyond.iter().any(names), "rank {rank}: {error}");
    }
    assert!(cut.elapsed() < Duration::from_secs(5), "{:?}", cut.elapsed());
    for (rank, outcome) in job.hear().into_iter().enumerate() {
        if rest.len() > island.len() && rest.contains(&rank) {
            assert_eq!(outcome, format!("{rest:?}"));
        } else {
            assert!(outcome.starts_with("cannot shrink: only"), "rank {rank}: {outcome}");
        }
    }
    other.ranks[0].tell("stop");
    other.finish();
    job.finish();
    wait_until_empty(&cluster.agents);

    cluster.connect(island, "main");
    // The hosts may remember for a while that they could not find each other.
    cluster.hosts.iter().for_each(|host| host.ip("neighbour flush all"));
    // A team may still meet a connection from before, and fail with an error. That clears it for the next.
    let computes = |attempt| {
        let job = cluster.start(&format!("again{attempt}"), &all, sum_once);
        job.hear().iter().all(|outcome| outcome == "done")
    };
    assert!((0..10).any(computes));
}

fn sum_once(rank: &Rank) {
    let (_, team) = rank.join();
    rank.say("here");
    match checked_sum(&team, Call::allreduce(Op::Sum), 2000, 1).and_then(|()| team.close()) {
        Ok(()) => rank.say("done"),
        Err(error) => rank.say(error),
    }
}

#[test]
#[ignore = "needs root, ip and nsenter"]
fn the_majority_goes_on_without_one_host() {
    check_partition(3, &[2]);
}

#[test]
#[ignore = "needs root, ip and nsenter"]
fn the_majority_goes_on_without_the_root_of_the_control_tree() {
    check_partition(5, &[0, 3]);
}

#[test]
#[ignore = "needs root, ip and nsenter"]
fn neither_half_goes_on() {
    check_partition(4, &[1, 3]);
}
