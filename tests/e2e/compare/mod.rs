//! `outboard compare` and `outboard tune`, as a user runs them.

mod browser;
mod mpi;

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{OUTBOARD, eventually};

/// A real run that release 0.1.0 saved. It is never made again, since users keep such files.
pub const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/e2e/compare/results-v1.json");
pub const HOSTILE: &str = "=1+1,\"</title><img src=x onerror=alert(1)>&amp;";

/// A folder to work in.
pub struct WorkFolder(TempDir);

impl WorkFolder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A command in this folder. It does not inherit a choice of link or fabric, because each test makes its own.
    pub fn program(&self, program: &str, words: &str) -> Command {
        let mut command = Command::new(program);
        command.args(words.split_whitespace()).current_dir(&self.0).stdin(Stdio::null()).process_group(0);
        command.env_remove("OUTBOARD_LINK").env_remove("OUTBOARD_FABRIC");
        command
    }

    pub fn outboard(&self, words: &str) -> Command {
        self.program(OUTBOARD, words)
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.path().join(file)).unwrap()
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.0.path().join(file), text).unwrap();
    }

    /// The first run in a folder.
    pub fn run(&self, folder: &str) -> Value {
        serde_json::from_str::<Value>(&self.read(&format!("{folder}/results.json"))).unwrap()["runs"][0]
            .take()
    }

    /// Saves the sample, with a change to its run.
    fn save_sample(&self, file: &str, change: impl FnOnce(&mut Value)) {
        let mut document: Value = serde_json::from_slice(&fs::read(SAMPLE).unwrap()).unwrap();
        change(&mut document["runs"][0]);
        fs::write(self.0.path().join(file), document.to_string()).unwrap();
    }
}

/// Runs a command that must end with `status`, and gives all that it printed.
#[track_caller]
pub fn finish(command: &mut Command, status: i32) -> String {
    let Output { status: found, stdout, stderr } = command.output().unwrap();
    let text = String::from_utf8([stdout, stderr].concat()).unwrap();
    assert_eq!(found.code(), Some(status), "{text}");
    text
}

/// Each configuration as `progress/fabric`, with how many right results it has.
pub fn verified_counts(run: &Value) -> Vec<String> {
    let describe = |(index, configuration): (usize, &Value)| {
        let all = run["measurements"].as_array().unwrap().iter();
        let count = all.filter(|one| one["variant"] == index && one["verified"] == true).count();
        format!("{}/{} {count}", configuration["progress"], configuration["fabric"]).replace('"', "")
    };
    run["variants"].as_array().unwrap().iter().enumerate().map(describe).collect()
}

fn make_hostile(run: &mut Value) {
    for pointer in
        ["/label", "/hosts/0/name", "/hosts/0/cpu", "/command/1", "/variants/0/tuning", "/variants/1/missing"]
    {
        *run.pointer_mut(pointer).unwrap() = HOSTILE.into();
    }
    for configuration in run["variants"].as_array_mut().unwrap() {
        let key = if configuration["fabric"].is_string() { "fabric" } else { "library" };
        configuration[key] = HOSTILE.into();
    }
}

#[test]
fn configurations_take_turns_and_what_cannot_run_is_missing() {
    let folder = WorkFolder::new();
    let words = "compare allreduce --out r --sizes 4k --iters 1 --repeats 2 --progress host,offload,mpi \
                 --fabric TCP,second=tcp,pigeon --mpicc no-such-mpicc --buffers library";
    let text = finish(folder.outboard(words).env("SLURM_JOB_NAME", HOSTILE), 0);
    assert!(text.contains("too few repeats") && text.contains("r/report.html"), "{text}");

    let run = folder.run("r");
    let ran = ["host/tcp 2", "offload/tcp 2", "host/second 2", "offload/second 2"];
    assert_eq!(
        verified_counts(&run),
        [&ran[..], &["host/pigeon 0", "offload/pigeon 0", "mpi/null 0"]].concat()
    );
    assert_eq!(
        [&run["complete"], &run["label"], &run["emulated"]],
        [&json!(true), &json!(HOSTILE), &json!(null)]
    );
    let text_of = |index: usize, key: &str| run["variants"][index][key].as_str().unwrap_or_default();
    assert!(text_of(1, "note").is_empty() && text_of(3, "note").contains("no fabric \"second\""));
    assert!(run["variants"][3]["agent_on_host"] == true && run["variants"][3]["agents"] == 2);
    assert!(
        text_of(4, "missing").contains("--fabric pigeon=KIND")
            && text_of(6, "missing").contains("no-such-mpicc")
    );

    let measurements = run["measurements"].as_array().unwrap();
    let order: Vec<_> = measurements.iter().map(|one| one["variant"].as_u64().unwrap()).collect();
    assert_eq!(order, [0, 1, 2, 3, 1, 2, 3, 0]);
    for one in measurements {
        assert!(
            one["work_sweeps"] == measurements[0]["work_sweeps"] && one["late_step_us"].as_f64() > Some(0.0)
        );
    }
    assert_eq!(folder.read("r/results.csv").lines().count(), 1 + measurements.len());
    assert_eq!(folder.read("r/report.html").matches(">Missing</span>").count(), 3);
}

