//! The `rdma` link, for an agent that shares no memory with its host.
//!
//! Each client has its own queue pair. The host sends a descriptor into a receive that the agent has
//! posted; the agent reads the input, writes the output, and then writes the completion into the host's
//! table. The agent's memory has no remote key, and the host's keys are good on this one queue pair.

mod agent;
mod host;

use std::io;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(super) use agent::RdmaAcceptor;
pub(super) use host::dial;

use crate::verbs::Endpoint;
use crate::verbs::raw::Remote;

/// The way from a host to its own card has no cable and no switch, so silence soon means death.
const TIMEOUT_MS: u32 = 450;

/// A message shorter than a descriptor is told by its length: the host's first, and its last.
const HELLO_BYTES: usize = 0;
const GOODBYE_BYTES: usize = 1;

/// The host's offer. The answer is the agent's endpoint.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Offer {
    endpoint: Endpoint,
    table: Remote,
}

/// Reads the start of an offer or an answer, to which a later release may append.
fn decode<T: FromBytes>(bytes: &[u8]) -> io::Result<T> {
    let text = "the rdma link's set-up is malformed; use the same release of the library and the agent";
    T::read_from_prefix(bytes)
        .map(|(value, _)| value)
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, text))
}
