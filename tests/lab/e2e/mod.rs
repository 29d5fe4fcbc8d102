//! Real agents and ranks over the `rdma` link and the `verbs` fabric. `cargo xtask lab` runs them, and leaves
//! those whose names start with `long_` to `--long`.

mod arm;
mod bench;
#[path = "../cable.rs"]
mod cable;
mod compare;
mod direct;
mod doctor;
mod faults;
mod limits;
mod memory;
mod network;
mod node_stage;

use std::process::Command;

use outboard::Collective;

use crate::harness::{Agent, Memory, OUTBOARD, Operation, Rank};
use crate::offload::floats;

/// An emulated machine is slow to pin memory, has no core to spare for polling, and can stall for seconds.
const SETTINGS: [&str; 3] = ["pool=4M", "spin=0us", "silence=1min"];

/// An agent that `command` starts, with RDMA on both sides unless `flags` name the fabrics.
#[track_caller]
fn agent_with(command: Command, name: &str, flags: &[&str]) -> Agent {
    let mut all = vec!["--link", "rdma"];
    all.extend(SETTINGS.iter().flat_map(|setting| ["--set", setting]));
    if !flags.contains(&"--fabric") {
        all.extend(["--fabric", "verbs"]);
    }
    Agent::start_with(command, name, &[&all, flags].concat())
}

#[track_caller]
fn agents(count: usize, flags: &[&str]) -> Vec<Agent> {
    (0..count).map(|index| agent_with(Command::new(OUTBOARD), &format!("a{index}"), flags)).collect()
}

/// A rank that checks an allreduce and a broadcast of each size in `SIZES`.
fn checks_sizes(rank: &Rank) {
    let (context, team) = rank.join();
    for size in rank.setting::<String>("SIZES").split(',') {
        let bytes = outboard_proto::parse_bytes(size).unwrap();
        for (collective, memory) in
            [(Collective::Allreduce, Memory::Library), (Collective::Bcast, Memory::Plain)]
        {
            Operation::new(&context, &team, floats(collective, bytes), memory, bytes).check(&team);
        }
    }
    team.close().unwrap();
}

/// A rank that says "here" after its first allreduce, goes on until one fails, and says why.
fn reduces_until_it_fails(rank: &Rank) {
    let (context, team) = rank.join();
    let signature = floats(Collective::Allreduce, 300_000);
    let mut operation = Operation::new(&context, &team, signature, Memory::Library, 1);
    operation.check(&team);
    rank.report("here");
    let error: outboard::Error = loop {
        match operation.try_post(&team).map(outboard::Request::wait) {
            Ok(Ok(())) => operation.verify(),
            Ok(Err(failed)) => break failed.into(),
            Err(error) => break error,
        }
    };
    rank.report(error);
    // Leaving now could give the others a second fault to report.
    rank.read_line();
}
