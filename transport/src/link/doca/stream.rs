//! Byte streams over Comch, for control calls. A thread joins each connection to one end of a socket pair.
//!
//! Each side has at most one piece of data unacknowledged, and acknowledges a piece once its socket has taken
//! it. So a slow reader holds up only its own connection.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SendFlags;

use super::DocaConfig;
use super::raw::{Channel, Device, Event, Peer, Side};

/// The first byte of a message.
const DATA: u8 = 0;
const ACKNOWLEDGEMENT: u8 = 1;

const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// On the host: a stream to the service called `name`. Its thread ends when either side closes it.
pub fn connect(config: &DocaConfig, name: &str) -> io::Result<UnixStream> {
    let mut channel = Channel::connect(&Device::open(config, Side::Host)?, name)?;
    let (pipe, stream) = Pipe::new()?;
    let mut pipes = HashMap::from([(0, pipe)]);
    thread::Builder::new()
        .name("ob-comch".into())
        .spawn(move || while !pipes.is_empty() && turn(&mut channel, &mut pipes, &mut drop).is_ok() {})?;
    Ok(stream)
}

/// On the card: serves `name` for as long as the process lives, and hands each new stream to `accepted`.
///
/// The sockets' credentials are the agent's own, and say nothing of the caller.
pub fn listen(
    config: &DocaConfig,
    name: &str,
    mut accepted: impl FnMut(UnixStream) + Send + 'static,
) -> io::Result<()> {
    let (device, name) = (Device::open(config, Side::Card)?, name.to_owned());
    let mut first = Some(Channel::serve(&device, &name)?);
    let mut serve = move || -> io::Result<()> {
        let mut channel = first.take().map_or_else(|| Channel::serve(&device, &name), Ok)?;
        let mut pipes = HashMap::new();
        loop {
            turn(&mut channel, &mut pipes, &mut accepted)?;
        }
    };
    let restart = move || {
        while let Err(error) = serve() {
            tracing::warn!(%error, "the control service's Comch server has failed, and starts again");
            thread::sleep(RESTART_PAUSE);
        }
    };
    thread::Builder::new().name("ob-comch".into()).spawn(restart).map(drop)
}

/// Moves what can be moved, or sleeps.
fn turn(
    channel: &mut Channel,
    pipes: &mut HashMap<Peer, Pipe>,
    accepted: &mut dyn FnMut(UnixStream),
) -> io::Result<()> {
    let (nap, mut ended) = (channel.arm(), Vec::new());
    let polled = channel.poll(|peer, event| match event {
        Event::Connected => match Pipe::new() {
            Ok((pipe, stream)) => {
                pipes.insert(peer, pipe);
                accepted(stream);
            }
            Err(_) => ended.push(peer),
        },
        Event::Message(message) if pipes.get_mut(&peer).is_some_and(|pipe| pipe.receive(message)) => {}
        Event::Message(_) | Event::Lost => ended.push(peer),
    });
    let mut moved = polled? || !ended.is_empty();
    for (&peer, pipe) in pipes.iter_mut() {
        match pipe.pump(channel, peer) {
            Ok(any) => moved |= any,
            Err(_) => ended.push(peer),
        }
    }
    for peer in ended {
        pipes.remove(&peer);
        channel.disconnect(peer);
        moved = true;
    }
    if !moved {
        let waiting = pipes.values().filter(|pipe| !pipe.interest().is_empty());
        let mut files: Vec<_> = waiting.map(|pipe| PollFd::new(&pipe.socket, pipe.interest())).collect();
        files.push(PollFd::from_borrowed_fd(channel.fd(), PollFlags::IN));
        // Every error means "look again".
        let _ = poll(&mut files, Timespec::try_from(nap).ok().as_ref());
    }
    channel.clear();
    Ok(())
}

struct Pipe {
    socket: UnixStream,
    /// What is left of the piece that is to be acknowledged.
    incoming: Option<Vec<u8>>,
    /// A message that has found no send task yet.
    outgoing: Vec<u8>,
    awaits_acknowledgement: bool,
}

impl Pipe {
    fn new() -> io::Result<(Self, UnixStream)> {
        let (socket, stream) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        stream.set_nonblocking(true)?;
        Ok((Self { socket, incoming: None, outgoing: Vec::new(), awaits_acknowledgement: false }, stream))
    }

    /// False if the other side has broken the rules.
    fn receive(&mut self, message: &[u8]) -> bool {
        match message {
            [DATA, piece @ ..] => self.incoming.replace(piece.to_vec()).is_none(),
            [ACKNOWLEDGEMENT] => std::mem::take(&mut self.awaits_acknowledgement),
            _ => false,
        }
    }

    fn interest(&self) -> PollFlags {
        let mut interest = PollFlags::empty();
        interest.set(PollFlags::IN, !self.awaits_acknowledgement && self.outgoing.is_empty());
        interest.set(PollFlags::OUT, self.incoming.as_ref().is_some_and(|piece| !piece.is_empty()));
        interest
    }

    /// True if a message left. It fails at the end of the stream.
    fn pump(&mut self, channel: &mut Channel, peer: Peer) -> io::Result<bool> {
        let unless_blocked = |result: io::Result<usize>| match result {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            result => result,
        };
        if let Some(piece) = &mut self.incoming {
            if !piece.is_empty() {
                let sent = rustix::net::send(&self.socket, piece, SendFlags::NOSIGNAL);
                piece.drain(..unless_blocked(sent.map_err(Into::into))?);
            }
            if piece.is_empty() && channel.send(peer, &[ACKNOWLEDGEMENT])? {
                self.incoming = None;
                return Ok(true);
            }
        }
        if self.interest().contains(PollFlags::IN) {
            self.outgoing.resize(channel.message_bytes, DATA);
            let bytes = unless_blocked(self.socket.read(&mut self.outgoing[1..]))?;
            self.outgoing.truncate(if bytes == 0 { 0 } else { 1 + bytes });
        }
        let sent = !self.outgoing.is_empty() && channel.send(peer, &self.outgoing)?;
        if sent {
            self.outgoing.clear();
            self.awaits_acknowledgement = true;
        }
        Ok(sent)
    }
}
