//! Another process's view of an allocator's file: large windows, each of which serves many blocks.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crate::link::{BufferRefusal, MemoryQuota};
use crate::{Mapping, Span};

/// A window's offset and length are multiples of this.
const WINDOW_BYTES: u64 = 256 << 20;

/// The windows that this process has mapped on another's file. The file is not trusted. A window is never stale,
/// because its owner frees memory only by punching holes. Reading a hole commits it, so none is prefaulted.
pub struct FileWindows {
    file: Arc<OwnedFd>,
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
            Ok(file_bytes) => Ok(Self { file: Arc::new(file), file_bytes, quota, windows: Vec::new() }),
            Err(error) => Err((error, file)),
        }
    }

    pub(crate) fn file(&self) -> &Arc<OwnedFd> {
        &self.file
    }

    /// The `bytes` bytes at `offset`, which are valid while the mapping is held.
    #[inline]
    pub fn span(&mut self, offset: u64, bytes: u64) -> Result<(Span, Arc<Mapping>), BufferRefusal> {
        if bytes > self.quota.bytes {
            return Err(BufferRefusal::OverQuota);
        }
        let inside = |(start, mapping): &(u64, Arc<Mapping>)| {
            Some((mapping.span().get(offset.checked_sub(*start)? as usize, bytes as usize)?, mapping.clone()))
        };
        match self.windows.iter().rev().find_map(inside) {
            Some(found) => Ok(found),
            None => inside(self.map(offset, bytes)?).ok_or(BufferRefusal::Foreign),
        }
    }

    /// Unmaps up to `most` of the windows that nothing else holds, the oldest first. Returns whether there were any.
    pub fn release_unused(&mut self, most: usize) -> bool {
        self.windows.extract_if(.., |(_, mapping)| Arc::strong_count(mapping) == 1).take(most).count() > 0
    }

    #[cold]
    fn map(&mut self, offset: u64, bytes: u64) -> Result<&(u64, Arc<Mapping>), BufferRefusal> {
        let start = offset - offset % WINDOW_BYTES;
        let end = offset.checked_add(bytes).and_then(|end| end.checked_next_multiple_of(WINDOW_BYTES));
        let end = end.filter(|&end| end <= self.file_bytes).ok_or(BufferRefusal::Foreign)?;
        // A window is larger than the blocks in it, so the sure share comes on top of the quota.
        let sure = MemoryQuota::SURE_SHARE;
        let quota = MemoryQuota {
            bytes: self.quota.bytes.saturating_add(sure.bytes),
            regions: self.quota.regions.max(sure.regions),
        };
        let fits = |limit: MemoryQuota, windows: &[(u64, Arc<Mapping>)]| {
            let held = windows.iter().map(|(_, mapping)| mapping.span().len() as u64).sum();
            limit.admit(windows.len(), held, end - start).is_ok()
        };
        let refusal = |windows: &[(u64, Arc<Mapping>)]| match MemoryQuota::is_crowded(end - start) {
            _ if !fits(quota, windows) => Err(BufferRefusal::OverQuota),
            true if !fits(sure, windows) => Err(BufferRefusal::Crowded(MemoryQuota::CROWDED)),
            _ => Ok(()),
        };
        if refusal(&self.windows).is_err() {
            self.release_unused(usize::MAX);
            refusal(&self.windows)?;
        }
        let mapping = Mapping::window(self.file.as_fd(), start, (end - start) as usize)
            .inspect_err(|error| tracing::warn!(%error, "cannot map a client's buffer"))
            .map_err(|_| BufferRefusal::Crowded(MemoryQuota::CROWDED))?;
        self.windows.push((start, Arc::new(mapping)));
        Ok(&self.windows[self.windows.len() - 1])
    }
}
