//! The side of a handover that leaves: pauses the teams, tells the clients, and describes both for the successor.

use std::time::{Duration, Instant};

use outboard_engine::{HandoverIntent, HandoverStatus, Nanos, TeamKey};
use outboard_proto::{Completion, CompletionStatus, Fault, HandoverNotice, INLINE_BYTES};
use zerocopy::IntoBytes;

use super::state::{EndedTeam, HandoverState, HeldClose, PausedTeam, SavedClient, SavedHandle};
use crate::Driver;
use crate::clients::NO_SLOT;
use crate::driver::saturating_nanos;
use crate::team_handles::TeamHandle;

/// The teams get at least this long to settle, even if draining has used up all the time.
const LEAST_SETTLING_TIME: Nanos = 5_000_000_000;
/// How long the driver waits for its last messages to reach its peers, and then for its last completions to reach the hosts.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// The limits on the waits of a handover.
#[derive(Clone, Copy, Debug)]
pub struct HandoverLimits {
    /// How long the driver waits for the teams that cannot be paused, or cannot be yet.
    pub drain: Duration,
    /// How long peers and ranks wait for the successor.
    pub timeout: Duration,
}

impl HandoverLimits {
    fn timeout_ms(&self) -> u32 {
        self.timeout.as_millis().try_into().unwrap_or(u32::MAX)
    }
}

/// How far a driver has come in leaving. Each stage ends at its deadline at the latest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HandoverStage {
    None,
    /// It waits for the teams of clients that cannot follow a handover. All others run at full speed.
    Draining(Nanos),
    /// It waits until every team could pause without a rank's help.
    Settling(Nanos),
    /// It waits until they have paused, and takes no more joins.
    Pausing(Nanos),
    /// It waits until its peers have all that it has sent.
    Flushing(Nanos),
}

impl HandoverStage {
    pub fn has_begun(self) -> bool {
        self != Self::None
    }

    #[inline]
    pub fn is_leaving(self) -> bool {
        matches!(self, Self::Pausing(_) | Self::Flushing(_))
    }
}

fn encoded(fault: &Fault) -> Vec<u8> {
    fault.encode(&mut [0; INLINE_BYTES]).into()
}

impl Driver {
    /// Begins a handover, or takes it further. Call it every few milliseconds until it returns true, and then call
    /// [`hand_over`](Self::hand_over).
    pub fn advance_handover(&mut self, limits: HandoverLimits) -> bool {
        let now = self.read_clock();
        let after = |time: Duration| now.saturating_add(saturating_nanos(time));
        let drained = self.teams_of_old_clients();
        let mut teams = self.io.teams.keys();
        teams.retain(|team| !drained.contains(team));
        let any_is = |driver: &Self, statuses: &[HandoverStatus]| {
            teams.iter().any(|&team| statuses.contains(&driver.engine.handover_status(team)))
        };
        use HandoverStatus::{Settled, Unanswered, Unsettled};
        self.handover = match self.handover {
            HandoverStage::None => HandoverStage::Draining(after(limits.drain)),
            HandoverStage::Draining(end) if drained.is_empty() || now >= end => {
                HandoverStage::Settling(end.max(now + LEAST_SETTLING_TIME))
            }
            HandoverStage::Settling(end) if now < end && any_is(self, &[Unanswered, Unsettled]) => {
                for &team in &teams {
                    self.engine.set_handover_intent(team, HandoverIntent::Prepare, &mut self.io);
                }
                HandoverStage::Settling(end)
            }
            HandoverStage::Settling(_) => {
                let leave = HandoverIntent::Leave { timeout_ms: limits.timeout_ms() };
                for &team in &teams {
                    match self.engine.handover_status(team) {
                        Settled => self.engine.set_handover_intent(team, leave, &mut self.io),
                        Unsettled => self.give_up_team(team),
                        _ => {}
                    }
                }
                // The teams that pause at once are waiting from now on, so a slow one must leave the successor some time.
                HandoverStage::Pausing(after(limits.timeout / 2))
            }
            HandoverStage::Pausing(end) if now >= end || !self.is_pausing_any(&teams) => {
                HandoverStage::Flushing(after(FLUSH_TIME))
            }
            HandoverStage::Flushing(end) if now >= end || self.io.fabrics.is_drained() => return true,
            stage => stage,
        };
        false
    }

    /// The teams that have a rank here whose client cannot follow a handover.
    fn teams_of_old_clients(&self) -> Vec<TeamKey> {
        let old_clients = self.io.clients.iter().filter(|(_, client)| !client.follows_handovers);
        let teams =
            old_clients.flat_map(|(_, client)| client.teams.iter()).filter_map(|(_, team)| match team {
                TeamHandle::Open(member) | TeamHandle::Closing(member, _) => Some(member.team),
                TeamHandle::Ended(_) => None,
            });
        teams.collect()
    }

    fn is_pausing_any(&self, teams: &[TeamKey]) -> bool {
        teams.iter().any(|&team| {
            let status = self.engine.handover_status(team);
            matches!(status, HandoverStatus::Settled | HandoverStatus::Unsettled)
                && self.engine.fault(team).is_none()
        })
    }

