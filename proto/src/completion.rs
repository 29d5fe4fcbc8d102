//! The agent's answer to one descriptor.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The reply to a quiesce.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct QuiesceReport {
    /// The operations that every rank had posted, which are now complete on all.
    pub drained: u64,
    /// The most that a rank has posted.
    pub most_posted: u64,
    /// One more than the last operation that is complete on any rank.
    pub most_completed: u64,
    /// The time from this rank's call until its agent knew which operations to drain.
    pub agree_ns: u64,
    /// The time from then until every agent had drained them.
    pub drain_ns: u64,
}

/// The reply to a shrink.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ShrinkReport {
    /// The id of the shrunk team.
    pub id: u64,
    /// The handle that names the shrunk team in this client's descriptors.
    pub handle: u32,
    /// This rank's number in the shrunk team.
    pub rank: u32,
}

/// Which way payload has taken on one agent, in bytes. It is the reply to `Opcode::PayloadCounts`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct PayloadCounts {
    /// What has been written into the pool: fetched, received or reduced.
    pub staged_bytes: u64,
    /// What an RDMA fabric has sent from the ranks' buffers, or received into them.
    pub direct_bytes: u64,
}

/// The last completion that an agent writes before it is replaced. The client then attaches to the successor, and posts
/// again each request that has not completed. A later release may append to it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct HandoverNotice {
    /// How long the successor may take to start.
    pub timeout_ms: u32,
}

impl HandoverNotice {
    /// Its slot in the completion table. A client that follows handovers posts nothing there.
    pub const SLOT: u16 = crate::REQUEST_SLOTS as u16 - 1;
    /// Its generation, which never changes. The client clears the slot when it attaches again.
    pub const GENERATION: u32 = 0;
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum CompletionStatus {
    /// It succeeded. The body is the output of an inline collective, or the reply to a team call.
    Done = 1,
    /// It failed, and the agent will not touch its buffers again. The body is an encoded `Fault`.
    Failed,
}

/// The agent's answer to one descriptor.
///
/// In the completion table it is one 8-byte [word](Completion::word) followed by the body. The word is
/// written last, and is all that a waiting rank reads.
#[derive(Clone, Copy, Debug)]
pub struct Completion<'a> {
    /// The descriptor's slot.
    pub slot: u16,
    /// The descriptor's generation.
    pub generation: u32,
    /// How it ended.
    pub status: CompletionStatus,
    /// At most `INLINE_BYTES`.
    pub body: &'a [u8],
}

impl Completion<'_> {
    /// The generation in the high half, the body's length in bits 8 to 15, and the status in the low byte.
    #[inline]
    pub fn word(&self) -> u64 {
        u64::from(self.generation) << 32 | (self.body.len() as u64) << 8 | self.status as u64
    }

    /// The status and the body's length, if `word` answers `generation`.
    #[inline]
    pub fn read_word(word: u64, generation: u32) -> Option<(CompletionStatus, usize)> {
        let status = match word as u8 {
            _ if (word >> 32) as u32 != generation => return None,
            0 => return None,
            1 => CompletionStatus::Done,
            _ => CompletionStatus::Failed,
        };
        Some((status, crate::INLINE_BYTES.min((word >> 8) as u8 as usize)))
    }
}
