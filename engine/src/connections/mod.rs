//! The connections of one driver to other agents: routing, heartbeats, probes and the loss of a connection.
//!
//! A driver has at most one connection to each other agent on each fabric, and all teams share it. [`ConnectionTable`]
//! knows which connection leads to each node of a team, which teams depend on each connection, and whether the agent
//! at its other end still answers. Like the engine it does no I/O and reads no clock, so the simulator runs it too.
//!
//! | In | Through |
//! |---|---|
//! | What a fabric reports | [`on_message`], [`on_put_received`], [`on_put_sent`], [`on_connection_lost`], [`ConnectionTable::on_check_answered`] |
//! | The time | [`ConnectionTable::on_time`] |
//! | Teams, and the engine's sends | The other methods of [`ConnectionTable`] |
//!
//! Every action that results leaves through [`Fabrics`], as the engine's actions leave through `Effects`.

mod connection;
mod events;
mod routes;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use outboard_proto::{FrameKind, Header, NodeSpec, TeamId};

pub use self::connection::{HEARTBEAT_PERIODS, MAX_SILENT_PERIODS};
use self::connection::{HeartbeatAction, SharedConnection};
pub use self::events::{
    ConnectedEffects, Received, on_connection_lost, on_message, on_put_received, on_put_sent,
};
use self::routes::TeamRoutes;
use crate::{Nanos, Peer, TeamKey, WorkRequestId};

/// The tags of a `FrameKind::Heartbeat`. A pong repeats the `team` field of its ping.
const PING: u64 = 0;
const PONG: u64 = 1;

/// The `from` field of a reply whose sender does not have the team, and so does not know its own node index.
const UNKNOWN_NODE: u32 = u32::MAX;

fn ping(team: u64) -> Header {
    Header { kind: FrameKind::Heartbeat as u8, tag: PING, team, ..Header::default() }
}

/// Names the connection to one agent on one fabric, whether or not it is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId {
    /// The driver's index of the fabric.
    pub fabric: u32,
    /// The fabric's number for the agent. These numbers are dense, and are reused after [`Fabrics::release`].
    pub endpoint: u32,
}

/// The actions that [`ConnectionTable`] asks of a driver's fabrics. No method may block or call back.
pub trait Fabrics {
    /// Returns the fabric's number for `agent`, which stays valid until it is released. This does not connect.
    fn resolve(&mut self, fabric: u32, node: &NodeSpec) -> u32;

    /// Gives up the number of a connection that nothing uses. If the connection is open, it stays open for later teams.
    fn release(&mut self, connection: ConnectionId);

    /// Whether the connection is open, is being opened, or has a loss that is yet to be reported.
    fn is_connected(&self, connection: ConnectionId) -> bool;

    /// Queues a message, and opens the connection if that is needed.
    fn send(&mut self, connection: ConnectionId, header: &Header, payload: &[u8]);

    /// Asks whether the agent at the other end answers on a new connection, and reports it through
    /// [`ConnectionTable::on_check_answered`] if it does. A fabric that recovers from an outage at once need not.
    fn check(&mut self, _connection: ConnectionId) {}

    /// Closes the connection. The fabric must then report it through [`on_connection_lost`].
    fn disconnect(&mut self, connection: ConnectionId);

    /// Tries to cancel a put or a posted receive, as `Effects::cancel` describes. The transfer may have ended already.
    fn cancel(&mut self, connection: ConnectionId, work_id: WorkRequestId, peer_is_done: bool) -> bool;

    /// Reports that each connection that [`ConnectionTable::probe`] pinged for `team` has answered or is lost.
    fn probe_finished(&mut self, team: TeamId);
}

/// The state of all the connections of one driver.
pub struct ConnectionTable {
    /// Indexed by the fabric and then by the endpoint.
    table: Vec<Vec<SharedConnection>>,
    /// Indexed by `TeamKey`.
    teams: Vec<Option<TeamRoutes>>,
    /// The key of each team, by its id.
    keys: BTreeMap<u64, TeamKey>,
    /// The connection of each open put and posted receive, indexed by its `WorkRequestId`.
    transfers: Vec<Option<ConnectionId>>,
    /// How many probes are unanswered, by the id of their team. No count is zero.
    open_probes: BTreeMap<u64, usize>,
    heartbeat_period: Nanos,
    next_heartbeat: Nanos,
}

impl ConnectionTable {
    /// Starts at time 0 with no teams. An outage shorter than `silence` is survived, and an agent that stays silent
    /// is given up within 5/4 of it. With `None` no heartbeats
    /// are sent, and only a fabric can find that a connection is lost.
    pub fn new(silence: Option<Nanos>) -> Self {
        let heartbeat_period = silence.map_or(Nanos::MAX, |silence| silence / Nanos::from(HEARTBEAT_PERIODS));
        Self {
            table: Vec::new(),
            teams: Vec::new(),
            keys: BTreeMap::new(),
            transfers: Vec::new(),
            open_probes: BTreeMap::new(),
            heartbeat_period,
            next_heartbeat: heartbeat_period,
        }
    }

