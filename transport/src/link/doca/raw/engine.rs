//! A DOCA progress engine with one context.
//!
//! In DOCA's default event mode, an engine that is armed skips the contexts that have had no event. The order must
//! therefore be arm, wait, clear, and then progress until nothing happens. [`ProgressEngine::progress`] clears an armed
//! engine first, so no caller can get that wrong.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use doca_sys::*;
use rustix::event::PollFlags;

use super::{api, status};
use crate::backoff::{Backoff, SleepRange};
use crate::link::process::is_ready;

/// How long a context may take to flush its tasks before that is reported.
const STOP_WARNING_AFTER: Duration = Duration::from_secs(5);
const STOP_SLEEPS: SleepRange = SleepRange::new(Duration::ZERO, Duration::from_millis(10), 8);

/// The owner must [stop](Self::stop) and destroy the context before it drops the engine.
pub struct ProgressEngine {
    raw: *mut doca_pe,
    context: *mut doca_ctx,
    /// The notification handle, or -1 for an engine that never sleeps.
    handle: i32,
    is_armed: bool,
    /// Whether the handle has ever been readable. NVIDIA's guide does not promise that for Comch.
    has_notified: bool,
}

impl ProgressEngine {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the one argument is an output.
        let raw = unsafe { call!(common.doca_pe_create(; _)) }?;
        Ok(Self { raw, context: ptr::null_mut(), handle: -1, is_armed: false, has_notified: false })
    }

    /// An engine that can be [armed](Self::arm).
    pub fn with_notifications() -> io::Result<Self> {
        let (mut engine, functions) = (Self::new()?, &api().experimental);
        // SAFETY: the engine is alive, and the experimental function is called only if it exists.
        unsafe {
            // In this mode progress never skips a context. The default mode works too, so a refusal is no error.
            if functions.doca_pe_set_event_mode.is_ok() {
                functions.doca_pe_set_event_mode(engine.raw, DOCA_PE_EVENT_MODE_PROGRESS_ALL);
            }
            engine.handle = call!(common.doca_pe_get_notification_handle(engine.raw,; _))?;
        }
        Ok(engine)
    }

    /// Asks for [`fd`](Self::fd) to become readable at the next event, or at one that is waiting. Returns whether that
    /// is known to work. The request lasts until the next call of [`progress`](Self::progress).
    pub fn arm(&mut self) -> bool {
        // SAFETY: the engine is alive.
        self.is_armed =
            self.is_armed || unsafe { call!(common.doca_pe_request_notification(self.raw)) }.is_ok();
        self.is_armed && self.has_notified
    }

    pub fn is_armed(&self) -> bool {
        self.is_armed
    }

    #[cold]
    fn clear(&mut self) {
        self.has_notified = self.has_notified || is_ready(self.fd(), PollFlags::IN).unwrap_or(false);
        // SAFETY: this is the engine's own handle.
        unsafe { api().common.doca_pe_clear_notification(self.raw, self.handle) };
        self.is_armed = false;
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        assert!(self.handle >= 0, "the engine has notifications");
        // SAFETY: the handle is open for the engine's life.
        unsafe { BorrowedFd::borrow_raw(self.handle) }
    }

    /// Starts `context`, whose callbacks get `data`. A Comch client is still starting afterwards.
    ///
    /// # Safety
    /// The context must be idle and configured, and it and `data` must live until it has been stopped.
    pub unsafe fn start(&mut self, context: *mut doca_ctx, data: *mut c_void) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            call!(common.doca_ctx_set_user_data(context, doca_data { ptr: data }))?;
            call!(common.doca_pe_connect_ctx(self.raw, context))?;
            self.context = context;
            match api().common.doca_ctx_start(context) {
                DOCA_ERROR_IN_PROGRESS => Ok(()),
                code => status("doca_ctx_start", code),
            }
        }
    }

    /// Runs callbacks, and says whether there were any.
    #[inline]
    pub fn progress(&mut self) -> bool {
        if self.is_armed {
            self.clear();
        }
        // SAFETY: the engine is alive, and no callback can reach it.
        unsafe { api().common.doca_pe_progress(self.raw) != 0 }
    }

    #[inline]
    pub fn state(&self) -> doca_ctx_states {
        if self.context.is_null() {
            return DOCA_CTX_STATE_IDLE;
        }
        // SAFETY: the context lives until it has been stopped.
        unsafe { call!(common.doca_ctx_get_state(self.context,; _)) }.unwrap_or(DOCA_CTX_STATE_IDLE)
    }

    /// Returns once the context is idle, which is the only proof that the device has let go of its memory.
    pub fn stop(&mut self) {
        if matches!(self.state(), DOCA_CTX_STATE_STARTING | DOCA_CTX_STATE_RUNNING) {
            // SAFETY: the context is alive. Its state says how the call went.
            unsafe { api().common.doca_ctx_stop(self.context) };
        }
        let (started, mut reported, mut backoff) = (Instant::now(), false, Backoff::default());
        while self.state() != DOCA_CTX_STATE_IDLE {
            if self.progress() {
                continue;
            }
            if started.elapsed() > STOP_WARNING_AFTER && !std::mem::replace(&mut reported, true) {
                tracing::error!(
                    "a DOCA context has not stopped in {STOP_WARNING_AFTER:?}; the device may have hung"
                );
            }
            thread::sleep(backoff.next_sleep(STOP_SLEEPS));
        }
        self.context = ptr::null_mut();
    }
}

impl Drop for ProgressEngine {
    fn drop(&mut self) {
        // SAFETY: its context has been destroyed.
        unsafe { api().common.doca_pe_destroy(self.raw) };
    }
}
