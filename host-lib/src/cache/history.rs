//! Remembers which ranges calls have used, and decides when one is worth huge pages or a lasting registration.
//!
//! It knows only addresses and the process's count of page faults, so it is a guess about speed and never about safety.
//! A program that frees and allocates a buffer around each call shows the same range every time, and gains from neither.
//! So both are tried ever more rarely while they do not pay. A program that does so only between its phases also shows
//! the same range, and needs huge pages again in each phase.

use std::collections::HashMap;
use std::ops::Range;

/// The history starts afresh when it holds this many ranges.
const MAX_RANGES: usize = 4096;
/// The most uses between two tries.
const LONGEST_BACK_OFF: u32 = 1024;
/// Huge pages have paid for their making after this many more uses.
const PAYING_USES: u32 = 4;

#[derive(Default)]
pub(super) struct History(HashMap<Range<usize>, RangeCounts>);

#[derive(Default)]
struct RangeCounts {
    /// The uses that found no cached registration.
    misses: u32,
    /// Those since the last use that found one. That use counts as the first.
    recent_misses: u32,
    streak: Streak,
}

/// The latest uses of a range, between which the process had too few page faults to have replaced the range's pages.
#[derive(Default)]
struct Streak {
    uses: u32,
    page_faults: u64,
    /// How many streaks in a row have ended before their huge pages had paid. Each doubles the uses that the next needs.
    disappointments: u32,
}

impl Streak {
    /// Counts a use of a range of `pages`. Returns whether the range should now get huge pages.
    fn extend(&mut self, pages: u64, page_faults: u64) -> bool {
        if page_faults.wrapping_sub(std::mem::replace(&mut self.page_faults, page_faults)) >= pages / 2 {
            match self.uses.checked_sub(self.uses_needed()) {
                Some(PAYING_USES..) => self.disappointments = 0,
                Some(_) if self.uses_needed() < LONGEST_BACK_OFF => self.disappointments += 1,
                _ => {}
            }
            self.uses = 0;
        }
        self.uses = self.uses.saturating_add(1);
        self.uses == self.uses_needed()
    }

    fn uses_needed(&self) -> u32 {
        2 << self.disappointments
    }
}

/// What is worth doing for one use of a range.
pub(super) struct Advice {
    pub use_huge_pages: bool,
    pub keep_registration: bool,
}

impl History {
    /// `page_faults` is the process's count, or `None` for a range that is too short for a huge page.
    pub fn record_miss(&mut self, range: Range<usize>, page_faults: Option<u64>) -> Advice {
        if self.0.len() >= MAX_RANGES && !self.0.contains_key(&range) {
            self.0.clear();
        }
        let pages = (range.len() / rustix::param::page_size()) as u64;
        let RangeCounts { misses, recent_misses, streak } = self.0.entry(range).or_default();
        (*misses, *recent_misses) = (misses.wrapping_add(1), recent_misses.wrapping_add(1));
        Advice {
            // The faults may all be in other memory, so a range that never has a streak is still tried now and then.
            use_huge_pages: page_faults.is_some_and(|faults| streak.extend(pages, faults))
                || matches!(*misses, 2 | 16 | 128)
                || misses.is_multiple_of(LONGEST_BACK_OFF),
            keep_registration: matches!(*recent_misses, 2..=4 | 8 | 16 | 32 | 64 | 128 | 256 | 512)
                || recent_misses.is_multiple_of(LONGEST_BACK_OFF),
        }
    }

    pub fn record_hit(&mut self, range: &Range<usize>) {
        if let Some(counts) = self.0.get_mut(range) {
            counts.recent_misses = 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_never_hits_is_tried_ever_more_rarely_and_a_hit_restores_it() {
        let mut history = History::default();
        let advice: Vec<Advice> = (0..3000).map(|_| history.record_miss(0..9, None)).collect();
        let uses = |chosen: fn(&Advice) -> bool| -> Vec<u32> {
            (1..).zip(&advice).filter(|(_, advice)| chosen(advice)).map(|(count, _)| count).collect()
        };
        assert_eq!(uses(|advice| advice.use_huge_pages), [2, 16, 128, 1024, 2048]);
        assert_eq!(
            uses(|advice| advice.keep_registration),
            [2, 3, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048]
        );
        history.record_hit(&(0..9));
        assert!(
            history.record_miss(0..9, None).keep_registration
                && !history.record_miss(0..10, None).keep_registration
        );
    }

    /// The uses at which a range gets huge pages, if it is allocated anew for each phase. `phases` has their uses.
    fn huge_page_uses(phases: &[usize]) -> Vec<u64> {
        let (mut history, pages) = (History::default(), 1000);
        let range = 0..pages as usize * rustix::param::page_size();
        let allocations = (1..).zip(phases).flat_map(|(phase, &uses)| std::iter::repeat_n(phase, uses));
        let mut gets_huge_pages = |faults| history.record_miss(range.clone(), Some(faults)).use_huge_pages;
        (1..)
            .zip(allocations)
            .filter(|(count, phase)| gets_huge_pages(phase * pages + count))
            .map(|(count, _)| count)
            .collect()
    }

    #[test]
    fn a_range_that_is_allocated_anew_gets_huge_pages_again_only_while_they_pay() {
        assert_eq!(huge_page_uses(&[100]), [2, 16]);
        assert_eq!(huge_page_uses(&[25; 4]), [2, 16, 27, 52, 77]);
        assert_eq!(huge_page_uses(&[4; 25]), [2, 8, 16]);
        assert_eq!(huge_page_uses(&[1; 100]), [2, 16]);
        assert_eq!(huge_page_uses(&[2, 8, 3]), [2, 6, 12]);
    }

    #[test]
    fn the_history_is_bounded() {
        let mut history = History::default();
        (0..3 * MAX_RANGES).for_each(|start| _ = history.record_miss(start..start + 1, None));
        assert_eq!(history.0.len(), MAX_RANGES);
    }
}
