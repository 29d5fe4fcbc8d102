//! `outboard status`, the flight recorder and the log.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, slice};

use outboard::Op;
use outboard_proto::control::TeamsRequest;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{NAME, complaint, items, json, outboard, printed};
use crate::harness::{Agent, Job, OUTBOARD, Rank, agents, eventually, unique_address};
use crate::security::CredentialSet;

/// Does three allreduces. Rank `late` posts the fourth only when it is told to.
fn held_up(agents: &[Agent], ranks: usize, late: usize, variables: &[(&str, &str)]) -> Job {
    let late = late.to_string();
    let job = Job::start(
        agents,
        ranks,
        &[&[("OUTBOARD_JOB", NAME), ("LATE", &late)], variables].concat(),
        |rank| {
            let (_, team) = rank.join();
            (0..3).for_each(|_| team.allreduce(&mut [1], Op::Sum).unwrap());
            rank.report("here");
            if rank.rank == rank.setting::<usize>("LATE") {
                rank.read_line();
            }
            let mut values = [1i64; 2];
            rank.report(team.allreduce(&mut values, Op::Sum).map_or(-1, |()| values[0]));
        },
    );
    job.arrive();
    job
}

fn status(agent: &Agent, flags: &[&str]) -> Value {
    json(outboard(slice::from_ref(agent), &["status"]).args(flags))
}

#[test]
fn any_agent_names_the_late_rank_even_past_a_silent_one() {
    // There are enough agents for a tree with an inner node. The long `silence` keeps a stopped agent from being
    // declared unreachable.
    let agents = agents(7, &["--set", "silence=1h", "--set", "pool=8M"]);
    let job = held_up(&agents, 9, 8, &[]);
    let patiently = ["--wait", "30s"];
    eventually("the others have posted", || {
        let wait = &status(&agents[0], &patiently)["teams"][0]["waiting"];
        wait["late_ranks"] == json!([8]) && wait["waited_ns"].as_u64() > Some(100_000_000)
    });
    for agent in &agents {
        let team = &status(agent, &patiently)["teams"][0];
        assert_eq!((&team["job"], &team["state"]), (&json!(NAME), &json!("active")));
        let wait = &team["waiting"];
        let facts = json!([wait["operation"], wait["collective"], wait["bytes"], wait["late_ranks"]]);
        assert_eq!(facts, json!([3, "allreduce", 16, [8]]));
        assert!(wait["waited_ns"].as_u64() > Some(100_000_000));
        assert!(
            items(&team["agents"])
                .iter()
                .all(|agent| agent["state"] == "answered" && agent["completed"] == 3)
        );
    }
    let text = printed(outboard(&agents, &["status"]).args(patiently));
    println!("{text}");
    assert_eq!(text.matches("for rank 8 on a1 to post it").count(), 1, "{text}");
    assert!(!text.contains('\x1b') && text.contains("<b>\\u{1b}[2J\\n=é"), "{text}");
    assert_eq!(status(&agents[0], &["--job", "other"])["teams"], json!([]));

    eventually("top shows the stall", || {
        let top = printed(&mut outboard(&agents[..1], &["top", "--once", "--interval", "100ms"]));
        top.contains("stalled\n  allreduce has waited") && top.contains("for rank 8 on a1")
    });

    // The tree's root lies on the path from the last agent to most of the others.
    agents[0].stop();
    let mut team = Value::Null;
    eventually("all the others answer", || {
        team = status(&agents[6], &["--wait", "1s"])["teams"][0].take();
        items(&team["agents"]).iter().filter(|agent| agent["state"] == "answered").count() == 6
    });
    assert_eq!(json!([team["agents"][0]["name"], team["agents"][0]["state"]]), json!(["a0", "silent"]));
    assert_eq!(team["waiting"]["late_ranks"], json!([8]));
    agents[0].signal(Signal::CONT);

    job.ranks[8].write_line("go");
    assert_eq!(job.read_line(), ["9"; 9]);
    job.finish();
}

