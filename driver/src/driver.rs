//! The progress loop.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use outboard_engine::{Engine, Nanos, Ticket};
use outboard_proto::{Descriptor, MESSAGE_BYTES, NodeId};
use outboard_transport::fabric::Inbox;
use outboard_transport::{Mapping, link};
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;
use zerocopy::FromZeros;

use crate::handle::{Alarm, Command, Shared};
use crate::io::Io;
use crate::memory::Memory;
use crate::operator::Operator;
use crate::quota::Census;
use crate::spin::{self, Spin};
use crate::teams::Teams;
use crate::wire::{SILENT_BEATS, Wire};
use crate::workers::Workers;
use crate::{Config, Handle, Quota, SetupError, Stats};

/// How often a driver that is awake looks at what only the kernel can tell it: deaths, new connections, and data
/// for teams that have nothing open here.
const KERNEL_PERIOD: Nanos = 500_000;
/// How often it looks for commands, which takes no system call.
const COMMAND_PERIOD: Nanos = 50_000;
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// What a file that the driver sleeps on belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Alarm,
    Fabric,
    Client(usize),
}

pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub fn watch(&self, file: BorrowedFd<'_>, source: Source) -> io::Result<()> {
        let code = match source {
            Source::Alarm => 0,
            Source::Fabric => 1,
            Source::Client(key) => key as u64 + 2,
        };
        Ok(epoll::add(&self.0, file, EventData::new_u64(code), EventFlags::IN)?)
    }

    pub fn unwatch(&self, file: BorrowedFd<'_>) {
        epoll::delete(&self.0, file).expect("the file is watched");
    }

    fn wait<'a>(
        &self,
        events: &'a mut [MaybeUninit<epoll::Event>; 64],
        timeout: Duration,
    ) -> impl Iterator<Item = Source> + use<'a> {
        // Whole milliseconds, since finer timeouts need a newer kernel than some cards have.
        let timeout = Duration::from_millis(timeout.min(LONGEST_SLEEP).as_nanos().div_ceil(1_000_000) as u64);
        let timeout = timeout.try_into().expect("an hour fits");
        // It fails only when a signal interrupts it.
        let ready = epoll::wait(&self.0, events, Some(&timeout)).map(|(ready, _)| ready).unwrap_or_default();
        ready.iter().map(|event| match event.data.u64() {
            0 => Source::Alarm,
            1 => Source::Fabric,
            code => Source::Client(code as usize - 2),
        })
    }
}

/// Runs the collectives of its clients.
pub struct Driver {
    pub(crate) engine: Engine,
    pub(crate) io: Io,
    pub(crate) poller: Poller,
    pub(crate) handle: Handle,
    pub(crate) quota: Quota,
    /// How many teams the pool holds.
    pub(crate) most_teams: u32,
    pub(crate) operator: Operator,
    commands: Receiver<Command>,
    core: Option<usize>,
    spin: Duration,
    stopping: bool,

    started: Instant,
    kernel_due: Nanos,
    commands_due: Nanos,
    beat_period: Nanos,
    beat_due: Nanos,

    /// The keys of the clients.
    pub(crate) listed: Vec<usize>,
    /// Reused by each turn.
    pub(crate) descriptor: Descriptor,
    pub(crate) tickets: Vec<Ticket>,
    pub(crate) inbox: Inbox,
}

impl Driver {
    /// Reserves the pool, opens the fabrics and links, and starts the workers.
    pub fn new(config: &Config) -> Result<Self, SetupError> {
        let limits = config.limits()?;
        if let Some(&core) = config.cores.iter().find(|&&core| !spin::may_run_on(core)) {
            return Err(SetupError::Core(core));
        }
        let node = NodeId(getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?);
        let pool = Arc::new(Mapping::private(limits.pool_bytes() as usize)?);
        let poller = Poller(epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?);
        let alarm = Arc::new(Alarm::new()?);
        poller.watch(alarm.fd(), Source::Alarm)?;

        let (mut wire, mut offers, mut acceptors) = (Wire::default(), Vec::new(), Vec::new());
        for config in &config.fabrics {
            offers.push(wire.open(config, node, &pool, &poller)?);
        }
        for config in &config.links {
            let name = config.name();
            acceptors.push((
                name,
                link::acceptor(config, &pool).map_err(|cause| SetupError::Link { name, cause })?,
            ));
        }

        let io = Io {
            workers: Workers::start(config, &alarm)?,
            wire,
            clients: Slab::new(),
            teams: Teams::default(),
            memory: Memory::new(pool),
            requests_on_fabric: 0,
            stats: Stats::default(),
            outgoing: Box::new([0; MESSAGE_BYTES]),
        };
        let (sender, commands) = crossbeam_channel::unbounded();
        let (chunk_bytes, memory_quota) = (limits.slot_bytes, config.quota.memory);
        let shared = Shared {
            node,
            chunk_bytes,
            fabrics: offers,
            acceptors,
            memory_quota,
            census: Census::new(config.quota),
            commands: sender,
            alarm,
        };
        let beat_period =
            config.silence.map_or(Nanos::MAX, |silence| (silence / (SILENT_BEATS + 1)).as_nanos() as Nanos);
        let mut engine = Engine::new(limits);
        if config.telemetry {
            engine.start_recorder();
        }
        Ok(Self {
            engine,
            io,
            poller,
            handle: Handle(Arc::new(shared)),
            quota: config.quota,
            most_teams: limits.teams,
            operator: Operator::default(),
            commands,
            core: config.cores.first().copied(),
            spin: config.spin,
            stopping: false,
            started: Instant::now(),
            kernel_due: 0,
            commands_due: 0,
            beat_period,
            beat_due: beat_period,
            listed: Vec::new(),
            descriptor: Descriptor::new_zeroed(),
            tickets: Vec::new(),
            inbox: Inbox::default(),
        })
    }

