//! A Wait or Test call whose requests include some of the layer's.
//!
//! MPI must not be asked about those, because it would wait for them. So MPI gets a copy of the array in which they are
//! null, and the layer then adds their state to MPI's answer.

use std::ffi::c_int;

use crate::abi::{Handles, MPI, Request, SUCCESS, Status, Statuses};
use crate::errors::{MpiError, finish};
use crate::layer::Layer;
use crate::library::native;
use crate::requests::RequestEntry;
use crate::waiter::Waiter;

/// The arguments that all Wait and Test calls have in common.
#[derive(Clone, Copy)]
pub struct RequestArguments {
    pub requests: Handles<Request>,
    pub count: c_int,
    pub statuses: Statuses,
    /// False for the `MPI_Request_get_status` calls, which leave requests as they are.
    pub completes: bool,
}

pub struct Batch {
    layer: &'static Layer,
    requests: Handles<Request>,
    count: usize,
    statuses: Statuses,
    completes: bool,
    /// The layer's requests, active or not, with their indices in ascending order.
    entries: Vec<(usize, &'static RequestEntry)>,
}

/// The result of polling a batch once.
pub enum PollOutcome {
    /// A request has finished, or MPI has failed. The value is the call's return code.
    Found(c_int),
    /// Nothing has finished. The flag says whether one of MPI's own requests is active.
    Nothing(bool),
}

impl Batch {
    /// Returns `None` if none of the requests is the layer's.
    ///
    /// # Safety
    /// The arguments must be the application's, with as many statuses as the call has. The array must not be null, and
    /// the count must not be negative.
    #[inline]
    pub unsafe fn new(layer: &'static Layer, arguments: RequestArguments) -> Option<Self> {
        let RequestArguments { requests, count, statuses, completes } = arguments;
        let count = count as usize;
        // SAFETY: the caller's promise.
        let entries = layer.requests.entries_among((0..count).map(|index| unsafe { requests.get(index) }));
        (!entries.is_empty()).then_some(Self { layer, requests, count, statuses, completes, entries })
    }

    /// The layer's active requests, with their indices.
    #[inline]
    fn ours(&self) -> impl Iterator<Item = (usize, &'static RequestEntry)> {
        self.entries.iter().copied().filter(|(_, entry)| entry.is_active())
    }

    pub fn has_active_request(&self) -> bool {
        self.ours().next().is_some()
    }

    /// Notes that the program has begun to wait for the layer's requests, before anything can give the core away.
    fn note_wait(&self) {
        self.ours().for_each(|(_, entry)| entry.note_wait());
    }

    /// Implements `MPI_Waitall`. The time for which `native` waits for MPI's own requests overlaps with the layer's.
    pub fn wait_all(&self, native: impl FnOnce() -> c_int) -> c_int {
        if self.theirs().next().is_none() {
            self.note_wait();
        }
        self.report_all(native())
    }

    /// MPI's own requests, with their indices. Null requests are left out.
    fn theirs(&self) -> impl Iterator<Item = (usize, Request)> {
        let mut ours = self.entries.iter().peekable();
        (0..self.count)
            .filter(move |index| ours.next_if(|(at, _)| at == index).is_none())
            // SAFETY: the array has `count` entries.
            .map(|index| (index, unsafe { self.requests.get(index) }))
            .filter(|(_, request)| *request != MPI.no_request)
    }

    /// Calls `native` with the array as MPI may see it, and keeps what MPI changes in it. The array has room for one
    /// more request.
    pub fn with_theirs(&self, native: impl FnOnce(Handles<Request>) -> c_int) -> c_int {
        let mut words = vec![0; self.count + 1];
        let copy = Handles::within(&mut words);
        // SAFETY: both arrays have `count` entries, and a call that completes requests may write to its own.
        unsafe {
            (0..self.count).for_each(|index| copy.set(index, MPI.no_request));
            self.theirs().for_each(|(index, request)| copy.set(index, request));
            let code = native(copy);
            if self.completes {
                self.theirs().for_each(|(index, _)| self.requests.set(index, copy.get(index)));
            }
            code
        }
    }

