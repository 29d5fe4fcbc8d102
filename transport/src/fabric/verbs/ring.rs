//! The arithmetic of a message ring, which one end writes and the other reads.
//!
//! Messages travel in batches. A batch is one RDMA WRITE WITH IMMEDIATE. The low half of the immediate value is the
//! batch's length, and the high half returns credits for the opposite direction. A credit stands for one 256-byte unit
//! of the ring and one posted receive. Every batch with messages spends at least one, so a sender neither overwrites
//! unread messages nor finds the receiver without a receive.

use outboard_proto::{Header, MESSAGE_BYTES};

const UNIT_BYTES: usize = 256;
/// The units in each ring of a shared connection, and in each of a team's own, which carry only the headers of puts.
pub(super) const MOST_UNITS: u32 = 256;
pub(super) const FEWEST_UNITS: u32 = 64;

/// The longest batch. It is also the room after the last unit, into which a batch runs instead of wrapping.
const BATCH_BYTES: usize = 8192;

// No deadlock: when a sender lacks the credits for a batch, the receiver will owe enough to return them unasked.
const _: () = assert!(size_of::<Header>() + MESSAGE_BYTES <= BATCH_BYTES);
const _: () = assert!(units(BATCH_BYTES) <= FEWEST_UNITS / 2);

const fn units(bytes: usize) -> u32 {
    bytes.div_ceil(UNIT_BYTES) as u32
}

/// One end's view of the two rings of a connection.
#[derive(Debug)]
pub(super) struct RingState {
    /// The length of each ring, which is a power of two.
    units: u32,
    /// The unit at which the next batch starts, each way.
    outgoing: u32,
    incoming: u32,
    /// Free units of the peer's ring.
    credits: u32,
    /// Units of this end's ring that have been read, and whose credits have not been returned.
    owed: u32,
}

impl RingState {
    pub fn new(units: u32) -> Self {
        assert!(units.is_power_of_two() && (FEWEST_UNITS..=MOST_UNITS).contains(&units));
        Self { units, outgoing: 0, incoming: 0, credits: units, owed: 0 }
    }

    /// The memory that each ring takes.
    #[inline]
    pub fn ring_bytes(&self) -> usize {
        self.units as usize * UNIT_BYTES + BATCH_BYTES
    }

    /// Where the next batch starts, and how long it may be.
    #[inline]
    pub fn room(&self) -> (usize, usize) {
        (self.outgoing as usize * UNIT_BYTES, BATCH_BYTES.min(self.credits as usize * UNIT_BYTES))
    }

    /// Spends the credits for a batch of `bytes`, which fits the room, and returns its immediate value.
    #[inline]
    pub fn send(&mut self, bytes: usize) -> u32 {
        self.credits -= units(bytes);
        self.outgoing = (self.outgoing + units(bytes)) & (self.units - 1);
        std::mem::take(&mut self.owed) << 16 | bytes as u32
    }

    /// Whether an empty batch is due, to return credits. That is so once half are owed, so at most two empty batches are
    /// ever unread.
    #[inline]
    pub fn must_return_credits(&self) -> bool {
        self.owed >= self.units / 2
    }

    /// Where the batch with this immediate value lies, and its length. `None` if the peer broke the rules.
    #[inline]
    pub fn receive(&mut self, immediate: u32) -> Option<(usize, usize)> {
        let (at, bytes) = (self.incoming as usize * UNIT_BYTES, (immediate & 0xffff) as usize);
        let (credits, owed) = (self.credits + (immediate >> 16), self.owed + units(bytes));
        (bytes <= BATCH_BYTES && credits <= self.units && owed <= self.units).then(|| {
            (self.credits, self.owed, self.incoming) =
                (credits, owed, (self.incoming + units(bytes)) & (self.units - 1));
            (at, bytes)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Two ends send at random, and read late. No batch overlaps an unread one, the receives suffice, and
    /// once everything is read each end can send the longest batch.
    #[test]
    fn batches_never_overlap_and_credits_always_return() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let units = [MOST_UNITS, FEWEST_UNITS][seed as usize / 2 % 2];
            let mut ends = [RingState::new(units), RingState::new(units)];
            let mut unread: [VecDeque<(usize, usize, u32)>; 2] = Default::default();
            let (longest, sends_in_8, mut starved) = ([100, BATCH_BYTES][seed as usize % 2], 6, 0);
            for step in 0..6000 {
                let (me, is_draining) = (random.usize(..2), step >= 4000);
                let (at, room) = ends[me].room();
                let bytes = if !is_draining && random.u32(..8) < sends_in_8 {
                    random.usize(1..=longest)
                } else {
                    if let Some((at, bytes, immediate)) = unread[me].pop_front() {
                        assert_eq!(ends[me].receive(immediate), Some((at, bytes)));
                    }
                    0
                };
                starved += u32::from(bytes > room);
                if bytes <= room && (bytes > 0 || ends[me].must_return_credits()) {
                    let clear =
                        |&(other, len, _): &(_, _, _)| len == 0 || other + len <= at || at + bytes <= other;
                    assert!(
                        at + bytes <= ends[me].ring_bytes()
                            && (bytes == 0 || unread[1 - me].iter().all(clear))
                    );
                    unread[1 - me].push_back((at, bytes, ends[me].send(bytes)));
                    assert!(unread[1 - me].len() <= units as usize + 2);
                }
            }
            assert!(starved > 0, "seed {seed} never ran out of credits");
            assert!(ends.iter().all(|end| end.room().1 == BATCH_BYTES), "seed {seed}: {ends:?}");
        }
    }

    #[test]
    fn a_peer_that_breaks_the_rules_is_caught() {
        assert_eq!(RingState::new(MOST_UNITS).receive(BATCH_BYTES as u32 + 1), None);
        assert_eq!(RingState::new(MOST_UNITS).receive(1 << 16), None);
        let mut flooded = RingState::new(MOST_UNITS);
        assert_eq!((0..).take_while(|_| flooded.receive(1).is_some()).count(), MOST_UNITS as usize);
    }
}
