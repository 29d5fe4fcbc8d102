//! The node stage with real processes. The simulator has the orders of arrival, and `failures` the random blows.

use std::time::Duration;

use outboard::{
    Blocks, Call, Collective, Combine, Error, Fault, Field, Op, RawBuffer, RawBuffers, Team, TeamOptions,
};
use outboard_proto::Signature;
use rustix::process::Signal;

use crate::harness::{Job, MODES, Memory, Operation, Rank, agents};
use crate::offload::floats;

pub const HOST: (&str, &str) = ("OUTBOARD_COMBINE", "host");
const BYTES: u64 = 1 << 20;

fn with_data() -> impl Iterator<Item = Collective> {
    let has_data = |collective: &Collective| {
        !matches!(collective, Collective::Barrier | Collective::FanIn | Collective::FanOut)
    };
    Collective::ALL.iter().copied().filter(has_data)
}

/// Floats whose sum depends on the order of addition.
fn rounding_inputs(rank: usize, count: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    (0..count).map(|_| rng.f32() * 1000.0).collect()
}

#[test]
fn the_ranks_give_the_agents_bits() {
    for agent_count in [1, 2] {
        let agents = agents(agent_count, &[]);
        let job = Job::start(&agents, 7, &[], |rank| {
            let context = outboard::Context::new().unwrap();
            let results = [Combine::Agent, Combine::Host].map(|combine| {
                let team = context.team_from_env_with(&TeamOptions::default().combine(combine)).unwrap();
                assert_eq!(team.has_node_stage(), combine == Combine::Host);
                let mut wide = rounding_inputs(rank.rank, 100_001);
                let mut narrow: Vec<_> = wide.iter().map(|&value| outboard::bf16::from_f32(value)).collect();
                team.allreduce(&mut wide, Op::Avg).unwrap();
                team.allreduce(&mut narrow, Op::Sum).unwrap();
                team.close().unwrap();
                (wide, narrow)
            });
            assert!(results[0] == results[1]);
        });
        job.finish();
    }
}

/// For one collective of each kind, rank 0 posts when it is told to. The others post at once, and wait to be told to go on.
fn post_and_be_stopped(rank: &Rank) {
    let (context, team) = rank.join();
    for (seed, collective) in (0..).zip(with_data()) {
        let mut operation = Operation::new(
            &context,
            &team,
            floats(collective, BYTES / 4),
            Memory::ALL[seed % 3],
            seed as u64,
        );
        if rank.rank == 0 {
            rank.read_line();
        }
        let request = operation.post(&team);
        if rank.rank != 0 {
            rank.pause();
        }
        request.wait().unwrap();
        operation.verify();
        drop(operation);
        rank.report("done");
        team.barrier().unwrap();
    }
    team.close().unwrap();
}

#[test]
fn the_last_rank_gets_its_result_while_the_others_are_stopped() {
    for agent_count in [1, 2] {
        let agents = agents(agent_count, &[]);
        let job = Job::start(&agents, 4, &[HOST], post_and_be_stopped);
        let (last, others) = job.ranks.split_first().unwrap();
        for _ in with_data() {
            for other in others {
                assert_eq!(other.read_line(), "here");
                other.stop();
            }
            last.write_line("go");
            assert_eq!(last.read_line(), "done");
            for other in others {
                other.signal(Signal::CONT);
                other.write_line("go");
                assert_eq!(other.read_line(), "done");
            }
        }
        job.finish();
    }
}

/// Runs and checks `operation`, and returns how many of this rank's bytes the agent has moved.
fn link_bytes(mut operation: Operation, team: &Team) -> u64 {
    let request = operation.post(team);
    let bytes = request.link_bytes();
    request.wait().unwrap();
    operation.verify();
    // No rank gets so far ahead that it finds the lanes busy.
    team.barrier().unwrap();
    bytes
}

