//! Shrinking a failed team, and quiescing one for a checkpoint.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_proto::{INLINE_BYTES, Opcode, QuiesceReport, ShrinkReport, TeamId};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::request_state::{RequestState, to_timeout_ms};
use crate::team::TeamState;
use crate::{Result, Team, lock};

/// The state of a team after [`Team::quiesce`]. Operations are counted from the team's first, and the counts are the
/// same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quiesced {
    /// How many operations every rank had posted. They are complete on all ranks.
    pub drained: u64,
    /// The greatest number of operations that any rank has posted. Those after `drained` are held, and their outputs
    /// are unspecified.
    pub most_posted: u64,
    /// One more than the last operation that is complete on any rank. It is above `drained` if a rank, such as the
    /// root of a broadcast, has finished its part of one that another has not posted.
    pub most_completed: u64,
    /// The time from this rank's call until all ranks had called and their counts were known.
    pub agree_time: Duration,
    /// The further time until all data movement had stopped on all ranks.
    pub drain_time: Duration,
}

impl Team {
    /// Forms a new team of this team's surviving ranks, in their old order. Every survivor calls it, and all get the
    /// same team. If this team has not failed yet, the call aborts it. This team must still be closed or dropped as
    /// usual.
    ///
    /// Ranks that are alive but do not call are left out after the team's timeout. A rank that dies during the call may
    /// still be in the new team. The new team then fails with an error that names the rank, and can itself be shrunk.
    ///
    /// A shrink needs a majority of the team's agents, or all agents that are not known to be dead. Otherwise it fails
    /// with [`NoQuorum`](crate::Fault::NoQuorum), so a network partition never yields two teams.
    pub fn shrink(&self) -> Result<Team> {
        self.shrink_after(self.0.timeout_ms)
    }

    /// Like [`shrink`](Self::shrink), but leaves out the ranks that have not called within `patience`. The earliest
    /// deadline of any caller applies.
    pub fn shrink_within(&self, patience: Duration) -> Result<Team> {
        self.shrink_after(to_timeout_ms(patience))
    }

    fn shrink_after(&self, timeout_ms: u32) -> Result<Team> {
        let (old, mut report) = (&self.0, ShrinkReport::new_zeroed());
        RequestState::run_team_request(old, Opcode::Shrink, timeout_ms, &[], report.as_mut_bytes())?;
        let mut bits = vec![0u8; self.size().div_ceil(8)];
        for (first, page) in (0u32..).step_by(INLINE_BYTES).zip(bits.chunks_mut(INLINE_BYTES)) {
            // The agent has put this rank into the new team, whose other ranks would otherwise wait for it.
            RequestState::run_team_request(old, Opcode::Survivors, old.timeout_ms, first.as_bytes(), page)
                .inspect_err(|_| old.abandon_handle(report.handle))?;
        }
        let stays = |rank: usize| bits[rank / 8] >> (rank % 8) & 1 == 1;
        let spec = old.layout.spec().shrunk(TeamId(report.id), |rank| stays(rank as usize));
        let mut shrunk =
            TeamState::new(&old.context, old.session.clone(), &old.options, spec, report.rank, report.handle);
        shrunk.former_ranks = Some((0..self.size()).filter(|&rank| stays(rank)).collect());
        Ok(Team(Arc::new(shrunk)))
    }

    /// If [`shrink`](Self::shrink) made this team, returns the number that each rank had in the old team.
    pub fn former_ranks(&self) -> Option<&[usize]> {
        self.0.former_ranks.as_deref()
    }

    /// Finishes the operations that every rank has posted, and holds the rest. From its return until every rank has
    /// called [`resume`](Self::resume), nothing touches this team's buffers or completes its requests, so a
    /// checkpoint is safe.
    ///
    /// Every rank calls it, but they need not have posted the same number of operations. Requests may be posted
    /// meanwhile; they are held too, and their timeouts do not run.
    pub fn quiesce(&self) -> Result<Quiesced> {
        let mut reply = [0; size_of::<QuiesceReport>()];
        RequestState::run_team_request(&self.0, Opcode::Quiesce, self.0.timeout_ms, &[], &mut reply)?;
        *lock(&self.0.running_since) = None;
        if let Some(stage) = self.0.node_stage.get() {
            stage.drain(&self.0.session).inspect_err(|fault| self.0.report_fault(fault))?;
        }
        let report = QuiesceReport::read_from_bytes(&reply).expect("it has the report's size");
        Ok(Quiesced {
            drained: report.drained,
            most_posted: report.most_posted,
            most_completed: report.most_completed,
            agree_time: Duration::from_nanos(report.agree_ns),
            drain_time: Duration::from_nanos(report.drain_ns),
        })
    }

    /// Waits until every rank has called `resume`, and lets the held operations continue. A rank that closes the team
    /// counts as having called it.
    pub fn resume(&self) -> Result<()> {
        let result = RequestState::run_team_request(&self.0, Opcode::Resume, self.0.timeout_ms, &[], &mut []);
        lock(&self.0.running_since).get_or_insert_with(Instant::now);
        result
    }
}
