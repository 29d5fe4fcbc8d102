//! The pools of the agents and the buffers of the ranks. Every access is checked.

use std::ops::Range;

use outboard_engine::{Access, Nanos, Place, RequestId, Side, Space};
use outboard_proto::{Fault, QuiesceReport, Signature};

use super::TeamIndex;

/// Names a request in its world.
pub type RequestIndex = u32;

/// Where one buffer lies in the memory of its [`RankCall`].
#[derive(Clone, Copy, Debug, Default)]
pub struct BufferLayout {
    /// The buffer's length.
    pub bytes: u64,
    /// This many bytes at the buffer's start have no memory behind it, which makes a buffer of many gigabytes cheap.
    pub hole: u64,
    /// The offset in the call's memory at which the rest of the buffer starts.
    pub at: usize,
    /// How the agent reaches the buffer.
    pub access: Access,
}

/// One rank's part of a collective, with its memory.
#[derive(Clone, Debug)]
pub struct RankCall {
    /// What to run.
    pub signature: Signature,
    /// How long it may take, or 0 for ever.
    pub timeout_ms: u32,
    /// Holds all three buffers, which may overlap.
    pub memory: Vec<u8>,
    /// Where each buffer lies, indexed by `Side`.
    pub windows: [BufferLayout; 3],
    /// Whether the input and the output share memory.
    pub in_place: bool,
    /// Whether the ranks of the node do their part themselves.
    pub has_node_stage: bool,
}

impl RankCall {
    /// A call with no memory behind its buffers. Unless they are empty, it needs a world that runs
    /// [without data](super::World::without_data).
    pub fn without_data(signature: Signature, rank: u32, ranks: u32, access: Access) -> Self {
        let (input, output) = signature.lengths(rank, ranks).expect("the signature gives the lengths");
        let windows =
            [input, output, 0].map(|bytes| BufferLayout { bytes, access, ..BufferLayout::default() });
        Self { signature, timeout_ms: 0, memory: Vec::new(), windows, in_place: false, has_node_stage: false }
    }
}

/// The result of a quiesce or a shrink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum TeamReply {
    Quiesced(QuiesceReport),
    Shrunk { team: TeamIndex, rank: u32 },
}

/// A call that was given to a world.
#[derive(Debug)]
pub struct SimRequest {
    /// The call, with its memory as it is now.
    pub call: RankCall,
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
    pub reply: Option<TeamReply>,
    /// How many bytes were written to its output.
    pub written_bytes: u64,
    /// The offset just past the last byte of the output that was written.
    pub written_end: u64,
}

/// A range of the memory of a request, or with `None` of the pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ByteRange(Option<RequestIndex>, Range<usize>);

impl ByteRange {
    pub fn is_same_or_apart(&self, other: &Self) -> bool {
        self == other || self.0 != other.0 || self.1.end <= other.1.start || other.1.end <= self.1.start
    }
}

#[derive(Default)]
pub(super) struct SimMemory {
    /// Whether no data is kept, so that only the checks and the times remain.
    pub has_no_data: bool,
    /// The size of each agent's pool, and as much of it as has been used.
    pub pools: Vec<(u64, Vec<u8>)>,
    pub requests: Vec<SimRequest>,
    pub pool_accesses: u64,
}

impl SimMemory {
    /// How an agent reaches a place; `None` for its pool.
    pub fn access(&self, place: Place) -> Option<Access> {
        let Space::Host(RequestId(request), side) = place.space else { return None };
        Some(self.requests[request as usize].call.windows[side as usize].access)
    }

    pub fn is_local(&self, place: Place) -> bool {
        matches!(self.access(place), None | Some(Access::Mapped))
    }

    pub fn locate(&self, agent: u32, place: Place, bytes: usize) -> ByteRange {
        let (start, end) = (place.offset, place.offset + bytes as u64);
        let Space::Host(RequestId(id), side) = place.space else {
            assert!(end <= self.pools[agent as usize].0, "agent {agent}: {place:?} is beyond the pool");
            return ByteRange(None, start as usize..end as usize);
        };
        let request = &self.requests[id as usize];
        let window = request.call.windows[side as usize];
        assert!(request.agent == agent, "agent {agent}: {place:?} is on another host");
        assert!(request.ended.is_none(), "agent {agent}: {place:?} was touched after its request ended");
        assert!(
            window.hole <= start && end <= window.bytes,
            "agent {agent}: {place:?} + {bytes} is not in {window:?}"
        );
        // Without data a buffer has no real offset, so each side is given a range of its own.
        let at =
            if self.has_no_data { (side as usize) << 62 } else { window.at } + (start - window.hole) as usize;
        ByteRange(Some(id), at..at + bytes)
    }

    fn bytes(&mut self, agent: u32, ByteRange(request, range): ByteRange) -> &mut [u8] {
        self.pool_accesses += if request.is_none() { range.len() as u64 } else { 0 };
        match request {
            _ if self.has_no_data => &mut [],
            Some(id) => &mut self.requests[id as usize].call.memory[range],
            None => {
                let pool = &mut self.pools[agent as usize].1;
                pool.resize(pool.len().max(range.end), 0xdb);
                &mut pool[range]
            }
        }
    }

    /// The bytes at a place, or none in a world without data.
    pub fn read(&mut self, agent: u32, place: Place, bytes: usize) -> &[u8] {
        if bytes == 0 { &[] } else { self.bytes(agent, self.locate(agent, place, bytes)) }
    }

    /// Writes `bytes` bytes, which are `data` unless the world keeps no data.
    pub fn write(&mut self, agent: u32, place: Place, bytes: usize, data: &[u8]) {
        if bytes == 0 {
            return;
        }
        if let Space::Host(RequestId(id), side) = place.space {
            assert_eq!(side, Side::Output, "agent {agent} wrote to a buffer that it may only read");
            let request = &mut self.requests[id as usize];
            request.written_bytes += bytes as u64;
            request.written_end = request.written_end.max(place.offset + bytes as u64);
        }
        let data = if self.has_no_data { &[] } else { data };
        self.bytes(agent, self.locate(agent, place, bytes)).copy_from_slice(data);
    }
}
