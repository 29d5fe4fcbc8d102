//! Makes the one TCP stream between two agents without blocking, and probes an agent whose stream has ended.
//!
//! The agent that dials sends a [`Hello`], and the listener replies with its own. Each hello carries the backend's
//! private data. If two agents dial each other at once, the request of the agent with the lower name wins. A dial has
//! no timeout beyond the kernel's, since the peer's process may only be stopped. A listener drops a connection on which
//! no hello arrives, and a real peer then dials again.
//!
//! Two things keep others out. A request must carry the listener's name, which is random and is never revealed to a
//! caller that lacks it. And if the fabric has a key, every hello is signed with it.

mod hello;
mod socket;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use outboard_proto::AgentId;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
};

pub use self::hello::FabricKey;
#[cfg(feature = "verbs")]
pub(super) use self::hello::PRIVATE_DATA_BYTES;
use self::hello::{Hello, HelloKind};
use self::socket::Handshake;
use super::{FabricConfig, Loss};

/// The most accepted connections whose hello has not arrived. One more evicts the oldest.
const MAX_UNAUTHENTICATED: usize = 128;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a dial is repeated after the listener has closed it, and the first pause, which doubles each time.
const MAX_RETRIES: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(2);
/// The kernel sends three ARP requests, a second apart. An EHOSTUNREACH that comes sooner than this is from an older
/// ARP attempt, perhaps during a partition that has since healed, so the dial is retried.
const ARP_TIME: Duration = Duration::from_secs(2);
/// The pause after the peer has declined a request, or when this process is out of file descriptors.
const LONG_PAUSE: Duration = Duration::from_millis(100);
const REMEMBERED_AGENTS: usize = 1 << 14;
const ACCEPTS_PER_STEP: usize = 32;

/// Epoll tokens. The token of a handshake is a serial number, so none is used twice.
const LISTENER: u64 = 0;
const TIMER: u64 = 1;
const OTHER: u64 = u64::MAX;

/// The result of a dial or a probe, or the request of a peer.
pub(crate) enum SetupEvent {
    /// An agent wants a connection. It replaces any dial to that agent, and any connection with it is lost.
    Requested(ConnectRequest),
    /// The peer has accepted a dial.
    Accepted { agent: AgentId, stream: TcpStream, private_data: Vec<u8> },
    /// A [`Setup::check`] has ended.
    Checked { agent: AgentId, has_answered: bool },
    /// A dial failed, or a [`Setup::probe`] has ended.
    Failed { agent: AgentId, loss: Loss },
}

/// Makes the signed hello that accepts a request, given its private data.
type MakeReply = Box<dyn Fn(&[u8]) -> Hello + Send>;

/// An authenticated request for a connection. The peer waits until it gets a [reply](Self::reply).
pub(crate) struct ConnectRequest {
    pub agent: AgentId,
    pub private_data: Vec<u8>,
    stream: TcpStream,
    make_reply: MakeReply,
}

impl ConnectRequest {
    /// Accepts the request. If the peer has gone meanwhile, a read of the stream finds its end.
    pub fn reply(self, private_data: &[u8]) -> TcpStream {
        if socket::send(&self.stream, &(self.make_reply)(private_data)).is_err() {
            let _ = self.stream.shutdown(std::net::Shutdown::Both);
        }
        self.stream
    }
}

/// A dial or a probe, which may take several attempts.
struct Dial {
    address: SocketAddr,
    /// `None` for a probe.
    private_data: Option<Vec<u8>>,
    /// Whether it is the probe of a [check](Setup::check), whose end says nothing about the connection.
    is_check: bool,
    /// The epoll token of the attempt under way, or `None` during a pause.
    token: Option<u64>,
    retries: u32,
    /// When the pause ends, or when a probe's attempt times out.
    due: Option<Instant>,
}

/// One agent's listener and its unfinished handshakes.
pub(crate) struct Setup {
    agent: AgentId,
    key: Option<FabricKey>,
    listener: TcpListener,
    address: SocketAddr,
    /// When to call `accept` again. The listener is edge-triggered, so epoll does not report what was left waiting.
    accept_due: Option<Instant>,
    events: OwnedFd,
    timer: OwnedFd,
    serial: u64,
    /// Accepted connections whose hello has not arrived, by token and so oldest first.
    unauthenticated: BTreeMap<u64, Handshake>,
    attempts: HashMap<u64, (AgentId, Handshake)>,
    dials: HashMap<AgentId, Dial>,
    /// The serial of the last hello that made a connection with each agent, and the order in which to forget them.
    serials: HashMap<AgentId, u64>,
    remembered: VecDeque<AgentId>,
    /// The tokens that [`next`](Self::next) has yet to handle.
    ready: VecDeque<u64>,
}

