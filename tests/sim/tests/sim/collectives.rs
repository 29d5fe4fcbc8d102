//! Every algorithm against the reference.

use std::ops::RangeInclusive;

use fastrand::Rng;
use outboard_proto::Collective::{self, *};
use outboard_proto::{Algorithm, Signature};
use outboard_sim::{SimJob, TeamOperation, TeamSetup, placement};

use crate::common::{draw_signature, each_algorithm, operation, signature, with_chunks};

/// A chunk size that makes tests quick. Such chunks travel as messages, and those of [`TeamSetup::SLOT_BYTES`] as puts.
const SMALL_CHUNK: u32 = 256;

fn draw_groups(agents: u32, rng: &mut Rng) -> Vec<u32> {
    let (odds, mut group) = ([1, 2, 5, u32::MAX, u32::MAX][rng.usize(..5)], 0);
    let next = |node: u32| {
        group += u32::from(node > 0 && rng.u32(..odds) == 0);
        group
    };
    (0..agents).map(next).collect()
}

/// The even `variant`s have the tightest pool, and each four in a row have all the kinds of placement.
fn draw_setup(agents: u32, variant: u32, rng: &mut Rng) -> TeamSetup {
    let placement = match variant / 2 % 4 {
        0 => placement::blocked(agents, 1),
        1 => placement::uneven(agents, rng.u32(1..=9), rng),
        2 => placement::interleaved(agents, agents + rng.u32(1..=agents.max(8))),
        _ => placement::shuffled(agents, rng.u32(1..=9), rng),
    };
    let setup =
        if variant.is_multiple_of(2) { TeamSetup::tight(placement) } else { TeamSetup::roomy(placement) };
    TeamSetup { groups: draw_groups(agents, rng), ..setup }
}

/// Draws a count: 0, 1, a few, or within one element of a length at which an algorithm needs another chunk.
fn draw_elements(signature: &Signature, agents: u32, chunk_bytes: u32, rng: &mut Rng) -> u64 {
    let is_vector = matches!(signature.collective, Allreduce | Bcast | Reduce | Scan | Exscan);
    let chunks = match rng.u8(..8) {
        0 => return rng.u64(0..=1),
        1 => return rng.u64(2..=u64::from(agents) + 1),
        2 | 3 if is_vector => agents * rng.u32(1..=if agents * chunk_bytes < 20_000 { 5 } else { 1 }),
        4 if is_vector => rng.u32(3..=9),
        _ => rng.u32(1..=2),
    };
    let element_bytes = outboard_kernels::partial_bytes(signature.dtype, signature.narrow) as u32;
    u64::from(chunks * chunk_bytes / element_bytes + rng.u32(0..=2) - 1)
}

/// Runs each algorithm in `worlds` worlds of every size, several operations at a time.
fn sweep(collectives: &[Collective], sizes: RangeInclusive<u32>, chunk_bytes: u32, worlds: u32) {
    let auto = collectives.iter().map(|&collective| (collective, Algorithm::Auto));
    for (index, (collective, algorithm)) in (0..).zip(each_algorithm(collectives).chain(auto)) {
        for (agents, world) in sizes.clone().flat_map(|agents| (0..worlds).map(move |world| (agents, world)))
        {
            let seed = u64::from(world) << 32 | (collective as u64) << 24 | index << 16 | u64::from(agents);
            let rng = &mut Rng::with_seed(seed);
            let setup =
                with_chunks(draw_setup(agents, world + worlds * (agents + index as u32), rng), chunk_bytes);
            let draw = |_| {
                let signature = draw_signature(collective, algorithm, setup.ranks(), rng);
                operation(signature, setup.ranks(), draw_elements(&signature, agents, chunk_bytes, rng), rng)
            };
            let operations: Vec<TeamOperation> = (0..3).map(draw).collect();
            let mut setup = setup.clone();
            setup.tuning.rules.retain(|_| algorithm != Algorithm::Auto);
            SimJob::check(&setup, seed, &operations);
        }
    }
}

