//! Fabrics: how agents reach each other.
//!
//! A fabric carries two things. A *message* is a header and up to `MESSAGE_BYTES` of payload, and is copied. A *put* is
//! a bulk transfer from a buffer of the sender into a buffer that the receiver has set aside, as in MPI's rendezvous
//! protocol:
//!
//! 1. The receiver's driver posts a receive with [`Fabric::expect`], which returns a remote descriptor ([`Landing`]).
//! 2. That driver sends the descriptor to the sender in a clear-to-send message (`Kind::Grant`).
//! 3. The sender's driver copies the descriptor into a header, and calls [`Fabric::put`].
//! 4. The sender gets [`Event::Sent`] once it may reuse its buffer, which does not prove that the data has arrived.
//!    The receiver gets [`Event::Landed`] once its buffer holds all the data.
//!
//! Each side names its half of the transfer with an id of its own, the *ticket*. A transfer can also end early, by
//! [`Fabric::withdraw`] or with its connection ([`Event::Lost`]).
//!
//! The modules `tcp` and `verbs` each implement the trait in `backend`, and their headers say how a put travels. They
//! share the rest: `setup` makes the TCP stream with which every connection starts, `connections` is the connection
//! state machine, and `transfers` tracks the open transfers.

mod backend;
mod connections;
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

use outboard_proto::{Header, Landing, NodeId};

use self::backend::Backend;
use self::connections::Connections;
use self::peer_table::ConnectionState;
pub use self::setup::FabricKey;
use self::setup::Setup;
use self::sys::{ReceiveBuffer, SendBuffer};
use crate::transfer_id::TransferId;
use crate::verbs::RdmaConfig;
use crate::{Mapping, Span};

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

/// Opens a fabric for `node`, whose chunks are staged in `pool`.
pub fn open(config: &FabricConfig, node: NodeId, pool: &Arc<Mapping>) -> io::Result<Box<dyn Fabric>> {
    let setup = Setup::listen(config, node)?;
    match &config.kind {
        FabricKind::Tcp => Ok(Box::new(Connections::new(tcp::TcpBackend::open(&setup, pool.span())?, setup))),
        #[cfg(feature = "verbs")]
        FabricKind::Verbs(port) => {
            Ok(Box::new(Connections::new(verbs::VerbsBackend::open(port, &setup, pool)?, setup)))
        }
        #[cfg(not(feature = "verbs"))]
        FabricKind::Verbs(_) => Err(crate::verbs::not_built()),
    }
}

