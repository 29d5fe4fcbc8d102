//! Requests: their handles, and the calls on them.

use std::cell::{RefCell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use outboard::Persistent;

use crate::arguments::{duration, non_null};
use crate::context::outboard_context;
use crate::status::{CallError, OUTBOARD_ERROR_BUSY, Result, guard, outboard_status};

/// A timeout that never ends.
pub const OUTBOARD_FOREVER: u64 = u64::MAX;

/// The most handles that a thread keeps for reuse.
const MAX_FREE_HANDLES: usize = 1024;

thread_local! {
    /// The memory of freed handles, so that a post does not allocate.
    #[allow(clippy::vec_box)]
    static FREE_HANDLES: RefCell<Vec<Box<MaybeUninit<outboard_request>>>> = const { RefCell::new(Vec::new()) };
}

/// A collective that is running, has finished, or is set up to be started.
pub struct outboard_request {
    persistent: UnsafeCell<Persistent<()>>,
    /// Whether a thread is using `persistent`. The flag is set under `OUTBOARD_THREADS_MULTIPLE`, and by
    /// `outboard_request_wait_any`.
    is_entered: AtomicBool,
    is_persistent: bool,
    owner: outboard_context,
}

/// Clears a request's `is_entered` flag when it is dropped, even after a panic.
struct EntryGuard<'a>(&'a AtomicBool);

impl Drop for EntryGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

impl outboard_request {
    #[inline]
    pub(crate) fn handle(
        persistent: Persistent<()>,
        owner: &outboard_context,
        is_persistent: bool,
    ) -> *mut Self {
        let memory = FREE_HANDLES.try_with(|free_handles| free_handles.borrow_mut().pop()).ok().flatten();
        let request = Self {
            persistent: persistent.into(),
            is_entered: false.into(),
            is_persistent,
            owner: owner.clone(),
        };
        Box::into_raw(Box::write(memory.unwrap_or_else(Box::new_uninit), request))
    }
}

/// Makes this thread the only user of a request until the guard is dropped. It checks for another user only if
/// `is_contended` is true or the context is shared between threads.
///
/// # Safety
/// `request` is null or stays live for `'a`.
#[inline]
unsafe fn claim<'a>(
    request: *const outboard_request,
    is_contended: bool,
) -> Result<(&'a outboard_request, EntryGuard<'a>)> {
    // SAFETY: a handle is null or live. All that changes in it is in a cell.
    let request = non_null(unsafe { request.as_ref() }, "request")?;
    request.owner.check()?;
    if (is_contended || request.owner.is_shared) && request.is_entered.swap(true, Acquire) {
        let message = "another thread is using this request, or the call names it twice";
        return Err(CallError::new(OUTBOARD_ERROR_BUSY, message));
    }
    Ok((request, EntryGuard(&request.is_entered)))
}

/// Runs `body` as the only user of a request.
///
/// # Safety
/// Under `OUTBOARD_THREADS_SINGLE`, no other thread is using it.
#[inline]
unsafe fn enter<T>(
    request: *const outboard_request,
    body: impl FnOnce(&mut Persistent<()>, bool) -> Result<T>,
) -> Result<T> {
    // SAFETY: the header's rules for handles.
    let (request, _guard) = unsafe { claim(request, false) }?;
    // SAFETY: the flag or the caller's promise keeps other threads out, and `body` calls no code of the program.
    body(unsafe { &mut *request.persistent.get() }, request.is_persistent)
}

/// Posts a persistent request. Each start counts as one call in the team's order of calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_start(request: *mut outboard_request) -> outboard_status {
    let start = |persistent: &mut Persistent<()>, is_persistent| match is_persistent {
        true => Ok(persistent.start()?),
        false => Err(CallError::argument("only a request from outboard_persistent can be started")),
    };
    // SAFETY: the header's rules for handles and threads.
    guard(|| unsafe { enter(request, start) })
}

/// Sets done to whether the request has finished, or returns its error if it has failed. The output is valid once
/// done is true, and done is true only if the status is OUTBOARD_OK. In offload mode the collective makes progress
/// whether or not this is called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_test(
    request: *mut outboard_request,
    done: Option<&mut MaybeUninit<bool>>,
) -> outboard_status {
    guard(|| {
        let done = non_null(done, "done")?.write(false);
        // SAFETY: the header's rules for handles and threads.
        *done = unsafe { enter(request, |persistent, _| Ok(persistent.test()?)) }?;
        Ok(())
    })
}

