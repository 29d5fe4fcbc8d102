//! Counts what was offloaded, and why the rest was not.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Mutex;

use outboard_proto::format_bytes;

use crate::lock;
use crate::policy::Policy;

/// Why a call goes to the MPI library.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    NoAgent,
    /// The team of `MPI_COMM_WORLD` could not form.
    Refused,
    /// It is smaller than this threshold.
    Small(u64),
    /// The rules never offload this blocking collective.
    Blocking,
    /// The rules never offload this non-blocking or persistent collective.
    Never,
    UnknownSize,
    /// Its [habit](crate::habits) decides, and no review has covered it yet.
    NotReviewed,
    /// The recent calls of its collective were smaller than this threshold, on average.
    UsuallySmall(u64),
    NoGain,
    Operator,
    Datatype,
    OneRank,
    Inter,
    OtherWorld,
    Session,
    NoTeam,
    HandoverFailed,
    Invalid,
}

impl Reason {
    /// Whether the call could be offloaded with other agents or other rules.
    pub fn is_avoidable(self) -> bool {
        use Reason::*;
        matches!(
            self,
            NoAgent
                | Refused
                | Small(_)
                | Blocking
                | Never
                | UnknownSize
                | NotReviewed
                | UsuallySmall(_)
                | NoGain
                | NoTeam
                | HandoverFailed
        )
    }

    pub fn describe(self, policy: &Policy) -> String {
        match self {
            Self::NoAgent => "a rank has no agent",
            Self::Refused => "the agents refused the job",
            Self::Small(bytes) => {
                return format!("smaller than {} ({})", format_bytes(bytes), policy.variable());
            }
            Self::Blocking | Self::Never if policy.is_tuned_off() => {
                "the tuning file says that offloading never pays"
            }
            Self::Blocking => "blocking, and not expected to be faster",
            Self::Never => "the rules never offload it (OUTBOARD_MPI_RULES)",
            Self::UnknownSize => {
                "no rank knows its whole size, and its rule is not \"from 0\" (OUTBOARD_MPI_RULES)"
            }
            Self::NotReviewed => {
                "its size and overlap are not known until MPI does a blocking barrier or allreduce on its communicator"
            }
            Self::UsuallySmall(bytes) => {
                return format!(
                    "its recent calls were smaller than {} ({})",
                    format_bytes(bytes),
                    policy.variable()
                );
            }
            Self::NoGain => "not seen to gain from the work between its post and its wait",
            Self::Operator => "user-defined operator",
            Self::Datatype => "no such reduction for the datatype",
            Self::OneRank => "communicator of one rank",
            Self::Inter => "inter-communicator",
            Self::OtherWorld => "communicator that reaches beyond MPI_COMM_WORLD",
            Self::Session => "communicator that may belong to a session",
            Self::NoTeam => "communicator without a team",
            Self::HandoverFailed => "an agent did not come back from a handover",
            Self::Invalid => "invalid arguments",
        }
        .into()
    }
}

/// The number of calls with each outcome.
#[derive(Default)]
pub struct Report(Mutex<BTreeMap<Result<(), Reason>, u64>>);

impl Report {
    pub fn count(&self, outcome: Result<(), Reason>) {
        *lock(&self.0).entry(outcome).or_default() += 1;
    }

    /// Formats the report. `refusal` is the reason why a team last failed to form.
    pub fn text(&self, policy: &Policy, refusal: Option<&str>) -> String {
        let counts = lock(&self.0);
        let (offloaded, all) = (counts.get(&Ok(())).unwrap_or(&0), counts.values().sum::<u64>());
        let mut text = format!("offloaded {offloaded} of {all} collective calls");
        for (reason, count) in counts.iter().filter_map(|(outcome, count)| Some((outcome.err()?, count))) {
            let _ = write!(text, "\noutboard:   {count} passed to MPI: {}", reason.describe(policy));
            if matches!(reason, Reason::NoTeam | Reason::Refused) {
                let _ = write!(text, " ({})", refusal.unwrap_or("none formed yet"));
            }
        }
        if policy.wants_spare_cores() && counts.contains_key(&Err(Reason::Never)) {
            text.push_str(
                "\noutboard:   the ranks leave an agent no spare core, so the default rules offload fewer \
                 non-blocking calls",
            );
        }
        text.extend(crate::heap::report().map(|line| format!("\noutboard:   {line}")));
        text
    }
}