/// A fabric's own small number for another node. Numbers are dense, and reused after [`Fabric::forget`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub u32);

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The peer's kernel refuses to connect, or another node answers: the process is gone.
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
        peer: PeerId,
        /// What it sent.
        header: Header,
        /// Where its `header.payload_bytes()` of payload start in [`Inbox::bytes`].
        at: usize,
    },
    /// A put from `peer` has filled the buffer that [`Fabric::expect`] posted with the ticket `header.landing.ticket`.
    Landed {
        /// The sender.
        peer: PeerId,
        /// The header of the put.
        header: Header,
    },
    /// The source of the put with this ticket is no longer needed.
    Sent {
        /// As given to [`Fabric::put`].
        ticket: u32,
    },
    /// The connection ended, or could not be made. What was queued for the peer is dropped, and every transfer with
    /// the peer is over: the fabric no longer touches its buffer, and no event will name its ticket. A later send makes
    /// a new connection.
    Lost {
        /// The other end.
        peer: PeerId,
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

/// Reliable connections to other nodes. Each peer has one, which is opened on first use. Whatever arrives is always
/// read, so one team's traffic cannot hold up another's.
///
/// No method blocks. A failure is reported as [`Event::Lost`]. Tickets are small numbers of the driver's
/// choosing, each naming one open `expect` or `put`.
pub trait Fabric: Send {
    /// Where peers connect.
    fn address(&self) -> SocketAddr;

    /// Whether `expect` and `put` take any memory of this process, and not only the pool.
    fn takes_any_memory(&self) -> bool;

    /// The number for `node`, which listens at `address`. It does not connect.
    fn peer(&mut self, node: NodeId, address: SocketAddr) -> PeerId;

    /// Says that no team uses `peer` any more. An open connection is kept for a later team, and the number is
    /// released once that connection has ended.
    fn forget(&mut self, peer: PeerId);

    /// Whether there is a connection with `peer`, or one is being made, or its loss is yet to be reported.
    fn has_connection(&self, peer: PeerId) -> bool;

    /// Queues a message. `payload` is `header.payload_bytes()` long, at most `MESSAGE_BYTES`, and is copied.
    fn send(&mut self, peer: PeerId, header: &Header, payload: &[u8]);

    /// Posts `into` as the buffer for one put of exactly its length from `peer`. Returns the remote descriptor that
    /// `peer` needs for the put.
    ///
    /// # Safety
    /// `into` must stay writable until [`Event::Landed`], a successful `withdraw`, or the loss of `peer`.
    #[allow(unsafe_code)]
    unsafe fn expect(&mut self, peer: PeerId, ticket: u32, into: Span) -> Landing;

    /// Queues a put of `from` to `header.landing`. The header's kind is `Put`.
    ///
    /// # Safety
    /// `from` must stay readable until [`Event::Sent`], a successful `withdraw`, or the loss of `peer`.
    #[allow(unsafe_code)]
    unsafe fn put(&mut self, peer: PeerId, ticket: u32, header: &Header, from: Span);

    /// Cancels a transfer if the fabric can, and returns whether it did. If so, the fabric no longer touches the
    /// buffer, and no event will name the ticket. The peer is not told. A cancelled put either completes there with the
    /// right data, or not at all.
    ///
    /// TCP can always cancel. With RDMA the peer writes the buffer of an `expect` directly, so that can be cancelled
    /// only if `peer_is_done`, which means that the peer has said that it will not put. A `put` that the adapter
    /// already has cannot be cancelled, and ends with its event.
    fn withdraw(&mut self, ticket: u32, peer_is_done: bool) -> bool;

    /// Hands what is queued to the kernel or the adapter, as far as it takes it.
    fn flush(&mut self);

    /// Moves what can move, does a bounded amount of work, and appends what happened to `inbox`.
    fn poll(&mut self, inbox: &mut Inbox);

    /// Whether everything queued has reached the peers' machines, so that this process may exit.
    fn is_drained(&mut self) -> bool;

    /// Closes the connection to `peer`. The next poll reports it lost as unreachable.
    fn disconnect(&mut self, peer: PeerId);

    /// Prepares for the driver to sleep on [`fd`](Self::fd). False if a poll is due at once.
    fn arm(&mut self) -> bool;

    /// Says that [`fd`](Self::fd) was readable, for a fabric whose polls do not otherwise ask the kernel.
    fn notice(&mut self) {}

    /// Readable when a poll is due after [`arm`](Self::arm), timers included. The same for the fabric's life.
    fn fd(&self) -> BorrowedFd<'_>;
}

impl<B: Backend> Fabric for Connections<B> {
    fn address(&self) -> SocketAddr {
        self.setup.address()
    }

    fn takes_any_memory(&self) -> bool {
        B::TAKES_ANY_MEMORY
    }

    fn peer(&mut self, node: NodeId, address: SocketAddr) -> PeerId {
        self.peers.acquire(node, address)
    }

    fn forget(&mut self, peer: PeerId) {
        self.peers.forget(peer);
    }

    fn has_connection(&self, peer: PeerId) -> bool {
        !matches!(self.peers[peer].state, ConnectionState::Idle)
    }

    fn send(&mut self, peer: PeerId, header: &Header, payload: &[u8]) {
        self.send_message(peer, header, payload);
    }

    #[allow(unsafe_code)]
    unsafe fn expect(&mut self, peer: PeerId, ticket: u32, into: Span) -> Landing {
        // SAFETY: the caller keeps `into` writable until the transfer ends. The transfer table drops the buffer then.
        self.post_receive(peer, TransferId(ticket), unsafe { ReceiveBuffer::new(into) })
    }

    #[allow(unsafe_code)]
    unsafe fn put(&mut self, peer: PeerId, ticket: u32, header: &Header, from: Span) {
        // SAFETY: the caller keeps `from` readable until the transfer ends. The transfer table drops the buffer then.
        self.start_put(peer, TransferId(ticket), header, unsafe { SendBuffer::new(from) });
    }

    fn withdraw(&mut self, ticket: u32, peer_is_done: bool) -> bool {
        self.cancel_transfer(TransferId(ticket), peer_is_done)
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

    fn disconnect(&mut self, peer: PeerId) {
        self.close(peer);
    }

    fn arm(&mut self) -> bool {
        self.flush_all();
        B::arm(self) && !self.has_unreported()
    }

    fn notice(&mut self) {
        self.backend.notice();
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.backend.fd()
    }
}
