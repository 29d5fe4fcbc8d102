//! Memory for the packed copy of an operand.
//!
//! Over the `shm` link the agent reaches a rank's own memory only through the kernel, which is several times slower than
//! a copy made by the rank. So a pack buffer of medium size is a library buffer, which the agent has mapped,
//! and even a contiguous operand of that size may be copied into one. Ranks do not have to agree on any of this.
#![allow(unsafe_code)]

use std::ops::Range;

use outboard::{Buffer, Context, RawBuffer};

use crate::{layer, memory};

/// The sizes that go through a library buffer. The library copies smaller operands itself. Larger ones stay where they
/// are, and so cost the rank neither time nor memory.
const COPIED_BYTES: Range<usize> = (16 << 10) + 1..8 << 20;
const PAGE_BYTES: usize = 4 << 10;
/// An alignment that suits every element type.
const ALIGNMENT: usize = 16;

/// The memory of one packed operand. The agent must have finished with it when it is dropped.
pub enum PackBuffer {
    /// It is a page longer than the operand, so that the copy can start anywhere in the first page.
    Library(Buffer<u8>),
    /// The memory is the vector's spare capacity.
    Heap(Vec<u8>),
}

/// Returns the context if a copy of `bytes` should be in one of its library buffers.
#[inline]
fn context_for(bytes: usize) -> Option<&'static Context> {
    let context = &layer::running()?.teams.as_ref()?.context;
    (COPIED_BYTES.contains(&bytes) && context.link() == "shm").then_some(context)
}

/// Whether the caller's memory should be copied although the agent could use it where it is.
#[inline]
pub fn is_better_copied(start: *mut u8, bytes: usize) -> bool {
    // Registering costs nothing over `shm`, and it refuses GPU memory, on which a copy would crash.
    // SAFETY: the registration ends at once, and nothing uses it.
    let is_on_host = |context: &Context| unsafe { context.register_raw(start, bytes) }.is_ok();
    context_for(bytes).is_some_and(|context| !memory::is_library_memory(start) && is_on_host(context))
}

impl PackBuffer {
    pub fn new(bytes: usize) -> Result<Self, String> {
        if let Some(buffer) =
            context_for(bytes).and_then(|context| context.unzeroed_buffer(bytes + PAGE_BYTES).ok())
        {
            return Ok(Self::Library(buffer));
        }
        let mut heap = Vec::new();
        heap.try_reserve_exact(bytes)
            .map_err(|_| format!("there is no memory for a packed copy of {bytes} bytes"))?;
        Ok(Self::Heap(heap))
    }

    /// Returns the address at which the copy of `original` should start.
    ///
    /// In a library buffer, the copy's offset within its page differs from the original's by half a page. On AMD cores
    /// `memcpy` takes several times as long when the destination's offset is slightly greater than the source's, and that
    /// would be the case between a page-aligned buffer and a large block from `malloc`.
    pub fn start_for(&mut self, original: *const u8) -> *mut u8 {
        let offset = original.addr().wrapping_add(PAGE_BYTES / 2) % PAGE_BYTES / ALIGNMENT * ALIGNMENT;
        match self {
            Self::Library(buffer) => buffer.as_raw_ptr().wrapping_add(offset),
            Self::Heap(heap) => heap.as_mut_ptr(),
        }
    }

    /// Describes a part of the memory to the library, if it is a library buffer.
    pub fn raw_buffer(&self, start: *const u8, bytes: usize) -> Option<RawBuffer> {
        let Self::Library(buffer) = self else { return None };
        RawBuffer::within(buffer, start, bytes)
    }
}
