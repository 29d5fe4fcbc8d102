//! Requests, which own their buffers while the agent works on them.

use std::any::Any;
use std::fmt;
use std::time::Duration;

use crate::request_state::RequestState;
use crate::{Buffers, Error, Memory, Result};

/// A collective that is running.
///
/// Dropping a request does not cancel it. The collective runs on, and its buffers are freed when the agent has finished
/// with them. A request can also be awaited, on any executor.
#[must_use = "the result is known only by waiting"]
pub struct Request<B: Buffers> {
    /// This field is dropped first, so that the agent loses its access before the buffers are freed.
    pub(crate) state: RequestState,
    /// This is `None` only while the request is being consumed.
    buffers: Option<B>,
}

impl<B: Buffers> Request<B> {
    #[inline]
    pub(crate) fn new(state: RequestState, buffers: B) -> Self {
        Self { state, buffers: Some(buffers) }
    }

    /// Returns whether the request has finished, or its error if it has failed. In `offload` mode this reads one word
    /// of memory, and the collective makes progress whether or not it is called. The exception is a collective that
    /// the ranks [combine](crate::Combine) themselves, of which each test does about 1 MiB.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        Ok(self.state.test().transpose()?.is_some())
    }

    /// Waits for at most `timeout`, and returns whether the request has finished. If it has not, it keeps running.
    #[inline]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<bool> {
        Ok(self.state.wait(timeout).transpose()?.is_some())
    }

    /// Waits for the request and returns its buffers. The wait polls briefly and then sleeps.
    #[inline]
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        match self.wait_timeout(Duration::MAX) {
            Ok(_) => Ok(self.buffers.take().expect("a request has its buffers")),
            Err(error) => Err(Failed(Box::new((error, BufferOwner::Request(Box::new(self)))))),
        }
    }

    /// Whether the request is released, which means that nothing will touch its buffers again. A failed request is
    /// released only once the agent has acknowledged the failure, has lost access to the buffers, or is known to be
    /// dead.
    pub fn is_released(&mut self) -> bool {
        self.state.is_released()
    }

    /// How many bytes of this rank's data the request has its agent fetch and store. This is for `outboard bench`.
    #[doc(hidden)]
    pub fn link_bytes(&self) -> u64 {
        self.state.link_bytes()
    }
}

impl Request<()> {
    /// Keeps `owner` for as long as the agent may touch the request's memory, even if the request is dropped first. It
    /// suits [`Team::post_raw`](crate::Team::post_raw) on memory that a garbage-collected object owns.
    pub fn keep_alive(&mut self, owner: impl Any + Send + Sync) {
        self.state.owned = Some(Box::new(owner));
    }
}

impl<B: Buffers> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        if self.state.request_id().is_some() && self.state.owned.is_none() {
            self.state.owned = self.buffers.take().map(|buffers| Box::new(buffers) as _);
        }
    }
}

impl<B: Buffers> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

enum BufferOwner<B: Buffers> {
    Released(B),
    Request(Box<Request<B>>),
}

/// An error, together with the buffers of the call that failed. `?` turns it into an [`Error`].
pub struct Failed<B: Buffers>(Box<(Error, BufferOwner<B>)>);

impl<B: Buffers> Failed<B> {
    pub(crate) fn released(error: Error, buffers: B) -> Self {
        Self(Box::new((error, BufferOwner::Released(buffers))))
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// Returns the buffers. If the agent may still touch them it returns `Err(self)`, and the caller can try again
    /// later. If the call was posted, the contents of its output are unspecified.
    pub fn into_buffers(mut self) -> Result<B, Self> {
        if let BufferOwner::Request(request) = &mut self.0.1
            && !request.is_released()
        {
            return Err(self);
        }
        Ok(match self.0.1 {
            BufferOwner::Released(buffers) => buffers,
            BufferOwner::Request(mut request) => request.buffers.take().expect("a request has its buffers"),
        })
    }
}

impl<B: Buffers> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.0.0
    }
}

impl<B: Buffers> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<B: Buffers> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.error())
    }
}

impl<B: Buffers> std::error::Error for Failed<B> {}

/// A collective that is set up once and started many times. What the agent reaches of its memory stays
/// registered between the starts, except in a start that the ranks [combine](crate::Combine) themselves.
#[derive(Debug)]
pub struct Persistent<B: Buffers>(pub(crate) Request<B>);

impl<B: Buffers> Persistent<B> {
    /// Posts the collective. Each start counts as one call in the team's order of calls.
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        self.0.state.start()
    }

    /// Lets another thread have the core, as a part of the start that has just been made. This is for the MPI layer.
    #[doc(hidden)]
    pub fn yield_core(&mut self) {
        self.0.state.yield_core();
    }

    /// Says that the tests which follow are a wait. This is for the MPI layer, which lets MPI make progress between them.
    #[doc(hidden)]
    #[inline]
    pub fn note_wait(&mut self) {
        self.0.state.note_wait();
    }

    /// Whether the last start has finished.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        self.0.test()
    }

    /// Waits for at most `timeout`, and says whether the last start has finished.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<bool> {
        self.0.wait_timeout(timeout)
    }

    /// Waits for the last start.
    #[inline]
    pub fn wait(&mut self) -> Result<()> {
        self.0.wait_timeout(Duration::MAX).map(drop)
    }

    /// See [`Request::is_released`].
    pub fn is_released(&mut self) -> bool {
        self.0.is_released()
    }

    /// Waits for the last start, and hands the buffers back.
    pub fn into_buffers(self) -> Result<B, Failed<B>> {
        self.0.wait()
    }

    fn idle_buffers(&mut self) -> Result<&mut B> {
        self.is_released().then_some(self.0.buffers.as_mut()).flatten().ok_or(Error::Running)
    }
}

impl<M: Memory> Persistent<M> {
    /// Returns the elements, or [`Error::Running`] while the agent may be using them.
    pub fn elements(&mut self) -> Result<&mut [M::Element]> {
        Ok(self.idle_buffers()?)
    }
}

impl<I: Memory, O: Memory<Element = I::Element>> Persistent<(I, O)> {
    /// Returns the input, or [`Error::Running`] while the agent may be using it.
    pub fn input(&mut self) -> Result<&mut [I::Element]> {
        Ok(&mut self.idle_buffers()?.0)
    }

    /// Returns the output, or [`Error::Running`] while the agent may be using it.
    pub fn output(&mut self) -> Result<&mut [I::Element]> {
        Ok(&mut self.idle_buffers()?.1)
    }
}
