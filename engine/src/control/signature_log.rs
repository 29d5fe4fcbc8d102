//! Checks that all ranks posted the same signatures, even if they never exchange data.
//!
//! Each node keeps a log with one signature for each operation. Every signature that it learns, from its
//! own ranks or from a neighbour, is sent on to all its neighbours in the control tree. Two signatures
//! that differ therefore meet at some node, whether or not the ranks in between have posted.
//!
//! The log is bounded. An entry is dropped once a local rank has posted its operation and it has crossed each
//! of the node's edges in both directions. A node neither starts an operation, nor is sent its signature,
//! while that operation is [`WINDOW`] or more beyond the oldest entry.

use std::collections::VecDeque;

use arrayvec::ArrayVec;
use outboard_proto::{MESSAGE_BYTES, Seq, WireSignature};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::ids::{Node, Rank};

const WINDOW: u64 = 1024;
/// A batch is sent without delay once this many signatures wait, or this much room has not been announced.
const URGENT: u64 = WINDOW / 4;

/// Consecutive operations with one signature, and a rank that posted them.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct SignatureRun {
    pub signature: WireSignature,
    pub rank: Rank,
    count: u32,
}

/// One message to a neighbour. Its runs continue from the operation at which the previous batch ended.
pub(crate) struct SignatureBatch {
    /// The sender's oldest entry. The sender has room for `WINDOW` entries from there.
    pub front: Seq,
    pub runs: ArrayVec<SignatureRun, { MESSAGE_BYTES / size_of::<SignatureRun>() }>,
}

pub(crate) enum SignatureError {
    /// The signature that the log has for an operation differs from one that has just come.
    Mismatch { operation: u64, known: SignatureRun, new: SignatureRun },
    /// The neighbour has broken the protocol.
    Protocol,
}

struct Neighbour {
    node: Node,
    /// How many signatures have been sent to it, and how many received from it.
    sent: u64,
    received: u64,
    /// Its oldest entry as it last reported that, and ours as last reported to it.
    their_front: u64,
    announced_front: u64,
}

pub(crate) struct SignatureLog {
    /// The operation of the first entry.
    front: u64,
    entries: VecDeque<SignatureRun>,
    /// How many operations this node has opened. An entry stays at least until its operation is opened.
    opened: u64,
    neighbours: Vec<Neighbour>,
}

impl SignatureLog {
    /// An empty log, whose next operation is `first` here and on every neighbour.
    pub fn new(neighbours: impl Iterator<Item = Node>, first: u64) -> Self {
        let neighbours = neighbours.map(|node| Neighbour {
            node,
            sent: first,
            received: first,
            their_front: first,
            announced_front: first,
        });
        Self { front: first, entries: VecDeque::new(), opened: first, neighbours: neighbours.collect() }
    }

    /// How many operations have been checked with every neighbour.
    pub fn front(&self) -> u64 {
        self.front
    }

    fn end(&self) -> u64 {
        self.front + self.entries.len() as u64
    }

    /// Whether `operation` may start.
    #[inline]
    pub fn has_room_for(&self, operation: u64) -> bool {
        operation < self.front + WINDOW
    }

    /// The signature of the next operation that this node will open, if a rank on another node has posted it.
    pub fn next_posted_remotely(&self) -> Option<&SignatureRun> {
        self.entries.get((self.opened - self.front) as usize)
    }

    /// Takes the signature of the operation that this node has just opened.
    #[inline]
    pub fn on_local(&mut self, signature: WireSignature, rank: Rank) -> Result<(), SignatureError> {
        self.opened += 1;
        if self.neighbours.is_empty() {
            self.front = self.opened;
            return Ok(());
        }
        self.insert(self.opened - 1, SignatureRun { signature, rank, count: 1 })?;
        self.drop_old_entries();
        Ok(())
    }

    fn insert(&mut self, operation: u64, new: SignatureRun) -> Result<(), SignatureError> {
        match self.entries.get((operation - self.front) as usize) {
            Some(&known) if known.signature != new.signature => {
                Err(SignatureError::Mismatch { operation, known, new })
            }
            Some(_) => Ok(()),
            None => {
                self.entries.push_back(SignatureRun { count: 1, ..new });
                Ok(())
            }
        }
    }

    /// Takes a neighbour's [`SignatureBatch`], with the runs as they travel.
    pub fn on_batch(&mut self, from: Node, front: Seq, runs: &[u8]) -> Result<(), SignatureError> {
        let index = self.neighbours.iter().position(|n| n.node == from).ok_or(SignatureError::Protocol)?;
        let Neighbour { their_front, announced_front, sent, .. } = self.neighbours[index];
        let front = front.number(their_front);
        if !(their_front..=sent).contains(&front) {
            return Err(SignatureError::Protocol);
        }
        self.neighbours[index].their_front = front;
        for run in runs.chunks(size_of::<SignatureRun>()) {
            let run = SignatureRun::read_from_bytes(run).map_err(|_| SignatureError::Protocol)?;
            let first = self.neighbours[index].received;
            let end = first + u64::from(run.count);
            if end > announced_front + WINDOW {
                return Err(SignatureError::Protocol);
            }
            (first..end).try_for_each(|operation| self.insert(operation, run))?;
            self.neighbours[index].received = end;
        }
        self.drop_old_entries();
        Ok(())
    }

    fn drop_old_entries(&mut self) {
        let front = self.neighbours.iter().map(|n| n.sent.min(n.received)).fold(self.opened, u64::min);
        self.entries.drain(..(front - self.front) as usize);
        self.front = front;
    }

    /// How many signatures wait for `neighbour` and fit its window.
    fn sendable(&self, neighbour: &Neighbour) -> u64 {
        self.end().min(neighbour.their_front + WINDOW) - neighbour.sent
    }

    /// `None` if there is nothing to send; otherwise whether it should go at once.
    #[inline]
    pub fn urgency(&self) -> Option<bool> {
        let weight =
            |n: &Neighbour| if self.front - n.announced_front >= URGENT { URGENT } else { self.sendable(n) };
        self.neighbours.iter().map(weight).max().filter(|&most| most > 0).map(|most| most >= URGENT)
    }

    /// The next message, and the node that it is for.
    pub fn next_batch(&mut self) -> Option<(Node, SignatureBatch)> {
        let index = self
            .neighbours
            .iter()
            .position(|n| self.sendable(n) > 0 || self.front - n.announced_front >= URGENT)?;
        let neighbour = &self.neighbours[index];
        let mut runs = ArrayVec::new();
        let mut sent = neighbour.sent;
        for entry in
            self.entries.range((sent - self.front) as usize..).take(self.sendable(neighbour) as usize)
        {
            let continues =
                |run: &&mut SignatureRun| (run.signature, run.rank) == (entry.signature, entry.rank);
            if let Some(run) = runs.last_mut().filter(continues) {
                run.count += 1;
            } else if runs.try_push(*entry).is_err() {
                break;
            }
            sent += 1;
        }
        let batch = SignatureBatch { front: Seq::of(self.front), runs };
        let neighbour = &mut self.neighbours[index];
        (neighbour.sent, neighbour.announced_front) = (sent, self.front);
        let node = neighbour.node;
        self.drop_old_entries();
        Some((node, batch))
    }
}
