//! The direct path, with keys from the agent's own registrations and from DOCA's RDMA bridge.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use outboard::Collective;
use rustix::process::Signal;
use serde_json::Value;

use super::network::Network;
use crate::direct::{
    Obstacle, check_guard_pattern, checks_every_collective, guards_its_buffer, is_all_direct, repeat_until,
};
use crate::doctor::Report;
use crate::harness::{Agent, Job, Memory, OUTBOARD, Operation, Rank, eventually, printed};
use crate::offload::floats;
use crate::service::handover::{busy, restart_each};

/// The libraries of both stand-ins.
fn library_path() -> String {
    ["LD_LIBRARY_PATH", "DOCA_STAND_IN_FOLDER"].map(|name| std::env::var(name).unwrap()).join(":")
}

fn start(network: &Network, machine: &str, name: &str, link: &str, doca: &str, settings: &[&str]) -> Agent {
    let mut command = Command::new(OUTBOARD);
    command.envs(network.variables(machine)).env("LD_LIBRARY_PATH", library_path());
    command.env("DOCA_STAND_IN", format!("scalable_function=1,dma_bytes=65536,{doca}"));
    command.env("OUTBOARD_RDMA_TIMEOUT_MS", "7000");
    let mut flags = vec!["--link", link, "--fabric", "verbs", "--set", "pool=8M", "--set", "spin=0us"];
    flags.extend(settings.iter().flat_map(|setting| ["--set", setting]));
    Agent::start_with(command, name, &flags)
}

fn on_host(network: &Network, name: &str, settings: &[&str]) -> Agent {
    start(network, "hdr", name, "shm", "", settings)
}

fn on_card(network: &Network, name: &str, doca: &str, settings: &[&str]) -> Agent {
    start(network, "bluefield-3", name, "doca", doca, settings)
}

/// A job with one rank on each agent.
fn job(agents: &[Agent], link: &str, variable: (&str, &str), body: fn(&Rank)) -> Job {
    let variables = [("OUTBOARD_LINK", link), ("LD_LIBRARY_PATH", &library_path()), variable];
    Job::start(agents, agents.len(), &variables, body)
}

