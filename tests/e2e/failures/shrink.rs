//! Survivors go on in a smaller team.

use std::time::Duration;

use outboard::{Call, Fault, Misuse, Op};
use rustix::process::Signal;

use super::{checked_sum, wait_until_empty};
use crate::harness::{Job, MODES, Rank, agents};

/// Whenever it is told to: fails in a barrier, shrinks, computes and says who is left.
fn shrink_on_demand(rank: &Rank) {
    let (_, mut team) = rank.join();
    rank.report("here");
    while rank.read_line() == "go" {
        team.barrier().unwrap_err();
        let shrunk = team.shrink().unwrap();
        assert_eq!(shrunk.former_ranks().unwrap()[shrunk.rank()], team.rank());
        assert_eq!(
            team.shrink().unwrap_err(),
            Fault::Misuse { rank: team.rank() as u32, misuse: Misuse::OutOfTurn }.into()
        );
        team = shrunk;
        checked_sum(&team, Call::allreduce(Op::Sum), 50_000, 1).unwrap();
        team.dup().unwrap().close().unwrap();
        rank.report(format!("{:?}", team.former_ranks().unwrap()));
    }
    team.close().unwrap();
}

#[track_caller]
fn assert_shrinks(job: &Job, survivors: &[usize], former: &str) {
    survivors.iter().for_each(|&rank| job.ranks[rank].write_line("go"));
    survivors.iter().for_each(|&rank| assert_eq!(job.ranks[rank].read_line(), former));
}

#[test]
fn a_team_shrinks_down_to_one_rank_as_ranks_and_agents_are_killed() {
    let agents = agents(3, &[]);
    let mut job = Job::start(&agents, 5, &[], shrink_on_demand);
    job.arrive();
    job.ranks[1].signal(Signal::KILL);
    assert_shrinks(&job, &[0, 2, 3, 4], "[0, 2, 3, 4]");
    agents[0].signal(Signal::KILL);
    assert_shrinks(&job, &[2, 4], "[1, 3]");
    job.ranks[4].signal(Signal::KILL);
    assert_shrinks(&job, &[2], "[0]");
    job.ranks[2].write_line("end");
    Job { ranks: vec![job.ranks.swap_remove(2)] }.finish();
    wait_until_empty(&agents[1..]);
}

#[test]
fn a_team_shrinks_in_every_mode() {
    let agents = agents(3, &[]);
    for mode in MODES {
        let job = Job::start(&agents, 4, &[("OUTBOARD_PROGRESS", mode)], shrink_on_demand);
        job.arrive();
        job.ranks[1].signal(Signal::KILL);
        assert_shrinks(&job, &[0, 2, 3], "[0, 2, 3]");
    }
}

#[test]
fn a_rank_that_is_killed_while_the_others_wait_for_it_is_left_out() {
    let agents = agents(4, &[]);
    let job = Job::start(&agents, 4, &[], |rank| {
        let (_, team) = rank.join();
        rank.pause();
        team.barrier().unwrap_err();
        rank.report("shrinking");
        let shrunk = team.shrink().unwrap();
        checked_sum(&shrunk, Call::allreduce(Op::Sum), 9, 1).unwrap();
        rank.report(format!("{:?}", shrunk.former_ranks().unwrap()));
        shrunk.close().unwrap();
    });
    job.arrive();
    agents[3].signal(Signal::KILL);
    [1, 2].into_iter().for_each(|rank| job.ranks[rank].write_line("go"));
    assert_eq!([1, 2].map(|rank| job.ranks[rank].read_line()), ["shrinking"; 2]);
    job.ranks[0].signal(Signal::KILL);
    assert_eq!([1, 2].map(|rank| job.ranks[rank].read_line()), ["[1, 2]"; 2]);
}

#[test]
fn a_rank_that_calls_too_late_is_excluded() {
    let agents = agents(2, &[]);
    let job = Job::start(&agents, 2, &[], |rank| {
        let (_, team) = rank.join();
        rank.pause();
        let shrunk = team.shrink_within(Duration::from_millis(100));
        assert_eq!(
            shrunk.map(|shrunk| shrunk.size()),
            if rank.rank == 1 { Ok(1) } else { Err(Fault::Excluded.into()) }
        );
        rank.report("done");
    });
    job.arrive();
    for rank in job.ranks.iter().rev() {
        rank.write_line("go");
        assert_eq!(rank.read_line(), "done");
    }
    job.finish();
    wait_until_empty(&agents);
}
