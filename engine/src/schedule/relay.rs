//! Alltoallv over Bruck's distances, so with log n peers. The nodes on a block's way do not know its length,
//! so the lengths of a batch of [routes](BlockRoute) go ahead of their data.

use outboard_proto::Extent;

use super::bruck::{BlockRoute, distances};
use super::tables::{Blocks, reject_lengths};
use super::vector::Chunks;
use super::{Cursor, SETUP_TAG, ScheduleContext, tag};
use crate::Side;
use crate::round::{Round, Value};

/// The routes whose lengths travel in one round.
const BATCH: u64 = 16;

/// `cursor.item` is the route, and `cursor.step` is 1 once the lengths of its batch are on their way.
pub(super) fn alltoallv(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let routes = BlockRoute::count(context);
    if cursor.step == 0 {
        (cursor.item..routes.min(cursor.item + BATCH))
            .for_each(|index| Relay::new(context, index).lengths(round));
        cursor.step = 1;
        return true;
    }
    let chunks = Relay::new(context, cursor.item).data(round, cursor.chunk);
    if !cursor.next_chunk(chunks) {
        cursor.item += 1;
        cursor.step = u32::from(!cursor.item.is_multiple_of(BATCH));
    }
    cursor.item < routes
}

struct Relay<'a> {
    context: &'a ScheduleContext<'a>,
    blocks: Blocks,
    route: BlockRoute,
    index: u64,
}

impl<'a> Relay<'a> {
    fn new(context: &'a ScheduleContext<'a>, index: u64) -> Self {
        Self { context, blocks: Blocks::new(context), route: BlockRoute::new(context, index), index }
    }

    /// The index, in [`Round::words`], of the length of the block that arrives over `distance`.
    fn word(&self, distance: u32) -> usize {
        let after_tables = self.blocks.words_of_tables(self.context.local_count());
        after_tables + (u64::from(distance.ilog2()) * BATCH + self.index % BATCH) as usize
    }

    /// For each hop of the route, sends on the value that is here and replaces it with what `recv` receives.
    /// Returns the value that is here after the last hop.
    fn pass(
        &self,
        round: &mut Round<'_>,
        mut value: Option<Value>,
        tag: u64,
        mut recv: impl FnMut(&mut Round<'_>, u32) -> Option<Value>,
    ) -> Option<Value> {
        for distance in distances(self.context).filter(|distance| self.route.distance & distance != 0) {
            value.inspect(|&value| round.send(value, self.context.ahead(distance), tag));
            value = self.route.ranks(self.context, 2 * distance).and_then(|_| recv(round, distance));
        }
        value
    }

    /// Sends the lengths of the blocks along their route, and reads each length that passes here.
    fn lengths(&self, round: &mut Round<'_>) {
        let tag = SETUP_TAG | self.index;
        let own = self.route.leaving(self.context).filter(|_| self.route.distance != 0).map(|[_, to]| {
            let entry = to.0 as usize * size_of::<Extent>() + std::mem::offset_of!(Extent, bytes);
            round.fetch(self.route.sender, Side::Table, entry as u64, 8)
        });
        self.pass(round, own, tag, |round, distance| {
            let length = round.recv(self.context.behind(distance), tag, 8);
            round.read_words(length, self.word(distance));
            Some(length)
        });
    }

    /// Moves one chunk of each block that passes here, and returns how many chunks the longest of them has.
    fn data(&self, round: &mut Round<'_>, chunk: u64) -> u64 {
        let Self { context, blocks, route, .. } = *self;
        let (chunks, tag) = (Chunks(context.plan.chunk_bytes), tag(self.index, chunk));
        let piece = |extent: Extent| chunks.get(extent, chunk).filter(|span| span.bytes != 0);

        let own = route
            .leaving(context)
            .map_or(Extent::default(), |[_, to]| blocks.outgoing(round, route.sender, to));
        let (mut latest, mut longest) = (own.bytes, own.bytes);
        let value = piece(own).map(|span| round.fetch(route.sender, Side::Input, span.offset, span.bytes));
        let value = self.pass(round, value, tag, |round, distance| {
            latest = round.words()[self.word(distance)];
            longest = longest.max(latest);
            piece(Extent { offset: 0, bytes: latest })
                .map(|span| round.recv(context.behind(distance), tag, span.bytes))
        });

        if let Some(ranks) = route.arriving(context) {
            let block = blocks.incoming(round, route.receiver, ranks[0]);
            if block.bytes != latest {
                reject_lengths(round, ranks, [latest, block.bytes]);
            } else if let Some((value, span)) = value.zip(piece(block)) {
                round.store(value, route.receiver, span.offset);
            }
        }
        chunks.count(longest)
    }
}