fn status(agent: &Agent) -> String {
    printed(Command::new(OUTBOARD).args(["status", "--agent", &agent.address]))
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn direct_and_staged_agents_give_the_right_results_together() {
    let network = Network::new();
    network.set("relaxed", "");
    // A team's queue pairs then need completion queues of their own.
    network.set("max_cqe", "1400");
    let settings = [&[][..], &["direct=ON"], &["direct=false"]];
    let agents = [0, 1, 2].map(|index| on_host(&network, &format!("a{index}"), settings[index]));
    job(&agents, "shm", ("PATHS", "dds"), checks_every_collective).finish();

    assert!(status(&agents[0]).contains("fabric verbs: direct for ranks on the shm link"));
    assert!(
        status(&agents[2])
            .contains("staged for ranks on the shm link, because the config has `direct = \"off\"`")
    );
    let variables = network.variables("hdr");
    let variables = variables.each_ref().map(|(name, value)| (*name, &**value));
    Report::of(&agents[0].address, &[], &variables).has(
        "data path",
        "ok",
        "direct for ranks on the shm link",
    );
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn data_is_staged_beyond_the_quota_of_queue_pairs() {
    let network = Network::new();
    let agents = [("a0", 1), ("a1", 0), ("a2", 9)];
    let agents =
        agents.map(|(name, quota)| on_host(&network, name, &[&format!("quota.queue_pairs={quota}")]));
    job(&agents, "shm", ("PATHS", "?s?"), checks_every_collective).finish();
    // It has only the shared connections, each of which is made twice if both ends dial at once.
    assert!(network.commands(agents[1].pid(), "create_qp").len() <= 4);

    // The quota comes back when a team ends.
    let [first, _, last] = agents;
    let agents = [first, last];
    (0..2).for_each(|_| job(&agents, "shm", ("PATHS", "dd"), checks_every_collective).finish());
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn the_benchmark_counts_what_is_staged() {
    let network = Network::new();
    let staged_bytes = |direct: &str| {
        let mut bench = Command::new(OUTBOARD);
        bench
            .envs(network.variables("hdr"))
            .args(["bench", "bcast", "-n", "2", "--agents", "2", "--fabric", "verbs"]);
        bench.args(["--progress", "offload", "--sizes", "256K", "--iters", "20", "--json"]);
        bench.args(["--agent-set", "pool=8M", "--agent-set", direct]);
        serde_json::from_str::<Value>(&printed(&mut bench)).unwrap()["staged_bytes"].as_u64()
    };
    assert_eq!(staged_bytes("direct=off"), Some(256 << 10));
    // A rank that a busy machine makes late has its data staged.
    assert!((0..20).any(|_| staged_bytes("direct=auto") == Some(0)));
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn nothing_is_written_to_a_buffer_that_has_been_handed_back() {
    let run = |link: &str, ending: &str, is_cut: bool, expected: &str| {
        let network = Network::new();
        let agents =
            [("a0", if ending == "silence" { "silence=3s" } else { "silence=1min" }), ("a1", "silence=1min")];
        let agents = agents.map(|(name, silence)| match link {
            "shm" => on_host(&network, name, &[silence]),
            _ => on_card(&network, name, "", &[silence, "direct=on"]),
        });
        let cut = |is_on| {
            if is_on { network.set("cut", "") } else { fs::remove_file(network.path("cut")).unwrap() }
        };
        let obstacle = if is_cut { Obstacle::CutLink(&cut) } else { Obstacle::StoppedPeer };
        let error =
            check_guard_pattern(&agents, job(&agents, link, ("ENDING", ending), guards_its_buffer), obstacle);
        assert!(error.contains(expected), "{error}");
    };
    thread::scope(|scope| {
        for (link, ending, is_cut, expected) in [
            ("shm", "abort", false, "rank 0 aborted"),
            ("shm", "abort", true, "rank 0 aborted"),
            ("shm", "timeout", false, "timed out"),
            ("shm", "silence", false, "is unreachable"),
            ("shm", "silence", true, "is unreachable"),
            ("doca", "abort", false, "rank 0 aborted"),
        ] {
            scope.spawn(move || run(link, ending, is_cut, expected));
        }
    });
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_stopped_agent_keeps_a_buffer_until_it_is_dead() {
    let network = Network::new();
    let agents = ["a0", "a1"].map(|name| on_host(&network, name, &[]));
    let job = job(&agents, "shm", ("PATHS", ""), |rank| {
        let (context, team) = rank.join();
        let mut buffer = context.buffer::<u8>(1 << 17).ok();
        repeat_until(
            &team,
            || buffer = team.ibcast(buffer.take().unwrap(), 1).unwrap().wait().ok(),
            is_all_direct,
        );
        if rank.rank == 1 {
            return rank.pause();
        }
        let mut request = team.ibcast(buffer.unwrap(), 1).unwrap();
        team.payload_counts().unwrap();
        rank.pause();
        team.abort();
        request.wait_timeout(Duration::MAX).unwrap_err();
        assert!(!request.is_released());
        rank.pause();
        eventually("the buffer is handed back", || request.is_released());
    });
    job.arrive();
    agents[0].stop();
    job.ranks[0].write_line("go");
    assert_eq!(job.ranks[0].read_line(), "here");
    agents[0].signal(Signal::KILL);
    job.proceed();
    job.finish();
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_card_moves_data_from_host_to_host_with_the_keys_of_doca_s_bridge() {
    let network = Network::new();
    network.set("relaxed", "");
    let agents = [("a0", "direct=on"), ("a1", "direct=on"), ("a2", "direct=auto")];
    let agents = agents.map(|(name, direct)| on_card(&network, name, "", &[direct]));
    job(&agents, "doca", ("PATHS", "dds"), checks_every_collective).finish();
    assert!(status(&agents[0]).contains("direct for ranks on the doca link"));
    assert!(status(&agents[2]).contains("no card has run the direct path"));
}

/// A rank's death revokes its keys, which breaks the queue pair of a peer that puts to it.
#[test]
#[ignore = "needs the verbs stand-in"]
fn a_rank_that_dies_behind_a_card_harms_only_its_own_team() {
    let network = Network::new();
    let agents = ["a0", "a1"].map(|name| on_card(&network, name, "", &["direct=on"]));
    let start = || {
        job(&agents, "doca", ("PATHS", ""), |rank| {
            let (context, team) = rank.join();
            let mut alltoall =
                Operation::new(&context, &team, floats(Collective::Alltoall, 1 << 18), Memory::Library, 1);
            repeat_until(&team, || alltoall.check(&team), is_all_direct);
            rank.report("here");
            if rank.read_line() == "finish" {
                return repeat_until(&team, || alltoall.check(&team), is_all_direct);
            }
            alltoall.check(&team);
            rank.report("here");
            let error = loop {
                if let Err(error) = alltoall.try_post(&team).and_then(|request| Ok(request.wait()?)) {
                    break error;
                }
            };
            rank.report(error);
        })
    };
    let (victim, bystander) = (start(), start());
    [&victim, &bystander].into_iter().for_each(Job::arrive);
    victim.proceed();
    victim.arrive();
    victim.ranks[1].signal(Signal::KILL);
    let error = victim.ranks[0].read_line();
    assert!(error.contains("rank 1 exited or was killed"), "{error}");
    bystander.ranks.iter().for_each(|rank| rank.write_line("finish"));
    bystander.finish();
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_card_stages_when_a_self_test_fails() {
    let network = Network::new();
    let at_start =
        [("own_keys=0", "sending from the memory"), ("doca_rdma_bridge_get_dev_pd=1", "get_dev_pd failed")];
    let mut agents = Vec::from(at_start.map(|(doca, reason)| {
        let agent = on_card(&network, doca, doca, &["direct=on"]);
        let status = status(&agent);
        assert!(status.contains("because the self-test has failed") && status.contains(reason), "{status}");
        agent
    }));
    // The keys of imports are refused, or reach other memory than the host's. Only a client's memory shows that.
    agents.extend(
        ["imported_keys=0", "imported_keys=2"].map(|doca| on_card(&network, doca, doca, &["direct=on"])),
    );
    let job = job(&agents, "doca", ("PATHS", ""), |rank| {
        let (context, team) = rank.join();
        let mut alltoall =
            Operation::new(&context, &team, floats(Collective::Alltoall, 1 << 16), Memory::Library, 1);
        (0..2).for_each(|_| alltoall.check(&team));
        rank.pause();
        alltoall.poison();
        (0..3).for_each(|_| alltoall.check(&team));
        team.close().unwrap();
    });
    job.arrive();
    for agent in &agents[2..] {
        // Only a self-test destroys a completion queue here.
        eventually("the second self-test has run", || network.commands(agent.pid(), "destroy_cq").len() >= 2);
    }
    job.proceed();
    job.finish();
    assert!(agents.iter().all(|agent| agent.figures().direct_bytes == 0));
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_job_goes_on_through_handovers_and_is_direct_afterwards() {
    let network = Network::new();
    let mut agents = ["a0", "a1"].map(|name| on_host(&network, name, &[]));
    let busy_job = job(&agents, "shm", ("PATHS", ""), busy);
    restart_each(&mut agents, busy_job, 4);

    let waiting_job = job(&agents, "shm", ("PATHS", ""), |rank| {
        let (context, team) = rank.join();
        let mut buffer = context.buffer::<u8>(1 << 17).ok();
        for _ in 0..3 {
            let bcast = || buffer = team.ibcast(buffer.take().unwrap(), 1).unwrap().wait().ok();
            repeat_until(&team, bcast, is_all_direct);
            team.barrier().unwrap();
            rank.pause();
        }
    });
    for index in [0, 1, 0] {
        waiting_job.arrive();
        agents[index].restart();
        waiting_job.proceed();
    }
    waiting_job.finish();
}
