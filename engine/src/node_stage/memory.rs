//! The memory that the node stage names, and the interface through which it is read and written.

use outboard_kernels::Reduction;

use super::InputName;
use crate::LocalRank;

/// How many [`Location::Private`] buffers a rank needs. Each holds one chunk.
pub const PRIVATE_BUFFERS: usize = 2;

/// A part of a lane's scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Area {
    /// The copy of a rank's input, if it has saved it. Only that rank writes here.
    Saved(LocalRank),
    /// The slots into which a rank folds the chunks that it claims. Only that rank writes here.
    Slots(LocalRank),
    /// The node's partial results, which the carrier writes and the agent fetches.
    Combined,
    /// The result, which the agent stores and the ranks copy out.
    Result,
}

/// An address, as one rank sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Location {
    /// In the input of a rank of the node, which may be this one. It is only read.
    Input { owner: LocalRank, name: InputName, offset: u64 },
    /// In this rank's output.
    Output { offset: u64 },
    /// In the scratch of the collective's lane.
    Scratch { area: Area, offset: u64 },
    /// The start of a buffer that no other rank sees, and whose contents last for one step.
    Private(usize),
}

/// Why some memory could not be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryError {
    /// The process of this rank is gone.
    Died(LocalRank),
    /// The memory of this rank is not mapped, or may not be read.
    Unreachable(LocalRank),
}

/// One rank's access to memory. A peer may change its input while it is read, which must spoil only the values.
pub trait StageMemory {
    /// Copies at most one chunk. The two locations are the same memory or do not overlap.
    fn copy(&mut self, from: Location, to: Location, bytes: u32) -> Result<(), MemoryError>;

    /// Runs a kernel over at most one chunk.
    fn reduce(
        &mut self,
        how: &Reduction,
        inputs: &[Location],
        output: Location,
        elements: u32,
    ) -> Result<(), MemoryError>;
}
