//! Gives the agent access to a call's memory, in the cheapest way that is safe.
//!
//! A small payload travels inline in the descriptor. A library buffer or registered memory is used where it is. Plain
//! memory is registered for this one call, unless it is small, cannot be registered, or is only borrowed; then it is
//! copied through a bounce buffer from the scratch pool.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use outboard_proto::{BufferRef, Collective, Descriptor, Extent, Head, INLINE_BYTES, Misuse, Opcode};
use outboard_transport::link::{KeyLifetime, Region};
use outboard_transport::{MemoryHandle, Permission, Span};
use zerocopy::IntoBytes;

use crate::buffer::Backing;
use crate::call::ResolvedCall;
use crate::session::Session;
use crate::{Error, RawBuffer, Result};

/// Up to this size, copying plain memory costs the host less than registering it.
const COPY_BYTES: usize = 16 << 10;

/// For how long the caller keeps its memory valid and does not touch it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BufferLifetime {
    /// Until the agent is known to be done with it.
    UntilReleased,
    /// Until the call returns, which it must do even if the agent has stopped answering. The agent therefore gets only
    /// a copy of such memory.
    UntilReturn,
}

/// The memory and registrations that must stay alive until the agent has finished with a request.
#[derive(Default)]
pub(crate) struct PinnedResources {
    backings: [Option<Arc<Backing>>; 2],
    plain: Option<Box<PlainMemory>>,
}

#[derive(Default)]
struct PlainMemory {
    handles: Vec<MemoryHandle>,
    /// The bounce buffers of the input, the output and the table of blocks.
    scratch: [Option<Region>; 3],
    /// The parts of the input that the call reads, if that is not all of it. What lies between may be unreadable.
    input_blocks: Option<Vec<Extent>>,
    /// The parts of the output that the call writes, if that is not all of it.
    blocks: Option<Vec<Extent>>,
}

impl PinnedResources {
    pub fn is_empty(&self) -> bool {
        self.plain.is_none() && self.backings.iter().all(Option::is_none)
    }

    /// Ends the registrations, and returns the bounce buffers to the scratch pool.
    #[inline]
    pub fn release(self, session: &Session) {
        if let Some(plain) = self.plain {
            plain.scratch.into_iter().flatten().for_each(|region| session.scratch.put_back(region));
        }
    }
}

/// A call's memory, ready to be posted any number of times.
pub(crate) struct StagedCall {
    input: Span,
    output: Span,
    /// The agent's references to the input, the output and the table of blocks, or `None` if the payload is inline.
    named: Option<[BufferRef; 3]>,
    /// Whether the agent accesses any of the caller's own memory, and not only copies.
    pub is_direct: bool,
    pub pinned: PinnedResources,
}

fn addresses(span: Span) -> std::ops::Range<usize> {
    span.start().addr()..span.start().addr() + span.len()
}

impl StagedCall {
    /// # Safety
    /// The input must stay readable and the output writable, and both otherwise untouched while a request runs,
    /// for as long as `lifetime` says.
    #[inline]
    pub unsafe fn new(
        call: ResolvedCall,
        session: &Session,
        context: u64,
        lifetime: BufferLifetime,
    ) -> Result<Self> {
        let ResolvedCall { signature, input, output, table } = call;
        if [&input, &output]
            .iter()
            .any(|buffer| buffer.backing.as_ref().is_some_and(|backing| backing.context != context))
        {
            return Err(Misuse::ForeignBuffer.into());
        }
        for plain in [&input, &output].into_iter().filter(|buffer| buffer.backing.is_none()) {
            crate::probe::require_host_memory(plain.span)?;
        }
        let mut staged = Self {
            input: input.span,
            output: output.span,
            named: None,
            is_direct: false,
            pinned: PinnedResources::default(),
        };
        if signature.collective.is_vector() || input.span.len().max(output.span.len()) > INLINE_BYTES {
            // SAFETY: the caller's promise.
            let named =
                unsafe { staged.name(signature.collective, [&input, &output], &table, session, lifetime) };
            named.inspect_err(|_| std::mem::take(&mut staged.pinned).release(session))?;
        }
        staged.pinned.backings = [input.backing, output.backing];
        Ok(staged)
    }

