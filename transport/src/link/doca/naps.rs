//! How long to sleep when nothing will end the sleep.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_micros(20);
const LONGEST: Duration = Duration::from_millis(50);

/// A nap is an eighth of the time since anything happened, so it delays little and an idle process costs little.
#[derive(Default)]
pub struct Naps(Option<(u64, Instant)>);

impl Naps {
    /// `activity` is a count that changes whenever something happens.
    pub fn next(&mut self, activity: u64) -> Duration {
        self.0.take_if(|(seen, _)| *seen != activity);
        let (_, since) = self.0.get_or_insert_with(|| (activity, Instant::now()));
        (since.elapsed() / 8).clamp(SHORTEST, LONGEST)
    }
}
