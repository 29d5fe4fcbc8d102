//! Memory that another process, thread or device may be writing.
//!
//! No Rust reference to such bytes is ever formed here. They are reached through [`Span`]s, by raw copies.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};

use crate::fork::ForkDetector;

/// The size of a huge page where pages have 4 KiB. Larger pages gain little from huge ones.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;
const MADV_COLLAPSE: libc::c_int = 25;

/// A range of addresses. It neither owns nor borrows them, so using it is `unsafe`.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span is only a pair of numbers; each access carries its own obligations.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Self = Self { start: ptr::dangling_mut(), len: 0 };

    /// The `len` bytes at `start`.
    #[inline]
    pub fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// The first address.
    #[inline]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether the two share a byte.
    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.start.addr().max(other.start.addr())
            < (self.start.addr() + self.len).min(other.start.addr() + other.len)
    }

    /// The `len` bytes that start `offset` bytes in, if they lie inside.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self { start: self.start.wrapping_add(offset), len })
    }

    /// How many bytes in `part` starts, if it lies inside.
    #[inline]
    pub fn offset_of(self, part: Self) -> Option<usize> {
        let offset = part.start.addr().checked_sub(self.start.addr())?;
        self.get(offset, part.len).map(|_| offset)
    }

    /// Moves each aligned extent of 2 MiB that is wholly resident into a huge page, where the kernel can (from Linux 6.1)
    /// and has some to spare. Returns whether any extent now has one.
    pub fn collapse_resident_pages(self) -> bool {
        const SMALLEST_PAGE_BYTES: usize = 4 << 10;
        let mut residency = [0u8; HUGE_PAGE_BYTES / SMALLEST_PAGE_BYTES];
        let pages = HUGE_PAGE_BYTES / rustix::param::page_size();
        let offsets = (self.start.align_offset(HUGE_PAGE_BYTES)..).step_by(HUGE_PAGE_BYTES);
        let mut has_huge_page = false;
        for extent in offsets.map_while(|offset| self.get(offset, HUGE_PAGE_BYTES)) {
            // SAFETY: the kernel checks the range, and writes one byte for each of its pages.
            let is_known =
                unsafe { libc::mincore(extent.start.cast(), extent.len, residency.as_mut_ptr()) } == 0;
            if !is_known || residency[..pages].iter().any(|page| page & 1 == 0) {
                continue;
            }
            // SAFETY: the kernel checks the range, and the advice does not change its contents.
            if unsafe { libc::madvise(extent.start.cast(), extent.len, MADV_COLLAPSE) } == 0 {
                has_huge_page = true;
            } else if io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock {
                // Only an extent that is busy, for example pinned, says nothing about the next one.
                break;
            }
        }
        has_huge_page
    }
}

/// Whole pages, unmapped on drop. A forked child does not inherit them.
#[derive(Debug)]
pub struct Mapping {
    span: Span,
    fork: ForkDetector,
}

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);
static MAPPED_BYTES: AtomicUsize = AtomicUsize::new(0);

impl Mapping {
    /// How many this process has, and their bytes.
    pub(crate) fn total() -> (usize, u64) {
        (MAPPINGS.load(Relaxed), MAPPED_BYTES.load(Relaxed) as u64)
    }

    /// Zeroed memory of this process. Pages cost nothing until they are touched.
    pub fn private(bytes: usize) -> io::Result<Self> {
        Self::map(bytes, None)
    }

    /// Zeroed memory, and the file by which another process can [`adopt`](Self::adopt) it.
    pub fn shared(bytes: usize) -> io::Result<(Self, OwnedFd)> {
        let file = sealed_file(whole_pages(bytes)? as u64)?;
        Ok((Self::window(file.as_fd(), 0, bytes)?, file))
    }

    /// Maps a file from a process that is not trusted.
    pub fn from_untrusted_file(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::window(file, 0, untrusted_file_bytes(file)? as usize)
    }

    /// Maps `bytes` at `offset` of a file that is long enough and cannot shrink.
    pub(crate) fn window(file: BorrowedFd<'_>, offset: u64, bytes: usize) -> io::Result<Self> {
        Self::map(bytes, Some((file, offset)))
    }

    fn map(bytes: usize, file: Option<(BorrowedFd<'_>, u64)>) -> io::Result<Self> {
        let (len, access) = (whole_pages(bytes)?, ProtFlags::READ | ProtFlags::WRITE);
        // A huge page can only be mapped at a multiple of its size, so more is reserved than is kept.
        let slack = if len >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 0 };
        let (room, protection) =
            (len.saturating_add(slack), if file.is_some() { ProtFlags::empty() } else { access });
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let reserved =
            unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), room, protection, MapFlags::PRIVATE) }?;
        let before = reserved.cast::<u8>().align_offset(slack.max(1));
        let start = reserved.wrapping_byte_add(before);
        let mapping = Self { span: Span::new(start.cast(), len), fork: ForkDetector::for_this_process() };
        MAPPINGS.fetch_add(1, Relaxed);
        MAPPED_BYTES.fetch_add(len, Relaxed);
        // SAFETY: all three ranges lie in the reservation, which nothing else knows of. An empty one is refused.
        unsafe {
            let _ = rustix::mm::munmap(reserved, before);
            let _ = rustix::mm::munmap(start.byte_add(len), slack - before);
            if let Some((file, at)) = file {
                rustix::mm::mmap(start, len, access, MapFlags::SHARED | MapFlags::FIXED, file, at)?;
            }
        }
        // SAFETY: the range is the mapping just made, and neither advice changes its contents.
        unsafe {
            rustix::mm::madvise(start, len, Advice::LinuxDontFork)?;
            // Huge pages only make it faster, and not every kernel has them.
            let _ = rustix::mm::madvise(start, len, Advice::LinuxHugepage);
        }
        Ok(mapping)
    }

    /// All of it, valid until the mapping is dropped.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    /// Maps up to `bytes` of shared memory now, many pages at a time, instead of by a fault for each.
    pub(crate) fn prefault(&self, bytes: usize) -> io::Result<()> {
        prefault(Span::new(self.span.start, self.span.len.min(bytes)))
    }
}

