//! Ends contexts in the background, and holds the process's exit until they have ended.
//!
//! The end of a context waits for requests that were dropped, and for other ranks that depend on this one's progress
//! thread. The garbage collector must not wait for those. Nor must a process that is failing, since its launcher is to
//! learn of that first, and Python's own exit handlers are not told the exit status.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

const POLL_PERIOD: Duration = Duration::from_millis(2);

/// A process id in the upper half, and in the lower half how many of that process's contexts are ending. A forked child
/// thus ignores the count that it inherits.
static ENDING: AtomicU64 = AtomicU64::new(0);

unsafe extern "C" {
    /// glibc's `atexit` whose handler is given the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

fn own_count(ending: u64) -> u64 {
    if ending >> 32 == u64::from(std::process::id()) { ending & u64::from(u32::MAX) } else { 0 }
}

/// Counts as one context that is ending, until it is dropped.
struct Ending;

impl Drop for Ending {
    fn drop(&mut self) {
        ENDING.fetch_sub(1, SeqCst);
    }
}

/// Drops `context` on a thread of its own.
pub fn end_in_background(context: outboard::Context) {
    extern "C" fn wait_if_successful(status: c_int, _: *mut c_void) {
        while status == 0 && own_count(ENDING.load(SeqCst)) > 0 {
            std::thread::sleep(POLL_PERIOD);
        }
    }
    static HANDLER: Once = Once::new();
    // SAFETY: the handler uses nothing of Python, and Python never unloads an extension module.
    HANDLER.call_once(|| _ = unsafe { on_exit(wait_if_successful, std::ptr::null_mut()) });
    let _ = ENDING
        .fetch_update(SeqCst, SeqCst, |old| Some(u64::from(std::process::id()) << 32 | (own_count(old) + 1)));
    let ending = (context, Ending);
    // Without a thread the closure is dropped here, which ends the context too.
    drop(outboard_transport::thread::builder("ob-close").spawn(move || drop(ending)));
}

/// Waits for at most `seconds` until the contexts that nothing holds any more have ended.
#[pyfunction]
pub fn wait_for_contexts(py: Python<'_>, seconds: f64) -> PyResult<()> {
    let started = Instant::now();
    while own_count(ENDING.load(SeqCst)) > 0 && started.elapsed().as_secs_f64() < seconds {
        py.detach(|| std::thread::sleep(POLL_PERIOD));
        py.check_signals()?;
    }
    Ok(())
}
