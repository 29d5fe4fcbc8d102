//! The peers' side of a driver: fabrics, the teams that use each connection, and whether it is alive.

use std::net::SocketAddr;
use std::sync::Arc;

use outboard_engine::{Outcome, Peer, TeamKey, Ticket};
use outboard_proto::{Header, Kind, NodeId, TeamId};
use outboard_transport::Mapping;
use outboard_transport::fabric::{self, Event, Fabric, FabricConfig, Loss, PeerId};

use crate::driver::{Poller, Source};
use crate::{Driver, FabricOffer, SetupError};

/// A peer is unreachable after this many beats without a word. Counting beats instead of time means that a
/// driver that was itself stopped does not blame its peers.
pub(crate) const SILENT_BEATS: u32 = 8;

/// The tags of a heartbeat. A pong repeats its ping's `team`.
const PING: u64 = 0;
const PONG: u64 = 1;

fn ping(team: u64) -> Header {
    Header { kind: Kind::Heartbeat as u8, tag: PING, team, ..Header::default() }
}

/// One connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub fabric: usize,
    pub peer: PeerId,
}

/// Dropped when the last of a team's connections has been checked.
pub(crate) type Checked = Arc<dyn Send + Sync>;

#[derive(Default)]
struct Connection {
    users: Vec<Peer>,
    /// The new teams whose ping is unanswered.
    checks: Vec<(TeamId, Checked)>,
    /// Whether it is in use and not known to be lost.
    watched: bool,
    silent_beats: u32,
}

struct Port {
    name: String,
    fabric: Box<dyn Fabric>,
    /// By `PeerId`.
    connections: Vec<Connection>,
    needs_flush: bool,
}

#[derive(Default)]
pub(crate) struct Wire {
    ports: Vec<Port>,
    /// The connection of each open put or expect.
    tickets: Vec<Option<Route>>,
}

impl Wire {
    /// Opens a fabric, and has `poller` watch it.
    pub fn open(
        &mut self,
        config: &FabricConfig,
        node: NodeId,
        pool: &Arc<Mapping>,
        poller: &Poller,
    ) -> Result<FabricOffer, SetupError> {
        let name = &config.name;
        let fabric = fabric::open(config, node, pool)
            .map_err(|cause| SetupError::Fabric { name: name.clone(), cause })?;
        poller.watch(fabric.fd(), Source::Fabric)?;
        let offer = FabricOffer { name: name.clone(), kind: config.kind.name(), address: fabric.address() };
        self.ports.push(Port { name: name.clone(), fabric, connections: Vec::new(), needs_flush: false });
        Ok(offer)
    }

    /// The number of the fabric with this name.
    pub fn named(&self, name: &str) -> Option<usize> {
        self.ports.iter().position(|port| port.name == name)
    }

    /// The fabric of `route`, for queueing something.
    #[inline]
    pub fn fabric(&mut self, route: Route) -> &mut dyn Fabric {
        let port = &mut self.ports[route.fabric];
        port.needs_flush = true;
        &mut *port.fabric
    }

    pub fn takes_any_memory(&self, fabric: usize) -> bool {
        self.ports[fabric].fabric.takes_any_memory()
    }

    #[inline]
    fn connection(&mut self, route: Route) -> &mut Connection {
        let (connections, index) = (&mut self.ports[route.fabric].connections, route.peer.0 as usize);
        if connections.len() <= index {
            connections.resize_with(index + 1, Connection::default);
        }
        &mut connections[index]
    }

    pub fn add_user(&mut self, fabric: usize, node: NodeId, address: SocketAddr, user: Peer) -> Route {
        let route = Route { fabric, peer: self.ports[fabric].fabric.peer(node, address) };
        let connection = self.connection(route);
        connection.users.push(user);
        connection.watched = true;
        route
    }

    pub fn remove_user(&mut self, route: Route, team: TeamKey) {
        self.connection(route).users.retain(|user| user.team != team);
        self.forget_if_unused(route);
    }

