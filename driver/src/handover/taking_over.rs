//! The side of a handover that takes over: restores the paused teams, and keeps each client's place until it is back.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use outboard_engine::{Nanos, Node, Rank, TeamKey};
use outboard_proto::{Fault, Head, Opcode, TeamId, TeamSpec};
use outboard_transport::link::{AgentEnd, Caller, LinkError};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::state::{HandoverState, HeldClose, PausedTeam, SavedClient, SavedHandle};
use crate::clients::{AttachedClient, NO_SLOT};
use crate::driver::saturating_nanos;
use crate::poller::EventSource;
use crate::team_handles::TeamHandle;
use crate::teams::Membership;
use crate::{Driver, JoinTeamError, Token};

/// What is kept for a client from a handover until it has posted again all that it had open.
pub(crate) struct Absence {
    /// How many descriptors it has yet to repeat, or `None` until it has attached again.
    awaited_posts: Option<u32>,
    /// The pidfd of a client on this machine, until it has attached again.
    process: Option<OwnedFd>,
    /// The handles of the teams that it has closed, and that can be closed here only after those descriptors.
    pub(super) closes: Vec<u32>,
}

/// The restored ranks that no client has claimed yet, by their team's id and their number.
type RestoredRanks = HashMap<(u64, u32), Membership>;

impl Driver {
    /// Goes on from where a predecessor stopped. The driver must be new, with a config that `state` has
    /// [adapted](HandoverState::adapt). A client that has not attached again within `patience` counts as dead.
    pub fn take_over(&mut self, state: HandoverState, patience: Duration) {
        self.absences_end = self.read_clock().saturating_add(saturating_nanos(patience));
        let decoded =
            state.ended_teams.iter().filter_map(|team| Some((team.id, Fault::decode(&team.fault)?)));
        let (mut faults, mut ranks): (HashMap<u64, Fault>, _) = (decoded.collect(), RestoredRanks::new());
        for team in state.paused_teams {
            if let Err(error) = self.restore_team(team, &mut ranks, &mut faults) {
                tracing::warn!(error, "cannot take a team over");
            }
        }
        for (&id, fault) in &faults {
            let shrunk_team =
                state.ended_teams.iter().find(|team| team.id == id).and_then(|team| team.shrunk_team);
            self.engine.abandon_team(TeamId(id), fault.clone(), shrunk_team);
        }
        tracing::info!(teams = self.io.teams.len(), clients = state.clients.len(), "took over");
        let restore = |client| self.restore_client(client, &mut ranks, &faults);
        let exited: Vec<usize> = state.clients.into_iter().filter_map(restore).collect();
        exited.into_iter().for_each(|key| self.disconnect_client(key, &LinkError::Closed));
        let teams: HashSet<TeamKey> = self.io.teams.keys().into_iter().collect();
        for member in ranks.into_values().filter(|member| teams.contains(&member.team)) {
            self.engine.rank_died(member.team, member.local, &mut self.io);
        }
    }

    fn restore_team(
        &mut self,
        saved: PausedTeam,
        ranks: &mut RestoredRanks,
        faults: &mut HashMap<u64, Fault>,
    ) -> Result<(), String> {
        let spec = TeamSpec::decode(&saved.spec).map_err(|error| error.to_string())?;
        let node = spec.nodes.iter().position(|node| node.agent == self.handle.agent_id());
        let node = node.ok_or("the team has no rank here")?;
        let (TeamId(id), agent) = (spec.id, spec.nodes[node].name);
        let refused = |error: JoinTeamError| {
            faults.insert(id, Fault::HandoverFailed { agent });
            error.to_string()
        };
        let team = self.add_team(spec, Node(node as u32), saved.owner).map_err(refused)?;
        self.engine.label(team, saved.label);
        for &rank in self.io.teams.layout(team).ranks_of(node as u32) {
            let local = self.engine.join(team, Rank(rank)).expect("the team is new");
            ranks.insert((id, rank), self.io.teams.membership(team, Rank(rank), local));
        }
        self.engine.restore_team(team, saved.bookmark, &mut self.io);
        Ok(())
    }

