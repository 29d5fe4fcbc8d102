//! An agent is replaced while jobs run, and they see only a delay.

use std::thread::{self, sleep};
use std::time::Duration;

use outboard::{Collective, Context, Error, Fault, Op, Team};
use rustix::process::Signal;

use crate::harness::{Agent, Job, Memory, Operation, Rank, agents, eventually};
use crate::node_stage::HOST;
use crate::offload::floats;

const KINDS: [Collective; 7] = [
    Collective::Allreduce,
    Collective::Bcast,
    Collective::Alltoallv,
    Collective::Allgather,
    Collective::Reduce,
    Collective::Scan,
    Collective::Barrier,
];

/// Checks a few collectives that are open at the same time. The ranks post them at different times.
fn batch(context: &Context, team: &Team, rng: &mut fastrand::Rng) {
    let new = |_| {
        let collective = KINDS[rng.usize(..KINDS.len())];
        let bytes = if collective == Collective::Barrier { 0 } else { [8, 2000, 70_000][rng.usize(..3)] };
        Operation::new(context, team, floats(collective, bytes), Memory::ALL[rng.usize(..3)], rng.u64(..99))
    };
    let mut operations: Vec<_> = (0..4).map(new).collect();
    let post = |operation: &mut Operation| {
        sleep(Duration::from_micros(fastrand::u64(..500)));
        operation.post(team)
    };
    let requests: Vec<_> = operations.iter_mut().map(post).collect();
    requests.into_iter().for_each(|request| request.wait().unwrap());
    operations.iter_mut().for_each(Operation::verify);
}

/// Runs collectives, and makes, closes and drops teams, until rank 0 reads a line.
pub fn busy(rank: &Rank) {
    let (context, world) = rank.join();
    rank.report("here");
    let mut rng = fastrand::Rng::with_seed(1);
    thread::scope(|scope| {
        let told = (rank.rank == 0).then(|| scope.spawn(|| rank.read_line()));
        let mut stop = [0u8];
        while stop == [0] {
            batch(&context, &world, &mut rng);
            if rng.u8(..4) == 0 {
                let team = world.dup().unwrap();
                batch(&context, &team, &mut rng);
                if rng.bool() {
                    team.close().unwrap();
                }
            }
            stop = [told.as_ref().is_some_and(|told| told.is_finished()).into()];
            world.bcast(&mut stop, 0).unwrap();
        }
    });
    world.close().unwrap();
}

/// Waits until the ranks of `job` have gone on for a while on `agent`.
fn goes_on(job: &mut Job, agent: &Agent) {
    let done = agent.figures().requests_done;
    eventually("the job goes on", || {
        assert!(job.ranks.iter_mut().all(|rank| rank.status().is_none()), "a rank has exited");
        agent.figures().requests_done > done + 20
    });
}

/// Restarts the agents in turn under a job that runs [`busy`].
pub fn restart_each(agents: &mut [Agent], mut job: Job, restarts: usize) {
    job.arrive();
    for index in (0..agents.len()).cycle().take(restarts) {
        agents[index].restart();
        goes_on(&mut job, &agents[index]);
    }
    job.ranks[0].write_line("stop");
    job.finish();
    agents.iter().for_each(Agent::empties);
}

fn restart_each_of(agent_count: usize, ranks: usize, variables: &[(&str, &str)], restarts: usize) {
    let mut agents = agents(agent_count, &[]);
    let job = Job::start(&agents, ranks, variables, busy);
    restart_each(&mut agents, job, restarts);
}

#[test]
fn a_job_goes_on_while_two_agents_are_replaced_in_turn() {
    restart_each_of(2, 3, &[], 4);
}

#[test]
fn a_job_goes_on_while_its_only_agent_is_replaced() {
    restart_each_of(1, 2, &[], 4);
}

/// With so many agents, some are no neighbours in the tree that agrees on the cut.
#[test]
fn a_job_goes_on_while_seven_agents_are_replaced_in_turn() {
    restart_each_of(7, 7, &[], 7);
}

#[test]
fn a_job_with_a_node_stage_goes_on() {
    restart_each_of(2, 5, &[HOST], 6);
}

#[test]
fn a_job_goes_on_when_all_its_agents_are_told_at_once() {
    let mut agents = agents(3, &[]);
    let mut job = Job::start(&agents, 3, &[], busy);
    job.arrive();
    for _ in 0..3 {
        let mut leaving = vec![0, 1, 2];
        agents.iter().for_each(|agent| agent.signal(Signal::USR2));
        eventually("all are replaced", || {
            leaving.retain(|&index| !agents[index].start_successor_if_gone());
            leaving.is_empty()
        });
        goes_on(&mut job, &agents[0]);
    }
    job.ranks[0].write_line("stop");
    job.finish();
}

/// Rank 0 posts two collectives before the pause, and the other ranks none. All post the rest after it, and say so.
fn posts_around_a_pause(rank: &Rank) {
    let (context, team) = rank.join();
    team.barrier().unwrap();
    let new = |seed: usize| {
        Operation::new(&context, &team, floats(Collective::Allreduce, 50_000), Memory::ALL[seed], seed as u64)
    };
    let mut operations = [0, 1, 2].map(new);
    let (early, late) = operations.split_at_mut(if rank.rank == 0 { 2 } else { 0 });
    let mut requests: Vec<_> = early.iter_mut().map(|operation| operation.post(&team)).collect();
    rank.pause();
    requests.extend(late.iter_mut().map(|operation| operation.post(&team)));
    rank.report("here");
    requests.into_iter().for_each(|request| request.wait().unwrap());
    operations.iter_mut().for_each(Operation::verify);
    team.close().unwrap();
}

