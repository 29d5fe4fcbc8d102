//! Waits for the first of several requests.

use std::time::{Duration, Instant};

use crate::request_state::{CHECK_PERIOD, RequestState};
use crate::{Buffers, Persistent, Request};

/// A thread can sleep on one link only. It wakes this often to look at the requests that use other links.
const OTHER_LINKS_PERIOD: Duration = Duration::from_millis(1);

/// A borrowed [`Request`] or [`Persistent`] with any buffers, for [`wait_any`].
pub struct AnyRequest<'a>(&'a mut RequestState);

impl<'a, B: Buffers> From<&'a mut Request<B>> for AnyRequest<'a> {
    fn from(request: &'a mut Request<B>) -> Self {
        Self(&mut request.state)
    }
}

impl<'a, B: Buffers> From<&'a mut Persistent<B>> for AnyRequest<'a> {
    fn from(persistent: &'a mut Persistent<B>) -> Self {
        (&mut persistent.0).into()
    }
}

/// Waits until one of `requests` has finished or failed, and returns the index of the first that has. Waiting for that
/// request then gives its result at once. The requests may belong to different teams and contexts.
///
/// It returns `None` if there is no request, or if none has ended within `timeout`.
///
/// ```no_run
/// # let team = outboard::Context::new()?.team_from_env()?;
/// # let buckets = vec![vec![0f32; 8]; 4];
/// let posted = buckets.into_iter().map(|bucket| team.iallreduce(bucket, outboard::Op::Sum));
/// let mut requests = posted.collect::<Result<Vec<_>, _>>()?;
/// while let Some(index) = outboard::wait_any(&mut requests, std::time::Duration::MAX) {
///     let bucket = requests.swap_remove(index).wait()?;
/// }
/// # Ok::<(), outboard::Error>(())
/// ```
pub fn wait_any<'a>(
    requests: impl IntoIterator<Item = impl Into<AnyRequest<'a>>>,
    timeout: Duration,
) -> Option<usize> {
    let mut states: Vec<&mut RequestState> = requests.into_iter().map(|request| request.into().0).collect();
    let started = Instant::now();
    loop {
        let ended = states.iter_mut().position(|state| state.test().is_some());
        let (waited, first) = (started.elapsed(), &states.first()?.team);
        if ended.is_some() || waited >= timeout {
            return ended;
        }
        if states.iter().any(|state| state.needs_polling()) {
            std::thread::yield_now();
            continue;
        }
        let has_one_link = states.iter().all(|state| state.team.session.id == first.session.id);
        let period = if has_one_link { CHECK_PERIOD } else { OTHER_LINKS_PERIOD };
        let is_complete = |state: &&mut RequestState| {
            state.request_id().is_some_and(|request_id| state.team.session.is_complete(request_id))
        };
        let any_is_complete = || states.iter().any(is_complete);
        first.context.wait(&first.session, &any_is_complete, period.min(timeout - waited), waited);
    }
}
