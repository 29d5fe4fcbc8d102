//! Alltoallv over Bruck's distances, so with log n peers. The vertices on a block's way do not know its length,
//! so the lengths of a batch of [cells](Cell) go ahead of their data.

use outboard_proto::Extent;

use super::bruck::{Cell, distances};
use super::tables::{Blocks, reject_lengths};
use super::vector::Chunks;
use super::{Cursor, SETUP_TAG, Shape, tag};
use crate::Side;
use crate::round::{Round, Value};

/// The cells whose lengths travel in one round.
const BATCH: u64 = 16;

/// `cursor.item` is the cell, and `cursor.step` is 1 once the lengths of its batch are on their way.
pub(super) fn alltoallv(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let cells = Cell::count(shape);
    if cursor.step == 0 {
        (cursor.item..cells.min(cursor.item + BATCH))
            .for_each(|index| Relay::new(shape, index).lengths(round));
        cursor.step = 1;
        return true;
    }
    let chunks = Relay::new(shape, cursor.item).data(round, cursor.chunk);
    if !cursor.next_chunk(chunks) {
        cursor.item += 1;
        cursor.step = u32::from(!cursor.item.is_multiple_of(BATCH));
    }
    cursor.item < cells
}

struct Relay<'a> {
    shape: &'a Shape<'a>,
    blocks: Blocks,
    cell: Cell,
    index: u64,
}

impl<'a> Relay<'a> {
    fn new(shape: &'a Shape<'a>, index: u64) -> Self {
        Self { shape, blocks: Blocks::new(shape), cell: Cell::new(shape, index), index }
    }

    /// The learnt word with the length of the block that arrives over `distance`.
    fn word(&self, distance: u32) -> usize {
        let after_tables = self.blocks.words_before(self.shape.locals());
        after_tables + (u64::from(distance.ilog2()) * BATCH + self.index % BATCH) as usize
    }

    /// At each of the cell's distances, sends on what is here and takes in its place what `recv` gets.
    fn pass(
        &self,
        round: &mut Round<'_>,
        mut value: Option<Value>,
        tag: u64,
        mut recv: impl FnMut(&mut Round<'_>, u32) -> Option<Value>,
    ) -> Option<Value> {
        for distance in distances(self.shape).filter(|distance| self.cell.distance & distance != 0) {
            value.inspect(|&value| round.send(value, self.shape.ahead(distance), tag));
            value = self.cell.ranks(self.shape, 2 * distance).and_then(|_| recv(round, distance));
        }
        value
    }

    fn lengths(&self, round: &mut Round<'_>) {
        let tag = SETUP_TAG | self.index;
        let own = self.cell.leaving(self.shape).filter(|_| self.cell.distance != 0).map(|[_, to]| {
            let entry = to as usize * size_of::<Extent>() + std::mem::offset_of!(Extent, bytes);
            round.fetch(self.cell.sender, Side::Table, entry as u64, 8)
        });
        self.pass(round, own, tag, |round, distance| {
            let length = round.recv(self.shape.behind(distance), tag, 8);
            round.learn(length, self.word(distance));
            Some(length)
        });
    }

    /// Moves one chunk of each block that passes here, and returns the chunks of the longest.
    fn data(&self, round: &mut Round<'_>, chunk: u64) -> u64 {
        let Self { shape, blocks, cell, .. } = *self;
        let (chunks, tag) = (Chunks(shape.plan.chunk_bytes), tag(self.index, chunk));
        let piece = |extent: Extent| chunks.get(extent, chunk).filter(|span| span.bytes != 0);

        let own =
            cell.leaving(shape).map_or(Extent::default(), |[_, to]| blocks.outgoing(round, cell.sender, to));
        let (mut latest, mut longest) = (own.bytes, own.bytes);
        let value = piece(own).map(|span| round.fetch(cell.sender, Side::Input, span.offset, span.bytes));
        let value = self.pass(round, value, tag, |round, distance| {
            latest = round.learned()[self.word(distance)];
            longest = longest.max(latest);
            piece(Extent { offset: 0, bytes: latest })
                .map(|span| round.recv(shape.behind(distance), tag, span.bytes))
        });

        if let Some(ranks) = cell.arriving(shape) {
            let block = blocks.incoming(round, cell.receiver, ranks[0]);
            if block.bytes != latest {
                reject_lengths(round, ranks, [latest, block.bytes]);
            } else if let Some((value, span)) = value.zip(piece(block)) {
                round.store(value, cell.receiver, span.offset);
            }
        }
        chunks.count(longest)
    }
}
