//! Learns how a program uses the non-blocking collectives that only copy: how large they are, and whether it overlaps them
//! with other work. Their results are the same whoever does them, so what is learnt may decide whether they are offloaded.
//!
//! Each rank keeps a tally for each communicator. The ranks must change their choice at the same call, and a non-blocking
//! call may not wait for the others. So they agree in a *review*, which is one small allreduce at the end of a blocking
//! collective on that communicator.
//!
//! A review that only some ranks held would be matched with one of the program's own calls. Whether one is due therefore
//! depends only on calls that MPI has accepted, which must be the same on every rank. Offloaded calls need not be: after a
//! failure, one rank may give up sooner than another. For the same reason, a habit holds until the next review, however
//! many calls are offloaded by it.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use outboard::Collective;

use crate::lock;
use crate::report::Reason;
use crate::request_timer::Timing;

const COLLECTIVES: usize = Collective::ALL.len();
/// Offloading is worth a try if work fills this many thousandths of the time from post to completion.
const LEAST_WORK_PER_MILLE: i64 = 300;
/// It goes on while the share of work is at least this many hundredths of what it was on MPI. The work is the same, so a
/// smaller share means that the calls have become slower.
const LEAST_PERCENT_OF_MPI: i64 = 95;
/// It ends after this many bad reviews in a row. Fewer would not do, because the first calls on a buffer are slow.
const BAD_REVIEWS_TO_STOP: u32 = 3;
/// The most reviews between two tries.
const LONGEST_PAUSE: u32 = 256;
/// Reviews are spaced so that calls of about this many bytes in all lie between two. A smaller call than the second
/// constant counts as that large.
const BYTES_BETWEEN_REVIEWS: u64 = 16 << 20;
const LEAST_COUNTED_BYTES: u64 = 64 << 10;
/// The most blocking calls from one review to the next.
const LONGEST_INTERVAL: u64 = 64;
/// Taking a sample costs as much as a small call. So calls that are usually small, or have never been reviewed, are
/// *skimmed*: the first few after a review are sampled, and then one in many. That number is prime, so that it seldom falls in
/// step with a program's loop.
const FIRST_SAMPLES: u32 = 4;
const CALLS_FOR_EACH_SAMPLE: u32 = 31;
/// What a rank says in a review of a collective that it has not seen.
const NOT_SEEN: i64 = -1;

/// What a rank says in a review: the [summary](Seen::summary) of each collective, and then the counted bytes of all.
type Summaries = [i64; 2 * COLLECTIVES + 1];

/// What the ranks have agreed about one collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Habit {
    /// The mean size of its recently sampled calls, on the rank where that was greatest.
    pub bytes: u64,
    /// Whether the ranks overlap it with enough work to gain from offloading it.
    pub gains: bool,
}

/// A program makes one call at a time on a communicator, so the counters need no atomic additions.
#[derive(Default)]
pub struct Habits {
    /// Each is 0 until the collective has been reviewed. It is then the bytes times 4, plus 2 if it gains, plus 1.
    agreed: [AtomicU64; COLLECTIVES],
    /// Whether MPI has accepted a call that habits decide about. Until then there are no reviews.
    is_in_use: AtomicBool,
    /// How many more blocking calls that could hold a review go by without one.
    blocking_calls_to_skip: AtomicU32,
    /// By collective, the calls since the last review that were [skimmed](FIRST_SAMPLES).
    skimmed_calls: [AtomicU32; COLLECTIVES],
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    /// The number of blocking calls from the last review to the next.
    interval: u64,
    counted_bytes: u64,
    seen: [Seen; COLLECTIVES],
    /// By the collective's index and the power of four of its mean size.
    verdicts: BTreeMap<(usize, u32), Verdict>,
}

/// This rank's calls of one collective since the last review. Only the large ones are timed.
#[derive(Clone, Copy, Default)]
struct Seen {
    calls: u64,
    bytes: u64,
    work: Duration,
    inside: Duration,
}

/// Decides from the reviews whether calls of one collective and about one size gain from being offloaded.
#[derive(Clone, Copy)]
enum Verdict {
    /// It goes to MPI, until more than `pause` reviews have found enough work.
    OnMpi {
        found: u32,
        pause: u32,
    },
    Offloaded {
        work_on_mpi: i64,
        bad_reviews: u32,
        pause: u32,
    },
}

impl Default for Verdict {
    fn default() -> Self {
        Self::OnMpi { found: 0, pause: 0 }
    }
}

impl Verdict {
    fn gains(self) -> bool {
        matches!(self, Self::Offloaded { .. })
    }

