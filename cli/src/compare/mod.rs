//! `outboard compare`: measures the configurations in turn, or merges saved runs, and writes a report.

mod args;
mod hosts;
mod job;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use outboard::Launch;
use outboard_proto::format_bytes;

pub use args::CompareArgs;

use crate::flags::check_memory;
use crate::measure::{BenchCase, BufferKind, progress_bar};
use crate::report::{self, Folder, Measurement, SavedRun, regression};
use crate::testbed::Testbed;
use crate::words::plural;

/// The exit status when every result was right but some figure is worse than the baseline's.
const REGRESSED: u8 = 3;
/// Without `--repeats`, a fourth and a fifth repeat run only if the whole run will still end within this time.
const USUAL_TIME: Duration = Duration::from_secs(140);
const USUAL_REPEATS: [u32; 2] = [3, 5];

pub fn main(args: &CompareArgs) -> Result<ExitCode> {
    if !args.command.is_empty() {
        return job::main(args);
    }
    let launch = Launch::detect()?;
    let is_first = launch.as_ref().is_none_or(|launch| launch.rank == 0);
    // The baseline is read before anything is written, because it may be in the output folder.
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

fn merge(args: &CompareArgs, baseline: Option<Vec<SavedRun>>) -> Result<ExitCode> {
    let runs = args.merge.iter().map(|path| report::load(path)).collect::<Result<Vec<_>>>()?;
    let runs = crate::flags::distinct(runs.into_iter().flatten());
    let folder = Folder::create(&args.out)?;
    folder.save(&runs)?;
    print_verdict(args, &runs, &folder, baseline)
}

fn as_rank(args: &CompareArgs, launch: &Launch, baseline: Result<Option<Vec<SavedRun>>>) -> Result<ExitCode> {
    let (started, cases) = (Instant::now(), args.cases(args.job.ranks_under(launch)?));
    check_memory(&cases, 1)?;
    let mut testbed = Testbed::new(launch, &args.selection())?;
    let prepare = || {
        args.job.check_agents(launch, testbed.control.team.agents())?;
        let reasons: Option<Vec<String>> = testbed
            .configurations
            .iter()
            .map(|configuration| {
                Some(format!("\n  {}: {}", configuration.name(), configuration.missing.as_ref()?))
            })
            .collect();
        ensure!(reasons.is_none(), "nothing can be measured:{}", reasons.unwrap_or_default().concat());
        Ok((baseline?, (launch.rank == 0).then(|| Folder::create(&args.out)).transpose()?))
    };
    let (baseline, folder) = match testbed.control.agree(prepare()) {
        Ok(prepared) => prepared,
        Err(error) => return testbed.give_up(error),
    };
    let runs = describe(args, launch, &testbed)?;
    let [fewest_repeats, most_repeats] = args.repeats.map_or(USUAL_REPEATS, |repeats| [repeats; 2]);
    let mut sweep = Sweep {
        bar: progress_bar(&testbed.control, cases.len() * most_repeats as usize),
        testbed: &mut testbed,
        runs,
        folder,
        reported_missing: Vec::new(),
    };
    sweep.all([fewest_repeats, most_repeats], &cases, started)?;

    let Sweep { runs, folder, bar, .. } = sweep;
    drop(bar);
    testbed.close()?;
    folder.map_or(Ok(ExitCode::SUCCESS), |folder| print_verdict(args, &runs, &folder, baseline))
}

/// An empty run for each kind of memory.
fn describe(args: &CompareArgs, launch: &Launch, testbed: &Testbed) -> Result<Vec<SavedRun>> {
    let hosts = hosts::gather(&testbed.control)?;
    let job = ["OUTBOARD_JOB", "SLURM_JOB_NAME"].into_iter().find_map(|name| env::var(name).ok());
    let run = SavedRun {
        label: args.label.clone().or(job).unwrap_or_default(),
        started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        release: env!("CARGO_PKG_VERSION").into(),
        debug_build: cfg!(debug_assertions),
        command: ["outboard".into()]
            .into_iter()
            .chain(env::args_os().skip(1).map(|word| word.to_string_lossy().into()))
            .collect(),
        launcher: launch.launcher.into(),
        ranks: testbed.control.ranks(),
        emulated: hosts::emulation(&hosts, testbed.uses_rdma),
        hosts,
        load_per_core: testbed.load_per_core,
        buffers: BufferKind::Library,
        step_cores: testbed.method.cores.clone(),
        configurations: testbed.configurations.clone(),
        complete: false,
        measurements: Vec::new(),
    };
    Ok(args.buffers().into_iter().map(|buffers| SavedRun { buffers, ..run.clone() }).collect())
}

/// A run under way.
struct Sweep<'a> {
    testbed: &'a mut Testbed,
    runs: Vec<SavedRun>,
    /// The output folder. Only rank 0 has one.
    folder: Option<Folder>,
    bar: ProgressBar,
    /// The configurations whose absence has already been reported to the user.
    reported_missing: Vec<usize>,
}

