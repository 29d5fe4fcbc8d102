//! The header of everything that agents send each other.

use strum::FromRepr;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::WireSignature;

/// The most payload in a message. Longer data is put into a place that the receiver has granted.
pub const MESSAGE_BYTES: usize = 4096;

/// An operation's position in its team, as it travels: 32 bits that wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Seq(u32);

impl Seq {
    /// Teams start just below the limit, so that every run crosses it.
    const FIRST: u32 = u32::MAX - 3;

    /// The sequence number of a team's operation `number`, counted from 0.
    #[inline]
    pub fn of(number: u64) -> Self {
        Self(Self::FIRST.wrapping_add(number as u32))
    }

    /// The operation nearest to `near` that has this sequence number.
    #[inline]
    pub fn number(self, near: u64) -> u64 {
        near.wrapping_add_signed((self.0.wrapping_sub(Self::of(near).0) as i32).into())
    }
}

/// What a header announces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
#[non_exhaustive]
pub enum Kind {
    /// Data in the message itself, paid for with a standing credit.
    Eager = 1,
    /// The receiver is ready for one piece of data.
    Grant,
    /// Data in the message itself, in answer to a grant.
    Granted,
    /// Data that was put where a grant said.
    Put,
    /// Only standing credits.
    Credit,
    /// A team's control message.
    Control,
    /// The sender no longer knows the team, and will write nothing more for it.
    Gone,
    /// The sender is alive. It belongs to no team.
    Heartbeat,
    /// A question about how a team stands, or an answer. `tag` names the survey.
    Survey,
}

/// Where granted data goes, in the terms of the receiver's fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Landing {
    /// The remote address, on a fabric that writes memory.
    pub address: u64,
    /// The remote key, on a fabric that writes memory.
    pub key: u32,
    /// The receiver's name for the transfer.
    pub ticket: u32,
}

/// The header of everything that agents send each other.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// A [`Kind`].
    pub kind: u8,
    /// Standing credits that the sender hands over with it.
    pub credits: u8,
    /// For a fabric that makes a put in several frames; otherwise zero.
    pub stage: u16,
    /// The length of the payload; for `Grant`, of the data in question.
    pub bytes: u32,
    /// The team's id.
    pub team: u64,
    /// The sender's vertex in that team.
    pub from: u32,
    /// The operation.
    pub seq: Seq,
    /// Tells apart the transfers of one operation from one vertex to another.
    pub tag: u64,
    /// The length of the whole block that the data belongs to, where ranks give their own lengths.
    pub extent: u64,
    /// Stands for the signatures of this operation and all before it.
    pub digest: u64,
    /// The operation's signature.
    pub signature: WireSignature,
    /// For `Grant` and `Put`.
    pub landing: Landing,
}

const _: () = assert!(size_of::<Header>() == 88);

impl Header {
    /// The length of the payload that follows or accompanies this header.
    #[inline]
    pub fn payload_bytes(&self) -> usize {
        if self.kind == Kind::Grant as u8 { 0 } else { self.bytes as usize }
    }
}
