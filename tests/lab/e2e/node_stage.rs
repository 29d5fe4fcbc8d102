//! What crosses the host link of a node with eight ranks, by the counters of the link's own interfaces.

use std::env;
use std::process::Command;

use outboard::Collective::{self, *};

use super::cable::Cable;
use super::network::agent_on;
use crate::harness::{Job, Memory, Operation, Rank};
use crate::offload::floats;

/// The ranks of the node whose link is counted. One more rank is on another node, and is the root of the broadcast.
const CROWD: u64 = 8;
const VECTOR: u64 = 9 * BLOCK;
const BLOCK: u64 = 64 << 10;

/// Each collective, its size, and the distinct bytes that leave and enter the crowded node.
const CASES: [(Collective, u64, u64); 4] = [
    (Allreduce, VECTOR, 2 * VECTOR),
    (Bcast, VECTOR, VECTOR),
    (ReduceScatter, BLOCK, VECTOR + CROWD * BLOCK),
    (Allgather, BLOCK, CROWD * BLOCK + VECTOR),
];

fn runs_each_case(rank: &Rank) {
    let (context, team) = rank.join();
    for (collective, bytes, _) in CASES {
        let mut operation = Operation::new(&context, &team, floats(collective, bytes), Memory::Plain, 1);
        rank.pause();
        operation.check(&team);
    }
    rank.pause();
    team.close().unwrap();
}

#[test]
#[ignore = "needs the lab"]
fn long_eight_ranks_of_a_node_send_each_distinct_byte_over_the_link_once() {
    let cable = Cable::new([9000; 2]);
    let crowded = agent_on(&cable.ends[0], "a0", &["--fabric", "tcp"]);
    let other = agent_on("rxe0", "a1", &["--fabric", "tcp"]);
    let job = Job::start_with(CROWD as usize + 1, runs_each_case, |rank| {
        let (agent, device) = if rank == 0 { (&other, "rxe0") } else { (&crowded, &*cable.ends[1]) };
        let mut command = Command::new(env::current_exe().unwrap());
        command.env("OUTBOARD_AGENT", &agent.address).env("OUTBOARD_RDMA_DEVICE", device);
        command.env("OUTBOARD_COMBINE", "host").env("OUTBOARD_SPIN", "0us").env("OUTBOARD_FABRIC", "tcp");
        command
    });
    job.arrive();
    for (collective, _, distinct) in CASES {
        let before = cable.total("tx_bytes");
        job.proceed();
        job.arrive();
        let ratio = (cable.total("tx_bytes") - before) as f64 / distinct as f64;
        println!("{collective}: {ratio:.3} times the distinct bytes");
        assert!((1.0..=1.2).contains(&ratio), "{collective}: {ratio}");
    }
    job.proceed();
    job.finish();
}
