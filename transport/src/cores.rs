//! Sets of cores, in a form that can be sent to another process.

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

/// The [`mask`] of the cores on which the calling thread may run. It is empty if the kernel does not say.
pub fn allowed() -> Vec<u64> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    mask((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)))
}
