//! Why a request failed, in a form that travels and fits a completion.

use std::fmt;

use arrayvec::{ArrayString, ArrayVec};
use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};
use thiserror::Error;

use crate::{Algorithm, Collective, DataType, INLINE_BYTES, MAX_RADIX, Op};

const LISTED_RANKS: usize = 8;

/// A set of ranks: how many there are, and the lowest few.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks {
    lowest: ArrayVec<u32, LISTED_RANKS>,
    count: u32,
}

impl Ranks {
    /// Up to 8 of the ranks, in order.
    pub fn lowest(&self) -> &[u32] {
        &self.lowest
    }

    /// How many ranks the set has.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Adds the ranks of `other`, which has none in common with this set.
    pub fn merge(&mut self, other: &Self) {
        let count = self.count.saturating_add(other.count);
        *self = Self { count, ..self.lowest.iter().chain(&other.lowest).copied().collect() };
    }
}

impl FromIterator<u32> for Ranks {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        let mut ranks: Vec<u32> = ranks.into_iter().collect();
        ranks.sort_unstable();
        Self { count: ranks.len() as u32, lowest: ranks.into_iter().take(LISTED_RANKS).collect() }
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed: Vec<String> = self.lowest.iter().map(u32::to_string).collect();
        match (self.count, self.count.saturating_sub(listed.len() as u32)) {
            (0, _) => write!(f, "no rank"),
            (1, _) => write!(f, "rank {}", listed.join(", ")),
            (_, 0) => write!(f, "ranks {}", listed.join(", ")),
            (_, more) => write!(f, "ranks {} and {more} more", listed.join(", ")),
        }
    }
}

/// A part of a signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Field {
    /// The collective.
    Collective,
    /// The type of the elements.
    DataType,
    /// The operator.
    Operator,
    /// The root.
    Root,
    /// The length in bytes.
    Bytes,
    /// The block lengths of a `v` collective.
    Counts,
    /// The algorithm.
    Algorithm,
    /// The k of a tree.
    Radix,
    /// The option for narrow partial sums.
    Narrow,
}

impl Field {
    fn describe(self, value: u64) -> String {
        fn name<T: ToString>(value: Option<T>) -> String {
            value.map_or_else(|| "unknown".into(), |value| value.to_string())
        }
        let code = value as u8;
        match self {
            Self::Collective => format!("collective {}", name(Collective::from_repr(code))),
            Self::DataType => format!("type {}", name(DataType::from_repr(code))),
            Self::Operator => format!("operator {}", name(Op::from_repr(code))),
            Self::Root => format!("root {value}"),
            Self::Bytes => format!("length {value} bytes"),
            Self::Counts => format!("counts with digest {value:08x}"),
            Self::Algorithm => format!("algorithm {}", name(Algorithm::from_repr(code))),
            Self::Radix => format!("radix {value}"),
            Self::Narrow => format!("narrow partial sums {}", if value == 0 { "off" } else { "on" }),
        }
    }
}

/// A mistake in one rank's call.
#[derive(Clone, Debug, PartialEq, Eq, Error, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Misuse {
    #[error("root {root} is not in the team; use a rank below {ranks}")]
    Root { root: u32, ranks: u32 },
    #[error("operator {op} is not defined on {dtype}; choose another operator or type")]
    Operator { op: Op, dtype: DataType },
    #[error("{bytes} bytes is not a whole number of {dtype} elements")]
    PartialElement { bytes: u64, dtype: DataType },
    #[error("radix {radix} is out of range; use 2 to {MAX_RADIX}")]
    Radix { radix: u8 },
    #[error("{bytes} bytes for each rank is more than can be addressed")]
    TooLarge { bytes: u64 },
    #[error("{collective} has no algorithm {algorithm}; use auto")]
    Algorithm { collective: Collective, algorithm: Algorithm },
    #[error("the input holds {has} bytes, and this call needs {needs}")]
    InputLength { has: u64, needs: u64 },
    #[error("the output holds {has} bytes, and this call needs {needs}")]
    OutputLength { has: u64, needs: u64 },
    #[error("the table of counts has {has} entries, and this call needs {needs}")]
    TableLength { has: u64, needs: u64 },
    #[error("a block ends at byte {end} of a buffer of {has}; check the counts and displacements")]
    Block { end: u64, has: u64 },
    #[error("the input and the output overlap; use separate buffers or the in-place form")]
    Overlap,
    #[error("the buffer does not belong to this context; allocate or register it there")]
    ForeignBuffer,
    #[error("the descriptor names no open team of this client")]
    UnknownTeam,
    #[error("the descriptor is malformed; check that the library and the agent are the same release")]
    Malformed,
    #[error("it has over {limit} requests in flight; wait for some, or raise the agent's quota.requests")]
    RequestQuota { limit: u32 },
    #[error("the call is out of turn; quiesce and resume alternate, and a rank shrinks a team only once")]
    OutOfTurn,
    #[error("it is in over {limit} teams; close those that it has shrunk, or raise the agent's quota")]
    TeamQuota { limit: u32 },
    #[error(
        "its open requests need more than its quota of {limit} mappings in the agent, or of memory; wait for some, or \
         raise the agent's quota.regions or quota.memory"
    )]
    MappingQuota { limit: u32 },
    #[error(
        "the open requests of all jobs use the {all} mappings or {all_tib} TiB that the agent has room for, so a client \
         gets only {each} mappings or {each_gib} GiB; wait for some requests, or lower the agent's quota.regions or \
         quota.memory"
    )]
    AgentCrowded { all: u32, all_tib: u32, each: u32, each_gib: u32 },
}

