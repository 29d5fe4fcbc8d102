//! Explains an offloaded call that other ranks do not join.
//!
//! Ranks that give one collective different sizes may fall on the two sides of a threshold. Some then wait for the agent
//! and the others for MPI, and neither can detect the mistake. MPI allows a rank to be arbitrarily late, so the layer
//! does not fail the call. It names the missing ranks, once for each process.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use outboard::{Collective, Team};
use outboard_mpi_formats::{Form, Threshold, has_agreed_size};
use outboard_proto::{Ranks, format_bytes};

use crate::layer::Layer;
use crate::offload_plan::OffloadPlan;
use crate::print_message;

const WARNING_DELAY: Duration = Duration::from_secs(10);
/// Each rank waits this much longer than the one before, so that the ranks do not all ask their agents at once.
const DELAY_FOR_EACH_RANK: Duration = Duration::from_millis(10);
/// Of the ranks that have posted the call, only the root and this many of the lowest print the warning.
const SPEAKING_RANKS: usize = 4;
const POLLS_BETWEEN_CLOCK_READINGS: u32 = 64;

static HAS_WARNED: AtomicBool = AtomicBool::new(false);

/// Measures how long a rank has been polling for one call.
pub struct StallWatch {
    collective: Collective,
    form: Form,
    threshold: Threshold,
    root: usize,
    polls: u32,
    since: Option<Instant>,
}

impl StallWatch {
    #[inline]
    pub fn new(plan: &OffloadPlan) -> Self {
        let OffloadPlan { collective, form, threshold, root, .. } = *plan;
        Self { collective, form, threshold, root, polls: 0, since: None }
    }

    #[inline]
    pub fn restart(&mut self) {
        (self.polls, self.since) = (0, None);
    }

    /// Records a poll that found the call unfinished. `members` has the team's ranks in `MPI_COMM_WORLD`.
    #[inline]
    pub fn note_poll(&mut self, layer: &Layer, team: &Team, members: &[c_int]) {
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_BETWEEN_CLOCK_READINGS) && !HAS_WARNED.load(Relaxed) {
            self.check(layer, team, members);
        }
    }

    #[cold]
    fn check(&mut self, layer: &Layer, team: &Team, members: &[c_int]) {
        let (rank, waited) = (team.rank(), self.since.get_or_insert_with(Instant::now).elapsed());
        if waited < WARNING_DELAY + DELAY_FOR_EACH_RANK * rank as u32 {
            return;
        }
        let late = team.late_ranks().unwrap_or_default();
        if late.is_empty() {
            // Every rank has posted the call, so it is only slow.
            return self.restart();
        }
        let lower_ranks_waiting = rank - late.iter().filter(|&&other| other < rank).count();
        if HAS_WARNED.swap(true, Relaxed) || (lower_ranks_waiting >= SPEAKING_RANKS && rank != self.root) {
            return;
        }
        let late: Ranks =
            late.iter().filter_map(|&other| members.get(other)).map(|&other| other as u32).collect();
        let cause = match self.threshold {
            Threshold(bytes) if bytes == 0 || !has_agreed_size(self.collective) => {
                "a different collective, datatype or operator".into()
            }
            Threshold(bytes) => format!(
                "a different size, since a call of less than {} goes to MPI instead ({})",
                format_bytes(bytes),
                layer.policy.variable()
            ),
        };
        print_message(format!(
            "warning: rank {} of MPI_COMM_WORLD has waited {} s in an offloaded {} for {late}, and goes on waiting; \
             unless that is only late, the likely cause is a call with {cause}",
            members[rank],
            waited.as_secs(),
            self.form.call_name(self.collective),
        ));
    }
}
