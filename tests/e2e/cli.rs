//! `outboard run` and `outboard bench`, as a user runs them.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Output, Stdio};

use outboard::Collective;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{OUTBOARD, eventually};

/// An empty directory to work in, by which the processes of one command are also recognised.
struct WorkDir(TempDir);

impl WorkDir {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(OUTBOARD);
        command.args(words.split_whitespace()).current_dir(&self.0).env("TMPDIR", self.0.path());
        command.stdin(Stdio::null()).process_group(0);
        command
    }

    fn processes(&self) -> Vec<String> {
        let here = self.0.path().canonicalize().unwrap();
        let all = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        let ours = all.filter(|path| fs::read_link(path.join("cwd")).is_ok_and(|cwd| cwd == here));
        ours.filter_map(|path| fs::read_to_string(path.join("cmdline")).ok()).collect()
    }

    #[track_caller]
    fn assert_clean(&self) {
        assert_eq!(self.processes(), [""; 0]);
        assert_eq!(fs::read_dir(&self.0).unwrap().count(), 0);
    }
}

/// Runs a command to its end, which must leave nothing behind.
#[track_caller]
fn outboard(words: &str, script: Option<&str>) -> (Option<i32>, String, String) {
    let folder = WorkDir::new();
    let script = script.into_iter().flat_map(|script| ["--", "sh", "-c", script, OUTBOARD]);
    let Output { status, stdout, stderr } = folder.command(words).args(script).output().unwrap();
    folder.assert_clean();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn bench(words: &str) -> Vec<Value> {
    let (code, stdout, stderr) = outboard(&format!("bench --json --iters 1 {words}"), None);
    assert_eq!((code, stderr.as_str()), (Some(0), ""));
    let rows = parse(&stdout);
    assert!(rows.iter().all(|row| row["verified"] == true), "{stdout}");
    rows
}

fn column(rows: &[Value], field: &str) -> Vec<String> {
    rows.iter().map(|row| row[field].to_string().replace('"', "")).collect()
}

#[test]
fn run_gives_each_copy_its_rank_and_all_the_agents() {
    let (code, stdout, _) =
        outboard("run -n 3 --agents 2", Some("echo $OUTBOARD_RANK/$OUTBOARD_SIZE $OUTBOARD_AGENT"));
    let mut lines: Vec<_> = stdout.lines().map(|line| line.split_once(' ').unwrap()).collect();
    lines.sort_unstable();
    let agents = lines[0].1;
    assert_eq!((code, lines), (Some(0), vec![("0/3", agents), ("1/3", agents), ("2/3", agents)]));
    assert_eq!(agents.split(',').count(), 2);
}

#[test]
fn run_returns_the_status_of_the_command() {
    assert_eq!(outboard("run", Some("exit 7")), (Some(7), String::new(), String::new()));
    assert_eq!(outboard("run", Some("kill -9 $$")).0, Some(137));
    let (code, _, stderr) = outboard("run -- ./no-such-program", None);
    assert!(code == Some(127) && stderr.contains("cannot run ./no-such-program"), "{stderr}");
    let (code, stdout, stderr) = outboard("run --agent-set no_such_key=1", Some("echo ran"));
    assert!(code == Some(1) && stdout.is_empty() && stderr.contains("no_such_key"), "{stderr}");
}

#[test]
fn a_failed_copy_ends_the_others_and_what_they_started() {
    let (code, _, stderr) =
        outboard("run -n 3", Some("setsid sleep 600 & [ $OUTBOARD_RANK = 1 ] && exit 3; wait"));
    assert!(code == Some(3) && stderr.contains("rank 1 exited with status 3"), "{stderr}");
}

#[test]
fn nothing_is_left_after_a_signal() {
    for (signal, whole_group) in
        [(Signal::INT, true), (Signal::INT, false), (Signal::TERM, false), (Signal::KILL, false)]
    {
        let folder = WorkDir::new();
        let mut command = folder.command("bench --json --iters 1 --sizes 8:64M --progress offload");
        command.stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap());
        assert!(stdout.read_line(&mut String::new()).unwrap() > 0);
        assert_eq!(folder.processes().len(), 5, "the command, two agents and two ranks");

        let send = if whole_group { kill_process_group } else { kill_process };
        send(Pid::from_child(&child), signal).unwrap();
        let status = child.wait().unwrap();
        assert_eq!(status.code().or(status.signal().map(|signal| 128 + signal)), Some(128 + signal.as_raw()));
        eventually("its processes are gone", || folder.processes().is_empty());
        folder.assert_clean();
    }
}

