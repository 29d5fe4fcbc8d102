//! The direct path: what it keeps out of the pool, and that it never touches memory that has been handed back.

use fastrand::Rng;
use outboard_engine::{Access, Nanos};
use outboard_proto::Algorithm::{self, *};
use outboard_proto::Collective::{self, *};
use outboard_proto::{DataType, Fault, Opcode, Signature};
use outboard_sim::{
    LONGEST_SILENCE, Posted, RandomTiming, SimJob, TeamOperation, TeamSetup, Timing, Transit, Work,
    WorkTimes, World, placement,
};

use crate::common::{draw_signature, each_algorithm, operation, signature};
use crate::faults::SECOND;

fn over_rdma(setup: TeamSetup, access: Access, direct: Option<bool>) -> TeamSetup {
    TeamSetup { fabric_takes_any_memory: Some(false), access: Some(access), direct, ..setup }
}

/// Drawn delays, but keys and queue pairs take a fixed time to make, and so does a fence.
struct FixedSetUp(RandomTiming, Nanos);

impl Timing for FixedSetUp {
    fn work(&mut self, agent: u32, now: Nanos, work: Work) -> Option<WorkTimes> {
        self.0.work(agent, now, work)
    }

    fn transfer(&mut self, from: u32, to: u32, now: Nanos, bytes: u64) -> Transit {
        self.0.transfer(from, to, now, bytes)
    }

    fn set_up(&mut self, now: Nanos) -> Nanos {
        now + self.1
    }

    fn turn(&mut self, agent: u32, now: Nanos) -> Nanos {
        self.0.turn(agent, now)
    }
}

const BLOCK_BYTES: u64 = 12 * TeamSetup::SLOT_BYTES as u64;

fn whole_chunks(collective: Collective, algorithm: Algorithm, ranks: u32) -> TeamOperation {
    let signature = Signature { dtype: DataType::I32, ..signature(collective, algorithm, BLOCK_BYTES) };
    TeamOperation::new(signature, Vec::new(), ranks, 1)
}

/// Runs and checks `operation` with every path ready at once. The ranks post together, apart from the one that is `late`.
fn run(setup: &TeamSetup, operation: &TeamOperation, late: Option<usize>) -> (World, Posted) {
    let mut world = World::new(&setup.agent_setups(1), FixedSetUp(RandomTiming::new(1), 0));
    let mut job = SimJob::new(&mut world, setup, 1);
    job.pause_bits = 0;
    late.into_iter().for_each(|rank| job.clocks[rank] = SECOND);
    let posted = job.post(&mut world, operation);
    world.run();
    assert_eq!(posted.compare(&world, &operation.outputs()), Ok(()));
    (world, posted)
}

#[test]
fn collectives_that_only_move_data_keep_it_out_of_the_pool() {
    let others = [(Allgather, Ring), (Alltoall, Direct), (Gather, Direct), (Scatter, Direct)];
    for (collective, algorithm) in each_algorithm(&[Bcast]).chain(others) {
        for access in [Access::Mapped, Access::Device] {
            let setup = over_rdma(TeamSetup::roomy(placement::blocked(6, 1)), access, Some(true));
            let (world, _) = run(&setup, &whole_chunks(collective, algorithm, 6), None);
            assert_eq!(world.counters().pool_accesses, 0, "{collective} by {algorithm} on {access:?}");
            assert!(
                (0..6)
                    .map(|agent| world.payload(agent))
                    .all(|it| it.staged_bytes == 0 && it.direct_bytes != 0)
            );
        }
    }
}

/// With `w` as in docs/rdma.md, staging takes 2 + 7w accesses for each byte, and the direct path 1 + 5w.
#[test]
fn an_allreduce_on_a_card_brings_into_the_pool_only_what_a_core_adds() {
    for (direct, sixths) in [(false, 2 * 6 + 7 * 5), (true, 6 + 5 * 5)] {
        let setup = over_rdma(TeamSetup::roomy(placement::blocked(6, 1)), Access::Device, Some(direct));
        let (world, _) = run(&setup, &whole_chunks(Allreduce, Ring, 6), None);
        assert_eq!(world.counters().pool_accesses, sixths * BLOCK_BYTES, "direct: {direct}");
    }
}

#[test]
fn a_late_rank_in_the_middle_of_a_broadcast_delays_nobody() {
    let setup = over_rdma(TeamSetup::roomy(placement::blocked(4, 1)), Access::Device, Some(true));
    let (world, posted) = run(&setup, &whole_chunks(Bcast, Ring, 4), Some(1));
    assert!(
        [0, 2, 3].iter().all(|&rank| world.request(posted.requests[rank]).ended.as_ref().unwrap().0 < SECOND)
    );
    assert_eq!([0, 1, 2, 3].map(|agent| world.payload(agent).staged_bytes), [0, BLOCK_BYTES, 0, 0]);
}

/// Agents with and without keys, and with few queue pairs, in the smallest pools.
#[test]
fn direct_and_staged_agents_mix_in_every_algorithm() {
    let mut direct_bytes = 0;
    for (seed, (collective, algorithm)) in
        (0..).zip(each_algorithm(Collective::ALL).flat_map(|pair| [pair; 6]))
    {
        let rng = &mut Rng::with_seed(seed);
        let placement = placement::shuffled(rng.u32(2..=5), rng.u32(..3), rng);
        let setup =
            over_rdma(TeamSetup::tight(placement), [Access::Mapped, Access::Device][seed as usize % 2], None);
        let signature = draw_signature(collective, algorithm, setup.ranks(), rng);
        let elements = rng.u64(20_000..50_000) / signature.dtype.bytes() as u64;
        let world = SimJob::check(&setup, seed, &[operation(signature, setup.ranks(), elements, rng)]);
        direct_bytes += world.payload(0).direct_bytes;
    }
    assert!(direct_bytes > 0);
}

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Abort,
    Timeout,
    CutLink,
    StoppedPeer,
    BrokenPath,
}

