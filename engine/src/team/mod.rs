//! One node's state for one team.
//!
//! A [`Team`] is made of parts that each keep their own invariants and never call each other. Only a
//! [`TeamContext`] joins them: it takes an event to the parts concerned, and turns their answers into
//! [`Effects`](crate::Effects).

mod channel;
mod context;
mod peers;
mod phase;
mod pipeline;
mod placement;
mod scheduler;
mod telemetry;
mod timers;

use std::sync::Arc;

use outboard_proto::{Fault, PayloadCounts};

pub(crate) use self::context::TeamContext;
use self::peers::Peers;
use self::phase::Phase;
use self::pipeline::Pipeline;
use self::placement::Placement;
use self::scheduler::Scheduler;
use self::telemetry::Telemetry;
use self::timers::Timers;
use crate::control::handover::{Handover, HandoverIntent, HandoverStatus};
use crate::control::late_ranks::LateRankQuery;
use crate::control::quiesce::Quiesce;
use crate::control::shrink::ShrunkTeam;
use crate::control::{SignatureLog, tree};
use crate::graph::Graph;
use crate::ids::{LocalRank, Node, Rank, RequestId};
use crate::operations::{Member, OperationQueue};
use crate::recorder::RankState;
use crate::time::Nanos;
use crate::{Layout, Peer, TeamKey};

/// What never changes about a team on this node.
pub(crate) struct TeamIdentity {
    pub key: TeamKey,
    pub layout: Arc<Layout>,
    /// The node that this engine is.
    pub node: Node,
    /// Whether the fabric can put from and to any mapped buffer. Otherwise it reaches only the pool, and the buffers
    /// that have a direct path.
    pub fabric_takes_any_memory: bool,
}

impl TeamIdentity {
    #[inline]
    pub fn team_id(&self) -> u64 {
        self.layout.spec().id.0
    }

    /// Names another node to the driver.
    #[inline]
    fn peer(&self, node: Node) -> Peer {
        Peer { team: self.key, node }
    }

    /// This node's neighbours in the control tree.
    fn neighbours(&self) -> impl Iterator<Item = Node> + use<> {
        tree::neighbours(self.node, self.layout.node_count())
    }
}

pub(crate) struct Team {
    identity: TeamIdentity,
    phase: Phase,

    // An operation passes through these three in turn: it is posted, turned into steps, and run.
    operations: OperationQueue,
    scheduler: Scheduler,
    pipeline: Pipeline,
    peers: Peers,

    // The state machines of a team that has not failed. That of a shrink is in the phase.
    signature_log: SignatureLog,
    quiesce: Quiesce,
    late_rank_query: LateRankQuery,
    handover: Handover,
    /// The calls of quiesce that wait for a handover to end, each with its timeout.
    deferred_quiesces: Vec<(LocalRank, RequestId, u32)>,

    timers: Timers,
    telemetry: Telemetry,
    pub payload: PayloadCounts,
    /// Whether the team is in the engine's run queue.
    pub is_queued: bool,
    /// Whether it [shares the driver's time](crate::time_share) with small collectives. It then starts its puts only in
    /// its turns, where they count as work.
    pub is_paced: bool,
}

impl Team {
    pub fn new(key: TeamKey, layout: Arc<Layout>, node: Node, fabric_takes_any_memory: bool) -> Self {
        let (ranks, node_count) = (layout.node_ranks(node), layout.node_count());
        let fabric_takes_any_memory = fabric_takes_any_memory || node_count == 1;
        Self {
            phase: Phase::Running,
            operations: OperationQueue::new(ranks, layout.spec().id.0),
            scheduler: Scheduler::default(),
            pipeline: Pipeline::default(),
            peers: Peers::default(),
            signature_log: SignatureLog::new(tree::neighbours(node, node_count), 0),
            quiesce: Quiesce::new(node, node_count, ranks.len()),
            late_rank_query: LateRankQuery::new(layout.clone(), node),
            handover: Handover::new(node, node_count),
            deferred_quiesces: Vec::new(),
            timers: Timers::default(),
            telemetry: Telemetry::new(ranks.len()),
            payload: PayloadCounts::default(),
            is_queued: false,
            is_paced: false,
            identity: TeamIdentity { key, layout, node, fabric_takes_any_memory },
        }
    }