#[test]
fn on_one_node_the_agent_moves_no_data() {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 3, &[HOST], |rank| {
        let (context, team) = rank.join();
        for collective in with_data() {
            let operation = Operation::new(&context, &team, floats(collective, BYTES), Memory::Plain, 1);
            assert_eq!(link_bytes(operation, &team), 0, "{collective}");
        }
        team.close().unwrap();
    });
    job.finish();
}

#[test]
fn between_nodes_the_link_carries_each_distinct_byte_once() {
    let agents = agents(2, &[]);
    let job = Job::start(&agents, 8, &[HOST], |rank| {
        let (context, team) = rank.join();
        // What a node's four ranks give and get, in blocks. Rank 0 is on node 0.
        for (collective, blocks) in [
            (Collective::Allreduce, [2, 2]),
            (Collective::Bcast, [1, 1]),
            (Collective::ReduceScatter, [8 + 4; 2]),
            (Collective::Allgather, [4 + 8; 2]),
            (Collective::Alltoall, [2 * 4 * 4; 2]),
            (Collective::Gather, [4, 4]),
            (Collective::Scatter, [4, 4]),
        ] {
            let operation = Operation::new(&context, &team, floats(collective, 64 << 10), Memory::Library, 1);
            let mut by_node = [0; 2];
            by_node[rank.rank % 2] = link_bytes(operation, &team);
            team.allreduce(&mut by_node, Op::Sum).unwrap();
            assert_eq!(by_node, blocks.map(|blocks: u64| blocks * (64 << 10)), "{collective}");
        }
        team.close().unwrap();
    });
    job.finish();
}

#[test]
fn auto_takes_blocking_calls_and_leaves_overlapped_ones_to_the_agent() {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 2, &[("OUTBOARD_COMBINE", " Auto ")], |rank| {
        let (_, team) = rank.join();
        let request = team.post(Call::allreduce(Op::Sum).blocking(true), vec![1f32; 1 << 18]).unwrap();
        assert_eq!(request.link_bytes(), 0);
        let mut values = request.wait().unwrap();
        for _ in 0..3 {
            let request = team.iallreduce(values, Op::Sum).unwrap();
            assert_eq!(request.link_bytes(), 2 * BYTES);
            std::thread::sleep(Duration::from_millis(5));
            values = request.wait().unwrap();
        }
        assert_eq!(values[7], 16.0);
        team.close().unwrap();
    });
    job.finish();
}

fn fault_of(result: outboard::Result<()>, team: Team) -> Fault {
    match result.and(team.barrier()).and(team.close()) {
        Err(Error::Fault(fault)) => fault,
        other => panic!("{other:?}"),
    }
}

#[test]
fn mistakes_are_named_as_the_agent_names_them() {
    for agent_count in [1, 2] {
        let agents = agents(agent_count, &[]);
        let job = Job::start(&agents, 4, &[HOST], |rank| {
            let (_, world) = rank.join();
            let form = || world.dup().inspect(|_| world.barrier().unwrap()).unwrap();

            // The second of these lengths is too long for the scratch. Its memory is never touched.
            for longer in [2000, 200 << 20] {
                let team = form();
                let result =
                    team.allreduce(&mut vec![0u8; if rank.rank == 2 { longer } else { 1000 }], Op::Sum);
                let fault = fault_of(result, team);
                assert!(
                    matches!(fault, Fault::Mismatch { operation: 0, field: Field::Bytes, .. }),
                    "{fault}"
                );
            }

            let (team, mut counts) = (form(), [[500; 4]; 2]);
            counts[1][0] -= usize::from(rank.rank == 2);
            let call = Call::new(Collective::Alltoallv);
            let call =
                call.input_blocks(Blocks::packed(&counts[0])).output_blocks(Blocks::packed(&counts[1]));
            let fault = fault_of(team.run(call, &[0u8; 2000], &mut [0; 2000]), team);
            assert_eq!(
                fault,
                Fault::Mismatch { operation: 0, field: Field::Bytes, ranks: [0, 2], values: [500, 499] }
            );

            let team = form();
            let call = Call::allreduce(Op::Sum).timeout(Duration::from_secs(2));
            let result = if rank.rank == 2 { Ok(()) } else { team.run_in_place(call, &mut [0u8; 1000]) };
            world.barrier().unwrap();
            assert!(fault_of(result, team).to_string().contains("late, but not known to be dead: rank"));
            world.close().unwrap();
        });
        job.finish();
    }
}

