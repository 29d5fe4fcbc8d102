//! The direct path, on which an RDMA fabric sends from the ranks' buffers and receives into them.
//!
//! This module joins its three parts: the engine asks whether a transfer can be direct, the rank's link has the key of
//! the buffer, and the fabric has the team's queue pairs.

use outboard_engine::connections::ConnectionId;
use outboard_engine::{Node, Outcome, Peer, Place, Space, TeamKey, WorkRequestId};
use outboard_proto::Header;
use outboard_transport::fabric::{EndpointId, TeamRoute};

use crate::Driver;
use crate::io::Io;

impl Io {
    /// The index of the fabric that leads to `peer`, and the route of their team's own queue pair.
    fn team_route(&mut self, peer: Peer) -> (u32, TeamRoute) {
        let (fabric, own_node) = self.connections.position(peer.team);
        let endpoint =
            (peer.node != own_node).then(|| self.connections.route(peer, &mut self.fabrics).endpoint);
        let team = self.teams.spec(peer.team).id.0;
        (fabric, TeamRoute { team, own_node: own_node.0, peer: endpoint.map(EndpointId) })
    }

    /// Carries out `Effects::is_direct`.
    #[inline]
    pub fn prepare_direct(&mut self, peer: Peer, place: Place) -> bool {
        let (fabric, _) = self.connections.position(peer.team);
        let (Space::Host(id, side), Some(direct)) = (place.space, self.fabrics.direct(fabric)) else {
            return false;
        };
        let request = self.memory.request(id);
        let Some(buffer) = &mut request.buffers[side as usize] else { return false };
        if buffer.direct_key().is_none() {
            let link = self.clients[request.client].live_link();
            buffer.set_direct_key(link.and_then(|link| link.direct_key(buffer, direct.key_maker())));
        }
        if buffer.direct_key().is_none_or(|key| key.is_refused()) {
            return false;
        }
        let has_keys = buffer.keyed_range(0, 0).is_some_and(|range| range.direct_keys.is_some());
        // The queue pair is made while the key is.
        let (_, route) = self.team_route(peer);
        self.fabrics.direct(fabric).is_some_and(|direct| direct.open(route)) && has_keys
    }

    /// Starts a copy between two buffers that are direct for their team's own node.
    #[cold]
    pub fn copy_over_loopback(
        &mut self,
        work_id: WorkRequestId,
        from: Place,
        to: Place,
        bytes: u32,
    ) -> Outcome {
        let Space::Host(id, _) = from.space else { unreachable!("the pool is local") };
        let team = self.memory.request(id).team.expect("a collective has a team");
        let direct = self.fabrics.direct(self.connections.position(team).0).expect("the engine has asked");
        self.memory.copy_direct(direct, self.teams.spec(team).id.0, work_id, [from, to], bytes as usize);
        Outcome::Pending
    }

    /// Carries out `Effects::fence`.
    pub fn fence_team(&mut self, team: TeamKey) -> bool {
        let (id, (fabric, _)) = (self.teams.spec(team).id.0, self.connections.position(team));
        self.fabrics.direct(fabric).is_none_or(|direct| direct.fence(id))
    }

    /// Gives up the queue pairs of a team that has no open transfer.
    pub fn close_direct_path(&mut self, team: TeamKey) {
        let (id, (fabric, _)) = (self.teams.spec(team).id.0, self.connections.position(team));
        self.fabrics.direct(fabric).into_iter().for_each(|direct| direct.remove(id));
    }

    #[cold]
    pub fn on_direct_setup(&mut self, team: TeamKey, from: EndpointId, header: &Header, payload: &[u8]) {
        let (fabric, Node(own_node)) = self.connections.position(team);
        let route = TeamRoute { team: header.team, own_node, peer: Some(from) };
        self.fabrics
            .direct(fabric)
            .into_iter()
            .for_each(|direct| direct.on_setup_message(route, header, payload));
    }
}

impl Driver {
    #[cold]
    pub(crate) fn on_fenced(&mut self, team_id: u64) {
        let team = self.io.connections.team_key(team_id).expect("a team stays until it has been fenced");
        self.engine.fenced(team, &mut self.io);
    }

    /// Handles the failure of a team's queue pair on `fabric`, which is its loopback if there is no `peer`.
    #[cold]
    pub(crate) fn on_direct_path_broken(&mut self, fabric: u32, team_id: u64, peer: Option<EndpointId>) {
        let connections = &mut self.io.connections;
        let Some(team) = connections.team_key(team_id) else { return };
        let node: Option<Node> = match peer {
            Some(EndpointId(endpoint)) => connections.node_at(ConnectionId { fabric, endpoint }, team),
            None => Some(connections.position(team).1),
        };
        node.into_iter().for_each(|node| self.engine.direct_path_broken(Peer { team, node }, &mut self.io));
    }
}
