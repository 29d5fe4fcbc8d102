//! Reads the inputs of a node's ranks, and notices when an owner takes its input back during the read.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use arrayvec::ArrayVec;
use outboard_kernels::{MAX_INPUTS, Reduction};
use outboard_proto::{Fault, Signature};

use super::board::InputState;
use super::{Area, Board, Lane, Location, MemoryError, StageMemory};
use crate::{LocalRank, Rank};

/// Holds the partial results of a fold between two calls of a kernel.
const ACCUMULATOR: Location = Location::Private(0);

/// One rank's view of one collective in a lane.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub board: Board<'a>,
    pub lane: Lane,
    pub local: LocalRank,
    /// The ranks of the node.
    pub ranks: &'a [Rank],
    pub signature: &'a Signature,
}

/// A piece of the blocks that some ranks have for this one.
pub(super) struct Read {
    pub owners: Range<u32>,
    /// Where the piece starts in each block.
    pub offset: u64,
    pub bytes: u32,
    /// The number of contributions if the piece is folded into final results, or `None` for partial results. A
    /// collective that does not reduce has one owner, whose piece is copied.
    pub finish: Option<u32>,
}

impl View<'_> {
    /// Whether `rank` has posted the same call as this rank. If it has posted another, the agent fails the team.
    pub fn has_posted(&self, rank: LocalRank) -> bool {
        self.board.input_state(self.lane, rank) != InputState::Absent
            && self.board.signature(self.lane, rank) == self.signature.to_wire()
    }

    pub fn fault_for(&self, error: MemoryError) -> Fault {
        match error {
            MemoryError::Died(local) => Fault::RankDied { rank: self.ranks[local.index()].0 },
            MemoryError::Unreachable(local) => Fault::Memory { rank: self.ranks[local.index()].0 },
        }
    }

    /// Copies or folds a piece of the owners' inputs to `to`. All of them must [have posted](Self::has_posted).
    ///
    /// Returns false if an owner saved its input meanwhile. `to` then holds nothing of use, and the read must be repeated.
    pub fn read(&self, memory: &mut impl StageMemory, read: &Read, to: Location) -> Result<bool, Fault> {
        let states =
            || LocalRank::range(read.owners.clone()).map(|owner| self.board.input_state(self.lane, owner));
        // A state only ever moves on, so the sum of the states changes exactly when one of them does.
        let sum = || states().map(|state| state as u32).sum::<u32>();
        let before = sum();
        if let Some(position) = states().position(|state| state == InputState::Withdrawn) {
            let owner = LocalRank(read.owners.start + position as u32);
            let fault = self.board.fault(self.lane, owner);
            return Err(fault.unwrap_or(Fault::Aborted { rank: self.ranks[owner.index()].0 }));
        }
        let result = match self.signature.collective.reduces() {
            true => self.fold(memory, read, to),
            false => memory.copy(self.locate(LocalRank(read.owners.start), read.offset), to, read.bytes),
        };
        // This orders the reads of the inputs before the second look at their states.
        fence(Ordering::Acquire);
        if sum() != before {
            return Ok(false);
        }
        result.map(|()| true).map_err(|error| self.fault_for(error))
    }

    fn locate(&self, owner: LocalRank, offset: u64) -> Location {
        let block = self.board.block(self.lane, owner, self.local);
        if self.board.input_state(self.lane, owner) == InputState::Saved {
            return Location::Scratch { area: Area::Saved(owner), offset: block.saved_at + offset };
        }
        let name = self.board.input_name(self.lane, owner);
        Location::Input { owner, name, offset: block.extent.offset + offset }
    }

    /// Folds from left to right, as the agent does.
    fn fold(&self, memory: &mut impl StageMemory, read: &Read, to: Location) -> Result<(), MemoryError> {
        let Signature { dtype, op, narrow, .. } = *self.signature;
        let mut how = Reduction { dtype, op, narrow, partial_inputs: 0, finish: None };
        let elements = read.bytes / dtype.bytes() as u32;
        let mut inputs: ArrayVec<Location, MAX_INPUTS> = ArrayVec::new();
        for owner in LocalRank::range(read.owners.clone()) {
            if inputs.is_full() {
                memory.reduce(&how, &inputs, ACCUMULATOR, elements)?;
                (inputs[0], how.partial_inputs) = (ACCUMULATOR, 1);
                inputs.truncate(1);
            }
            inputs.push(self.locate(owner, read.offset));
        }
        memory.reduce(&Reduction { finish: read.finish, ..how }, &inputs, to, elements)
    }
}