/// Backs the 2 MiB extents inside `pages` with huge pages, where the kernel can (from Linux 6.1) and has some to spare.
/// Most systems give them to shared memory only when asked in this way.
pub(crate) fn use_huge_pages(pages: Span) {
    let first = pages.start.align_offset(HUGE_PAGE_BYTES);
    for extent in (first..).step_by(HUGE_PAGE_BYTES).map_while(|offset| pages.get(offset, HUGE_PAGE_BYTES)) {
        // SAFETY: neither advice changes any contents.
        let is_huge = unsafe {
            // A range with no page at all is not collapsed.
            rustix::mm::madvise(extent.start.cast(), 1, Advice::LinuxPopulateRead).is_ok()
                && libc::madvise(extent.start.cast(), HUGE_PAGE_BYTES, MADV_COLLAPSE) == 0
        };
        if !is_huge {
            return;
        }
    }
}

/// Commits and maps `pages` of shared memory now, many at a time, instead of by a fault for each.
pub(crate) fn prefault(pages: Span) -> io::Result<()> {
    // SAFETY: the advice does not change any contents.
    match unsafe { rustix::mm::madvise(pages.start.cast(), pages.len, Advice::LinuxPopulateRead) } {
        Err(rustix::io::Errno::NOMEM | rustix::io::Errno::FAULT) => Err(io::ErrorKind::OutOfMemory.into()),
        // Kernels before 5.14 refuse it, and fault the pages in as they are used.
        _ => Ok(()),
    }
}

/// The length of a file from a process that is not trusted, if the file is safe to map.
///
/// Touching a mapping past the end of its file raises SIGBUS, so the file must be sealed against shrinking. Huge-page
/// files are refused because a hole punched in one can raise it too. The seals are read first, because that never
/// waits for a file system.
pub(crate) fn untrusted_file_bytes(file: BorrowedFd<'_>) -> io::Result<u64> {
    let sealed = rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
    if !sealed || rustix::fs::fstatfs(file)?.f_type != libc::TMPFS_MAGIC {
        return Err(io::Error::other("shared memory must be a memfd that is sealed against shrinking"));
    }
    Ok(rustix::fs::fstat(file)?.st_size as u64)
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Relaxed);
        MAPPED_BYTES.fetch_sub(self.span.len, Relaxed);
        // In a forked child these addresses are free, or hold something else by now.
        if self.fork.is_forked_child() {
            return;
        }
        // SAFETY: the range is this mapping's own, and whoever uses its spans keeps the mapping alive.
        let _ = unsafe { rustix::mm::munmap(self.span.start.cast(), self.span.len) };
    }
}

/// Orders the read of a flag that a device wrote before the reads of the data that it announces.
///
/// Rust's fences order only what other processors do; a device is in the outer shareable domain.
#[cfg(any(feature = "verbs", feature = "doca"))]
#[inline]
pub(crate) fn after_device_wrote() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no register and no memory.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "aarch64"))]
    std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
}

/// Orders all earlier loads and stores before all later ones, as a device sees them.
#[cfg(feature = "doca")]
#[inline]
pub(crate) fn device_fence() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no register and no memory.
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "aarch64"))]
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
}

/// A file of `bytes` zeros, in memory, whose length nobody can change.
pub(crate) fn sealed_file(bytes: u64) -> io::Result<OwnedFd> {
    let file = rustix::fs::memfd_create("outboard", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, bytes)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

pub(crate) fn whole_pages(bytes: usize) -> io::Result<usize> {
    bytes.max(1).checked_next_multiple_of(rustix::param::page_size()).ok_or(io::ErrorKind::OutOfMemory.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(miri, ignore = "Miri has no mincore")]
    fn an_extent_with_untouched_pages_is_not_collapsed() {
        let (bytes, access) = (2 * HUGE_PAGE_BYTES, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, and the test touches only its own mapping.
        unsafe {
            let start =
                rustix::mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE).unwrap();
            start.write_bytes(1, bytes);
            for offset in (0..bytes).step_by(HUGE_PAGE_BYTES / 2) {
                rustix::mm::madvise(start.byte_add(offset), 1, Advice::LinuxDontNeed).unwrap();
            }
            assert!(!Span::new(start.cast(), bytes).collapse_resident_pages());
        }
    }
}
