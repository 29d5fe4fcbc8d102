//! Gives a forked child its own copy of every block that is in use.
//!
//! Blocks are shared memory, so `fork` cannot make them copy-on-write: a child that inherited one would change its
//! parent's data, and would see the parent's later writes. Instead the parent copies them into ordinary memory just
//! before it forks, and the child moves that copy to the blocks' addresses.
//!
//! The parent keeps the copy, and at the next fork rewrites only the pages that differ. Workers that are forked one
//! after another therefore share one set of pages, as they would with ordinary memory.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr;
use std::sync::MutexGuard;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::file::data_runs;
use super::segment::Segment;
use super::state::{BlockRecord, State};
use super::{Allocator, SharedFile, span_of};
use crate::Span;

/// How much is read at a time, into a buffer on the stack of the thread that forks.
const READ_BYTES: usize = 16 << 10;
/// The unit that is compared and copied. No kernel has smaller pages.
const UNIT_BYTES: usize = 4 << 10;

thread_local! {
    /// The forking thread holds the lock across the fork, so that no block comes or goes in between.
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, State>>>> = const { Cell::new(None) };
}

pub(super) fn register_fork_handlers() {
    // SAFETY: the handlers call no code of the application.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
}

extern "C" fn before_fork() {
    let mut guard = Allocator::global().lock();
    let State { file, segments, blocks, .. } = &mut *guard;
    for segment in segments.values_mut().filter(|segment| !segment.is_inherited) {
        refresh(segment, blocks, file.as_deref());
    }
    FORKING.set(Some(ManuallyDrop::new(guard)));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut state) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    state.segments.values_mut().filter(|segment| !segment.is_inherited).for_each(install);
    if let Some(file) = &state.file {
        // An open descriptor would keep all the parent's memory for as long as the child lives.
        // SAFETY: the child has no other thread.
        unsafe { file.close() };
    }
    state.inherit();
}

/// Makes the segment's snapshot equal to it in the blocks that are in use, and zeros elsewhere.
fn refresh(segment: &mut Segment, blocks: &BTreeMap<usize, BlockRecord>, file: Option<&SharedFile>) {
    if segment.snapshot.is_none() {
        let (bytes, access) = (segment.span.len(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE | MapFlags::NORESERVE)
        };
        segment.snapshot = start.ok().map(|start| Span::new(start.cast(), bytes));
    }
    let mut refreshed = segment.range().start;
    for data in data_runs(file, segment.range()) {
        let first = blocks.range(..=data.start).next_back().map_or(data.start, |(&start, _)| start);
        let in_use =
            blocks.range(first..data.end).filter(|(_, block)| !block.is_idle && block.end > data.start);
        for (&start, block) in in_use {
            let run = start.max(data.start)..block.end.min(data.end);
            forget_pages(segment, &(refreshed..run.start));
            copy_changes(segment, &run, file);
            refreshed = run.end;
        }
    }
    forget_pages(segment, &(refreshed..segment.range().end));
}

/// The part of the segment's snapshot that stands for `range`.
fn counterpart(segment: &Segment, range: &Range<usize>) -> Option<Span> {
    segment.snapshot?.get(range.start - segment.range().start, range.len())
}

fn copy_changes(segment: &Segment, run: &Range<usize>, file: Option<&SharedFile>) {
    let Some(copy) = counterpart(segment, run) else { return };
    // SAFETY: the snapshot is mapped, and only code that holds the allocator's lock uses it.
    let copy = unsafe { std::slice::from_raw_parts_mut(copy.start(), copy.len()) };
    let (fd, mut buffer) = (file.and_then(|file| file.fd().ok()), [0; READ_BYTES]);
    for (start, copy) in run.clone().step_by(READ_BYTES).zip(copy.chunks_mut(READ_BYTES)) {
        let (bytes, current) = (copy.len(), &mut buffer[..copy.len()]);
        // Reading the file works even where the program has protected a page, as it may for a stack's guard.
        if fd.is_none_or(|fd| rustix::io::pread(fd, &mut *current, start as u64) != Ok(bytes)) {
            // SAFETY: the run lies in a block, which is mapped.
            unsafe {
                ptr::copy_nonoverlapping(
                    span_of(run).start().add(start - run.start),
                    current.as_mut_ptr(),
                    bytes,
                )
            };
        }
        for (copy, current) in copy.chunks_mut(UNIT_BYTES).zip(current.chunks(UNIT_BYTES)) {
            if copy != current {
                copy.copy_from_slice(current);
            }
        }
    }
}

/// Frees the snapshot's copy of `pages`, which then reads as zeros.
pub(super) fn forget_pages(segment: &Segment, pages: &Range<usize>) {
    if let Some(copy) = counterpart(segment, pages).filter(|copy| !copy.is_empty()) {
        // SAFETY: the snapshot is mapped, and only code that holds the allocator's lock uses it.
        unsafe {
            // The kernel keeps the pages of a process that has called `mlockall`.
            if mm::madvise(copy.start().cast(), copy.len(), Advice::LinuxDontNeed).is_err() {
                copy.start().write_bytes(0, copy.len());
            }
        }
    }
}

/// Puts the snapshot where the segment was. If there was no memory for one, the range is reserved instead, so that
/// touching it crashes the child and never gives it other data.
fn install(segment: &mut Segment) {
    let (start, bytes) = (segment.span.start().cast(), segment.span.len());
    // SAFETY: the child did not inherit the range, so nothing is replaced, and the snapshot has no other user.
    unsafe {
        let moved =
            |copy: Span| mm::mremap_fixed(copy.start().cast(), bytes, bytes, MremapFlags::MAYMOVE, start);
        if segment.snapshot.take().is_none_or(|copy| moved(copy).is_err()) {
            let _ = mm::mmap_anonymous(start, bytes, ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::FIXED);
        }
    }
}
