//! Partitions between hosts, and shorter outages.

use std::env::current_exe;
use std::time::{Duration, Instant};

use outboard::{Call, Op};
use rustix::process::Signal;

use super::chaos::{bystander, survivor};
use super::hosts::BridgedHosts;
use super::{checked_sum, wait_until_empty};
use crate::harness::{Job, Rank, eventually};

impl BridgedHosts {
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

    /// Requires a new team of all hosts to compute. The hosts in `first` use their old connections before the other
    /// hosts can replace them.
    fn computes(&self, first: &[usize]) {
        let all: Vec<usize> = (0..self.hosts.len()).collect();
        let job = self.start("again", &all, sum_once);
        for &host in first {
            let posted = || self.agents[host].figures().requests_posted;
            let before = posted();
            job.ranks[host].write_line("go");
            eventually("the rank has posted", || posted() > before);
        }
        all.iter().filter(|host| !first.contains(host)).for_each(|&host| job.ranks[host].write_line("go"));
        job.finish();
    }
}

/// Cuts `island`, at most half of the hosts, off in the middle of collectives.
fn check_partition(size: usize, island: &[usize]) {
    let (cluster, all) = (BridgedHosts::new(size, &["silence=3s"]), (0..size).collect::<Vec<_>>());
    let rest: Vec<usize> = all.iter().copied().filter(|host| !island.contains(host)).collect();
    let other = cluster.start("other", &rest[..2], bystander);
    let job = cluster.start("job", &all, survivor);
    cluster.connect(island, "island");
    let cut = Instant::now();
    for (rank, error) in job.read_line().into_iter().enumerate() {
        let beyond = if island.contains(&rank) { &rest } else { island };
        let names =
            |host: &usize| error == format!("agent a{host}, which serves rank {host}, is unreachable");
        assert!(beyond.iter().any(names), "rank {rank}: {error}");
    }
    assert!(cut.elapsed() < Duration::from_secs(6), "{:?}", cut.elapsed());
    for (rank, outcome) in job.read_line().into_iter().enumerate() {
        if rest.len() > island.len() && rest.contains(&rank) {
            assert_eq!(outcome, format!("{rest:?}"));
        } else {
            assert!(outcome.starts_with("cannot shrink: only"), "rank {rank}: {outcome}");
        }
    }
    other.ranks[0].write_line("stop");
    other.finish();
    job.finish();
    wait_until_empty(&cluster.agents);

    cluster.connect(island, "main");
    cluster.computes(island);
}

/// TCP retransmits 0.2, 0.6, 1.4, 3 and 6.2 s after a loss, so these connections carry nothing for longer than `silence`.
#[test]
#[ignore = "needs root, ip and nsenter"]
fn idle_and_busy_teams_survive_an_outage_shorter_than_the_silence() {
    let cluster = BridgedHosts::new(3, &["silence=4500ms"]);
    let idle = cluster.start("idle", &[0, 1], |rank| {
        let (_, team) = rank.join();
        team.barrier().unwrap();
        rank.pause();
        team.close().unwrap();
    });
    let busy = cluster.start("busy", &[0, 2], bystander);
    cluster.connect(&[0], "island");
    std::thread::sleep(Duration::from_millis(3800));
    cluster.connect(&[0], "main");
    busy.ranks[0].write_line("stop");
    busy.finish();
    idle.proceed();
    idle.finish();
}

fn sum_once(rank: &Rank) {
    let (_, team) = rank.join();
    rank.pause();
    checked_sum(&team, Call::allreduce(Op::Sum), 2000, 1).unwrap();
    team.close().unwrap();
}

/// One agent drops a connection during the partition. The other agent has no team on it, and so does not notice.
#[test]
#[ignore = "needs root, ip and nsenter"]
fn a_new_team_does_not_fail_on_a_connection_that_one_end_has_given_up() {
    let cluster = BridgedHosts::new(2, &["silence=3s"]);
    let job = cluster.start("job", &[0, 1], |rank| {
        let (_, team) = rank.join();
        team.barrier().unwrap();
        rank.pause();
        rank.report(team.barrier().unwrap_err());
    });
    cluster.connect(&[1], "island");
    job.ranks[1].signal(Signal::KILL);
    job.ranks[0].write_line("go");
    assert_eq!(job.ranks[0].read_line(), "agent a1, which serves rank 1, is unreachable");
    drop(job);
    wait_until_empty(&cluster.agents);
    cluster.connect(&[1], "main");
    cluster.computes(&[1]);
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
