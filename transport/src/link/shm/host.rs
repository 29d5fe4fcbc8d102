//! The rank's end.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use outboard_proto::{Access, BufferRef, CompletionStatus, Descriptor, INLINE_BYTES, MemoryKind, PROTOCOL};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::Shutdown;
use zerocopy::IntoBytes;

use super::handshake::{self, Answer, Offer};
use super::layout::Shared;
use super::outbox::{Outbox, WayToAgent};
use super::ring::FIRST_POSITION;
use crate::allocator::{Allocator, SharedFile};
use crate::fork::ForkDetector;
use crate::link::process::{is_ready, peer_credentials};
use crate::link::{AgentContact, Dialing, HostEnd, KeyLifetime, LinkError};
use crate::{AccessGuard, MemoryHandle, Permission, Span};

/// The word on which agents try cross-process copy. It is static because an agent may get to the offer
/// long after its caller has given up.
static PROBE: AtomicU64 = AtomicU64::new(u64::from_le_bytes(*b"outboard"));

pub(in crate::link) struct ShmDialing {
    listener: OwnedFd,
    process_copy: bool,
    /// The end that is dialling again after a handover, if one is.
    renewed: Option<Arc<ShmHost>>,
}

impl ShmDialing {
    pub fn start(process_copy: bool) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
        Self::start_for(process_copy, None)
    }

    fn start_for(
        process_copy: bool,
        renewed: Option<Arc<ShmHost>>,
    ) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
        let offer = Offer {
            protocol: PROTOCOL.into(),
            name: handshake::random()?,
            probe_address: if process_copy { PROBE.as_ptr().expose_provenance() as u64 } else { 0 },
            probe_value: PROBE.load(Relaxed),
        };
        Ok((
            [offer.as_bytes(), handshake::OWN_FILE].concat(),
            Box::new(Self { listener: handshake::listen(offer.name)?, process_copy, renewed }),
        ))
    }
}

impl Dialing for ShmDialing {
    fn finish(self: Box<Self>, answer: &[u8]) -> io::Result<Arc<dyn HostEnd>> {
        let takes_own_file = handshake::has_own_file::<Answer>(answer);
        let answer: Answer = handshake::decode(answer)?;
        if !takes_own_file {
            let message =
                "the agent is older than this library, and cannot map its memory; upgrade the agent";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        let (socket, files) = handshake::receive_files(&self.listener, answer.secret)?;
        let mut files = files.into_iter();
        let mut next = || files.next().ok_or_else(handshake::incompatible);
        let shared = Arc::new(Shared::from_untrusted_file(next()?.as_fd())?);
        Allocator::global().adopt_if_needed(next()?)?;
        let plain_access = match () {
            () if answer.process_copy != 0 => Ok(Access::Copied),
            () if peer_credentials(&socket)?.1 != rustix::process::geteuid().as_raw() => {
                Err("the agent runs as another user")
            }
            () => Err(
                "the agent's cross_process_copy setting, kernel.yama.ptrace_scope or a sandbox forbids cross-process copy",
            ),
        };
        let way = WayToAgent { shared, doorbell: Arc::new(next()?), socket: Arc::new(socket) };
        let connection = Connection {
            shared: way.shared.clone(),
            doorbell: way.doorbell.clone(),
            socket: way.socket.clone(),
            agent: next().ok(),
            tail: AtomicU64::new(FIRST_POSITION),
            severed: AtomicBool::new(false),
            plain_access,
            successor: OnceLock::new(),
        };
        let Some(host) = self.renewed else {
            let first = Arc::new(connection);
            return Ok(Arc::new(ShmHost {
                plain_guard: Arc::new(PlainAccess(Arc::downgrade(&first))),
                first,
                outbox: Outbox::new(answer.quota_bytes, way),
                process_copy: self.process_copy,
                fork: ForkDetector::for_this_process(),
            }));
        };
        let earlier = host.first.latest();
        earlier.shared.table().copy_to(&connection.shared.table());
        host.outbox.renew(way)?;
        earlier.successor.get_or_init(|| Box::new(connection));
        earlier.shared.wake();
        Ok(host)
    }
}

struct ShmHost {
    /// Threads read the completion table without a lock, so a connection is kept even after a handover has replaced it.
    first: Arc<Connection>,
    plain_guard: Arc<PlainAccess>,
    outbox: Outbox,
    /// Whether the agent is asked to try cross-process copy.
    process_copy: bool,
    fork: ForkDetector,
}

/// What the rank has of one agent process.
struct Connection {
    shared: Arc<Shared>,
    /// The position of the next descriptor.
    tail: AtomicU64,
    severed: AtomicBool,
    /// What the agent found when the link was made.
    plain_access: Result<Access, &'static str>,
    doorbell: Arc<OwnedFd>,
    socket: Arc<OwnedFd>,
    /// The agent's pidfd, where the kernel has them.
    agent: Option<OwnedFd>,
    successor: OnceLock<Box<Self>>,
}

impl Connection {
    #[inline]
    fn latest(&self) -> &Self {
        let mut connection = self;
        while let Some(successor) = connection.successor.get() {
            connection = successor;
        }
        connection
    }

    fn plain_access(&self) -> Result<Access, &'static str> {
        match self.plain_access {
            Ok(_) if self.shared.agent().copy_refused.load(Relaxed) != 0 => {
                Err("the kernel has stopped allowing cross-process copy")
            }
            at_first => at_first,
        }
    }

