//! Makes one TCP connection for each pair of nodes, without blocking, and finds out why one ended.
//!
//! The dialler sends a hello and the listener answers with its own; each carries a blob for the fabric. When
//! both dial at once, the lower node's call wins. A dialler waits for as long as the kernel holds its
//! connection, since the peer may only be stopped. A listener drops callers that say nothing, and a real one
//! then dials again.
//!
//! A caller must know the listener's random name, which is never told to one that does not, and hellos are signed
//! with the fabric's key if it has one.

mod hello;
mod socket;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use outboard_proto::NodeId;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

#[cfg(feature = "verbs")]
pub(super) use self::hello::BLOB_BYTES;
pub use self::hello::FabricKey;
use self::hello::{Hello, Purpose};
use self::socket::Handshake;
use super::{FabricConfig, Loss};

/// Callers that have not said who they are. One more evicts the oldest.
pub(super) const MAX_STRANGERS: usize = 128;
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
const PROBE_PATIENCE: Duration = Duration::from_secs(1);
/// How often a dial may be hung up on, and the pause after the first time, which then doubles.
const MAX_HANG_UPS: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(2);
/// The kernel asks for an address three times, a second apart. A dial that fails sooner came at the end of a search that
/// began before it, perhaps during a partition that has since healed.
const ADDRESS_SEARCH: Duration = Duration::from_secs(2);
/// The pause after a declined call, or when out of file descriptors.
const LONG_PAUSE: Duration = Duration::from_millis(100);
const REMEMBERED_NODES: usize = 1 << 14;
const ACCEPTS_PER_STEP: usize = 32;

/// Epoll tokens. A handshake's is a serial number, so none is used twice.
const LISTENER: u64 = 0;
const TIMER: u64 = 1;

/// What became of a dial, or who has called.
pub(crate) enum Outcome {
    /// A node wants a connection. It replaces any dial to that node, and any connection with it is lost.
    Called(Call),
    /// A dial was answered.
    Connected {
        node: NodeId,
        stream: TcpStream,
        #[cfg_attr(not(feature = "verbs"), expect(dead_code))] // TCP has nothing to exchange.
        blob: Vec<u8>,
    },
    /// A dial failed, or a [`Setup::probe`] has its verdict.
    Failed { node: NodeId, loss: Loss },
}

/// Makes the accepting hello from a blob.
type Answer = Box<dyn Fn(&[u8]) -> Hello>;

/// A call, to be answered at once. To refuse it, drop it and [`Setup::cancel`] the node.
pub(crate) struct Call {
    pub node: NodeId,
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))] // TCP has nothing to exchange.
    pub blob: Vec<u8>,
    stream: TcpStream,
    answer: Answer,
}

impl Call {
    /// Accepts it. If the caller has gone meanwhile, reading the stream says so.
    pub fn answer(self, blob: &[u8]) -> TcpStream {
        if socket::send(&self.stream, &(self.answer)(blob)).is_err() {
            let _ = self.stream.shutdown(std::net::Shutdown::Both);
        }
        self.stream
    }
}

struct Dial {
    address: SocketAddr,
    /// `None` for a probe.
    blob: Option<Vec<u8>>,
    /// The attempt under way, or `None` during a pause.
    token: Option<u64>,
    hang_ups: u32,
    /// When the pause ends, or a probe's attempt does.
    due: Option<Instant>,
}

/// One node's listener and its unfinished handshakes.
pub(crate) struct Setup {
    node: NodeId,
    key: Option<FabricKey>,
    listener: TcpListener,
    address: SocketAddr,
    /// When to accept without being told to.
    accept_due: Option<Instant>,
    events: OwnedFd,
    timer: OwnedFd,
    serial: u64,
    /// Oldest first.
    strangers: BTreeMap<u64, Handshake>,
    attempts: HashMap<u64, (NodeId, Handshake)>,
    dials: HashMap<NodeId, Dial>,
    /// The serial of the last hello that made a connection with each node, and the order in which to forget them.
    serials: HashMap<NodeId, u64>,
    remembered: VecDeque<NodeId>,
    /// Tokens that are worth a look.
    ready: VecDeque<u64>,
}

