//! Sets up every configuration that `compare` or `tune` measures: a progress mode on a fabric, or an MPI library. All
//! stay open for the whole run, so that their measurements can be interleaved.
//!
//! Every rank makes the same calls in the same order. An error on one rank is shared with all, so a configuration that
//! cannot run is marked as missing on every rank, and the other configurations go on.

mod child;
mod fabric;
mod mpi;

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;
use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::{Context as _, Result, bail, ensure};
use outboard::{Collective, Context, ContextBuilder, Launch, Progress, TeamOptions};
use outboard_proto::Tuning;

use child::ChildProcess;
pub use fabric::FabricChoice;
pub use mpi::MpiArgs;
use mpi::MpiBench;

use crate::local::agent_command;
use crate::measure::{BenchCase, BenchGroup, Figures, MeasurePlan, Method, Row, own_address, with_tuning_of};
use crate::report::{BenchMode, Configuration};

/// Which configurations to set up.
pub struct Selection<'a> {
    pub modes: Vec<BenchMode>,
    /// The fabrics. If this is empty, every fabric that the agents offer is used.
    pub fabrics: Vec<FabricChoice>,
    pub link: Option<&'a str>,
    /// What the context of every configuration starts from.
    pub context: ContextBuilder,
    pub agent_flags: Vec<OsString>,
    pub mpi: &'a MpiArgs,
    pub plan: MeasurePlan,
}

pub struct Testbed {
    pub configurations: Vec<Configuration>,
    /// The team of each configuration. It is `None` for MPI, and for a configuration that could not be set up.
    groups: Vec<Option<BenchGroup>>,
    mpi: Option<MpiBench>,
    /// The team on which ranks share errors and results. It has a progress thread, so it needs no agent and keeps
    /// moving while a rank blocks elsewhere.
    pub control: BenchGroup,
    pub method: Method,
    /// The load average for each core of the busiest host, before anything was set up.
    pub load_per_core: f64,
    /// How much a rank computes in a step, by collective and size. The first configuration to measure a case fixes it
    /// for the others.
    sweeps: HashMap<(Collective, u64), u64>,
    launch: Launch,
    listen: IpAddr,
    /// Whether some configuration that can run goes through an RDMA port.
    pub uses_rdma: bool,
    /// The addresses of the agents that were started for a fabric, as `OUTBOARD_AGENT` would have them.
    own_agents: HashMap<String, String>,
    /// The agents that this rank has started. The field is last, so they are stopped after the teams are dropped.
    children: Vec<ChildProcess>,
}

/// A name for abstract sockets, the same on every rank.
fn socket_name(control: &BenchGroup) -> Result<String> {
    let [number] = control.max([getrandom::u64().map_err(anyhow::Error::msg)? as i64])?;
    Ok(format!("outboard-{number:016x}"))
}

impl Testbed {
    pub fn new(launch: &Launch, selection: &Selection) -> Result<Self> {
        let listen = own_address()?;
        let control = BenchGroup::join(
            Context::builder().progress(Progress::Thread).fabric("tcp").listen(listen),
            None,
        )?;
        let [load_percent] = control.max([(100.0 * crate::system::load_per_core()) as i64])?;
        let mut testbed = Self {
            load_per_core: load_percent as f64 / 100.0,
            method: Method::new(&control, selection.plan)?,
            control,
            launch: launch.clone(),
            listen,
            uses_rdma: false,
            configurations: Vec::new(),
            groups: Vec::new(),
            mpi: None,
            sweeps: HashMap::new(),
            own_agents: HashMap::new(),
            children: Vec::new(),
        };
        let builder = selection.context.clone().progress(Progress::Offload);
        let builder = selection.link.into_iter().fold(builder, ContextBuilder::link);
        let site = testbed.control.agree(builder.build().map_err(Into::into));
        let mut fabrics = selection.fabrics.clone();
        if fabrics.is_empty() {
            let names = site.as_ref().map_or_else(|_| vec!["tcp".into()], offered);
            fabrics
                .extend(testbed.control.gather(&names)?.swap_remove(0).into_iter().map(FabricChoice::named));
        }
        for fabric in &fabrics {
            testbed.add_fabric(selection, fabric, &site);
        }
        testbed.add_mpi(selection);
        Ok(testbed)
    }

    fn add(&mut self, mut configuration: Configuration, group: Result<BenchGroup>) {
        match &group {
            Ok(BenchGroup { team, context, .. }) => {
                let tuning = &team.layout().spec().tuning;
                configuration.tuning =
                    (*tuning != Tuning::default()).then(|| outboard_driver::tuning::format(tuning));
                (configuration.agents, configuration.link) =
                    (Some(team.agents() as u32), Some(context.link().into()));
                configuration.agent_on_host =
                    configuration.progress == BenchMode::Offload && context.link() == "shm";
                configuration.pinned = self.method.cores.is_some();
            }
            Err(error) => configuration.missing = Some(format!("{error:#}")),
        }
        self.configurations.push(configuration);
        self.groups.push(group.ok());
    }

