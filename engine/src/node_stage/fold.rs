//! A fold whose chunks are shared among the ranks that are inside the library.
//!
//! Every rank walks the chunks in order. If the next one is published, the rank copies it out. Otherwise it claims the
//! first chunk that nobody has, folds it into a slot of its own, and publishes that slot.

use std::collections::VecDeque;
use std::ops::Range;

use outboard_proto::{Collective, Fault};

use super::board::{FINISHED, MAX_CHUNKS};
use super::inputs::{Read, View};
use super::{Area, Location, Pattern, RankCall, StageLimits, StageMemory, Step, partial_length};
use crate::{LocalRank, Nanos, Rank};

/// A claimed chunk is folded again after this long, plus [`REDO_DELAY_PER_RANK`] for each of its inputs. That is a few
/// times as long as its rank needs if it is running.
const REDO_DELAY: Nanos = 200_000;
const REDO_DELAY_PER_RANK: Nanos = 50_000;
/// A short vector is cut into smaller chunks so that all ranks have work, but into none under this fraction of the
/// usual size.
const SMALLEST_CHUNK_DIVISOR: u32 = 8;

pub(super) struct SharedFold {
    is_partial: bool,
    vector_bytes: u64,
    chunk_bytes: u32,
    chunks: u32,
    /// The local ranks that copy the results out. It is known once all have posted.
    receivers: Option<Range<u32>>,
    /// The first chunk that this rank has not seen published.
    cursor: u32,
    /// A chunk that this rank has claimed and not yet published.
    claimed: Option<u32>,
    /// This rank's slots that hold a published chunk, each with that chunk, the oldest first.
    full_slots: VecDeque<(u32, u32)>,
    free_slot: Option<u32>,
    slot_count: u32,
    /// Since when this rank has had nothing to do but wait for the others' chunks.
    idle_since: Option<Nanos>,
}

impl SharedFold {
    pub fn new(call: &RankCall<'_>, pattern: Pattern, local_count: u32, limits: StageLimits) -> Self {
        let vector_bytes = call.input_bytes;
        let widening = (partial_length(&call.signature, vector_bytes) / vector_bytes) as u32;
        let largest = u64::from(limits.chunk_bytes / widening);
        let shared_out =
            (vector_bytes / u64::from(2 * local_count)).max(largest / u64::from(SMALLEST_CHUNK_DIVISOR));
        let wanted = shared_out.max(vector_bytes.div_ceil(MAX_CHUNKS.into()));
        let chunk_bytes = wanted.next_multiple_of(32).min(largest);
        let chunks = vector_bytes.div_ceil(chunk_bytes);
        assert!(chunks <= MAX_CHUNKS.into(), "an area of scratch has at most {MAX_CHUNKS} chunks");
        Self {
            is_partial: pattern == Pattern::Combine,
            vector_bytes,
            chunk_bytes: chunk_bytes as u32,
            chunks: chunks as u32,
            receivers: None,
            cursor: 0,
            claimed: None,
            full_slots: VecDeque::new(),
            free_slot: None,
            slot_count: 0,
            idle_since: None,
        }
    }

    pub fn step(
        &mut self,
        view: &View<'_>,
        memory: &mut impl StageMemory,
        now: Nanos,
    ) -> Result<Step, Fault> {
        let (board, lane) = (view.board, view.lane);
        if self.receivers.is_none() {
            self.receivers = self.find_receivers(view);
        }
        let Some(receivers) = self.receivers.clone() else { return Ok(Step::AwaitsPost) };
        if self.cursor == self.chunks {
            return Ok(Step::Done);
        }
        if let Some((producer, slot)) = board.published(lane, self.cursor) {
            let bytes = match receivers.contains(&view.local.0) {
                true => self.copy_out(view, memory, self.slot(view, producer, slot))?,
                false => 0,
            };
            self.cursor += 1;
            board.set_progress(
                lane,
                view.local,
                if self.cursor == self.chunks { FINISHED } else { self.cursor },
            );
            // After a chunk that it has redone, the rank goes on redoing without another delay.
            self.idle_since.take_if(|_| producer != view.local);
            return Ok(Step::Worked(bytes));
        }
        let delay = REDO_DELAY + REDO_DELAY_PER_RANK * view.ranks.len() as Nanos;
        let chunk = match self.claimed.take().or_else(|| board.claim(lane, self.chunks)) {
            Some(chunk) => chunk,
            None if now - *self.idle_since.get_or_insert(now) >= delay => self.cursor,
            None => return Ok(Step::AwaitsPeers),
        };
        self.produce(view, memory, chunk, receivers)
    }

