//! Lets a request be awaited on any executor.
//!
//! Something has to call the waker, so each session gets a thread for as long as a task awaits one of its
//! requests. Programs that only test and wait never have it.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Waker};
use std::time::{Duration, Instant};

use crate::context::ContextState;
use crate::request_state::CHECK_PERIOD;
use crate::session::{RequestSlot, Session};
use crate::{Buffers, Error, Failed, Request, Result, lock};

/// The wakers of the awaited requests, by session id and then by request slot. A session has an entry for as long as
/// its waker thread runs.
pub(crate) type Wakers = Mutex<HashMap<u64, HashMap<u16, (RequestSlot, Waker)>>>;

/// The future that awaiting a [`Request`] creates.
pub struct Awaited<B: Buffers>(Option<Request<B>>);

impl<B: Buffers> IntoFuture for Request<B> {
    type Output = Result<B, Failed<B>>;
    type IntoFuture = Awaited<B>;

    fn into_future(self) -> Awaited<B> {
        Awaited(Some(self))
    }
}

impl<B: Buffers> Future for Awaited<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut request = self.0.take().expect("a future is not polled after it is ready");
        if request.test_or_wake(task.waker()) == Ok(false) {
            self.0 = Some(request);
            return Poll::Pending;
        }
        Poll::Ready(request.wait())
    }
}

impl<B: Buffers> Request<B> {
    /// Like [`test`](Self::test), but if the request has not finished, `waker` is called when it is worth testing
    /// again. It replaces the waker of an earlier call.
    pub fn test_or_wake(&mut self, waker: &Waker) -> Result<bool> {
        if let (Ok(false), Some(request_id)) = (self.test(), self.state.request_id()) {
            let team = &self.state.team;
            if register(&team.context, &team.session, request_id, waker).is_err() {
                waker.wake_by_ref();
            }
        }
        // Test again, since the request may have completed before the waker was registered, while the waker thread was
        // going to sleep.
        let result = self.test();
        if self.state.needs_polling() {
            waker.wake_by_ref();
        }
        result
    }
}

fn register(
    context: &Arc<ContextState>,
    session: &Arc<Session>,
    request_id: RequestSlot,
    waker: &Waker,
) -> Result<()> {
    let mut wakers = lock(&context.wakers);
    if !wakers.contains_key(&session.id) {
        let (context, session) = (context.clone(), session.clone());
        let thread = outboard_transport::thread::builder("ob-waker");
        thread.spawn(move || wake_tasks(&context, &session)).map_err(Error::system("start a thread"))?;
    }
    let replaced = wakers.entry(session.id).or_default().insert(request_id.slot, (request_id, waker.clone()));
    // Dropping a waker runs its owner's code, which may await another request.
    drop((wakers, replaced));
    Ok(())
}

fn wake_tasks(context: &ContextState, session: &Session) {
    let mut checked = Instant::now();
    loop {
        let is_complete = |(request_id, _): &(RequestSlot, Waker)| session.is_complete(*request_id);
        let any =
            || lock(&context.wakers).get(&session.id).is_some_and(|tasks| tasks.values().any(is_complete));
        context.wait(session, &any, CHECK_PERIOD, Duration::MAX);
        // A request checks that its agent is alive only when it is polled, so all tasks are woken once in each check
        // period.
        let all = checked.elapsed() >= CHECK_PERIOD;
        if all {
            checked = Instant::now();
        }
        let mut wakers = lock(&context.wakers);
        let tasks = wakers.entry(session.id).or_default();
        let due: Vec<_> = tasks.extract_if(|_, task| all || is_complete(task)).collect();
        let last = tasks.is_empty() && wakers.remove(&session.id).is_some();
        drop(wakers);
        due.into_iter().for_each(|(_, (_, waker))| waker.wake());
        if last {
            return;
        }
    }
}
