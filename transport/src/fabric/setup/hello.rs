//! The one record that each side sends when a connection is made.

use outboard_proto::{NodeId, PROTOCOL};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"outboard";

/// The most that a fabric can send along.
pub(crate) const BLOB_BYTES: usize = 184;

/// What a hello says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The dialler wants a connection.
    Call = 1,
    /// The dialler only wants to know who listens.
    Probe,
    /// The connection stands.
    Accept,
    /// It does not: the listener is another node, was only probed, or has a call of its own that wins.
    Decline,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    magic: [u8; 8],
    protocol: u32,
    purpose: u8,
    /// How the sender proves itself. Zero, for not at all, is the only scheme.
    scheme: u8,
    blob_bytes: u16,
    pub from: u64,
    pub to: u64,
    /// Grows with each hello of the sender, which tells a late call from a new one.
    pub serial: u64,
    /// For a scheme's challenge.
    nonce: [u8; 32],
    blob: [u8; BLOB_BYTES],
}

const _: () = assert!(size_of::<Hello>() == 256);

impl Hello {
    pub fn new(purpose: Purpose, from: NodeId, to: NodeId, serial: u64, blob: &[u8]) -> Self {
        let (purpose, blob_bytes, from, to) = (purpose as u8, blob.len() as u16, from.0, to.0);
        let mut hello = Self {
            magic: MAGIC,
            protocol: PROTOCOL,
            purpose,
            blob_bytes,
            from,
            to,
            serial,
            ..Self::new_zeroed()
        };
        hello.blob[..blob.len()].copy_from_slice(blob);
        hello
    }

    /// What it says, or why it is not understood.
    pub fn purpose(&self) -> Result<Purpose, &'static str> {
        use Purpose::*;
        let purpose = [Call, Probe, Accept, Decline].into_iter().find(|&known| known as u8 == self.purpose);
        match purpose {
            _ if self.magic != MAGIC => Err("it is not an outboard fabric"),
            _ if self.protocol != PROTOCOL => {
                Err("it speaks another protocol; run one release on all agents")
            }
            _ if self.scheme != 0 => Err("it wants authentication that this release lacks"),
            Some(purpose) if usize::from(self.blob_bytes) <= BLOB_BYTES => Ok(purpose),
            _ => Err("its hello is malformed"),
        }
    }

    pub fn blob(&self) -> &[u8] {
        &self.blob[..BLOB_BYTES.min(self.blob_bytes.into())]
    }
}
