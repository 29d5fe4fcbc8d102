//! The arguments of any collective call in one common form, and which of them are significant on this rank.
#![allow(unsafe_code)]

use std::ffi::c_int;

use outboard::Collective;
use outboard_mpi_formats::has_agreed_size;

use crate::abi::{Comm, Datatype, Handles, MPI, Operator};

/// One of the caller's arrays, with an entry for each rank.
#[derive(Clone, Copy)]
pub enum Integers {
    Narrow(*const c_int),
    Wide(*const i64),
}

impl From<*const c_int> for Integers {
    fn from(array: *const c_int) -> Self {
        Self::Narrow(array)
    }
}

impl From<*const i64> for Integers {
    fn from(array: *const i64) -> Self {
        Self::Wide(array)
    }
}

impl Integers {
    /// # Safety
    /// The array must be null or have that entry.
    #[inline]
    unsafe fn get(self, index: usize) -> Option<i64> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Narrow(array) => (!array.is_null()).then(|| array.add(index).read().into()),
                Self::Wide(array) => (!array.is_null()).then(|| array.add(index).read()),
            }
        }
    }
}

/// How a buffer is divided.
#[derive(Clone, Copy)]
pub enum Shape {
    /// One block of this many elements.
    Single(i64),
    /// One block, of as many elements as this rank's entry.
    Own(Integers),
    /// A block of this many elements for each rank.
    Even(i64),
    /// Each rank's count, with the blocks end to end.
    Packed(Integers),
    /// Each rank's count, and displacement in elements.
    Placed(Integers, Integers),
    /// Each rank's count, displacement in bytes, and type.
    Typed(Integers, Integers, Handles<Datatype>),
}

/// A buffer as the caller describes it.
#[derive(Clone, Copy)]
pub struct Side {
    pub base: *mut u8,
    pub datatype: Datatype,
    pub shape: Shape,
}

pub struct Arguments {
    pub collective: Collective,
    pub send: Side,
    pub receive: Side,
    pub operator: Option<Operator>,
    pub root: c_int,
}

/// A rank's number in a communicator, and the communicator's size.
#[derive(Clone, Copy)]
pub struct CommRank {
    pub rank: usize,
    pub size: usize,
}

/// A send or receive buffer that MPI says is significant on this rank, so that its arrays of counts may be read.
#[derive(Clone, Copy)]
pub struct Operand {
    side: Side,
    comm_rank: CommRank,
}

/// A run of consecutive elements of one datatype.
#[derive(Clone, Copy)]
pub struct Block {
    pub start: *mut u8,
    pub count: u64,
    pub datatype: Datatype,
}

/// What this rank reads and writes.
#[derive(Clone, Copy)]
pub enum Flow {
    Apart {
        input: Option<Operand>,
        output: Option<Operand>,
    },
    InPlace(Operand),
    /// The root of a scatter, which keeps its own block where it is.
    KeepsOwn(Operand),
}

impl Side {
    #[inline]
    pub fn new(base: *mut u8, datatype: Datatype, shape: Shape) -> Self {
        Self { base, datatype, shape }
    }

    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.base.addr() == MPI.in_place
    }
}

impl Arguments {
    /// Works out what this rank reads and writes. Returns `None` if the root is out of range, or if `MPI_IN_PLACE` is
    /// given where MPI does not allow it.
    ///
    /// # Safety
    /// The arguments must be those of a call on an intra-communicator in which this rank has `comm_rank`, and the flow
    /// may be used only during that call.
    #[inline(always)]
    pub unsafe fn flow(&self, comm_rank: CommRank) -> Option<Flow> {
        use Collective::*;
        let is_root =
            usize::try_from(self.root).ok().filter(|&root| root < comm_rank.size)? == comm_rank.rank;
        let Self { send, receive, .. } = *self;
        let operand = |side| Operand::new(side, comm_rank);
        let reads = |side| Some(Flow::Apart { input: Some(operand(side)?), output: None });
        match self.collective {
            Barrier => Some(Flow::Apart { input: None, output: None }),
            Bcast if is_root => reads(send),
            Reduce | Gather | Gatherv if !is_root => reads(send),
            Bcast | Scatter | Scatterv if !is_root => {
                Some(Flow::Apart { input: None, output: Some(operand(receive)?) })
            }
            Exscan if comm_rank.rank == 0 => reads(if send.is_in_place() { receive } else { send }),
            Scatter | Scatterv if receive.is_in_place() => operand(send).map(Flow::KeepsOwn),
            Scatter | Scatterv => Flow::apart(send, receive, comm_rank),
            // The result goes to the start of the buffer, and not to this rank's block of it.
            ReduceScatter | ReduceScatterv if send.is_in_place() => {
                Flow::apart(Side { base: receive.base, ..send }, receive, comm_rank)
            }
            _ if send.is_in_place() => operand(receive).map(Flow::InPlace),
            _ => Flow::apart(send, receive, comm_rank),
        }
    }
}