#[test]
fn an_input_that_is_unmapped_too_early_is_a_fault_and_no_crash() {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 2, &[HOST], |rank| {
        let (_, team) = rank.join();
        let mapping = outboard_transport::Mapping::private(BYTES as usize).unwrap();
        let buffer = RawBuffers::One(RawBuffer::plain(mapping.span().start(), BYTES as usize));
        if rank.rank == 1 {
            rank.read_line();
        }
        // SAFETY: the root breaks the promise on purpose, and never works on the request afterwards.
        let request = unsafe { team.post_raw(Call::bcast(0), outboard::DataType::U8, buffer) }.unwrap();
        if rank.rank == 0 {
            drop(mapping);
            rank.pause();
            return std::mem::forget(request);
        }
        rank.report(request.wait().unwrap_err());
    });
    assert_eq!(job.ranks[0].read_line(), "here");
    job.ranks[1].write_line("go");
    assert_eq!(job.ranks[1].read_line(), Fault::Memory { rank: 0 }.to_string());
}

#[test]
fn a_dropped_request_and_a_rank_that_has_exited_leave_the_others_their_result() {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 2, &[HOST], |rank| {
        let (_, team) = rank.join();
        let request = team.iallreduce(vec![rank.rank as u32 + 1; 100_000], Op::Sum).unwrap();
        if rank.rank == 1 {
            rank.read_line();
            assert!(request.wait().unwrap().iter().all(|&sum| sum == 3));
        }
    });
    let mut job = job;
    crate::harness::eventually("rank 0 exits", || job.ranks[0].status().is_some());
    job.ranks[1].write_line("go");
    job.finish();
}

#[test]
fn a_quiesce_finishes_the_shares_that_the_agent_counts_as_drained() {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 3, &[HOST], |rank| {
        let (context, team) = rank.join();
        let mut drained =
            Operation::new(&context, &team, floats(Collective::Allreduce, BYTES), Memory::Plain, 1);
        let first = drained.post(&team);
        assert_eq!(team.quiesce().unwrap().drained, 1);
        drained.verify();
        let mut held = team.iallreduce(vec![1u32; 10_000], Op::Sum).unwrap();
        assert_eq!(held.wait_timeout(Duration::from_millis(100)), Ok(false));
        team.resume().unwrap();
        assert!(first.wait().is_ok() && held.wait().unwrap().iter().all(|&sum| sum == 3));
        team.close().unwrap();
    });
    job.finish();
}

#[test]
fn many_requests_persistent_ones_and_other_ways_to_wait() {
    let agents = agents(1, &[]);
    for mode in MODES {
        let job = Job::start(&agents, 3, &[HOST, ("OUTBOARD_PROGRESS", mode)], |rank| {
            let (_, team) = rank.join();
            let post = |value: u64| team.iallreduce(vec![value; 50_000], Op::Sum).unwrap();
            let mut requests: Vec<_> = (0..6).map(post).collect();
            let mut sums = Vec::new();
            while let Some(index) = outboard::wait_any(&mut requests, Duration::MAX) {
                sums.push(requests.swap_remove(index).wait().unwrap()[49_999]);
            }
            sums.sort_unstable();
            assert_eq!(sums, [0, 3, 6, 9, 12, 15]);

            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            assert_eq!(runtime.block_on(post(2).into_future()).unwrap()[1], 6);

            let mut persistent = team.persistent(Call::allreduce(Op::Sum), vec![1u64; 50_000]).unwrap();
            for expected in [3, 9, 27] {
                persistent.start().and_then(|()| persistent.wait()).unwrap();
                assert!(persistent.elements().unwrap().iter().all(|&sum| sum == expected));
            }
            drop(persistent);
            team.close().unwrap();
        });
        job.finish();
    }
}

