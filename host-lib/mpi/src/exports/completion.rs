//! The calls that start, test, wait for and free requests.
//!
//! To MPI, the layer's requests look inactive. So each call here lets MPI handle the whole array of requests, and then
//! adds the state of the layer's own.

use std::ffi::c_int;

use crate::abi::{MPI, Request, SUCCESS, Status};
use crate::errors::{MpiError, finish};
use crate::layer::{self, Layer};
use crate::library::native;
use crate::requests::{PersistentKind, RequestEntry};
use crate::waiter::Waiter;

/// The arguments of a Wait or Test call whose requests include at least one active request of the layer's.
struct Batch {
    layer: &'static Layer,
    requests: *mut Request,
    count: usize,
    /// This is null if the application ignores the statuses.
    statuses: *mut Status,
    /// False for the `MPI_Request_get_status` calls, which leave requests as they are.
    completes: bool,
}

/// The result of polling a batch once.
enum PollOutcome {
    /// A request has finished, or MPI has failed. The value is the call's return code.
    Found(c_int),
    /// Nothing has finished. The flag says whether one of MPI's own requests is active.
    Nothing(bool),
}

impl Batch {
    /// Returns `None` if MPI should handle the whole call: none of the requests is an active one of the layer's, or an
    /// argument is invalid, such as a null pointer in `outputs`.
    ///
    /// # Safety
    /// The pointers must be the application's arguments, with as many statuses as the call has.
    #[inline]
    unsafe fn new(
        count: c_int,
        requests: *mut Request,
        statuses: *mut Status,
        outputs: &[*mut c_int],
    ) -> Option<Self> {
        let layer = layer::running().filter(|layer| layer.requests.any_is_active())?;
        if requests.is_null() || outputs.iter().any(|output| output.is_null()) {
            return None;
        }
        let is_ignored = [MPI.no_status, MPI.no_statuses].contains(&statuses.addr());
        let statuses = if is_ignored { std::ptr::null_mut() } else { statuses };
        let batch = Self { layer, requests, count: count.try_into().ok()?, statuses, completes: true };
        let has_ours = batch.ours().next().is_some();
        has_ours.then_some(batch)
    }

    fn without_completing(self) -> Self {
        Self { completes: false, ..self }
    }

    /// The layer's active requests, with their indices.
    #[inline]
    fn ours(&self) -> impl Iterator<Item = (usize, &'static RequestEntry)> {
        (0..self.count).filter_map(|index| {
            // SAFETY: the array has `count` entries.
            Some((index, self.layer.requests.active(unsafe { *self.requests.add(index) })?))
        })
    }

    /// The status at `position`, which must be in range, or `None` if statuses are ignored.
    #[inline]
    fn status(&self, position: usize) -> Option<*mut Status> {
        (!self.statuses.is_null()).then(|| self.statuses.wrapping_add(position))
    }

    /// Reports the request at `index` as complete. The error field of its status is left as it is.
    #[inline]
    fn report(&self, index: usize, entry: &'static RequestEntry, position: usize) {
        // SAFETY: the call has that request and that status. The latter may be uninitialised, so it is only copied.
        unsafe {
            if let Some(status) = self.status(position) {
                let error = (&raw mut (*status).error).cast::<std::mem::MaybeUninit<c_int>>();
                let kept = error.read();
                status.write(self.layer.empty_status);
                error.write(kept);
            }
            if self.completes {
                *self.requests.add(index) = self.layer.requests.complete(entry);
            }
        }
    }

    fn set_error(&self, position: usize, code: c_int) {
        // SAFETY: the call has that status.
        self.status(position).into_iter().for_each(|status| unsafe { (*status).error = code });
    }

    /// Finishes a call that has an array of statuses, and returns its code. `filled` statuses have been written, and
    /// MPI returned `code`. Any `failures` go into their statuses, and the first is raised.
    fn finish_statuses(&self, code: c_int, filled: usize, failures: &[(usize, MpiError)]) -> c_int {
        let Some((_, first)) = failures.first() else { return code };
        if code == SUCCESS {
            (0..filled).for_each(|position| self.set_error(position, SUCCESS));
        }
        failures.iter().for_each(|(position, failure)| self.set_error(*position, failure.code));
        first.raise();
        MPI.err_in_status
    }

    /// Whether MPI's return code means that it has looked at the requests.
    fn was_accepted(code: c_int) -> bool {
        code == SUCCESS || crate::abi::error_class(code) == MPI.err_in_status
    }

