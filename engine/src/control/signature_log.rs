//! Checks that all ranks posted the same signatures, even if they never exchange data.
//!
//! Every signature that a vertex learns, from its own ranks or from a neighbour, goes to all its neighbours
//! in the control tree. Two that differ therefore meet at some vertex, whether or not the ranks in between
//! have posted. An entry is dropped once it has crossed each edge in both directions, and a vertex stays
//! within [`WINDOW`] operations of its oldest entry, which bounds the memory.

use std::collections::VecDeque;

use arrayvec::ArrayVec;
use outboard_proto::{MESSAGE_BYTES, Seq, WireSignature};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const WINDOW: u64 = 1024;
/// This many unsent signatures, or this much unannounced room, are not left for the timer.
const URGENT: u64 = WINDOW / 4;

/// Consecutive operations with one signature, and a rank that posted them.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Run {
    pub signature: WireSignature,
    pub rank: u32,
    count: u32,
}

/// One message to a neighbour. The runs continue from where its last one ended.
pub(crate) struct Batch {
    /// The sender's oldest entry; it has room for `WINDOW` from there.
    pub front: Seq,
    pub runs: ArrayVec<Run, { MESSAGE_BYTES / size_of::<Run>() }>,
}

pub(crate) enum Objection {
    /// What was known of an operation, and what was just learnt.
    Differs { operation: u64, known: Run, new: Run },
    /// The neighbour broke the rules.
    Protocol,
}

struct Neighbour {
    vertex: u32,
    sent: u64,
    received: u64,
    /// Its front as last heard, and ours as last told.
    heard: u64,
    told: u64,
}

pub(crate) struct Ledger {
    /// The operation of the first entry.
    front: u64,
    entries: VecDeque<Run>,
    /// The operations that this vertex has taken up. Later entries stay until it has.
    own: u64,
    neighbours: Vec<Neighbour>,
}

impl Ledger {
    pub fn new(neighbours: impl Iterator<Item = u32>) -> Self {
        let neighbours =
            neighbours.map(|vertex| Neighbour { vertex, sent: 0, received: 0, heard: 0, told: 0 });
        Self { front: 0, entries: VecDeque::new(), own: 0, neighbours: neighbours.collect() }
    }

    fn end(&self) -> u64 {
        self.front + self.entries.len() as u64
    }

    /// Whether `operation` may start.
    #[inline]
    pub fn admits(&self, operation: u64) -> bool {
        operation < self.front + WINDOW
    }

    /// What other vertices have posted as this one's next operation.
    pub fn foreseen(&self) -> Option<&Run> {
        self.entries.get((self.own - self.front) as usize)
    }

    /// Enters this vertex's next operation.
    #[inline]
    pub fn take_up(&mut self, signature: WireSignature, rank: u32) -> Result<(), Objection> {
        self.own += 1;
        if self.neighbours.is_empty() {
            self.front = self.own;
            return Ok(());
        }
        self.enter(self.own - 1, Run { signature, rank, count: 1 })?;
        self.retire();
        Ok(())
    }

    fn enter(&mut self, operation: u64, new: Run) -> Result<(), Objection> {
        match self.entries.get((operation - self.front) as usize) {
            Some(&known) if known.signature != new.signature => {
                Err(Objection::Differs { operation, known, new })
            }
            Some(_) => Ok(()),
            None => {
                self.entries.push_back(Run { count: 1, ..new });
                Ok(())
            }
        }
    }

    pub fn receive(&mut self, from: u32, front: Seq, runs: &[u8]) -> Result<(), Objection> {
        let index = self.neighbours.iter().position(|n| n.vertex == from).ok_or(Objection::Protocol)?;
        let Neighbour { heard, told, sent, .. } = self.neighbours[index];
        let front = front.number(heard);
        if !(heard..=sent).contains(&front) {
            return Err(Objection::Protocol);
        }
        self.neighbours[index].heard = front;
        for run in runs.chunks(size_of::<Run>()) {
            let run = Run::read_from_bytes(run).map_err(|_| Objection::Protocol)?;
            let first = self.neighbours[index].received;
            let end = first + u64::from(run.count);
            if end > told + WINDOW {
                return Err(Objection::Protocol);
            }
            (first..end).try_for_each(|operation| self.enter(operation, run))?;
            self.neighbours[index].received = end;
        }
        self.retire();
        Ok(())
    }

    fn retire(&mut self) {
        let front = self.neighbours.iter().map(|n| n.sent.min(n.received)).fold(self.own, u64::min);
        self.entries.drain(..(front - self.front) as usize);
        self.front = front;
    }

    fn sendable(&self, neighbour: &Neighbour) -> u64 {
        self.end().min(neighbour.heard + WINDOW) - neighbour.sent
    }

    /// `None` if there is nothing to send; otherwise whether it should go at once.
    #[inline]
    pub fn is_urgent(&self) -> Option<bool> {
        let weight = |n: &Neighbour| if self.front - n.told >= URGENT { URGENT } else { self.sendable(n) };
        self.neighbours.iter().map(weight).max().filter(|&most| most > 0).map(|most| most >= URGENT)
    }

    /// The next message, and the vertex that it is for.
    pub fn next_batch(&mut self) -> Option<(u32, Batch)> {
        let index =
            self.neighbours.iter().position(|n| self.sendable(n) > 0 || self.front - n.told >= URGENT)?;
        let neighbour = &self.neighbours[index];
        let mut runs = ArrayVec::new();
        let mut sent = neighbour.sent;
        for entry in
            self.entries.range((sent - self.front) as usize..).take(self.sendable(neighbour) as usize)
        {
            let continues = |run: &&mut Run| (run.signature, run.rank) == (entry.signature, entry.rank);
            if let Some(run) = runs.last_mut().filter(continues) {
                run.count += 1;
            } else if runs.try_push(*entry).is_err() {
                break;
            }
            sent += 1;
        }
        let batch = Batch { front: Seq::of(self.front), runs };
        let neighbour = &mut self.neighbours[index];
        (neighbour.sent, neighbour.told) = (sent, self.front);
        let vertex = neighbour.vertex;
        self.retire();
        Some((vertex, batch))
    }
}
