//! The [`Engine`]: the teams of one driver, and the events that reach them.

mod handover;
mod observe;

use std::collections::VecDeque;
use std::sync::Arc;

use outboard_proto::{Fault, Header, TeamId};
use thiserror::Error;

use crate::control::shrink::{Loss, ShrunkTeam};
use crate::control::{AbandonedTeams, Tombstone, Tombstones};
use crate::graph::Graph;
use crate::ids::{LocalRank, Node, Rank, RequestId};
use crate::pool::Pool;
use crate::recorder::Recorder;
use crate::team::{Team, TeamContext};
use crate::time::{NEVER, Nanos};
use crate::time_share::{self, TimeShare};
use crate::{CallResult, Effects, Layout, Limits, Outcome, Peer, Post, TeamKey, WorkRequestId};

/// Why a team or a rank is refused.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[allow(missing_docs)]
pub enum JoinError {
    #[error("the pool is fully reserved by {teams} teams; close a team, or give the agent a larger pool")]
    PoolReserved { teams: u32 },
    #[error("the team's chunks of {chunk_bytes} bytes do not fit this agent's slots of {slot_bytes}")]
    ChunkTooLarge { chunk_bytes: u32, slot_bytes: u32 },
    #[error("rank {rank} is not one of this agent's ranks in the team, or has joined already")]
    Rank { rank: u32 },
    #[error("team {team} has ended on this agent, or was used before this agent joined it; form a new team")]
    Abandoned { team: TeamId },
}

/// Runs the collectives of many teams, as one node of each.
///
/// After any event, call [`advance`](Self::advance) until it returns false, and again at
/// [`deadline`](Self::deadline). A `local` is a rank's position among the ranks of this node.
pub struct Engine {
    teams: Vec<Option<Box<Team>>>,
    graph: Graph,
    pool: Pool,
    /// Teams that have had an event, or have work left from their last turn.
    queue: VecDeque<TeamKey>,
    time_share: TimeShare,
    tombstones: Tombstones,
    abandoned: AbandonedTeams,
    /// No timer of any team is due before this.
    deadline: Nanos,
    now: Nanos,
    recorder: Option<Box<Recorder>>,
}

impl Engine {
    /// An engine with no teams. The driver provides `limits.pool_bytes()` of memory as the pool.
    pub fn new(limits: Limits) -> Self {
        Self {
            teams: Vec::new(),
            graph: Graph::default(),
            pool: Pool::new(limits),
            queue: VecDeque::new(),
            time_share: TimeShare::default(),
            tombstones: Tombstones::default(),
            abandoned: AbandonedTeams::default(),
            deadline: NEVER,
            now: 0,
            recorder: None,
        }
    }

    /// Sets the time of the events that follow.
    #[inline]
    pub fn set_time(&mut self, now: Nanos) {
        self.now = now;
        self.time_share.set_time(now);
        self.observe();
    }

    /// From now on, pauses large collectives for up to half of the time while other teams run small ones.
    pub fn share_time(&mut self) {
        self.time_share.is_enabled = true;
    }

    /// Says that the driver has moved part of a chunk outside of any team's turn, which large collectives pay for.
    #[inline]
    pub fn charge_large_collectives(&mut self) {
        self.time_share.on_large_work();
    }

    /// Reserves room for a team in which this engine is the node with index `node`. One of its ranks must
    /// join at once.
    pub fn add_team(
        &mut self,
        layout: Arc<Layout>,
        node: Node,
        fabric_takes_any_memory: bool,
    ) -> Result<TeamKey, JoinError> {
        let Limits { slot_bytes, teams, .. } = self.pool.limits;
        let chunk_bytes = layout.spec().chunk_bytes;
        if self.abandoned.contains(layout.spec().id.0) {
            return Err(JoinError::Abandoned { team: layout.spec().id });
        } else if chunk_bytes > slot_bytes {
            return Err(JoinError::ChunkTooLarge { chunk_bytes, slot_bytes });
        } else if self.teams.iter().flatten().filter(|team| team.holds_reserve()).count() >= teams as usize {
            return Err(JoinError::PoolReserved { teams });
        }
        let index = self.teams.iter().position(Option::is_none).unwrap_or(self.teams.len());
        let key = TeamKey(index as u32);
        self.teams.resize_with(self.teams.len().max(index + 1), || None);
        self.teams[index] = Some(Box::new(Team::new(key, layout, node, fabric_takes_any_memory)));
        Ok(key)
    }

