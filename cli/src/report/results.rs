//! The contents of `results.json`. Users keep these files, so a field is only ever added, and with a default.

use clap::ValueEnum;
use outboard_proto::Collective;
use serde::{Deserialize, Serialize};

use crate::measure::{BufferKind, CoreSplit, Figures};

/// What one use of `outboard compare` measured on one kind of memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedRun {
    /// What the user, or else the launcher, called it. It may be empty.
    pub label: String,
    /// In RFC 3339, UTC.
    pub started: String,
    pub release: String,
    pub debug_build: bool,
    pub command: Vec<String>,
    pub launcher: String,
    pub ranks: u32,
    pub hosts: Vec<HostInfo>,
    /// What was emulated, if anything.
    pub emulated: Option<String>,
    /// The load average for each core of the busiest host, when the run started.
    #[serde(default)]
    pub load_per_core: f64,
    pub buffers: BufferKind,
    pub step_cores: Option<CoreSplit>,
    #[serde(rename = "variants")]
    pub configurations: Vec<Configuration>,
    /// False until the last repeat has ended.
    pub complete: bool,
    pub measurements: Vec<Measurement>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostInfo {
    pub name: String,
    pub cpu: String,
    pub cores: usize,
    pub kernel: String,
    pub ports: Vec<PortInfo>,
}

/// An active RDMA port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortInfo {
    pub name: String,
    pub link_layer: String,
    pub rate: String,
    /// Whether the port is emulated by a kernel driver, such as Soft-RoCE.
    pub software: bool,
}

/// Who runs the collective.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum, strum::Display,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum BenchMode {
    /// A rank, inside its calls.
    Host,
    /// A thread in a rank.
    Thread,
    /// The agent.
    Offload,
    /// The site's MPI library, by non-blocking calls.
    Mpi,
    /// The same, by blocking calls.
    MpiBlocking,
    /// The agent, by non-blocking MPI calls through the MPI layer.
    MpiLayer,
}

impl BenchMode {
    pub fn is_mpi(self) -> bool {
        matches!(self, Self::Mpi | Self::MpiBlocking | Self::MpiLayer)
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Host => "host progress",
            Self::Thread => "progress thread",
            Self::Offload => "offload",
            Self::Mpi => "MPI",
            Self::MpiBlocking => "MPI, blocking",
            Self::MpiLayer => "MPI with offload",
        }
    }
}

/// A progress mode on a fabric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Configuration {
    pub progress: BenchMode,
    /// None for an MPI library, which chooses its own transport.
    pub fabric: Option<String>,
    pub link: Option<String>,
    /// The number of agents, or of ranks that run a driver in their place.
    pub agents: Option<u32>,
    /// Whether some agent is a process on a host, which is no DPU.
    pub agent_on_host: bool,
    /// The MPI library.
    pub library: Option<String>,
    /// Whether the MPI library was made to use TCP, like the agents beside it.
    #[serde(default)]
    pub mpi_over_tcp: bool,
    /// The tuning file in force, unless that is the built-in table.
    pub tuning: Option<String>,
    /// Whether ranks were kept to `SavedRun::step_cores` in the step.
    pub pinned: bool,
    /// Why `outboard compare` started the agents itself.
    pub note: Option<String>,
    /// Why the configuration could not run, or could not go on.
    pub missing: Option<String>,
}

impl Configuration {
    pub fn new(progress: BenchMode, fabric: Option<&str>) -> Self {
        Self {
            progress,
            fabric: fabric.map(Into::into),
            link: None,
            agents: None,
            agent_on_host: false,
            library: None,
            mpi_over_tcp: false,
            tuning: None,
            pinned: false,
            note: None,
            missing: None,
        }
    }

    /// The configuration's name, in the words of the flags, such as "offload on tcp".
    pub fn name(&self) -> String {
        let fabric = self.fabric.as_ref().map(|fabric| format!(" on {fabric}"));
        format!("{}{}", self.progress, fabric.unwrap_or_default())
    }
}

/// One repeat of one configuration at one size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// An index into `SavedRun::configurations`.
    #[serde(rename = "variant")]
    pub configuration: usize,
    pub collective: Collective,
    pub bytes: u64,
    pub repeat: u32,
    pub algorithm: Option<String>,
    #[serde(flatten)]
    pub figures: Figures,
}

/// The runs in groups, one for each kind of memory. Figures are compared only within a group.
pub fn by_memory(runs: &[SavedRun]) -> Vec<Vec<SavedRun>> {
    let kinds = crate::flags::distinct(runs.iter().map(|run| run.buffers));
    kinds.into_iter().map(|kind| runs.iter().filter(|run| run.buffers == kind).cloned().collect()).collect()
}

/// The first run of each use of `outboard compare`.
pub fn first_of_each_job(runs: &[SavedRun]) -> Vec<SavedRun> {
    let is_first =
        |&(index, run): &(usize, &SavedRun)| !runs[..index].iter().any(|other| other.is_sibling_of(run));
    runs.iter().enumerate().filter(is_first).map(|(_, run)| run.clone()).collect()
}

impl SavedRun {
    /// Whether one job measured both, on different kinds of memory.
    pub fn is_sibling_of(&self, other: &Self) -> bool {
        self.buffers != other.buffers
            && (&self.started, &self.label, &self.command, &self.hosts)
                == (&other.started, &other.label, &other.command, &other.hosts)
    }

    /// Its label, or else when it started.
    pub fn title(&self) -> String {
        if self.label.is_empty() { self.when() } else { self.label.clone() }
    }

    pub fn when(&self) -> String {
        self.started.replacen('T', " ", 1).replacen('Z', " UTC", 1)
    }

    pub fn repeats(&self) -> u32 {
        self.measurements.iter().map(|measurement| measurement.repeat.saturating_add(1)).max().unwrap_or(0)
    }

    pub fn wrong(&self) -> impl Iterator<Item = &Measurement> {
        self.measurements.iter().filter(|measurement| !measurement.figures.verified)
    }
}
