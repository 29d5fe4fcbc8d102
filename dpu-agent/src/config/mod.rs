//! The agent's settings: what the keys are, and which values make sense.

mod addresses;
mod file;
mod machine;
#[cfg(test)]
mod tests;
mod values;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use outboard_driver::{HandoverLimits, SetupError};
use outboard_proto::control::DEFAULT_ADDRESS;
use outboard_proto::{Credentials, REQUEST_SLOTS, Tuning};
use outboard_transport::direct::{DirectConfig, DirectMode};
use outboard_transport::fabric::{FabricConfig, FabricKind};
use outboard_transport::link::doca::DocaConfig;
use outboard_transport::link::{LinkConfig, MemoryQuota};
use outboard_transport::verbs::RdmaConfig;
use serde::Deserialize;

use self::values::{AnyCase, duration, size, socket, some_size, some_socket};
use crate::{access, card, logs};

/// The version of the file's format.
const VERSION: u32 = 1;
const MAX_WORKERS: usize = 256;
const MAX_NAME_BYTES: usize = 64;
const LONGEST_HANDOVER: Duration = Duration::from_hours(1);
const SHORTEST_SILENCE: Duration = Duration::from_millis(100);

/// The keys of the file. `docs/agent.md` says what each means.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentConfig {
    version: u32,
    pub name: String,
    pub group: String,
    #[serde(rename = "tuning")]
    tuning_file: Option<PathBuf>,
    /// The contents of the tuning file.
    #[serde(skip)]
    pub tuning: Tuning,
    pub listen: Vec<String>,
    credentials: Option<PathBuf>,
    insecure: bool,
    links: Vec<AnyCase<LinkName>>,
    cross_process_copy: bool,
    #[serde(deserialize_with = "values::direct_mode")]
    direct: DirectMode,
    /// The device of the `doca` link and of `doca:` addresses.
    pub doca: DocaConfig,
    /// The port of the `rdma` link.
    rdma: Option<RdmaConfig>,
    /// The RDMA port that the environment names. It applies to a link or a fabric that has no port settings of its own.
    #[serde(skip)]
    default_rdma: RdmaConfig,
    fabric: Vec<FabricSection>,
    workers: Option<usize>,
    pub cores: Vec<usize>,
    #[serde(deserialize_with = "some_size")]
    pool: Option<u64>,
    #[serde(deserialize_with = "some_size")]
    chunk: Option<u64>,
    #[serde(deserialize_with = "duration")]
    spin: Duration,
    #[serde(deserialize_with = "duration")]
    silence: Duration,
    quota: QuotaSection,
    pub log: String,
    pub log_format: AnyCase<logs::Format>,
    #[serde(deserialize_with = "duration")]
    pub drain_timeout: Duration,
    pub handover_file: Option<PathBuf>,
    #[serde(deserialize_with = "duration")]
    handover_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub reattach_timeout: Duration,
    pub metrics: MetricsSection,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsSection {
    #[serde(deserialize_with = "some_socket")]
    pub listen: Option<SocketAddr>,
    pub sysfs: PathBuf,
}

