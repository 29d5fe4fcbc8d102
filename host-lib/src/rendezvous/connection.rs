//! The messages of a rendezvous, and the connection that carries them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use outboard_proto::Ranks;
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};

use super::address::Endpoint;
use crate::launcher::JobIdentity;

/// How long a new connection may take to send its first message.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The content of [`Message::Greeting`]. Its last byte is the version of these messages.
pub const GREETING: [u8; 9] = *b"outboard\x02";

/// A frame starts with its kind, in one byte, and the length of the rest, in eight.
const HEADER_BYTES: usize = 9;
const MESSAGE_FRAME: u8 = 0;
const DATA_FRAME: u8 = 1;
const MAX_MESSAGE_BYTES: usize = 16 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The listener speaks first, so that a rank sends nothing to another program that has the address.
    Greeting([u8; 9]),
    /// The caller's answer to the greeting.
    Hello(Hello),
    /// The listener belongs to another job. The text names what differs.
    OtherJob(String),
    /// The listener still waits for these ranks.
    Waiting(Ranks),
    /// All ranks have arrived. A caller that is not the listener's child is told where its parent listens.
    AllArrived { parent: Option<Endpoint> },
    /// The rendezvous or the allgather has failed, for this reason.
    Failed(String),
    /// A part of an allgather, or its result. It travels as it is, in a frame of its own kind.
    #[serde(skip)]
    Data(Vec<u8>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub rank: usize,
    /// A random number, by which the listener tells a rank that calls again from a second process with that rank.
    pub nonce: u64,
    pub job: JobIdentity,
    /// Where the caller listens for its children, if it has any.
    pub listener: Option<Endpoint>,
}

#[derive(Debug)]
pub struct Connection {
    /// The socket never blocks. A Unix socket is also held as a `TcpStream`, whose reads and writes work on any socket.
    pub stream: TcpStream,
    /// What has arrived of the next frame.
    frame: Vec<u8>,
}

/// Sleeps until one of `sockets` is ready, a signal arrives, or `deadline` passes.
pub fn poll_until(sockets: &mut [PollFd<'_>], deadline: Instant) -> io::Result<()> {
    let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
    match rustix::event::poll(sockets, timeout.as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

impl Connection {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        let stream = TcpStream::from(socket);
        stream.set_nonblocking(true)?;
        // A Unix socket has no such option, and no delay.
        stream.set_nodelay(true).ok();
        Ok(Self { stream, frame: Vec::new() })
    }

    pub fn send(&mut self, message: &Message, deadline: Instant) -> io::Result<()> {
        self.send_frame(MESSAGE_FRAME, &postcard::to_stdvec(message).map_err(io::Error::other)?, deadline)
    }

    /// Sends what the peer receives as [`Message::Data`].
    pub fn send_data(&mut self, data: &[u8], deadline: Instant) -> io::Result<()> {
        self.send_frame(DATA_FRAME, data, deadline)
    }

    /// Tells the peer why this rank gives up, if that is possible without waiting.
    pub fn send_failure(&mut self, reason: &str) {
        self.send(&Message::Failed(reason.into()), Instant::now()).ok();
    }

    fn send_frame(&mut self, kind: u8, body: &[u8], deadline: Instant) -> io::Result<()> {
        let frame = [&[kind][..], &(body.len() as u64).to_le_bytes(), body].concat();
        let mut rest = &frame[..];
        while !rest.is_empty() {
            match self.stream.write(rest) {
                Ok(written) => rest = &rest[written..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.wait(PollFlags::OUT, deadline)?,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Waits for the next message, which may be at most `data_bytes` of data. After an error of the kind `TimedOut` it
    /// may be called again.
    pub fn receive(&mut self, data_bytes: usize, deadline: Instant) -> io::Result<Message> {
        loop {
            match self.try_receive(data_bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.wait(PollFlags::IN, deadline)?,
                result => return result,
            }
        }
    }

    /// Like [`receive`](Self::receive), but fails with `WouldBlock` if the message has not arrived in full.
    pub fn try_receive(&mut self, data_bytes: usize) -> io::Result<Message> {
        self.read_up_to(HEADER_BYTES)?;
        let kind = self.frame[0];
        let bytes = u64::from_le_bytes(std::array::from_fn(|index| self.frame[1 + index]));
        let limit = if kind == DATA_FRAME { data_bytes } else { MAX_MESSAGE_BYTES };
        if kind > DATA_FRAME || bytes > limit as u64 {
            return Err(ErrorKind::InvalidData.into());
        }
        self.read_up_to(HEADER_BYTES + bytes as usize)?;
        let body = std::mem::take(&mut self.frame).split_off(HEADER_BYTES);
        match kind {
            DATA_FRAME => Ok(Message::Data(body)),
            _ => postcard::from_bytes(&body).map_err(|_| ErrorKind::InvalidData.into()),
        }
    }

    /// Reads until `frame` has `bytes`. It never reads into the next frame, which `poll` could then not report.
    fn read_up_to(&mut self, bytes: usize) -> io::Result<()> {
        let lacking = bytes.saturating_sub(self.frame.len());
        self.frame.reserve(lacking);
        let read = (&self.stream).take(lacking as u64).read_to_end(&mut self.frame)?;
        if read < lacking { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    fn wait(&self, event: PollFlags, deadline: Instant) -> io::Result<()> {
        if Instant::now() >= deadline {
            return Err(ErrorKind::TimedOut.into());
        }
        poll_until(&mut [PollFd::new(&self.stream, event)], deadline)
    }
}
