//! Times non-blocking and persistent collectives from their post to their completion, whether or not they are offloaded.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::abi::{MPI, Request};
use crate::lock;
use crate::requests::RequestTable;

/// A shorter gap between two timed calls, as in a loop of tests, is no time for other work.
const SHORTEST_WORK: Duration = Duration::from_micros(2);

/// Where the time of one collective went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    /// The time in the call that posted it, and its share of the time in Wait and Test calls.
    pub inside: Duration,
    /// The rest of the time up to its completion.
    pub outside: Duration,
    /// Its share of the time in which the program was in no timed call. That time is divided evenly among the collectives
    /// in flight, so waiting for one of them is not taken for work that overlaps another.
    pub work: Duration,
}

/// The requests of a Wait or Test call.
#[derive(Clone, Copy)]
pub struct WaitedRequests<'a> {
    pub table: &'a RequestTable,
    pub count: usize,
    /// Reads the program's array, which the call changes.
    pub request_at: &'a dyn Fn(usize) -> Request,
}

/// A call that has posted a collective.
#[derive(Clone, Copy)]
pub struct Post {
    pub request: Request,
    pub is_persistent: bool,
    pub start: Instant,
    pub end: Instant,
}

/// Keeps a `T` for each collective in flight, and hands it back with the collective's timing.
pub struct RequestTimer<T> {
    state: Mutex<TimerState<T>>,
    /// Whether a collective is in flight. It lets a Wait or Test call skip the lock.
    has_pending: AtomicBool,
}

struct TimerState<T> {
    pending: BTreeMap<Request, PendingCall<T>>,
    /// When the last timed call returned.
    left: Instant,
    /// The sum of one collective's shares of work since the start.
    work_clock: Duration,
}

struct PendingCall<T> {
    value: T,
    post: Post,
    /// The work clock when it was posted.
    work_before: Duration,
    /// Its share of the time inside Wait and Test calls so far.
    waiting: Duration,
}

impl<T> TimerState<T> {
    /// Notes that a timed call began at `start`.
    fn enter(&mut self, start: Instant) {
        let gap = Some(start.saturating_duration_since(self.left)).filter(|gap| *gap >= SHORTEST_WORK);
        self.work_clock += gap.and_then(|gap| gap.checked_div(self.pending.len() as u32)).unwrap_or_default();
        self.left = start;
    }

    fn completed(&self, call: PendingCall<T>, now: Instant) -> (T, Timing) {
        let timing = Timing {
            inside: call.post.end - call.post.start + call.waiting,
            outside: (now - call.post.end).saturating_sub(call.waiting),
            work: self.work_clock - call.work_before,
        };
        (call.value, timing)
    }
}

impl<T> RequestTimer<T> {
    pub fn new() -> Self {
        let state = TimerState { pending: BTreeMap::new(), left: Instant::now(), work_clock: Duration::ZERO };
        Self { state: Mutex::new(state), has_pending: false.into() }
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        self.has_pending.load(Relaxed)
    }

    /// Starts to time a collective. MPI may give one handle to all calls that are complete at once, so this returns the
    /// earlier collective with the same handle, if there is one.
    pub fn record_post(&self, post: Post, value: T) -> Option<(T, Timing)> {
        let mut state = lock(&self.state);
        state.enter(post.start);
        state.left = post.end;
        let call = PendingCall { value, post, work_before: state.work_clock, waiting: Duration::ZERO };
        self.has_pending.store(true, Relaxed);
        state.pending.insert(post.request, call).map(|earlier| state.completed(earlier, post.end))
    }

    /// Runs a Wait or Test call, and gives each collective that it completes to `on_completion`. The call's time is
    /// divided evenly among those of its requests that are not null.
    pub fn time_wait(
        &self,
        waited: WaitedRequests<'_>,
        call: impl FnOnce() -> c_int,
        mut on_completion: impl FnMut(T, Timing),
    ) -> c_int {
        let requests = || (0..waited.count).map(|index| (index, (waited.request_at)(index)));
        let Some(mut state) = self.has_pending().then(|| lock(&self.state)) else { return call() };
        if !requests().any(|(_, request)| state.pending.contains_key(&request)) {
            drop(state);
            return call();
        }
        let start = Instant::now();
        state.enter(start);
        // The calls are taken out of the table, since another thread may get a handle as soon as MPI has freed it.
        let calls: Vec<_> = requests()
            .filter_map(|(index, request)| Some((index, state.pending.remove(&request)?)))
            .collect();
        drop(state);
        let sharers = requests().filter(|(_, request)| *request != MPI.no_request).count().max(1);
        let code = call();
        let end = Instant::now();
        for (index, mut pending) in calls {
            let Post { request, is_persistent, .. } = pending.post;
            pending.waiting += (end - start) / sharers as u32;
            let is_complete = (waited.request_at)(index) == MPI.no_request
                || (is_persistent && waited.table.is_finished(request));
            let mut state = lock(&self.state);
            state.left = end;
            let completed = if is_complete {
                Some(state.completed(pending, end))
            } else {
                state.pending.insert(request, pending);
                None
            };
            self.has_pending.store(!state.pending.is_empty(), Relaxed);
            drop(state);
            completed.into_iter().for_each(|(value, timing)| on_completion(value, timing));
        }
        code
    }

    /// Ends the timing of the collectives that the program never completed, and returns them.
    pub fn finish(&self, now: Instant) -> Vec<(T, Timing)> {
        let mut state = lock(&self.state);
        std::mem::take(&mut state.pending).into_values().map(|call| state.completed(call, now)).collect()
    }
}
