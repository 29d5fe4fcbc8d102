//! The numbers by which the engine knows the members of a team, and their requests. On the wire each is its `u32`.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// One application process, numbered from 0 across the whole team.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(transparent)]
pub struct Rank(pub u32);

/// The ranks of a team that share one agent, numbered from 0 across the team. An engine is one node of each
/// team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Node(pub u32);

/// A rank's position among the ranks of its own node, in rank order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LocalRank(pub u32);

/// The driver's number for one rank's open request. It is used again once the request has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u32);

impl RequestId {
    /// The request's position in the driver's table.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl Node {
    /// The position in a list that has an entry for each node.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl LocalRank {
    /// The lowest rank of a node. Every node has at least one.
    pub const FIRST: Self = Self(0);

    /// Counts up from [`FIRST`](Self::FIRST), for zipping with a list that has an entry for each local rank.
    #[inline]
    pub fn counting() -> impl Iterator<Item = Self> {
        (0..).map(Self)
    }

    /// The local ranks at these positions.
    #[inline]
    pub fn range(positions: Range<u32>) -> impl Iterator<Item = Self> {
        positions.map(Self)
    }

    /// The position in a list that has an entry for each local rank.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
