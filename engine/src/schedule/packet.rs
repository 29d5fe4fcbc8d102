//! Carries many small blocks in one value, for the algorithms that trade copies for fewer messages.

use std::ops::Range;

use arrayvec::ArrayVec;
use outboard_kernels::MAX_INPUTS;

use super::tables::Blocks;
use super::vector::Chunks;
use super::{Cursor, Shape, tag};
use crate::Side;
use crate::round::{Round, Value};

/// The most blocks in one value. It bounds the steps of a round, and the copying that it takes to join them.
pub(super) const MAX_BLOCKS: usize = 128;

/// Lays any number of values end to end, holding no more than `MAX_INPUTS` of them.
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

/// Bytes that are adjacent both in a value, from `at`, and in the memory that `owner` stands for, from `offset`.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub at: u32,
    pub owner: u32,
    pub offset: u64,
    pub bytes: u32,
}

/// The blocks of a value, with neighbours merged so that they take fewer steps.
#[derive(Default)]
pub(super) struct Runs(pub ArrayVec<Run, MAX_BLOCKS>);

impl Runs {
    /// Adds the value's next block.
    pub fn push(&mut self, owner: u32, offset: u64, bytes: u32) {
        match self.0.last_mut() {
            _ if bytes == 0 => {}
            Some(last) if last.owner == owner && last.offset + u64::from(last.bytes) == offset => {
                last.bytes += bytes
            }
            last => {
                let at = last.map_or(0, |last| last.at + last.bytes);
                self.0.push(Run { at, owner, offset, bytes });
            }
        }
    }

    /// Makes the value from the pieces that `make` makes.
    pub fn pack(&self, round: &mut Round<'_>, make: impl Fn(&mut Round<'_>, Run) -> Value) -> Value {
        let mut pack = Pack::default();
        for &run in &self.0 {
            pack.add(round, |round| make(round, run));
        }
        pack.end(round)
    }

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

/// The next blocks of a collective that has one for each rank, taken in the order of their vertices: as many as fit
/// a chunk, or one chunk of a longer one. A vertex holds them in the order that starts with its own and wraps round.
pub(super) struct Packet<'a> {
    shape: &'a Shape<'a>,
    /// The position of the first block in the order of the vertices.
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
    pub fn new(shape: &'a Shape<'a>, cursor: &Cursor, round: &Round<'_>) -> Self {
        let (blocks, room, first) =
            (Blocks::new(shape), u64::from(shape.plan.chunk_bytes), cursor.item as usize);
        let ranks = &shape.layout.ranks_in(0..shape.layout.vertices())[first..];
        let mut lengths = ranks.iter().map(|&rank| blocks.outgoing(round, 0, rank).bytes);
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
        let chunks = Chunks(shape.plan.chunk_bytes).count(leading);
        Self { shape, first, starts, skipped, chunks, tag: tag(cursor.item, cursor.chunk) }
    }

    /// Moves on, and says whether there are more packets. A vertex that has no part in a long block skips all of it.
    pub fn advance(&self, cursor: &mut Cursor, took_part: bool) -> bool {
        if !cursor.next_chunk(if took_part { self.chunks } else { 0 }) {
            cursor.item += self.blocks() as u64;
        }
        cursor.item < self.shape.layout.ranks().into()
    }

    fn blocks(&self) -> usize {
        self.starts.len() - 1
    }

    /// How many of its blocks belong to the vertices before `vertex`.
    fn before(&self, vertex: u32) -> usize {
        self.shape.layout.ranks_in(0..vertex).len().saturating_sub(self.first).min(self.blocks())
    }

    /// The bytes of `count` vertices from `vertex` on, round the circle, if they have any block in it.
    pub fn share(&self, vertex: u32, count: u32) -> Option<u32> {
        let vertices = self.shape.layout.vertices();
        let (start, end) = (self.before(vertex), self.before(vertices.min(vertex + count)));
        let wrapped = self.before((vertex + count).saturating_sub(vertices));
        (start < end || wrapped > 0).then(|| self.starts[end] - self.starts[start] + self.starts[wrapped])
    }

    /// Some of its blocks, as the rank and the length of each.
    fn ranks(&self, blocks: Range<usize>) -> impl Iterator<Item = (u32, u32)> {
        let ranks = self.shape.layout.ranks_in(0..self.shape.layout.vertices());
        blocks.map(move |block| (ranks[self.first + block], self.starts[block + 1] - self.starts[block]))
    }

    /// The blocks of this vertex's ranks, each of which is a whole buffer.
    pub fn own(&self) -> Runs {
        let (shape, mut runs) = (self.shape, Runs::default());
        for (rank, bytes) in self.ranks(self.before(shape.vertex)..self.before(shape.vertex + 1)) {
            runs.push(shape.layout.local_of(rank), self.skipped, bytes);
        }
        runs
    }

    /// All blocks, as they lie in the buffer of `local` that has one for each rank.
    pub fn all(&self, round: &Round<'_>, local: u32) -> Runs {
        let (blocks, own, mut runs) =
            (Blocks::new(self.shape), self.before(self.shape.vertex), Runs::default());
        for (rank, bytes) in self.ranks(own..self.blocks()).chain(self.ranks(0..own)) {
            runs.push(local, blocks.outgoing(round, local, rank).offset + self.skipped, bytes);
        }
        runs
    }
}
