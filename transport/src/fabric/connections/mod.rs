//! The life of a connection, which is the same on every fabric.
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | Idle | The driver queues something for the peer, so this agent dials | Connecting |
//! | Connecting | The peer accepts | Open |
//! | Connecting | The dial fails, which is reported as a loss | Idle |
//! | Idle, Connecting | The peer dials, and its request replaces this agent's own. The queue is kept | Open |
//! | Open, Closing | The peer dials, so it has given up the old connection. That is reported as a loss | Open |
//! | Open | The peer closes the stream. A probe of its listener finds out whether its process lives | Closing |
//! | Any | The backend fails, or the driver disconnects | Closing |
//! | Closing | The probe ends or, without one, the next poll does. The loss is reported | Idle |
//!
//! On the way to Connecting and to Open, a peer is *Building* while this agent's end [is being made](building). Before a
//! dial that counts as Connecting in this table, and otherwise as Open.
//!
//! Reporting a loss drops the peer's queue and ends all its transfers. Only a failed dial or a probe can report
//! [`Loss::Dead`].

mod building;
#[cfg(test)]
mod tests;

use std::net::Shutdown;
use std::{io, mem};

use outboard_proto::{Header, RemoteDescriptor};

pub(super) use self::building::Build;
use self::building::{BuilderThread, NextStep};
use super::backend::Backend;
use super::peer_table::{ConnectionState, Peer, PeerTable};
use super::setup::{ConnectRequest, Setup, SetupEvent};
use super::sys::{ReceiveBuffer, SendBuffer};
use super::transfers::TransferTable;
use super::{EndpointId, Event, Inbox, Loss};
use outboard_proto::WorkRequestId;

/// A fabric: one backend's connections to all its peers, and the transfers on them.
pub(super) struct Connections<B: Backend> {
    /// Dropped first, so that a peer which finds the listener closed knows that no connection is left either.
    pub peers: PeerTable<B>,
    pub transfers: TransferTable,
    pub backend: B,
    pub setup: Setup,
    builder: Option<BuilderThread<B>>,
    /// The serial number of the latest [`Build`].
    last_build: u64,
    /// The peers whose `needs_flush` is set.
    unflushed: Vec<EndpointId>,
    /// The closing peers that the next poll reports as unreachable.
    unreported: Vec<EndpointId>,
}

impl<B: Backend> Connections<B> {
    pub fn new(backend: B, setup: Setup) -> Self {
        let (peers, transfers) = (PeerTable::new(), TransferTable::default());
        Self {
            peers,
            transfers,
            backend,
            setup,
            builder: None,
            last_build: 0,
            unflushed: Vec::new(),
            unreported: Vec::new(),
        }
    }

    #[inline]
    pub fn send_message(&mut self, id: EndpointId, header: &Header, payload: &[u8]) {
        assert_eq!(header.payload_bytes(), payload.len());
        self.prepare_to_queue(id);
        B::queue_message(&mut self.peers[id].queue, header, payload);
    }

    #[inline]
    pub fn start_put(
        &mut self,
        id: EndpointId,
        transfer: WorkRequestId,
        header: &Header,
        buffer: SendBuffer,
    ) {
        let source = buffer.span();
        assert_eq!(header.payload_bytes(), source.len());
        self.transfers.open_send(transfer, id, buffer);
        self.prepare_to_queue(id);
        self.backend.queue_put(&mut self.peers[id].queue, transfer, header, source);
    }

    #[inline]
    pub fn post_receive(
        &mut self,
        id: EndpointId,
        transfer: WorkRequestId,
        buffer: ReceiveBuffer,
    ) -> RemoteDescriptor {
        let descriptor = self.backend.remote_descriptor(transfer, buffer.span(), self.peers[id].epoch);
        self.transfers.open_receive(descriptor, id, buffer);
        descriptor
    }

    /// Ends a transfer if the backend can let go of it, and returns whether the transfer is over.
    pub fn cancel_transfer(&mut self, id: WorkRequestId, peer_is_done: bool) -> bool {
        let Some(transfer) = self.transfers.get(id) else { return true };
        // A receive needs no connection, so it can outlive its peer's entry.
        let peer = self.peers.get_mut(transfer.peer);
        let is_over = peer.is_none_or(|peer| B::cancel(peer, id, &transfer.role, peer_is_done));
        if is_over {
            self.transfers.cancel(id);
        }
        is_over
    }

    /// Dials the peer if it has no connection, and otherwise has the next flush visit it.
    #[inline]
    fn prepare_to_queue(&mut self, id: EndpointId) {
        let peer = &self.peers[id];
        match peer.state {
            ConnectionState::Idle => self.dial(id),
            _ if B::is_overfull(&peer.queue) => self.fail(id, &io::Error::other("it reads nothing")),
            _ => self.flush_later(id),
        }
    }

    #[inline]
    pub fn flush_later(&mut self, id: EndpointId) {
        if !mem::replace(&mut self.peers[id].needs_flush, true) {
            self.unflushed.push(id);
        }
    }

