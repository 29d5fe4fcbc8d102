//! The engine's front: the teams of one driver, and the events that reach them.

mod observe;

use std::collections::VecDeque;
use std::sync::Arc;

use outboard_proto::{Fault, Header, TeamId};
use thiserror::Error;

use crate::control::{AbandonedTeams, Farewell, Farewells};
use crate::graph::Graph;
use crate::pool::Pool;
use crate::recorder::{Recorder, Standing};
use crate::team::{Heir, NEVER, Team, Turn};
use crate::{Answer, Effects, Layout, Limits, Outcome, Peer, Post, TeamKey, Ticket};

/// Nanoseconds on the caller's monotonic clock.
pub type Nanos = u64;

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

/// Runs the collectives of one vertex of many teams.
///
/// After any event, call [`advance`](Self::advance) until it returns false, and again at
/// [`deadline`](Self::deadline). A `local` is a rank's position among the ranks of this vertex.
pub struct Engine {
    teams: Vec<Option<Box<Team>>>,
    graph: Graph,
    pool: Pool,
    /// Teams that have had an event, or have work left from their last turn.
    queue: VecDeque<TeamKey>,
    farewells: Farewells,
    abandoned: AbandonedTeams,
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
            farewells: Farewells::default(),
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
        self.observe();
    }

    /// Reserves room for a team in which this engine is `vertex`. One of its ranks must join at once.
    pub fn add_team(
        &mut self,
        layout: Arc<Layout>,
        vertex: u32,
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
        self.teams[index] = Some(Box::new(Team::new(key, layout, vertex, fabric_takes_any_memory)));
        Ok(key)
    }

    /// Lets `rank` join, and returns its `local`.
    pub fn join(&mut self, team: TeamKey, rank: u32) -> Result<u32, JoinError> {
        let members = &mut self.teams[team.0 as usize].as_mut().expect("the team exists").members;
        let local =
            members.iter().position(|member| member.rank == rank && member.standing == Standing::Absent);
        let local = local.ok_or(JoinError::Rank { rank })?;
        members[local].standing = Standing::Joined;
        Ok(local as u32)
    }

    /// Gives a team a turn with `act`, and then queues it or removes it.
    #[inline]
    fn with<E: Effects>(
        &mut self,
        key: TeamKey,
        effects: &mut E,
        act: impl FnOnce(&mut Turn<'_, E>) -> bool,
    ) {
        let Some(team) = self.teams[key.0 as usize].as_deref_mut() else { return };
        let mut turn = Turn {
            team,
            graph: &mut self.graph,
            pool: &mut self.pool,
            effects,
            now: self.now,
            recorder: &mut self.recorder,
        };
        let more = act(&mut turn);
        if turn.team.is_over() {
            turn.record_end();
            let (id, heir) = (turn.team.layout.spec().id.0, turn.team.bequeath());
            turn.leave().into_iter().for_each(|farewell| self.farewells.remember(id, farewell));
            heir.into_iter().for_each(|heir| self.farewells.remember(heir.proposal.id, Farewell::default()));
            if turn.team.layout.vertices() > 1 {
                self.abandoned.insert(id);
            }
            self.teams[key.0 as usize] = None;
            return self.queue.retain(|queued| *queued != key);
        }
        self.deadline = self.deadline.min(team.deadline);
        if more && !std::mem::replace(&mut team.queued, true) {
            self.queue.push_back(key);
        }
    }

    #[inline]
    fn event<E: Effects>(&mut self, key: TeamKey, effects: &mut E, act: impl FnOnce(&mut Turn<'_, E>)) {
        self.with(key, effects, |turn| {
            act(turn);
            true
        });
    }

    /// Takes a rank's next operation. Its request always completes, at once if the team has failed.
    #[inline]
    pub fn post(&mut self, team: TeamKey, local: u32, post: &Post, effects: &mut impl Effects) {
        self.event(team, effects, |turn| turn.post(local, post));
    }

    /// Takes a rank's last request, which completes when every rank has closed or the team has failed.
    pub fn close(
        &mut self,
        team: TeamKey,
        local: u32,
        request: u32,
        timeout_ms: u32,
        effects: &mut impl Effects,
    ) {
        self.event(team, effects, |turn| turn.close(local, request, timeout_ms));
    }

    /// Fails a team on every vertex.
    pub fn fail(&mut self, team: TeamKey, fault: Fault, effects: &mut impl Effects) {
        self.event(team, effects, |turn| turn.fail(fault));
    }

    /// Fails a team because a rank has given it up.
    pub fn abort(&mut self, team: TeamKey, rank: u32, effects: &mut impl Effects) {
        self.event(team, effects, |turn| turn.abort(rank));
    }

    /// Takes a rank's call of quiesce, or else of resume. The two alternate.
    pub fn pause(
        &mut self,
        team: TeamKey,
        local: u32,
        resumes: bool,
        request: u32,
        timeout_ms: u32,
        effects: &mut impl Effects,
    ) {
        self.event(team, effects, |turn| turn.pause(local, resumes, request, timeout_ms));
    }

    /// Takes a rank's call of shrink, which waits `patience_ms` for live ranks that have not called, or for ever if
    /// that is 0.
    pub fn shrink(
        &mut self,
        team: TeamKey,
        local: u32,
        request: u32,
        patience_ms: u32,
        effects: &mut impl Effects,
    ) {
        self.event(team, effects, |turn| turn.shrink(local, request, patience_ms));
    }

    /// Which ranks of `team` are in its shrunk team: rank `r` is bit `r % 8` of byte `r / 8`.
    pub fn survivors(&self, team: TeamKey) -> &[u8] {
        self.teams[team.0 as usize].as_ref().map_or(&[], |team| team.survivors())
    }

    /// Call it when a message names a team that is not here. It may be a shrunk team that its sender has joined a
    /// moment sooner, and is then added. Otherwise this returns the payload for the answer, a `Kind::Gone`, and
    /// [`add_team`](Self::add_team) refuses the team from now on.
    pub fn unknown_team(&mut self, id: u64, effects: &mut impl Effects) -> Vec<u8> {
        let expects = |team: &Option<Box<Team>>| team.as_ref().is_some_and(|team| team.expects_heir(id));
        if let Some(index) = self.teams.iter().position(expects) {
            self.event(TeamKey(index as u32), effects, |turn| turn.learn_of_heir(id));
            self.add_heir(TeamKey(index as u32), effects);
        }
        self.abandoned.insert(id);
        self.farewells.payload(id)
    }

    /// Adds the heir of `old`, if that is due, and hands it to the ranks.
    #[cold]
    fn add_heir(&mut self, old: TeamKey, effects: &mut impl Effects) {
        let Some(before) = self.teams[old.0 as usize].as_deref_mut() else { return };
        let Some(Heir { proposal, fabric_takes_any_memory, requests }) = before.bequeath() else { return };
        let (id, spec, label) = (TeamId(proposal.id), before.layout.spec(), before.watch.label.clone());
        let layout = effects.layout(id, || spec.shrunk(id, |rank| proposal.ranks.contains(rank)));
        let node = spec.vertices[before.vertex as usize].node;
        let vertex = layout.spec().vertices.iter().position(|vertex| vertex.node == node);
        let vertex = vertex.expect("the heir has a rank here") as u32;
        let is_taken = self.teams.iter().flatten().any(|team| team.layout.spec().id == id);
        let added = (!is_taken).then(|| self.add_team(layout.clone(), vertex, fabric_takes_any_memory));
        let Some(Ok(team)) = added else {
            return requests.into_iter().flatten().for_each(|r| effects.complete(r, Err(&Fault::Excluded)));
        };
        self.label(team, label);
        effects.shrunk(old, team, layout.clone(), vertex);
        for (&rank, request) in layout.ranks_of(vertex).iter().zip(&requests) {
            let local = self.join(team, rank).expect("the team is new");
            request.iter().for_each(|&request| effects.answer(request, Answer::Shrunk { team, rank, local }));
        }
        for (local, _) in (0..).zip(requests).filter(|(_, request)| request.is_none()) {
            self.rank_died(team, local, effects);
        }
    }

    /// Reports that a rank's process is gone. Its open requests still complete.
    pub fn rank_died(&mut self, team: TeamKey, local: u32, effects: &mut impl Effects) {
        self.event(team, effects, |turn| turn.rank_died(local));
    }

    /// Reports that a rank has exited while its close was open. The close goes on without it.
    pub fn abandon_close(&mut self, team: TeamKey, local: u32, effects: &mut impl Effects) {
        self.event(team, effects, |turn| turn.abandon_close(local));
    }

    /// Takes a message that is known to come from the other vertex that `header.from` names. A driver answers a
    /// message for an [unknown team](Self::unknown_team) with `Kind::Gone`, unless that is the message's own kind.
    #[inline]
    pub fn receive(&mut self, team: TeamKey, header: &Header, payload: &[u8], effects: &mut impl Effects) {
        self.event(team, effects, |turn| turn.receive(header, payload));
    }

    /// Reports a put that has filled the place expected under `header.landing.ticket`.
    #[inline]
    pub fn landed(&mut self, header: &Header, effects: &mut impl Effects) {
        let ticket = header.landing.ticket;
        self.event(self.graph[ticket].team, effects, |turn| turn.landed(ticket, header));
    }

    /// Reports the end of a pending copy or reduction, or that the source of a put is free.
    #[inline]
    pub fn finished(&mut self, ticket: Ticket, outcome: Outcome, effects: &mut impl Effects) {
        self.event(self.graph[ticket].team, effects, |turn| turn.finished(ticket, outcome));
    }

    /// Reports that the connection to a peer has ended, and with it every ticket there. `dead` says that its
    /// process is known to be gone.
    pub fn peer_lost(&mut self, peer: Peer, dead: bool, effects: &mut impl Effects) {
        self.event(peer.team, effects, |turn| turn.peer_lost(peer.vertex, dead));
    }

    /// Fires the timers that are due, and gives each team that can move one bounded turn. True if there is more.
    #[inline]
    pub fn advance(&mut self, effects: &mut impl Effects) -> bool {
        if self.now >= self.deadline {
            self.deadline = NEVER;
            for key in (0..self.teams.len() as u32).map(TeamKey) {
                self.with(key, effects, |turn| {
                    let due = turn.now >= turn.team.deadline;
                    if due {
                        turn.tick();
                    }
                    due
                });
            }
        }
        for _ in 0..self.queue.len() {
            let Some(key) = self.queue.pop_front() else { break };
            let mut is_steady = true;
            self.with(key, effects, |turn| {
                turn.team.queued = false;
                is_steady = turn.team.is_steady();
                is_steady && turn.advance()
            });
            if !is_steady {
                self.add_heir(key, effects);
                self.with(key, effects, |turn| turn.attend());
            }
        }
        !self.queue.is_empty() || self.now >= self.deadline
    }

    /// Whether a team is waiting for its turn in [`advance`](Self::advance).
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }

    /// When [`advance`](Self::advance) is next due without an event. It may be early.
    #[inline]
    pub fn deadline(&self) -> Option<Nanos> {
        (self.deadline != NEVER).then_some(self.deadline)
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
