//! What the scenarios share.

use fastrand::Rng;
use outboard_engine::schedule::algorithms;
use outboard_proto::{Algorithm, Collective, DataType, Op, Rule, Signature};
use outboard_sim::{TeamOperation, TeamSetup};

/// Every algorithm of each of `collectives`.
pub fn each_algorithm(collectives: &[Collective]) -> impl Iterator<Item = (Collective, Algorithm)> {
    collectives.iter().flat_map(|&collective| algorithms(collective).iter().map(move |&a| (collective, a)))
}

pub fn signature(collective: Collective, algorithm: Algorithm, bytes: u64) -> Signature {
    Signature { algorithm, ..Signature::new(collective, bytes) }
}

/// Makes every named algorithm use chunks of `chunk_bytes`.
pub fn with_chunks(mut setup: TeamSetup, chunk_bytes: u32) -> TeamSetup {
    let rule = |(collective, algorithm)| Rule { chunk_bytes, ..Rule::always(collective, algorithm) };
    setup.tuning.rules = each_algorithm(Collective::ALL).map(rule).collect();
    setup
}

/// An operation with `elements` in each block, or up to that many in the blocks of a `v` collective.
pub fn operation(mut signature: Signature, ranks: u32, elements: u64, rng: &mut Rng) -> TeamOperation {
    use Collective::*;
    let (collective, size) = (signature.collective, signature.dtype.bytes() as u64);
    let blocks = match collective {
        Alltoallv => ranks * ranks,
        _ if collective.is_vector() => ranks,
        _ => 0,
    };
    let count = |_| size * [0, rng.u64(..=elements.min(8)), rng.u64(..=elements), elements][rng.usize(..4)];
    let counts = (0..blocks).map(count).collect();
    let has_bytes = blocks == 0 && !matches!(collective, Barrier | FanIn | FanOut);
    signature.bytes = if has_bytes { elements * size } else { 0 };
    TeamOperation { in_place: rng.bool(), ..TeamOperation::new(signature, counts, ranks, rng.u64(..)) }
}

/// Draws the root, the radix, the type and the operator, where the collective has them.
pub fn draw_signature(collective: Collective, algorithm: Algorithm, ranks: u32, rng: &mut Rng) -> Signature {
    let mut signature =
        Signature { radix: [0, 2, 3, 5, 64][rng.usize(..5)], ..signature(collective, algorithm, 0) };
    if collective.is_rooted() {
        signature.root = rng.u32(..ranks);
    }
    if collective.reduces() {
        // Half of them are the types whose partial results are wide, or the operator that must finish exactly once.
        let (dtype, op) = match rng.u8(..4) {
            0 => (DataType::Bf16, Op::Sum),
            1 => (DataType::I32, Op::Avg),
            _ => (DataType::ALL[rng.usize(..DataType::ALL.len())], Op::ALL[rng.usize(..Op::ALL.len())]),
        };
        let op = Op::ALL.iter().copied().cycle().skip(op as usize).find(|&op| dtype.supports(op));
        signature = Signature {
            dtype,
            op: op.expect("each type has an operator"),
            narrow: rng.u8(..4) == 0,
            ..signature
        };
    }
    signature
}
