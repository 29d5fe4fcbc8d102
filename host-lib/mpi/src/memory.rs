//! `MPI_Alloc_mem` and `MPI_Free_mem`, on the library's allocator. Blocks stay valid after `MPI_Finalize`.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Mutex;

use outboard_transport::Span;
use outboard_transport::allocator::{Allocator, Contents, is_in_segment};

use crate::{heap, lock};

/// A block takes whole pages, so smaller ones come from MPI.
const SMALLEST_BYTES: usize = 4 << 10;

/// The addresses that MPI's own `MPI_Alloc_mem` has returned, and has itself got from the heap.
static ALLOCATED_BY_MPI: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// Allocates a block, or returns `None` if it should come from MPI.
#[inline]
pub fn allocate(bytes: usize) -> Option<*mut u8> {
    if bytes < SMALLEST_BYTES {
        return None;
    }
    Allocator::global().allocate(bytes, 1, Contents::Any).ok().map(Span::start)
}

/// Notes that MPI has allocated `start`, and must therefore be the one to free it.
pub fn leave_to_mpi(start: *mut u8) {
    if is_in_segment(start) {
        lock(&ALLOCATED_BY_MPI).insert(start.addr());
    }
}

/// Frees a block, or returns false if the layer did not allocate it.
///
/// # Safety
/// `start` must come from `MPI_Alloc_mem`, and nothing may use its memory afterwards.
#[inline]
pub unsafe fn free(start: *mut u8) -> bool {
    if !is_in_segment(start) || (heap::is_on() && lock(&ALLOCATED_BY_MPI).remove(&start.addr())) {
        return false;
    }
    // SAFETY: the caller's promise.
    unsafe { Allocator::global().free(start) }
}

/// Whether the memory at `start` comes from [`allocate`] or from the heap, so that the agent can use it where it is.
#[inline]
pub fn is_library_memory(start: *const u8) -> bool {
    is_in_segment(start)
}