/// Why a request failed. A fault ends the whole team: its other and later requests fail with it too.
#[derive(Clone, Debug, PartialEq, Eq, Error, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Fault {
    #[error(
        "operation {operation}: rank {} posted {}, rank {} posted {}",
        .ranks[0], .field.describe(.values[0]), .ranks[1], .field.describe(.values[1])
    )]
    Mismatch { operation: u64, field: Field, ranks: [u32; 2], values: [u64; 2] },
    #[error("rank {rank} made a bad call: {misuse}")]
    Misuse { rank: u32, misuse: Misuse },
    #[error("rank {rank} exited or was killed without closing the team")]
    RankDied { rank: u32 },
    #[error("operation {operation}: rank {rank} closed the team without posting it")]
    RankLeft { rank: u32, operation: u64 },
    #[error("agent {agent}, which serves {ranks}, has died")]
    AgentDied { agent: ArrayString<64>, ranks: Ranks },
    #[error("agent {agent}, which serves {ranks}, is unreachable")]
    AgentUnreachable { agent: ArrayString<64>, ranks: Ranks },
    #[error("operation {operation} timed out after {timeout_ms} ms; {}", lateness(.late))]
    Timeout { operation: u64, timeout_ms: u32, late: Ranks },
    #[error("rank {rank} aborted the team")]
    Aborted { rank: u32 },
    #[error(
        "the agent could not reach the memory of rank {rank}; it must stay mapped until the request ends"
    )]
    Memory { rank: u32 },
    #[error("agent {agent} broke the protocol; check that all agents are the same release")]
    Protocol { agent: ArrayString<64> },
    #[error(
        "{} timed out after {timeout_ms} ms; {}", if *.resuming { "resume" } else { "quiesce" }, lateness(.late)
    )]
    QuiesceTimeout { resuming: bool, timeout_ms: u32, late: Ranks },
    #[error(
        "cannot shrink: only {reached} of {agents} agents can be reached, and the others are not all known to be \
         dead, so they may go on without this rank"
    )]
    NoQuorum { reached: u32, agents: u32 },
    #[error("the team has shrunk without this rank, which called too late or could not be reached")]
    Excluded,
    #[error("agent {agent} was stopped for a handover, and has not come back with this team; see its log")]
    HandoverFailed { agent: ArrayString<64> },
}

fn lateness(late: &Ranks) -> String {
    match late.count {
        0 => "no rank is late, so raise the timeout or check the network".into(),
        _ => format!("late, but not known to be dead: {late}"),
    }
}

impl Fault {
    /// The name of each kind of fault, as a fault converts to it.
    pub const KINDS: &[&str] = Self::VARIANTS;

    /// Encodes the fault as the body of a completion.
    pub fn encode<'a>(&self, body: &'a mut [u8; INLINE_BYTES]) -> &'a [u8] {
        postcard::to_slice(self, body).expect("every fault fits a completion")
    }

    /// Decodes the body of a completion.
    pub fn decode(body: &[u8]) -> Option<Self> {
        postcard::from_bytes(body).ok()
    }
}