    #[inline]
    pub fn identity(&self) -> &TeamIdentity {
        &self.identity
    }

    #[inline]
    fn placement<'a>(&'a self, graph: &'a Graph) -> Placement<'a> {
        let later_sends = self.scheduler.later_sends();
        Placement { graph, operations: &self.operations, identity: &self.identity, later_sends }
    }

    /// Lets `rank` join, unless it belongs to another node or has joined before.
    pub fn join(&mut self, rank: Rank) -> Option<LocalRank> {
        self.operations.join(rank)
    }

    /// The id of the team that this one has shrunk to, if this node knows of one.
    pub fn shrunk_id(&self) -> Option<u64> {
        self.phase.shrink()?.decided_id()
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.phase.fault()
    }

    /// Whether it is running collectives, with no quiesce or handover under way.
    #[inline]
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running) && !self.handover.is_active()
    }

    pub fn set_handover_intent(&mut self, intent: HandoverIntent) {
        self.handover.set_intent(intent);
    }

    pub fn handover_status(&self) -> HandoverStatus {
        let is_shrinking = self.phase.shrink().is_some_and(|shrink| shrink.decided_id().is_none());
        if self.phase.has_failed() {
            if is_shrinking { HandoverStatus::Unsettled } else { HandoverStatus::Failed }
        } else if self.operations.members().iter().any(|member| member.state() == RankState::Dead) {
            // The team is about to fail, and the other nodes must hear why.
            HandoverStatus::Unsettled
        } else {
            self.handover.status()
        }
    }

    pub fn last_paused_at(&self, now: Nanos) -> Option<Nanos> {
        self.handover.last_silent_at(now).filter(|_| !self.phase.has_failed())
    }

    /// Whether a call of quiesce has to wait for a handover.
    fn defers_quiesce(&self) -> bool {
        self.handover.defers_quiesce() && !self.phase.is_quiescing()
    }

    pub fn posted_by(&self, local: LocalRank) -> u64 {
        self.operations.posted_by(local)
    }

    /// The length of the longest buffer of its oldest open operation, if it is running one.
    #[inline]
    pub fn current_buffer_bytes(&self) -> Option<u64> {
        self.operations.front().filter(|_| self.is_running()).map(|operation| operation.longest_buffer_bytes)
    }

    /// No timer of this team is due before this time.
    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.timers.earliest()
    }

    /// Whether the team can be removed: no rank can make another call, and nothing outside the engine uses
    /// its slots.
    #[inline]
    pub fn is_over(&self) -> bool {
        let members = self.operations.members();
        let is_present = |member: &Member| matches!(member.state(), RankState::Joined | RankState::Closing);
        let has_ended =
            || self.phase.has_failed() || members.iter().all(|member| member.state() == RankState::Left);
        !members.iter().any(is_present) && has_ended() && self.pipeline.is_idle()
    }

    /// Whether the team counts against the pool's reserves. It stops counting once it holds no slot and has
    /// been replaced by its shrunk team, so that the shrunk team fits even a full pool.
    pub fn holds_reserve(&self) -> bool {
        self.pipeline.slots_held() > 0
            || self.phase.shrink().is_none_or(|shrink| shrink.handed_over().is_none())
    }

    /// Whether this node has accepted a shrunk team with this id, and has not added it yet.
    pub fn expects_shrunk_team(&self, id: u64) -> bool {
        self.phase.shrink().is_some_and(|shrink| shrink.has_accepted(id))
    }

    /// Returns the shrunk team once, if it is decided and has ranks on this node.
    pub fn take_shrunk_team(&mut self) -> Option<ShrunkTeam> {
        self.phase.shrink_mut()?.take_shrunk_team()
    }

    /// The ranks of the shrunk team as bits. It is empty unless this node is in the shrunk team.
    pub fn survivors(&self) -> &[u8] {
        let proposal = self.phase.shrink().and_then(|shrink| shrink.handed_over());
        proposal.map_or(&[], |proposal| proposal.ranks.as_bytes())
    }
}
