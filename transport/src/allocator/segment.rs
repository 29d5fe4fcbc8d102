//! Segments, which are the large mappings that blocks are cut from, and the system calls on their pages.

use std::io;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use outboard_proto::format_bytes;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{SharedFile, range_of};
use crate::Span;
use crate::memory::{prefault, use_huge_pages};

/// A segment's address and length are multiples of this.
pub(super) const SEGMENT_BYTES: usize = 64 << 20;
/// The kernel maps nothing at or above this address unless it is asked to.
pub(super) const ADDRESS_LIMIT: usize = 1 << 48;

const UNITS: usize = ADDRESS_LIMIT / SEGMENT_BYTES;
/// One bit for each `SEGMENT_BYTES` of the address space, which is set if a segment lies there.
static IS_SEGMENT: [AtomicU64; UNITS / 64] = [const { AtomicU64::new(0) }; UNITS / 64];

/// Whether `address` is an allocator's memory, in use or not. It takes no lock, so `free` can ask it of any pointer.
#[inline]
pub fn is_in_segment(address: *const u8) -> bool {
    let unit = address.addr() / SEGMENT_BYTES;
    IS_SEGMENT.get(unit / 64).is_some_and(|word| word.load(Relaxed) & 1 << (unit % 64) != 0)
}

pub(super) struct Segment {
    pub span: Span,
    /// The copy that the last forked child got, which the next one shares as far as it is still right.
    pub snapshot: Option<Span>,
    /// Whether it came from the parent process. It is then ordinary memory, in which no new block is placed.
    pub is_inherited: bool,
}

impl Segment {
    /// Maps at least `bytes` of zeros: those of `file` whose offsets equal their addresses, or else private memory.
    pub fn new(bytes: usize, file: Option<&SharedFile>) -> io::Result<Self> {
        // The kernel sets no limit on a sparse file, so this applies the one that it has for private memory.
        let machine = rustix::system::sysinfo();
        let limit = (machine.totalram + machine.totalswap) * u64::from(machine.mem_unit);
        if bytes as u64 > limit {
            let [bytes, limit] = [bytes as u64, limit].map(format_bytes);
            let message = format!("{bytes} is more than this machine's memory of {limit}");
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
        }
        let (bytes, file) = (bytes.next_multiple_of(SEGMENT_BYTES), file.map(SharedFile::fd).transpose()?);
        let (none, access) = (ProtFlags::empty(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let reserved =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes + SEGMENT_BYTES, none, MapFlags::PRIVATE) }?;
        let before = reserved.addr().next_multiple_of(SEGMENT_BYTES) - reserved.addr();
        let start = reserved.wrapping_byte_add(before);
        let offset = start.expose_provenance() as u64;
        let segment = Self { span: Span::new(start.cast(), bytes), snapshot: None, is_inherited: false };
        // SAFETY: every range lies in the reservation, which nothing else knows of. An empty one is refused.
        unsafe {
            let _ = mm::munmap(reserved, before);
            let _ = mm::munmap(start.byte_add(bytes), SEGMENT_BYTES - before);
            match file {
                Some(file) => {
                    mm::mmap(start, bytes, access, MapFlags::SHARED | MapFlags::FIXED, file, offset)
                }
                None => mm::mmap_anonymous(start, bytes, access, MapFlags::PRIVATE | MapFlags::FIXED),
            }?;
            // A child that runs no fork handlers must crash on this memory rather than change its parent's.
            mm::madvise(start, bytes, Advice::LinuxDontFork)?;
            // Huge pages only make it faster, and not every kernel has them.
            let _ = mm::madvise(start, bytes, Advice::LinuxHugepage);
        }
        segment.bits().for_each(|(word, bit)| _ = word.fetch_or(bit, Relaxed));
        Ok(segment)
    }

    pub fn range(&self) -> Range<usize> {
        range_of(self.span)
    }

    fn bits(&self) -> impl Iterator<Item = (&'static AtomicU64, u64)> {
        let units = self.range().start / SEGMENT_BYTES..self.range().end / SEGMENT_BYTES;
        units.map(|unit| (&IS_SEGMENT[unit / 64], 1 << (unit % 64)))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.bits().for_each(|(word, bit)| _ = word.fetch_and(!bit, Relaxed));
        for span in [self.span].into_iter().chain(self.snapshot) {
            // SAFETY: both are this value's own mappings, and a segment is dropped only when it has no block.
            let _ = unsafe { mm::munmap(span.start().cast(), span.len()) };
        }
    }
}

/// Gives pages of a segment back to the kernel. They read as zeros afterwards. `file` is the one that they lie in.
///
/// # Safety
/// Their contents must not be needed, and none of our registrations may cover them.
pub(super) unsafe fn purge(pages: Span, file: Option<&SharedFile>) {
    let advice = if file.is_some() { libc::MADV_REMOVE } else { libc::MADV_DONTNEED };
    // An MPI library may have registered the pages too. It learns that they have gone by hooking the C library's
    // `madvise`, so this must not be a raw system call.
    // SAFETY: the caller's promise.
    let is_advised = unsafe { libc::madvise(pages.start().cast(), pages.len(), advice) } == 0;
    // The kernel refuses that advice after `mlockall`, and emulators ignore it.
    let is_punched = file.is_some_and(|file| file.punch_hole(pages).is_ok());
    if !is_advised && !is_punched {
        // SAFETY: the caller's promise.
        unsafe { pages.start().write_bytes(0, pages.len()) };
    }
}

/// Commits the pages of a block that is about to be registered, as huge pages where it can. Doing that here makes them
/// count against this process, puts them on its NUMA node, and costs the agent no time.
pub(crate) fn commit(pages: Span) -> io::Result<()> {
    use_huge_pages(pages);
    prefault(pages)
}
