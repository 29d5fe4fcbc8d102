//! Every request ends, with the right result or the right culprit.

mod late_join;
mod schedule;

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use outboard_proto::{Collective, Fault, Opcode, Signature};
use outboard_sim::{SimJob, TeamOperation, TeamReply, TeamSetup, placement};
use schedule::{FaultSchedule, InjectedFault};
pub use schedule::{SECOND, draw_operation, sum};

pub fn draw_setup(rng: &mut Rng) -> TeamSetup {
    let agents = if rng.u8(..8) == 0 { rng.u32(8..=26) } else { rng.u32(1..=7) };
    let more = rng.u32(..4);
    [TeamSetup::tight, TeamSetup::roomy][rng.usize(..2)](placement::shuffled(agents, more, rng))
}

fn draw_schedule(seed: u64) -> FaultSchedule {
    let rng = &mut Rng::with_seed(seed);
    let setup = draw_setup(rng);
    let operations = (0..rng.u8(1..=3)).map(|_| draw_operation(setup.ranks(), rng)).collect();
    let (first, second) =
        (InjectedFault::draw(&setup, true, rng), rng.bool().then(|| InjectedFault::draw(&setup, false, rng)));
    FaultSchedule { setup, seed, operations, first, second }
}

/// `SIM_SEED=N` replays one schedule in place of `seeds`, and `SIM_SEED=A..B` runs others.
fn run_schedules(seeds: Range<u64>) {
    let number = |text: &str| text.trim().parse::<u64>().expect("SIM_SEED is N or A..B");
    let replay = std::env::var("SIM_SEED").ok().map(|text| match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    });
    let (mut seen, mut failed) = (BTreeSet::new(), Vec::new());
    for seed in replay.clone().unwrap_or(seeds) {
        let schedule = draw_schedule(seed);
        let FaultSchedule { setup, first, second, .. } = &schedule;
        let Ok((_, rare)) = catch_unwind(AssertUnwindSafe(|| schedule.run())) else {
            eprintln!("SIM_SEED={seed}: {first:?}, then {second:?}, on {:?}", setup.placement);
            failed.push(seed);
            assert!(failed.len() < 20, "replay one of {failed:?} with SIM_SEED");
            continue;
        };
        seen.extend(rare);
    }
    assert!(failed.is_empty(), "replay one of {failed:?} with SIM_SEED");
    assert!(replay.is_some() || seen.len() == 4, "the schedules reached only {seen:?}");
}

#[test]
fn seeded_schedules_with_faults() {
    run_schedules(0..1500);
}

#[test]
fn a_schedule_with_faults_replays_exactly() {
    let run = |seed| {
        let (world, _) = draw_schedule(seed).run();
        (world.now(), world.counters(), world.traffic().collect::<Vec<_>>())
    };
    (0..40).for_each(|seed| assert_eq!(run(seed), run(seed), "seed {seed}"));
}

#[test]
#[ignore = "slow"]
fn slow_100_000_schedules_with_faults() {
    run_schedules(0..100_000);
}

/// Each kind of fault in a large team. No agent may have sent to more than `most_peers` others.
fn run_at_scale(placement: Vec<u32>, most_peers: usize) {
    let setup = TeamSetup::roomy(placement);
    let (agents, ranks, forever) = (setup.agents(), setup.ranks(), 1000 * SECOND);
    let injected_faults = [
        (InjectedFault::Kill(ranks / 2), None),
        (InjectedFault::Crash(0), None),
        (InjectedFault::Crash(agents / 5), Some(InjectedFault::Crash(0))),
        (InjectedFault::Stall(1, forever), None),
        (InjectedFault::Partition((agents / 2..agents / 2 + 4).collect(), forever), None),
        (InjectedFault::Mismatch(ranks - 1), None),
        (InjectedFault::Late(ranks / 3), None),
    ];
    for (seed, (first, second)) in (0..).zip(injected_faults) {
        let cut_off: Vec<u32> = (0..agents).filter(|&agent| first.silences(agent)).collect();
        let schedule =
            FaultSchedule { setup: setup.clone(), seed, operations: vec![sum(ranks)], first, second };
        let (world, seen) = schedule.run();
        assert!(seen.iter().any(|what| what.starts_with("a shrunk team")), "{:?}", schedule.first);
        let mut peers = vec![0; agents as usize];
        world
            .traffic()
            .filter(|(from, ..)| !cut_off.contains(from))
            .for_each(|(a, ..)| peers[a as usize] += 1);
        println!("{:?}: at most {:?} peers", schedule.first, peers.iter().max());
        assert!(
            peers.iter().all(|&count| count <= most_peers),
            "{:?}: {:?}",
            schedule.first,
            peers.iter().max()
        );
    }
}

#[test]
#[ignore = "slow"]
fn slow_faults_on_60_agents_with_2048_ranks() {
    run_at_scale(placement::interleaved(60, 2048), 40);
}

#[test]
#[ignore = "slow"]
fn slow_faults_on_4096_agents() {
    run_at_scale(placement::blocked(4096, 1), 80);
}