    /// Fails a team that is still waiting for a rank, or for another agent's successor.
    fn give_up_team(&mut self, team: TeamKey) {
        let fault = self.fault_on_leaving(team, true);
        self.engine.fail(team, fault, &mut self.io);
    }

    /// What the ranks of a team that ends with this driver are told. `has_answered` says that all its agents know of the
    /// handover. The others only see that this one is gone.
    fn fault_on_leaving(&mut self, team: TeamKey, has_answered: bool) -> Fault {
        let ((_, node), layout) = (self.io.connections.position(team), self.io.teams.layout(team));
        let agent = layout.agent_name(node);
        match self.engine.fault(team) {
            Some(fault) => fault.clone(),
            None if has_answered => Fault::HandoverFailed { agent },
            None => Fault::AgentDied { agent, ranks: layout.ranks_for_fault(node) },
        }
    }

    /// Tells the clients to attach to the successor, stops the driver, and returns what the successor needs. The successor
    /// must not start until this driver has been dropped.
    pub fn hand_over(&mut self, limits: HandoverLimits) -> HandoverState {
        let (mut paused_teams, mut ended_teams) = (Vec::new(), Vec::new());
        for team in self.io.teams.keys() {
            match self.engine.handover_status(team) {
                HandoverStatus::Paused(bookmark) => paused_teams.push(PausedTeam {
                    spec: self.io.teams.spec(team).encode(),
                    bookmark,
                    owner: self.io.teams.owner(team).clone(),
                    label: self.engine.label_of(team).clone(),
                }),
                status => {
                    let fault = self.fault_on_leaving(team, status != HandoverStatus::Unanswered);
                    let (id, shrunk_team) = (self.io.teams.spec(team).id.0, self.engine.shrunk_id(team));
                    ended_teams.push(EndedTeam { id, fault: encoded(&fault), shrunk_team });
                }
            }
        }
        let followers = self.io.clients.iter().filter(|(_, client)| client.follows_handovers);
        let followers: Vec<usize> = followers.map(|(key, _)| key).collect();
        let clients: Vec<SavedClient> = followers.iter().map(|&key| self.save_client(key)).collect();
        tracing::info!(
            paused = paused_teams.len(),
            ended = ended_teams.len(),
            clients = clients.len(),
            "handing over"
        );

        // Over `doca` completions arrive in any order, and the notice must be the last.
        let notice = HandoverNotice { timeout_ms: limits.timeout_ms() };
        let (slot, generation, status) =
            (HandoverNotice::SLOT, HandoverNotice::GENERATION, CompletionStatus::Done);
        let unfinished = self.finish_sending(&followers);
        for &key in followers.iter().filter(|key| !unfinished.contains(key)) {
            if let Some(link) = self.io.clients[key].live_link() {
                link.complete(&Completion { slot, generation, status, body: notice.as_bytes() });
            }
        }
        self.finish_sending(&followers);
        self.stop();
        HandoverState {
            agent: self.handle.agent_id(),
            fabrics: self
                .handle
                .fabrics()
                .iter()
                .map(|fabric| (fabric.name.clone(), fabric.address))
                .collect(),
            chunk_bytes: self.handle.chunk_bytes(),
            paused_teams,
            ended_teams,
            clients,
        }
    }

    /// Waits for a short time until the completions of these clients have arrived. Returns the clients whose have not.
    fn finish_sending(&mut self, clients: &[usize]) -> Vec<usize> {
        let (started, mut unfinished) = (Instant::now(), clients.to_vec());
        while !unfinished.is_empty() && started.elapsed() < FLUSH_TIME {
            unfinished
                .retain(|&key| self.io.clients[key].live_link().is_some_and(|link| !link.finish_sending()));
            std::thread::yield_now();
        }
        unfinished
    }

    fn save_client(&mut self, key: usize) -> SavedClient {
        let client = &self.io.clients[key];
        let mut teams = Vec::new();
        for (handle, team) in client.teams.iter() {
            let (member, close) = match *team {
                TeamHandle::Ended(ref fault) => {
                    teams.push((handle, SavedHandle::Ended(encoded(fault))));
                    continue;
                }
                TeamHandle::Open(member) => {
                    let is_closed =
                        client.absence.as_ref().is_some_and(|absence| absence.closes.contains(&handle));
                    (member, is_closed.then_some(HeldClose::AfterPosts))
                }
                TeamHandle::Closing(member, request_id) => {
                    let is_detached = self.io.memory.request(request_id).head.slot == NO_SLOT;
                    let close = match self.engine.handover_status(member.team) {
                        HandoverStatus::Paused(bookmark)
                            if self.engine.posted_by(member.team, member.local) == bookmark.cut + 1 =>
                        {
                            HeldClose::AtOnce
                        }
                        _ => HeldClose::AfterPosts,
                    };
                    (member, (is_detached || client.is_disconnected).then_some(close))
                }
            };
            let team = self.io.teams.spec(member.team).id.0;
            teams.push((handle, SavedHandle::Member { team, rank: member.rank.0, close }));
        }
        SavedClient {
            token: client.token,
            label: client.label.clone(),
            owner: client.permit.owner.clone(),
            pid: client.pid,
            has_exited: client.is_disconnected,
            description: client.description.clone(),
            teams,
        }
    }
}