    /// Lets `rank` join, and returns its position on this node.
    pub fn join(&mut self, team: TeamKey, rank: Rank) -> Result<LocalRank, JoinError> {
        let team = self.teams[team.0 as usize].as_mut().expect("the team exists");
        team.join(rank).ok_or(JoinError::Rank { rank: rank.0 })
    }

    /// Runs `act` on a team. Then removes the team if it is over, or queues it if `act` has returned true.
    #[inline]
    fn with_team<E: Effects>(
        &mut self,
        key: TeamKey,
        effects: &mut E,
        act: impl FnOnce(&mut TeamContext<'_, E>) -> bool,
    ) {
        let Some(team) = self.teams[key.0 as usize].as_deref_mut() else { return };
        let (graph, pool, recorder) = (&mut self.graph, &mut self.pool, &mut self.recorder);
        let has_more = act(&mut TeamContext { team, graph, pool, effects, now: self.now, recorder });
        if team.is_over() {
            return self.remove_team(key, effects);
        }
        self.deadline = self.deadline.min(team.deadline());
        if has_more && !std::mem::replace(&mut team.is_queued, true) {
            self.queue.push_back(key);
        }
    }

    /// Removes a team that is over, and remembers what its peers may still need to be told.
    #[cold]
    fn remove_team(&mut self, key: TeamKey, effects: &mut impl Effects) {
        let team = &mut *self.teams[key.0 as usize].take().expect("the team exists");
        self.queue.retain(|queued| *queued != key);
        self.time_share.on_idle(key);
        if let Some(recorder) = &mut self.recorder {
            team.note_end(&self.graph, recorder, self.now);
        }
        let (id, shrunk) = (team.identity().team_id(), team.take_shrunk_team());
        if team.identity().layout.node_count() > 1 {
            self.abandoned.insert(id);
        }
        let (graph, pool, recorder) = (&mut self.graph, &mut self.pool, &mut self.recorder);
        if let Some(tombstone) = (TeamContext { team, graph, pool, effects, now: self.now, recorder }).leave()
        {
            self.tombstones.insert(id, tombstone);
        }
        // This node's ranks were chosen for the shrunk team, but were gone before it could be added.
        if let Some(shrunk) = shrunk {
            self.tombstones.insert(shrunk.proposal.id, Tombstone::default());
        }
    }

    /// Gives a team an event, and queues it for a turn.
    #[inline]
    fn event<E: Effects>(
        &mut self,
        key: TeamKey,
        effects: &mut E,
        act: impl FnOnce(&mut TeamContext<'_, E>),
    ) {
        self.with_team(key, effects, |context| {
            act(context);
            true
        });
    }

    /// Takes a rank's next operation. Its request always completes, at once if the team has failed.
    #[inline]
    pub fn post(&mut self, team: TeamKey, local: LocalRank, post: &Post, effects: &mut impl Effects) {
        let mut current_bytes = None;
        self.event(team, effects, |context| {
            context.on_post(local, post);
            current_bytes = context.team.current_buffer_bytes();
        });
        if let Some(bytes) = current_bytes {
            self.time_share.on_post(team, bytes.max(post.longest_buffer_bytes()));
        }
    }

    /// Takes a rank's last request, which completes when every rank has closed or the team has failed.
    pub fn close(
        &mut self,
        team: TeamKey,
        local: LocalRank,
        request: RequestId,
        timeout_ms: u32,
        effects: &mut impl Effects,
    ) {
        self.event(team, effects, |context| context.on_close(local, request, timeout_ms));
    }

    /// Fails a team on every node.
    pub fn fail(&mut self, team: TeamKey, fault: Fault, effects: &mut impl Effects) {
        self.event(team, effects, |context| context.fail(fault));
    }

    /// Fails a team because a rank has given it up.
    pub fn abort(&mut self, team: TeamKey, rank: Rank, effects: &mut impl Effects) {
        self.event(team, effects, |context| context.abort(rank));
    }

    /// Takes a rank's call of quiesce, or else of resume. The two alternate.
    pub fn quiesce(
        &mut self,
        team: TeamKey,
        local: LocalRank,
        resumes: bool,
        request: RequestId,
        timeout_ms: u32,
        effects: &mut impl Effects,
    ) {
        self.event(team, effects, |context| context.on_quiesce_call(local, resumes, request, timeout_ms));
    }

    /// Takes a rank's call of shrink, which waits `timeout_ms` for live ranks that have not called, or for
    /// ever if that is 0.
    pub fn shrink(
        &mut self,
        team: TeamKey,
        local: LocalRank,
        request: RequestId,
        timeout_ms: u32,
        effects: &mut impl Effects,
    ) {
        self.event(team, effects, |context| context.on_shrink_call(local, request, timeout_ms));
    }

    /// Which ranks of `team` are in its shrunk team: rank `r` is bit `r % 8` of byte `r / 8`.
    pub fn survivors(&self, team: TeamKey) -> &[u8] {
        self.teams[team.0 as usize].as_ref().map_or(&[], |team| team.survivors())
    }

    /// Call this when a message names a team that the engine does not have.
    ///
    /// That may be a shrunk team which this node has accepted, and which the sender has joined a moment
    /// sooner. The engine then adds it. Otherwise the driver must answer with a `FrameKind::LeaveNotice` that has the
    /// returned payload, and [`add_team`](Self::add_team) refuses the team from now on.
    pub fn unknown_team(&mut self, id: u64, effects: &mut impl Effects) -> Vec<u8> {
        let expects =
            |team: &Option<Box<Team>>| team.as_ref().is_some_and(|team| team.expects_shrunk_team(id));
        if let Some(index) = self.teams.iter().position(expects) {
            self.event(TeamKey(index as u32), effects, |context| context.on_shrink_decided(id));
            self.add_shrunk_team(TeamKey(index as u32), effects);
        }
        self.abandoned.insert(id);
        self.tombstones.payload(id)
    }

    /// Adds the shrunk team of `old` if it has just been decided, and completes the ranks' calls of shrink
    /// with it.
    #[cold]
    fn add_shrunk_team(&mut self, old: TeamKey, effects: &mut impl Effects) {
        let Some(old_team) = self.teams[old.0 as usize].as_deref_mut() else { return };
        let Some(ShrunkTeam { proposal, requests }) = old_team.take_shrunk_team() else { return };
        let (before, label) = (old_team.identity(), old_team.label().clone());
        let (id, spec, takes_any_memory) =
            (TeamId(proposal.id), before.layout.spec(), before.fabric_takes_any_memory);
        let layout = effects.layout(id, || spec.shrunk(id, |rank| proposal.ranks.contains(Rank(rank))));
        let agent = spec.nodes[before.node.index()].agent;
        let node = layout.spec().nodes.iter().position(|other| other.agent == agent);
        let node = Node(node.expect("the shrunk team has a rank here") as u32);
        let is_taken = self.teams.iter().flatten().any(|team| team.identity().team_id() == id.0);
        let added = (!is_taken).then(|| self.add_team(layout.clone(), node, takes_any_memory));
        let Some(Ok(team)) = added else {
            return requests.into_iter().flatten().for_each(|r| effects.complete(r, Err(&Fault::Excluded)));
        };
        self.label(team, label);
        effects.shrunk(old, team, layout.clone(), node);
        for (&rank, request) in layout.node_ranks(node).iter().zip(&requests) {
            let local = self.join(team, rank).expect("the team is new");
            request.iter().for_each(|&request| {
                effects.complete_call(request, CallResult::Shrunk { team, rank, local })
            });
        }
        for (local, _) in LocalRank::counting().zip(requests).filter(|(_, request)| request.is_none()) {
            self.rank_died(team, local, effects);
        }
    }

    /// Reports that a rank's process is gone. Its open requests still complete.
    pub fn rank_died(&mut self, team: TeamKey, local: LocalRank, effects: &mut impl Effects) {
        self.event(team, effects, |context| context.on_rank_died(local));
    }

    /// Reports that a rank has exited while its close was open. The close goes on without it.
    pub fn abandon_close(&mut self, team: TeamKey, local: LocalRank, effects: &mut impl Effects) {
        self.event(team, effects, |context| context.on_close_abandoned(local));
    }

    /// Takes a message that is known to come from the other node that `header.from` names. A driver answers a
    /// message for an [unknown team](Self::unknown_team) with a leave notice, unless the message is one itself.
    #[inline]
    pub fn receive(&mut self, team: TeamKey, header: &Header, payload: &[u8], effects: &mut impl Effects) {
        self.event(team, effects, |context| context.on_message(header, payload));
    }

    /// Reports that a put has arrived for the [`Effects::post_receive`] whose id is `header.remote.work_id`.
    #[inline]
    pub fn on_put_received(&mut self, header: &Header, effects: &mut impl Effects) {
        let work_id = header.remote.work_id;
        self.event(self.graph[work_id].team, effects, |context| context.on_put_arrived(work_id, header));
    }

    /// Reports the end of a pending copy or reduction, or that the source of a put is free.
    #[inline]
    pub fn finished(&mut self, work_id: WorkRequestId, outcome: Outcome, effects: &mut impl Effects) {
        self.event(self.graph[work_id].team, effects, |context| context.on_step_ended(work_id, outcome));
    }

    /// Reports that the connection to a peer has ended, and with it every put and posted receive on it. `dead` says
    /// that the peer's process is known to be gone.
    pub fn peer_lost(&mut self, peer: Peer, dead: bool, effects: &mut impl Effects) {
        let loss = if dead { Loss::Dead } else { Loss::Unreachable };
        self.event(peer.team, effects, |context| context.on_peer_lost(peer.node, loss));
    }

    /// Reports that an [`Effects::fence`] which returned false is done.
    pub fn fenced(&mut self, team: TeamKey, effects: &mut impl Effects) {
        self.event(team, effects, |context| context.on_fenced());
    }

    /// Reports that the direct path to `peer` has failed. That fails its team, and no other.
    pub fn direct_path_broken(&mut self, peer: Peer, effects: &mut impl Effects) {
        self.event(peer.team, effects, |context| context.on_direct_path_broken(peer.node));
    }

    /// Fires the timers that are due, and gives each team that can move one bounded turn. Returns whether
    /// there is more to do at once. A team that is paused can move at the [deadline](Self::deadline).
    #[inline]
    pub fn advance(&mut self, effects: &mut impl Effects) -> bool {
        if self.now >= self.deadline {
            self.deadline = NEVER;
            for key in (0..self.teams.len() as u32).map(TeamKey) {
                self.with_team(key, effects, |context| {
                    let due = context.now >= context.team.deadline();
                    if due {
                        context.on_timer();
                    }
                    due
                });
            }
        }
        let (pauses_large, mut paused) = (self.time_share.pauses_large(), 0);
        for _ in 0..self.queue.len() {
            let Some(key) = self.queue.pop_front() else { break };
            let Some(team) = self.teams[key.0 as usize].as_deref_mut() else { continue };
            let is_large = team.current_buffer_bytes().is_some_and(time_share::is_large);
            team.is_paced = is_large && self.time_share.expects_small();
            if is_large && pauses_large {
                self.time_share.on_pause();
                self.queue.push_back(key);
                paused += 1;
                continue;
            } else if is_large {
                self.time_share.on_large_work();
            }
            let (is_running, mut is_idle) = (team.is_running(), false);
            self.with_team(key, effects, |context| {
                context.team.is_queued = false;
                let has_more = is_running && context.run_steps();
                is_idle = context.team.current_buffer_bytes().is_none();
                has_more
            });
            if is_idle {
                self.time_share.on_idle(key);
            }
            if !is_running {
                self.add_shrunk_team(key, effects);
                self.with_team(key, effects, |context| context.advance_recovery());
            }
        }
        self.queue.len() > paused || self.now >= self.deadline
    }

    /// Whether a team is waiting for its turn in [`advance`](Self::advance).
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }

    /// When [`advance`](Self::advance) is next due without an event. It may be early.
    #[inline]
    pub fn deadline(&self) -> Option<Nanos> {
        let deadline = self.deadline.min(self.time_share.pause_end().unwrap_or(NEVER));
        (deadline != NEVER).then_some(deadline)
    }

    /// The slots that hold a value.
    pub fn slots_in_use(&self) -> u32 {
        self.pool.slots_in_use()
    }

    /// Whether it has no team and holds nothing.
    pub fn is_empty(&self) -> bool {
        self.teams.iter().all(Option::is_none) && self.graph.len() == 0 && self.pool.is_unused()
    }
}