    /// Adds a client without a link. Returns its key if its process is gone.
    fn restore_client(
        &mut self,
        saved: SavedClient,
        ranks: &mut RestoredRanks,
        faults: &HashMap<u64, Fault>,
    ) -> Option<usize> {
        let permit = self.handle.0.client_counts.take_over(saved.owner);
        let mut client = AttachedClient::new(saved.token, saved.label, saved.pid, permit);
        (client.follows_handovers, client.description) = (true, saved.description);
        let (mut closes_at_once, mut closes) = (Vec::new(), Vec::new());
        let ended = |fault: Option<Fault>| fault.map(|fault| TeamHandle::Ended(Box::new(fault)));
        let restore = |(handle, team): (u32, SavedHandle)| {
            let team = match team {
                SavedHandle::Ended(fault) => ended(Fault::decode(&fault))?,
                SavedHandle::Member { team, rank, close } => {
                    match close {
                        Some(HeldClose::AtOnce) => closes_at_once.push(handle),
                        Some(HeldClose::AfterPosts) => closes.push(handle),
                        None => {}
                    }
                    ranks
                        .remove(&(team, rank))
                        .map(TeamHandle::Open)
                        .or_else(|| ended(faults.get(&team).cloned()))?
                }
            };
            Some((handle, team))
        };
        client.teams = saved.teams.into_iter().filter_map(restore).collect();

        let key = self.add_client(client);
        let pid = saved.pid.and_then(|pid| Pid::from_raw(pid.max(0)));
        let process = pid.map(|pid| pidfd_open(pid, PidfdFlags::empty()));
        let has_exited = saved.has_exited || matches!(process, Some(Err(Errno::SRCH)));
        let is_watched =
            |process: &OwnedFd| self.poller.register(process.as_fd(), EventSource::Client(key)).is_ok();
        let process = process.and_then(Result::ok).filter(is_watched);
        self.io.clients[key].absence = Some(Box::new(Absence { awaited_posts: None, process, closes }));
        closes_at_once.into_iter().for_each(|handle| self.repeat_close(key, handle));
        has_exited.then_some(key)
    }

    /// Makes a close that the predecessor had taken, and for whose result the client does not wait.
    fn repeat_close(&mut self, key: usize, handle: u32) {
        let client = &mut self.io.clients[key];
        match client.teams.get(handle) {
            Some(&TeamHandle::Open(member)) => {
                let (request_id, request) = self.io.memory.open();
                let head =
                    Head { opcode: Opcode::Close as u8, slot: NO_SLOT, team: handle, ..Head::default() };
                (request.client, request.head, request.uses_fabric) = (key, head, member.uses_fabric);
                self.io.requests_on_fabric += usize::from(member.uses_fabric);
                self.io.stats.requests_posted += 1;
                client.detached_closes += 1;
                client.teams.start_close(handle, member, request_id);
                self.engine.close(member.team, member.local, request_id, 0, &mut self.io);
            }
            Some(TeamHandle::Ended(_)) => client.teams.remove(handle),
            Some(TeamHandle::Closing(..)) | None => {}
        }
    }

    fn absent_clients(&self) -> impl Iterator<Item = (usize, &AttachedClient)> {
        let is_absent = |client: &AttachedClient| {
            client.absence.as_ref().is_some_and(|absence| absence.awaited_posts.is_none())
        };
        self.io.clients.iter().filter(move |(_, client)| is_absent(client))
    }

    /// Whether `token` names a client of the predecessor that has not attached again, and `caller` may be that client.
    pub fn awaits_client(&self, token: &Token, caller: Caller) -> bool {
        let user = if let Caller::Local { uid, .. } = caller { Some(uid) } else { None };
        self.absent_clients().any(|(_, client)| client.token == *token && client.label.user == user)
    }

    pub(crate) fn on_client_returned(&mut self, token: &Token, link: Box<dyn AgentEnd>, held_requests: u32) {
        let Some((key, _)) = self.absent_clients().find(|(_, client)| client.token == *token) else { return };
        let absence = self.io.clients[key].absence.as_mut().expect("the client is absent");
        (absence.awaited_posts, absence.process) = (Some(held_requests), None);
        self.connect_client(key, link);
        self.count_repeated_posts(key, 0);
    }

    /// Notes that a client that is back has repeated `count` more descriptors. After the last, makes its held closes.
    #[cold]
    pub(crate) fn count_repeated_posts(&mut self, key: usize, count: u32) {
        let is_over = |absence: &mut Box<Absence>| {
            absence.awaited_posts = absence.awaited_posts.map(|awaited| awaited.saturating_sub(count));
            absence.awaited_posts == Some(0)
        };
        if let Some(absence) = self.io.clients[key].absence.take_if(is_over) {
            absence.closes.into_iter().for_each(|handle| self.repeat_close(key, handle));
        }
    }

    #[cold]
    pub(crate) fn give_up_absent_clients(&mut self) {
        self.absences_end = Nanos::MAX;
        let error =
            LinkError::Broken("it has not attached again within `reattach_timeout` of the handover".into());
        for key in self.absent_clients().map(|(key, _)| key).collect::<Vec<_>>() {
            self.disconnect_client(key, &error);
        }
    }
}
