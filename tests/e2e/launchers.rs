//! How ranks learn their numbers from launchers, and meet at the rendezvous.

use std::env;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use outboard::{Bootstrap, Context, Error, Launch, Op, Rendezvous, TeamOptions};

use crate::harness::{Job, OUTBOARD, Rank, agents, eventually, printed, unique_address};

/// The quickest run of the benchmark. It prints one line.
const BENCH: &str = "bench --progress thread --sizes 8 --iters 1 --time-only --json";
/// The variables of task 5 in a Slurm step of 8 tasks, under `srun --mpi=pmi2`.
const SLURM_STEP: &str =
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 PMI_RANK=5 PMI_SIZE=8";

fn assignments(words: &str) -> impl Iterator<Item = (&str, &str)> {
    words.split_whitespace().map(|word| word.split_once('=').unwrap())
}

/// Runs `body` in a rank as if a launcher had set `variables`, and not the harness's own.
fn with_variables<T>(variables: &str, body: impl FnOnce() -> T) -> T {
    // SAFETY: the rank has no other thread.
    unsafe {
        ["OUTBOARD_RANK", "OUTBOARD_SIZE", "OUTBOARD_LOCAL_RANK"]
            .into_iter()
            .for_each(|name| env::remove_var(name));
        assignments(variables).for_each(|(name, value)| env::set_var(name, value));
    }
    let result = body();
    // SAFETY: the threads of `body` have ended.
    assignments(variables).for_each(|(name, _)| unsafe { env::remove_var(name) });
    result
}

/// Starts this program as the one rank of a job, through the shell command `launcher`, in which `$0` is `outboard`.
fn start_through(launcher: &str, body: fn(&Rank)) -> Job {
    Job::start_with(1, body, |_| {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{launcher} \"$1\""), OUTBOARD]).arg(env::current_exe().unwrap());
        shell
    })
}

/// Calls `attempt` with longer and longer timeouts until it succeeds. The first is enough on an idle machine.
#[track_caller]
fn with_enough_time(attempt: impl Fn(&str) -> Result<(), String>) {
    let failures: Option<Vec<String>> =
        ["2s", "8s", "32s"].into_iter().map(|timeout| attempt(timeout).err()).collect();
    assert_eq!(failures, None);
}

