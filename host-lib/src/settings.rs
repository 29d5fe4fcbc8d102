//! The options of contexts and teams, and the environment variables that supply their defaults.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::time::Duration;

use outboard_proto::Tuning;
use outboard_proto::control::DEFAULT_ADDRESS;
use outboard_transport::backoff::DEFAULT_SPIN_TIME;
use outboard_transport::verbs::{RdmaConfig, SettingError};

use crate::{Combine, Context, Error, Ranks, Result, launcher};

/// The progress mode, which says who runs the collectives. All three modes give bit-identical results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Progress {
    /// The agent runs them.
    #[default]
    Offload,
    /// The lowest rank of each machine runs them inside `test` and `wait`, as an MPI library would.
    Host,
    /// A progress thread in the lowest rank of each machine runs them.
    Thread,
}

/// Makes a [`Context`]. An option that is not set comes from the environment variable that its method names.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ContextBuilder {
    pub(crate) agent: Option<String>,
    pub(crate) progress: Option<Progress>,
    link: Option<String>,
    fabric: Option<String>,
    pub(crate) local_rank: Option<usize>,
    pub(crate) listen: Option<IpAddr>,
    group: Option<String>,
    spin: Option<Duration>,
    cache_memory: Option<bool>,
    caches_by_default: bool,
    watches_for_handovers: bool,
    combine: Option<Combine>,
    default_combine: Combine,
}

/// A context's settings, with all defaults filled in.
pub(crate) struct Settings {
    pub agent: String,
    pub progress: Progress,
    pub link: Option<String>,
    pub fabric: Option<String>,
    pub job: String,
    pub listen: IpAddr,
    pub group: String,
    pub spin: Duration,
    pub timeout: Duration,
    /// The most idle bytes that the memory cache keeps registered, or `None` if the cache is off.
    pub cache_limit_bytes: Option<u64>,
    pub combine: Combine,
    pub watches_for_handovers: bool,
    /// The ranks that found no agent, if that made the job fall back to `thread` mode.
    pub ranks_without_agent: Option<Ranks>,
}

/// The value of a variable, unless it is unset or blank.
pub(crate) fn variable<T: FromStr>(name: &'static str, remedy: impl Display) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned();
    let wrong = |_| Error::Setting { name, value: value.clone(), remedy: remedy.to_string() };
    (!value.is_empty()).then(|| value.parse().map_err(wrong)).transpose()
}

/// The value of a variable that turns something on or off.
#[derive(PartialEq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
enum Switch {
    #[strum(serialize = "1", serialize = "on", serialize = "true", serialize = "yes")]
    On,
    #[strum(serialize = "0", serialize = "off", serialize = "false", serialize = "no")]
    Off,
}

fn size(name: &'static str) -> Result<Option<u64>> {
    let parse = |value: String| {
        let remedy = "write a size, such as 512M or 4GiB".into();
        outboard_proto::parse_bytes(&value).map_err(|_| Error::Setting { name, value, remedy })
    };
    text(name).map(parse).transpose()
}

/// The value of a variable that may hold any text.
pub(crate) fn text(name: &'static str) -> Option<String> {
    variable(name, "").ok().flatten()
}

fn duration(name: &'static str) -> Result<Option<Duration>> {
    Ok(variable::<humantime::Duration>(name, "write a time with its unit, such as 50us, 30s or 10min")?
        .map(Into::into))
}

/// The timeout of teams whose options set none.
pub(crate) fn default_timeout() -> Result<Duration> {
    Ok(duration("OUTBOARD_TIMEOUT")?.unwrap_or(Duration::from_secs(600)))
}

/// The encoded tuning table for the `host` and `thread` modes, from the file that `OUTBOARD_TUNING` names. It is empty
/// if the variable is not set.
pub(crate) fn tuning() -> Result<Vec<u8>> {
    let name = "OUTBOARD_TUNING";
    let Some(value) = text(name) else { return Ok(Vec::new()) };
    let tuning = outboard_driver::tuning::load(value.as_ref());
    Ok(tuning.map_err(|error| Error::Setting { name, value, remedy: error.to_string() })?.encode())
}