    fn add_fabric(&mut self, selection: &Selection, fabric: &FabricChoice, site: &Result<Context>) {
        let mut configuration = Configuration::new(BenchMode::Offload, Some(&fabric.name));
        let offloads =
            selection.modes.iter().any(|mode| matches!(mode, BenchMode::Offload | BenchMode::MpiLayer));
        let offload = offloads.then(|| self.offload(selection, fabric, site, &mut configuration.note));
        let model = offload.as_ref().and_then(|group| group.as_ref().ok());
        for (mode, progress) in [(BenchMode::Host, Progress::Host), (BenchMode::Thread, Progress::Thread)] {
            if selection.modes.contains(&mode) {
                let group = fabric.kind().and_then(|kind| {
                    let builder =
                        selection.context.clone().progress(progress).fabric(kind).listen(self.listen);
                    let (builder, options) = with_tuning_of(builder, model);
                    self.control.form(self.control.agree(builder.build().map_err(Into::into))?, &options)
                });
                self.add(Configuration::new(mode, Some(&fabric.name)), group);
            }
        }
        if let Some(group) = offload {
            self.add(configuration, group);
        }
        let mut working = self
            .configurations
            .iter()
            .filter(|one| one.missing.is_none() && one.fabric.as_ref() == Some(&fabric.name));
        self.uses_rdma |=
            working.any(|one| fabric.kind().ok() != Some("tcp") || one.link.as_deref() == Some("rdma"));
    }

    /// Forms an offloaded team. It uses the site's agents if they offer `fabric`, and otherwise starts agents on the
    /// hosts and gives the reason in `note`.
    fn offload(
        &mut self,
        selection: &Selection,
        fabric: &FabricChoice,
        site: &Result<Context>,
        note: &mut Option<String>,
    ) -> Result<BenchGroup> {
        let options = TeamOptions::default().fabric(&fabric.name);
        let on_fabric = || {
            let context = site.as_ref().map_err(|error| anyhow::anyhow!("{error}"))?;
            let names = offered(context);
            ensure!(
                names.contains(&fabric.name),
                "the agents have no fabric {:?}, only {}",
                fabric.name,
                names.join(", ")
            );
            Ok(context.clone())
        };
        let reason = match self.control.agree(on_fabric()) {
            Ok(context) => return self.control.form(context, &options),
            Err(reason) => reason.to_string(),
        };
        let setting = fabric.agent_setting(self.listen).context(reason.clone())?;
        // Start as many agents on each host as the site has, so that both run the same trees.
        let places = env::var("OUTBOARD_AGENT").unwrap_or_default().split_terminator(',').count().max(1);
        let (name, index) = (socket_name(&self.control)?, self.launch.local_rank);
        let addresses: Vec<String> = (0..places).map(|index| format!("@{name}-{index}")).collect();
        let start = |address: &String| {
            let mut command = agent_command(&rustix::system::uname().nodename().to_string_lossy(), address)?;
            // Users cannot read the cluster's fabric key, so this agent runs without one. As in the host modes, only a
            // random id protects its fabric.
            command.args(&selection.agent_flags).args([
                "--set",
                &setting,
                "--set",
                "insecure=true",
                "--link",
                "shm",
            ]);
            ChildProcess::start_agent(&mut command)
        };
        let child = self.control.agree(addresses.get(index).map(start).transpose())?;
        let own_agent = child.as_ref().map(ChildProcess::pid);
        self.children.extend(child);
        let builder =
            selection.context.clone().progress(Progress::Offload).agent(addresses.join(",")).link("shm");
        let group = self.control.form(self.control.agree(builder.build().map_err(Into::into))?, &options)?;
        self.own_agents.insert(fabric.name.clone(), addresses.join(","));
        *note = Some(reason);
        Ok(BenchGroup { own_agent, ..group })
    }

