//! Carries many small blocks in one value, for the algorithms that trade copies for fewer messages.

use std::ops::Range;

use arrayvec::ArrayVec;
use outboard_kernels::MAX_INPUTS;

use super::tables::Blocks;
use super::vector::Chunks;
use super::{Cursor, ScheduleContext, tag};
use crate::Side;
use crate::ids::{LocalRank, Node, Rank};
use crate::round::{Round, Value};

/// The most blocks in one value. It bounds the steps of a round, and the copying that it takes to join them.
pub(super) const MAX_BLOCKS: usize = 128;

/// Concatenates any number of values, and holds at most `MAX_INPUTS` of them at a time.
#[derive(Default)]
pub(super) struct Pack(ArrayVec<Value, MAX_INPUTS>);

impl Pack {
    /// Adds the value that `make` makes, once there is room for it.
    pub fn add(&mut self, round: &mut Round<'_>, make: impl FnOnce(&mut Round<'_>) -> Value) {
        if self.0.is_full() {
            self.0[0] = round.join(&self.0);
            self.0.truncate(1);
        }
        self.0.push(make(round));
    }

    pub fn end(self, round: &mut Round<'_>) -> Value {
        if let [only] = self.0[..] { only } else { round.join(&self.0) }
    }
}

/// Bytes that are contiguous both in a packed value, from `at`, and in their owner's memory, from `offset`.
/// The owner is a local rank, or another value.
#[derive(Clone, Copy)]
pub(super) struct BlockRun<Owner> {
    pub at: u32,
    pub owner: Owner,
    pub offset: u64,
    pub bytes: u32,
}

/// The blocks of a value, with neighbours merged so that they take fewer steps.
pub(super) struct BlockRuns<Owner>(ArrayVec<BlockRun<Owner>, MAX_BLOCKS>);

impl<Owner: Copy + PartialEq> BlockRuns<Owner> {
    pub fn new() -> Self {
        Self(ArrayVec::new())
    }

    /// Adds the value's next block.
    pub fn push(&mut self, owner: Owner, offset: u64, bytes: u32) {
        match self.0.last_mut() {
            _ if bytes == 0 => {}
            Some(last) if last.owner == owner && last.offset + u64::from(last.bytes) == offset => {
                last.bytes += bytes
            }
            last => {
                let at = last.map_or(0, |last| last.at + last.bytes);
                self.0.push(BlockRun { at, owner, offset, bytes });
            }
        }
    }

    /// Makes the value from the pieces that `make` makes.
    pub fn pack(
        &self,
        round: &mut Round<'_>,
        make: impl Fn(&mut Round<'_>, BlockRun<Owner>) -> Value,
    ) -> Value {
        let mut pack = Pack::default();
        for &run in &self.0 {
            pack.add(round, |round| make(round, run));
        }
        pack.end(round)
    }
}

impl BlockRuns<LocalRank> {
    /// Makes the value from the inputs of the local ranks that own the runs.
    pub fn fetch(&self, round: &mut Round<'_>) -> Value {
        self.pack(round, |round, run| round.fetch(run.owner, Side::Input, run.offset, run.bytes))
    }

    /// Stores the value to the local ranks that own the runs.
    pub fn store(&self, round: &mut Round<'_>, value: Value) {
        for run in &self.0 {
            round.store(value.slice(run.at, run.bytes), run.owner, run.offset);
        }
    }
}

/// The blocks that one round carries, in a collective that has one block for each rank.
///
/// The blocks are taken in the order of their nodes: as many as fit a chunk, or else one chunk of a longer
/// block. In a node's value they lie in ring order, starting with that node's own blocks.
pub(super) struct Packet<'a> {
    context: &'a ScheduleContext<'a>,
    /// The position of the first block in the order of the nodes.
    first: usize,
    /// Where each block starts in the packet, and then the end.
    starts: ArrayVec<u32, { MAX_BLOCKS + 1 }>,
    /// How much of a long block has gone before.
    skipped: u64,
    chunks: u64,
    pub tag: u64,
}

impl<'a> Packet<'a> {
    /// The packet that starts with block `cursor.item`.
    pub fn new(context: &'a ScheduleContext<'a>, cursor: &Cursor, round: &Round<'_>) -> Self {
        let (blocks, room, first) =
            (Blocks::new(context), u64::from(context.plan.chunk_bytes), cursor.item as usize);
        let ranks = &context.layout.ranks_by_node()[first..];
        let mut lengths = ranks.iter().map(|&rank| blocks.outgoing(round, LocalRank::FIRST, rank).bytes);
        let (leading, skipped) = (lengths.next().unwrap_or(0), cursor.chunk * room);
        let mut end = (leading - skipped).min(room);
        let mut starts = ArrayVec::from_iter([0, end as u32]);
        for bytes in lengths.take(if leading > room { 0 } else { MAX_BLOCKS - 1 }) {
            if bytes > room - end {
                break;
            }
            end += bytes;
            starts.push(end as u32);
        }
        let chunks = Chunks(context.plan.chunk_bytes).count(leading);
        Self { context, first, starts, skipped, chunks, tag: tag(cursor.item, cursor.chunk) }
    }

    /// Moves on, and says whether there are more packets. A node that has no part in a long block skips all
    /// of it.
    pub fn advance(&self, cursor: &mut Cursor, took_part: bool) -> bool {
        if !cursor.next_chunk(if took_part { self.chunks } else { 0 }) {
            cursor.item += self.blocks() as u64;
        }
        cursor.item < self.context.layout.ranks().into()
    }

    fn blocks(&self) -> usize {
        self.starts.len() - 1
    }

    /// How many of its blocks belong to the nodes with an index below `end`.
    fn before(&self, end: u32) -> usize {
        self.context.layout.ranks_in(0..end).len().saturating_sub(self.first).min(self.blocks())
    }

    /// The bytes of `count` nodes from `node` on, in ring order, or `None` if they have no block in this
    /// packet.
    pub fn bytes_of_nodes(&self, Node(node): Node, count: u32) -> Option<u32> {
        let node_count = self.context.layout.node_count();
        let (start, end) = (self.before(node), self.before(node_count.min(node + count)));
        let wrapped = self.before((node + count).saturating_sub(node_count));
        (start < end || wrapped > 0).then(|| self.starts[end] - self.starts[start] + self.starts[wrapped])
    }

    /// Some of its blocks, as the rank and the length of each.
    fn ranks(&self, blocks: Range<usize>) -> impl Iterator<Item = (Rank, u32)> {
        let ranks = self.context.layout.ranks_by_node();
        blocks.map(move |block| (ranks[self.first + block], self.starts[block + 1] - self.starts[block]))
    }

    /// The blocks of this node's ranks, where each block is the whole of its rank's buffer.
    pub fn own(&self) -> BlockRuns<LocalRank> {
        let (context, mut runs) = (self.context, BlockRuns::new());
        for (rank, bytes) in self.ranks(self.before(context.node.0)..self.before(context.node.0 + 1)) {
            runs.push(context.layout.local_rank(rank), self.skipped, bytes);
        }
        runs
    }

    /// All blocks, as they lie in the buffer of `local` that has one for each rank.
    pub fn all(&self, round: &Round<'_>, local: LocalRank) -> BlockRuns<LocalRank> {
        let (blocks, own, mut runs) =
            (Blocks::new(self.context), self.before(self.context.node.0), BlockRuns::new());
        for (rank, bytes) in self.ranks(own..self.blocks()).chain(self.ranks(0..own)) {
            runs.push(local, blocks.outgoing(round, local, rank).offset + self.skipped, bytes);
        }
        runs
    }
}
