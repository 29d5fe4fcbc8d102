//! The one record that each side sends when a connection is made.

use outboard_proto::{NodeId, PROTOCOL};
use ring::hmac;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"outboard";

/// The most that a fabric can send along.
pub(crate) const BLOB_BYTES: usize = 184;

/// The secret that a cluster's agents share.
#[derive(Clone, Debug)]
pub struct FabricKey(hmac::Key);

impl FabricKey {
    /// A key from random bytes.
    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }
}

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
    /// How the sender proves itself: 0 for not at all, 1 for HMAC-SHA256.
    scheme: u8,
    blob_bytes: u16,
    pub from: u64,
    pub to: u64,
    /// Grows with each hello of the sender, which tells a late call from a new one.
    pub serial: u64,
    proof: [u8; 32],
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

    /// What a proof covers: all else that it says, and the proof of the hello that it answers.
    fn covered(&self, answers: Option<&Self>) -> Self {
        Self { proof: answers.map_or([0; 32], |call| call.proof), ..*self }
    }

    pub fn signed(mut self, key: Option<&FabricKey>, answers: Option<&Self>) -> Self {
        if let Some(FabricKey(key)) = key {
            self.scheme = 1;
            let proof = hmac::sign(key, self.covered(answers).as_bytes());
            self.proof.copy_from_slice(proof.as_ref());
        }
        self
    }

    /// What it says, or why it is not understood or believed.
    pub fn purpose(&self, key: Option<&FabricKey>, answers: Option<&Self>) -> Result<Purpose, &'static str> {
        use Purpose::*;
        let purpose = [Call, Probe, Accept, Decline].into_iter().find(|&known| known as u8 == self.purpose);
        let is_proven = |FabricKey(key): &FabricKey| {
            hmac::verify(key, self.covered(answers).as_bytes(), &self.proof).is_ok()
        };
        match purpose {
            _ if self.magic != MAGIC => Err("it is not an outboard fabric"),
            _ if self.protocol != PROTOCOL => {
                Err("it speaks another protocol; run one release on all agents")
            }
            _ if self.scheme != u8::from(key.is_some()) || !key.is_none_or(is_proven) => {
                Err("its credentials differ; give every agent the same agent.pem")
            }
            Some(purpose) if usize::from(self.blob_bytes) <= BLOB_BYTES => Ok(purpose),
            _ => Err("its hello is malformed"),
        }
    }

    pub fn blob(&self) -> &[u8] {
        &self.blob[..BLOB_BYTES.min(self.blob_bytes.into())]
    }
}
