//! The fabric over TCP. Bulk data goes between its span and the kernel with no copy of ours.

mod incoming;
mod loan;
mod outgoing;
#[cfg(test)]
mod tests;
mod tickets;

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use outboard_proto::{Header, Landing, NodeId};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use self::incoming::Incoming;
use self::outgoing::Outgoing;
use self::tickets::{Ticket, Tickets};
use super::roster::{Identity, Roster};
use super::setup::{Outcome, Setup};
use super::{Event, Fabric, Inbox, Loss, PeerId};
use crate::Span;

/// The epoll token of the set-up. A connection's is its peer's number.
const SETUP: u64 = u64::MAX;
/// Credits keep a peer's queue far below this, unless it asks for replies and never reads them.
const MAX_BACKLOG_BYTES: usize = 256 << 20;

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Dialling,
    Open(Connection),
    /// The connection is over, and its loss is yet to be reported.
    Ending,
}

struct Connection {
    stream: TcpStream,
    incoming: Incoming,
    /// Whether the kernel's buffer was full at the last write.
    blocked: bool,
    watching_for_room: bool,
}

#[derive(Default)]
struct Peer {
    state: State,
    outgoing: Outgoing,
}

pub(super) struct Tcp {
    setup: Setup,
    pool: Span,
    events: OwnedFd,
    peers: Roster<Peer>,
    tickets: Tickets,
    /// Peers whose queues have stopped being empty since the last flush.
    unflushed: Vec<PeerId>,
    /// For the next poll: puts that have gone, and peers that were cut.
    sent: Vec<u32>,
    cut: Vec<PeerId>,
}

impl Tcp {
    pub fn open(setup: Setup, pool: Span) -> io::Result<Self> {
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&events, setup.fd(), EventData::new_u64(SETUP), EventFlags::IN)?;
        Ok(Self {
            setup,
            pool,
            events,
            peers: Roster::new(),
            tickets: Tickets::default(),
            unflushed: Vec::new(),
            sent: Vec::new(),
            cut: Vec::new(),
        })
    }

    /// The queue for `id`, with a connection on its way if there is none.
    #[inline]
    fn queue(&mut self, id: PeerId) -> &mut Outgoing {
        let peer = &mut self.peers[id];
        match peer.state {
            State::Idle => self.dial(id),
            _ if peer.outgoing.backlog() > MAX_BACKLOG_BYTES => self.disconnect(id),
            _ if peer.outgoing.is_empty() => self.unflushed.push(id),
            _ => {}
        }
        &mut self.peers[id].outgoing
    }

    #[cold]
    fn dial(&mut self, id: PeerId) {
        let Identity { node, address: Some(address), .. } = self.peers.identity(id) else {
            return self.disconnect(id);
        };
        self.peers[id].state = State::Dialling;
        self.setup.dial(node, address, &[]);
    }

    fn write(&mut self, id: PeerId) {
        let Some(Peer { state: State::Open(connection), outgoing }) = self.peers.get_mut(id) else {
            return;
        };
        if connection.blocked {
            return;
        }
        let was_empty = outgoing.is_empty();
        let written = outgoing.write(&connection.stream, |ticket| self.sent.push(ticket));
        connection.blocked = !matches!(written, Ok(true));
        // Room is watched for until it is reported in vain, so a busy connection does not keep switching.
        let watch = connection.blocked || (connection.watching_for_room && !was_empty);
        let interest = if watch { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        let watched = std::mem::replace(&mut connection.watching_for_room, watch) == watch
            || epoll::modify(&self.events, &connection.stream, EventData::new_u64(id.0.into()), interest)
                .is_ok();
        if written.is_err() || !watched {
            // What the peer sent before is still read, and then the end of the stream.
            let _ = connection.stream.shutdown(Shutdown::Both);
        }
    }

    fn serve(&mut self, id: PeerId, flags: EventFlags, inbox: &mut Inbox) {
        let Some(Peer { state: State::Open(connection), outgoing }) = self.peers.get_mut(id) else {
            return;
        };
        let had_nothing_to_send = outgoing.is_empty();
        if flags != EventFlags::OUT
            && let Err(error) =
                connection.incoming.read(&connection.stream, id, &mut self.tickets, outgoing, inbox)
        {
            let Identity { node, address, .. } = self.peers.identity(id);
            let closed = error.kind() == ErrorKind::ConnectionReset;
            if !closed {
                tracing::warn!(?address, %error, "a fabric connection has failed");
            }
            // A live peer closes a connection too, when it has given up on this node.
            let suspect = address.filter(|_| closed);
            self.close(id);
            match suspect {
                Some(address) => self.setup.probe(node, address),
                None => self.lose(id, Loss::Unreachable, inbox),
            }
        } else if flags.contains(EventFlags::OUT) {
            connection.blocked = false;
            self.write(id);
        } else if outgoing.backlog() > MAX_BACKLOG_BYTES {
            self.disconnect(id);
        } else if had_nothing_to_send && !outgoing.is_empty() {
            // Receipts and confirmations, which no event tells the driver of.
            self.write(id);
        }
    }

    #[cold]
    fn serve_setup(&mut self, inbox: &mut Inbox) {
        while let Some(outcome) = self.setup.next() {
            match outcome {
                Outcome::Failed { node, loss } => self.lose(self.peers.dialled(node), loss, inbox),
                Outcome::Connected { node, stream, .. } => self.adopt(node, stream, inbox),
                Outcome::Called(call) => self.adopt(call.node, call.answer(&[]), inbox),
            }
        }
    }

    fn adopt(&mut self, node: NodeId, stream: TcpStream, inbox: &mut Inbox) {
        let id = self.peers.number(node, Peer::default);
        if matches!(self.peers[id].state, State::Open(_) | State::Ending) {
            self.lose(id, Loss::Unreachable, inbox);
        }
        if epoll::add(&self.events, &stream, EventData::new_u64(id.0.into()), EventFlags::IN).is_err() {
            return self.disconnect(id);
        }
        let connection =
            Connection { stream, incoming: Incoming::new(), blocked: false, watching_for_room: false };
        self.peers[id].state = State::Open(connection);
        self.write(id);
    }

    fn hang_up(&mut self, id: PeerId) {
        if let State::Open(connection) = std::mem::replace(&mut self.peers[id].state, State::Ending) {
            // Closing would do neither while a forked child holds the socket.
            let _ = epoll::delete(&self.events, &connection.stream);
            let _ = connection.stream.shutdown(Shutdown::Both);
        }
    }

    fn close(&mut self, id: PeerId) {
        self.hang_up(id);
        self.setup.cancel(self.peers.identity(id).node);
    }

    #[cold]
    fn lose(&mut self, id: PeerId, loss: Loss, inbox: &mut Inbox) {
        self.hang_up(id);
        self.report_sent(inbox);
        self.tickets.close_all(id);
        self.peers[id] = Peer::default();
        self.cut.retain(|&cut| cut != id);
        self.peers.lost(id);
        inbox.events.push(Event::Lost { peer: id, loss });
    }

    #[inline]
    fn report_sent(&mut self, inbox: &mut Inbox) {
        for ticket in self.sent.drain(..) {
            self.tickets.close(ticket);
            inbox.events.push(Event::Sent { ticket });
        }
    }
}