#[test]
fn with_no_agent_at_all_it_starts_its_own() {
    let folder = WorkFolder::new();
    let mut command = folder.outboard("run -n 2 -- env OUTBOARD_AGENT=./nobody");
    command
        .arg(OUTBOARD)
        .args("compare bcast --out r --sizes 8 --iters 1 --repeats 1 --progress offload".split(' '));
    assert!(finish(&mut command, 0).contains("No DPU"));
    let runs = serde_json::from_str::<Value>(&folder.read("r/results.json")).unwrap()["runs"].take();
    assert_eq!([&runs[0]["buffers"], &runs[1]["buffers"]], ["library", "plain"]);
    assert_eq!([verified_counts(&runs[0]), verified_counts(&runs[1])], [["offload/tcp 1"]; 2]);
}

#[test]
fn without_a_launcher_it_says_that_the_named_agent_is_not_used() {
    let folder = WorkFolder::new();
    let mut command = folder.outboard("compare bcast --sizes 8 --iters 1 --repeats 1 --progress offload");
    assert!(
        finish(command.env("OUTBOARD_AGENT", "./card"), 0).contains("OUTBOARD_AGENT (./card) is not used")
    );
}

#[test]
fn a_run_that_is_killed_keeps_what_it_has_measured() {
    let folder = WorkFolder::new();
    let mut command =
        folder.outboard("compare --out r --sizes 8 --iters 1 --repeats 1000 --progress host,offload");
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    let has = |file: &str, text: &str| {
        fs::read_to_string(folder.0.path().join(file)).is_ok_and(|all| all.contains(text))
    };
    eventually("something is saved", || has("r/report.html", "<figure"));
    kill_process_group(Pid::from_child(&child), Signal::KILL).unwrap();
    child.wait().unwrap();
    assert!(has("r/report.html", "Unfinished") && has("r/results.csv", "allreduce"));
    assert!(finish(&mut folder.outboard("compare --merge r --out again"), 0).contains("Unfinished"));
}

#[test]
fn saved_runs_are_merged_and_none_is_lost() {
    let folder = WorkFolder::new();
    folder.save_sample("today.json", |run| run["label"] = "today".into());
    finish(folder.outboard("compare --out r --merge").arg(SAMPLE), 0);
    let text = finish(folder.outboard("compare --out r --merge r today.json").arg(SAMPLE), 0);
    assert!(
        text.contains("tcp (today) against tcp (sample)") && text.contains("within noise at every size"),
        "{text}"
    );
    let runs =
        |file| serde_json::from_str::<Value>(&folder.read(file)).unwrap()["runs"].as_array().unwrap().len();
    assert_eq!([runs("r/results.json"), runs("r/results-1.json")], [2, 1]);
    let sample: Value = serde_json::from_slice(&fs::read(SAMPLE).unwrap()).unwrap();
    assert_eq!(verified_counts(&folder.run("r")), verified_counts(&sample["runs"][0]));
}

