//! What real adapters do and Soft-RoCE does not. `cargo xtask ci verbs` runs these on the stand-in for libibverbs.

#[cfg(feature = "doca")]
mod direct;
mod network;

use std::time::Duration;
use std::{fs, thread};

use outboard::{Collective, Context, Op};
use rustix::process::Signal;

use self::network::Network;
use crate::doctor::Report;
use crate::harness::{Agent, Job, Memory, Operation, Rank, eventually, unique_address};
use crate::offload::floats;
use crate::service::isolation::parks_idle_clients;

fn reduces(rank: &Rank) {
    let (context, team) = rank.join();
    for (memory, bytes) in Memory::ALL.into_iter().zip([8, 100 << 10, 1 << 20]) {
        Operation::new(&context, &team, floats(Collective::Allreduce, bytes), memory, 1).check(&team);
    }
    team.close().unwrap();
}

/// Says "here" after its first allreduce. After each line from the test it runs another, and says how that ended.
fn reduces_on_request(rank: &Rank) {
    let (_context, team) = rank.join();
    team.barrier().unwrap();
    rank.report("here");
    loop {
        rank.read_line();
        let mut ones = vec![1; 50_000];
        match team.allreduce(&mut ones, Op::Sum) {
            Ok(()) => rank.report(ones == [rank.size as i32; 50_000]),
            Err(error) => rank.report(error),
        }
    }
}