#[allow(unsafe_code)] // The trait's two unsafe methods.
impl Fabric for Tcp {
    fn address(&self) -> SocketAddr {
        self.setup.address()
    }

    fn takes_any_memory(&self) -> bool {
        true
    }

    fn peer(&mut self, node: NodeId, address: SocketAddr) -> PeerId {
        self.peers.want(node, address, Peer::default)
    }

    fn forget(&mut self, peer: PeerId) {
        self.peers.forget(peer);
    }

    fn has_connection(&self, peer: PeerId) -> bool {
        !matches!(self.peers[peer].state, State::Idle)
    }

    fn send(&mut self, peer: PeerId, header: &Header, payload: &[u8]) {
        assert_eq!(header.payload_bytes(), payload.len());
        self.queue(peer).message(header, payload);
    }

    unsafe fn expect(&mut self, peer: PeerId, ticket: u32, into: Span) -> Landing {
        self.tickets.expect(peer, ticket, into)
    }

    unsafe fn put(&mut self, peer: PeerId, ticket: u32, header: &Header, from: Span) {
        assert_eq!(header.payload_bytes(), from.len());
        self.tickets.put(peer, ticket);
        let is_in_pool = from.start().addr().wrapping_sub(self.pool.start().addr()) < self.pool.len();
        let start = if from.len() < loan::LEAST_BYTES || is_in_pool { Outgoing::put } else { Outgoing::lend };
        // SAFETY: the caller's promise is the same, and a loss drops the queue.
        unsafe { start(self.queue(peer), ticket, header, from) };
    }

    fn withdraw(&mut self, ticket: u32, _peer_is_done: bool) -> bool {
        match self.tickets.close(ticket) {
            Some(Ticket::Put { peer }) => {
                self.peers[peer].outgoing.withdraw(ticket);
                self.sent.retain(|&sent| sent != ticket);
            }
            Some(Ticket::Expect { peer, .. }) => {
                if let Some(Peer { state: State::Open(connection), .. }) = self.peers.get_mut(peer) {
                    connection.incoming.withdraw(ticket);
                }
            }
            None => {}
        }
        true
    }

    fn flush(&mut self) {
        for index in 0..self.unflushed.len() {
            self.write(self.unflushed[index]);
        }
        self.unflushed.clear();
    }

    fn poll(&mut self, inbox: &mut Inbox) {
        self.peers.release(|peer| matches!(peer.state, State::Idle));
        while let Some(id) = self.cut.pop() {
            self.lose(id, Loss::Unreachable, inbox);
        }
        let mut space = [MaybeUninit::uninit(); 64];
        // It fails only when a signal interrupts it.
        let ready = epoll::wait(&self.events, &mut space, Some(&Timespec::default()));
        for event in ready.iter().flat_map(|(ready, _)| ready.iter()) {
            match event.data.u64() {
                SETUP => self.serve_setup(inbox),
                id => self.serve(PeerId(id as u32), event.flags, inbox),
            }
        }
        self.report_sent(inbox);
    }

    fn is_drained(&mut self) -> bool {
        self.flush();
        self.peers.iter().all(|(_, peer)| match &peer.state {
            State::Open(connection) => {
                peer.outgoing.is_empty() && outgoing::is_acknowledged(&connection.stream)
            }
            State::Dialling => false,
            State::Idle | State::Ending => true,
        })
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.close(peer);
        self.cut.push(peer);
    }

    fn arm(&mut self) -> bool {
        self.flush();
        self.sent.is_empty() && self.cut.is_empty()
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// What a read or a write returned, or `None` if it would have blocked.
fn moved(result: isize) -> io::Result<Option<usize>> {
    match usize::try_from(result).map_err(|_| io::Error::last_os_error()) {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        result => result.map(Some),
    }
}

fn skip(span: Span, bytes: usize) -> Span {
    span.get(bytes, span.len() - bytes).expect("no more has moved than there was")
}
