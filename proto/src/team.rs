//! The description of a team, which all its ranks and agents share. It is fixed when the team forms.

use arrayvec::ArrayString;
use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::{MESSAGE_BYTES, Tuning};

/// The largest team.
pub const MAX_RANKS: u32 = 1 << 18;

/// Identifies a driver from its start to its exit. It is random, so an agent that restarts gets a new id,
/// unless it takes over from its predecessor in a handover.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AgentId(pub u64);

/// Names a team on the fabric. Random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TeamId(pub u64);

impl std::fmt::Display for TeamId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

/// One agent of a team.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSpec {
    /// The id of the agent's driver.
    pub agent: AgentId,
    /// What error messages call it.
    pub name: ArrayString<64>,
    /// Where it listens on the team's fabric, as IP:PORT.
    pub address: String,
    /// The agent's rack or switch, numbered from 0. The agents of a group are adjacent in the team's list.
    pub group: u32,
}

/// The description of a team, which all its ranks and agents share.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TeamSpec {
    /// Names the team on the fabric.
    pub id: TeamId,
    /// A rank must present this to join the team, so it is never logged.
    pub secret: [u8; 16],
    /// The name of the fabric.
    pub fabric: String,
    /// The agents.
    pub nodes: Vec<NodeSpec>,
    /// For each rank, the index of its agent in the list above.
    pub placement: Vec<u32>,
    /// The largest chunk that every agent can hold.
    pub chunk_bytes: u32,
    /// The tuning table, by which the algorithm `auto` is resolved.
    pub tuning: Tuning,
}

/// A description that no team can have.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("the team's description is invalid: {0}")]
pub struct SpecError(&'static str);

impl TeamSpec {
    /// Encodes the description for the control API.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector can grow")
    }

    /// Decodes and validates a description from outside.
    pub fn decode(bytes: &[u8]) -> Result<Self, SpecError> {
        let spec: Self = postcard::from_bytes(bytes).map_err(|_| SpecError("it cannot be decoded"))?;
        spec.validate().map(|()| spec)
    }

    /// Describes the team of the ranks for which `stays` is true. The ranks and their agents keep their order.
    #[must_use]
    pub fn shrunk(&self, id: TeamId, stays: impl Fn(u32) -> bool) -> Self {
        let stayers = (0..).zip(&self.placement).filter(|(rank, _)| stays(*rank));
        let homes: Vec<u32> = stayers.map(|(_, &node)| node).collect();
        let mut kept = homes.clone();
        kept.sort_unstable();
        kept.dedup();
        let mut groups: Vec<u32> = kept.iter().map(|&old| self.nodes[old as usize].group).collect();
        groups.dedup();
        let place = |sorted: &[u32], old: u32| sorted.partition_point(|&other| other < old) as u32;
        let node = |&old: &u32| {
            let node = &self.nodes[old as usize];
            NodeSpec { group: place(&groups, node.group), ..node.clone() }
        };
        let placement = homes.iter().map(|&old| place(&kept, old)).collect();
        Self { id, nodes: kept.iter().map(node).collect(), placement, ..self.clone() }
    }

    /// Checks what the engine relies on.
    pub fn validate(&self) -> Result<(), SpecError> {
        let require = |holds: bool, what: &'static str| holds.then_some(()).ok_or(SpecError(what));
        require((1..=MAX_RANKS as usize).contains(&self.placement.len()), "no ranks, or too many")?;
        let mut used = self.placement.clone();
        used.sort_unstable();
        used.dedup();
        require(used.into_iter().eq(0..self.nodes.len() as u32), "ranks and agents do not match")?;
        let mut nodes: Vec<AgentId> = self.nodes.iter().map(|node| node.agent).collect();
        nodes.sort_unstable();
        require(nodes.windows(2).all(|pair| pair[0] != pair[1]), "an agent appears twice")?;
        let steps = |pair: &[NodeSpec]| matches!(pair[1].group.checked_sub(pair[0].group), Some(0 | 1));
        require(self.nodes[0].group == 0 && self.nodes.windows(2).all(steps), "groups are out of order")?;
        require(self.chunk_bytes as usize >= MESSAGE_BYTES, "the chunk size is under 4 KiB")
    }
}
