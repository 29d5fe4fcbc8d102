//! The channel between two nodes of one team: it matches sends with receives, under the receiver's control.
//!
//! A transfer carries one value of at most one chunk. The schedules at both ends name it by the same
//! [`TransferKey`], so there is no request-to-send: the receiver always speaks first. Nothing is sent until
//! the receiver has room for it. The connection, which all teams share, can therefore always be drained, and
//! a stalled team cannot block another.
//!
//! # Bulk transfers (more than `MESSAGE_BYTES`)
//!
//! ```text
//! sender                                     receiver
//!                                            1. The receive is admitted, so it has a slot or a place in a rank's
//!                                               buffer. `Effects::post_receive` gives that place's remote descriptor.
//!            ◄── clear-to-send ───────────   2. It sends the key and the descriptor (`FrameKind::ClearToSend`).
//! 3. It needs both the clear-to-send and
//!    its value. The first waits here.
//! 4. `Effects::put` ── data and header ──►   5. `Engine::on_put_received`: the header is checked,
//!                                               and the receive is done.
//! 6. `Engine::finished`: the source is free,
//!    and the send is done.
//! ```
//!
//! Steps 5 and 6 happen in either order, and the engine sends no acknowledgement. From step 2 to step 5 the
//! peer may write to the place at any moment. So a team that fails keeps the slot until the put arrives, the
//! fabric cancels the receive, the peer says that it puts nothing more, or the connection ends.
//!
//! # Small transfers
//!
//! A small value is copied into a message. Normally it goes at once (`FrameKind::Eager`) and spends an *eager
//! credit*. The receiver gives out [`CREDITS`] of those when it first awaits a small value. Each is backed by
//! a *cell* of its pool, where a message that arrives before its receive waits. A credit is free again when
//! its message has been consumed, and goes back in the next header to the peer, or in a `FrameKind::Credit` once
//! the peer is running short.
//!
//! The sender may have no credit at all, because the pool had no cells or early messages fill them. The
//! receiver then sends a clear-to-send for each small receive, and the answer (`FrameKind::ClearedData`) needs no
//! credit. So early messages for later receives never starve a receive that is admitted.
//!
//! # Ranks that disagree
//!
//! The key includes a digest of the signatures of this operation and of all earlier ones. Data from a rank
//! that has posted anything different therefore matches no receive. It waits until the signature log fails
//! the team.
//!
//! This module keeps the queues and the credits. `context/transfers.rs` sends the messages.

use std::collections::VecDeque;

use outboard_proto::{Header, MESSAGE_BYTES, Seq};

use crate::Place;
use crate::graph::StepId;
use crate::pool::Pool;

/// The eager credits of one direction of a channel.
const CREDITS: u8 = 16;
/// Far more than any window of steps can have open, so only a faulty peer reaches it.
const MAX_EARLY_CLEARS: usize = 1 << 16;

/// Whether a value of this length travels in a message, and not by a put.
#[inline]
pub(super) fn is_small(bytes: u32) -> bool {
    bytes as usize <= MESSAGE_BYTES
}

/// Names a transfer in one direction of a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TransferKey {
    tag: u64,
    digest: u64,
    seq: Seq,
}

impl TransferKey {
    #[inline]
    pub fn of(header: &Header) -> Self {
        Self { tag: header.tag, digest: header.digest, seq: header.seq }
    }
}

/// The peer has sent more than it was allowed to.
pub(super) struct Overrun;

/// What the receiver must send so that the peer can send every small value that is awaited.
pub(super) enum Refill {
    Nothing,
    /// A header that returns the free credits.
    Credits,
    /// A clear-to-send for each posted receive that has not had one.
    ClearEachReceive,
}

#[derive(Default)]
pub(super) struct Channel {
    pub sender: SendSide,
    pub receiver: ReceiveSide,
}

/// The direction from this node to the peer.
#[derive(Default)]
pub(super) struct SendSide {
    /// The eager credits that this node holds.
    credits: u8,
    /// Sends whose value is ready, and that lack a clear-to-send or a credit.
    waiting: VecDeque<(TransferKey, StepId)>,
    /// Clear-to-send headers that came before their send was ready, or while the team was held.
    early_clears: VecDeque<Header>,
}

/// The direction from the peer to this node. It knows only small receives: the fabric matches puts by their
/// work-request id.
#[derive(Default)]
pub(super) struct ReceiveSide {
    /// Whether the pool has set [`CREDITS`] cells aside. If so, `outstanding + free + early.len() ==
    /// CREDITS`.
    has_cells: bool,
    /// Credits that the peer holds, or has spent on messages that are still in flight.
    outstanding: u8,
    /// Credits that go back to the peer with the next header.
    free: u8,
    /// Eager messages that came before their receive, each with the cell that holds its payload.
    early: VecDeque<(Header, Place)>,
    /// Receives that are admitted and wait for their message.
    posted: VecDeque<(TransferKey, StepId)>,
}

