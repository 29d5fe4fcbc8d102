//! A completion queue, with the channel on which to sleep for it.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, io};

use outboard_verbs_sys as sys;

use super::{Adapter, created, set_nonblocking, status};
use crate::verbs::send_queue::SendId;
use crate::verbs::shortage::RdmaResource;

/// How many completions one poll takes.
const BATCH: usize = 32;

/// The size of an entry on common adapters.
const ENTRY_BYTES: u64 = 64;

/// Set in the `wr_id` of a receive. Bits 32 to 62 are the queue pair's tag, and the low half is a [`SendId`].
pub(super) const RECEIVE: u64 = 1 << 63;

/// One work completion.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Finished {
    /// The tag that the queue pair was made with.
    pub tag: u32,
    /// The queue pair's number, which tells it from an earlier queue pair with the same tag.
    pub queue_pair: u32,
    pub result: Result<Done, CompletionError>,
}

/// A work request that succeeded.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Done {
    /// The request of the send queue with this id, and so every request that was posted before it.
    Sent { id: SendId },
    /// The oldest posted receive.
    Received { bytes: u32, immediate: u32 },
}

/// A work request that failed. Its queue pair is in the error state from then on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CompletionError {
    status: u32,
    vendor: u32,
}

impl CompletionError {
    /// Whether the retries ran out, because the peer's queue pair is gone or cannot be reached.
    pub fn is_retry_exceeded(self) -> bool {
        self.status == sys::IBV_WC_RETRY_EXC_ERR
    }
}

impl fmt::Display for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.status {
            sys::IBV_WC_RETRY_EXC_ERR => "the other end does not answer",
            sys::IBV_WC_REM_ACCESS_ERR => "a request named memory that the other end has not registered",
            sys::IBV_WC_WR_FLUSH_ERR => "the adapter closed the connection",
            _ => "a request failed",
        };
        // SAFETY: the call returns a static string for any value.
        let name = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(self.status)) }.to_string_lossy();
        write!(f, "{meaning} ({name}, vendor code {:#x})", self.vendor)
    }
}

struct CompletionChannel {
    raw: NonNull<sys::ibv_comp_channel>,
    adapter: Arc<Adapter>,
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        if !self.adapter.device.is_inherited() {
            // SAFETY: its one queue is gone, or was never made.
            unsafe { sys::ibv_destroy_comp_channel(self.raw.as_ptr()) };
        }
    }
}

/// A completion queue. An overflow is fatal to it, and not every firmware can resize it, so it is made with room
/// for all that can be outstanding.
pub(crate) struct CompletionQueue {
    pub(super) raw: NonNull<sys::ibv_cq>,
    channel: CompletionChannel,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub fn new(adapter: &Arc<Adapter>, entries: u32) -> io::Result<Arc<Self>> {
        let device = &adapter.device;
        let refused =
            |error| device.refused(error, RdmaResource::CompletionQueue(u64::from(entries) * ENTRY_BYTES));
        // SAFETY: the context is open.
        let raw = created(unsafe { sys::ibv_create_comp_channel(device.context()) }).map_err(refused)?;
        let channel = CompletionChannel { raw, adapter: adapter.clone() };
        // SAFETY: the context is open, and the channel outlives the queue.
        let raw =
            unsafe { sys::ibv_create_cq(device.context(), entries as i32, ptr::null_mut(), raw.as_ptr(), 0) };
        let queue = Self { raw: created(raw).map_err(refused)?, channel };
        set_nonblocking(queue.fd())?;
        Ok(Arc::new(queue))
    }

    /// Hands one batch of completions to `handle`, and says whether there may be more. It makes no
    /// system call, and the provider's barrier makes received data visible.
    #[inline]
    pub fn poll(&self, mut handle: impl FnMut(Finished)) -> io::Result<bool> {
        let poll = self.channel.adapter.device.ops().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        let mut batch = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; BATCH];
        // SAFETY: the queue is alive, and the batch has room for as many as the call is told.
        let count = unsafe { poll(self.raw.as_ptr(), BATCH as i32, batch.as_mut_ptr().cast()) };
        let count =
            usize::try_from(count).map_err(|_| io::Error::other("the completion queue has failed"))?;
        for entry in &batch[..count] {
            // SAFETY: the provider has filled the entry. Each accessor reads only fields that are set
            // for the status and the flags in question.
            let entry = unsafe { entry.assume_init_ref() };
            let id = entry.wr_id;
            let result = match entry.status {
                sys::IBV_WC_SUCCESS if id & RECEIVE == 0 => Ok(Done::Sent { id: SendId(id as u32) }),
                sys::IBV_WC_SUCCESS => Ok(Done::Received {
                    bytes: entry.byte_len,
                    immediate: if entry.wc_flags & sys::IBV_WC_WITH_IMM == 0 {
                        0
                    } else {
                        u32::from_be(entry.imm_data)
                    },
                }),
                status => Err(CompletionError { status, vendor: entry.vendor_err }),
            };
            handle(Finished { tag: ((id & !RECEIVE) >> 32) as u32, queue_pair: entry.qp_num, result });
        }
        Ok(count == BATCH)
    }

    /// Requests a completion event, which makes [`fd`](Self::fd) readable, for the next completion. With
    /// `receives_only` that is the next solicited receive or failure. Earlier completions raise none, so poll once more
    /// before sleeping.
    pub fn arm(&self, receives_only: bool) -> io::Result<()> {
        let arm = self.channel.adapter.device.ops().req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue is alive.
        status(unsafe { arm(self.raw.as_ptr(), receives_only.into()) })
    }

    /// Reads the completion event that made [`fd`](Self::fd) readable, and says whether there was one.
    pub fn take_event(&self) -> bool {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and does not block. An event that is not acknowledged would hold
        // up the queue's destruction.
        unsafe {
            let has_event = sys::ibv_get_cq_event(self.channel.raw.as_ptr(), &mut queue, &mut context) == 0;
            if has_event {
                sys::ibv_ack_cq_events(queue, 1);
            }
            has_event
        }
    }

    pub fn adapter(&self) -> &Arc<Adapter> {
        &self.channel.adapter
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw.as_ptr()).fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if !self.channel.adapter.device.is_inherited() {
            // SAFETY: its queue pairs hold it, so none is left.
            unsafe { sys::ibv_destroy_cq(self.raw.as_ptr()) };
        }
    }
}
