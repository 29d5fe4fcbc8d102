//! What a rank needs in order to share memory with the other ranks of its machine: reading a peer's memory, opening a
//! peer's files, and a sparse file for scratch.
//!
//! All of it works only between processes of one user in one pid namespace, and gives a rank no access that the kernel
//! would not give it anyway.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Resource, getrlimit};

use crate::memory::sealed_file;
use crate::{Mapping, Span};

/// Another process of this machine.
///
/// The kernel may give its id to a new process once it has exited. Each read therefore also reads a random word that
/// the peer keeps at a known address, and counts only if that word is right.
#[derive(Clone, Copy, Debug)]
pub struct PeerProcess {
    /// Its process id.
    pub pid: i32,
    /// The address of the word.
    pub mark_address: u64,
    /// The value of the word.
    pub mark: u64,
}

impl PeerProcess {
    /// This process as its peers see it.
    pub fn own(mark: &'static u64) -> Self {
        let pid = rustix::process::getpid().as_raw_pid();
        Self { pid, mark_address: std::ptr::from_ref(mark).addr() as u64, mark: *mark }
    }

    /// Whether this process still lets its peers read its memory and open its files. It stops when, for example, it
    /// changes its user.
    pub fn is_own_memory_open() -> bool {
        rustix::process::dumpable_behavior() == Ok(DumpableBehavior::Dumpable)
    }

    /// Whether the kernel lets this process [`read`](Self::read) the peer's memory.
    pub fn is_readable(&self) -> bool {
        // SAFETY: nothing is written to an empty span.
        unsafe { self.read(self.mark_address, Span::EMPTY) }.is_ok()
    }

    /// Fills `into` from `address` in the peer. The error is `ESRCH` if the peer is gone.
    ///
    /// # Safety
    /// `into` must be valid for writing.
    pub unsafe fn read(&self, address: u64, into: Span) -> Result<(), Errno> {
        let mut mark = !self.mark;
        let part = |start: *mut u8, iov_len| libc::iovec { iov_base: start.cast(), iov_len };
        let here = [part((&raw mut mark).cast(), size_of::<u64>()), part(into.start(), into.len())];
        let there =
            [part(self.mark_address as *mut u8, size_of::<u64>()), part(address as *mut u8, into.len())];
        // SAFETY: the kernel writes only to `mark` and to `into`, for which the caller vouches, and it checks `there`.
        let read = unsafe { libc::process_vm_readv(self.pid, here.as_ptr(), 2, there.as_ptr(), 2, 0) };
        match Errno::from_io_error(&io::Error::last_os_error()) {
            Some(error) if read < 0 && error != Errno::FAULT => Err(error),
            _ if mark != self.mark => Err(Errno::SRCH),
            _ if read as usize != size_of::<u64>() + into.len() => Err(Errno::FAULT),
            _ => Ok(()),
        }
    }

    /// Opens the file that the peer has as its descriptor `fd`, which must have this inode number.
    pub fn open_file(&self, fd: RawFd, inode: u64) -> io::Result<OwnedFd> {
        let path = format!("/proc/{}/fd/{fd}", self.pid);
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = rustix::fs::open(path, flags, Mode::empty())?;
        match rustix::fs::fstat(&file)?.st_ino == inode {
            true => Ok(file),
            false => Err(io::ErrorKind::NotFound.into()),
        }
    }
}

/// A file in memory that is far longer than what is ever written to it. Only the pages that are used take memory.
#[derive(Debug)]
pub struct SparseFile(OwnedFd);

impl SparseFile {
    /// The length of every such file.
    pub const BYTES: u64 = 1 << 56;

    /// Makes a file of zeros. It fails if the process has a file size limit, since sizing it would raise SIGXFSZ.
    pub fn create() -> io::Result<Self> {
        match getrlimit(Resource::Fsize).current {
            Some(limit) if limit < Self::BYTES => Err(io::ErrorKind::FileTooLarge.into()),
            _ => sealed_file(Self::BYTES).map(Self),
        }
    }

    /// The descriptor and the inode number, with which a peer can [`open`](Self::open) the file.
    pub fn name(&self) -> io::Result<(RawFd, u64)> {
        Ok((self.0.as_raw_fd(), rustix::fs::fstat(&self.0)?.st_ino))
    }

    /// Opens the file that `peer` has made.
    pub fn open(peer: &PeerProcess, (fd, inode): (RawFd, u64)) -> io::Result<Self> {
        peer.open_file(fd, inode).map(Self)
    }

    /// Maps `bytes` at `offset`, which is a multiple of the page size.
    pub fn map(&self, offset: u64, bytes: usize) -> io::Result<Mapping> {
        match offset.checked_add(bytes as u64) {
            Some(end) if end <= Self::BYTES => Mapping::window(self.0.as_fd(), offset, bytes),
            _ => Err(io::ErrorKind::OutOfMemory.into()),
        }
    }

    /// Maps the first `count` words.
    pub fn map_words(&self, count: usize) -> io::Result<SharedWords> {
        self.map(0, count * size_of::<u64>()).map(SharedWords)
    }
}

/// Words that several processes use, and only atomically.
#[derive(Debug)]
pub struct SharedWords(Mapping);

impl SharedWords {
    /// All of them. A forked child does not have their memory, and must not call this.
    #[inline]
    pub fn get(&self) -> &[AtomicU64] {
        let span = self.0.span();
        // SAFETY: the mapping is aligned to a page and lives as long as `self`, and any bits are an `AtomicU64`.
        unsafe { std::slice::from_raw_parts(span.start().cast(), span.len() / size_of::<u64>()) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_read_counts_only_if_the_process_has_the_mark() {
        let (own, from, mut into) = (PeerProcess::own(&77), [5u8; 16], [0u8; 16]);
        let span = Span::new(into.as_mut_ptr(), into.len());
        // SAFETY: `span` is `into`.
        let read = |peer: PeerProcess, address: u64| unsafe { peer.read(address, span) };
        let address = from.as_ptr().addr() as u64;
        assert_eq!(read(PeerProcess { mark: 78, ..own }, address), Err(Errno::SRCH));
        assert_eq!(read(PeerProcess { mark_address: 8, ..own }, address), Err(Errno::SRCH));
        assert_eq!(read(own, 8), Err(Errno::FAULT));
        assert_eq!((read(own, address), into), (Ok(()), from));
    }

    #[test]
    fn a_peer_opens_a_sparse_file_only_by_its_right_name() {
        let (own, file) = (PeerProcess::own(&1), SparseFile::create().unwrap());
        let (fd, inode) = file.name().unwrap();
        assert!(SparseFile::open(&own, (fd, inode + 1)).is_err());
        file.map_words(4).unwrap().get()[3].store(9, Relaxed);
        assert_eq!(
            SparseFile::open(&own, (fd, inode)).unwrap().map_words(4).unwrap().get()[3].load(Relaxed),
            9
        );
        assert!(file.map(SparseFile::BYTES - 4096, 8192).is_err());
    }
}
