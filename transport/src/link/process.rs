//! A client process on this machine: who it is, whether it lives, and copies to and from its plain memory with
//! `process_vm_readv` and `process_vm_writev`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};
use rustix::thread::CapabilitySet;

use super::Direction;
use crate::Span;

/// One process. Its pidfd tells it apart from a later process with the same id.
#[derive(Debug)]
pub(super) struct Process {
    pid: Pid,
    pidfd: OwnedFd,
    revoked: AtomicBool,
}

impl Process {
    /// `None` if the process is gone or in another namespace, or the kernel has no pidfds.
    pub fn open(pid: i32) -> Option<Arc<Self>> {
        let pid = Pid::from_raw(pid.max(0))?;
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()?;
        Some(Arc::new(Self { pid, pidfd, revoked: AtomicBool::new(false) }))
    }

    /// Readable once the process has exited.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// Makes every later copy fail.
    pub fn revoke(&self) {
        self.revoked.store(true, Ordering::Relaxed);
    }

    /// Whether cross-process copy is both safe for a client of user `uid` and allowed by the kernel. It tests that by
    /// reading the word at `address`, which must be `expected`, and writing it back.
    pub fn probe(self: &Arc<Self>, uid: u32, address: u64, expected: u64) -> bool {
        let can_trace_all = rustix::thread::capabilities(None)
            .map_or(true, |sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
        let mut word = !expected;
        let local = Span::new((&raw mut word).cast(), size_of::<u64>());
        let Some(remote) = self.range(address, local.len() as u64) else { return false };
        lends_no_privilege(rustix::process::geteuid().as_raw(), can_trace_all, uid)
            // SAFETY: `local` is `word`, which nothing else uses meanwhile.
            && unsafe { remote.copy(Direction::Fetch, 0, local) }.is_ok()
            && word == expected
            // SAFETY: as above.
            && unsafe { remote.copy(Direction::Store, 0, local) }.is_ok()
    }

    /// The `bytes` bytes at `address`, unless they wrap around.
    pub fn range(self: &Arc<Self>, address: u64, bytes: u64) -> Option<ProcessMemory> {
        address.checked_add(bytes).map(|_| ProcessMemory { process: self.clone(), address, bytes })
    }
}

/// Whether the agent has no more right to other processes' memory than the client has. Otherwise a client could keep
/// its link open in a child, execute a set-user-id program, and have the agent read and write that program's memory.
pub(super) fn lends_no_privilege(agent_uid: u32, agent_can_trace_all: bool, client_uid: u32) -> bool {
    client_uid == agent_uid && (client_uid == 0 || !agent_can_trace_all)
}

/// Whether `fd` has one of `events`, or has hung up, right now.
pub(super) fn is_ready(fd: BorrowedFd<'_>, events: PollFlags) -> io::Result<bool> {
    let mut fds = [PollFd::new(&fd, events)];
    Ok(rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&Timespec::default())))? > 0)
}

/// The process id and user id of a Unix socket's peer. The process id is 0 if the peer is in another pid namespace.
/// rustix has this call too, but cannot represent that.
pub(super) fn peer_credentials(socket: &OwnedFd) -> io::Result<(i32, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, into) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `len` bytes of plain integers to `peer`.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
        0 => Ok((peer.pid, peer.uid)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A range of another process's memory.
#[derive(Clone, Debug)]
pub struct ProcessMemory {
    process: Arc<Process>,
    address: u64,
    bytes: u64,
}

impl ProcessMemory {
    /// Copies between `local` and as many bytes at `offset` in this range.
    ///
    /// # Safety
    /// `local` must be valid for the access.
    pub unsafe fn copy(&self, direction: Direction, offset: u64, local: Span) -> io::Result<()> {
        if offset.checked_add(local.len() as u64).is_none_or(|end| end > self.bytes) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let call = match direction {
            Direction::Fetch => libc::process_vm_readv,
            Direction::Store => libc::process_vm_writev,
        };
        let mut done = 0;
        // One call moves under 2 GiB, and stops short at a page that it cannot reach.
        while done < local.len() {
            // The call takes a process id, which the kernel may reuse once the client has exited.
            if self.process.revoked.load(Ordering::Relaxed) || is_ready(self.process.fd(), PollFlags::IN)? {
                return Err(rustix::io::Errno::SRCH.into());
            }
            let iov_len = local.len() - done;
            let here = libc::iovec { iov_base: local.start().wrapping_add(done).cast(), iov_len };
            let there = libc::iovec { iov_base: (self.address + offset + done as u64) as *mut _, iov_len };
            // SAFETY: the caller vouches for `here`, and the kernel checks `there`.
            match unsafe { call(self.process.pid.as_raw_pid(), &here, 1, &there, 1, 0) } {
                ..0 => return Err(io::Error::last_os_error()),
                0 => return Err(rustix::io::Errno::FAULT.into()),
                moved => done += moved as usize,
            }
        }
        Ok(())
    }
}
