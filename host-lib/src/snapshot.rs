//! Gives a forked child its own copy of chosen library buffers.
//!
//! A library buffer is shared with the agent, so `fork` cannot make it copy-on-write: a child that inherited it would
//! change its parent's data, and would see the parent's later writes. Instead the parent copies the buffer into
//! ordinary memory just before it forks, and the child moves that copy to the buffer's address.
//!
//! The parent keeps the copy, and at the next fork rewrites only the pages that differ. Workers that are forked one
//! after another therefore share one set of pages, as they would with ordinary memory.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Mutex, MutexGuard, Once};

use outboard_transport::Span;
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use crate::lock;

/// The buffers that a child gets, by address.
static BUFFERS: Mutex<BTreeMap<usize, SnapshotEntry>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The forking thread holds the lock across the fork, so that no buffer comes or goes in between.
    static FORKING: RefCell<Option<MutexGuard<'static, BTreeMap<usize, SnapshotEntry>>>> = const { RefCell::new(None) };
}

/// Keeps a buffer among those that a child gets, until it is dropped.
pub(crate) struct Snapshot {
    address: usize,
}

impl Snapshot {
    /// # Safety
    /// `buffer` must start a mapping that children do not inherit, and must stay mapped until the result is dropped.
    pub unsafe fn new(buffer: Span) -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers call no code of the application, and the child's makes only system calls.
            _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) }
        });
        let pages = Span::new(buffer.start(), buffer.len().next_multiple_of(rustix::param::page_size()));
        let address = pages.start().addr();
        lock(&BUFFERS).insert(address, SnapshotEntry { pages, copy: None });
        Self { address }
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        lock(&BUFFERS).remove(&self.address);
    }
}

/// A buffer's pages, and their copy once this process has forked.
struct SnapshotEntry {
    pages: Span,
    copy: Option<Span>,
}

impl SnapshotEntry {
    fn refresh(&mut self) {
        let (bytes, page) = (self.pages.len(), rustix::param::page_size());
        if self.copy.is_none() {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel picks the address, so no existing memory is replaced.
            let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
            self.copy = start.ok().map(|start| Span::new(start.cast(), bytes));
        }
        let Some(copy) = self.copy else { return };
        for offset in (0..bytes).step_by(page) {
            // SAFETY: both ranges are mapped and `bytes` long, and only this code uses the copy.
            unsafe {
                let (from, to) = (self.pages.start().add(offset), copy.start().add(offset));
                if libc::memcmp(from.cast(), to.cast(), page) != 0 {
                    ptr::copy_nonoverlapping(from, to, page);
                }
            }
        }
    }

    /// Puts the copy where the buffer was. If there was no memory for a copy, the range is reserved instead, so that
    /// touching it crashes the child and never gives it other data.
    fn install(&self) {
        let (start, bytes) = (self.pages.start().cast(), self.pages.len());
        // SAFETY: the child did not inherit the range, so nothing is replaced, and the copy has no other user.
        unsafe {
            let moved =
                |copy: Span| mm::mremap_fixed(copy.start().cast(), bytes, bytes, MremapFlags::MAYMOVE, start);
            if self.copy.is_none_or(|copy| moved(copy).is_err()) {
                let _ =
                    mm::mmap_anonymous(start, bytes, ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::FIXED);
            }
        }
    }
}

impl Drop for SnapshotEntry {
    fn drop(&mut self) {
        if let Some(copy) = self.copy {
            // SAFETY: the copy is this value's own mapping.
            let _ = unsafe { mm::munmap(copy.start().cast(), copy.len()) };
        }
    }
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|forking| {
        forking.borrow_mut().insert(lock(&BUFFERS)).values_mut().for_each(SnapshotEntry::refresh);
    });
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(mut buffers)) = FORKING.try_with(RefCell::take) {
        buffers.values().for_each(SnapshotEntry::install);
        // The copies are ordinary memory now, which this process's own children inherit.
        std::mem::forget(std::mem::take(&mut *buffers));
    }
}
