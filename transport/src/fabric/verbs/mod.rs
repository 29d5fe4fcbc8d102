//! The fabric over RoCE and InfiniBand.
//!
//! A connection is one reliable queue pair. Two agents exchange their [`QueuePairInfo`] over the set-up's TCP stream,
//! which then stays open and carries nothing: its end tells each agent at once that the other process has gone. Up to
//! 63 queue pairs share a completion queue, and polling it makes no system call.
//!
//! Messages travel in batches. The sender copies them into its staging ring, and one RDMA WRITE WITH IMMEDIATE moves
//! the batch to the same offset of the receiver's [`ring`].
//!
//! # The life of a put
//!
//! Here both buffers lie in the pools, which are registered once, when the fabric opens. A put from or to a rank's buffer
//! takes the same steps on one of the [`team_pairs`], with one of the [`keys`].
//!
//! 1. The receiver posts a buffer, and its driver sends the remote descriptor in a clear-to-send message. The
//!    descriptor is the buffer's address, the connection's epoch and the receiver's work-request id. It has no rkey,
//!    because the sender got the rkey of the whole pool when the two connected.
//! 2. The sender queues the put. Until the connection is open and the ring has room for the header, it can still be
//!    cancelled.
//! 3. The sender checks the epoch, since the address in a descriptor from an earlier connection may belong to another
//!    team by now. It then posts two work requests: an RDMA WRITE of the data to the receiver's buffer, and the batch
//!    that ends with the put's header. The queue pair executes them in order.
//! 4. The data causes no completion at the receiver, but the batch does. The receiver reads the header, matches it with
//!    its posted buffer, and reports `PutReceived`. A header that matches no buffer ends the connection.
//! 5. The batch's work request completes at the sender, which then reports `Sent`.
//!
//! The receiver's processor has no part in placing the data, so it cannot refuse it. A posted buffer is therefore freed
//! only by the put, by the sender's promise not to put, or by destroying the queue pair. Messages and puts complete in
//! the order in which they were queued.

mod connection;
mod direct;
mod keys;
mod ring;
mod self_test;
mod team_pairs;

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use outboard_proto::{Header, RemoteDescriptor};
use zerocopy::IntoBytes;

use self::connection::{CAPACITY, IN_RANK_BUFFER, Outbox, QueuePairInfo, VerbsConnection, names_rank_buffer};
use self::direct::Direct;
use self::keys::VerbsKeys;
use self::ring::MOST_UNITS;
use self::team_pairs::{TEAM_TAG, TeamPairs};
use super::backend::{Backend, CreateEnd};
use super::connections::Connections;
use super::peer_table::{ConnectionState, Peer};
use super::setup::{PRIVATE_DATA_BYTES, Setup};
use super::transfers::{TransferRole, TransferTable};
use super::{DirectPath, EndpointId, Inbox};
use crate::direct::DirectConfig;
use crate::link::LinkConfig;
use crate::verbs::RdmaConfig;
use crate::verbs::event_set::EventSet;
use crate::verbs::raw::{Access, Adapter, Buffer, CompletionQueue, Done, Finished, ProtectionDomain};
use crate::{KeyedRange, Mapping, MemoryHandle, Span};
use outboard_proto::WorkRequestId;

/// A queue pair that only receives gets no error when its path fails, so each is sent a keepalive this often.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(1);

/// How many queue pairs share a completion queue, if the device allows one that large. More peers get another queue.
const PAIRS_PER_QUEUE: u32 = 63;

/// The event set's tokens for the set-up and for the teams' queue pairs. That of a connection's stream is its peer's id.
const SETUP: u32 = u32::MAX;
const TEAM_PAIRS: u32 = SETUP - 1;

/// The teams' credits keep a peer's queue far below this, unless the peer asks for replies and never reads them.
const MAX_BACKLOG: usize = 1 << 20;

/// The first byte of the private data says what follows: a [`QueuePairInfo`], or the text of a refusal.
const INFO: u8 = 1;
const REFUSAL: u8 = 2;

