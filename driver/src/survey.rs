//! Carries the queries and replies of surveys, by which an operator asks every node of a team for its state.
//!
//! They never enter the engine's queues, so a survey works on a team that is stuck, and cannot make a team fail.

use outboard_engine::connections::{ConnectionId, Fabrics};
use outboard_engine::recorder::Report;
use outboard_engine::survey::Message;
use outboard_engine::{Node, Peer};
use outboard_proto::{FrameKind, Header, TeamId};

use crate::Driver;

/// Receives each node's reply to one survey, on the progress thread.
pub type SurveyListener = Box<dyn FnMut(u32, Option<Report>) + Send>;

fn header(team: u64, from: u32, survey: u64, payload: &[u8]) -> Header {
    Header {
        kind: FrameKind::Survey as u8,
        bytes: payload.len() as u32,
        team,
        from,
        tag: survey,
        ..Header::default()
    }
}

impl Driver {
    /// Gives the replies to `survey` to `listener` from now on. With `None` they are dropped.
    pub fn listen(&mut self, survey: u64, listener: Option<SurveyListener>) {
        self.survey_listeners.retain(|(other, _)| *other != survey);
        self.survey_listeners.extend(listener.map(|listener| (survey, listener)));
    }

    /// Sends each message of a survey to its node, if the team is still here. `own_node` is this driver's node index.
    pub fn send_survey(&mut self, team: TeamId, own_node: u32, survey: u64, messages: Vec<(u32, Message)>) {
        let Some(key) = self.io.connections.team_key(team.0) else { return };
        for (node, message) in messages {
            let (to, payload) = (Peer { team: key, node: Node(node) }, message.encode());
            let header = header(team.0, own_node, survey, &payload);
            self.io.connections.send_unmonitored(to, &header, &payload, &mut self.io.fabrics);
        }
    }

    #[cold]
    pub(crate) fn on_survey_message(&mut self, connection: ConnectionId, received: &Header, payload: &[u8]) {
        let (io, survey) = (&mut self.io, received.tag);
        let Some(message) = Message::decode(payload) else { return };
        let team = io.connections.team_key(received.team).filter(|&team| {
            io.connections.leads_to(connection, Peer { team, node: Node(received.from) }, &mut io.fabrics)
        });
        let Some((team, (own_node, nodes))) = team.and_then(|team| Some((team, self.engine.position(team)?)))
        else {
            if let Some((own_node, refusal)) = message.refusal() {
                let payload = refusal.encode();
                io.fabrics.send(connection, &header(received.team, own_node, survey, &payload), &payload);
            }
            return;
        };
        let reaction = message.react(own_node, nodes, || self.engine.report(team));
        self.send_survey(TeamId(received.team), own_node, survey, reaction.send);
        let listener = self.survey_listeners.iter_mut().find(|(other, _)| *other == survey);
        if let (Some((node, report)), Some((_, listener))) = (reaction.deliver, listener) {
            listener(node, report);
        }
    }
}