    /// What other threads reach it by.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Its figures now.
    pub fn stats(&self) -> Stats {
        let (clients, teams) = (self.io.clients.len() as u64, self.io.teams.len() as u64);
        Stats { clients, teams, slots_in_use: self.engine.slots_in_use().into(), ..self.io.stats.clone() }
    }

    /// Whether it has no team, and all that it sent has arrived, so that its process may exit.
    pub fn is_finished(&mut self) -> bool {
        self.io.teams.len() == 0 && self.io.wire.is_drained()
    }

    /// Makes the thread from [`spawn`](Self::spawn) return.
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// Runs the driver on a thread of its own until it is [stopped](Self::stop).
    pub fn spawn(mut self) -> io::Result<JoinHandle<()>> {
        thread::Builder::new().name("ob-progress".into()).spawn(move || {
            spin::pin(self.core);
            let mut spin = Spin::new(self.spin);
            while !self.stopping {
                if self.turn() {
                    spin.reset();
                } else if !spin.again() {
                    self.sleep(LONGEST_SLEEP);
                }
            }
        })
    }

    pub(crate) fn read_clock(&mut self) -> Nanos {
        let now = self.started.elapsed().as_nanos() as Nanos;
        self.engine.set_time(now);
        now
    }

    /// Does a bounded amount of whatever there is to do, without waiting. True if there was anything.
    pub fn turn(&mut self) -> bool {
        let now = self.read_clock();
        let mut busy = self.poll_clients();
        if busy {
            // What a post can send at once goes out before the fabric is polled.
            self.advance();
        }
        while let Some((ticket, outcome)) = self.io.workers.finished() {
            self.engine.finished(ticket, outcome, &mut self.io);
            busy = true;
        }
        if now >= self.kernel_due {
            self.kernel_due = now + KERNEL_PERIOD;
            self.ask_kernel(Duration::ZERO);
            busy |= self.poll_fabrics();
            if self.engine.has_notices() {
                self.log_notices();
            }
            self.commands_due = now;
            if now >= self.beat_due {
                self.beat_due = now.saturating_add(self.beat_period);
                self.io.wire.beat();
            }
        } else if self.io.requests_on_fabric > 0 {
            busy |= self.poll_fabrics();
        }
        if now >= self.commands_due {
            self.commands_due = now + COMMAND_PERIOD;
            busy |= self.run_commands();
        }
        self.advance() | busy || self.io.workers.help()
    }

    #[inline]
    fn advance(&mut self) -> bool {
        let more = self.engine.advance(&mut self.io);
        self.io.wire.flush();
        self.flush_clients();
        more
    }

    /// Runs what [`Handle::call`] has queued. True if there was anything.
    pub fn run_commands(&mut self) -> bool {
        let queued = self.commands.len();
        for _ in 0..queued {
            if let Ok(command) = self.commands.try_recv() {
                command(self);
            }
        }
        queued > 0
    }

    fn ask_kernel(&mut self, timeout: Duration) {
        let mut events = [MaybeUninit::uninit(); 64];
        for source in self.poller.wait(&mut events, timeout) {
            self.read_clock();
            match source {
                Source::Alarm => self.handle.0.alarm.clear(),
                Source::Fabric => {
                    self.kernel_due = 0;
                    self.io.wire.notice();
                }
                Source::Client(key) => self.service_client(key),
            }
        }
    }

    /// Sleeps until there may be work, for at most `timeout`. Call it only after a turn that found none.
    pub fn sleep(&mut self, timeout: Duration) {
        self.engine.note_failures();
        self.log_notices();
        self.handle.0.alarm.set_sleeping(true);
        // In the `host` mode another thread may have had a turn since the caller's, and left work.
        let idle = !self.engine.has_work()
            && self.commands.is_empty()
            && !self.io.workers.has_results()
            && self.io.clients.iter_mut().all(|(_, client)| client.arm())
            && self.io.wire.arm();
        if idle {
            let due = self.engine.deadline().unwrap_or(Nanos::MAX).min(self.beat_due);
            let left = Duration::from_nanos(due.saturating_sub(self.read_clock()));
            self.io.stats.sleeps += 1;
            self.ask_kernel(left.min(timeout));
        }
        self.kernel_due = 0;
        self.handle.0.alarm.set_sleeping(false);
        self.io.clients.iter_mut().for_each(|(_, client)| client.disarm());
    }
}
