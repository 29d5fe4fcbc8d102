//! The completion table: one [`Entry`] for each request slot, in the host's memory.
//!
//! An entry is the completion's word and then its body. Whoever fills it, a processor or a device, writes
//! the word last.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use outboard_proto::{Completion, CompletionStatus, HandoverNotice, INLINE_BYTES, REQUEST_SLOTS};

use super::word::{ENTRY_BYTES, Entry, Word, entries, load_bytes, store_bytes};
use crate::Mapping;

/// The size of a table.
pub(crate) const TABLE_BYTES: usize = REQUEST_SLOTS * ENTRY_BYTES;

/// A view of a table. A zeroed one has no completion.
pub(crate) struct Table<'a, W = AtomicU64>(pub &'a [Entry<W>]);

impl<'a> Table<'a> {
    /// The table in the first [`TABLE_BYTES`] of `mapping`.
    #[inline]
    pub fn at_start_of(mapping: &'a Mapping) -> Self {
        Self(entries(mapping, REQUEST_SLOTS))
    }

    /// Removes the handover notice, from a table that no agent writes at present.
    pub fn clear_notice(&self) {
        self.0[usize::from(HandoverNotice::SLOT)].word.store(0, Release);
    }

    /// Copies the completions of all requests to a table in which none has been posted yet.
    pub fn copy_to(&self, other: &Table<'_>) {
        for (from, to) in self.0.iter().zip(other.0).take(HandoverNotice::SLOT.into()) {
            let words = from.payload.iter().zip(&to.payload).chain([(&from.word, &to.word)]);
            words.for_each(|(from, to)| to.store(from.load(Acquire), Release));
        }
    }
}

/// The host's view of a table that a device fills.
#[cfg(any(feature = "verbs", feature = "doca"))]
pub(crate) struct DeviceTable<'a>(pub &'a Mapping);

#[cfg(any(feature = "verbs", feature = "doca"))]
impl DeviceTable<'_> {
    /// As [`Table::is_complete`].
    #[inline]
    pub fn is_complete(&self, slot: u16, generation: u32) -> bool {
        let complete = Table::at_start_of(self.0).is_complete(slot, generation);
        if complete {
            crate::memory::after_device_wrote();
        }
        complete
    }

    /// As [`Table::read`].
    #[inline]
    pub fn read<'b>(
        &self,
        slot: u16,
        generation: u32,
        body: &'b mut [u8; INLINE_BYTES],
    ) -> Option<(CompletionStatus, &'b [u8])> {
        self.is_complete(slot, generation).then_some(())?;
        Table::at_start_of(self.0).read(slot, generation, body)
    }
}

impl<W: Word> Table<'_, W> {
    /// Publishes a completion.
    #[inline]
    pub fn write(&self, completion: &Completion<'_>) {
        let entry = &self.0[usize::from(completion.slot)];
        store_bytes(&entry.payload, completion.body);
        // Release: a host that sees the word also sees the body and the results, and may overwrite the input.
        entry.word.store(completion.word(), Release);
    }

    /// Whether `generation` of `slot` has ended.
    #[inline]
    pub fn is_complete(&self, slot: u16, generation: u32) -> bool {
        self.word(slot, generation).is_some()
    }

    /// The status and body of `generation` of `slot`, if it has ended.
    #[inline]
    pub fn read<'b>(
        &self,
        slot: u16,
        generation: u32,
        body: &'b mut [u8; INLINE_BYTES],
    ) -> Option<(CompletionStatus, &'b [u8])> {
        let (status, len) = self.word(slot, generation)?;
        load_bytes(&self.0[usize::from(slot)].payload, &mut body[..len.next_multiple_of(8)]);
        Some((status, &body[..len]))
    }

    #[inline]
    fn word(&self, slot: u16, generation: u32) -> Option<(CompletionStatus, usize)> {
        // Acquire: the caller goes on to read the body and the results.
        Completion::read_word(self.0.get(usize::from(slot))?.word.load(Acquire), generation)
    }
}
