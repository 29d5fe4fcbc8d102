//! The memory that the engine can name: the pool, and the buffers of the open requests.
//!
//! This module turns the engine's places into checked address ranges. Its child [`access`] is the only code that
//! reads or writes through them.

mod access;
#[cfg(test)]
mod tests;

use std::cell::UnsafeCell;
use std::sync::Arc;

use outboard_engine::{Place, RequestId, Side, Space, TeamKey};
use outboard_proto::{Access, Head, INLINE_BYTES};
use outboard_transport::{KeyedRange, Mapping, MemoryHandle, Span};

pub(crate) use self::access::{CopyPlan, DeviceCopy, QueuedJob};

/// A descriptor that has been taken from a client and has not been completed.
#[derive(Default)]
pub(crate) struct OpenRequest {
    /// The key of its client.
    pub client: usize,
    pub head: Head,
    /// Its team, if it is a collective with buffers.
    pub team: Option<TeamKey>,
    /// Whether its team has other nodes.
    pub uses_fabric: bool,
    /// Whether its output is written with non-temporal stores.
    pub is_non_temporal: bool,
    /// Indexed by `Side`, and `None` for an empty or an inline buffer. A handle keeps its memory mapped.
    pub buffers: [Option<MemoryHandle>; 3],
    /// The length of the output, if the request is inline.
    pub inline_output_bytes: Option<usize>,
    inline: Box<InlineBuffers>,
}

/// The input and the output of a request whose data travels in its descriptor and its completion.
///
/// They are too small for a worker or a put, so only the progress thread touches them, and no pointer to them outlives
/// one call of `Effects`.
struct InlineBuffers([UnsafeCell<[u8; INLINE_BYTES]>; 2]);

impl Default for InlineBuffers {
    fn default() -> Self {
        Self([const { UnsafeCell::new([0; INLINE_BYTES]) }; 2])
    }
}

impl OpenRequest {
    pub fn inline_mut(&mut self, side: Side) -> &mut [u8; INLINE_BYTES] {
        self.inline.0[side as usize].get_mut()
    }
}

/// Where the bytes of a place are.
enum ResolvedPlace<'a> {
    /// They are mapped in this process.
    Local(Span),
    /// They are at `offset` in a client's memory, which the kernel or the client's link copies to and from.
    Remote { client: usize, handle: &'a MemoryHandle, offset: u64 },
}

/// The slots start this far into the pool's mapping. From the start of a page, the kernel's copies to the memory of `malloc`
/// would be [very slow](outboard_kernels::copy).
pub(crate) const POOL_PADDING: usize = 2048;

/// The pool and the open requests. While it is borrowed, no request can be closed, so all its memory stays mapped.
pub(crate) struct DriverMemory {
    pool: Arc<Mapping>,
    /// The part of the pool after its padding.
    slots: Span,
    /// Indexed by the request id. A closed entry is kept, so that its inline buffers are allocated only once.
    requests: Vec<OpenRequest>,
    free_ids: Vec<RequestId>,
}

impl DriverMemory {
    pub fn new(pool: Arc<Mapping>) -> Self {
        let slots =
            pool.span().get(POOL_PADDING, pool.span().len() - POOL_PADDING).expect("it has its padding");
        Self { pool, slots, requests: Vec::new(), free_ids: Vec::new() }
    }

    pub fn pool(&self) -> &Arc<Mapping> {
        &self.pool
    }

    /// Opens a request with no buffers, and returns it with its id.
    #[inline]
    pub fn open(&mut self) -> (RequestId, &mut OpenRequest) {
        let id = self.free_ids.pop().unwrap_or_else(|| {
            self.requests.push(OpenRequest::default());
            RequestId(self.requests.len() as u32 - 1)
        });
        (id, self.request(id))
    }

    #[inline]
    pub fn request(&mut self, id: RequestId) -> &mut OpenRequest {
        &mut self.requests[id.index()]
    }

    /// The client whose memory `place` is in, unless that is mapped in this process.
    #[inline]
    pub fn remote_client(&self, place: Place) -> Option<usize> {
        let Space::Host(id, _) = place.space else { return None };
        let is_remote = !matches!(self.resolve(place, 0), ResolvedPlace::Local(_));
        is_remote.then(|| self.requests[id.index()].client)
    }

    /// Closes a request, which may unmap its buffers.
    #[inline]
    pub fn close(&mut self, id: RequestId) {
        let request = self.request(id);
        (request.buffers, request.inline_output_bytes) = (Default::default(), None);
        (request.uses_fabric, request.is_non_temporal) = (false, false);
        self.free_ids.push(id);
    }

    /// Finds the `bytes` bytes at `place`. Panics if they are local and do not lie inside their buffer.
    #[inline]
    fn resolve(&self, place: Place, bytes: usize) -> ResolvedPlace<'_> {
        let whole = match place.space {
            Space::Pool => self.slots,
            Space::Host(id, side) => {
                let request = &self.requests[id.index()];
                match &request.buffers[side as usize] {
                    Some(handle) if handle.access() == Access::Mapped => handle.span(),
                    Some(handle) => {
                        return ResolvedPlace::Remote {
                            client: request.client,
                            handle,
                            offset: place.offset,
                        };
                    }
                    None => Span::new(request.inline.0[side as usize].get().cast(), INLINE_BYTES),
                }
            }
        };
        let span = whole.get(place.offset as usize, bytes).expect("the engine stays inside its buffers");
        ResolvedPlace::Local(span)
    }

    #[inline]
    fn resolve_local(&self, place: Place, bytes: usize) -> Span {
        match self.resolve(place, bytes) {
            ResolvedPlace::Local(span) => span,
            _ => unreachable!("the engine knows which memory is local"),
        }
    }

    /// The `bytes` bytes at `place`, for a fabric whose handle for the pool is `pool`.
    #[inline]
    fn keyed_range(&self, pool: Option<&MemoryHandle>, place: Place, bytes: usize) -> KeyedRange {
        let (handle, start) = match place.space {
            Space::Pool => (pool, POOL_PADDING),
            Space::Host(id, side) => (self.requests[id.index()].buffers[side as usize].as_ref(), 0),
        };
        handle
            .and_then(|handle| handle.keyed_range(start + place.offset as usize, bytes))
            .expect("the engine puts only to and from memory that is mapped or direct")
    }

    #[inline]
    fn is_non_temporal(&self, to: Place) -> bool {
        matches!(to.space, Space::Host(id, _) if self.requests[id.index()].is_non_temporal)
    }
}
