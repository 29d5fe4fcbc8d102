//! Counts the work on the verbs path for 16 MiB: allocations, system calls, and bytes on the wire and in the pool.
//!
//! Two drivers, each with one rank, take turns on one thread under `strace`, so it never sleeps or yields. Their
//! clock stands still while they are counted, which leaves out what they do for each 100 µs and each heartbeat,
//! and keeps all that they do for each chunk. The fabric crosses a cable, and the host links do not. The staged cases
//! use the `rdma` link, and the direct ones the `shm` link.
#![allow(unsafe_code)]

#[path = "cable.rs"]
mod cable;
#[path = "../drivers.rs"]
mod drivers;

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeMap;
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, fs};

use outboard_driver::{Config, Driver};
use outboard_proto::{Algorithm, BufferRef, Collective, DataType, Descriptor, Head, INLINE_BYTES, Opcode};
use outboard_proto::{CompletionStatus, Signature};
use outboard_transport::allocator::{Contents, Region, Registrar};
use outboard_transport::fabric::FabricKind;
use outboard_transport::link::{HostEnd, LinkConfig};
use outboard_transport::verbs::RdmaConfig;
use rustix::time::ClockId;
use zerocopy::IntoBytes;

use self::cable::{Cable, device_count};

const BYTES: usize = 16 << 20;
/// Whether it takes the direct path, the collective, and the least that two agents can exchange for it.
const CASES: [(bool, Collective, usize); 6] = [
    (false, Collective::Allreduce, 2 * BYTES),
    (false, Collective::Bcast, BYTES),
    (true, Collective::Allreduce, 2 * BYTES),
    (true, Collective::Bcast, BYTES),
    (true, Collective::Allgather, BYTES),
    (true, Collective::Alltoall, BYTES),
];
/// Ethernet, IPv4, UDP, the transport header and the checksum.
const ROCE_HEADER_BYTES: u64 = 14 + 20 + 8 + 12 + 4;
/// Opening this shows in the trace where counting starts and stops.
const MARK: &str = "/no/such/mark";

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: the system's allocator does the work. Growing and zeroing go through `alloc` by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The nanoseconds at which the clock stands, or 0 while it runs.
static FROZEN: AtomicU64 = AtomicU64::new(0);

