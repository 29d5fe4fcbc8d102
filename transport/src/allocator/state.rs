//! The allocator's books: which pages are in use, which are kept for reuse, and when those go back to the kernel.
//!
//! A page that is not in use passes through three states:
//!
//! 1. *Idle*: its block is still whole, with its registrations, and serves a request of the same size at once.
//! 2. *Dirty*: it is joined with its neighbours and serves any request, but is still committed.
//! 3. *Clean*: the kernel has it back, and it reads as zeros.
//!
//! Idle and dirty pages are *spare*. A program that frees memory for good should get it back, and one that needs the
//! same temporaries in every step should not fault them in each time. So the allowance of spare pages starts small,
//! and grows whenever pages that were given back are needed again, up to a limit. Whatever the allowance, spare pages
//! raise the allocator's peak by only a little.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::ranges::FreeRanges;
use super::segment::{SEGMENT_BYTES, Segment};
use super::{SharedFile, snapshot};
use crate::MemoryHandle;
use crate::memory::HUGE_PAGE_BYTES;

/// The allowance of spare bytes before it has grown.
const BASE_SPARE_BYTES: usize = 4 << 20;
/// The most by which it grows. The program may need the memory for something other than this allocator's blocks.
const MOST_LEARNT_BYTES: usize = 1 << 30;
/// Spare pages may raise the peak by at most this, plus one part in `PEAK_PARTS`.
const MOST_ABOVE_PEAK_BYTES: usize = 128 << 20;
const PEAK_PARTS: usize = 32;
/// The most idle blocks. A request searches them all.
const MOST_IDLE_BLOCKS: usize = 512;

/// A block's registrations, by the id of their registrar and their start. Those of one registrar do not overlap.
pub(super) type Registrations = BTreeMap<(u64, usize), MemoryHandle>;

/// A block that is in use or idle.
pub(super) struct BlockRecord {
    pub end: usize,
    pub is_idle: bool,
    /// Whether it lies in a segment that came from the parent process.
    is_inherited: bool,
    pub registrations: Registrations,
}

/// What the allocator must let go of without its lock, and then add back.
pub(super) enum Surplus {
    /// It becomes dirty once its registrations have ended.
    Block(Range<usize>, Registrations),
    /// They become clean once they are purged.
    Pages { range: Range<usize>, file: Option<Arc<SharedFile>> },
}

#[derive(Default)]
pub(super) struct State {
    /// Without a file, segments are private memory.
    pub file: Option<Arc<SharedFile>>,
    /// Both maps are by address.
    pub segments: BTreeMap<usize, Segment>,
    pub blocks: BTreeMap<usize, BlockRecord>,
    /// The idle blocks, in the order in which they were freed.
    idle: VecDeque<Range<usize>>,
    idle_bytes: usize,
    dirty: FreeRanges,
    clean: FreeRanges,
    /// Inherited blocks that have been freed, and whose pages are still to be purged.
    freed_inherited: Vec<Range<usize>>,
    in_use_bytes: usize,
    peak_bytes: usize,
    /// The bytes that were given back to the kernel, and have not been needed again yet.
    returned_bytes: usize,
    /// By how much the allowance of spare bytes has grown.
    learnt_bytes: usize,
}

impl State {
    /// Whether no memory depends yet on which file there is.
    pub fn may_change_file(&self) -> bool {
        self.segments.values().all(|segment| segment.is_inherited)
    }

    pub fn open_file(&mut self) -> io::Result<Option<Arc<SharedFile>>> {
        if self.file.is_none() && self.may_change_file() {
            self.file = SharedFile::create()?;
        }
        Ok(self.file.clone())
    }

    /// The start and the record of the block that holds all of `range`, if that is in use and not inherited.
    #[inline]
    pub fn block_around(&mut self, range: &Range<usize>) -> Option<(usize, &mut BlockRecord)> {
        let (&start, block) = self.blocks.range_mut(..=range.start).next_back()?;
        (range.end <= block.end && !block.is_idle && !block.is_inherited).then_some((start, block))
    }

    /// Makes a block of spare pages, and returns its start.
    #[inline]
    pub fn take_used(&mut self, bytes: usize, alignment: usize) -> Option<usize> {
        let fits = |idle: &Range<usize>| idle.len() == bytes && idle.start & (alignment - 1) == 0;
        let Some(index) = self.idle.iter().rposition(fits) else { return self.take_dirty(bytes, alignment) };
        let start = self.idle.remove(index)?.start;
        self.blocks.get_mut(&start)?.is_idle = false;
        self.idle_bytes -= bytes;
        self.count_use(bytes);
        Some(start)
    }

    fn take_dirty(&mut self, bytes: usize, alignment: usize) -> Option<usize> {
        // Only a registration is worth keeping a block whole for.
        let mut idle = std::mem::take(&mut self.idle);
        idle.retain(|range| {
            let is_kept = !self.blocks[&range.start].registrations.is_empty();
            if !is_kept {
                self.blocks.remove(&range.start);
                self.idle_bytes -= range.len();
                self.add_dirty(range.clone());
            }
            is_kept
        });
        self.idle = idle;
        let start = self.dirty.take(bytes, alignment)?;
        self.add_block(start, bytes);
        Some(start)
    }

