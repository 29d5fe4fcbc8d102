//! The calls that start, test, wait for and free requests.

use std::ffi::c_int;
use std::time::Instant;

use super::batch::{Batch, RequestArguments};
use crate::abi::{Handle, Handles, MPI, Request, SUCCESS, Statuses};
use crate::errors::{finish, unavailable};
use crate::layer::{self, Layer};
use crate::library::{function, native};
use crate::request_timer::WaitedRequests;
use crate::requests::PersistentKind;

type Int = *mut c_int;
type Requests = Handles<Request>;

/// Runs a Wait or Test call. `native` passes it to MPI with another array of requests. `with_ours` handles it if one of
/// the layer's requests in it is active. A call with an invalid argument, such as a null pointer in `outputs`, goes to
/// MPI.
///
/// # Safety
/// The arguments must be the application's, with as many statuses as the call has.
#[inline(always)]
unsafe fn wait_or_test(
    arguments: RequestArguments,
    outputs: &[Int],
    native: impl Fn(Requests) -> c_int,
    with_ours: impl FnOnce(&Batch, &dyn Fn() -> c_int) -> c_int,
) -> c_int {
    let RequestArguments { requests, count, completes, .. } = arguments;
    let is_concerned = |layer: &&Layer| {
        layer.requests.any_is_in_use() || layer.habit_timer.has_pending() || layer.profiler.is_some()
    };
    let Some(layer) =
        layer::running().filter(|layer| is_concerned(layer) && !requests.is_null() && count > 0)
    else {
        return native(requests);
    };
    // SAFETY: the caller's promise.
    let run =
        || match layer.requests.any_is_in_use().then(|| unsafe { Batch::new(layer, arguments) }).flatten() {
            None => native(requests),
            Some(batch) if !batch.has_active_request() || outputs.iter().any(|output| output.is_null()) => {
                batch.with_theirs(&native)
            }
            Some(batch) => with_ours(&batch, &|| batch.with_theirs(&native)),
        };
    // SAFETY: the array has `count` entries.
    let request_at = |index| unsafe { requests.get(index) };
    if !completes {
        return run();
    }
    let waited = WaitedRequests { table: &layer.requests, count: count as usize, request_at: &request_at };
    let run = || {
        layer
            .habit_timer
            .time_wait(waited, run, |(habits, collective), timing| habits.add_timing(collective, timing))
    };
    match &layer.profiler {
        Some(profiler) => profiler.time_wait(waited, run),
        None => run(),
    }
}

/// Defines Wait and Test calls. After the arguments come the names of the count, the requests, the statuses and the other
/// outputs. The body gets the [`Batch`], and a closure that makes the same call to MPI with MPI's own requests.
macro_rules! completions {
    ($completes:literal: $(
        $name:literal ($($argument:ident: $type:ty),*) [$count:expr, $requests:ident, $statuses:ident $(, $output:ident)*]
        |$batch:ident, $theirs:pat_param| $body:expr;
    )*) => {$(
        interpose!($name, ($($argument: $type),*), |_native| wait_or_test(
            RequestArguments { requests: $requests, count: $count, statuses: $statuses, completes: $completes },
            &[$($output),*],
            |$requests| match function!(concat!("P", $name) $(, $type)*) {
                Some(function) => function($($argument),*),
                None => unavailable($name),
            },
            |$batch, $theirs| $body,
        ));
    )*};
}

/// `MPI_Testany` on the batch's requests of MPI's own.
///
/// # Safety
/// `count` and `status` must be the arguments of the batch's call.
unsafe fn test_any_of_theirs(batch: &Batch, count: c_int, index: Int, flag: Int, status: Statuses) -> c_int {
    let test = native!("MPI_Testany", c_int, Requests, Int, Int, Statuses);
    // SAFETY: the caller's promise.
    batch.with_theirs(|requests| unsafe { test(count, requests, index, flag, status) })
}

completions! { true:
    "MPI_Wait" (request: Requests, status: Statuses) [1, request, status] |batch, _| batch.wait_one();
    "MPI_Test" (request: Requests, flag: Int, status: Statuses) [1, request, status, flag] |batch, _| batch.test_one(flag);

    "MPI_Waitall" (count: c_int, requests: Requests, statuses: Statuses) [count, requests, statuses]
        |batch, theirs| batch.wait_all(theirs);
    "MPI_Testall" (count: c_int, requests: Requests, flag: Int, statuses: Statuses) [count, requests, statuses, flag]
        |batch, theirs| batch.test_all(flag, theirs);

    "MPI_Waitany" (count: c_int, requests: Requests, index: Int, status: Statuses) [count, requests, status, index]
        |batch, _| {
            let mut at = MPI.undefined;
            let poll = || batch.any(&mut at, |at, flag| test_any_of_theirs(batch, count, at, flag, status));
            let code = batch.until_found(poll);
            *index = at;
            code
        };
    "MPI_Testany" (count: c_int, requests: Requests, index: Int, flag: Int, status: Statuses)
        [count, requests, status, index, flag]
        |batch, _| batch.test_any(index, flag, |at, flag| test_any_of_theirs(batch, count, at, flag, status));

    "MPI_Waitsome" (count: c_int, requests: Requests, found: Int, indices: Int, statuses: Statuses)
        [count, requests, statuses, found, indices]
        |batch, _| {
            let test = native!("MPI_Testsome", c_int, Requests, Int, Int, Statuses);
            let theirs = || batch.with_theirs(|requests| test(count, requests, found, indices, statuses));
            batch.until_found(|| batch.some(found, indices, theirs))
        };
    "MPI_Testsome" (count: c_int, requests: Requests, found: Int, indices: Int, statuses: Statuses)
        [count, requests, statuses, found, indices]
        |batch, theirs| batch.once(batch.some(found, indices, theirs)).0;
}

