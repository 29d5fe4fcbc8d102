//! Where each rank's blocks lie: evenly spaced, or as the tables of a `v` collective say.
//!
//! Tables come from ranks, so they are copied once and checked before any data moves.

use outboard_proto::{Algorithm, Collective, Extent, Fault, Field, Misuse, Signature};

use super::binomial_blocks::links;
use super::vector::Chunks;
use super::{Cursor, SETUP_TAG, ScheduleContext};
use crate::Side;
use crate::ids::{LocalRank, Rank};
use crate::round::Round;

const WORDS_PER_ENTRY: usize = size_of::<Extent>() / 8;

/// The blocks of a buffer that has one for each rank.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    /// The length of every block, unless there are tables.
    even: Option<u64>,
    /// The entries from one local rank's table to the next, or 0 if only the root has one.
    stride: usize,
    /// The first entry that describes the output.
    first_incoming: u32,
}

impl Blocks {
    #[inline]
    pub fn new(context: &ScheduleContext<'_>) -> Self {
        let (collective, ranks) = (context.signature.collective, context.layout.ranks());
        let first_incoming = if collective == Collective::Alltoallv { ranks } else { 0 };
        Self {
            even: (!collective.is_vector()).then_some(context.signature.bytes),
            stride: if collective.is_rooted() { 0 } else { (first_incoming + ranks) as usize },
            first_incoming,
        }
    }

    /// The block of the input of `local` that is for `rank`.
    #[inline]
    pub fn outgoing(self, round: &Round<'_>, local: LocalRank, rank: Rank) -> Extent {
        self.entry(round, local, rank, 0)
    }

    /// The block of the output of `local` that is from `rank`.
    #[inline]
    pub fn incoming(self, round: &Round<'_>, local: LocalRank, rank: Rank) -> Extent {
        self.entry(round, local, rank, self.first_incoming)
    }

    #[inline]
    fn entry(self, round: &Round<'_>, local: LocalRank, rank: Rank, first: u32) -> Extent {
        if let Some(bytes) = self.even {
            return Extent { offset: bytes * u64::from(rank.0), bytes };
        }
        let words =
            &round.words()[self.words_of_tables(local.0) + (first + rank.0) as usize * WORDS_PER_ENTRY..];
        Extent { offset: words[0], bytes: words[1] }
    }

    /// How many of [`Round::words`] the tables of the first `local_count` local ranks take.
    #[inline]
    pub fn words_of_tables(self, local_count: u32) -> usize {
        local_count as usize * self.stride * WORDS_PER_ENTRY
    }
}

/// Fails the team because `ranks`, a sender and a receiver, gave different lengths for the block between
/// them.
pub(super) fn reject_lengths(round: &mut Round<'_>, ranks: [Rank; 2], values: [u64; 2]) {
    let ranks = ranks.map(|Rank(rank)| rank);
    round.reject(Fault::Mismatch { operation: round.operation(), field: Field::Bytes, ranks, values });
}

/// Writes the rounds that open a `v` collective: some that read the tables, and one that checks them.
pub(super) fn read(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let (signature, blocks, ranks) = (context.signature, Blocks::new(context), context.layout.ranks());
    let entries = u64::from(blocks.first_incoming + ranks);
    let table = Extent { offset: 0, bytes: entries * size_of::<Extent>() as u64 };
    let Some(span) = Chunks(context.plan.chunk_bytes).get(table, cursor.chunk) else {
        *cursor = Cursor { longest: Some(0), ..Cursor::default() };
        for (local, &rank) in LocalRank::counting().zip(context.ranks()) {
            match check(context, round, local, rank) {
                Ok(longest) => cursor.longest = Some(longest),
                Err(misuse) => round.reject(Fault::Misuse { rank: rank.0, misuse }),
            }
        }
        return true;
    };

    let word = span.offset as usize / 8;
    let fetch =
        |round: &mut Round<'_>, local: LocalRank| round.fetch(local, Side::Table, span.offset, span.bytes);
    if !signature.collective.is_rooted() {
        for local in context.locals() {
            let value = fetch(round, local);
            round.read_words(value, blocks.words_of_tables(local.0) + word);
        }
    } else if context.plan.algorithm == Algorithm::Binomial {
        // The nodes on the way must know the lengths of the blocks that they pass on.
        let (links, tag) = (links(context), SETUP_TAG | cursor.chunk);
        let value = match links.parent {
            Some(parent) => round.recv(parent, tag, span.bytes),
            None => fetch(round, context.layout.local_rank(context.root())),
        };
        links.send_down(round, value, tag);
        round.read_words(value, word);
    } else if let Some(root) = context.root_local() {
        let value = fetch(round, root);
        round.read_words(value, word);
    }
    cursor.chunk += 1;
    true
}

/// Checks a local rank's table against its buffers and the signature, and returns its longest block.
fn check(
    context: &ScheduleContext<'_>,
    round: &Round<'_>,
    local: LocalRank,
    rank: Rank,
) -> Result<u64, Misuse> {
    use Collective::*;
    let (signature, blocks) = (context.signature, Blocks::new(context));
    let extents = |side: Side| {
        (0..context.layout.ranks()).map(Rank).map(move |other| match side {
            Side::Input => blocks.outgoing(round, local, other),
            _ => blocks.incoming(round, local, other),
        })
    };
    let [input, output] = [Side::Input, Side::Output].map(|side| round.buffer_bytes(local, side));
    let fits = |side: Side, has: u64| {
        extents(side).try_fold(0, |longest: u64, Extent { offset, bytes }| {
            let end = offset.saturating_add(bytes);
            let inside = bytes == 0 || end <= has.min(i64::MAX as u64);
            if inside { Ok(longest.max(bytes)) } else { Err(Misuse::Block { end, has }) }
        })
    };
    let longest = match signature.collective {
        Gatherv | Scatterv if rank != context.root() => return Ok(0),
        Gatherv => return fits(Side::Output, output),
        Scatterv => return fits(Side::Input, input),
        Alltoallv => return fits(Side::Input, input).and(fits(Side::Output, output)),
        Allgatherv => fits(Side::Output, output)?,
        _ => fits(Side::Input, input)?,
    };

    // A signature holds a hash of the lengths, and the ranks' signatures are compared. So all tables that
    // pass this check agree with each other.
    let lengths = extents(Side::Input).map(|extent| extent.bytes);
    if Signature::with_blocks(*signature, lengths) != *signature {
        return Err(Misuse::Malformed);
    }
    let needs = blocks.outgoing(round, local, rank).bytes;
    if signature.collective == Allgatherv {
        return if input == needs { Ok(longest) } else { Err(Misuse::InputLength { has: input, needs }) };
    }
    let dtype = signature.dtype;
    extents(Side::Input).try_fold(0, |end, Extent { offset, bytes }| match () {
        _ if !bytes.is_multiple_of(dtype.bytes() as u64) => Err(Misuse::PartialElement { bytes, dtype }),
        _ if offset != end => Err(Misuse::Malformed),
        _ => Ok(end + bytes),
    })?;
    if output == needs { Ok(longest) } else { Err(Misuse::OutputLength { has: output, needs }) }
}
