//! The rank's end of the `rdma` link.
//!
//! A word in the completion table does not prove that the results have arrived. With `PCI_WR_ORDERING=1` in the
//! adapter's firmware, every write may overtake earlier ones, and only a work completion promises that they are
//! visible. So the word only says when to poll the completion queue, and a request has ended once the work completion of
//! its WRITE with immediate has been polled.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::time::{Duration, Instant};
use std::{io, thread};

use outboard_proto::Access::Device;
use outboard_proto::{
    BufferRef, Completion, CompletionStatus, Descriptor, HandoverNotice, INLINE_BYTES, MemoryKind,
    REQUEST_SLOTS,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromBytes, IntoBytes};

use super::{AnswerExtension, GOODBYE_BYTES, MAX_MTU_BYTES, OfferExtension, RdmaOffer, UNWATCHED_RETRY_MS};
use super::{decode, hang_up, has_hung_up};
use crate::backoff::{Backoff, SleepRange};
use crate::link::table::{DeviceTable, TABLE_BYTES, Table};
use crate::link::word::{ENTRY_BYTES, entries};
use crate::link::{AgentContact, Dialing, HostEnd, KeyLifetime, LinkError};
use crate::verbs::raw::{Access, Adapter, Buffer, CompletionQueue, Done, ProtectionDomain, SendOperation};
use crate::verbs::raw::{QueueCapacity, QueuePair, Registration};
use crate::verbs::send_queue::{SIGNAL_EVERY, SendQueue, Signal};
use crate::verbs::{Endpoint, MTU_REMEDY, RdmaConfig};
use crate::{MemoryHandle, Permission, Span};

/// Testing a request may never poll the completion queue, so posting does, once in this many posts.
const POLL_EVERY: u32 = 32;

/// Each completion that the agent writes consumes a receive. There are enough for all request slots, because the host
/// may not call the library for a long time.
const CAPACITY: QueueCapacity =
    QueueCapacity { sends: 8 * SIGNAL_EVERY, receives: REQUEST_SLOTS as u32 + 2 * POLL_EVERY };

/// How long closing the link waits for its goodbye message. If that is lost, the socket's closing or the agent's
/// keepalive reports the end instead.
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(50);

/// The sleeps of a wait for the adapter, which takes microseconds unless the path is down.
const POLLING_SLEEPS: SleepRange = SleepRange::new(Duration::from_micros(20), Duration::from_millis(10), 8);

pub(in crate::link) fn dial(
    config: &RdmaConfig,
    agent: AgentContact,
) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
    let gid = endpoint_in(&agent).as_ref().and_then(Endpoint::gid);
    let domain = ProtectionDomain::new(Adapter::open(config, None, gid, "the rdma link")?)?;
    let state = RdmaHostState {
        send_queue: Err(not_connected()),
        outgoing: Buffer::new(&domain, REQUEST_SLOTS * ENTRY_BYTES, Access::LocalWrite)?,
        posts_since_poll: 0,
        has_watcher: false,
    };
    let host = RdmaHostEnd {
        state: Mutex::new(state),
        watcher_woke: Condvar::new(),
        table: Buffer::new(&domain, TABLE_BYTES, Access::RemoteWriteInOrder)?,
        confirmed: OnceLock::new(),
        socket: Mutex::new(None),
        completions: CompletionQueue::new(&domain.adapter, CAPACITY.completions())?,
        domain,
    };
    Arc::new(host).redial(agent)
}

fn endpoint_in(agent: &AgentContact) -> Option<Endpoint> {
    Endpoint::read_from_prefix(&agent.hint).ok().map(|(endpoint, _)| endpoint)
}

fn not_connected() -> LinkError {
    LinkError::Broken("the link has not been finished".into())
}

struct RdmaDialing {
    host: Arc<RdmaHostEnd>,
    pair: QueuePair,
    socket: Option<OwnedFd>,
}

struct RdmaHostEnd {
    state: Mutex<RdmaHostState>,
    watcher_woke: Condvar,
    table: Buffer,
    /// For each slot, the word that its last polled work completion vouches for. It is not set if the agent is of the
    /// first release, whose work completions do not name their slots.
    confirmed: OnceLock<Box<[AtomicU64]>>,
    /// The control socket, which the agent closes when it exits or ends the link.
    socket: Mutex<Option<OwnedFd>>,
    completions: Arc<CompletionQueue>,
    domain: Arc<ProtectionDomain>,
}

