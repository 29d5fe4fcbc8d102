//! Sets of cores, as lists and in a form that can be sent to another process.

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};

/// The mask of `cores`. Core `n` is bit `n % 64` of word `n / 64`.
pub fn mask(cores: impl IntoIterator<Item = usize>) -> Vec<u64> {
    let mut words = Vec::new();
    for core in cores {
        words.resize(words.len().max(core / 64 + 1), 0);
        words[core / 64] |= 1 << (core % 64);
    }
    words
}

/// The cores on which `thread` may run, in ascending order. `None` stands for the calling thread.
pub fn of(thread: Option<Pid>) -> std::io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(thread)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
}

/// The [`mask`] of the cores on which the calling thread may run. It is empty if the kernel does not say.
pub fn allowed() -> Vec<u64> {
    mask(of(None).unwrap_or_default())
}