    /// Makes a block of pages that are not committed, and returns its start.
    pub fn take_clean(&mut self, bytes: usize, alignment: usize) -> io::Result<usize> {
        let alignment = if bytes >= HUGE_PAGE_BYTES { alignment.max(HUGE_PAGE_BYTES) } else { alignment };
        let start = loop {
            if let Some(start) = self.clean.take(bytes, alignment) {
                break start;
            }
            let room = bytes.saturating_add(alignment.saturating_sub(SEGMENT_BYTES));
            let segment = Segment::new(room, self.open_file()?.as_deref())?;
            self.clean.add(segment.range(), &segment.range());
            self.segments.insert(segment.range().start, segment);
        };
        self.add_block(start, bytes);
        let needed_again = bytes.min(self.returned_bytes);
        self.returned_bytes -= needed_again;
        if bytes <= MOST_LEARNT_BYTES {
            self.learnt_bytes =
                (self.learnt_bytes + needed_again).min(self.peak_bytes).min(MOST_LEARNT_BYTES);
        }
        Ok(start)
    }

    fn add_block(&mut self, start: usize, bytes: usize) {
        let registrations = Registrations::new();
        self.blocks.insert(
            start,
            BlockRecord { end: start + bytes, is_idle: false, is_inherited: false, registrations },
        );
        self.count_use(bytes);
    }

    #[inline]
    fn count_use(&mut self, bytes: usize) {
        self.in_use_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.in_use_bytes);
    }

    /// Returns false if no block that is in use begins at `start`.
    #[inline]
    pub fn free(&mut self, start: usize) -> bool {
        let Some(block) = self.blocks.get_mut(&start).filter(|block| !block.is_idle) else { return false };
        let range = start..block.end;
        if block.is_inherited {
            self.blocks.remove(&start);
            self.freed_inherited.push(range);
        } else {
            block.is_idle = true;
            self.in_use_bytes -= range.len();
            self.idle_bytes += range.len();
            self.idle.push_back(range);
        }
        true
    }

    #[inline]
    fn most_spare_bytes(&self) -> usize {
        let allowance = BASE_SPARE_BYTES + self.learnt_bytes;
        let above_peak = allowance.min(MOST_ABOVE_PEAK_BYTES) + self.peak_bytes / PEAK_PARTS;
        allowance.min(self.peak_bytes - self.in_use_bytes + above_peak)
    }

    #[inline]
    pub fn spare_bytes(&self) -> usize {
        self.idle_bytes + self.dirty.bytes()
    }

    #[inline]
    fn surplus_bytes(&self) -> usize {
        self.spare_bytes().saturating_sub(self.most_spare_bytes())
    }

    #[inline]
    pub fn has_surplus(&self) -> bool {
        self.surplus_bytes() != 0 || self.idle.len() > MOST_IDLE_BLOCKS || !self.freed_inherited.is_empty()
    }

    pub fn take_surplus(&mut self) -> Option<Surplus> {
        if let Some(range) = self.freed_inherited.pop() {
            return Some(Surplus::Pages { range, file: None });
        } else if !self.has_surplus() {
            return None;
        }
        // A block that is too large to keep must not push out those that are not.
        let is_newest_too_large =
            self.idle.back().is_some_and(|newest| newest.len() > self.most_spare_bytes());
        let range = if is_newest_too_large {
            self.idle.pop_back()?
        } else if self.idle.len() > MOST_IDLE_BLOCKS || self.dirty.bytes() == 0 {
            self.idle.pop_front()?
        } else {
            let bytes = self.surplus_bytes().next_multiple_of(rustix::param::page_size());
            let range = self.dirty.take_least_useful(bytes)?;
            self.returned_bytes += range.len();
            return Some(Surplus::Pages { range, file: self.file.clone() });
        };
        self.idle_bytes -= range.len();
        let registrations = self.blocks.remove(&range.start)?.registrations;
        Some(Surplus::Block(range, registrations))
    }

    fn segment_of(&self, range: &Range<usize>) -> &Segment {
        self.segments.range(..=range.start).next_back().expect("every page lies in a segment").1
    }

    pub fn add_dirty(&mut self, range: Range<usize>) {
        let segment = self.segment_of(&range).range();
        self.dirty.add(range, &segment);
    }

    /// Returns the segment of the pages, for the caller to unmap, if all of it is now clean.
    pub fn add_clean(&mut self, range: Range<usize>) -> Option<Segment> {
        let segment = self.segment_of(&range);
        if segment.is_inherited {
            return None;
        }
        snapshot::forget_pages(segment, &range);
        let segment = segment.range();
        if self.clean.add(range, &segment) != segment {
            return None;
        }
        self.clean.remove(segment.clone());
        self.segments.remove(&segment.start)
    }

    /// Starts afresh in a forked child, which keeps only its copies of the blocks that are in use. The registrations
    /// are the parent's, so they are forgotten and not ended.
    pub fn inherit(&mut self) {
        let Self { mut segments, mut blocks, .. } = std::mem::take(self);
        segments.values_mut().for_each(|segment| segment.is_inherited = true);
        blocks.retain(|_, block| {
            std::mem::forget(std::mem::take(&mut block.registrations));
            block.is_inherited = true;
            !block.is_idle
        });
        (self.segments, self.blocks) = (segments, blocks);
    }
}
