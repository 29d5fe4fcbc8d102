//! Requests, which own their buffers while the agent works on them.

use std::any::Any;
use std::fmt;
use std::time::Duration;

use crate::operation::Operation;
use crate::{Buffers, Error, Memory, Result};

/// A collective that is running.
///
/// Dropping it does not cancel it: the collective runs on, and its buffers are freed when the agent is done with
/// them. It can also be awaited, on any executor.
#[must_use = "the result is known only by waiting"]
pub struct Request<B: Buffers> {
    /// Dropped first, so that the agent's access is revoked before the buffers go.
    pub(crate) operation: Operation,
    /// Taken only as the request ends.
    buffers: Option<B>,
}

impl<B: Buffers> Request<B> {
    #[inline]
    pub(crate) fn new(operation: Operation, buffers: B) -> Self {
        Self { operation, buffers: Some(buffers) }
    }

    /// Whether it has finished. In `offload` mode this reads one word, and needs no call to make progress.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        Ok(self.operation.test().transpose()?.is_some())
    }

    /// Waits for at most `timeout`, and says whether it has finished. The request goes on if it has not.
    #[inline]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<bool> {
        Ok(self.operation.wait(timeout).transpose()?.is_some())
    }

    /// Waits, spinning briefly and then sleeping, and hands the buffers back.
    #[inline]
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        match self.wait_timeout(Duration::MAX) {
            Ok(_) => Ok(self.buffers.take().expect("a request has its buffers")),
            Err(error) => Err(Failed(Box::new((error, Custody::Request(Box::new(self)))))),
        }
    }

    /// Whether nothing will touch its buffers again. After a failure that can take until the agent has
    /// acknowledged, has lost access or is known to be dead.
    pub fn is_released(&mut self) -> bool {
        self.operation.is_released()
    }
}

impl Request<()> {
    /// Keeps `owner` for as long as the agent may touch the request's memory, even if the request is dropped first. It
    /// suits [`Team::post_raw`](crate::Team::post_raw) on memory that a garbage-collected object owns.
    pub fn keep_alive(&mut self, owner: impl Any + Send + Sync) {
        self.operation.owned = Some(Box::new(owner));
    }
}

impl<B: Buffers> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        if self.operation.ticket().is_some() && self.operation.owned.is_none() {
            self.operation.owned = self.buffers.take().map(|buffers| Box::new(buffers) as _);
        }
    }
}

impl<B: Buffers> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

enum Custody<B: Buffers> {
    Released(B),
    Request(Box<Request<B>>),
}

/// An error, and the buffers of the call that it ended. `?` turns it into an [`Error`].
pub struct Failed<B: Buffers>(Box<(Error, Custody<B>)>);

impl<B: Buffers> Failed<B> {
    pub(crate) fn released(error: Error, buffers: B) -> Self {
        Self(Box::new((error, Custody::Released(buffers))))
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The buffers, unless the agent may still touch them; then try again later. If the call was posted, the
    /// contents of its output are unspecified.
    pub fn into_buffers(mut self) -> Result<B, Self> {
        if let Custody::Request(request) = &mut self.0.1
            && !request.is_released()
        {
            return Err(self);
        }
        Ok(match self.0.1 {
            Custody::Released(buffers) => buffers,
            Custody::Request(mut request) => request.buffers.take().expect("a request has its buffers"),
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

/// A collective that is set up once and started many times. Its memory stays within the agent's reach.
#[derive(Debug)]
pub struct Persistent<B: Buffers>(pub(crate) Request<B>);

impl<B: Buffers> Persistent<B> {
    /// Posts it. Starts count in the order of the team's calls like any other.
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        self.0.operation.start()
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
    /// The elements, between runs.
    pub fn elements(&mut self) -> Result<&mut [M::Element]> {
        Ok(self.idle_buffers()?)
    }
}

impl<I: Memory, O: Memory<Element = I::Element>> Persistent<(I, O)> {
    /// The input, between runs.
    pub fn input(&mut self) -> Result<&mut [I::Element]> {
        Ok(&mut self.idle_buffers()?.0)
    }

    /// The output, between runs.
    pub fn output(&mut self) -> Result<&mut [I::Element]> {
        Ok(&mut self.idle_buffers()?.1)
    }
}
