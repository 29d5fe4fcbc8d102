//! What one job does, or what happens to it, does not reach the others.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};
use std::process::Command;
use std::{fs, ptr, slice};

use outboard::{Call, Collective, DataType, Fault, Op, RawBuffer, RawBuffers};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::Signal;

use crate::harness::{Agent, Job, Memory, OUTBOARD, Operation, Rank, agents, eventually};
use crate::offload::floats;
use crate::operators::{monitored, scrape};

/// Makes every access to the untouched pages at `start` wait until the returned file is closed.
fn hold_pages_back(start: *mut u8, bytes: usize) -> File {
    const UFFDIO_API: u32 = 0xc018_aa3f;
    const UFFDIO_REGISTER: u32 = 0xc020_aa00;
    const API_VERSION: u64 = 0xaa;
    const MISSING_PAGES: u64 = 1;
    let (mut api, mut range) = ([API_VERSION, 0, 0], [start as u64, bytes as u64, MISSING_PAGES, 0]);
    // SAFETY: the descriptor is new, and each array has the layout of its request's structure.
    unsafe {
        let fd = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC);
        assert!(fd >= 0, "userfaultfd: {}", std::io::Error::last_os_error());
        let faults = File::from_raw_fd(fd as i32);
        assert_eq!(libc::ioctl(faults.as_raw_fd(), UFFDIO_API as _, api.as_mut_ptr()), 0);
        assert_eq!(libc::ioctl(faults.as_raw_fd(), UFFDIO_REGISTER as _, range.as_mut_ptr()), 0);
        faults
    }
}

/// Posts an allreduce on memory that is paged in only when the test says so.
fn slow_to_page_in(rank: &Rank) {
    const BYTES: usize = 8 << 20;
    const HELD_BACK: usize = 6 << 20;
    let (_, team) = rank.join();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new and is never unmapped, and the rank leaves it alone while the request runs.
    unsafe {
        let start: *mut u8 =
            rustix::mm::mmap_anonymous(ptr::null_mut(), BYTES, access, MapFlags::PRIVATE).unwrap().cast();
        let mut faults = hold_pages_back(start, HELD_BACK);
        start.add(HELD_BACK).write_bytes(3, BYTES - HELD_BACK);
        let buffers = RawBuffers::One(RawBuffer::plain(start, BYTES));
        let request = team.post_raw(Call::allreduce(Op::Sum), DataType::U8, buffers).unwrap();
        faults.read_exact(&mut [0; 32]).unwrap();
        rank.pause();
        drop(faults);
        request.wait().unwrap();
        let (zeros, sums) = slice::from_raw_parts(start, BYTES).split_at(HELD_BACK);
        assert!(zeros == vec![0; HELD_BACK] && sums == vec![6; BYTES - HELD_BACK]);
    }
    team.close().unwrap();
}

fn every_kind_of_memory(rank: &Rank) {
    let (context, team) = rank.join();
    for memory in Memory::ALL {
        Operation::new(&context, &team, floats(Collective::Allreduce, 1 << 20), memory, 1).check(&team);
    }
    team.close().unwrap();
}

fn threads_called(agent: &Agent, name: &str) -> usize {
    let threads = fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap().flatten();
    threads
        .filter(|thread| fs::read_to_string(thread.path().join("comm")).is_ok_and(|own| own.trim() == name))
        .count()
}

#[test]
#[ignore = "needs root"]
fn only_the_job_whose_memory_is_slow_to_page_in_waits() {
    for workers in ["workers=0", "workers=1"] {
        let mut agents = agents(2, &["--set", workers]);
        let slow = Job::start(&agents, 2, &[], slow_to_page_in);
        slow.arrive();
        Job::start(&agents, 4, &[], every_kind_of_memory).finish();
        slow.proceed();
        slow.finish();
        agents.iter().for_each(Agent::empties);
        eventually("the extra threads end", || {
            agents.iter().all(|agent| {
                ["ob-progress", "ob-slow-client"].map(|name| threads_called(agent, name)) == [1, 0]
            })
        });

        let stuck = Job::start(&agents, 2, &[], slow_to_page_in);
        stuck.arrive();
        agents[0].signal(Signal::INT);
        eventually("an agent exits in spite of a blocked copy", || agents[0].status().is_some());
    }
}

#[test]
#[ignore = "needs root"]
fn a_rank_s_death_is_reported_though_its_child_lives_and_the_agent_cannot_see_it() {
    let mut command = Command::new("unshare");
    command.args(["--pid", "--fork", "--kill-child", OUTBOARD]);
    let agents = [Agent::start_with(command, "a0", &[])];
    let job = Job::start(&agents, 2, &[], |rank| {
        let (_, team) = rank.join();
        // SAFETY: the child only waits for the test to close its input.
        if rank.rank == 1 && unsafe { libc::fork() } == 0 {
            // SAFETY: as above.
            unsafe { libc::_exit(libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, -1)) }
        }
        rank.pause();
        assert_eq!(team.barrier(), Err(Fault::RankDied { rank: 1 }.into()));
        rank.report("told");
    });
    job.arrive();
    job.ranks[1].signal(Signal::KILL);
    job.ranks[0].write_line("go");
    assert_eq!(job.ranks[0].read_line(), "told");
    agents[0].empties();
}

#[test]
fn idle_clients_are_not_polled_and_are_served_again_at_their_next_post() {
    // The agent never sleeps, so only its busy loop can notice the posts.
    let (agents, addresses) = monitored(1, &["--set", "spin=1h"]);
    let job = Job::start(&agents, 3, &[], |rank| {
        let (_, team) = rank.join();
        for _ in 0..2 {
            rank.pause();
            let mut one = [1];
            team.allreduce(&mut one, Op::Sum).unwrap();
            assert_eq!(one, [3]);
        }
        drop(team);
    });
    for _ in 0..2 {
        job.arrive();
        eventually("no client is polled", || {
            let metrics = scrape(&addresses[0]);
            ["outboard_clients", "outboard_clients_polled"].map(|series| metrics[series]) == [3.0, 0.0]
        });
        job.proceed();
    }
    job.finish();
    agents[0].empties();
}
