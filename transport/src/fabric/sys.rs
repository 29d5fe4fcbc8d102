//! The buffers of open transfers, and the system calls that read and write them.
//!
//! Another process may write such a buffer at any time, so no Rust reference to its bytes is ever formed, and the
//! socket calls that take slices cannot be used. Making a buffer is `unsafe`; every use of it borrows it and is safe.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use rustix::io::Errno;

use crate::Span;

/// The source of a put.
pub(super) struct SendBuffer(Span);

impl SendBuffer {
    #[cfg(test)]
    pub const EMPTY: Self = Self(Span::EMPTY);

    /// # Safety
    /// `span` must stay readable for as long as the buffer exists.
    #[inline]
    pub unsafe fn new(span: Span) -> Self {
        Self(span)
    }

    #[inline]
    pub fn span(&self) -> Span {
        self.0
    }

    /// The last `bytes` bytes, if it has that many.
    #[inline]
    pub fn tail(&self, bytes: usize) -> Option<Readable<'_>> {
        Some(Readable(tail(self.0, bytes)?, PhantomData))
    }
}

/// The destination of a put.
pub(super) struct ReceiveBuffer(Span);

impl ReceiveBuffer {
    #[cfg(test)]
    pub const EMPTY: Self = Self(Span::EMPTY);

    /// # Safety
    /// `span` must stay writable for as long as the buffer exists.
    #[inline]
    pub unsafe fn new(span: Span) -> Self {
        Self(span)
    }

    #[inline]
    pub fn span(&self) -> Span {
        self.0
    }

    /// The last `bytes` bytes, if it has that many.
    #[inline]
    pub fn tail(&mut self, bytes: usize) -> Option<Writable<'_>> {
        Some(Writable(tail(self.0, bytes)?, PhantomData))
    }
}

#[inline]
fn tail(span: Span, bytes: usize) -> Option<Span> {
    span.get(span.len().checked_sub(bytes)?, bytes)
}

/// Borrowed bytes to send: a slice, or a part of a [`SendBuffer`].
#[derive(Clone, Copy)]
pub(super) struct Readable<'a>(Span, PhantomData<&'a [u8]>);

impl<'a> From<&'a [u8]> for Readable<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self(Span::new(bytes.as_ptr().cast_mut(), bytes.len()), PhantomData)
    }
}

impl Readable<'_> {
    #[inline]
    pub fn len(self) -> usize {
        self.0.len()
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut copy = vec![0; self.len()];
        // SAFETY: the source is readable during the borrow, and the new vector has the same length.
        unsafe { self.0.start().copy_to_nonoverlapping(copy.as_mut_ptr(), copy.len()) };
        copy
    }
}

/// A borrowed part of a [`ReceiveBuffer`].
pub(super) struct Writable<'a>(Span, PhantomData<&'a mut [u8]>);

impl Writable<'_> {
    pub const EMPTY: Self = Self(Span::EMPTY, PhantomData);

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Copies `data` to the start.
    #[inline]
    pub fn write(self, data: &[u8]) {
        assert!(data.len() <= self.len());
        // SAFETY: the destination is long enough and writable during the borrow, so no slice overlaps it.
        unsafe { self.0.start().copy_from_nonoverlapping(data.as_ptr(), data.len()) };
    }
}

#[inline]
fn iovec(span: Span) -> libc::iovec {
    libc::iovec { iov_base: span.start().cast(), iov_len: span.len() }
}

/// The byte count that a read or a write returned, or `None` if the call would have blocked.
fn byte_count(result: isize) -> io::Result<Option<usize>> {
    match usize::try_from(result).map_err(|_| io::Error::last_os_error()) {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        result => result.map(Some),
    }
}

/// Reads into `first` and then into `second` with one `readv`. Returns `None` if nothing has arrived.
pub(super) fn read_scattered(
    stream: &TcpStream,
    first: Writable<'_>,
    second: &mut [u8],
) -> io::Result<Option<usize>> {
    let vectors = [first.0, Span::new(second.as_mut_ptr(), second.len())].map(iovec);
    // SAFETY: both ranges are borrowed for writing during the call.
    byte_count(unsafe { libc::readv(stream.as_raw_fd(), vectors.as_ptr(), 2) })
}

/// The I/O vectors of one `sendmsg`.
pub(super) struct GatherList<'a> {
    vectors: [libc::iovec; GatherList::CAPACITY],
    count: usize,
    bytes: usize,
    borrows: PhantomData<Readable<'a>>,
}

impl<'a> GatherList<'a> {
    const CAPACITY: usize = 32;

    #[inline]
    pub fn new() -> Self {
        Self { vectors: [iovec(Span::EMPTY); Self::CAPACITY], count: 0, bytes: 0, borrows: PhantomData }
    }

    /// Appends `bytes`. Returns false, and appends nothing, if the list is full.
    #[inline]
    pub fn push(&mut self, bytes: Readable<'a>) -> bool {
        let Some(vector) = self.vectors.get_mut(self.count) else { return false };
        if bytes.len() > 0 {
            *vector = iovec(bytes.0);
            (self.count, self.bytes) = (self.count + 1, self.bytes + bytes.len());
        }
        true
    }

    /// The total length of the list.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns how many bytes the socket took, or `None` if it is full. `more_follows` sets `MSG_MORE`.
    pub fn send(&mut self, stream: &TcpStream, more_follows: bool) -> io::Result<Option<usize>> {
        let flags = libc::MSG_NOSIGNAL | if more_follows { libc::MSG_MORE } else { 0 };
        // SAFETY: a zeroed `msghdr` is valid, and each of the first `count` vectors is borrowed for reading.
        byte_count(unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (self.vectors.as_mut_ptr(), self.count as _);
            libc::sendmsg(stream.as_raw_fd(), &message, flags)
        })
    }
}

/// Puts references to the pages of `bytes` into a pipe, and returns how many bytes fitted.
pub(super) fn vmsplice(pipe_writer: BorrowedFd<'_>, bytes: Readable<'_>) -> io::Result<usize> {
    // SAFETY: the range is readable during the call. The kernel only reads the pages, and pins them while it does.
    let taken =
        unsafe { libc::vmsplice(pipe_writer.as_raw_fd(), &iovec(bytes.0), 1, libc::SPLICE_F_NONBLOCK) };
    usize::try_from(taken).map_err(|_| io::Error::last_os_error())
}

/// Runs `write`, which tries to write `bytes` bytes, and discards any SIGPIPE that it raises. `splice` has no
/// `MSG_NOSIGNAL`, and the signal would kill a C program that runs a driver.
pub(super) fn without_sigpipe(
    bytes: usize,
    write: impl FnOnce() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    let (mut sigpipe, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read, and only this thread's mask is changed, and then restored.
    unsafe {
        libc::sigemptyset(sigpipe.as_mut_ptr());
        libc::sigaddset(sigpipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, sigpipe.as_ptr(), before.as_mut_ptr());
        let written = write();
        // A short write raises the signal too, if the connection ended after a part had gone.
        if written != Ok(bytes) {
            libc::sigtimedwait(sigpipe.as_ptr(), ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        written
    }
}

/// Whether the peer's kernel has acknowledged every byte that was written to `stream`.
pub(super) fn is_acknowledged(stream: &TcpStream) -> bool {
    let mut waiting: libc::c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut waiting) != 0 || waiting == 0 }
}