#[test]
fn a_rank_of_another_step_restart_or_job_is_refused_and_the_right_one_still_joins() {
    const SRUN: &str =
        "SLURM_PROCID={} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0 OUTBOARD_JOB=same";
    const TORCHRUN: &str = "RANK={} WORLD_SIZE=2 GROUP_RANK={} MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=a SLURM_JOB_ID=7";
    Job::start(&agents(1, &[]), 2, &[], |rank| {
        for (launcher, difference) in [
            (SRUN, "SLURM_STEP_ID=1"),
            (SRUN, "SLURM_JOB_ID=8"),
            (SRUN, "SLURM_RESTART_COUNT=1"),
            (SRUN, "OUTBOARD_JOB=other"),
            (&format!("{SRUN} RANK={{}} WORLD_SIZE=2"), "SLURM_STEP_ID=1"),
            (TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1"),
            (TORCHRUN, "MASTER_PORT=29600"),
            (OPEN_MPI, "PMIX_NAMESPACE=b"),
        ] {
            let own = launcher.replace("{}", &rank.rank.to_string());
            if rank.rank == 1 {
                let brief = TeamOptions::default().timeout(Duration::from_millis(100));
                eventually("rank 0 refuses this rank", || {
                    let error =
                        with_variables(&format!("{own} {difference}"), || Rendezvous::from_env(&brief));
                    error.unwrap_err().to_string().contains(difference.split('=').next().unwrap())
                });
            }
            with_variables(&own, || rank.join().1.close().unwrap());
        }
    })
    .finish();
}

#[test]
fn one_torchrun_job_may_span_slurm_steps_and_count_restarts_on_each_node() {
    Job::start(&agents(1, &[]), 4, &[], |rank| {
        let (number, node) = (rank.rank, rank.rank / 2);
        let variables = format!(
            "RANK={number} WORLD_SIZE=4 GROUP_RANK={node} TORCHELASTIC_RUN_ID=elastic TORCHELASTIC_RESTART_COUNT={node} \
             SLURM_JOB_ID=7 SLURM_STEP_ID={node} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"
        );
        assert_eq!(with_variables(&variables, || rank.join().1.size()), 4);
    })
    .finish();
}

#[test]
fn the_innermost_launcher_wins() {
    Job::start(&[], 1, &[], |_| {
        for (inner, expected) in [
            ("", ("srun", 5, 8)),
            ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", ("Open MPI", 1, 2)),
            ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1", ("MPICH", 1, 2)),
            ("PMI_RANK=1 PMI_SIZE=8 MPI_LOCALRANKID=1", ("MPICH", 1, 8)),
            ("RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=x", ("torchrun", 0, 1)),
            // Variables that are set by hand count only if they describe at least as many ranks.
            ("RANK=0 WORLD_SIZE=1", ("srun", 5, 8)),
            ("RANK=11 WORLD_SIZE=16", ("torchrun", 11, 16)),
        ] {
            let launch = with_variables(&format!("{SLURM_STEP} {inner}"), Launch::detect).unwrap().unwrap();
            assert_eq!((launch.launcher, launch.rank, launch.size), expected, "{inner}");
        }
    })
    .finish();

    for (inner, expected) in [
        ("", ["outboard run 0 2", "outboard run 1 2"]),
        ("env OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", ["Open MPI 0 1"; 2]),
        ("env SLURM_STEP_ID=1", ["srun 5 8"; 2]),
    ] {
        let job = start_through(&format!("{SLURM_STEP} exec \"$0\" run -n 2 -- {inner}"), |rank| {
            let launch = Launch::detect().unwrap().unwrap();
            rank.report(format!("{} {} {}", launch.launcher, launch.rank, launch.size));
        });
        let mut lines = [job.read_line(), job.read_line()].concat();
        lines.sort();
        assert_eq!(lines, expected);
        job.finish();
    }
}

#[test]
fn a_process_that_may_be_one_of_several_is_never_silently_alone() {
    Job::start(&agents(1, &[]), 1, &[], |_| {
        let size = || Context::new().unwrap().team_from_env().map(|team| team.size());
        for (variables, remedy) in [
            ("MASTER_ADDR=127.0.0.1 MASTER_PORT=29500", "set RANK and WORLD_SIZE"),
            ("WORLD_SIZE=4", "set RANK and WORLD_SIZE"),
            ("PMIX_RANK=3", "set RANK and WORLD_SIZE"),
            ("PMI_ID=0 PMI_PORT=127.0.0.1:1 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=0", "-pmi-port"),
        ] {
            let error = with_variables(variables, size).unwrap_err();
            assert!(matches!(error, Error::Setting { .. }) && error.to_string().contains(remedy), "{error}");
        }
        for variables in ["", "SLURM_PROCID=0", "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 RANK=0 WORLD_SIZE=1"]
        {
            assert_eq!(with_variables(variables, size), Ok(1));
        }
    })
    .finish();
}

/// With 70 ranks, some are not children of rank 0.
#[test]
fn every_rank_names_the_one_that_never_arrives_while_it_waits_and_when_it_gives_up() {
    with_enough_time(|timeout| {
        let script = format!("[ $OUTBOARD_RANK = 3 ] || \"$0\" {BENCH} 2>&1 || true");
        let mut job = Command::new(OUTBOARD);
        let text = printed(
            job.args(["run", "-n", "70", "sh", "-c", &script, OUTBOARD]).env("OUTBOARD_TIMEOUT", timeout),
        );
        let count =
            |words| text.lines().filter(|line| line.contains(words) && line.ends_with("for rank 3")).count();
        if [count("has waited"), count("cannot form")] == [69, 69] { Ok(()) } else { Err(text) }
    });
}

#[test]
fn more_ranks_meet_than_a_process_may_have_files() {
    start_through("ulimit -n 220 && exec \"$0\" run -n 250 --", |rank| {
        let mut all = vec![0; rank.size];
        Rendezvous::from_env(&TeamOptions::default())
            .unwrap()
            .allgather(&[rank.rank as u8], &mut all)
            .unwrap();
        assert!(all.into_iter().eq(0..250));
    })
    .finish();
}

#[test]
#[ignore = "slow"]
fn slow_a_team_of_4096_forms_under_the_usual_limit_on_files() {
    start_through(
        "ulimit -Sn 1024 && exec \"$0\" run --agents 32 --agent-set silence=5min -n 4096 --",
        |rank| {
            let (_, team) = rank.join();
            let mut sum = [team.rank() as u64];
            team.allreduce(&mut sum, Op::Sum).unwrap();
            assert_eq!(sum[0] as usize, rank.size * (rank.size - 1) / 2);
            team.close().unwrap();
        },
    )
    .finish();
}

/// The real launchers. `cargo xtask ci launchers` runs these.
mod real {
    use super::*;

    const HYDRA: &str = "mpiexec.hydra -launcher fork -iface lo -n 2";
    const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca plm isolated -n 2";

    /// Runs the benchmark on those of the launcher's ranks for which the shell's `condition` holds.
    fn bench(launcher: &str, condition: &str, address: &str) -> Command {
        let mut command = Command::new("env");
        let script = format!("! {condition} || exec \"$0\" {BENCH}");
        command
            .args(launcher.split(' '))
            .args(["sh", "-c", &script, OUTBOARD])
            .env("OUTBOARD_RENDEZVOUS", address);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    #[test]
    #[ignore = "needs MPI"]
    fn mpirun_wins_inside_a_larger_slurm_step() {
        for launcher in [HYDRA, OPEN_MPI] {
            let step = assignments(SLURM_STEP).filter(|(name, _)| *name != "SLURM_JOB_ID");
            let row = printed(bench(launcher, "true", &unique_address()).envs(step));
            assert!(row.contains("\"ranks\":2") && row.contains("\"verified\":true"), "{row}");
        }
    }

    #[test]
    #[ignore = "needs MPI"]
    fn ranks_of_two_runs_of_mpirun_never_join() {
        for launcher in [HYDRA, OPEN_MPI] {
            with_enough_time(|timeout| {
                let address = unique_address();
                let jobs = [0, 1].map(|rank| {
                    let condition = format!("[ $OMPI_COMM_WORLD_RANK$PMI_RANK = {rank} ]");
                    bench(launcher, &condition, &address).env("OUTBOARD_TIMEOUT", timeout).spawn().unwrap()
                });
                let [Output { status, stderr, .. }, _] = jobs.map(|job| job.wait_with_output().unwrap());
                assert!(!status.success(), "{launcher}");
                let text = String::from_utf8_lossy(&stderr).into_owned();
                if text.contains("a rank of another job") { Ok(()) } else { Err(text) }
            });
        }
    }

    #[test]
    #[ignore = "needs MPI"]
    fn hydra_with_a_pmi_port_is_an_error_and_not_two_teams_of_one() {
        let Output { status, stderr, .. } =
            bench(&format!("{HYDRA} -pmi-port"), "true", &unique_address()).output().unwrap();
        let text = String::from_utf8_lossy(&stderr);
        assert!(!status.success() && text.contains("leave that option out"), "{text}");
    }
}
