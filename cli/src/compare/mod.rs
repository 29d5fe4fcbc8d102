//! `outboard compare`: measures the variants in turn, or merges saved runs, and writes a report.

mod args;
mod hosts;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use outboard::Launch;
use outboard_proto::format_bytes;

pub use args::Args;

use crate::flags::check_memory;
use crate::lineup::Lineup;
use crate::measure::{Case, progress_bar};
use crate::report::{self, Folder, Measurement, Run, regression};
use crate::words::plural;

/// The exit status when every result was right but some figure is worse than the baseline's.
const REGRESSED: u8 = 3;
/// Without `--repeats`, those after the third are made only if they will end within this time.
const USUAL_TIME: Duration = Duration::from_secs(140);
const USUAL_REPEATS: [u32; 2] = [3, 5];

pub fn main(args: &Args) -> Result<ExitCode> {
    let launch = Launch::detect()?;
    let is_first = launch.as_ref().is_none_or(|launch| launch.rank == 0);
    // It is read before anything is written, since it may be in the same folder.
    let baseline = args.baseline.as_deref().filter(|_| is_first).map(report::load).transpose();
    match launch {
        _ if !args.merge.is_empty() && is_first => merge(args, baseline?),
        _ if !args.merge.is_empty() => Ok(ExitCode::SUCCESS),
        Some(launch) => as_rank(args, &launch, baseline).with_context(|| format!("rank {}", launch.rank)),
        None => {
            baseline?;
            check_memory(&args.cases(args.job.ranks()), args.job.ranks())?;
            args.job.start(args.job.agent.flags())
        }
    }
}

fn merge(args: &Args, baseline: Option<Vec<Run>>) -> Result<ExitCode> {
    let runs = args.merge.iter().map(|path| report::load(path)).collect::<Result<Vec<_>>>()?;
    let runs = crate::flags::distinct(runs.into_iter().flatten());
    let folder = Folder::create(&args.out)?;
    folder.save(&runs)?;
    conclude(args, &runs, &folder, baseline)
}

fn as_rank(args: &Args, launch: &Launch, baseline: Result<Option<Vec<Run>>>) -> Result<ExitCode> {
    let (started, cases) = (Instant::now(), args.cases(args.job.ranks_under(launch)?));
    check_memory(&cases, 1)?;
    let mut lineup = Lineup::new(launch, &args.request())?;
    let prepare = || {
        args.job.check_agents(launch, lineup.control.team.agents())?;
        let reasons: Option<Vec<String>> = lineup
            .variants
            .iter()
            .map(|variant| Some(format!("\n  {}: {}", variant.name(), variant.missing.as_ref()?)))
            .collect();
        ensure!(reasons.is_none(), "nothing can be measured:{}", reasons.unwrap_or_default().concat());
        Ok((baseline?, (launch.rank == 0).then(|| Folder::create(&args.out)).transpose()?))
    };
    let (baseline, folder) = match lineup.control.agree(prepare()) {
        Ok(prepared) => prepared,
        Err(error) => return lineup.give_up(error),
    };
    let run = describe(args, launch, &lineup)?;
    let [fewest_repeats, most_repeats] = args.repeats.map_or(USUAL_REPEATS, |repeats| [repeats; 2]);
    let mut sweep = Sweep {
        bar: progress_bar(&lineup.control, cases.len() * most_repeats as usize),
        lineup: &mut lineup,
        run,
        folder,
        told: Vec::new(),
    };
    sweep.all([fewest_repeats, most_repeats], &cases, started)?;

    let Sweep { run, folder, bar, .. } = sweep;
    drop(bar);
    lineup.close()?;
    folder.map_or(Ok(ExitCode::SUCCESS), |folder| conclude(args, &[run], &folder, baseline))
}

