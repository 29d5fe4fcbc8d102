//! Allgather and alltoall in log n exchanges over distances 1, 2, 4 and so on, after Bruck and others, in packets.

use arrayvec::ArrayVec;
use outboard_proto::Extent;

use super::packet::{MAX_BLOCKS, Packet, Runs};
use super::vector::Chunks;
use super::{Cursor, Shape, tag, wrap};
use crate::round::Round;

/// The powers of two below the number of vertices.
pub(super) fn distances(shape: &Shape<'_>) -> impl Iterator<Item = u32> + use<> {
    (0..shape.layout.vertices().next_power_of_two().ilog2()).map(|level| 1 << level)
}

/// Each exchange doubles the run of vertices, from this one on, whose blocks it holds.
pub(super) fn allgather(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let packet = Packet::new(shape, cursor, round);
    let mut held = packet.share(shape.vertex, 1).map(|_| packet.own().fetch(round));
    for distance in distances(shape) {
        let (count, from) = (distance.min(shape.layout.vertices() - distance), shape.ahead(distance));
        if let Some((held, bytes)) = held.zip(packet.share(shape.vertex, count)) {
            round.send(held.slice(0, bytes), shape.behind(distance), packet.tag);
        }
        if let Some(bytes) = packet.share(from, count) {
            let theirs = round.recv(from, packet.tag, bytes);
            held = Some(held.map_or(theirs, |held| round.join(&[held, theirs])));
        }
    }
    let whole = held.expect("some vertex has a block in each packet");
    for local in 0..shape.locals() {
        packet.all(round, local).store(round, whole);
    }
    packet.advance(cursor, true)
}

/// One block of an alltoall at every vertex: that from its local rank `sender` to the local rank `receiver` of the
/// vertex `distance` ahead. All of them move at once, by each power of two in the distance, from the least.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub distance: u32,
    pub sender: u32,
    pub receiver: u32,
}

impl Cell {
    pub fn count(shape: &Shape<'_>) -> u64 {
        u64::from(shape.layout.vertices()) * u64::from(shape.layout.most_locals()).pow(2)
    }

    pub fn new(shape: &Shape<'_>, index: u64) -> Self {
        let locals = u64::from(shape.layout.most_locals());
        let (row, receiver) = (index / locals, (index % locals) as u32);
        Self { distance: (row / locals) as u32, sender: (row % locals) as u32, receiver }
    }

    /// The two ranks of the block that is here after the moves shorter than `reach`, if both exist.
    pub fn ranks(self, shape: &Shape<'_>, reach: u32) -> Option<[u32; 2]> {
        let source = shape.behind(self.distance & (reach - 1));
        let target = wrap(source + self.distance, shape.layout.vertices());
        let rank = |vertex: u32, local: u32| shape.layout.ranks_of(vertex).get(local as usize).copied();
        Some([rank(source, self.sender)?, rank(target, self.receiver)?])
    }

    /// The two ranks of the block that starts here.
    pub fn leaving(self, shape: &Shape<'_>) -> Option<[u32; 2]> {
        self.ranks(shape, 1)
    }

    /// The two ranks of the block that ends here.
    pub fn arriving(self, shape: &Shape<'_>) -> Option<[u32; 2]> {
        self.ranks(shape, 1 << 31)
    }
}

/// Moves as many cells as fit a chunk, from `cursor.item` on, all the way. The blocks are not empty.
pub(super) fn alltoall(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (block_bytes, chunks) = (shape.signature.bytes, Chunks(shape.plan.chunk_bytes));
    let Some(span) = chunks.get(Extent { offset: 0, bytes: block_bytes }, cursor.chunk) else { return false };
    let together = (u64::from(chunks.0) / block_bytes).clamp(1, MAX_BLOCKS as u64);
    let (end, tag) = (Cell::count(shape).min(cursor.item + together), tag(cursor.item, cursor.chunk));
    let cells: ArrayVec<Cell, MAX_BLOCKS> = (cursor.item..end).map(|i| Cell::new(shape, i)).collect();
    let offset = |rank: u32| block_bytes * u64::from(rank) + span.offset;

    let mut inputs = Runs::default();
    for cell in &cells {
        cell.leaving(shape).inspect(|&[_, to]| inputs.push(cell.sender, offset(to), span.bytes));
    }
    let mut held = inputs.fetch(round);

    for distance in distances(shape).filter(|distance| cells.iter().any(|cell| cell.distance & distance != 0))
    {
        const HELD: u32 = 0;
        const RECEIVED: u32 = 1;
        let (mut leaving, mut next) = (Runs::default(), Runs::default());
        let (mut held_bytes, mut received_bytes) = (0, 0);
        for cell in &cells {
            let [before, after] =
                [distance, 2 * distance].map(|reach| cell.ranks(shape, reach).map_or(0, |_| span.bytes));
            if cell.distance & distance == 0 {
                next.push(HELD, held_bytes, before);
            } else {
                leaving.push(HELD, held_bytes, before);
                next.push(RECEIVED, received_bytes, after);
                received_bytes += u64::from(after);
            }
            held_bytes += u64::from(before);
        }
        let leaving = leaving.pack(round, |_, run| held.slice(run.offset as u32, run.bytes));
        round.send(leaving, shape.ahead(distance), tag);
        let sources = [held, round.recv(shape.behind(distance), tag, received_bytes as u32)];
        held = next.pack(round, |_, run| sources[run.owner as usize].slice(run.offset as u32, run.bytes));
    }

    let mut outputs = Runs::default();
    for cell in &cells {
        cell.arriving(shape).inspect(|&[from, _]| outputs.push(cell.receiver, offset(from), span.bytes));
    }
    outputs.store(round, held);

    if !cursor.next_chunk(chunks.count(block_bytes)) {
        cursor.item = end;
    }
    cursor.item < Cell::count(shape)
}
