//! The host memory that the card reads and writes, and the messages of the link.
//!
//! The mailbox holds the completion table, a ring of descriptors, the counts `posted` and `received`, and a directory
//! of the host's exported buffers. The agent keeps a copy of it on the card, the mirror.
//!
//! To post, the host writes the descriptor into the ring and advances `posted`. It then sends the ring's entry as a
//! Comch message, unless a whole window of its messages is beyond `received`, which would risk overflowing the server's
//! queue. After every half window of messages the agent writes `received`, then reads `posted`, and fetches by DMA the
//! descriptors that no message has brought. No post is missed: either the host sees the new `received` and sends its
//! message, or the agent's read sees the new `posted`.
//!
//! A host that closes its link first waits for `arrived` to pass the descriptors that the agent has to fetch, since the
//! mailbox goes with the link. The last of them is often a team's close.
//!
//! A buffer's key names an entry of the directory, which the agent fetches when it first meets that key.

use std::io;
use std::sync::atomic::AtomicU64;

use outboard_proto::{Descriptor, REQUEST_SLOTS};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Mapping;
use crate::direct::PATTERN_BYTES;
use crate::link::table::TABLE_BYTES;
use crate::link::word::{ENTRY_BYTES, words};

/// Offsets in the mailbox. The completion table is at offset 0.
const RING: usize = TABLE_BYTES;
pub const POSTED: usize = RING + REQUEST_SLOTS * ENTRY_BYTES;
pub const RECEIVED: usize = POSTED + 128;
/// The memory of the direct path's self-test, which starts with the [`test_pattern`].
pub const SELF_TEST: usize = RECEIVED - 3 * PATTERN_BYTES;
/// The position after the last descriptor that the agent has a copy of. It is written together with `received`.
pub const ARRIVED: usize = RECEIVED + WORD_BYTES;
const DIRECTORY: usize = RECEIVED + 128;
pub const WORD_BYTES: usize = size_of::<u64>();

/// A key is an index below this, plus a multiple of it that changes with each use of that index.
pub const MAX_REGIONS: u32 = 2048;

/// Positions start just below the limit, so that they wrap early in every run.
pub const FIRST_POSITION: u64 = u64::MAX - 2;

/// The hint of an agent that wants memory exported for its queue pairs too.
pub const WANTS_RDMA_ACCESS: &[u8] = b"rdma";

/// What a host that has followed that hint writes at [`SELF_TEST`], in its mailbox at `address`.
pub fn test_pattern(address: u64) -> [u8; PATTERN_BYTES] {
    zerocopy::transmute!([u64::from_le_bytes(*b"outboard"), address, !address, address.rotate_left(32)])
}

/// Where the descriptor at `position` is.
pub fn ring_entry(position: u64) -> usize {
    RING + position as usize % REQUEST_SLOTS * ENTRY_BYTES
}

/// Where the [`DirectoryEntry`] with this index is. The mailbox ends at that of [`MAX_REGIONS`].
pub fn directory_entry(index: u32) -> usize {
    DIRECTORY + index as usize * size_of::<DirectoryEntry>()
}

/// The word at `offset` of a mailbox, or of the agent's mirror of one.
#[inline]
pub fn word(mapping: &Mapping, offset: usize) -> &AtomicU64 {
    &words(mapping, offset, WORD_BYTES)[0]
}

/// One exported buffer: its key, and the first `len` bytes of `export`, from which the agent imports it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct DirectoryEntry {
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
pub struct DocaOffer {
    pub mailbox: u64,
}

/// The agent's answer. The server's name follows it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct DocaAnswer {
    pub secret: Secret,
    pub quota_bytes: u64,
    pub quota_regions: u32,
    pub window: u32,
}

pub fn decode<T: FromBytes>(bytes: &[u8]) -> io::Result<(T, &[u8])> {
    let text = "the doca link's set-up is malformed; use the same release of the library and the agent";
    T::read_from_prefix(bytes).map_err(|_| io::Error::new(io::ErrorKind::InvalidData, text))
}
