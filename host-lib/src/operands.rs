//! The types in which calls take their memory.

use std::sync::Arc;

use outboard_proto::{DataType, Misuse};
use outboard_transport::Span;

use crate::buffer::Backing;
use crate::{Buffer, Element, Result};

/// A range of memory given by its address, for [`Team::post_raw`](crate::Team::post_raw).
#[derive(Clone)]
pub struct RawBuffer {
    pub(crate) span: Span,
    pub(crate) backing: Option<Arc<Backing>>,
}

impl RawBuffer {
    /// No bytes.
    pub const EMPTY: Self = Self { span: Span::EMPTY, backing: None };

    /// Describes plain memory, which is memory that is neither a library buffer nor registered. `start` may be null if
    /// `bytes` is 0.
    #[inline]
    pub fn plain(start: *const u8, bytes: usize) -> Self {
        if bytes == 0 {
            Self::EMPTY
        } else {
            Self { span: Span::new(start.cast_mut(), bytes), backing: None }
        }
    }

    /// Describes a range inside `buffer`, or returns `None` if the range does not lie inside it.
    #[inline]
    pub fn within<T: Element>(buffer: &Buffer<T>, start: *const u8, bytes: usize) -> Option<Self> {
        let whole = buffer.backing.span;
        let span = whole.get(start.addr().checked_sub(whole.start().addr())?, bytes)?;
        Some(Self { span, backing: Some(buffer.backing.clone()) })
    }

    #[inline]
    pub(crate) fn bytes(&self) -> u64 {
        self.span.len() as u64
    }

    #[inline]
    pub(crate) fn part(&self, offset: u64, bytes: u64) -> Result<Self, Misuse> {
        let outside = || Misuse::Block { end: offset.saturating_add(bytes), has: self.bytes() };
        let span = if bytes == 0 {
            Span::EMPTY
        } else {
            self.span.get(offset as usize, bytes as usize).ok_or_else(outside)?
        };
        Ok(Self { span, backing: self.backing.clone() })
    }
}

/// The memory of one call, named by address. See [`Buffers`] for what the two forms mean.
#[derive(Clone)]
pub enum RawBuffers {
    /// One buffer.
    One(RawBuffer),
    /// The input, and then the output.
    Two(RawBuffer, RawBuffer),
}

pub(crate) mod sealed {
    use super::{DataType, RawBuffer, RawBuffers};

    pub trait Memory {
        /// The elements do not move when the value does.
        fn raw(&mut self) -> RawBuffer;
    }

    pub trait Buffers {
        fn raw(&mut self) -> (DataType, RawBuffers);
    }
}

/// Elements that a request can own: a [`Buffer`], or a `Vec` of plain memory.
pub trait Memory:
    sealed::Memory + std::ops::DerefMut<Target = [<Self as Memory>::Element]> + Send + Sync + Unpin + 'static
{
    /// The type of the elements.
    type Element: Element;
}

impl<T: Element> sealed::Memory for Buffer<T> {
    #[inline]
    fn raw(&mut self) -> RawBuffer {
        RawBuffer { span: self.backing.span, backing: Some(self.backing.clone()) }
    }
}

impl<T: Element> Memory for Buffer<T> {
    type Element = T;
}

impl<T: Element> sealed::Memory for Vec<T> {
    #[inline]
    fn raw(&mut self) -> RawBuffer {
        let bytes = self.len() * size_of::<T>();
        RawBuffer::plain(self.as_mut_ptr().cast(), bytes)
    }
}

impl<T: Element> Memory for Vec<T> {
    type Element = T;
}

/// What a request owns: `()`, one [`Memory`], or a pair of input and output.
///
/// One buffer means that the call is in place. If the input and the output differ in length, as in an allgather, pass
/// the longer one; the shorter one is then this rank's own block of it. A rank that only sends or only receives passes
/// just that buffer, or a pair whose other half is ignored.
pub trait Buffers: sealed::Buffers + Send + Sync + Unpin + 'static {}

impl sealed::Buffers for () {
    fn raw(&mut self) -> (DataType, RawBuffers) {
        (DataType::U8, RawBuffers::One(RawBuffer::EMPTY))
    }
}

impl Buffers for () {}

impl<M: Memory> sealed::Buffers for M {
    #[inline]
    fn raw(&mut self) -> (DataType, RawBuffers) {
        (M::Element::TYPE, RawBuffers::One(sealed::Memory::raw(self)))
    }
}

impl<M: Memory> Buffers for M {}

impl<I: Memory, O: Memory<Element = I::Element>> sealed::Buffers for (I, O) {
    #[inline]
    fn raw(&mut self) -> (DataType, RawBuffers) {
        (
            I::Element::TYPE,
            RawBuffers::Two(sealed::Memory::raw(&mut self.0), sealed::Memory::raw(&mut self.1)),
        )
    }
}

impl<I: Memory, O: Memory<Element = I::Element>> Buffers for (I, O) {}
