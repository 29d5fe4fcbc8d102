//! The direct path on real verbs: agents on host cores register their ranks' library memory.

use std::process::Command;

use outboard::{Call, DataType, RawBuffer, RawBuffers};

use super::cable::{Cable, device_count, sh};
use crate::direct::{
    Obstacle, check_guard_pattern, checks_every_collective, guards_its_buffer, is_all_direct, repeat_until,
};
use crate::harness::{Agent, Job, OUTBOARD, Rank, eventually};

/// An agent with the `shm` link, and with its fabric on `device`.
fn agent_on(device: &str, name: &str, settings: &[&str]) -> Agent {
    let mut command = Command::new(OUTBOARD);
    command.env("OUTBOARD_RDMA_DEVICE", device).env("OUTBOARD_RDMA_TIMEOUT_MS", "7000");
    let mut flags = vec!["--link", "shm", "--fabric", "verbs"];
    flags.extend(super::SETTINGS.iter().chain(settings).flat_map(|setting| ["--set", setting]));
    Agent::start_with(command, name, &flags)
}

fn agents_on(cable: &Cable, settings: [&str; 2]) -> [Agent; 2] {
    [0, 1].map(|end| agent_on(&cable.ends[end], &format!("a{end}"), &[settings[end]]))
}

fn job(agents: &[Agent], variable: (&str, &str), body: fn(&Rank)) -> Job {
    Job::start(agents, agents.len(), &[("OUTBOARD_LINK", "shm"), variable], body)
}

/// An adapter keeps the pages that it was given, so a stale key would move the bytes of a buffer that has been freed.
#[test]
#[ignore = "needs the lab"]
fn a_freed_buffer_is_unpinned_and_its_successor_gets_a_new_key() {
    const BYTES: usize = 6 << 20;
    let agents = ["a0", "a1"].map(|name| agent_on("rxe0", name, &[]));
    let job = job(&agents, ("PATHS", ""), |rank| {
        let (context, team) = rank.join();
        // The allocator keeps the first 4 MiB of the freed block, and starts the next one where it has given pages back.
        let addresses = [(1, 4 << 20), (2, 0)].map(|(value, offset)| {
            let mut block = context.buffer::<u8>(BYTES).unwrap();
            let (address, sent) = (block.as_raw_ptr().wrapping_add(offset), offset..offset + (1 << 16));
            let broadcast = || {
                block[sent.clone()].fill(if rank.rank == 0 { value } else { 0 });
                let part = RawBuffers::One(RawBuffer::within(&block, address, sent.len()).unwrap());
                // SAFETY: the block outlives the request.
                unsafe { team.post_raw(Call::bcast(0), DataType::U8, part) }.unwrap().wait().unwrap();
                assert!(block[sent.clone()].iter().all(|&byte| byte == value));
            };
            repeat_until(&team, broadcast, is_all_direct);
            rank.pause();
            drop(block);
            rank.pause();
            address
        });
        assert_eq!(addresses[0], addresses[1]);
        team.close().unwrap();
    });
    job.arrive();
    let pinned_kib = agents.each_ref().map(|agent| agent.memory_kib("VmPin"));
    job.proceed();
    job.arrive();
    for (agent, before) in agents.iter().zip(pinned_kib) {
        eventually("the agent unpins the buffer", || agent.memory_kib("VmPin") == before - 64);
    }
    for _ in 0..2 {
        job.proceed();
        job.arrive();
    }
    job.proceed();
    job.finish();
}

#[test]
#[ignore = "needs the lab"]
fn long_every_collective_is_right_when_one_packet_in_a_hundred_is_lost() {
    let cable = Cable::new([9000; 2]);
    cable.ends.iter().for_each(|end| sh(&format!("tc qdisc add dev {end} root netem loss 1% limit 100000")));
    for (second, paths) in [("direct=on", "dd"), ("direct=off", "ds")] {
        job(&agents_on(&cable, ["direct=on", second]), ("PATHS", paths), checks_every_collective).finish();
    }
    assert!(cable.ends.iter().map(|end| device_count(end, "completer_retry_err")).sum::<u64>() > 0);
}

#[test]
#[ignore = "needs the lab"]
fn long_nothing_is_written_to_a_buffer_that_has_been_handed_back() {
    for (ending, is_cut, expected) in [
        ("abort", false, "rank 0 aborted"),
        ("abort", true, "rank 0 aborted"),
        ("timeout", false, "timed out"),
        ("silence", false, "is unreachable"),
        ("silence", true, "is unreachable"),
    ] {
        let cable = Cable::new([9000; 2]);
        let agents =
            agents_on(&cable, [if ending == "silence" { "silence=5s" } else { "direct=on" }, "direct=on"]);
        // The interfaces stay up, so that the adapters go on retrying.
        let cut = |is_on: bool| {
            let change = |end| {
                if is_on {
                    format!("add dev {end} root netem loss 100%")
                } else {
                    format!("del dev {end} root")
                }
            };
            cable.ends.iter().for_each(|end| sh(&format!("tc qdisc {}", change(end))));
        };
        let obstacle = if is_cut { Obstacle::CutLink(&cut) } else { Obstacle::StoppedPeer };
        let error =
            check_guard_pattern(&agents, job(&agents, ("ENDING", ending), guards_its_buffer), obstacle);
        assert!(error.contains(expected), "{error}");
    }
}