    /// Reports the request at `index` as complete. The error field of its status is left as it is.
    #[inline]
    fn report(&self, index: usize, entry: &'static RequestEntry, position: usize) {
        // SAFETY: the call has that request and that status.
        unsafe {
            self.statuses.set(position, &self.layer.empty_status);
            if self.completes {
                self.requests.set(index, self.layer.requests.complete(entry));
            }
        }
    }

    fn set_error(&self, position: usize, code: c_int) {
        // SAFETY: the call has that status.
        unsafe { self.statuses.set_error(position, code) };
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

    /// Makes MPI test its own requests, because the file requests of MPICH 4 make progress only then. A request that
    /// never finishes is added to the array, so that `MPI_Testall` completes none of them unless one has failed.
    fn test_native_requests(&self) -> c_int {
        if self.theirs().next().is_none() {
            return SUCCESS;
        }
        let test = native!("MPI_Testall", c_int, Handles<Request>, &mut c_int, Statuses);
        let mut room = vec![Status::default(); self.count + 1];
        let statuses = Statuses::within(&mut room);
        let tested = Request::with_unfinished(|unfinished| {
            // SAFETY: both arrays have room for one more entry than `count`.
            self.with_theirs(|requests| unsafe {
                requests.set(self.count, unfinished);
                test(self.count as c_int + 1, requests, &mut 0, statuses)
            })
        });
        let Some(code) = tested.filter(|code| *code != SUCCESS) else { return SUCCESS };
        // SAFETY: both arrays have these statuses.
        unsafe {
            for position in 0..self.count {
                self.statuses.set(position, &statuses.get(position));
                self.set_error(position, statuses.get(position).error());
            }
            // The layer's requests get the same error field as the added request, which says that they are pending.
            self.ours().for_each(|(index, _)| self.set_error(index, statuses.get(self.count).error()));
        }
        code
    }

    /// # Safety
    /// `flag` must be the one that `native` writes.
    pub unsafe fn test_all(&self, flag: *mut c_int, native: impl FnOnce() -> c_int) -> c_int {
        if self.ours().any(|(_, entry)| entry.poll(self.layer).is_none()) {
            self.layer.progress_mpi();
            // SAFETY: the caller's promise.
            unsafe { *flag = 0 };
            if self.completes {
                return self.test_native_requests();
            }
            // The file requests of MPICH 5 make progress only when they are queried.
            self.theirs().all(|(_, request)| request.is_finished());
            return SUCCESS;
        }
        let code = native();
        // SAFETY: the caller's promise, and MPI has written it.
        if code != SUCCESS || unsafe { *flag } != 0 { self.report_all(code) } else { code }
    }

    /// Polls for one finished request. `native` tests for any of MPI's own requests: it writes the index and the flag,
    /// and returns MPI's code.
    pub fn any(
        &self,
        index: &mut c_int,
        native: impl FnOnce(&mut c_int, &mut c_int) -> c_int,
    ) -> PollOutcome {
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
    pub unsafe fn some(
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
    pub fn once(&self, poll: PollOutcome) -> (c_int, bool) {
        match poll {
            PollOutcome::Found(code) => return (code, true),
            PollOutcome::Nothing(false) => self.layer.progress_mpi(),
            PollOutcome::Nothing(true) => {}
        }
        (SUCCESS, false)
    }

    /// Polls until a request has finished. It sleeps only while none of MPI's own requests is active, because only the
    /// agent can wake it.
    pub fn until_found(&self, mut poll: impl FnMut() -> PollOutcome) -> c_int {
        self.note_wait();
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
    pub unsafe fn test_any(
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
    pub unsafe fn test_one(&self, flag: *mut c_int) -> c_int {
        // SAFETY: the caller's promise.
        unsafe {
            self.test_any(&mut 0, flag, |_, none_is_active| {
                *none_is_active = 1;
                SUCCESS
            })
        }
    }

    #[inline]
    pub fn wait_one(&self) -> c_int {
        let Some((_, entry)) = self.ours().next() else { return SUCCESS };
        let result = entry.wait(self.layer);
        self.report(0, entry, 0);
        finish(result)
    }
}