fn real_ns() -> u64 {
    let time = rustix::time::clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Takes the place of the C library's, which `Instant` calls.
#[unsafe(no_mangle)]
extern "C" fn clock_gettime(_: libc::clockid_t, time: &mut libc::timespec) -> libc::c_int {
    let ns = Some(FROZEN.load(Relaxed)).filter(|&ns| ns != 0).unwrap_or_else(real_ns);
    (time.tv_sec, time.tv_nsec) = ((ns / 1_000_000_000) as i64, (ns % 1_000_000_000) as i64);
    0
}

struct Node {
    driver: Driver,
    host: Arc<dyn HostEnd>,
    /// The input and the output.
    buffers: [Region; 2],
    team: u32,
    generation: u32,
}

/// A port with so long a timeout that a busy machine sends nothing twice.
fn port(device: &str) -> RdmaConfig {
    let mut port = RdmaConfig::default();
    (port.device, port.timeout_ms) = (Some(device.into()), 120_000.try_into().ok());
    port
}

fn nodes(cable: &Cable, is_direct: bool) -> [Node; 2] {
    let link = if is_direct { LinkConfig::Shm } else { LinkConfig::Rdma(port("rxe0")) };
    let drivers = cable.ends.each_ref().map(|end| {
        let mut config = Config::default();
        (config.pool_bytes, config.links, config.silence) = (Some(16 << 20), vec![link.clone()], None);
        (config.fabrics[0].name, config.fabrics[0].kind) = ("verbs".into(), FabricKind::Verbs(port(end)));
        config.direct = is_direct.then(Default::default);
        Driver::new(&config).unwrap()
    });
    let spec = drivers::spec(&drivers, vec![0, 1]);
    let mut ranks = 0..;
    drivers.map(|mut driver| {
        let rank = ranks.next().unwrap();
        let (host, team) = drivers::join(&mut driver, &link, &spec, rank).unwrap();
        let memory = Registrar::new(host.clone(), Arc::default());
        let buffers = [(); 2].map(|()| memory.allocate(BYTES, Contents::Zeros).unwrap());
        // SAFETY: the buffer is that long, and no request names it yet.
        unsafe { buffers[0].block.span().start().write_bytes(rank as u8 + 1, BYTES) };
        Node { driver, host, buffers, team, generation: 0 }
    })
}

fn has_blocks(collective: Collective) -> bool {
    matches!(collective, Collective::Allgather | Collective::Alltoall)
}

/// Returns the most that either agent has written into its pool.
fn run(nodes: &mut [Node; 2], collective: Collective) -> u64 {
    let signature = Signature {
        dtype: DataType::U8,
        algorithm: if collective == Collective::Alltoall { Algorithm::Direct } else { Algorithm::Ring },
        ..Signature::new(collective, if has_blocks(collective) { BYTES / 2 } else { BYTES } as u64)
    };
    let staged_bytes =
        |nodes: &[Node; 2]| nodes.each_ref().map(|node| node.driver.stats().payload.staged_bytes);
    let before = staged_bytes(nodes);
    for (rank, node) in (0..).zip(nodes.iter_mut()) {
        node.generation += 1;
        let (input, output) = signature.lengths(rank, 2).unwrap();
        let buffer = |side: usize, bytes| node.buffers[side].handle.name().slice(0, bytes);
        let body = [buffer(0, input), buffer(1, output), BufferRef::default()];
        let (opcode, team, generation) = (Opcode::Collective as u8, node.team, node.generation);
        let head = Head { opcode, team, generation, signature: signature.to_wire(), ..Head::default() };
        node.host.post(&Descriptor::new(head, body.as_bytes())).unwrap();
    }
    while !nodes.iter().all(|node| node.host.is_complete(0, node.generation)) {
        nodes.iter_mut().for_each(|node| _ = node.driver.progress());
    }
    for node in &*nodes {
        let mut body = [0; INLINE_BYTES];
        assert_eq!(
            node.host.completion(0, node.generation, &mut body),
            Some((CompletionStatus::Done, &[][..]))
        );
    }
    let after = staged_bytes(nodes);
    (after[0] - before[0]).max(after[1] - before[1])
}

/// Prints a line for each case: allocations, chunks, bytes, packets, retries and staged bytes.
fn count(cable: &Cable, is_direct: bool) {
    let mut nodes = nodes(cable, is_direct);
    let chunk_bytes = nodes[0].driver.handle().chunk_bytes() as usize;
    for (_, collective, least) in CASES.into_iter().filter(|case| case.0 == is_direct) {
        // The keys and the queue pairs are made while the first run is staged.
        (0..3).find(|_| run(&mut nodes, collective) == 0 || !is_direct);
        let output = nodes[1].buffers[1].block.span().start();
        // SAFETY: the buffer is that long, and no request is open.
        unsafe { output.write_bytes(0, BYTES) };
        let wire = || {
            let retries = cable.ends.iter().map(|end| device_count(end, "completer_retry_err")).sum();
            [cable.total("tx_bytes"), cable.total("tx_packets"), retries]
        };
        let before = wire();
        FROZEN.store(real_ns(), Relaxed);
        // What was due before the clock stopped is done now.
        for _ in 0..20 {
            nodes.iter_mut().for_each(|node| _ = node.driver.progress());
        }

        fs::File::open(MARK).ok();
        let allocated = ALLOCATIONS.load(Relaxed);
        let staged_bytes = run(&mut nodes, collective);
        let allocations = ALLOCATIONS.load(Relaxed) - allocated;
        fs::File::open(MARK).ok();

        FROZEN.store(0, Relaxed);
        let after = wire();
        let [bytes, packets, retries] = [0, 1, 2].map(|figure| after[figure] - before[figure]);
        let mut expected = vec![if collective.reduces() { 3 } else { 1 }; BYTES];
        expected[if has_blocks(collective) { BYTES / 2 } else { BYTES }..].fill(2);
        // SAFETY: as above.
        assert!(unsafe { std::slice::from_raw_parts(output, BYTES) } == expected, "{collective} is wrong");
        println!("{allocations} {} {bytes} {packets} {retries} {staged_bytes}", least / chunk_bytes);
    }
}

fn main() {
    if env::args().any(|argument| argument == "--traced") {
        let cable = Cable::new([9000; 2]);
        return [false, true].into_iter().for_each(|is_direct| count(&cable, is_direct));
    }
    let log = env::temp_dir().join(format!("outboard-counts-{}", process::id()));
    let mut strace = Command::new("strace");
    strace.args(["--decode-fds=path", "--string-limit=0", "--output"]).arg(&log);
    let output =
        strace.arg(env::current_exe().unwrap()).arg("--traced").stderr(Stdio::inherit()).output().unwrap();
    let (trace, figures) = (fs::read_to_string(&log).unwrap(), String::from_utf8(output.stdout).unwrap());
    fs::remove_file(log).unwrap();
    assert!(output.status.success());
    let calls: Vec<&str> = trace.lines().collect();
    let counted: Vec<_> = calls.split(|call| call.contains(MARK)).skip(1).step_by(2).collect();
    assert_eq!((counted.len(), figures.lines().count()), (CASES.len(), CASES.len()));

    let mut is_met = true;
    for (((is_direct, collective, least), calls), line) in CASES.into_iter().zip(counted).zip(figures.lines())
    {
        let figures: Vec<u64> = line.split(' ').map(|figure| figure.parse().unwrap()).collect();
        let [allocations, chunks, bytes, packets, retries, staged_bytes] = figures[..] else {
            panic!("{line}")
        };
        // Soft-RoCE's doorbell is a write to its device file. An adapter's is a store.
        let (mut doorbells, mut others) = (0, BTreeMap::<&str, u64>::new());
        for call in calls {
            match call.split('(').next().unwrap() {
                "write" if call.contains("/dev/infiniband/uverbs") => doorbells += 1,
                name => *others.entry(name).or_default() += 1,
            }
        }
        let excess = |bytes: u64| 100.0 * (bytes as f64 / least as f64 - 1.0);
        let path = if is_direct { "direct" } else { "staged" };
        println!("{collective} of 16 MiB, {path}, 2 agents, {chunks} chunks on the wire");
        println!("  into one pool  {staged_bytes} bytes");
        println!("  allocations    {allocations}");
        println!(
            "  system calls   {} {others:?}, and {doorbells} doorbells of Soft-RoCE",
            others.values().sum::<u64>()
        );
        println!("  wire bytes     {bytes} in {packets} frames, with {retries} retries");
        println!(
            "  over the least {:.2}%, or {:.2}% without RoCE's headers",
            excess(bytes),
            excess(bytes - packets * ROCE_HEADER_BYTES)
        );
        // A queue may still grow to a new high-water mark, which is not a cost of each chunk.
        is_met &= allocations < chunks / 8 && others.is_empty() && (0.0..=2.0).contains(&excess(bytes));
        is_met &= (staged_bytes == 0) == is_direct;
    }
    assert!(is_met, "a count is over its target");
}
