//! Memory for the copy of an operand.
//!
//! Over `shm` the agent reaches a rank's own memory only through the kernel, at a fraction of the speed at which the
//! rank can copy it. So copies of middling size are library buffers, and plain memory of that size is copied too.
//! None of this has to agree between ranks.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Mutex;

use outboard::{Buffer, Context, RawBuffer};

use crate::{layer, lock, memory};

/// The library copies smaller operands itself. Larger ones stay where they are, and cost the rank neither time nor
/// memory.
const COPIED_BYTES: Range<usize> = (16 << 10) + 1..8 << 20;
/// The most that waits for reuse.
const IDLE_BYTES: usize = 64 << 20;
const IDLE_BUFFERS: usize = 64;
const PAGE_BYTES: usize = 4 << 10;
/// Enough for any element.
const ALIGNMENT: usize = 16;

/// The newest last. Each is a page longer than a power of two.
static IDLE: Mutex<Vec<Buffer<u8>>> = Mutex::new(Vec::new());

/// The agent must be done with it when it is dropped.
pub struct Spare {
    buffer: Option<Buffer<u8>>,
    /// Otherwise the capacity of this.
    heap: Vec<u8>,
}

/// The context, if that many bytes are best in one of its buffers.
#[inline]
fn context_for(bytes: usize) -> Option<&'static Context> {
    let context = &layer::running()?.teams.as_ref()?.context;
    (COPIED_BYTES.contains(&bytes) && context.link() == "shm").then_some(context)
}

/// Whether the caller's memory should be copied although the agent could use it where it is.
#[inline]
pub fn is_better_copied(start: *mut u8, bytes: usize) -> bool {
    // Registering is free over `shm`, and refuses a GPU's memory, which a copy would crash on.
    // SAFETY: the registration ends at once, and nothing uses it.
    let is_on_host = |context: &Context| unsafe { context.register_raw(start, bytes) }.is_ok();
    context_for(bytes).is_some_and(|context| memory::within(start, bytes).is_none() && is_on_host(context))
}

/// Frees the idle buffers.
pub fn close() {
    lock(&IDLE).clear();
}

impl Spare {
    pub fn new(bytes: usize) -> Result<Self, String> {
        let buffer = context_for(bytes).and_then(|context| {
            let (mut idle, length) = (lock(&IDLE), bytes.next_power_of_two() + PAGE_BYTES);
            let kept = idle.iter().rposition(|buffer| buffer.len() == length).map(|index| idle.remove(index));
            drop(idle);
            kept.or_else(|| context.buffer(length).ok())
        });
        let mut heap = Vec::new();
        heap.try_reserve_exact(if buffer.is_some() { 0 } else { bytes })
            .map_err(|_| format!("there is no memory for a packed copy of {bytes} bytes"))?;
        Ok(Self { buffer, heap })
    }

    /// Where to put the copy of `original`. In a library buffer that is half a page out of step with it: on AMD's cores
    /// `memcpy` takes several times as long to a place just ahead within the page, as `malloc`'s is of a page's start.
    pub fn start_for(&mut self, original: *const u8) -> *mut u8 {
        let offset = original.addr().wrapping_add(PAGE_BYTES / 2) % PAGE_BYTES / ALIGNMENT * ALIGNMENT;
        self.buffer.as_ref().map_or(self.heap.as_mut_ptr(), |buffer| buffer.as_raw_ptr().wrapping_add(offset))
    }

    /// Names a part of it, if it is a library buffer.
    pub fn name(&self, start: *const u8, bytes: usize) -> Option<RawBuffer> {
        RawBuffer::within(self.buffer.as_ref()?, start, bytes)
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take().filter(|_| layer::running().is_some()) {
            let mut idle = lock(&IDLE);
            idle.push(buffer);
            while idle.len() > IDLE_BUFFERS
                || idle.iter().map(|buffer| buffer.len()).sum::<usize>() > IDLE_BYTES
            {
                idle.remove(0);
            }
        }
    }
}
