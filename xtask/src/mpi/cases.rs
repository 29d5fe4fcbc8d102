//! Runs the cases of `tests/mpi/layer`, each in the setting that it needs.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};

use super::job::{Job, Outcome};
use super::library::{Mpi, sources};
use super::own_agent::OwnAgent;
use super::{loading, profile};

type Case = fn(&Mpi) -> Result<()>;

pub const QUICK: &[(&str, Case)] = &[
    ("collectives", |mpi| quiet(offloading_all(mpi, "collectives")?)),
    ("types", |mpi| quiet(offloading_all(mpi, "reductions datatypes memory")?.ranks(4))),
    ("requests", |mpi| quiet(offloading_all(mpi, "completion progress persistent many invalid")?)),
    ("communicators", |mpi| quiet(offloading_all(mpi, "constructors")?)),
    ("reuse", |mpi| quiet(offloading_all(mpi, "reuse")?.agents(Some(FEW_TEAMS)))),
    ("crowd", |mpi| {
        passes(offloading_all(mpi, "crowd")?.agents(Some(FEW_TEAMS)))?.says("quota of 12 teams").map(drop)
    }),
    ("threads", |mpi| quiet(offloading_all(mpi, "threads")?.ranks(2))),
    ("sleep", |mpi| quiet(job(mpi, "sleep")?.ranks(4).core_for_the_agents())),
    ("defaults", |mpi| quiet(job(mpi, "defaults")?.core_for_the_agents())),
    ("defaults-without-a-core", |mpi| {
        passes(job(mpi, "defaults_without_a_core")?.on_one_core())?.says_once("no spare core").map(drop)
    }),
    ("habit-size", |mpi| quiet(job(mpi, "usual_size")?.set(ALLTOALLV_RULE))),
    ("habit-failure", |mpi| {
        passes(job(mpi, "reviews_after_a_failure")?.set(ALLTOALLV_RULE).set("OUTBOARD_TIMEOUT=200ms"))
            .map(drop)
    }),
    ("habit-overlap", |mpi| quiet(job(mpi, "overlap")?.core_for_the_agents())),
    ("habit-no-overlap", no_overlap),
    ("habit-changing", changing_habits),
    ("shared-core", |mpi| {
        let job = offloading_all(mpi, "memory persistent")?;
        quiet(job.ranks(2).agents(Some("--agents 1")).core_for_the_agents())
    }),
    ("threshold", |mpi| quiet(job(mpi, "threshold")?.at_rank_one("export OUTBOARD_MPI_MIN_BYTES=' 1k'"))),
    ("tuning", tuning),
    ("files", |mpi| offloading_all(mpi, "files")?.run()?.success().map(drop)),
    ("truncated", |mpi| passes(offloading_all(mpi, "truncated")?).map(drop)),
    ("fallback", fallback),
    ("mismatch", |mpi| passes(offloading_all(mpi, "mismatch refused")?).map(drop)),
    ("fatal", |mpi| offloading_all(mpi, "fatal")?.run()?.failure()?.says("36 bytes").map(drop)),
    ("timeout", |mpi| {
        passes(offloading_all(mpi, "timeout")?.agents(Some("--agents 1")).set("OUTBOARD_TIMEOUT=200ms"))
            .map(drop)
    }),
    ("lost-agent", lost_agent),
    ("handover", |mpi| handover(mpi, "handover")),
    ("handover-behind-a-receive", |mpi| handover(mpi, "handover_behind_a_receive")),
    ("failed-handover", failed_handover),
    ("draining-agent", draining_agent),
    ("no-agent", no_agent),
    ("require", require),
    ("bad-setting", bad_setting),
    ("linked", linked),
    ("rules", rules),
    ("direct-wait", |mpi| quiet(offloading_all(mpi, "direct_wait window")?.ranks(2))),
    ("erroneous", |mpi| passes(offloading_all(mpi, "erroneous")?.ranks(2)).map(drop)),
    ("linked-profiler", loading::linked_profiler),
    ("by-handle", loading::by_handle),
    ("unknown-library", loading::unknown_library),
    ("profile", profile::with_and_without_agents),
];

