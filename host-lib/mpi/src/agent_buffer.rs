//! An operand as the agent sees it. That is the caller's own memory if its datatype is contiguous and the agent can
//! access it quickly, and otherwise a packed copy.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use outboard::{Blocks, DataType, RawBuffer};

use crate::abi::{Comm, Datatype, MPI, SUCCESS, copy_elements};
use crate::arguments::{Block, Operand};
use crate::datatype::Retained;
use crate::pack_buffer::{PackBuffer, is_better_copied};

/// An operand is packed if the memory that its blocks span is more than this many times their size. A link may have to
/// register or copy the whole span, and a wide gap may not even be mapped.
const MAX_SPARSENESS: usize = 8;

pub struct AgentBuffer {
    pub start: *mut u8,
    pub bytes: usize,
    /// The length of each rank's block, in elements of the call, if the lengths may differ. `offsets` has their starts.
    counts: Vec<usize>,
    offsets: Vec<usize>,
    copy: Option<Box<Packed>>,
}

struct Packed {
    memory: PackBuffer,
    /// Each block in the caller's memory, with its counterpart in the copy.
    pairs: Vec<(Block, Block)>,
    types: Vec<Retained>,
}

/// The length of a block in bytes, as the agent counts it. An element of a reduction includes its padding.
fn length(block: &Block, dtype: DataType) -> usize {
    let size = block.datatype.size().unwrap_or(0) as usize;
    (block.count as usize).saturating_mul(size.next_multiple_of(dtype.bytes()))
}

impl AgentBuffer {
    pub const EMPTY: Self =
        Self { start: std::ptr::null_mut(), bytes: 0, counts: Vec::new(), offsets: Vec::new(), copy: None };

    /// `may_copy` allows a copy of a contiguous operand, where that is faster than the agent's copy through the kernel.
    #[inline]
    pub fn new(operand: &Operand, dtype: DataType, may_copy: bool) -> Result<Self, String> {
        Self::direct(operand, dtype)
            .filter(|buffer| !(may_copy && is_better_copied(buffer.start, buffer.bytes)))
            .map_or_else(|| Self::packed(operand, dtype), Ok)
    }

    /// Uses the caller's memory, from its lowest block to its highest. Returns `None` if a block's datatype is not
    /// contiguous, or if the blocks lie too far apart.
    #[inline]
    fn direct(operand: &Operand, dtype: DataType) -> Option<Self> {
        let mut buffer = Self::EMPTY;
        let (mut end, mut filled, mut dense) = (0, 0usize, MPI.byte);
        for block in operand.blocks() {
            if block.datatype != dense && block.count != 0 {
                dense = Some(block.datatype).filter(|datatype: &Datatype| datatype.is_dense())?;
            }
            let bytes = length(&block, dtype);
            if bytes != 0 {
                if end == 0 || block.start < buffer.start {
                    buffer.start = block.start;
                }
                end = end.max(block.start.addr().checked_add(bytes)?);
                filled = filled.saturating_add(bytes);
            }
            if operand.is_uneven() {
                buffer.counts.push(bytes / dtype.bytes());
                buffer.offsets.push(block.start.addr());
            }
        }
        buffer.bytes = end - buffer.start.addr();
        if buffer.bytes / MAX_SPARSENESS > filled {
            return None;
        }
        for (offset, &count) in buffer.offsets.iter_mut().zip(&buffer.counts) {
            *offset = if count == 0 { 0 } else { (*offset - buffer.start.addr()) / dtype.bytes() };
        }
        Some(buffer)
    }