#[test]
fn the_recorder_and_the_log_outlive_a_killed_rank() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$@" 2>"$0""#]).arg(log.path()).arg(OUTBOARD);
    let agents = [Agent::start_with(command, "a0", &["--set", "log=debug", "--set", "log_format=JSON"])];
    let job = held_up(&agents, 2, 1, &[]);
    eventually("rank 0 has posted", || status(&agents[0], &[])["teams"][0]["waiting"]["operation"] == 3);
    job.ranks[1].signal(Signal::KILL);
    assert_eq!(job.ranks[0].read_line(), "-1");
    eventually("the team is gone", || agents[0].figures().team_count == 0);

    // A later job overwrites the flight recorder's ring.
    Job::start(&agents, 1, &[], |rank| {
        let (_, team) = rank.join();
        (0..1500).for_each(|_| team.barrier().unwrap());
    })
    .finish();
    let team = status(&agents[0], &["--recent", "9"])["agents"][0]["ended_teams"][0].take();
    assert!(team["fault"].as_str().unwrap().contains("rank 1 exited or was killed"), "{team}");
    assert_eq!(json!([team["waiting"]["operation"], team["waiting"]["late_ranks"]]), json!([3, [1]]));
    let recent: Vec<Value> =
        items(&team["recent"]).iter().map(|op| json!([op["number"], op["bytes"]])).collect();
    assert_eq!(recent, [json!([0, 4]), json!([1, 4]), json!([2, 4])]);
    let text = printed(&mut outboard(&agents, &["status"]));
    println!("{text}");
    assert!(text.contains("failed, ended") && text.contains("dead: 1") && !text.contains("closed"), "{text}");

    let log = fs::read_to_string(log.path()).unwrap();
    let events: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for event in &events {
        assert!(humantime::parse_rfc3339(event["@timestamp"].as_str().unwrap()).is_ok());
        assert!(event["ecs.version"].is_string() && event["service.node.name"] == "a0", "{event}");
    }
    let own =
        events.iter().filter(|event| event["outboard.team"] == team["id"] && event["outboard.job"] == NAME);
    let told = |event: &Value| {
        json!([event["message"], event["log.level"], event["outboard.rank"], event["error.type"]])
    };
    let told: Vec<Value> = own.map(told).collect();
    for expected in [
        json!(["rank joined", "info", 1, null]),
        json!(["team failed", "warn", [0, 1], "rank_died"]),
        json!(["team ended", "info", [0, 1], null]),
    ] {
        assert!(told.contains(&expected), "no {expected} in {log}");
    }
}

#[test]
fn a_job_s_token_shows_that_job_and_no_other() {
    let agents = agents(2, &["--listen", "127.0.0.1:0"]);
    let start =
        |name, token| held_up(&agents, 2, 1, &[("OUTBOARD_JOB", name), ("OUTBOARD_JOB_TOKEN", token)]);
    let _jobs = [start("mine", "4f1c"), start("theirs", "90ab"), start("without", "")];
    let with = |token: &str, args: &[&str]| {
        let mut command = outboard(&agents[..1], args);
        command.env("OUTBOARD_JOB_TOKEN", token);
        command
    };
    for (token, visible) in [("4f1c\n", &["mine"][..]), ("4f1", &[]), ("", &[])] {
        let seen = json(&mut with(token, &["status"]));
        assert_eq!(
            items(&seen["teams"]).iter().map(|team| team["job"].as_str().unwrap()).collect::<Vec<_>>(),
            visible
        );
        assert_eq!(seen["agents"][0]["hidden_teams"], 3 - visible.len());
        assert!(items(&seen["teams"]).iter().all(|team| team["agents"][1]["state"] == "answered"));
    }
    let top = printed(&mut with("4f1c", &["top", "--once", "--interval", "100ms"]));
    assert!(top.contains("mine") && !top.contains("theirs"), "{top}");
}