/// An agent's successor in a handover has its name, and so must not repeat its serial numbers. They start at the time since
/// boot in nanoseconds, which grows faster than they do.
fn first_serial() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Boottime)).expect("that time is positive").as_nanos() as u64
}

impl Setup {
    pub fn listen(config: &FabricConfig, agent: AgentId) -> io::Result<Self> {
        let address = config.listen;
        let listener = TcpListener::bind(address)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))?;
        listener.set_nonblocking(true)?;
        rustix::net::listen(&listener, i32::MAX)?;
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(&events, &listener, EventData::new_u64(LISTENER), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&events, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
        Ok(Self {
            agent: Self::name(agent, listener.local_addr()?),
            key: config.key.clone(),
            address: listener.local_addr()?,
            listener,
            accept_due: None,
            events,
            timer,
            serial: first_serial(),
            unauthenticated: BTreeMap::new(),
            attempts: HashMap::new(),
            dials: HashMap::new(),
            serials: HashMap::new(),
            remembered: VecDeque::new(),
            ready: VecDeque::new(),
        })
    }

    /// The name of `agent` on the fabric where it listens at `address`. Agents learn each other's addresses from ranks,
    /// which are not trusted. Hashing the address in means that a false one only yields an unrelated name: it cannot
    /// divert the connection to the real agent, or obtain a hello that is signed for that agent.
    pub fn name(agent: AgentId, address: SocketAddr) -> AgentId {
        let digest = ring::digest::digest(&ring::digest::SHA256, format!("{}@{address}", agent.0).as_bytes());
        AgentId(u64::from_le_bytes(*digest.as_ref().first_chunk().expect("a digest is longer")))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Readable when [`next`](Self::next) is due, timers included.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Also makes [`fd`](Self::fd) readable whenever `other` is.
    pub fn wake_on(&self, other: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.events, other, EventData::new_u64(OTHER), EventFlags::IN)?)
    }

    /// Starts to connect to `agent`. One [`SetupEvent`] for it follows.
    pub fn dial(&mut self, agent: AgentId, address: SocketAddr, private_data: &[u8]) {
        self.start(agent, address, Some(private_data.to_vec()));
    }

    /// Finds out whether `agent`, which closed its connection, is dead or has only given up on this agent. One
    /// [`SetupEvent`] follows, at once if it is dead, and otherwise within about a second.
    pub fn probe(&mut self, agent: AgentId, address: SocketAddr) {
        self.start(agent, address, None);
    }

    /// Probes `agent` while a connection with it is open. If a dial or a probe is under way instead, and is waiting
    /// for the kernel to send its SYN again, this starts its next attempt now.
    pub fn check(&mut self, agent: AgentId, address: SocketAddr) {
        let Some(dial) = self.dials.get_mut(&agent) else {
            self.start(agent, address, None);
            self.dials.get_mut(&agent).expect("it has just started").is_check = true;
            return;
        };
        if let Some(token) = dial.token.take_if(|token| self.attempts[token].1.sent.is_none()) {
            dial.due = Some(Instant::now());
            self.take(token);
            self.set_timer();
        }
    }

    /// Stops any dial or probe of `agent`.
    pub fn cancel(&mut self, agent: AgentId) {
        if let Some(token) = self.dials.remove(&agent).and_then(|dial| dial.token) {
            self.take(token);
        }
    }

    /// The next thing that has happened. Call it until it gives `None`.
    pub fn next(&mut self) -> Option<SetupEvent> {
        if self.ready.is_empty() {
            let mut space = [MaybeUninit::uninit(); 64];
            let events = epoll::wait(&self.events, &mut space, Some(&Timespec::default()));
            self.ready
                .extend(events.iter().flat_map(|(events, _)| events.iter()).map(|event| event.data.u64()));
            self.ready.push_back(TIMER);
        }
        while let Some(token) = self.ready.pop_front() {
            let event = match token {
                LISTENER => self.accept(),
                TIMER => self.expire(),
                OTHER => None,
                _ if self.unauthenticated.contains_key(&token) => self.read_request(token),
                _ => self.read_reply(token),
            };
            if event.is_some() {
                self.ready.push_back(TIMER);
                return event;
            }
        }
        self.set_timer();
        None
    }

    fn start(&mut self, agent: AgentId, address: SocketAddr, private_data: Option<Vec<u8>>) {
        self.cancel(agent);
        self.dials.insert(
            agent,
            Dial {
                address,
                private_data,
                is_check: false,
                token: None,
                retries: 0,
                due: Some(Instant::now()),
            },
        );
        // If the attempt fails, the timer repeats it at once and reports the error.
        let _ = self.attempt(agent);
        self.set_timer();
    }

    fn attempt(&mut self, agent: AgentId) -> io::Result<()> {
        self.serial += 1;
        let (token, dial) = (self.serial, self.dials.get_mut(&agent).expect("the agent is being dialled"));
        let kind = if dial.private_data.is_some() { HelloKind::Request } else { HelloKind::Probe };
        let hello =
            Hello::new(kind, self.agent, agent, token, dial.private_data.as_deref().unwrap_or_default());
        let mut handshake = Handshake::dial(dial.address, hello.signed(self.key.as_ref(), None))?;
        // Where the connection is made at once, the hello leaves even if this driver is not polled again.
        if let Err(error) = handshake.advance()
            && error.kind() == ErrorKind::ConnectionRefused
        {
            return Err(error);
        }
        let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.events, &handshake.stream, EventData::new_u64(token), interest)?;
        (dial.token, dial.due) =
            (Some(token), dial.private_data.is_none().then(|| Instant::now() + PROBE_TIMEOUT));
        self.attempts.insert(token, (agent, handshake));
        Ok(())
    }

    fn take(&mut self, token: u64) -> Option<Handshake> {
        let handshake =
            self.unauthenticated.remove(&token).or_else(|| Some(self.attempts.remove(&token)?.1))?;
        // Closing the socket would not remove it from epoll while a forked child holds the socket.
        let _ = epoll::delete(&self.events, &handshake.stream);
        Some(handshake)
    }

    fn accept(&mut self) -> Option<SetupEvent> {
        self.accept_due = Some(Instant::now());
        for _ in 0..ACCEPTS_PER_STEP {
            if self.unauthenticated.len() > MAX_UNAUTHENTICATED
                && let Some(event) = self.evict_oldest()
            {
                return Some(event);
            }
            match self.listener.accept().and_then(|(stream, _)| Handshake::new(stream)) {
                Ok(handshake) => {
                    self.serial += 1;
                    let token = EventData::new_u64(self.serial);
                    if epoll::add(&self.events, &handshake.stream, token, EventFlags::IN).is_ok() {
                        self.unauthenticated.insert(self.serial, handshake);
                        self.ready.push_back(self.serial);
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.accept_due = None;
                    break;
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a fabric connection");
                    self.accept_due = Some(Instant::now() + LONG_PAUSE);
                    return self.evict_oldest();
                }
            }
        }
        None
    }

    /// Drops the oldest unauthenticated connection, unless its hello has arrived and was only not read yet.
    fn evict_oldest(&mut self) -> Option<SetupEvent> {
        let token = *self.unauthenticated.first_key_value()?.0;
        let event = self.read_request(token);
        self.take(token);
        event
    }

    fn read_request(&mut self, token: u64) -> Option<SetupEvent> {
        let received = self.unauthenticated.get_mut(&token)?.advance().transpose()?;
        let (stream, hello) = (self.take(token)?.stream, received.ok()?);
        let agent = AgentId(hello.from);
        let kind = hello.verify(self.key.as_ref(), None);
        let kind = kind.inspect_err(|why| tracing::debug!(why, "declined a fabric connection"));
        let is_late = self.serials.get(&agent).is_some_and(|&serial| hello.serial <= serial);
        let own_request_wins =
            self.agent < agent && self.dials.get(&agent).is_some_and(|dial| dial.private_data.is_some());
        self.serial += 1;
        let own = if hello.to == self.agent.0 { self.agent } else { AgentId(0) };
        let (serial, key) = (self.serial, self.key.clone());
        let reply = move |kind, private_data: &[u8]| {
            Hello::new(kind, own, agent, serial, private_data).signed(key.as_ref(), Some(&hello))
        };
        if kind != Ok(HelloKind::Request) || own != self.agent || is_late || own_request_wins {
            let _ = socket::send(&stream, &reply(HelloKind::Decline, &[]));
            return None;
        }
        self.cancel(agent);
        self.remember(agent, hello.serial);
        let make_reply = Box::new(move |private_data: &[u8]| reply(HelloKind::Accept, private_data));
        Some(SetupEvent::Requested(ConnectRequest {
            agent,
            private_data: hello.private_data().to_vec(),
            stream,
            make_reply,
        }))
    }

    fn remember(&mut self, agent: AgentId, serial: u64) {
        if self.serials.insert(agent, serial).is_none() {
            self.remembered.push_back(agent);
        }
        if self.remembered.len() > REMEMBERED_AGENTS {
            self.remembered.pop_front().map(|oldest| self.serials.remove(&oldest));
        }
    }

    fn read_reply(&mut self, token: u64) -> Option<SetupEvent> {
        let (agent, handshake) = self.attempts.get_mut(&token)?;
        let (agent, received) = (*agent, handshake.advance().transpose()?);
        let handshake = self.take(token)?;
        let dial = self.dials.get_mut(&agent)?;
        let pause =
            match received.map(|hello| (hello.verify(self.key.as_ref(), handshake.sent.as_ref()), hello)) {
                Ok((Err(why), _)) => {
                    tracing::warn!(address = %dial.address, why, "cannot use a peer");
                    return self.fail(agent, Loss::Unreachable);
                }
                Ok((_, hello)) if hello.from != agent.0 => return self.fail(agent, Loss::Dead),
                Ok(_) if dial.is_check => {
                    self.cancel(agent);
                    return Some(SetupEvent::Checked { agent, has_answered: true });
                }
                Ok(_) if dial.private_data.is_none() => return self.fail(agent, Loss::Unreachable),
                Ok((Ok(HelloKind::Accept), hello)) => {
                    self.dials.remove(&agent);
                    self.remember(agent, hello.serial);
                    return Some(SetupEvent::Accepted {
                        agent,
                        stream: handshake.stream,
                        private_data: hello.private_data().to_vec(),
                    });
                }
                // The peer has declined because its own request wins. Dial again later, in case that never arrives.
                Ok(_) => LONG_PAUSE,
                Err(error) => {
                    let hung_up = matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe);
                    let is_stale_arp =
                        error.kind() == ErrorKind::HostUnreachable && handshake.started.elapsed() < ARP_TIME;
                    if !(hung_up || is_stale_arp) || dial.retries == MAX_RETRIES {
                        return self.fail_with(agent, &error);
                    }
                    // The attempt does not count if the listener closed it because this process was slow to send its
                    // hello.
                    dial.retries += u32::from(handshake.started.elapsed() < HELLO_TIMEOUT);
                    RETRY_PAUSE * (1 << dial.retries) / 2
                }
            };
        (dial.token, dial.due) = (None, Some(Instant::now() + pause));
        None
    }

    fn fail_with(&mut self, agent: AgentId, error: &io::Error) -> Option<SetupEvent> {
        let (address, refused) =
            (self.dials.get(&agent)?.address, error.kind() == ErrorKind::ConnectionRefused);
        if !refused {
            tracing::warn!(%address, %error, "cannot connect to a peer");
        }
        self.fail(agent, if refused { Loss::Dead } else { Loss::Unreachable })
    }

    fn fail(&mut self, agent: AgentId, loss: Loss) -> Option<SetupEvent> {
        let is_check = self.dials.get(&agent).is_some_and(|dial| dial.is_check);
        self.cancel(agent);
        Some(if is_check {
            SetupEvent::Checked { agent, has_answered: false }
        } else {
            SetupEvent::Failed { agent, loss }
        })
    }

    fn expire(&mut self) -> Option<SetupEvent> {
        let now = Instant::now();
        let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= now);
        while is_due(self.hello_deadline()) {
            if let Some(event) = self.evict_oldest() {
                return Some(event);
            }
        }
        while let Some((&agent, dial)) = self.dials.iter().find(|(_, dial)| is_due(dial.due)) {
            let event = match dial.token {
                Some(token) => self.read_reply(token).or_else(|| self.fail(agent, Loss::Unreachable)),
                None => self.attempt(agent).err().and_then(|error| self.fail_with(agent, &error)),
            };
            if event.is_some() {
                return event;
            }
        }
        if is_due(self.accept_due) { self.accept() } else { None }
    }

    fn hello_deadline(&self) -> Option<Instant> {
        self.unauthenticated.first_key_value().map(|(_, oldest)| oldest.started + HELLO_TIMEOUT)
    }

    /// Setting the timer also makes it unreadable until it fires.
    fn set_timer(&self) {
        let due = self
            .dials
            .values()
            .map(|dial| dial.due)
            .chain([self.hello_deadline(), self.accept_due])
            .flatten()
            .min();
        let left = due.map(|due| due.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1)));
        let it_value = left.unwrap_or_default().try_into().expect("the pauses are short");
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
            .expect("the timer is valid");
    }
}