    /// Waits for all of the layer's requests, after MPI has reported its own with `code`. MPI's requests go first,
    /// since only they need this rank in order to make progress.
    fn report_all(&self, code: c_int) -> c_int {
        let mut failures = Vec::new();
        for (index, entry) in self.ours().filter(|_| Self::was_accepted(code)) {
            failures.extend(entry.wait(self.layer).err().map(|failure| (index, failure)));
            self.report(index, entry, index);
            self.set_error(index, SUCCESS);
        }
        self.finish_statuses(code, self.count, &failures)
    }

    /// Queries MPI's own requests in turn, up to the first that is unfinished. The file requests of MPICH 5 make
    /// progress only when they are queried.
    fn progress_native_requests(&self) {
        let get_status = native!("MPI_Request_get_status", Request, &mut c_int, usize);
        for index in 0..self.count {
            let mut is_complete = 0;
            // SAFETY: the array has `count` entries, and the call changes none of them.
            unsafe { get_status(*self.requests.add(index), &mut is_complete, MPI.no_status) };
            if is_complete == 0 {
                return;
            }
        }
    }

    /// Makes MPI test its own requests, because the file requests of MPICH 4 make progress only then. A request that
    /// never finishes is added to the array, so that `MPI_Testall` completes none of them unless one has failed.
    fn test_native_requests(&self) -> c_int {
        // SAFETY: the array has `count` entries, which are this call's alone.
        let given = unsafe { std::slice::from_raw_parts_mut(self.requests, self.count) };
        let is_theirs =
            |&request: &Request| request != MPI.no_request && self.layer.requests.active(request).is_none();
        if !given.iter().any(is_theirs) {
            return SUCCESS;
        }
        let test = native!("MPI_Testall", c_int, Requests, &mut c_int, Statuses);
        let tested = Request::with_unfinished(|unfinished| {
            let mut requests = [given, &[unfinished][..]].concat();
            let mut statuses = vec![self.layer.empty_status; requests.len()];
            // SAFETY: both arrays have that many entries.
            let code = unsafe {
                test(requests.len() as c_int, requests.as_mut_ptr(), &mut 0, statuses.as_mut_ptr())
            };
            given.copy_from_slice(&requests[..self.count]);
            (code, statuses)
        });
        let Some((code, statuses)) = tested.filter(|(code, _)| *code != SUCCESS) else { return SUCCESS };
        for (position, status) in statuses[..self.count].iter().enumerate() {
            // SAFETY: the call has that status.
            self.status(position).into_iter().for_each(|place| unsafe { place.write(*status) });
        }
        // The layer's requests get the same error field as the added request, which says that they are pending.
        self.ours().for_each(|(index, _)| self.set_error(index, statuses[self.count].error));
        code
    }

    /// # Safety
    /// `flag` must be the one that `native` writes.
    unsafe fn test_all(&self, flag: *mut c_int, native: impl FnOnce() -> c_int) -> c_int {
        if self.ours().any(|(_, entry)| entry.poll(self.layer).is_none()) {
            self.layer.progress_mpi();
            // SAFETY: the caller's promise.
            unsafe { *flag = 0 };
            if self.completes {
                return self.test_native_requests();
            }
            self.progress_native_requests();
            return SUCCESS;
        }
        let code = native();
        // SAFETY: the caller's promise, and MPI has written it.
        if code != SUCCESS || unsafe { *flag } != 0 { self.report_all(code) } else { code }
    }

    /// Polls for one finished request. `native` tests for any of MPI's own requests: it writes the index and the flag,
    /// and returns MPI's code.
    fn any(&self, index: &mut c_int, native: impl FnOnce(&mut c_int, &mut c_int) -> c_int) -> PollOutcome {
        if let Some((at, entry, result)) =
            self.ours().find_map(|(at, entry)| Some((at, entry, entry.poll(self.layer)?)))
        {
            *index = at as c_int;
            self.report(at, entry, 0);
            return PollOutcome::Found(finish(result));
        }
        let mut flag = 0;
        match native(index, &mut flag) {
            SUCCESS if flag == 0 || *index == MPI.undefined => PollOutcome::Nothing(flag == 0),
            code => PollOutcome::Found(code),
        }
    }

