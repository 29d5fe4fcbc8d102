//! Gives the agent access to a call's memory, in the cheapest way that is safe.
//!
//! A small payload travels inline in the descriptor. Library memory and registered memory are used where they are.
//! Plain memory is registered through the [memory cache](crate::cache), unless it is small, cannot be registered, or is
//! only borrowed; then it is copied through a bounce buffer.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use outboard_proto::{BufferRef, Collective, Descriptor, Extent, Head, INLINE_BYTES, Misuse, Opcode};
use outboard_transport::allocator::Region;
use outboard_transport::link::KeyLifetime;
use outboard_transport::{MemoryHandle, Permission, Span};
use zerocopy::IntoBytes;

use crate::buffer::Backing;
use crate::cache::{PlainRegistration, PlainUse};
use crate::call::ResolvedCall;
use crate::session::Session;
use crate::{Error, Result};

/// Up to this size, copying plain memory costs the host less than any other way.
const COPY_BYTES: usize = 16 << 10;

/// The indices of a call's buffers, in the order in which a descriptor names them.
const INPUT: usize = 0;
const OUTPUT: usize = 1;
const TABLE: usize = 2;

/// For how long the caller keeps its memory valid and does not touch it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BufferLifetime {
    /// Until the agent is known to be done with it.
    UntilReleased,
    /// Until the call returns, which it must do even if the agent has stopped answering. The agent therefore gets only
    /// a copy of such memory, unless the call holds a [`Backing`] for it.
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
    registrations: [Option<PlainRegistration>; 2],
    /// The registrations of the input and the output, if they lie in the heap or come from `MPI_Alloc_mem`.
    block_handles: [Option<MemoryHandle>; 2],
    /// The memory of the bounce buffers of the input and the output, and of the table of blocks.
    scratch: [Option<Region>; 3],
    /// Where the input and the output are copied. In an in-place call, one lies inside the other.
    bounce_buffers: [Option<Span>; 2],
    /// Whether a descriptor with these registrations has gone out and has not succeeded. They are then not cached.
    is_unconfirmed: bool,
}

impl PinnedResources {
    pub fn is_empty(&self) -> bool {
        self.plain.is_none() && self.backings.iter().all(Option::is_none)
    }

    /// Ends or caches the registrations, and frees the bounce buffers.
    #[inline]
    pub fn release(self, session: &Session) {
        if let Some(plain) = self.plain {
            plain.release(session);
        }
    }
}

impl PlainMemory {
    fn release(self, session: &Session) {
        for registration in self.registrations.into_iter().flatten().filter(|_| !self.is_unconfirmed) {
            session.cache.put_back(registration);
        }
    }
}

/// A call's memory, ready to be posted any number of times.
pub(crate) struct StagedCall {
    /// The input and the output.
    spans: [Span; 2],
    collective: Collective,
    /// The blocks of a `v` collective.
    table: Vec<Extent>,
    lifetime: BufferLifetime,
    /// The agent's references to the input, the output and the table of blocks, or `None` if the payload is inline.
    named: Option<[BufferRef; 3]>,
    /// Whether `named` is out of date because staging the call again has failed.
    is_unstaged: bool,
    /// How often a call that is not inline has been described.
    starts: u32,
    /// Whether the agent accesses any of the caller's own memory, and not only copies.
    pub is_direct: bool,
    pub pinned: PinnedResources,
}

