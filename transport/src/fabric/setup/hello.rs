//! The one record that each side sends when a connection is made.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use outboard_proto::{AgentId, PROTOCOL};
use ring::hmac;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"outboard";

/// The most private data that a backend can send in a hello.
pub(crate) const PRIVATE_DATA_BYTES: usize = 184;

/// The secret that a cluster's agents share. Its clones follow a [replacement](Self::replace).
#[derive(Clone, Debug)]
pub struct FabricKey(Arc<RwLock<Vec<hmac::Key>>>);

impl FabricKey {
    /// A key from random bytes.
    pub fn new(secret: &[u8]) -> Self {
        Self(Arc::new(RwLock::new(vec![hmac::Key::new(hmac::HMAC_SHA256, secret)])))
    }

    /// From now on, signs with the first of `secrets` and accepts any of them. There must be at least one.
    pub fn replace(&self, secrets: &[Vec<u8>]) {
        assert!(!secrets.is_empty());
        let keys = secrets.iter().map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret)).collect();
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = keys;
    }

    fn keys(&self) -> RwLockReadGuard<'_, Vec<hmac::Key>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a hello asks or replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HelloKind {
    /// The dialler wants a connection.
    Request = 1,
    /// The dialler only wants to know who listens.
    Probe,
    /// The listener accepts the connection.
    Accept,
    /// The listener declines: it is another agent, was only probed, or has a request of its own that wins.
    Decline,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    magic: [u8; 8],
    protocol: u32,
    kind: u8,
    /// How the hello is signed: 0 for not at all, 1 for HMAC-SHA256.
    scheme: u8,
    private_data_bytes: u16,
    pub from: u64,
    pub to: u64,
    /// Grows with each hello of the sender, which tells a delayed or replayed request from a new one.
    pub serial: u64,
    mac: [u8; 32],
    private_data: [u8; PRIVATE_DATA_BYTES],
}

const _: () = assert!(size_of::<Hello>() == 256);

impl Hello {
    pub fn new(kind: HelloKind, from: AgentId, to: AgentId, serial: u64, private_data: &[u8]) -> Self {
        let (kind, private_data_bytes, from, to) = (kind as u8, private_data.len() as u16, from.0, to.0);
        let mut hello = Self {
            magic: MAGIC,
            protocol: PROTOCOL,
            kind,
            private_data_bytes,
            from,
            to,
            serial,
            ..Self::new_zeroed()
        };
        hello.private_data[..private_data.len()].copy_from_slice(private_data);
        hello
    }

    /// What the MAC is computed over: every other field, and in a reply also the request's MAC.
    fn signed_part(&self, request: Option<&Self>) -> Self {
        Self { mac: request.map_or([0; 32], |request| request.mac), ..*self }
    }

    pub fn signed(mut self, key: Option<&FabricKey>, request: Option<&Self>) -> Self {
        if let Some(key) = key {
            self.scheme = 1;
            let mac = hmac::sign(&key.keys()[0], self.signed_part(request).as_bytes());
            self.mac.copy_from_slice(mac.as_ref());
        }
        self
    }

    /// The kind of the hello, or why it is rejected. For a reply, `request` is the hello that this agent sent.
    pub fn verify(&self, key: Option<&FabricKey>, request: Option<&Self>) -> Result<HelloKind, &'static str> {
        use HelloKind::*;
        let kind = [Request, Probe, Accept, Decline].into_iter().find(|&known| known as u8 == self.kind);
        let is_authentic = |key: &FabricKey| {
            key.keys()
                .iter()
                .any(|key| hmac::verify(key, self.signed_part(request).as_bytes(), &self.mac).is_ok())
        };
        match kind {
            _ if self.magic != MAGIC => Err("it is not an outboard fabric"),
            _ if self.protocol != PROTOCOL => {
                Err("it speaks another protocol; run one release on all agents")
            }
            _ if self.scheme != u8::from(key.is_some()) || !key.is_none_or(is_authentic) => {
                Err("its credentials differ; give every agent the same agent.pem")
            }
            Some(kind) if usize::from(self.private_data_bytes) <= PRIVATE_DATA_BYTES => Ok(kind),
            _ => Err("its hello is malformed"),
        }
    }

    pub fn private_data(&self) -> &[u8] {
        &self.private_data[..PRIVATE_DATA_BYTES.min(self.private_data_bytes.into())]
    }
}
