//! Teams that share agents do not block each other.

use fastrand::Rng;
use outboard_engine::Nanos;
use outboard_proto::{Algorithm, Collective, DataType, Op, Signature};
use outboard_sim::{SimJob, TeamSetup, World, placement};

use crate::common::{draw_signature, each_algorithm, operation, signature};

const SECOND: u64 = 1_000_000_000;
/// More chunks than a team has slots, whatever the type.
const ELEMENTS: u64 = 12 * TeamSetup::SLOT_BYTES as u64;

/// Each algorithm's operation, with a setup in which agents have one or two ranks.
fn each_case(mut test: impl FnMut(&TeamSetup, u64, &outboard_sim::TeamOperation)) {
    for (seed, (collective, algorithm)) in (0..).zip(each_algorithm(Collective::ALL)) {
        let rng = &mut Rng::with_seed(seed);
        let signature = draw_signature(collective, algorithm, 4, rng);
        let operation = operation(signature, 4, ELEMENTS / signature.dtype.bytes() as u64, rng);
        for setup in [TeamSetup::tight, TeamSetup::roomy] {
            test(&setup(placement::interleaved(3, 4)), seed, &operation);
        }
    }
}

#[test]
fn two_teams_posted_in_opposite_orders() {
    each_case(|setup, seed, operation| {
        let mut world = setup.world(seed);
        let mut jobs = [0, 1].map(|team| SimJob::new(&mut world, setup, 2 * seed + team));
        // Each agent gets far into the team that its ranks post first before it hears of the other.
        for (rank, &agent) in setup.placement.iter().enumerate() {
            jobs[agent as usize % 2].clocks[rank] = SECOND;
        }
        let posted = jobs.each_mut().map(|job| job.post(&mut world, operation));
        world.run();
        let outputs = operation.outputs();
        for (job, posted) in jobs.into_iter().zip(posted) {
            assert_eq!(posted.compare(&world, &outputs), Ok(()), "{:?}", operation.signature);
            assert_eq!(job.close(&mut world), None);
        }
        world.assert_nothing_left();
    });
}

#[test]
fn a_stalled_team_does_not_hold_up_another() {
    each_case(|setup, seed, operation| {
        let mut world = setup.world(seed);
        let [mut stalled, mut other] = [0, 1].map(|team| SimJob::new(&mut world, setup, 2 * seed + team));
        stalled.clocks[1] = 100 * SECOND;
        other.clocks.fill(SECOND);
        let held = [(); 2].map(|()| stalled.post(&mut world, operation));
        let posted = other.post(&mut world, operation);
        world.run_until(99 * SECOND);
        let outputs = operation.outputs();
        assert_eq!(posted.compare(&world, &outputs), Ok(()), "{:?}", operation.signature);

        assert_eq!([stalled.close(&mut world), other.close(&mut world)], [None, None]);
        assert!(held.iter().all(|posted| posted.compare(&world, &outputs).is_ok()));
        world.assert_nothing_left();
    });
}

/// Runs a large collective beside another team's small ones, checks all, and returns when the large one ended.
fn large_beside_small(mut world: World, setup: &TeamSetup, seed: u64, large: Signature) -> Nanos {
    const LARGE_BYTES: u64 = 256 << 10;
    let rng = &mut Rng::with_seed(seed);
    let [mut large_job, mut small_job] = [0, 1].map(|team| SimJob::new(&mut world, setup, 2 * seed + team));
    (large_job.pause_bits, small_job.pause_bits) = (0, 15);
    let sum = Signature {
        dtype: DataType::I32,
        op: Op::Sum,
        ..signature(Collective::Allreduce, Algorithm::Auto, 0)
    };
    let large = operation(large, setup.ranks(), LARGE_BYTES / large.dtype.bytes() as u64, rng);
    let small = operation(sum, setup.ranks(), 2, rng);
    let posted_small = [(); 50].map(|()| small_job.post(&mut world, &small));
    let posted = large_job.post(&mut world, &large);
    world.run();
    assert_eq!(posted.compare(&world, &large.outputs()), Ok(()), "{:?}", large.signature);
    assert!(posted_small.iter().all(|posted| posted.compare(&world, &small.outputs()).is_ok()));
    let ended = posted.requests.iter().map(|&id| world.request(id).ended.as_ref().unwrap().0).max().unwrap();
    assert_eq!([large_job.close(&mut world), small_job.close(&mut world)], [None, None]);
    world.assert_nothing_left();
    ended
}

#[test]
fn a_large_collective_is_paused_for_small_ones_and_still_finishes() {
    let collectives = [Collective::Allreduce, Collective::Bcast, Collective::Alltoall];
    let (mut cases, mut delayed) = (0, 0);
    for (seed, (collective, algorithm)) in (0..).zip(each_algorithm(&collectives)) {
        let large = draw_signature(collective, algorithm, 3, &mut Rng::with_seed(seed));
        let setup = [TeamSetup::tight, TeamSetup::roomy][seed as usize % 2](placement::interleaved(3, 3));
        let [unshared, shared] = [setup.world(seed), setup.world(seed).sharing_time()]
            .map(|world| large_beside_small(world, &setup, seed, large));
        (cases, delayed) = (cases + 1, delayed + u32::from(shared > unshared));
    }
    assert!(2 * delayed > cases, "{delayed} of {cases}");
}
