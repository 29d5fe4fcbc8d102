//! A quiesce drains what all ranks have posted, and nothing moves until all have resumed.

use fastrand::Rng;
use outboard_engine::{Access, Nanos};
use outboard_proto::{Collective, Fault, Misuse, Opcode, QuiesceReport, Signature};
use outboard_sim::{
    RankPart, RequestIndex, SimJob, TeamOperation, TeamReply, TeamSetup, Timing, Transit, Work, WorkTimes,
    World, placement,
};

use crate::faults::{SECOND, draw_operation, draw_setup, sum};

fn report(world: &World, id: RequestIndex) -> QuiesceReport {
    match world.request(id).reply {
        Some(TeamReply::Quiesced(report)) => report,
        _ => panic!("a quiesce ended as {:?}", world.request(id).ended),
    }
}

/// Ranks have posted different numbers of operations when they quiesce. They post the rest while they are held, stay
/// so for longer than the timeouts, and resume one by one. It is done twice on one team.
fn check_drawn_quiesce(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let setup = draw_setup(rng);
    let (ranks, mut world) = (setup.ranks(), setup.world(seed));
    let mut job = SimJob::new(&mut world, &setup, seed);
    for before in [0, 3] {
        let operations = [(); 3].map(|()| draw_operation(ranks, rng));
        let parts: [Vec<RankPart>; 3] = operations.each_ref().map(|operation| job.parts(operation));
        let least = rng.usize(..=3);
        let counts: Vec<usize> = (0..ranks).map(|_| rng.usize(least..=3)).collect();
        let post = |world: &mut World, time: Nanos, rank: u32, index: usize| {
            let mut call = parts[index][rank as usize].call.clone();
            call.timeout_ms = 5000;
            (index, world.post(time, job.team, rank, call))
        };
        let (mut requests, mut calls) = (Vec::new(), Vec::new());
        for (rank, &count) in (0..).zip(&counts) {
            let time = world.now() + rng.u64(..1 << job.pause_bits);
            requests.extend((0..count).map(|index| post(&mut world, time, rank, index)));
            calls.push(world.post_control(time, job.team, rank, Opcode::Quiesce, 0));
        }

        let state = |world: &World| -> Vec<_> {
            let requests = requests.iter().map(|&(_, id)| world.request(id));
            requests.map(|r| (r.ended.is_some(), r.written_bytes)).collect()
        };
        while !calls.contains(&world.next_ended().expect("a quiesce ends")) {}
        let (first, held) = (state(&world), world.now() + 60 * SECOND);
        world.run_until(world.now() + SECOND);
        let drained = *counts.iter().min().unwrap();
        let completed =
            requests.iter().zip(&first).filter(|(_, state)| state.0).map(|((index, _), _)| index + 1);
        let expected = [drained, *counts.iter().max().unwrap(), completed.max().unwrap_or(0)];
        for report in calls.iter().map(|&id| report(&world, id)) {
            let counts = [report.drained, report.most_posted, report.most_completed];
            assert_eq!(counts, expected.map(|count| before + count as u64), "seed {seed}");
        }
        assert!(requests.iter().zip(&first).all(|((index, _), state)| state.0 || *index >= drained));

        let (last, mut later) = (rng.u32(..ranks), Vec::new());
        for (rank, &count) in (0..).zip(&counts) {
            later.extend((count..3).map(|index| post(&mut world, 0, rank, index)));
            calls.push(world.post_control(
                if rank == last { held } else { 0 },
                job.team,
                rank,
                Opcode::Resume,
                0,
            ));
        }
        world.run_until(held - 1);
        assert_eq!(state(&world), first, "seed {seed}: something moved");
        assert!(later.iter().all(|&(_, id)| world.request(id).ended.is_none()), "seed {seed}");
        world.run();

        let outputs = operations.each_ref().map(|operation| operation.outputs());
        for (index, request) in requests.iter().chain(&later).map(|&(index, id)| (index, world.request(id))) {
            assert!(matches!(request.ended, Some((_, Ok(())))), "seed {seed}: {:?}", request.ended);
            let blocks = parts[index][request.rank as usize].results.iter();
            let output: Vec<u8> =
                blocks.flat_map(|block| request.call.memory[block.clone()].to_vec()).collect();
            assert!(output == outputs[index][request.rank as usize], "seed {seed}: a wrong result");
        }
    }
    assert_eq!(job.close(&mut world), None, "seed {seed}");
    world.assert_nothing_left();
}

#[test]
fn a_quiesce_drains_and_holds_at_any_point() {
    (0..300).for_each(check_drawn_quiesce);
}

#[test]
#[ignore = "slow"]
fn slow_many_quiesces() {
    (0..10_000).for_each(check_drawn_quiesce);
}

/// Only messages take time, so that time counts rounds.
struct Rounds;

const ROUND: Nanos = 1000;

impl Timing for Rounds {
    fn work(&mut self, _: u32, _: Nanos, _: Work) -> Option<WorkTimes> {
        None
    }

    fn transfer(&mut self, _: u32, _: u32, now: Nanos, _: u64) -> Transit {
        Transit { reads: now, ends: now, arrives: now + ROUND }
    }

    fn turn(&mut self, _: u32, now: Nanos) -> Nanos {
        now
    }
}

/// Messages pass every put, which takes 100 rounds to end. The connection from agent 1 to agent 2 is slow.
struct PassedPuts;

impl Timing for PassedPuts {
    fn work(&mut self, _: u32, _: Nanos, _: Work) -> Option<WorkTimes> {
        None
    }

