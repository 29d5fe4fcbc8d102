//! One peer's queue pair: messages go through a ring with credit-based flow control, and puts go straight into the
//! peer's pool. On a team's own queue pair, a put may also come from a rank's buffer or go to one.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use outboard_proto::{FrameKind, Header, MESSAGE_BYTES, RemoteDescriptor};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::ring::{MOST_UNITS, RingState};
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
const fn capacity(units: u32) -> QueueCapacity {
    QueueCapacity { sends: 128, receives: units + 2 * REPOST_EVERY }
}

/// That of the largest queue pair.
pub(super) const CAPACITY: QueueCapacity = capacity(MOST_UNITS);

const HEADER_BYTES: usize = size_of::<Header>();

/// Set in the address of a remote descriptor that names a rank's buffer. Its `key` is then that buffer's rkey.
pub(super) const IN_RANK_BUFFER: u64 = 1 << 63;

#[inline]
pub(super) fn names_rank_buffer(descriptor: &RemoteDescriptor) -> bool {
    descriptor.address & IN_RANK_BUFFER != 0
}

/// The bit in [`QueuePairInfo::features`] of an agent that gives teams queue pairs of their own.
const HAS_TEAM_PAIRS: u64 = 1;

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
    /// An agent of the first release does not send this field, and ignores it.
    features: u64,
}

impl QueuePairInfo {
    /// Reads the record of any release.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut info, known) = (Self::new_zeroed(), bytes.len().min(size_of::<Self>()));
        info.as_mut_bytes()[..known].copy_from_slice(&bytes[..known]);
        (known >= std::mem::offset_of!(Self, features)).then_some(info)
    }

    pub fn has_team_pairs(&self) -> bool {
        self.features & HAS_TEAM_PAIRS != 0
    }
}

#[derive(Clone, Copy)]
struct QueuedPut {
    id: WorkRequestId,
    source: Span,
    /// The lkey of a source in a rank's buffer.
    local_key: Option<u32>,
}

/// The messages and puts that wait for the connection or for ring credits. The teams' own flow control bounds them.
#[derive(Default)]
pub(in crate::fabric) struct Outbox {
    /// Each header, with its put if it has one.
    headers: VecDeque<(Header, Option<QueuedPut>)>,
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

    /// Queues a put. If `source` has no key and is not in the pool, posting it fails the connection.
    #[inline]
    pub fn push_put(&mut self, header: &Header, id: WorkRequestId, source: Span, local_key: Option<u32>) {
        self.headers.push_back((*header, Some(QueuedPut { id, source, local_key })));
    }

    /// Removes a put, and returns false if it has already gone to the send queue.
    pub fn cancel_put(&mut self, id: WorkRequestId) -> bool {
        let at = self.headers.iter().position(|(_, put)| put.is_some_and(|queued| queued.id == id));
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
    /// The ring that the peer writes, and after it the staging ring.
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
    /// This agent's end, not connected yet, with rings of so many `units`. Its completions carry `tag`, and its address
    /// suits `peer`, if that is known.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<CompletionQueue>,
        pool: &Buffer,
        units: u32,
        tag: u32,
        peer: Option<&QueuePairInfo>,
    ) -> io::Result<Self> {
        let (rings, capacity) = (RingState::new(units), capacity(units));
        let buffer = Buffer::new(domain, 2 * rings.ring_bytes(), Access::RemoteWrite)?;
        let mut pair = QueuePair::new(
            domain,
            completions,
            capacity,
            &[&buffer, pool],
            tag,
            peer.map(|peer| &peer.endpoint),
        )?;
        pair.post_empty_receives(capacity.receives)?;
        Ok(Self {
            send_queue: SendQueue::new(pair),
            buffer,
            pool_key: pool.remote().key,
            rings,
            peer: None,
            may_send: false,
            consumed_receives: 0,
        })
    }

    pub fn local_info(&self, epoch: u32, has_team_pairs: bool) -> QueuePairInfo {
        let features = if has_team_pairs { HAS_TEAM_PAIRS } else { 0 };
        let (ring, pool_key) = (self.buffer.remote(), self.pool_key);
        QueuePairInfo { endpoint: self.send_queue.pair.endpoint, ring, pool_key, epoch, features }
    }

    /// What the peer has said of its end, once the two are connected.
    pub fn remote_info(&self) -> Option<QueuePairInfo> {
        self.peer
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

    /// For an owner that finds out by itself when the peer's queue pair is ready.
    pub fn allow_sending(&mut self) {
        self.may_send = true;
    }

    /// Posts as much of `outbox` as the credits allow, and returns credits if many are owed.
    pub fn flush(&mut self, outbox: &mut Outbox) -> io::Result<()> {
        let Some(peer) = self.peer.filter(|_| self.may_send) else { return Ok(()) };
        while !outbox.is_empty() {
            let (at, room) = self.rings.room();
            let staged_at = self.rings.ring_bytes() + at;
            let (bytes, signal) = self.fill_batch(&peer, outbox, staged_at, room)?;
            if bytes == 0 {
                break;
            }
            let write = SendOperation::WriteWithImmediate(peer.ring.at(at), self.rings.send(bytes));
            // This part of the staging ring is not overwritten until the peer has returned its credits.
            self.send_queue.push(write, self.buffer.span(staged_at, bytes), signal);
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
            if let Some(QueuedPut { id, source, local_key }) = put {
                let target = match header.remote {
                    remote if names_rank_buffer(&remote) => {
                        Remote::new(remote.address & !IN_RANK_BUFFER, remote.key)
                    }
                    remote if remote.key == peer.epoch => Remote::new(remote.address, peer.pool_key),
                    // It names a slot that may belong to another team by now.
                    _ => return Err(io::Error::other("the clear-to-send is from an earlier connection")),
                };
                let write = local_key
                    .map_or(SendOperation::Write(target), |key| SendOperation::WriteWithKey(target, key));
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