    fn find_receivers(&self, view: &View<'_>) -> Option<Range<u32>> {
        let last = view.board.last_arrival(view.lane)?;
        view.board.locals().all(|rank| view.has_posted(rank)).then(|| {
            let root = || view.ranks.partition_point(|&rank| rank < Rank(view.signature.root)) as u32;
            match view.signature.collective {
                _ if self.is_partial => last.0..last.0 + 1,
                Collective::Reduce => root()..root() + 1,
                _ => 0..view.ranks.len() as u32,
            }
        })
    }

    /// Where `chunk` starts in the vector, and its length.
    fn extent(&self, chunk: u32) -> (u64, u32) {
        let offset = u64::from(chunk) * u64::from(self.chunk_bytes);
        (offset, (self.vector_bytes - offset).min(self.chunk_bytes.into()) as u32)
    }

    /// The length of the results of `bytes` of the vector.
    fn result_bytes(&self, view: &View<'_>, bytes: u64) -> u64 {
        if self.is_partial { partial_length(view.signature, bytes) } else { bytes }
    }

    fn slot(&self, view: &View<'_>, owner: LocalRank, slot: u32) -> Location {
        let offset = u64::from(slot) * self.result_bytes(view, self.chunk_bytes.into());
        Location::Scratch { area: Area::Slots(owner), offset }
    }

    fn copy_out(&self, view: &View<'_>, memory: &mut impl StageMemory, from: Location) -> Result<u32, Fault> {
        let (offset, bytes) = self.extent(self.cursor);
        let (offset, bytes) = (self.result_bytes(view, offset), self.result_bytes(view, bytes.into()) as u32);
        let to = match self.is_partial {
            true => Location::Scratch { area: Area::Combined, offset },
            false => Location::Output { offset },
        };
        memory.copy(from, to, bytes).map(|()| bytes).map_err(|error| view.fault_for(error))
    }

    /// A slot that nobody reads. One that all receivers have copied out is used again, since it is still in the cache.
    fn take_slot(&mut self, view: &View<'_>, receivers: Range<u32>) -> u32 {
        let is_copied = |&mut (_, chunk): &mut (u32, u32)| {
            LocalRank::range(receivers).all(|rank| view.board.progress(view.lane, rank) > chunk)
        };
        let used =
            self.free_slot.take().or_else(|| self.full_slots.pop_front_if(is_copied).map(|(slot, _)| slot));
        used.unwrap_or_else(|| {
            self.slot_count += 1;
            self.slot_count - 1
        })
    }

    fn produce(
        &mut self,
        view: &View<'_>,
        memory: &mut impl StageMemory,
        chunk: u32,
        receivers: Range<u32>,
    ) -> Result<Step, Fault> {
        let (slot, (offset, bytes)) = (self.take_slot(view, receivers), self.extent(chunk));
        let count = view.ranks.len() as u32;
        let read = Read { owners: 0..count, offset, bytes, finish: (!self.is_partial).then_some(count) };
        let outcome = view.read(memory, &read, self.slot(view, view.local, slot));
        if outcome == Ok(true) && view.board.publish(view.lane, chunk, view.local, slot) {
            self.full_slots.push_back((slot, chunk));
        } else {
            self.free_slot = Some(slot);
            // Once another rank has published the chunk, its inputs may be overwritten or gone, and that is no fault.
            if view.board.published(view.lane, chunk).is_none() {
                outcome?;
                self.claimed = Some(chunk);
            }
        }
        Ok(Step::Worked(bytes.saturating_mul(count)))
    }
}
