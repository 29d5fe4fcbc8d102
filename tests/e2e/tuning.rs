//! Tuning files and rack labels, with real agents.

use std::fs;
use std::path::Path;
use std::process::Command;

use outboard::{Algorithm, Call, Context, DataType, Op};
use tempfile::TempDir;

use crate::harness::{Agent, Job, MODES, OUTBOARD, Rank, agents};

fn save(folder: &Path, name: &str, text: impl AsRef<[u8]>) -> String {
    fs::write(folder.join(name), text).unwrap();
    folder.join(name).display().to_string()
}

fn rule(algorithm: &str) -> String {
    format!(
        "version = 1\noffload_from = '3k'\n[[rule]]\ncollective = 'allreduce'\nalgorithm = '{algorithm}'\n"
    )
}

/// Says what `auto` chose, the MPI layer's threshold, and the bits of sums that depend on their order.
fn report_the_choice(rank: &Rank) {
    let (_context, team) = rank.join();
    let mut sums: Vec<f32> = (0..64).map(|at| ((at * 7 + rank.rank * 3 + 1) as f32).powi(5).sin()).collect();
    team.allreduce(&mut sums, Op::Sum).unwrap();
    let algorithm = team.algorithm(Call::allreduce(Op::Sum), DataType::F32, 256).unwrap();
    let bits = sums.iter().fold(0u64, |hash, sum| hash.wrapping_mul(31).wrapping_add(sum.to_bits().into()));
    rank.report(format!("{algorithm} {:?} {bits}", team.offload_from_bytes()));
    team.close().unwrap();
}

/// What all ranks said alike.
#[track_caller]
fn choice(agents: &[Agent], variables: &[(&str, &str)]) -> String {
    let job = Job::start(agents, agents.len(), variables, report_the_choice);
    let mut said = job.read_line();
    job.finish();
    said.dedup();
    assert_eq!(said.len(), 1, "{said:?}");
    said.remove(0)
}

#[test]
fn a_file_changes_the_choice_and_the_bits_alike_in_every_mode() {
    let folder = TempDir::new().unwrap();
    let file = save(folder.path(), "tuning.toml", rule("ring"));
    let config = save(folder.path(), "agent.toml", "tuning = 'tuning.toml'");
    let built_in = choice(&agents(4, &[]), &[]);
    let agents = agents(4, &["--config", &config]);
    let tuned = MODES.map(|mode| choice(&agents, &[("OUTBOARD_PROGRESS", mode), ("OUTBOARD_TUNING", &file)]));
    assert!(tuned[0].starts_with("ring Some(3072) ") && !built_in.starts_with("ring"), "{tuned:?}");
    assert_eq!([&tuned[1], &tuned[2]], [&tuned[0]; 2]);
    assert_ne!(built_in.rsplit(' ').next(), tuned[0].rsplit(' ').next());
}

#[test]
fn agents_whose_files_differ_follow_rank_0s() {
    let folder = TempDir::new().unwrap();
    let tuned =
        |name| Agent::start(name, &["--set", &format!("tuning={}", save(folder.path(), name, rule(name)))]);
    let mut agents = [tuned("ring"), tuned("double-tree"), Agent::start("none", &[])];
    for expected in ["ring Some", "double-tree Some", " None "] {
        let choice = choice(&agents, &[]);
        assert!(choice.contains(expected), "{choice}");
        agents.rotate_left(1);
    }
}

#[test]
fn bench_runs_the_host_modes_by_the_agents_file() {
    let folder = TempDir::new().unwrap();
    let edited = format!("\u{feff}{}", rule("Double_Tree").replace('\n', "\r\n\r\n"));
    save(folder.path(), "edited.toml", edited);
    let words = "bench --json --time-only --iters 1 --sizes 8 --agent-set tuning=edited.toml";
    let output = Command::new(OUTBOARD).args(words.split(' ')).current_dir(&folder).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).matches("double-tree").count(), 2, "{output:?}");
}

#[test]
fn a_damaged_file_is_refused_by_the_agent_and_by_a_rank() {
    let folder = TempDir::new().unwrap();
    let utf_16: Vec<u8> = "\u{feff}version = 1".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let whole = rule("ring");
    for (text, cause) in [
        (&whole.as_bytes()[..whole.len() - 4], "line 5"),
        (rule("bruck").as_bytes(), "line 5: \"bruck\" is not an algorithm of allreduce"),
        (&utf_16, "not UTF-8"),
        (b"", "version = 1"),
    ] {
        let file = save(folder.path(), "damaged.toml", text);
        let config = save(folder.path(), "agent.toml", "tuning = 'damaged.toml'");
        let output = Command::new(OUTBOARD).args(["agent", "--check-config", &config]).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(&file) && error.contains(cause), "{error}");

        let variables = [("OUTBOARD_PROGRESS", "host"), ("OUTBOARD_TUNING", &file), ("CAUSE", cause)];
        let job = Job::start(&[], 1, &variables, |rank| {
            let error = Context::new().unwrap_err().to_string();
            assert!(
                error.contains("damaged.toml") && error.contains(&rank.setting::<String>("CAUSE")),
                "{error}"
            );
        });
        job.finish();
    }
}

/// The root is alone in its rack, so whatever its agent sends crosses between racks.
#[test]
fn rack_labels_cut_the_traffic_between_racks() {
    const BYTES: u64 = 1 << 20;
    let vectors_that_cross = |labels: [&str; 5]| {
        let agents = labels.map(|label| Agent::start("agent", &["--set", &format!("group='{label}'")]));
        let job = Job::start(&agents, agents.len(), &[], |rank| {
            let (_context, team) = rank.join();
            let mut vector = vec![u8::from(rank.rank == 0); BYTES as usize];
            team.run_in_place(Call::bcast(0).algorithm(Algorithm::Binomial), &mut vector).unwrap();
            assert!(vector.iter().all(|&byte| byte == 1));
            team.close().unwrap();
        });
        job.finish();
        agents[0].figures().bytes_sent / BYTES
    };
    assert_eq!([vectors_that_cross([""; 5]), vectors_that_cross(["a", "b", "b", "b", "b"])], [3, 1]);
}
