//! What this machine can do with no protocol at all, for two ranks: one line of JSON for each limit.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

const SIZES: [usize; 2] = [1 << 20, 16 << 20];
const PIECE_BYTES: usize = 256 << 10;

fn iterations(bytes: usize) -> usize {
    ((256 << 20) / bytes).min(2000)
}

/// Prints the median time of `once`, which does the thing `repeats` times.
fn measure(setting: &str, collective: &str, bytes: usize, repeats: u32, mut once: impl FnMut()) {
    let time = |_| {
        let started = Instant::now();
        once();
        started.elapsed() / repeats
    };
    let mut times: Vec<_> = (0..iterations(bytes)).map(time).collect();
    times.sort_unstable();
    let time_us = times[times.len() / 2].as_secs_f64() * 1e6;
    println!(r#"{{"setting":"{setting}","collective":"{collective}","bytes":{bytes},"time_us":{time_us}}}"#);
}

fn one_core(bytes: usize) {
    let [a, b, mut c, mut d] = [1f32, 2.0, 3.0, 4.0].map(|value| vec![value; bytes / 4]);
    measure("shm", "allreduce", bytes, 1, || {
        for ((a, b), (c, d)) in a.iter().zip(&b).zip(c.iter_mut().zip(&mut d)) {
            (*c, *d) = (a + b, a + b);
        }
        black_box((&mut c, &mut d));
    });
    measure("shm", "bcast", bytes, 1, || black_box(&mut c).copy_from_slice(&a));
}

/// Moves a piece between `here` and `there` as if `there` were in another process.
fn copy_across(here: &mut [f32], there: &mut [f32], fetches: bool) {
    let [here, there] = [here, there]
        .map(|piece| libc::iovec { iov_base: piece.as_mut_ptr().cast(), iov_len: size_of_val(piece) });
    let call = if fetches { libc::process_vm_readv } else { libc::process_vm_writev };
    // SAFETY: both pieces are borrowed, and equally long.
    let moved = unsafe { call(libc::getpid(), &here, 1, &there, 1, 0) };
    assert_eq!(moved, here.iov_len as isize, "a process may copy its own memory");
}

/// An allreduce of `malloc` memory by cross-process copies, with half of the vector on each of two cores.
fn across_processes(bytes: usize) {
    const PIECE: usize = PIECE_BYTES / 4;
    let mut halves = [(); 2].map(|()| {
        let vectors = [1f32, 2.0, 3.0, 4.0].map(|value| vec![value; bytes / 8]);
        (vectors, vec![0f32; 3 * PIECE])
    });
    let reduce = |([a, b, c, d], stage): &mut ([Vec<f32>; 4], Vec<f32>)| {
        // The data starts a few cache lines into the allocation, as the slots of the agent's pool do.
        let (sum, other) = stage[76..][..2 * PIECE].split_at_mut(PIECE);
        for at in (0..a.len()).step_by(PIECE) {
            copy_across(sum, &mut a[at..][..PIECE], true);
            copy_across(other, &mut b[at..][..PIECE], true);
            sum.iter_mut().zip(&*other).for_each(|(sum, other)| *sum += other);
            copy_across(sum, &mut c[at..][..PIECE], false);
            copy_across(sum, &mut d[at..][..PIECE], false);
        }
    };
    measure("malloc", "allreduce", bytes, 1, || {
        let [first, second] = &mut halves;
        thread::scope(|scope| {
            scope.spawn(|| reduce(first));
            reduce(second);
        });
    });
}

/// Writes all of `output` and reads all of `input`, at once and without sleeping.
fn exchange(mut stream: &TcpStream, mut output: &[u8], mut input: &mut [u8]) {
    let moved = |result: io::Result<usize>| match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        result => result.expect("loopback works"),
    };
    while !output.is_empty() || !input.is_empty() {
        if !output.is_empty() {
            output = &output[moved(stream.write(&output[..output.len().min(PIECE_BYTES)]))..];
        }
        if !input.is_empty() {
            let read = moved(stream.read(input));
            input = &mut input[read..];
        }
    }
}

fn over_tcp(bytes: usize) -> io::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (near, (far, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
    for stream in [&near, &far] {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
    }
    for (collective, back) in [("allreduce", bytes), ("bcast", 1)] {
        thread::scope(|scope| {
            scope.spawn(|| {
                let (output, mut input) = (vec![1; back], vec![1; bytes]);
                for _ in 0..iterations(bytes) {
                    // The last byte back says that all has arrived.
                    exchange(&far, &output[1..], &mut input);
                    exchange(&far, &output[..1], &mut []);
                }
            });
            let (output, mut input) = (vec![1; bytes], vec![1; back]);
            measure("tcp", collective, bytes, 1, || exchange(&near, &output, &mut input));
        });
    }
    Ok(())
}

/// Times the round trip of one word between two cores.
fn round_trip() {
    const REPEATS: u32 = 100;
    #[repr(align(128))]
    struct Line(AtomicU64);
    let [there, back] = [0, 0].map(|value| Line(AtomicU64::new(value)));
    let await_turn = |line: &Line, turn: u64| while line.0.load(Ordering::Acquire) != turn {};
    thread::scope(|scope| {
        scope.spawn(|| {
            for turn in 1..=iterations(8) as u64 * u64::from(REPEATS) {
                await_turn(&there, turn);
                back.0.store(turn, Ordering::Release);
            }
        });
        let mut turns = 1..;
        measure("latency", "allreduce", 8, REPEATS, || {
            for turn in turns.by_ref().take(REPEATS as usize) {
                there.0.store(turn, Ordering::Release);
                await_turn(&back, turn);
            }
        });
    });
}

fn main() -> io::Result<()> {
    round_trip();
    SIZES.into_iter().for_each(one_core);
    across_processes(SIZES[1]);
    SIZES.into_iter().try_for_each(over_tcp)
}
