//! A DOCA progress engine with one context.

use std::ffi::c_void;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use doca_sys::*;

use super::{api, status};
use crate::backoff::{Backoff, SleepRange};

/// How long a context may take to flush its tasks before that is reported.
const STOP_WARNING_AFTER: Duration = Duration::from_secs(5);
const STOP_SLEEPS: SleepRange = SleepRange::new(Duration::ZERO, Duration::from_millis(10), 8);

/// The owner must [stop](Self::stop) and destroy the context before it drops the engine.
pub struct ProgressEngine {
    pub raw: *mut doca_pe,
    context: *mut doca_ctx,
}

impl ProgressEngine {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the one argument is an output.
        Ok(Self { raw: unsafe { call!(common.doca_pe_create(; _)) }?, context: ptr::null_mut() })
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
