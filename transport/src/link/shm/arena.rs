//! The library buffers of release 0.1.0: windows on one sparse file, which the agent makes for each client. Later
//! libraries [send a file of their own](super::inbox) instead.
//!
//! A region's key says where its window starts, and a word in shared memory says how long it is. So the host allocates
//! and frees without a message. The agent maps a region when a descriptor first names it. It prefaults nothing: that would
//! hold up the other clients, and would commit at the agent's cost the pages that the host has not touched.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use outboard_proto::{BufferRef, Misuse};
use rustix::fs::FallocateFlags;
use rustix::process::Resource;

use crate::link::{BufferRefusal, MemoryQuota};
use crate::memory::sealed_file;
use crate::{Mapping, MemoryHandle};

/// The most regions of one client. A key is an index below this, and above that a count of its reuses.
pub(super) const MAX_REGIONS: usize = 1 << 16;
const KEYS: u32 = 1 << 22;
/// Windows are a tebibyte apart.
const WINDOW_BITS: u32 = 40;
const FILE_BYTES: u64 = (KEYS as u64) << WINDOW_BITS;
/// The most regions that one request names.
const REGIONS_PER_REQUEST: usize = 3;

/// A region as the shared list has it. Zero is no region.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Listing(u64);

impl Listing {
    fn key(self) -> u32 {
        (self.0 >> WINDOW_BITS) as u32 % KEYS
    }

    fn index(self) -> usize {
        self.key() as usize % MAX_REGIONS
    }

    fn offset(self) -> u64 {
        u64::from(self.key()) << WINDOW_BITS
    }

    fn bytes(self) -> u64 {
        self.0 % (1 << WINDOW_BITS)
    }
}

/// The agent's side: the regions that it has mapped, by index.
pub(super) struct Windows {
    file: OwnedFd,
    quota: MemoryQuota,
    mapped: Vec<Option<(Listing, Arc<Mapping>)>>,
    mapped_bytes: u64,
    /// All that are still mapped, with those that only an open request holds.
    held: Vec<Weak<Mapping>>,
}

impl Windows {
    pub fn new(quota: MemoryQuota) -> io::Result<Self> {
        // Sizing the file past this limit would raise SIGXFSZ.
        if rustix::process::getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < FILE_BYTES) {
            return Err(io::Error::other(
                "the shm link keeps buffers in a sparse file, which the agent's file size limit forbids; \
                 start it under `ulimit -f unlimited`",
            ));
        }
        Ok(Self {
            file: sealed_file(FILE_BYTES)?,
            quota,
            mapped: Vec::new(),
            mapped_bytes: 0,
            held: Vec::new(),
        })
    }

    pub fn file(&self) -> &OwnedFd {
        &self.file
    }

    /// The handle of `buffer`, if it lies in a region of `list`, which is not trusted.
    pub fn resolve(&mut self, list: &[AtomicU64], buffer: &BufferRef) -> Result<MemoryHandle, BufferRefusal> {
        let index = buffer.key as usize % MAX_REGIONS;
        let listing = Listing(list[index].load(Relaxed));
        let is_inside = buffer.address.checked_add(buffer.bytes).is_some_and(|end| end <= listing.bytes());
        if listing.key() != buffer.key || !is_inside {
            return Err(BufferRefusal::Foreign);
        }
        let mapping = match self.mapped.get(index) {
            Some(Some((known, mapping))) if *known == listing => mapping.clone(),
            _ => self.map(list, listing)?,
        };
        let span = mapping.span().get(buffer.address as usize, buffer.bytes as usize);
        Ok(MemoryHandle::mapped(*buffer, span.ok_or(BufferRefusal::Foreign)?, mapping))
    }

    /// Unmaps up to `most` of the regions that no open request uses. Returns whether there were any.
    pub fn release_unused(&mut self, most: usize) -> bool {
        let unused = |window: &mut Option<_>| window.take_if(|(_, mapping)| Arc::strong_count(mapping) == 1);
        let released = self.mapped.iter_mut().filter_map(unused).take(most);
        let bytes: u64 = released.map(|(listing, _): (Listing, Arc<Mapping>)| listing.bytes()).sum();
        self.mapped_bytes -= bytes;
        bytes > 0
    }

    /// The library keeps its quota itself, so a region beyond that is not one of its buffers.
    #[cold]
    fn map(&mut self, list: &[AtomicU64], listing: Listing) -> Result<Arc<Mapping>, BufferRefusal> {
        let index = listing.index();
        if index >= self.quota.regions as usize {
            return Err(BufferRefusal::Foreign);
        }
        let is_crowded = MemoryQuota::is_crowded(listing.bytes());
        self.mapped.resize(self.mapped.len().max(index + 1), None);
        for (at, (window, listed)) in self.mapped.iter_mut().zip(list).enumerate() {
            if let Some((freed, _)) = window.take_if(|(known, mapping)| {
                at == index
                    || known.0 != listed.load(Relaxed)
                    || (is_crowded && Arc::strong_count(mapping) == 1)
            }) {
                self.mapped_bytes -= freed.bytes();
            }
        }
        if listing.bytes() > self.quota.bytes - self.mapped_bytes {
            return Err(BufferRefusal::Foreign);
        }
        self.held.retain(|mapping| mapping.strong_count() > 0);
        let held_bytes =
            || self.held.iter().flat_map(Weak::upgrade).map(|held| held.span().len() as u64).sum();
        // Of the errors that this library can decode, only that of too many requests has the right remedy.
        let limit = (self.held.len() / REGIONS_PER_REQUEST) as u32;
        let crowded = BufferRefusal::Crowded(Misuse::RequestQuota { limit });
        if is_crowded
            && MemoryQuota::SURE_SHARE.admit(self.held.len(), held_bytes(), listing.bytes()).is_err()
        {
            return Err(crowded);
        }
        let mapping = Mapping::window(self.file.as_fd(), listing.offset(), listing.bytes() as usize)
            .inspect_err(|error| tracing::warn!(%error, "cannot map a client's buffer"))
            .map_err(|_| crowded)?;
        self.mapped_bytes += listing.bytes();
        let mapping = Arc::new(mapping);
        self.held.push(Arc::downgrade(&mapping));
        Ok(self.mapped[index].insert((listing, mapping)).1.clone())
    }

    /// Lets go of everything. Freeing what a killed client left takes about a tenth of a second for each
    /// gibibyte, which other clients should not wait for.
    ///
    /// If the host `has_exited`, the file is also emptied, since a forked child may keep it open. The child has none of
    /// its mappings.
    pub fn release(self, has_exited: bool) {
        const SMALL_BYTES: i64 = 16 << 20;
        let is_large = rustix::fs::fstat(&self.file).is_ok_and(|stat| stat.st_blocks * 512 > SMALL_BYTES);
        let free = move || {
            if has_exited {
                // The kernel frees the pages later if this fails.
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ = rustix::fs::fallocate(&self.file, punch, 0, FILE_BYTES);
            }
            drop(self);
        };
        if is_large { drop(crate::thread::builder("outboard-free").spawn(free)) } else { free() }
    }
}
