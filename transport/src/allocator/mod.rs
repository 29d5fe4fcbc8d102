//! The allocator of library memory: library buffers, bounce buffers, `MPI_Alloc_mem` and the MPI layer's heap.
//!
//! The rank owns this memory, so it needs no agent and outlives any. All of it lies in one sparse file, at offsets that
//! equal its addresses, so another process can map any window of that file once and never finds it stale. A block is a
//! run of whole pages, which are committed when they are first touched. A freed block keeps its pages and its
//! registrations for the next request, within the limits that `state` explains.
//!
//! The heap calls this module from inside `malloc`. Code that holds the allocator's lock must therefore make only small
//! allocations, which the heap passes on, and must not call a C function that an MPI library may have hooked.
#![allow(unsafe_code)]

mod file;
mod ranges;
mod registrar;
mod segment;
mod snapshot;
mod state;
#[cfg(test)]
mod tests;
mod windows;

use std::io;
use std::ops::Range;
use std::os::fd::{OwnedFd, RawFd};
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

pub use self::file::SharedFile;
pub(crate) use self::file::forbidden_by_limit;
pub use self::registrar::{Region, Registrar};
pub(crate) use self::segment::commit;
pub use self::segment::is_in_segment;
use self::state::{State, Surplus};
pub use self::windows::FileWindows;
use crate::Span;
use crate::memory::whole_pages;

/// A block of zeros up to this size may be a used one that is cleared. A larger one gets new pages, because clearing
/// would commit those that the program never touches.
const LARGEST_CLEARED_BYTES: usize = 32 << 20;
/// A large block that moves gives its old pages back in pieces of this size, so that it never takes twice its memory.
const MOVE_PIECE_BYTES: usize = 16 << 20;

/// What a new block must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Zeros.
    Zeros,
    /// Anything, such as what an earlier use left.
    Any,
}

/// Where another process of this machine finds a range of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// This process's descriptor of the file.
    pub fd: RawFd,
    /// The file's inode number. Whoever opens the file through `/proc` must check it, because the application may have
    /// closed the descriptor.
    pub file_id: u64,
    /// The range's offset in the file.
    pub offset: u64,
}

/// Hands out blocks. Any thread may call it.
#[derive(Default)]
pub struct Allocator(Mutex<State>);

/// A block, which is freed when it is dropped.
pub struct Block {
    allocator: Arc<Allocator>,
    span: Span,
}

impl Block {
    /// All its pages.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: this value owns the block, and whoever uses its span keeps the value alive.
        unsafe { self.allocator.free(self.span.start()) };
    }
}

fn span_of(range: &Range<usize>) -> Span {
    Span::new(ptr::with_exposed_provenance_mut(range.start), range.len())
}

fn range_of(span: Span) -> Range<usize> {
    span.start().addr()..span.start().addr().saturating_add(span.len())
}

impl Allocator {
    /// The process's allocator, whose blocks a forked child gets a copy of. Others are for tests, in which one process
    /// plays several clients.
    #[inline]
    pub fn global() -> &'static Arc<Self> {
        static GLOBAL: LazyLock<Arc<Allocator>> = LazyLock::new(|| {
            snapshot::register_fork_handlers();
            Arc::default()
        });
        &GLOBAL
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Allocates the whole pages that hold `bytes`, at a multiple of `alignment`, which is a power of two. The caller
    /// must hand the block to [`free`](Self::free) afterwards.
    #[inline]
    pub fn allocate(&self, bytes: usize, alignment: usize, contents: Contents) -> io::Result<Span> {
        let bytes = whole_pages(bytes)?;
        let may_be_used = contents == Contents::Any || bytes <= LARGEST_CLEARED_BYTES;
        let mut state = self.lock();
        let Some(start) = may_be_used.then(|| state.take_used(bytes, alignment)).flatten() else {
            let start = state.take_clean(bytes, alignment)?;
            self.trim(state);
            return Ok(span_of(&(start..start + bytes)));
        };
        drop(state);
        let span = span_of(&(start..start + bytes));
        if contents == Contents::Zeros {
            // SAFETY: the block is mapped, and nobody else has it.
            unsafe { span.start().write_bytes(0, bytes) };
        }
        Ok(span)
    }

    /// Allocates a block that frees itself.
    pub fn block(self: &Arc<Self>, bytes: usize, contents: Contents) -> io::Result<Block> {
        Ok(Block { span: self.allocate(bytes, 1, contents)?, allocator: self.clone() })
    }

