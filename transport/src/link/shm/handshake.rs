//! How the two ends find each other.
//!
//! The host listens on a random abstract socket, named in its offer. The agent connects to it, and sends a random
//! secret together with the link's file descriptors. The agent's answer has the same secret, by which the host picks
//! out that connection. The kernel queues the connection and its message meanwhile, so neither side waits for the
//! other. After that the socket carries only the host's own file, and its closing tells each side that the other has
//! gone.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use outboard_proto::{OLDEST_PROTOCOL, PROTOCOL};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::thread::ThreadNameSpaceType;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::link::process::Process;

const BACKLOG: i32 = 128;
const MAX_FILES: usize = 4;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Offer {
    pub protocol: u64,
    pub name: [u64; 2],
    /// The address of a word of the host's memory on which the agent tests cross-process copy, or 0 to forbid it.
    pub probe_address: u64,
    pub probe_value: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Answer {
    /// The protocol of the offer, because a library does not understand a later one than its own.
    pub protocol: u64,
    pub secret: [u64; 2],
    pub quota_bytes: u64,
    pub quota_regions: u32,
    /// Not zero if the agent can reach the host's plain memory.
    pub process_copy: u32,
}

/// A word that follows the offer of a host that will send the file of its library memory, and the answer of an agent
/// that will take it. Release 0.1.0 has neither.
pub(super) const OWN_FILE: &[u8; 8] = b"own file";

/// Whether `message`, which starts with a `T`, goes on with [`OWN_FILE`].
pub(super) fn has_own_file<T>(message: &[u8]) -> bool {
    message.get(size_of::<T>()..).is_some_and(|rest| rest.starts_with(OWN_FILE))
}

/// Reads an offer or an answer of any protocol that this release serves. A later release may append to either.
pub(super) fn decode<T: FromBytes>(bytes: &[u8]) -> io::Result<T> {
    let served = u64::from(OLDEST_PROTOCOL)..=u64::from(PROTOCOL);
    let is_served = u64::read_from_prefix(bytes).is_ok_and(|(protocol, _)| served.contains(&protocol));
    let message = T::read_from_prefix(bytes).ok().filter(|_| is_served);
    message.map(|(message, _)| message).ok_or_else(incompatible)
}

pub(super) fn incompatible() -> io::Error {
    let message =
        "the other end of the shm link is not understood; use a library and an agent of one release";
    io::Error::new(io::ErrorKind::InvalidData, message)
}

pub(super) fn random() -> io::Result<[u64; 2]> {
    let mut words = [0; 2];
    getrandom::fill(words.as_mut_bytes()).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(words)
}

fn address(name: [u64; 2]) -> io::Result<SocketAddrUnix> {
    let name = format!("outboard-shm-{:016x}{:016x}", name[0], name[1]);
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

/// The host's listener.
pub(super) fn listen(name: [u64; 2]) -> io::Result<OwnedFd> {
    let listener = socket()?;
    net::bind(&listener, &address(name)?)?;
    net::listen(&listener, BACKLOG)?;
    Ok(listener)
}

/// Connects to the host's listener, from inside the network namespace of `host` if need be and allowed.
pub(super) fn connect(name: [u64; 2], host: Option<&Process>) -> io::Result<OwnedFd> {
    let attempt = || {
        let socket = socket()?;
        net::connect(&socket, &address(name)?)?;
        io::Result::Ok(socket)
    };
    let from_inside = |host: &Process| {
        let enter = || rustix::thread::move_into_thread_name_spaces(host.fd(), ThreadNameSpaceType::NETWORK);
        std::thread::scope(|scope| {
            let thread = crate::thread::builder("ob-connect")
                .spawn_scoped(scope, || enter().ok().and_then(|()| attempt().ok()));
            thread.ok()?.join().ok()?
        })
    };
    match attempt() {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            host.and_then(from_inside).ok_or_else(|| {
                let message = "the shm link cannot reach the rank; run it on the agent's machine and in the \
                               agent's network namespace, or choose another link";
                io::Error::new(error.kind(), message)
            })
        }
        result => result,
    }
}

/// Sends a side's only message.
pub(super) fn send_files(socket: &OwnedFd, secret: [u64; 2], files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(files)));
    net::sendmsg(socket, &[IoSlice::new(secret.as_bytes())], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// The connection that brings `secret`, and its files. Anyone can connect to an abstract socket.
pub(super) fn receive_files(listener: &OwnedFd, secret: [u64; 2]) -> io::Result<(OwnedFd, Vec<OwnedFd>)> {
    for _ in 0..=BACKLOG {
        let socket = match net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Err(Errno::AGAIN) => break,
            result => result?,
        };
        let mut shown = [0u64; 2];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(shown.as_mut_bytes())];
        let Ok(received) = net::recvmsg(&socket, into, &mut control, RecvFlags::CMSG_CLOEXEC) else {
            continue;
        };
        if shown != secret {
            continue;
        }
        if received.flags.contains(net::ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else { break };
        return Ok((socket, files.collect()));
    }
    Err(io::Error::new(io::ErrorKind::NotConnected, "the agent's answer belongs to another shm link"))
}
