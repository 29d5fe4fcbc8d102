//! The `rdma` link, for an agent that shares no memory with its host.
//!
//! Each client has its own queue pair. The host sends a descriptor into a receive that the agent has
//! posted; the agent reads the input, writes the output, and then writes the completion into the host's
//! table. The host's keys work only on this one queue pair, and it has no key to the agent's pool.
//!
//! An adapter cannot tell a process that has exited from a path that is down. So both ends keep the control socket on
//! which the link was set up, whose closing reports an exit, and the queue pairs retry for as long as an outage may last.

mod agent;
mod host;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::PollFlags;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(super) use agent::RdmaAcceptor;
pub(super) use host::dial;

use super::process::is_ready;
use crate::verbs::Endpoint;
use crate::verbs::raw::Remote;

/// The retry time of a link without a socket, on which only the adapter can report an exit.
const UNWATCHED_RETRY_MS: u32 = 450;

/// The largest MTU, which is the size of the agent's two hello buffers.
const MAX_MTU_BYTES: usize = 4096;

/// The lengths of the host's first and last message. Both are shorter than any descriptor, and have no content.
const HELLO_BYTES: usize = 0;
const GOODBYE_BYTES: usize = 1;

/// The host's offer. The agent's hint is an endpoint, and so is the start of its answer.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RdmaOffer {
    endpoint: Endpoint,
    table: Remote,
}

/// What follows the offer, unless the library is of the first release.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct OfferExtension {
    /// 1 if the host keeps the control socket open for the link's life.
    keeps_socket: u64,
}

/// What follows the endpoint in an answer, unless the agent is of the first release. An agent that sends it also
/// puts the request slot in the immediate value of each completion.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct AnswerExtension {
    /// Zeros that the host may read, and bytes that it may write and nobody reads. With them it sends a packet of the
    /// full size each way.
    hello_source: Remote,
    hello_sink: Remote,
    /// The retry time of both queue pairs.
    retry_ms: u32,
    reserved: u32,
}

/// Reads the start of an offer or an answer, to which a later release may append.
fn decode<T: FromBytes, Extension: FromBytes>(bytes: &[u8]) -> io::Result<(T, Option<Extension>)> {
    let text = "the rdma link's set-up is malformed; use the same release of the library and the agent";
    T::read_from_prefix(bytes)
        .map(|(value, rest)| (value, Extension::read_from_prefix(rest).ok().map(|(extension, _)| extension)))
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, text))
}

/// Whether the link has a control socket, and the other end has closed it.
fn has_hung_up(socket: Option<&OwnedFd>) -> bool {
    socket.is_some_and(|socket| is_ready(socket.as_fd(), PollFlags::RDHUP).unwrap_or(false))
}

/// Closes a link's control socket, even if a forked child or the control service still has a copy.
fn hang_up(socket: Option<&OwnedFd>) {
    // This fails only if the other end has closed it already.
    let _ = socket.map(|socket| rustix::net::shutdown(socket, rustix::net::Shutdown::Both));
}