impl Flow {
    /// Reads `send` and writes `receive`. Returns `None` if either is `MPI_IN_PLACE`.
    #[inline(always)]
    fn apart(send: Side, receive: Side, comm_rank: CommRank) -> Option<Self> {
        let (input, output) = (Operand::new(send, comm_rank)?, Operand::new(receive, comm_rank)?);
        Some(Self::Apart { input: Some(input), output: Some(output) })
    }

    /// The bytes of the whole vector, or of all ranks' blocks, which MPI requires to be equal on every rank. The inner
    /// `None` is for the collectives where a rank knows only its own part, and the outer for invalid arguments.
    #[inline(always)]
    pub fn agreed_bytes(&self, collective: Collective) -> Option<Option<u64>> {
        use Collective::*;
        let operand = match *self {
            _ if !has_agreed_size(collective) => return Some(None),
            Self::InPlace(operand) | Self::KeepsOwn(operand) => Some(operand),
            Self::Apart { input, output } if matches!(collective, Gather | Allgather | Allgatherv) => {
                output.or(input)
            }
            Self::Apart { input, output } => input.or(output),
        };
        let Some(operand) = operand else { return Some(Some(0)) };
        let is_one_of_many = matches!(collective, Gather | Scatter) && !operand.is_divided();
        operand.bytes()?.checked_mul(if is_one_of_many { operand.comm_rank.size as u64 } else { 1 }).map(Some)
    }

    /// The size of the call if the ranks agree on one, and otherwise the bytes of this rank's longer buffer.
    pub fn bytes(&self, collective: Collective) -> u64 {
        self.agreed_bytes(collective).flatten().unwrap_or_else(|| self.longest_bytes())
    }

    fn operands(&self) -> impl Iterator<Item = Operand> {
        let operands = match *self {
            Self::Apart { input, output } => [input, output],
            Self::InPlace(operand) | Self::KeepsOwn(operand) => [Some(operand), None],
        };
        operands.into_iter().flatten()
    }

    /// The bytes of this rank's longer buffer.
    pub fn longest_bytes(&self) -> u64 {
        self.operands().filter_map(|operand| operand.bytes()).max().unwrap_or(0)
    }

    /// Whether all counts and types are such as MPI accepts. `only_self` is the layer's own communicator.
    pub fn is_valid(&self, only_self: Comm) -> bool {
        self.operands().all(|operand| operand.is_valid(only_self))
    }
}

impl Operand {
    /// Returns `None` for `MPI_IN_PLACE`.
    #[inline(always)]
    fn new(side: Side, comm_rank: CommRank) -> Option<Self> {
        (!side.is_in_place()).then_some(Self { side, comm_rank })
    }

    /// Whether it has a block for each rank.
    #[inline]
    pub fn is_divided(&self) -> bool {
        !matches!(self.side.shape, Shape::Single(_) | Shape::Own(_))
    }

    /// Whether its blocks may differ in length.
    #[inline]
    pub fn is_uneven(&self) -> bool {
        matches!(self.side.shape, Shape::Packed(_) | Shape::Placed(..) | Shape::Typed(..))
    }

    /// The number of blocks that must be handled separately. Blocks of equal length count as one long block.
    #[inline]
    fn len(&self) -> usize {
        if self.is_uneven() { self.comm_rank.size } else { 1 }
    }

