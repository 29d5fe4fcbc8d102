//! The tuning table, which says what algorithm a call with `auto` gets.

use serde::{Deserialize, Serialize};

use crate::{Algorithm, Collective};

/// One choice, and the cases that it covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// The collective.
    pub collective: Collective,
    /// The rule covers signatures of up to this many bytes.
    pub max_bytes: u64,
    /// The rule covers teams of at least this many agents.
    pub min_agents: u32,
    /// The rule covers teams of at most this many agents.
    pub max_agents: u32,
    /// The algorithm to use.
    pub algorithm: Algorithm,
    /// The k of a tree, or 0 for the default.
    pub radix: u8,
    /// The size of a chunk, or 0 for the largest that the team allows.
    pub chunk_bytes: u32,
}

impl Rule {
    /// The rule that `collective` uses `algorithm` at every size and in every team.
    pub const fn always(collective: Collective, algorithm: Algorithm) -> Self {
        Self {
            collective,
            max_bytes: u64::MAX,
            min_agents: 1,
            max_agents: u32::MAX,
            algorithm,
            radix: 0,
            chunk_bytes: 0,
        }
    }
}

/// A site's own choices. The first rule that covers a case decides it, and the built-in table decides the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    /// The rules, in order.
    pub rules: Vec<Rule>,
    /// The size from which the MPI layer offloads, unless its own variable says otherwise.
    pub offload_from_bytes: Option<u64>,
}

impl Tuning {
    /// Encodes the table for the control API.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector can grow")
    }
}
