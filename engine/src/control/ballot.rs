//! The words of a shrink.

use std::cmp::Reverse;

use outboard_proto::TeamSpec;
use serde::{Deserialize, Serialize};

use super::farewell::LINEAGE;

/// Ranks as bits: rank `r` is bit `r % 8` of byte `r / 8`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RankSet(pub Vec<u8>);

impl RankSet {
    pub fn insert(&mut self, rank: u32) {
        let byte = rank as usize / 8;
        self.0.resize(self.0.len().max(byte + 1), 0);
        self.0[byte] |= 1 << (rank % 8);
    }

    pub fn contains(&self, rank: u32) -> bool {
        self.0.get(rank as usize / 8).is_some_and(|byte| byte >> (rank % 8) & 1 == 1)
    }

    fn merge(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours |= theirs);
    }
}

/// One vertex's attempt to have a shrunk team agreed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub round: u32,
    pub vertex: u32,
}

impl Ballot {
    /// A later round wins, and within a round the lower vertex.
    pub fn beats(self, other: Self) -> bool {
        (self.round, Reverse(self.vertex)) > (other.round, Reverse(other.vertex))
    }
}

/// A shrunk team.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// Its id, which is also its epoch: nothing sent for another team or proposal can reach it.
    pub id: u64,
    pub ranks: RankSet,
}

impl Proposal {
    /// The proposal that `ballot` is the first to make.
    pub fn new(spec: &TeamSpec, ballot: Ballot, ranks: RankSet) -> Self {
        let secret = u128::from_le_bytes(spec.secret);
        let words = [secret as u64, ballot.round.into(), ballot.vertex.into(), (secret >> 64) as u64];
        let mix = |hash: u64, word: u64| (hash ^ hash >> 32 ^ !word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = words.into_iter().fold(spec.id.0, mix);
        Self { id: hash & !LINEAGE | spec.id.0 & LINEAGE, ranks }
    }
}

/// What the vertices of a subtree say to a ballot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Votes {
    pub voters: u32,
    pub dead: u32,
    /// The ranks that have asked to shrink.
    pub ranks: RankSet,
    /// The latest proposal that a voter has accepted.
    pub accepted: Option<(Ballot, Proposal)>,
}

impl Votes {
    pub fn merge(&mut self, other: Self) {
        self.voters = self.voters.saturating_add(other.voters);
        self.dead = self.dead.saturating_add(other.dead);
        self.ranks.merge(&other.ranks);
        if let Some((theirs, _)) = other.accepted
            && self.accepted.as_ref().is_none_or(|(ours, _)| theirs.beats(*ours))
        {
            self.accepted = other.accepted;
        }
    }

    /// Whether the voters are a majority, or everyone who is not dead. Two such sets share a vertex unless all
    /// of one have died. A majority of those not dead would not do: the dead may have voted before they died.
    pub fn is_quorum(&self, vertices: u32) -> bool {
        self.voters > vertices / 2 || self.voters.saturating_add(self.dead) == vertices
    }
}

/// A message of a shrink. `patience_ms` is how much longer ranks that have not called are waited for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Vote {
    /// The sender wants a ballot, and waits for the receiver to see to it.
    Wake {
        patience_ms: Option<u32>,
    },
    /// Asks the receiver's subtree to heed no lower ballot.
    Prepare {
        ballot: Ballot,
        patience_ms: Option<u32>,
    },
    Promised(Ballot, Votes),
    /// Asks the receiver's subtree to accept a proposal.
    Accept(Ballot, Proposal),
    Accepted(Ballot, Votes),
    /// The proposal with this id is the shrunk team.
    Decided(u64),
    /// The ballot had only this many voters, and they all give up.
    Refused(Ballot, u32),
    /// The receiver must do without the sender.
    Out,
    Ping,
    Pong,
}