    /// Allocates a copy in which the blocks lie end to end. [`pack`](Self::pack) fills it.
    pub fn packed(operand: &Operand, dtype: DataType) -> Result<Self, String> {
        let total = operand.blocks().fold(0, |sum: usize, block| sum.saturating_add(length(&block, dtype)));
        let mut buffer = Self::temporary(total)?;
        let copy = buffer.copy.as_mut().expect("a temporary has its memory");
        buffer.start =
            copy.memory.start_for(operand.blocks().next().map_or(buffer.start, |first| first.start));
        let (mut offset, mut retained) = (0, MPI.no_datatype);
        for block in operand.blocks() {
            let bytes = length(&block, dtype);
            if operand.is_uneven() {
                buffer.counts.push(bytes / dtype.bytes());
                buffer.offsets.push(offset / dtype.bytes());
            }
            let start = buffer.start.wrapping_add(offset);
            let as_bytes = |start| Block { start, count: bytes as u64, datatype: MPI.byte };
            if bytes != 0 && block.datatype.is_dense() {
                copy.pairs.push((as_bytes(block.start), as_bytes(start)));
            } else if bytes != 0 {
                if std::mem::replace(&mut retained, block.datatype) != block.datatype {
                    copy.types.push(Retained::new(block.datatype));
                }
                let theirs = Block { datatype: copy.types[copy.types.len() - 1].0, ..block };
                let ours = match dtype {
                    DataType::U8 => as_bytes(start),
                    _ => Block { start, ..theirs },
                };
                copy.pairs.push((theirs, ours));
            }
            offset += bytes;
        }
        Ok(buffer)
    }

    /// Allocates memory that corresponds to none of the caller's.
    pub fn temporary(bytes: usize) -> Result<Self, String> {
        let mut copy =
            Box::new(Packed { memory: PackBuffer::new(bytes)?, pairs: Vec::new(), types: Vec::new() });
        Ok(Self { start: copy.memory.start_for(std::ptr::null()), bytes, copy: Some(copy), ..Self::EMPTY })
    }

    #[inline]
    pub fn raw_buffer(&self) -> RawBuffer {
        let registered = self.copy.as_ref().and_then(|copy| copy.memory.raw_buffer(self.start, self.bytes));
        registered.unwrap_or_else(|| RawBuffer::plain(self.start, self.bytes))
    }

    fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.bytes
    }

    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.addresses(), other.addresses());
        ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }

    #[inline]
    pub fn blocks(&self) -> Blocks<'_> {
        Blocks::at(&self.counts, &self.offsets)
    }

    /// Copies the caller's data into the packed copy, if there is one.
    ///
    /// # Safety
    /// The operand's memory must be readable, and the agent must not be using the copy.
    #[inline]
    pub unsafe fn pack(&self, only_self: Comm) -> Result<(), String> {
        // SAFETY: the caller's promise.
        self.pairs().try_for_each(|(theirs, ours)| unsafe { transfer(theirs, ours, only_self) })
    }

    /// Copies the packed copy back to the caller's memory, if there is one.
    ///
    /// # Safety
    /// The operand's memory must be writable, and the agent must not be using the copy.
    #[inline]
    pub unsafe fn unpack(&self, only_self: Comm) -> Result<(), String> {
        // SAFETY: the caller's promise.
        self.pairs().try_for_each(|(theirs, ours)| unsafe { transfer(ours, theirs, only_self) })
    }

    #[inline]
    fn pairs(&self) -> impl Iterator<Item = &(Block, Block)> {
        self.copy.iter().flat_map(|copy| &copy.pairs)
    }
}

/// Copies one block. Plain bytes are copied directly. Other datatypes are copied by an MPI message from this rank to
/// itself, which unlike `MPI_Pack` works for any size.
///
/// # Safety
/// `from` must be readable and `to` writable.
unsafe fn transfer(from: &Block, to: &Block, only_self: Comm) -> Result<(), String> {
    if from.datatype == MPI.byte && to.datatype == MPI.byte {
        // SAFETY: the caller's promise. They are equally long, and one of them is the layer's own.
        unsafe { std::ptr::copy_nonoverlapping(from.start, to.start, from.count as usize) };
        return Ok(());
    }
    // Each copy has its own tag, so that threads do not receive each other's messages. Every MPI has tags up to 32767.
    static TAGS: AtomicU16 = AtomicU16::new(0);
    let tag = c_int::from(TAGS.fetch_add(1, Relaxed) & 0x7fff);
    let (from, to) =
        ((from.start.cast_const(), from.count, from.datatype), (to.start, to.count, to.datatype));
    // SAFETY: the caller's promise.
    match unsafe { copy_elements(from, to, tag, only_self) } {
        SUCCESS => Ok(()),
        code => Err(format!("packing a datatype failed with MPI error {code}")),
    }
}
