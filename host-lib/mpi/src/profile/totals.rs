//! The sums of one row of the profile, and the estimate of the time spent waiting for late ranks.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    pub calls: u64,
    pub bytes: u64,
    pub inside: Duration,
    pub between: Duration,
    /// A histogram of the calls' times inside MPI: the number of calls in each bucket, and their total time.
    buckets: BTreeMap<u32, (u64, Duration)>,
}

/// There are four buckets for each doubling of the time.
fn bucket(time: Duration) -> u32 {
    let nanoseconds = (time.as_nanos() as u64).max(4);
    let exponent = nanoseconds.ilog2();
    4 * exponent + (nanoseconds >> (exponent - 2)) as u32 % 4
}

impl Totals {
    pub fn add(&mut self, bytes: u64, inside: Duration, between: Duration) {
        self.calls += 1;
        self.bytes = self.bytes.saturating_add(bytes);
        self.inside += inside;
        self.between += between;
        self.add_to_bucket(bucket(inside), 1, inside);
    }

    fn add_to_bucket(&mut self, index: u32, calls: u64, time: Duration) {
        let bucket = self.buckets.entry(index).or_default();
        *bucket = (bucket.0 + calls, bucket.1 + time);
    }

    pub fn merge(&mut self, other: Self) {
        self.calls += other.calls;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.inside += other.inside;
        self.between += other.between;
        other.buckets.into_iter().for_each(|(index, (calls, time))| self.add_to_bucket(index, calls, time));
    }

    /// Estimates the time that ranks spent waiting for each other, from the totals of all ranks.
    ///
    /// In each collective the last rank to arrive waits for nobody. So one call in `comm_size` shows the time of the
    /// collective itself, and those are the shortest calls. Whatever exceeds their median counts as waiting. This needs
    /// no added barrier and no common clock.
    pub fn late_seconds(&self, comm_size: u32) -> f64 {
        let (median_position, mut seen) = (self.calls / (2 * u64::from(comm_size.max(1))), 0);
        let mut buckets = self.buckets.values().map(|&(calls, time)| (calls, time.as_secs_f64()));
        let median = buckets.find(|(calls, _)| {
            seen += calls;
            seen > median_position
        });
        let unhindered = median.map_or(0.0, |(calls, seconds)| seconds / calls as f64);
        let late = buckets.fold(0.0, |sum, (calls, seconds)| sum + seconds - calls as f64 * unhindered);
        late.clamp(0.0, self.inside.as_secs_f64())
    }
}
