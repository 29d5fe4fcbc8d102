//! The node stage: the same bits as the agent gives, whoever arrives when, and whoever stops.

use std::ops::Range;

use fastrand::Rng;
use outboard_proto::Collective::{self, *};
use outboard_proto::{Algorithm, DataType, Op, Signature};
use outboard_sim::{Behaviour, SimJob, StageJob, TeamOperation, TeamSetup, placement};

use crate::common::{draw_signature, each_algorithm, operation};

const TURNS: u64 = 400_000;

fn draw_setup(rng: &mut Rng) -> TeamSetup {
    let agents = [1, 1, 2, 3, 4][rng.usize(..5)];
    let placement = match rng.u8(..3) {
        0 => placement::uneven(agents, rng.u32(1..=7), rng),
        1 => placement::interleaved(agents, agents * 2 + rng.u32(0..=3)),
        _ => placement::shuffled(agents, rng.u32(1..=7), rng),
    };
    if rng.bool() { TeamSetup::tight(placement) } else { TeamSetup::roomy(placement) }
}

/// An operation on arbitrary bits, so that the order of a reduction shows in its result.
fn draw_operation(collective: Collective, algorithm: Algorithm, ranks: u32, rng: &mut Rng) -> TeamOperation {
    let signature = draw_signature(collective, algorithm, ranks, rng);
    let most = if rng.bool() { 600 } else { 2500 };
    let bytes = rng.u64(200..most);
    let mut operation = operation(signature, ranks, bytes / signature.dtype.bytes() as u64, rng);
    // Keeping the exponents close makes sums round, where most would otherwise equal their largest term.
    operation.inputs.iter_mut().flatten().for_each(|byte| *byte = rng.u8(0x38..0x42));
    operation
}

fn draw_operations(count: usize, ranks: u32, rng: &mut Rng) -> Vec<TeamOperation> {
    let auto = Collective::ALL.iter().map(|&collective| (collective, Algorithm::Auto));
    let all: Vec<_> = each_algorithm(Collective::ALL).chain(auto).collect();
    let draw = |_| {
        let (collective, algorithm) = all[rng.usize(..all.len())];
        draw_operation(collective, algorithm, ranks, rng)
    };
    (0..count).map(draw).collect()
}

/// Each rank's output of each operation, when the agents do everything.
fn by_agents(setup: &TeamSetup, operations: &[TeamOperation]) -> Vec<Vec<Vec<u8>>> {
    let mut world = setup.world(0);
    let mut job = SimJob::new(&mut world, setup, 0);
    let posted: Vec<_> = operations.iter().map(|operation| job.post(&mut world, operation)).collect();
    assert_eq!(job.close(&mut world), None);
    posted.iter().map(|posted| posted.outputs(&world)).collect()
}

/// Checks every output that a rank has got, and returns how many calls have failed.
fn check_outputs(job: &StageJob, setup: &TeamSetup, operations: &[TeamOperation], seed: u64) -> usize {
    let mut failures = 0;
    for (index, outputs) in by_agents(setup, operations).iter().enumerate() {
        for (rank, expected) in (0..).zip(outputs) {
            match job.result(rank, index) {
                Some(Ok(Some(output))) => assert!(
                    output == expected,
                    "seed {seed}: rank {rank} of {:?} is wrong in {:?}",
                    setup.placement,
                    operations[index].signature
                ),
                Some(Err(_)) => failures += 1,
                _ => {}
            }
        }
    }
    failures
}

fn same_bits(seeds: Range<u64>) {
    let (mut staged_posts, mut saved_bytes) = (0, 0);
    for seed in seeds {
        let rng = &mut Rng::with_seed(seed);
        let setup = draw_setup(rng);
        let operations = draw_operations(8, setup.ranks(), rng);
        let mut job = StageJob::new(&setup, seed, &operations);
        job.agent_odds = 6;
        if seed % 4 == 0 {
            job.set_behaviour(rng.u32(..setup.ranks()), Behaviour::Drops);
        }
        assert!(job.run(TURNS), "seed {seed} hangs");
        assert_eq!(check_outputs(&job, &setup, &operations, seed), 0, "seed {seed}");
        (staged_posts, saved_bytes) = (staged_posts + job.staged_posts, saved_bytes + job.saved_bytes);
    }
    assert!(staged_posts > 1000 && saved_bytes > 100_000, "{staged_posts} posts, {saved_bytes} bytes");
}

