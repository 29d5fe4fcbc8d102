//! One peer's queue pair: messages go through a credited ring, and puts straight into the peer's pool.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use outboard_proto::{Header, Kind, MESSAGE_BYTES};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::ring::{RING_BYTES, Rings, UNITS};
use crate::Span;
use crate::fabric::{Event, Inbox, PeerId};
use crate::verbs::Endpoint;
use crate::verbs::raw::{Access, Buffer, CompletionQueue, Domain, Operation, QueuePair, Remote, Shape};
use crate::verbs::sender::Sender;

/// Receives are replaced this many at a time.
const REPOST_EVERY: u32 = 16;

/// Beside those that credits stand for, the receives cover the ones not yet replaced and empty batches.
pub(super) const SHAPE: Shape = Shape { sends: 128, receives: UNITS + 2 * REPOST_EVERY, timeout_ms: 3700 };

const HEADER_BYTES: usize = size_of::<Header>();

/// The peer writes the first ring of a connection's buffer. The second mirrors the peer's own.
const OUTGOING: usize = RING_BYTES;

/// What one end tells the other when they connect.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Greeting {
    pub endpoint: Endpoint,
    ring: Remote,
    pool_key: u32,
    /// The grants that are good on this connection carry it in place of a key.
    epoch: u32,
}

/// What waits for a connection, or for credits. The teams' own credits and grants bound it.
#[derive(Default)]
pub(super) struct Outbox {
    /// Each header, with the ticket and the source if it is a put's.
    headers: VecDeque<(Header, Option<(u32, Span)>)>,
    /// The payloads of the others, end to end.
    payloads: VecDeque<u8>,
}

impl Outbox {
    #[inline]
    pub fn message(&mut self, header: &Header, payload: &[u8]) {
        assert!(payload.len() == header.payload_bytes() && payload.len() <= MESSAGE_BYTES);
        self.headers.push_back((*header, None));
        self.payloads.extend(payload);
    }

    /// # Safety
    /// `from` must lie in the pool, and stay unchanged until the ticket is reported or withdrawn, or the
    /// connection is dropped.
    #[inline]
    pub unsafe fn put(&mut self, header: &Header, ticket: u32, from: Span) {
        self.headers.push_back((*header, Some((ticket, from))));
    }

    /// Takes a put back, if it is still here.
    pub fn withdraw(&mut self, ticket: u32) -> bool {
        let at = self.headers.iter().position(|(_, put)| put.is_some_and(|(with, _)| with == ticket));
        at.and_then(|at| self.headers.remove(at)).is_some()
    }

    pub fn withdraw_grant(&mut self, ticket: u32) {
        self.headers
            .retain(|(header, _)| header.kind != Kind::Grant as u8 || header.landing.ticket != ticket);
    }

    pub fn len(&self) -> usize {
        self.headers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }
}

pub(super) struct Connection {
    /// Dropped before the buffers that its requests name.
    pub sender: Sender,
    buffer: Buffer,
    pool: Arc<Buffer>,
    rings: Rings,
    peer: Option<Greeting>,
    /// Whether the peer's queue pair is known to be ready. It would drop anything sent before.
    may_send: bool,
    /// Receives that have completed and not been replaced.
    taken: u32,
}

impl Connection {
    /// This end's half. `peer` is known if the other end has spoken first.
    pub fn new(
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        pool: &Arc<Buffer>,
        id: PeerId,
        peer: Option<&Greeting>,
    ) -> io::Result<Self> {
        let buffer = Buffer::new(domain, 2 * RING_BYTES, Access::PeersWrite)?;
        let mut pair = QueuePair::new(domain, completions, SHAPE, id.0, peer.map(|peer| &peer.endpoint))?;
        pair.expect_values(SHAPE.receives)?;
        let (sender, rings) = (Sender::new(pair), Rings::new());
        Ok(Self { sender, buffer, pool: pool.clone(), rings, peer: None, may_send: false, taken: 0 })
    }

    pub fn greeting(&self, epoch: u32) -> Greeting {
        let (ring, pool_key) = (self.buffer.registration.remote(), self.pool.registration.remote().key);
        Greeting { endpoint: self.sender.pair.endpoint, ring, pool_key, epoch }
    }