fn describe(args: &Args, launch: &Launch, lineup: &Lineup) -> Result<Run> {
    let hosts = hosts::gather(&lineup.control)?;
    let job = ["OUTBOARD_JOB", "SLURM_JOB_NAME"].into_iter().find_map(|name| env::var(name).ok());
    Ok(Run {
        label: args.label.clone().or(job).unwrap_or_default(),
        started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        release: env!("CARGO_PKG_VERSION").into(),
        debug_build: cfg!(debug_assertions),
        command: ["outboard".into()]
            .into_iter()
            .chain(env::args_os().skip(1).map(|word| word.to_string_lossy().into()))
            .collect(),
        launcher: launch.launcher.into(),
        ranks: lineup.control.ranks(),
        emulated: hosts::emulation(&hosts, lineup.uses_rdma),
        hosts,
        buffers: args.buffers,
        step_cores: lineup.method.cores.clone(),
        variants: lineup.variants.clone(),
        complete: false,
        measurements: Vec::new(),
    })
}

/// A run under way.
struct Sweep<'a> {
    lineup: &'a mut Lineup,
    run: Run,
    /// At rank 0.
    folder: Option<Folder>,
    bar: ProgressBar,
    /// The variants that are known to the user as missing.
    told: Vec<usize>,
}

impl Sweep<'_> {
    /// Each repeat covers every case, so a run that is cut short has something at every size.
    fn all(&mut self, [fewest, most]: [u32; 2], cases: &[Case], started: Instant) -> Result<()> {
        self.save()?;
        for repeat in 0..most {
            let left = USUAL_TIME.saturating_sub(started.elapsed());
            if repeat >= fewest
                && self.lineup.control.max([(left < started.elapsed() / repeat).into()])? == [1]
            {
                break;
            }
            if self.folder.is_some() && self.bar.is_hidden() {
                eprintln!(
                    "outboard: repeat {} of {}{most}",
                    repeat + 1,
                    if fewest < most { "up to " } else { "" }
                );
            }
            cases.iter().try_for_each(|case| self.one(case, repeat))?;
        }
        self.run.complete = true;
        self.save()
    }

    /// Each repeat starts with another variant, so that none always follows the same one.
    fn one(&mut self, case: &Case, repeat: u32) -> Result<()> {
        let (collective, bytes, count) =
            (case.signature.collective, case.signature.bytes, self.run.variants.len());
        for variant in (0..count).map(|turn| (turn + repeat as usize) % count) {
            let name = self.run.variants[variant].name();
            self.bar.set_message(format!("{collective} of {}, {name}", format_bytes(bytes)));
            if let Some((figures, algorithm)) = self.lineup.measure(variant, case) {
                self.run.measurements.push(Measurement {
                    variant,
                    collective,
                    bytes,
                    repeat,
                    algorithm,
                    figures,
                });
            }
        }
        self.bar.inc(1);
        self.save()
    }

    fn save(&mut self) -> Result<()> {
        self.run.variants.clone_from(&self.lineup.variants);
        for (index, variant) in self.run.variants.iter().enumerate().filter(|_| self.folder.is_some()) {
            if let Some(reason) = variant.missing.as_ref().filter(|_| !self.told.contains(&index)) {
                self.bar.suspend(|| eprintln!("outboard: {} is missing: {reason}", variant.name()));
                self.told.push(index);
            }
        }
        let saved =
            self.folder.as_ref().map_or(Ok(()), |folder| folder.save(std::slice::from_ref(&self.run)));
        self.lineup.control.agree(saved)
    }
}

/// Prints the verdict, and gives the exit status.
fn conclude(args: &Args, runs: &[Run], folder: &Folder, baseline: Option<Vec<Run>>) -> Result<ExitCode> {
    // The files are what counts, so a reader that has gone changes nothing.
    let say = |text: String| drop(writeln!(io::stdout(), "{text}"));
    say(format!("{}The report is {}", report::summary(runs), folder.page().display()));
    ensure!(runs.iter().all(|run| run.wrong().next().is_none()), "some results were wrong");
    if let Some(baseline) = baseline {
        let found = regression::check(runs, &baseline, args.tolerance)?;
        found.regressions.iter().for_each(|regression| say(format!("Regression: {regression}")));
        say(format!(
            "{} in {} against the baseline.",
            plural(found.regressions.len(), "regression"),
            plural(found.compared, "figure")
        ));
        if !found.regressions.is_empty() {
            return Ok(REGRESSED.into());
        }
    }
    Ok(ExitCode::SUCCESS)
}
