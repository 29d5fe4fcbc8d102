//! How the fabric's connections begin and end. None of it is on the path of a chunk.

use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::{io, mem};

use tracing::{error, warn};
use zerocopy::{FromBytes, IntoBytes};

use super::connection::{Connection, Greeting, SHAPE};
use super::{Peer, State, Ticket, Verbs};
use crate::fabric::roster::Identity;
use crate::fabric::setup::{BLOB_BYTES, Call, Outcome};
use crate::fabric::{Event, Fabric, Inbox, Loss, PeerId};

/// The first byte of a set-up blob says whether a greeting follows, or the reason why there is none.
const GREETING: u8 = 1;
const REFUSAL: u8 = 2;

fn encode(greeting: &Greeting) -> Vec<u8> {
    [&[GREETING], greeting.as_bytes()].concat()
}

fn decode(blob: &[u8]) -> io::Result<Greeting> {
    match blob {
        [GREETING, rest @ ..] => Greeting::read_from_prefix(rest)
            .map(|(greeting, _)| greeting)
            .map_err(|_| io::Error::other("its greeting is cut short; use the same release on all agents")),
        [REFUSAL, reason @ ..] => {
            Err(io::Error::other(format!("it says {:?}", String::from_utf8_lossy(reason))))
        }
        _ => Err(io::Error::other("its fabric of this name is not a verbs fabric")),
    }
}

