//! A send queue without a limit: it chains requests, signals few of them, and holds back what the
//! adapter has no room for.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;

use super::raw::{CHAIN, Local, Operation, QueuePair, Remote, Request};
use crate::Span;

/// A request without a completion holds its entry until a later one has had its own.
pub(crate) const SIGNAL_EVERY: u32 = 32;

/// Whether a request's end is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Report {
    No,
    Quietly,
    Ticket(u32),
}

/// A queue pair and its outgoing requests, which run in order.
pub(crate) struct Sender {
    pub pair: QueuePair,
    waiting: VecDeque<(Operation, Local, Report)>,
    /// Counts that wrap, of the requests posted, of those up to the last signalled one, and of those
    /// known to have completed. A request's id is the count that includes it.
    posted: u32,
    signalled: u32,
    completed: u32,
    /// The ids and tickets of posted requests.
    tickets: VecDeque<(u32, u32)>,
}

impl Sender {
    pub fn new(pair: QueuePair) -> Self {
        let depth = pair.shape.sends as usize;
        // Just below the limit, so that every connection crosses it.
        let first = u32::MAX - 40;
        let (waiting, tickets) = (VecDeque::with_capacity(depth), VecDeque::with_capacity(depth));
        Self { pair, waiting, posted: first, signalled: first, completed: first, tickets }
    }

    /// Queues a request, whose `ticket` is reported when it has completed. A plain READ or WRITE may have
    /// any length.
    ///
    /// # Safety
    /// `local` must stay valid for it until it or a later request has completed, or this is dropped.
    #[inline]
    pub unsafe fn push(&mut self, mut operation: Operation, mut local: Local, ticket: Option<u32>) {
        let most = self.pair.domain.adapter.max_message_bytes as usize;
        while local.span.len() > most {
            self.waiting.push_back((
                operation,
                Local { span: Span::new(local.span.start(), most), ..local },
                Report::No,
            ));
            local.span = Span::new(local.span.start().wrapping_add(most), local.span.len() - most);
            if let Operation::Read(remote) | Operation::Write(remote) = &mut operation {
                *remote = remote.at(most);
            }
        }
        self.waiting.push_back((operation, local, ticket.map_or(Report::No, Report::Ticket)));
    }

    /// Queues a request without bytes, and has it complete.
    pub fn push_empty(&mut self, operation: Operation) {
        self.waiting.push_back((operation, Local::EMPTY, Report::Quietly));
    }

    /// Makes sure that a completion is on its way, which will say whether the peer's queue pair is still
    /// there. Its adapter answers an empty write without its processor, and without checking the key.
    pub fn probe(&mut self) -> io::Result<()> {
        if self.signalled == self.completed {
            self.push_empty(Operation::Write(Remote::default()));
        }
        self.flush()
    }

    /// Posts as much as the adapter has room for.
    #[inline]
    pub fn flush(&mut self) -> io::Result<()> {
        loop {
            let room = self.pair.shape.sends - self.posted.wrapping_sub(self.completed);
            let count = self.waiting.len().min(room as usize).min(CHAIN);
            if count == 0 {
                return Ok(());
            }
            let requests = self.waiting.drain(..count).map(|(operation, local, report)| {
                self.posted = self.posted.wrapping_add(1);
                let signal = report != Report::No || self.posted.wrapping_sub(self.signalled) >= SIGNAL_EVERY;
                if signal {
                    self.signalled = self.posted;
                }
                if let Report::Ticket(ticket) = report {
                    self.tickets.push_back((self.posted, ticket));
                }
                Request { operation, local, id: signal.then_some(self.posted) }
            });
            // SAFETY: whoever pushed each request vouched for its bytes.
            unsafe { self.pair.post(requests) }?;
        }
    }

    /// Notes the completion of request `id`, and returns its ticket.
    #[inline]
    pub fn completed(&mut self, id: u32) -> Option<u32> {
        self.completed = id;
        self.tickets.pop_front_if(|(with, _)| *with == id).map(|(_, ticket)| ticket)
    }

    /// Whether a request has not been posted yet.
    #[inline]
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// How many requests have not.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.waiting.len()
    }

    /// Whether every request is known to have completed.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.posted == self.completed
    }
}
