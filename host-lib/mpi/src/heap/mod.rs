//! The opt-in heap, which serves the program's large allocations from the library's allocator. See `docs/memory.md`.
//!
//! The layer always defines `malloc` and its relatives. They pass on whatever the heap does not serve, which is
//! everything while it is off. They run before `main` and inside the dynamic loader, so on that path they take no lock,
//! allocate nothing and use no thread-local variable.
#![allow(unsafe_code)]

mod exports;
mod next;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use outboard_proto::format_bytes;
use outboard_transport::Span;
use outboard_transport::allocator::{Allocator, Contents};

pub const VARIABLE: &str = "OUTBOARD_MPI_HEAP";

/// Smaller allocations are passed on. A block takes whole pages, and the allocator's own bookkeeping must never come
/// back to it.
const SMALLEST_BYTES: usize = 64 << 10;
/// A block that shrinks where it is gives back the pages that it no longer needs if they are at least this many bytes.
const SMALLEST_DISCARDED_BYTES: usize = 1 << 20;

/// Whether the program's `malloc` has reached the layer's. Another allocator may come first and leave only some of the
/// functions to the layer, and its `free` must never get a block of the heap.
static IS_REACHED: AtomicBool = AtomicBool::new(false);
static IS_ON: AtomicBool = AtomicBool::new(false);
/// What `MPI_Init` found, if the heap was asked for.
static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
static SERVED: AtomicU64 = AtomicU64::new(0);
/// The large allocations that were passed on, because the allocator failed.
static MISSED: AtomicU64 = AtomicU64::new(0);

#[inline]
pub fn is_on() -> bool {
    IS_ON.load(Acquire)
}

/// Switches the heap on, unless it cannot work here.
fn switch_on() -> Result<(), String> {
    if !next::is_c_library() {
        return Err("the program has an allocator of its own, such as jemalloc or tcmalloc".into());
    }
    Allocator::global().require_file().map_err(|error| error.to_string())?;
    IS_ON.store(true, Release);
    Ok(())
}

/// Reads the variable in the first `malloc`. `MPI_Init` reports a bad value, or the reason why the heap stays off.
#[inline]
fn note_malloc() {
    #[cold]
    fn first() {
        if next::functions().is_none() || IS_REACHED.swap(true, Relaxed) {
            return;
        }
        // This registers the allocator's fork handlers, which `MPI_Alloc_mem` needs too. The earlier that happens, the
        // fewer of other libraries' handlers run while the allocator is locked, or before a child has its copy.
        keeping_errno(Allocator::global);
        if crate::settings::switch(VARIABLE) == Ok(true) {
            let _ = keeping_errno(switch_on);
        }
    }
    if !IS_REACHED.load(Relaxed) {
        first();
    }
}

/// Makes sure, in `MPI_Init`, that the program's allocations reach the heap. The error says why they do not.
pub fn start() -> Result<(), String> {
    let check = || {
        next::allocate_as_the_program_does();
        if !IS_REACHED.load(Relaxed) {
            let remedy = "remove it from the program or from LD_PRELOAD";
            return Err(format!("another allocator comes before liboutboard_mpi.so; {remedy}"));
        }
        switch_on()
    };
    OUTCOME.get_or_init(check).clone()
}

/// The heap's line of the layer's report, if the heap was asked for.
pub fn report() -> Option<String> {
    let (served, missed) = (SERVED.load(Relaxed), MISSED.load(Relaxed));
    let smallest = format_bytes(SMALLEST_BYTES as u64);
    Some(match OUTCOME.get()? {
        Ok(()) => {
            format!("the heap served {served} of {} allocations of {smallest} or more", served + missed)
        }
        Err(cause) => format!("the heap is off, because {cause}"),
    })
}

fn count(block: std::io::Result<Span>) -> Option<NonNull<c_void>> {
    (if block.is_ok() { &SERVED } else { &MISSED }).fetch_add(1, Relaxed);
    NonNull::new(block.ok()?.start().cast())
}

/// Returns `None` if the allocation is to be passed on.
#[inline(always)]
fn allocate(bytes: usize, alignment: usize, contents: Contents) -> Option<NonNull<c_void>> {
    #[inline(never)]
    fn serve(bytes: usize, alignment: usize, contents: Contents) -> Option<NonNull<c_void>> {
        count(keeping_errno(|| Allocator::global().allocate(bytes, alignment, contents)))
    }
    if bytes < SMALLEST_BYTES || !is_on() || !alignment.is_power_of_two() {
        return None;
    }
    serve(bytes, alignment, contents)
}

/// `free` must not change `errno`, and programs expect the same of a `malloc` that succeeds.
fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the location is this thread's own.
    let errno = unsafe { *libc::__errno_location() };
    let result = work();
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
    result
}

/// Ends the program as the C library would.
#[cold]
fn abort_on_invalid(start: *mut c_void) -> ! {
    crate::print_message(format!(
        "the program passed {start:p} to the heap, but has freed it or never allocated it"
    ));
    std::process::abort()
}

/// The length of the block at `start`, which is the allocator's memory.
fn capacity(start: *mut c_void) -> usize {
    keeping_errno(|| Allocator::global().block_bytes(start.cast())).unwrap_or_else(|| abort_on_invalid(start))
}

/// # Safety
/// As for `free`, and `start` is the allocator's memory.
unsafe fn free(start: *mut c_void) {
    // SAFETY: the caller's promise.
    if !keeping_errno(|| unsafe { Allocator::global().free(start.cast()) }) {
        abort_on_invalid(start);
    }
}

/// Resizes a block within the heap. Returns `None`, and leaves the block alone, if it has to move out of the heap.
///
/// # Safety
/// As for `realloc`, and `start` is a block of `capacity` bytes.
unsafe fn resize(start: *mut c_void, capacity: usize, bytes: usize) -> Option<NonNull<c_void>> {
    if bytes < SMALLEST_BYTES {
        return None;
    }
    keeping_errno(|| {
        if (capacity / 2..=capacity).contains(&bytes) {
            if capacity - bytes >= SMALLEST_DISCARDED_BYTES {
                let unused = Span::new(start.wrapping_byte_add(bytes).cast(), capacity - bytes);
                // SAFETY: the caller owns the block, and has given these bytes up.
                unsafe { Allocator::global().discard(unused) };
            }
            return NonNull::new(start);
        }
        // A block grows by at least a quarter, so that growing in small steps takes linear time.
        let new_capacity = if bytes > capacity { bytes.max(capacity + capacity / 4) } else { bytes };
        // SAFETY: the caller's promise, and both blocks hold the bytes that are copied.
        count(unsafe { Allocator::global().relocate(start.cast(), bytes.min(capacity), new_capacity) })
    })
}
