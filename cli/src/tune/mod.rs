//! `outboard tune`: finds the fastest way to run each case on the job's agents, and writes a tuning file.

mod rules;
mod search;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use outboard::Launch;
use outboard_proto::{Collective, Tuning, format_bytes};

use self::search::{BestChoice, Search};
use crate::flags::{JobArgs, check_memory, expand, names};
use crate::measure::{BenchCase, BufferKind, MeasurePlan, Sizes, progress_bar};
use crate::report::{BenchMode, Spread};
use crate::testbed::{FabricChoice, MpiArgs, Selection, Testbed};

const BUDGET_MS: u32 = 15;
/// With this many repeats, two equally fast candidates appear to differ less than once in a hundred times.
const REPEATS: usize = 5;

#[derive(clap::Args)]
pub struct TuneArgs {
    /// What to tune: one, a comma-separated list, or all.
    #[arg(value_name = "COLLECTIVE", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "barrier,allreduce,bcast,reduce,allgather,reduce-scatter,alltoall")]
    #[arg(value_parser = names(Collective::ALL, &["all"]))]
    collectives: Vec<Option<Collective>>,
    /// The tuning file. One that is there already is kept, as FILE.old.
    #[arg(long, value_name = "FILE", default_value = "tuning.toml")]
    out: PathBuf,
    /// The lengths of a rank's longest buffer: A,B,C, or MIN:MAX by doubling.
    #[arg(long, default_value = "8,1K,16K,128K,1M,8M")]
    sizes: Sizes,
    /// The fabric, as for compare [default: the agents' choice].
    #[arg(long, value_name = "NAME[=KIND]")]
    fabric: Option<FabricChoice>,
    /// The host link: shm, rdma or doca [default: the agent's choice].
    #[arg(long)]
    link: Option<String>,
    /// Iterations for each figure [default: 9 to 400, by the time that one takes].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    iters: Option<u32>,
    #[command(flatten)]
    mpi: MpiArgs,
    #[command(flatten)]
    job: JobArgs,
}

impl TuneArgs {
    fn cases(&self, collectives: &[Collective], buffers: BufferKind, ranks: u32) -> Vec<BenchCase> {
        let mut sizes = self.sizes.0.clone();
        sizes.sort_unstable();
        BenchCase::sweep(collectives, &sizes, buffers, ranks)
    }
}

pub fn main(args: &TuneArgs) -> Result<ExitCode> {
    let launch = Launch::detect()?;
    let ranks = launch.as_ref().map_or(Ok(args.job.ranks()), |launch| args.job.ranks_under(launch))?;
    let cases = args.cases(&expand(&args.collectives, Collective::ALL), BufferKind::Library, ranks);
    check_memory(&cases, if launch.is_some() { 1 } else { ranks })?;
    match launch {
        Some(launch) => as_rank(args, &launch, &cases).with_context(|| format!("rank {}", launch.rank)),
        None => args.job.start(args.job.agent.flags()),
    }
}

