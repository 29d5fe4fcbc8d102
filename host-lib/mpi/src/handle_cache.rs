//! A cache that finds a communicator's attribute from its handle in a few instructions. `MPI_Comm_get_attr` takes a
//! lock and a search.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::abi::{Comm, Handle};

const INDEX_BITS: u32 = 10;
/// No handle has this value.
const VACANT: usize = 0;

/// A direct-mapped table. A handle whose entry is taken is not cached, and nothing is evicted. So an entry changes only
/// when its own communicator is made or freed, and never during a call on that communicator.
pub struct HandleCache<T>([Entry<T>; 1 << INDEX_BITS]);

struct Entry<T> {
    handle: AtomicUsize,
    /// Set before the handle, and cleared after it.
    value: AtomicPtr<T>,
}

impl<T> HandleCache<T> {
    pub const fn new() -> Self {
        Self([const { Entry { handle: AtomicUsize::new(VACANT), value: AtomicPtr::new(null_mut()) } }; _])
    }

    #[inline(always)]
    fn entry(&self, comm: Comm) -> &Entry<T> {
        &self.0[comm.bits().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - INDEX_BITS)]
    }

    /// Caches `value` if the handle's entry is free. The value must be removed before MPI can reuse the handle.
    pub fn insert(&self, comm: Comm, value: *const T) {
        let entry = self.entry(comm);
        if entry.value.compare_exchange(null_mut(), value.cast_mut(), Acquire, Relaxed).is_ok() {
            entry.handle.store(comm.bits(), Release);
        }
    }

    pub fn remove(&self, comm: Comm, value: *const T) {
        let entry = self.entry(comm);
        if entry.value.load(Relaxed).cast_const() == value {
            entry.handle.store(VACANT, Relaxed);
            entry.value.store(null_mut(), Release);
        }
    }

    #[inline(always)]
    pub fn get(&self, comm: Comm) -> Option<*const T> {
        let entry = self.entry(comm);
        let is_here = comm.bits() != VACANT && entry.handle.load(Acquire) == comm.bits();
        is_here.then(|| entry.value.load(Relaxed).cast_const())
    }
}