#[test]
fn the_table_names_the_set_up_and_has_the_modes_side_by_side() {
    let (code, stdout, stderr) = outboard("bench --iters 1 --sizes 8,64k", None);
    assert_eq!((code, stderr.as_str()), (Some(0), ""));
    for phrase in
        ["2 ranks", "2 agents", "shm", "tcp", "not DPUs", "sleep", "For the step", "allreduce, f32 sum"]
    {
        assert!(stdout.contains(phrase), "{phrase} in {stdout}");
    }
    let lines: Vec<Vec<_>> = stdout.lines().map(|line| line.split_whitespace().collect()).collect();
    let [.., heads, small, large] = &lines[..] else { panic!("{stdout}") };
    assert_eq!(heads[1..11], ["host", "offload"].repeat(5));
    assert_eq!([&small[..2], &large[..2]], [["8", "B"], ["64", "KiB"]]);
    assert_eq!([small[13], large[13]], ["yes"; 2]);
}

#[test]
fn json_has_every_figure_in_every_mode_and_kind_of_memory() {
    let rows = bench("-n 3 --sizes 300K --progress Offload,host,thread --buffers library,registered,plain");
    assert_eq!(column(&rows, "progress"), ["offload", "host", "thread"].repeat(3));
    assert_eq!(column(&rows, "buffers"), ["library", "registered", "plain"].map(|kind| [kind; 3]).concat());
    for row in &rows {
        let fields = ["collective", "bytes", "ranks", "agents", "link", "fabric"];
        let setup = fields.map(|field| column(std::slice::from_ref(row), field).remove(0));
        assert_eq!(setup, ["allreduce", "307200", "3", "2", "shm", "tcp"]);
        assert_ne!(row["algorithm"], "auto");
        let figure = |name: &str| row[name].as_f64().unwrap();
        assert!(
            ["time_us", "host_cpu_us", "step_us", "work_us"].iter().all(|name| figure(name) > 0.0),
            "{row}"
        );
        assert!(
            (0.0..=100.0).contains(&figure("overlap_pct")) && figure("away_us") >= figure("time_us"),
            "{row}"
        );
        let bandwidth = 307.2 / figure("time_us") * 4.0 / 3.0;
        assert!((figure("busbw_gb_per_s") / bandwidth - 1.0).abs() < 1e-3, "{row}");
    }
}

#[test]
fn every_collective_is_measured() {
    let rows = bench("all -n 3 --root 2 --sizes 6000 --dtype bf16 --op avg --progress offload");
    assert_eq!(
        column(&rows, "collective"),
        Collective::ALL.iter().map(Collective::to_string).collect::<Vec<_>>()
    );
}

#[test]
fn algorithms_and_radixes_are_lists() {
    let rows = bench("bcast --sizes 1K --progress offload --algorithm all");
    let all: Vec<_> = outboard::algorithms(Collective::Bcast).iter().map(ToString::to_string).collect();
    assert_eq!(column(&rows, "algorithm"), all);
    let rows = bench("--sizes 1 --dtype f64-index --progress offload --algorithm radix,ring --radix 3,4");
    assert_eq!(column(&rows, "radix"), ["3", "4", "null"]);
    assert_eq!(column(&rows, "bytes"), ["16"; 3]);
}

/// A broadcast moves bytes, so ranks may disagree on their type, and then expect other data.
#[test]
fn a_wrong_result_fails_the_run() {
    let script = "exec $0 bench bcast --json --iters 1 --sizes 64 --dtype $([ $OUTBOARD_RANK = 0 ] && echo f32 || echo i32)";
    let (code, stdout, stderr) = outboard("run -n 2", Some(script));
    assert_eq!(column(&parse(&stdout), "verified"), ["false"; 2]);
    assert!(code == Some(1) && stderr.contains("wrong result: rank 1: byte"), "{stderr}");
}

#[test]
fn bad_arguments_name_the_cause() {
    for (words, cause) in [
        ("bench allreduc", "allreduce"),
        ("bench --sizes 8X", "is not a size"),
        ("bench --sizes 1M:1K", "smaller size first"),
        ("bench --sizes 8:1000000T", "do not fit"),
        ("bench --op band", "band"),
        ("bench bcast --root 2", "root"),
        ("bench --algorithm bruck", "bruck"),
        ("bench --agents 3", "-n 3"),
        ("bench -n 0", "1..="),
        ("bench -np 4", "write -n, as in -n 4"),
        ("run -np 4 true", "write -n, as in -n 4"),
        ("bench --fabric pigeon", "pigeon"),
        ("run", "CMD"),
    ] {
        let (code, stdout, stderr) = outboard(words, None);
        assert!(
            matches!(code, Some(1 | 2)) && stdout.is_empty() && stderr.contains(cause),
            "{words}: {stderr}"
        );
    }
}

/// This also fails if the tests are built with the engine's feature `unchecked`, as `--all-features` would do.
#[test]
fn the_version_of_a_build_with_its_checks_is_only_the_release() {
    for (words, program) in [("--version", "outboard"), ("agent --version", "outboard-agent")] {
        let (code, stdout, _) = outboard(words, None);
        assert_eq!((code, stdout), (Some(0), format!("{program} {}\n", env!("CARGO_PKG_VERSION"))));
    }
}
