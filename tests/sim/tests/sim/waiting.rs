//! Who waits for whom.

use fastrand::Rng;
use outboard_engine::Nanos;
use outboard_proto::Collective::{self, *};
use outboard_proto::{Algorithm, Signature};
use outboard_sim::{SimJob, TeamSetup, placement};

use crate::common::{each_algorithm, operation, signature};

const LATE: Nanos = 1_000_000_000;

/// The ranks whose part of an operation ends before rank `late` has posted it.
fn leave_early(setup: &TeamSetup, signature: Signature, elements: u64, late: u32) -> Vec<u32> {
    let (seed, rng) = (late.into(), &mut Rng::with_seed(1));
    let mut world = setup.world(seed);
    let mut job = SimJob::new(&mut world, setup, seed);
    job.clocks[late as usize] = LATE;
    let operation = operation(signature, setup.ranks(), elements, rng);
    let posted = job.post(&mut world, &operation);
    world.run_until(LATE - 1);
    let early = (0..).zip(&posted.requests).filter(|(_, id)| world.request(**id).ended.is_some());
    let early = early.map(|(rank, _)| rank).collect();
    assert_eq!(job.close(&mut world), None);
    assert_eq!(posted.compare(&world, &operation.outputs()), Ok(()));
    world.assert_nothing_left();
    early
}

fn assert_nobody_leaves_early(collectives: &[Collective], most_ranks: u32) {
    for (collective, algorithm) in each_algorithm(collectives) {
        for (ranks, late) in (1..=most_ranks).flat_map(|ranks| (0..ranks).map(move |late| (ranks, late))) {
            for agents in [ranks, ranks.div_ceil(3)] {
                let setup = TeamSetup::roomy(placement::interleaved(agents, ranks));
                let early = leave_early(&setup, signature(collective, algorithm, 0), 0, late);
                assert_eq!(
                    early,
                    [],
                    "{collective} {algorithm}: rank {late} of {ranks} on {agents} agents is late"
                );
            }
        }
    }
}

#[test]
fn nobody_leaves_a_barrier_before_the_last_has_entered() {
    assert_nobody_leaves_early(&[Barrier], 17);
}

#[test]
fn a_count_of_zero_still_synchronises() {
    let blocks = [Allgather, Allgatherv, ReduceScatter, ReduceScatterv, Alltoall, Alltoallv];
    assert_nobody_leaves_early(&[Allreduce], 7);
    assert_nobody_leaves_early(&blocks, 7);
}

#[test]
fn fans_wait_in_one_direction() {
    let setup = TeamSetup::roomy(placement::blocked(7, 1));
    for (collective, algorithm) in each_algorithm(&[FanIn, FanOut]) {
        for (root, late) in (0..7).flat_map(|root| (0..7).map(move |late| (root, late))) {
            let early =
                leave_early(&setup, Signature { root, ..signature(collective, algorithm, 0) }, 0, late);
            match collective {
                FanIn => assert!(!early.contains(&root)),
                _ => assert_eq!(early.is_empty(), late == root),
            }
        }
    }
}

#[test]
fn a_broadcast_passes_through_the_agent_of_a_late_rank() {
    let setup = TeamSetup::roomy(placement::interleaved(6, 9));
    for (_, algorithm) in each_algorithm(&[Bcast]) {
        for late in 1..9 {
            let early = leave_early(&setup, signature(Bcast, algorithm, 0), 40_000, late);
            assert_eq!(early, (0..9).filter(|&rank| rank != late).collect::<Vec<_>>(), "{algorithm}");
        }
    }
}

#[test]
fn a_broadcast_too_long_to_hold_for_a_late_rank_still_ends() {
    for setup in [TeamSetup::tight, TeamSetup::roomy].map(|setup| setup(placement::blocked(4, 1))) {
        assert!(leave_early(&setup, signature(Bcast, Algorithm::Ring, 0), 600_000, 1).is_empty());
    }
}

#[test]
fn only_so_many_empty_broadcasts_pass_a_late_rank() {
    // The root shares its agent with the late rank.
    let setup = TeamSetup::roomy(vec![0, 0, 1]);
    let mut world = setup.world(1);
    let mut job = SimJob::new(&mut world, &setup, 1);
    job.pause_bits = 0;
    job.clocks[1] = LATE;
    let empty = operation(signature(Bcast, Algorithm::Ring, 0), 3, 0, &mut Rng::with_seed(1));
    let at_root: Vec<_> = (0..1100).map(|_| job.post(&mut world, &empty).requests[0]).collect();
    world.run_until(LATE - 1);
    let passed = at_root.iter().filter(|&&id| world.request(id).ended.is_some()).count();
    assert!((1..=1024).contains(&passed), "{passed} have passed");
    assert_eq!(job.close(&mut world), None);
    world.assert_nothing_left();
}

#[test]
fn a_close_waits_for_every_rank() {
    for (agents, late) in (1..=9).flat_map(|agents| (0..agents).map(move |late| (agents, late))) {
        let setup = TeamSetup::roomy(placement::blocked(agents, 1));
        let mut world = setup.world(late.into());
        let team = world.add_team(setup.spec(1));
        let closes: Vec<_> =
            (0..agents).map(|rank| world.close(if rank == late { LATE } else { 0 }, team, rank)).collect();
        world.run();
        assert!(closes.iter().all(|&id| matches!(world.request(id).ended, Some((LATE.., Ok(()))))));
        world.assert_nothing_left();
    }
}
