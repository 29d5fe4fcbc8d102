//! A process's connection to its agent, or to the rank that runs its collectives in the `host` and `thread` modes.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use outboard_transport::backoff::Backoff;
use outboard_transport::fork::ForkDetector;

use crate::control::Control;
use crate::form::{self, DriverInfo, SplitKey};
use crate::future::Wakers;
use crate::local::LocalDriver;
use crate::node_stage::PeerFiles;
use crate::rendezvous::Rendezvous;
use crate::request_state::CHECK_PERIOD;
use crate::session::Session;
use crate::settings::Settings;
use crate::{Bootstrap, ContextBuilder, Error, Progress, Ranks, Result, Team, TeamOptions, lock};

pub(crate) enum Mode {
    Offload {
        control: Control,
        agent: DriverInfo,
        link: String,
        session: Arc<Session>,
    },
    InRank {
        /// The ranks of a team that have the same locality share a driver. The lowest of them, the leader, runs it.
        locality: u64,
        /// The tuning table, in the encoding in which an agent sends its own.
        tuning: Vec<u8>,
        /// A session with each rank that has been this rank's leader, and the id of that leader's context.
        sessions: Mutex<Vec<(u64, Arc<Session>)>>,
    },
}

pub(crate) struct ContextState {
    pub id: u64,
    pub machine: u64,
    pub fork: ForkDetector,
    pub settings: Settings,
    pub mode: Mode,
    pub wakers: Wakers,
    pub peer_files: PeerFiles,
    /// This rank's own driver, which starts when the rank first becomes a leader. It is dropped after the sessions, and
    /// then finishes their teams.
    local: OnceLock<Result<LocalDriver>>,
}

/// A process's connection to its agent. It makes buffers and teams, and may be cloned and shared between threads.
///
/// The connection ends when the last context, team and request that use it are dropped. It first waits for any requests
/// that were dropped while they ran.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<ContextState>);

pub(crate) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A number that the processes of one machine have in common, whatever their containers.
pub(crate) fn machine_id() -> Result<u64> {
    std::fs::read("/proc/sys/kernel/random/boot_id").map(hash).map_err(Error::system("identify this machine"))
}

impl Context {
    /// Makes a context with the settings that the `OUTBOARD_` environment variables give.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Returns a builder, for a context whose settings differ from those in the environment.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    pub(crate) fn with_settings(settings: Settings) -> Result<Self> {
        let machine = machine_id()?;
        let mode = if settings.progress == Progress::Offload {
            let control = Control::new(&settings.agent);
            let (agent, link, session) = control.attach(&settings)?;
            Mode::Offload { control, agent, link, session }
        } else {
            // Ranks in different containers cannot share a link.
            let namespaces =
                ["net", "pid"].map(|kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).ok());
            Mode::InRank {
                locality: hash((machine, namespaces, &settings.agent)),
                tuning: crate::settings::tuning()?,
                sessions: Mutex::default(),
            }
        };
        let id = getrandom::u64().map_err(Error::system("draw a random number"))?;
        let (fork, wakers, local) = (ForkDetector::for_this_process(), Wakers::default(), OnceLock::new());
        Ok(Self(Arc::new(ContextState {
            id,
            machine,
            fork,
            settings,
            mode,
            wakers,
            peer_files: PeerFiles::default(),
            local,
        })))
    }

    /// The context's progress mode, which says who runs its collectives.
    pub fn progress(&self) -> Progress {
        self.0.settings.progress
    }

    /// Who does the part of a collective that stays inside a node, in teams whose options do not say.
    pub fn combine(&self) -> crate::Combine {
        self.0.settings.combine
    }

    /// Whether this process is a forked child of the one that made the context. If so, all calls on the context, its
    /// teams and its requests fail with [`Error::Forked`].
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.fork.is_forked_child()
    }

    /// Whether the context can still reach the agent or rank that runs its collectives. If it cannot, make a new
    /// context.
    pub fn is_connected(&self) -> bool {
        !self.is_inherited() && self.0.sessions().iter().all(|session| session.check().is_ok())
    }

    /// The ranks that found no agent, if that made [`ContextBuilder::build_together`] choose [`Progress::Thread`].
    pub fn ranks_without_agent(&self) -> Option<&Ranks> {
        self.0.settings.ranks_without_agent.as_ref()
    }

    /// The name of the host link, which connects this rank to its agent: `shm`, `rdma` or `doca`.
    pub fn link(&self) -> &str {
        self.0.link()
    }

    /// The agent's description of itself. This is for `outboard compare`.
    #[doc(hidden)]
    pub fn agent(&self) -> Option<&DriverInfo> {
        match &self.0.mode {
            Mode::Offload { agent, .. } => Some(agent),
            Mode::InRank { .. } => None,
        }
    }

    /// Forms a team of the ranks of `bootstrap`, all of which must call this.
    pub fn team(&self, bootstrap: &mut dyn Bootstrap, options: &TeamOptions) -> Result<Team> {
        let team = form::form(&self.0, bootstrap, options, Some(SplitKey { color: 0, key: 0 }))?;
        Ok(team.expect("a rank with a split key gets a team"))
    }

    /// Forms a team of all the ranks that the [launcher](crate::Launch) started. Without one, the team is this
    /// process alone.
    pub fn team_from_env(&self) -> Result<Team> {
        self.team_from_env_with(&TeamOptions::default())
    }

    /// Like [`team_from_env`](Self::team_from_env), with options.
    pub fn team_from_env_with(&self, options: &TeamOptions) -> Result<Team> {
        self.team(&mut Rendezvous::meet(options.timeout.unwrap_or(self.0.settings.timeout))?, options)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("progress", &self.progress()).finish_non_exhaustive()
    }
}

