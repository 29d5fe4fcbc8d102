//! The life of a request: many at once, forgotten, persistent, awaited.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context as Task, Poll, Wake};
use std::thread::{self, Thread};
use std::time::Duration;

use outboard::{Blocks, Call, Collective, Error, Op};

use crate::harness::{Job, Memory, Operation, agents, run, run_in_every_mode};
use crate::offload::floats;

#[test]
fn hundreds_in_flight_are_waited_for_in_any_order() {
    run_in_every_mode(3, 2, |rank| {
        let (context, team) = rank.join();
        let mut running: Vec<_> = (0..300u64)
            .map(|index| {
                let collective = [Collective::Allreduce, Collective::Bcast][index as usize % 2];
                let signature = floats(collective, [8, 1000, 8, 40_000, 8][index as usize % 5]);
                let mut operation =
                    Operation::new(&context, &team, signature, Memory::ALL[index as usize % 3], index);
                (operation.post(&team), operation)
            })
            .collect();
        while !running.is_empty() {
            let (request, mut operation) =
                running.swap_remove((running.len() * 7 + rank.rank) * 13 % running.len() / 2);
            request.wait().unwrap();
            operation.verify();
        }
        team.close().unwrap();
    });
}

#[test]
fn every_close_and_abort_is_delivered_beside_a_full_load_of_requests() {
    let agents = crate::harness::agents(1, &[]);
    for mode in ["offload", "host"] {
        let variables = [("OUTBOARD_PROGRESS", mode), ("OUTBOARD_POOL", "1G")];
        let job = crate::harness::Job::start(&agents, 2, &variables, |rank| {
            let (_, world) = rank.join();
            let mut teams: Vec<_> = (0..72).map(|_| world.dup().unwrap()).collect();
            let aborted = teams.split_off(70);
            let post =
                || (0..960).map(|index| world.iallreduce(vec![index], Op::Sum).unwrap()).collect::<Vec<_>>();
            let requests = if rank.rank == 0 {
                // None of these can end until the other rank has heard of the last close and the aborts.
                let requests = post();
                drop(teams);
                aborted.iter().for_each(outboard::Team::abort);
                requests
            } else {
                for team in &aborted {
                    assert_eq!(team.barrier(), Err(outboard::Fault::Aborted { rank: 0 }.into()));
                }
                teams.into_iter().rev().for_each(|team| team.close().unwrap());
                post()
            };
            assert!(requests.into_iter().map(|request| request.wait().unwrap()[0] / 2).eq(0..960));
            world.close().unwrap();
        });
        job.finish();
    }
}

#[test]
fn one_request_too_many_is_refused_and_harms_nothing() {
    run(1, 1, |rank| {
        let (_, team) = rank.join();
        let requests: Vec<_> = (0..960).map(|index| team.iallreduce(vec![index], Op::Sum).unwrap()).collect();
        let refused = team.iallreduce(vec![7], Op::Sum).unwrap_err();
        assert_eq!(refused.error(), &Error::TooManyRequests { limit: 960 });
        assert_eq!(refused.into_buffers().unwrap(), [7]);
        assert!(requests.into_iter().map(|request| request.wait().unwrap()[0]).eq(0..960));
        team.close().unwrap();
    });
}

#[test]
fn a_wait_with_a_timeout_leaves_the_request_running() {
    let agents = agents(2, &[]);
    let job = Job::start(&agents, 2, &[], |rank| {
        let (_, team) = rank.join();
        if rank.rank == 1 {
            rank.pause();
        }
        let mut request = team.iallreduce(vec![2u8; 100_000], Op::Prod).unwrap();
        if rank.rank == 0 {
            assert!(!request.test().unwrap() && !request.wait_timeout(Duration::from_millis(70)).unwrap());
            rank.pause();
        }
        assert_eq!(request.wait().unwrap(), [4; 100_000]);
    });
    job.arrive();
    job.proceed();
    job.finish();
}

/// Rank 0 lets go of its requests before rank 1 has posted, and then fills whatever memory it is given next.
#[test]
fn a_forgotten_or_dropped_request_writes_to_no_one_else_s_memory() {
    let agents = agents(2, &[]);
    let job = Job::start(&agents, 2, &[], |rank| {
        const LENGTH: usize = 30_000;
        let (context, team) = rank.join();
        let ones = || vec![1u32; LENGTH];
        let library = || {
            let mut buffer = context.buffer(LENGTH).unwrap();
            buffer.fill(1u32);
            buffer
        };
        let registered = || context.register(ones()).unwrap();
        if rank.rank == 0 {
            std::mem::forget(team.iallreduce(ones(), Op::Sum));
            drop(team.iallreduce(ones(), Op::Sum));
            for make in [&library as &dyn Fn() -> _, &registered] {
                std::mem::forget(team.iallreduce(make(), Op::Sum));
                drop(team.iallreduce(make(), Op::Sum));
            }
            let successors: Vec<_> = (0..8).map(|_| (ones(), library())).collect();
            rank.pause();
            team.allreduce(&mut ones(), Op::Sum).unwrap();
            assert!(successors.iter().all(|(plain, library)| **plain == ones() && **library == ones()));
        } else {
            rank.pause();
            for _ in 0..7 {
                assert_eq!(team.iallreduce(ones(), Op::Sum).unwrap().wait().unwrap(), [2; LENGTH]);
            }
        }
        team.close().unwrap();
    });
    job.arrive();
    job.proceed();
    job.finish();
}

