//! The real connection table, together with the engine: heartbeats, the loss of a connection, and probes.

use outboard_engine::Nanos;
use outboard_proto::Fault;
use outboard_sim::{HEARTBEAT_PERIOD, LONGEST_SILENCE, SILENCE, SimJob, TeamSetup, World, placement};

use crate::faults::{SECOND, sum};

/// More than any delay that a world draws.
const MILLISECOND: Nanos = 1_000_000;

/// Two agents whose team has run an allreduce, so that each monitors its connection to the other.
fn connected_pair(seed: u64) -> (TeamSetup, World, SimJob) {
    let setup = TeamSetup::roomy(placement::blocked(2, 1));
    let mut world = setup.world(seed);
    let mut job = SimJob::new(&mut world, &setup, seed);
    job.pause_bits = 0;
    job.post(&mut world, &sum(2));
    world.run();
    (setup, world, job)
}

/// The outages start at many points between two heartbeats, while pings keep the idle connection alive.
fn outage_starts() -> impl Iterator<Item = (u64, Nanos)> {
    (0..100).map(|seed| (seed, SECOND + seed * 29 * MILLISECOND))
}

#[test]
fn a_silent_agent_is_given_up_soon_after_the_silence_limit() {
    for (seed, start) in outage_starts() {
        let (_, mut world, mut job) = connected_pair(seed);
        world.stall(start..1000 * SECOND, 1);
        job.clocks.fill(start);
        let posted = job.post(&mut world, &sum(2));
        world.run();
        let (time, result) = world.request(posted.requests[0]).ended.clone().unwrap();
        assert!(matches!(result, Err(Fault::AgentUnreachable { .. })), "seed {seed}: {result:?}");
        let waited = time - start;
        assert!((SILENCE..LONGEST_SILENCE + MILLISECOND).contains(&waited), "seed {seed}: {waited}");
    }
}

#[test]
fn a_team_outlives_a_partition_as_long_as_the_limit_and_a_long_idle_time() {
    for (seed, start) in outage_starts() {
        let (_, mut world, mut job) = connected_pair(seed);
        world.partition(start..start + SILENCE, [0]);
        job.clocks.fill(1000 * SECOND);
        let posted = job.post(&mut world, &sum(2));
        assert_eq!(job.close(&mut world), None, "seed {seed}");
        assert_eq!(posted.compare(&world, &sum(2).outputs()), Ok(()));
        world.assert_nothing_left();
    }
}

#[test]
fn agents_that_were_stopped_together_do_not_blame_each_other() {
    for (seed, start) in outage_starts() {
        let (_, mut world, mut job) = connected_pair(seed);
        (0..2).for_each(|agent| world.stall(start..100 * SECOND, agent));
        job.clocks.fill(200 * SECOND);
        assert_eq!(job.close(&mut world), None, "seed {seed}");
    }
}

#[test]
fn a_probe_waits_for_an_old_connection_and_its_loss_does_not_fail_the_new_team() {
    for is_partitioned in [false, true] {
        let (setup, mut world, old) = connected_pair(1);
        assert_eq!(old.close(&mut world), None);
        let start = world.now();
        if is_partitioned {
            world.partition(start..start + 2 * SILENCE, [0]);
        }
        let mut job = SimJob::new(&mut world, &setup, 2);
        world.probe_connections(job.team);
        world.run();
        let expected = match is_partitioned {
            true => LONGEST_SILENCE - HEARTBEAT_PERIOD - MILLISECOND..LONGEST_SILENCE + MILLISECOND,
            false => 0..MILLISECOND,
        };
        for agent in 0..2 {
            let waited = world.probe_finished_at(job.team, agent).expect("every probe ends") - start;
            assert!(expected.contains(&waited), "agent {agent} waited {waited} ns");
        }
        job.post(&mut world, &sum(2));
        assert_eq!(job.close(&mut world), None);
        world.assert_nothing_left();
    }
}
