//! Tests of `ConnectionTable` alone. The simulator tests it together with the engine.

use std::sync::Arc;

use outboard_proto::{AgentId, TeamSpec};

use super::*;
use crate::Layout;
use crate::Node;

const PERIOD: Nanos = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Logged {
    Ping { endpoint: u32, team: u64 },
    Pong { endpoint: u32, team: u64 },
    Send(u32),
    Release(u32),
    Check(u32),
    Disconnect(u32),
    Cancel(WorkRequestId),
    ProbeFinished(u64),
}

/// Fabrics that record the actions. The endpoint of each agent is its id.
#[derive(Default)]
struct ActionLog {
    actions: Vec<Logged>,
    connected: Vec<u32>,
}

impl ActionLog {
    fn take(&mut self) -> Vec<Logged> {
        std::mem::take(&mut self.actions)
    }
}

impl Fabrics for ActionLog {
    fn resolve(&mut self, _fabric: u32, node: &NodeSpec) -> u32 {
        node.agent.0 as u32
    }

    fn release(&mut self, connection: ConnectionId) {
        self.actions.push(Logged::Release(connection.endpoint));
    }

    fn is_connected(&self, connection: ConnectionId) -> bool {
        self.connected.contains(&connection.endpoint)
    }

    fn send(&mut self, ConnectionId { endpoint, .. }: ConnectionId, header: &Header, _payload: &[u8]) {
        self.actions.push(match (FrameKind::from_repr(header.kind), header.tag) {
            (Some(FrameKind::Heartbeat), PING) => Logged::Ping { endpoint, team: header.team },
            (Some(FrameKind::Heartbeat), _) => Logged::Pong { endpoint, team: header.team },
            _ => Logged::Send(endpoint),
        });
    }

    fn check(&mut self, connection: ConnectionId) {
        self.actions.push(Logged::Check(connection.endpoint));
    }

    fn disconnect(&mut self, connection: ConnectionId) {
        self.actions.push(Logged::Disconnect(connection.endpoint));
    }

    /// Like an RDMA fabric, it cancels only what the peer has finished with.
    fn cancel(&mut self, _connection: ConnectionId, work_id: WorkRequestId, peer_is_done: bool) -> bool {
        self.actions.push(Logged::Cancel(work_id));
        peer_is_done
    }

    fn probe_finished(&mut self, team: TeamId) {
        self.actions.push(Logged::ProbeFinished(team.0));
    }
}

fn to(endpoint: u32) -> ConnectionId {
    ConnectionId { fabric: 0, endpoint }
}

fn peer(team: u32, node: u32) -> Peer {
    Peer { team: TeamKey(team), node: Node(node) }
}

/// Node 0 of two teams on the same four agents. The teams have the keys 0 and 1, and the ids 10 and 11.
fn two_teams() -> (ConnectionTable, ActionLog) {
    let mut connections = ConnectionTable::new(Some(PERIOD * Nanos::from(HEARTBEAT_PERIODS)));
    for key in 0..2 {
        let agent =
            |id| NodeSpec { agent: AgentId(id), name: Default::default(), address: String::new(), group: 0 };
        let spec = TeamSpec {
            id: TeamId(10 + u64::from(key)),
            secret: [0; 16],
            fabric: String::new(),
            nodes: (0..4).map(agent).collect(),
            placement: (0..4).collect(),
            chunk_bytes: 4096,
            tuning: Default::default(),
        };
        connections.add_team(TeamKey(key), Arc::new(Layout::new(spec)), Node(0), 0);
    }
    (connections, ActionLog::default())
}

fn run_periods(connections: &mut ConnectionTable, log: &mut ActionLog, periods: u32) -> Vec<Logged> {
    (0..periods).for_each(|_| connections.on_time(connections.deadline(), log));
    log.take()
}

const PING_1: Logged = Logged::Ping { endpoint: 1, team: 0 };

#[test]
fn a_silent_connection_is_pinged_and_then_disconnected_once() {
    let (mut connections, mut log) = two_teams();
    connections.route(peer(0, 1), &mut log);
    assert_eq!(run_periods(&mut connections, &mut log, 1), []);
    assert_eq!(run_periods(&mut connections, &mut log, 15), [PING_1; 15]);
    assert_eq!(run_periods(&mut connections, &mut log, 3), [[PING_1, Logged::Check(1)]; 3].concat());
    assert_eq!(connections.deadline(), 20 * PERIOD);
    assert_eq!(run_periods(&mut connections, &mut log, 1), [Logged::Disconnect(1)]);
    // The fabric owes a report of the loss, whatever happens before that.
    connections.on_traffic(to(1));
    connections.route(peer(1, 1), &mut log);
    assert_eq!(run_periods(&mut connections, &mut log, 20), []);
    assert_eq!(connections.on_lost(to(1), &mut log), [peer(0, 1), peer(1, 1)]);
}

#[test]
fn an_answered_check_extends_each_silence_once() {
    let (mut connections, mut log) = two_teams();
    connections.route(peer(0, 1), &mut log);
    for _ in 0..2 {
        connections.on_traffic(to(1));
        assert_eq!(run_periods(&mut connections, &mut log, 17).last(), Some(&Logged::Check(1)));
        connections.on_check_answered(to(1));
        assert_eq!(run_periods(&mut connections, &mut log, 19), [PING_1; 18]);
    }
    connections.on_check_answered(to(1));
    assert_eq!(run_periods(&mut connections, &mut log, 1), [Logged::Disconnect(1)]);
}