/// Waits until the request has finished or failed. The wait polls briefly and then sleeps. It does not free the
/// request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_wait(request: *mut outboard_request) -> outboard_status {
    // SAFETY: the header's rules for handles and threads.
    guard(|| unsafe { enter(request, |persistent, _| Ok(persistent.wait()?)) })
}

/// Like outboard_request_test, but first waits for at most timeout_ms. A request that has not finished keeps
/// running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_wait_timeout(
    request: *mut outboard_request,
    timeout_ms: u64,
    done: Option<&mut MaybeUninit<bool>>,
) -> outboard_status {
    guard(|| {
        let done = non_null(done, "done")?.write(false);
        // SAFETY: the header's rules for handles and threads.
        *done =
            unsafe { enter(request, |persistent, _| Ok(persistent.wait_timeout(duration(timeout_ms))?)) }?;
        Ok(())
    })
}

/// Waits for at most timeout_ms until one of count requests has finished or failed. It sets index to the first that
/// has, and returns that request's status. It skips NULL entries, so replace a request with NULL once it is dealt with.
/// If none ends in time, or all are NULL, index is count. It frees no request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_wait_any(
    requests: *const *mut outboard_request,
    count: usize,
    timeout_ms: u64,
    index: Option<&mut MaybeUninit<usize>>,
) -> outboard_status {
    guard(|| {
        let index = non_null(index, "index")?.write(count);
        non_null((count == 0 || !requests.is_null()).then_some(()), "requests")?;
        let mut claimed = Vec::new();
        for at in 0..count {
            // SAFETY: the array has `count` entries, each of them null or a live handle.
            unsafe {
                let request = requests.add(at).read();
                if !request.is_null() {
                    claimed.push((at, claim(request, true)?));
                }
            }
        }
        // SAFETY: each request's flag keeps other threads out, and shows that it is listed only once.
        let mut persistents: Vec<_> =
            claimed.iter().map(|(_, (request, _))| unsafe { &mut *request.persistent.get() }).collect();
        if let Some(ended) = outboard::wait_any(
            persistents.iter_mut().map(|persistent| &mut **persistent),
            duration(timeout_ms),
        ) {
            *index = claimed[ended].0;
            persistents[ended].wait()?;
        }
        Ok(())
    })
}

/// Sets released to whether the request is released, which means that nothing will touch its buffers again. A
/// request that has finished is released. A failed one is released only once the agent has acknowledged the
/// failure, has lost access to the buffers, or is known to be dead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_is_released(
    request: *mut outboard_request,
    released: Option<&mut MaybeUninit<bool>>,
) -> outboard_status {
    guard(|| {
        let released = non_null(released, "released")?.write(false);
        // SAFETY: the header's rules for handles and threads.
        *released = unsafe { enter(request, |persistent, _| Ok(persistent.is_released())) }?;
        Ok(())
    })
}

/// Frees a request. A NULL handle is ignored. If the request is not released yet, it returns OUTBOARD_ERROR_BUSY,
/// and the request stays valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_free(request: *mut outboard_request) -> outboard_status {
    guard(|| {
        let Some(request) = NonNull::new(request) else { return Ok(()) };
        // SAFETY: the header's rules for handles and threads.
        if !unsafe { enter(request.as_ptr(), |persistent, _| Ok(persistent.is_released())) }? {
            let message = "the agent may still use this request's buffers; wait for it, or after an error until \
                           outboard_request_is_released";
            return Err(CallError::new(OUTBOARD_ERROR_BUSY, message));
        }
        // SAFETY: it came from `Box::into_raw`, and the program gives it up. The box that is kept counts as empty.
        let memory = unsafe {
            request.drop_in_place();
            Box::from_raw(request.as_ptr().cast::<MaybeUninit<outboard_request>>())
        };
        let keep = |free_handles: &RefCell<Vec<_>>| {
            let mut free_handles = free_handles.borrow_mut();
            if free_handles.len() < MAX_FREE_HANDLES {
                free_handles.push(memory);
            }
        };
        FREE_HANDLES.try_with(keep).ok();
        Ok(())
    })
}
