//! The peers' side of a driver: fabrics, the teams that use each connection, and whether it is alive.

mod events;

use std::net::SocketAddr;
use std::sync::Arc;

use outboard_engine::{Peer, TeamKey, Ticket};
use outboard_proto::{Header, Kind, NodeId, TeamId};
use outboard_transport::Mapping;
use outboard_transport::fabric::{self, Fabric, FabricConfig, PeerId};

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
}