impl Setup {
    pub fn listen(config: &FabricConfig, node: NodeId) -> io::Result<Self> {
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
            node: Self::name(node, listener.local_addr()?),
            key: config.key.clone(),
            address: listener.local_addr()?,
            listener,
            accept_due: None,
            events,
            timer,
            serial: TIMER,
            strangers: BTreeMap::new(),
            attempts: HashMap::new(),
            dials: HashMap::new(),
            serials: HashMap::new(),
            remembered: VecDeque::new(),
            ready: VecDeque::new(),
        })
    }

    /// What `node` is called on the fabric where it listens at `address`. Ranks say where agents are, and so a false
    /// address makes another name, instead of diverting the true one's connection or getting a hello signed for it.
    pub fn name(node: NodeId, address: SocketAddr) -> NodeId {
        let digest = ring::digest::digest(&ring::digest::SHA256, format!("{}@{address}", node.0).as_bytes());
        NodeId(u64::from_le_bytes(*digest.as_ref().first_chunk().expect("a digest is longer")))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Readable when [`next`](Self::next) is due, timers included.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Starts to connect to `node`. One [`Outcome`] for it follows.
    pub fn dial(&mut self, node: NodeId, address: SocketAddr, blob: &[u8]) {
        self.start(node, address, Some(blob.to_vec()));
    }

    /// Finds out whether `node`, which closed its connection, is dead or has only cut it. One [`Outcome`]
    /// follows, at once if it is dead, and otherwise within about a second.
    pub fn probe(&mut self, node: NodeId, address: SocketAddr) {
        self.start(node, address, None);
    }

    /// Stops any dial or probe of `node`.
    pub fn cancel(&mut self, node: NodeId) {
        if let Some(token) = self.dials.remove(&node).and_then(|dial| dial.token) {
            self.take(token);
        }
    }

    /// The next thing that has happened. Call it until it gives `None`.
    pub fn next(&mut self) -> Option<Outcome> {
        if self.ready.is_empty() {
            let mut space = [MaybeUninit::uninit(); 64];
            let events = epoll::wait(&self.events, &mut space, Some(&Timespec::default()));
            self.ready
                .extend(events.iter().flat_map(|(events, _)| events.iter()).map(|event| event.data.u64()));
            self.ready.push_back(TIMER);
        }
        while let Some(token) = self.ready.pop_front() {
            let outcome = match token {
                LISTENER => self.accept(),
                TIMER => self.expire(),
                _ if self.strangers.contains_key(&token) => self.hear_stranger(token),
                _ => self.hear_attempt(token),
            };
            if outcome.is_some() {
                self.ready.push_back(TIMER);
                return outcome;
            }
        }
        self.set_timer();
        None
    }

    fn start(&mut self, node: NodeId, address: SocketAddr, blob: Option<Vec<u8>>) {
        self.cancel(node);
        self.dials.insert(node, Dial { address, blob, token: None, hang_ups: 0, due: Some(Instant::now()) });
        // An error shows again when the timer repeats the attempt.
        let _ = self.attempt(node);
        self.set_timer();
    }

    fn attempt(&mut self, node: NodeId) -> io::Result<()> {
        self.serial += 1;
        let (token, dial) = (self.serial, self.dials.get_mut(&node).expect("the node is being dialled"));
        let purpose = if dial.blob.is_some() { Purpose::Call } else { Purpose::Probe };
        let hello = Hello::new(purpose, self.node, node, token, dial.blob.as_deref().unwrap_or_default());
        let mut handshake = Handshake::dial(dial.address, hello.signed(self.key.as_ref(), None))?;
        // Where the connection is made at once, the hello leaves even if this driver is not polled again.
        if let Err(error) = handshake.advance()
            && error.kind() == ErrorKind::ConnectionRefused
        {
            return Err(error);
        }
        let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.events, &handshake.stream, EventData::new_u64(token), interest)?;
        (dial.token, dial.due) = (Some(token), dial.blob.is_none().then(|| Instant::now() + PROBE_PATIENCE));
        self.attempts.insert(token, (node, handshake));
        Ok(())
    }

    fn take(&mut self, token: u64) -> Option<Handshake> {
        let handshake = self.strangers.remove(&token).or_else(|| Some(self.attempts.remove(&token)?.1))?;
        // Closing would not do it while a forked child holds the socket.
        let _ = epoll::delete(&self.events, &handshake.stream);
        Some(handshake)
    }

    fn accept(&mut self) -> Option<Outcome> {
        self.accept_due = Some(Instant::now());
        for _ in 0..ACCEPTS_PER_STEP {
            if self.strangers.len() > MAX_STRANGERS
                && let Some(outcome) = self.evict_oldest()
            {
                return Some(outcome);
            }
            match self.listener.accept().and_then(|(stream, _)| Handshake::new(stream)) {
                Ok(handshake) => {
                    self.serial += 1;
                    let token = EventData::new_u64(self.serial);
                    if epoll::add(&self.events, &handshake.stream, token, EventFlags::IN).is_ok() {
                        self.strangers.insert(self.serial, handshake);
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

    /// Drops the oldest stranger, unless it has spoken while this process was not looking.
    fn evict_oldest(&mut self) -> Option<Outcome> {
        let token = *self.strangers.first_key_value()?.0;
        let outcome = self.hear_stranger(token);
        self.take(token);
        outcome
    }

    fn hear_stranger(&mut self, token: u64) -> Option<Outcome> {
        let heard = self.strangers.get_mut(&token)?.advance().transpose()?;
        let (stream, hello) = (self.take(token)?.stream, heard.ok()?);
        let node = NodeId(hello.from);
        let purpose = hello.purpose(self.key.as_ref(), None);
        let purpose = purpose.inspect_err(|why| tracing::debug!(why, "declined a fabric connection"));
        let is_late = self.serials.get(&node).is_some_and(|&serial| hello.serial <= serial);
        let own_call_wins = self.node < node && self.dials.get(&node).is_some_and(|dial| dial.blob.is_some());
        self.serial += 1;
        let own = if hello.to == self.node.0 { self.node } else { NodeId(0) };
        let (serial, key) = (self.serial, self.key.clone());
        let reply = move |purpose, blob: &[u8]| {
            Hello::new(purpose, own, node, serial, blob).signed(key.as_ref(), Some(&hello))
        };
        if purpose != Ok(Purpose::Call) || own != self.node || is_late || own_call_wins {
            let _ = socket::send(&stream, &reply(Purpose::Decline, &[]));
            return None;
        }
        self.cancel(node);
        self.remember(node, hello.serial);
        let answer = Box::new(move |blob: &[u8]| reply(Purpose::Accept, blob));
        Some(Outcome::Called(Call { node, blob: hello.blob().to_vec(), stream, answer }))
    }

    fn remember(&mut self, node: NodeId, serial: u64) {
        if self.serials.insert(node, serial).is_none() {
            self.remembered.push_back(node);
        }
        if self.remembered.len() > REMEMBERED_NODES {
            self.remembered.pop_front().map(|oldest| self.serials.remove(&oldest));
        }
    }

    fn hear_attempt(&mut self, token: u64) -> Option<Outcome> {
        let (node, handshake) = self.attempts.get_mut(&token)?;
        let (node, heard) = (*node, handshake.advance().transpose()?);
        let handshake = self.take(token)?;
        let dial = self.dials.get_mut(&node)?;
        let pause =
            match heard.map(|hello| (hello.purpose(self.key.as_ref(), handshake.sent.as_ref()), hello)) {
                Ok((Err(why), _)) => {
                    tracing::warn!(address = %dial.address, why, "cannot use a peer");
                    return self.fail(node, Loss::Unreachable);
                }
                Ok((_, hello)) if hello.from != node.0 => return self.fail(node, Loss::Dead),
                Ok(_) if dial.blob.is_none() => return self.fail(node, Loss::Unreachable),
                Ok((Ok(Purpose::Accept), hello)) => {
                    self.dials.remove(&node);
                    self.remember(node, hello.serial);
                    return Some(Outcome::Connected {
                        node,
                        stream: handshake.stream,
                        blob: hello.blob().to_vec(),
                    });
                }
                // The peer's own call is on its way, unless it dies first.
                Ok(_) => LONG_PAUSE,
                Err(error) => {
                    let hung_up = matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe);
                    let came_late = error.kind() == ErrorKind::HostUnreachable
                        && handshake.started.elapsed() < ADDRESS_SEARCH;
                    if !(hung_up || came_late) || dial.hang_ups == MAX_HANG_UPS {
                        return self.fail_with(node, &error);
                    }
                    // It is not the peer's fault if this process was too slow to speak.
                    dial.hang_ups += u32::from(handshake.started.elapsed() < STRANGER_PATIENCE);
                    RETRY_PAUSE * (1 << dial.hang_ups) / 2
                }
            };
        (dial.token, dial.due) = (None, Some(Instant::now() + pause));
        None
    }

    fn fail_with(&mut self, node: NodeId, error: &io::Error) -> Option<Outcome> {
        let (address, refused) =
            (self.dials.get(&node)?.address, error.kind() == ErrorKind::ConnectionRefused);
        if !refused {
            tracing::warn!(%address, %error, "cannot connect to a peer");
        }
        self.fail(node, if refused { Loss::Dead } else { Loss::Unreachable })
    }

    fn fail(&mut self, node: NodeId, loss: Loss) -> Option<Outcome> {
        self.cancel(node);
        Some(Outcome::Failed { node, loss })
    }

    fn expire(&mut self) -> Option<Outcome> {
        let now = Instant::now();
        let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= now);
        while is_due(self.stranger_due()) {
            if let Some(outcome) = self.evict_oldest() {
                return Some(outcome);
            }
        }
        while let Some((&node, dial)) = self.dials.iter().find(|(_, dial)| is_due(dial.due)) {
            let outcome = match dial.token {
                Some(token) => self.hear_attempt(token).or_else(|| self.fail(node, Loss::Unreachable)),
                None => self.attempt(node).err().and_then(|error| self.fail_with(node, &error)),
            };
            if outcome.is_some() {
                return outcome;
            }
        }
        if is_due(self.accept_due) { self.accept() } else { None }
    }

    fn stranger_due(&self) -> Option<Instant> {
        self.strangers.first_key_value().map(|(_, oldest)| oldest.started + STRANGER_PATIENCE)
    }

    /// Setting the timer also makes it unreadable until it fires.
    fn set_timer(&self) {
        let due = self
            .dials
            .values()
            .map(|dial| dial.due)
            .chain([self.stranger_due(), self.accept_due])
            .flatten()
            .min();
        let left = due.map(|due| due.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1)));
        let it_value = left.unwrap_or_default().try_into().expect("the pauses are short");
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
            .expect("the timer is valid");
    }
}
