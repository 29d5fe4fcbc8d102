//! The `rdma` link, for an agent that shares no memory with its host.
//!
//! Each client has its own queue pair. The host sends a descriptor into a receive that the agent has
//! posted; the agent reads the input, writes the output, and then writes the completion into the host's
//! table. The agent's memory has no remote key, and the host's keys work only on this one queue pair.

mod agent;
mod host;

use std::io;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(super) use agent::RdmaAcceptor;
pub(super) use host::dial;

use crate::verbs::Endpoint;
use crate::verbs::raw::Remote;

/// The retry time of both queue pairs. It is short because no cable or switch lies between a host and its own card, so
/// a peer that does not answer is almost certainly gone.
const TIMEOUT_MS: u32 = 450;

/// The lengths of the host's first and last message. Both are shorter than any descriptor, and have no content.
const HELLO_BYTES: usize = 0;
const GOODBYE_BYTES: usize = 1;

/// The host's offer. The answer is the agent's endpoint.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RdmaOffer {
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
