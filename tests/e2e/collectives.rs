//! Every collective and algorithm against the reference.

use outboard::{Algorithm, Collective, DataType, Op, algorithms};
use outboard_proto::Signature;

use crate::harness::{Job, MODES, Memory, Operation, Rank, agents, run, run_in_every_mode};
use crate::node_stage::HOST;
use crate::offload::floats;

/// No data, inline payloads, the largest eager message and just over it, one chunk and just over it, and several
/// chunks.
const SIZES: [u64; 8] = [0, 4, 208, 4096, 4100, 16 << 10, (16 << 10) + 4, 200_004];

fn every_algorithm(rank: &Rank) {
    let (context, team) = rank.join();
    let mut turn = 0;
    for &collective in Collective::ALL {
        for &algorithm in [Algorithm::Auto].iter().chain(algorithms(collective)) {
            let has_data =
                !matches!(collective, Collective::Barrier | Collective::FanIn | Collective::FanOut);
            for &bytes in if has_data { &SIZES[..] } else { &[0] } {
                turn += 1;
                let root = if collective.is_rooted() { turn / 2 % rank.size as u32 } else { 0 };
                let signature = Signature { algorithm, root, ..floats(collective, bytes) };
                let operation = || {
                    Operation::new(&context, &team, signature, Memory::ALL[turn as usize % 3], turn.into())
                };
                operation().check(&team);
                if matches!(collective, Collective::Allreduce | Collective::Bcast) {
                    operation().in_place().check(&team);
                }
            }
        }
    }
    team.close().unwrap();
}

fn every_algorithm_on(ranks: usize, agent_count: usize, modes: &[&str], flags: &[&str]) {
    let agents = agents(agent_count, &[&["--set", "chunk=16K"], flags].concat());
    for mode in modes {
        Job::start(&agents, ranks, &[("OUTBOARD_PROGRESS", mode)], every_algorithm).finish();
    }
}

#[test]
fn one_rank() {
    every_algorithm_on(1, 1, &MODES, &[]);
}

#[test]
fn one_agent() {
    every_algorithm_on(3, 1, &MODES, &[]);
}

#[test]
fn two_agents() {
    every_algorithm_on(2, 2, &MODES, &[]);
}

#[test]
fn three_agents() {
    every_algorithm_on(4, 3, &MODES, &[]);
}

#[test]
fn five_agents() {
    every_algorithm_on(7, 5, &["offload"], &[]);
}

#[test]
fn with_the_ranks_combining() {
    for (ranks, agent_count, modes) in
        [(3, 1, &MODES[..]), (6, 1, &MODES[..1]), (5, 2, &MODES[..1]), (7, 3, &["thread"])]
    {
        let agents = agents(agent_count, &["--set", "chunk=16K"]);
        for mode in modes {
            Job::start(&agents, ranks, &[("OUTBOARD_PROGRESS", mode), HOST], every_algorithm).finish();
        }
    }
}

#[test]
fn with_workers() {
    every_algorithm_on(3, 2, &["offload"], &["--set", "workers=2", "--set", "chunk=64K"]);
}

#[test]
fn with_the_smallest_pool() {
    every_algorithm_on(4, 3, &["offload"], &["--set", "pool=160K"]);
}

#[test]
fn without_cross_process_copy() {
    every_algorithm_on(3, 2, &["offload"], &["--set", "cross_process_copy=false"]);
}

#[test]
fn over_ipv6() {
    every_algorithm_on(2, 2, &["offload"], &["--fabric", "tcp@[::1]:0"]);
}

#[test]
fn every_type_and_operator() {
    let agents = agents(2, &[]);
    let body = |rank: &Rank| {
        let (context, team) = rank.join();
        for &dtype in DataType::ALL {
            for &op in Op::ALL.iter().filter(|&&op| dtype.supports(op)) {
                for elements in [3, 5001] {
                    let bytes = elements * dtype.bytes() as u64;
                    let signature = Signature { dtype, op, ..Signature::new(Collective::Allreduce, bytes) };
                    Operation::new(&context, &team, signature, Memory::Library, elements).check(&team);
                }
            }
        }
    };
    Job::start(&agents, 3, &[], body).finish();
    Job::start(&agents, 5, &[HOST], body).finish();
    Job::start(&agents[..1], 5, &[HOST], body).finish();
}

#[test]
fn in_place_on_a_slice() {
    run_in_every_mode(4, 2, |rank| {
        let (_, team) = rank.join();
        let mut values = [rank.rank as f64, 0.5];
        team.allreduce(&mut values, Op::Sum).unwrap();
        assert_eq!(values, [6.0, 2.0]);
    });
}

#[test]
fn all_modes_give_the_same_bits() {
    let agents = agents(3, &[]);
    let digests = MODES.map(|mode| {
        let job = Job::start(&agents, 5, &[("OUTBOARD_PROGRESS", mode)], |rank| {
            let (_, team) = rank.join();
            let mut digest = 0u64;
            for length in [4, 3000, 300_000] {
                let value =
                    |index: usize| [1e8, 1.0, -1e8, 0.37][(index + rank.rank) % 4] * (1.0 + index as f32);
                let mut values: Vec<f32> = (0..length).map(value).collect();
                team.allreduce(&mut values, Op::Sum).unwrap();
                digest = values
                    .iter()
                    .fold(digest, |sum, v| sum.wrapping_mul(31).wrapping_add(v.to_bits().into()));
            }
            rank.report(digest);
        });
        let digests = job.read_line();
        job.finish();
        digests
    });
    assert_eq!(digests.concat(), vec![digests[0][0].clone(); 15]);
}

#[test]
#[ignore = "needs 18 GiB of memory"]
fn slow_sizes_past_4_gib() {
    run(2, 2, |rank| {
        let (context, team) = rank.join();
        let (whole, half) = ((4 << 30) + 4096, (2 << 30) + 2048);
        for collective in [Collective::Allreduce, Collective::Bcast] {
            Operation::new(&context, &team, floats(collective, whole), Memory::Library, 1)
                .in_place()
                .check(&team);
        }
        for collective in [Collective::Allgather, Collective::ReduceScatter, Collective::Alltoall] {
            Operation::new(&context, &team, floats(collective, half), Memory::Plain, 1).check(&team);
        }
    });
}
