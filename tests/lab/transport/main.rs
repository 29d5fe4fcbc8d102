//! The `rdma` link and the `verbs` fabric on a real device, with both ends in this process.
//!
//! `cargo xtask lab` runs them on Soft-RoCE. On a machine with an adapter, run
//! `cargo test -p outboard-transport --features verbs --test verbs`.
#![allow(unsafe_code)] // The tests stand in for the driver, which vouches for the pool.

mod fabric;
mod link;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use outboard_transport::Span;
use outboard_transport::verbs::RdmaConfig;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const TIMEOUT: Duration = Duration::from_secs(60);

fn config() -> RdmaConfig {
    RdmaConfig::from_env().unwrap()
}

/// Sleeps until one of `fds` is readable.
fn sleep_on(fds: &[BorrowedFd<'_>]) {
    let mut fds: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    assert_ne!(
        poll(&mut fds, Some(&Timespec::try_from(TIMEOUT).unwrap())),
        Ok(0),
        "nothing woke the sleeper"
    );
}

/// Fails the test when it is asked after `TIMEOUT`.
fn deadline() -> impl Fn() {
    let start = Instant::now();
    move || assert!(start.elapsed() < TIMEOUT, "timed out")
}

fn pattern(seed: usize, bytes: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| (at * 7 + seed) as u8).collect();
    period.repeat(bytes.div_ceil(period.len()))[..bytes].to_vec()
}

fn fill(span: Span, seed: usize) {
    // SAFETY: the tests pass mapped memory that no request is using.
    unsafe { span.start().copy_from(pattern(seed, span.len()).as_ptr(), span.len()) };
}

fn holds(span: Span, seed: usize) -> bool {
    // SAFETY: as in `fill`.
    unsafe { std::slice::from_raw_parts(span.start(), span.len()) == pattern(seed, span.len()) }
}
