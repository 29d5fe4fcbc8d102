//! The header of everything that agents send each other.

use strum::FromRepr;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::WireSignature;

/// The largest payload of a message. Longer data is written to a buffer that the receiver has named in a clear-to-send.
pub const MESSAGE_BYTES: usize = 4096;

/// The tag of a [`FrameKind::Heartbeat`] that carries a message of a team's handover. Its `extent` is the index of the
/// receiver's node.
pub const HANDOVER_TAG: u64 = 2;

/// An operation's sequence number within its team, as it is sent: 32 bits that wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Seq(u32);

impl Seq {
    /// Teams start just below the 32-bit limit, so that every run exercises the wrap.
    const FIRST: u32 = u32::MAX - 3;

    /// The sequence number of a team's operation `number`, counted from 0.
    #[inline]
    pub fn of(number: u64) -> Self {
        Self(Self::FIRST.wrapping_add(number as u32))
    }

    /// Recovers the full operation number: the one nearest to `near` that has this sequence number.
    #[inline]
    pub fn number(self, near: u64) -> u64 {
        near.wrapping_add_signed((self.0.wrapping_sub(Self::of(near).0) as i32).into())
    }
}

/// What a header announces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
#[non_exhaustive]
pub enum FrameKind {
    /// Eager data, carried in the message. It uses one of the sender's eager credits.
    Eager = 1,
    /// Clear-to-send: the receiver has a buffer ready for one piece of data.
    ClearToSend,
    /// Data carried in the message, in answer to a clear-to-send.
    ClearedData,
    /// Data that was written to the buffer which a clear-to-send named.
    Put,
    /// Carries eager credits and nothing else.
    Credit,
    /// A team's control message.
    Control,
    /// A leave notice: the sender does not have the team, and will write nothing more for it.
    LeaveNotice,
    /// The sender is alive. It belongs to no team, unless it has the [`HANDOVER_TAG`].
    Heartbeat,
    /// A query about a team's state, or its reply. `tag` identifies the survey.
    Survey,
    /// A step in connecting a team's own queue pairs. It is sent only to an agent whose hello has offered those.
    DirectSetup,
}

/// The id of a copy, a reduction, a put or a posted receive that is under way, like the id of a work request in verbs.
///
/// The ids are small, so they index tables, and each is used again once its work has ended.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
)]
#[repr(transparent)]
pub struct WorkRequestId(pub u32);

impl WorkRequestId {
    /// The id's position in a table.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A remote descriptor: names the receiver's buffer for one transfer, in the terms of the fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RemoteDescriptor {
    /// The remote address, on a fabric that writes memory.
    pub address: u64,
    /// The remote key, on a fabric that writes memory.
    pub key: u32,
    /// The receiver's id for the transfer.
    pub work_id: WorkRequestId,
}

/// The header of everything that agents send each other.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// A [`FrameKind`].
    pub kind: u8,
    /// The eager credits that the sender gives to the receiver with this message.
    pub credits: u8,
    /// Which frame of a put this is, on a fabric that sends a put as several frames. Otherwise it is zero.
    pub stage: u16,
    /// The length of the payload. In a clear-to-send, it is the length of the data that the receiver expects.
    pub bytes: u32,
    /// The team's id.
    pub team: u64,
    /// The index of the sender's node in that team.
    pub from: u32,
    /// The operation.
    pub seq: Seq,
    /// Distinguishes the transfers of one operation between the same two nodes.
    pub tag: u64,
    /// The length of the whole block that the data belongs to, where ranks give their own lengths.
    pub extent: u64,
    /// A digest of the signatures of this operation and all earlier ones.
    pub digest: u64,
    /// The operation's signature.
    pub signature: WireSignature,
    /// The receiver's buffer, in a clear-to-send and in the put that answers it.
    pub remote: RemoteDescriptor,
}

const _: () = assert!(size_of::<Header>() == 88);

impl Header {
    /// The length of the payload that follows or accompanies this header.
    #[inline]
    pub fn payload_bytes(&self) -> usize {
        if self.kind == FrameKind::ClearToSend as u8 { 0 } else { self.bytes as usize }
    }
}
