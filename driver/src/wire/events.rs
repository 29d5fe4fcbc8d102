//! Takes what the fabrics report to the engine, and answers what is not for it.

use outboard_engine::{Outcome, Ticket};
use outboard_proto::{Header, Kind};
use outboard_transport::fabric::{Event, Loss};

use super::{PING, PONG, Route, Wire};
use crate::Driver;

impl Driver {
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
