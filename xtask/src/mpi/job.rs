//! Runs an MPI job on this machine, as a user would.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::library::Mpi;
use crate::tools::on_loopback;

/// Keeps every library to shared memory, and lets it have more ranks than cores.
const SETTINGS: [(&str, &str); 9] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("OMPI_MCA_osc", "^ucx"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ("UCX_TLS", "sm,self"),
    ("OMP_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
];

pub struct Job<'a> {
    mpi: &'a Mpi,
    ranks: u32,
    /// The flags of `outboard run`, or `None` for no agents.
    agents: Option<String>,
    /// The one core of all the ranks and that of the agents, as indices into this process's cores.
    pinned_cores: Option<[usize; 2]>,
    launcher_flags: &'a [&'a str],
    /// As `NAME=VALUE`, for every rank.
    variables: Vec<OsString>,
    /// Run by the shell of rank 1 alone.
    at_rank_one: Option<&'a str>,
    command: Vec<OsString>,
    /// A hung job is ended after this time.
    limit_seconds: u64,
    /// Words for `outboard` that take the place of `run`.
    subcommand: &'a str,
}

pub struct Outcome {
    pub succeeded: bool,
    pub output: String,
    pub errors: String,
    pub time: Duration,
}

impl<'a> Job<'a> {
    /// Three ranks and two agents, without the layer.
    pub fn new(mpi: &'a Mpi, command: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            mpi,
            ranks: 3,
            agents: Some("--agents 2".into()),
            pinned_cores: None,
            launcher_flags: if mpi.is_open_mpi() { &["--bind-to", "none"] } else { &[] },
            variables: Vec::new(),
            at_rank_one: None,
            limit_seconds: 300,
            subcommand: "run",
            command: command.into_iter().map(Into::into).collect(),
        }
    }

    pub fn ranks(self, ranks: u32) -> Self {
        Self { ranks, ..self }
    }

    pub fn agents(self, flags: Option<&str>) -> Self {
        Self { agents: flags.map(Into::into), ..self }
    }

    pub fn core_for_each_rank(self) -> Self {
        let flags: &[&str] = match self.mpi.is_open_mpi() {
            true => &["--bind-to", "hwthread", "--use-hwthread-cpus", "--mca", "mpi_yield_when_idle", "0"],
            false => &["-bind-to", "hwthread"],
        };
        Self { launcher_flags: flags, ..self }
    }

    /// Two ranks with a core each, and one agent that has no core of its own.
    pub fn on_two_cores(self) -> Self {
        self.ranks(2).agents(Some("--agents 1")).core_for_each_rank()
    }

    /// The ranks share one core, and the agents have another.
    pub fn core_for_the_agents(self) -> Self {
        Self { pinned_cores: Some([0, 1]), ..self }
    }

    /// The ranks and the agents all share one core.
    pub fn on_one_core(self) -> Self {
        Self { pinned_cores: Some([0, 0]), ..self }
    }

    pub fn set(mut self, variable: impl Into<OsString>) -> Self {
        self.variables.push(variable.into());
        self
    }

    pub fn at_rank_one(self, shell: &'a str) -> Self {
        Self { at_rank_one: Some(shell), ..self }
    }

    /// Names the layer in `LD_PRELOAD`, as a user may do without `outboard exec`.
    pub fn preload(self, mpi: &Mpi) -> Self {
        self.set(format!("LD_PRELOAD={}", mpi.layer().display()))
    }

    /// Runs each rank through `outboard exec`.
    pub fn with_layer(mut self) -> Self {
        self.command.splice(..0, [self.mpi.outboard.clone().into(), "exec".into(), "--".into()]);
        self
    }

    pub fn limit_seconds(self, limit_seconds: u64) -> Self {
        Self { limit_seconds, ..self }
    }

    /// Starts the agents and the job with another subcommand than `run`.
    pub fn under(self, subcommand: &'a str) -> Self {
        Self { subcommand, ..self }
    }

    /// Has the MPI library use TCP on loopback, and not shared memory.
    pub fn over_tcp(self) -> Self {
        let open_mpi = ["OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo"];
        let mpich = ["MPIR_CVAR_NOLOCAL=1", "UCX_TLS=tcp,self", "UCX_NET_DEVICES=lo"];
        open_mpi.into_iter().chain(mpich).fold(self, Self::set)
    }

    pub fn with_report(self) -> Self {
        self.set("OUTBOARD_MPI_REPORT=1")
    }

    pub fn run(self) -> Result<Outcome> {
        let folder = tempfile::tempdir()?;
        let mut command = on_loopback("timeout");
        command
            .args(["--kill-after", "10", &self.limit_seconds.to_string()])
            .current_dir(folder.path())
            .stdin(Stdio::null())
            .envs(SETTINGS);
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("OUTBOARD_"))
        {
            command.env_remove(name);
        }
        let allowed = sched_getaffinity(None)?;
        let core = |index| {
            let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
            cores.nth(index).context("this job needs two cores")
        };
        let (mut agent_pinning, mut rank_pinning) = (Vec::new(), Vec::new());
        if let Some([ranks, agents]) = self.pinned_cores {
            agent_pinning = vec!["--agent-set".into(), format!("cores=[{}]", core(agents)?)];
            rank_pinning = vec!["taskset".into(), "-c".into(), core(ranks)?.to_string()];
        }
        match &self.agents {
            Some(flags) => command
                .arg(&self.mpi.outboard)
                .args(self.subcommand.split(' '))
                .args(flags.split(' '))
                .args(agent_pinning)
                .arg("--"),
            None => command.env("OUTBOARD_AGENT", folder.path().join("no-agent")),
        };
        command.args(rank_pinning).arg(self.mpi.command("mpiexec")).args(self.launcher_flags);
        command.args(if self.mpi.is_open_mpi() { &["--oversubscribe"][..] } else { &["-iface", "lo"] });
        command.args(["-n", &self.ranks.to_string()]);
        if let Some(shell) = self.at_rank_one {
            let script =
                format!(r#"if [ "$OMPI_COMM_WORLD_RANK$PMI_RANK" = 1 ]; then {shell}; fi; exec "$@""#);
            command.args(["sh", "-c", &script, "sh"]);
        }
        let started = Instant::now();
        let ended = command.arg("env").args(&self.variables).args(&self.command).output();
        let (ended, time) = (ended.context("cannot start the job")?, started.elapsed());
        let [output, errors] =
            [ended.stdout, ended.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        ensure!(time.as_secs() < self.limit_seconds, "the job hung:\n{output}{errors}");
        Ok(Outcome { succeeded: ended.status.success(), output, errors, time })
    }
}

