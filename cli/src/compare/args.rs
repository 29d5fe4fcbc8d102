//! The flags of `outboard compare`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::value_parser;
use outboard_proto::Collective;

use crate::flags::{JobArgs, distinct, expand, names};
use crate::measure::{BenchCase, BufferKind, MeasurePlan, Sizes};
use crate::report::BenchMode;
use crate::testbed::{FabricChoice, MpiArgs, Selection};

/// Less than `bench` gives a figure, since the repeats add up.
const BUDGET_MS: u32 = 30;

#[derive(clap::Args)]
pub struct CompareArgs {
    /// What to measure: one, a comma-separated list, or all.
    #[arg(
        value_name = "COLLECTIVE",
        default_value = "allreduce,bcast",
        value_delimiter = ',',
        ignore_case = true
    )]
    #[arg(value_parser = names(Collective::ALL, &["all"]))]
    collectives: Vec<Option<Collective>>,
    /// The folder for report.html, results.json and results.csv.
    #[arg(long, value_name = "DIR", default_value = "outboard-report")]
    pub out: PathBuf,
    /// What the report calls this run [default: the job's name].
    #[arg(long)]
    pub label: Option<String>,
    /// The lengths of a rank's longest buffer: A,B,C, or MIN:MAX by doubling.
    #[arg(long, default_value = "8,1K,16K,128K,1M,4M,16M")]
    sizes: Sizes,
    /// Who runs the collective: a list [default: all].
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    progress: Vec<BenchMode>,
    /// The fabrics, each as the agents call it, and with a KIND (tcp, verbs, roce, infiniband) unless the name is
    /// one [default: those that the agents offer].
    #[arg(long, value_name = "NAME[=KIND]", value_delimiter = ',')]
    fabric: Vec<FabricChoice>,
    /// The host link: shm, rdma or doca [default: the agent's choice].
    #[arg(long)]
    pub link: Option<String>,
    /// The kinds of memory: a list. MPI gets MPI_Alloc_mem for library, and malloc for the others.
    #[arg(long, default_value = "library,plain", value_delimiter = ',', ignore_case = true)]
    buffers: Vec<BufferKind>,
    /// How often to repeat the sweep; a verdict needs 3 [default: 3, and up to 5 while there is time; 11 for a job].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    pub repeats: Option<u32>,
    /// Iterations for each figure [default: 9 to 400, by the time that one takes].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    iters: Option<u32>,
    /// Measure nothing, and make one report of these saved runs.
    #[arg(long, value_name = "DIR", num_args = 1..)]
    #[arg(conflicts_with_all = ["collectives", "label", "sizes", "progress", "fabric", "link", "buffers", "repeats", "iters", "ranks", "agents"])]
    pub merge: Vec<PathBuf>,
    /// Exit with status 3 if anything is worse than in this saved run.
    #[arg(long, value_name = "DIR")]
    pub baseline: Option<PathBuf>,
    /// By how much a figure may be worse than the baseline's.
    #[arg(long, value_name = "PERCENT", default_value_t = 10, requires = "baseline")]
    pub tolerance: u32,
    #[command(flatten)]
    pub mpi: MpiArgs,
    #[command(flatten)]
    pub job: JobArgs,
    /// Print the result of a whole job as one JSON object.
    #[arg(long, requires = "command")]
    pub json: bool,
    /// A whole job, with its launcher. It is run with and without offload in turn.
    #[arg(value_name = "JOB", last = true)]
    #[arg(conflicts_with_all = ["collectives", "out", "label", "sizes", "progress", "fabric", "buffers", "iters", "ranks", "merge", "baseline"])]
    pub command: Vec<OsString>,
}

impl CompareArgs {
    pub fn cases(&self, ranks: u32) -> Vec<BenchCase> {
        let collectives = expand(&self.collectives, Collective::ALL);
        self.buffers()
            .into_iter()
            .flat_map(|kind| BenchCase::sweep(&collectives, &self.sizes.0, kind, ranks))
            .collect()
    }

    pub fn buffers(&self) -> Vec<BufferKind> {
        distinct(self.buffers.iter().copied())
    }

    pub fn selection(&self) -> Selection<'_> {
        let all = <BenchMode as clap::ValueEnum>::value_variants().iter().copied();
        Selection {
            modes: all.filter(|mode| self.progress.is_empty() || self.progress.contains(mode)).collect(),
            fabrics: distinct(self.fabric.iter().cloned()),
            link: self.link.as_deref(),
            context: self.job.context(),
            agent_flags: self.job.agent.flags(),
            mpi: &self.mpi,
            plan: MeasurePlan {
                budget_ms: BUDGET_MS,
                iterations: self.iters,
                late: true,
                ..MeasurePlan::default()
            },
        }
    }
}
