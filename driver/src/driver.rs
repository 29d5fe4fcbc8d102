//! The progress loop.

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use outboard_engine::connections::ConnectionTable;
use outboard_engine::{Engine, Nanos, WorkRequestId};
use outboard_proto::{AgentId, Descriptor, MESSAGE_BYTES};
use outboard_transport::backoff::Backoff;
use outboard_transport::fabric::Inbox;
use outboard_transport::link::SharedEnd;
use outboard_transport::{Mapping, link};
use slab::Slab;
use zerocopy::FromZeros;

use crate::fabrics::FabricSet;
use crate::handle::{DriverCommand, HandleState};
use crate::handover::HandoverStage;
use crate::io::Io;
use crate::memory::{DriverMemory, POOL_PADDING};
use crate::poller::{EventSource, LONGEST_SLEEP, Poller, ProgressWaker};
use crate::process_copies::ProcessCopies;
use crate::quota::ClientCounts;
use crate::survey::SurveyListener;
use crate::teams::TeamTable;
use crate::workers::Workers;
use crate::{Config, Handle, Quota, SetupError, Stats, affinity, watchdog};

/// How often a busy driver asks the kernel for what polling does not show: the death of a client, a new connection, or
/// a message for a team that has no open request here.
const EPOLL_PERIOD: Nanos = 500_000;
/// The same, while it has parked clients, whose posts only the kernel shows. The call takes about a hundredth of this.
const PARKED_EPOLL_PERIOD: Nanos = 25_000;
/// A client that has had no request for one such period is parked at the end of it.
const PARKING_PERIOD: Nanos = 10_000_000;
/// How often a busy driver looks for commands, which takes no system call.
const COMMAND_PERIOD: Nanos = 50_000;

/// Runs the collectives of its clients.
pub struct Driver {
    pub(crate) engine: Engine,
    pub(crate) io: Io,
    /// These are dropped after the clients' ends in `io`.
    shared_ends: Vec<Box<dyn SharedEnd>>,
    pub(crate) poller: Poller,
    pub(crate) handle: Handle,
    pub(crate) quota: Quota,
    /// How many teams the pool holds.
    pub(crate) max_teams: u32,
    pub(crate) is_draining: bool,
    pub(crate) handover: HandoverStage,
    /// When the clients that have not come back from a handover count as dead.
    pub(crate) absences_end: Nanos,
    /// The surveys that this driver has started, by their ids.
    pub(crate) survey_listeners: Vec<(u64, SurveyListener)>,
    commands: Receiver<DriverCommand>,
    pub(crate) core: Option<usize>,
    pub(crate) spin_time: Duration,
    /// Whether the latest descriptor was that of a collective which ranks on this machine do entirely by themselves.
    pub(crate) ranks_have_the_work: bool,
    pub(crate) is_stopping: bool,
    isolates_clients: bool,

    started: Instant,
    epoll_due: Nanos,
    parked_epoll_due: Nanos,
    parking_due: Nanos,
    commands_due: Nanos,

    /// The keys of those of `io.clients` that are not parked. Only they cost a turn anything.
    pub(crate) polled_clients: Vec<usize>,
    /// The key from which the search for the next parked client to check starts.
    pub(crate) next_parked_check: usize,
    /// This field and the next two are scratch space, which each turn reuses.
    pub(crate) descriptor: Descriptor,
    pub(crate) finished_copies: Vec<WorkRequestId>,
    pub(crate) inbox: Inbox,
}