/// Runs a job of one rank, and returns the device of its queue pair.
fn device_of_a_rank(network: &Network, agent: &[Agent]) -> String {
    let job = network.job(agent, 1, reduces);
    let pid = job.ranks[0].pid();
    job.finish();
    network.commands(pid, "create_qp").concat().replace("create_qp ", "")
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_bluefield_s_representors_are_never_queried() {
    for (machine, function) in [("bluefield-2", "mlx5_2"), ("bluefield-3", "mlx5_3")] {
        let network = Network::new();
        let agents = ["a0", "a1"].map(|name| network.agent(machine, name, &[]));
        // The link and the fabric each look at four devices.
        let queries = network.commands(agents[0].pid(), "query_");
        assert!(queries.len() <= 2 * 13, "{queries:?}");
        network.job(&agents, 3, reduces).finish();
        let pairs = network.commands(agents[0].pid(), "create_qp");
        assert!(pairs.len() >= 3 && pairs.iter().all(|pair| pair.ends_with(function)), "{pairs:?}");

        let named = network.agent(machine, "named", &["rdma.device=mlx5_2"]);
        assert_eq!(network.commands(named.pid(), "open mlx5_0").len(), 1, "only the fabric searches");
    }
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_connection_reads_no_table_until_an_event_has_changed_it() {
    let network = Network::new();
    let agents = ["a0", "a1"].map(|name| network.agent("hdr", name, &[]));
    let reads =
        || ["query_pkey mlx5_5", "query_gid"].map(|kind| network.commands(agents[0].pid(), kind).len());
    assert_eq!(reads(), [2 * 10, 2 * 2]);
    network.job(&agents, 4, reduces).finish();
    assert_eq!(reads(), [2 * 10, 2 * 2]);
    network.set("events/gid_change", "");
    network.job(&agents[..1], 2, reduces).finish();
    assert_eq!(reads(), [3 * 10, 2 * 2 + 1]);
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn metrics_follow_the_port_in_use() {
    let network = Network::new();
    for (device, port) in (1..=20).map(|port| ("mlx5_0", port)).chain([("mlx5_2", 1), ("mlx5_3", 1)]) {
        let folder = network.path(&format!("class/infiniband/{device}/ports/{port}/hw_counters"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("packet_seq_err"), "7\n").unwrap();
    }
    let sysfs = format!("metrics.sysfs={}", network.path("").display());
    let agent = network.agent("bluefield-3", "a0", &["metrics.listen=127.0.0.1:0", &sysfs]);
    let (_, page) = crate::operators::get(agent.read_line().strip_prefix("metrics ").unwrap(), "/metrics");
    let series: Vec<_> = page.lines().filter(|line| line.starts_with("outboard_rdma_port")).collect();
    assert!(matches!(series[..], [only] if only.contains("mlx5_3") && only.ends_with(" 7")), "{series:?}");
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn results_are_whole_when_writes_overtake_each_other() {
    let network = Network::new();
    network.set("relaxed", "");
    let agents = ["a0", "a1"].map(|name| network.agent("bluefield-3", name, &[]));
    let job = network.job(&agents, 2, |rank| {
        let (context, team) = rank.join();
        for (round, count) in (1..40u32).zip([4, 4000].into_iter().cycle()) {
            let mut buffer = context.buffer::<u32>(count).unwrap();
            buffer.fill(round);
            let mut request = team.iallreduce(buffer, Op::Sum).unwrap();
            while !request.test().unwrap() {
                thread::yield_now();
            }
            assert_eq!(request.wait().unwrap()[count - 1], 2 * round);
        }
        team.close().unwrap();
    });
    job.finish();
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_rank_chooses_its_port_against_the_agent_s() {
    let network = Network::new();
    let hdr = [network.agent("hdr", "hdr", &[])];
    assert_eq!(device_of_a_rank(&network, &hdr), "mlx5_8");
    assert_eq!(network.commands(hdr[0].pid(), "create_qp"), ["create_qp mlx5_5"]);

    // The card's function has only a link-local address at first, and then one on the management network.
    let card = [network.agent("bluefield-2", "card", &[])];
    assert_eq!(device_of_a_rank(&network, &card), "mlx5_7");
    network.edit("bluefield-2", "fe80::102", "fe80::102,192.0.2.102");
    network.set("events/gid_change", "");
    assert_eq!(device_of_a_rank(&network, &card), "mlx5_6");
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_hop_with_a_small_mtu_is_named_when_the_rank_attaches() {
    for (sender, way) in [("mlx5_7", "to"), ("mlx5_3", "from")] {
        let network = Network::new();
        network.set(&format!("mtu-{sender}"), "1024");
        let agent = [network.agent("bluefield-3", "a0", &["silence=200ms"])];
        let error =
            network.job(&agent, 1, |rank| rank.report(Context::new().unwrap_err())).read_line().remove(0);
        assert!(
            error.contains(&format!("4096 bytes {way} the agent")) && error.contains("pf0hpf"),
            "{error}"
        );
        agent[0].empties();

        // A change of the MTU raises no event.
        network.edit("bluefield-3", "4096", "1024");
        network.job(&agent, 1, reduces).finish();
    }
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn the_agent_exits_when_the_driver_has_been_restarted() {
    let network = Network::new();
    let mut agents = ["busy", "idle"].map(|name| network.agent("bluefield-3", name, &[]));
    let job = network.job(&agents[..1], 1, reduces_on_request);
    job.arrive();
    network.set("events/restart", "");
    for agent in &mut agents {
        eventually("it exits", || agent.status().is_some());
        assert_eq!(agent.status().unwrap().code(), Some(1));
    }
    job.proceed();
    assert!(job.read_line()[0].contains("mlx5_7 has failed"));
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn an_outage_of_the_link_and_the_fabric_is_ridden_out() {
    let network = Network::new();
    let agents = ["a0", "a1"].map(|name| network.agent("bluefield-3", name, &["silence=30s"]));
    let job = network.job(&agents, 2, reduces_on_request);
    job.arrive();
    network.set("cut", "");
    job.proceed();
    thread::sleep(Duration::from_secs(4));
    fs::remove_file(network.path("cut")).unwrap();
    assert_eq!(job.read_line(), ["true"; 2]);
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn an_outage_that_outlasts_the_silence_ends_the_link() {
    let network = Network::new();
    let agent = [network.agent("bluefield-3", "a0", &["silence=200ms"])];
    let job = network.job(&agent, 1, reduces_on_request);
    job.arrive();
    network.set("cut", "");
    job.proceed();
    assert!(job.read_line()[0].contains("lost agent a0"));
    agent[0].empties();
}

/// The adapters would retry for longer than the test waits, so only the sockets can report these exits.
#[test]
#[ignore = "needs the verbs stand-in"]
fn an_exit_is_reported_without_waiting_for_the_silence() {
    for settings in [&["silence=1h"][..], &["silence=1h", "listen=127.0.0.1:0"]] {
        let network = Network::new();
        let agent = [network.agent("bluefield-3", "a0", settings)];
        let start = || Some(network.job(&agent, 2, reduces_on_request)).inspect(Job::arrive).unwrap();
        let (first, second) = (start(), start());
        first.ranks[1].signal(Signal::KILL);
        first.ranks[0].write_line("go");
        assert!(first.ranks[0].read_line().contains("rank 1 exited or was killed"));
        second.proceed();
        assert_eq!(second.read_line(), ["true"; 2]);

        agent[0].signal(Signal::KILL);
        second.proceed();
        assert!(second.read_line().iter().all(|error| error.contains("it has exited")));
    }
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn idle_clients_are_not_polled() {
    let network = Network::new();
    let agent = [network.agent("bluefield-3", "a0", &["spin=1h", "metrics.listen=127.0.0.1:0"])];
    let (metrics, variables) = (agent[0].read_line(), network.variables("host"));
    let variables = variables.each_ref().map(|(name, value)| (*name, &**value));
    parks_idle_clients(&agent, metrics.strip_prefix("metrics ").unwrap(), &variables);
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_job_runs_while_the_queue_pairs_of_another_are_being_created() {
    let network = Network::new();
    let agents = ["a0", "a1"].map(|name| network.agent("bluefield-3", name, &["silence=1h"]));
    let bystanders = [0, 1].map(|index| network.job(&agents[index..][..1], 1, reduces_on_request));
    let newcomer = network.job(&agents, 2, |rank| {
        let context = Context::new().unwrap();
        rank.pause();
        context.team_from_env().unwrap().barrier().unwrap();
    });
    bystanders.iter().chain([&newcomer]).for_each(Job::arrive);
    let created =
        || agents.iter().map(|agent| network.commands(agent.pid(), "create_qp").len()).sum::<usize>();
    let before = created();
    network.set("slow_firmware", "");
    newcomer.proceed();
    eventually("an agent creates a queue pair", || created() > before);
    for bystander in &bystanders {
        bystander.proceed();
        assert_eq!(bystander.read_line(), ["true"]);
    }
    fs::remove_file(network.path("slow_firmware")).unwrap();
    newcomer.finish();
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn more_peers_than_a_completion_queue_holds_get_another() {
    let network = Network::new();
    // That is room for two peers.
    network.set("max_cqe", "1400");
    let agents = ["a0", "a1", "a2", "a3", "a4"].map(|name| network.agent("bluefield-3", name, &[]));
    let job = network.job(&agents, 5, |rank| {
        let (context, team) = rank.join();
        Operation::new(&context, &team, floats(Collective::Alltoall, 64 << 10), Memory::Library, 1)
            .check(&team);
        team.close().unwrap();
    });
    job.finish();
    // One is the client's.
    assert!(network.commands(agents[0].pid(), "create_cq").len() >= 3);
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn the_doctor_tests_the_hardware_and_advises_on_the_card_s_network() {
    let network = Network::new();
    network.set("relaxed", "");
    let agent = network.agent("bluefield-3", "a0", &[]);
    let report = |machine, address: &str| {
        let variables = network.variables(machine);
        Report::of(address, &[], &variables.each_ref().map(|(name, value)| (*name, &**value)))
    };
    report("host", &agent.address).has_tested_the_hardware("rdma").has("queue pairs", "ok", "at least 160");
    report("bluefield-2", &unique_address()).has("rdma", "warning", "only link-local");
    network.edit("bluefield-2", "fe80::102", "192.0.2.102");
    report("bluefield-2", &unique_address()).has("rdma", "warning", "pf0hpf");
}

#[test]
#[ignore = "needs the verbs stand-in"]
fn a_job_goes_on_through_handovers() {
    let network = Network::new();
    let mut agents = ["a0", "a1"].map(|name| network.agent("bluefield-3", name, &[]));
    let job = network.job(&agents, 3, crate::service::handover::busy);
    crate::service::handover::restart_each(&mut agents, job, 4);
}
