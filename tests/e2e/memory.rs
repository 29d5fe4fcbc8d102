//! Plain memory: the cache, huge pages and bounce buffers. Most of these tests also run over `doca`, and the lab runs
//! their ranks over `rdma`.

use std::ffi::c_void;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs, ptr, slice, thread};

use outboard::{Blocks, Call, Collective, Context, DataType, Op, RawBuffer, RawBuffers, Request, Team};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use crate::harness::{Agent, Job, OUTBOARD, Rank, agents, run};

pub const CACHE: (&str, &str) = ("OUTBOARD_MEMORY_CACHE", "1");
/// A whole number of pages of any size, and too much for the rank to copy every time.
const BYTES: usize = 128 << 10;
const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A mapping of the test's own. It lasts until the rank exits.
#[derive(Clone, Copy)]
pub struct Pages {
    start: *mut c_void,
    bytes: usize,
}

impl Pages {
    pub fn new(bytes: usize) -> Self {
        // SAFETY: the kernel picks the address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, ACCESS, MapFlags::PRIVATE) };
        Self { start: start.unwrap(), bytes }
    }

    fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes);
        Self { start: self.start.wrapping_byte_add(offset), bytes }
    }

    fn fill(self, value: u8) {
        // SAFETY: the pages are mapped, and no request is using them.
        unsafe { self.start.write_bytes(value, self.bytes) }
    }

    fn holds(self, value: u8) -> bool {
        // SAFETY: as in `fill`.
        unsafe { slice::from_raw_parts(self.start.cast::<u8>(), self.bytes) == vec![value; self.bytes] }
    }

    fn raw(self) -> RawBuffer {
        RawBuffer::plain(self.start.cast(), self.bytes)
    }

    fn unmap(self) {
        // SAFETY: the pages are the test's own.
        unsafe { mm::munmap(self.start, self.bytes) }.unwrap();
    }
}

pub fn post(team: &Team, op: Op, input: Pages, output: Pages) -> Request<()> {
    // SAFETY: the tests leave the pages alone until the request is released.
    unsafe { team.post_raw(Call::allreduce(op), DataType::U8, RawBuffers::Two(input.raw(), output.raw())) }
        .unwrap()
}

/// Runs an allreduce of `value` on every rank, and returns whether its result is right.
pub fn sums(team: &Team, input: Pages, output: Pages, value: u8) -> bool {
    input.fill(value);
    post(team, Op::Sum, input, output).wait().unwrap();
    output.holds(value.wrapping_mul(team.size() as u8))
}

/// Switches invalidation off for `pages`, by taking them away from the library's userfaultfd.
fn hide_from_the_monitor(pages: Pages) {
    const UFFDIO_UNREGISTER: u32 = 0x8010_aa01;
    for file in fs::read_dir("/proc/self/fd").unwrap().flatten() {
        if fs::read_link(file.path()).is_ok_and(|target| target.ends_with("anon_inode:[userfaultfd]")) {
            let fd = file.file_name().to_str().unwrap().parse().unwrap();
            // SAFETY: the request reads a start and a length.
            unsafe { libc::ioctl(fd, UFFDIO_UNREGISTER as _, &[pages.start.addr(), pages.bytes]) };
        }
    }
}

/// Gives a buffer other pages, in one of the ways that a program can.
fn change(pages: &mut Pages, random: &mut fastrand::Rng) -> &'static str {
    let half = pages.part(random.usize(..2) * BYTES / 2, BYTES / 2);
    let way =
        random.choice(["munmap", "mmap", "dontneed", "move away", "move in", "fork", "nothing"]).unwrap();
    // SAFETY: the pages are this thread's own, and no request is using them. The child only exits.
    unsafe {
        match way {
            // The kernel often gives the addresses to another thread, while this one is still inside `munmap`.
            "munmap" => {
                pages.unmap();
                *pages = Pages::new(BYTES);
            }
            "mmap" => {
                _ = mm::mmap_anonymous(half.start, half.bytes, ACCESS, MapFlags::PRIVATE | MapFlags::FIXED)
                    .unwrap()
            }
            "dontneed" => mm::madvise(half.start, half.bytes, Advice::LinuxDontNeed).unwrap(),
            "move away" => {
                let (to, flags) = (Pages::new(half.bytes), MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP);
                mm::mremap_fixed(half.start, half.bytes, half.bytes, flags, to.start).unwrap();
                to.unmap();
            }
            "move in" => {
                let from = Pages::new(half.bytes);
                from.fill(0xee);
                mm::mremap_fixed(from.start, from.bytes, from.bytes, MremapFlags::MAYMOVE, half.start)
                    .unwrap();
            }
            // A write while the child shares the pages would give this process copies of them.
            "fork" => match libc::fork() {
                0 => {
                    libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                    libc::sleep(60);
                    libc::_exit(0)
                }
                child => {
                    pages.fill(0xdd);
                    libc::kill(child, libc::SIGKILL);
                    assert_eq!(libc::waitpid(child, ptr::null_mut(), 0), child);
                }
            },
            _ => {}
        }
    }
    way
}

