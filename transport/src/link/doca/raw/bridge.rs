//! DOCA's RDMA bridge, which gives the protection domain of a device, and the key that a memory map has in that domain.

use std::ffi::c_void;
use std::sync::Arc;
use std::{io, ptr};

use super::{MemoryMap, OpenDevice, api};
use crate::direct::{KeyGrant, KeyPair};
use crate::{Mapping, Span};

/// The device of a fabric, opened through DOCA. On a card that is not the device of the link, which has no network.
pub struct Bridge(Arc<OpenDevice>);

impl Bridge {
    /// Opens the device with this verbs name.
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        let device = OpenDevice::open_for_bridge(name)?;
        let calls = &api().experimental;
        if calls.doca_rdma_bridge_get_dev_pd.is_err()
            || calls.doca_rdma_bridge_get_buf_mkey.is_err()
            || calls.doca_mmap_get_memrange.is_err()
        {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "this DOCA has no RDMA bridge"));
        }
        Ok(Arc::new(Self(device)))
    }

    /// The `ibv_pd`, which lives as long as the bridge.
    pub fn domain(&self) -> io::Result<*mut c_void> {
        // SAFETY: the device is open, and the library has the function.
        unsafe { call!(experimental.doca_rdma_bridge_get_dev_pd(self.0.raw,; _)) }.map(|domain| domain.cast())
    }

    /// The key of all the host memory that `export` describes.
    pub fn import(&self, export: &[u8]) -> io::Result<KeyGrant> {
        let map = MemoryMap::import(&self.0, export)?;
        let (keys, span) = self.keys_of(&map)?;
        Ok(KeyGrant { keys, span, guard: Box::new(map) })
    }

    /// The key of `bytes` of new memory of this process, which start with `contents`.
    pub fn own_memory(&self, contents: &[u8], bytes: usize) -> io::Result<KeyGrant> {
        let mapping = Mapping::private(bytes.max(contents.len()))?;
        // SAFETY: the mapping is new and long enough, and the guard drops the map before it.
        let map = unsafe {
            ptr::copy_nonoverlapping(contents.as_ptr(), mapping.span().start(), contents.len());
            MemoryMap::local_for_rdma(&self.0, mapping.span())?
        };
        let (keys, span) = self.keys_of(&map)?;
        Ok(KeyGrant { keys, span, guard: Box::new((map, mapping)) })
    }

    /// The bridge gives a key only for a buffer, so this makes one that spans the map. The key belongs to the map.
    fn keys_of(&self, map: &MemoryMap) -> io::Result<(KeyPair, Span)> {
        let mut start = ptr::null_mut();
        // SAFETY: the library has the functions, only this thread uses the map, and all that is made here is destroyed.
        unsafe {
            let bytes = call!(experimental.doca_mmap_get_memrange(map.raw, &raw mut start,; _))?;
            let inventory = call!(common.doca_buf_inventory_create(1,; _))?;
            let key = call!(common.doca_buf_inventory_start(inventory)).and_then(|()| {
                let buffer =
                    call!(common.doca_buf_inventory_buf_get_by_args(inventory, map.raw, start, bytes, start, bytes,; _))?;
                let key = call!(experimental.doca_rdma_bridge_get_buf_mkey(buffer, self.0.raw,; _));
                api().common.doca_buf_dec_refcount(buffer, ptr::null_mut());
                key
            });
            api().common.doca_buf_inventory_destroy(inventory);
            key.map(|key| (KeyPair { local: key, remote: key }, Span::new(start.cast(), bytes)))
        }
    }
}