pub(super) struct VerbsBackend {
    direct: Option<Direct>,
    domain: Arc<ProtectionDomain>,
    pool: Buffer,
    pool_handle: MemoryHandle,
    events: EventSet,
    /// Whether the driver has found `events` readable since the last poll.
    has_events: bool,
    /// The work completions that have been taken from the adapter and not handled yet.
    polled: Vec<Finished>,
}

fn pairs_per_queue(adapter: &Adapter) -> u32 {
    (adapter.max_completions() / CAPACITY.completions()).saturating_sub(1).clamp(1, PAIRS_PER_QUEUE)
}

/// A completion queue with room for its queue pairs, and for the completions that a destroyed one has left behind.
fn new_queue(adapter: &Arc<Adapter>) -> io::Result<Arc<CompletionQueue>> {
    CompletionQueue::new(adapter, (pairs_per_queue(adapter) + 1) * CAPACITY.completions())
}

impl VerbsBackend {
    pub fn open(
        config: &RdmaConfig,
        setup: &Setup,
        pool: &Arc<Mapping>,
        direct: Option<(DirectConfig, &[LinkConfig])>,
    ) -> io::Result<Self> {
        let adapter = Adapter::open(config, Some(setup.address().ip()), None, "the verbs fabric")?;
        let (direct_config, links) = direct.unwrap_or_default();
        let (keys, offer) = VerbsKeys::open(adapter, direct_config, links)?;
        let domain = keys.domain.clone();
        let registered = Buffer::of(&domain, pool.clone(), Access::RemoteWrite)?;
        let pool_handle = MemoryHandle::of_pool(pool, Some(registered.remote().key));
        let events = EventSet::new(new_queue(&domain.adapter)?, KEEPALIVE_PERIOD)?;
        events.add(setup.fd(), SETUP)?;
        let polled = Vec::with_capacity(CAPACITY.completions() as usize);
        let start_direct = |_| {
            let pairs = TeamPairs::start(&domain, &registered, direct_config.queue_pairs)?;
            events.add(pairs.fd(), TEAM_PAIRS)?;
            io::Result::Ok(Direct { pairs, key_maker: keys.into_maker(direct_config, &offer)?, offer })
        };
        let direct = direct.map(start_direct).transpose()?;
        Ok(Self { direct, domain, pool: registered, pool_handle, events, has_events: false, polled })
    }
}

impl Connections<VerbsBackend> {
    /// Takes one batch of work completions from the adapter, and returns whether there may be more.
    #[inline]
    fn take_completions(&mut self) -> bool {
        let VerbsBackend { events, polled, .. } = &mut self.backend;
        events.poll(|completion| polled.push(completion)).unwrap_or_else(|error| {
            self.fail_all(&error);
            false
        })
    }

    #[inline]
    fn handle_completions(&mut self, inbox: &mut Inbox) {
        self.handle_team_completions(inbox);
        for index in 0..self.backend.polled.len() {
            let Finished { tag, queue_pair, result } = self.backend.polled[index];
            if tag & TEAM_TAG != 0 {
                continue;
            }
            let id = EndpointId(tag);
            // A queue pair that has been destroyed can leave completions behind, and its peer may have a new one.
            let Some(Peer { state: ConnectionState::Open(connection, _), .. }) = self.peers.get_mut(id)
            else {
                continue;
            };
            if connection.send_queue.pair.endpoint.queue_pair != queue_pair {
                continue;
            }
            let handled = match result {
                Ok(Done::Sent { id: request }) => {
                    if let Some(transfer) = connection.send_queue.on_completion(request) {
                        self.transfers.complete_send(transfer, inbox);
                    }
                    Ok(())
                }
                Ok(Done::Received { immediate, .. }) => {
                    connection.receive_batch(id, immediate, &mut self.transfers, inbox)
                }
                Err(failure) => Err(io::Error::other(failure.to_string())),
            };
            match handled {
                // The completion may have brought credits, made room in the send queue, or left credits to return.
                Ok(()) => self.flush_later(id),
                Err(error) => self.fail(id, &error),
            }
        }
        self.backend.polled.clear();
    }

