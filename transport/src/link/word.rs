//! The 64-bit atomic words that every shared structure is made of, and views of a mapping as such words.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::Mapping;

/// A 64-bit atomic. The structures are generic over it so that loom can check the real code.
pub(crate) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fetch_add(&self, value: u64, order: Ordering) -> u64;
    fn fetch_or(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);
}

macro_rules! word {
    ($atomic:ty, $fence:path) => {
        impl Word for $atomic {
            #[inline]
            fn load(&self, order: Ordering) -> u64 {
                self.load(order)
            }
            #[inline]
            fn store(&self, value: u64, order: Ordering) {
                self.store(value, order);
            }
            #[inline]
            fn swap(&self, value: u64, order: Ordering) -> u64 {
                self.swap(value, order)
            }
            #[inline]
            fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
                self.fetch_add(value, order)
            }
            #[inline]
            fn fetch_or(&self, value: u64, order: Ordering) -> u64 {
                self.fetch_or(value, order)
            }
            #[inline]
            fn fence(order: Ordering) {
                $fence(order);
            }
        }
    };
}

word!(AtomicU64, std::sync::atomic::fence);
#[cfg(test)]
word!(loom::sync::atomic::AtomicU64, loom::sync::atomic::fence);

/// A word that publishes the payload after it: one entry of the descriptor ring or the completion table.
#[repr(C, align(256))]
pub(crate) struct Entry<W = AtomicU64> {
    pub word: W,
    pub payload: [W; 31],
}

/// The distance between entries.
pub(crate) const ENTRY_BYTES: usize = 256;

const _: () = assert!(size_of::<Entry>() == ENTRY_BYTES);

/// The first `count` entries of `mapping`.
#[inline]
#[allow(unsafe_code)]
pub(crate) fn entries(mapping: &Mapping, count: usize) -> &[Entry] {
    let span =
        mapping.span().get(0, count.saturating_mul(ENTRY_BYTES)).expect("the entries lie in the mapping");
    // SAFETY: the range is page-aligned and lives as long as the borrow, and entries are only atomics,
    // which hold any bits and may change at any time.
    unsafe { std::slice::from_raw_parts(span.start().cast(), count) }
}

/// The words that cover `bytes` bytes at `offset` of `mapping`. The offset is a whole number of words.
#[cfg(feature = "doca")]
#[inline]
#[allow(unsafe_code)]
pub(crate) fn words(mapping: &Mapping, offset: usize, bytes: usize) -> &[AtomicU64] {
    const WORD_BYTES: usize = size_of::<AtomicU64>();
    let span = mapping.span().get(offset, bytes.next_multiple_of(WORD_BYTES));
    let span = span.filter(|_| offset.is_multiple_of(WORD_BYTES)).expect("the words lie in the mapping");
    // SAFETY: the range is aligned and lives as long as the borrow, and atomics may change at any time.
    unsafe { std::slice::from_raw_parts(span.start().cast(), span.len() / WORD_BYTES) }
}

/// Stores `bytes`, padded with zeros to whole words.
#[inline]
pub(crate) fn store_bytes<W: Word>(words: &[W], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    for (word, bytes) in words.iter().zip(whole) {
        word.store(u64::from_le_bytes(*bytes), Ordering::Relaxed);
    }
    if !rest.is_empty() {
        let value = rest.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        words[whole.len()].store(value, Ordering::Relaxed);
    }
}

/// Fills `bytes`, which are whole words, reading each word once.
#[inline]
pub(crate) fn load_bytes<W: Word>(words: &[W], bytes: &mut [u8]) {
    for (word, bytes) in words.iter().zip(bytes.as_chunks_mut().0) {
        *bytes = word.load(Ordering::Relaxed).to_le_bytes();
    }
}
