//! Takes what a fabric reports, updates the connection, and passes on to the engine what concerns a team.

use outboard_proto::{FrameKind, HANDOVER_TAG, Header};

use super::{ConnectionId, ConnectionTable, Fabrics, UNKNOWN_NODE};
use crate::{Effects, Engine, Node, Outcome, Peer, TeamKey, WorkRequestId};

/// Effects that send through [`ConnectionTable`].
///
/// The engine's sends need the connections while it handles an event, so the effects own them, and the functions of
/// this module borrow them between their calls of the engine.
pub trait ConnectedEffects: Effects {
    /// Calls `act` with the connections and the fabrics that carry them.
    fn with_connections<T>(&mut self, act: impl FnOnce(&mut ConnectionTable, &mut dyn Fabrics) -> T) -> T;
}

/// What a message turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    /// It named a team, and has been passed to the engine, answered or dropped.
    TeamMessage,
    /// It was a ping or a pong, and has been handled.
    Heartbeat,
    /// It belongs to a survey, which is the caller's to handle.
    Survey,
    /// It sets up the direct path of this team, which is the caller's to handle.
    DirectSetup(TeamKey),
}

/// Handles a message that has arrived on `connection`. Nothing in its header is trusted.
#[inline]
pub fn on_message(
    engine: &mut Engine,
    effects: &mut impl ConnectedEffects,
    connection: ConnectionId,
    header: &Header,
    payload: &[u8],
) -> Received {
    effects.with_connections(|connections, _| connections.on_traffic(connection));
    if header.kind == FrameKind::Survey as u8 {
        return Received::Survey;
    } else if header.kind == FrameKind::Heartbeat as u8 && header.tag == HANDOVER_TAG {
        on_handover_message(engine, effects, connection, header, payload);
    } else if header.kind == FrameKind::Heartbeat as u8 {
        effects
            .with_connections(|connections, fabrics| connections.on_heartbeat(connection, header, fabrics));
        return Received::Heartbeat;
    } else if header.kind == FrameKind::DirectSetup as u8 {
        // It is dropped if the team is not here, and its sender then goes on staging. It may arrive while a handover
        // has paused the team, so it must not make the team depend on the connection.
        let team = effects.with_connections(|connections, fabrics| {
            let from = Peer { team: connections.team_key(header.team)?, node: Node(header.from) };
            connections.leads_to(connection, from, fabrics).then_some(from.team)
        });
        return team.map_or(Received::TeamMessage, Received::DirectSetup);
    } else if header.kind == FrameKind::LeaveNotice as u8 {
        on_leave_notice(engine, effects, connection, header, payload);
    } else if !deliver(engine, effects, connection, header, payload) {
        on_unknown_team(engine, effects, connection, header, payload);
    }
    Received::TeamMessage
}

/// Passes a message to its team. Returns false if the team is not here, or the sender is not the node that it claims.
#[inline]
fn deliver(
    engine: &mut Engine,
    effects: &mut impl ConnectedEffects,
    connection: ConnectionId,
    header: &Header,
    payload: &[u8],
) -> bool {
    let team = effects.with_connections(|connections, fabrics| {
        connections.authenticate(header.team, Node(header.from), connection, fabrics)
    });
    team.map(|team| engine.receive(team, header, payload, effects)).is_some()
}

/// Handles a leave notice. It is never answered, since two agents without the team would answer each other for ever.
#[cold]
fn on_leave_notice(
    engine: &mut Engine,
    effects: &mut impl ConnectedEffects,
    connection: ConnectionId,
    header: &Header,
    payload: &[u8],
) {
    let from = match header.from {
        UNKNOWN_NODE => effects.with_connections(|connections, _| {
            let team = connections.team_key(header.team)?;
            connections.node_at(connection, team)
        }),
        node => Some(Node(node)),
    };
    if let Some(from) = from {
        deliver(engine, effects, connection, &Header { from: from.0, ..*header }, payload);
    }
}

/// Answers a message with a leave notice, unless it names a shrunk team that the engine was about to add.
#[cold]
fn on_unknown_team(
    engine: &mut Engine,
    effects: &mut impl ConnectedEffects,
    connection: ConnectionId,
    header: &Header,
    payload: &[u8],
) {
    let tombstone = engine.unknown_team(header.team, effects);
    if !deliver(engine, effects, connection, header, payload) {
        send_leave_notice(effects, connection, header.team, UNKNOWN_NODE, &tombstone);
    }
}

/// Handles a message of a handover, which does not make its team depend on the connection. One for a team that this agent
/// may yet join is dropped, and its sender repeats it.
#[cold]
fn on_handover_message(
    engine: &mut Engine,
    effects: &mut impl ConnectedEffects,
    connection: ConnectionId,
    header: &Header,
    payload: &[u8],
) {
    match effects.with_connections(|connections, _| connections.team_key(header.team)) {
        Some(team) => {
            let from = Peer { team, node: Node(header.from) };
            if effects
                .with_connections(|connections, fabrics| connections.leads_to(connection, from, fabrics))
            {
                engine.receive_handover_message(from, payload, effects);
            }
        }
        None => {
            if let Some(tombstone) = engine.leave_notice(header.team) {
                send_leave_notice(effects, connection, header.team, header.extent as u32, &tombstone);
            }
        }
    }
}

fn send_leave_notice(
    effects: &mut impl ConnectedEffects,
    connection: ConnectionId,
    team: u64,
    from: u32,
    tombstone: &[u8],
) {
    let (kind, bytes) = (FrameKind::LeaveNotice as u8, tombstone.len() as u32);
    let notice = Header { kind, team, from, bytes, ..Header::default() };
    effects.with_connections(|_, fabrics| fabrics.send(connection, &notice, tombstone));
}

/// Handles a put that has filled the receive posted under `header.remote.work_id`.
#[inline]
pub fn on_put_received(
    engine: &mut Engine,
    effects: &mut impl ConnectedEffects,
    connection: ConnectionId,
    header: &Header,
) {
    let is_open = effects.with_connections(|connections, _| {
        connections.on_traffic(connection);
        connections.finish_transfer(header.remote.work_id)
    });
    if is_open {
        engine.on_put_received(header, effects);
    }
}

/// Handles the local completion of a put, after which its source may be reused.
#[inline]
pub fn on_put_sent(engine: &mut Engine, effects: &mut impl ConnectedEffects, work_id: WorkRequestId) {
    if effects.with_connections(|connections, _| connections.finish_transfer(work_id)) {
        engine.finished(work_id, Outcome::Done, effects);
    }
}

/// Handles the loss of a connection, and tells each team that depends on it. `is_dead` says that the process at the
/// other end is known to be gone.
#[cold]
pub fn on_connection_lost(
    engine: &mut Engine,
    effects: &mut impl ConnectedEffects,
    connection: ConnectionId,
    is_dead: bool,
) {
    for user in effects.with_connections(|connections, fabrics| connections.on_lost(connection, fabrics)) {
        engine.peer_lost(user, is_dead, effects);
    }
}