    fn transfer(&mut self, from: u32, to: u32, now: Nanos, _: u64) -> Transit {
        let rounds = if (from, to) == (1, 2) { 20 } else { 1 };
        Transit { reads: now, ends: now + 100 * ROUND, arrives: now + rounds * ROUND }
    }

    fn lets_put_be_passed(&mut self) -> bool {
        true
    }

    fn turn(&mut self, _: u32, now: Nanos) -> Nanos {
        now
    }
}

#[test]
fn a_quiesce_waits_for_a_put_that_messages_have_passed() {
    let mut setup = TeamSetup::roomy(placement::blocked(3, 1));
    (setup.fabric_takes_any_memory, setup.access) = (Some(true), Some(Access::Mapped));
    let mut world = World::new(&setup.agent_setups(1), PassedPuts);
    let mut job = SimJob::new(&mut world, &setup, 1);
    // Rank 0 has not posted the broadcast, so the quiesce does not drain it.
    (job.pause_bits, job.clocks[0]) = (0, SECOND);
    let signature = Signature { root: 1, ..Signature::new(Collective::Bcast, TeamSetup::SLOT_BYTES.into()) };
    let receiver = job.post(&mut world, &TeamOperation::new(signature, Vec::new(), 3, 1)).requests[2];
    let calls = [0, 1, 2].map(|rank| world.post_control(10 * ROUND, job.team, rank, Opcode::Quiesce, 0));
    while world.next_ended().expect("the quiesce ends") != calls[2] {}
    assert_eq!(report(&world, calls[2]).drained, 0);
    assert_eq!(world.request(receiver).written_bytes, TeamSetup::SLOT_BYTES.into());
}

/// How many message delays a quiesce takes after the last rank has called it. That rank is a second late, both with
/// the quiesce and with the allreduce before it.
fn rounds_of_quiesce(placement: Vec<u32>) -> u64 {
    let setup = TeamSetup::roomy(placement);
    let mut world = World::new(&setup.agent_setups(1), Rounds);
    let mut job = SimJob::new(&mut world, &setup, 1);
    (job.pause_bits, job.clocks[setup.ranks() as usize - 1]) = (0, SECOND);
    job.post(&mut world, &sum(setup.ranks()));
    let call = |(rank, &time)| world.post_control(time, job.team, rank, Opcode::Quiesce, 0);
    let calls: Vec<_> = (0..).zip(&job.clocks).map(call).collect();
    world.run();
    for request in calls.iter().map(|&id| world.request(id)) {
        let (report, took) = (request.reply, request.ended.as_ref().unwrap().0 - request.posted);
        assert!(
            matches!(report, Some(TeamReply::Quiesced(r)) if r.drained == 1 && r.agree_ns + r.drain_ns == took)
        );
    }
    let end = calls.iter().map(|&id| world.request(id).ended.as_ref().unwrap().0).max().unwrap();
    assert_eq!(job.close(&mut world), None);
    (end - SECOND) / ROUND
}

#[test]
fn a_quiesce_takes_the_late_rank_s_delay_and_log_n_rounds() {
    for (agents, ranks) in [(8, 64), (64, 64), (60, 2048), (2048, 2048u32)] {
        let rounds = rounds_of_quiesce(placement::interleaved(agents, ranks));
        println!("{ranks} ranks on {agents} agents: {rounds} rounds");
        assert!(rounds <= 3 * u64::from(agents.next_power_of_two().ilog2()) + 4, "{agents} agents: {rounds}");
    }
}

/// What the other ranks' calls of quiesce give when rank 6 does something else.
fn faults_of_quiesce(instead: impl FnOnce(&mut World)) -> Vec<Fault> {
    let setup = TeamSetup::roomy(placement::blocked(7, 1));
    let mut world = setup.world(1);
    let team = world.add_team(setup.spec(1));
    let calls: Vec<_> = (0..6).map(|rank| world.post_control(0, team, rank, Opcode::Quiesce, 9000)).collect();
    instead(&mut world);
    world.run();
    calls.iter().map(|&id| world.request(id).ended.clone().unwrap().1.unwrap_err()).collect()
}

#[test]
fn a_quiesce_that_a_rank_does_not_join_names_it() {
    let late = Fault::QuiesceTimeout { resuming: false, timeout_ms: 9000, late: [6].into_iter().collect() };
    assert_eq!(faults_of_quiesce(|_| {}), vec![late; 6]);
    assert_eq!(faults_of_quiesce(|world| world.kill(SECOND, 0, 6)), vec![Fault::RankDied { rank: 6 }; 6]);
    let left = Fault::RankLeft { rank: 6, operation: 0 };
    assert_eq!(faults_of_quiesce(|world| _ = world.close(SECOND, 0, 6)), vec![left; 6]);
    let silent = faults_of_quiesce(|world| world.stall(0..100 * SECOND, 6));
    assert!(
        silent.iter().all(|fault| fault.to_string() == "agent agent6, which serves rank 6, is unreachable")
    );
}

#[test]
fn a_resume_out_of_turn_is_refused_and_harms_nothing() {
    let setup = TeamSetup::roomy(placement::blocked(2, 1));
    let mut world = setup.world(1);
    let job = SimJob::new(&mut world, &setup, 1);
    let call = world.post_control(0, job.team, 1, Opcode::Resume, 0);
    assert_eq!(job.close(&mut world), None);
    let refusal = Fault::Misuse { rank: 1, misuse: Misuse::OutOfTurn };
    assert_eq!(world.request(call).ended.clone().unwrap().1, Err(refusal));
}
