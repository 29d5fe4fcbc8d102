//! An agent that has sent a leave notice for a team never writes to a slot that a peer has offered for that team.

use outboard_engine::Nanos;
use outboard_proto::{Collective, Fault, Signature};
use outboard_sim::{SimJob, TeamOperation, TeamSetup, Timing, Transit, Work, WorkTimes, World, placement};

const LATENCY: Nanos = 1000;

/// Every transfer takes [`LATENCY`], and a copy to a rank reads its slot only after five times that.
struct SlowStores;

impl Timing for SlowStores {
    fn work(&mut self, _: u32, now: Nanos, work: Work) -> Option<WorkTimes> {
        let later = now + 5 * LATENCY;
        matches!(work, Work::Store(_)).then_some(WorkTimes { reads: later, writes: later, ends: later })
    }

    fn transfer(&mut self, _: u32, _: u32, now: Nanos, _: u64) -> Transit {
        Transit { reads: now, ends: now, arrives: now + LATENCY }
    }

    fn turn(&mut self, _: u32, now: Nanos) -> Nanos {
        now
    }
}

/// Agent 0 sends a clear-to-send for each of two broadcasts. Agent 1 answers the first with a leave notice, and tries
/// to join before the second arrives. Agent 0 frees both slots on that notice, and another job takes them.
#[test]
fn a_late_join_cannot_write_to_the_slots_of_another_job() {
    let mut setup = TeamSetup::tight(placement::blocked(2, 1));
    setup.limits.window_steps = 96;
    let mut world = World::new(&setup.agent_setups(1), SlowStores);
    let bcast = |seed| {
        let signature =
            Signature { root: 1, ..Signature::new(Collective::Bcast, TeamSetup::SLOT_BYTES.into()) };
        TeamOperation::new(signature, Vec::new(), 2, seed)
    };
    world.join_next_team_late(LATENCY + 100, 1);
    let mut late = SimJob::new(&mut world, &setup, 1);
    late.pause_bits = 0;
    let failed = [[0, 5 * LATENCY], [200, 5 * LATENCY]].map(|clocks| {
        late.clocks = clocks.into();
        late.post(&mut world, &bcast(1))
    });

    let mut other = SimJob::new(&mut world, &setup, 2);
    (other.pause_bits, other.clocks) = (0, vec![3 * LATENCY; 2]);
    let operations = [bcast(2), bcast(3)];
    let posted = operations.each_ref().map(|operation| other.post(&mut world, operation));
    world.run();

    for (posted, operation) in posted.iter().zip(&operations) {
        assert_eq!(posted.compare(&world, &operation.outputs()), Ok(()));
    }
    for posted in failed {
        let left = Fault::RankLeft { rank: 1, operation: 0 };
        assert_eq!(posted.faults(&world), [Some(left), Some(Fault::Excluded)]);
    }
    assert!(late.close(&mut world).is_some());
    assert_eq!(other.close(&mut world), None);
    world.assert_nothing_left();
}

/// The slots that a peer frees when this agent leaves a team are as much at risk if the agent comes back.
#[test]
fn an_agent_cannot_join_a_team_again_after_leaving_it() {
    let setup = TeamSetup::roomy(placement::blocked(2, 1));
    let mut world = setup.world(1);
    assert_eq!(SimJob::new(&mut world, &setup, 1).close(&mut world), None);
    world.join_next_team_late(world.now(), 0);
    world.join_next_team_late(world.now(), 1);
    assert_eq!(SimJob::new(&mut world, &setup, 1).close(&mut world), Some(Fault::Excluded));
    world.assert_nothing_left();
}
