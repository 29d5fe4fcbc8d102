//! `outboard tune`: finds the fastest way to run each case on the job's agents, and writes a tuning file.

mod layer_rules;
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
use crate::report::{BenchMode, load_warning};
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
    /// Also judge each collective through the MPI layer, and write its rules, for `outboard exec --rules`.
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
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
    let modes = vec![BenchMode::Offload, BenchMode::Mpi, BenchMode::MpiLayer];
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
    let pair = [BenchMode::MpiLayer, BenchMode::Mpi].map(|mode| first(mode).expect("it was asked for"));
    let not_judged = pair.iter().find_map(|&index| testbed.configurations[index].missing.clone());
    let must_judge = args.rules.is_some() || args.mpi.layer.is_given();
    let prepare = || {
        args.job.check_agents(launch, testbed.control.team.agents())?;
        let needed = [offload].into_iter().chain(pair.into_iter().filter(|_| must_judge));
        for configuration in needed.map(|index| &testbed.configurations[index]) {
            if let Some(reason) = &configuration.missing {
                bail!("{} cannot run: {reason}", configuration.name());
            }
        }
        [&args.out]
            .into_iter()
            .chain(&args.rules)
            .filter(|_| launch.rank == 0)
            .try_for_each(|file| check_place(file))
    };
    if let Err(error) = testbed.control.agree(prepare()) {
        return testbed.give_up(error);
    }

    let ranks = testbed.control.ranks();
    let mut judged = vec![Collective::Allreduce];
    judged.extend(cases.iter().map(|case| case.signature.collective).filter(|_| args.rules.is_some()));
    judged.retain(|&collective| not_judged.is_none() && Testbed::mpi_has(collective));
    let steps = args.cases(&judged, BufferKind::Plain, ranks);
    let bar = progress_bar(&testbed.control, cases.len() + steps.len());
    let print =
        |text: String| drop((launch.rank == 0).then(|| bar.suspend(|| writeln!(io::stdout(), "{text}"))));
    load_warning(testbed.load_per_core).into_iter().for_each(print);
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
        outcomes.push(layer_rules::judge(&mut testbed, pair, case)?);
        bar.inc(1);
    }
    let tuning = Tuning {
        rules: rules::rules(&findings, agents),
        offload_from_bytes: layer_rules::threshold(&outcomes, Collective::Allreduce),
    };
    let header = format!(
        "# Written by outboard tune at {}, for {ranks} ranks on {agents} agents{}.\n",
        humantime::format_rfc3339_seconds(SystemTime::now()),
        if testbed.configurations[offload].agent_on_host { " that ran on host cores" } else { "" },
    );
    testbed.close()?;
    if launch.rank == 0 {
        if let Some(file) = &args.rules {
            save(file, &(header.clone() + &layer_rules::text(&outcomes)))?;
            print(format!(
                "{} has the MPI layer's rules. Use them with: outboard exec --rules {0}",
                file.display()
            ));
        }
        save(&args.out, &(header + &outboard_driver::tuning::format(&tuning)))?;
        print(match tuning.offload_from_bytes {
            _ if not_judged.is_some() => {
                format!(
                    "MPI could not be measured, so the MPI layer keeps its own rules: {}",
                    not_judged.unwrap_or_default()
                )
            }
            Some(u64::MAX) => {
                "Offload loses to MPI at the largest size, so the MPI layer is told never to offload.".into()
            }
            Some(bytes) => {
                format!("Offload beats MPI from {}, so the MPI layer starts there.", format_bytes(bytes))
            }
            None => "Offload has no clear gain over MPI, so the MPI layer keeps its own rules.".into(),
        });
        print(format!(
            "{} has {}. Name it in `tuning` in each agent's config.",
            args.out.display(),
            crate::words::plural(tuning.rules.len(), "rule")
        ));
    }
    Ok(ExitCode::SUCCESS)
}

/// Finds out now, and not after the measuring, that the file cannot be written.
fn check_place(file: &Path) -> Result<()> {
    ensure!(!file.is_dir(), "{} is a folder; give --out the name of a file", file.display());
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    tempfile::tempfile_in(folder).map(drop).with_context(|| format!("cannot write {}", file.display()))
}

fn save(file: &Path, text: &str) -> Result<()> {
    if file.is_file() {
        fs::copy(file, file.with_added_extension("old")).context("cannot keep the old file")?;
    }
    fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
}