    /// Polls for all finished requests. `native` tests for some of MPI's own requests.
    ///
    /// # Safety
    /// `found` and `indices` must be the ones that `native` writes.
    unsafe fn some(
        &self,
        found: *mut c_int,
        indices: *mut c_int,
        native: impl FnOnce() -> c_int,
    ) -> PollOutcome {
        let code = native();
        if !Self::was_accepted(code) {
            return PollOutcome::Found(code);
        }
        // SAFETY: the caller's promise, and MPI has written it.
        let theirs = Some(unsafe { *found }).filter(|&found| found != MPI.undefined);
        let (mut position, mut failures) = (theirs.unwrap_or(0) as usize, Vec::new());
        for (index, entry, result) in
            self.ours().filter_map(|(at, entry)| Some((at, entry, entry.poll(self.layer)?)))
        {
            // SAFETY: there is an entry for each request, and each is listed at most once.
            unsafe { *indices.add(position) = index as c_int };
            self.report(index, entry, position);
            self.set_error(position, SUCCESS);
            failures.extend(result.err().map(|failure| (position, failure)));
            position += 1;
        }
        // SAFETY: the caller's promise.
        unsafe { *found = position as c_int };
        if position == 0 {
            PollOutcome::Nothing(theirs.is_some())
        } else {
            PollOutcome::Found(self.finish_statuses(code, position, &failures))
        }
    }

    /// Finishes a Test call, and returns its code and whether a request had finished. If the poll did not progress MPI,
    /// this does, because a loop of tests must keep MPI progressing.
    fn once(&self, poll: PollOutcome) -> (c_int, bool) {
        match poll {
            PollOutcome::Found(code) => return (code, true),
            PollOutcome::Nothing(false) => self.layer.progress_mpi(),
            PollOutcome::Nothing(true) => {}
        }
        (SUCCESS, false)
    }

    /// Polls until a request has finished. It sleeps only while none of MPI's own requests is active, because only the
    /// agent can wake it.
    fn until_found(&self, mut poll: impl FnMut() -> PollOutcome) -> c_int {
        let mut waiter = Waiter::new(self.layer);
        loop {
            match (poll(), self.ours().next()) {
                (PollOutcome::Found(code), _) => return code,
                (PollOutcome::Nothing(theirs_is_active), first) => match (waiter.progress_mpi(), first) {
                    (Some(time), Some((_, entry))) if !theirs_is_active => entry.sleep(time),
                    (Some(_), _) => std::thread::yield_now(),
                    (None, _) => {}
                },
            }
        }
    }

    /// # Safety
    /// The pointers must be the call's outputs.
    unsafe fn test_any(
        &self,
        index: *mut c_int,
        flag: *mut c_int,
        native: impl FnOnce(&mut c_int, &mut c_int) -> c_int,
    ) -> c_int {
        let mut at = MPI.undefined;
        let (code, is_found) = self.once(self.any(&mut at, native));
        // SAFETY: the caller's promise.
        unsafe { (*index, *flag) = (at, is_found.into()) };
        code
    }

    /// # Safety
    /// `flag` must be the call's output.
    unsafe fn test_one(&self, flag: *mut c_int) -> c_int {
        // SAFETY: the caller's promise.
        unsafe {
            self.test_any(&mut 0, flag, |_, none_is_active| {
                *none_is_active = 1;
                SUCCESS
            })
        }
    }

    #[inline]
    fn wait_one(&self) -> c_int {
        let Some((_, entry)) = self.ours().next() else { return SUCCESS };
        let result = entry.wait(self.layer);
        self.report(0, entry, 0);
        finish(result)
    }
}

type Int = *mut c_int;
type Requests = *mut Request;
type Statuses = *mut Status;

interpose!("MPI_Wait", (request: Requests, status: Statuses), |native| {
    Batch::new(1, request, status, &[]).map_or_else(native, |batch| batch.wait_one())
});
interpose!("MPI_Test", (request: Requests, flag: Int, status: Statuses), |native| {
    Batch::new(1, request, status, &[flag]).map_or_else(native, |batch| batch.test_one(flag))
});
interpose!("MPI_Request_get_status", (request: Request, flag: Int, status: Statuses), |native| {
    let mut copy = request;
    Batch::new(1, &mut copy, status, &[flag]).map_or_else(native, |batch| batch.without_completing().test_one(flag))
});

