//! `malloc` and its relatives. Their safety conditions are the C library's.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use outboard_transport::allocator::{Contents, is_in_segment};

use super::next::{Functions, functions};
use super::{allocate, capacity, resize};

/// Returns the heap's block, or else what the next allocator gives.
#[inline]
fn or_next(block: Option<NonNull<c_void>>, next: impl FnOnce(&Functions) -> *mut c_void) -> *mut c_void {
    block.map_or_else(|| functions().map_or(ptr::null_mut(), next), NonNull::as_ptr)
}

#[unsafe(no_mangle)]
extern "C" fn malloc(bytes: usize) -> *mut c_void {
    super::note_malloc();
    // SAFETY: any size is allowed.
    or_next(allocate(bytes, 1, Contents::Any), |next| unsafe { (next.malloc)(bytes) })
}

#[unsafe(no_mangle)]
extern "C" fn calloc(count: usize, size: usize) -> *mut c_void {
    let block = count.checked_mul(size).and_then(|bytes| allocate(bytes, 1, Contents::Zeros));
    // SAFETY: any size is allowed.
    or_next(block, |next| unsafe { (next.calloc)(count, size) })
}

#[unsafe(no_mangle)]
extern "C" fn aligned_alloc(alignment: usize, bytes: usize) -> *mut c_void {
    // SAFETY: any size and alignment are allowed.
    or_next(allocate(bytes, alignment, Contents::Any), |next| unsafe {
        (next.aligned_alloc)(alignment, bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn memalign(alignment: usize, bytes: usize) -> *mut c_void {
    // SAFETY: any size and alignment are allowed.
    or_next(allocate(bytes, alignment, Contents::Any), |next| unsafe { (next.memalign)(alignment, bytes) })
}

#[unsafe(no_mangle)]
extern "C" fn valloc(bytes: usize) -> *mut c_void {
    // SAFETY: any size is allowed.
    or_next(allocate(bytes, 1, Contents::Any), |next| unsafe { (next.valloc)(bytes) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(start: *mut *mut c_void, alignment: usize, bytes: usize) -> c_int {
    let is_valid = alignment >= size_of::<usize>();
    // SAFETY: the caller passes a place for the address.
    unsafe {
        match is_valid.then(|| allocate(bytes, alignment, Contents::Any)).flatten() {
            Some(block) => {
                start.write(block.as_ptr());
                0
            }
            None => functions().map_or(libc::ENOMEM, |next| (next.posix_memalign)(start, alignment, bytes)),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(start: *mut c_void) {
    // SAFETY: the caller's promise, and each allocator gets only its own memory.
    unsafe {
        if is_in_segment(start.cast()) {
            super::free(start);
        } else if let Some(next) = functions() {
            (next.free)(start);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_usable_size(start: *mut c_void) -> usize {
    if is_in_segment(start.cast()) {
        return capacity(start);
    }
    // SAFETY: the caller's promise.
    functions().map_or(0, |next| unsafe { (next.malloc_usable_size)(start) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(start: *mut c_void, bytes: usize) -> *mut c_void {
    let Some(next) = functions() else { return ptr::null_mut() };
    // SAFETY: the caller's promise, each allocator gets only its own memory, and a copy fits both blocks.
    unsafe {
        if !is_in_segment(start.cast()) {
            let Some(block) = allocate(bytes, 1, Contents::Any) else { return (next.realloc)(start, bytes) };
            if !start.is_null() {
                block.as_ptr().copy_from_nonoverlapping(start, bytes.min((next.malloc_usable_size)(start)));
                (next.free)(start);
            }
            return block.as_ptr();
        }
        let capacity = capacity(start);
        if let Some(block) = resize(start, capacity, bytes) {
            return block.as_ptr();
        }
        // As in the C library, a size of 0 frees the block.
        let moved = if bytes == 0 { ptr::null_mut() } else { (next.malloc)(bytes) };
        if !moved.is_null() {
            moved.copy_from_nonoverlapping(start, bytes.min(capacity));
        }
        if !moved.is_null() || bytes == 0 {
            super::free(start);
        }
        moved
    }
}
