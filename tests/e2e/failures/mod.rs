//! Every request ends, with the right result or with an error that says who and why.

mod chaos;
mod hosts;
mod partition;
mod quiesce;
mod shrink;
mod soak;

use std::thread::sleep;
use std::time::{Duration, Instant};

use outboard::{Algorithm, Call, Error, Fault, Field, Op, Team};
use rustix::process::Signal;

use crate::harness::{Agent, Job, MODES, Rank, agents, eventually, run_in_every_mode};

/// Runs an allreduce of `count` elements that depend on `step`, and checks it if it succeeds.
fn checked_sum(team: &Team, call: Call<'_>, count: usize, step: u64) -> outboard::Result<()> {
    let (rank, size) = (team.rank() as u64, team.size() as u64);
    let mut values: Vec<u64> = (0..count as u64).map(|index| (step + index) * (rank + 1)).collect();
    team.run_in_place(call, &mut values)?;
    assert!((0..).zip(values).all(|(index, sum)| sum == (step + index) * size * (size + 1) / 2));
    Ok(())
}

fn wait_until_empty(agents: &[Agent]) {
    agents.iter().for_each(Agent::empties);
}

#[test]
fn mismatched_calls_name_the_ranks_and_the_field() {
    run_in_every_mode(3, 2, |rank| {
        let (_, world) = rank.join();
        let sum = Call::allreduce(Op::Sum);
        for (field, usual, odd) in [
            (Field::Bytes, sum, sum),
            (Field::DataType, sum, sum),
            (Field::Operator, sum, Call::allreduce(Op::Max)),
            (Field::Root, Call::bcast(0), Call::bcast(1)),
            (Field::Collective, sum, Call::bcast(1)),
            (Field::Algorithm, sum.algorithm(Algorithm::Ring), sum.algorithm(Algorithm::Knomial)),
        ] {
            let team = world.dup().unwrap();
            team.barrier().unwrap();
            // The barrier itself fails on a rank that hears of the mismatch before it has finished.
            world.barrier().unwrap();
            let result = match (rank.rank, field) {
                (1, Field::Bytes) => team.run_in_place(odd, &mut [1i32; 9]),
                (1, Field::DataType) => team.run_in_place(odd, &mut [1f32; 8]),
                (1, _) => team.run_in_place(odd, &mut [1i32; 8]),
                _ => team.run_in_place(usual, &mut [1i32; 8]),
            };
            let error = result.and(team.close()).unwrap_err();
            let Error::Fault(Fault::Mismatch { operation: 1, field: named, ranks, .. }) = error else {
                panic!("{field:?}: {error}")
            };
            assert!(named == field && ranks.contains(&1), "{field:?}: {error}");
        }
        world.close().unwrap();
    });
}

/// Prints why a barrier failed. The ranks in `ABSENT` enter the barrier only when the test tells them to.
fn report_on_barrier(rank: &Rank) {
    let (_, team) = rank.join();
    team.barrier().unwrap();
    rank.pause();
    if rank.rank == rank.setting::<usize>("ABSENT") && rank.read_line() == "exit" {
        std::process::exit(0);
    }
    let timeout = Duration::from_millis(rank.setting("TIMEOUT_MS"));
    let call = Call::new(outboard::Collective::Barrier).timeout(timeout);
    // A late rank that runs its own driver may finish its part before it reads of the fault.
    rank.report(team.run_in_place::<u8>(call, &mut []).and_then(|()| team.barrier()).unwrap_err());
}

fn start_reporters(agents: &[Agent], ranks: usize, absent: &str, timeout_ms: &str, mode: &str) -> Job {
    let variables = [("ABSENT", absent), ("TIMEOUT_MS", timeout_ms), ("OUTBOARD_PROGRESS", mode)];
    let job = Job::start(agents, ranks, &variables, report_on_barrier);
    job.arrive();
    job.proceed();
    job
}

#[test]
fn a_rank_that_exits_is_named_on_both_survivors() {
    for agent_count in [1, 3] {
        let agents = agents(agent_count, &[]);
        let job = start_reporters(&agents, 3, "1", "600000", "offload");
        job.ranks[1].write_line("exit");
        for survivor in [0, 2] {
            assert_eq!(
                job.ranks[survivor].read_line(),
                "rank 1 exited or was killed without closing the team"
            );
        }
        job.finish();
        wait_until_empty(&agents);
    }
}

#[test]
fn a_killed_rank_that_ran_the_driver_is_named() {
    let agents = agents(3, &[]);
    for mode in ["host", "thread"] {
        let job = start_reporters(&agents, 3, "1", "600000", mode);
        job.ranks[1].signal(Signal::KILL);
        for error in [0, 2].map(|survivor| job.ranks[survivor].read_line()) {
            assert!(error.ends_with("which serves rank 1, has died"), "{error}");
        }
    }
}

#[test]
fn a_rank_that_never_posts_is_named_as_late_not_dead() {
    let agents = agents(4, &[]);
    // The other ranks must post within this timeout, or the error would name them too.
    let jobs = MODES.map(|mode| start_reporters(&agents, 4, "2", "2000", mode));
    let late = "operation 1 timed out after 2000 ms; late, but not known to be dead: rank 2";
    for job in jobs {
        assert_eq!([0, 1, 3].map(|rank| job.ranks[rank].read_line()), [late; 3]);
        job.ranks[2].write_line("go");
        assert_eq!(job.ranks[2].read_line(), late);
    }
}