/// One thread's part of [`changes_mappings`]. Returns the changes after which a result was wrong.
fn change_at_random(team: &Team, seed: u64, steps: u32, is_hidden: bool) -> Vec<&'static str> {
    let (mut random, mut buffers) = (fastrand::Rng::with_seed(seed), [(); 2].map(|()| Pages::new(BYTES)));
    let (mut wrong, mut value) = (Vec::new(), 0);
    for _ in 0..steps {
        let changed = &mut buffers[random.usize(..2)];
        if is_hidden {
            hide_from_the_monitor(*changed);
        }
        let way = change(changed, &mut random);
        let [input, output] = buffers.map(|pages| pages.part(BYTES / 2 - 9001, 20_002));
        for _ in 0..3 {
            value = value % 200 + 1;
            wrong.extend((!sums(team, input, output, value)).then_some(way));
        }
    }
    wrong
}

/// The heap shrinks under a buffer, and grows again. Only the main thread's allocations move the break.
fn shrink_the_heap(team: &Team) {
    let output = Pages::new(BYTES);
    // SAFETY: the break goes back only over what was added here.
    unsafe {
        let input = Pages { start: libc::sbrk(BYTES as isize), bytes: BYTES };
        for value in 1..=6 {
            assert!(sums(team, input, output, value), "the heap, call {value}");
            if value == 3 {
                assert_eq!(libc::sbrk(0), input.start.byte_add(BYTES));
                libc::sbrk(-(BYTES as isize));
                assert_eq!(libc::sbrk(BYTES as isize), input.start);
            }
        }
    }
}