#[test]
fn every_collective_has_the_agents_bits_in_any_order_of_arrival() {
    same_bits(0..300);
}

#[test]
fn the_order_of_addition_shows_in_the_drawn_inputs() {
    let rng = &mut Rng::with_seed(1);
    let signature = Signature { dtype: DataType::F32, op: Op::Sum, ..Signature::new(Allreduce, 1024) };
    let inputs: Vec<Vec<u8>> = (0..4).map(|_| (0..1024).map(|_| rng.u8(0x38..0x42)).collect()).collect();
    let sum = |inputs: Vec<Vec<u8>>| {
        by_agents(&TeamSetup::roomy(vec![0; 4]), &[TeamOperation::over(signature, inputs)])
    };
    assert_ne!(sum(inputs.clone()), sum(inputs.into_iter().rev().collect()));
}

#[test]
fn one_rank_gets_its_result_though_all_others_only_post() {
    for (seed, &collective) in (0..).zip(Collective::ALL.iter().cycle().take(120)) {
        let rng = &mut Rng::with_seed(seed);
        let setup = draw_setup(rng);
        let operations = [draw_operation(collective, Algorithm::Auto, setup.ranks(), rng)];
        let (mut job, waiter) = (StageJob::new(&setup, seed, &operations), rng.u32(..setup.ranks()));
        (0..setup.ranks())
            .filter(|&rank| rank != waiter)
            .for_each(|rank| job.set_behaviour(rank, Behaviour::OnlyPosts));
        assert!(job.run(TURNS), "seed {seed}: {collective} hangs");

        // The others come back one at a time, long after the first has used its memory for something else.
        for rank in 0..setup.ranks() {
            job.set_behaviour(rank, Behaviour::Waits);
            assert!(job.run(TURNS), "seed {seed}: {collective} hangs on rank {rank}");
        }
        assert_eq!(check_outputs(&job, &setup, &operations, seed), 0, "seed {seed}");
    }
}

#[test]
fn a_rank_that_only_sends_does_not_wait_for_late_ranks() {
    for (collective, sender) in
        [(Bcast, 1), (Scatter, 1), (Scatterv, 1), (Reduce, 0), (Gather, 2), (Gatherv, 2)]
    {
        let (setup, rng) = (TeamSetup::roomy(vec![0; 3]), &mut Rng::with_seed(3));
        let operations = [operation(Signature { root: 1, ..Signature::new(collective, 0) }, 3, 1000, rng)];
        let mut job = StageJob::new(&setup, 3, &operations);
        (0..3).filter(|&rank| rank != sender).for_each(|rank| job.set_behaviour(rank, Behaviour::Stopped));
        assert!(job.run(TURNS), "{collective} waits");
        (0..3).for_each(|rank| job.set_behaviour(rank, Behaviour::Waits));
        assert!(job.run(TURNS));
        assert_eq!(check_outputs(&job, &setup, &operations, 3), 0);
    }
}

fn deaths_and_aborts(seeds: Range<u64>) {
    let mut failures = 0;
    for seed in seeds {
        let rng = &mut Rng::with_seed(seed);
        let setup = draw_setup(rng);
        let operations = draw_operations(5, setup.ranks(), rng);
        let (mut job, victim) = (StageJob::new(&setup, seed, &operations), rng.u32(..setup.ranks()));
        job.run(rng.u64(..300));
        if rng.bool() {
            job.set_behaviour(victim, Behaviour::Dead)
        } else {
            job.abort(victim)
        }
        assert!(job.run(TURNS), "seed {seed} hangs");
        failures += check_outputs(&job, &setup, &operations, seed);
    }
    assert!(failures > 100);
}

#[test]
fn a_death_or_an_abort_gives_a_fault_or_the_right_result() {
    deaths_and_aborts(0..200);
}

#[test]
#[ignore = "slow: run by cargo xtask full"]
fn slow_the_node_stage_in_many_worlds() {
    same_bits(300..20_000);
    deaths_and_aborts(200..20_000);
}