impl Driver {
    /// Reserves the pool, opens the fabrics and links, and starts the workers.
    pub fn new(config: &Config) -> Result<Self, SetupError> {
        let limits = config.limits()?;
        if let Some(&core) = config.cores.iter().find(|&&core| !affinity::may_run_on(core)) {
            return Err(SetupError::Core(core));
        }
        let random = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let agent = config.agent_id.unwrap_or(AgentId(random));
        let bytes = config.pool_bytes.unwrap_or(limits.pool_bytes());
        let pool = Mapping::private(POOL_PADDING + limits.pool_bytes() as usize);
        let pool = Arc::new(pool.map_err(|cause| SetupError::PoolMemory { bytes, cause })?);
        let poller = Poller::new()?;
        let waker = Arc::new(ProgressWaker::new()?);
        poller.register(waker.fd(), EventSource::Waker)?;

        let (mut fabrics, mut offers, mut acceptors) = (FabricSet::default(), Vec::new(), Vec::new());
        let direct = config.direct.map(|direct| (direct, &config.links[..]));
        for config in &config.fabrics {
            offers.push(fabrics.open(config, agent, &pool, &poller, direct)?);
        }
        if config.isolates_clients {
            fabrics.connect_on_own_threads()?;
        }
        let mut shared_ends = Vec::new();
        for config in &config.links {
            let name = config.name();
            let mut acceptor =
                link::acceptor(config, &pool).map_err(|cause| SetupError::Link { name, cause })?;
            if let Some(end) = acceptor.take_shared_end() {
                poller.register(end.fd(), EventSource::SharedEnd)?;
                shared_ends.push(end);
            }
            if offers.iter().any(|offer| offer.direct.links.contains(&name)) {
                acceptor.expect_direct_keys();
            }
            acceptors.push((name, acceptor));
        }

        let io = Io {
            workers: Workers::start(config, &waker)?,
            process_copies: ProcessCopies::new(),
            fabrics,
            connections: ConnectionTable::new(config.silence.map(saturating_nanos)),
            clients: Slab::new(),
            teams: TeamTable::default(),
            memory: DriverMemory::new(pool),
            requests_on_fabric: 0,
            stats: Stats::default(),
            send_buffer: Box::new([0; MESSAGE_BYTES]),
        };
        let (sender, commands) = crossbeam_channel::unbounded();
        let (chunk_bytes, memory_quota) = (limits.slot_bytes, config.quota.memory);
        let shared = HandleState {
            agent,
            chunk_bytes,
            fabrics: offers,
            acceptors,
            memory_quota,
            client_counts: ClientCounts::new(config.quota),
            commands: sender,
            waker,
        };
        let mut engine = Engine::new(limits);
        if config.telemetry {
            engine.start_recorder();
        }
        if config.isolates_clients {
            engine.share_time();
        }
        Ok(Self {
            engine,
            io,
            shared_ends,
            poller,
            handle: Handle(Arc::new(shared)),
            quota: config.quota,
            max_teams: limits.teams,
            is_draining: false,
            handover: HandoverStage::None,
            absences_end: Nanos::MAX,
            survey_listeners: Vec::new(),
            commands,
            core: config.cores.first().copied(),
            spin_time: config.spin,
            ranks_have_the_work: false,
            is_stopping: false,
            isolates_clients: config.isolates_clients,
            started: Instant::now(),
            epoll_due: 0,
            parked_epoll_due: 0,
            parking_due: if config.isolates_clients { 0 } else { Nanos::MAX },
            commands_due: 0,
            polled_clients: Vec::new(),
            next_parked_check: 0,
            descriptor: Descriptor::new_zeroed(),
            finished_copies: Vec::new(),
            inbox: Inbox::default(),
        })
    }

    /// The handle by which other threads reach the driver.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// The driver's statistics at this moment.
    pub fn stats(&self) -> Stats {
        let (clients, teams) = (self.io.clients.len() as u64, self.io.teams.len() as u64);
        Stats {
            clients,
            polled_clients: self.polled_clients.len() as u64,
            teams,
            slots_in_use: self.engine.slots_in_use().into(),
            payload: self.engine.payload(None),
            ..self.io.stats.clone()
        }
    }

    /// Whether the driver has no team, and all that it sent has arrived, so that its process may exit.
    pub fn is_finished(&mut self) -> bool {
        self.io.teams.len() == 0 && self.io.fabrics.is_drained()
    }

    /// Makes the thread from [`spawn`](Self::spawn) return.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    /// Runs the driver on a thread of its own until it is [stopped](Self::stop).
    pub fn spawn(mut self) -> io::Result<JoinHandle<()>> {
        if self.isolates_clients {
            return watchdog::spawn(Box::new(self));
        }
        outboard_transport::thread::builder("ob-progress").spawn(move || {
            affinity::pin(self.core);
            let mut backoff = Backoff::new(self.spin_time);
            while !self.is_stopping {
                self.progress_or_wait(&mut backoff);
            }
        })
    }

    /// One iteration of a progress thread's loop.
    #[inline]
    pub(crate) fn progress_or_wait(&mut self, backoff: &mut Backoff) {
        if self.progress() || self.io.process_copies.has_queued_jobs() {
            backoff.reset();
        } else if self.is_in_the_ranks_way() || !backoff.spin() {
            self.sleep(LONGEST_SLEEP);
        }
    }

    /// Whether polling might take a core from ranks that are at work. Yielding would not help them, because it has no
    /// effect between scheduling groups, such as those of a service and a job, or of two sessions.
    #[inline]
    fn is_in_the_ranks_way(&self) -> bool {
        self.ranks_have_the_work && self.core.is_none() && self.io.requests_on_fabric == 0
    }

