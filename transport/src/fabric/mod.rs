//! Fabrics: how agents reach each other.
//!
//! A fabric carries two things. A *message* is a header and up to `MESSAGE_BYTES` of payload, and is copied. A *put* is
//! a bulk transfer from a buffer of the sender into a buffer that the receiver has set aside, as in MPI's rendezvous
//! protocol:
//!
//! 1. The receiver's driver posts a receive with [`Fabric::post_receive`], which returns a [`RemoteDescriptor`].
//! 2. That driver sends the descriptor to the sender in a clear-to-send message (`FrameKind::ClearToSend`).
//! 3. The sender's driver copies the descriptor into a header, and calls [`Fabric::put`].
//! 4. The sender gets [`Event::Sent`] once it may reuse its buffer, which does not prove that the data has arrived.
//!    The receiver gets [`Event::PutReceived`] once its buffer holds all the data.
//!
//! Each side names its half of the transfer with an id of its own, a *work-request id*. A transfer can also end early,
//! by [`Fabric::cancel`] or with its connection ([`Event::Lost`]).
//!
//! The modules `tcp` and `verbs` each implement the trait in `backend`, and their headers say how a put travels. They
//! share the rest: `setup` makes the TCP stream with which every connection starts, `connections` is the connection
//! state machine, and `transfers` tracks the open transfers.

mod backend;
mod connections;
mod direct;
mod peer_table;
mod setup;
mod sys;
mod tcp;
mod transfers;
#[cfg(feature = "verbs")]
mod verbs;

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use outboard_proto::{AgentId, Header, RemoteDescriptor};

use self::backend::Backend;
use self::connections::Connections;
pub use self::direct::{DirectPath, TeamRoute};
use self::peer_table::ConnectionState;
pub use self::setup::FabricKey;
use self::setup::Setup;
use self::sys::{ReceiveBuffer, SendBuffer};
use crate::direct::DirectConfig;
use crate::link::LinkConfig;
use crate::verbs::RdmaConfig;
use crate::{KeyedRange, Mapping, MemoryHandle, Span};
use outboard_proto::WorkRequestId;

/// One fabric of one driver.
#[derive(Clone, Debug)]
pub struct FabricConfig {
    /// The name by which a team picks it.
    pub name: String,
    /// Where peers connect. Port 0 takes any free one.
    pub listen: SocketAddr,
    /// What carries the data.
    pub kind: FabricKind,
    /// The secret that a peer must prove it knows before it may connect.
    pub key: Option<FabricKey>,
}

/// What carries a fabric's data.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum FabricKind {
    /// TCP over IPv4 or IPv6.
    Tcp,
    /// RoCE or InfiniBand. It needs the `verbs` feature.
    Verbs(RdmaConfig),
}

impl FabricKind {
    /// The name in configs, offers and reports.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Verbs(_) => "verbs",
        }
    }
}

/// Opens a fabric for `agent`, whose chunks are staged in `pool`.
pub fn open(config: &FabricConfig, agent: AgentId, pool: &Arc<Mapping>) -> io::Result<Box<dyn Fabric>> {
    open_with(config, agent, pool, None)
}

/// Like [`open`]. With `direct`, a `verbs` fabric has a direct path for the ranks on those host links, and three threads.
#[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
pub fn open_with(
    config: &FabricConfig,
    agent: AgentId,
    pool: &Arc<Mapping>,
    direct: Option<(DirectConfig, &[LinkConfig])>,
) -> io::Result<Box<dyn Fabric>> {
    let setup = Setup::listen(config, agent)?;
    match &config.kind {
        FabricKind::Tcp => Ok(Box::new(Connections::new(tcp::TcpBackend::open(&setup, pool)?, setup))),
        #[cfg(feature = "verbs")]
        FabricKind::Verbs(port) => {
            Ok(Box::new(Connections::new(verbs::VerbsBackend::open(port, &setup, pool, direct)?, setup)))
        }
        #[cfg(not(feature = "verbs"))]
        FabricKind::Verbs(_) => Err(crate::verbs::not_built()),
    }
}

/// A fabric's own small number for another agent. Numbers are dense, and reused after [`Fabric::release`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(pub u32);

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The peer's kernel refuses to connect, or another agent answers: the process is gone.
    Dead,
    /// It timed out, broke or was closed. The process may live.
    Unreachable,
}

