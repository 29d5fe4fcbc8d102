//! Months of service in minutes: the jobs of several users, among kills, cuts, reloads and restarts.
//!
//! The agents of hosts 0 and 1 run throughout, and must end as small as they began. That of host 2 is killed, replaced
//! through handovers and cut off. In each round one job is the victim, and three others run beside it.

use std::env::current_exe;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use outboard::{Call, Collective, Op};
use rustix::process::Signal;

use super::chaos::bystander;
use super::hosts::BridgedHosts;
use super::{checked_sum, wait_until_empty};
use crate::harness::{Job, Memory, Operation, Rank, eventually, printed};
use crate::offload::floats;

/// Root shares its user with the agents, so they copy its plain memory themselves.
const USERS: [u32; 4] = [0, 60001, 60002, 60003];
/// The agents' records of past teams and peers are bounded, but go on filling after the warm-up.
const SLACK_KIB: u64 = 1024;

/// Runs a few collectives before its pause and a few after it. It ends with or without closing its team.
fn mixed(rank: &Rank) {
    let (context, team) = rank.join();
    let mut rng = fastrand::Rng::with_seed(rank.setting("SEED"));
    let kinds = [Collective::Allreduce, Collective::Bcast, Collective::Alltoallv, Collective::Allgather];
    for step in 0..8 {
        let signature = floats(kinds[rng.usize(..kinds.len())], [8, 2000, 100_000][rng.usize(..3)]);
        Operation::new(&context, &team, signature, Memory::ALL[rng.usize(..3)], step).check(&team);
        if step == 3 {
            rank.pause();
        }
    }
    if rng.bool() {
        team.close().unwrap();
    }
}

fn victim(rank: &Rank) {
    let (_, team) = rank.join();
    team.barrier().unwrap();
    rank.report("here");
    let step =
        |step: u64| checked_sum(&team, Call::allreduce(Op::Sum), [1, 40_000][step as usize % 2], step).err();
    rank.report((0..).find_map(step).unwrap());
}

struct Soak {
    cluster: BridgedHosts,
    rng: fastrand::Rng,
}

impl Soak {
    fn new() -> Self {
        // A small pool is soon touched all over, whatever the timing.
        let cluster = BridgedHosts::new(3, &["silence=3s", "pool=1M", "chunk=8K", "spin=20us"]);
        // The build folder may be closed to other users.
        fs::set_permissions(&cluster.folder, Permissions::from_mode(0o777)).unwrap();
        printed(Command::new("install").arg(current_exe().unwrap()).arg(cluster.folder.path().join("rank")));
        Self { cluster, rng: fastrand::Rng::with_seed(1) }
    }

    /// One rank on each of `hosts`.
    fn start(&mut self, user: u32, hosts: &[usize], body: fn(&Rank)) -> Job {
        let (seed, folder) = (self.rng.u64(..).to_string(), self.cluster.folder.path());
        Job::start_with(hosts.len(), body, |rank| {
            let mut command = self.cluster.hosts[hosts[rank]].command("setpriv");
            command.args([&format!("--reuid={user}"), "--pdeathsig=keep"]).arg(folder.join("rank"));
            command
                .env("OUTBOARD_AGENT", &self.cluster.agents[hosts[rank]].address)
                .env("OUTBOARD_SPIN", "20us");
            command.env("SEED", &seed).env("OUTBOARD_RENDEZVOUS", folder.join(&seed));
            command
        })
    }

    fn round(&mut self, number: usize) {
        let mut users = USERS;
        self.rng.shuffle(&mut users);
        let job = self.start(users[0], &[0, 1, 2], victim);
        let has_handover = number % 10 == 5;
        let placements: [&[usize]; 3] = [&[0, 1], &[0, 0], &[1, 0, if has_handover { 2 } else { 1 }]];
        let others = [0, 1, 2].map(|index| self.start(users[index + 1], placements[index], mixed));
        others.iter().chain([&job]).for_each(Job::arrive);
        others.iter().for_each(Job::proceed);

        let cluster = &mut self.cluster;
        let culprit = match number % 50 {
            0 => {
                cluster.connect(&[2], "island");
                "agent a2, which serves rank 2, is unreachable"
            }
            10 | 20 | 30 => {
                cluster.agents[2].signal(Signal::KILL);
                "agent a2, which serves rank 2, has died"
            }
            other => {
                if other == 40 {
                    cluster.connect(&[1], "island");
                    sleep(Duration::from_secs(1));
                    cluster.connect(&[1], "main");
                }
                if has_handover {
                    cluster.agents[2].restart();
                }
                cluster.agents[number % 3].signal(Signal::HUP);
                job.ranks[2].signal(Signal::KILL);
                "rank 2 exited or was killed without closing the team"
            }
        };
        assert_eq!([0, 1].map(|rank| job.ranks[rank].read_line()), [culprit; 2], "round {number}");
        others.into_iter().for_each(Job::finish);
        drop(job);
        if culprit.starts_with("agent") {
            cluster.connect(&[2], "main");
            cluster.agents[2].signal(Signal::KILL);
            eventually("the agent is gone", || cluster.agents[2].status().is_some());
            cluster.agents[2] = cluster.start_agent(2);
        }
    }

    /// Runs `rounds` beside one long job. Returns the KiB, files and mappings that the lasting agents then hold.
    fn run(&mut self, rounds: usize) -> [(u64, usize, usize); 2] {
        let long = self.start(USERS[1], &[0, 1], bystander);
        long.arrive();
        (0..rounds).for_each(|number| self.round(number));
        long.ranks[0].write_line("stop");
        long.finish();
        wait_until_empty(&self.cluster.agents);
        [0, 1].map(|host| {
            let agent = &self.cluster.agents[host];
            let (files, mappings) = agent.files_and_mappings();
            (agent.memory_kib("RssAnon"), files, mappings)
        })
    }
}

#[test]
#[ignore = "slow, and needs root, ip, nsenter and setpriv"]
fn slow_2000_jobs_of_several_users_fail_no_bystander_and_leave_nothing() {
    let mut soak = Soak::new();
    let (before, after) = (soak.run(100), soak.run(400));
    println!("KiB, files and mappings of each agent: {before:?} before, {after:?} after");
    for (host, agent) in soak.cluster.agents[..2].iter().enumerate() {
        assert!(after[host].0 <= before[host].0 + SLACK_KIB, "{before:?}, then {after:?}");
        eventually("its files are closed", || {
            let (files, mappings) = agent.files_and_mappings();
            files <= before[host].1 && mappings == 0
        });
    }
}