    /// Adds the MPI configurations. The MPI layer uses the first fabric on which offload works.
    fn add_mpi(&mut self, selection: &Selection) {
        let modes: Vec<BenchMode> = selection.modes.iter().copied().filter(|mode| mode.is_mpi()).collect();
        if modes.is_empty() {
            return;
        }
        let works = |configuration: &&Configuration| {
            configuration.progress == BenchMode::Offload && configuration.missing.is_none()
        };
        let offload = self.configurations.iter().find(works).cloned();
        let layer = || {
            ensure!(modes.contains(&BenchMode::MpiLayer), "it was not asked for");
            let fabric = offload
                .as_ref()
                .and_then(|configuration| configuration.fabric.as_deref())
                .context("no agent can be used")?;
            let mut variables = vec![("OUTBOARD_FABRIC", fabric)];
            match self.own_agents.get(fabric) {
                Some(agents) => {
                    variables.extend([("OUTBOARD_AGENT", agents.as_str()), ("OUTBOARD_LINK", "shm")])
                }
                None => variables.extend(selection.link.map(|link| ("OUTBOARD_LINK", link))),
            }
            selection.mpi.layer(&variables)
        };
        // On one machine MPI would use shared memory. If every rank has its own agent on TCP, MPI gets that wire too.
        let on_tcp = |one: &Configuration| {
            one.missing.is_none()
                && one.fabric.as_deref() == Some("tcp")
                && one.agents == Some(self.control.ranks())
        };
        let over_tcp =
            self.method.one_clock && offload.as_ref().or(self.configurations.first()).is_some_and(on_tcp);
        let mpi = MpiBench::start(
            selection.mpi,
            &self.control,
            &self.launch,
            self.control.agree(layer()),
            over_tcp,
        );
        // MPI's ranks spin, so sharing a core would be unfair to them.
        let pinned = self.method.cores.is_some() && self.method.sharing(self.control.ranks()) == 1;
        for mode in modes {
            let model = offload
                .clone()
                .filter(|_| mode == BenchMode::MpiLayer)
                .unwrap_or(Configuration::new(mode, None));
            let (library, missing) = match &mpi {
                Ok(mpi) => {
                    (Some(mpi.library.clone()), mpi.no_layer.clone().filter(|_| mode == BenchMode::MpiLayer))
                }
                Err(error) => (None, Some(format!("{error:#}"))),
            };
            self.configurations.push(Configuration {
                progress: mode,
                library,
                missing,
                mpi_over_tcp: over_tcp,
                pinned,
                note: None,
                ..model
            });
            self.groups.push(None);
        }
        self.mpi = mpi.ok();
    }

    /// Whether MPI has the collective.
    pub fn mpi_has(collective: Collective) -> bool {
        MpiBench::has(collective)
    }

    pub fn group(&self, configuration: usize) -> Option<&BenchGroup> {
        self.groups[configuration].as_ref()
    }

    /// The figures of one configuration, and the algorithm if that is known. `None` if the configuration is missing,
    /// has just failed, or lacks the collective.
    pub fn measure(&mut self, index: usize, case: &BenchCase) -> Option<(Figures, Option<String>)> {
        let (configuration, key) =
            (&self.configurations[index], (case.signature.collective, case.signature.bytes));
        if configuration.missing.is_some() || (configuration.progress.is_mpi() && !MpiBench::has(key.0)) {
            return None;
        }
        self.method.plan.sweeps = self.sweeps.get(&key).copied();
        let result = self.take(index, case);
        match self.control.agree(result) {
            Ok((figures, algorithm)) => {
                self.sweeps.extend(figures.work_sweeps.map(|sweeps| (key, sweeps)));
                Some((figures, algorithm))
            }
            Err(error) => {
                let size = outboard_proto::format_bytes(key.1);
                self.configurations[index].missing =
                    Some(format!("it failed in {} of {size}: {error:#}", key.0));
                self.mpi.take_if(|_| self.configurations[index].progress.is_mpi());
                None
            }
        }
    }

    fn take(&mut self, index: usize, case: &BenchCase) -> Result<(Figures, Option<String>)> {
        match (&self.groups[index], &mut self.mpi) {
            (Some(group), _) => {
                // On an error, abort the team, or the other ranks would wait for this one.
                let samples = self.method.measure(group, case).inspect_err(|_| group.team.abort())?;
                let row = Row::new(&self.method, group, case, &samples)?;
                Ok((row.figures, Some(row.algorithm.to_string())))
            }
            (None, Some(mpi)) => {
                Ok((mpi.measure(&self.configurations[index], case, &self.method.plan)?, None))
            }
            (None, None) => bail!("the MPI program has ended"),
        }
    }

    /// Ends the job over an error that all ranks have agreed on. Rank 0 alone reports it.
    pub fn give_up(self, error: anyhow::Error) -> Result<ExitCode> {
        if self.launch.rank == 0 {
            eprintln!("outboard: {error:#}");
        }
        let status = if self.launch.rank == 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        self.close().map(|()| status)
    }

    /// Closes every team. It waits for the other ranks, so that no rank ends the job or stops an agent that another
    /// still uses.
    pub fn close(mut self) -> Result<()> {
        if let Some(mpi) = self.mpi.take() {
            mpi.finish();
        }
        for (group, configuration) in self.groups.drain(..).zip(&self.configurations) {
            let closed = group.map_or(Ok(()), |group| group.team.close());
            closed.or_else(|error| configuration.missing.as_ref().map(drop).ok_or(error))?;
        }
        self.control.team.barrier()?;
        Ok(self.control.team.close()?)
    }
}

fn offered(context: &Context) -> Vec<String> {
    context.agent().iter().flat_map(|agent| &agent.fabrics).map(|(name, _)| name.clone()).collect()
}
