//! The agent's socket to a host, through which the host may send the one file that holds its library memory.
//!
//! A host can send any descriptor, and closing one, such as a FUSE file or a lingering socket, can block for as long as
//! the host likes. So can closing a socket that still has descriptors in its queue. Neither is therefore ever closed on
//! the caller's thread.

use std::collections::BTreeMap;
use std::io::{self, IoSliceMut};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, Shutdown};

use crate::allocator::FileWindows;
use crate::fork::ForkDetector;
use crate::link::{Caller, MemoryQuota};

/// A user's new clients are refused while this many of its old ones are still being closed, each by a thread.
const MOST_CLOSING: usize = 512;

/// The number of inboxes that are being closed, by user. Callers over a network count as one user.
static CLOSING: Mutex<BTreeMap<Option<u32>, usize>> = Mutex::new(BTreeMap::new());

fn closing() -> MutexGuard<'static, BTreeMap<Option<u32>, usize>> {
    CLOSING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Inbox {
    /// Taken only on drop.
    held: Option<Held>,
    quota: MemoryQuota,
    has_received: bool,
    user: Option<u32>,
    fork: ForkDetector,
}

struct Held {
    socket: OwnedFd,
    refused: Vec<OwnedFd>,
    windows: Option<FileWindows>,
}

impl Inbox {
    /// Takes the socket that `connect` makes.
    pub fn open(
        caller: Caller,
        quota: MemoryQuota,
        connect: impl FnOnce() -> io::Result<OwnedFd>,
    ) -> io::Result<Self> {
        let user = if let Caller::Local { uid, .. } = caller { Some(uid) } else { None };
        if closing().get(&user).is_some_and(|&count| count >= MOST_CLOSING) {
            return Err(io::Error::other(format!(
                "the agent is still closing the files of {MOST_CLOSING} earlier clients of this user; try again later"
            )));
        }
        let held = Some(Held { socket: connect()?, refused: Vec::new(), windows: None });
        Ok(Self { held, quota, has_received: false, user, fork: ForkDetector::for_this_process() })
    }

    pub fn socket(&self) -> &OwnedFd {
        &self.held.as_ref().expect("it is taken only on drop").socket
    }

    /// The windows on the host's file. The host must send that before it posts a descriptor that names it.
    #[inline]
    pub fn windows(&mut self) -> Option<&mut FileWindows> {
        let held = self.held.as_mut()?;
        if !self.has_received {
            self.has_received = true;
            if let Err(error) = held.receive(self.quota) {
                tracing::warn!(%error, "cannot use a client's memory");
            }
        }
        held.windows.as_mut()
    }

    /// See [`FileWindows::release_unused`]. It does not look for a file that has not been received yet.
    pub fn release_unused(&mut self, most: usize) -> bool {
        let windows = self.held.as_mut().and_then(|held| held.windows.as_mut());
        windows.is_some_and(|windows| windows.release_unused(most))
    }
}

impl Held {
    #[cold]
    fn receive(&mut self, quota: MemoryQuota) -> io::Result<()> {
        net::shutdown(&self.socket, Shutdown::Read)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
        // A plain receive would close the descriptors for which there is no room.
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let received = net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut byte)], &mut control, flags)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.refused.extend(files);
            }
        }
        let is_single = self.refused.len() == 1 && !received.flags.contains(ReturnFlags::CTRUNC);
        let file = self.refused.pop_if(|_| is_single).ok_or_else(|| {
            io::Error::other("it has not sent exactly one file, or the agent has run out of descriptors")
        })?;
        let windows = FileWindows::new(file, quota).map_err(|(error, file)| {
            self.refused.push(file);
            error
        })?;
        self.windows = Some(windows);
        // A descriptor in a queue counts against its sender's limit.
        net::recv(&self.socket, &mut byte, RecvFlags::empty())?;
        Ok(())
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let Some(held) = self.held.take().filter(|_| !self.fork.is_forked_child()) else { return };
        // The host must see the end at once.
        let _ = net::shutdown(&held.socket, Shutdown::Both);
        // If no thread can be started, the files are leaked.
        let (held, user) = (ManuallyDrop::new(held), self.user);
        *closing().entry(user).or_default() += 1;
        let _ = crate::thread::builder("outboard-free").spawn(move || {
            let Held { socket, refused, windows } = ManuallyDrop::into_inner(held);
            drop((socket, refused));
            *closing().entry(user).or_default() -= 1;
            // Freeing what a killed client left takes about a tenth of a second for each gibibyte.
            drop(windows);
        });
    }
}
