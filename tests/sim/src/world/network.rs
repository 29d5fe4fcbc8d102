//! Reliable connections between agents, each of which keeps the order of what it has accepted.

use std::collections::{BTreeMap, VecDeque};

use outboard_engine::{Nanos, Place, Ticket};
use outboard_proto::Header;
use slab::Slab;

/// A message or a put on its way.
pub(super) struct Parcel {
    pub from: u32,
    pub to: u32,
    pub header: Header,
    pub payload: Vec<u8>,
    /// That of its connection when it was sent.
    pub epoch: u32,
    pub notice: Option<Notice>,
}

impl Parcel {
    pub fn new(from: u32, to: u32, header: &Header) -> Self {
        Self { from, to, header: *header, payload: Vec::new(), epoch: 0, notice: None }
    }
}

/// What a kernel tells the other end of a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Notice {
    Reset,
    Death,
}

/// A place that is set aside for a put.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    /// Tells it from other uses of its ticket. Its low half is the landing's key.
    pub serial: u64,
    pub from: u32,
    pub into: Place,
    pub bytes: u32,
}

/// A put whose sender has not heard that it is over.
#[derive(Clone, Copy)]
pub(super) struct Sending {
    pub serial: u64,
    pub to: u32,
    /// Its source and its parcel, until the one has been read into the other.
    pub unread: Option<(Place, usize)>,
    /// Its parcel, if that goes on the connection only when the put ends.
    pub held_back: Option<usize>,
}

#[derive(Default)]
pub(super) struct Connection {
    pub last_arrival: Nanos,
    /// The payload of collectives, without headers and control messages.
    pub data_bytes: u64,
    /// How often the sender knows it to have been cut.
    pub epoch: u32,
    queue: VecDeque<usize>,
}

#[derive(Default)]
pub(super) struct Network {
    /// By sender and receiver.
    pub connections: BTreeMap<(u32, u32), Connection>,
    pub parcels: Slab<Parcel>,
    /// By agent and ticket.
    pub expected: BTreeMap<(u32, Ticket), Expected>,
    pub sending: BTreeMap<(u32, Ticket), Sending>,
    /// The sender and the receiver of each put that was written to a slot that was no longer set aside for it.
    pub stray_puts: Vec<(u32, u32)>,
    serials: u64,
}

/// A stray put fails the test only at its end, so that the test can first show the data that it has damaged.
impl Drop for Network {
    fn drop(&mut self) {
        let strays = &self.stray_puts;
        assert!(strays.is_empty() || std::thread::panicking(), "puts went to freed slots: {strays:?}");
    }
}

impl Network {
    pub fn serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    /// Whether a put is still open, and has not been withdrawn.
    pub fn is_sending(&self, agent: u32, ticket: Ticket, serial: u64) -> bool {
        self.sending.get(&(agent, ticket)).is_some_and(|sending| sending.serial == serial)
    }

    /// Ends a put early. If it was held back, it never arrives.
    pub fn cancel_put(&mut self, agent: u32, ticket: Ticket) {
        if let Some(parcel) = self.sending.remove(&(agent, ticket)).and_then(|put| put.held_back) {
            self.parcels.remove(parcel);
        }
    }

    /// Takes a parcel that alone would arrive at `earliest`, and returns its key and when it does arrive.
    pub fn accept(&mut self, mut parcel: Parcel, earliest: Nanos, data_bytes: u64) -> (usize, Nanos) {
        let connection = self.connections.entry((parcel.from, parcel.to)).or_default();
        connection.last_arrival = connection.last_arrival.max(earliest);
        connection.data_bytes += data_bytes;
        parcel.epoch = connection.epoch;
        let key = self.parcels.insert(parcel);
        connection.queue.push_back(key);
        (key, connection.last_arrival)
    }

    /// The oldest parcel of a connection.
    pub fn deliver(&mut self, from: u32, to: u32) -> Parcel {
        let key = self.connections.get_mut(&(from, to)).and_then(|connection| connection.queue.pop_front());
        self.parcels.remove(key.expect("each arrival has its parcel"))
    }

    pub fn epoch(&self, from: u32, to: u32) -> u32 {
        self.connections.get(&(from, to)).map_or(0, |connection| connection.epoch)
    }
}
