//! Memory that the device can reach.

use std::sync::Arc;
use std::{io, ptr, slice};

use doca_sys::*;

use super::{OpenDevice, api};
use crate::Span;

/// Dropping an exported map ends the card's access. No DMA task of this process may be using a map when it is dropped.
pub struct MemoryMap {
    pub(super) raw: *mut doca_mmap,
    device: Arc<OpenDevice>,
}

// SAFETY: a map is tied to no thread.
unsafe impl Send for MemoryMap {}
// SAFETY: a shared map is used only by `Dma::submit`, whose caller keeps to one thread.
unsafe impl Sync for MemoryMap {}

impl MemoryMap {
    /// The card's own memory.
    ///
    /// # Safety
    /// `memory` must outlive the map.
    pub unsafe fn local(device: &Arc<OpenDevice>, memory: Span) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::start(device, memory, DOCA_ACCESS_FLAG_LOCAL_READ_WRITE) }
    }

    /// The card's own memory, which peers may read and write with the map's key.
    ///
    /// # Safety
    /// `memory` must outlive the map.
    #[cfg(feature = "verbs")]
    pub unsafe fn local_for_rdma(device: &Arc<OpenDevice>, memory: Span) -> io::Result<Self> {
        let access =
            DOCA_ACCESS_FLAG_LOCAL_READ_WRITE | DOCA_ACCESS_FLAG_RDMA_READ | DOCA_ACCESS_FLAG_RDMA_WRITE;
        // SAFETY: the caller's promise.
        unsafe { Self::start(device, memory, access) }
    }

    /// The host's memory, and the export descriptor with which the card can [import](Self::import) it. With
    /// `for_rdma`, the card's queue pairs get the same access as its DMA engine.
    ///
    /// # Safety
    /// `memory` must stay valid for that access while the map lives.
    pub unsafe fn export(
        device: &Arc<OpenDevice>,
        memory: Span,
        writable: bool,
        for_rdma: bool,
    ) -> io::Result<(Self, Vec<u8>)> {
        let (access, rdma_access) = match writable {
            true => (
                DOCA_ACCESS_FLAG_LOCAL_READ_WRITE | DOCA_ACCESS_FLAG_PCI_READ_WRITE,
                DOCA_ACCESS_FLAG_RDMA_READ | DOCA_ACCESS_FLAG_RDMA_WRITE,
            ),
            false => (DOCA_ACCESS_FLAG_PCI_READ_ONLY, DOCA_ACCESS_FLAG_RDMA_READ),
        };
        let access = if for_rdma { access | rdma_access } else { access };
        let mut start = ptr::null();
        // SAFETY: the caller's promise. The export's bytes are the map's, and are copied while it lives.
        unsafe {
            let map = Self::start(device, memory, access)?;
            let len = call!(common.doca_mmap_export_pci(map.raw, map.device.raw, &raw mut start,; _))?;
            Ok((map, slice::from_raw_parts(start.cast(), len).to_vec()))
        }
    }

    /// The host's memory as the card sees it. Its addresses are the host's.
    pub fn import(device: &Arc<OpenDevice>, export: &[u8]) -> io::Result<Self> {
        let (start, len) = (export.as_ptr().cast(), export.len());
        // SAFETY: the call reads `export` and keeps nothing of it.
        let raw =
            unsafe { call!(common.doca_mmap_create_from_export(ptr::null(), start, len, device.raw,; _)) }?;
        Ok(Self { raw, device: device.clone() })
    }

    unsafe fn start(device: &Arc<OpenDevice>, memory: Span, access: u32) -> io::Result<Self> {
        // SAFETY: the calls are in the documented order, and the caller vouches for the memory.
        unsafe {
            let map = Self { raw: call!(common.doca_mmap_create(; _))?, device: device.clone() };
            call!(common.doca_mmap_add_dev(map.raw, device.raw))?;
            call!(common.doca_mmap_set_permissions(map.raw, access))?;
            call!(common.doca_mmap_set_memrange(map.raw, memory.start().cast(), memory.len()))?;
            call!(common.doca_mmap_start(map.raw)).map_err(|error| {
                let bytes = outboard_proto::format_bytes(memory.len() as u64);
                let remedy = "it must be ordinary memory, and fit the limit that `ulimit -l` shows";
                io::Error::other(format!("cannot lock {bytes} for DOCA ({error}); {remedy}"))
            })?;
            Ok(map)
        }
    }
}

impl Drop for MemoryMap {
    fn drop(&mut self) {
        // SAFETY: no buffer points into it, by the promise to `Dma::submit`.
        unsafe { api().common.doca_mmap_destroy(self.raw) };
    }
}
