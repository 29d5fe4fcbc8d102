//! Registers an allocator's blocks with one host link.
//!
//! The allocator keeps each registration with its block, and ends it before it frees the block's pages. So a
//! registration is made once, serves the block's later owners too, and is never stale.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::state::Registrations;
use super::{Allocator, Block, Contents, is_in_segment, range_of, span_of};
use crate::link::HostEnd;
use crate::memory::HUGE_PAGE_BYTES;
use crate::{MemoryHandle, Span};

/// A block, all of which the agent can read and write.
pub struct Region {
    /// Dropped before the block.
    pub handle: MemoryHandle,
    /// The memory.
    pub block: Block,
}

/// Joins an allocator to a link. Dropping it ends the registrations that no handle needs any more.
pub struct Registrar {
    id: u64,
    link: Arc<dyn HostEnd>,
    allocator: Arc<Allocator>,
}

impl Registrar {
    /// A link can serve only one allocator.
    pub fn new(link: Arc<dyn HostEnd>, allocator: Arc<Allocator>) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self { id: IDS.fetch_add(1, Relaxed), link, allocator }
    }

    /// Allocates a block of at least `bytes`, and registers all of it now.
    pub fn allocate(&self, bytes: usize, contents: Contents) -> io::Result<Region> {
        // A temporary's size is rounded up by at most a sixteenth, so that one of a similar size can have its
        // registration.
        let step = if contents == Contents::Any { 1 << bytes.max(1).ilog2().saturating_sub(4) } else { 1 };
        let block = self.allocator.block(bytes.checked_next_multiple_of(step).unwrap_or(bytes), contents)?;
        let handle = self.register(block.span())?.expect("the block is in use");
        Ok(Region { handle, block })
    }

    /// A handle that covers `span`, or `None` if that does not lie inside one block that is in use.
    ///
    /// Registering commits pages, so only the 2 MiB extents that `span` touches are registered, on their first use.
    #[inline]
    pub fn register(&self, span: Span) -> io::Result<Option<MemoryHandle>> {
        if !is_in_segment(span.start()) {
            return Ok(None);
        }
        let range = range_of(span);
        let mut state = self.allocator.lock();
        let Some((start, block)) = state.block_around(&range) else { return Ok(None) };
        let nearest = block.registrations.range((self.id, 0)..=(self.id, range.start)).next_back();
        if let Some((_, handle)) = nearest.filter(|(_, handle)| handle.span().offset_of(span).is_some()) {
            return Ok(Some(handle.clone()));
        }
        let mut pages = start.max(range.start - range.start % HUGE_PAGE_BYTES)
            ..block.end.min(range.end.next_multiple_of(HUGE_PAGE_BYTES));
        let replaced = self.take_overlapping(&mut block.registrations, &mut pages);
        let file = state.file.clone();
        drop(state);
        drop(replaced);

        // SAFETY: the pages stay mapped, and are not purged, for as long as the block's record has the handle. Every
        // other clone belongs to the block's owner.
        let handle = unsafe { self.link.register_block(span_of(&pages), file.as_ref()) }?;
        let mut state = self.allocator.lock();
        let Some((_, block)) = state.block_around(&pages) else { return Ok(None) };
        // Another thread may have registered some of the pages meanwhile.
        let replaced = self.take_overlapping(&mut block.registrations, &mut pages.clone());
        block.registrations.insert((self.id, pages.start), handle.clone());
        drop(state);
        drop(replaced);
        Ok(Some(handle))
    }

    /// Removes this link's registrations that overlap `pages`, and widens `pages` to cover them.
    fn take_overlapping(&self, registrations: &mut Registrations, pages: &mut Range<usize>) -> Registrations {
        let wanted = pages.clone();
        let overlapping = registrations.extract_if((self.id, 0)..(self.id, wanted.end), |_, handle| {
            let range = range_of(handle.span());
            let overlaps = range.end > wanted.start;
            if overlaps {
                *pages = pages.start.min(range.start)..pages.end.max(range.end);
            }
            overlaps
        });
        gather(overlapping)
    }

    /// Ends this link's registrations, each as soon as no buffer or request has its handle.
    pub fn release_unused(&self) {
        let mut state = self.allocator.lock();
        let own = state.blocks.values_mut().flat_map(|block| {
            block.registrations.extract_if((self.id, 0)..(self.id, usize::MAX), |_, _| true)
        });
        let released = gather(own);
        drop(state);
        drop(released);
    }
}

/// Unlike `collect`, which sorts in one vector, this makes only small allocations.
fn gather(from: impl Iterator<Item = ((u64, usize), MemoryHandle)>) -> Registrations {
    let mut all = Registrations::new();
    all.extend(from);
    all
}

impl Drop for Registrar {
    fn drop(&mut self) {
        self.release_unused();
    }
}
