//! Brings a call's memory within the agent's reach, by the cheapest way that is safe.
//!
//! A small payload rides in the descriptor. A buffer is named as it is. Plain memory is exposed for the one call,
//! or copied through scratch if it is small, cannot be exposed, or is only borrowed.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use outboard_proto::{BufferRef, Collective, Descriptor, Extent, Head, INLINE_BYTES, Misuse, Opcode};
use outboard_transport::Span;
use outboard_transport::link::{Exposure, Region};
use zerocopy::IntoBytes;

use crate::buffer::Backing;
use crate::call::Resolved;
use crate::session::Session;
use crate::{Error, RawBuffer, Result};

/// Up to here, a copy costs the host less than having the memory reached where it is.
const COPY_BYTES: usize = 16 << 10;

/// How long the caller leaves its memory alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Loan {
    /// Until the agent is known to be done with it.
    UntilReleased,
    /// Until the call returns, which it must even if the agent is silent. So the agent never sees that memory.
    UntilReturn,
}

/// What the agent may touch until the request is released.
#[derive(Default)]
pub(crate) struct Held {
    backings: [Option<Arc<Backing>>; 2],
    plain: Option<Box<Plain>>,
}

#[derive(Default)]
struct Plain {
    exposures: Vec<Exposure>,
    /// Stand-ins for the input, the output and the table.
    scratch: [Option<Region>; 3],
    /// The parts of the input that the call reads, if that is not all of it. What lies between may be unreadable.
    input_blocks: Option<Vec<Extent>>,
    /// The parts of the output that the call writes, if that is not all of it.
    blocks: Option<Vec<Extent>>,
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.plain.is_none() && self.backings.iter().all(Option::is_none)
    }

    /// Revokes the exposures, and keeps the scratch for later calls.
    #[inline]
    pub fn release(self, session: &Session) {
        if let Some(plain) = self.plain {
            plain.scratch.into_iter().flatten().for_each(|region| session.scratch.put_back(region));
        }
    }
}

/// A call's memory, ready to be posted any number of times.
pub(crate) struct Staged {
    input: Span,
    output: Span,
    /// `None` if the payload is inline.
    named: Option<[BufferRef; 3]>,
    /// Whether the agent reaches the caller's own memory.
    pub is_direct: bool,
    pub held: Held,
}

fn addresses(span: Span) -> std::ops::Range<usize> {
    span.start().addr()..span.start().addr() + span.len()
}

impl Staged {
    /// # Safety
    /// The input must stay readable and the output writable, and both otherwise untouched while a request runs,
    /// for as long as `loan` says.
    #[inline]
    pub unsafe fn new(call: Resolved, session: &Session, context: u64, loan: Loan) -> Result<Self> {
        let Resolved { signature, input, output, table } = call;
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
            held: Held::default(),
        };
        if signature.collective.is_vector() || input.span.len().max(output.span.len()) > INLINE_BYTES {
            // SAFETY: the caller's promise.
            let named =
                unsafe { staged.name(signature.collective, [&input, &output], &table, session, loan) };
            named.inspect_err(|_| std::mem::take(&mut staged.held).release(session))?;
        }
        staged.held.backings = [input.backing, output.backing];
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
        loan: Loan,
    ) -> Result<()> {
        let [input, output] = [self.input, self.output].map(addresses);
        let overlap = input.start.max(output.start) < input.end.min(output.end);
        // The agent runs these only out of place.
        let copy_input = overlap && matches!(collective, Collective::Alltoall | Collective::Alltoallv);
        let mut named = [BufferRef::default(); 3];
        // The longer goes first, so that in place the shorter is named as a part of it.
        let order = if input.len() > output.len() { [0, 1] } else { [1, 0] };
        let mut exposed: Option<(Span, BufferRef)> = None;
        for side in order.into_iter().filter(|&side| !buffers[side].span.is_empty()) {
            let RawBuffer { span, backing } = buffers[side];
            let registered = backing.as_ref().and_then(|backing| match &backing.exposure {
                Some((id, exposure)) if *id == session.id => Some((backing.span, exposure.buffer)),
                _ => None,
            });
            let whole = match registered {
                _ if loan == Loan::UntilReturn || (copy_input && side == 0) => None,
                Some(whole) => Some(whole),
                None if overlap && exposed.is_some_and(|(whole, _)| contains(whole, *span)) => exposed,
                None if span.len() <= COPY_BYTES => None,
                None => {
                    // SAFETY: the caller's promise; `Held` is released only after the request is.
                    let exposure = unsafe { session.link.expose(*span, side == 1 || overlap) };
                    let exposure = exposure.map_err(Error::system("give the agent access to the buffer"))?;
                    exposed = exposure.as_ref().map(|exposure| (*span, exposure.buffer));
                    self.plain().exposures.extend(exposure);
                    exposed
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

    fn plain(&mut self) -> &mut Plain {
        self.held.plain.get_or_insert_default()
    }

    fn scratch(&mut self, side: usize, bytes: usize, session: &Session) -> Result<(BufferRef, *mut u8)> {
        let region = self.plain().scratch[side].insert(session.take_scratch(bytes)?);
        Ok((region.exposure.buffer.slice(0, bytes as u64), region.mapping.span().start()))
    }

    fn stand_in(&self, side: usize) -> Option<*mut u8> {
        Some(self.held.plain.as_ref()?.scratch[side].as_ref()?.mapping.span().start())
    }

    /// Copies the input where the agent will look for it, and returns the descriptor.
    #[inline]
    pub fn describe(&self, head: Head) -> Descriptor {
        let Some(named) = &self.named else {
            // SAFETY: the input is readable and nothing is writing to it, by the promise to `new`.
            let input = unsafe { std::slice::from_raw_parts(self.input.start(), self.input.len()) };
            return Descriptor::new(Head { opcode: Opcode::Inline as u8, ..head }, input);
        };
        if let Some(stand_in) = self.stand_in(0) {
            let all = [Extent { offset: 0, bytes: self.input.len() as u64 }];
            let blocks =
                self.held.plain.as_ref().and_then(|plain| plain.input_blocks.as_deref()).unwrap_or(&all);
            for block in blocks.iter().filter(|block| block.bytes != 0) {
                let (offset, bytes) = (block.offset as usize, block.bytes as usize);
                // SAFETY: as above, and blocks were checked against the input's length. The scratch is at least as
                // long, and its last request has been released.
                unsafe {
                    ptr::copy_nonoverlapping(self.input.start().add(offset), stand_in.add(offset), bytes)
                };
            }
        }
        Descriptor::new(Head { opcode: Opcode::Collective as u8, ..head }, named.as_bytes())
    }

    /// Brings the output home after success. `body` is the completion's.
    #[inline]
    pub fn deliver(&self, body: &[u8]) {
        let (from, bytes) = match self.stand_in(1) {
            Some(stand_in) => (stand_in.cast_const(), self.output.len()),
            None if self.named.is_none() => (body.as_ptr(), self.output.len().min(body.len())),
            None => return,
        };
        let all = [Extent { offset: 0, bytes: bytes as u64 }];
        let blocks = self.held.plain.as_ref().and_then(|plain| plain.blocks.as_deref()).unwrap_or(&all);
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
