//! Lends pages to the kernel, which saves the sender's copy of a large put.
//!
//! The kernel reads lent pages for as long as it likes, also after this side has failed the team and a rank has its
//! buffer back. So the data alone proves nothing. The receiver sends a receipt once it has read it all, the sender
//! confirms only if it has held the source until then, and only the confirmation makes the put land.
//!
//! The pool is never lent, since a slot's next value may be another job's.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags, SpliceFlags};

use crate::Span;

/// A shorter put is copied sooner than the receipt comes.
pub(super) const LEAST_BYTES: usize = 64 << 10;
/// No loan begins while this much lacks a receipt. Grants and receipts queue behind it, and what they wait for goes cold.
pub(super) const WINDOW_BYTES: usize = 1536 << 10;
const PIPE_BYTES: usize = 512 << 10;

/// The values of `Header::stage` in a put: a whole put, or the three frames of a lent one.
pub(super) const WHOLE: u16 = 0;
pub(super) const LENT: u16 = 1;
pub(super) const RECEIPT: u16 = 2;
pub(super) const CONFIRMATION: u16 = 3;

/// What pages go through on their way to a socket.
pub(super) struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
    pub held_bytes: usize,
}

impl Pipe {
    pub fn open() -> io::Result<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // A user who is over the limit on pipes keeps a small one, which takes more calls.
        let _ = pipe::fcntl_setpipe_size(&writer, PIPE_BYTES);
        Ok(Self { reader, writer, held_bytes: 0 })
    }

    /// Takes as much of `span` as fits an empty pipe, and says how much that was.
    pub fn fill(&mut self, span: Span) -> io::Result<usize> {
        let piece = libc::iovec { iov_base: span.start().cast(), iov_len: span.len() };
        // SAFETY: the kernel checks the range, only reads it, and keeps its pages for as long as it does.
        let taken = unsafe { libc::vmsplice(self.writer.as_raw_fd(), &piece, 1, libc::SPLICE_F_NONBLOCK) };
        self.held_bytes = usize::try_from(taken).map_err(|_| io::Error::last_os_error())?;
        Ok(self.held_bytes)
    }

    /// Passes on as much as the socket takes. True if that was everything.
    pub fn empty_into(&mut self, stream: &TcpStream) -> io::Result<bool> {
        let splice =
            || pipe::splice(&self.reader, None, stream, None, self.held_bytes, SpliceFlags::NONBLOCK);
        match without_sigpipe(self.held_bytes, splice) {
            Ok(taken) => self.held_bytes -= taken,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(self.held_bytes == 0)
    }
}

/// `splice` has no flag against SIGPIPE, which would kill a C program that runs a driver.
fn without_sigpipe(bytes: usize, write: impl FnOnce() -> Result<usize, Errno>) -> Result<usize, Errno> {
    let (mut only, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read, and only this thread's mask is changed, and then restored.
    unsafe {
        libc::sigemptyset(only.as_mut_ptr());
        libc::sigaddset(only.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, only.as_ptr(), before.as_mut_ptr());
        let written = write();
        // The signal is also raised when the connection ends after a part has gone.
        if written != Ok(bytes) {
            libc::sigtimedwait(
                only.as_ptr(),
                std::ptr::null_mut(),
                &libc::timespec { tv_sec: 0, tv_nsec: 0 },
            );
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        written
    }
}
