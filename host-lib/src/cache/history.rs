//! Remembers which ranges calls have used, and decides when one is worth huge pages or a lasting registration.
//!
//! It knows only addresses, so it is a guess about speed and never about safety. A program that frees and allocates a
//! buffer around each call shows the same range every time, and gains from neither. So both are tried ever more rarely
//! while they do not pay.

use std::collections::HashMap;
use std::ops::Range;

/// The history starts afresh when it holds this many ranges.
const MAX_RANGES: usize = 4096;
/// The most uses between two tries.
const LONGEST_BACK_OFF: u32 = 1024;

#[derive(Default)]
pub(super) struct History(HashMap<Range<usize>, RangeCounts>);

#[derive(Default)]
struct RangeCounts {
    /// The uses that found no cached registration.
    misses: u32,
    /// Those since the last use that found one. That use counts as the first.
    recent_misses: u32,
}

/// What is worth doing for one use of a range.
pub(super) struct Advice {
    pub use_huge_pages: bool,
    pub keep_registration: bool,
}

impl History {
    pub fn record_miss(&mut self, range: Range<usize>) -> Advice {
        if self.0.len() >= MAX_RANGES && !self.0.contains_key(&range) {
            self.0.clear();
        }
        let RangeCounts { misses, recent_misses } = self.0.entry(range).or_default();
        (*misses, *recent_misses) = (misses.wrapping_add(1), recent_misses.wrapping_add(1));
        Advice {
            use_huge_pages: matches!(*misses, 2 | 16 | 128) || misses.is_multiple_of(LONGEST_BACK_OFF),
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
        let advice: Vec<Advice> = (0..3000).map(|_| history.record_miss(0..9)).collect();
        let uses = |chosen: fn(&Advice) -> bool| -> Vec<u32> {
            (1..).zip(&advice).filter(|(_, advice)| chosen(advice)).map(|(count, _)| count).collect()
        };
        assert_eq!(uses(|advice| advice.use_huge_pages), [2, 16, 128, 1024, 2048]);
        assert_eq!(
            uses(|advice| advice.keep_registration),
            [2, 3, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048]
        );
        history.record_hit(&(0..9));
        assert!(history.record_miss(0..9).keep_registration && !history.record_miss(0..10).keep_registration);
    }

    #[test]
    fn the_history_is_bounded() {
        let mut history = History::default();
        (0..3 * MAX_RANGES).for_each(|start| _ = history.record_miss(start..start + 1));
        assert_eq!(history.0.len(), MAX_RANGES);
    }
}
