//! Paces a wait for the agent, during which MPI must go on making progress: another rank may be unable to reach the
//! collective until this one has taken a message.

use std::time::{Duration, Instant};

use outboard_driver::Spin;
use rustix::time::{ClockId, clock_gettime};

use crate::layer::Layer;

/// Naps grow with the wait, between these. The agent ends one early, but a message for this rank does not.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_micros(500);
/// If MPI takes this much CPU time for one turn, it is moving data, and gets further turns at once.
const BUSY_TURN: Duration = Duration::from_micros(20);

pub struct Pace<'a> {
    layer: &'a Layer,
    spin: Spin,
    napping_since: Option<Instant>,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl<'a> Pace<'a> {
    #[inline]
    pub fn new(layer: &'a Layer) -> Self {
        Self { layer, spin: Spin::new(layer.spin), napping_since: None }
    }

    /// Gives MPI a turn, and says for how long the caller may then sleep.
    #[inline]
    pub fn turn(&mut self) -> Option<Duration> {
        if self.spin.again() {
            self.layer.drive();
            return None;
        }
        let before = cpu_time();
        self.layer.drive();
        if cpu_time() - before >= BUSY_TURN {
            self.spin.reset();
            return None;
        }
        Some(
            (self.napping_since.get_or_insert_with(Instant::now).elapsed() / 16)
                .clamp(SHORTEST_NAP, LONGEST_NAP),
        )
    }
}