    /// The verdict after a review that has found `work` thousandths of work. Each try that fails makes the pause before the
    /// next one longer, and each good review makes it shorter.
    fn after(self, work: i64) -> Self {
        match self {
            Self::OnMpi { .. } if work < LEAST_WORK_PER_MILLE => self,
            Self::OnMpi { found, pause } if found < pause => Self::OnMpi { found: found + 1, pause },
            Self::OnMpi { pause, .. } => Self::Offloaded { work_on_mpi: work, bad_reviews: 0, pause },
            Self::Offloaded { work_on_mpi, pause, .. }
                if work * 100 >= work_on_mpi * LEAST_PERCENT_OF_MPI =>
            {
                Self::Offloaded { work_on_mpi, bad_reviews: 0, pause: pause / 2 }
            }
            Self::Offloaded { work_on_mpi, bad_reviews, pause } if bad_reviews + 1 < BAD_REVIEWS_TO_STOP => {
                Self::Offloaded { work_on_mpi, bad_reviews: bad_reviews + 1, pause }
            }
            Self::Offloaded { pause, .. } => {
                Self::OnMpi { found: 0, pause: LONGEST_PAUSE.min(4 * pause + 1) }
            }
        }
    }
}

impl Seen {
    /// The mean size of the calls, and the thousandths of their time that work has filled.
    fn summary(&self, ranks_per_core: u32) -> [i64; 2] {
        let bytes = self.bytes.checked_div(self.calls).map(|bytes| bytes.min(u64::MAX / 4) as i64);
        // Ranks on one core take turns, so a rank spends the others' turns inside its wait.
        let work = self.work.as_nanos() * u128::from(ranks_per_core);
        let share = (1000 * work).checked_div((self.work + self.inside).as_nanos());
        [bytes.unwrap_or(NOT_SEEN), share.map_or(NOT_SEEN, |share| share as i64)]
    }
}

/// Whether the ranks normally wait for each other in the blocking form of a collective, so that a review delays them little.
#[inline(always)]
fn can_hold_review(collective: Collective) -> bool {
    use Collective::*;
    matches!(collective, Barrier | Allreduce | Allgather | Allgatherv | Alltoall)
}

impl Habits {
    /// The habit of a collective, once a review has covered it.
    #[inline]
    pub fn get(&self, collective: Collective) -> Option<Habit> {
        self.last_agreed(collective as usize)
    }

    #[inline]
    fn last_agreed(&self, index: usize) -> Option<Habit> {
        let word = self.agreed[index].load(Relaxed);
        (word != 0).then_some(Habit { bytes: word / 4, gains: word & 2 != 0 })
    }

    /// Whether a non-blocking call that goes to MPI for `reason` must be [counted](Self::count).
    #[inline(always)]
    pub fn wants_sample(&self, collective: Collective, reason: Reason) -> bool {
        match reason {
            // The reviews must start on every rank, even if the ranks have given different sizes.
            _ if !self.is_in_use.load(Relaxed) => true,
            Reason::Small(_) => false,
            Reason::NotReviewed | Reason::UsuallySmall(_) => {
                let calls = &self.skimmed_calls[collective as usize];
                let earlier = calls.load(Relaxed);
                calls.store(earlier.wrapping_add(1), Relaxed);
                earlier < FIRST_SAMPLES || earlier.is_multiple_of(CALLS_FOR_EACH_SAMPLE)
            }
            _ => true,
        }
    }

    /// Counts a non-blocking call that was offloaded or has been accepted by MPI.
    pub fn count(&self, collective: Collective, bytes: u64, is_offloaded: bool) {
        let mut tally = lock(&self.tally);
        let seen = &mut tally.seen[collective as usize];
        (seen.calls, seen.bytes) = (seen.calls + 1, seen.bytes.saturating_add(bytes));
        tally.counted_bytes = tally.counted_bytes.saturating_add(bytes.max(LEAST_COUNTED_BYTES));
        if !is_offloaded {
            self.is_in_use.store(true, Relaxed);
        }
    }

    pub fn add_timing(&self, collective: Collective, timing: Timing) {
        let seen = &mut lock(&self.tally).seen[collective as usize];
        (seen.work, seen.inside) = (seen.work + timing.work, seen.inside + timing.inside);
    }

    /// Whether a blocking call of `collective` must be [counted](Self::count_blocking).
    #[inline(always)]
    pub fn counts_blocking(&self, collective: Collective) -> bool {
        can_hold_review(collective) && self.is_in_use.load(Relaxed)
    }

