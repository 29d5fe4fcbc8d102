//! The agents' memory and files stay flat, however much they have done.

use outboard::{Collective, Context, Op};

use crate::harness::{Agent, Job, Memory, Operation, Rank, agents, eventually};
use crate::offload::floats;

/// A leak of one byte for each collective, or of 50 for each connect, is over this in the long run.
const SLACK_KIB: u64 = 256;
const IN_FLIGHT: usize = 50;

/// Mostly small allreduces, with every kind of memory and several schedules among them.
fn collectives(rank: &Rank) {
    let (context, team) = rank.join();
    let kinds = [Collective::Allreduce, Collective::Bcast, Collective::Alltoallv, Collective::Scan];
    let new = |index: usize| match index {
        ..4 => Operation::new(&context, &team, floats(kinds[index], 20_000), Memory::ALL[index % 3], 1),
        _ => Operation::new(&context, &team, floats(Collective::Allreduce, 8), Memory::Plain, index as u64),
    };
    let mut operations: Vec<_> = (0..IN_FLIGHT).map(new).collect();
    for _ in 0..rank.setting::<usize>("COUNT") / IN_FLIGHT {
        let requests: Vec<_> = operations.iter_mut().map(|operation| operation.post(&team)).collect();
        requests.into_iter().for_each(|request| request.wait().unwrap());
    }
    operations.iter_mut().for_each(Operation::verify);
    team.close().unwrap();
}

/// Every tenth context forms a team with the other ranks, and every other such team is dropped unclosed.
fn connects(rank: &Rank) {
    for round in 0..rank.setting::<usize>("COUNT") / rank.size {
        let context = Context::new().unwrap();
        if round % 10 == 0 {
            let team = context.team_from_env().unwrap();
            team.iallreduce(context.buffer::<f32>(2000).unwrap(), Op::Sum).unwrap().wait().unwrap();
            if round % 20 == 0 {
                team.close().unwrap();
            }
        }
    }
}

fn soak(warm_up: [usize; 2], counts: [usize; 2]) {
    // A small pool is soon touched all over, whatever the timing.
    let agents = agents(2, &["--set", "pool=1M", "--set", "chunk=8K", "--set", "spin=20us"]);
    let run = |counts: [usize; 2]| {
        for (count, body) in counts.into_iter().zip([collectives as fn(&Rank), connects]) {
            Job::start(&agents, 2, &[("COUNT", &count.to_string()), ("OUTBOARD_SPIN", "20us")], body)
                .finish();
        }
        agents.iter().for_each(Agent::empties);
        agents
            .iter()
            .map(|agent| (agent.memory_kib("RssAnon"), agent.files_and_mappings()))
            .collect::<Vec<_>>()
    };
    let (before, after) = (run(warm_up), run(counts));
    println!("KiB, files and mappings of each agent: {before:?} before, {after:?} after");
    for (agent, (before, after)) in agents.iter().zip(before.into_iter().zip(after)) {
        assert!(agent.figures().requests_done >= counts[0] as u64);
        assert!(after.0 <= before.0 + SLACK_KIB, "{} KiB, then {}", before.0, after.0);
        eventually("its files are closed", || {
            let (files, mappings) = agent.files_and_mappings();
            files <= before.1.0 && mappings == 0
        });
    }
}

#[test]
fn memory_and_files_stay_flat() {
    soak([6000, 40], [6000, 100]);
}

#[test]
#[ignore = "slow"]
fn slow_a_million_collectives_and_ten_thousand_connects_leave_nothing() {
    soak([50_000, 2000], [1_000_000, 10_000]);
}
