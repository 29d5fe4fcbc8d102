//! One peer's queue pair: messages go through a ring with credit-based flow control, and puts go straight into the
//! peer's pool.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use outboard_proto::{FrameKind, Header, MESSAGE_BYTES};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::ring::{RING_BYTES, RingState, UNITS};
use crate::Span;
use crate::fabric::transfers::TransferTable;
use crate::fabric::{EndpointId, Event, Inbox};
use crate::verbs::raw::{
    Access, Buffer, CompletionQueue, ProtectionDomain, QueueCapacity, QueuePair, Remote, SendOperation,
};
use crate::verbs::send_queue::{SendQueue, Signal};
use crate::verbs::{Endpoint, retry_time_ms};
use outboard_proto::WorkRequestId;

/// Consumed receives are posted again this many at a time.
const REPOST_EVERY: u32 = 16;

/// There is a receive for each credit. The extra ones cover those that wait to be posted again, and empty batches,
/// which cost no credit.
pub(super) const CAPACITY: QueueCapacity = QueueCapacity { sends: 128, receives: UNITS + 2 * REPOST_EVERY };

const HEADER_BYTES: usize = size_of::<Header>();

/// The offset of the staging ring in a connection's buffer. The ring that the peer writes comes before it.
const OUTGOING: usize = RING_BYTES;

/// What one end tells the other when they connect.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(in crate::fabric) struct QueuePairInfo {
    endpoint: Endpoint,
    /// The ring to which the other end writes its batches.
    ring: Remote,
    /// The rkey of the whole pool.
    pool_key: u32,
    /// This end's remote descriptors are valid on this connection only if their `key` has this value.
    epoch: u32,
}

/// The messages and puts that wait for the connection or for ring credits. The teams' own flow control bounds them.
#[derive(Default)]
pub(in crate::fabric) struct Outbox {
    /// Each header, with the id and the source if it is a put's.
    headers: VecDeque<(Header, Option<(WorkRequestId, Span)>)>,
    /// The payloads of the messages, end to end.
    payloads: VecDeque<u8>,
}

impl Outbox {
    #[inline]
    pub fn push_message(&mut self, header: &Header, payload: &[u8]) {
        assert!(payload.len() <= MESSAGE_BYTES);
        self.headers.push_back((*header, None));
        self.payloads.extend(payload);
    }

    /// Queues a put. If `source` is not in the pool, posting it fails the connection.
    #[inline]
    pub fn push_put(&mut self, header: &Header, id: WorkRequestId, source: Span) {
        self.headers.push_back((*header, Some((id, source))));
    }

    /// Removes a put, and returns false if it has already gone to the send queue.
    pub fn cancel_put(&mut self, id: WorkRequestId) -> bool {
        let at = self.headers.iter().position(|(_, put)| put.is_some_and(|(queued, _)| queued == id));
        at.and_then(|at| self.headers.remove(at)).is_some()
    }

    /// Removes the clear-to-send message for the receive `id`, if it is still here.
    pub fn cancel_clear_to_send(&mut self, id: WorkRequestId) {
        self.headers
            .retain(|(header, _)| header.kind != FrameKind::ClearToSend as u8 || header.remote.work_id != id);
    }

    pub fn len(&self) -> usize {
        self.headers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }
}

pub(in crate::fabric) struct VerbsConnection {
    pub send_queue: SendQueue,
    /// The incoming ring and the staging ring.
    buffer: Buffer,
    pool_key: u32,
    rings: RingState,
    peer: Option<QueuePairInfo>,
    /// Whether the peer's queue pair is known to be ready. Until then it would drop whatever it was sent.
    may_send: bool,
    /// Receives that have completed and have not been posted again.
    consumed_receives: u32,
}

