//! Library buffers and registered memory. The agent already has access to both, so a call on them needs no copy and no
//! registration.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use outboard_transport::allocator::{Allocator, Contents, Region};
use outboard_transport::fork::ForkDetector;
use outboard_transport::link::KeyLifetime;
use outboard_transport::{Mapping, MemoryHandle, Permission, Span};

use crate::context::ContextState;
use crate::session::Session;
use crate::{Context, Element, Error, RawBuffer, Result};

/// The memory behind a [`Buffer`]. Requests share it, so it outlives a buffer that is dropped while they run.
pub(crate) struct Backing {
    pub span: Span,
    pub context: u64,
    /// The id of the session with which the memory is registered, and the registration. Without one, calls treat the
    /// buffer as plain memory.
    pub handle: Option<(u64, MemoryHandle)>,
    /// The owner of the memory. This field is dropped after the registration.
    owner: Option<Box<dyn Any + Send + Sync>>,
    fork: ForkDetector,
}

impl Drop for Backing {
    fn drop(&mut self) {
        if self.fork.is_forked_child() {
            std::mem::forget((self.handle.take(), self.owner.take()));
        }
    }
}

/// An array to which the agent already has access, so that a call on it needs no copy and no registration. It is either
/// a library buffer or registered memory.
///
/// It works as a slice, and with any team of the context that made it. A forked child gets its own copy of it.
pub struct Buffer<T: Element> {
    pub(crate) backing: Arc<Backing>,
    elements: PhantomData<T>,
}

impl RawBuffer {
    /// Gives the agent of `session` access to `mapping` for as long as the result, or a request that names it, exists.
    pub(crate) fn registered(
        context: &ContextState,
        session: &Session,
        mapping: Arc<Mapping>,
    ) -> Result<Self> {
        let (span, failed) = (mapping.span(), Error::system("register the team's scratch"));
        // SAFETY: the backing owns the mapping, and ends the registration first.
        let handle = unsafe { session.register(span, Permission::ReadWrite, KeyLifetime::ManyCalls) }
            .and_then(|handle| {
                handle.ok_or_else(|| std::io::Error::other("the agent can no longer reach it"))
            })
            .map_err(failed)?;
        let backing = Backing {
            span,
            context: context.id,
            handle: Some((session.id, handle)),
            owner: Some(Box::new(mapping)),
            fork: context.fork,
        };
        Ok(Self { span, backing: Some(Arc::new(backing)) })
    }
}

impl Context {
    /// Allocates a library buffer of `len` zeros. An agent on the same machine works in it directly.
    ///
    /// Its pages are committed and registered here, so that no call has to. In the `host` and `thread` modes the first
    /// team decides which rank runs the collectives; a buffer made earlier, or used on a team that another rank leads,
    /// is registered by its first call instead.
    pub fn buffer<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.library_buffer(len, Contents::Zeros)
    }

    /// Like [`buffer`](Self::buffer), but the elements may be left over from an earlier use of the memory.
    pub fn unzeroed_buffer<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.library_buffer(len, Contents::Any)
    }

    fn library_buffer<T: Element>(&self, len: usize, contents: Contents) -> Result<Buffer<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let failed = Error::system("allocate a buffer");
        let (block, handle) = match self.0.first_session()? {
            Some(session) => {
                let Region { handle, block } = session.allocate(bytes, contents).map_err(failed)?;
                (block, Some((session.id, handle)))
            }
            None => (Allocator::global().block(bytes, contents).map_err(failed)?, None),
        };
        Ok(self.wrap(Span::new(block.span().start(), bytes), handle, Some(Box::new(block))))
    }

    /// Registers a vector with the agent. The registration lasts until the buffer is dropped, or until
    /// [`Buffer::into_vec`] returns the vector.
    pub fn register<T: Element>(&self, mut elements: Vec<T>) -> Result<Buffer<T>, crate::Failed<Vec<T>>> {
        let span = Span::new(elements.as_mut_ptr().cast(), size_of_val(&*elements));
        // SAFETY: the backing owns the vector, and ends the registration first.
        match unsafe { self.register_span(span) } {
            Ok(handle) => Ok(self.wrap(span, handle, Some(Box::new(elements)))),
            Err(error) => Err(crate::Failed::released(error, elements)),
        }
    }

    /// Registers `bytes` bytes of the application's own memory, until the buffer is dropped.
    ///
    /// # Safety
    /// The memory must stay valid for reading and writing until then, and until every request on it has ended.
    /// The buffer may be used as a slice only while nothing else uses that memory.
    pub unsafe fn register_raw(&self, start: *mut u8, bytes: usize) -> Result<Buffer<u8>> {
        let span = if bytes == 0 { Span::EMPTY } else { Span::new(start, bytes) };
        crate::probe::require_host_memory(span)?;
        // SAFETY: the caller's promise.
        Ok(self.wrap(span, unsafe { self.register_span(span) }?, None))
    }

    /// # Safety
    /// As for `HostEnd::register`, with writing.
    unsafe fn register_span(&self, span: Span) -> Result<Option<(u64, MemoryHandle)>> {
        let Some(session) = self.0.first_session()?.filter(|_| !span.is_empty()) else { return Ok(None) };
        // SAFETY: the caller's promise.
        let handle = unsafe { session.register(span, Permission::ReadWrite, KeyLifetime::ManyCalls) }
            .map_err(Error::system("register memory"))?;
        Ok(handle.map(|handle| (session.id, handle)))
    }

    fn wrap<T: Element>(
        &self,
        span: Span,
        handle: Option<(u64, MemoryHandle)>,
        owner: Option<Box<dyn Any + Send + Sync>>,
    ) -> Buffer<T> {
        let backing = Backing { span, context: self.0.id, handle, owner, fork: self.0.fork };
        Buffer { backing: Arc::new(backing), elements: PhantomData }
    }
}

impl<T: Element> Buffer<T> {
    /// Returns the vector that was registered, or a copy of the elements if this is a library buffer.
    pub fn into_vec(mut self) -> Vec<T> {
        if let Some(backing) = Arc::get_mut(&mut self.backing)
            && let Some(elements) = backing.owner.as_mut().and_then(|owner| owner.downcast_mut::<Vec<T>>())
        {
            return std::mem::take(elements);
        }
        self.to_vec()
    }

    /// Returns a pointer to the first element. It makes no reference to the memory, which a raw request may be using.
    pub fn as_raw_ptr(&self) -> *mut T {
        self.backing.span.start().cast()
    }

    #[inline]
    fn as_raw_slice(&self) -> *mut [T] {
        std::ptr::slice_from_raw_parts_mut(self.as_raw_ptr(), self.backing.span.len() / size_of::<T>())
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is aligned and initialised, any bits are a `T`, and the agent writes to it only
        // while a request owns the buffer.
        unsafe { &*self.as_raw_slice() }
    }
}

impl<T: Element> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and this is the only handle.
        unsafe { &mut *self.as_raw_slice() }
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer([{}; {}])", T::TYPE, self.as_raw_slice().len())
    }
}