completions! { false:
    "MPI_Request_get_status_all" (count: c_int, requests: Requests, flag: Int, statuses: Statuses)
        [count, requests, statuses, flag]
        |batch, theirs| batch.test_all(flag, theirs);
    "MPI_Request_get_status_any" (count: c_int, requests: Requests, index: Int, flag: Int, status: Statuses)
        [count, requests, status, index, flag]
        |batch, _| match function!("PMPI_Request_get_status_any", c_int, Requests, Int, Int, Statuses) {
            Some(test) => batch.test_any(index, flag, |at, flag| {
                batch.with_theirs(|requests| test(count, requests, at, flag, status))
            }),
            None => unavailable("MPI_Request_get_status_any"),
        };
    "MPI_Request_get_status_some" (count: c_int, requests: Requests, found: Int, indices: Int, statuses: Statuses)
        [count, requests, statuses, found, indices]
        |batch, theirs| batch.once(batch.some(found, indices, theirs)).0;
}

interpose!("MPI_Request_get_status", (request: Request, flag: Int, status: Statuses), |native| {
    if layer::running().is_none() {
        return native();
    }
    let mut words = [request.bits()];
    let arguments = RequestArguments { requests: Handles::within(&mut words), count: 1, statuses: status, completes: false };
    let get_status = native!("MPI_Request_get_status", Request, Int, Statuses);
    wait_or_test(arguments, &[flag], |requests| get_status(requests.get(0), flag, status), |batch, _| batch.test_one(flag))
});

/// Starts one request, the layer's or MPI's.
///
/// # Safety
/// `request` must point to a request.
unsafe fn start_one(layer: &Layer, request: Requests) -> c_int {
    // SAFETY: the caller's promise.
    let handle = unsafe { request.get(0) };
    let start = layer.profiler.as_ref().map(|profiler| (profiler, Instant::now()));
    let code = match layer.requests.persistent(handle) {
        Some(PersistentKind::Offloaded(entry)) => {
            layer.count(Ok(()));
            finish(entry.start(layer))
        }
        other => {
            if let Some(PersistentKind::Passed(reason)) = other {
                layer.count(Err(reason));
            }
            // SAFETY: the caller's promise.
            unsafe { native!("MPI_Start", Requests)(request) }
        }
    };
    if let Some((profiler, start)) = start.filter(|_| code == SUCCESS) {
        profiler.record_start(handle, start);
    }
    code
}

/// Starts each request in turn, or returns `None` if none concerns the layer.
///
/// # Safety
/// `requests` must be null or have `count` entries.
#[inline]
unsafe fn start(count: c_int, requests: Requests) -> Option<c_int> {
    let layer = layer::running().filter(|layer| layer.requests.any_is_persistent() && !requests.is_null())?;
    let indices = 0..usize::try_from(count).ok()?;
    // SAFETY: the caller's promise.
    indices.clone().find_map(|index| layer.requests.persistent(unsafe { requests.get(index) }))?;
    // SAFETY: the caller's promise.
    let mut codes = indices.map(|index| unsafe { start_one(layer, requests.at(index)) });
    Some(codes.find(|&code| code != SUCCESS).unwrap_or(SUCCESS))
}

interpose!("MPI_Start", (request: Requests), |native| start(1, request).unwrap_or_else(native));
interpose!("MPI_Startall", (count: c_int, requests: Requests), |native| start(count, requests).unwrap_or_else(native));

interpose!("MPI_Request_free", (request: Requests), |native| {
    let Some(layer) = layer::running().filter(|layer| layer.requests.any_is_in_use() && !request.is_null()) else {
        return native();
    };
    let handle = request.get(0);
    let freed = layer.requests.free(handle);
    if let Some(profiler) = layer.profiler.as_ref().filter(|_| !matches!(freed, Some(Err(_)))) {
        profiler.forget(handle);
    }
    freed.map_or_else(native, |result| finish(result.map(|()| request.set(0, MPI.no_request))))
});