    /// # Safety
    /// As for `new`.
    unsafe fn name(
        &mut self,
        collective: Collective,
        buffers: [&RawBuffer; 2],
        table: &[Extent],
        session: &Session,
        lifetime: BufferLifetime,
    ) -> Result<()> {
        let [input, output] = [self.input, self.output].map(addresses);
        let overlap = input.start.max(output.start) < input.end.min(output.end);
        // The agent runs these only out of place.
        let copy_input = overlap && matches!(collective, Collective::Alltoall | Collective::Alltoallv);
        let mut named = [BufferRef::default(); 3];
        // The longer buffer goes first, so that in an in-place call the shorter one can use a part of its registration.
        let order = if input.len() > output.len() { [0, 1] } else { [1, 0] };
        let mut whole_plain: Option<(Span, BufferRef)> = None;
        for side in order.into_iter().filter(|&side| !buffers[side].span.is_empty()) {
            let RawBuffer { span, backing } = buffers[side];
            let registered = backing.as_ref().and_then(|backing| match &backing.handle {
                Some((id, handle)) if *id == session.id => Some((backing.span, handle.name())),
                _ => None,
            });
            let whole = match registered {
                _ if lifetime == BufferLifetime::UntilReturn || (copy_input && side == 0) => None,
                Some(whole) => Some(whole),
                None if overlap && whole_plain.is_some_and(|(whole, _)| contains(whole, *span)) => {
                    whole_plain
                }
                None if span.len() <= COPY_BYTES => None,
                None => {
                    let permission =
                        if side == 1 || overlap { Permission::ReadWrite } else { Permission::Read };
                    // SAFETY: the caller's promise; the registration ends only after the agent has finished with the
                    // request.
                    let handle = unsafe { session.link.register(*span, permission, KeyLifetime::OneCall) };
                    let handle = handle.map_err(Error::system("give the agent access to the buffer"))?;
                    whole_plain = handle.as_ref().map(|handle| (*span, handle.name()));
                    self.plain().handles.extend(handle);
                    whole_plain
                }
            };
            self.is_direct |= whole.is_some();
            named[side] = match whole {
                Some((whole, name)) => {
                    name.slice((span.start().addr() - whole.start().addr()) as u64, span.len() as u64)
                }
                None => self.scratch(side, span.len(), session)?.0,
            };
        }
        if !table.is_empty() {
            let (name, into) = self.scratch(2, size_of_val(table), session)?;
            // SAFETY: the scratch is at least that long, and no request names it yet.
            unsafe { ptr::copy_nonoverlapping(table.as_bytes().as_ptr(), into, size_of_val(table)) };
            named[2] = name;
            self.plain().input_blocks = match collective {
                Collective::Scatterv => Some(table.to_vec()),
                Collective::Alltoallv => Some(table[..table.len() / 2].to_vec()),
                _ => None,
            };
            self.plain().blocks = match collective {
                Collective::Allgatherv | Collective::Gatherv => Some(table.to_vec()),
                Collective::Alltoallv => Some(table[table.len() / 2..].to_vec()),
                _ => None,
            };
        }
        self.named = Some(named);
        Ok(())
    }

    /// The length of the longer of the input and the output.
    #[inline]
    pub fn longest_bytes(&self) -> usize {
        self.input.len().max(self.output.len())
    }

    fn plain(&mut self) -> &mut PlainMemory {
        self.pinned.plain.get_or_insert_default()
    }

    fn scratch(&mut self, side: usize, bytes: usize, session: &Session) -> Result<(BufferRef, *mut u8)> {
        let region = self.plain().scratch[side].insert(session.take_scratch(bytes)?);
        Ok((region.handle.name().slice(0, bytes as u64), region.mapping.span().start()))
    }

    fn bounce_buffer(&self, side: usize) -> Option<*mut u8> {
        Some(self.pinned.plain.as_ref()?.scratch[side].as_ref()?.mapping.span().start())
    }

    /// Copies the input into the descriptor or its bounce buffer, if it needs a copy, and returns the descriptor.
    #[inline]
    pub fn describe(&self, head: Head) -> Descriptor {
        let Some(named) = &self.named else {
            // SAFETY: the input is readable and nothing is writing to it, by the promise to `new`.
            let input = unsafe { std::slice::from_raw_parts(self.input.start(), self.input.len()) };
            return Descriptor::new(Head { opcode: Opcode::Inline as u8, ..head }, input);
        };
        if let Some(bounce_buffer) = self.bounce_buffer(0) {
            let all = [Extent { offset: 0, bytes: self.input.len() as u64 }];
            let blocks =
                self.pinned.plain.as_ref().and_then(|plain| plain.input_blocks.as_deref()).unwrap_or(&all);
            for block in blocks.iter().filter(|block| block.bytes != 0) {
                let (offset, bytes) = (block.offset as usize, block.bytes as usize);
                // SAFETY: as above, and blocks were checked against the input's length. The scratch is at least as
                // long, and its last request has been released.
                unsafe {
                    ptr::copy_nonoverlapping(self.input.start().add(offset), bounce_buffer.add(offset), bytes)
                };
            }
        }
        Descriptor::new(Head { opcode: Opcode::Collective as u8, ..head }, named.as_bytes())
    }

    /// After a success, copies the output to the caller's memory from its bounce buffer or from `body`, which is the
    /// inline payload of the completion.
    #[inline]
    pub fn deliver(&self, body: &[u8]) {
        let (from, bytes) = match self.bounce_buffer(1) {
            Some(bounce_buffer) => (bounce_buffer.cast_const(), self.output.len()),
            None if self.named.is_none() => (body.as_ptr(), self.output.len().min(body.len())),
            None => return,
        };
        let all = [Extent { offset: 0, bytes: bytes as u64 }];
        let blocks = self.pinned.plain.as_ref().and_then(|plain| plain.blocks.as_deref()).unwrap_or(&all);
        for block in blocks.iter().filter(|block| block.bytes != 0) {
            let (offset, bytes) = (block.offset as usize, block.bytes as usize);
            // SAFETY: the output is writable, by the promise to `new`, and blocks were checked against its length.
            unsafe { ptr::copy_nonoverlapping(from.add(offset), self.output.start().add(offset), bytes) };
        }
    }
}

fn contains(whole: Span, part: Span) -> bool {
    let [whole, part] = [whole, part].map(addresses);
    whole.start <= part.start && part.end <= whole.end
}
