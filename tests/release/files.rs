//! Files that the release shipped or wrote, opened by today's programs.

use std::fs;
use std::path::Path;
use std::process::Command;

use outboard::{Algorithm, Call, DataType, Op};
use serde_json::Value;
use tempfile::TempDir;

use super::{current_build, released};
use crate::deploy::{self, NOT_THIS_MACHINE, uncomment_settings};
use crate::harness::{Agent, Job, OUTBOARD, printed};

/// Runs the release's `outboard` command in `folder`.
fn run_released(folder: &TempDir, arguments: &str) {
    printed(Command::new(released("bin/outboard")).args(arguments.split(' ')).current_dir(folder));
}

/// Writes a config file into `folder`, and requires today's agent to give this verdict on it.
fn check_config(folder: &TempDir, text: &str, verdict: &str) {
    let file = folder.path().join("agent.toml");
    fs::write(&file, text).unwrap();
    let output = deploy::check_config(&mut Command::new(current_build().join("outboard-agent")), &file);
    assert!(output.contains(verdict), "{output}");
}

#[test]
#[ignore = "needs a build of the release"]
fn the_config_opens_as_shipped_and_with_every_setting_and_the_files_that_it_names() {
    let folder = TempDir::new().unwrap();
    run_released(&folder, "credentials .");
    run_released(&folder, "tune allreduce --sizes 8,64K --iters 1 --out tuning.toml");
    let shipped = fs::read_to_string(released("source/deploy/agent.toml")).unwrap();
    check_config(&folder, &shipped, "is valid");
    let complete = uncomment_settings(&shipped, folder.path());
    assert!(complete.contains("\ntuning = ") && complete.contains("\ncredentials = "), "{complete}");
    check_config(&folder, &complete, NOT_THIS_MACHINE);
}

/// A short `outboard tune` may find no rule to write, so this takes the file in the release's manual.
#[test]
#[ignore = "needs a build of the release"]
fn the_rules_of_a_tuning_file_still_apply() {
    let manual = fs::read_to_string(released("source/docs/compare.md")).unwrap();
    let (text, _) = manual.split_once("\n```toml\n").unwrap().1.split_once("```").unwrap();
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("tuning.toml");
    fs::write(&file, text).unwrap();
    let setting = format!("tuning={}", file.display());
    let agents = ["a0", "a1"].map(|name| Agent::start(name, &["--set", &setting]));
    let job = Job::start(&agents, 2, &[], |rank| {
        let (_context, team) = rank.join();
        assert_eq!(team.offload_from_bytes(), Some(128 << 10));
        assert_eq!(team.algorithm(Call::allreduce(Op::Sum), DataType::F32, 256).unwrap(), Algorithm::Knomial);
        team.close().unwrap();
    });
    job.finish();
}

/// Whether `new` has every value of `old` in the same place. It may have more fields.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (_, Value::Object(old)) => old.iter().all(|(key, old)| keeps(&new[key], old)),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        // The JSON parser may round the last digit.
        (Value::Number(new), Value::Number(old)) => {
            new.as_f64().zip(old.as_f64()).is_some_and(|(new, old)| (new - old).abs() <= 1e-12 * old.abs())
        }
        _ => new == old,
    }
}

#[test]
#[ignore = "needs a build of the release"]
fn results_open_and_lose_nothing_in_a_merge() {
    let folder = TempDir::new().unwrap();
    run_released(
        &folder,
        "compare allreduce --out old --sizes 4K --iters 1 --repeats 1 --progress host,offload",
    );
    let read = |file: &Path| serde_json::from_slice::<Value>(&fs::read(file).unwrap()).unwrap();
    for file in [folder.path().join("old/results.json"), released("source/tests/e2e/compare/results-v1.json")]
    {
        let out = TempDir::new().unwrap();
        printed(Command::new(OUTBOARD).args(["compare", "--out"]).arg(out.path()).arg("--merge").arg(&file));
        let (old, new) = (read(&file), read(&out.path().join("results.json")));
        assert!(old["runs"][0]["measurements"][0].is_object(), "{old}");
        assert!(keeps(&new["runs"], &old["runs"]), "{old}\nbecame\n{new}");
    }
}

#[test]
#[ignore = "needs a build of the release"]
fn credentials_admit_both_libraries_and_an_admin_to_todays_agents() {
    let folder = TempDir::new().unwrap();
    run_released(&folder, "credentials .");
    let file = |role: &str| folder.path().join(format!("{role}.pem"));
    let setting = format!("credentials={}", file("agent").display());
    let agents = ["a0", "a1"].map(|name| Agent::start(name, &["--listen", "127.0.0.1:0", "--set", &setting]));
    let addresses = format!("OUTBOARD_AGENT={},{}", agents[0].address, agents[1].address);
    for client in [released("bin/outboard"), OUTBOARD.into()] {
        // `outboard run` only launches the ranks here: `env` points them at the agents that have credentials.
        let mut job = Command::new(OUTBOARD);
        job.args(["run", "-n", "2", "--", "env", "-u", "OUTBOARD_AGENT_PIDS", &addresses]).arg(client);
        job.args("bench --progress offload --sizes 64K --iters 1 --time-only --json".split(' '));
        let row: Value =
            serde_json::from_str(&printed(job.env("OUTBOARD_CREDENTIALS", file("client")))).unwrap();
        assert!(row["verified"] == true && row["agents"] == 2, "{row}");
    }
    let mut drain = Command::new(OUTBOARD);
    printed(
        drain
            .arg("drain")
            .env("OUTBOARD_AGENT", &agents[0].address)
            .env("OUTBOARD_CREDENTIALS", file("admin")),
    );
}
