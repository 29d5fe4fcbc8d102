//! The messages of a shrink, and the Paxos values that they carry.

use std::cmp::Reverse;

use outboard_proto::TeamSpec;
use serde::{Deserialize, Serialize};

use crate::control::rank_set::RankSet;
use crate::control::tombstone::FAMILY_BITS;
use crate::ids::Node;

/// What is known of a node that takes no further part in a team. `Dead` is the stronger claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Loss {
    /// It may still be running, and may be in a shrunk team on the other side of a partition.
    Unreachable,
    /// It is in no shrunk team and never will be: its agent has died, or it has left the failed team without
    /// knowing of a shrunk one.
    Dead,
}

/// One proposer's attempt to have a shrunk team agreed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub round: u32,
    pub proposer: Node,
}

impl Ballot {
    /// A later round wins, and within a round the lower node.
    pub fn beats(self, other: Self) -> bool {
        (self.round, Reverse(self.proposer)) > (other.round, Reverse(other.proposer))
    }
}

/// A candidate for the shrunk team.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// The new team's id. Every header carries its team's id, so nothing sent for the old team or for another
    /// proposal can reach the new one.
    pub id: u64,
    /// The survivors, by their ranks in the old team.
    pub ranks: RankSet,
}

impl Proposal {
    /// The proposal that `ballot` is the first to make. Its id is a hash of the ballot and of the secret of
    /// the team.
    pub fn new(spec: &TeamSpec, ballot: Ballot, ranks: RankSet) -> Self {
        let secret = u128::from_le_bytes(spec.secret);
        let words = [secret as u64, ballot.round.into(), ballot.proposer.0.into(), (secret >> 64) as u64];
        let mix = |hash: u64, word: u64| (hash ^ hash >> 32 ^ !word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = words.into_iter().fold(spec.id.0, mix);
        Self { id: hash & !FAMILY_BITS | spec.id.0 & FAMILY_BITS, ranks }
    }
}

/// The combined answers of the nodes of a subtree to a `Prepare` or an `Accept`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Votes {
    /// How many nodes have promised, or have accepted.
    pub voters: u32,
    /// How many nodes were skipped because they are known to be dead.
    pub dead: u32,
    /// In a promise: the voters' ranks that have called shrink.
    pub ranks: RankSet,
    /// In a promise: the proposal with the highest ballot that any voter has accepted before.
    pub accepted: Option<(Ballot, Proposal)>,
}

impl Votes {
    pub fn merge(&mut self, other: Self) {
        self.voters = self.voters.saturating_add(other.voters);
        self.dead = self.dead.saturating_add(other.dead);
        self.ranks.union_with(&other.ranks);
        if let Some((theirs, _)) = other.accepted
            && self.accepted.as_ref().is_none_or(|(ours, _)| theirs.beats(*ours))
        {
            self.accepted = other.accepted;
        }
    }

    /// Whether the voters are a majority of all nodes, or are all the nodes that are not dead.
    ///
    /// Two quorums then share a node, unless every node of one has died. A majority of the nodes that are not
    /// dead would not do, because the dead may have voted for another proposal before they died.
    pub fn is_quorum(&self, node_count: u32) -> bool {
        self.voters > node_count / 2 || self.voters.saturating_add(self.dead) == node_count
    }
}

/// A variant is encoded by its position, so new ones go at the end.
///
/// `timeout_ms` is how much longer the ranks that have not called shrink are waited for. `None` is for ever.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ShrinkMessage {
    /// Asks the receiver to start a ballot or to have one started. It is also sent to pass on a shorter
    /// timeout.
    RequestBallot {
        timeout_ms: Option<u32>,
    },
    /// Asks the receiver's subtree to promise that it will ignore all lower ballots.
    Prepare {
        ballot: Ballot,
        timeout_ms: Option<u32>,
    },
    /// The answer of the sender's subtree to `Prepare`.
    Promised(Ballot, Votes),
    /// Asks the receiver's subtree to accept a proposal.
    Accept(Ballot, Proposal),
    /// The answer of the sender's subtree to `Accept`.
    Accepted(Ballot, Votes),
    /// The proposal with this id is the shrunk team.
    Decided(u64),
    /// The ballot had only this many voters, which is no quorum. All that have promised it give up.
    NoQuorum(Ballot, u32),
    /// The sender will not answer the receiver, which should count it as unreachable.
    Decline,
    /// Asks for a `Pong`, to find out whether the receiver's driver is running.
    Ping,
    Pong,
}