pub(crate) fn addresses(span: Span) -> Range<usize> {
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
        let mut staged = Self::deferred(&call, context, lifetime)?;
        (staged.table, staged.pinned.backings) = (call.table, [call.input.backing, call.output.backing]);
        if staged.collective.is_vector() || staged.longest_bytes() > INLINE_BYTES {
            staged.stage(session, KeyLifetime::OneCall)?;
        }
        Ok(staged)
    }

    /// Only checks the memory of a call that the node stage will stage at each start. The result must not be posted.
    #[inline]
    pub fn deferred(call: &ResolvedCall, context: u64, lifetime: BufferLifetime) -> Result<Self> {
        for buffer in [&call.input, &call.output] {
            match &buffer.backing {
                Some(backing) if backing.context != context => return Err(Misuse::ForeignBuffer.into()),
                Some(_) => {}
                None => crate::probe::require_host_memory(buffer.span)?,
            }
        }
        Ok(Self {
            spans: [call.input.span, call.output.span],
            collective: call.signature.collective,
            table: Vec::new(),
            lifetime,
            named: None,
            is_unstaged: false,
            starts: 0,
            is_direct: false,
            pinned: PinnedResources::default(),
        })
    }

    /// Gives up what the call holds, and finds a way for each of its buffers. No request of it may be open.
    fn stage(&mut self, session: &Session, keys: KeyLifetime) -> Result<()> {
        self.release_plain(session);
        (self.is_unstaged, self.is_direct) = (true, false);
        self.named = Some(self.name_buffers(session, keys).inspect_err(|_| self.release_plain(session))?);
        self.is_unstaged = false;
        Ok(())
    }

    #[inline]
    fn release_plain(&mut self, session: &Session) {
        if let Some(plain) = self.pinned.plain.take() {
            plain.release(session);
        }
    }

    fn name_buffers(&mut self, session: &Session, keys: KeyLifetime) -> Result<[BufferRef; 3]> {
        let [input, output] = self.spans.map(addresses);
        let overlap = input.start.max(output.start) < input.end.min(output.end);
        // The agent runs these only out of place.
        let copy_input = overlap && matches!(self.collective, Collective::Alltoall | Collective::Alltoallv);
        let (is_in_place, mut named) = (overlap && !copy_input, [BufferRef::default(); 3]);
        let (longer, shorter) = if input.len() > output.len() { (INPUT, OUTPUT) } else { (OUTPUT, INPUT) };
        for side in [longer, shorter] {
            let span = self.spans[side];
            if span.is_empty() {
                continue;
            }
            // In place, the shorter buffer is a part of the longer, and shares its registration or its bounce buffer.
            if let Some(offset) =
                self.spans[longer].offset_of(span).filter(|_| is_in_place && side == shorter)
            {
                named[side] = named[longer].slice(offset as u64, span.len() as u64);
                if let Some(plain) = &mut self.pinned.plain {
                    plain.bounce_buffers[side] =
                        plain.bounce_buffers[longer].and_then(|whole| whole.get(offset, span.len()));
                }
                continue;
            }
            let permission =
                if side == OUTPUT || is_in_place { Permission::ReadWrite } else { Permission::Read };
            let is_borrowed =
                self.lifetime == BufferLifetime::UntilReturn && self.pinned.backings[side].is_none();
            let direct = match is_borrowed || (copy_input && side == INPUT) {
                true => None,
                false => self.name_directly(side, permission, keys, session)?,
            };
            self.is_direct |= direct.is_some();
            named[side] = match direct {
                Some(name) => name,
                None => {
                    let (name, bounce_buffer) = self.scratch(side, span.len(), session)?;
                    self.plain().bounce_buffers[side] = Some(bounce_buffer);
                    name
                }
            };
        }
        if !self.table.is_empty() {
            let (name, into) = self.scratch(TABLE, size_of_val(&*self.table), session)?;
            // SAFETY: the scratch is as long as the table, and no request names it yet.
            unsafe { ptr::copy_nonoverlapping(self.table.as_bytes().as_ptr(), into.start(), into.len()) };
            named[TABLE] = name;
        }
        Ok(named)
    }

    /// The name by which the agent reaches one of the caller's own buffers, or `None` if that has to be copied.
    fn name_directly(
        &mut self,
        side: usize,
        permission: Permission,
        keys: KeyLifetime,
        session: &Session,
    ) -> Result<Option<BufferRef>> {
        let span = self.spans[side];
        if let Some(handle) = self.backing_handle(side, session).filter(|handle| !handle.is_revoked()) {
            return Ok(handle.name_of(span));
        } else if let Some(handle) = session.block_handle(span) {
            return Ok(self.plain().block_handles[side].insert(handle).name_of(span));
        } else if span.len() <= COPY_BYTES {
            return Ok(None);
        }
        let has_gaps = self.blocks(side).is_some_and(|blocks| has_gaps(blocks, span.len() as u64));
        // SAFETY: the promise to `new`. The registration is released only after the agent has finished with it.
        let registration = unsafe {
            session.cache.acquire(session, PlainUse { span, permission, lifetime: keys, has_gaps })
        };
        let registration = registration.map_err(Error::system("give the agent access to the buffer"))?;
        Ok(registration.and_then(|new| self.plain().registrations[side].insert(new).handle.name_of(span)))
    }

    /// The handle of the library buffer or registered memory in which a buffer lies, if `session` has one.
    #[inline]
    fn backing_handle(&self, side: usize, session: &Session) -> Option<&MemoryHandle> {
        let (id, handle) = self.pinned.backings[side].as_ref()?.handle.as_ref()?;
        (*id == session.id).then_some(handle)
    }

    /// The parts of a buffer that the call uses, if that is not all of it. What lies between may be unmapped.
    fn blocks(&self, side: usize) -> Option<&[Extent]> {
        let (first_half, second_half) = self.table.split_at(self.table.len() / 2);
        match (self.collective, side) {
            _ if self.table.is_empty() => None,
            (Collective::Scatterv, INPUT) | (Collective::Allgatherv | Collective::Gatherv, OUTPUT) => {
                Some(&self.table)
            }
            (Collective::Alltoallv, _) => Some(if side == INPUT { first_half } else { second_half }),
            _ => None,
        }
    }

    /// The length of the longer of the input and the output.
    #[inline]
    pub fn longest_bytes(&self) -> usize {
        self.spans[INPUT].len().max(self.spans[OUTPUT].len())
    }

    /// The length of the input and the output together.
    #[inline]
    pub fn total_bytes(&self) -> usize {
        self.spans[INPUT].len() + self.spans[OUTPUT].len()
    }

    /// Whether the agent writes to a bounce buffer, which [`deliver`](Self::deliver) copies to the output.
    pub fn copies_output(&self) -> bool {
        self.pinned.plain.as_ref().is_some_and(|plain| plain.bounce_buffers[OUTPUT].is_some())
    }

    fn plain(&mut self) -> &mut PlainMemory {
        self.pinned.plain.get_or_insert_default()
    }

    fn scratch(&mut self, side: usize, bytes: usize, session: &Session) -> Result<(BufferRef, Span)> {
        let region = session.take_scratch(bytes)?;
        let handle = &self.plain().scratch[side].insert(region).handle;
        Ok((handle.name().slice(0, bytes as u64), Span::new(handle.span().start(), bytes)))
    }

    /// Whether a call that is started again needs another way to its memory. Its second start shows that it is
    /// persistent, so its plain memory then gets keys that are meant to last.
    fn needs_staging_again(&self, session: &Session) -> bool {
        let registrations = self.pinned.plain.iter().flat_map(|plain| plain.registrations.iter().flatten());
        let of_backings = [INPUT, OUTPUT].into_iter().filter_map(|side| self.backing_handle(side, session));
        self.is_unstaged
            || (self.starts == 1 && self.pinned.plain.is_some())
            || registrations.clone().any(|own| session.cache.has_changed(own))
            || registrations.map(|own| &own.handle).chain(of_backings).any(MemoryHandle::is_revoked)
    }

    /// Copies the input into the descriptor or its bounce buffer, if it needs a copy, and returns the descriptor. No
    /// request of this call may be open.
    #[inline]
    pub fn describe(&mut self, head: Head, session: &Session) -> Result<Descriptor> {
        let input = self.spans[INPUT];
        if self.starts != 0 && self.needs_staging_again(session) {
            self.stage(session, KeyLifetime::ManyCalls)?;
        }
        let Some(named) = &self.named else {
            // SAFETY: the input is readable and nothing is writing to it, by the promise to `new`.
            let input = unsafe { std::slice::from_raw_parts(input.start(), input.len()) };
            return Ok(Descriptor::new(Head { opcode: Opcode::Inline as u8, ..head }, input));
        };
        self.starts = self.starts.saturating_add(1);
        if let Some(plain) = &mut self.pinned.plain {
            plain.is_unconfirmed = true;
            if let Some(bounce_buffer) = plain.bounce_buffers[INPUT] {
                // SAFETY: as above. The bounce buffer is as long, and its last request has been released.
                unsafe { copy_blocks(input, bounce_buffer, self.blocks(INPUT)) };
            }
        }
        Ok(Descriptor::new(Head { opcode: Opcode::Collective as u8, ..head }, named.as_bytes()))
    }

    /// After a success, copies the output to the caller's memory from its bounce buffer or from `body`, which is the
    /// inline payload of the completion.
    #[inline]
    pub fn deliver(&mut self, body: &[u8]) {
        let output = self.spans[OUTPUT];
        if self.named.is_none() {
            // SAFETY: the output is writable, by the promise to `new`.
            unsafe { ptr::copy_nonoverlapping(body.as_ptr(), output.start(), output.len().min(body.len())) };
        } else if let Some(plain) = &mut self.pinned.plain {
            plain.is_unconfirmed = false;
            if let Some(bounce_buffer) = plain.bounce_buffers[OUTPUT] {
                // SAFETY: as above. The bounce buffer is as long, and the agent has finished with it.
                unsafe { copy_blocks(bounce_buffer, output, self.blocks(OUTPUT)) };
            }
        }
    }

    /// Revokes the keys of the call's plain memory, once the agent has finished with a request that failed.
    #[cold]
    pub fn revoke(&mut self) {
        let registrations = self.pinned.plain.iter_mut().flat_map(|plain| &mut plain.registrations);
        registrations.flatten().for_each(|registration| registration.handle.revoke());
    }
}