impl VerbsConnection {
    /// This agent's end, not connected yet. `peer` is known if the other agent has dialled.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<CompletionQueue>,
        pool: &Buffer,
        id: EndpointId,
        peer: Option<&QueuePairInfo>,
    ) -> io::Result<Self> {
        let buffer = Buffer::new(domain, 2 * RING_BYTES, Access::RemoteWrite)?;
        let mut pair = QueuePair::new(
            domain,
            completions,
            CAPACITY,
            &[&buffer, pool],
            id.0,
            peer.map(|peer| &peer.endpoint),
        )?;
        pair.post_empty_receives(CAPACITY.receives)?;
        let (send_queue, rings) = (SendQueue::new(pair), RingState::new());
        Ok(Self {
            send_queue,
            buffer,
            pool_key: pool.remote().key,
            rings,
            peer: None,
            may_send: false,
            consumed_receives: 0,
        })
    }

    pub fn local_info(&self, epoch: u32) -> QueuePairInfo {
        let (ring, pool_key) = (self.buffer.remote(), self.pool_key);
        QueuePairInfo { endpoint: self.send_queue.pair.endpoint, ring, pool_key, epoch }
    }

    /// Connects the queue pair to the peer's. The end that does so last queues an empty batch, which tells the other end
    /// that it may send too.
    pub fn connect(&mut self, peer: &QueuePairInfo, is_last: bool) -> io::Result<()> {
        let pair = &self.send_queue.pair;
        pair.connect(&peer.endpoint, retry_time_ms(&pair.domain.adapter.config))?;
        (self.peer, self.may_send) = (Some(*peer), is_last);
        if is_last {
            self.send_queue.push_empty(SendOperation::WriteWithImmediate(peer.ring, 0));
        }
        Ok(())
    }

    pub fn may_send(&self) -> bool {
        self.may_send
    }

    /// Posts as much of `outbox` as the credits allow, and returns credits if many are owed.
    pub fn flush(&mut self, outbox: &mut Outbox) -> io::Result<()> {
        let Some(peer) = self.peer.filter(|_| self.may_send) else { return Ok(()) };
        while !outbox.is_empty() {
            let (at, room) = self.rings.room();
            let (bytes, signal) = self.fill_batch(&peer, outbox, OUTGOING + at, room)?;
            if bytes == 0 {
                break;
            }
            let write = SendOperation::WriteWithImmediate(peer.ring.at(at), self.rings.send(bytes));
            // This part of the staging ring is not overwritten until the peer has returned its credits.
            self.send_queue.push(write, self.buffer.span(OUTGOING + at, bytes), signal);
        }
        if self.rings.must_return_credits() {
            self.send_queue.push_empty(SendOperation::WriteWithImmediate(peer.ring, self.rings.send(0)));
        }
        self.send_queue.flush()
    }

    /// Moves messages from `outbox` to the `room` bytes at `at` of the buffer. Returns the length of the batch, and the
    /// signal that its work request needs.
    ///
    /// The data of a put is queued first, as a WRITE of its own, so it is in place when the batch arrives. The put's
    /// header ends the batch, so that its completion does not wait for the data of later puts.
    fn fill_batch(
        &mut self,
        peer: &QueuePairInfo,
        outbox: &mut Outbox,
        at: usize,
        room: usize,
    ) -> io::Result<(usize, Signal)> {
        let mut bytes = 0;
        while let Some((header, put)) =
            outbox.headers.pop_front_if(|(header, _)| bytes + record_bytes(header) <= room)
        {
            self.buffer.write(at + bytes, header.as_bytes());
            bytes += HEADER_BYTES;
            if let Some((id, source)) = put {
                // A remote descriptor from an earlier connection names a slot that may belong to another team by now.
                if header.remote.key != peer.epoch {
                    return Err(io::Error::other("the clear-to-send is from an earlier connection"));
                }
                let write = SendOperation::Write(Remote::new(header.remote.address, peer.pool_key));
                self.send_queue.push(write, source, Signal::Optional);
                return Ok((bytes, Signal::Completes(id)));
            }
            let (len, (front, back)) = (header.payload_bytes(), outbox.payloads.as_slices());
            let first = len.min(front.len());
            self.buffer.write(at + bytes, &front[..first]);
            self.buffer.write(at + bytes + first, &back[..len - first]);
            outbox.payloads.drain(..len);
            bytes += len;
        }
        Ok((bytes, Signal::Optional))
    }

    /// Reads the batch that came with `immediate`, and reports its messages and puts.
    pub fn receive_batch(
        &mut self,
        peer: EndpointId,
        immediate: u32,
        transfers: &mut TransferTable,
        inbox: &mut Inbox,
    ) -> io::Result<()> {
        let broken = || io::Error::other("the peer broke the protocol; use the same release on all agents");
        self.may_send = true;
        self.consumed_receives += 1;
        if self.consumed_receives == REPOST_EVERY {
            self.send_queue.pair.post_empty_receives(std::mem::take(&mut self.consumed_receives))?;
        }
        let (mut at, bytes) = self.rings.receive(immediate).ok_or_else(broken)?;
        let (end, mut header) = (at + bytes, Header::new_zeroed());
        while at < end {
            if end - at < HEADER_BYTES {
                return Err(broken());
            }
            self.buffer.read(at, header.as_mut_bytes());
            let record = record_bytes(&header);
            if record > (end - at).min(HEADER_BYTES + MESSAGE_BYTES) {
                return Err(broken());
            }
            if header.kind != FrameKind::Put as u8 {
                inbox.events.push(Event::Message { peer, header, at: inbox.bytes.len() });
                self.buffer.append(at + HEADER_BYTES, record - HEADER_BYTES, &mut inbox.bytes);
            } else if !transfers.complete_receive(peer, header, inbox) {
                return Err(broken());
            }
            at += record;
        }
        Ok(())
    }
}

/// How much of the ring a header and its payload take.
#[inline]
fn record_bytes(header: &Header) -> usize {
    HEADER_BYTES + if header.kind == FrameKind::Put as u8 { 0 } else { header.payload_bytes() }
}