#[test]
fn a_busy_connection_and_an_unused_one_are_not_pinged() {
    let (mut connections, mut log) = two_teams();
    connections.route(peer(0, 1), &mut log);
    for _ in 0..20 {
        connections.on_traffic(to(1));
        assert_eq!(run_periods(&mut connections, &mut log, 1), []);
    }
}

#[test]
fn a_driver_that_was_stopped_does_not_blame_its_peers() {
    let (mut connections, mut log) = two_teams();
    connections.route(peer(0, 1), &mut log);
    for now in [PERIOD, 2 * PERIOD - 1, 1000 * PERIOD, 1000 * PERIOD] {
        connections.on_time(now, &mut log);
    }
    assert_eq!((log.take(), connections.deadline()), (vec![PING_1], 1001 * PERIOD));
}

#[test]
fn without_a_silence_limit_pings_are_only_answered() {
    let (mut connections, mut log) = (ConnectionTable::new(None), ActionLog::default());
    assert_eq!(connections.deadline(), Nanos::MAX);
    connections.on_heartbeat(to(2), &ping(7), &mut log);
    assert_eq!(log.take(), [Logged::Pong { endpoint: 2, team: 7 }]);
}

#[test]
fn a_lost_connection_is_monitored_again_only_for_a_new_user() {
    let (mut connections, mut log) = two_teams();
    connections.route(peer(0, 1), &mut log);
    assert_eq!(connections.on_lost(to(1), &mut log), [peer(0, 1)]);
    connections.route(peer(0, 1), &mut log);
    assert_eq!(run_periods(&mut connections, &mut log, 20), []);
    connections.route(peer(1, 1), &mut log);
    assert_eq!(run_periods(&mut connections, &mut log, 2), [PING_1]);
}

#[test]
fn a_connection_is_released_with_its_last_team() {
    let (mut connections, mut log) = two_teams();
    for user in [peer(0, 1), peer(0, 2), peer(1, 1)] {
        connections.route(user, &mut log);
    }
    connections.remove_team(TeamKey(0), &mut log);
    assert_eq!((log.take(), connections.team_key(10)), (vec![Logged::Release(2)], None));
    connections.remove_team(TeamKey(1), &mut log);
    assert_eq!(log.take(), [Logged::Release(1)]);
    assert!(connections.is_empty());
}

#[test]
fn a_message_is_accepted_only_from_the_node_that_it_names() {
    let (mut connections, mut log) = two_teams();
    assert_eq!(connections.authenticate(11, Node(2), to(2), &mut log), Some(TeamKey(1)));
    for (team, from, endpoint) in [(11, 2, 3), (11, 0, 0), (11, 4, 4), (11, UNKNOWN_NODE, 2), (12, 2, 2)] {
        assert_eq!(
            connections.authenticate(team, Node(from), to(endpoint), &mut log),
            None,
            "{team}, {from}"
        );
    }
}

#[test]
fn a_survey_does_not_make_a_team_depend_on_a_connection() {
    let (mut connections, mut log) = two_teams();
    connections.send_unmonitored(peer(0, 1), &Header::default(), &[], &mut log);
    assert_eq!(log.take(), [Logged::Send(1), Logged::Release(1)]);
    let claims = [0, 1, 2, 4].map(|node| connections.leads_to(to(1), peer(0, node), &mut log));
    assert_eq!(claims, [false, true, false, false]);
    assert!(!connections.is_monitoring());
    assert_eq!(connections.on_lost(to(1), &mut log), []);
}

#[test]
fn a_probe_ends_when_each_open_connection_has_answered_or_is_lost() {
    let (mut connections, mut log) = two_teams();
    assert!(!connections.probe(TeamKey(1), &mut log), "nothing is connected");
    (log.actions, log.connected) = (Vec::new(), vec![1, 2]);
    assert!(connections.probe(TeamKey(0), &mut log));
    assert!(!connections.probe(TeamKey(0), &mut log), "only the first rank waits");
    let [first, second] = [1, 2].map(|endpoint| Logged::Ping { endpoint, team: 10 });
    assert_eq!(log.take(), [first, second, Logged::Release(3)]);

    let pong = |team| Header { tag: PONG, ..ping(team) };
    connections.on_heartbeat(to(1), &pong(0), &mut log);
    assert_eq!(log.take(), [], "the answer to an earlier heartbeat proves nothing");
    connections.on_heartbeat(to(1), &pong(10), &mut log);
    assert_eq!(log.take(), [Logged::Release(1)]);
    let actions = run_periods(&mut connections, &mut log, MAX_SILENT_PERIODS);
    assert_eq!(actions.last(), Some(&Logged::Disconnect(2)));
    assert_eq!(connections.on_lost(to(2), &mut log), []);
    assert_eq!(log.take(), [Logged::ProbeFinished(10), Logged::Release(2)]);
}

#[test]
fn a_transfer_that_was_cancelled_or_lost_does_not_complete() {
    let (mut connections, mut log) = two_teams();
    for (work_id, node) in [(0, 1), (1, 1), (2, 2), (3, 2)] {
        assert_eq!(connections.start_transfer(peer(0, node), WorkRequestId(work_id), &mut log), to(node));
    }
    assert!(!connections.cancel_transfer(WorkRequestId(2), false, &mut log));
    assert!(connections.cancel_transfer(WorkRequestId(3), true, &mut log));
    connections.on_lost(to(1), &mut log);
    assert_eq!(log.take(), [2, 3, 0, 1].map(WorkRequestId).map(Logged::Cancel));
    let completes = [0, 1, 2, 2, 3, 99].map(|work_id| connections.finish_transfer(WorkRequestId(work_id)));
    assert_eq!(completes, [false, false, true, false, false, false]);
}
