//! Carries the questions and answers of surveys, beside the engine and never through it.

use outboard_engine::Peer;
use outboard_engine::recorder::Report;
use outboard_engine::survey::Message;
use outboard_proto::{Header, Kind, TeamId};

use crate::Driver;
use crate::wire::Route;

/// Takes the answers to one survey, on the progress thread.
pub type Listener = Box<dyn FnMut(u32, Option<Report>) + Send>;

fn header(team: u64, from: u32, survey: u64, payload: &[u8]) -> Header {
    Header {
        kind: Kind::Survey as u8,
        bytes: payload.len() as u32,
        team,
        from,
        tag: survey,
        ..Header::default()
    }
}

impl Driver {
    /// Gives the answers to `survey` to `listener` from now on, or to nobody.
    pub fn listen(&mut self, survey: u64, listener: Option<Listener>) {
        self.operator.listeners.retain(|(other, _)| *other != survey);
        self.operator.listeners.extend(listener.map(|listener| (survey, listener)));
    }

    /// Sends messages of a survey from vertex `here` of a team, if the team is still there.
    pub fn send_survey(&mut self, team: TeamId, here: u32, survey: u64, messages: Vec<(u32, Message)>) {
        let Some(key) = self.io.teams.key_of(team.0) else { return };
        for (vertex, message) in messages {
            let payload = message.encode();
            self.io.teams.visit(Peer { team: key, vertex }, &mut self.io.wire, |route, wire| {
                wire.fabric(route).send(route.peer, &header(team.0, here, survey, &payload), &payload);
            });
        }
    }

    #[cold]
    pub(crate) fn receive_survey(&mut self, route: Route, received: &Header, payload: &[u8]) {
        let (io, survey) = (&mut self.io, received.tag);
        let Some(message) = Message::decode(payload) else { return };
        let known = io.teams.key_of(received.team).and_then(|team| Some((team, self.engine.position(team)?)));
        let authentic = known.filter(|&(team, (here, vertices))| {
            let (vertex, is_this_route) = (received.from, |other: Route, _: &mut _| other == route);
            vertex < vertices
                && vertex != here
                && io.teams.visit(Peer { team, vertex }, &mut io.wire, is_this_route)
        });
        let Some((team, (here, vertices))) = authentic else {
            if let Some((here, refusal)) = message.refusal() {
                let payload = refusal.encode();
                io.wire.fabric(route).send(
                    route.peer,
                    &header(received.team, here, survey, &payload),
                    &payload,
                );
            }
            return;
        };
        let reaction = message.react(here, vertices, || self.engine.report(team));
        self.send_survey(TeamId(received.team), here, survey, reaction.send);
        let listener = self.operator.listeners.iter_mut().find(|(number, _)| *number == survey);
        if let (Some((vertex, report)), Some((_, listener))) = (reaction.deliver, listener) {
            listener(vertex, report);
        }
    }
}
