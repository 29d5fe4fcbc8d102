//! SIGHUP, and credentials that are replaced or expire.

use std::fs;
use std::process::Command;
use std::time::SystemTime;

use outboard::{Context, Op};
use outboard_proto::Tuning;
use outboard_proto::control::{Address, DescribeRequest};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::doctor::Report;
use crate::harness::{Agent, Job, OUTBOARD, TestProcess, eventually, unique_address};
use crate::operators::scrape;
use crate::security::{CredentialSet, sums};

const EXPIRY: &str = "outboard_credentials_expiry_timestamp_seconds";

/// Sends SIGHUP, and waits until the agent has counted one more reload with this outcome.
fn reload(agent: &TestProcess, metrics: &str, outcome: &str) {
    let count = || scrape(metrics)[&format!("outboard_reloads_total{{outcome=\"{outcome}\"}}")];
    let before = count();
    agent.signal(Signal::HUP);
    eventually("it has reloaded", || count() > before);
}

fn metrics_address(agent: &TestProcess) -> String {
    agent.read_line().strip_prefix("metrics ").unwrap().into()
}

#[test]
fn sighup_reloads_the_log_level_and_the_tuning_or_else_nothing() {
    let (folder, address) = (TempDir::new().unwrap(), unique_address());
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let configure = |keys: &str| {
        write("agent.toml", &format!("listen = [{address:?}]\nmetrics.listen = \"127.0.0.1:0\"\n{keys}"))
    };
    let log = || fs::read_to_string(folder.path().join("log")).unwrap();
    let tuning = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let mut client = Address::from(address.as_str()).connect().await.unwrap();
            client.describe(DescribeRequest {}).await.unwrap().into_inner().tuning
        })
    };
    configure("log = \"error\"");
    let mut command = Command::new("sh");
    command
        .args(["-c", r#"exec "$0" agent --ready --config agent.toml 2>log"#, OUTBOARD])
        .current_dir(&folder);
    let agent = TestProcess::start("agent".into(), &mut command);
    agent.read_line();
    let metrics = metrics_address(&agent);

    configure("log = \"info\"\ntuning = \"tuning.toml\"\nworkers = 7");
    write("tuning.toml", "version = 1\noffload_from = \"soon\"");
    reload(&agent, &metrics, "failed");
    eventually("the log names the mistake", || log().contains("is not a size"));
    assert_eq!((log().lines().count(), tuning()), (1, Tuning::default().encode()), "{}", log());

    write("tuning.toml", "version = 1\noffload_from = \"64K\"");
    reload(&agent, &metrics, "done");
    eventually("the log has the new level", || log().contains("reloaded"));
    assert!(log().contains("takes a restart"), "{}", log());
    assert_eq!(tuning(), Tuning { offload_from_bytes: Some(64 << 10), ..Tuning::default() }.encode());
}

#[test]
fn credentials_are_replaced_one_machine_at_a_time_while_a_job_forms_teams() {
    // Each two agents first connect when they are one step apart.
    const AGENTS: usize = 4;
    let old = CredentialSet::new();
    let new = CredentialSet::with(&["--replace", old.0.path().to_str().unwrap()]);
    let installed = TempDir::new().unwrap();
    let file = |name: &str| format!("{}/{name}", installed.path().display());
    let install = |from: String, name: &str| _ = fs::copy(from, file(name)).unwrap();
    install(old.file("client"), "client");
    let start = |index: usize| {
        let name = format!("a{index}");
        install(old.file("agent"), &name);
        let credentials = format!("credentials={}", file(&name));
        Agent::start(
            &name,
            &["--listen", "127.0.0.1:0", "--set", &credentials, "--set", "metrics.listen=127.0.0.1:0"],
        )
    };
    let agents: Vec<Agent> = (0..AGENTS).map(start).collect();
    let metrics: Vec<String> = agents.iter().map(|agent| metrics_address(agent)).collect();
    let as_client = [("OUTBOARD_CREDENTIALS", &*file("client"))];
    let job = Job::start(&agents[..2], 2, &as_client, |rank| {
        let (_, world) = rank.join();
        loop {
            let mut one = [1];
            world.dup().unwrap().allreduce(&mut one, Op::Sum).unwrap();
            assert_eq!(one, [2]);
            rank.pause();
        }
    });
    job.arrive();
    for (step, folder) in ["step-1/", "step-2/", ""].into_iter().enumerate() {
        // The pairs are (1, 2), (2, 3) and (1, 3), none of which has been connected before.
        let pair = [1..3, 2..4, 1..4][step].clone();
        for index in 0..AGENTS {
            install(new.file(&format!("{folder}agent")), &format!("a{index}"));
            reload(&agents[index], &metrics[index], "done");
            if index == pair.start {
                let addresses = format!("{},{}", agents[pair.start].address, agents[pair.end - 1].address);
                Job::start(&[], 2, &[as_client[0], ("OUTBOARD_AGENT", &addresses)], sums).finish();
            } else if index == 0 {
                job.proceed();
                job.arrive();
            }
        }
        install(new.file(&format!("{folder}client")), "client");
        job.proceed();
        job.arrive();
    }
    let revoked = Job::start(&agents, 1, &[("OUTBOARD_CREDENTIALS", &old.file("client"))], |rank| {
        rank.report(Context::new().unwrap_err());
    });
    assert!(revoked.read_line()[0].contains("same set"));
}

#[test]
fn credentials_expire_only_if_asked_to_and_doctor_and_the_metrics_say_when() {
    let start = |keys: &CredentialSet| {
        let credentials = format!("credentials={}", keys.file("agent"));
        let agent = Agent::start(
            "a0",
            &["--listen", "127.0.0.1:0", "--set", &credentials, "--set", "metrics.listen=127.0.0.1:0"],
        );
        (scrape(&metrics_address(&agent)).get(EXPIRY).copied(), agent)
    };
    let doctor = |agent: &Agent, keys: &CredentialSet| {
        Report::of(&agent.address, &[], &[("OUTBOARD_CREDENTIALS", &keys.file("client"))])
    };
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let [brief, week] = ["1s", "7d"].map(|time| CredentialSet::with(&["--valid-for", time]));
    assert_eq!(start(&CredentialSet::new()).0, None);

    let (expiry, agent) = start(&week);
    assert_eq!(((expiry.unwrap() - now()) / 86400.0).round(), 7.0);
    doctor(&agent, &week)
        .has("credentials", "warning", "role client expire at")
        .has("credentials", "warning", "agent a0 expire at")
        .has("link shm", "ok", "verified");

    let (expiry, agent) = start(&brief);
    eventually("they expire", || now() > expiry.unwrap() + 1.0);
    doctor(&agent, &brief).has("credentials", "failed", "expired at").has("agent", "failed", "have expired");
}