#[test]
fn only_admins_drain_trace_and_see_the_jobs_of_others() {
    let cluster = CredentialSet::new();
    let agents = [cluster.agent("a0")];
    let _job = held_up(&agents, 2, 1, &[("OUTBOARD_CREDENTIALS", &cluster.file("client"))]);
    let folder = tempfile::tempdir().unwrap();
    let as_ = |role: &str, args: &[&str]| {
        let mut command = outboard(&agents, args);
        command.env("OUTBOARD_CREDENTIALS", cluster.file(role)).current_dir(folder.path());
        command
    };
    for args in [&["drain", "--no-wait"][..], &["drain", "--cancel"], &["trace", "--recent"]] {
        assert!(complaint(&mut as_("client", args)).contains("for admins"));
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    let seen = json(&mut as_("client", &["status"]));
    let agent = &seen["agents"][0];
    assert_eq!(
        json!([seen["teams"], agent["hidden_teams"], agent["figures"]["draining"]]),
        json!([[], 1, false])
    );

    printed(&mut as_("admin", &["trace", "--recent"]));
    printed(&mut as_("admin", &["drain", "--no-wait"]));
    let seen = json(&mut as_("admin", &["status"]));
    assert_eq!(
        json!([seen["teams"][0]["job"], seen["agents"][0]["figures"]["draining"]]),
        json!([NAME, true])
    );
}

#[test]
#[ignore = "needs root"]
fn users_see_only_their_own_teams_when_the_agent_is_another_user() {
    const OWNER: u32 = 65534;
    // The build folder may be closed to other users.
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    printed(Command::new("install").arg(OUTBOARD).arg(folder.path()));
    printed(Command::new("install").arg(std::env::current_exe().unwrap()).arg(folder.path().join("rank")));
    let agents = agents(1, &[]);
    let as_user = |user: u32, program: &str| {
        let mut command = Command::new(folder.path().join(program));
        command.uid(user).gid(user).current_dir(&folder).env("OUTBOARD_AGENT", &agents[0].address);
        command
    };
    let body = |rank: &Rank| {
        let _joined = rank.join();
        rank.pause();
    };
    let job = Job::start_with(1, body, |_| as_user(OWNER, "rank"));
    job.arrive();
    let seen_by = |user: u32, list: &str| {
        let seen = json(as_user(user, "outboard").arg("status"));
        (items(seen.pointer(list).unwrap()).len(), seen["agents"][0]["hidden_teams"].as_u64().unwrap())
    };
    assert_eq!([0, OWNER, OWNER - 1].map(|user| seen_by(user, "/teams")), [(1, 0), (1, 0), (0, 1)]);
    assert!(complaint(as_user(OWNER, "outboard").args(["drain", "--no-wait"])).contains("for admins"));
    drop(job);
    eventually("the team is gone", || agents[0].figures().team_count == 0);
    assert_eq!([0, OWNER, OWNER - 1].map(|user| seen_by(user, "/agents/0/ended_teams").0), [1, 1, 0]);
}

#[test]
fn asking_does_not_disturb_teams_that_form_and_close() {
    let agents = agents(3, &[]);
    let mut job = Job::start(&agents, 3, &[], |_| {
        let context = outboard::Context::new().unwrap();
        for _ in 0..30 {
            let (team, mut one) = (context.team_from_env().unwrap(), [1]);
            team.allreduce(&mut one, Op::Sum).unwrap();
            assert_eq!(one, [3]);
            team.close().unwrap();
        }
    });
    agents[1].call(async |mut client| {
        while job.ranks.iter_mut().all(|rank| rank.status().is_none()) {
            let teams = client.teams(TeamsRequest::default()).await.unwrap().into_inner().teams;
            let survey = teams.into_iter().map(|team| team.id).collect();
            client.teams(TeamsRequest { survey, wait_ms: 5, recent: 0, ..Default::default() }).await.unwrap();
        }
    });
    job.finish();
}

#[test]
fn a_shrunk_team_keeps_its_job_and_a_quiesced_one_waits_for_nobody() {
    let agents = agents(2, &[]);
    let job = Job::start(&agents, 3, &[("OUTBOARD_JOB", NAME)], |rank| {
        let (context, old) = rank.join();
        rank.pause();
        old.barrier().unwrap_err();
        let team = old.shrink().unwrap();
        drop(old);
        let _ahead =
            (team.rank() == 0).then(|| team.iallreduce(context.buffer::<i32>(1).unwrap(), Op::Sum).unwrap());
        team.quiesce().unwrap();
        rank.pause();
    });
    job.arrive();
    job.ranks[2].signal(Signal::KILL);
    job.ranks[..2].iter().for_each(|rank| rank.write_line("go"));
    job.ranks[..2].iter().for_each(|rank| assert_eq!(rank.read_line(), "here"));
    eventually("only the shrunk is left", || agents.iter().all(|agent| agent.figures().team_count == 1));
    let late = agents[1].figures().late_ns;
    let team = status(&agents[1], &["--wait", "30s"])["teams"][0].take();
    let facts = json!([team["job"], team["rank_count"], team["state"], team["waiting"]]);
    assert_eq!(facts, json!([NAME, 2, "quiesced", null]));
    std::thread::sleep(std::time::Duration::from_millis(10));
    assert_eq!(agents[1].figures().late_ns, late);
}

#[test]
fn a_missing_agent_is_named_and_the_others_still_answer() {
    let (agents, missing) = (agents(1, &[]), unique_address());
    let folder = tempfile::tempdir().unwrap();
    for name in ["status", "top", "trace", "drain"] {
        let error =
            complaint(Command::new(OUTBOARD).args([name, "--agent", &missing]).current_dir(folder.path()));
        assert!(error.contains(&missing) && error.contains("--agent"), "{error}");
    }
    let output = outboard(&agents, &["status", "--agent", &missing]).output().unwrap();
    assert!(!output.status.success() && output.stdout.starts_with(b"agent a0: "));
    assert!(complaint(&mut outboard(&agents, &["status", "--wait", "soon"])).contains("such as 500ms"));
}