    /// The route to a node, for as long as `act` runs.
    pub fn visit<T>(
        &mut self,
        fabric: usize,
        node: NodeId,
        address: SocketAddr,
        act: impl FnOnce(Route, &mut Self) -> T,
    ) -> T {
        let route = Route { fabric, peer: self.ports[fabric].fabric.peer(node, address) };
        let result = act(route, self);
        self.forget_if_unused(route);
        result
    }

    /// If there is a connection to a node, holds `checked` until the node has answered on it or it is lost.
    pub fn check(
        &mut self,
        fabric: usize,
        node: NodeId,
        address: SocketAddr,
        team: TeamId,
        checked: &Checked,
    ) {
        self.visit(fabric, node, address, |route, wire| {
            if wire.fabric(route).has_connection(route.peer) {
                wire.fabric(route).send(route.peer, &ping(team.0), &[]);
                let connection = wire.connection(route);
                connection.checks.push((team, checked.clone()));
                connection.watched = true;
            }
        });
    }

    fn forget_if_unused(&mut self, route: Route) {
        let connection = self.connection(route);
        if connection.users.is_empty() && connection.checks.is_empty() {
            *connection = Connection::default();
            self.fabric(route).forget(route.peer);
        }
    }

    #[inline]
    pub fn open_ticket(&mut self, ticket: Ticket, route: Route) {
        if self.tickets.len() <= ticket as usize {
            self.tickets.resize(ticket as usize + 1, None);
        }
        self.tickets[ticket as usize] = Some(route);
    }

    /// False if the ticket was withdrawn after its event was polled.
    #[inline]
    fn close_ticket(&mut self, ticket: Ticket) -> bool {
        self.tickets.get_mut(ticket as usize).and_then(Option::take).is_some()
    }

    pub fn withdraw(&mut self, ticket: Ticket, peer_is_done: bool) -> bool {
        let route = self.tickets[ticket as usize];
        let over = route.is_none_or(|route| self.fabric(route).withdraw(ticket, peer_is_done));
        if over {
            self.close_ticket(ticket);
        }
        over
    }

    #[inline]
    pub fn flush(&mut self) {
        for port in self.ports.iter_mut().filter(|port| port.needs_flush) {
            port.needs_flush = false;
            port.fabric.flush();
        }
    }

    /// False if there is work already.
    pub fn arm(&mut self) -> bool {
        self.ports.iter_mut().all(|port| port.fabric.arm())
    }

    /// Says that a fabric's descriptor was readable.
    pub fn notice(&mut self) {
        self.ports.iter_mut().for_each(|port| port.fabric.notice());
    }

    pub fn is_drained(&mut self) -> bool {
        self.ports.iter_mut().all(|port| port.fabric.is_drained())
    }

    /// Asks the quiet connections for a word, and cuts those that have given none for too long.
    pub fn beat(&mut self) {
        for port in &mut self.ports {
            for (peer, connection) in (0..).map(PeerId).zip(&mut port.connections).filter(|(_, c)| c.watched)
            {
                connection.silent_beats += 1;
                if connection.silent_beats > SILENT_BEATS {
                    port.fabric.disconnect(peer);
                } else if connection.silent_beats > 1 {
                    port.fabric.send(peer, &ping(0), &[]);
                    port.needs_flush = true;
                }
            }
        }
    }
}

impl Driver {
    /// Opens one more fabric, for teams that form from now on. [`Handle::fabrics`](crate::Handle::fabrics) does not
    /// list it.
    pub fn add_fabric(&mut self, config: &FabricConfig) -> Result<FabricOffer, SetupError> {
        self.io.wire.open(config, self.handle.node(), &self.io.memory.pool, &self.poller)
    }

    /// Polls every fabric. True if there was more than heartbeats.
    #[inline]
    pub(crate) fn poll_fabrics(&mut self) -> bool {
        let mut found = false;
        let mut inbox = std::mem::take(&mut self.inbox);
        for fabric in 0..self.io.wire.ports.len() {
            self.io.wire.ports[fabric].fabric.poll(&mut inbox);
            for event in &inbox.events {
                found |= self.handle_event(fabric, event, &inbox.bytes);
            }
            found |= std::mem::take(&mut inbox.has_progress);
            inbox.events.clear();
            inbox.bytes.clear();
        }
        self.inbox = inbox;
        found
    }