/// Something that happened on a fabric.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A message arrived. Nothing in the header has been checked but its length.
    Message {
        /// The sender.
        peer: EndpointId,
        /// What it sent.
        header: Header,
        /// Where its `header.payload_bytes()` of payload start in [`Inbox::bytes`].
        at: usize,
    },
    /// A put from `peer` has filled the buffer of the posted receive whose id is `header.remote.work_id`.
    PutReceived {
        /// The sender.
        peer: EndpointId,
        /// The header of the put.
        header: Header,
    },
    /// The source of the put with this id is no longer needed.
    Sent {
        /// As given to [`Fabric::put`].
        work_id: WorkRequestId,
    },
    /// The [`DirectPath::copy`] with this id has finished, or has been ended by a fence.
    Copied {
        /// As given to that call.
        work_id: WorkRequestId,
    },
    /// The queue pairs that a team had when it was [fenced](DirectPath::fence) are gone.
    Fenced {
        /// The team's id.
        team: u64,
    },
    /// One of a team's own queue pairs has failed. Its transfers never end, so the team must fail.
    DirectPathBroken {
        /// The team's id.
        team: u64,
        /// The other end, or `None` for the loopback.
        peer: Option<EndpointId>,
    },
    /// The peer has answered a [`Fabric::check`].
    CheckAnswered {
        /// The other end.
        peer: EndpointId,
    },
    /// The connection ended, or could not be made. What was queued for the peer is dropped, and every transfer with
    /// the peer is over: the fabric no longer touches its buffer, and no event will name its id. A later send makes
    /// a new connection. The teams that have a [`DirectPath`] to the peer must still be fenced.
    Lost {
        /// The other end.
        peer: EndpointId,
        /// Whether the peer is known to be dead.
        loss: Loss,
    },
}

/// What one [`Fabric::poll`] found. The driver clears and reuses it, so it soon stops allocating.
#[derive(Debug, Default)]
pub struct Inbox {
    /// The messages of each peer are in the order in which it sent them. A put may complete after messages and puts
    /// that were sent later: over TCP, a zero-copy put does.
    pub events: Vec<Event>,
    /// The payloads of the messages.
    pub bytes: Vec<u8>,
    /// Whether a part of a put has arrived. That is progress, although it has no event.
    pub has_progress: bool,
}

/// Reliable connections to other agents. Each peer has one, which is opened on first use. Whatever arrives is always
/// read, so one team's traffic cannot hold up another's.
///
/// No method blocks. A failure is reported as [`Event::Lost`]. The driver chooses the work-request ids, each of
/// which names one open `post_receive` or `put`.
pub trait Fabric: Send {
    /// Where peers connect.
    fn address(&self) -> SocketAddr;

    /// This fabric's handle for the pool. If it has a wire key, `post_receive` and `put` take only ranges with that key,
    /// or with direct keys. Otherwise they take any memory of this process.
    fn pool(&self) -> &MemoryHandle;

    /// Moves the slow steps of making a connection, if this fabric has any, to a thread of their own.
    fn connect_on_own_thread(&mut self) -> io::Result<()>;

    /// The direct path, if the fabric has one.
    fn direct(&mut self) -> Option<&mut dyn DirectPath>;

    /// The number for `agent`, which listens at `address`. It does not connect.
    fn peer(&mut self, agent: AgentId, address: SocketAddr) -> EndpointId;

    /// Says that no team uses `peer` any more. An open connection is kept for a later team, and the number is
    /// released once that connection has ended.
    fn release(&mut self, peer: EndpointId);

    /// Whether there is a connection with `peer`, or one is being made, or its loss is yet to be reported.
    fn has_connection(&self, peer: EndpointId) -> bool;

    /// Queues a message. `payload` is `header.payload_bytes()` long, at most `MESSAGE_BYTES`, and is copied.
    fn send(&mut self, peer: EndpointId, header: &Header, payload: &[u8]);

    /// Posts `into` as the buffer for one put of exactly its length from `peer`. Returns the remote descriptor that
    /// `peer` needs for the put.
    ///
    /// # Safety
    /// `into` must stay writable until [`Event::PutReceived`], a successful `cancel`, or the loss of `peer`.
    /// In the last two cases, a team that has a [`DirectPath`] must keep it until the team has been fenced.
    #[allow(unsafe_code)]
    unsafe fn post_receive(
        &mut self,
        peer: EndpointId,
        work_id: WorkRequestId,
        into: KeyedRange,
    ) -> RemoteDescriptor;

    /// Queues a put of `from` to `header.remote`. The header's kind is `Put`.
    ///
    /// # Safety
    /// `from` must stay readable until [`Event::Sent`], a successful `cancel`, or the loss of `peer`.
    /// In the last two cases, a team that has a [`DirectPath`] must keep it until the team has been fenced.
    #[allow(unsafe_code)]
    unsafe fn put(&mut self, peer: EndpointId, work_id: WorkRequestId, header: &Header, from: KeyedRange);

    /// Cancels a transfer if the fabric can, and returns whether it did. If so, the fabric no longer touches the
    /// buffer, and no event will name the id. The peer is not told. A cancelled put either completes there with the
    /// right data, or not at all.
    ///
    /// TCP can always cancel. With RDMA the peer writes the buffer of a `post_receive` directly, so that can be
    /// cancelled only if `peer_is_done`, which means that the peer has said that it will not put. A `put` that the
    /// adapter already has cannot be cancelled, and ends with its event.
    fn cancel(&mut self, work_id: WorkRequestId, peer_is_done: bool) -> bool;

    /// Hands what is queued to the kernel or the adapter, as far as it takes it.
    fn flush(&mut self);

