//! `outboard bench`: alone it starts a local job of copies of itself; under a launcher it is one rank.

mod args;
mod table;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use outboard::{Launch, Progress};
use outboard_proto::format_bytes;

pub use args::BenchArgs;

use crate::flags::check_memory;
use crate::measure::{BenchCase, BenchGroup, Method, Row, own_address, progress_bar};

pub fn main(args: &BenchArgs) -> Result<ExitCode> {
    match Launch::detect()? {
        Some(launch) => as_rank(args, &launch).with_context(|| format!("rank {}", launch.rank)),
        None => alone(args),
    }
}

fn alone(args: &BenchArgs) -> Result<ExitCode> {
    check_memory(&args.cases(args.job.ranks())?, args.job.ranks())?;
    args.job.start(args.agent_flags())
}

fn as_rank(args: &BenchArgs, launch: &Launch) -> Result<ExitCode> {
    let (ranks, prints) = (args.job.ranks_under(launch)?, launch.rank == 0);
    let cases = args.cases(ranks)?;
    check_memory(&cases, 1)?;
    let groups = join(args)?;
    args.job.check_agents(launch, groups[0].team.agents())?;
    let mut method = Method::new(&groups[0], args.plan())?;
    let bar = progress_bar(&groups[0], cases.len() * groups.len());

    let (mut heading, mut verified) = (String::new(), true);
    for case in &cases {
        let rows = measure(&mut method, &groups, case, &bar)?;
        verified &= rows.iter().all(|row| row.figures.verified);
        if prints {
            let text = if args.json { json(&rows)? } else { text(&rows, &mut heading, method.one_clock) };
            match bar.suspend(|| writeln!(io::stdout(), "{text}")) {
                // The reader of the output has gone. Exit at once: the other ranks would report a close in mid-run as a
                // fault.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    bar.finish_and_clear();
                    std::process::exit(128 + libc::SIGPIPE)
                }
                written => written.context("cannot write the results")?,
            }
        }
    }
    drop(bar);
    // Closing waits for all ranks, so no rank exits with a failure, which ends the job, before rank 0 has printed
    // everything.
    groups.into_iter().try_for_each(|group| group.team.close())?;
    Ok(if verified { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Forms a group for each progress mode. All use the agents' tuning table, so that they run the same algorithms.
fn join(args: &BenchArgs) -> Result<Vec<BenchGroup>> {
    let listen = own_address()?;
    let join = |progress: Progress, like: Option<&BenchGroup>| {
        let builder = args.job.context().progress(progress).listen(listen);
        let builder = args.link.iter().fold(builder, |builder, link| builder.link(link));
        let builder = args.fabric.iter().fold(builder, |builder, fabric| builder.fabric(fabric));
        BenchGroup::join(builder, like).with_context(|| format!("{progress} progress"))
    };
    let modes = args.modes();
    let column = modes.iter().position(|&mode| mode == Progress::Offload);
    let offload = column.map(|_| join(Progress::Offload, None)).transpose()?;
    let others = modes.iter().filter(|&&mode| mode != Progress::Offload);
    let mut groups = others.map(|&mode| join(mode, offload.as_ref())).collect::<Result<Vec<_>>>()?;
    if let Some((column, offload)) = column.zip(offload) {
        groups.insert(column, offload);
    }
    Ok(groups)
}

/// Measures `case` on each group, and returns the rows in the order of `groups`.
fn measure(
    method: &mut Method,
    groups: &[BenchGroup],
    case: &BenchCase,
    bar: &ProgressBar,
) -> Result<Vec<Row>> {
    // The first measurement of a size fixes how much the ranks compute in a step, and host progress is the reference
    // for that, so it goes first.
    let mut order: Vec<_> = groups.iter().enumerate().collect();
    order.sort_by_key(|(_, group)| group.context.progress() != Progress::Host);
    let mut rows = BTreeMap::new();
    for (column, group) in order {
        let (signature, progress) = (&case.signature, group.context.progress());
        let name = format!("{} of {}, {progress}", signature.collective, format_bytes(signature.bytes));
        bar.set_message(name.clone());
        let samples = method.measure(group, case).context(name)?;
        rows.insert(column, Row::new(method, group, case, &samples)?);
        bar.inc(1);
    }
    Ok(rows.into_values().collect())
}

fn json(rows: &[Row]) -> Result<String> {
    Ok(rows.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// The table's next line, after the set-up and a new heading where they are due.
fn text(rows: &[Row], last_heading: &mut String, one_machine: bool) -> String {
    let mut parts = Vec::new();
    if last_heading.is_empty() {
        parts.push(table::setup(rows, one_machine));
    }
    let heading = table::heading(rows);
    if heading != *last_heading {
        parts.push(heading.clone());
        *last_heading = heading;
    }
    parts.push(table::line(rows));
    parts.join("\n")
}