/// The RDMA port that the `OUTBOARD_RDMA_` variables ask for.
pub(crate) fn rdma_port() -> Result<RdmaConfig> {
    RdmaConfig::from_env().map_err(|SettingError { name, value, reason, .. }| Error::Setting {
        name: "an RDMA setting",
        value: format!("{name}={value}"),
        remedy: reason,
    })
}

impl ContextBuilder {
    /// `OUTBOARD_AGENT`: the agent's socket path, `@name`, `HOST:PORT` or `doca:NAME`. With a list, a machine's
    /// ranks are dealt out over the agents. In the `host` and `thread` modes it only says which ranks share a driver.
    pub fn agent(self, agent: impl Into<String>) -> Self {
        Self { agent: Some(agent.into()), ..self }
    }

    /// `OUTBOARD_PROGRESS`: who runs the collectives.
    pub fn progress(self, progress: Progress) -> Self {
        Self { progress: Some(progress), ..self }
    }

    /// `OUTBOARD_LINK`: the host link. The default is the one that the agent prefers.
    pub fn link(self, link: impl Into<String>) -> Self {
        Self { link: Some(link.into()), ..self }
    }

    /// `OUTBOARD_FABRIC`: the fabric of teams that name none. The default is the one that the agents prefer. The
    /// `host` and `thread` modes have `tcp`, which is their default, `verbs`, `roce` and `infiniband`.
    pub fn fabric(self, fabric: impl Into<String>) -> Self {
        Self { fabric: Some(fabric.into()), ..self }
    }

    /// This rank's number on its machine, which picks from a list of agents. The default is the launcher's.
    pub fn local_rank(self, local_rank: usize) -> Self {
        Self { local_rank: Some(local_rank), ..self }
    }

    /// `OUTBOARD_LISTEN`: in the `host` and `thread` modes, the address at which other machines reach this one.
    pub fn listen(self, listen: IpAddr) -> Self {
        Self { listen: Some(listen), ..self }
    }

    /// `OUTBOARD_GROUP`: in the `host` and `thread` modes, the rack or switch, like `group` in an agent's config.
    pub fn group(self, group: impl Into<String>) -> Self {
        Self { group: Some(group.into()), ..self }
    }