/// Runs a job that meets `trouble` in the middle of an alltoall, and then a second job that shares its agents. Returns
/// how many puts landed during a fence.
fn run_with_trouble(trouble: Trouble, seed: u64) -> u64 {
    let rng = &mut Rng::with_seed(seed);
    let access = [Access::Mapped, Access::Device][rng.usize(..2)];
    let setup = over_rdma(TeamSetup::roomy(placement::blocked(3, 1)), access, Some(true));
    let mut agents = setup.agent_setups(seed);
    // One agent stages, so that its slots are targets on the direct path too.
    agents[1].has_keys = rng.bool();
    // A path that is made too late for the alltoall is never found to be broken.
    let set_up = if let Trouble::BrokenPath = trouble { 0 } else { rng.u64(..2) << rng.u32(..14) };
    let mut world = World::new(&agents, FixedSetUp(RandomTiming::new(seed), set_up));
    let mut job = SimJob::new(&mut world, &setup, seed);
    job.pause_bits = 0;
    let alltoall = whole_chunks(Alltoall, Direct, 3);
    job.post(&mut world, &alltoall);
    world.run();

    let (start, mut parts) = (world.now(), job.parts(&alltoall));
    if let Trouble::Timeout = trouble {
        parts[0].call.timeout_ms = 100;
    }
    let mut failing = job.post_parts(&mut world, parts).requests;
    let barrier = TeamOperation::new(Signature::new(Barrier, 0), Vec::new(), 3, 0);
    let at = start + (rng.u64(..1 << 18) >> rng.u32(..10));
    job.clocks.fill(at + 1);
    failing.extend(job.post(&mut world, &barrier).requests);
    match trouble {
        Trouble::Abort => drop(world.post_control(at, job.team, 0, Opcode::Abort, 0)),
        // The outage ends after the timeout and the query for late ranks, and before any agent gives another up.
        Trouble::Timeout => world.partition(at..at + 3 * SECOND, [2]),
        Trouble::CutLink => world.partition(at..at + 4 * LONGEST_SILENCE, [2]),
        Trouble::StoppedPeer => world.stall(at..at + 4 * LONGEST_SILENCE, 2),
        Trouble::BrokenPath => world.break_direct_path(job.team, 0, 2),
    }
    // This job starts with the trouble, so it takes the slots that the first job gives back.
    let other_setup = TeamSetup { placement: placement::blocked(2, 1), ..setup.clone() };
    let mut other = SimJob::new(&mut world, &other_setup, !seed);
    (other.pause_bits, other.clocks) = (0, vec![at; 2]);
    let allreduce = whole_chunks(Allreduce, Ring, 2);
    let beside = [(); 2].map(|()| other.post(&mut world, &allreduce));

    // The world refuses any access to an ended request. The copies stand for guard patterns, which show the same.
    let mut handed_back = Vec::new();
    while let Some(id) = world.next_ended() {
        handed_back.push((id, world.request(id).call.memory.clone()));
    }
    assert!(handed_back.iter().all(|(id, memory)| world.request(*id).call.memory == *memory));
    beside.iter().for_each(|posted| assert_eq!(posted.compare(&world, &allreduce.outputs()), Ok(())));
    let ended = |id| world.request(id).ended.clone().expect("no request hangs");
    // The barrier does not use the direct path, and may overtake the alltoall that does.
    let watched = if let Trouble::BrokenPath = trouble { failing[0] } else { failing[3] };
    match (trouble, ended(watched)) {
        (Trouble::Abort, (time, Err(Fault::Aborted { rank: 0 }))) => assert!(time < at + SECOND),
        (Trouble::Timeout, (_, Ok(()) | Err(Fault::Timeout { .. }))) => {}
        (
            Trouble::CutLink | Trouble::StoppedPeer | Trouble::BrokenPath,
            (time, Err(Fault::AgentUnreachable { agent, .. })),
        ) => {
            // The buffers come back without a word from the peer.
            assert!(agent.as_str() == "agent2" && time < at + 3 * LONGEST_SILENCE, "{agent} at {time}");
        }
        (_, other) => panic!("{trouble:?} with seed {seed} ended as {other:?}"),
    }
    assert_eq!(other.close(&mut world), None);
    job.close(&mut world);
    world.assert_nothing_left();
    world.counters().puts_during_fences
}

#[test]
fn nothing_is_written_to_a_buffer_that_has_been_handed_back_and_other_teams_go_on() {
    use Trouble::*;
    let runs = [Timeout, CutLink, StoppedPeer, BrokenPath].into_iter().flat_map(|it| [it; 24]);
    // About one abort in thirty has a put land during its fence.
    let runs = runs.chain([Abort; 200]);
    let puts_during_fences: u64 = runs.zip(0..).map(|(trouble, seed)| run_with_trouble(trouble, seed)).sum();
    assert!(puts_during_fences > 0, "no put raced with a fence");
}
