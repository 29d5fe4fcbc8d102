//! How a team fails, tells its peers, and gives back what it holds.
//!
//! Requests get their fault once no worker or link is using their buffers. Slots go back to the pool later,
//! once no peer can still write to them.

use outboard_proto::{Fault, Header, Kind};

use super::{MILLISECOND, Standing, Turn};
use crate::control::{self, Message};
use crate::graph::{State, Step};
use crate::{Effects, Nanos};

/// How long a team goes on after a rank with nothing in flight has exited without closing it, so that the
/// others can finish the last operation.
const EXIT_GRACE: Nanos = 300 * MILLISECOND;

impl<E: Effects> Turn<'_, E> {
    /// Fails the team, unless it has failed already.
    #[cold]
    pub fn fail(&mut self, fault: Fault) {
        if self.team.fault.is_some() {
            return;
        }
        let message = postcard::to_stdvec(&Message::Failed(fault.clone())).expect("a vector can grow");
        self.team.fault = Some(fault);
        self.clear_channels();
        self.withdraw(None);
        self.tell_everyone(Kind::Control, &message);
        self.wind_down();
    }

    #[cold]
    pub(super) fn fail_on_protocol(&mut self, vertex: u32) {
        self.fail(Fault::Protocol { agent: self.team.layout.spec().vertices[vertex as usize].name });
    }

    /// Sends to the neighbours in the control tree and to every peer that the team has dealt with.
    fn tell_everyone(&mut self, kind: Kind, payload: &[u8]) {
        for vertex in control::neighbours(self.team.vertex, self.team.layout.vertices()) {
            self.team.channels.open(vertex);
        }
        let listening = self.team.channels.0.iter().filter(|channel| !channel.peer_is_gone);
        for vertex in listening.map(|channel| channel.vertex).collect::<Vec<u32>>() {
            self.send_message(vertex, kind, Header { tag: control::MESSAGE, ..Header::default() }, payload);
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
        if team.on_wire == 0 {
            for id in self.graph.of_team(self.team.key) {
                self.free(id);
            }
        }
    }

    pub(super) fn receive_control(&mut self, header: &Header, payload: &[u8]) {
        if header.tag == control::SIGNATURES {
            if self.team.fault.is_none() {
                self.team.channels.open(header.from);
                self.receive_signatures(header, payload);
            }
            return;
        }
        match postcard::from_bytes(payload) {
            Ok(Message::Failed(fault)) => {
                if let (Some(ours), None) = (&self.team.fault, self.team.channels.find(header.from)) {
                    // It was not told, and may hold slots until it is.
                    let reply =
                        postcard::to_stdvec(&Message::Failed(ours.clone())).expect("a vector can grow");
                    self.send_message(
                        header.from,
                        Kind::Control,
                        Header { tag: control::MESSAGE, ..Header::default() },
                        &reply,
                    );
                }
                self.peer_is_done(header.from, fault);
            }
            Err(_) => self.fail_on_protocol(header.from),
        }
    }

    fn peer_is_done(&mut self, vertex: u32, fault: Fault) {
        self.team.channels.open(vertex).peer_is_done = true;
        self.fail(fault);
        self.withdraw(None);
        self.wind_down();
    }

    /// Handles a vertex that no longer knows the team.
    pub(super) fn peer_left(&mut self, vertex: u32) {
        let team = &mut *self.team;
        team.channels.open(vertex).peer_is_gone = true;
        // A close ends on one vertex only after every rank has posted it.
        if team.fault.is_some() || team.members.iter().any(|member| member.standing != Standing::Closing) {
            let (rank, operation) = (team.layout.ranks_of(vertex)[0], team.oldest);
            self.peer_is_done(vertex, Fault::RankLeft { rank, operation });
        }
    }

    /// Handles the end of the connection to `vertex`, and with it of every ticket there.
    pub fn peer_lost(&mut self, vertex: u32, dead: bool) {
        let Some(channel) = self.team.channels.find(vertex) else { return };
        let had_left = std::mem::replace(&mut channel.peer_is_gone, true);
        if had_left && self.team.on_wire == 0 {
            return;
        }
        self.withdraw(Some(vertex));
        let (agent, ranks) =
            (self.team.layout.spec().vertices[vertex as usize].name, self.team.layout.served_by(vertex));
        self.peer_is_done(
            vertex,
            if dead { Fault::AgentDied { agent, ranks } } else { Fault::AgentUnreachable { agent, ranks } },
        );
    }

    /// Handles the death of a local rank's process.
    pub fn rank_died(&mut self, local: u32) {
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
        if open > 0 || awaited {
            self.fail(fault);
        } else {
            let due = self.team.doom.get_or_insert((self.now + EXIT_GRACE, fault)).0;
            self.team.wake_at(due);
        }
    }

    pub(super) fn check_deadlines(&mut self) {
        let team = &mut *self.team;
        if let Some((due, fault)) = team.doom.clone() {
            if due <= self.now {
                return self.fail(fault);
            }
            team.wake_at(due);
        }
        for operation in team.oldest..team.oldest + team.operations.len() as u64 {
            let (deadline, timeout_ms) =
                (team.operation(operation).deadline, team.operation(operation).timeout_ms);
            if !team
                .members
                .iter()
                .any(|member| member.part(operation).is_some_and(|part| part.request.is_some()))
            {
                team.operation_mut(operation).deadline = super::NEVER;
            } else if deadline <= self.now {
                let late = team.members.iter().filter(|m| m.posted() <= operation).map(|m| m.rank).collect();
                return self.fail(Fault::Timeout { operation, timeout_ms, late });
            } else {
                team.wake_at(deadline);
            }
        }
    }

    /// The last act of a team that is over.
    pub fn leave(&mut self) {
        self.clear_channels();
        self.tell_everyone(Kind::Gone, &[]);
        self.effects.removed(self.team.key);
    }
}
