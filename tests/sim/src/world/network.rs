//! Reliable connections between agents, each of which keeps the order of what it has accepted.

use std::collections::{BTreeMap, VecDeque};

use outboard_engine::{Nanos, Place, WorkRequestId};
use outboard_proto::Header;
use slab::Slab;

/// A message or a put that is in flight.
pub(super) struct SimFrame {
    pub from: u32,
    pub to: u32,
    pub header: Header,
    pub payload: Vec<u8>,
    /// The epoch of its connection when it was sent.
    pub epoch: u32,
    pub notice: Option<KernelNotice>,
}

impl SimFrame {
    pub fn new(from: u32, to: u32, header: &Header) -> Self {
        Self { from, to, header: *header, payload: Vec::new(), epoch: 0, notice: None }
    }
}

/// What a kernel tells the other end of a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KernelNotice {
    /// The agent has closed the connection.
    Reset,
    /// The agent's process is gone.
    Death,
}

/// A receive that has been posted for a put.
#[derive(Clone, Copy)]
pub(super) struct SimReceive {
    /// Tells this receive from others with the same work-request id. Its low half is the remote descriptor's key.
    pub serial: u64,
    pub from: u32,
    pub into: Place,
    pub bytes: u32,
}

/// A put that has not yet completed at its sender.
#[derive(Clone, Copy)]
pub(super) struct SimPut {
    pub serial: u64,
    pub to: u32,
    /// The put's source and the key of its frame, until the source has been read into the frame.
    pub unread: Option<(Place, usize)>,
    /// The key of the put's frame, if that frame goes on the connection only when the put ends.
    pub held_back: Option<usize>,
}

#[derive(Default)]
pub(super) struct OneWayStream {
    pub last_arrival: Nanos,
    /// The payload of collectives, without headers and control messages.
    pub data_bytes: u64,
    /// How many times the connection has been closed, as far as the sender knows.
    pub epoch: u32,
    queue: VecDeque<usize>,
}

#[derive(Default)]
pub(super) struct Network {
    /// The two directions of each connection, by sender and receiver.
    pub connections: BTreeMap<(u32, u32), OneWayStream>,
    pub frames: Slab<SimFrame>,
    /// The open transfers, by agent and work-request id.
    pub receives: BTreeMap<(u32, WorkRequestId), SimReceive>,
    pub puts: BTreeMap<(u32, WorkRequestId), SimPut>,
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

    /// Whether a put is still open, and has not been cancelled.
    pub fn is_put_open(&self, agent: u32, work_id: WorkRequestId, serial: u64) -> bool {
        self.puts.get(&(agent, work_id)).is_some_and(|put| put.serial == serial)
    }

    /// Ends a put early. If it was held back, it never arrives.
    pub fn cancel_put(&mut self, agent: u32, work_id: WorkRequestId) {
        if let Some(frame) = self.puts.remove(&(agent, work_id)).and_then(|put| put.held_back) {
            self.frames.remove(frame);
        }
    }

    /// Queues a frame that would arrive at `earliest` on an idle connection. Returns its key and when it does arrive.
    pub fn accept(&mut self, mut frame: SimFrame, earliest: Nanos, data_bytes: u64) -> (usize, Nanos) {
        let connection = self.connections.entry((frame.from, frame.to)).or_default();
        connection.last_arrival = connection.last_arrival.max(earliest);
        connection.data_bytes += data_bytes;
        frame.epoch = connection.epoch;
        let key = self.frames.insert(frame);
        connection.queue.push_back(key);
        (key, connection.last_arrival)
    }

    /// Takes the oldest frame of a connection.
    pub fn deliver(&mut self, from: u32, to: u32) -> SimFrame {
        let key = self.connections.get_mut(&(from, to)).and_then(|connection| connection.queue.pop_front());
        self.frames.remove(key.expect("each arrival has its frame"))
    }

    pub fn epoch(&self, from: u32, to: u32) -> u32 {
        self.connections.get(&(from, to)).map_or(0, |connection| connection.epoch)
    }
}
