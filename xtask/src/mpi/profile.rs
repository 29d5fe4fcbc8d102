//! The profile of a program whose calls are known.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::job::Job;
use super::library::{Mpi, sources};
use crate::tools::read;

pub fn with_and_without_agents(mpi: &Mpi) -> Result<()> {
    let program = mpi.compile_c("profiled", &sources().join("profiled.c"), &["-g"])?;
    let file = mpi.folder.join("profile.json");
    let job = |file: &std::path::Path| {
        let job =
            Job::new(mpi, [&program]).with_layer().set("OUTBOARD_MPI_RULES=allreduce nonblocking from 1M");
        job.set(format!("OUTBOARD_MPI_PROFILE={}", file.display()))
    };
    for (agents, route) in [(Some("--agents 1"), "offloaded"), (None, "passed")] {
        job(&file).agents(agents).run()?.success()?.says_once("wrote the profile")?;
        let profile: Value = serde_json::from_str(&fs::read_to_string(&file)?)?;
        check(&profile, route).with_context(|| format!("in the profile {profile:#}"))?;
    }
    let advice = read(Command::new(&mpi.outboard).arg("advise").arg(&file))?;
    ensure!(
        advice.contains("at wait_for_rank_one (profiled.c:17)"),
        "the advice lacks the barrier's line:\n{advice}"
    );
    job(&file.join("no-folder"))
        .agents(None)
        .run()?
        .failure()?
        .says_once("cannot write the profile")
        .map(drop)
}

/// A loaded machine can only lengthen the program's delays, so the times have lower bounds alone.
fn check(profile: &Value, route: &str) -> Result<()> {
    let rows = profile["rows"].as_array().context("it has no rows")?;
    ensure!(profile["ranks"] == 3 && rows.len() == 4, "expected 3 ranks and 4 rows");
    let row = |fields: Value| {
        let matches =
            |row: &&Value| fields.as_object().into_iter().flatten().all(|(key, value)| row[key] == *value);
        rows.iter().find(matches).with_context(|| format!("no row has {fields}"))
    };
    let barriers = row(json!({"collective": "barrier", "form": "blocking", "calls": 15, "comm_size": 3}))?;
    ensure!(barriers["late_seconds"].as_f64() > Some(0.2), "two ranks were kept waiting for 0.2 s each");
    ensure!(
        barriers["sites"][0]["file"].as_str().is_some_and(|file| file.ends_with("/profiled")),
        "expected a site"
    );
    let sums = row(
        json!({"form": "nonblocking", "route": route, "calls": 12, "bytes": 12 << 20, "size_class": 1 << 20}),
    )?;
    ensure!(sums["between_seconds"].as_f64() >= Some(0.12), "each call was left alone for 10 ms");
    row(json!({"route": "unsupported", "bytes": 72, "reason": "user-defined operator (on MPI_DOUBLE)"}))?;
    row(json!({"reason": "no such reduction for the datatype (MPI_MAX on MPI_LONG_DOUBLE)"})).map(drop)
}