impl ContextState {
    #[inline]
    pub fn check_not_forked(&self) -> Result<()> {
        if self.fork.is_forked_child() { Err(Error::Forked) } else { Ok(()) }
    }

    pub fn link(&self) -> &str {
        match &self.mode {
            Mode::Offload { link, .. } => link,
            Mode::InRank { .. } => "shm",
        }
    }

    /// Whether the driver knows an opcode that the first release does not have.
    pub fn driver_knows(&self, opcode: outboard_proto::Opcode) -> bool {
        !matches!(&self.mode, Mode::Offload { agent, .. } if agent.last_opcode < opcode as u32)
    }

    fn sessions(&self) -> Vec<Arc<Session>> {
        match &self.mode {
            Mode::Offload { session, .. } => vec![session.clone()],
            Mode::InRank { sessions, .. } => {
                lock(sessions).iter().map(|(_, session)| session.clone()).collect()
            }
        }
    }

    /// The session with which buffers are registered. In the `host` and `thread` modes there is none until a team has
    /// formed.
    pub fn first_session(&self) -> Result<Option<Arc<Session>>> {
        self.check_not_forked()?;
        Ok(match &self.mode {
            Mode::Offload { session, .. } => Some(session.clone()),
            Mode::InRank { sessions, .. } => lock(sessions).first().map(|(_, session)| session.clone()),
        })
    }

    pub fn local_driver(&self) -> Result<&LocalDriver> {
        self.local.get_or_init(|| LocalDriver::start(&self.settings)).as_ref().map_err(Error::clone)
    }

    /// This rank's driver in `host` mode, where it makes progress only inside this rank's calls.
    #[inline]
    fn caller_driven_driver(&self) -> Option<&LocalDriver> {
        self.local.get()?.as_ref().ok().filter(|_| self.settings.progress == Progress::Host)
    }

    /// Whether this rank's own driver serves `session`.
    pub fn leads(&self, session: &Session) -> bool {
        let Mode::InRank { sessions, .. } = &self.mode else { return false };
        lock(sessions).iter().any(|(leader, own)| (*leader, own.id) == (self.id, session.id))
    }

    /// Runs one iteration of the driver's loop if this rank is a leader in `host` mode, and otherwise does nothing.
    #[inline]
    pub fn make_progress(&self) {
        if let Some(local) = self.caller_driven_driver() {
            local.progress();
        }
    }

    /// Waits until `done` returns true, or for about `timeout`, and may return early. `done` must depend only on
    /// completions of `session`.
    ///
    /// `age` is the time since the request was posted. While that is less than the spin time the wait polls, because
    /// waking from a sleep would add much to the latency of a short request.
    #[inline]
    pub fn wait(&self, session: &Session, done: &dyn Fn() -> bool, timeout: Duration, age: Duration) {
        if let Some(local) = self.caller_driven_driver() {
            return local.drive(session, self.leads(session), done, timeout, age < CHECK_PERIOD);
        }
        let mut backoff = Backoff::new(self.settings.spin.saturating_sub(age).min(timeout));
        while !done() {
            if !backoff.spin() {
                return session.sleep(done, timeout);
            }
        }
    }
}

impl Drop for ContextState {
    fn drop(&mut self) {
        if self.fork.is_forked_child() {
            let inert = Mode::InRank { locality: 0, tuning: Vec::new(), sessions: Mutex::default() };
            return std::mem::forget((std::mem::replace(&mut self.mode, inert), self.local.take()));
        }
        for session in self.sessions().iter().filter(|_| !std::thread::panicking()) {
            let mut checked = Instant::now();
            while let Some(request_id) = session.pending_detached_request() {
                self.wait(session, &|| session.is_complete(request_id), CHECK_PERIOD, Duration::ZERO);
                if checked.elapsed() >= CHECK_PERIOD
                    && session.check().inspect(|()| checked = Instant::now()).is_err()
                {
                    break;
                }
            }
        }
    }
}