    /// Counts a blocking call that MPI has completed, and returns whether a [review](Self::review) must follow.
    #[inline(always)]
    pub fn count_blocking(&self) -> bool {
        let to_skip = self.blocking_calls_to_skip.load(Relaxed);
        self.blocking_calls_to_skip.store(to_skip.saturating_sub(1), Relaxed);
        to_skip == 0
    }

    /// Agrees on the habits. `maximum` gives the maximum of each value over the ranks.
    ///
    /// The greatest share of work counts, because the rank that works longest is the one that the others wait for.
    #[cold]
    pub fn review<E>(
        &self,
        ranks_per_core: u32,
        maximum: impl FnOnce(Summaries) -> Result<Summaries, E>,
    ) -> Result<(), E> {
        // If the review fails, the error handler's own calls must not begin another.
        self.blocking_calls_to_skip.store(u32::MAX, Relaxed);
        let [summaries @ .., counted_bytes] = maximum(self.take_summaries(ranks_per_core))?;
        let mut tally = lock(&self.tally);
        for (index, &[bytes, work]) in summaries.as_chunks().0.iter().enumerate() {
            let earlier = self.last_agreed(index);
            let Some(bytes) = u64::try_from(bytes).ok().or(earlier.map(|habit| habit.bytes)) else {
                continue;
            };
            let verdict = tally.verdicts.entry((index, bytes.max(1).ilog(4))).or_default();
            // After a change of size, the calls may have gone another way than the verdict for their size would have sent them.
            if work != NOT_SEEN && verdict.gains() == earlier.is_some_and(|habit| habit.gains) {
                *verdict = verdict.after(work);
            }
            self.agreed[index].store(bytes * 4 + u64::from(verdict.gains()) * 2 + 1, Relaxed);
        }
        // The interval grows gradually, so that a short job gains too.
        let interval = tally.interval.max(1);
        let wanted = interval * BYTES_BETWEEN_REVIEWS / (counted_bytes as u64).max(1);
        tally.interval = wanted.min(2 * interval).min(LONGEST_INTERVAL);
        self.blocking_calls_to_skip.store(tally.interval.saturating_sub(1) as u32, Relaxed);
        Ok(())
    }

    /// Returns what this rank has seen since the last review, and starts a new tally.
    fn take_summaries(&self, ranks_per_core: u32) -> Summaries {
        let mut tally = lock(&self.tally);
        let seen = std::mem::take(&mut tally.seen).map(|seen| seen.summary(ranks_per_core));
        // Few of the skimmed calls have been sampled, so each counts as large as its collective usually is.
        let skimmed_bytes = self.skimmed_calls.iter().enumerate().map(|(index, calls)| {
            let usual = self.last_agreed(index).map_or(0, |habit| habit.bytes);
            usual.max(LEAST_COUNTED_BYTES).saturating_mul(calls.swap(0, Relaxed).into())
        });
        let counted_bytes =
            std::mem::take(&mut tally.counted_bytes).max(skimmed_bytes.fold(0, u64::saturating_add));
        let counted_bytes = counted_bytes.try_into().unwrap_or(i64::MAX);
        std::array::from_fn(|index| seen.as_flattened().get(index).copied().unwrap_or(counted_bytes))
    }
}

#[cfg(test)]
mod tests {
    use Collective::*;

    use super::*;

    /// Makes one call on a rank that has its core to itself, with times in microseconds.
    fn call(habits: &Habits, collective: Collective, bytes: u64, work: u64, inside: u64) {
        let [work, inside] = [work, inside].map(Duration::from_micros);
        habits.count(collective, bytes, false);
        habits.add_timing(collective, Timing { work, inside, ..Timing::default() });
    }

    fn review_alone(habits: &Habits, ranks_per_core: u32) {
        habits.review(ranks_per_core, Ok::<_, ()>).unwrap();
    }

    fn gains_after(habits: &Habits, work: u64, inside: u64) -> bool {
        call(habits, Bcast, 1 << 20, work, inside);
        review_alone(habits, 1);
        habits.get(Bcast).unwrap().gains
    }

    #[test]
    fn the_ranks_take_the_greatest_mean_size_and_share_of_work() {
        let (root, other) = (Habits::default(), Habits::default());
        for bytes in [1000, 3000] {
            call(&root, Gatherv, bytes, 0, 100);
            call(&other, Gatherv, 8, 50, 50);
        }
        assert_eq!(root.get(Gatherv), None);
        let with_the_other = |first: Summaries| {
            let mut all = first;
            other.review(1, |second| {
                all = std::array::from_fn(|at| first[at].max(second[at]));
                Ok::<_, ()>(all)
            })?;
            Ok::<_, ()>(all)
        };
        root.review(1, with_the_other).unwrap();
        let agreed = Some(Habit { bytes: 2000, gains: true });
        assert_eq!([root.get(Gatherv), other.get(Gatherv), root.get(Bcast)], [agreed, agreed, None]);
        review_alone(&root, 1);
        assert_eq!(root.get(Gatherv), agreed);
    }

