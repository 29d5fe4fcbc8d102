//! The variants of a job, all ready at once so that they can take turns.
//!
//! Every rank makes the same calls in the same order. What goes wrong on one rank is agreed on by all, so a variant
//! that cannot run is missing everywhere and the others go on.

mod fabric;
mod helper;
mod mpi;

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs, UdpSocket};
use std::process::ExitCode;

use anyhow::{Context as _, Result, bail, ensure};
use outboard::{Collective, Context, ContextBuilder, Launch, Progress, TeamOptions};
use outboard_proto::Tuning;

pub use fabric::Fabric;
use helper::Helper;
use mpi::Mpi;
pub use mpi::MpiArgs;

use crate::local::agent_command;
use crate::measure::{Case, Figures, Group, Method, Plan, Row, choosing_like};
use crate::report::{Mode, Variant};

/// What to line up.
pub struct Request<'a> {
    pub modes: Vec<Mode>,
    /// If empty, those that the agents offer.
    pub fabrics: Vec<Fabric>,
    pub link: Option<&'a str>,
    pub agent_flags: Vec<OsString>,
    pub mpi: &'a MpiArgs,
    pub plan: Plan,
}

pub struct Lineup {
    pub variants: Vec<Variant>,
    /// The team of each variant that is not MPI's, while it works.
    groups: Vec<Option<Group>>,
    mpi: Option<Mpi>,
    /// For agreeing. It has a progress thread, so that it needs no agent and a rank may block outside it.
    pub control: Group,
    pub method: Method,
    /// The work in a step, which the first variant to measure a case sets for all.
    sweeps: HashMap<(Collective, u64), u64>,
    launch: Launch,
    listen: IpAddr,
    /// Whether some variant that can run goes through an RDMA port.
    pub uses_rdma: bool,
    /// The addresses of the agents that were started for a fabric, as `OUTBOARD_AGENT` would have them.
    own_agents: HashMap<String, String>,
    /// Those that this rank started. They outlive the teams.
    helpers: Vec<Helper>,
}

