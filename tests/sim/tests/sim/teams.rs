//! Teams that share agents do not block each other.

use fastrand::Rng;
use outboard_proto::Collective;
use outboard_sim::{SimJob, TeamSetup, placement};

use crate::common::{draw_signature, each_algorithm, operation};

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
