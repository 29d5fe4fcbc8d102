//! The library buffers that `MPI_Alloc_mem` has handed out.

use std::collections::BTreeMap;
use std::sync::Mutex;

use outboard::{Buffer, Context, RawBuffer};

use crate::lock;

/// A library buffer takes whole pages and several system calls, so smaller blocks come from MPI.
const SMALLEST_BYTES: usize = 4 << 10;
/// Blocks beyond this number come from MPI too, which leaves most of the agent's quota of regions for calls in flight.
const MOST_BUFFERS: usize = 1024;

/// The buffers, by their addresses. They stay valid after `MPI_Finalize`.
static BUFFERS: Mutex<BTreeMap<usize, Buffer<u8>>> = Mutex::new(BTreeMap::new());

/// Allocates a library buffer, or returns `None` if the block should come from MPI.
pub fn allocate(context: &Context, bytes: usize) -> Option<*mut u8> {
    if bytes < SMALLEST_BYTES || lock(&BUFFERS).len() >= MOST_BUFFERS {
        return None;
    }
    let buffer = context.buffer::<u8>(bytes).ok()?;
    let start = buffer.as_raw_ptr();
    lock(&BUFFERS).insert(start.addr(), buffer);
    Some(start)
}

/// Frees a block, or returns false if the layer did not allocate it.
pub fn free(start: *mut u8) -> bool {
    let buffer = lock(&BUFFERS).remove(&start.addr());
    buffer.is_some()
}

/// Describes a range as a part of one of these buffers. Returns `None` if it lies in none, or if it is small enough to
/// travel inline in the descriptor.
#[inline]
pub fn within(start: *const u8, bytes: usize) -> Option<RawBuffer> {
    if bytes <= outboard_proto::INLINE_BYTES {
        return None;
    }
    RawBuffer::within(lock(&BUFFERS).range(..=start.addr()).next_back()?.1, start, bytes)
}
