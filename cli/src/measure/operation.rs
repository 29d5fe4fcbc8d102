//! One rank's buffers for a case, and the call that is posted on them.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result};
use outboard::{Blocks, Buffer, Call, Collective, RawBuffer, RawBuffers};
use outboard_reference::Mismatch;

use super::{BenchCase, BenchGroup, BufferKind};

enum CaseBuffer {
    Known(Buffer<u8>),
    Plain(Vec<u8>),
}

impl CaseBuffer {
    fn new(group: &BenchGroup, kind: BufferKind, bytes: u64) -> Result<Self> {
        let bytes = bytes as usize;
        let own = || {
            let mut memory = Vec::new();
            memory.try_reserve_exact(bytes).with_context(|| format!("cannot allocate {bytes} bytes"))?;
            memory.resize(bytes, 0);
            anyhow::Ok(memory)
        };
        Ok(match kind {
            _ if bytes == 0 => Self::Plain(Vec::new()),
            BufferKind::Library => Self::Known(group.context.buffer(bytes)?),
            BufferKind::Registered => {
                Self::Known(group.context.register(own()?).map_err(outboard::Error::from)?)
            }
            BufferKind::Plain => Self::Plain(own()?),
        })
    }

    fn raw(&mut self) -> RawBuffer {
        match self {
            Self::Known(buffer) => {
                RawBuffer::within(buffer, buffer.as_raw_ptr(), buffer.len()).expect("it lies within itself")
            }
            Self::Plain(bytes) => RawBuffer::plain(bytes.as_mut_ptr(), bytes.len()),
        }
    }
}

impl Deref for CaseBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Known(buffer) => buffer,
            Self::Plain(bytes) => bytes,
        }
    }
}

impl DerefMut for CaseBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Known(buffer) => buffer,
            Self::Plain(bytes) => bytes,
        }
    }
}

/// An out-of-place collective that can be run again and again.
pub struct BenchOperation<'a> {
    group: &'a BenchGroup,
    call: Call<'static>,
    reference: outboard_reference::Case,
    /// The elements in each block of the input and of the output, for a `v` collective.
    counts: [Vec<usize>; 2],
    /// The input and the output. Empty after a failure.
    memory: [CaseBuffer; 2],
    poison: u8,
    /// How many of this rank's bytes the agent moved in the last run.
    pub link_bytes: u64,
}

impl<'a> BenchOperation<'a> {
    pub fn new(group: &'a BenchGroup, case: &BenchCase, seed: u64) -> Result<Self> {
        let (rank, ranks) = (group.rank(), group.ranks());
        let reference = case.reference(ranks, seed);
        let (input, output) = reference.lengths(rank);
        let mut memory =
            [CaseBuffer::new(group, case.buffers, input)?, CaseBuffer::new(group, case.buffers, output)?];
        reference.input(rank, 0, &mut memory[0]);

        let elements = reference.counts.iter().map(|&bytes| bytes as usize / case.signature.dtype.bytes());
        let (rank, ranks) = (rank as usize, ranks as usize);
        let counts = if case.signature.collective == Collective::Alltoallv {
            let sent = elements.clone().skip(rank * ranks).take(ranks);
            [sent.collect(), elements.skip(rank).step_by(ranks).collect()]
        } else {
            [elements.clone().collect(), elements.collect()]
        };
        Ok(Self { group, call: case.call(), reference, counts, memory, poison: 0xa5, link_bytes: 0 })
    }

    /// Posts, calls `meanwhile`, and waits.
    #[inline]
    pub fn run(&mut self, meanwhile: impl FnOnce()) -> Result<()> {
        let [inputs, outputs] = self.counts.each_ref().map(|counts| Blocks::packed(counts));
        let call = self.call.input_blocks(inputs).output_blocks(outputs);
        let buffers = RawBuffers::Two(self.memory[0].raw(), self.memory[1].raw());
        // SAFETY: the memory is borrowed until the wait has succeeded, and otherwise it is leaked.
        let request = unsafe { self.group.team.post_raw(call, self.reference.signature.dtype, buffers) }?;
        self.link_bytes = request.link_bytes();
        meanwhile();
        request.wait().map_err(|failed| {
            std::mem::forget(std::mem::replace(
                &mut self.memory,
                [(); 2].map(|()| CaseBuffer::Plain(Vec::new())),
            ));
            outboard::Error::from(failed).into()
        })
    }

    /// Overwrites the output with a different pattern each time, so that a byte which the collective never writes
    /// cannot keep passing by luck.
    pub fn poison(&mut self) {
        self.poison = !self.poison;
        self.memory[1].fill(self.poison);
    }

    /// Compares the whole output with the reference.
    pub fn verify(&self) -> Result<(), Mismatch> {
        self.reference.verify(self.group.rank(), 0, &self.memory[1])
    }
}
