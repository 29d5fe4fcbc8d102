//! The node stage: the ranks of a node do the part of a collective that stays inside the node.
//!
//! This is the ranks' protocol, without I/O. The library runs it on shared memory, and the simulator on vectors.
//!
//! The ranks share a [`Board`] of atomic words and some scratch memory. The first rank to post a collective chooses its
//! *route*: either the agent does all of it, or the ranks do their part in one of the board's [`LANES`]. On both routes
//! a reduction folds the node's ranks from left to right, so the route never changes a bit of the result.
//!
//! On the ranks' route every rank still posts a descriptor, so mismatches, timeouts, deaths and quiesce remain the
//! agent's business. The descriptor only leaves out the buffers that the agent does not need. Each rank then has a
//! [`Share`] of the work, which it does in bounded steps inside `test` and `wait`:
//!
//! - It *pulls* the blocks that are meant for it out of the other ranks' inputs.
//! - In an allreduce or a reduce it claims chunks, folds them into its scratch, and publishes them. Every rank that
//!   gets the result copies the published chunks out.
//! - If the team has other nodes, the last rank to post is the *carrier*. It completes the fold before it posts its
//!   descriptor, and that descriptor names the one vector that crosses the host link in each direction.
//!
//! # Why no rank depends on another
//!
//! A rank writes only to its own output and to scratch, so it needs nothing from a peer but the peer's input. If a peer
//! stops with a chunk claimed, another rank folds that chunk again, into its own scratch, and the first to publish
//! wins. If a peer does not come to read a rank's input, the rank *saves* that input to scratch and returns.
//!
//! # Why a result is never stale
//!
//! A rank says on the board that its input is saved or withdrawn before it gives the memory back to the application. A
//! reader looks at that word again after it has read, and discards what it read if the word has changed.

mod board;
mod fold;
mod inputs;
mod memory;
mod pattern;
mod pulls;
mod share;

use outboard_proto::Signature;

pub use self::board::{Board, InputName, LANES, Lane, MAX_LOCAL_RANKS};
pub use self::memory::{Area, Location, MemoryError, PRIVATE_BUFFERS, StageMemory};
pub use self::pattern::{AgentSide, Pattern, RankCall, sends_only};
pub use self::share::{Share, Step};
use crate::LocalRank;

/// The sizes that bound the node stage. They are the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct StageLimits {
    /// The most that one step copies or folds. A multiple of 64.
    pub chunk_bytes: u32,
    /// The most that a collective may put into one [`Area`] of scratch.
    pub area_bytes: u64,
}

impl StageLimits {
    /// A few chunks of this size fit a core's second-level cache.
    pub const DEFAULT: Self = Self { chunk_bytes: 128 << 10, area_bytes: 128 << 20 };
}

/// One rank's position in the sequence of its team's collectives that have a [`Pattern`].
#[derive(Debug)]
pub struct Router {
    local: LocalRank,
    /// The number of the next such collective.
    next: u64,
    /// The collective that each lane was last given to.
    last_in_lane: [Option<Lane>; LANES],
}

impl Router {
    /// The state of `local` in a new team.
    pub fn new(local: LocalRank) -> Self {
        Self { local, next: board::FIRST_NUMBER, last_in_lane: [None; LANES] }
    }

    /// The lane of the next collective, or `None` if the agent does all of it. `wants_lane` counts only if this is the
    /// first rank to ask. The answer stays the same until [`advance`](Self::advance) is called.
    pub fn route(&self, board: Board<'_>, wants_lane: bool) -> Option<Lane> {
        let is_free = |&index: &usize| {
            self.last_in_lane[index].is_none_or(|lane| board.locals().all(|rank| board.has_left(lane, rank)))
        };
        board.decide(self.next, || (0..LANES).filter(|_| wants_lane).find(is_free))
    }

    /// Notes that this rank has posted the collective whose route was `lane`.
    pub fn advance(&mut self, lane: Option<Lane>) {
        self.next += 1;
        if let Some(lane) = lane {
            self.last_in_lane[lane.index()] = Some(lane);
        }
    }

    /// This rank's position on its node.
    pub fn local(&self) -> LocalRank {
        self.local
    }
}

/// The length in partial form of `bytes` of the elements of `signature`.
pub(crate) fn partial_length(signature: &Signature, bytes: u64) -> u64 {
    bytes / signature.dtype.bytes() as u64
        * outboard_kernels::partial_bytes(signature.dtype, signature.narrow) as u64
}
