//! Copies by the card's DMA engine. They finish in any order.

use std::sync::Arc;
use std::{io, ptr};

use doca_sys::*;

use super::engine::ProgressEngine;
use super::{MemoryMap, OpenDevice, api, failure};

/// More copies at once than this gain nothing.
const MAX_TASKS: u32 = 128;

/// An address in a map.
pub type MapAddress<'a> = (&'a MemoryMap, u64);

/// The tag and the status of each copy that has ended.
type Ended = Vec<(u64, doca_error_t)>;

/// A DOCA DMA context. A failed copy may stop the whole context, so each client has its own. Dropping it ends every
/// copy.
pub struct Dma {
    raw: *mut doca_dma,
    inventory: *mut doca_buf_inventory,
    /// Owned, from a `Box`. The callback appends to it during `doca_pe_progress`.
    ended: *mut Ended,
    engine: ProgressEngine,
    tasks: u32,
    open: u32,
    /// The longest copy.
    pub max_copy_bytes: u64,
    _device: Arc<OpenDevice>,
}

// SAFETY: a context belongs to one thread at a time, and every method takes `&mut self`.
unsafe impl Send for Dma {}

unsafe extern "C" fn on_end(task: *mut doca_dma_task_memcpy, tag: doca_data, ended: doca_data) {
    let Api { common, dma, .. } = api();
    // SAFETY: the task and its buffers are ours again, and nothing else uses the list during progress.
    unsafe {
        let buffers =
            [dma.doca_dma_task_memcpy_get_src(task).cast_mut(), dma.doca_dma_task_memcpy_get_dst(task)];
        let task = dma.doca_dma_task_memcpy_as_task(task);
        (*ended.ptr.cast::<Ended>()).push((tag.u64_, common.doca_task_get_status(task)));
        common.doca_task_free(task);
        for buffer in buffers {
            common.doca_buf_dec_refcount(buffer, ptr::null_mut());
        }
    }
}

impl Dma {
    pub fn new(device: &Arc<OpenDevice>) -> io::Result<Self> {
        // SAFETY: the calls are in the documented order, and `drop` undoes as many as have succeeded.
        unsafe {
            let max_copy_bytes = call!(dma.doca_dma_cap_task_memcpy_get_max_buf_size(device.info(),; _))?;
            let mut this = Self {
                engine: ProgressEngine::new()?,
                raw: call!(dma.doca_dma_create(device.raw,; _))?,
                inventory: ptr::null_mut(),
                ended: Box::into_raw(Box::new(Vec::with_capacity(MAX_TASKS as usize))),
                tasks: 0,
                open: 0,
                max_copy_bytes,
                _device: device.clone(),
            };
            this.tasks = call!(dma.doca_dma_cap_get_max_num_tasks(this.raw,; _))?.min(MAX_TASKS);
            this.inventory = call!(common.doca_buf_inventory_create(2 * this.tasks as usize,; _))?;
            call!(common.doca_buf_inventory_start(this.inventory))?;
            call!(dma.doca_dma_task_memcpy_set_conf(this.raw, Some(on_end), Some(on_end), this.tasks))?;
            this.engine.start(api().dma.doca_dma_as_ctx(this.raw), this.ended.cast())?;
            Ok(this)
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.open < self.tasks
    }

    /// Starts a copy of 1 to `max_copy_bytes`, if there [is room](Self::has_room). A range that leaves its map is
    /// refused. No copy may be started after one has failed.
    ///
    /// # Safety
    /// Both maps must live, and the local bytes be left alone, until `tag` is reported or this is dropped. No
    /// other thread may be using either map.
    pub unsafe fn submit(
        &mut self,
        from: MapAddress<'_>,
        to: MapAddress<'_>,
        bytes: usize,
        tag: u64,
    ) -> io::Result<()> {
        let Api { common, dma, .. } = api();
        // SAFETY: the caller's promise. What a failure leaves behind is still ours to free.
        unsafe {
            let buffer = |(map, address): MapAddress<'_>, filled: usize| {
                let at = address as *mut _;
                call!(common.doca_buf_inventory_buf_get_by_args(self.inventory, map.raw, at, bytes, at, filled,; _))
            };
            let release = |buffer| _ = common.doca_buf_dec_refcount(buffer, ptr::null_mut());
            let from = buffer(from, bytes)?;
            let to = buffer(to, 0).inspect_err(|_| release(from))?;
            call!(dma.doca_dma_task_memcpy_alloc_init(self.raw, from, to, doca_data { u64_: tag },; _))
                .map(|task| dma.doca_dma_task_memcpy_as_task(task))
                .and_then(|task| {
                    call!(common.doca_task_submit(task)).inspect_err(|_| common.doca_task_free(task))
                })
                .inspect_err(|_| [from, to].into_iter().for_each(release))?;
        }
        self.open += 1;
        Ok(())
    }

    /// The tag and the outcome of a copy that has ended. A failure comes before any success that is waiting.
    #[inline]
    pub fn next_finished(&mut self) -> Option<(u64, io::Result<()>)> {
        if self.open == 0 {
            return None;
        }
        // SAFETY: the list is borrowed only outside progress.
        let ended = unsafe {
            while (*self.ended).is_empty() && self.engine.progress() {}
            &mut *self.ended
        };
        let failed = ended.iter().position(|&(_, code)| code != DOCA_SUCCESS);
        let (tag, code) = ended.swap_remove(failed.or(ended.len().checked_sub(1))?);
        self.open -= 1;
        Some((tag, if code == DOCA_SUCCESS { Ok(()) } else { Err(failure("a copy", code)) }))
    }
}

impl Drop for Dma {
    fn drop(&mut self) {
        self.engine.stop();
        // SAFETY: the context is idle, so every task and buffer is back and no callback will run.
        unsafe {
            api().dma.doca_dma_destroy(self.raw);
            if !self.inventory.is_null() {
                api().common.doca_buf_inventory_destroy(self.inventory);
            }
            drop(Box::from_raw(self.ended));
        }
    }
}