    /// The count and the type of a block, for an `index` below `len`.
    #[inline(always)]
    fn elements(&self, index: usize) -> Option<(u64, Datatype)> {
        let Side { mut datatype, shape, .. } = self.side;
        // SAFETY: the arrays of a significant side have an entry for each rank.
        let count = unsafe {
            match shape {
                Shape::Single(count) => count,
                Shape::Own(counts) => counts.get(self.comm_rank.rank)?,
                Shape::Even(count) => count.checked_mul(self.comm_rank.size as i64)?,
                Shape::Packed(counts) | Shape::Placed(counts, _) => counts.get(index)?,
                Shape::Typed(counts, _, types) => {
                    datatype = (!types.is_null()).then(|| types.get(index))?;
                    counts.get(index)?
                }
            }
        };
        Some((count.try_into().ok()?, datatype))
    }

    /// The bytes of data in all blocks. The type of an empty block is never looked at.
    #[inline(always)]
    pub fn bytes(&self) -> Option<u64> {
        let mut sum = 0u64;
        for index in 0..self.len() {
            if let (count @ 1.., datatype) = self.elements(index)? {
                sum = sum.checked_add(count.checked_mul(datatype.size()?)?)?;
            }
        }
        Some(sum)
    }

    fn is_valid(&self, only_self: Comm) -> bool {
        let has_offsets = match self.side.shape {
            // SAFETY: as in `elements`.
            Shape::Placed(_, offsets) | Shape::Typed(_, offsets, _) => unsafe { offsets.get(0) }.is_some(),
            _ => true,
        };
        let is_at_null =
            |block: Block| block.start.is_null() && block.count != 0 && block.datatype.is_dense();
        let mut checked = MPI.byte;
        let is_committed = |block: Block| {
            std::mem::replace(&mut checked, block.datatype) == block.datatype
                || block.datatype.is_committed(only_self)
        };
        has_offsets
            && self.bytes().is_some()
            && self.blocks().all(is_committed)
            && !(self.side.base.is_null() && self.blocks().any(is_at_null))
    }

    /// Its blocks, if it is valid. One that holds no data has a count of 0.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let mut next = 0i64;
        (0..self.len()).map(move |index| {
            let holds_data = |(count, datatype): &(u64, Datatype)| *count != 0 && datatype.size() != Some(0);
            let Some((count, datatype)) = self.elements(index).filter(holds_data) else {
                return Block { start: self.side.base, count: 0, datatype: MPI.byte };
            };
            // SAFETY: as in `elements`.
            let entry = |offsets: Integers| unsafe { offsets.get(index) }.unwrap_or(0);
            let offset = match self.side.shape {
                Shape::Placed(_, offsets) => entry(offsets).wrapping_mul(datatype.extent()),
                Shape::Typed(_, offsets, _) => entry(offsets),
                Shape::Packed(_) => next.wrapping_mul(datatype.extent()),
                _ => 0,
            };
            next = next.wrapping_add(count as i64);
            Block { start: self.side.base.wrapping_offset(offset as isize), count, datatype }
        })
    }

    /// This rank's own block, which is the only one unless the operand is divided. The operand must be valid.
    pub fn own_block(&self) -> Option<Block> {
        let rank = self.comm_rank.rank;
        let block = self.blocks().nth(if self.is_uneven() { rank } else { 0 })?;
        let Shape::Even(count) = self.side.shape else { return Some(block) };
        let offset = (rank as i64).wrapping_mul(count).wrapping_mul(block.datatype.extent());
        let count = block.count / self.comm_rank.size as u64;
        Some(Block { start: block.start.wrapping_offset(offset as isize), count, ..block })
    }

    /// The bytes of data in this rank's own block of a divided operand.
    pub fn own_bytes(&self) -> u64 {
        let whole = |(count, datatype): (u64, Datatype)| {
            if count == 0 { Some(0) } else { Some(count * datatype.size()?) }
        };
        match self.is_uneven() {
            true => self.elements(self.comm_rank.rank).and_then(whole).unwrap_or(0),
            false => self.bytes().unwrap_or(0) / self.comm_rank.size as u64,
        }
    }
}