    /// Moves what can move, does a bounded amount of work, and appends what happened to `inbox`.
    fn poll(&mut self, inbox: &mut Inbox);

    /// Whether everything queued has reached the peers' machines, so that this process may exit.
    fn is_drained(&mut self) -> bool;

    /// Asks on a new TCP stream whether `peer` answers, without disturbing its connection. After an outage this succeeds
    /// at once, while the connection still waits to retransmit. A dial that has not got through starts again instead.
    fn check(&mut self, peer: EndpointId);

    /// Closes the connection to `peer`. The next poll reports it lost as unreachable.
    fn disconnect(&mut self, peer: EndpointId);

    /// Prepares for the driver to sleep on [`fd`](Self::fd). False if a poll is due at once.
    fn arm(&mut self) -> bool;

    /// Says that [`fd`](Self::fd) was readable, for a fabric whose polls do not otherwise ask the kernel.
    fn on_readable(&mut self) {}

    /// Readable when a poll is due after [`arm`](Self::arm), timers included. The same for the fabric's life.
    fn fd(&self) -> BorrowedFd<'_>;
}

impl<B: Backend> Connections<B> {
    /// The addresses of `range`. Panics if the backend needs a key for them and has none.
    #[inline]
    fn span_on_wire(&self, range: KeyedRange) -> Span {
        let needed = self.backend.pool().wire_key();
        assert!(
            range.direct_keys.is_none() && (needed.is_none() || range.wire_key == needed),
            "the range is not registered with this fabric"
        );
        range.span
    }
}

impl<B: Backend> Fabric for Connections<B> {
    fn address(&self) -> SocketAddr {
        self.setup.address()
    }

    fn pool(&self) -> &MemoryHandle {
        self.backend.pool()
    }

    fn connect_on_own_thread(&mut self) -> io::Result<()> {
        if B::BUILDS_SLOWLY { self.start_builder() } else { Ok(()) }
    }

    fn direct(&mut self) -> Option<&mut dyn DirectPath> {
        B::direct(self)
    }

    fn peer(&mut self, agent: AgentId, address: SocketAddr) -> EndpointId {
        self.peers.acquire(agent, address)
    }

    fn release(&mut self, peer: EndpointId) {
        self.peers.release(peer);
    }

    fn has_connection(&self, peer: EndpointId) -> bool {
        !matches!(self.peers[peer].state, ConnectionState::Idle)
    }

    fn send(&mut self, peer: EndpointId, header: &Header, payload: &[u8]) {
        self.send_message(peer, header, payload);
    }

    #[allow(unsafe_code)]
    unsafe fn post_receive(
        &mut self,
        peer: EndpointId,
        work_id: WorkRequestId,
        into: KeyedRange,
    ) -> RemoteDescriptor {
        if let Some(descriptor) = B::direct_descriptor(work_id, into) {
            // SAFETY: the caller keeps `into` for the adapter, and a backend with direct keys never touches it itself.
            self.transfers.open_receive(descriptor, peer, unsafe { ReceiveBuffer::new(into.span) });
            return descriptor;
        }
        let into = self.span_on_wire(into);
        // SAFETY: the caller keeps `into` writable until the transfer ends. The transfer table drops the buffer then.
        self.post_receive(peer, work_id, unsafe { ReceiveBuffer::new(into) })
    }

    #[allow(unsafe_code)]
    unsafe fn put(&mut self, peer: EndpointId, work_id: WorkRequestId, header: &Header, from: KeyedRange) {
        if self.backend.put_direct(peer, work_id, header, from) {
            return;
        }
        let from = self.span_on_wire(from);
        // SAFETY: the caller keeps `from` readable until the transfer ends. The transfer table drops the buffer then.
        self.start_put(peer, work_id, header, unsafe { SendBuffer::new(from) });
    }

    fn cancel(&mut self, work_id: WorkRequestId, peer_is_done: bool) -> bool {
        self.cancel_transfer(work_id, peer_is_done)
    }

    fn flush(&mut self) {
        self.flush_all();
    }

    fn poll(&mut self, inbox: &mut Inbox) {
        self.progress(inbox);
    }

    fn is_drained(&mut self) -> bool {
        self.flush_all();
        let is_drained = self.peers.iter().all(|(_, peer)| peer.is_drained());
        if !is_drained {
            B::request_acknowledgements(self);
        }
        is_drained
    }

    fn check(&mut self, peer: EndpointId) {
        let peer = &self.peers[peer];
        if let (ConnectionState::Connecting(_) | ConnectionState::Open(..), Some(address)) =
            (&peer.state, peer.address)
        {
            self.setup.check(peer.agent, address);
        }
    }

    fn disconnect(&mut self, peer: EndpointId) {
        self.close(peer);
    }

    fn arm(&mut self) -> bool {
        self.flush_all();
        B::arm(self) && !self.has_unreported()
    }

    fn on_readable(&mut self) {
        self.backend.on_readable();
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.backend.fd()
    }
}
