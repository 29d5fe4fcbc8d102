//! The MPI baseline. `cargo xtask ci compare-mpi` runs this with each of Debian's libraries, and names its commands
//! and the layer.

use std::env;
use std::process::Command;

use outboard::Collective;
use serde_json::Value;

use super::{WorkFolder, finish, verified_counts};
use crate::harness::{OUTBOARD, agents, unique_address};

const WORDS: &str =
    "--out r --iters 1 --repeats 1 --sizes 6000 --buffers library --progress mpi,mpi-blocking,mpi-layer";

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run `cargo xtask ci compare-mpi`"))
}

fn mpirun(folder: &WorkFolder, ranks: u32) -> Command {
    let mut command = folder.program(&setting("MPIRUN"), &format!("-np {ranks}"));
    let variables =
        ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"];
    command.envs(variables.map(|name| (name, "1")));
    command
}

#[test]
#[ignore = "needs MPI"]
fn the_program_has_no_warning_and_verifies_every_collective() {
    let folder = WorkFolder::new();
    let sources = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/mpi-bench")).unwrap();
    let sources =
        sources.map(|entry| entry.unwrap().path()).filter(|file| file.extension() == Some("c".as_ref()));
    finish(folder.program(&setting("MPICC"), "-O2 -Wall -Wextra -Werror -o program").args(sources), 0);
    let names = Collective::ALL.iter().map(Collective::to_string).filter(|name| !name.starts_with("fan"));
    let names: Vec<String> = names.collect();
    for flags in ["--call nonblocking --late --work 7", "--call blocking --buffers alloc-mem --time-only"] {
        let words = format!("./program all --sizes 5k --iters 1 {flags}");
        let text = finish(mpirun(&folder, 3).args(words.split(' ')), 0);
        let rows: Vec<Value> = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        assert_eq!(rows.iter().map(|row| row["collective"].as_str().unwrap()).collect::<Vec<_>>(), names);
        let sweeps = flags.contains("--work").then_some(7);
        assert!(
            rows.iter().all(|row| row["verified"] == true && row["work_sweeps"].as_u64() == sweeps),
            "{text}"
        );
    }
}

#[test]
#[ignore = "needs MPI"]
fn alone_it_starts_mpi_and_a_bad_layer_leaves_the_baseline() {
    let folder = WorkFolder::new();
    finish(
        folder.outboard(&format!("compare allreduce,fan-in {WORDS} --mpi-layer")).arg(setting("MPI_LAYER")),
        0,
    );
    assert_eq!(
        verified_counts(&folder.run("r")),
        ["offload/tcp 2", "mpi/null 1", "mpi-blocking/null 1", "mpi-layer/tcp 1"]
    );
    assert_eq!(folder.run("r")["variants"][1]["mpi_over_tcp"], true);
    let text = finish(&mut folder.outboard(&format!("compare bcast {WORDS} --mpi-layer r/results.csv")), 0);
    assert!(text.contains("cannot be preloaded"), "{text}");
    assert_eq!(
        verified_counts(&folder.run("r"))[1..],
        ["mpi/null 1", "mpi-blocking/null 1", "mpi-layer/tcp 0"]
    );
}

#[test]
#[ignore = "needs MPI"]
fn under_mpirun_only_the_layers_configuration_reaches_the_agents() {
    let (folder, agents) = (WorkFolder::new(), agents(2, &[]));
    let mebibytes_sent = |modes: &str| {
        let before = agents[0].figures().bytes_sent;
        let mut command = mpirun(&folder, 2);
        command.args([OUTBOARD, "compare", "--mpi-layer", &setting("MPI_LAYER"), "--progress", modes]);
        command.args("allreduce --out r --iters 1 --repeats 1 --sizes 1M --buffers library".split(' '));
        command.env("OUTBOARD_AGENT", format!("{},{}", agents[0].address, agents[1].address));
        finish(command.env("OUTBOARD_RENDEZVOUS", unique_address()), 0);
        assert!(
            verified_counts(&folder.run("r")).iter().all(|configuration| configuration.ends_with(" 1")),
            "{:?}",
            verified_counts(&folder.run("r"))
        );
        (agents[0].figures().bytes_sent - before) >> 20
    };
    // Asking for the MPI layer also measures plain offload, and each of the two runs the collective eight times. Plain
    // offload runs it once more, to count the staged bytes.
    assert_eq!(mebibytes_sent("mpi,mpi-blocking,mpi-layer"), 17);
}

#[test]
#[ignore = "needs MPI"]
fn a_whole_job_is_run_with_and_without_offload() {
    let folder = WorkFolder::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/mpi/loading/one_sum.c");
    finish(folder.program(&setting("MPICC"), "-o sum").arg(source), 0);
    let compare = |flags: &str, program: &str, status| {
        let (mut command, job) =
            (folder.outboard(&format!("compare --repeats 1 {flags} --")), mpirun(&folder, 2));
        command.arg(job.get_program()).args(job.get_args()).arg(program).env("OUTBOARD_MPI_RULES", "from 0");
        finish(command.envs(job.get_envs().filter_map(|(name, value)| Some((name, value?)))), status)
    };
    let text = compare("--json", "./sum", 0);
    let result: Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    assert!(result["offloaded_calls"] == 1 && result["ratio"].as_f64() > Some(0.0), "{text}");
    assert!(compare("", "true", 1).contains("no report of the MPI layer"));
}

#[test]
#[ignore = "needs MPI"]
fn tune_judges_the_layer_against_mpi() {
    let folder = WorkFolder::new();
    let text = finish(&mut folder.outboard("tune barrier --sizes 8 --iters 1 --rules layer.rules"), 0);
    assert!(text.contains("MPI") && !text.contains("could not be measured"), "{text}");
    let rules = folder.read("layer.rules");
    assert!(rules.contains("\nallreduce nonblocking") && rules.contains("\nbarrier nonblocking"), "{rules}");
    rules.parse::<outboard_mpi_formats::Rules>().unwrap();
}
