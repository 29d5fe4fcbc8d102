//! The sparse file that holds an allocator's memory.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::Location;
use super::segment::ADDRESS_LIMIT;
use crate::Span;
use crate::memory::sealed_file;

/// Shells and programs put files of their own on low descriptors with `dup2`, so this file stays above them.
const LOWEST_FD: RawFd = 256;

/// The file of an allocator. The application does not know of the descriptor and may close it, so each use checks it.
#[derive(Debug)]
pub struct SharedFile {
    fd: RawFd,
    /// The device and the inode.
    identity: (u64, u64),
}

fn identity(fd: RawFd) -> io::Result<(u64, u64)> {
    // SAFETY: the descriptor is only inspected, and the call fails if it has been closed.
    let stat = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) })?;
    Ok((stat.st_dev, stat.st_ino))
}

pub(crate) fn forbidden_by_limit() -> io::Error {
    io::Error::other(
        "library memory is a sparse file, which this process's file size limit forbids; \
         start it under `ulimit -f unlimited`",
    )
}

impl SharedFile {
    /// Grows the process's table of descriptors to the size that such a file needs. That is instant while the process has
    /// one thread, and takes 10 ms or more afterwards, because the kernel then waits for a grace period.
    pub fn grow_descriptor_table() {
        let any_file = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
        // If this fails, making the file is only slower.
        let _ = any_file.and_then(|file| rustix::io::fcntl_dupfd_cloexec(file, LOWEST_FD));
    }

    /// Returns `None` if the process has a file size limit, since sizing the file would then raise SIGXFSZ.
    pub(super) fn create() -> io::Result<Option<Arc<Self>>> {
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < ADDRESS_LIMIT as u64) {
            return Ok(None);
        }
        Self::new(sealed_file(ADDRESS_LIMIT as u64)?).map(Some)
    }

    pub(super) fn new(file: OwnedFd) -> io::Result<Arc<Self>> {
        let file = rustix::io::fcntl_dupfd_cloexec(&file, LOWEST_FD).unwrap_or(file);
        Ok(Arc::new(Self { identity: identity(file.as_raw_fd())?, fd: file.into_raw_fd() }))
    }

    /// The descriptor, if it still names this file.
    pub(crate) fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        if identity(self.fd).ok() != Some(self.identity) {
            let message =
                format!("the program has closed descriptor {}, which holds library memory", self.fd);
            return Err(io::Error::other(message));
        }
        // SAFETY: the descriptor is open, and this value closes it only when it is dropped.
        Ok(unsafe { BorrowedFd::borrow_raw(self.fd) })
    }

    /// Where `span`, which is memory of this file, lies in it.
    pub(crate) fn locate(&self, span: Span) -> Location {
        Location { fd: self.fd, file_id: self.identity.1, offset: span.start().addr() as u64 }
    }

    /// Frees the pages of `span`, which is memory of this file.
    pub(super) fn punch_hole(&self, span: Span) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(self.fd()?, flags, self.locate(span).offset, span.len() as u64)?)
    }

    /// Closes the descriptor, if it still names this file.
    ///
    /// # Safety
    /// No result of [`fd`](Self::fd) may be in use.
    pub(super) unsafe fn close(&self) {
        if self.fd().is_ok() {
            // SAFETY: the descriptor is this value's own, and `fd` fails from now on.
            unsafe { rustix::io::close(self.fd) };
        }
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        // SAFETY: nothing borrows this value any more.
        unsafe { self.close() };
    }
}

/// The parts of `range` that may hold something other than zeros, in order. Without a file that is all of it.
pub(super) fn data_runs(
    file: Option<&SharedFile>,
    range: Range<usize>,
) -> impl Iterator<Item = Range<usize>> {
    let (fd, Range { mut start, end }) = (file.and_then(|file| file.fd().ok()), range);
    std::iter::from_fn(move || {
        let seek = |to| fd.map_or(Err(Errno::BADF), |fd| rustix::fs::seek(fd, to)).map(|at| at as usize);
        let data = match seek(SeekFrom::Data(start as u64)) {
            Err(Errno::NXIO) => end,
            found => found.unwrap_or(start),
        };
        (data < end).then(|| {
            start = seek(SeekFrom::Hole(data as u64)).map_or(end, |hole| hole.min(end));
            data..start
        })
    })
}
