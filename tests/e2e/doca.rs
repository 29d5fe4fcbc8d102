//! What is particular to the `doca` link. `cargo xtask ci doca` runs these, and the other tests over that link.

use std::process::{Command, Stdio};

use outboard::{Collective, Context, Error, Fault};
use rustix::process::Signal;

use crate::doctor::Report;
use crate::harness::{Agent, Job, Memory, OUTBOARD, Operation, Rank, eventually, printed, unique_address};
use crate::memory;
use crate::offload::floats;

const BY_NAME: (&str, &str) = ("OUTBOARD_LINK", "doca");
const FLAGS: [&str; 4] = ["--link", "doca", "--set", "pool=8M"];

fn outboard(stand_in: &str) -> Command {
    let mut command = Command::new(OUTBOARD);
    command.env("DOCA_STAND_IN", stand_in);
    command
}

fn agent(name: &str, stand_in: &str) -> Agent {
    Agent::start_with(outboard(stand_in), name, &FLAGS)
}

fn reduces(rank: &Rank) {
    let (context, team) = rank.join();
    assert_eq!(context.link(), "doca");
    for (memory, bytes) in Memory::ALL.into_iter().zip([8, 100 << 10, 1 << 20]) {
        Operation::new(&context, &team, floats(Collective::Allreduce, bytes), memory, 1).check(&team);
    }
    team.close().unwrap();
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn control_calls_need_no_socket() {
    for stand_in in
        ["", "event_mode=0,close_us=20000", "event_mode=0,notify=0,quiet=1,message_bytes=32,sends=1"]
    {
        let start = |name| {
            let address = unique_address().replace('@', "doca:");
            Agent::start_with(outboard(stand_in), name, &["--link", "shm,doca", "--listen", &address])
        };
        Job::start(&["a0", "a1"].map(start), 5, &[("DOCA_STAND_IN", stand_in)], reduces).finish();
    }
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn the_link_is_chosen_only_by_name() {
    let (both, only) = (Agent::start("both", &["--link", "doca,shm"]), agent("only", ""));
    let context = |agent: &Agent| Context::builder().agent(&agent.address);
    assert_eq!(context(&both).build().unwrap().link(), "shm");
    assert_eq!(context(&both).link("DOCA").build().unwrap().link(), "doca");
    assert!(context(&only).build().unwrap_err().to_string().contains("set OUTBOARD_LINK=doca"));
    let error = Context::builder().agent("doca:nobody").build().unwrap_err().to_string();
    assert!(error.contains("Comch service \"nobody\" does not accept"), "{error}");
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn the_doctor_tests_the_link() {
    let address = unique_address().replace('@', "doca:");
    let _agent = Agent::start("a0", &["--link", "doca", "--listen", &address]);
    Report::of(&address, &[], &[]).has_tested_the_hardware("doca").has("doca", "ok", "DOCA stand-in").has(
        "link doca",
        "ok",
        "1 MiB verified",
    );
    Report::of(&address, &[], &[("LD_LIBRARY_PATH", "")]).has("agent", "failed", "DOCA");
    let broken = agent("broken", "copy=40");
    Report::of(&broken.address, &[], &[]).has("link doca", "failed", "doca.representor");
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn exports_are_cached_within_bounds_and_not_after_a_failure() {
    let agents = [agent("a0", "")];
    let job =
        Job::start(&agents, 2, &[BY_NAME, memory::THREE_BUFFERS], memory::keeps_registrations_within_bounds);
    job.arrive();
    job.proceed();
    job.finish();
    Report::of(&agents[0].address, &[], &[("OUTBOARD_MEMORY_CACHE", "off")]).has(
        "memory doca",
        "warning",
        "cache is off",
    );
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn the_doctor_finds_an_export_that_outlives_its_map() {
    let agent = agent("a0", "");
    Report::of(&agent.address, &[], &[("DOCA_STAND_IN", "immortal_exports=1")]).has(
        "revocation doca",
        "failed",
        "had ended",
    );
}

#[test]
#[ignore = "needs root and the DOCA stand-in"]
fn as_root_the_doctor_finds_what_the_service_s_user_lacks() {
    // The build folder may be closed to other users.
    let folder = tempfile::tempdir().unwrap();
    let stand_in = std::env::var("DOCA_STAND_IN_FOLDER").unwrap();
    let script = r#"cp -a "$1"/* "$2" . && chmod -R a+rX ."#;
    printed(Command::new("sh").current_dir(&folder).args(["-c", script, "sh", &stand_in, OUTBOARD]));
    let report = |settings| {
        let variables = [("DOCA_STAND_IN", settings), ("LD_LIBRARY_PATH", folder.path().to_str().unwrap())];
        let command = Command::new(folder.path().join("outboard"));
        Report::by(command, &unique_address(), &["--service-user", "daemon"], &variables)
    };
    report("").has("comch server", "ok", "the user daemon can");
    report("privileged=1").has("comch server", "warning", "AmbientCapabilities");
}

/// What an agent says if it cannot start.
fn refusal(mut command: Command, flags: &[&str]) -> Option<String> {
    command.args(["agent", "--exit-with-stdin", "--listen", &unique_address()]).args(FLAGS).args(flags);
    let output = command.stdin(Stdio::null()).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{}: {said}", output.status);
    (!output.status.success()).then_some(said)
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn a_wrong_device_is_named_with_the_right_ones() {
    let said = |stand_in, setting| refusal(outboard(stand_in), &["--set", setting]);
    for setting in ["doca.device=03:00.0", "doca.device=mlx5_0", "doca.representor=0000:B1:00.0"] {
        assert_eq!(said("", setting), None);
    }
    let devices = "0000:02:00.0 (mlx5_9, unsuitable), 0000:03:00.0 (mlx5_0)";
    assert!(said("", "doca.device=mlx5_9").unwrap().contains(devices));
    assert!(said("", "doca.representor=17:00.0").unwrap().contains("0000:b1:00.2, 0000:b1:00.0"));
    assert!(said("capable=0", "workers=0").unwrap().contains("DPU mode"));
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn a_device_that_cannot_be_used_does_not_end_the_search() {
    for stand_in in ["first_capable=1", "doca_devinfo_get_ibdev_name=1", "first_capable=1,doca_dev_open=1"] {
        assert_eq!(refusal(outboard(stand_in), &[]), None, "{stand_in}");
    }
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn doca_s_own_log_reaches_ours_and_the_error() {
    let said = refusal(outboard("doca_comch_server_create=1"), &["--set", "log_format=json"]).unwrap();
    let mut lines =
        said.lines().filter(|line| line.contains("the firmware has refused doca_comch_server_create"));
    let record: serde_json::Value = serde_json::from_str(lines.next().unwrap()).unwrap();
    assert_eq!(record["log.logger"], "doca");
    assert!(lines.next().unwrap().contains("cannot offer host link doca"), "{said}");
}

/// No descriptor fits a message, so the agent has to read the close from the memory of a rank that is leaving.
#[test]
#[ignore = "needs the DOCA stand-in"]
fn a_close_that_is_posted_just_before_the_exit_arrives() {
    let small = "message_bytes=32";
    let agents = [agent("a0", small)];
    for _ in 0..5 {
        Job::start(&agents, 2, &[BY_NAME, ("DOCA_STAND_IN", small)], |rank| {
            let (_context, team) = rank.join();
            team.barrier().unwrap();
            if rank.rank == 0 {
                // Long enough for the agent to fall asleep.
                std::thread::sleep(std::time::Duration::from_millis(20));
            } else {
                team.close().unwrap();
            }
        })
        .finish();
    }
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn a_killed_rank_is_named_and_leaves_nothing() {
    let agents = [agent("a0", ""), agent("a1", "notify=0")];
    for victim in 0..3 {
        let mut job = Job::start(&agents, 3, &[BY_NAME, ("VICTIM", &victim.to_string())], |rank| {
            let (context, team) = rank.join();
            let signature = floats(Collective::Allreduce, 2 << 20);
            let mut operation = Operation::new(&context, &team, signature, Memory::Plain, 1);
            operation.check(&team);
            rank.report("here");
            let error =
                std::iter::repeat_with(|| operation.post(&team).wait()).find_map(Result::err).unwrap();
            assert_eq!(*error.error(), Error::Fault(Fault::RankDied { rank: rank.setting("VICTIM") }));
        });
        job.arrive();
        job.ranks.remove(victim).signal(Signal::KILL);
        job.finish();
    }
    agents.iter().for_each(Agent::empties);
    Job::start(&agents, 3, &[BY_NAME], reduces).finish();
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn a_killed_agent_is_reported_and_the_buffers_come_back() {
    for stand_in in ["", "quiet=1"] {
        let agents = [agent("a0", "")];
        let job = Job::start(&agents, 2, &[BY_NAME, ("DOCA_STAND_IN", stand_in)], |rank| {
            let (context, team) = rank.join();
            let request = (rank.rank == 0)
                .then(|| team.iallreduce(context.buffer::<f32>(1 << 16).unwrap(), outboard::Op::Sum));
            rank.pause();
            if let Some(request) = request {
                let failed = request.unwrap().wait().map(drop).unwrap_err();
                assert!(matches!(failed.error(), Error::AgentLost { .. }), "{failed}");
                assert!(failed.into_buffers().is_ok());
            }
        });
        job.arrive();
        agents[0].signal(Signal::KILL);
        job.proceed();
        job.finish();
    }
}

/// Far more descriptors than Comch has room for, from a rank that then makes no call.
#[test]
#[ignore = "needs the DOCA stand-in"]
fn what_the_window_cannot_take_is_fetched() {
    const REQUESTS: u64 = 900;
    let agents = [agent("a0", "")];
    let job = Job::start(&agents, 1, &[BY_NAME], |rank| {
        let (context, team) = rank.join();
        // The second round crosses the end of the ring.
        for _ in 0..2 {
            let signature = |seed| floats(Collective::Allreduce, 4 + seed % 60 * 4);
            let new = |seed| Operation::new(&context, &team, signature(seed), Memory::Plain, seed);
            let mut operations: Vec<_> = (0..REQUESTS).map(new).collect();
            rank.pause();
            let requests: Vec<_> = operations.iter_mut().map(|operation| operation.post(&team)).collect();
            rank.pause();
            requests.into_iter().for_each(|request| request.wait().unwrap());
            operations.iter_mut().for_each(Operation::verify);
        }
    });
    for round in 1..=2 {
        job.arrive();
        agents[0].stop();
        job.proceed();
        job.arrive();
        job.ranks[0].stop();
        agents[0].signal(Signal::CONT);
        eventually("all are done", || agents[0].figures().requests_done == round * REQUESTS);
        job.ranks[0].signal(Signal::CONT);
        job.proceed();
    }
    job.finish();
}

/// Says `right` or `failed`, and never has a wrong result.
fn tries(rank: &Rank) {
    let attempt = || -> outboard::Result<()> {
        let team = Context::new()?.team_from_env()?;
        let input: Vec<u32> = (0..20_000).collect();
        let (_, output) = team.iallreduce((input.clone(), vec![0; 20_000]), outboard::Op::Sum)?.wait()?;
        assert_eq!(output, input);
        team.close()
    };
    rank.report(if attempt().is_ok() { "right" } else { "failed" });
}

/// Fails each call and each task in turn. The stand-in aborts if the cleaning up is out of order.
#[test]
#[ignore = "needs the DOCA stand-in"]
fn any_failure_in_the_agent_costs_at_most_one_client() {
    let any = |call: u32| format!("any={call}");
    // The first three calls list the devices and query one that is of no use anyway.
    let started = (4..).find(|&call| refusal(outboard(&any(call)), &[]).is_none()).unwrap();
    assert!(started > 10);
    let mut outcomes = Vec::new();
    for call in started.. {
        let agents = [agent("a0", &any(call))];
        let outcome = || Job::start(&agents, 1, &[BY_NAME], tries).read_line().remove(0);
        outcomes.push(outcome());
        if outcomes.ends_with(&["right"; 3].map(String::from)) {
            break;
        }
        // The one failure has happened, or happens now.
        assert!(outcome() == "right" || outcomes.last().unwrap() == "right", "call {call}");
    }
    assert!(outcomes.len() > 40, "{outcomes:?}");
}

#[test]
#[ignore = "needs the DOCA stand-in"]
fn any_failure_in_a_rank_is_an_error() {
    let address = unique_address();
    let comch = address.replace('@', "doca:");
    let mut agents = [Agent::start("a0", &["--link", "doca", "--listen", &address, "--listen", &comch])];
    let outcome = |call: u32| {
        let variables = [("OUTBOARD_AGENT", &*comch), ("DOCA_STAND_IN", &format!("any={call}"))];
        let job = Job::start(&agents, 1, &variables, tries);
        let said = job.read_line().remove(0);
        job.finish();
        said
    };
    // The first 40 or so are the calls of the set-up. How many polls follow, whose failure does no harm, depends on timing.
    assert!((1..=120).filter(|&call| outcome(call) == "failed").count() > 40);
    assert_eq!(outcome(0), "right");
    eventually("no client is left", || agents[0].figures().client_count == 0);
    assert!(agents[0].status().is_none());
}