/// The address at which other machines reach this one: `OUTBOARD_LISTEN`, or the one that leads to the rendezvous.
fn own_address() -> Result<IpAddr> {
    let variable =
        |name| env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
    if let Some(listen) = variable("OUTBOARD_LISTEN") {
        return listen.parse().with_context(|| format!("OUTBOARD_LISTEN={listen:?}"));
    }
    let rendezvous = match variable("OUTBOARD_RENDEZVOUS") {
        Some(address) => address.to_socket_addrs().ok(),
        None => variable("MASTER_ADDR").and_then(|host| (host, 1).to_socket_addrs().ok()),
    };
    let Some(rendezvous) = rendezvous.and_then(|mut all| all.next()) else {
        return Ok(Ipv4Addr::LOCALHOST.into());
    };
    // Connecting looks the route up, and sends nothing.
    let socket = UdpSocket::bind(if rendezvous.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket
        .connect(rendezvous)
        .with_context(|| format!("there is no route to the rendezvous {rendezvous}"))?;
    Ok(socket.local_addr()?.ip())
}

/// A name for abstract sockets, the same on every rank.
fn socket_name(control: &Group) -> Result<String> {
    let [number] = control.max([getrandom::u64().map_err(anyhow::Error::msg)? as i64])?;
    Ok(format!("outboard-{number:016x}"))
}

impl Lineup {
    pub fn new(launch: &Launch, request: &Request) -> Result<Self> {
        let listen = own_address()?;
        let control =
            Group::join(Context::builder().progress(Progress::Thread).fabric("tcp").listen(listen), None)?;
        let mut lineup = Self {
            method: Method::new(&control, request.plan)?,
            control,
            launch: launch.clone(),
            listen,
            uses_rdma: false,
            variants: Vec::new(),
            groups: Vec::new(),
            mpi: None,
            sweeps: HashMap::new(),
            own_agents: HashMap::new(),
            helpers: Vec::new(),
        };
        let builder = Context::builder().progress(Progress::Offload);
        let builder = request.link.into_iter().fold(builder, ContextBuilder::link);
        let site = lineup.control.agree(builder.build().map_err(Into::into));
        let mut fabrics = request.fabrics.clone();
        if fabrics.is_empty() {
            let names = site.as_ref().map_or_else(|_| vec!["tcp".into()], offered);
            fabrics.extend(lineup.control.gather(&names)?.swap_remove(0).into_iter().map(Fabric::named));
        }
        for fabric in &fabrics {
            lineup.add_fabric(request, fabric, &site);
        }
        lineup.add_mpi(request);
        Ok(lineup)
    }

    fn add(&mut self, mut variant: Variant, group: Result<Group>) {
        match &group {
            Ok(Group { team, context, .. }) => {
                let tuning = &team.layout().spec().tuning;
                variant.tuning =
                    (*tuning != Tuning::default()).then(|| outboard_driver::tuning::format(tuning));
                (variant.agents, variant.link) = (Some(team.agents() as u32), Some(context.link().into()));
                variant.agent_on_host = variant.progress == Mode::Offload && context.link() == "shm";
                variant.pinned = self.method.cores.is_some();
            }
            Err(error) => variant.missing = Some(format!("{error:#}")),
        }
        self.variants.push(variant);
        self.groups.push(group.ok());
    }

    fn add_fabric(&mut self, request: &Request, fabric: &Fabric, site: &Result<Context>) {
        let mut variant = Variant::new(Mode::Offload, Some(&fabric.name));
        let offloads = request.modes.iter().any(|mode| matches!(mode, Mode::Offload | Mode::MpiLayer));
        let offload = offloads.then(|| self.offload(request, fabric, site, &mut variant.note));
        let model = offload.as_ref().and_then(|group| group.as_ref().ok());
        for (mode, progress) in [(Mode::Host, Progress::Host), (Mode::Thread, Progress::Thread)] {
            if request.modes.contains(&mode) {
                let group = fabric.kind().and_then(|kind| {
                    let builder = Context::builder().progress(progress).fabric(kind).listen(self.listen);
                    let (builder, options) = choosing_like(builder, model);
                    self.control.form(self.control.agree(builder.build().map_err(Into::into))?, &options)
                });
                self.add(Variant::new(mode, Some(&fabric.name)), group);
            }
        }
        if let Some(group) = offload {
            self.add(variant, group);
        }
        let mut working = self
            .variants
            .iter()
            .filter(|one| one.missing.is_none() && one.fabric.as_ref() == Some(&fabric.name));
        self.uses_rdma |=
            working.any(|one| fabric.kind().ok() != Some("tcp") || one.link.as_deref() == Some("rdma"));
    }

    /// A team on the site's agents if they are on `fabric`, and else on agents that are started on the hosts.
    fn offload(
        &mut self,
        request: &Request,
        fabric: &Fabric,
        site: &Result<Context>,
        note: &mut Option<String>,
    ) -> Result<Group> {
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
        // As many on each host as the site has, so that the trees are the same.
        let places = env::var("OUTBOARD_AGENT").unwrap_or_default().split_terminator(',').count().max(1);
        let (name, index) = (socket_name(&self.control)?, self.launch.local_rank);
        let addresses: Vec<String> = (0..places).map(|index| format!("@{name}-{index}")).collect();
        let start = |address: &String| {
            let mut command = agent_command(&rustix::system::uname().nodename().to_string_lossy(), address)?;
            // Users hold no fabric key. Its fabric is then guarded as that of the host modes is, by a random name.
            command.args(&request.agent_flags).args([
                "--set",
                &setting,
                "--set",
                "insecure=true",
                "--link",
                "shm",
            ]);
            Helper::start_agent(&mut command)
        };
        let helper = self.control.agree(addresses.get(index).map(start).transpose())?;
        let own_agent = helper.as_ref().map(Helper::pid);
        self.helpers.extend(helper);
        let builder = Context::builder().progress(Progress::Offload).agent(addresses.join(",")).link("shm");
        let group = self.control.form(self.control.agree(builder.build().map_err(Into::into))?, &options)?;
        self.own_agents.insert(fabric.name.clone(), addresses.join(","));
        *note = Some(reason);
        Ok(Group { own_agent, ..group })
    }

    /// The layer uses the first fabric on which offload works.
    fn add_mpi(&mut self, request: &Request) {
        let modes: Vec<Mode> = request.modes.iter().copied().filter(|mode| mode.is_mpi()).collect();
        if modes.is_empty() {
            return;
        }
        let works = |variant: &&Variant| variant.progress == Mode::Offload && variant.missing.is_none();
        let offload = self.variants.iter().find(works).cloned();
        let layer = || {
            ensure!(modes.contains(&Mode::MpiLayer), "it was not asked for");
            let fabric = offload
                .as_ref()
                .and_then(|variant| variant.fabric.as_deref())
                .context("no agent can be used")?;
            let mut variables = vec![("OUTBOARD_FABRIC", fabric)];
            match self.own_agents.get(fabric) {
                Some(agents) => {
                    variables.extend([("OUTBOARD_AGENT", agents.as_str()), ("OUTBOARD_LINK", "shm")])
                }
                None => variables.extend(request.link.map(|link| ("OUTBOARD_LINK", link))),
            }
            request.mpi.layer(&variables)
        };
        let mpi = Mpi::start(request.mpi, &self.control, &self.launch, self.control.agree(layer()));
        // MPI's ranks spin, so sharing a core would be unfair to them.
        let pinned = self.method.cores.is_some() && self.method.sharing(self.control.ranks()) == 1;
        for mode in modes {
            let model =
                offload.clone().filter(|_| mode == Mode::MpiLayer).unwrap_or(Variant::new(mode, None));
            let (library, missing) = match &mpi {
                Ok(mpi) => {
                    (Some(mpi.library.clone()), mpi.no_layer.clone().filter(|_| mode == Mode::MpiLayer))
                }
                Err(error) => (None, Some(format!("{error:#}"))),
            };
            self.variants.push(Variant { progress: mode, library, missing, pinned, note: None, ..model });
            self.groups.push(None);
        }
        self.mpi = mpi.ok();
    }

    pub fn group(&self, variant: usize) -> Option<&Group> {
        self.groups[variant].as_ref()
    }

    /// The figures of one variant, and the algorithm if that is known. `None` if the variant is missing, has just
    /// failed, or lacks the collective.
    pub fn measure(&mut self, index: usize, case: &Case) -> Option<(Figures, Option<String>)> {
        let (variant, key) = (&self.variants[index], (case.signature.collective, case.signature.bytes));
        if variant.missing.is_some() || (variant.progress.is_mpi() && !Mpi::has(key.0)) {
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
                self.variants[index].missing = Some(format!("it failed in {} of {size}: {error:#}", key.0));
                self.mpi.take_if(|_| self.variants[index].progress.is_mpi());
                None
            }
        }
    }

    fn take(&mut self, index: usize, case: &Case) -> Result<(Figures, Option<String>)> {
        match (&self.groups[index], &mut self.mpi) {
            (Some(group), _) => {
                // The other ranks would otherwise wait for this one.
                let samples = self.method.measure(group, case).inspect_err(|_| group.team.abort())?;
                let row = Row::new(&self.method, group, case, &samples)?;
                Ok((row.figures, Some(row.algorithm.to_string())))
            }
            (None, Some(mpi)) => Ok((mpi.measure(&self.variants[index], case, &self.method.plan)?, None)),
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

    /// Waits for the other ranks, so that none ends the job or an agent under them.
    pub fn close(mut self) -> Result<()> {
        if let Some(mpi) = self.mpi.take() {
            mpi.finish();
        }
        for (group, variant) in self.groups.drain(..).zip(&self.variants) {
            let closed = group.map_or(Ok(()), |group| group.team.close());
            closed.or_else(|error| variant.missing.as_ref().map(drop).ok_or(error))?;
        }
        self.control.team.barrier()?;
        Ok(self.control.team.close()?)
    }
}

fn offered(context: &Context) -> Vec<String> {
    context.agent().iter().flat_map(|agent| &agent.fabrics).map(|(name, _)| name.clone()).collect()
}