macro_rules! sweeps {
    ($($name:ident: $($collective:ident)+;)+) => {$(
        #[test]
        fn $name() {
            sweep(&[$($collective),+], 1..=33, SMALL_CHUNK, 2);
            sweep(&[$($collective),+], 1..=5, TeamSetup::SLOT_BYTES, 8);
        }
    )+};
}

sweeps! {
    barrier_and_fans: Barrier FanIn FanOut;
    allreduce: Allreduce;
    bcast: Bcast;
    reduce: Reduce;
    allgather: Allgather Allgatherv;
    reduce_scatter: ReduceScatter ReduceScatterv;
    alltoall: Alltoall Alltoallv;
    gather: Gather Gatherv;
    scatter: Scatter Scatterv;
    scan: Scan Exscan;
}

#[test]
#[ignore = "slow: run by cargo xtask full"]
fn slow_every_collective_in_many_worlds() {
    sweep(Collective::ALL, 1..=33, SMALL_CHUNK, 16);
    sweep(Collective::ALL, 1..=12, TeamSetup::SLOT_BYTES, 16);
}

fn every_root_of(collectives: &[Collective], sizes: impl Iterator<Item = u32> + Clone) {
    for (collective, algorithm) in each_algorithm(collectives) {
        for agents in sizes.clone() {
            let seed = u64::from(agents) << 8 | algorithm as u64;
            let rng = &mut Rng::with_seed(seed);
            let setup = with_chunks(draw_setup(agents, rng.u32(..8), rng), SMALL_CHUNK);
            let at = |root| {
                let signature = Signature { root, ..signature(collective, algorithm, 0) };
                operation(signature, setup.ranks(), if collective == Bcast { 600 } else { 9 }, rng)
            };
            SimJob::check(&setup, seed, &(0..setup.ranks()).map(at).collect::<Vec<_>>());
        }
    }
}

#[test]
fn every_root() {
    every_root_of(&[Bcast], 1..=33);
    every_root_of(&[Reduce, Gather, Gatherv, Scatter, Scatterv, FanIn, FanOut], (1..=9).chain([16, 33]));
}

/// Different operations follow each other, and the values and tables of one must not leak into the next.
#[test]
fn mixed_sequences() {
    let all: Vec<_> = each_algorithm(Collective::ALL).collect();
    for seed in 0..64 {
        let rng = &mut Rng::with_seed(seed);
        let agents = rng.u32(1..=7);
        let setup = with_chunks(draw_setup(agents, seed as u32, rng), SMALL_CHUNK);
        let draw = |_| {
            let (collective, algorithm) = all[rng.usize(..all.len())];
            let signature = draw_signature(collective, algorithm, setup.ranks(), rng);
            operation(signature, setup.ranks(), draw_elements(&signature, agents, SMALL_CHUNK, rng), rng)
        };
        SimJob::check(&setup, seed, &(0..24).map(draw).collect::<Vec<_>>());
    }
}

/// There are more blocks than fit one packet, and the tables are longer than one chunk.
#[test]
fn many_ranks_on_each_agent() {
    for (seed, (collective, algorithm)) in (0..).zip(each_algorithm(Collective::ALL)) {
        let rng = &mut Rng::with_seed(seed);
        let ranks = if matches!(collective, Alltoall | Alltoallv) { 40 } else { 150 };
        for setup in [
            TeamSetup::tight(placement::shuffled(3, ranks - 3, rng)),
            TeamSetup::roomy(placement::blocked(5, ranks / 5)),
        ] {
            let operation = operation(draw_signature(collective, algorithm, ranks, rng), ranks, 2, rng);
            SimJob::check(&with_chunks(setup, 1024), seed, &[operation]);
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    let run = |seed| {
        let rng = &mut Rng::with_seed(1);
        let setup = draw_setup(6, 7, rng);
        let operation = operation(signature(Allreduce, Algorithm::Ring, 0), setup.ranks(), 100_000, rng);
        let world = SimJob::check(&setup, seed, &[operation]);
        assert!(world.counters().puts > 0);
        (world.now(), world.counters())
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}