    /// When [`on_time`](Self::on_time) next has work, or `Nanos::MAX` if it never will.
    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.next_heartbeat
    }

    /// If a heartbeat period has ended, pings the idle connections and disconnects those that have been silent for
    /// too long.
    ///
    /// One call counts as one period however late it is, so a driver that was itself stopped does not blame its peers.
    pub fn on_time(&mut self, now: Nanos, fabrics: &mut dyn Fabrics) {
        if now < self.next_heartbeat {
            return;
        }
        self.next_heartbeat = now.saturating_add(self.heartbeat_period);
        for (fabric, connections) in (0..).zip(&mut self.table) {
            for (endpoint, connection) in (0..).zip(connections) {
                let id = ConnectionId { fabric, endpoint };
                match connection.on_heartbeat_period() {
                    Some(HeartbeatAction::Ping) => fabrics.send(id, &ping(0), &[]),
                    Some(HeartbeatAction::Check) => {
                        fabrics.send(id, &ping(0), &[]);
                        fabrics.check(id);
                    }
                    Some(HeartbeatAction::Disconnect) => fabrics.disconnect(id),
                    None => {}
                }
            }
        }
    }

    /// Handles a peer's answer to [`Fabrics::check`].
    pub fn on_check_answered(&mut self, id: ConnectionId) {
        self.connection(id).on_check_answered();
    }

    /// Whether heartbeats are monitoring any connection.
    pub fn is_monitoring(&self) -> bool {
        self.table.iter().flatten().any(SharedConnection::is_monitored)
    }

    /// Whether there is no team, no open transfer and no connection in use.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
            && self.transfers.iter().all(Option::is_none)
            && self.table.iter().flatten().all(SharedConnection::is_unused)
    }

    /// Records a put to `peer` or a receive that is posted for it, and returns the connection to start it on.
    #[inline]
    pub fn start_transfer(
        &mut self,
        peer: Peer,
        work_id: WorkRequestId,
        fabrics: &mut dyn Fabrics,
    ) -> ConnectionId {
        let connection = self.route(peer, fabrics);
        if self.transfers.len() <= work_id.index() {
            self.transfers.resize(work_id.index() + 1, None);
        }
        self.transfers[work_id.index()] = Some(connection);
        connection
    }

    /// Carries out `Effects::cancel`, and returns whether the transfer is over.
    pub fn cancel_transfer(
        &mut self,
        work_id: WorkRequestId,
        peer_is_done: bool,
        fabrics: &mut dyn Fabrics,
    ) -> bool {
        let transfer = &mut self.transfers[work_id.index()];
        transfer.take_if(|connection| fabrics.cancel(*connection, work_id, peer_is_done));
        transfer.is_none()
    }

    /// Returns false if the transfer was cancelled after the fabric had queued its completion.
    #[inline]
    fn finish_transfer(&mut self, work_id: WorkRequestId) -> bool {
        self.transfers.get_mut(work_id.index()).and_then(Option::take).is_some()
    }

    fn connection(&mut self, id: ConnectionId) -> &mut SharedConnection {
        let (fabric, endpoint) = (id.fabric as usize, id.endpoint as usize);
        self.table.resize_with(self.table.len().max(fabric + 1), Vec::new);
        let connections = &mut self.table[fabric];
        connections.resize_with(connections.len().max(endpoint + 1), SharedConnection::default);
        &mut connections[endpoint]
    }

    /// Notes that a message or a put has arrived, which shows that its sender is alive.
    #[inline]
    fn on_traffic(&mut self, id: ConnectionId) {
        let connections = self.table.get_mut(id.fabric as usize);
        if let Some(connection) = connections.and_then(|all| all.get_mut(id.endpoint as usize)) {
            connection.on_traffic();
        }
    }

    fn on_heartbeat(&mut self, id: ConnectionId, header: &Header, fabrics: &mut dyn Fabrics) {
        if header.tag == PING {
            return fabrics.send(id, &Header { tag: PONG, from: UNKNOWN_NODE, ..ping(header.team) }, &[]);
        }
        let team = TeamId(header.team);
        for _ in 0..self.connection(id).on_pong(team) {
            self.finish_probe(team, fabrics);
        }
        self.release_if_unused(id, fabrics);
    }

    /// Ends the transfers and probes of a lost connection, and returns the peers that were reached through it.
    fn on_lost(&mut self, id: ConnectionId, fabrics: &mut dyn Fabrics) -> Vec<Peer> {
        // The fabric has ended the transfers that it had. Events that the same poll reported before the loss may have
        // started others since, on a new connection, and the engine will take those as ended too.
        for (work_id, transfer) in (0..).map(WorkRequestId).zip(&mut self.transfers) {
            if transfer.take_if(|connection| *connection == id).is_some() {
                fabrics.cancel(id, work_id, true);
            }
        }
        let (users, probes) = self.connection(id).on_lost();
        probes.into_iter().for_each(|team| self.finish_probe(team, fabrics));
        self.release_if_unused(id, fabrics);
        users
    }

    fn finish_probe(&mut self, team: TeamId, fabrics: &mut dyn Fabrics) {
        match self.open_probes.remove(&team.0).expect("every probe is counted") {
            1 => fabrics.probe_finished(team),
            open => drop(self.open_probes.insert(team.0, open - 1)),
        }
    }

    fn release_if_unused(&mut self, id: ConnectionId, fabrics: &mut dyn Fabrics) {
        if self.connection(id).is_unused() {
            fabrics.release(id);
        }
    }
}