pub const SLOW: &[(&str, Case)] = &[("huge", huge), ("straddle", straddle)];

const FEW_TEAMS: &str = "--agents 2 --agent-set quota.teams=12";
const ALLTOALLV_RULE: &str = "OUTBOARD_MPI_RULES=alltoallv from 64K";
const LOSE_AGENT: &str = "export OUTBOARD_AGENT=$PWD/no-agent";

fn command(program: impl Into<OsString>, cases: &str) -> impl Iterator<Item = OsString> {
    [program.into()].into_iter().chain(cases.split(' ').map(Into::into))
}

fn bare<'a>(mpi: &'a Mpi, cases: &str) -> Result<Job<'a>> {
    Ok(Job::new(mpi, command(mpi.compile_c("layer", &sources().join("layer"), &[])?, cases)))
}

fn job<'a>(mpi: &'a Mpi, cases: &str) -> Result<Job<'a>> {
    Ok(bare(mpi, cases)?.with_layer().with_report())
}

fn offloading_all<'a>(mpi: &'a Mpi, cases: &str) -> Result<Job<'a>> {
    Ok(job(mpi, cases)?.set("OUTBOARD_MPI_MIN_BYTES=0"))
}

/// Requires that the report has the line which the program expects.
fn reported(outcome: Outcome) -> Result<Outcome> {
    let expected = outcome.output.lines().find(|line| line.starts_with("outboard: offloaded"));
    outcome.require(expected.is_some(), "the program to finish")?.says_once(expected.unwrap_or_default())?;
    Ok(outcome)
}

fn passes(job: Job<'_>) -> Result<Outcome> {
    let outcome = job.run()?;
    outcome.success()?;
    reported(outcome)
}

/// It passes, and neither the layer nor an agent nor MPI has anything to say beyond the report.
fn quiet(job: Job<'_>) -> Result<()> {
    let outcome = passes(job)?;
    let is_report = |line: &str| line.starts_with("outboard: offloaded") || line.starts_with("outboard:   ");
    outcome.require(outcome.errors.lines().all(is_report), "nothing but the report").map(drop)
}

fn no_overlap(mpi: &Mpi) -> Result<()> {
    let outcome = job(mpi, "no_overlap")?.ranks(2).core_for_the_agents().run()?;
    let (offloaded, _) = outcome.success()?.says("not seen to gain")?.offloaded()?;
    outcome.require(offloaded <= 12, "at most half of the 24 calls to be offloaded").map(drop)
}

fn changing_habits(mpi: &Mpi) -> Result<()> {
    let outcome = job(mpi, "changing_habits")?.core_for_the_agents().run()?;
    let (offloaded, _) = outcome.success()?.says("its recent calls were smaller")?.offloaded()?;
    outcome.require(offloaded != 0, "some calls to be offloaded").map(drop)
}

fn straddle(mpi: &Mpi) -> Result<()> {
    let outcome = job(mpi, "straddle")?.ranks(2).set("OUTBOARD_MPI_RULES=from 32K").run()?;
    outcome.says_once("in an offloaded MPI_Ibcast for rank 0")?.says("less than 32 KiB goes to MPI").map(drop)
}

/// Rank 0's rules apply to all ranks, and come before `OUTBOARD_MPI_MIN_BYTES`.
fn rules(mpi: &Mpi) -> Result<()> {
    let file = mpi.folder.join("job.rules");
    let rules = "allreduce nonblocking from 0\r\nbarrier nodes=1 from 0\r\ngatherv link=shm ranks-per-node=2 from 0\r\n";
    std::fs::write(&file, rules)?;
    let with_file = job(mpi, "rules")?.set(format!("OUTBOARD_MPI_RULES={}", file.display()));
    quiet(with_file.set("OUTBOARD_MPI_MIN_BYTES=1M"))?;
    let outcome = job(mpi, "plain")?.agents(None).set("OUTBOARD_MPI_RULES=alreduce from 1K").run()?;
    outcome.failure()?.says_once("\"alreduce\" is not a collective").map(drop)
}

fn huge(mpi: &Mpi) -> Result<()> {
    quiet(offloading_all(mpi, "huge")?.ranks(2).agents(Some("--agents 1")))
}