impl Outcome {
    /// Fails with all that the job printed, unless `holds`.
    pub fn require(&self, holds: bool, what: &str) -> Result<&Self> {
        ensure!(holds, "expected {what}; the job printed:\n{}{}", self.output, self.errors);
        Ok(self)
    }

    pub fn success(&self) -> Result<&Self> {
        self.require(self.succeeded, "success")
    }

    pub fn failure(&self) -> Result<&Self> {
        self.require(!self.succeeded, "failure")
    }

    /// Requires that standard error has `text` exactly once.
    pub fn says_once(&self, text: &str) -> Result<&Self> {
        self.require(self.errors.matches(text).count() == 1, &format!("{text:?} once"))
    }

    pub fn says(&self, text: &str) -> Result<&Self> {
        self.require(self.errors.contains(text), &format!("{text:?}"))
    }

    /// The report's calls offloaded, and calls in all.
    pub fn offloaded(&self) -> Result<(u64, u64)> {
        let counts = self.errors.lines().find_map(|line| {
            let (some, all) = line
                .strip_prefix("outboard: offloaded ")?
                .strip_suffix(" collective calls")?
                .split_once(" of ")?;
            Some((some.parse().ok()?, all.parse().ok()?))
        });
        self.require(counts.is_some(), "a report").map(|_| counts.unwrap_or_default())
    }
}
