//! Zero-copy sends: the socket refers to the pages of a large put, which saves the sender's copy into the kernel.
//!
//! The kernel does not say when it has finished with those pages. It may still read them after the sender has cancelled
//! the put and the rank has written something else into its buffer. So the receiver cannot trust the data alone. It
//! sends a receipt once it has read all of it, and the sender confirms only if the put is still open then, which proves
//! that the buffer was unchanged throughout. Only the confirmation completes the put.
//!
//! Data in the pool is never sent this way, since the slot of a cancelled put may next hold another job's data.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags, SpliceFlags};

use crate::fabric::sys::{self, Readable};

/// The shortest zero-copy put. Copying less than this takes less time than waiting for the receipt.
pub(super) const MIN_BYTES: usize = 64 << 10;
/// No zero-copy put starts while this much data has no receipt. Clear-to-send messages and receipts queue behind that
/// data, and the chunks that wait for them would drop out of the cache.
pub(super) const WINDOW_BYTES: usize = 1536 << 10;
const PIPE_BYTES: usize = 512 << 10;

/// The values of `Header::stage` in a frame of kind `Put`.
pub(super) mod stage {
    /// The only frame of a copied put.
    pub const COPIED: u16 = 0;
    /// The three frames of a zero-copy put. Only the first has a payload.
    pub const ZERO_COPY_DATA: u16 = 1;
    pub const RECEIPT: u16 = 2;
    pub const CONFIRMATION: u16 = 3;
}

/// The pipe through which pages reach a socket: `vmsplice` fills it, and `splice` empties it.
pub(super) struct SplicePipe {
    reader: OwnedFd,
    writer: OwnedFd,
    /// What is in the pipe. It precedes everything else that waits for the socket.
    pub held_bytes: usize,
}

impl SplicePipe {
    pub fn open() -> io::Result<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // If the user is over the kernel's limit on pipe memory, the pipe stays small and takes more calls.
        let _ = pipe::fcntl_setpipe_size(&writer, PIPE_BYTES);
        Ok(Self { reader, writer, held_bytes: 0 })
    }

    /// Fills the empty pipe from `data`, and returns how many bytes it took.
    pub fn fill(&mut self, data: Readable<'_>) -> io::Result<usize> {
        self.held_bytes = sys::vmsplice(self.writer.as_fd(), data)?;
        Ok(self.held_bytes)
    }

    /// Passes on as much as the socket takes, and returns whether that was everything.
    pub fn empty_into(&mut self, stream: &TcpStream) -> io::Result<bool> {
        let splice =
            || pipe::splice(&self.reader, None, stream, None, self.held_bytes, SpliceFlags::NONBLOCK);
        match sys::without_sigpipe(self.held_bytes, splice) {
            Ok(taken) => self.held_bytes -= taken,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(self.held_bytes == 0)
    }
}
