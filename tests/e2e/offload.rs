//! The host does nothing while a collective runs, and nobody does anything while none runs.

use std::thread::sleep;
use std::time::Duration;

use outboard::{Collective, DataType};
use outboard_proto::Signature;
use rustix::process::Signal;

use crate::harness::{Agent, Job, Memory, Operation, agents, cpu_time, eventually};

pub fn floats(collective: Collective, bytes: u64) -> Signature {
    let dtype = if collective.reduces() { DataType::F32 } else { DataType::U8 };
    Signature { dtype, ..Signature::new(collective, bytes) }
}

fn completes_while_the_ranks_are_stopped(bytes: u64) {
    let agents = agents(3, &[]);
    let stop = || agents.iter().for_each(|agent| agent.stop());
    sigstop_test(&agents, bytes, stop, || agents.iter().for_each(|agent| agent.signal(Signal::CONT)));
}

/// The agents are stopped while the ranks post, so that all their work is done while the ranks are.
pub fn sigstop_test(agents: &[Agent], bytes: u64, stop: impl Fn(), resume: impl Fn()) {
    let job = Job::start(agents, 4, &[("BYTES", &bytes.to_string())], |rank| {
        let (context, team) = rank.join();
        for collective in [Collective::Allreduce, Collective::Bcast] {
            for memory in [Memory::Library, Memory::Plain] {
                let signature = floats(collective, rank.setting("BYTES"));
                let mut operation = Operation::new(&context, &team, signature, memory, 1);
                rank.pause();
                let mut request = operation.post(&team);
                rank.pause();
                assert!(request.test().unwrap());
                operation.verify();
            }
        }
    });
    let done = || agents.iter().map(|agent| agent.figures().requests_done).sum::<u64>();
    for _ in 0..4 {
        job.arrive();
        let before = done();
        stop();
        job.proceed();
        job.arrive();
        job.ranks.iter().for_each(|rank| rank.stop());
        resume();
        eventually("the agents have completed it", || done() == before + 4);
        job.ranks.iter().for_each(|rank| rank.signal(Signal::CONT));
        job.proceed();
    }
    job.finish();
}

#[test]
fn eight_bytes_complete_while_the_ranks_are_stopped() {
    completes_while_the_ranks_are_stopped(8);
}

#[test]
fn one_mebibyte_completes_while_the_ranks_are_stopped() {
    completes_while_the_ranks_are_stopped(1 << 20);
}

#[test]
fn large_vectors_complete_while_the_ranks_are_stopped() {
    completes_while_the_ranks_are_stopped(64 << 20);
}

fn thread_count(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().count()
}

/// Rank 1 holds back its call, so rank 0's threads are counted while its request is certain to be open.
#[test]
fn a_rank_has_no_hidden_thread() {
    let agents = agents(2, &[]);
    let job = Job::start(&agents, 2, &[], |rank| {
        let (context, team) = rank.join();
        let mut operation =
            Operation::new(&context, &team, floats(Collective::Allreduce, 1 << 20), Memory::Library, 1);
        // A control call runs on a thread, which the kernel may list for a moment after it has been joined.
        eventually("the rank has one thread", || thread_count(std::process::id()) == 1);
        if rank.rank == 1 {
            rank.read_line();
            return operation.check(&team);
        }
        let mut request = operation.post(&team);
        assert_eq!(thread_count(std::process::id()), 1, "posting has started a thread");
        assert!(!request.test().unwrap());
        rank.report("waiting");
        request.wait().unwrap();
        operation.verify();
    });
    assert_eq!(job.ranks[0].read_line(), "waiting");
    // This is long enough for `wait` to stop spinning and sleep.
    for _ in 0..40 {
        assert_eq!(thread_count(job.ranks[0].pid()), 1, "testing or waiting has started a thread");
        sleep(Duration::from_millis(5));
    }
    job.ranks[1].write_line("go");
    job.finish();
}

#[test]
fn idle_agents_and_waiting_ranks_use_next_to_no_cpu() {
    let agents = agents(2, &[]);
    for mode in crate::harness::MODES {
        let job = Job::start(&agents, 3, &[("OUTBOARD_PROGRESS", mode)], |rank| {
            let (_, team) = rank.join();
            team.barrier().unwrap();
            rank.report("here");
            if rank.rank == 2 {
                rank.read_line();
            }
            team.barrier().unwrap();
            team.close().unwrap();
        });
        job.arrive();
        sleep(Duration::from_millis(200));
        let pids: Vec<u32> =
            agents.iter().map(|agent| agent.pid()).chain(job.ranks.iter().map(|r| r.pid())).collect();
        // A busy machine can charge a process for more in one second, but one that polls is over in all of them.
        let mut least = vec![Duration::MAX; pids.len()];
        let is_idle = (0..15).any(|_| {
            let before: Vec<Duration> = pids.iter().map(|&pid| cpu_time(pid)).collect();
            sleep(Duration::from_secs(1));
            for ((&pid, before), least) in pids.iter().zip(before).zip(&mut least) {
                *least = cpu_time(pid).saturating_sub(before).min(*least);
            }
            least.iter().all(|&used| used < Duration::from_millis(10))
        });
        assert!(
            is_idle,
            "{mode}: over 1% of a core; in a second, the agents and then the ranks used {least:?}"
        );
        job.ranks[2].write_line("go");
        job.finish();
    }
}

/// The agents' own memory after an allreduce of each size in turn.
fn own_memory_after(sizes: &str) -> Vec<u64> {
    // How much of the pool is touched depends on timing, so all of it is less than the growth that is allowed.
    let agents = agents(2, &["--set", "pool=1536K"]);
    let job = Job::start(&agents, 2, &[("SIZES", sizes)], |rank| {
        let (context, team) = rank.join();
        for size in rank.setting::<String>("SIZES").split(',') {
            let signature = floats(Collective::Allreduce, outboard_proto::parse_bytes(size).unwrap());
            Operation::new(&context, &team, signature, Memory::Library, 1).in_place().check(&team);
            rank.pause();
        }
    });
    let own = |agent: &Agent| agent.memory_kib("RssAnon");
    let measure = |_| {
        job.arrive();
        let most = agents.iter().map(own).max().unwrap();
        job.proceed();
        most
    };
    let figures = sizes.split(',').map(measure).collect();
    job.finish();
    figures
}

#[test]
fn a_large_vector_needs_no_more_of_the_agent_s_memory() {
    let figures = own_memory_after("64M,1G");
    assert!(figures[1] <= figures[0] + 2048, "{figures:?} KiB");
}