interpose!("MPI_Waitall", (count: c_int, requests: Requests, statuses: Statuses), |native| {
    Batch::new(count, requests, statuses, &[]).map_or_else(native, |batch| batch.report_all(native()))
});
interpose!("MPI_Testall", (count: c_int, requests: Requests, flag: Int, statuses: Statuses), |native| {
    Batch::new(count, requests, statuses, &[flag]).map_or_else(native, |batch| batch.test_all(flag, native))
});

interpose!("MPI_Waitany", (count: c_int, requests: Requests, index: Int, status: Statuses), |native| {
    Batch::new(count, requests, status, &[index]).map_or_else(native, |batch| {
        let (test, mut at) = (native!("MPI_Testany", c_int, Requests, Int, Int, Statuses), MPI.undefined);
        let code = batch.until_found(|| batch.any(&mut at, |at, flag| test(count, requests, at, flag, status)));
        *index = at;
        code
    })
});
interpose!("MPI_Testany", (count: c_int, requests: Requests, index: Int, flag: Int, status: Statuses), |native| {
    Batch::new(count, requests, status, &[index, flag]).map_or_else(native, |batch| {
        let test = native!("MPI_Testany", c_int, Requests, Int, Int, Statuses);
        batch.test_any(index, flag, |at, flag| test(count, requests, at, flag, status))
    })
});

interpose!("MPI_Waitsome", (count: c_int, requests: Requests, found: Int, indices: Int, statuses: Statuses), |native| {
    Batch::new(count, requests, statuses, &[found, indices]).map_or_else(native, |batch| {
        let test = native!("MPI_Testsome", c_int, Requests, Int, Int, Statuses);
        batch.until_found(|| batch.some(found, indices, || test(count, requests, found, indices, statuses)))
    })
});
interpose!("MPI_Testsome", (count: c_int, requests: Requests, found: Int, indices: Int, statuses: Statuses), |native| {
    Batch::new(count, requests, statuses, &[found, indices])
        .map_or_else(native, |batch| batch.once(batch.some(found, indices, native)).0)
});

#[cfg(status_of_many)]
const _: () = {
    interpose!("MPI_Request_get_status_all", (count: c_int, requests: Requests, flag: Int, statuses: Statuses), |native| {
        Batch::new(count, requests, statuses, &[flag]).map_or_else(native, |batch| batch.without_completing().test_all(flag, native))
    });
    interpose!(
        "MPI_Request_get_status_any",
        (count: c_int, requests: Requests, index: Int, flag: Int, status: Statuses),
        |native| Batch::new(count, requests, status, &[index, flag]).map_or_else(native, |batch| {
            let test = native!("MPI_Request_get_status_any", c_int, Requests, Int, Int, Statuses);
            batch.without_completing().test_any(index, flag, |at, flag| test(count, requests, at, flag, status))
        })
    );
    interpose!(
        "MPI_Request_get_status_some",
        (count: c_int, requests: Requests, found: Int, indices: Int, statuses: Statuses),
        |native| Batch::new(count, requests, statuses, &[found, indices])
            .map(Batch::without_completing)
            .map_or_else(native, |batch| batch.once(batch.some(found, indices, native)).0)
    );
};

/// Starts each request in turn, or returns `None` if none concerns the layer.
///
/// # Safety
/// `requests` must be null or have `count` entries.
#[inline]
unsafe fn start(count: c_int, requests: Requests) -> Option<c_int> {
    let layer = layer::running().filter(|layer| layer.requests.any_is_persistent() && !requests.is_null())?;
    let all = (0..usize::try_from(count).ok()?).map(|index| requests.wrapping_add(index));
    // SAFETY: the caller's promise.
    let find = |request: Requests| layer.requests.persistent(unsafe { *request });
    all.clone().find_map(find)?;
    let mut codes = all.map(|request| match find(request) {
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
    });
    Some(codes.find(|&code| code != SUCCESS).unwrap_or(SUCCESS))
}

interpose!("MPI_Start", (request: Requests), |native| start(1, request).unwrap_or_else(native));
interpose!("MPI_Startall", (count: c_int, requests: Requests), |native| start(count, requests).unwrap_or_else(native));

interpose!("MPI_Request_free", (request: Requests), |native| {
    let concerned = |layer: &&Layer| layer.requests.any_is_persistent() || layer.requests.any_is_active();
    match layer::running().filter(concerned).and_then(|layer| layer.requests.free(*request.as_ref()?)) {
        Some(result) => finish(result.map(|()| *request = MPI.no_request)),
        None => native(),
    }
});