    /// Handles the streams, the keepalive timer and the device's asynchronous events.
    #[cold]
    fn handle_events(&mut self, inbox: &mut Inbox) {
        let mut ready = Vec::new();
        match self.backend.events.service(|token| ready.push(token)) {
            Ok(false) => {}
            Ok(true) => self.send_keepalives(),
            Err(error) => self.fail_all(&error),
        }
        if ready.contains(&TEAM_PAIRS) {
            ready.retain(|&token| token != TEAM_PAIRS);
            self.backend.direct.iter().for_each(|direct| direct.pairs.clear_fd());
        }
        if !ready.is_empty() {
            // Whatever a peer sent before it closed its stream must be reported before its loss.
            let most = self.peers.iter().len() * CAPACITY.completions() as usize;
            while self.take_completions() && self.backend.polled.len() <= most {}
            self.handle_completions(inbox);
        }
        for id in ready.iter().filter(|&&token| token != SETUP).map(|&token| EndpointId(token)) {
            if let Some(Peer { state: ConnectionState::Open(_, stream), .. }) = self.peers.get_mut(id)
                && VerbsBackend::was_closed_by_peer(stream)
            {
                self.on_closed_by_peer(id);
            }
        }
        if ready.contains(&SETUP) {
            self.poll_setup(inbox);
        }
    }

    /// Makes sure that a work completion is due on every connection that is in use or has unsignalled requests.
    fn send_keepalives(&mut self) {
        for id in self.peers.ids_where(Peer::has_resources) {
            if let Peer { state: ConnectionState::Open(connection, _), is_in_use, .. } = &mut self.peers[id]
                && connection.may_send()
                && (*is_in_use || !connection.send_queue.is_idle())
                && let Err(error) = connection.send_queue.send_keepalive()
            {
                self.fail(id, &error);
            }
        }
    }

    /// Ends every connection after a failure of the device or of the completion queue.
    #[cold]
    fn fail_all(&mut self, error: &io::Error) {
        self.backend.direct.iter_mut().for_each(|direct| direct.pairs.close_all());
        for id in self.peers.ids_where(Peer::has_resources) {
            tracing::error!(%error, "the verbs fabric has failed");
            self.close(id);
        }
    }
}

impl Backend for VerbsBackend {
    type Connection = VerbsConnection;
    type Queue = Outbox;
    type RemoteInfo = QueuePairInfo;

    const FAILURE_MESSAGE: &str = "no RDMA connection with a peer";
    const BUILDS_SLOWLY: bool = true;

    fn pool(&self) -> &MemoryHandle {
        &self.pool_handle
    }

    fn prepare(&mut self, peer: EndpointId) -> io::Result<CreateEnd<Self>> {
        let adapter = &self.domain.adapter;
        let completions = match self.events.queue_with_room(pairs_per_queue(adapter) as usize) {
            Some(queue) => queue,
            None => {
                new_queue(adapter).and_then(|queue| self.events.add_queue(queue.clone()).map(|()| queue))?
            }
        };
        let (domain, pool) = (self.domain.clone(), self.pool.clone());
        Ok(Box::new(move |remote| {
            VerbsConnection::new(&domain, &completions, &pool, MOST_UNITS, peer.0, remote)
        }))
    }

    fn encode(&self, connection: &VerbsConnection, epoch: u32) -> Vec<u8> {
        [&[INFO], connection.local_info(epoch, self.direct.is_some()).as_bytes()].concat()
    }

    fn encode_refusal(error: &io::Error) -> Vec<u8> {
        [REFUSAL].into_iter().chain(error.to_string().into_bytes()).take(PRIVATE_DATA_BYTES).collect()
    }

    fn decode(private_data: &[u8]) -> io::Result<QueuePairInfo> {
        match private_data {
            [INFO, rest @ ..] => QueuePairInfo::decode(rest).ok_or_else(|| {
                io::Error::other("its queue pair's address is cut short; use the same release on all agents")
            }),
            [REFUSAL, reason @ ..] => {
                Err(io::Error::other(format!("it says {:?}", String::from_utf8_lossy(reason))))
            }
            _ => Err(io::Error::other("its fabric of this name is not a verbs fabric")),
        }
    }

    fn connect(
        connection: &mut VerbsConnection,
        remote: &QueuePairInfo,
        has_dialled: bool,
    ) -> io::Result<()> {
        connection.connect(remote, has_dialled)
    }