    #[inline]
    pub fn flush_all(&mut self) {
        for index in 0..self.unflushed.len() {
            let id = self.unflushed[index];
            if let Some(peer) = self.peers.get_mut(id) {
                peer.needs_flush = false;
                self.flush_peer(id);
            }
        }
        self.unflushed.clear();
    }

    #[inline]
    pub fn flush_peer(&mut self, id: EndpointId) {
        if let Peer { state: ConnectionState::Open(connection, stream), queue, .. } = &mut self.peers[id]
            && let Err(error) = self.backend.flush(id, connection, stream, queue, &mut self.transfers)
        {
            self.fail(id, &error);
        }
    }

    #[inline]
    pub fn progress(&mut self, inbox: &mut Inbox) {
        self.peers.release_unused();
        B::poll(self, inbox);
        self.transfers.report_sent(inbox);
        while let Some(id) = self.unreported.pop() {
            self.report_loss(id, Loss::Unreachable, inbox);
        }
    }

    /// Whether the next poll has an event to report even if nothing more arrives.
    pub fn has_unreported(&self) -> bool {
        self.transfers.has_unreported() || !self.unreported.is_empty()
    }

    #[cold]
    fn dial(&mut self, id: EndpointId) {
        match self.peers[id].address {
            Some(_) => self.create_end(id, NextStep::Dial, false),
            None => self.close(id),
        }
    }

    /// Handles the ends that have been built, the results of this agent's dials and probes, and the requests of peers.
    #[cold]
    pub fn poll_setup(&mut self, inbox: &mut Inbox) {
        self.take_built_ends();
        while let Some(event) = self.setup.next() {
            match event {
                SetupEvent::Failed { agent, loss } => self.report_loss(self.peers.id_of(agent), loss, inbox),
                SetupEvent::Checked { agent, has_answered } => {
                    inbox
                        .events
                        .extend(has_answered.then(|| Event::CheckAnswered { peer: self.peers.id_of(agent) }));
                }
                SetupEvent::Accepted { agent, stream, private_data } => {
                    let id = self.peers.id_of(agent);
                    let ConnectionState::Connecting(connection) = self.take_state(id) else {
                        unreachable!("leaving the connecting state cancels the dial");
                    };
                    self.connect_end(id, connection, stream, &private_data);
                }
                SetupEvent::Requested(request) => self.accept(request, inbox),
            }
        }
    }

    /// Starts to answer a peer's request, with this agent's end of the connection or with the reason why there is none.
    fn accept(&mut self, request: ConnectRequest, inbox: &mut Inbox) {
        let id = self.peers.find_or_add(request.agent);
        match self.peers[id].state {
            // If this agent was dialling too, the end that it made for that has sent nothing.
            ConnectionState::Idle
            | ConnectionState::Building(Build { next: NextStep::Dial, .. })
            | ConnectionState::Connecting(_) => drop(self.take_state(id)),
            _ => self.report_loss(id, Loss::Unreachable, inbox),
        }
        self.create_end(id, NextStep::Reply(request), false);
    }

    /// Ends the connection after an error.
    #[cold]
    pub fn fail(&mut self, id: EndpointId, error: &io::Error) {
        if matches!(&self.peers[id].state, ConnectionState::Open(_, stream) if B::was_closed_by_peer(stream))
        {
            return self.on_closed_by_peer(id);
        }
        let peer = self.peers[id].address.map(tracing::field::display);
        tracing::warn!(peer, %error, "{}", B::FAILURE_MESSAGE);
        self.close(id);
    }

    /// Ends a connection whose stream the peer has closed. A live peer does that too, when it gives up on this agent,
    /// so a probe decides whether the peer is dead.
    #[cold]
    pub fn on_closed_by_peer(&mut self, id: EndpointId) {
        let Peer { agent, address: Some(address), .. } = self.peers[id] else { return self.close(id) };
        self.release_connection(id);
        self.setup.probe(agent, address);
    }

    /// Ends the connection, or the dial or probe, and has the next poll report the peer as unreachable.
    pub fn close(&mut self, id: EndpointId) {
        self.release_connection(id);
        self.setup.cancel(self.peers[id].agent);
        self.unreported.push(id);
    }

    #[cold]
    fn report_loss(&mut self, id: EndpointId, loss: Loss, inbox: &mut Inbox) {
        self.release_connection(id);
        self.transfers.cancel_all(id, inbox);
        self.peers.reset(id);
        self.unreported.retain(|&unreported| unreported != id);
        inbox.events.push(Event::Lost { peer: id, loss });
    }

    /// Enters the closing state. From here on, nothing touches the memory of the peer's transfers.
    fn release_connection(&mut self, id: EndpointId) {
        if let ConnectionState::Open(connection, stream) = self.take_state(id) {
            drop(connection);
            // Dropping the stream would do neither of these while a forked child holds the socket.
            self.backend.unwatch(&stream);
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// Takes the peer's state, and leaves it closing.
    fn take_state(&mut self, id: EndpointId) -> ConnectionState<B::Connection> {
        mem::replace(&mut self.peers[id].state, ConnectionState::Closing)
    }
}
