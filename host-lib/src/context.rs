//! A process's connection to whatever runs its collectives.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use outboard_driver::Spin;
use outboard_transport::fork::ForkDetector;

use crate::control::Control;
use crate::form::{self, DriverInfo, Seat};
use crate::future::Wakers;
use crate::local::LocalDriver;
use crate::operation::CHECK_PERIOD;
use crate::rendezvous::Rendezvous;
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
        /// The ranks of a team that have the same place share a driver.
        place: u64,
        /// Encoded, as an agent gives it.
        tuning: Vec<u8>,
        /// A session with each rank that has led this one, by the id of its context.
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
    /// Started when this rank first leads. It is dropped after the sessions, and finishes their teams.
    local: OnceLock<Result<LocalDriver>>,
}

/// A process's connection to its agent. It makes buffers and teams, and may be cloned and shared between threads.
///
/// It ends with its last team and request, after waiting for requests that were dropped unfinished.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<ContextState>);

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A number that the processes of one machine have in common, whatever their containers.
pub(crate) fn machine_id() -> Result<u64> {
    std::fs::read("/proc/sys/kernel/random/boot_id").map(hash).map_err(Error::system("identify this machine"))
}

impl Context {
    /// Connects as the environment says.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts on a context with options.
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
                place: hash((machine, namespaces, &settings.agent)),
                tuning: crate::settings::tuning()?,
                sessions: Mutex::default(),
            }
        };
        let id = getrandom::u64().map_err(Error::system("draw a random number"))?;
        let (fork, wakers, local) = (ForkDetector::for_this_process(), Wakers::default(), OnceLock::new());
        Ok(Self(Arc::new(ContextState { id, machine, fork, settings, mode, wakers, local })))
    }

    /// Who runs its collectives.
    pub fn progress(&self) -> Progress {
        self.0.settings.progress
    }

    /// Whether it came through `fork`, so that all its handles give [`Error::Forked`].
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.fork.is_forked_child()
    }

    /// Whether it can still reach whatever runs its collectives. Once it cannot, make a new context.
    pub fn is_connected(&self) -> bool {
        !self.is_inherited() && self.0.sessions().iter().all(|session| session.link.check().is_ok())
    }

    /// The ranks that found no agent, if that made [`ContextBuilder::build_together`] choose [`Progress::Thread`].
    pub fn ranks_without_agent(&self) -> Option<&Ranks> {
        self.0.settings.ranks_without_agent.as_ref()
    }

    /// The name of its host link.
    pub fn link(&self) -> &str {
        match &self.0.mode {
            Mode::Offload { link, .. } => link,
            Mode::InRank { .. } => "shm",
        }
    }

    /// For `outboard compare`: what its agent says of itself.
    #[doc(hidden)]
    pub fn agent(&self) -> Option<&DriverInfo> {
        match &self.0.mode {
            Mode::Offload { agent, .. } => Some(agent),
            Mode::InRank { .. } => None,
        }
    }

    /// Forms a team of the ranks of `bootstrap`, all of which must call this.
    pub fn team(&self, bootstrap: &mut dyn Bootstrap, options: &TeamOptions) -> Result<Team> {
        let team = form::form(&self.0, bootstrap, options, Some(Seat { color: 0, key: 0 }))?;
        Ok(team.expect("a rank with a seat gets a team"))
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
    pub fn refuse_child(&self) -> Result<()> {
        if self.fork.is_forked_child() { Err(Error::Forked) } else { Ok(()) }
    }

    fn sessions(&self) -> Vec<Arc<Session>> {
        match &self.mode {
            Mode::Offload { session, .. } => vec![session.clone()],
            Mode::InRank { sessions, .. } => {
                lock(sessions).iter().map(|(_, session)| session.clone()).collect()
            }
        }
    }

    /// The session that buffers belong to.
    pub fn first_session(&self) -> Result<Option<Arc<Session>>> {
        self.refuse_child()?;
        Ok(match &self.mode {
            Mode::Offload { session, .. } => Some(session.clone()),
            Mode::InRank { sessions, .. } => lock(sessions).first().map(|(_, session)| session.clone()),
        })
    }

    pub fn local_driver(&self) -> Result<&LocalDriver> {
        self.local.get_or_init(|| LocalDriver::start(&self.settings)).as_ref().map_err(Error::clone)
    }

    /// The driver that runs only when this rank calls.
    #[inline]
    fn driven(&self) -> Option<&LocalDriver> {
        self.local.get()?.as_ref().ok().filter(|_| self.settings.progress == Progress::Host)
    }

    /// Whether this rank's own driver serves `session`.
    pub fn leads(&self, session: &Session) -> bool {
        let Mode::InRank { sessions, .. } = &self.mode else { return false };
        lock(sessions).iter().any(|(leader, own)| (*leader, own.id) == (self.id, session.id))
    }

    /// Makes a little progress, if that is this rank's job.
    #[inline]
    pub fn lend_a_turn(&self) {
        if let Some(local) = self.driven() {
            local.turn();
        }
    }

    /// Waits until `done`, which looks at completions of `session`, or for about `timeout`. It may return early.
    ///
    /// It polls first if the request is young, since waking is then a good part of its time.
    #[inline]
    pub fn wait(&self, session: &Session, done: &dyn Fn() -> bool, timeout: Duration, age: Duration) {
        if let Some(local) = self.driven() {
            return local.drive(session, self.leads(session), done, timeout, age < CHECK_PERIOD);
        }
        let mut spin = Spin::new(self.settings.spin.saturating_sub(age).min(timeout));
        while !done() {
            if !spin.again() {
                return session.link.sleep(done, timeout);
            }
        }
    }
}

impl Drop for ContextState {
    fn drop(&mut self) {
        if self.fork.is_forked_child() {
            let inert = Mode::InRank { place: 0, tuning: Vec::new(), sessions: Mutex::default() };
            return std::mem::forget((std::mem::replace(&mut self.mode, inert), self.local.take()));
        }
        for session in self.sessions().iter().filter(|_| !std::thread::panicking()) {
            let mut checked = Instant::now();
            while let Some(ticket) = session.awaited_orphan() {
                self.wait(session, &|| session.is_complete(ticket), CHECK_PERIOD, Duration::ZERO);
                if checked.elapsed() >= CHECK_PERIOD
                    && session.link.check().inspect(|()| checked = Instant::now()).is_err()
                {
                    break;
                }
            }
        }
    }
}
