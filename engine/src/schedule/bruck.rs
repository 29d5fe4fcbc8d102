//! Allgather and alltoall in log n exchanges over distances 1, 2, 4 and so on, after Bruck and others, in
//! packets.

use arrayvec::ArrayVec;
use outboard_proto::Extent;

use super::packet::{BlockRuns, MAX_BLOCKS, Packet};
use super::vector::Chunks;
use super::{Cursor, ScheduleContext, tag, wrap};
use crate::ids::{LocalRank, Node, Rank};
use crate::round::Round;

/// The powers of two below the number of nodes.
pub(super) fn distances(context: &ScheduleContext<'_>) -> impl Iterator<Item = u32> + use<> {
    (0..context.layout.node_count().next_power_of_two().ilog2()).map(|level| 1 << level)
}

/// A node holds the blocks of a run of nodes that starts with itself. Each exchange doubles the length of
/// that run.
pub(super) fn allgather(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let packet = Packet::new(context, cursor, round);
    let mut held = packet.bytes_of_nodes(context.node, 1).map(|_| packet.own().fetch(round));
    for distance in distances(context) {
        let (count, from) = (distance.min(context.layout.node_count() - distance), context.ahead(distance));
        if let Some((held, bytes)) = held.zip(packet.bytes_of_nodes(context.node, count)) {
            round.send(held.slice(0, bytes), context.behind(distance), packet.tag);
        }
        if let Some(bytes) = packet.bytes_of_nodes(from, count) {
            let theirs = round.recv(from, packet.tag, bytes);
            held = Some(held.map_or(theirs, |held| round.join(&[held, theirs])));
        }
    }
    let whole = held.expect("some node has a block in each packet");
    for local in context.locals() {
        packet.all(round, local).store(round, whole);
    }
    packet.advance(cursor, true)
}

/// Names one block of an alltoall on every node: the block from that node's local rank `sender` to the local
/// rank `receiver` of the node `distance` ahead.
///
/// All nodes move their blocks of one route at the same time. A block makes one hop for each power of two in
/// `distance`, the shortest hop first. So a node holds at most one block of a route at any moment.
#[derive(Clone, Copy)]
pub(super) struct BlockRoute {
    pub distance: u32,
    pub sender: LocalRank,
    pub receiver: LocalRank,
}

impl BlockRoute {
    pub fn count(context: &ScheduleContext<'_>) -> u64 {
        u64::from(context.layout.node_count()) * u64::from(context.layout.max_local_count()).pow(2)
    }

    pub fn new(context: &ScheduleContext<'_>, index: u64) -> Self {
        let locals = u64::from(context.layout.max_local_count());
        let (row, receiver) = (index / locals, LocalRank((index % locals) as u32));
        Self { distance: (row / locals) as u32, sender: LocalRank((row % locals) as u32), receiver }
    }

    /// The sender and the receiver of the block that is on this node after all hops shorter than `next_hop`.
    /// It is `None` if either node has too few ranks for this route.
    pub fn ranks(self, context: &ScheduleContext<'_>, next_hop: u32) -> Option<[Rank; 2]> {
        let source = context.behind(self.distance & (next_hop - 1));
        let target = Node(wrap(source.0 + self.distance, context.layout.node_count()));
        let rank = |node: Node, local: LocalRank| context.layout.node_ranks(node).get(local.index()).copied();
        Some([rank(source, self.sender)?, rank(target, self.receiver)?])
    }

    /// The two ranks of the block that starts here.
    pub fn leaving(self, context: &ScheduleContext<'_>) -> Option<[Rank; 2]> {
        self.ranks(context, 1)
    }

    /// The two ranks of the block that ends here.
    pub fn arriving(self, context: &ScheduleContext<'_>) -> Option<[Rank; 2]> {
        self.ranks(context, 1 << 31)
    }
}

/// Takes the blocks of as many routes as fit a chunk, from route `cursor.item` on, through all their hops.
/// The blocks must not be empty.
pub(super) fn alltoall(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (block_bytes, chunks) = (context.signature.bytes, Chunks(context.plan.chunk_bytes));
    let Some(span) = chunks.get(Extent { offset: 0, bytes: block_bytes }, cursor.chunk) else { return false };
    let together = (u64::from(chunks.0) / block_bytes).clamp(1, MAX_BLOCKS as u64);
    let (end, tag) = (BlockRoute::count(context).min(cursor.item + together), tag(cursor.item, cursor.chunk));
    let routes: ArrayVec<BlockRoute, MAX_BLOCKS> =
        (cursor.item..end).map(|i| BlockRoute::new(context, i)).collect();
    let offset = |rank: Rank| block_bytes * u64::from(rank.0) + span.offset;

    let mut inputs = BlockRuns::new();
    for route in &routes {
        route.leaving(context).inspect(|&[_, to]| inputs.push(route.sender, offset(to), span.bytes));
    }
    let mut held = inputs.fetch(round);

    for distance in
        distances(context).filter(|distance| routes.iter().any(|route| route.distance & distance != 0))
    {
        // The owners of the runs below are indices into `sources`.
        const HELD: usize = 0;
        const RECEIVED: usize = 1;
        let (mut leaving, mut next) = (BlockRuns::new(), BlockRuns::new());
        let (mut held_bytes, mut received_bytes) = (0, 0);
        for route in &routes {
            let [before, after] = [distance, 2 * distance]
                .map(|next_hop| route.ranks(context, next_hop).map_or(0, |_| span.bytes));
            if route.distance & distance == 0 {
                next.push(HELD, held_bytes, before);
            } else {
                leaving.push(HELD, held_bytes, before);
                next.push(RECEIVED, received_bytes, after);
                received_bytes += u64::from(after);
            }
            held_bytes += u64::from(before);
        }
        let leaving = leaving.pack(round, |_, run| held.slice(run.offset as u32, run.bytes));
        round.send(leaving, context.ahead(distance), tag);
        let sources = [held, round.recv(context.behind(distance), tag, received_bytes as u32)];
        held = next.pack(round, |_, run| sources[run.owner].slice(run.offset as u32, run.bytes));
    }

    let mut outputs = BlockRuns::new();
    for route in &routes {
        route.arriving(context).inspect(|&[from, _]| outputs.push(route.receiver, offset(from), span.bytes));
    }
    outputs.store(round, held);

    if !cursor.next_chunk(chunks.count(block_bytes)) {
        cursor.item = end;
    }
    cursor.item < BlockRoute::count(context)
}
