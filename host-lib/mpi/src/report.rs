//! Counts what was offloaded, and why the rest was not.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use outboard_proto::format_bytes;
use strum::VariantArray;

/// Why a call goes to the MPI library.
#[derive(Clone, Copy, PartialEq, Eq, VariantArray)]
pub enum Reason {
    NoAgent,
    Small,
    Blocking,
    Operator,
    Datatype,
    OneRank,
    Inter,
    OtherWorld,
    NoTeam,
    Invalid,
}

#[derive(Default)]
pub struct Report {
    offloaded: AtomicU64,
    passed: [AtomicU64; Reason::VARIANTS.len()],
}

impl Report {
    #[inline]
    pub fn count(&self, outcome: Result<(), Reason>) {
        outcome
            .map_or_else(|reason| &self.passed[reason as usize], |()| &self.offloaded)
            .fetch_add(1, Relaxed);
    }

    /// Formats the report. `refusal` is the reason why a team last failed to form.
    pub fn text(&self, min_bytes: u64, refusal: Option<&str>) -> String {
        let offloaded = self.offloaded.load(Relaxed);
        let passed = self.passed.each_ref().map(|count| count.load(Relaxed));
        let mut text =
            format!("offloaded {offloaded} of {} collective calls", offloaded + passed.iter().sum::<u64>());
        for (reason, count) in Reason::VARIANTS.iter().zip(passed).filter(|(_, count)| *count != 0) {
            let why = match reason {
                Reason::NoAgent => "a rank has no agent",
                Reason::Small if min_bytes == u64::MAX => "the tuning file says that offloading never pays",
                Reason::Small => {
                    &format!("smaller than {} (OUTBOARD_MPI_MIN_BYTES)", format_bytes(min_bytes))
                }
                Reason::Blocking => "blocking, and not expected to be faster",
                Reason::Operator => "user-defined operator",
                Reason::Datatype => "no such reduction for the datatype",
                Reason::OneRank => "communicator of one rank",
                Reason::Inter => "inter-communicator",
                Reason::OtherWorld => "communicator that reaches beyond MPI_COMM_WORLD",
                Reason::NoTeam => {
                    &format!("communicator without a team ({})", refusal.unwrap_or("none formed yet"))
                }
                Reason::Invalid => "invalid arguments",
            };
            let _ = write!(text, "\noutboard:   {count} passed to MPI: {why}");
        }
        text.extend(crate::heap::report().map(|line| format!("\noutboard:   {line}")));
        text
    }
}
