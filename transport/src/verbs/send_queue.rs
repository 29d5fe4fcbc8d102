//! A send queue without a limit. It posts work requests in chains, asks for a completion for only a few of them, and
//! holds back those for which the adapter has no room.

use std::collections::VecDeque;
use std::io;

use super::raw::{CHAIN, QueuePair, Remote, Request, SendOperation};
use crate::Span;
use outboard_proto::WorkRequestId;

/// An unsignalled work request occupies the adapter's queue until a later one completes, so at least one in this many
/// is signalled.
pub(crate) const SIGNAL_EVERY: u32 = 32;

/// The position of a work request in its send queue, which its completion reports. Positions wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SendId(pub(super) u32);

impl SendId {
    /// Just below the limit, so that the ids of every connection wrap early.
    const FIRST: Self = Self(u32::MAX - 40);

    #[inline]
    fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    /// The number of work requests after `earlier`, up to and including this one.
    #[inline]
    fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }
}

/// Whether a work request needs a completion of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signal {
    /// No: it is signalled only as one in [`SIGNAL_EVERY`].
    Optional,
    Required,
    /// Yes, and [`SendQueue::on_completion`] then returns this transfer.
    Completes(WorkRequestId),
}

/// A queue pair and its outgoing work requests, which run in order.
pub(crate) struct SendQueue {
    pub pair: QueuePair,
    waiting: VecDeque<(SendOperation, Span, Signal)>,
    /// The last work request that was posted, the last that was signalled, and the last that has completed.
    posted: SendId,
    signalled: SendId,
    completed: SendId,
    /// The posted work requests that complete a transfer, in order.
    completing: VecDeque<(SendId, WorkRequestId)>,
}

impl SendQueue {
    pub fn new(pair: QueuePair) -> Self {
        let (depth, first) = (pair.capacity.sends as usize, SendId::FIRST);
        let (waiting, completing) = (VecDeque::with_capacity(depth), VecDeque::with_capacity(depth));
        Self { pair, waiting, posted: first, signalled: first, completed: first, completing }
    }

    /// Queues a work request on `local`, which lies in one of the queue pair's buffers unless the operation has a key.
    /// A READ or WRITE that is longer than the adapter allows is split.
    /// The adapter may use the bytes until this or a later request has completed.
    #[inline]
    pub fn push(&mut self, mut operation: SendOperation, mut local: Span, signal: Signal) {
        let most = self.pair.domain.adapter.max_message_bytes as usize;
        while local.len() > most {
            self.waiting.push_back((operation, Span::new(local.start(), most), Signal::Optional));
            local = Span::new(local.start().wrapping_add(most), local.len() - most);
            if let SendOperation::Read(remote)
            | SendOperation::Write(remote)
            | SendOperation::ReadWithKey(remote, _)
            | SendOperation::WriteWithKey(remote, _) = &mut operation
            {
                *remote = remote.at(most);
            }
        }
        self.waiting.push_back((operation, local, signal));
    }

    /// Queues a signalled work request of no bytes.
    pub fn push_empty(&mut self, operation: SendOperation) {
        self.waiting.push_back((operation, Span::EMPTY, Signal::Required));
    }

    /// Makes sure that a completion is due, which will show whether the peer's queue pair still exists. The peer's
    /// adapter acknowledges an empty WRITE by itself, and does not check its rkey.
    pub fn send_keepalive(&mut self) -> io::Result<()> {
        if self.signalled == self.completed {
            self.push_empty(SendOperation::Write(Remote::default()));
        }
        self.flush()
    }

    /// Posts as many work requests as the adapter has room for.
    #[inline]
    pub fn flush(&mut self) -> io::Result<()> {
        loop {
            let room = self.pair.capacity.sends - self.posted.since(self.completed);
            let count = self.waiting.len().min(room as usize).min(CHAIN);
            if count == 0 {
                return Ok(());
            }
            let requests = self.waiting.drain(..count).map(|(operation, local, signal)| {
                self.posted = self.posted.next();
                let is_signalled =
                    signal != Signal::Optional || self.posted.since(self.signalled) >= SIGNAL_EVERY;
                if is_signalled {
                    self.signalled = self.posted;
                }
                if let Signal::Completes(transfer) = signal {
                    self.completing.push_back((self.posted, transfer));
                }
                Request { operation, local, id: is_signalled.then_some(self.posted) }
            });
            self.pair.post_sends(requests)?;
        }
    }

    /// Records that work request `id` and all before it have completed. Returns the transfer that it completes.
    #[inline]
    pub fn on_completion(&mut self, id: SendId) -> Option<WorkRequestId> {
        self.completed = id;
        self.completing.pop_front_if(|(request, _)| *request == id).map(|(_, transfer)| transfer)
    }

    /// Whether any work request has not been posted yet.
    #[inline]
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The number of work requests that have not been posted yet.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.waiting.len()
    }

    /// Whether every work request is known to have completed.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.posted == self.completed
    }
}