#[test]
fn a_rank_that_leaves_its_own_driver_alone_gets_the_timeout() {
    let job = Job::start(&agents(2, &[]), 2, &[("OUTBOARD_PROGRESS", "host")], |rank| {
        let (_, team) = rank.join();
        if rank.rank == 1 {
            return rank.pause();
        }
        let call = Call::allreduce(Op::Sum).timeout(Duration::from_millis(100));
        let mut request = team.post(call, vec![1]).unwrap();
        request.test().unwrap();
        // Longer than an agent may take to report a timeout.
        sleep(Duration::from_millis(10_200));
        rank.report(request.wait().unwrap_err());
    });
    assert_eq!(
        job.ranks[0].read_line(),
        "operation 0 timed out after 100 ms; late, but not known to be dead: rank 1"
    );
}

#[test]
fn a_killed_agent_is_named_on_every_rank() {
    let agents = agents(3, &[]);
    let job = start_reporters(&agents, 5, "4", "600000", "offload");
    agents[1].signal(Signal::KILL);
    job.ranks[4].write_line("go");
    let (there, here) =
        ("lost agent a1: it has exited or was killed", "agent a1, which serves ranks 1, 4, has died");
    assert_eq!(job.read_line(), [here, there, here, here, there]);
}

#[test]
fn a_stopped_rank_is_never_called_dead() {
    let agents = agents(2, &["--set", "silence=2s"]);
    let job = Job::start(&agents, 2, &[], |rank| {
        let (_, team) = rank.join();
        team.barrier().unwrap();
        rank.pause();
        checked_sum(&team, Call::allreduce(Op::Sum), 100, 1).unwrap();
        team.close().unwrap();
    });
    job.arrive();
    job.ranks[1].stop();
    job.proceed();
    sleep(Duration::from_secs(3));
    job.ranks[1].signal(Signal::CONT);
    job.finish();
}

#[test]
#[ignore = "slow"]
fn slow_a_silent_agent_is_named_within_fourteen_seconds_by_default() {
    let agents = agents(3, &[]);
    let job = start_reporters(&agents, 3, "2", "600000", "offload");
    agents[2].stop();
    let stopped = Instant::now();
    for survivor in [0, 1] {
        assert_eq!(job.ranks[survivor].read_line(), "agent a2, which serves rank 2, is unreachable");
    }
    assert!(stopped.elapsed() < Duration::from_secs(14), "{:?}", stopped.elapsed());
}

#[test]
fn an_abort_returns_though_the_agent_is_stopped_and_the_buffers_come_back_later() {
    let agents = agents(2, &["--set", "silence=10min"]);
    let job = Job::start(&agents, 3, &[], |rank| {
        let (context, team) = rank.join();
        let request =
            (rank.rank != 2).then(|| team.iallreduce(context.buffer::<u8>(1 << 20).unwrap(), Op::Sum));
        rank.pause();
        if rank.rank == 0 {
            team.abort();
        }
        let mut failed = request.unwrap().unwrap().wait().unwrap_err();
        if rank.rank == 0 {
            assert_eq!(*failed.error(), Fault::Aborted { rank: 0 }.into());
            let Err(held) = failed.into_buffers() else { panic!("the agent may still write to them") };
            failed = held;
            rank.pause();
        } else {
            assert!(matches!(
                failed.error(),
                Error::Fault(Fault::Aborted { rank: 0 } | Fault::RankDied { rank: 2 })
            ));
        }
        let mut held = Some(failed);
        let mut buffer = None;
        eventually("the buffer is released", || {
            held = held.take().unwrap().into_buffers().map(|released| buffer = Some(released)).err();
            held.is_none()
        });
        let mut buffer = buffer.unwrap();
        buffer.fill(7);
        sleep(Duration::from_millis(100));
        assert!(buffer.iter().all(|&byte| byte == 7));
        rank.report("untouched");
    });
    job.arrive();
    agents[0].stop();
    job.ranks[2].signal(Signal::KILL);
    job.ranks[..2].iter().for_each(|rank| rank.write_line("go"));
    assert_eq!(job.ranks[0].read_line(), "here");
    agents[0].signal(Signal::CONT);
    job.ranks[0].write_line("go");
    assert_eq!([0, 1].map(|rank| job.ranks[rank].read_line()), ["untouched"; 2]);
}

#[test]
fn a_broadcast_passes_through_the_agent_of_a_rank_that_has_not_posted() {
    let agents = agents(4, &[]);
    let job = Job::start(&agents, 4, &[], |rank| {
        let (_, team) = rank.join();
        let mut values = vec![if rank.rank == 0 { 5u8 } else { 0 }; 500_000];
        if rank.rank == 1 {
            rank.read_line();
        }
        team.run_in_place(Call::bcast(0).algorithm(Algorithm::Ring), &mut values).unwrap();
        rank.report(values.iter().all(|&value| value == 5));
        team.close().unwrap();
    });
    assert_eq!([0, 2, 3].map(|rank| job.ranks[rank].read_line()), ["true"; 3]);
    job.ranks[1].write_line("go");
    assert_eq!(job.ranks[1].read_line(), "true");
    job.finish();
}
