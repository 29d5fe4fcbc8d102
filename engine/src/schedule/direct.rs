//! Gather, scatter and alltoall with each block going straight to the vertex that wants it.
//!
//! At step d a vertex sends to the one d ahead and receives from the one d behind, so no two send to the same
//! vertex at once. Its own blocks come last, while the fabric drains.

use std::ops::{Range, RangeInclusive};

use outboard_proto::{Collective, Extent, MESSAGE_BYTES};

use super::tables::{Blocks, reject_lengths};
use super::vector::{Chunks, Span};
use super::{Cursor, Shape, tag};
use crate::Side;
use crate::round::Round;

/// `cursor.step` counts distances, `cursor.item` the pairs of ranks, and `cursor.chunk` the pieces of their block.
pub(super) fn run(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let direct = Direct::new(shape);
    let distances = direct.distances();
    let distance = distances.start() + cursor.step;
    let (to, from) = (shape.ahead(distance), shape.behind(distance));
    let (outward, inward) = (direct.flow(shape.vertex, to), direct.flow(from, shape.vertex));
    let (pair, piece) = (cursor.item, cursor.chunk);

    let more_pieces = if to == shape.vertex {
        outward.pair(pair).is_some_and(|locals| direct.copy(round, locals, piece))
    } else {
        let tag = tag(pair, piece);
        let sends = outward.pair(pair).is_some_and(|locals| direct.send(round, to, locals, piece, tag));
        inward.pair(pair).is_some_and(|locals| direct.recv(round, from, locals, piece, tag)) || sends
    };

    if more_pieces {
        cursor.chunk += 1;
    } else if pair + 1 < outward.pairs().max(inward.pairs()) {
        (cursor.item, cursor.chunk) = (pair + 1, 0);
    } else {
        (cursor.step, cursor.item, cursor.chunk) = (cursor.step + 1, 0, 0);
        return distance < *distances.end();
    }
    true
}

/// The local ranks of one vertex that have a block for each of some local ranks of another.
struct Flow {
    senders: Range<u32>,
    receivers: Range<u32>,
}

impl Flow {
    fn pairs(&self) -> u64 {
        self.senders.len() as u64 * self.receivers.len() as u64
    }

    fn pair(&self, index: u64) -> Option<[u32; 2]> {
        let receivers = self.receivers.len() as u64;
        (index < self.pairs()).then(|| {
            [
                self.senders.start + (index / receivers) as u32,
                self.receivers.start + (index % receivers) as u32,
            ]
        })
    }
}

struct Direct<'a> {
    shape: &'a Shape<'a>,
    blocks: Blocks,
    chunks: Chunks,
    /// Whether only the root receives, or only the root sends.
    gathers: bool,
    scatters: bool,
    /// Whether the two ends of a block give its length separately.
    checked: bool,
}

impl<'a> Direct<'a> {
    fn new(shape: &'a Shape<'a>) -> Self {
        use Collective::*;
        let collective = shape.signature.collective;
        Self {
            shape,
            blocks: Blocks::new(shape),
            chunks: Chunks(shape.plan.chunk_bytes),
            gathers: matches!(collective, Gather | Gatherv),
            scatters: matches!(collective, Scatter | Scatterv),
            checked: collective.is_vector(),
        }
    }

    /// The distances at which this vertex has anything to do. A whole turn is itself.
    fn distances(&self) -> RangeInclusive<u32> {
        let vertices = self.shape.layout.vertices();
        match self.shape.behind(self.shape.root_vertex()) {
            from_root @ 1.. if self.scatters => from_root..=from_root,
            from_root @ 1.. if self.gathers => vertices - from_root..=vertices - from_root,
            _ => 1..=vertices,
        }
    }

    fn flow(&self, from: u32, to: u32) -> Flow {
        let (layout, root) = (self.shape.layout, self.shape.signature.root);
        let locals = |vertex: u32, only_root: bool| match only_root {
            false => 0..layout.ranks_of(vertex).len() as u32,
            true if layout.vertex_of(root) == vertex => layout.local_of(root)..layout.local_of(root) + 1,
            true => 0..0,
        };
        Flow { senders: locals(from, self.scatters), receivers: locals(to, self.gathers) }
    }

    fn outgoing(&self, round: &Round<'_>, local: u32, to_rank: u32) -> Extent {
        match self.gathers {
            true => Extent { offset: 0, bytes: round.buffer_bytes(local, Side::Input) },
            false => self.blocks.outgoing(round, local, to_rank),
        }
    }

    fn incoming(&self, round: &Round<'_>, local: u32, from_rank: u32) -> Extent {
        match self.scatters {
            true => Extent { offset: 0, bytes: round.buffer_bytes(local, Side::Output) },
            false => self.blocks.incoming(round, local, from_rank),
        }
    }

    /// A piece of a block that crosses the fabric, and whether there are more. A checked block opens with a message.
    fn piece(&self, block: Extent, index: u64) -> Option<(Span, bool)> {
        let opening = block.bytes.min(self.chunks.0.min(MESSAGE_BYTES as u32).into());
        let span = match index {
            _ if !self.checked => self.chunks.get(block, index)?,
            0 => Span { offset: block.offset, bytes: opening as u32 },
            _ => {
                let rest = Extent { offset: block.offset + opening, bytes: block.bytes - opening };
                self.chunks.get(rest, index - 1).filter(|span| span.bytes != 0)?
            }
        };
        Some((span, span.offset - block.offset + u64::from(span.bytes) < block.bytes))
    }

    fn send(
        &self,
        round: &mut Round<'_>,
        to: u32,
        [sender, receiver]: [u32; 2],
        index: u64,
        tag: u64,
    ) -> bool {
        let block = self.outgoing(round, sender, self.shape.layout.ranks_of(to)[receiver as usize]);
        let Some((span, more)) = self.piece(block, index) else { return false };
        let value = round.fetch(sender, Side::Input, span.offset, span.bytes);
        if self.checked && index == 0 {
            round.send_checked(value, to, tag, block.bytes);
        } else {
            round.send(value, to, tag);
        }
        more
    }

    fn recv(
        &self,
        round: &mut Round<'_>,
        from: u32,
        [sender, receiver]: [u32; 2],
        index: u64,
        tag: u64,
    ) -> bool {
        let ranks =
            [self.shape.layout.ranks_of(from)[sender as usize], self.shape.ranks()[receiver as usize]];
        let block = self.incoming(round, receiver, ranks[0]);
        let Some((span, more)) = self.piece(block, index) else { return false };
        let value = if self.checked && index == 0 {
            round.recv_checked(from, tag, span.bytes, block.bytes, ranks)
        } else {
            round.recv(from, tag, span.bytes)
        };
        round.store(value, receiver, span.offset);
        more
    }

    fn copy(&self, round: &mut Round<'_>, locals: [u32; 2], index: u64) -> bool {
        let ranks = locals.map(|local| self.shape.ranks()[local as usize]);
        let (from, to) =
            (self.outgoing(round, locals[0], ranks[1]), self.incoming(round, locals[1], ranks[0]));
        if from.bytes != to.bytes {
            reject_lengths(round, ranks, [from.bytes, to.bytes]);
            return false;
        }
        let Some(span) = self.chunks.get(from, index) else { return false };
        let (value, done) =
            (round.fetch(locals[0], Side::Input, span.offset, span.bytes), span.offset - from.offset);
        round.store(value, locals[1], to.offset + done);
        done + u64::from(span.bytes) < from.bytes
    }
}
