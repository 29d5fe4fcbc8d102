//! Byte streams over Comch, for control calls. A thread joins each connection to one end of a socket pair.
//!
//! Each side has at most one piece of data unacknowledged, and acknowledges a piece once its socket has taken
//! it. So a slow reader holds up only its own connection.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SendFlags;

use super::DocaConfig;
use super::raw::{Comch, ComchEvent, ConnectionId, OpenDevice, Side};

/// The first byte of a message.
const DATA: u8 = 0;
const ACKNOWLEDGEMENT: u8 = 1;

const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// On the host: makes streams to Comch services. Dropping it closes them and waits for their threads, so that no thread
/// is still inside DOCA when the process forks or exits.
pub struct Connector {
    config: DocaConfig,
    is_closing: Arc<AtomicBool>,
    threads: Vec<(UnixStream, JoinHandle<()>)>,
}

impl Connector {
    /// A connector that uses the device that `config` names. It does not load DOCA yet.
    pub fn new(config: DocaConfig) -> Self {
        Self { config, is_closing: Arc::default(), threads: Vec::new() }
    }

    /// A stream to the service called `name`.
    pub fn connect(&mut self, name: &str) -> io::Result<UnixStream> {
        let mut channel = Comch::connect(&OpenDevice::open(&self.config, Side::Host)?, name)?;
        let (relay, stream) = Relay::new()?;
        let (mut relays, is_closing) = (HashMap::from([(0, relay)]), self.is_closing.clone());
        let run = move || {
            while !is_closing.load(Relaxed)
                && !relays.is_empty()
                && progress(&mut channel, &mut relays, &mut drop).is_ok()
            {}
        };
        self.threads.push((stream.try_clone()?, crate::thread::builder("ob-comch").spawn(run)?));
        Ok(stream)
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        self.is_closing.store(true, Relaxed);
        for (stream, thread) in self.threads.drain(..) {
            // The shutdown wakes the thread. A panic there has been printed already.
            let _ = (stream.shutdown(Shutdown::Both), thread.join());
        }
    }
}

/// On the card: starts a Comch server and stops it again, to see whether this process may.
pub fn try_server(config: &DocaConfig, name: &str) -> io::Result<()> {
    Comch::serve(&OpenDevice::open(config, Side::Card)?, name).map(drop)
}

/// On the card: serves `name` for as long as the process lives, and hands each new stream to `accepted`.
///
/// The sockets' credentials are the agent's own, and say nothing of the caller.
pub fn listen(
    config: &DocaConfig,
    name: &str,
    mut accepted: impl FnMut(UnixStream) + Send + 'static,
) -> io::Result<()> {
    let (device, name) = (OpenDevice::open(config, Side::Card)?, name.to_owned());
    let mut first = Some(Comch::serve(&device, &name)?);
    let mut serve = move || -> io::Result<()> {
        let mut channel = first.take().map_or_else(|| Comch::serve(&device, &name), Ok)?;
        let mut relays = HashMap::new();
        loop {
            progress(&mut channel, &mut relays, &mut accepted)?;
        }
    };
    let restart = move || {
        while let Err(error) = serve() {
            tracing::warn!(%error, "the control service's Comch server has failed, and starts again");
            thread::sleep(RESTART_PAUSE);
        }
    };
    crate::thread::builder("ob-comch").spawn(restart).map(drop)
}

/// Moves data between the sockets and their Comch connections, or sleeps if none can move.
fn progress(
    channel: &mut Comch,
    relays: &mut HashMap<ConnectionId, Relay>,
    accepted: &mut dyn FnMut(UnixStream),
) -> io::Result<()> {
    let mut ended = Vec::new();
    let polled = channel.poll(|peer, event| match event {
        ComchEvent::Connected => match Relay::new() {
            Ok((relay, stream)) => {
                relays.insert(peer, relay);
                accepted(stream);
            }
            Err(_) => ended.push(peer),
        },
        ComchEvent::Message(message) if relays.get_mut(&peer).is_some_and(|relay| relay.receive(message)) => {
        }
        ComchEvent::Message(_) | ComchEvent::Lost => ended.push(peer),
    });
    let mut moved = polled? || !ended.is_empty();
    for (&peer, relay) in relays.iter_mut() {
        match relay.pump(channel, peer) {
            Ok(any) => moved |= any,
            Err(_) => ended.push(peer),
        }
    }
    for peer in ended {
        relays.remove(&peer);
        channel.disconnect(peer);
        moved = true;
    }
    if !moved {
        let sleep_time = channel.arm();
        let waiting = relays.values().filter(|relay| !relay.interest().is_empty());
        let mut files: Vec<_> = waiting.map(|relay| PollFd::new(&relay.socket, relay.interest())).collect();
        files.push(PollFd::from_borrowed_fd(channel.fd(), PollFlags::IN));
        // An error only causes another poll.
        let _ = poll(&mut files, Timespec::try_from(sleep_time).ok().as_ref());
    }
    Ok(())
}

/// Joins one Comch connection to one socket.
struct Relay {
    socket: UnixStream,
    /// What the socket has yet to take of the received piece. `None` once that piece has been acknowledged.
    incoming: Option<Vec<u8>>,
    /// A message that waits for a free send task.
    outgoing: Vec<u8>,
    awaits_acknowledgement: bool,
}

impl Relay {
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
    fn pump(&mut self, channel: &mut Comch, peer: ConnectionId) -> io::Result<bool> {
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
