//! Joins the teams' own queue pairs to the fabric's polls and to its shared connections.

use outboard_proto::{Header, WorkRequestId};

use super::VerbsBackend;
use super::team_pairs::{SharedConnection, TEAM_TAG, TeamPairs};
use crate::KeyedRange;
use crate::direct::{DirectOffer, KeyMaker};
use crate::fabric::connections::Connections;
use crate::fabric::peer_table::ConnectionState;
use crate::fabric::{DirectPath, EndpointId, Event, Inbox, TeamRoute};

/// The direct path of one fabric.
pub(super) struct Direct {
    pub pairs: TeamPairs,
    pub key_maker: KeyMaker,
    pub offer: DirectOffer,
}

const IS_DIRECT: &str = "only a fabric with a direct path gives it out";

impl Connections<VerbsBackend> {
    fn team_pairs(&mut self) -> &mut TeamPairs {
        &mut self.backend.direct.as_mut().expect(IS_DIRECT).pairs
    }

    /// Handles the work completions of the teams' queue pairs, among those that have been polled.
    ///
    /// A put must be reported before any message that the peer has sent after that put completed. The two may be in
    /// different completion queues, so this first empties them all. The rings' credits bound what can arrive meanwhile.
    #[inline]
    pub(super) fn handle_team_completions(&mut self, inbox: &mut Inbox) {
        if self.backend.direct.as_ref().is_none_or(|direct| direct.pairs.is_empty()) {
            return;
        }
        let mut known = 0;
        while std::mem::replace(&mut known, self.backend.polled.len()) < known {
            self.take_completions();
        }
        let pairs = &mut self.backend.direct.as_mut().expect(IS_DIRECT).pairs;
        for &finished in self.backend.polled.iter().filter(|finished| finished.tag & TEAM_TAG != 0) {
            pairs.on_completion(finished, &mut self.transfers, inbox);
        }
    }

    /// Goes on opening and fencing the teams' queue pairs.
    #[inline]
    pub(super) fn advance_team_pairs(&mut self, inbox: &mut Inbox) {
        let Some(direct) = self.backend.direct.as_mut().filter(|direct| direct.pairs.is_busy()) else {
            return;
        };
        let shared = |peer: EndpointId| match &self.peers[peer].state {
            ConnectionState::Open(connection, _) => {
                Some(SharedConnection { remote: connection.remote_info()?, epoch: self.peers[peer].epoch })
            }
            _ => None,
        };
        direct.pairs.advance(&mut self.backend.events, shared, inbox);
        for (peer, header, payload) in std::mem::take(&mut direct.pairs.messages) {
            // The driver is about to forget the routes to a lost peer, so their messages must not reach its successor.
            if !inbox
                .events
                .iter()
                .any(|event| matches!(event, Event::Lost { peer: lost, .. } if *lost == peer))
            {
                self.send_message(peer, &header, &payload);
            }
        }
    }
}

impl DirectPath for Connections<VerbsBackend> {
    fn offer(&self) -> &DirectOffer {
        &self.backend.direct.as_ref().expect(IS_DIRECT).offer
    }

    fn key_maker(&self) -> &KeyMaker {
        &self.backend.direct.as_ref().expect(IS_DIRECT).key_maker
    }

    fn open(&mut self, route: TeamRoute) -> bool {
        self.team_pairs().open(route)
    }

    fn on_setup_message(&mut self, route: TeamRoute, header: &Header, payload: &[u8]) {
        self.team_pairs().on_message(route, header, payload);
    }

    #[allow(unsafe_code)]
    unsafe fn copy(&mut self, team: u64, work_id: WorkRequestId, from: KeyedRange, to: KeyedRange) {
        self.team_pairs().copy(team, work_id, from, to);
    }

    fn fence(&mut self, team: u64) -> bool {
        self.team_pairs().fence(team)
    }

    fn remove(&mut self, team: u64) {
        self.team_pairs().remove(team);
    }

    fn forget_peer(&mut self, peer: EndpointId) {
        self.team_pairs().forget_peer(peer);
    }
}