#[test]
fn a_persistent_request_starts_many_times() {
    run_in_every_mode(3, 2, |rank| {
        let (context, team) = rank.join();
        for length in [1, 1000, 100_000] {
            let buffers = (vec![0i64; length], context.buffer::<i64>(length).unwrap());
            let mut request = team.persistent(Call::allreduce(Op::Sum), buffers).unwrap();
            for turn in 0..10 {
                request.input().unwrap().fill(turn * rank.rank as i64);
                request.start().unwrap();
                request.wait().unwrap();
                assert!(request.output().unwrap().iter().all(|&sum| sum == 3 * turn));
            }
        }
        team.close().unwrap();
    });
}

#[test]
fn registered_memory_comes_back_as_it_was_given() {
    run(2, 2, |rank| {
        let (context, team) = rank.join();
        let own = vec![rank.rank as u16 + 1; 70_000];
        let address = own.as_ptr();
        let own = team.ibcast(context.register(own).unwrap(), 1).unwrap().wait().unwrap().into_vec();
        assert!(own.as_ptr() == address && own == [2; 70_000]);
    });
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let (mut future, waker) = (pin!(future.into_future()), Arc::new(Unpark(thread::current())).into());
    loop {
        match future.as_mut().poll(&mut Task::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn a_request_is_awaited_on_any_executor() {
    run_in_every_mode(3, 2, |rank| {
        let (_, team) = rank.join();
        let tokio = tokio::runtime::Builder::new_current_thread().build().unwrap();
        for late in 0..3 {
            let sum = async || {
                thread::sleep(Duration::from_millis(if rank.rank == late { 20 } else { 0 }));
                team.iallreduce(vec![1.5f64; 50_000], Op::Sum).unwrap().await.unwrap()
            };
            assert_eq!([block_on(sum()), tokio.block_on(sum())], [[4.5; 50_000]; 2]);
        }
        team.close().unwrap();
    });
}

#[test]
fn blocks_lie_where_the_caller_says_and_the_gaps_are_left_alone() {
    run(3, 2, |rank| {
        let (_, team) = rank.join();
        for unit in [1, 9000] {
            let (counts, offsets) = ([2 * unit, 0, unit], [3 * unit, 0, unit]);
            let call = Call::new(Collective::Allgatherv).output_blocks(Blocks::at(&counts, &offsets));
            let (mine, mut all) = (vec![rank.rank as i32; counts[rank.rank]], vec![-1; 5 * unit]);
            let expected = [-1, 2, -1, 0, 0].map(|value| vec![value; unit]).concat();
            assert_eq!(team.post(call, (mine.clone(), all.clone())).unwrap().wait().unwrap().1, expected);
            team.run(call, &mine, &mut all).unwrap();
            assert_eq!(all, expected);
        }
    });
}

#[test]
fn every_collective_that_can_runs_in_place() {
    run(3, 2, |rank| {
        use Collective::*;
        let (context, team) = rank.join();
        let me = rank.rank as i32;
        for unit in [2, 50_000] {
            let blocks =
                |values: &[i32]| values.iter().flat_map(|&value| vec![value; unit]).collect::<Vec<_>>();
            let own = |value| (0..3).map(|block| if block == me { value } else { -1 }).collect::<Vec<_>>();
            let (row, column) = ([0, 1, 2].map(|to| 10 * me + to), [0, 1, 2].map(|from| 10 * from + me));
            let counts = [unit; 3];
            // The output, and the blocks of it that are defined.
            for (collective, input, output, defined) in [
                (Allgather, own(me), vec![0, 1, 2], 0..3),
                (Allgatherv, own(me), vec![0, 1, 2], 0..3),
                (Alltoall, row.into(), column.into(), 0..3),
                (Alltoallv, row.into(), column.into(), 0..3),
                (ReduceScatter, row.into(), own(30 + 3 * me), rank.rank..rank.rank + 1),
                (Scan, vec![me + 1], vec![[1, 3, 6][rank.rank]], 0..1),
                (Exscan, vec![me + 1], vec![[1, 1, 3][rank.rank]], 0..1),
                (Reduce, vec![me + 1], vec![[6, 2, 3][rank.rank]], 0..1),
            ] {
                for &algorithm in outboard::algorithms(collective) {
                    let call =
                        Call::new(collective).algorithm(algorithm).output_blocks(Blocks::packed(&counts));
                    let mut library = context.buffer(input.len() * unit).unwrap();
                    library.copy_from_slice(&blocks(&input));
                    let library = team.post(call, library).unwrap().wait().unwrap().to_vec();
                    for found in [library, team.post(call, blocks(&input)).unwrap().wait().unwrap()] {
                        let found = &found[defined.start * unit..defined.end * unit];
                        assert!(
                            found == blocks(&output[defined.clone()]),
                            "{collective} {algorithm} of {unit}"
                        );
                    }
                }
            }
        }
    });
}
