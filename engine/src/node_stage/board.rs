//! The words that the ranks of a node share.
//!
//! Lanes are used again without being cleared. Each word that signals something therefore carries the number of its
//! collective in its high bits, and reads as zero for any other collective. The other words are plain data, which a rank
//! writes before it sets its [`InputState`].

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use outboard_proto::{Extent, Fault, INLINE_BYTES, WireSignature};
use zerocopy::transmute;

use crate::LocalRank;

/// How many collectives of a team can be on the ranks' route at once. Two let a rank post its next call while a peer
/// finishes the last one.
pub const LANES: usize = 2;
/// The most ranks of one node that a board has room for.
pub const MAX_LOCAL_RANKS: u32 = 1024;
/// The most chunks that a shared fold has.
pub(super) const MAX_CHUNKS: u32 = 1024;

const VALUE_BITS: u32 = 24;
const VALUE_MASK: u64 = (1 << VALUE_BITS) - 1;
/// A local rank and a count of up to [`MAX_LOCAL_RANKS`] or [`MAX_CHUNKS`] share a value.
const HALF_BITS: u32 = VALUE_BITS / 2;
/// Collectives are numbered from just below the limit of a word's high bits, so that every run exercises the wrap.
pub(super) const FIRST_NUMBER: u64 = (1 << (64 - VALUE_BITS)) - 3;
/// The [progress](Board::progress) of a rank that will read nothing more.
pub(super) const FINISHED: u32 = VALUE_MASK as u32;

/// How many routes the board remembers. A rank can be ahead of another by its requests in flight and by the broadcasts
/// that are forwarded past a late rank, which together are half as many.
const ROUTES: usize = 4096;
const AGENT_ROUTE: u32 = LANES as u32 + 1;

/// The words of a cache line and of the neighbour that processors fetch with it.
const LINE: usize = 16;

// The words that a lane has once.
const ARRIVALS: usize = 0;
const NEXT_CHUNK: usize = LINE;
const CHUNKS: usize = 2 * LINE;
const LANE_WORDS: usize = CHUNKS + MAX_CHUNKS as usize;

// The words that a lane has for each rank.
const PROGRESS: usize = 0;
const LEFT: usize = 1;
const STATE: usize = LINE;
const SIGNATURE: usize = STATE + 1;
const INPUT_NAME: usize = SIGNATURE + 3;
const FAULT: usize = INPUT_NAME + 4;
const FAULT_WORDS: usize = INLINE_BYTES / 8;
const BLOCKS: usize = FAULT + FAULT_WORDS;

/// Tells a peer's [`StageMemory`](super::StageMemory) how to reach a rank's input. The protocol does not interpret it.
pub type InputName = [u64; 4];

/// One collective's use of a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    index: usize,
    number: u64,
}

impl Lane {
    /// Which of the [`LANES`] it is.
    pub fn index(self) -> usize {
        self.index
    }
}

/// Where the other ranks find a rank's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum InputState {
    /// The rank has not posted.
    Absent,
    /// In the application's buffer.
    Shown,
    /// In the rank's [`Area::Saved`](super::Area::Saved).
    Saved,
    /// Nowhere, because the rank's request has failed.
    Withdrawn,
}

/// The part of a rank's input that one peer reads.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SharedBlock {
    pub extent: Extent,
    /// Where the block starts once the input is saved.
    pub saved_at: u64,
}

/// A view of a node's shared words, which start as zeros.
#[derive(Clone, Copy)]
pub struct Board<'a> {
    words: &'a [AtomicU64],
    local_count: u32,
}

fn encode(number: u64, value: u32) -> u64 {
    number << VALUE_BITS | u64::from(value)
}

fn decode(number: u64, word: u64) -> u32 {
    if word & !VALUE_MASK == number << VALUE_BITS { (word & VALUE_MASK) as u32 } else { 0 }
}

/// Replaces the value of `word` by what `change` makes of it. Returns the old value, as an error if `change` declined.
fn update(word: &AtomicU64, number: u64, mut change: impl FnMut(u32) -> Option<u32>) -> Result<u32, u32> {
    word.fetch_update(AcqRel, Acquire, |old| change(decode(number, old)).map(|new| encode(number, new)))
        .map(|old| decode(number, old))
        .map_err(|old| decode(number, old))
}

