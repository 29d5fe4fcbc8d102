//! The three ways in which the engine numbers the members of a team.
//!
//! The public API still passes each of them as a `u32`, and calls a node a *vertex*. On the wire each is its
//! `u32`.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// One application process, numbered from 0 across the whole team.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(transparent)]
pub(crate) struct Rank(pub u32);

/// The ranks of a team that share one agent, numbered from 0 across the team. An engine is one node of each
/// team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Node(pub u32);

/// A rank's position among the ranks of its own node, in rank order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LocalRank(pub u32);

impl Node {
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

    #[inline]
    pub fn range(positions: Range<u32>) -> impl Iterator<Item = Self> {
        positions.map(Self)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
