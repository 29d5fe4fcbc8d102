//! The fabric over RoCE and InfiniBand.
//!
//! Two nodes exchange their queue pairs' addresses over a TCP connection, which then stays open and silent:
//! its end is how each learns at once that the other process has gone. All queue pairs share one completion
//! queue, and polling it makes no system call.

mod connection;
mod peers;
mod ring;

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use outboard_proto::{Header, Landing, NodeId};

use self::connection::{Connection, Outbox, SHAPE};
use super::roster::Roster;
use super::setup::Setup;
use super::{Event, Fabric, Inbox, PeerId};
use crate::verbs::RdmaConfig;
use crate::verbs::raw::{Access, Adapter, Buffer, CompletionQueue, Domain, Done, Finished};
use crate::verbs::watch::Watch;
use crate::{Mapping, Span};

/// An end that only waits gets no error when the path fails, so each is tried this often.
const PROBE_EVERY: Duration = Duration::from_secs(1);

/// The watch's token for the set-up. A connection's is its peer's number.
const SETUP: u32 = u32::MAX;

/// Credits keep a peer's queue far below this, unless it asks for replies and never reads them.
const MAX_BACKLOG: usize = 1 << 20;

enum State {
    Idle,
    Dialling(Connection),
    Open(Connection, TcpStream),
    /// The queue pair is gone, and its loss is yet to be reported.
    Ending,
}

struct Peer {
    /// Names the present or the next connection in grants.
    epoch: u32,
    state: State,
    outbox: Outbox,
    is_unflushed: bool,
}