fn pack(LocalRank(rank): LocalRank, count: u32) -> u32 {
    rank << HALF_BITS | count
}

fn unpack(value: u32) -> (LocalRank, u32) {
    (LocalRank(value >> HALF_BITS), value & ((1 << HALF_BITS) - 1))
}

fn load_all<const N: usize>(words: &[AtomicU64]) -> [u64; N] {
    std::array::from_fn(|index| words[index].load(Relaxed))
}

fn store_all(words: &[AtomicU64], values: &[u64]) {
    words.iter().zip(values).for_each(|(word, &value)| word.store(value, Relaxed));
}

impl<'a> Board<'a> {
    /// How many words the board of a node with `local_count` ranks has.
    pub fn word_count(local_count: u32) -> usize {
        ROUTES + LANES * (LANE_WORDS + local_count as usize * Self::rank_word_count(local_count))
    }

    fn rank_word_count(local_count: u32) -> usize {
        (BLOCKS + 3 * local_count as usize).next_multiple_of(LINE)
    }

    /// Panics unless there are at least [`word_count`](Self::word_count) words.
    pub fn new(words: &'a [AtomicU64], local_count: u32) -> Self {
        assert!(local_count <= MAX_LOCAL_RANKS && words.len() >= Self::word_count(local_count));
        Self { words, local_count }
    }

    pub(super) fn locals(self) -> impl Iterator<Item = LocalRank> + Clone + use<> {
        (0..self.local_count).map(LocalRank)
    }

