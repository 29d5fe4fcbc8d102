//! How a team fails, tells its peers, and gives back what it holds.
//!
//! Requests get their fault once no worker or link is using their buffers. Slots go back to the pool later,
//! once no peer can still write to them.

use outboard_proto::{Fault, Header, Kind};

use super::{MILLISECOND, Standing, Turn};
use crate::control::{self, Farewell, Loss, Message};
use crate::graph::{State, Step};
use crate::{Effects, Nanos};

/// How long a team goes on after a rank with nothing in flight has exited without closing it, so that the
/// others can finish the last operation.
const EXIT_GRACE: Nanos = 300 * MILLISECOND;
/// How long a close that no rank here waits for goes on after a peer has finished it. Only a faulty peer makes it last.
const CLOSE_GRACE: Nanos = 10_000 * MILLISECOND;

/// The tag of a `Kind::Gone` from a vertex that is leaving. One without it answers a message for an unknown team.
const LEAVING: u64 = 1;

impl<E: Effects> Turn<'_, E> {
    /// Fails the team, unless it has failed already.
    #[cold]
    pub fn fail(&mut self, fault: Fault) {
        if self.team.fault.is_some() {
            return;
        }
        self.team.fault = Some(fault);
        self.clear_channels();
        self.withdraw(None);
        self.spread_fault();
        self.wind_down();
    }

    #[cold]
    pub(super) fn fail_on_protocol(&mut self, vertex: u32) {
        self.fail(Fault::Protocol { agent: self.team.layout.spec().vertices[vertex as usize].name });
    }

    /// Fails the team because `rank` gives it up, or with the death that has made it.
    pub fn abort(&mut self, rank: u32) {
        let doom = self.team.doom.take();
        self.fail(doom.map_or(Fault::Aborted { rank }, |(_, fault)| fault));
    }

    /// Tells the neighbours in the control tree, those beyond a neighbour that is lost, and every peer that the team
    /// has dealt with. Whoever is cut off by more than that finds a loss itself as soon as it has work.
    fn spread_fault(&mut self) {
        let team = &mut *self.team;
        for neighbour in team.neighbours() {
            let beyond =
                team.contacts.lost(neighbour).map(|_| control::neighbours(neighbour, team.layout.vertices()));
            for vertex in beyond.into_iter().flatten().chain([neighbour]) {
                if vertex != team.vertex && team.contacts.lost(vertex).is_none() {
                    team.channels.open(vertex);
                }
            }
        }
        self.team.listeners().into_iter().for_each(|vertex| self.tell_of_fault(vertex));
    }

    pub(super) fn tell_of_fault(&mut self, vertex: u32) {
        let team = &mut *self.team;
        if let Some(fault) = &team.fault
            && !std::mem::replace(&mut team.contacts.of(vertex).told, true)
        {
            let message = Message::Failed(fault.clone(), team.culprit);
            self.tell(vertex, &message);
        }
    }

    /// Takes back from the fabric what it will give. The tickets with a `lost` vertex are over anyway.
    fn withdraw(&mut self, lost: Option<u32>) {
        if self.team.on_wire == 0 {
            return;
        }
        for id in self.graph.of_team(self.team.key) {
            let node = &mut self.graph[id];
            let (Step::Send { to: transfer } | Step::Recv { from: transfer, .. }) = node.step else {
                continue;
            };
            let (peer, done) =
                (self.team.peer(transfer.vertex), self.team.channels.open(transfer.vertex).peer_is_done);
            let over = match lost {
                _ if node.state != State::OnWire => false,
                Some(vertex) => vertex == peer.vertex,
                None => self.effects.withdraw(peer, id, done),
            };
            if over {
                node.state = State::Waiting;
                self.team.on_wire -= 1;
            }
        }
    }

    /// Releases what a failed team can release by now.
    pub(super) fn wind_down(&mut self) {
        let team = &mut *self.team;
        let (Some(fault), 0) = (&team.fault, team.working) else { return };
        for member in &mut team.members {
            for request in member.parts.iter_mut().filter_map(|part| part.request.take()) {
                self.effects.complete(request, Err(fault));
            }
            if member.standing == Standing::Closing {
                member.standing = Standing::Left;
            }
        }
        team.pause.take_requests().for_each(|request| self.effects.complete(request, Err(fault)));
        if team.on_wire == 0 {
            for id in self.graph.of_team(self.team.key) {
                self.free(id);
            }
        }
    }

    /// Handles word from `vertex` that the team has failed.
    pub(super) fn hear_of_fault(&mut self, vertex: u32, fault: Fault, culprit: Option<(u32, Loss)>) {
        let team = &mut *self.team;
        // Only the first accusation is believed, so a vertex that returns cannot have its accusers fenced off.
        if let (None, Some((lost, loss))) = (&team.fault, culprit)
            && lost != team.vertex
            && lost < team.layout.vertices()
        {
            team.contacts.lose(lost, loss);
            team.culprit = culprit;
        }
        self.peer_is_done(vertex, fault);
        // It may hold slots until it is told.
        self.tell_of_fault(vertex);
    }

    fn peer_is_done(&mut self, vertex: u32, fault: Fault) {
        self.team.channels.open(vertex).peer_is_done = true;
        self.fail(fault);
        self.withdraw(None);
        self.wind_down();
    }

    /// Handles a vertex that no longer knows the team.
    #[cold]
    pub(super) fn peer_left(&mut self, header: &Header, farewell: &[u8]) {
        let (team, vertex) = (&mut *self.team, header.from);
        let farewell: Option<Farewell> = postcard::from_bytes(farewell).ok();
        let has_no_heir = farewell.as_ref().is_some_and(|farewell| farewell.heir.is_none());
        let had_left = std::mem::replace(&mut team.channels.open(vertex).peer_is_gone, true);
        let never_joined = !had_left && header.tag != LEAVING;
        team.contacts.lose(vertex, if has_no_heir { Loss::Dead } else { Loss::Unreachable });
        let rank = team.layout.ranks_of(vertex)[0];
        if let Some(Farewell { fault, heir }) = farewell {
            self.peer_is_done(vertex, fault.unwrap_or(Fault::RankDied { rank }));
            heir.into_iter().for_each(|id| self.learn_of_heir(id));
        } else if never_joined
            || team.fault.is_some()
            || team.members.iter().any(|m| m.standing != Standing::Closing)
        {
            // A close ends on one vertex only after every rank has posted it.
            let operation = team.oldest;
            self.peer_is_done(vertex, Fault::RankLeft { rank, operation });
        } else {
            self.limit_abandoned_close();
        }
    }

    /// Handles the exit of a local rank whose close is under way.
    pub fn abandon_close(&mut self, local: u32) {
        self.team.members[local as usize].has_exited = true;
        self.limit_abandoned_close();
    }

    /// Keeps a close with no timeout from holding the team for good.
    fn limit_abandoned_close(&mut self) {
        let team = &mut *self.team;
        let gone = team.channels.0.iter().find(|channel| channel.peer_is_gone);
        if let Some(gone) = gone.filter(|_| team.members.iter().all(|member| member.has_exited)) {
            let fault =
                Fault::RankLeft { rank: team.layout.ranks_of(gone.vertex)[0], operation: team.oldest };
            let due = team.doom.get_or_insert((self.now + CLOSE_GRACE, fault)).0;
            team.wake_at(due);
        }
    }

    /// Handles the end of the connection to `vertex`, and with it of every ticket there.
    pub fn peer_lost(&mut self, vertex: u32, dead: bool) {
        let (team, loss) = (&mut *self.team, if dead { Loss::Dead } else { Loss::Unreachable });
        let had_left = std::mem::replace(&mut team.channels.open(vertex).peer_is_gone, true);
        team.contacts.lose(vertex, loss);
        team.contacts.of(vertex).reconnect();
        if had_left && team.on_wire == 0 {
            return;
        }
        if team.fault.is_none() {
            team.culprit = Some((vertex, loss));
        }
        let (agent, ranks) =
            (team.layout.spec().vertices[vertex as usize].name, team.layout.served_by(vertex));
        self.withdraw(Some(vertex));
        self.peer_is_done(
            vertex,
            if dead { Fault::AgentDied { agent, ranks } } else { Fault::AgentUnreachable { agent, ranks } },
        );
        self.spread_fault();
    }

    /// Handles the death of a local rank's process.
    pub fn rank_died(&mut self, local: u32) {
        self.withdraw_from_shrink(local);
        let member = &mut self.team.members[local as usize];
        let open = member.parts.iter().filter(|part| part.request.is_some()).count();
        match member.standing {
            Standing::Joined => member.standing = Standing::Dead,
            // Its close goes on without it.
            Standing::Closing if open > 1 => {}
            _ => return,
        }
        let fault = Fault::RankDied { rank: member.rank };
        let awaited = member.parts.len() < self.team.operations.len();
        if open > 0 || awaited || self.team.pause.active {
            self.fail(fault);
        } else {
            let due = self.team.doom.get_or_insert((self.now + EXIT_GRACE, fault)).0;
            self.team.wake_at(due);
        }
    }

    /// The last act of a team that is over. Returns what is to be remembered of it, if it has failed.
    pub fn leave(&mut self) -> Option<Farewell> {
        self.clear_channels();
        let heir = self.team.heir_id();
        let farewell = self.team.fault.clone().map(|fault| Farewell { fault: Some(fault), heir });
        let payload = farewell.as_ref().map(Farewell::encode).unwrap_or_default();
        if farewell.is_none() {
            for vertex in self.team.neighbours() {
                self.team.channels.open(vertex);
            }
        }
        for vertex in self.team.listeners() {
            self.send_message(vertex, Kind::Gone, Header { tag: LEAVING, ..Header::default() }, &payload);
        }
        self.effects.removed(self.team.key);
        farewell
    }
}
