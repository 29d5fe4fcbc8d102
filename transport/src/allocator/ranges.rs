//! A set of free address ranges, which finds the best fit and joins neighbours.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub(super) struct FreeRanges {
    /// The end of each range, by its start.
    ends: BTreeMap<usize, usize>,
    /// The length and the start of each range.
    by_length: BTreeSet<(usize, usize)>,
    bytes: usize,
}

impl FreeRanges {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds `range`, joins it with those of its neighbours that lie in `segment`, and returns the joined range.
    pub fn add(&mut self, mut range: Range<usize>, segment: &Range<usize>) -> Range<usize> {
        let before = self.ends.range(segment.start..range.start).next_back();
        if let Some((&start, _)) = before.filter(|&(_, &end)| end == range.start) {
            self.remove(start..range.start);
            range.start = start;
        }
        if let Some(&end) = self.ends.get(&range.end).filter(|_| range.end < segment.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range.clone());
        range
    }

    /// Takes `bytes` at a multiple of `alignment` from the shortest range that holds them, and returns their start.
    pub fn take(&mut self, bytes: usize, alignment: usize) -> Option<usize> {
        let (range, start) = self.by_length.range((bytes, 0)..).find_map(|&(length, start)| {
            let aligned = start.checked_next_multiple_of(alignment)?;
            (aligned - start <= length - bytes).then_some((start..start + length, aligned))
        })?;
        self.remove(range.clone());
        self.insert(range.start..start);
        self.insert(start + bytes..range.end);
        Some(start)
    }

    /// Takes up to `bytes` from the end of the shortest range, which is the least likely to serve a request.
    pub fn take_least_useful(&mut self, bytes: usize) -> Option<Range<usize>> {
        let &(length, start) = self.by_length.first()?;
        let (cut, end) = (start + length.saturating_sub(bytes), start + length);
        self.remove(start..end);
        self.insert(start..cut);
        Some(cut..end)
    }

    /// Removes a range that is in the set as a whole.
    pub fn remove(&mut self, range: Range<usize>) {
        self.ends.remove(&range.start);
        self.by_length.remove(&(range.len(), range.start));
        self.bytes -= range.len();
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_length.insert((range.len(), range.start));
            self.bytes += range.len();
        }
    }
}