#[inline]
fn take_first<T>(queue: &mut VecDeque<T>, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
    queue.iter().position(is_wanted).and_then(|index| queue.remove(index))
}

impl Channel {
    /// Gives the cells back to the pool, and forgets everything that waits.
    pub fn clear(&mut self, pool: &mut Pool) {
        let ReceiveSide { has_cells, early, .. } = std::mem::take(self).receiver;
        early.iter().for_each(|&(_, cell)| pool.return_cell(cell));
        pool.release_cells(if has_cells { CREDITS.into() } else { 0 });
    }
}

impl SendSide {
    /// Takes the clear-to-send for a send that has become ready, if it has come already.
    #[inline]
    pub fn take_clear(&mut self, key: TransferKey) -> Option<Header> {
        take_first(&mut self.early_clears, |clear| TransferKey::of(clear) == key)
    }

    /// Spends a credit, if there is one.
    #[inline]
    pub fn spend_credit(&mut self) -> bool {
        self.credits.checked_sub(1).map(|left| self.credits = left).is_some()
    }

    #[inline]
    pub fn add_credits(&mut self, credits: u8) {
        self.credits = self.credits.saturating_add(credits);
    }

    /// Queues a send until a clear-to-send or a credit comes.
    #[inline]
    pub fn queue(&mut self, key: TransferKey, step: StepId) {
        self.waiting.push_back((key, step));
    }

    /// Takes the queued send that a clear-to-send is for.
    #[inline]
    pub fn take_send(&mut self, key: TransferKey) -> Option<StepId> {
        take_first(&mut self.waiting, |(waiting, _)| *waiting == key).map(|(_, step)| step)
    }

    /// Takes the oldest queued send that is small, and spends a credit on it, if there are both.
    #[inline]
    pub fn take_eager_send(&mut self, is_small: impl Fn(StepId) -> bool) -> Option<StepId> {
        let left = self.credits.checked_sub(1)?;
        let (_, step) = take_first(&mut self.waiting, |&(_, step)| is_small(step))?;
        self.credits = left;
        Some(step)
    }

    /// Keeps a clear-to-send that cannot be answered yet.
    #[inline]
    pub fn keep_clear(&mut self, clear: &Header) -> Result<(), Overrun> {
        (self.early_clears.len() < MAX_EARLY_CLEARS)
            .then(|| self.early_clears.push_back(*clear))
            .ok_or(Overrun)
    }

    pub fn take_all_clears(&mut self) -> VecDeque<Header> {
        std::mem::take(&mut self.early_clears)
    }
}

impl ReceiveSide {
    /// Takes the free credits, which the caller must put into a header for the peer.
    #[inline]
    pub fn take_free_credits(&mut self) -> u8 {
        self.outstanding += self.free;
        std::mem::take(&mut self.free)
    }

    /// Posts a small receive. If its message is here already, returns that and its cell instead.
    #[inline]
    pub fn post(&mut self, key: TransferKey, step: StepId) -> Option<(Header, Place)> {
        let early = take_first(&mut self.early, |(header, _)| TransferKey::of(header) == key);
        match early {
            Some(_) => self.free += 1,
            None => self.posted.push_back((key, step)),
        }
        early
    }

    /// Takes a small value's message, and returns the receive that waits for it. If none does and the message
    /// is eager, the caller must pass it to [`keep_early`](Self::keep_early).
    #[inline]
    pub fn on_message(&mut self, key: TransferKey, is_eager: bool) -> Result<Option<StepId>, Overrun> {
        let spent = u8::from(is_eager);
        self.outstanding = self.outstanding.checked_sub(spent).ok_or(Overrun)?;
        let receive = take_first(&mut self.posted, |(posted, _)| *posted == key);
        self.free += if receive.is_some() { spent } else { 0 };
        Ok(receive.map(|(_, step)| step))
    }

    #[inline]
    pub fn keep_early(&mut self, header: &Header, cell: Place) {
        self.early.push_back((*header, cell));
    }

    /// Says what the peer needs. The first time that the pool has cells to spare, this sets them aside.
    #[inline]
    pub fn refill(&mut self, pool: &mut Pool) -> Refill {
        debug_assert_eq!(
            self.outstanding + self.free + self.early.len() as u8,
            if self.has_cells { CREDITS } else { 0 },
            "each credit is with the peer, free, or tied to an early message"
        );
        if self.outstanding > CREDITS / 2 {
            return Refill::Nothing;
        }
        if !self.has_cells && pool.reserve_cells(CREDITS.into()) {
            (self.has_cells, self.free) = (true, CREDITS);
        }
        match (self.free, self.outstanding) {
            (1.., _) => Refill::Credits,
            // No eager message is in flight, so none can cross a clear-to-send for the same transfer.
            (0, 0) => Refill::ClearEachReceive,
            _ => Refill::Nothing,
        }
    }

    /// The posted receive at `index`, counted from the oldest.
    #[inline]
    pub fn posted(&self, index: usize) -> Option<StepId> {
        self.posted.get(index).map(|&(_, step)| step)
    }
}