/// A file loses its pages under a buffer, which raises no event.
fn truncate_a_file(team: &Team) {
    let file = fs::File::from(rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.set_len(BYTES as u64).unwrap();
    // SAFETY: the kernel picks the address.
    let start = unsafe { mm::mmap(ptr::null_mut(), BYTES, ACCESS, MapFlags::SHARED, &file, 0) }.unwrap();
    let output = Pages::new(BYTES);
    for value in 1..=4 {
        assert!(sums(team, Pages { start, bytes: BYTES }, output, value), "the file, call {value}");
        [0, BYTES as u64].into_iter().for_each(|bytes| file.set_len(bytes).unwrap());
    }
}

/// A lone rank whose threads change their buffers' mappings between collectives. It reports the changes after which a
/// result was wrong. `MEMORY_SEED` replays another series.
pub fn changes_mappings(rank: &Rank) {
    let (context, team) = rank.join();
    let (steps, is_hidden) = (rank.setting("STEPS"), env::var("HIDDEN").is_ok());
    let seed: u64 = env::var("MEMORY_SEED").map_or(1, |seed| seed.parse().unwrap());
    let others = [(); 2].map(|()| team.dup().unwrap());
    let wrong: Vec<&str> = thread::scope(|scope| {
        let start =
            |(index, team)| scope.spawn(move || change_at_random(team, seed * 3 + index, steps, is_hidden));
        let threads: Vec<_> = (0..).zip(others.iter().chain([&team])).map(start).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    if !is_hidden {
        thread::scope(|scope| _ = scope.spawn(|| [shrink_the_heap, truncate_a_file].map(|test| test(&team))));
        let report = context.memory_report().unwrap();
        assert!(
            context.link() == "shm" || (report.hits > u64::from(steps) && report.unwatchable > 0),
            "{report}"
        );
    }
    rank.report(format!("{wrong:?}"));
}

#[test]
fn a_collective_gets_the_new_contents_whatever_happened_to_the_mappings() {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 1, &[CACHE, ("STEPS", "40")], changes_mappings);
    assert_eq!(job.read_line(), ["[]"]);
    job.finish();
}

/// A length that no bounce buffer has.
#[cfg(any(feature = "verbs", feature = "doca"))]
pub const ODD_BYTES: usize = BYTES - 7;

/// A rank of two, over a link that registers memory.
#[cfg(any(feature = "verbs", feature = "doca"))]
pub fn keeps_registrations_within_bounds(rank: &Rank) {
    let context = Context::builder().cache_memory(true).build().unwrap();
    let team = context.team_from_env().unwrap();
    let report = || context.memory_report().unwrap();
    let (input, output) = (Pages::new(ODD_BYTES), Pages::new(ODD_BYTES));
    input.fill(1);
    // A key that allows writing could not be made for these pages.
    // SAFETY: the pages are the test's own.
    unsafe { mm::mprotect(input.start, ODD_BYTES, mm::MprotectFlags::READ) }.unwrap();
    for call in 1..=4 {
        post(&team, Op::Sum, input, output).wait().unwrap();
        // Small memory is copied when it is first seen.
        assert_eq!(report().registrations, if call == 1 { 0 } else { 2 });
    }
    assert!(output.holds(2));
    assert_eq!((report().hits, report().cached_bytes), (4, 2 * ODD_BYTES as u64));

    // An output's key is not used for an input. The limit has room for three buffers.
    let third = Pages::new(ODD_BYTES);
    (1..=2).for_each(|value| assert!(sums(&team, output, third, value)));
    assert_eq!((report().registrations, report().cached_bytes), (4, 3 * ODD_BYTES as u64));

    let mut request = post(&team, [Op::Sum, Op::Max][rank.rank], output, third);
    assert!(request.wait_timeout(std::time::Duration::MAX).is_err());
    crate::harness::eventually("the request is released", || request.is_released());
    rank.pause();
    drop(request);
    assert_eq!(report().cached_bytes, ODD_BYTES as u64);
}

pub const THREE_BUFFERS: (&str, &str) = ("OUTBOARD_MEMORY_CACHE_LIMIT", "400k");

/// A rank of two whose blocks have an unmapped gap between them.
pub fn exchanges_blocks_around_a_hole(rank: &Rank) {
    let (_context, team) = rank.join();
    let (counts, offsets) = ([BYTES; 2], [0, 2 * BYTES]);
    let [input, output] = [(); 2].map(|()| Pages::new(3 * BYTES));
    let blocks = |pages: Pages| offsets.map(|offset| pages.part(offset, BYTES));
    let call = Call::new(Collective::Alltoallv)
        .input_blocks(Blocks::at(&counts, &offsets))
        .output_blocks(Blocks::at(&counts, &offsets));
    [input, output].into_iter().for_each(|pages| pages.part(BYTES, BYTES).unmap());
    for round in [10, 20, 30] {
        (0..).zip(blocks(input)).for_each(|(to, block)| block.fill(round + 2 * rank.rank as u8 + to));
        // SAFETY: the blocks are mapped, and are left alone until the wait has returned.
        let request =
            unsafe { team.post_raw(call, DataType::U8, RawBuffers::Two(input.raw(), output.raw())) };
        request.unwrap().wait().unwrap();
        assert!(
            (0..).zip(blocks(output)).all(|(from, block)| block.holds(round + 2 * from + rank.rank as u8))
        );
    }
    team.close().unwrap();
}

#[test]
fn the_blocks_of_a_v_collective_may_have_unmapped_gaps() {
    Job::start(&agents(2, &[]), 2, &[CACHE], exchanges_blocks_around_a_hole).finish();
}

/// The figure in KiB that follows `field` in one of this process's files in `/proc`.
fn own_kib(file: &str, field: &str) -> usize {
    let text = fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    text.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_buffer_that_comes_back_gets_huge_pages_only_with_the_cache() {
    let agents = agents(1, &[]);
    for is_on in ["ON", "0"] {
        let job = Job::start(&agents, 1, &[("OUTBOARD_MEMORY_CACHE", is_on)], |rank| {
            // Under Yama, this lets the agent copy.
            // SAFETY: the call takes only numbers.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) };
            let ((context, team), huge_kib) = (rank.join(), || own_kib("smaps_rollup", "AnonHugePages:"));
            let [input, output] = [(); 2].map(|()| Pages::new(6 << 20));
            assert!(sums(&team, input, output, 1));
            let before = huge_kib();
            assert!(sums(&team, input, output, 2));
            let after = huge_kib();
            // The test's own try shows whether the kernel had huge pages to give.
            // SAFETY: the advice does not change the contents.
            unsafe { libc::madvise(input.start, input.bytes, libc::MADV_COLLAPSE) };
            match rank.setting::<String>(CACHE.0).as_str() {
                "0" => assert_eq!(context.memory_report().unwrap().huge_page_ranges, 0),
                _ => assert!(after > before || huge_kib() == after, "{before} KiB, and then {after}"),
            }
        });
        job.finish();
    }
}

#[test]
fn an_in_place_call_makes_one_copy_when_the_agent_cannot_reach_the_memory() {
    const LARGE_BYTES: usize = 32 << 20;
    Job::start(&agents(1, &["--set", "cross_process_copy=false"]), 2, &[], |rank| {
        let (context, team) = rank.join();
        let sum = team.iallreduce(vec![3u8; LARGE_BYTES], Op::Sum).unwrap().wait().unwrap();
        assert!(sum == vec![6; LARGE_BYTES]);
        assert!(own_kib("status", "RssShmem:") << 10 < LARGE_BYTES * 3 / 2);
        assert!(context.memory_report().unwrap().route.contains("cross_process_copy"));
    })
    .finish();
}

/// A process that may trace any other would never be refused.
fn without_tracing_rights(program: impl AsRef<std::ffi::OsStr>) -> Command {
    const CAP_SYS_PTRACE: libc::c_ulong = 19;
    let mut command = Command::new(program);
    // SAFETY: the closure makes one system call, which fails only for users who lack the capability anyway.
    unsafe { command.pre_exec(|| Ok(_ = libc::prctl(libc::PR_CAPBSET_DROP, CAP_SYS_PTRACE))) };
    command
}

#[test]
fn no_call_fails_when_cross_process_copy_stops_being_allowed() {
    let agent = Agent::start_with(without_tracing_rights(OUTBOARD), "a0", &[]);
    let body = |rank: &Rank| {
        // SAFETY: the call takes only numbers.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) };
        let (context, team) = rank.join();
        let route = || context.memory_report().unwrap().route;
        let (input, output) = (Pages::new(BYTES), Pages::new(BYTES));
        let mut registered = context.register(vec![1u8; BYTES]).unwrap();
        let mut persistent = team.persistent(Call::allreduce(Op::Sum), vec![1u8; BYTES]).unwrap();
        for round in 1..=4 {
            if round == 3 {
                assert!(route().contains("through the kernel"), "{}", route());
                // SAFETY: as above.
                unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
            }
            assert!(sums(&team, input, output, round));
            registered = team.iallreduce(registered, Op::Sum).unwrap().wait().unwrap();
            persistent.start().and_then(|()| persistent.wait()).unwrap();
            let expected = vec![1 << round; BYTES];
            assert!(*registered == expected && *persistent.elements().unwrap() == expected);
        }
        assert!(route().contains("copied by the rank") && route().contains("stopped"), "{}", route());
    };
    let command = |_| {
        let mut command = without_tracing_rights(env::current_exe().unwrap());
        command.env("OUTBOARD_AGENT", &agent.address);
        command
    };
    Job::start_with(2, body, command).finish();
}

#[test]
fn a_bad_setting_of_the_cache_is_named() {
    run(1, 1, |_| {
        for (name, remedy) in [(CACHE.0, "write 1 or 0"), (THREE_BUFFERS.0, "write a size")] {
            // SAFETY: the rank has one thread.
            unsafe { env::set_var(name, "lots") };
            let error = Context::new().unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(remedy), "{error}");
            // SAFETY: as above.
            unsafe { env::remove_var(name) };
        }
    });
}