#[test]
fn ranks_that_close_their_memory_or_do_not_all_want_a_node_stage_still_get_their_results() {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 3, &[HOST], |rank| {
        let (context, team) = rank.join();
        let combine = if rank.rank == 1 { Combine::Agent } else { Combine::Host };
        let mixed = context.team_from_env_with(&TeamOptions::default().combine(combine)).unwrap();
        assert!(team.has_node_stage() && !mixed.has_node_stage());
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
        for team in [team, mixed] {
            for collective in with_data() {
                let signature =
                    Signature { root: collective.is_rooted().into(), ..floats(collective, 50_000) };
                Operation::new(&context, &team, signature, Memory::Library, 1).check(&team);
            }
            team.close().unwrap();
        }
    });
    job.finish();
}

#[test]
fn calls_in_place_and_inputs_with_room_to_spare_give_the_agents_bits() {
    use Collective::*;
    for agent_count in [1, 2] {
        let agents = agents(agent_count, &[]);
        let job = Job::start(&agents, 4, &[], |rank| {
            let context = outboard::Context::new().unwrap();
            let results = [Combine::Agent, Combine::Host].map(|combine| {
                let team = context.team_from_env_with(&TeamOptions::default().combine(combine)).unwrap();
                let mut results = Vec::new();
                for (collective, block) in
                    with_data().flat_map(|collective| [(collective, 600), (collective, 40_000)])
                {
                    let counts = [block; 4];
                    let call = Call::new(collective).input_blocks(Blocks::packed(&counts));
                    let is_leaf =
                        matches!(collective, Gather | Gatherv | Scatter | Scatterv) && rank.rank != 0;
                    let spare = if collective == ReduceScatterv { rank.rank * block } else { 0 };
                    let mut values =
                        rounding_inputs(rank.rank, if is_leaf { block } else { 4 * block + spare });
                    team.run_in_place(call.output_blocks(Blocks::packed(&counts)), &mut values).unwrap();
                    team.barrier().unwrap();
                    results.push((collective, values));
                }
                team.close().unwrap();
                results
            });
            results[0]
                .iter()
                .zip(&results[1])
                .for_each(|(agent, host)| assert!(agent == host, "{}", agent.0));
        });
        job.finish();
    }
}

#[test]
fn a_quiesce_fails_if_a_share_that_it_drains_does() {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 2, &[HOST], |rank| {
        let (_, team) = rank.join();
        let call = Call::new(Collective::Gatherv).output_blocks(Blocks::packed(&[500, 499]));
        let _request = team.post(call, (vec![0u8; 500], vec![0u8; 999])).unwrap();
        let error = team.quiesce().and_then(|_| team.resume()).unwrap_err();
        assert!(matches!(error, Error::Fault(Fault::Mismatch { values: [500, 499], .. })), "{error}");
    });
    job.finish();
}

#[test]
fn the_owner_of_a_dropped_request_may_post_when_it_is_freed() {
    struct PostsOnDrop(std::sync::Arc<Team>);
    impl Drop for PostsOnDrop {
        fn drop(&mut self) {
            drop(self.0.iallreduce(vec![1u8; 1000], Op::Sum).unwrap());
        }
    }
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 2, &[HOST], |rank| {
        let team = std::sync::Arc::new(rank.join().1);
        // SAFETY: a barrier has no memory.
        let first = unsafe {
            team.post_raw(
                Call::new(Collective::Barrier),
                outboard::DataType::U8,
                RawBuffers::One(RawBuffer::EMPTY),
            )
        };
        let later = team.iallreduce(vec![0u8], Op::Sum).unwrap();
        let mut first = first.unwrap();
        first.keep_alive(PostsOnDrop(team.clone()));
        drop(first);
        later.wait().unwrap();
        let mut values = vec![1u8; 2000];
        team.allreduce(&mut values, Op::Sum).unwrap();
        assert_eq!(values[1999], 2);
    });
    job.finish();
}