    #[test]
    fn ranks_that_share_a_core_count_each_others_work() {
        for (ranks_per_core, gains) in [(1, false), (2, true)] {
            let habits = Habits::default();
            call(&habits, Bcast, 1 << 20, 25, 75);
            review_alone(&habits, ranks_per_core);
            assert_eq!(habits.get(Bcast).unwrap().gains, gains);
        }
    }

    #[test]
    fn offloading_that_makes_the_calls_slower_is_tried_ever_less() {
        let habits = Habits::default();
        assert!(!gains_after(&habits, 25, 75));
        for pause in [0, 1, 5, 21, 85, 256, 256] {
            assert_eq!((0..).find(|_| gains_after(&habits, 50, 50)), Some(pause));
            assert_eq!([(); 3].map(|()| gains_after(&habits, 50, 60)), [true, true, false]);
        }
    }

    #[test]
    fn offloading_that_gains_outlasts_a_few_slow_calls_and_wins_back_its_credit() {
        let habits = Habits::default();
        for _ in 0..3 {
            assert_eq!((0..).find(|_| gains_after(&habits, 50, 50)).map(|pause| pause <= 1), Some(true));
            assert!([500, 500, 10, 500, 500, 10].into_iter().all(|inside| gains_after(&habits, 50, inside)));
            assert_eq!([(); 3].map(|()| gains_after(&habits, 0, 60)), [true, true, false]);
        }
    }

    #[test]
    fn each_size_has_a_verdict_of_its_own() {
        let habits = Habits::default();
        let gains_when_large = |work, inside| {
            call(&habits, Bcast, 64 << 20, work, inside);
            review_alone(&habits, 1);
            habits.get(Bcast).unwrap().gains
        };
        assert_eq!(
            [50, 60, 60, 60].map(|inside| gains_after(&habits, 50, inside)),
            [true, true, true, false]
        );
        assert!(gains_when_large(50, 50) && gains_when_large(50, 1));
        assert!(!gains_after(&habits, 50, 1) && gains_when_large(50, 50));
    }

    #[test]
    fn reviews_begin_early_and_are_rarer_for_smaller_calls() {
        for (bytes, expected) in [(8, [1, 2, 4, 64]), (1 << 20, [1, 2, 4, 16]), (64 << 20, [1; 4])] {
            let habits = Habits::default();
            let calls_until_review = |_| {
                let calls = (1..).find(|_| {
                    habits.count(Alltoallv, bytes, false);
                    habits.count_blocking()
                });
                review_alone(&habits, 1);
                calls.unwrap()
            };
            let calls: [u32; 12] = std::array::from_fn(calls_until_review);
            assert_eq!([calls[0], calls[1], calls[2], calls[11]], expected);
        }
    }

    #[test]
    fn few_skimmed_calls_are_sampled_once_the_reviews_have_started() {
        let habits = Habits::default();
        let samples = |reason| (0..100).filter(|_| habits.wants_sample(Gatherv, reason)).count();
        assert_eq!(samples(Reason::Small(8)), 100);
        habits.count(Gatherv, 8, false);
        assert_eq!([Reason::Small(8), Reason::NotReviewed, Reason::NoGain].map(samples), [0, 7, 100]);
        review_alone(&habits, 1);
        assert!(habits.wants_sample(Gatherv, Reason::UsuallySmall(8)));
    }

    #[test]
    fn calls_that_are_not_sampled_bring_the_next_review_nearer_too() {
        let habits = Habits::default();
        habits.count(Gatherv, 1 << 20, false);
        let calls_until_review = |_| {
            review_alone(&habits, 1);
            (1..).find(|_| {
                habits.wants_sample(Gatherv, Reason::UsuallySmall(4 << 20));
                habits.count_blocking()
            })
        };
        assert_eq!((0..10).map(calls_until_review).max(), Some(Some(16)));
    }

    #[test]
    fn only_a_call_that_mpi_has_accepted_starts_the_reviews() {
        let habits = Habits::default();
        habits.count(Bcast, 1 << 20, true);
        assert!(!habits.counts_blocking(Barrier));
        habits.count(Bcast, 8, false);
        assert!(habits.counts_blocking(Barrier) && !habits.counts_blocking(Bcast));
    }
}