#[test]
fn a_regression_fails_the_check() {
    let folder = WorkFolder::new();
    let check = |flags: &str, status, change: &dyn Fn(&mut Value)| {
        folder.save_sample("new.json", change);
        finish(folder.outboard(&format!("compare --merge new.json {flags} --baseline")).arg(SAMPLE), status)
    };
    let slower = |run: &mut Value| {
        let all = run["measurements"].as_array_mut().unwrap().iter_mut();
        all.filter(|one| one["variant"] == 2 && one["bytes"] == 8)
            .for_each(|one| one["time_us"] = 1e7.into());
    };
    assert!(check("", 0, &|_| {}).contains("0 regressions"));
    assert!(check("", 3, &slower).contains("Regression: allreduce of 8 B, offload on tcp: Latency rose"));
    check("--tolerance 4000000000", 0, &slower);
    assert!(
        check("", 3, &|run| run["variants"][2]["missing"] = "gone".into()).contains("no longer runs: gone")
    );
    assert!(check("", 1, &|run| run["ranks"] = 60.into()).contains("no case in common"));
    assert!(check("", 1, &|run| run["measurements"][0]["verified"] = false.into()).contains("Wrong results"));
}

#[test]
fn names_stay_text() {
    let folder = WorkFolder::new();
    folder.save_sample("hostile.json", make_hostile);
    finish(&mut folder.outboard("compare --merge hostile.json --out r"), 0);
    let page = folder.read("r/report.html");
    assert!(!page.contains("<img") && page.contains("&lt;img src=x onerror=alert(1)&gt;&amp;amp;"));
    let sheet = folder.read("r/results.csv");
    for record in csv::Reader::from_reader(sheet.as_bytes()).records().map(Result::unwrap) {
        assert_eq!(record[0], format!("'{HOSTILE}"));
        assert!(!record.iter().any(|field| field.starts_with('=')), "{record:?}");
    }
}

#[test]
fn bad_arguments_and_files_name_the_cause() {
    let folder = WorkFolder::new();
    let sample = fs::read_to_string(SAMPLE).unwrap();
    fs::write(folder.0.path().join("cut.json"), &sample[..sample.len() / 2]).unwrap();
    fs::write(folder.0.path().join("later.json"), r#"{"format":"outboard-compare","version":2,"runs":{}}"#)
        .unwrap();
    folder.save_sample("stray.json", |run| run["measurements"][0]["variant"] = 99.into());
    for (words, status, cause) in [
        ("compare --merge cut.json", 1, "cannot read cut.json as the results of outboard compare: EOF"),
        ("compare --merge later.json", 1, "reads version 1, not 2"),
        ("compare --merge stray.json", 1, "has no variant"),
        ("compare --merge cut.json --sizes 8", 2, "cannot be used with"),
        ("compare --baseline nowhere", 1, "cannot read nowhere"),
        ("compare --fabric a=pigeon", 2, "none of tcp, verbs"),
        ("compare --sizes 1000000T", 1, "do not fit"),
        ("compare --fabric pigeon --progress host", 1, "nothing can be measured"),
        ("compare --out cut.json/r --progress host", 1, "choose another --out"),
        ("tune --out nowhere/tuning.toml", 1, "cannot write nowhere/tuning.toml"),
    ] {
        let text = finish(&mut folder.outboard(words), status);
        assert!(text.contains(cause), "{words}: {text}");
    }
    assert!(!Path::exists(&folder.0.path().join("outboard-report")));
}

#[test]
fn tune_writes_a_file_that_agents_read() {
    let folder = WorkFolder::new();
    fs::write(folder.0.path().join("tuning.toml"), "edited by hand").unwrap();
    let text =
        finish(&mut folder.outboard("tune allgather --sizes 8,64K --iters 1 --mpicc no-such-mpicc"), 0);
    assert!(text.contains("allgather of 64 KiB: ") && text.contains("MPI could not be measured"), "{text}");
    assert_eq!(folder.read("tuning.toml.old"), "edited by hand");
    let tuning = outboard_driver::tuning::parse(&folder.read("tuning.toml")).unwrap();
    assert_eq!(tuning.offload_from_bytes, None);
    assert_eq!(tuning.rules.is_empty(), !text.contains("times as fast"), "{text}");
    finish(
        &mut folder
            .outboard("bench allgather --sizes 64K --iters 1 --time-only --agent-set tuning=tuning.toml"),
        0,
    );
}