    /// `OUTBOARD_SPIN`: how long a wait polls before it sleeps. The time is counted from the post of the request.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin: Some(spin), ..self }
    }

    /// `OUTBOARD_MEMORY_CACHE`: whether plain memory that is used again gets huge pages and keeps its registration.
    /// It is off by default. With it, the agent's key to such memory outlives the call, and over `rdma` and `doca` the
    /// library has one sleeping thread. `OUTBOARD_MEMORY_CACHE_LIMIT` bounds the bytes that stay pinned.
    pub fn cache_memory(self, is_on: bool) -> Self {
        Self { cache_memory: Some(is_on), ..self }
    }

    /// Turns the memory cache on unless its variable turns it off. This is for the MPI layer and the Python package.
    #[doc(hidden)]
    pub fn cache_memory_by_default(self) -> Self {
        Self { caches_by_default: true, ..self }
    }

    /// Lets a thread follow a handover if the program makes no call. This is for the MPI layer and the Python package,
    /// whose programs may block in another library's call until a collective of theirs has ended on another rank.
    #[doc(hidden)]
    pub fn watch_for_handovers(self) -> Self {
        Self { watches_for_handovers: true, ..self }
    }

    /// `OUTBOARD_COMBINE`: who does the part of a collective that stays inside a node, in teams whose options do not say.
    pub fn combine(self, combine: Combine) -> Self {
        Self { combine: Some(combine), ..self }
    }

    /// What [`combine`](Self::combine) is if the variable is not set. This is for the MPI layer and for Python.
    #[doc(hidden)]
    pub fn default_combine(self, default_combine: Combine) -> Self {
        Self { default_combine, ..self }
    }

    /// Makes the context. In `offload` mode it connects to the agent.
    pub fn build(self) -> Result<Context> {
        Context::with_settings(self.settings()?)
    }

    pub(crate) fn settings(self) -> Result<Settings> {
        let list = self.agent.or_else(|| text("OUTBOARD_AGENT")).unwrap_or_default();
        let agents: Vec<&str> = list.split(',').map(str::trim).filter(|agent| !agent.is_empty()).collect();
        let local_rank = self.local_rank.map_or_else(launcher::local_rank, Ok)?;
        let name = |given: Option<String>, variable| {
            given.or_else(|| text(variable)).map(|name| name.to_lowercase())
        };
        let caches = match self.cache_memory {
            Some(is_on) => is_on,
            None => variable("OUTBOARD_MEMORY_CACHE", "write 1 or 0")?
                .map_or(self.caches_by_default, |switch: Switch| switch == Switch::On),
        };
        let cache_limit_bytes = size("OUTBOARD_MEMORY_CACHE_LIMIT")?;
        Ok(Settings {
            agent: agents.get(local_rank % agents.len().max(1)).unwrap_or(&DEFAULT_ADDRESS).to_string(),
            progress: match self.progress {
                Some(progress) => progress,
                None => variable("OUTBOARD_PROGRESS", "use offload, host or thread")?.unwrap_or_default(),
            },
            link: name(self.link, "OUTBOARD_LINK"),
            fabric: name(self.fabric, "OUTBOARD_FABRIC"),
            job: launcher::job_name(),
            watches_for_handovers: self.watches_for_handovers,
            group: self.group.or_else(|| text("OUTBOARD_GROUP")).unwrap_or_default(),
            listen: self
                .listen
                .or(variable("OUTBOARD_LISTEN", "give an IP address of this machine")?)
                .unwrap_or(Ipv4Addr::LOCALHOST.into()),
            spin: self.spin.or(duration("OUTBOARD_SPIN")?).unwrap_or(DEFAULT_SPIN_TIME),
            timeout: default_timeout()?,
            cache_limit_bytes: caches
                .then(|| cache_limit_bytes.unwrap_or_else(crate::cache::default_limit_bytes)),
            combine: match self.combine {
                Some(combine) => combine,
                None => {
                    variable("OUTBOARD_COMBINE", "use auto, host or agent")?.unwrap_or(self.default_combine)
                }
            },
            ranks_without_agent: None,
        })
    }
}

/// The options of a team.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TeamOptions {
    pub(crate) fabric: Option<String>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) tuning: Option<Vec<u8>>,
    pub(crate) combine: Option<Combine>,
}

impl TeamOptions {
    /// Picks the fabric by its name in the agents' config. Every rank must pick the same.
    pub fn fabric(self, fabric: impl Into<String>) -> Self {
        Self { fabric: Some(fabric.into().to_lowercase()), ..self }
    }

    /// Sets a tuning table. If rank 0 sets one, the team uses it instead of any tuning file. This is for `outboard
    /// tune` and `outboard compare`.
    #[doc(hidden)]
    pub fn tuning(self, tuning: &Tuning) -> Self {
        Self { tuning: Some(tuning.encode()), ..self }
    }

    /// Sets who does the part of a collective that stays inside a node. The default is the
    /// [context's](ContextBuilder::combine). A node on which any rank says [`Combine::Agent`] leaves all to its agent.
    pub fn combine(self, combine: Combine) -> Self {
        Self { combine: Some(combine), ..self }
    }

    /// Sets how long a request may take. The default is `OUTBOARD_TIMEOUT`, or else 10 minutes. `Duration::MAX` waits
    /// for ever.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}
