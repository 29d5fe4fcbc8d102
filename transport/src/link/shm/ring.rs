//! The descriptor ring: any thread of the host writes, and the agent reads.
//!
//! An entry's word is a stamp: the position of the descriptor that it holds. Each side keeps its own
//! position in private memory, so a small descriptor moves one cache line. There is no flow control,
//! because a descriptor holds a request slot until it completes and the ring has an entry for each slot.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use outboard_proto::{Descriptor, Head};
use zerocopy::IntoBytes;

use crate::link::LinkError;
use crate::link::word::{Entry, Word, load_bytes, store_bytes};

/// Positions start just below the limit, so that they wrap early in every run.
pub(super) const FIRST_POSITION: u64 = u64::MAX - 2;

/// A view of a ring, whose length is a power of two.
pub(super) struct Ring<'a, W = AtomicU64>(pub &'a [Entry<W>]);

impl<W: Word> Ring<'_, W> {
    /// Makes the ring empty, by stamping each entry as if it had been used one ring length earlier.
    pub fn clear(&self) {
        for position in (0..self.0.len() as u64).map(|index| FIRST_POSITION.wrapping_add(index)) {
            self.entry(position).word.store(self.previous_stamp(position), Relaxed);
        }
    }

    /// Writes a descriptor at the position that `tail` hands out.
    #[inline]
    pub fn push(&self, tail: &W, descriptor: &Descriptor) {
        // AcqRel: the agent's read of this entry's previous descriptor must come before these writes. A completion
        // proves that read, but another posting thread may be the one that saw the completion.
        let position = tail.fetch_add(1, AcqRel);
        let entry = self.entry(position);
        store_bytes(&entry.payload, descriptor.used());
        // Release: the agent that sees the stamp also sees the descriptor, the input and the region table.
        entry.word.store(position, Release);
    }

    /// Whether [`pop`](Self::pop) would find nothing at `head`.
    #[inline]
    pub fn is_empty(&self, head: u64) -> bool {
        self.entry(head).word.load(Relaxed) == self.previous_stamp(head)
    }

    /// Copies out the descriptor at `head`, if it is there, reading each word once.
    #[inline]
    pub fn pop(&self, head: &mut u64, into: &mut Descriptor) -> Result<bool, LinkError> {
        let entry = self.entry(*head);
        // Acquire: pairs with the stamp in `push`.
        match entry.word.load(Acquire) {
            stamp if stamp == self.previous_stamp(*head) => return Ok(false),
            stamp if stamp != *head => return Err(corrupt()),
            _ => {}
        }
        let (fixed, body) = entry.payload.split_at(size_of::<Head>() / 8);
        load_bytes(fixed, into.head.as_mut_bytes());
        let len = into.body().len().next_multiple_of(8);
        load_bytes(body, &mut into.body[..len]);
        *head = head.wrapping_add(1);
        Ok(true)
    }

    #[inline]
    fn entry(&self, position: u64) -> &Entry<W> {
        &self.0[position as usize & (self.0.len() - 1)]
    }

    #[inline]
    fn previous_stamp(&self, position: u64) -> u64 {
        position.wrapping_sub(self.0.len() as u64)
    }
}

#[cold]
fn corrupt() -> LinkError {
    LinkError::Broken("the client has overwritten its descriptor ring".into())
}