impl Peer {
    /// With no connection, and the epoch that follows `epochs`.
    fn idle(epochs: &mut u32) -> Self {
        *epochs = epochs.wrapping_add(1);
        Self { epoch: *epochs, state: State::Idle, outbox: Outbox::default(), is_unflushed: false }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ticket {
    Expect { peer: PeerId, bytes: usize },
    Put { peer: PeerId },
}

pub(super) struct Verbs {
    /// Dropped first, so that the queue pairs are gone before the set-up's listener is.
    peers: Roster<Peer>,
    tickets: Vec<Option<Ticket>>,
    domain: Arc<Domain>,
    pool: Arc<Buffer>,
    completions: Arc<CompletionQueue>,
    watch: Watch,
    setup: Setup,
    epochs: u32,
    is_watch_due: bool,
    /// What the adapter has completed, until a poll handles it.
    finished: Vec<Finished>,
    unflushed: Vec<PeerId>,
    /// For the next poll: peers that were cut.
    cut: Vec<PeerId>,
}

impl Verbs {
    pub fn open(config: &RdmaConfig, setup: Setup, pool: &Arc<Mapping>) -> io::Result<Self> {
        let domain = Domain::new(Adapter::open(config, Some(setup.address().ip()), "the verbs fabric")?)?;
        let pool = Arc::new(Buffer::of(&domain, pool.clone(), Access::PeersWrite)?);
        let completions = CompletionQueue::new(&domain.adapter, 2 * SHAPE.completions())?;
        let watch = Watch::new(completions.clone(), PROBE_EVERY)?;
        watch.include(setup.fd(), SETUP)?;
        Ok(Self {
            peers: Roster::new(),
            tickets: Vec::new(),
            domain,
            pool,
            completions,
            watch,
            setup,
            epochs: 0,
            is_watch_due: false,
            finished: Vec::with_capacity(SHAPE.completions() as usize),
            unflushed: Vec::new(),
            cut: Vec::new(),
        })
    }

    #[inline]
    fn open_ticket(&mut self, number: u32, ticket: Ticket) {
        if self.tickets.len() <= number as usize {
            self.tickets.resize(number as usize + 1, None);
        }
        self.tickets[number as usize] = Some(ticket);
    }

    #[inline]
    fn flush_later(&mut self, id: PeerId) {
        if !std::mem::replace(&mut self.peers[id].is_unflushed, true) {
            self.unflushed.push(id);
        }
    }

    /// The queue for `id`, with a connection on its way if there is none.
    #[inline]
    fn outbox(&mut self, id: PeerId) -> &mut Outbox {
        let peer = &self.peers[id];
        match peer.state {
            State::Idle => self.dial(id),
            _ if peer.outbox.len() > MAX_BACKLOG => self.fail(id, &io::Error::other("it reads nothing")),
            _ => self.flush_later(id),
        }
        &mut self.peers[id].outbox
    }

    /// Takes one batch from the adapter, and says whether there may be more.
    #[inline]
    fn collect(&mut self) -> bool {
        self.completions.poll(|finished| self.finished.push(finished)).unwrap_or_else(|error| {
            self.fail_all(&error);
            false
        })
    }

    #[inline]
    fn handle_finished(&mut self, inbox: &mut Inbox) {
        for index in 0..self.finished.len() {
            let Finished { tag, queue_pair, outcome } = self.finished[index];
            let id = PeerId(tag);
            let Some(Peer { state: State::Open(connection, _), epoch, .. }) = self.peers.get_mut(id) else {
                continue;
            };
            if connection.sender.pair.endpoint.queue_pair != queue_pair {
                continue;
            }
            let handled = match outcome {
                Ok(Done::Sent { id: request }) => {
                    if let Some(ticket) = connection.sender.completed(request) {
                        self.tickets[ticket as usize] = None;
                        inbox.events.push(Event::Sent { ticket });
                    }
                    Ok(())
                }
                Ok(Done::Received { immediate, .. }) => connection.receive(id, immediate, inbox, |header| {
                    let granted = Ticket::Expect { peer: id, bytes: header.bytes as usize };
                    let ticket = self.tickets.get_mut(header.landing.ticket as usize);
                    header.landing.key == *epoch
                        && ticket.is_some_and(|ticket| ticket.take_if(|open| *open == granted).is_some())
                }),
                Err(failure) => Err(io::Error::other(failure.to_string())),
            };
            match handled {
                // There may be new credits or room, or credits to return.
                Ok(()) => self.flush_later(id),
                Err(error) => self.fail(id, &error),
            }
        }
        self.finished.clear();
    }

    /// Handles everything that has arrived, so that a peer's last words come before its loss.
    fn drain(&mut self, inbox: &mut Inbox) {
        let most = self.peers.iter().len() * SHAPE.completions() as usize;
        while self.collect() && self.finished.len() <= most {}
        self.handle_finished(inbox);
    }

    /// Handles sockets, timers and the device's events.
    #[cold]
    fn serve_watch(&mut self, inbox: &mut Inbox) {
        let mut ready = Vec::new();
        match self.watch.service(|token| ready.push(token)) {
            Ok(false) => {}
            Ok(true) => self.probe(),
            Err(error) => self.fail_all(&error),
        }
        if !ready.is_empty() {
            self.drain(inbox);
        }
        for &token in ready.iter().filter(|&&token| token != SETUP) {
            self.hear_hang_up(PeerId(token));
        }
        if ready.contains(&SETUP) {
            self.serve_setup(inbox);
        }
    }

    /// Has a completion come for every connection that is in use, or has sent something unconfirmed.
    fn probe(&mut self) {
        for id in self.peers_where(|peer| matches!(peer.state, State::Open(..))) {
            let wanted = self.peers.identity(id).wanted;
            if let State::Open(connection, _) = &mut self.peers[id].state
                && connection.may_send()
                && (wanted || !connection.sender.is_idle())
                && let Err(error) = connection.sender.probe()
            {
                self.fail(id, &error);
            }
        }
    }
}

#[allow(unsafe_code)] // The trait's two unsafe methods.
impl Fabric for Verbs {
    fn address(&self) -> SocketAddr {
        self.setup.address()
    }

    fn takes_any_memory(&self) -> bool {
        false
    }

    fn peer(&mut self, node: NodeId, address: SocketAddr) -> PeerId {
        self.peers.want(node, address, || Peer::idle(&mut self.epochs))
    }

    fn forget(&mut self, peer: PeerId) {
        self.peers.forget(peer);
    }

    fn has_connection(&self, peer: PeerId) -> bool {
        !matches!(self.peers[peer].state, State::Idle)
    }

    fn send(&mut self, peer: PeerId, header: &Header, payload: &[u8]) {
        self.outbox(peer).message(header, payload);
    }

    unsafe fn expect(&mut self, peer: PeerId, ticket: u32, into: Span) -> Landing {
        self.open_ticket(ticket, Ticket::Expect { peer, bytes: into.len() });
        Landing { address: into.start() as u64, key: self.peers[peer].epoch, ticket }
    }

    unsafe fn put(&mut self, peer: PeerId, ticket: u32, header: &Header, from: Span) {
        assert_eq!(header.payload_bytes(), from.len());
        self.open_ticket(ticket, Ticket::Put { peer });
        // SAFETY: the caller's promise is the same, and a loss drops the queue pair and the outbox.
        unsafe { self.outbox(peer).put(header, ticket, from) };
    }

    fn withdraw(&mut self, ticket: u32, peer_is_done: bool) -> bool {
        let Some(open) = self.tickets.get_mut(ticket as usize) else { return true };
        let is_over = match *open {
            Some(Ticket::Put { peer }) => self.peers[peer].outbox.withdraw(ticket),
            Some(Ticket::Expect { peer, .. }) if peer_is_done => {
                // A grant that waits for a fresh connection would let the peer write a slot that is free by then.
                self.peers[peer].outbox.withdraw_grant(ticket);
                true
            }
            Some(Ticket::Expect { .. }) => false,
            None => true,
        };
        if is_over {
            *open = None;
        }
        is_over
    }

    fn flush(&mut self) {
        while let Some(id) = self.unflushed.pop() {
            let Some(peer) = self.peers.get_mut(id) else { continue };
            peer.is_unflushed = false;
            if let State::Open(connection, _) = &mut peer.state
                && let Err(error) = connection.flush(&mut peer.outbox)
            {
                self.fail(id, &error);
            }
        }
    }

    fn poll(&mut self, inbox: &mut Inbox) {
        self.peers.release(|peer| matches!(peer.state, State::Idle));
        self.collect();
        self.handle_finished(inbox);
        if std::mem::take(&mut self.is_watch_due) {
            self.serve_watch(inbox);
        }
        self.flush();
        self.report_cuts(inbox);
    }

    fn is_drained(&mut self) -> bool {
        self.flush();
        let is_drained = self.peers.iter().all(|(_, peer)| match &peer.state {
            State::Open(connection, _) => peer.outbox.is_empty() && connection.sender.is_idle(),
            State::Dialling(_) => false,
            State::Idle | State::Ending => true,
        });
        if !is_drained {
            self.probe();
        }
        is_drained
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.close(peer);
        self.cut.push(peer);
    }

    fn arm(&mut self) -> bool {
        self.flush();
        if let Err(error) = self.watch.arm() {
            self.fail_all(&error);
        }
        self.collect();
        self.finished.is_empty() && self.cut.is_empty()
    }

    fn notice(&mut self) {
        self.is_watch_due = true;
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.watch.fd()
    }
}