    /// Reads the clock, and sets the engine's time to it.
    pub(crate) fn read_clock(&mut self) -> Nanos {
        let now = self.started.elapsed().as_nanos() as Nanos;
        self.engine.set_time(now);
        now
    }

    /// Makes progress: polls the links, workers and fabrics once, and lets the engine do a bounded amount of work. It
    /// never blocks, and returns whether there was any work.
    pub fn progress(&mut self) -> bool {
        let now = self.read_clock();
        if now >= self.parked_epoll_due {
            self.parked_epoll_due = now + PARKED_EPOLL_PERIOD;
            if self.polled_clients.len() < self.io.clients.len() && now < self.epoll_due {
                self.wait_for_events(Duration::ZERO);
            }
        }
        if self.shared_ends.iter_mut().fold(false, |has_woken, end| end.poll() | has_woken) {
            self.wait_for_events(Duration::ZERO);
        }
        let mut busy = self.poll_clients();
        if busy {
            // A new post's first messages are sent before the fabrics are polled, which shortens its latency.
            self.advance();
        }
        while let Some((work_id, outcome)) =
            self.io.workers.take_result().or_else(|| self.io.process_copies.take_result())
        {
            self.engine.finished(work_id, outcome, &mut self.io);
            busy = true;
        }
        if now >= self.epoll_due {
            self.epoll_due = now + EPOLL_PERIOD;
            self.wait_for_events(Duration::ZERO);
            busy |= self.poll_fabrics();
            if self.io.workers.are_stalled() {
                busy |= self.io.workers.run_queued_job(&mut self.io.process_copies);
            }
            if now >= self.parking_due {
                self.parking_due = now + PARKING_PERIOD;
                self.end_parking_period();
                self.check_one_parked_client();
                if now >= self.absences_end {
                    self.give_up_absent_clients();
                }
            }
            self.park_idle_clients();
            if self.engine.has_notices() {
                self.log_notices();
            }
            self.commands_due = now;
            self.io.connections.on_time(now, &mut self.io.fabrics);
        } else if self.io.requests_on_fabric > 0 {
            busy |= self.poll_fabrics();
        }
        if now >= self.commands_due {
            self.commands_due = now + COMMAND_PERIOD;
            busy |= self.run_commands();
        }
        self.advance() | busy || self.io.workers.run_queued_job(&mut self.io.process_copies)
    }

    #[inline]
    fn advance(&mut self) -> bool {
        let more = self.engine.advance(&mut self.io);
        self.io.fabrics.flush();
        self.flush_clients();
        more
    }

    /// Runs what [`Handle::call`] has queued. Returns whether there was anything.
    pub fn run_commands(&mut self) -> bool {
        let queued = self.commands.len();
        for _ in 0..queued {
            if let Ok(command) = self.commands.try_recv() {
                command(self);
            }
        }
        queued > 0
    }

    /// Waits in epoll for at most `timeout`, and handles the file descriptors that are readable.
    fn wait_for_events(&mut self, timeout: Duration) {
        let mut events = [MaybeUninit::uninit(); 64];
        for source in self.poller.wait(&mut events, timeout) {
            self.read_clock();
            match source {
                EventSource::Waker => self.handle.0.waker.clear(),
                EventSource::Fabric => {
                    self.epoll_due = 0;
                    self.io.fabrics.on_readable();
                }
                EventSource::SharedEnd => self.shared_ends.iter_mut().for_each(|end| end.service()),
                EventSource::Client(key) => self.on_link_readable(key),
            }
        }
    }

    /// Sleeps until there may be work, for at most `timeout`. Call it only after a turn that found none.
    pub fn sleep(&mut self, timeout: Duration) {
        self.engine.note_failures();
        self.log_notices();
        self.handle.0.waker.set_sleeping(true);
        // In the `host` mode another thread may have called `progress` since the caller did, and left work behind.
        let idle = !self.engine.has_work()
            && self.commands.is_empty()
            && !self.io.workers.has_results()
            && !self.io.process_copies.has_results()
            && self.polled_clients.iter().all(|&key| self.io.clients[key].arm())
            && self.shared_ends.iter_mut().all(|end| end.arm())
            && self.io.fabrics.arm();
        if idle {
            let due = self.engine.deadline().unwrap_or(Nanos::MAX).min(self.io.connections.deadline());
            let left = Duration::from_nanos(due.saturating_sub(self.read_clock()));
            self.io.stats.sleeps += 1;
            self.wait_for_events(left.min(timeout));
        }
        self.epoll_due = 0;
        self.handle.0.waker.set_sleeping(false);
        self.polled_clients.iter().for_each(|&key| self.io.clients[key].disarm());
    }
}

pub(crate) fn saturating_nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}
