//! What one job does, or what happens to it, does not reach the others.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};
use std::process::Command;
use std::time::Duration;
use std::{fs, ptr, slice};

use outboard::{Call, Collective, DataType, Fault, Op, RawBuffer, RawBuffers};
use outboard_proto::PROTOCOL;
use outboard_proto::control::{Address, AttachRequest};
use outboard_transport::link::{self, LinkConfig};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::Signal;
use zerocopy::IntoBytes;

use crate::harness::{Agent, Job, Memory, OUTBOARD, Operation, Rank, agents, eventually};
use crate::offload::floats;
use crate::operators::{monitored, scrape};
use crate::security::sums;

/// A new mapping, which is never unmapped.
fn untouched_pages(bytes: usize) -> *mut u8 {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks the address, so no existing memory is replaced.
    unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) }.unwrap().cast()
}

/// Makes every access to the untouched pages at `start` wait until the returned file is closed.
fn hold_pages_back(start: *mut u8, bytes: usize) -> File {
    const UFFDIO_API: u32 = 0xc018_aa3f;
    const UFFDIO_REGISTER: u32 = 0xc020_aa00;
    const API_VERSION: u64 = 0xaa;
    const WITH_THREAD_ID: u64 = 1 << 8;
    const MISSING_PAGES: u64 = 1;
    let (mut api, mut range) =
        ([API_VERSION, WITH_THREAD_ID, 0], [start as u64, bytes as u64, MISSING_PAGES, 0]);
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

/// Waits for an access to pages that are held back, and returns its page's address and its thread's id.
fn next_fault(faults: &mut File) -> (u64, u32) {
    let mut message = [0u64; 4];
    faults.read_exact(message.as_mut_bytes()).unwrap();
    (message[2], message[3] as u32)
}

/// Lets the accesses to some of the pages that are held back go on.
fn supply_zeros(faults: &File, address: u64, bytes: usize) {
    const UFFDIO_ZEROPAGE: u32 = 0xc020_aa04;
    let mut range = [address, bytes as u64, 0, 0];
    // SAFETY: the array has the layout of the request's structure.
    assert_eq!(unsafe { libc::ioctl(faults.as_raw_fd(), UFFDIO_ZEROPAGE as _, range.as_mut_ptr()) }, 0);
}

/// Posts an allreduce on memory that is paged in only when the test says so.
fn slow_to_page_in(rank: &Rank) {
    const BYTES: usize = 8 << 20;
    const HELD_BACK: usize = 6 << 20;
    let (_, team) = rank.join();
    let start = untouched_pages(BYTES);
    // SAFETY: the mapping is never unmapped, and the rank leaves it alone while the request runs.
    unsafe {
        let mut faults = hold_pages_back(start, HELD_BACK);
        start.add(HELD_BACK).write_bytes(3, BYTES - HELD_BACK);
        let buffers = RawBuffers::One(RawBuffer::plain(start, BYTES));
        let request = team.post_raw(Call::allreduce(Op::Sum), DataType::U8, buffers).unwrap();
        next_fault(&mut faults);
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
        assert!(agents[0].status().unwrap().success());
    }
}

#[test]
#[ignore = "needs root"]
fn a_rank_whose_every_chunk_blocks_briefly_gets_a_thread_of_its_own() {
    const CHUNK_BYTES: usize = 64 << 10;
    const HELD_BACK: usize = 12 * CHUNK_BYTES;
    /// The library itself reads the last byte.
    const BYTES: usize = HELD_BACK + CHUNK_BYTES;
    let agents = agents(1, &["--set", "chunk=64K"]);
    let job = Job::start(&agents, 1, &[], |rank| {
        let (_, team) = rank.join();
        let (start, mut output) = (untouched_pages(BYTES), vec![1u8; BYTES]);
        let mut faults = hold_pages_back(start, HELD_BACK);
        // SAFETY: both buffers outlive the request, and the rank leaves them alone while it runs.
        let request = unsafe {
            let (input, output) =
                (RawBuffer::plain(start, BYTES), RawBuffer::plain(output.as_mut_ptr(), BYTES));
            team.post_raw(Call::allreduce(Op::Sum), DataType::U8, RawBuffers::Two(input, output)).unwrap()
        };
        // Each wait is too short for the watchdog, which looks every 10 ms.
        for _ in (0..HELD_BACK).step_by(CHUNK_BYTES) {
            let (address, thread) = next_fault(&mut faults);
            rank.report(fs::read_to_string(format!("/proc/{thread}/comm")).unwrap().trim());
            std::thread::sleep(Duration::from_millis(2));
            supply_zeros(&faults, address, CHUNK_BYTES);
        }
        request.wait().unwrap();
        assert_eq!(output, [0; BYTES]);
    });
    let threads = [(); HELD_BACK / CHUNK_BYTES].map(|()| job.ranks[0].read_line());
    assert!(threads[2..].iter().all(|thread| thread == "ob-slow-client"), "{threads:?}");
    job.finish();
}

#[test]
#[ignore = "needs root"]
fn a_client_whose_memory_is_slow_when_it_attaches_holds_up_no_other_call() {
    /// Where an offer of the `shm` link has the address that the agent probes.
    const PROBE_ADDRESS: std::ops::Range<usize> = 24..32;
    let mut agents = agents(1, &[]);
    let page = untouched_pages(1 << 16);
    let mut faults = hold_pages_back(page, 1 << 16);
    let (mut offer, _dialing) = link::dial(&LinkConfig::Shm).unwrap();
    offer[PROBE_ADDRESS].copy_from_slice(&(page as u64).to_le_bytes());
    let request = AttachRequest { protocol: PROTOCOL, link: "shm".into(), offer, ..AttachRequest::default() };
    std::thread::scope(|scope| {
        let address = Address::from(agents[0].address.as_str());
        scope.spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async { address.connect().await.unwrap().attach(request).await.unwrap_err() });
        });
        next_fault(&mut faults);
        Job::start(&agents, 2, &[], sums).finish();
        agents[0].signal(Signal::INT);
    });
    eventually("the agent exits in spite of the blocked call", || agents[0].status().is_some());
    assert!(agents[0].status().unwrap().success());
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
    parks_idle_clients(&agents, &addresses[0], &[]);
}

/// `variables` are those of the ranks, and `metrics` is where the one agent serves its metrics.
pub fn parks_idle_clients(agents: &[Agent], metrics: &str, variables: &[(&str, &str)]) {
    let job = Job::start(agents, 3, variables, |rank| {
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
            let metrics = scrape(metrics);
            ["outboard_clients", "outboard_clients_polled"].map(|series| metrics[series]) == [3.0, 0.0]
        });
        job.proceed();
    }
    job.finish();
    agents[0].empties();
}