impl Default for MetricsSection {
    fn default() -> Self {
        Self { listen: None, sysfs: "/sys".into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LinkName {
    Shm,
    Rdma,
    Doca,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum FabricKindName {
    Tcp,
    Verbs,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct FabricSection {
    /// The name by which teams choose the fabric. The default is the name of its kind.
    name: Option<String>,
    kind: AnyCase<FabricKindName>,
    #[serde(default = "loopback", deserialize_with = "socket")]
    listen: SocketAddr,
    /// The port of a `verbs` fabric.
    rdma: Option<RdmaConfig>,
}

fn loopback() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 0).into()
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct QuotaSection {
    teams: u32,
    requests: u32,
    #[serde(deserialize_with = "size")]
    memory: u64,
    regions: u32,
    clients: u32,
    user_percent: u32,
    queue_pairs: u32,
}

impl Default for QuotaSection {
    fn default() -> Self {
        let outboard_driver::Quota { teams, requests, memory, .. } = outboard_driver::Config::default().quota;
        Self {
            teams,
            requests,
            memory: memory.bytes,
            regions: memory.regions,
            clients: 1024,
            user_percent: 75,
            queue_pairs: DirectConfig::default().queue_pairs,
        }
    }
}

impl Default for AgentConfig {
    fn default() -> Self {
        let driver = outboard_driver::Config::default();
        Self {
            version: VERSION,
            name: rustix::system::uname().nodename().to_string_lossy().into(),
            group: String::new(),
            tuning_file: None,
            tuning: Tuning::default(),
            listen: vec![DEFAULT_ADDRESS.into()],
            credentials: None,
            insecure: false,
            links: vec![AnyCase(LinkName::Shm)],
            cross_process_copy: true,
            direct: DirectMode::default(),
            doca: DocaConfig::default(),
            rdma: None,
            default_rdma: RdmaConfig::default(),
            fabric: vec![FabricSection {
                name: None,
                kind: AnyCase(FabricKindName::Tcp),
                listen: loopback(),
                rdma: None,
            }],
            workers: None,
            cores: driver.cores,
            pool: driver.pool_bytes,
            chunk: driver.chunk_bytes,
            spin: driver.spin,
            silence: driver.silence.expect("an agent watches its peers"),
            quota: QuotaSection::default(),
            log: "info".into(),
            log_format: AnyCase(logs::Format::Text),
            drain_timeout: Duration::from_secs(60),
            handover_file: None,
            handover_timeout: Duration::from_secs(60),
            reattach_timeout: Duration::from_hours(24),
            metrics: MetricsSection::default(),
        }
    }
}

impl FabricSection {
    fn config(&self, agent: &AgentConfig) -> FabricConfig {
        let kind = match self.kind.0 {
            FabricKindName::Tcp => FabricKind::Tcp,
            FabricKindName::Verbs => FabricKind::Verbs(agent.port(self.rdma.as_ref())),
        };
        FabricConfig {
            name: self.name.as_deref().unwrap_or(kind.name()).to_lowercase(),
            listen: self.listen,
            kind,
            key: None,
        }
    }
}

/// A dotted key, and what is wrong with its value.
type Problem = (&'static str, String);

fn require(holds: bool, key: &'static str, problem: impl Into<String>) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err((key, problem.into())) }
}

impl AgentConfig {
    /// The RDMA settings of a link or a fabric, given its own table.
    fn port(&self, own: Option<&RdmaConfig>) -> RdmaConfig {
        let mut port = own.unwrap_or(&self.default_rdma).clone();
        port.silence = Some(self.silence);
        port
    }

    /// The settings that the driver needs.
    pub fn driver(&self) -> outboard_driver::Config {
        let link = |link: &AnyCase<LinkName>| match link.0 {
            LinkName::Shm if self.cross_process_copy => LinkConfig::Shm,
            LinkName::Shm => LinkConfig::ShmSharedOnly,
            LinkName::Doca => LinkConfig::Doca(self.doca.clone()),
            LinkName::Rdma => LinkConfig::Rdma(self.port(self.rdma.as_ref())),
        };
        let QuotaSection { teams, requests, memory, regions, clients, user_percent, queue_pairs } =
            self.quota;
        let mut driver = outboard_driver::Config::default();
        (driver.pool_bytes, driver.chunk_bytes) = (self.pool, self.chunk);
        driver.fabrics = self.fabric.iter().map(|fabric| fabric.config(self)).collect();
        driver.links = self.links.iter().map(link).collect();
        driver.direct = Some(DirectConfig { mode: self.direct, queue_pairs });
        let available = std::thread::available_parallelism().map_or(1, usize::from);
        let default_workers =
            || card::default_workers("/".as_ref(), self.cores.len(), available).min(MAX_WORKERS);
        (driver.workers, driver.cores) = (self.workers.unwrap_or_else(default_workers), self.cores.clone());
        (driver.spin, driver.silence) = (self.spin, Some(self.silence));
        (driver.telemetry, driver.isolates_clients) = (true, true);
        driver.quota = outboard_driver::Quota {
            teams,
            requests,
            memory: MemoryQuota { bytes: memory, regions },
            clients,
            user_percent,
        };
        driver
    }

    pub fn handover_limits(&self) -> HandoverLimits {
        HandoverLimits { drain: self.drain_timeout, timeout: self.handover_timeout }
    }

    /// Reads the file that `credentials` names, if it names one.
    pub fn load_credentials(&self) -> anyhow::Result<Option<Credentials>> {
        self.credentials.as_deref().map(access::load_credentials).transpose()
    }

    /// Whether the two differ in a key that a running agent cannot change.
    pub fn differs_beyond_reload(&self, other: &Self) -> bool {
        let Self { log, tuning, tuning_file, credentials, .. } = other.clone();
        Self { log, tuning, tuning_file, credentials, ..self.clone() } != *other
    }

    fn may_expose(&self, address: SocketAddr, key: &'static str) -> Result<(), Problem> {
        let problem = format!(
            "other machines could reach {address}; make credentials with `outboard credentials` and name agent.pem \
             in `credentials`, or set `insecure = true` to trust the whole network"
        );
        require(address.ip().is_loopback() || self.credentials.is_some() || self.insecure, key, problem)
    }

    /// Checks the values, as far as that is possible without opening a file, socket or device.
    fn check(&self) -> Result<(), Problem> {
        let name_fits = (1..=MAX_NAME_BYTES).contains(&self.name.len());
        require(name_fits, "name", format!("it must be 1 to {MAX_NAME_BYTES} bytes long"))?;
        require(
            self.group.len() <= MAX_NAME_BYTES,
            "group",
            format!("it is over {MAX_NAME_BYTES} bytes long"),
        )?;
        self.check_addresses()?;
        require(!self.links.is_empty(), "links", "ranks could not connect; name a host link")?;
        require(self.workers <= Some(MAX_WORKERS), "workers", format!("at most {MAX_WORKERS} are allowed"))?;
        require(self.silence >= SHORTEST_SILENCE, "silence", format!("the least is {SHORTEST_SILENCE:?}"))?;
        let timeout_fits = (SHORTEST_SILENCE..=LONGEST_HANDOVER).contains(&self.handover_timeout);
        require(timeout_fits, "handover_timeout", format!("use {SHORTEST_SILENCE:?} to 1 hour"))?;
        require(self.quota.teams > 0, "quota.teams", "a client needs at least 1")?;
        require(self.quota.regions > 0, "quota.regions", "a client needs at least 1")?;
        require(self.quota.clients > 0, "quota.clients", "ranks could not connect; allow at least 1")?;
        require((1..=100).contains(&self.quota.user_percent), "quota.user_percent", "use 1 to 100")?;
        let requests_fit = (1..=REQUEST_SLOTS).contains(&(self.quota.requests as usize));
        require(requests_fit, "quota.requests", format!("use 1 to {REQUEST_SLOTS}"))?;
        logs::filter::parse(&self.log).map_err(|problem| ("log", problem))?;

        let has_stray_port =
            |fabric: &FabricSection| fabric.rdma.is_some() && fabric.kind.0 != FabricKindName::Verbs;
        let problem = "a tcp fabric has no RDMA port; remove its `rdma`, or set its kind to verbs";
        require(!self.fabric.iter().any(has_stray_port), "fabric", problem)?;

        let driver = self.driver();
        for (index, FabricConfig { name, listen, .. }) in driver.fabrics.iter().enumerate() {
            let is_new = driver.fabrics[..index].iter().all(|earlier| earlier.name != *name);
            require(is_new, "fabric", format!("two fabrics are called {name:?}; give each a name"))?;
            let problem =
                format!("peers cannot connect to {listen}; give this machine's address on {name:?}");
            require(!listen.ip().is_unspecified(), "fabric", problem)?;
            self.may_expose(*listen, "fabric")?;
        }
        let key = |error: &SetupError| if matches!(error, SetupError::Chunk(_)) { "chunk" } else { "pool" };
        driver.limits().map(drop).map_err(|error| (key(&error), error.to_string()))
    }
}
