//! Networks that are not perfect, and more than one.

use std::env;
use std::process::Command;

use outboard::{Context, Op, TeamOptions};

use super::cable::{Cable, device_count, interface_count, sh};
use super::{agent_with, agents, checks_sizes, reduces_until_it_fails};
use crate::harness::{Agent, Job, MODES, OUTBOARD, Rank};

/// An agent whose link and fabric are on `device`, unless `flags` say otherwise.
pub fn agent_on(device: &str, name: &str, flags: &[&str]) -> Agent {
    let mut command = Command::new(OUTBOARD);
    command.env("OUTBOARD_RDMA_DEVICE", device);
    agent_with(command, name, flags)
}

/// An agent at each end of the cable.
fn agents_on(cable: &Cable, flags: &[&str]) -> [Agent; 2] {
    [0, 1].map(|end| agent_on(&cable.ends[end], &format!("a{end}"), flags))
}

/// A rank for each agent, at the other end of the cable.
fn job_across(cable: &Cable, agents: &[Agent], sizes: &str, body: fn(&Rank)) -> Job {
    Job::start_with(agents.len(), body, |rank| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env("OUTBOARD_AGENT", &agents[rank].address).env("SIZES", sizes);
        command.env("OUTBOARD_RDMA_DEVICE", &cable.ends[1 - rank]);
        command
    })
}

#[test]
#[ignore = "needs the lab"]
fn ends_with_unequal_mtus_use_the_smaller() {
    let cable = Cable::new([1500, 9000]);
    let agents = agents_on(&cable, &[]);
    job_across(&cable, &agents, "8,4K,200K", checks_sizes).finish();
    let (bytes, packets) = (cable.total("tx_bytes"), cable.total("tx_packets"));
    assert!(bytes > 6 * (200 << 10) && bytes / packets < 1500, "{bytes} bytes in {packets} packets");
    assert_eq!(cable.total("tx_dropped"), 0);
}

#[test]
#[ignore = "needs the lab"]
fn long_results_are_right_when_one_packet_in_a_hundred_is_lost() {
    let cable = Cable::new([1500; 2]);
    cable.ends.iter().for_each(|end| sh(&format!("tc qdisc add dev {end} root netem loss 1% limit 100000")));
    let agents = agents_on(&cable, &[]);
    job_across(&cable, &agents, "8,200,4K,50K,400K", checks_sizes).finish();
    let retries: u64 = cable.ends.iter().map(|end| device_count(end, "completer_retry_err")).sum();
    println!("{retries} retries in {} packets", cable.total("tx_packets"));
    assert!(retries > 0);
}

#[test]
#[ignore = "needs the lab"]
fn long_a_buffer_may_be_many_times_the_pool() {
    let agents = agents(2, &["--set", "chunk=16K", "--set", "pool=160K"]);
    Job::start(&agents, 2, &[("SIZES", "4M")], checks_sizes).finish();
}

#[test]
#[ignore = "needs the lab"]
fn long_a_fabric_that_goes_down_gives_an_error() {
    let cable = Cable::new([9000; 2]);
    let agents = agents_on(&cable, &["--set", "rdma.device=rxe0", "--set", "rdma.timeout_ms=3500"]);
    let job = Job::start(&agents, 2, &[], reduces_until_it_fails);
    job.arrive();
    sh(&format!("ip link set {} down", cable.ends[0]));
    for error in job.read_line() {
        assert!(error.contains("is unreachable"), "{error}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn long_a_host_link_that_goes_down_gives_an_error() {
    let cable = Cable::new([9000; 2]);
    let agent = [agent_on(&cable.ends[0], "a0", &[])];
    let job = job_across(&cable, &agent, "", reduces_until_it_fails);
    job.arrive();
    sh(&format!("ip link set {} down", cable.ends[0]));
    let error = job.read_line().remove(0);
    assert!(error.contains("lost agent a0"), "{error}");
    agent[0].empties();
}

#[test]
#[ignore = "needs the lab"]
fn long_each_team_runs_on_the_fabric_that_it_names() {
    let agents = agents(2, &["--fabric", "tcp,roce=verbs"]);
    for mode in MODES {
        let variables = [("OUTBOARD_PROGRESS", mode)];
        let job = Job::start(&agents, 2, &variables, |rank| {
            let context = Context::new().unwrap();
            let form = |fabric| context.team_from_env_with(&TeamOptions::default().fabric(fabric));
            let error = form("infiniband").unwrap_err().to_string();
            assert!(
                error.contains("no fabric \"infiniband\"") || error.contains("is RoCE, not InfiniBand"),
                "{error}"
            );
            for team in ["tcp", "roce"].map(|fabric| form(fabric).unwrap()) {
                rank.pause();
                let mut ones = vec![1; 100_000];
                team.allreduce(&mut ones, Op::Sum).unwrap();
                assert_eq!(ones, vec![2; 100_000]);
                rank.pause();
                team.close().unwrap();
            }
        });
        let over_tcp = ["tcp", "roce"].map(|_| {
            job.arrive();
            let before = interface_count("lo", "rx_bytes");
            job.proceed();
            job.arrive();
            let bytes = interface_count("lo", "rx_bytes") - before;
            job.proceed();
            bytes
        });
        job.finish();
        assert!(over_tcp[0] >= 800_000 && over_tcp[1] < 20_000, "{mode}: {over_tcp:?}");
    }
}
