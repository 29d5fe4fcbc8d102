//! Requests, which any number of threads may wait for at once.

use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::arguments::duration;
use crate::context::SharedContext;
use crate::errors::raise;
use crate::interruptible::SIGNAL_PERIOD;

/// How often `wait_any` looks at a request that another thread is waiting for.
const CONTENDED_PERIOD: Duration = Duration::from_millis(1);

/// A request whose memory the agent may still touch.
struct Unreleased {
    request: outboard::Request<()>,
    _context: Arc<SharedContext>,
}

/// A context's requests. It is locked only with the GIL held.
#[derive(Default)]
pub struct Requests(Mutex<Vec<Weak<State>>>);

impl Requests {
    fn add(&self, state: &Arc<State>) {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|state| state.strong_count() > 0);
            let live = all.len();
            all.reserve(live);
        }
        all.push(Arc::downgrade(state));
    }

    /// Drops the library's request behind each one that has not ended. Whoever waits for it gets an error.
    pub fn detach(&self, py: Python<'_>) {
        let all = std::mem::take(&mut *self.0.lock());
        for state in all.iter().filter_map(Weak::upgrade) {
            let cause = "the process is exiting".into();
            drop(state.result.set(Err(outboard::Error::System { action: "wait for the request", cause })));
            drop(py.detach(|| state.unreleased.lock().take()));
        }
    }
}

/// A collective that has been posted.
#[pyclass(frozen, module = "outboard._native")]
pub struct Request(Arc<State>);

struct State {
    /// A thread keeps this locked while it sleeps, so with the GIL held it is only ever tried.
    unreleased: Mutex<Option<Unreleased>>,
    result: OnceLock<outboard::Result<()>>,
}

impl Request {
    pub fn new(request: outboard::Request<()>, context: Arc<SharedContext>) -> Self {
        let unreleased = Some(Unreleased { request, _context: context.clone() }).into();
        let state = Arc::new(State { unreleased, result: OnceLock::new() });
        context.requests.add(&state);
        Self(state)
    }

    /// Asks the library's request whether it has ended, and keeps the answer if it has.
    fn advance(
        &self,
        unreleased: &mut Option<Unreleased>,
        ask: impl FnOnce(&mut outboard::Request<()>) -> outboard::Result<bool>,
    ) {
        match unreleased.as_mut().map(|unreleased| ask(&mut unreleased.request)) {
            None | Some(Ok(false)) => {}
            Some(result) => drop(self.0.result.set(result.map(drop))),
        }
    }

    /// Whether it has finished, or else its error. The first call after its end lets go of its memory.
    fn outcome(&self) -> PyResult<bool> {
        let Some(result) = self.0.result.get() else { return Ok(false) };
        self.is_released();
        result.clone().map(|()| true).map_err(raise)
    }
}

#[pymethods]
impl Request {
    /// Whether no call has seen it end yet. Until one has, it holds one of the context's request slots.
    #[getter]
    fn is_running(&self) -> bool {
        self.0.result.get().is_none()
    }

    fn test(&self) -> PyResult<bool> {
        // A thread that has the lock is waiting, and records the end as soon as it comes.
        if let Some(mut unreleased) = self.0.unreleased.try_lock() {
            self.advance(&mut unreleased, outboard::Request::test);
        }
        self.outcome()
    }

    /// Says whether it has finished within `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        wait_in_slices(
            py,
            timeout,
            || Ok(self.test()?.then_some(())),
            |slice| {
                if let Some(mut unreleased) = self.0.unreleased.try_lock_for(slice) {
                    self.advance(&mut unreleased, |request| request.wait_timeout(slice));
                }
            },
        )
        .map(|finished| finished.is_some())
    }

    /// Like `test`, but if it has not finished, another thread calls `callback` when it is worth testing again.
    fn test_or_call(&self, py: Python<'_>, callback: Py<PyAny>) -> PyResult<bool> {
        let waker = Waker::from(Arc::new(Callback(callback)));
        py.detach(|| self.advance(&mut self.0.unreleased.lock(), |request| request.test_or_wake(&waker)));
        self.outcome()
    }

    /// Whether it has ended, and nothing will touch its memory again.
    fn is_released(&self) -> bool {
        let Some(mut unreleased) = self.0.unreleased.try_lock() else {
            return self.0.result.get().is_some_and(Result::is_ok);
        };
        self.advance(&mut unreleased, outboard::Request::test);
        let released = unreleased.take_if(|held| self.0.result.get().is_some() && held.request.is_released());
        let is_released = unreleased.is_none();
        // Dropping the memory's owner can run any Python code, so the lock goes first.
        drop((unreleased, released));
        is_released
    }
}

struct Callback(Py<PyAny>);

impl Wake for Callback {
    fn wake(self: Arc<Self>) {
        Python::try_attach(|py| self.0.call0(py).map_err(|error| error.write_unraisable(py, None)).map(drop));
    }
}

/// Calls `check` with the GIL and `sleep` without it, in turn, until `check` has a value or `timeout` seconds are over.
fn wait_in_slices<T>(
    py: Python<'_>,
    timeout: Option<f64>,
    check: impl Fn() -> PyResult<Option<T>>,
    sleep: impl Fn(Duration) + Sync,
) -> PyResult<Option<T>> {
    let (timeout, started) = (timeout.map_or(Ok(Duration::MAX), duration)?, Instant::now());
    loop {
        let (value, left) = (check()?, timeout.saturating_sub(started.elapsed()));
        if value.is_some() || left.is_zero() {
            return Ok(value);
        }
        py.check_signals()?;
        py.detach(|| sleep(left.min(SIGNAL_PERIOD)));
    }
}

/// The index of the first request that has finished or failed, or `None` after `timeout` seconds.
#[pyfunction]
pub fn wait_any(py: Python<'_>, requests: Vec<Py<Request>>, timeout: Option<f64>) -> PyResult<Option<usize>> {
    let ended = || Ok(requests.iter().position(|request| !matches!(request.get().test(), Ok(false))));
    wait_in_slices(py, timeout, ended, |slice| {
        let mut locked: Vec<_> =
            requests.iter().filter_map(|request| request.get().0.unreleased.try_lock()).collect();
        let free: Vec<_> = locked.iter_mut().filter_map(|held| Some(&mut held.as_mut()?.request)).collect();
        if free.is_empty() {
            std::thread::sleep(slice.min(CONTENDED_PERIOD));
        } else {
            let slice = if free.len() == requests.len() { slice } else { slice.min(CONTENDED_PERIOD) };
            outboard::wait_any(free, slice);
        }
    })
}