    /// Joins the two halves. The end that does so last says so with an empty batch.
    pub fn connect(&mut self, peer: &Greeting, is_last: bool) -> io::Result<()> {
        self.sender.pair.connect(&peer.endpoint)?;
        (self.peer, self.may_send) = (Some(*peer), is_last);
        if is_last {
            self.sender.push_empty(Operation::WriteAndTell(peer.ring, 0));
        }
        self.sender.flush()
    }

    pub fn may_send(&self) -> bool {
        self.may_send
    }

    /// Posts as much of `outbox` as the credits allow, and returns credits if many are owed.
    pub fn flush(&mut self, outbox: &mut Outbox) -> io::Result<()> {
        let Some(peer) = self.peer.filter(|_| self.may_send) else { return Ok(()) };
        while !outbox.is_empty() {
            let (at, room) = self.rings.room();
            let (bytes, ticket) = self.fill_batch(&peer, outbox, OUTGOING + at, room)?;
            if bytes == 0 {
                break;
            }
            let write = Operation::WriteAndTell(peer.ring.at(at), self.rings.send(bytes));
            // SAFETY: the buffer outlives the sender, and these units stay until their credits return.
            unsafe { self.sender.push(write, self.buffer.local(OUTGOING + at, bytes), ticket) };
        }
        if self.rings.owes_much() {
            self.sender.push_empty(Operation::WriteAndTell(peer.ring, self.rings.send(0)));
        }
        self.sender.flush()
    }

    /// Moves messages to the `room` bytes at `at`, and returns how many bytes they take.
    ///
    /// A put's data goes ahead as a write of its own, which has landed when the batch's receive completes.
    /// Its header ends the batch, so that the receiver need not wait for later data.
    fn fill_batch(
        &mut self,
        peer: &Greeting,
        outbox: &mut Outbox,
        at: usize,
        room: usize,
    ) -> io::Result<(usize, Option<u32>)> {
        let mut bytes = 0;
        while let Some((header, put)) =
            outbox.headers.pop_front_if(|(header, _)| bytes + record_bytes(header) <= room)
        {
            self.buffer.write(at + bytes, header.as_bytes());
            bytes += HEADER_BYTES;
            if let Some((ticket, from)) = put {
                // A grant from before a loss names a slot that may belong to another team by now.
                if header.landing.key != peer.epoch {
                    return Err(io::Error::other("the grant is from an earlier connection"));
                }
                let write = Operation::Write(Remote::new(header.landing.address, peer.pool_key));
                // SAFETY: the outbox's caller vouched for the source until the batch's ticket is reported.
                unsafe { self.sender.push(write, self.pool.registration.local(from), None) };
                return Ok((bytes, Some(ticket)));
            }
            let (len, (front, back)) = (header.payload_bytes(), outbox.payloads.as_slices());
            let first = len.min(front.len());
            self.buffer.write(at + bytes, &front[..first]);
            self.buffer.write(at + bytes + first, &back[..len - first]);
            outbox.payloads.drain(..len);
            bytes += len;
        }
        Ok((bytes, None))
    }

    /// Reads the batch that came with `immediate` into `inbox`. `lands` says whether a put was expected.
    pub fn receive(
        &mut self,
        peer: PeerId,
        immediate: u32,
        inbox: &mut Inbox,
        mut lands: impl FnMut(&Header) -> bool,
    ) -> io::Result<()> {
        let broken = || io::Error::other("the peer broke the protocol; use the same release on all agents");
        self.may_send = true;
        self.taken += 1;
        if self.taken == REPOST_EVERY {
            self.sender.pair.expect_values(std::mem::take(&mut self.taken))?;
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
            if header.kind != Kind::Put as u8 {
                inbox.events.push(Event::Message { peer, header, at: inbox.bytes.len() });
                self.buffer.append(at + HEADER_BYTES, record - HEADER_BYTES, &mut inbox.bytes);
            } else if lands(&header) {
                inbox.events.push(Event::Landed { peer, header });
            } else {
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
    HEADER_BYTES + if header.kind == Kind::Put as u8 { 0 } else { header.payload_bytes() }
}