fn tuning(mpi: &Mpi) -> Result<()> {
    let file = mpi.folder.join("tuning.toml");
    std::fs::write(&file, "version = 1\noffload_from = \"never\"\n")?;
    let outcome = job(mpi, "plain")?.agents(Some(&format!("--agent-set tuning={}", file.display()))).run()?;
    reported(outcome)?.success()?.says("tuning file").map(drop)
}

fn fallback(mpi: &Mpi) -> Result<()> {
    let outcome = passes(offloading_all(mpi, "fallback")?)?;
    [
        "user-defined operator",
        "no such reduction for the datatype",
        "communicator of one rank",
        "inter-communicator",
    ]
    .iter()
    .try_for_each(|reason| outcome.says_once(&format!("1 passed to MPI: {reason}")).map(drop))
}

fn lost_agent(mpi: &Mpi) -> Result<()> {
    let agent = OwnAgent::start(mpi, &[])?;
    passes(agent.serve(offloading_all(mpi, "lost_agent")?)).map(drop)
}

fn handover(mpi: &Mpi, case: &str) -> Result<()> {
    let mut agent = OwnAgent::start(mpi, &[])?;
    let job = agent.serve(offloading_all(mpi, case)?);
    agent.when_it_exits(OwnAgent::start_again, || quiet(job))
}

fn failed_handover(mpi: &Mpi) -> Result<()> {
    let mut agent = OwnAgent::start(mpi, &["--set", "handover_timeout=100ms"])?;
    let job = agent.serve(offloading_all(mpi, "failed_handover")?);
    agent.when_it_exits(|_| Ok(()), || passes(job)?.says("handover").map(drop))
}

fn draining_agent(mpi: &Mpi) -> Result<()> {
    let agent = OwnAgent::start(mpi, &[])?;
    crate::tools::read(Command::new(&mpi.outboard).args(["drain", "--agent", &agent.address]))?;
    let outcome = passes(agent.serve(job(mpi, "plain")?))?;
    outcome.says_once("warning")?.says("is draining")?;
    outcome.require(!outcome.errors.contains("no agent"), "no word of a missing agent").map(drop)
}

fn no_agent(mpi: &Mpi) -> Result<()> {
    passes(job(mpi, "plain")?.agents(None))?
        .says_once("warning")?
        .says("plain MPI, because rank 0 has no agent")?;
    passes(job(mpi, "plain")?.at_rank_one(LOSE_AGENT))?
        .says_once("warning")?
        .says("rank 1 has no agent")
        .map(drop)
}

fn require(mpi: &Mpi) -> Result<()> {
    let outcome = job(mpi, "plain")?.set("OUTBOARD_MPI_REQUIRE=1").at_rank_one(LOSE_AGENT).run()?;
    outcome.failure()?.says_once("OUTBOARD_MPI_REQUIRE is set, and rank 1 has no agent")?;
    outcome.require(!outcome.output.contains("offloaded"), "the program not to run")?;
    // With agents, and without the report, the layer is silent.
    let outcome = bare(mpi, "defaults")?.with_layer().set("OUTBOARD_MPI_REQUIRE=1").run()?;
    outcome.success()?.require(outcome.errors.is_empty(), "silence").map(drop)
}

fn bad_setting(mpi: &Mpi) -> Result<()> {
    let outcome = job(mpi, "plain")?.set("OUTBOARD_MPI_MIN_BYTES=lots").run()?;
    outcome.failure()?.says_once("OUTBOARD_MPI_MIN_BYTES is \"lots\"; write a size").map(drop)
}

fn linked(mpi: &Mpi) -> Result<()> {
    let layer = mpi.layer();
    let folder = layer.parent().context("the layer is in a folder")?.display();
    let flags = [&format!("-L{folder}"), "-loutboard_mpi"];
    let program = mpi.compile_c("linked", &sources().join("layer"), &flags)?;
    let job = Job::new(mpi, command(program, "defaults")).core_for_the_agents();
    quiet(job.set(format!("LD_LIBRARY_PATH={folder}")).with_report())
}
