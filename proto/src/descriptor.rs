//! One rank's fixed-size request.

use strum::FromRepr;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::WireSignature;

/// Requests that one client can have in flight, over all its teams.
///
/// The descriptor ring and the completion table both have this many entries. A descriptor takes a
/// request slot until it completes, so the ring cannot overflow and needs no flow control.
pub const REQUEST_SLOTS: usize = 1024;

/// The most payload that rides in a descriptor or a completion.
pub const INLINE_BYTES: usize = 208;

/// The longest description of a team that may come through a host link. That is enough for a few thousand ranks, and
/// takes half of the request slots that collectives leave free.
pub const MAX_JOIN_BYTES: usize = 32 * INLINE_BYTES;

/// The body of a close whose result the rank does not want. The agent completes it at once, and closes the team in its
/// own time, so that the close holds no request slot while it waits for the other ranks.
pub const DETACHED_CLOSE: &[u8] = &[1];

/// What a descriptor asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
#[non_exhaustive]
pub enum Opcode {
    /// A collective. The body is three [`BufferRef`]s: input, output and table.
    Collective = 1,
    /// A collective whose input is the body, and whose output comes back in the completion.
    Inline,
    /// Leave the team, once the rank's earlier operations have ended and their signatures are checked.
    Close,
    /// Fail the team on every rank. The body is empty, or is the [`Fault`](crate::Fault) that the rank has met in the
    /// node stage, or is text that tells operators why.
    Abort,
    /// Finish what every rank has posted, and hold the rest. The reply is a `QuiesceReport`.
    Quiesce,
    /// End a quiesce.
    Resume,
    /// Join the team of the survivors. The timeout is the wait for live ranks, and the reply is a `ShrinkReport`.
    Shrink,
    /// After a shrink, asks which ranks of the old team are in the new one. The answer is a bit map, in which rank `r`
    /// is bit `r % 8` of byte `r / 8`. The body is a `u32`, the index of the first byte wanted, and the reply has as
    /// many bytes from there on as fit.
    Survivors,
    /// A collective of which the node's ranks do a part themselves. The body is as for [`Collective`](Self::Collective),
    /// and a buffer of [`MemoryKind::None`] is one that the agent leaves alone.
    NodeStage,
    /// A part of a team's description, other than the last, for the next [`Join`](Self::Join).
    JoinPart,
    /// Join the team whose description ends with the body. `team` holds the rank, and the reply is the team's handle.
    Join,
    /// After a join, test the connections that are already open to the team's other agents.
    Probe,
    /// Ask which way the team's payload has taken on this agent. The reply is a `PayloadCounts`.
    PayloadCounts,
}

impl Opcode {
    /// The highest opcode. An agent says which is its own, and those of the first release know none past `Survivors`.
    pub const LAST: Self = Self::PayloadCounts;
}

/// The part that every descriptor has.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Head {
    /// An [`Opcode`].
    pub opcode: u8,
    /// How many bytes of the body are in use.
    pub body_bytes: u8,
    /// The entry of the completion table in which the agent reports this request.
    pub slot: u16,
    /// The value that the completion's word will carry. It distinguishes this use of the slot from the previous one.
    pub generation: u32,
    /// The handle that joining the team returned.
    pub team: u32,
    /// How long the operation may take, or 0 for ever.
    pub timeout_ms: u32,
    /// What to run.
    pub signature: WireSignature,
}

/// One rank's request. With the ring's 8-byte stamp it fills 256 bytes, and 16 bytes of payload fit
/// the first cache line.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Descriptor {
    /// The fixed part.
    pub head: Head,
    /// Depends on the opcode.
    pub body: [u8; INLINE_BYTES],
}

const _: () = assert!(size_of::<Head>() == 40 && size_of::<Descriptor>() == 248);

impl Descriptor {
    /// A descriptor with `body`, which is at most [`INLINE_BYTES`] long.
    #[inline]
    pub fn new(head: Head, body: &[u8]) -> Self {
        let mut descriptor = Self::new_zeroed();
        descriptor.body[..body.len()].copy_from_slice(body);
        descriptor.head = Head { body_bytes: body.len() as u8, ..head };
        descriptor
    }

    /// The part of the body that is in use.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.body[..INLINE_BYTES.min(self.head.body_bytes.into())]
    }

    /// The head and the body in use: all that a link has to move.
    #[inline]
    pub fn used(&self) -> &[u8] {
        &self.as_bytes()[..size_of::<Head>() + self.body().len()]
    }
}

/// How a [`BufferRef`] names memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u32)]
#[non_exhaustive]
pub enum MemoryKind {
    /// No memory that the agent can reach.
    None,
    /// `key` is a region that the client shared or exported, and `address` is a place in it.
    Region,
    /// `address` is in the client's own address space.
    Process,
    /// `key` is an RDMA remote key.
    Rdma,
}

/// How a driver can reach a buffer. The pool and mapped buffers are *local* memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Access {
    /// By loads and stores, so values can live there and need no slot.
    #[default]
    Mapped,
    /// By copies to and from any local memory, which the kernel makes.
    Copied,
    /// Only by copies to and from the pool, which the host link's device makes, and on the direct path.
    Device,
    /// Not at all, because the node's ranks read or write it themselves. A store to it is left out.
    OnHost,
}

/// Host memory, in the terms of the client's link.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct BufferRef {
    /// Where it starts.
    pub address: u64,
    /// Its length.
    pub bytes: u64,
    /// The key of the region or the RDMA remote key. It gives access to the memory, so it is never logged.
    pub key: u32,
    /// A [`MemoryKind`].
    pub kind: u32,
}

impl BufferRef {
    /// The `bytes` bytes that start `offset` bytes in.
    #[inline]
    pub fn slice(self, offset: u64, bytes: u64) -> Self {
        Self { address: self.address + offset, bytes, ..self }
    }
}

/// One block of a `v` collective.
///
/// A descriptor's table is an array of these, one for each rank of the team: the blocks of the input for
/// `ReduceScatterv` (which lie end to end) and at the root of `Scatterv`; those of the output for
/// `Allgatherv` and at the root of `Gatherv`; the input's and then the output's for `Alltoallv`. Other
/// ranks of `Scatterv` and `Gatherv` pass no table: their one buffer is their block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Extent {
    /// Bytes from the start of the buffer.
    pub offset: u64,
    /// The block's length.
    pub bytes: u64,
}