    fn of_lane(self, lane: Lane) -> &'a [AtomicU64] {
        &self.words[ROUTES + lane.index * LANE_WORDS..]
    }

    fn of_rank(self, lane: Lane, rank: LocalRank) -> &'a [AtomicU64] {
        let position = lane.index * self.local_count as usize + rank.index();
        &self.words[ROUTES + LANES * LANE_WORDS + position * Self::rank_word_count(self.local_count)..]
    }

    /// The route of collective `number`. If it has none yet, `choose` gives the index of its lane.
    pub(super) fn decide(self, number: u64, choose: impl Fn() -> Option<usize>) -> Option<Lane> {
        let word = &self.words[number as usize % ROUTES];
        let route = || choose().map_or(AGENT_ROUTE, |index| index as u32 + 1);
        let _ = update(word, number, |old| (old == 0).then(route));
        let index = (decode(number, word.load(Acquire)) as usize).checked_sub(1)?;
        (index < LANES).then_some(Lane { index, number })
    }

    /// Writes what the other ranks need to know of `rank`'s call. They look at it once its input has a state.
    pub(super) fn describe(
        self,
        lane: Lane,
        rank: LocalRank,
        signature: WireSignature,
        input: InputName,
        blocks: &[SharedBlock],
    ) {
        let words = self.of_rank(lane, rank);
        let signature: [u64; 3] = transmute!(signature);
        store_all(&words[SIGNATURE..], &signature);
        store_all(&words[INPUT_NAME..], &input);
        for (words, block) in words[BLOCKS..].chunks(3).zip(blocks) {
            store_all(words, &[block.extent.offset, block.extent.bytes, block.saved_at]);
        }
    }

    pub(super) fn signature(self, lane: Lane, rank: LocalRank) -> WireSignature {
        transmute!(load_all::<3>(&self.of_rank(lane, rank)[SIGNATURE..]))
    }

    pub(super) fn input_name(self, lane: Lane, rank: LocalRank) -> InputName {
        load_all(&self.of_rank(lane, rank)[INPUT_NAME..])
    }

    pub(super) fn block(self, lane: Lane, owner: LocalRank, reader: LocalRank) -> SharedBlock {
        let [offset, bytes, saved_at] = load_all(&self.of_rank(lane, owner)[BLOCKS + 3 * reader.index()..]);
        SharedBlock { extent: Extent { offset, bytes }, saved_at }
    }

    pub(super) fn input_state(self, lane: Lane, rank: LocalRank) -> InputState {
        match decode(lane.number, self.of_rank(lane, rank)[STATE].load(Acquire)) {
            0 => InputState::Absent,
            1 => InputState::Shown,
            2 => InputState::Saved,
            _ => InputState::Withdrawn,
        }
    }

    pub(super) fn set_input_state(self, lane: Lane, rank: LocalRank, state: InputState) {
        self.of_rank(lane, rank)[STATE].store(encode(lane.number, state as u32), Release);
        // This orders the store before the application's next writes to the input. It pairs with the reader's fence.
        fence(SeqCst);
    }

    /// Says why `rank` is about to withdraw its input.
    pub(super) fn set_fault(self, lane: Lane, rank: LocalRank, fault: &Fault) {
        let mut bytes = [0; INLINE_BYTES];
        fault.encode(&mut bytes);
        let words: [u64; FAULT_WORDS] = transmute!(bytes);
        store_all(&self.of_rank(lane, rank)[FAULT..], &words);
    }

    pub(super) fn fault(self, lane: Lane, rank: LocalRank) -> Option<Fault> {
        let bytes: [u8; INLINE_BYTES] =
            transmute!(load_all::<FAULT_WORDS>(&self.of_rank(lane, rank)[FAULT..]));
        Fault::decode(&bytes)
    }

    /// Counts `rank` as having posted, and returns whether it is the last.
    pub(super) fn arrive(self, lane: Lane, rank: LocalRank) -> bool {
        let count = |old: u32| unpack(old).1 + 1;
        let before = update(&self.of_lane(lane)[ARRIVALS], lane.number, |old| Some(pack(rank, count(old))));
        before.map(count) == Ok(self.local_count)
    }

    /// The rank that posted last, once all have.
    pub(super) fn last_arrival(self, lane: Lane) -> Option<LocalRank> {
        let (rank, count) = unpack(decode(lane.number, self.of_lane(lane)[ARRIVALS].load(Acquire)));
        (count == self.local_count).then_some(rank)
    }

    /// Takes the first of `chunks` that no rank has claimed.
    pub(super) fn claim(self, lane: Lane, chunks: u32) -> Option<u32> {
        update(&self.of_lane(lane)[NEXT_CHUNK], lane.number, |next| (next < chunks).then_some(next + 1)).ok()
    }

    /// Says that the result of `chunk` is in a slot of `producer`. Returns false if another rank was sooner.
    pub(super) fn publish(self, lane: Lane, chunk: u32, producer: LocalRank, slot: u32) -> bool {
        let word = &self.of_lane(lane)[CHUNKS + chunk as usize];
        update(word, lane.number, |old| (old == 0).then_some(pack(producer, slot + 1))).is_ok()
    }

    /// The producer and the slot of the result of `chunk`, once it is published.
    pub(super) fn published(self, lane: Lane, chunk: u32) -> Option<(LocalRank, u32)> {
        let word = self.of_lane(lane)[CHUNKS + chunk as usize].load(Acquire);
        let (producer, slot) = unpack(decode(lane.number, word));
        Some((producer, slot.checked_sub(1)?))
    }

    /// How far `rank` has come with its reading. In a shared fold it is the number of chunks that it has copied out.
    pub(super) fn progress(self, lane: Lane, rank: LocalRank) -> u32 {
        decode(lane.number, self.of_rank(lane, rank)[PROGRESS].load(Acquire))
    }

    pub(super) fn set_progress(self, lane: Lane, rank: LocalRank, progress: u32) {
        self.of_rank(lane, rank)[PROGRESS].store(encode(lane.number, progress), Release);
    }

    /// Says that neither `rank` nor the agent, on its behalf, will touch the lane again.
    pub fn leave(self, lane: Lane, rank: LocalRank) {
        self.of_rank(lane, rank)[LEFT].store(encode(lane.number, 1), Release);
    }

    pub(super) fn has_left(self, lane: Lane, rank: LocalRank) -> bool {
        decode(lane.number, self.of_rank(lane, rank)[LEFT].load(Acquire)) == 1
    }
}