    /// Whether either end has ended the link on purpose.
    #[inline]
    fn is_ended(&self) -> bool {
        self.severed.load(SeqCst) || self.shared.agent().dropped.load(SeqCst) != 0
    }

    fn status(&self) -> io::Result<Result<(), LinkError>> {
        if self.agent.as_ref().map_or(Ok(false), |agent| is_ready(agent.as_fd(), PollFlags::IN))? {
            return Ok(Err(LinkError::Closed));
        }
        let hung_up = is_ready(self.socket.as_fd(), PollFlags::empty())?;
        // Whoever ends the link says so before hanging up. Otherwise it was the kernel that closed the
        // socket, which it does once the agent's last thread has stopped.
        Ok(match (self.is_ended(), hung_up) {
            (true, _) => Err(self.ended()),
            (false, true) => Err(LinkError::Closed),
            (false, false) => Ok(()),
        })
    }

    /// Whether an agent whose socket the kernel has closed has lost its queue pairs too. The kernel closes files one at a
    /// time, and until it gets to those, a peer's adapter can write this rank's buffers. So this waits for the pidfd.
    fn has_no_queue_pairs_left(&self) -> bool {
        const PATIENCE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
        let has_keys = self.shared.agent().pins_memory.load(SeqCst) != 0;
        self.agent.as_ref().filter(|_| has_keys).is_none_or(|agent| {
            rustix::event::poll(&mut [PollFd::new(agent, PollFlags::IN)], Some(&PATIENCE)) == Ok(1)
        })
    }

    #[cold]
    fn ended(&self) -> LinkError {
        LinkError::Broken(match self.severed.load(Relaxed) {
            true => "this rank has ended its link to the agent".into(),
            false => "the agent has ended the link; its log says why".into(),
        })
    }

    /// Ends the link even if a forked child holds the socket too.
    fn hang_up(&self) {
        self.severed.store(true, SeqCst);
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
    }
}

/// The agent's access to plain memory, which lasts until it reports that the kernel refuses it.
struct PlainAccess(Weak<Connection>);

impl AccessGuard for PlainAccess {
    fn is_revoked(&self) -> bool {
        self.0.upgrade().is_some_and(|first| first.latest().plain_access().is_err())
    }
}

impl HostEnd for ShmHost {
    #[allow(unsafe_code)] // The trait's signature.
    unsafe fn register_block(&self, pages: Span, file: Option<&Arc<SharedFile>>) -> io::Result<MemoryHandle> {
        self.outbox.share(pages, file)
    }

    fn plain_access(&self) -> Result<Access, &'static str> {
        self.first.latest().plain_access()
    }

    #[allow(unsafe_code)] // The trait's signature.
    unsafe fn register(
        &self,
        memory: Span,
        permission: Permission,
        _: KeyLifetime,
    ) -> io::Result<Option<MemoryHandle>> {
        let (address, bytes) = (memory.start().expose_provenance() as u64, memory.len() as u64);
        let name = BufferRef { address, bytes, key: 0, kind: MemoryKind::Process as u32 };
        let handle = |access| {
            MemoryHandle::registered(name, memory, access, permission).guarded_by(self.plain_guard.clone())
        };
        Ok(self.plain_access().ok().map(handle))
    }

    fn post(&self, descriptor: &Descriptor) -> Result<(), LinkError> {
        let connection = self.first.latest();
        if connection.is_ended() {
            return Err(connection.ended());
        }
        connection.shared.ring().push(&connection.tail, descriptor);
        if connection.shared.agent().armed.take()
            && rustix::io::write(&connection.doorbell, 1u64.as_bytes()).is_err()
        {
            // The agent may act on the descriptor all the same, so the request counts as posted and keeps its buffers.
            connection.hang_up();
        }
        Ok(())
    }

    fn is_complete(&self, slot: u16, generation: u32) -> bool {
        self.first.latest().shared.table().is_complete(slot, generation)
    }

    fn completion<'a>(
        &self,
        slot: u16,
        generation: u32,
        body: &'a mut [u8; INLINE_BYTES],
    ) -> Option<(CompletionStatus, &'a [u8])> {
        self.first.latest().shared.table().read(slot, generation, body)
    }

    fn sleep(&self, done: &dyn Fn() -> bool, timeout: Duration) {
        self.first.latest().shared.sleep(done, timeout);
    }

    fn check(&self) -> Result<(), LinkError> {
        let status = self.first.latest().status();
        status.map_err(|error| LinkError::Broken(format!("cannot watch the agent: {error}")))?
    }

    fn agent_socket(&self) -> Option<OwnedFd> {
        self.first.latest().socket.try_clone().ok()
    }

    fn redial(self: Arc<Self>, _: AgentContact) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
        self.first.latest().shared.table().clear_notice();
        ShmDialing::start_for(self.process_copy, Some(self))
    }

    fn disconnect(&self) -> bool {
        if self.fork.is_forked_child() {
            return false;
        }
        let (connection, dead) = (self.first.latest(), matches!(self.check(), Err(LinkError::Closed)));
        // A dead agent's link is left as it is, so that it goes on being reported as dead.
        if !dead {
            connection.hang_up();
        }
        connection.shared.wake();
        dead && connection.has_no_queue_pairs_left()
    }
}

impl Drop for ShmHost {
    fn drop(&mut self) {
        if !self.fork.is_forked_child() {
            self.first.latest().hang_up();
        }
    }
}