    #[inline]
    fn handle_event(&mut self, fabric: usize, event: &Event, bytes: &[u8]) -> bool {
        if let Event::Message { peer, header, .. } | Event::Landed { peer, header } = event {
            self.io.wire.connection(Route { fabric, peer: *peer }).silent_beats = 0;
            let is_data =
                !matches!(Kind::from_repr(header.kind), Some(Kind::Control | Kind::Survey | Kind::Gone));
            self.io.stats.bytes_received += if is_data { header.payload_bytes() as u64 } else { 0 };
        }
        match *event {
            Event::Message { peer, ref header, at } => {
                return self.handle_message(
                    Route { fabric, peer },
                    header,
                    &bytes[at..][..header.payload_bytes()],
                );
            }
            Event::Landed { ref header, .. } if self.io.wire.close_ticket(header.landing.ticket) => {
                self.engine.landed(header, &mut self.io);
            }
            Event::Sent { ticket } if self.io.wire.close_ticket(ticket) => {
                self.engine.finished(ticket, Outcome::Done, &mut self.io)
            }
            Event::Lost { peer, loss } => self.lose(Route { fabric, peer }, loss),
            Event::Landed { .. } | Event::Sent { .. } => {}
        }
        true
    }

    #[inline]
    fn handle_message(&mut self, route: Route, header: &Header, payload: &[u8]) -> bool {
        let io = &mut self.io;
        let reply = |kind: Kind, tag: u64, payload: &[u8], wire: &mut Wire| {
            // `from` of the reply is not known here, so the receiver finds it from the connection.
            let reply = Header {
                kind: kind as u8,
                team: header.team,
                from: u32::MAX,
                tag,
                bytes: payload.len() as u32,
                ..Header::default()
            };
            wire.fabric(route).send(route.peer, &reply, payload);
        };
        if header.kind == Kind::Survey as u8 {
            self.receive_survey(route, header, payload);
            return false;
        }
        if header.kind == Kind::Heartbeat as u8 {
            if header.tag == PING {
                reply(Kind::Heartbeat, PONG, &[], &mut io.wire);
            } else {
                io.wire.connection(route).checks.retain(|(team, _)| team.0 != header.team);
                io.wire.forget_if_unused(route);
            }
            return false;
        }
        let is_gone = header.kind == Kind::Gone as u8;
        let from = if is_gone && header.from == u32::MAX {
            let team = io.teams.key_of(header.team);
            io.wire
                .connection(route)
                .users
                .iter()
                .find(|user| Some(user.team) == team)
                .map_or(u32::MAX, |user| user.vertex)
        } else {
            header.from
        };
        match io.teams.authenticate(header.team, from, route, &mut io.wire) {
            Some(team) => self.engine.receive(team, &Header { from, ..*header }, payload, io),
            None if is_gone => {}
            None => {
                let farewell = self.engine.unknown_team(header.team, io);
                match io.teams.authenticate(header.team, from, route, &mut io.wire) {
                    Some(heir) => self.engine.receive(heir, header, payload, io),
                    None => reply(Kind::Gone, 0, &farewell, &mut io.wire),
                }
            }
        }
        true
    }

    #[cold]
    fn lose(&mut self, route: Route, loss: Loss) {
        let wire = &mut self.io.wire;
        // Events ahead of this one may have opened tickets on a fresh connection. Those end now as well.
        for ticket in 0..wire.tickets.len() as Ticket {
            if wire.tickets[ticket as usize] == Some(route) {
                wire.fabric(route).withdraw(ticket, true);
                wire.close_ticket(ticket);
            }
        }
        let connection = wire.connection(route);
        (connection.watched, connection.silent_beats) = (false, 0);
        let users = connection.users.clone();
        connection.checks.clear();
        wire.forget_if_unused(route);
        for user in users {
            self.engine.peer_lost(user, loss == Loss::Dead, &mut self.io);
        }
    }
}
