//! Fabrics: how agents reach each other.
#![allow(unsafe_code)] // Declares the two unsafe methods of `Fabric`.

mod roster;
mod setup;
mod tcp;
#[cfg(feature = "verbs")]
mod verbs;

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use outboard_proto::{Header, Landing, NodeId};

pub use self::setup::FabricKey;
use self::setup::Setup;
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
    /// What peers must prove that they have.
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
        FabricKind::Tcp => Ok(Box::new(tcp::Tcp::open(setup, pool.span())?)),
        #[cfg(feature = "verbs")]
        FabricKind::Verbs(port) => Ok(Box::new(verbs::Verbs::open(port, setup, pool)?)),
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
    /// It timed out, broke or was cut. The process may live.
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
    /// A put from `peer` has filled the place that [`Fabric::expect`] set aside for `header.landing.ticket`.
    Landed {
        /// The sender.
        peer: PeerId,
        /// What it sent with the data.
        header: Header,
    },
    /// The source of the put with this ticket is no longer needed.
    Sent {
        /// As given to [`Fabric::put`].
        ticket: u32,
    },
    /// The connection ended, or could not be made. What was queued for the peer is dropped, and every
    /// ticket concerning it is over: its memory is untouched from now on, and no event will name it. A
    /// later send connects afresh.
    Lost {
        /// The other end.
        peer: PeerId,
        /// What is known of it.
        loss: Loss,
    },
}

/// What one [`Fabric::poll`] found. The driver clears and reuses it, so it soon stops allocating.
#[derive(Debug, Default)]
pub struct Inbox {
    /// For each peer, in the order sent.
    pub events: Vec<Event>,
    /// The payloads of the messages.
    pub bytes: Vec<u8>,
    /// Whether part of a put has arrived, which is no event yet.
    pub has_progress: bool,
}

/// Reliable, ordered connections to other nodes: one for each, opened on first use and always drained.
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

    /// Says that no team has `peer` any more. A live connection stays for the next team, and the number is
    /// released once there is none.
    fn forget(&mut self, peer: PeerId);

    /// Whether there is a connection with `peer`, or one is being made, or its loss is yet to be reported.
    fn has_connection(&self, peer: PeerId) -> bool;

    /// Queues a message. `payload` is `header.payload_bytes()` long, at most `MESSAGE_BYTES`, and is copied.
    fn send(&mut self, peer: PeerId, header: &Header, payload: &[u8]);

    /// Sets `into` aside for one put of exactly its length from `peer`, and returns what to grant it.
    ///
    /// # Safety
    /// `into` must stay writable until the ticket lands, is withdrawn or is lost.
    unsafe fn expect(&mut self, peer: PeerId, ticket: u32, into: Span) -> Landing;

    /// Queues a put of `from` to `header.landing`. The header's kind is `Put`.
    ///
    /// # Safety
    /// `from` must stay readable until the ticket is sent, withdrawn or lost.
    unsafe fn put(&mut self, peer: PeerId, ticket: u32, header: &Header, from: Span);

    /// Ends a ticket now if the fabric can, and says whether it did. If so, its memory is untouched from
    /// now on and no event will name it; the peer may still send the put, or have it land unharmed.
    ///
    /// An `expect` on a fabric that writes memory can only be withdrawn when `peer_is_done`: the peer has
    /// said that it will not put. A `put` that is with the adapter ends by its event.
    fn withdraw(&mut self, ticket: u32, peer_is_done: bool) -> bool;

    /// Hands what is queued to the kernel or the adapter, as far as it takes it.
    fn flush(&mut self);

    /// Moves what can move, does a bounded amount of work, and appends what happened to `inbox`.
    fn poll(&mut self, inbox: &mut Inbox);

    /// Whether everything queued has reached the peers' machines, so that this process may exit.
    fn is_drained(&mut self) -> bool;

    /// Cuts the connection to `peer`. The next poll reports it lost as unreachable.
    fn disconnect(&mut self, peer: PeerId);

    /// Prepares for the driver to sleep on [`fd`](Self::fd). False if a poll is due at once.
    fn arm(&mut self) -> bool;

    /// Says that [`fd`](Self::fd) was readable, for a fabric whose polls do not otherwise ask the kernel.
    fn notice(&mut self) {}

    /// Readable when a poll is due after [`arm`](Self::arm), timers included. The same for the fabric's life.
    fn fd(&self) -> BorrowedFd<'_>;
}