fn runs_a_batch_after_a_pause(rank: &Rank) {
    let (context, team) = rank.join();
    team.barrier().unwrap();
    rank.pause();
    batch(&context, &team, &mut fastrand::Rng::with_seed(1));
    team.close().unwrap();
}

#[test]
fn posts_are_held_while_there_is_no_agent_and_timeouts_and_peers_wait() {
    let mut agents = agents(2, &["--set", "silence=2s"]);
    let job = Job::start(&agents, 3, &[("OUTBOARD_TIMEOUT", "3s")], runs_a_batch_after_a_pause);
    job.arrive();
    agents[0].leave();
    job.proceed();
    sleep(Duration::from_secs(6));
    agents[0].start_successor();
    job.finish();
}

#[test]
fn a_rank_that_is_ahead_delays_the_handover_until_the_others_have_posted() {
    let mut agents = agents(2, &[]);
    let job = Job::start(&agents, 3, &[], posts_around_a_pause);
    job.arrive();
    agents[0].signal(Signal::USR2);
    sleep(Duration::from_millis(300));
    job.proceed();
    job.arrive();
    eventually("it is replaced", || agents[0].start_successor_if_gone());
    job.finish();
}

/// Reports the error of an allreduce that it posts after a pause.
fn reports_a_fault(rank: &Rank) {
    let (_, team) = rank.join();
    team.barrier().unwrap();
    rank.pause();
    match team.allreduce(&mut [1], Op::Sum).unwrap_err() {
        Error::Fault(Fault::HandoverFailed { agent }) => rank.report(format!("{agent} is not back")),
        error => rank.report(error),
    }
}

#[test]
fn ranks_that_make_no_call_sleep_through_several_handovers() {
    let mut agents = agents(2, &[]);
    let job = Job::start(&agents, 3, &[], runs_a_batch_after_a_pause);
    job.arrive();
    [0, 0, 1, 0].into_iter().for_each(|index| agents[index].restart());
    job.proceed();
    job.finish();
}

#[test]
fn every_rank_learns_that_an_agent_has_not_come_back() {
    let mut agents = agents(2, &["--set", "handover_timeout=2s"]);
    let job = Job::start(&agents, 3, &[], reports_a_fault);
    job.arrive();
    agents[0].leave();
    job.proceed();
    assert_eq!(job.read_line(), ["a0 is not back"; 3]);

    // A start that is too late takes nothing over.
    agents[0].start_successor();
    assert_eq!(agents[0].figures().team_count, 0);
    restart_each(&mut [], Job::start(&agents, 2, &[], busy), 0);
}

#[test]
fn a_rank_that_dies_during_a_handover_is_named() {
    let mut agents = agents(2, &[]);
    let mut job = Job::start(&agents, 3, &[], reports_a_fault);
    job.arrive();
    agents[0].leave();
    drop(job.ranks.pop());
    agents[0].start_successor();
    job.proceed();
    assert_eq!(job.read_line(), ["rank 2 exited or was killed without closing the team"; 2]);
    job.finish();
    agents.iter().for_each(Agent::empties);
}

#[test]
fn a_rank_that_does_not_attach_again_in_time_counts_as_dead() {
    let mut agents = agents(2, &["--set", "reattach_timeout=300ms"]);
    let job = Job::start(&agents, 2, &[], reports_a_fault);
    job.arrive();
    agents[0].restart();
    job.ranks[1].write_line("go");
    assert_eq!(job.ranks[1].read_line(), "rank 0 exited or was killed without closing the team");
    job.ranks[0].write_line("go");
    assert_eq!(job.ranks[0].read_line(), "a0 is not back");
}

#[test]
fn sigterm_ends_a_handover_that_is_waiting() {
    let mut agents = agents(2, &["--set", "drain_timeout=1h"]);
    let job = Job::start(&agents, 3, &[], posts_around_a_pause);
    job.arrive();
    agents[0].signal(Signal::USR2);
    eventually("the agent exits", || {
        agents[0].signal(Signal::TERM);
        agents[0].status().is_some()
    });
    assert!(agents[0].status().unwrap().success());
}

/// The handover cannot go on before rank 1 posts, which that rank does only after the quiesce.
#[test]
fn a_quiesce_is_made_while_a_handover_waits() {
    let mut agents = agents(2, &["--set", "drain_timeout=1h"]);
    let job = Job::start(&agents, 2, &[], |rank| {
        let (_, team) = rank.join();
        team.barrier().unwrap();
        let post = || team.iallreduce(vec![1u32; 50_000], Op::Sum).unwrap();
        let early = (rank.rank == 0).then(post);
        rank.pause();
        team.quiesce().unwrap();
        team.resume().unwrap();
        assert_eq!(early.unwrap_or_else(post).wait().unwrap(), [2; 50_000]);
        team.close().unwrap();
    });
    job.arrive();
    agents[0].signal(Signal::USR2);
    sleep(Duration::from_millis(300));
    job.proceed();
    eventually("it is replaced", || agents[0].start_successor_if_gone());
    job.finish();
}

/// An agent wrote this file for a job of two ranks. Only its expiry, its port and its process ids have been edited. It is
/// never made again, since the next release must take over from the agents that write this version.
#[test]
fn a_file_of_version_1_is_taken_over_once() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("handover.json");
    std::fs::write(&file, include_str!("handover-v1.json")).unwrap();
    let setting = format!("handover_file={}", file.display());
    let figures = Agent::start("a0", &["--set", &setting, "--set", "chunk=512K"]).figures();
    assert_eq!((figures.team_count, file.exists()), (1, false));
}