/// Copies `blocks`, or else everything, between two equally long buffers.
///
/// # Safety
/// The blocks must lie inside the buffers, and be readable in `from` and writable in `to`.
#[inline]
unsafe fn copy_blocks(from: Span, to: Span, blocks: Option<&[Extent]>) {
    let all = [Extent { offset: 0, bytes: from.len() as u64 }];
    for block in blocks.unwrap_or(&all).iter().filter(|block| block.bytes != 0) {
        let (offset, bytes) = (block.offset as usize, block.bytes as usize);
        // SAFETY: the caller's promise.
        unsafe { outboard_kernels::copy(from.start().add(offset), to.start().add(offset), bytes) };
    }
}

/// Whether a buffer of `bytes` has room for a whole page that belongs to none of its `blocks`.
fn has_gaps(blocks: &[Extent], bytes: u64) -> bool {
    let mut blocks: Vec<Extent> = blocks.iter().copied().filter(|block| block.bytes != 0).collect();
    blocks.sort_unstable_by_key(|block| block.offset);
    let (page_bytes, mut covered) = (rustix::param::page_size() as u64, 0);
    blocks.into_iter().chain([Extent { offset: bytes, bytes: 0 }]).any(|block| {
        let gap = block.offset.saturating_sub(covered);
        covered = covered.max(block.offset + block.bytes);
        gap >= page_bytes
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_or_more_outside_all_blocks_is_a_gap() {
        let page = rustix::param::page_size() as u64;
        for (blocks, bytes, expected) in [
            ([(page + 9, 1), (0, 10)], page + 10, false),
            ([(page + 10, 1), (0, 10)], page + 11, true),
            ([(page, 1), (0, 0)], page + 1, true),
            ([(0, 3 * page), (1, 1)], 3 * page, false),
            ([(0, 1), (1, 1)], page + 2, true),
        ] {
            assert_eq!(has_gaps(&blocks.map(|(offset, bytes)| Extent { offset, bytes }), bytes), expected);
        }
    }
}
