//! The work that a rank does only for itself: it pulls blocks from its peers' inputs, or copies the agent's result out.

use std::collections::VecDeque;
use std::ops::Range;

use outboard_proto::{Collective, Extent, Fault, Field};

use super::board::FINISHED;
use super::inputs::{Read, View};
use super::{Area, Location, RankCall, StageMemory, Step, partial_length};
use crate::{LocalRank, Rank};

/// Holds final results that may not be written in place until they are known to be good.
const PENDING_RESULT: Location = Location::Private(1);

/// One block of the output, and the local ranks whose inputs it is copied or folded from.
struct Pull {
    owners: Range<u32>,
    output: Extent,
}

/// The blocks that a rank has yet to pull.
pub(super) struct Pulls {
    blocks: VecDeque<Pull>,
    /// How much of the first block is done.
    done: u64,
    steps: u32,
    chunk_bytes: u32,
    in_place: bool,
    /// The collective's number in its team, for a fault.
    operation: u64,
}

impl Pulls {
    pub fn new(
        call: &RankCall<'_>,
        ranks: &[Rank],
        local: LocalRank,
        chunk_bytes: u32,
        operation: u64,
    ) -> Self {
        let (signature, count) = (&call.signature, ranks.len() as u32);
        let folded = |end: u32| {
            let pull = Pull { owners: 0..end, output: Extent { offset: 0, bytes: call.output_bytes } };
            (end > 0).then_some(pull).into_iter().collect()
        };
        let blocks = match signature.collective {
            Collective::Scan => folded(local.0 + 1),
            Collective::Exscan => folded(local.0),
            collective if collective.reduces() => folded(count),
            // A rank starts with its own block, which needs nobody, and no two ranks go on to the same peer.
            _ => (local.0..count)
                .chain(0..local.0)
                .filter_map(|owner| {
                    Some(Pull { owners: owner..owner + 1, output: call.incoming(ranks[owner as usize])? })
                })
                .collect(),
        };
        // The partial results of a chunk must fit a private buffer.
        let widening = partial_length(signature, chunk_bytes.into()) / u64::from(chunk_bytes);
        let chunk_bytes = chunk_bytes / widening as u32;
        Self { blocks, done: 0, steps: 0, chunk_bytes, in_place: call.in_place, operation }
    }

    pub fn step(&mut self, view: &View<'_>, memory: &mut impl StageMemory) -> Result<Step, Fault> {
        let Some(Pull { owners, output }) = self.blocks.front() else { return Ok(Step::Done) };
        for owner in LocalRank::range(owners.clone()).filter(|_| self.done == 0) {
            if !view.has_posted(owner) {
                return Ok(Step::AwaitsPost);
            }
            let bytes = view.board.block(view.lane, owner, view.local).extent.bytes;
            if bytes != output.bytes {
                let (ranks, values) =
                    ([owner, view.local].map(|at| view.ranks[at.index()].0), [bytes, output.bytes]);
                return Err(Fault::Mismatch {
                    operation: self.operation,
                    field: Field::Bytes,
                    ranks,
                    values,
                });
            }
        }
        let bytes = (output.bytes - self.done).min(self.chunk_bytes.into()) as u32;
        let read =
            Read { owners: owners.clone(), offset: self.done, bytes, finish: Some(owners.len() as u32) };
        let to = Location::Output { offset: output.offset + self.done };
        // A fold in place overwrites one of its inputs, so it could not be repeated.
        let is_indirect = self.in_place && view.signature.collective.reduces();
        if bytes != 0 {
            if !view.read(memory, &read, if is_indirect { PENDING_RESULT } else { to })? {
                return Ok(Step::Worked(bytes));
            } else if is_indirect {
                memory.copy(PENDING_RESULT, to, bytes).map_err(|error| view.fault_for(error))?;
            }
        }
        self.done += u64::from(bytes);
        if self.done == output.bytes {
            self.blocks.pop_front();
            self.done = 0;
        }
        self.steps = (self.steps + 1) % FINISHED;
        view.board.set_progress(
            view.lane,
            view.local,
            if self.blocks.is_empty() { FINISHED } else { self.steps },
        );
        Ok(Step::Worked(bytes))
    }
}

/// Some extents, each with the offset that it is copied to, taken one chunk at a time.
#[derive(Default)]
pub(super) struct Copies(VecDeque<(Extent, u64)>);

impl Copies {
    pub fn new(copies: impl IntoIterator<Item = (Extent, u64)>) -> Self {
        Self(copies.into_iter().filter(|(from, _)| from.bytes != 0).collect())
    }

    /// The copies that take the agent's result to the output of `call`.
    pub fn of_result(call: &RankCall<'_>) -> Self {
        match call.signature.collective {
            Collective::Allgatherv => {
                Self::new(call.packed_table().into_iter().zip(call.table.iter().map(|block| block.offset)))
            }
            _ => Self::new([(Extent { offset: 0, bytes: call.output_bytes }, 0)]),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|(from, _)| from.bytes).sum()
    }

    /// Takes the next chunk off the list, and returns its two offsets and its length.
    pub fn next_chunk(&mut self, chunk_bytes: u32) -> Option<(u64, u64, u32)> {
        let (from, to) = self.0.pop_front()?;
        let bytes = from.bytes.min(chunk_bytes.into());
        if bytes < from.bytes {
            self.0
                .push_front((Extent { offset: from.offset + bytes, bytes: from.bytes - bytes }, to + bytes));
        }
        Some((from.offset, to, bytes as u32))
    }

    /// Copies the next chunk of the agent's result to the output.
    pub fn copy_out(
        &mut self,
        view: &View<'_>,
        memory: &mut impl StageMemory,
        chunk_bytes: u32,
    ) -> Result<Step, Fault> {
        let Some((offset, to, bytes)) = self.next_chunk(chunk_bytes) else { return Ok(Step::Done) };
        let from = Location::Scratch { area: Area::Result, offset };
        memory.copy(from, Location::Output { offset: to }, bytes).map_err(|error| view.fault_for(error))?;
        Ok(Step::Worked(bytes))
    }
}
