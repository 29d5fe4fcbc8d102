//! Records what the job's collectives cost, and writes the profile in `MPI_Finalize`.
//!
//! Each rank adds its calls to a table with one row for each kind of call, so nothing grows with the length of the run.
//! The ranks exchange nothing until the end.

mod kind;
mod merge;
mod sites;
mod totals;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

pub use self::kind::CallKind;
use self::kind::RowKey;
use self::merge::PartialProfile;
use self::sites::{SiteSample, Stacks};
use self::totals::Totals;
use crate::abi::{Comm, MPI, Request};
use crate::policy::Policy;
use crate::requests::RequestTable;
use crate::{lock, print_message};

pub struct Profiler {
    /// Only rank 0 has the file.
    file: Option<PathBuf>,
    started: (Instant, SystemTime),
    state: Mutex<ProfilerState>,
    /// Whether `pending` has an entry. It lets a Wait or Test call skip the lock.
    has_pending: AtomicBool,
}

#[derive(Default)]
struct ProfilerState {
    rows: BTreeMap<RowKey, (Totals, Stacks)>,
    /// The collectives that have been posted and not yet completed.
    pending: BTreeMap<Request, PendingCall>,
    persistent: BTreeMap<Request, CallKind>,
}

struct PendingCall {
    kind: CallKind,
    sample: Option<Box<SiteSample>>,
    /// The time inside the call that posted it, and when that call returned.
    posting: Duration,
    posted: Instant,
    /// Its share of the time inside Wait and Test calls so far.
    waiting: Duration,
}

impl ProfilerState {
    /// Adds a call that was completed at `now`.
    fn add_completed(&mut self, call: PendingCall, now: Instant) {
        let (totals, stacks) = self.rows.entry(call.kind.key).or_default();
        let inside = call.posting + call.waiting;
        totals.add(call.kind.bytes, inside, (now - call.posted).saturating_sub(call.waiting));
        stacks.add(call.sample, inside);
    }
}

impl Profiler {
    pub fn new(file: Option<PathBuf>) -> Self {
        Self {
            file,
            started: (Instant::now(), SystemTime::now()),
            state: Mutex::default(),
            has_pending: false.into(),
        }
    }

    pub fn record_blocking(&self, kind: CallKind, inside: Duration) {
        let mut state = lock(&self.state);
        let (totals, stacks) = state.rows.entry(kind.key).or_default();
        stacks.add(SiteSample::maybe(totals), inside);
        totals.add(kind.bytes, inside, Duration::ZERO);
    }

    /// Records a call that took `posting` and returned `request` at the time `posted`.
    pub fn record_post(&self, request: Request, kind: CallKind, posting: Duration, posted: Instant) {
        let mut state = lock(&self.state);
        let sample = SiteSample::maybe(&state.rows.entry(kind.key).or_default().0);
        let call = PendingCall { kind, sample, posting, posted, waiting: Duration::ZERO };
        // MPI may give one handle to all calls that are complete at once.
        if let Some(earlier) = state.pending.insert(request, call) {
            state.add_completed(earlier, posted);
        }
        self.has_pending.store(true, Relaxed);
    }

    pub fn note_persistent(&self, request: Request, kind: CallKind) {
        lock(&self.state).persistent.insert(request, kind);
    }

    /// Records an `MPI_Start` that began at `start`, if its request is a collective.
    pub fn record_start(&self, request: Request, start: Instant) {
        let (kind, now) = (lock(&self.state).persistent.get(&request).copied(), Instant::now());
        kind.into_iter().for_each(|kind| self.record_post(request, kind, now - start, now));
    }

    /// Records that a request is being freed.
    pub fn forget(&self, request: Request) {
        lock(&self.state).persistent.remove(&request);
    }

    /// Runs a Wait or Test call on `count` requests. Its time is divided evenly among those that are not null.
    pub fn time_wait(
        &self,
        table: &RequestTable,
        count: usize,
        request_at: &dyn Fn(usize) -> Request,
        call: impl FnOnce() -> c_int,
    ) -> c_int {
        if !self.has_pending.load(Relaxed) {
            return call();
        }
        let requests = || (0..count).map(|index| (index, request_at(index)));
        // The calls are taken out of the table, since another thread may get a handle as soon as MPI has freed it.
        let mut state = lock(&self.state);
        let mut calls: Vec<_> = requests()
            .filter_map(|(index, request)| Some((index, request, state.pending.remove(&request)?)))
            .collect();
        drop(state);
        if calls.is_empty() {
            return call();
        }
        let sharers = requests().filter(|(_, request)| *request != MPI.no_request).count().max(1);
        let start = Instant::now();
        let code = call();
        let end = Instant::now();
        for (index, request, mut pending) in calls.drain(..) {
            pending.waiting += (end - start) / sharers as u32;
            let is_complete = request_at(index) == MPI.no_request
                || (pending.kind.is_persistent() && table.is_finished(request));
            let mut state = lock(&self.state);
            if is_complete {
                state.add_completed(pending, end);
            } else {
                state.pending.insert(request, pending);
            }
            self.has_pending.store(!state.pending.is_empty(), Relaxed);
        }
        code
    }

    /// Adds up the ranks' tables, and has rank 0 write the profile. It is a collective call on `world`.
    pub fn finish(&self, world: Comm, policy: &Policy) {
        let (mut state, now) = (std::mem::take(&mut *lock(&self.state)), Instant::now());
        for call in std::mem::take(&mut state.pending).into_values() {
            state.add_completed(call, now);
        }
        let own = PartialProfile::of_this_rank(state.rows, now - self.started.0, policy);
        let Some((whole, file)) = own.merge_at_rank_zero(world).zip(self.file.as_ref()) else { return };
        let text =
            serde_json::to_string_pretty(&whole.into_profile(self.started.1)).expect("a profile is JSON");
        print_message(match std::fs::write(file, text + "\n") {
            Ok(()) => {
                format!("wrote the profile; see what it means with: outboard advise {}", file.display())
            }
            Err(error) => format!("error: cannot write the profile {}: {error}", file.display()),
        });
    }
}