#[test]
fn a_timeout_names_the_late_ranks_of_every_agent_to_every_rank() {
    let setup = TeamSetup::roomy(placement::interleaved(23, 40));
    let mut world = setup.world(1);
    let mut job = SimJob::new(&mut world, &setup, 1);
    [2, 22, 39].into_iter().for_each(|rank| job.clocks[rank] = 100 * SECOND);
    let mut parts = job.parts(&sum(40));
    parts[7].call.timeout_ms = 1000;
    let posted = job.post_parts(&mut world, parts);
    world.run();
    let late = [2, 22, 39].into_iter().collect();
    assert_eq!(
        posted.faults(&world),
        vec![Some(Fault::Timeout { operation: 0, timeout_ms: 1000, late }); 40]
    );
}

#[test]
fn a_root_that_is_done_learns_of_a_mismatch_when_it_closes() {
    let setup = TeamSetup::roomy(placement::blocked(3, 1));
    let mut world = setup.world(2);
    let mut job = SimJob::new(&mut world, &setup, 2);
    let bcast = |bytes| TeamOperation::new(Signature::new(Collective::Bcast, bytes), Vec::new(), 3, 0);
    job.post(&mut world, &bcast(8));
    job.clocks[2] = SECOND;
    let mut parts = job.parts(&bcast(8));
    parts[2] = job.parts(&bcast(9)).swap_remove(2);
    let posted = job.post_parts(&mut world, parts);
    let fault = job.close(&mut world);
    assert!(matches!(fault, Some(Fault::Mismatch { operation: 1, values: [8, 9], .. })), "{fault:?}");
    assert_eq!(posted.faults(&world), [None, None, fault]);
}

/// With one rank on each agent, the ranks that get a shrunk team when `dead` have crashed and `side` is cut off.
fn ranks_that_shrink(agents: u32, dead: &[u32], side: &[u32]) -> Vec<u32> {
    let setup = TeamSetup::roomy(placement::blocked(agents, 1));
    let mut world = setup.world(3);
    let team = world.add_team(setup.spec(3));
    dead.iter().for_each(|&agent| world.crash(0, agent));
    world.partition(0..1000 * SECOND, side.iter().copied());
    let calls: Vec<_> =
        (0..agents).map(|rank| world.post_control(SECOND, team, rank, Opcode::Shrink, 0)).collect();
    world.run();
    assert!(calls.iter().all(|&id| {
        world.request(id).ended.as_ref().is_some_and(|end| end.0 < 15 * outboard_sim::LONGEST_SILENCE)
    }));
    let has_shrunk =
        |rank: &u32| matches!(world.request(calls[*rank as usize]).reply, Some(TeamReply::Shrunk { .. }));
    (0..agents).filter(has_shrunk).collect()
}

#[test]
fn a_shrink_takes_a_majority_or_confirmed_deaths() {
    assert_eq!(ranks_that_shrink(5, &[], &[0, 1]), [2, 3, 4]);
    assert_eq!(ranks_that_shrink(5, &[0, 1, 2, 3], &[]), [4]);
    assert_eq!(ranks_that_shrink(4, &[], &[0, 1]), []);
    assert_eq!(ranks_that_shrink(2, &[], &[0]), []);
    // The dead might have voted with the one that is cut off.
    assert_eq!(ranks_that_shrink(5, &[1, 2], &[0]), []);
}

#[test]
fn the_shortest_shrink_timeout_of_any_rank_holds_for_the_whole_team() {
    let setup = TeamSetup::roomy(placement::blocked(9, 1));
    let mut world = setup.world(5);
    let team = world.add_team(setup.spec(5));
    let without_timeout = world.post_control(0, team, 0, Opcode::Shrink, 0);
    world.post_control(SECOND, team, 8, Opcode::Shrink, 1000);
    world.run_until(3 * SECOND);
    let Some(TeamReply::Shrunk { team: shrunk, .. }) = world.request(without_timeout).reply else {
        panic!("no shrunk team")
    };
    assert_eq!(world.layout(shrunk).ranks(), 2);
}

#[test]
fn a_team_shrinks_again_and_again_in_a_full_pool() {
    shrink_twice(3, 4);
}

#[test]
#[ignore = "slow"]
fn slow_a_team_whose_ranks_do_not_fit_one_message_shrinks() {
    shrink_twice(100, 330);
}

fn shrink_twice(agents: u32, each: u32) {
    let mut setup = TeamSetup::tight(placement::blocked(agents, each));
    setup.limits.teams = 1;
    let mut world = setup.world(4);
    let mut team = world.add_team(setup.spec(4));
    for ranks in [agents * each, agents * each - 1] {
        let (now, old) = (world.now(), team);
        world.close(now, old, 5);
        let calls: Vec<_> = (0..ranks)
            .filter(|&rank| rank != 5)
            .map(|r| world.post_control(now, old, r, Opcode::Shrink, 0))
            .collect();
        world.run();
        for (expected, &id) in (0..).zip(&calls) {
            let Some(TeamReply::Shrunk { team: shrunk, rank }) = world.request(id).reply else {
                panic!("no shrunk team")
            };
            assert_eq!((rank, world.layout(shrunk).ranks()), (expected, ranks - 1));
            team = shrunk;
        }
    }
}
