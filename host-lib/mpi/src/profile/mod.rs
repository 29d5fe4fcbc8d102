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
use std::time::{Duration, Instant, SystemTime};

pub use self::kind::CallKind;
use self::kind::RowKey;
use self::merge::PartialProfile;
use self::sites::{SiteSample, Stacks};
use self::totals::Totals;
use crate::abi::{Comm, Request};
use crate::policy::Policy;
use crate::request_timer::{Post, RequestTimer, Timing, WaitedRequests};
use crate::{lock, print_message};

pub struct Profiler {
    /// Only rank 0 has the file.
    file: Option<PathBuf>,
    started: (Instant, SystemTime),
    state: Mutex<ProfilerState>,
    timer: RequestTimer<PostedCall>,
}

#[derive(Default)]
struct ProfilerState {
    rows: BTreeMap<RowKey, (Totals, Stacks)>,
    persistent: BTreeMap<Request, CallKind>,
}

struct PostedCall {
    kind: CallKind,
    sample: Option<Box<SiteSample>>,
}

impl ProfilerState {
    fn add_completed(&mut self, call: PostedCall, timing: Timing) {
        let (totals, stacks) = self.rows.entry(call.kind.key).or_default();
        totals.add(call.kind.bytes, timing.inside, timing.outside);
        stacks.add(call.sample, timing.inside);
    }
}

impl Profiler {
    pub fn new(file: Option<PathBuf>) -> Self {
        Self {
            file,
            started: (Instant::now(), SystemTime::now()),
            state: Mutex::default(),
            timer: RequestTimer::new(),
        }
    }

    pub fn record_blocking(&self, kind: CallKind, inside: Duration) {
        let mut state = lock(&self.state);
        let (totals, stacks) = state.rows.entry(kind.key).or_default();
        stacks.add(SiteSample::maybe(totals), inside);
        totals.add(kind.bytes, inside, Duration::ZERO);
    }

    /// Records a call that ran from `start` to `end` and returned `request`.
    pub fn record_post(&self, request: Request, kind: CallKind, start: Instant, end: Instant) {
        let mut state = lock(&self.state);
        let sample = SiteSample::maybe(&state.rows.entry(kind.key).or_default().0);
        let post = Post { request, is_persistent: kind.is_persistent(), start, end };
        if let Some((earlier, timing)) = self.timer.record_post(post, PostedCall { kind, sample }) {
            state.add_completed(earlier, timing);
        }
    }

    pub fn note_persistent(&self, request: Request, kind: CallKind) {
        lock(&self.state).persistent.insert(request, kind);
    }

    /// Records an `MPI_Start` that began at `start`, if its request is a collective.
    pub fn record_start(&self, request: Request, start: Instant) {
        let (kind, now) = (lock(&self.state).persistent.get(&request).copied(), Instant::now());
        kind.into_iter().for_each(|kind| self.record_post(request, kind, start, now));
    }

    /// Records that a request is being freed.
    pub fn forget(&self, request: Request) {
        lock(&self.state).persistent.remove(&request);
    }

    /// Runs a Wait or Test call.
    pub fn time_wait(&self, waited: WaitedRequests<'_>, call: impl FnOnce() -> c_int) -> c_int {
        self.timer.time_wait(waited, call, |call, timing| lock(&self.state).add_completed(call, timing))
    }

    /// Adds up the ranks' tables, and has rank 0 write the profile. It is a collective call on `world`.
    pub fn finish(&self, world: Comm, policy: &Policy) {
        let (mut state, now) = (std::mem::take(&mut *lock(&self.state)), Instant::now());
        for (call, timing) in self.timer.finish(now) {
            state.add_completed(call, timing);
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
