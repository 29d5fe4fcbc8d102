//! Requests: their handles, and the calls on them.

use std::cell::{RefCell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use outboard::Persistent;

use crate::arguments::{duration, given};
use crate::context::outboard_context;
use crate::status::{Failure, OUTBOARD_ERROR_BUSY, Result, guard, outboard_status};

/// A timeout that never ends.
pub const OUTBOARD_FOREVER: u64 = u64::MAX;

/// The most handles that a thread keeps for reuse.
const SPARE_HANDLES: usize = 1024;

thread_local! {
    /// The memory of freed handles, so that a post does not allocate.
    #[allow(clippy::vec_box)]
    static SPARE: RefCell<Vec<Box<MaybeUninit<outboard_request>>>> = const { RefCell::new(Vec::new()) };
}

/// A collective that is running, has finished, or is set up to be started.
pub struct outboard_request {
    operation: UnsafeCell<Persistent<()>>,
    /// Whether a thread is using `operation`. It is kept only in a shared context.
    is_entered: AtomicBool,
    is_persistent: bool,
    owner: outboard_context,
}

/// Lets the next thread into a request, also after a panic.
struct Exit<'a>(&'a AtomicBool);

impl Drop for Exit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

impl outboard_request {
    #[inline]
    pub(crate) fn handle(
        operation: Persistent<()>,
        owner: &outboard_context,
        is_persistent: bool,
    ) -> *mut Self {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
        let request = Self {
            operation: operation.into(),
            is_entered: false.into(),
            is_persistent,
            owner: owner.clone(),
        };
        Box::into_raw(Box::write(spare.unwrap_or_else(Box::new_uninit), request))
    }
}

/// Makes this thread the only user of a request until the `Exit` is dropped. The flag is used if `is_contended` or
/// if the context is shared.
///
/// # Safety
/// `request` is null or stays live for `'a`.
#[inline]
unsafe fn claim<'a>(
    request: *const outboard_request,
    is_contended: bool,
) -> Result<(&'a outboard_request, Exit<'a>)> {
    // SAFETY: a handle is null or live. All that changes in it is in a cell.
    let request = given(unsafe { request.as_ref() }, "request")?;
    request.owner.check()?;
    if (is_contended || request.owner.is_shared) && request.is_entered.swap(true, Acquire) {
        let message = "another thread is using this request, or the call names it twice";
        return Err(Failure::new(OUTBOARD_ERROR_BUSY, message));
    }
    Ok((request, Exit(&request.is_entered)))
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
    let (request, _exit) = unsafe { claim(request, false) }?;
    // SAFETY: the flag or the caller's promise keeps other threads out, and `body` calls no code of the program.
    body(unsafe { &mut *request.operation.get() }, request.is_persistent)
}

/// Posts a persistent request. Starts count in the order of the team's calls like any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_start(request: *mut outboard_request) -> outboard_status {
    let start = |operation: &mut Persistent<()>, is_persistent| match is_persistent {
        true => Ok(operation.start()?),
        false => Err(Failure::argument("only a request from outboard_persistent can be started")),
    };
    // SAFETY: the header's rules for handles and threads.
    guard(|| unsafe { enter(request, start) })
}

/// Says whether it has finished, and gives its error if it has failed. In offload mode it needs no call to make
/// progress. The output is valid once done is true, which it is only with OUTBOARD_OK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_test(
    request: *mut outboard_request,
    done: Option<&mut MaybeUninit<bool>>,
) -> outboard_status {
    guard(|| {
        let done = given(done, "done")?.write(false);
        // SAFETY: the header's rules for handles and threads.
        *done = unsafe { enter(request, |operation, _| Ok(operation.test()?)) }?;
        Ok(())
    })
}

/// Waits until it has finished or failed, spinning briefly and then sleeping. It does not free the request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_wait(request: *mut outboard_request) -> outboard_status {
    // SAFETY: the header's rules for handles and threads.
    guard(|| unsafe { enter(request, |operation, _| Ok(operation.wait()?)) })
}

/// outboard_request_test, after waiting for at most timeout_ms. The request goes on if it has not finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_wait_timeout(
    request: *mut outboard_request,
    timeout_ms: u64,
    done: Option<&mut MaybeUninit<bool>>,
) -> outboard_status {
    guard(|| {
        let done = given(done, "done")?.write(false);
        // SAFETY: the header's rules for handles and threads.
        *done = unsafe { enter(request, |operation, _| Ok(operation.wait_timeout(duration(timeout_ms))?)) }?;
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
        let index = given(index, "index")?.write(count);
        given((count == 0 || !requests.is_null()).then_some(()), "requests")?;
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
        let mut operations: Vec<_> =
            claimed.iter().map(|(_, (request, _))| unsafe { &mut *request.operation.get() }).collect();
        if let Some(ended) =
            outboard::wait_any(operations.iter_mut().map(|operation| &mut **operation), duration(timeout_ms))
        {
            *index = claimed[ended].0;
            operations[ended].wait()?;
        }
        Ok(())
    })
}

/// Says whether its buffers have come back: nothing will touch them again. That is so once it has finished. After a
/// failure it can take until the agent has acknowledged, has lost access or is known to be dead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_is_released(
    request: *mut outboard_request,
    released: Option<&mut MaybeUninit<bool>>,
) -> outboard_status {
    guard(|| {
        let released = given(released, "released")?.write(false);
        // SAFETY: the header's rules for handles and threads.
        *released = unsafe { enter(request, |operation, _| Ok(operation.is_released())) }?;
        Ok(())
    })
}

/// Frees a request, or does nothing with NULL. If its buffers have not come back it gives OUTBOARD_ERROR_BUSY, and
/// the request stays valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outboard_request_free(request: *mut outboard_request) -> outboard_status {
    guard(|| {
        let Some(request) = NonNull::new(request) else { return Ok(()) };
        // SAFETY: the header's rules for handles and threads.
        if !unsafe { enter(request.as_ptr(), |operation, _| Ok(operation.is_released())) }? {
            let message = "the agent may still use this request's buffers; wait for it, or after an error until \
                           outboard_request_is_released";
            return Err(Failure::new(OUTBOARD_ERROR_BUSY, message));
        }
        // SAFETY: it came from `Box::into_raw`, and the program gives it up. The box that is kept counts as empty.
        let memory = unsafe {
            request.drop_in_place();
            Box::from_raw(request.as_ptr().cast::<MaybeUninit<outboard_request>>())
        };
        let keep = |spare: &RefCell<Vec<_>>| {
            let mut spare = spare.borrow_mut();
            if spare.len() < SPARE_HANDLES {
                spare.push(memory);
            }
        };
        SPARE.try_with(keep).ok();
        Ok(())
    })
}
