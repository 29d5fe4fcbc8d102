//! The host memory that the card reads and writes, and the messages of the link.
//!
//! The host puts each descriptor in the ring, advances `posted`, and sends the ring's entry as a message if
//! fewer than a window of its messages are unheard. After every half window the agent writes `heard`, then reads
//! `posted`, and fetches the descriptors that no message has brought. So a post either sees the new `heard` and
//! sends, or is seen by that read.
//!
//! A buffer's key names an entry of the directory, which the agent fetches when it first meets that key.

use std::io;
use std::sync::atomic::AtomicU64;

use outboard_proto::{Descriptor, REQUEST_SLOTS};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Mapping;
use crate::link::table::TABLE_BYTES;
use crate::link::word::{ENTRY_BYTES, words};

/// The completion table comes first.
const RING: usize = TABLE_BYTES;
pub const POSTED: usize = RING + REQUEST_SLOTS * ENTRY_BYTES;
pub const HEARD: usize = POSTED + 128;
const DIRECTORY: usize = HEARD + 128;
pub const WORD_BYTES: usize = size_of::<u64>();

/// A key is an index below this, plus a multiple of it that changes with each use of that index.
pub const MAX_REGIONS: u32 = 2048;

/// Positions start just below the limit, so that every run crosses it.
pub const FIRST_POSITION: u64 = u64::MAX - 2;

/// Where the descriptor at `position` is.
pub fn ring_entry(position: u64) -> usize {
    RING + position as usize % REQUEST_SLOTS * ENTRY_BYTES
}

/// Where the [`Listing`] with this index is. The mailbox ends at that of [`MAX_REGIONS`].
pub fn listing(index: u32) -> usize {
    DIRECTORY + index as usize * size_of::<Listing>()
}

/// The word at `offset` of a mailbox, or of the agent's mirror of one.
#[inline]
pub fn word(mapping: &Mapping, offset: usize) -> &AtomicU64 {
    &words(mapping, offset, WORD_BYTES)[0]
}

/// One exported range.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Listing {
    pub key: u32,
    pub len: u32,
    pub export: [u8; 1024],
}

/// A message. It may be cut short: to the descriptor's bytes in use, or to `posted` alone.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Message {
    /// The position after the descriptor's.
    pub posted: u64,
    pub descriptor: Descriptor,
}

/// The host's first message, by which the server knows whose connection it is.
pub type Secret = [u8; 16];

/// The host's offer. The mailbox's export follows it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Offer {
    pub mailbox: u64,
}

/// The agent's answer. The server's name follows it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Answer {
    pub secret: Secret,
    pub quota_bytes: u64,
    pub quota_regions: u32,
    pub window: u32,
}

pub fn decode<T: FromBytes>(bytes: &[u8]) -> io::Result<(T, &[u8])> {
    let text = "the doca link's set-up is malformed; use the same release of the library and the agent";
    T::read_from_prefix(bytes).map_err(|_| io::Error::new(io::ErrorKind::InvalidData, text))
}