impl Sweep<'_> {
    /// Each repeat covers every case, so a run that is cut short has something at every size.
    fn all(&mut self, [fewest, most]: [u32; 2], cases: &[BenchCase], started: Instant) -> Result<()> {
        self.save()?;
        for repeat in 0..most {
            let left = USUAL_TIME.saturating_sub(started.elapsed());
            if repeat >= fewest
                && self.testbed.control.max([(left < started.elapsed() / repeat).into()])? == [1]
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
        self.runs.iter_mut().for_each(|run| run.complete = true);
        self.save()
    }

    /// Each repeat starts with another configuration, so that none always follows the same one.
    fn one(&mut self, case: &BenchCase, repeat: u32) -> Result<()> {
        let (collective, bytes, count) =
            (case.signature.collective, case.signature.bytes, self.testbed.configurations.len());
        for configuration in (0..count).map(|turn| (turn + repeat as usize) % count) {
            let name = self.testbed.configurations[configuration].name();
            self.bar.set_message(format!("{collective} of {}, {name}", format_bytes(bytes)));
            if let Some((figures, algorithm)) = self.testbed.measure(configuration, case) {
                let run = self.runs.iter_mut().find(|run| run.buffers == case.buffers);
                run.expect("each kind of memory has a run").measurements.push(Measurement {
                    configuration,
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
        self.runs.iter_mut().for_each(|run| run.configurations.clone_from(&self.testbed.configurations));
        for (index, configuration) in
            self.testbed.configurations.iter().enumerate().filter(|_| self.folder.is_some())
        {
            if let Some(reason) =
                configuration.missing.as_ref().filter(|_| !self.reported_missing.contains(&index))
            {
                self.bar.suspend(|| eprintln!("outboard: {} is missing: {reason}", configuration.name()));
                self.reported_missing.push(index);
            }
        }
        let saved = self.folder.as_ref().map_or(Ok(()), |folder| folder.save(&self.runs));
        self.testbed.control.agree(saved)
    }
}

/// Prints the verdict, and gives the exit status.
fn print_verdict(
    args: &CompareArgs,
    runs: &[SavedRun],
    folder: &Folder,
    baseline: Option<Vec<SavedRun>>,
) -> Result<ExitCode> {
    // The results are in the files, so a closed standard output is not an error.
    let print = |text: String| drop(writeln!(io::stdout(), "{text}"));
    print(format!("{}The report is {}", report::summary(runs), folder.page().display()));
    ensure!(runs.iter().all(|run| run.wrong().next().is_none()), "some results were wrong");
    if let Some(baseline) = baseline {
        let found = regression::check(runs, &baseline, args.tolerance)?;
        found.regressions.iter().for_each(|regression| print(format!("Regression: {regression}")));
        print(format!(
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
