//! Shares a driver's time between teams with large collectives and teams with small ones.
//!
//! Equal turns are not equal time. A turn of a large collective moves a whole chunk, and a small collective needs a few
//! turns that each take next to nothing, so it would spend nearly all its time waiting for chunks. Nor can it be given
//! more turns, since between two of them it waits for a rank or a peer. The engine therefore *pauses* the large
//! collectives while it expects work for a small one, as an anticipatory disk scheduler does.
//!
//! Large collectives earn the pauses: each stretch of time that they use adds as much *credit*, and a pause spends it.
//! So they are never paused for longer than they have run.

use outboard_proto::MESSAGE_BYTES;

use crate::TeamKey;
use crate::time::{MILLISECOND, Nanos};

/// A collective is small if none of its buffers is longer than this, and large if one is at least `LARGE_BYTES` long.
const SMALL_BYTES: u64 = MESSAGE_BYTES as u64;
const LARGE_BYTES: u64 = 256 << 10;
/// The most credit, and so the longest pause.
const MAX_CREDIT: Nanos = MILLISECOND;
/// A small collective that has not ended this long after a post is taken to wait for a late rank.
const OPEN_TIME: Nanos = MILLISECOND;
/// If a small collective was posted this soon after the previous one ended, the next is awaited for as long.
const THINK_TIME: Nanos = 50_000;

/// Whether a collective whose longest buffer has `bytes` is paused for small ones.
#[inline]
pub(crate) fn is_large(bytes: u64) -> bool {
    bytes >= LARGE_BYTES
}

#[derive(Default)]
pub(crate) struct TimeShare {
    /// If not, no small collective is ever expected.
    pub is_enabled: bool,
    now: Nanos,
    credit: Nanos,
    /// Whether large collectives have worked, and whether they have been paused, since the time was last set.
    has_worked: bool,
    has_paused: bool,
    /// The team that has most recently posted a small collective, for as long as it has an open one.
    small_team: Option<TeamKey>,
    /// When that team last had none, and whether it then posted within the think time.
    idle_since: Nanos,
    is_prompt: bool,
    /// Work for a small collective is expected until then.
    expected_until: Nanos,
}

impl TimeShare {
    /// Sets the time, and charges what has passed to the large collectives or to their pause.
    #[inline]
    pub fn set_time(&mut self, now: Nanos) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.now, now));
        if self.has_worked {
            self.credit = (self.credit + elapsed).min(MAX_CREDIT);
        } else if self.has_paused {
            self.credit = self.credit.saturating_sub(elapsed);
        }
        (self.has_worked, self.has_paused) = (false, false);
    }

    /// Notes a post. `bytes` is the longest buffer of the post and of its team's oldest open operation.
    #[inline]
    pub fn on_post(&mut self, team: TeamKey, bytes: u64) {
        if bytes <= SMALL_BYTES && self.is_enabled {
            if self.small_team.replace(team).is_none() {
                self.is_prompt = self.now < self.idle_since + THINK_TIME;
            }
            self.expected_until = self.now + OPEN_TIME;
        } else if self.small_team.is_none_or(|small| small == team) {
            // This may be the program that was awaited, going on to a larger collective.
            (self.small_team, self.expected_until) = (None, 0);
        }
    }

    /// Notes that `team` has no open operation.
    #[inline]
    pub fn on_idle(&mut self, team: TeamKey) {
        if self.small_team == Some(team) {
            (self.small_team, self.idle_since) = (None, self.now);
            self.expected_until = self.now + if self.is_prompt { THINK_TIME } else { 0 };
        }
    }

    #[inline]
    pub fn expects_small(&self) -> bool {
        self.now < self.expected_until
    }

    /// Whether large collectives must wait now. Work that has not been timed yet counts as credit.
    #[inline]
    pub fn pauses_large(&self) -> bool {
        self.expects_small() && (self.credit > 0 || self.has_worked)
    }

    #[inline]
    pub fn on_large_work(&mut self) {
        self.has_worked = true;
    }

    pub fn on_pause(&mut self) {
        self.has_paused = true;
    }

    /// The earliest time at which the present pause may end.
    #[inline]
    pub fn pause_end(&self) -> Option<Nanos> {
        self.has_paused.then(|| self.expected_until.clamp(self.now, self.now + self.credit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: TeamKey = TeamKey(0);
    const US: Nanos = 1000;

    /// Runs a large collective, whose turns take 100 µs, beside small ones that each take 10 µs of the driver's time and
    /// are `gap` apart. Returns how long each small one took, and the large one's share of the time in percent.
    fn beside_a_large_one(gap: Nanos) -> (Vec<Nanos>, Nanos) {
        let mut share = TimeShare { is_enabled: true, ..TimeShare::default() };
        let (mut now, mut posted, mut left, mut large_time, mut times) = (0, 0, 0, 0, Vec::new());
        while times.len() < 1000 {
            share.set_time(now);
            if left == 0 && now >= posted {
                share.on_post(SMALL, 8);
                left = 10;
            }
            if left == 1 {
                share.on_idle(SMALL);
                times.push(now + US - posted);
                posted = now + US + gap;
            }
            left -= u32::from(left > 0);
            if share.pauses_large() {
                share.on_pause();
            } else {
                share.on_large_work();
                (now, large_time) = (now + 100 * US, large_time + 100 * US);
            }
            now += US;
        }
        times.sort_unstable();
        (times, 100 * large_time / now)
    }

    #[test]
    fn a_loop_of_small_collectives_gets_half_of_the_time() {
        let (times, large_percent) = beside_a_large_one(2 * US);
        assert_eq!(times[times.len() / 2], 10 * US);
        assert!((49..=51).contains(&large_percent), "{large_percent}");
    }

    #[test]
    fn a_small_collective_that_comes_seldom_waits_for_one_turn_and_is_not_awaited() {
        let (times, large_percent) = beside_a_large_one(1000 * US);
        assert!(times[times.len() - 2] <= 212 * US && times[times.len() / 2] <= 111 * US, "{times:?}");
        assert!(large_percent >= 97, "{large_percent}");
    }

    #[test]
    fn neither_a_late_rank_nor_a_program_s_own_barrier_keeps_a_large_collective_paused() {
        let mut share = TimeShare { is_enabled: true, credit: MAX_CREDIT, ..TimeShare::default() };
        share.on_post(SMALL, 0);
        assert!(share.pauses_large());
        share.set_time(OPEN_TIME);
        assert!(!share.pauses_large());

        for large_team in [SMALL, TeamKey(1)] {
            for _ in 0..2 {
                share.on_post(SMALL, 0);
                share.on_idle(SMALL);
            }
            assert!(share.pauses_large());
            share.on_post(large_team, LARGE_BYTES);
            assert!(!share.pauses_large());
        }
    }
}
