//! The life cycle of a team on one node.
//!
//! ```text
//! Running ──► Draining ──► Held ──► Running ──► ...
//!    │            │          │
//!    └────────────┴──────────┴────► Failed ──► Shrinking
//! ```
//!
//! A failed team never runs again: a shrink makes a new team. A team is removed in any phase, once its ranks
//! are gone.

use outboard_proto::Fault;

use crate::control::shrink::{Loss, Shrink};
use crate::ids::Node;

/// Why a team has failed. Only the first cause is kept.
pub(super) struct Failure {
    pub fault: Fault,
    /// The node whose loss the fault reports, if it reports one.
    pub culprit: Option<(Node, Loss)>,
    /// Whether a quiesce held the team when it failed.
    was_held: bool,
}

pub(super) enum Phase {
    /// Collectives run.
    Running,
    /// A quiesce has begun, and collectives still run.
    Draining,
    /// A quiesce keeps the team from starting steps and from sending data.
    Held,
    /// Every request fails, and the team gives back its slots as the workers and the fabric let go of them.
    Failed(Box<Failure>),
    /// As `Failed`, and the survivors are agreeing on a shrunk team or have done so.
    Shrinking(Box<Failure>, Box<Shrink>),
}

impl Phase {
    #[inline]
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Failed(failure) | Self::Shrinking(failure, _) => Some(failure),
            Self::Running | Self::Draining | Self::Held => None,
        }
    }

    #[inline]
    pub fn fault(&self) -> Option<&Fault> {
        self.failure().map(|failure| &failure.fault)
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure().is_some()
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        matches!(self, Self::Held)
    }

    /// Whether the team is held, or was held when it failed. Reports show this.
    pub fn is_or_was_held(&self) -> bool {
        self.failure().map_or(self.is_held(), |failure| failure.was_held)
    }

    pub fn is_quiescing(&self) -> bool {
        matches!(self, Self::Draining | Self::Held)
    }

    pub fn shrink(&self) -> Option<&Shrink> {
        if let Self::Shrinking(_, shrink) = self { Some(shrink) } else { None }
    }

    pub fn shrink_mut(&mut self) -> Option<&mut Shrink> {
        if let Self::Shrinking(_, shrink) = self { Some(shrink) } else { None }
    }

    /// Enters `Draining`. A held team stays held: the next quiesce can be announced before this node has
    /// resumed.
    pub fn begin_quiesce(&mut self) {
        assert!(!self.has_failed(), "a failed team is not quiesced");
        if !self.is_held() {
            *self = Self::Draining;
        }
    }

    pub fn hold(&mut self) {
        assert!(matches!(self, Self::Draining), "only a draining team can be held");
        *self = Self::Held;
    }

    pub fn release(&mut self) {
        assert!(self.is_held(), "only a held team can be released");
        *self = Self::Running;
    }

    pub fn fail(&mut self, fault: Fault, culprit: Option<(Node, Loss)>) {
        assert!(!self.has_failed(), "a team fails once");
        *self = Self::Failed(Box::new(Failure { fault, culprit, was_held: self.is_held() }));
    }

    /// Enters `Shrinking` with the state machine that `start` makes, unless the team is in that phase
    /// already.
    pub fn begin_shrink(&mut self, start: impl FnOnce() -> Shrink) -> &mut Shrink {
        *self = match std::mem::replace(self, Self::Running) {
            Self::Failed(failure) => Self::Shrinking(failure, Box::new(start())),
            phase => phase,
        };
        self.shrink_mut().expect("only a failed team shrinks")
    }
}