struct RdmaHostState {
    /// Once this is an error the queue pair has been destroyed, and the agent can no longer reach this process.
    send_queue: Result<SendQueue, LinkError>,
    /// A copy of each open request's descriptor, from which the adapter sends it.
    outgoing: Buffer,
    posts_since_poll: u32,
    /// Whether a thread sleeps on the completion channel. Other sleepers wait on `watcher_woke`.
    has_watcher: bool,
}

impl RdmaHostState {
    /// Works on the queue pair, and ends the link if that fails.
    fn with_send_queue<T>(
        &mut self,
        work: impl FnOnce(&mut SendQueue) -> io::Result<T>,
    ) -> Result<T, LinkError> {
        let send_queue = self.send_queue.as_mut().map_err(|error| error.clone())?;
        work(send_queue).map_err(|error| {
            let error = LinkError::Broken(format!("the RDMA connection to the agent is lost: {error}"));
            self.send_queue = Err(error.clone());
            error
        })
    }
}

impl RdmaHostEnd {
    fn state(&self) -> MutexGuard<'_, RdmaHostState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn socket(&self) -> MutexGuard<'_, Option<OwnedFd>> {
        self.socket.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Handles every work completion, posts the consumed receives again, and flushes the send queue.
    fn poll_completions(&self, send_queue: &mut SendQueue) -> io::Result<()> {
        let (mut received, mut failure) = (0, None);
        while self.completions.poll(|completion| match completion.result {
            Ok(Done::Sent { id }) => drop(send_queue.on_completion(id)),
            Ok(Done::Received { immediate, .. }) => {
                self.confirm(immediate as usize % REQUEST_SLOTS);
                received += 1;
            }
            Err(first) => drop(failure.get_or_insert(first)),
        })? {}
        if let Some(failure) = failure {
            return Err(match failure.is_retry_exceeded() {
                true => io::Error::new(
                    io::ErrorKind::TimedOut,
                    format!("{failure}; it has exited, or the network is down"),
                ),
                false => io::Error::other(failure.to_string()),
            });
        }
        send_queue.pair.post_empty_receives(received)?;
        send_queue.flush()
    }

    #[inline]
    fn confirm(&self, slot: usize) {
        if let Some(confirmed) = self.confirmed.get() {
            // Release: a thread that sees the copy also sees what the work completion has made visible to this one.
            confirmed[slot]
                .store(entries(self.table.mapping(), REQUEST_SLOTS)[slot].word.load(Relaxed), Release);
        }
    }

    /// Whether the work completion of a request has come, given that its word has.
    fn is_confirmed(&self, slot: u16, generation: u32) -> bool {
        let Some(confirmed) = self.confirmed.get() else { return true };
        let is_confirmed =
            || Completion::read_word(confirmed[usize::from(slot)].load(Acquire), generation).is_some();
        if !is_confirmed() && !self.domain.adapter.is_inherited() {
            let mut state = match self.state.try_lock() {
                Ok(state) => state,
                Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
                // Another thread polls or soon lets go, or this one has just polled in `sleep`.
                Err(TryLockError::WouldBlock) => return false,
            };
            // A failure ends the link, which `check` reports.
            let _ = state.with_send_queue(|send_queue| self.poll_completions(send_queue));
        }
        is_confirmed()
    }

    /// Polls as [`poll_completions`](Self::poll_completions) does, and then fails if the agent had closed the socket.
    fn poll_unless_closed(&self, send_queue: &mut SendQueue) -> io::Result<()> {
        let is_closed = has_hung_up(self.socket().as_ref());
        self.poll_completions(send_queue)?;
        match is_closed {
            true => Err(io::Error::other("it has exited, or has ended the link and its log says why")),
            false => Ok(()),
        }
    }

    /// Sends a packet of the path's full size each way. A hop with too small an MTU passes all others, and would
    /// otherwise show only in the first large collective. Only the agent's adapter takes part.
    fn exchange_full_hello(
        &self,
        send_queue: &mut SendQueue,
        packet: Span,
        agent: &AnswerExtension,
    ) -> io::Result<()> {
        let both_ways = [
            (SendOperation::Write(agent.hello_sink), "to"),
            (SendOperation::Read(agent.hello_source), "from"),
        ];
        for (operation, way) in both_ways {
            send_queue.push(operation, packet, Signal::Required);
            self.poll_until(send_queue, SendQueue::is_idle).map_err(|error| match error.kind() {
                io::ErrorKind::TimedOut => io::Error::other(format!(
                    "small packets pass, but those of {} bytes {way} the agent do not; {MTU_REMEDY}",
                    packet.len()
                )),
                _ => error,
            })?;
        }
        Ok(())
    }

    /// Polls until `done`. The adapter's timeout bounds the wait.
    fn poll_until(&self, send_queue: &mut SendQueue, done: impl Fn(&SendQueue) -> bool) -> io::Result<()> {
        self.poll_completions(send_queue)?;
        let mut backoff = Backoff::default();
        while !done(send_queue) {
            thread::sleep(backoff.next_sleep(POLLING_SLEEPS));
            self.poll_unless_closed(send_queue)?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Registration::new`].
    #[allow(unsafe_code)]
    unsafe fn pin(
        &self,
        memory: Span,
        permission: Permission,
        lifetime: KeyLifetime,
    ) -> io::Result<MemoryHandle> {
        let mut name =
            BufferRef { bytes: memory.len() as u64, kind: MemoryKind::Rdma as u32, ..Default::default() };
        if memory.is_empty() {
            return Ok(MemoryHandle::registered(name, memory, Device, permission));
        }
        let access = match (permission, lifetime) {
            (Permission::Read, KeyLifetime::OneCall) => Access::RemoteReadOnce,
            (Permission::Read, KeyLifetime::ManyCalls) => Access::RemoteRead,
            (Permission::ReadWrite, KeyLifetime::OneCall) => Access::RemoteReadWriteOnce,
            (Permission::ReadWrite, KeyLifetime::ManyCalls) => Access::RemoteReadWrite,
        };
        // SAFETY: passed on to the caller.
        let registration = unsafe { Registration::new(&self.domain, memory, access) }?;
        (name.address, name.key) = (registration.remote().address, registration.remote().key);
        Ok(MemoryHandle::registered(name, memory, Device, permission).guarded_by(Arc::new(registration)))
    }
}

impl Dialing for RdmaDialing {
    fn finish(self: Box<Self>, answer: &[u8]) -> io::Result<Arc<dyn HostEnd>> {
        let Self { host, pair, socket } = *self;
        let (agent, extension) = decode::<Endpoint, AnswerExtension>(answer)?;
        // An agent of the first release closes the socket whenever it needs the room.
        if extension.is_some() {
            host.confirmed.get_or_init(|| (0..REQUEST_SLOTS).map(|_| AtomicU64::new(0)).collect());
            *host.socket() = socket;
        }
        let retry_ms = extension.as_ref().map_or(UNWATCHED_RETRY_MS, |extension| extension.retry_ms);
        let mut state = host.state();
        state.send_queue = Ok(SendQueue::new(pair));
        let packet = state.outgoing.span(0, MAX_MTU_BYTES);
        let connected = state.with_send_queue(|send_queue| {
            let mtu_bytes = send_queue.pair.connect(&agent, retry_ms)?;
            // The agent's adapter acknowledges it, which proves the path in both directions.
            send_queue.push_empty(SendOperation::Send);
            host.poll_until(send_queue, SendQueue::is_idle)?;
            let packet = packet.get(0, mtu_bytes.into()).expect("no MTU is larger");
            extension.map_or(Ok(()), |agent| host.exchange_full_hello(send_queue, packet, &agent))
        });
        drop(state);
        connected.map_err(io::Error::other)?;
        Ok(host)
    }
}

impl HostEnd for RdmaHostEnd {
    fn plain_access(&self) -> Result<outboard_proto::Access, &'static str> {
        Ok(Device)
    }

    #[allow(unsafe_code)]
    unsafe fn register(
        &self,
        memory: Span,
        permission: Permission,
        lifetime: KeyLifetime,
    ) -> io::Result<Option<MemoryHandle>> {
        // SAFETY: the caller's promise.
        unsafe { self.pin(memory, permission, lifetime) }.map(Some)
    }

    fn post(&self, descriptor: &Descriptor) -> Result<(), LinkError> {
        let mut state = self.state();
        let (at, bytes) =
            (usize::from(descriptor.head.slot) % REQUEST_SLOTS * ENTRY_BYTES, descriptor.used());
        state.outgoing.write(at, bytes);
        let local = state.outgoing.span(at, bytes.len());
        state.posts_since_poll = (state.posts_since_poll + 1) % POLL_EVERY;
        let is_due = state.posts_since_poll == 0;
        state.with_send_queue(|send_queue| {
            // The slot's entry is not overwritten until its request has ended.
            send_queue.push(SendOperation::Send, local, Signal::Optional);
            send_queue.flush()?;
            // Room in the send queue depends only on the agent's adapter, so this does not wait for the agent itself.
            if is_due || send_queue.has_waiting() {
                self.poll_until(send_queue, |send_queue| !send_queue.has_waiting())?;
            }
            Ok(())
        })
    }

    #[inline]
    fn is_complete(&self, slot: u16, generation: u32) -> bool {
        DeviceTable(self.table.mapping()).is_complete(slot, generation) && self.is_confirmed(slot, generation)
    }

    fn completion<'a>(
        &self,
        slot: u16,
        generation: u32,
        body: &'a mut [u8; INLINE_BYTES],
    ) -> Option<(CompletionStatus, &'a [u8])> {
        self.is_complete(slot, generation).then_some(())?;
        DeviceTable(self.table.mapping()).read(slot, generation, body)
    }

    fn sleep(&self, done: &dyn Fn() -> bool, timeout: Duration) {
        // One thread, the watcher, sleeps on the completion channel, and wakes the others. Arming the channel and
        // calling `done` both happen under the lock. So a completion that comes after any thread's call of `done` wakes
        // the watcher, and the watcher cannot notify before that thread is waiting.
        let mut state = self.state();
        if state.has_watcher {
            if !done() {
                drop(self.watcher_woke.wait_timeout(state, timeout));
            }
            return;
        }
        if state
            .with_send_queue(|send_queue| {
                self.completions.arm(true).and_then(|()| self.poll_completions(send_queue))
            })
            .is_err()
            || done()
        {
            return;
        }
        state.has_watcher = true;
        drop(state);
        let mut channel = [PollFd::from_borrowed_fd(self.completions.fd(), PollFlags::IN)];
        if poll(&mut channel, Timespec::try_from(timeout).ok().as_ref()) == Ok(1) {
            self.completions.take_event();
        }
        self.state().has_watcher = false;
        self.watcher_woke.notify_all();
    }

    /// Each call sends a keepalive. If the agent stays silent, that fails, and a later call reports it.
    fn check(&self) -> Result<(), LinkError> {
        self.state().with_send_queue(|send_queue| {
            self.domain.adapter.read_events()?;
            self.poll_unless_closed(send_queue)?;
            send_queue.send_keepalive()
        })
    }

    /// The keys belong to the protection domain, so a new queue pair is all that it takes.
    fn agent_socket(&self) -> Option<OwnedFd> {
        self.socket().as_ref()?.try_clone().ok()
    }

    fn redial(self: Arc<Self>, agent: AgentContact) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
        let mut state = self.state();
        state.send_queue = Err(not_connected());
        // The notice came last, so only the old queue pair's failures are left.
        while self.completions.poll(drop)? {}
        Table::at_start_of(self.table.mapping()).clear_notice();
        self.confirm(HandoverNotice::SLOT.into());
        let (buffers, hint) = ([&state.outgoing], endpoint_in(&agent));
        let mut pair = QueuePair::new(&self.domain, &self.completions, CAPACITY, &buffers, 0, hint.as_ref())?;
        drop(state);
        pair.post_empty_receives(CAPACITY.receives)?;
        let offer = RdmaOffer { endpoint: pair.endpoint, table: self.table.remote() };
        let extension = OfferExtension { keeps_socket: agent.socket.is_some().into() };
        let dialing = RdmaDialing { host: self, pair, socket: agent.socket };
        Ok(([offer.as_bytes(), extension.as_bytes()].concat(), Box::new(dialing)))
    }

    fn disconnect(&self) -> bool {
        if self.domain.adapter.is_inherited() {
            return true;
        }
        let mut state = self.state();
        let (goodbye, start) = (state.outgoing.span(0, GOODBYE_BYTES), Instant::now());
        let sent = state.with_send_queue(|send_queue| {
            // Only the length of the message matters.
            send_queue.push(SendOperation::Send, goodbye, Signal::Required);
            self.poll_until(send_queue, |send_queue| {
                send_queue.is_idle() || start.elapsed() > GOODBYE_TIMEOUT
            })
        });
        if sent.is_ok() {
            state.send_queue = Err(LinkError::Broken("this process has closed its link to the agent".into()));
        }
        hang_up(self.socket().as_ref());
        true
    }
}

impl Drop for RdmaHostEnd {
    fn drop(&mut self) {
        self.disconnect();
    }
}