    /// Frees the block that begins at `start`, or returns false if no block that is in use does.
    ///
    /// # Safety
    /// If there is such a block, the caller must own it, and nothing may use it afterwards.
    #[inline]
    pub unsafe fn free(&self, start: *mut u8) -> bool {
        let mut state = self.lock();
        let is_freed = state.free(start.addr());
        self.trim(state);
        is_freed
    }

    /// The length of the block that begins at `start`, if it is in use.
    pub fn block_bytes(&self, start: *const u8) -> Option<usize> {
        let state = self.lock();
        state.blocks.get(&start.addr()).filter(|block| !block.is_idle).map(|block| block.end - start.addr())
    }

    /// Where another process finds `span`, if it lies inside one block that is in use. A span of other memory takes no
    /// lock.
    #[inline]
    pub fn locate(&self, span: Span) -> Option<Location> {
        if !is_in_segment(span.start()) {
            return None;
        }
        let mut state = self.lock();
        state.block_around(&range_of(span))?;
        Some(state.file.as_ref()?.locate(span))
    }

    /// Fails, with the reason, unless blocks are in a file that an agent on this machine can map.
    pub fn require_file(&self) -> io::Result<()> {
        self.lock().open_file()?.map(drop).ok_or_else(forbidden_by_limit)
    }

    /// Takes `file`, which is sparse and large enough, if this process's file size limit forbids it to make its own.
    pub(crate) fn adopt_if_needed(&self, file: OwnedFd) -> io::Result<()> {
        let mut state = self.lock();
        if state.open_file()?.is_none() && state.may_change_file() {
            state.file = Some(SharedFile::new(file)?);
        }
        Ok(())
    }

    /// Copies the first `bytes` of the block at `from` to a new block of `capacity` bytes, and frees the old one.
    ///
    /// # Safety
    /// As for [`free`](Self::free), and both blocks must be at least `bytes` long.
    pub unsafe fn relocate(&self, from: *mut u8, bytes: usize, capacity: usize) -> io::Result<Span> {
        let is_large = bytes > LARGEST_CLEARED_BYTES;
        let to = self.allocate(capacity, 1, if is_large { Contents::Zeros } else { Contents::Any })?;
        let old = from.addr()..from.addr() + bytes;
        let file = {
            let mut state = self.lock();
            let is_shared = state.block_around(&old).is_some();
            state.file.clone().filter(|_| is_large && is_shared)
        };
        // The holes of a large block are left as holes.
        for run in file::data_runs(file.as_deref(), old.clone()) {
            for start in run.clone().step_by(MOVE_PIECE_BYTES) {
                let (piece, offset) = (start..run.end.min(start + MOVE_PIECE_BYTES), start - old.start);
                // SAFETY: the piece lies in both blocks, which are distinct, and its old pages are not needed again.
                unsafe {
                    ptr::copy_nonoverlapping(from.add(offset), to.start().add(offset), piece.len());
                    if is_large {
                        self.discard(span_of(&piece));
                    }
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.free(from) };
        Ok(to)
    }

    /// Gives the whole pages of `span` back to the kernel, unless their block is registered.
    ///
    /// # Safety
    /// The span must lie in a block that the caller owns, and its contents must not be needed.
    pub unsafe fn discard(&self, span: Span) {
        let (range, page) = (range_of(span), rustix::param::page_size());
        let pages = range.start.next_multiple_of(page)..range.end / page * page;
        let mut state = self.lock();
        if !pages.is_empty()
            && state.block_around(&pages).is_some_and(|(_, block)| block.registrations.is_empty())
        {
            let file = state.file.clone();
            drop(state);
            // SAFETY: the caller's promise, and no device has pinned the pages.
            unsafe { segment::purge(span_of(&pages), file.as_deref()) };
        }
    }

    #[inline]
    fn trim(&self, state: MutexGuard<'_, State>) {
        if state.has_surplus() {
            drop(state);
            self.release_surplus();
        }
    }

    /// Gives back what is over the limits. Ending a registration and freeing pages are slow, and may call an MPI
    /// library's hooks, so they happen without the lock.
    #[cold]
    fn release_surplus(&self) {
        loop {
            let surplus = self.lock().take_surplus();
            match surplus {
                None => return,
                Some(Surplus::Block(range, registrations)) => {
                    drop(registrations);
                    self.lock().add_dirty(range);
                }
                Some(Surplus::Pages { range, file }) => {
                    // SAFETY: the pages belong to no block, and their registrations have ended.
                    unsafe { segment::purge(span_of(&range), file.as_deref()) };
                    let empty_segment = self.lock().add_clean(range);
                    drop(empty_segment);
                }
            }
        }
    }
}
