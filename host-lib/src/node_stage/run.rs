//! One start of a collective on the ranks' route: a share, the memory that it works on, and its hold on a lane.

use std::sync::Arc;
use std::time::Instant;

use outboard_engine::LocalRank;
use outboard_engine::node_stage::{Lane, Share, Step};
use outboard_proto::Fault;

use super::NodeStage;
use super::memory::{CallBuffers, CallMemory};
use crate::lock;
use crate::session::{RequestSlot, Session};

/// Leaves a lane when it is dropped, so that the lane can be used again. It must be kept while the agent may use the
/// lane's scratch for this rank.
pub(super) struct LaneHold {
    stage: Arc<NodeStage>,
    lane: Option<Lane>,
    local: LocalRank,
}

impl LaneHold {
    pub fn new(stage: &Arc<NodeStage>, lane: Lane, local: LocalRank) -> Self {
        Self { stage: stage.clone(), lane: Some(lane), local }
    }

    pub fn keep_for_ever(&mut self) {
        self.lane = None;
    }
}

impl Drop for LaneHold {
    fn drop(&mut self) {
        if let Some(lane) = self.lane.filter(|_| !self.stage.fork.is_forked_child()) {
            self.stage.board().leave(lane, self.local);
        }
    }
}

/// What is known of the run's descriptor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AgentPart {
    Unposted,
    /// `delays_ranks` says that the agent's part ends with a copy over the whole output, so the share has to wait for it.
    Running {
        slot: RequestSlot,
        delays_ranks: bool,
    },
    Done,
}

pub(super) struct Run {
    stage: Arc<NodeStage>,
    share: Share,
    buffers: CallBuffers,
    started: Instant,
    pub agent: AgentPart,
    /// The share's result, once it has one. From then on the buffers are not touched.
    outcome: Option<Result<(), Fault>>,
}

impl Run {
    pub fn new(stage: &Arc<NodeStage>, share: Share, buffers: CallBuffers) -> Self {
        Self {
            stage: stage.clone(),
            share,
            buffers,
            started: Instant::now(),
            agent: AgentPart::Unposted,
            outcome: None,
        }
    }

    /// Runs `act` on the share, unless that has ended. A fault ends it.
    fn with_share<T>(
        &mut self,
        ended: T,
        act: impl FnOnce(&mut Share, &mut CallMemory<'_>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        if let Some(outcome) = &self.outcome {
            return outcome.clone().map(|()| ended);
        }
        let (mut team, lane) = (lock(&self.stage.memory), self.share.lane());
        let result = act(&mut self.share, &mut CallMemory { team: &mut team, lane, buffers: self.buffers });
        drop(team);
        result.inspect_err(|fault| self.fail(fault))
    }

    /// Shows the call to the node's ranks, and returns whether this rank is the last to post.
    pub fn post(&mut self, is_readable: bool) -> Result<bool, Fault> {
        let stage = self.stage.clone();
        self.with_share(false, |share, memory| share.post(stage.board(), memory, is_readable))
    }

    /// Takes steps until `budget` bytes have moved or there is nothing to do, and returns the last step.
    pub fn advance(&mut self, mut budget: u64) -> Result<Step, Fault> {
        if let AgentPart::Running { delays_ranks: true, .. } = self.agent {
            return Ok(Step::AwaitsAgent);
        }
        let (stage, started, is_agent_done) =
            (self.stage.clone(), self.started, self.agent == AgentPart::Done);
        let step = self.with_share(Step::Done, |share, memory| {
            loop {
                let now = started.elapsed().as_nanos() as u64;
                match share.step(stage.board(), memory, is_agent_done, now)? {
                    Step::Worked(bytes) if u64::from(bytes) < budget => budget -= u64::from(bytes),
                    step => return Ok(step),
                }
            }
        })?;
        if step == Step::Done {
            self.outcome = Some(Ok(()));
        }
        Ok(step)
    }

    /// Takes steps for as long as they need neither another rank's post nor the agent. Nothing else can keep a share
    /// waiting for long.
    pub fn advance_fully(&mut self) -> Result<Step, Fault> {
        loop {
            match self.advance(u64::MAX)? {
                Step::Worked(_) | Step::AwaitsPeers => std::thread::yield_now(),
                step => return Ok(step),
            }
        }
    }

    /// Finishes the share if the agent has completed its part. The team must not have failed.
    pub fn drain(&mut self, session: &Session) -> Result<(), Fault> {
        if matches!(self.agent, AgentPart::Running { slot, delays_ranks: false } if session.is_complete(slot))
        {
            self.agent = AgentPart::Done;
        }
        if self.agent == AgentPart::Done { self.advance_fully().map(drop) } else { Ok(()) }
    }

    /// Ends the share without its output, and leaves the other ranks what they need.
    pub fn detach(&mut self) -> Result<(), Fault> {
        let stage = self.stage.clone();
        let result = self.with_share((), |share, memory| share.detach(stage.board(), memory));
        self.outcome.get_or_insert(Ok(()));
        result
    }

    /// Ends the share at once. A rank that still needs this rank's input gets `fault`.
    pub fn fail(&mut self, fault: &Fault) {
        if self.outcome.is_none() {
            self.share.withdraw(self.stage.board(), fault);
            self.outcome = Some(Err(fault.clone()));
        }
    }
}
