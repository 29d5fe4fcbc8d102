//! Chooses the algorithm, the radix and the size of a chunk: by the team's own rules, then by a built-in
//! table.
//!
//! Each agent consults the table alone, so a change to it needs a new `PROTOCOL`.

use outboard_proto::{Algorithm, Collective, MAX_RADIX, Rule, Signature};

use crate::Layout;

const KIB: u64 = 1024;
const DEFAULT_RADIX: u8 = 4;

/// The smallest chunk that a tuning rule can choose.
pub const MIN_CHUNK_BYTES: u32 = 256;

/// The built-in table cuts no smaller chunks, because each one costs a clear-to-send and a header.
const MIN_PIPELINE_BYTES: u64 = 64 * KIB;

/// How one operation will run. It is the same on every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Never `Auto`.
    pub algorithm: Algorithm,
    /// The k of a tree.
    pub radix: u32,
    /// The most bytes in a value. A multiple of 64.
    pub chunk_bytes: u32,
}

/// The algorithms of `collective`, besides `Auto`.
pub fn algorithms(collective: Collective) -> &'static [Algorithm] {
    use {Algorithm::*, Collective::*};
    match collective {
        Barrier => &[Knomial, Binomial, Radix, RecursiveDoubling],
        Allreduce => &[Knomial, Binomial, Radix, DoubleTree, Ring, RecursiveDoubling, ScatterGather],
        Bcast => &[Knomial, Binomial, Radix, DoubleTree, Ring, ScatterGather],
        Reduce => &[Knomial, Binomial, Radix, DoubleTree, Ring],
        FanIn | FanOut => &[Knomial, Binomial, Radix],
        Allgather | Allgatherv => &[Ring, Bruck],
        ReduceScatter | ReduceScatterv | Scan | Exscan => &[Ring, RecursiveDoubling],
        Alltoall | Alltoallv => &[Direct, Bruck],
        Gather | Gatherv | Scatter | Scatterv => &[Binomial, Direct],
        _ => &[],
    }
}

/// Whether `algorithm` is a tree whose k the caller or a tuning rule may choose.
pub fn has_radix(algorithm: Algorithm) -> bool {
    matches!(algorithm, Algorithm::Knomial | Algorithm::Radix)
}

/// Plans a valid signature whose algorithm is `Auto` or one of its collective's.
///
/// The signature's own algorithm and radix override the rules. If it names an algorithm, the other settings
/// come from the first matching rule for that algorithm.
pub fn plan(signature: &Signature, layout: &Layout) -> Plan {
    let named = Some(signature.algorithm).filter(|&algorithm| algorithm != Algorithm::Auto);
    let covers = |rule: &&Rule| {
        rule.collective == signature.collective
            && signature.bytes <= rule.max_bytes
            && (rule.min_agents..=rule.max_agents).contains(&layout.node_count())
            && algorithms(rule.collective).contains(&rule.algorithm)
            && named.is_none_or(|named| named == rule.algorithm)
    };
    let (algorithm, radix, chunk_bytes) = match layout.spec().tuning.rules.iter().find(covers) {
        Some(rule) if rule.chunk_bytes == 0 => (rule.algorithm, rule.radix, u64::MAX),
        Some(rule) => (rule.algorithm, rule.radix, rule.chunk_bytes.into()),
        None => {
            let algorithm = named.unwrap_or_else(|| built_in_algorithm(signature, layout));
            (algorithm, 0, built_in_chunk_bytes(signature, layout, algorithm))
        }
    };
    let radix = match (algorithm, signature.radix, radix) {
        (Algorithm::Binomial, ..) => 2,
        (_, 0, 0) => DEFAULT_RADIX,
        (_, 0, radix) | (_, radix, _) => radix.clamp(2, MAX_RADIX),
    };
    let chunk_bytes = chunk_bytes.clamp(MIN_CHUNK_BYTES.into(), layout.spec().chunk_bytes.into()) as u32;
    Plan { algorithm, radix: radix.into(), chunk_bytes: chunk_bytes & !63 }
}

fn built_in_algorithm(signature: &Signature, layout: &Layout) -> Algorithm {
    use {Algorithm::*, Collective::*};
    let (bytes, collective) = (signature.bytes, signature.collective);
    let (node_count, ranks) = (u64::from(layout.node_count()), u64::from(layout.ranks()));
    // In an exchange over a long distance every node sends to another topology group. A tree enters each
    // group once.
    let flat = layout.groups() == 1 || node_count == 2;
    let all_blocks = if collective.is_vector() { bytes } else { bytes * ranks };
    match collective {
        Barrier | Allreduce | Bcast | Reduce if node_count == 1 => Knomial,
        FanIn | FanOut => Knomial,
        Barrier if flat => RecursiveDoubling,
        Barrier => Knomial,

        Allreduce if node_count == 2 && bytes <= 512 * KIB => RecursiveDoubling,
        Allreduce if bytes <= 8 * KIB && flat => RecursiveDoubling,
        Allreduce if bytes <= 8 * KIB => Knomial,
        Allreduce if node_count == 2 || bytes >= 64 * KIB * node_count => Ring,
        Allreduce if flat && (node_count.is_power_of_two() || bytes <= 16 * KIB * node_count) => {
            ScatterGather
        }
        Allreduce => DoubleTree,

        Bcast | Reduce if bytes <= 16 * KIB => Knomial,
        Bcast | Reduce if node_count <= 3 || bytes >= 512 * KIB * node_count => Ring,
        Bcast | Reduce => DoubleTree,

        Allgather | Allgatherv if node_count > 1 && all_blocks <= 4 * KIB * ranks => Bruck,
        ReduceScatter | ReduceScatterv if node_count > 1 && all_blocks <= 4 * KIB * node_count => {
            RecursiveDoubling
        }
        Allgather | Allgatherv | ReduceScatter | ReduceScatterv => Ring,

        Scan | Exscan
            if node_count > 2
                && bytes <= 16 * KIB * node_count
                && layout.segments().len() as u64 * 4 <= ranks =>
        {
            RecursiveDoubling
        }
        Scan | Exscan => Ring,

        Alltoall if node_count > 1 && ranks > 4 && bytes <= 256 => Bruck,
        Gather | Scatter if node_count > 1 && ranks > 4 && bytes <= KIB => Binomial,
        _ => Direct,
    }
}

/// Cuts a vector that crosses the fabric into enough chunks to fill its pipeline.
fn built_in_chunk_bytes(signature: &Signature, layout: &Layout, algorithm: Algorithm) -> u64 {
    use Collective::*;
    let node_count = u64::from(layout.node_count());
    let chunks = match (signature.collective, algorithm) {
        _ if node_count == 1 => return u64::MAX,
        (Allreduce | Bcast | Reduce | Scan | Exscan, Algorithm::Ring) => 4 * node_count,
        (Allreduce | Bcast | Reduce | Scan | Exscan, _) => 8 * u64::from(node_count.ilog2()),
        _ => return u64::MAX,
    };
    // Few nodes make a short pipeline, which gains less than the chunks cost.
    let least =
        MIN_PIPELINE_BYTES.max(2 * u64::from(layout.spec().chunk_bytes) / node_count.next_power_of_two());
    (signature.bytes / chunks).next_power_of_two().max(least)
}
