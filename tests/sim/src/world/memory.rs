//! The pools of the agents and the buffers of the ranks. Every access is checked.

use std::ops::Range;

use outboard_engine::{Access, Nanos, Place, Side, Space};
use outboard_proto::{Fault, QuiesceReport, Signature};

use super::TeamIndex;

/// Names a request in its world.
pub type RequestId = u32;

/// Where one buffer lies in the memory of its [`Call`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    /// The buffer's length.
    pub bytes: u64,
    /// This much at its start has no memory behind it, which makes a buffer of many gigabytes cheap.
    pub hole: u64,
    /// Where the rest starts.
    pub at: usize,
    /// How its agent reaches it.
    pub access: Access,
}

/// One rank's part of a collective, with its memory.
#[derive(Clone, Debug)]
pub struct Call {
    /// What to run.
    pub signature: Signature,
    /// How long it may take, or 0 for ever.
    pub timeout_ms: u32,
    /// Holds all three buffers, which may overlap.
    pub memory: Vec<u8>,
    /// By `Side`.
    pub windows: [Window; 3],
    /// Whether the input and the output share memory.
    pub in_place: bool,
}

impl Call {
    /// A call with no memory: its buffers, if it has any, are for a [hollow](super::World::hollow) world.
    pub fn hollow(signature: Signature, rank: u32, ranks: u32, access: Access) -> Self {
        let (input, output) = signature.lengths(rank, ranks).expect("the signature gives the lengths");
        let windows = [input, output, 0].map(|bytes| Window { bytes, access, ..Window::default() });
        Self { signature, timeout_ms: 0, memory: Vec::new(), windows, in_place: false }
    }
}

/// What a call on a team has given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reply {
    Quiesced(QuiesceReport),
    Shrunk { team: TeamIndex, rank: u32 },
}

/// A call that was given to a world.
#[derive(Debug)]
pub struct Request {
    /// The call, with its memory as it is now.
    pub call: Call,
    /// The team.
    pub team: TeamIndex,
    /// The rank.
    pub rank: u32,
    /// The rank's agent.
    pub agent: u32,
    /// When the rank posts it.
    pub posted: Nanos,
    /// When and how it ended.
    pub ended: Option<(Nanos, Result<(), Fault>)>,
    /// What a quiesce or a shrink gave.
    pub reply: Option<Reply>,
    /// How many bytes were written to its output.
    pub written_bytes: u64,
    /// The end of the furthest of them.
    pub written_end: u64,
}

/// Bytes of real memory: a request's, or else the pool's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Stretch(Option<RequestId>, Range<usize>);

impl Stretch {
    pub fn is_same_or_apart(&self, other: &Self) -> bool {
        self == other || self.0 != other.0 || self.1.end <= other.1.start || other.1.end <= self.1.start
    }
}

#[derive(Default)]
pub(super) struct Memory {
    /// Whether no data is kept, so that only the checks and the times remain.
    pub hollow: bool,
    /// The size of each agent's pool, and as much of it as has been used.
    pub pools: Vec<(u64, Vec<u8>)>,
    pub requests: Vec<Request>,
}

impl Memory {
    /// How an agent reaches a place; `None` for its pool.
    pub fn access(&self, place: Place) -> Option<Access> {
        let Space::Host(request, side) = place.space else { return None };
        Some(self.requests[request as usize].call.windows[side as usize].access)
    }

    pub fn is_local(&self, place: Place) -> bool {
        matches!(self.access(place), None | Some(Access::Mapped))
    }

    pub fn locate(&self, agent: u32, place: Place, bytes: usize) -> Stretch {
        let (start, end) = (place.offset, place.offset + bytes as u64);
        let Space::Host(id, side) = place.space else {
            assert!(end <= self.pools[agent as usize].0, "agent {agent}: {place:?} is beyond the pool");
            return Stretch(None, start as usize..end as usize);
        };
        let request = &self.requests[id as usize];
        let window = request.call.windows[side as usize];
        assert!(request.agent == agent, "agent {agent}: {place:?} is on another host");
        assert!(request.ended.is_none(), "agent {agent}: {place:?} was touched after its request ended");
        assert!(
            window.hole <= start && end <= window.bytes,
            "agent {agent}: {place:?} + {bytes} is not in {window:?}"
        );
        // Hollow buffers lie nowhere, so they are told apart by their sides.
        let at = if self.hollow { (side as usize) << 62 } else { window.at } + (start - window.hole) as usize;
        Stretch(Some(id), at..at + bytes)
    }

    fn bytes(&mut self, agent: u32, Stretch(request, range): Stretch) -> &mut [u8] {
        match request {
            _ if self.hollow => &mut [],
            Some(id) => &mut self.requests[id as usize].call.memory[range],
            None => {
                let pool = &mut self.pools[agent as usize].1;
                pool.resize(pool.len().max(range.end), 0xdb);
                &mut pool[range]
            }
        }
    }

    /// The bytes at a place, or none in a hollow world.
    pub fn read(&mut self, agent: u32, place: Place, bytes: usize) -> &[u8] {
        if bytes == 0 { &[] } else { self.bytes(agent, self.locate(agent, place, bytes)) }
    }

    /// Writes `bytes` bytes, which are `data` unless the world is hollow.
    pub fn write(&mut self, agent: u32, place: Place, bytes: usize, data: &[u8]) {
        if bytes == 0 {
            return;
        }
        if let Space::Host(id, side) = place.space {
            assert_eq!(side, Side::Output, "agent {agent} wrote to a buffer that it may only read");
            let request = &mut self.requests[id as usize];
            request.written_bytes += bytes as u64;
            request.written_end = request.written_end.max(place.offset + bytes as u64);
        }
        let data = if self.hollow { &[] } else { data };
        self.bytes(agent, self.locate(agent, place, bytes)).copy_from_slice(data);
    }
}
