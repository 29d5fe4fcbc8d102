//! Another process's view of an allocator's file: large windows, each of which serves many blocks.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crate::link::MemoryQuota;
use crate::{Mapping, Span};

/// A window's offset and length are multiples of this.
const WINDOW_BYTES: u64 = 256 << 20;

/// The windows that this process has mapped on another's file. The file is not trusted. A window is never stale,
/// because its owner frees memory only by punching holes. Reading a hole commits it, so none is prefaulted.
pub struct FileWindows {
    file: OwnedFd,
    file_bytes: u64,
    quota: MemoryQuota,
    /// Each window with its offset, the newest last.
    windows: Vec<(u64, Arc<Mapping>)>,
}

impl FileWindows {
    /// Refuses a file that is not safe to map. It hands the file back with the error, because closing such a file may
    /// block.
    pub fn new(file: OwnedFd, quota: MemoryQuota) -> Result<Self, (io::Error, OwnedFd)> {
        match crate::memory::untrusted_file_bytes(file.as_fd()) {
            Ok(file_bytes) => Ok(Self { file, file_bytes, quota, windows: Vec::new() }),
            Err(error) => Err((error, file)),
        }
    }

    /// The `bytes` bytes at `offset`, which are valid while the mapping is held. Returns `None` if they lie outside the
    /// file, or if the quota has no room for them.
    #[inline]
    pub fn span(&mut self, offset: u64, bytes: u64) -> Option<(Span, Arc<Mapping>)> {
        if bytes > self.quota.bytes {
            return None;
        }
        let inside = |(start, mapping): &(u64, Arc<Mapping>)| {
            Some((mapping.span().get(offset.checked_sub(*start)? as usize, bytes as usize)?, mapping.clone()))
        };
        self.windows.iter().rev().find_map(inside).or_else(|| inside(self.map(offset, bytes)?))
    }

    #[cold]
    fn map(&mut self, offset: u64, bytes: u64) -> Option<&(u64, Arc<Mapping>)> {
        let start = offset - offset % WINDOW_BYTES;
        let end = offset.checked_add(bytes)?.checked_next_multiple_of(WINDOW_BYTES)?;
        if end > self.file_bytes {
            return None;
        }
        // A window is larger than the blocks in it, so the sure share comes on top of the quota.
        let sure = MemoryQuota::SURE_SHARE;
        let limit = match MemoryQuota::is_crowded(end - start) {
            true => sure,
            false => MemoryQuota {
                bytes: self.quota.bytes.saturating_add(sure.bytes),
                regions: self.quota.regions.max(sure.regions),
            },
        };
        let fits = |windows: &[(u64, Arc<Mapping>)]| {
            let held = windows.iter().map(|(_, mapping)| mapping.span().len() as u64).sum();
            limit.admit(windows.len(), held, end - start).is_ok()
        };
        if !fits(&self.windows) {
            self.windows.retain(|(_, mapping)| Arc::strong_count(mapping) > 1);
            if !fits(&self.windows) {
                tracing::warn!("refused a client's buffer, since its open requests hold too many mappings");
                return None;
            }
        }
        let mapping = Mapping::window(self.file.as_fd(), start, (end - start) as usize)
            .inspect_err(|error| tracing::warn!(%error, "cannot map a client's buffer"))
            .ok()?;
        self.windows.push((start, Arc::new(mapping)));
        self.windows.last()
    }
}