/// Whether the other end has closed `stream`, on which nothing is ever sent.
fn has_hung_up(stream: &TcpStream) -> bool {
    !stream.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

impl Verbs {
    /// This end's half of a connection. If the device has no room, those kept for a next team make way.
    fn half(&mut self, id: PeerId, peer: Option<&Greeting>) -> io::Result<Connection> {
        let make = |fabric: &Self| {
            let has_pair =
                |(_, peer): &(_, &Peer)| matches!(peer.state, State::Dialling(_) | State::Open(..));
            // One more than there will be, for what a connection that has just ended has left behind.
            let pairs = fabric.peers.iter().filter(has_pair).count() as u32 + 2;
            fabric.completions.reserve(pairs * SHAPE.completions())?;
            Connection::new(&fabric.domain, &fabric.completions, &fabric.pool, id, peer)
        };
        make(self).or_else(|_| {
            for spare in self.peers_where(|peer| {
                peer.outbox.is_empty()
                    && matches!(&peer.state, State::Open(connection, _) if connection.sender.is_idle())
            }) {
                if let Identity { wanted: false, address: Some(_), .. } = self.peers.identity(spare) {
                    self.disconnect(spare);
                }
            }
            make(self)
        })
    }

    pub(super) fn peers_where(&self, holds: impl Fn(&Peer) -> bool) -> Vec<PeerId> {
        self.peers.iter().filter(|(_, peer)| holds(peer)).map(|(id, _)| id).collect()
    }

    #[cold]
    pub(super) fn dial(&mut self, id: PeerId) {
        let Identity { node, address: Some(address), .. } = self.peers.identity(id) else {
            return self.disconnect(id);
        };
        match self.half(id, None) {
            Ok(connection) => {
                self.setup.dial(node, address, &encode(&connection.greeting(self.peers[id].epoch)));
                self.peers[id].state = State::Dialling(connection);
            }
            Err(error) => self.fail(id, &error),
        }
    }

    pub(super) fn serve_setup(&mut self, inbox: &mut Inbox) {
        while let Some(outcome) = self.setup.next() {
            let (id, opened) = match outcome {
                Outcome::Failed { node, loss } => {
                    self.lose(self.peers.dialled(node), loss, inbox);
                    continue;
                }
                Outcome::Connected { node, stream, blob } => {
                    let id = self.peers.dialled(node);
                    let State::Dialling(mut connection) = self.take_state(id) else { continue };
                    let joined = decode(&blob).and_then(|peer| connection.connect(&peer, true));
                    (id, joined.map(|()| (connection, stream)))
                }
                Outcome::Called(call) => {
                    let id = self.peers.number(call.node, || Peer::idle(&mut self.epochs));
                    (id, self.answer(id, call, inbox))
                }
            };
            let watched = opened.and_then(|(connection, stream)| {
                self.watch.include(stream.as_fd(), id.0)?;
                self.peers[id].state = State::Open(connection, stream);
                Ok(())
            });
            match watched {
                Ok(()) => self.flush_later(id),
                Err(error) => self.fail(id, &error),
            }
        }
    }

    /// The call replaces this end's own, whose queue pair never learnt of a peer and has sent nothing.
    fn answer(&mut self, id: PeerId, call: Call, inbox: &mut Inbox) -> io::Result<(Connection, TcpStream)> {
        if matches!(self.peers[id].state, State::Open(..) | State::Ending) {
            self.lose(id, Loss::Unreachable, inbox);
        }
        drop(self.take_state(id));
        let joined = decode(&call.blob).and_then(|peer| {
            let mut connection = self.half(id, Some(&peer))?;
            connection.connect(&peer, false).map(|()| connection)
        });
        match joined {
            Ok(connection) => {
                let greeting = connection.greeting(self.peers[id].epoch);
                Ok((connection, call.answer(&encode(&greeting))))
            }
            Err(error) => {
                let reason = [REFUSAL].into_iter().chain(error.to_string().into_bytes()).take(BLOB_BYTES);
                call.answer(&reason.collect::<Vec<u8>>());
                Err(error)
            }
        }
    }

    fn take_state(&mut self, id: PeerId) -> State {
        mem::replace(&mut self.peers[id].state, State::Ending)
    }

    /// Destroys the queue pair, after which nothing touches the memory of its tickets.
    fn hang_up(&mut self, id: PeerId) {
        if let State::Open(connection, stream) = self.take_state(id) {
            drop(connection);
            // Closing would do neither while a forked child holds the socket.
            self.watch.exclude(stream.as_fd());
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    pub(super) fn close(&mut self, id: PeerId) {
        self.hang_up(id);
        self.setup.cancel(self.peers.identity(id).node);
    }

    /// Ends the connection if the peer has, and says whether that is so.
    pub(super) fn hear_hang_up(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.get_mut(id) else { return false };
        if !matches!(&peer.state, State::Open(_, stream) if has_hung_up(stream)) {
            return false;
        }
        let Identity { node, address, .. } = self.peers.identity(id);
        self.close(id);
        match address {
            // A live peer hangs up too, when it has given up on this node.
            Some(address) => self.setup.probe(node, address),
            None => self.cut.push(id),
        }
        true
    }

    #[cold]
    pub(super) fn fail(&mut self, id: PeerId, error: &io::Error) {
        if !self.hear_hang_up(id) {
            let peer = self.peers.identity(id).address.map(tracing::field::display);
            warn!(peer, %error, "no RDMA connection with a peer");
            self.disconnect(id);
        }
    }

    #[cold]
    pub(super) fn fail_all(&mut self, error: &io::Error) {
        for id in self.peers_where(|peer| matches!(peer.state, State::Dialling(_) | State::Open(..))) {
            error!(%error, "the verbs fabric has failed");
            self.disconnect(id);
        }
    }

    #[inline]
    pub(super) fn report_cuts(&mut self, inbox: &mut Inbox) {
        while let Some(id) = self.cut.pop() {
            self.lose(id, Loss::Unreachable, inbox);
        }
    }

    #[cold]
    fn lose(&mut self, id: PeerId, loss: Loss, inbox: &mut Inbox) {
        self.hang_up(id);
        for ticket in &mut self.tickets {
            ticket.take_if(|(Ticket::Expect { peer, .. } | Ticket::Put { peer })| *peer == id);
        }
        self.peers[id] = Peer::idle(&mut self.epochs);
        self.cut.retain(|&cut| cut != id);
        self.peers.lost(id);
        inbox.events.push(Event::Lost { peer: id, loss });
    }
}