fn as_rank(args: &TuneArgs, launch: &Launch, cases: &[BenchCase]) -> Result<ExitCode> {
    let mut modes = vec![BenchMode::Host, BenchMode::Offload];
    // MPI is measured only if `--mpi-layer` is given. A search for the layer could succeed on some ranks and fail on
    // others.
    modes.extend([BenchMode::Mpi, BenchMode::MpiLayer].into_iter().filter(|_| args.mpi.layer.is_given()));
    let plan = MeasurePlan { budget_ms: BUDGET_MS, iterations: args.iters, ..MeasurePlan::default() };
    let (fabrics, link) = (args.fabric.iter().cloned().collect(), args.link.as_deref());
    let selection = Selection {
        modes,
        fabrics,
        link,
        context: args.job.context(),
        agent_flags: args.job.agent.flags(),
        mpi: &args.mpi,
        plan,
    };
    let mut testbed = Testbed::new(launch, &selection)?;
    let first = |mode| testbed.configurations.iter().position(|configuration| configuration.progress == mode);
    let offload = first(BenchMode::Offload).expect("it was asked for");
    let pair = first(BenchMode::MpiLayer)
        .zip(first(BenchMode::Mpi))
        .or(first(BenchMode::Host).map(|host| (offload, host)));
    let pair = <[usize; 2]>::from(pair.expect("they were asked for"));
    let prepare = || {
        args.job.check_agents(launch, testbed.control.team.agents())?;
        for configuration in [offload, pair[0], pair[1]].map(|index| &testbed.configurations[index]) {
            if let Some(reason) = &configuration.missing {
                bail!("{} cannot run: {reason}", configuration.name());
            }
        }
        if launch.rank == 0 { check_place(&args.out) } else { Ok(()) }
    };
    if let Err(error) = testbed.control.agree(prepare()) {
        return testbed.give_up(error);
    }

    let ranks = testbed.control.ranks();
    let steps = args.cases(&[Collective::Allreduce], BufferKind::Plain, ranks);
    let bar = progress_bar(&testbed.control, cases.len() + steps.len());
    let print =
        |text: String| drop((launch.rank == 0).then(|| bar.suspend(|| writeln!(io::stdout(), "{text}"))));
    let mut search = Search::new(&testbed, offload, plan)?;
    let mut findings: Vec<BestChoice> = Vec::new();
    for case in cases {
        let name = format!("{} of {}", case.signature.collective, format_bytes(case.signature.bytes));
        bar.set_message(name.clone());
        let finding = search.best(case).context(name.clone())?;
        print(format!("{name:>28}: {finding}"));
        findings.push(finding);
        bar.inc(1);
    }
    let agents = search.close()?;

    bar.set_message("the size from which offload pays");
    let mut outcomes = Vec::new();
    for case in &steps {
        let [offloaded, plain] = step_times(&mut testbed, pair, case)?;
        outcomes.push((case.signature.bytes, offloaded.against(&plain)));
        bar.inc(1);
    }
    let tuning =
        Tuning { rules: rules::rules(&findings, agents), offload_from_bytes: rules::threshold(&outcomes) };
    let [subject, rival] = pair.map(|index| testbed.configurations[index].name());
    let header = format!(
        "# Written by outboard tune at {}, for {ranks} ranks on {agents} agents{}.\n\
         # offload_from is where an allreduce step by {subject:?} starts to beat one by {rival:?}.\n",
        humantime::format_rfc3339_seconds(SystemTime::now()),
        if testbed.configurations[offload].agent_on_host { " that ran on host cores" } else { "" },
    );
    testbed.close()?;
    if launch.rank == 0 {
        save(&args.out, &(header + &outboard_driver::tuning::format(&tuning)))?;
        print(match tuning.offload_from_bytes {
            Some(u64::MAX) => {
                "Offload loses at the largest size, so the MPI layer is told never to offload.".into()
            }
            Some(bytes) => {
                format!("Offload pays from {}, so the MPI layer starts there.", format_bytes(bytes))
            }
            None => "Offload has no clear gain, so the MPI layer keeps its own threshold.".into(),
        });
        print(format!(
            "{} has {}. Name it in `tuning` in each agent's config.",
            args.out.display(),
            crate::words::plural(tuning.rules.len(), "rule")
        ));
    }
    Ok(ExitCode::SUCCESS)
}

fn step_times(testbed: &mut Testbed, pair: [usize; 2], case: &BenchCase) -> Result<[Spread; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    // The baseline is measured first, so it fixes how much the ranks compute in a step.
    for side in [1, 0].repeat(REPEATS) {
        let Some((figures, _)) = testbed.measure(pair[side], case) else {
            bail!("{}", testbed.configurations[pair[side]].missing.as_deref().unwrap_or_default());
        };
        ensure!(figures.verified, "{} gave a wrong result", testbed.configurations[pair[side]].name());
        times[side].extend(figures.step_us);
    }
    Ok(times.map(|times| Spread::of(times).expect("steps were measured")))
}

/// Finds out now, and not after the measuring, that the file cannot be written.
fn check_place(file: &Path) -> Result<()> {
    ensure!(!file.is_dir(), "{} is a folder; give --out the name of a file", file.display());
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    tempfile::tempfile_in(folder).map(drop).with_context(|| format!("cannot write {}", file.display()))
}

fn save(file: &Path, text: &str) -> Result<()> {
    if file.is_file() {
        fs::copy(file, file.with_added_extension("old")).context("cannot keep the old tuning file")?;
    }
    fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
}
