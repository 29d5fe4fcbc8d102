//! What this machine can do with no protocol at all, for two ranks: one line of JSON for each limit.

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

/// A word to another core and one back.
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
    SIZES.into_iter().try_for_each(over_tcp)
}
