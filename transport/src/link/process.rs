//! A client process on this machine: who it is, whether it lives, and copies to and from its plain memory with
//! `process_vm_readv` and `process_vm_writev`.
//!
//! The kernel checks the permission for those calls each time, so it can end in mid-run. The requests that are open by
//! then are finished through `/proc/PID/mem`, which is slower but is checked only when it is opened.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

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
    /// Whether the kernel has refused a cross-process copy.
    is_refused: AtomicBool,
    /// `/proc/PID/mem`, if the probe has succeeded and the file could be opened.
    memory_file: OnceLock<File>,
}

impl Process {
    /// `None` if the process is gone or in another namespace, or the kernel has no pidfds.
    pub fn open(pid: i32) -> Option<Arc<Self>> {
        let pid = Pid::from_raw(pid.max(0))?;
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()?;
        Some(Arc::new(Self {
            pid,
            pidfd,
            revoked: false.into(),
            is_refused: false.into(),
            memory_file: OnceLock::new(),
        }))
    }

    /// Readable once the process has exited.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// Makes every later copy fail.
    pub fn revoke(&self) {
        self.revoked.store(true, Ordering::Relaxed);
    }

    /// Whether the kernel has stopped allowing cross-process copy.
    #[inline]
    pub fn is_refused(&self) -> bool {
        self.is_refused.load(Ordering::Relaxed)
    }

    /// Whether cross-process copy is both safe for a client of user `uid` and allowed by the kernel. It tests that by
    /// reading the word at `address`, which must be `expected`, and writing it back.
    pub fn probe(self: &Arc<Self>, uid: u32, address: u64, expected: u64) -> bool {
        let can_trace_all = rustix::thread::capabilities(None)
            .map_or(true, |sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
        let mut word = !expected;
        let local = Span::new((&raw mut word).cast(), size_of::<u64>());
        let Some(remote) = self.range(address, local.len() as u64) else { return false };
        if !lends_no_privilege(rustix::process::geteuid().as_raw(), can_trace_all, uid) {
            return false;
        }
        // The copies below check that the process still lives, so the file is not that of a later one with its id.
        let memory_file = self.open_memory_file();
        // SAFETY: `local` is `word`, which nothing else uses meanwhile.
        let is_allowed = unsafe { remote.copy(Direction::Fetch, 0, local) }.is_ok()
            && word == expected
            // SAFETY: as above.
            && unsafe { remote.copy(Direction::Store, 0, local) }.is_ok();
        if let Some(file) = memory_file.filter(|_| is_allowed) {
            self.memory_file.get_or_init(|| file);
        }
        is_allowed
    }

    fn open_memory_file(&self) -> Option<File> {
        // A `/proc` of another pid namespace has other processes under the same numbers.
        let is_ours = std::fs::read_link("/proc/self").ok()?.to_str()? == std::process::id().to_string();
        let path = format!("/proc/{}/mem", self.pid.as_raw_pid());
        is_ours.then(|| File::options().read(true).write(true).open(path).ok())?
    }

    /// Copies the start of `local` to or from `address`, and returns how many bytes that was.
    ///
    /// # Safety
    /// `local` must be valid for the access.
    unsafe fn copy_some(&self, direction: Direction, address: u64, local: libc::iovec) -> io::Result<usize> {
        let moved = |count: isize| usize::try_from(count).map_err(|_| io::Error::last_os_error());
        if !self.is_refused() {
            let call = match direction {
                Direction::Fetch => libc::process_vm_readv,
                Direction::Store => libc::process_vm_writev,
            };
            let remote = libc::iovec { iov_base: address as *mut _, iov_len: local.iov_len };
            // SAFETY: the caller vouches for `local`, and the kernel checks `remote`.
            match moved(unsafe { call(self.pid.as_raw_pid(), &local, 1, &remote, 1, 0) }) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    self.is_refused.store(true, Ordering::Relaxed);
                }
                result => return result,
            }
        }
        let file = self.memory_file.get().ok_or(io::ErrorKind::PermissionDenied)?;
        let call = match direction {
            Direction::Fetch => libc::preadv,
            Direction::Store => libc::pwritev,
        };
        // SAFETY: as above.
        moved(unsafe { call(file.as_raw_fd(), &local, 1, address as libc::off_t) })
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

/// A pidfd of a Unix socket's peer, even if that is in another pid namespace. It needs Linux 6.5.
pub(super) fn peer_pidfd(socket: &OwnedFd) -> Option<OwnedFd> {
    let (mut pidfd, mut len): (libc::c_int, _) = (-1, size_of::<libc::c_int>() as libc::socklen_t);
    let (fd, into) = (socket.as_raw_fd(), (&raw mut pidfd).cast());
    // SAFETY: the kernel writes at most `len` bytes to `pidfd`. On success that is a new descriptor, which has no owner.
    unsafe {
        let result = libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERPIDFD, into, &mut len);
        (result == 0).then(|| OwnedFd::from_raw_fd(pidfd))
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
        let mut done = 0;
        // One call moves under 2 GiB, and stops short at a page that it cannot reach.
        while done < local.len() {
            // The call takes a process id, which the kernel may reuse once the client has exited.
            if self.process.revoked.load(Ordering::Relaxed) || is_ready(self.process.fd(), PollFlags::IN)? {
                return Err(rustix::io::Errno::SRCH.into());
            }
            let iov_len = local.len() - done;
            let here = libc::iovec { iov_base: local.start().wrapping_add(done).cast(), iov_len };
            // SAFETY: the caller vouches for `here`.
            match unsafe { self.process.copy_some(direction, self.address + offset + done as u64, here) }? {
                0 => return Err(rustix::io::Errno::FAULT.into()),
                moved => done += moved,
            }
        }
        Ok(())
    }
}