    fn watch(&self, stream: &TcpStream, peer: EndpointId) -> io::Result<()> {
        self.events.add(stream.as_fd(), peer.0)
    }

    fn unwatch(&self, stream: &TcpStream) {
        self.events.remove(stream.as_fd());
    }

    /// Nothing is sent on the stream after the hellos, so it is readable only at its end.
    fn was_closed_by_peer(stream: &TcpStream) -> bool {
        !stream.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    #[inline]
    fn is_overfull(queue: &Outbox) -> bool {
        queue.len() > MAX_BACKLOG
    }

    fn is_drained(connection: &VerbsConnection, _: &TcpStream, queue: &Outbox) -> bool {
        queue.is_empty() && connection.send_queue.is_idle()
    }

    #[inline]
    fn queue_message(queue: &mut Outbox, header: &Header, payload: &[u8]) {
        queue.push_message(header, payload);
    }

    #[inline]
    fn queue_put(&self, queue: &mut Outbox, id: WorkRequestId, header: &Header, source: Span) {
        queue.push_put(header, id, source, None);
    }

    #[inline]
    fn remote_descriptor(&mut self, id: WorkRequestId, destination: Span, epoch: u32) -> RemoteDescriptor {
        RemoteDescriptor { address: destination.start() as u64, key: epoch, work_id: id }
    }

    fn direct(fabric: &mut Connections<Self>) -> Option<&mut dyn DirectPath> {
        fabric.backend.direct.is_some().then_some(fabric)
    }

    #[inline]
    fn direct_descriptor(id: WorkRequestId, destination: KeyedRange) -> Option<RemoteDescriptor> {
        let address = destination.span.start() as u64 | IN_RANK_BUFFER;
        destination.direct_keys.map(|keys| RemoteDescriptor { address, key: keys.remote, work_id: id })
    }

    #[inline]
    fn put_direct(
        &mut self,
        peer: EndpointId,
        id: WorkRequestId,
        header: &Header,
        source: KeyedRange,
    ) -> bool {
        let is_direct = source.direct_keys.is_some() || names_rank_buffer(&header.remote);
        let Some(direct) = self.direct.as_mut().filter(|_| is_direct) else { return false };
        direct.pairs.put(peer, id, header, source.span, source.direct_keys.map(|keys| keys.local));
        true
    }

    fn cancel(peer: &mut Peer<Self>, id: WorkRequestId, role: &TransferRole, peer_is_done: bool) -> bool {
        match role {
            TransferRole::Send(_) => peer.queue.cancel_put(id),
            TransferRole::Receive(receive) if peer_is_done || names_rank_buffer(&receive.descriptor) => {
                // A clear-to-send that still waits for a new connection would let the peer write a freed slot.
                peer.queue.cancel_clear_to_send(id);
                true
            }
            TransferRole::Receive(_) => false,
        }
    }

    #[inline]
    fn flush(
        &self,
        _: EndpointId,
        connection: &mut VerbsConnection,
        _: &TcpStream,
        queue: &mut Outbox,
        _: &mut TransferTable,
    ) -> io::Result<()> {
        connection.flush(queue)
    }

    #[inline]
    fn poll(fabric: &mut Connections<Self>, inbox: &mut Inbox) {
        fabric.take_completions();
        fabric.handle_completions(inbox);
        if std::mem::take(&mut fabric.backend.has_events) {
            fabric.handle_events(inbox);
        }
        fabric.advance_team_pairs(inbox);
        fabric.flush_all();
    }

    fn request_acknowledgements(fabric: &mut Connections<Self>) {
        fabric.send_keepalives();
    }

    fn arm(fabric: &mut Connections<Self>) -> bool {
        if let Err(error) = fabric.backend.events.arm() {
            fabric.fail_all(&error);
        }
        fabric.take_completions();
        fabric.backend.polled.is_empty()
            && fabric.backend.direct.as_ref().is_none_or(|direct| !direct.pairs.is_due())
    }

    fn on_readable(&mut self) {
        self.has_events = true;
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.events.fd()
    }
}
