//! Finds the connection to each node of a team, and checks that a message comes from the node that it names.

use std::sync::Arc;

use outboard_proto::Header;

use super::{ConnectionId, ConnectionTable, Fabrics, ping};
use crate::{Layout, Node, Peer, TeamKey};

pub(super) struct TeamRoutes {
    layout: Arc<Layout>,
    own_node: Node,
    fabric: u32,
    /// Indexed by node. A node has an endpoint here exactly when the team is a user of that connection.
    endpoints: Vec<Option<u32>>,
    is_probed: bool,
}

impl TeamRoutes {
    #[inline]
    fn known(&self, node: Node) -> Option<ConnectionId> {
        self.endpoints[node.index()].map(|endpoint| ConnectionId { fabric: self.fabric, endpoint })
    }

    fn resolve(&self, node: Node, fabrics: &mut dyn Fabrics) -> ConnectionId {
        let endpoint = fabrics.resolve(self.fabric, &self.layout.spec().nodes[node.index()]);
        ConnectionId { fabric: self.fabric, endpoint }
    }

    #[inline]
    fn is_other_node(&self, node: Node) -> bool {
        node.index() < self.endpoints.len() && node != self.own_node
    }
}

impl ConnectionTable {
    /// Adds a team that the engine has added, in which this driver is `own_node`. Nothing is connected until it is
    /// used.
    pub fn add_team(&mut self, team: TeamKey, layout: Arc<Layout>, own_node: Node, fabric: u32) {
        self.keys.insert(layout.spec().id.0, team);
        self.teams.resize_with(self.teams.len().max(team.0 as usize + 1), || None);
        let endpoints = vec![None; layout.node_count() as usize];
        self.teams[team.0 as usize] =
            Some(TeamRoutes { layout, own_node, fabric, endpoints, is_probed: false });
    }

    /// Carries out `Effects::shrunk`: adds the team `new` on the fabric of `old`.
    pub fn add_shrunk_team(&mut self, old: TeamKey, new: TeamKey, layout: Arc<Layout>, own_node: Node) {
        let fabric = self.team(old).fabric;
        self.add_team(new, layout, own_node, fabric);
    }

    /// Carries out `Effects::removed`, and releases the connections that only this team used.
    pub fn remove_team(&mut self, team: TeamKey, fabrics: &mut dyn Fabrics) {
        self.forget_routes(team, fabrics);
        let routes = self.teams[team.0 as usize].take().expect("a team is removed once");
        self.keys.remove(&routes.layout.spec().id.0);
    }

    /// Carries out `Effects::forget_connections`, and releases the connections that only this team used.
    pub fn forget_routes(&mut self, team: TeamKey, fabrics: &mut dyn Fabrics) {
        let TeamRoutes { fabric, ref mut endpoints, .. } = *self.team(team);
        for endpoint in endpoints.iter_mut().filter_map(Option::take).collect::<Vec<_>>() {
            let id = ConnectionId { fabric, endpoint };
            self.connection(id).remove_user(team);
            self.release_if_unused(id, fabrics);
        }
    }

    /// The key of the team with this id, if the team is here.
    #[inline]
    pub fn team_key(&self, id: u64) -> Option<TeamKey> {
        self.keys.get(&id).copied()
    }

    #[inline]
    fn team(&mut self, key: TeamKey) -> &mut TeamRoutes {
        self.teams[key.0 as usize].as_mut().expect("the engine and the connections have the same teams")
    }

    /// The index of the fabric of `team`, and this driver's node in the team.
    #[inline]
    pub fn position(&mut self, team: TeamKey) -> (u32, Node) {
        let routes = self.team(team);
        (routes.fabric, routes.own_node)
    }

    /// The node of `team` that is at the other end of `connection`, if the team depends on that connection.
    pub fn node_at(&mut self, connection: ConnectionId, team: TeamKey) -> Option<Node> {
        self.connection(connection).node_in(team)
    }

    /// The connection to `peer`. From now on the team depends on that connection, and is told if it is lost.
    #[inline]
    pub fn route(&mut self, peer: Peer, fabrics: &mut dyn Fabrics) -> ConnectionId {
        self.team(peer.team).known(peer.node).unwrap_or_else(|| self.add_route(peer, fabrics))
    }

    #[cold]
    fn add_route(&mut self, peer: Peer, fabrics: &mut dyn Fabrics) -> ConnectionId {
        let routes = self.team(peer.team);
        let id = routes.resolve(peer.node, fabrics);
        routes.endpoints[peer.node.index()] = Some(id.endpoint);
        self.connection(id).add_user(peer);
        id
    }

    /// The team with this id, if `connection` leads to its node `from`.
    #[inline]
    pub(super) fn authenticate(
        &mut self,
        id: u64,
        from: Node,
        connection: ConnectionId,
        fabrics: &mut dyn Fabrics,
    ) -> Option<TeamKey> {
        let team = self.team_key(id)?;
        let is_authentic = self.team(team).is_other_node(from)
            && self.route(Peer { team, node: from }, fabrics) == connection;
        is_authentic.then_some(team)
    }

    /// Sends a message without making the team depend on the connection, so that the team does not fail if the
    /// connection is lost. Surveys and most of a handover are sent in this way.
    pub fn send_unmonitored(&mut self, to: Peer, header: &Header, payload: &[u8], fabrics: &mut dyn Fabrics) {
        self.with_unmonitored_route(to, fabrics, |id, fabrics| fabrics.send(id, header, payload));
    }

    /// Whether `peer`, whose node index is not trusted, is another node and is at the other end of `connection`. This
    /// does not make the team depend on the connection.
    pub fn leads_to(&mut self, connection: ConnectionId, peer: Peer, fabrics: &mut dyn Fabrics) -> bool {
        self.team(peer.team).is_other_node(peer.node)
            && self.with_unmonitored_route(peer, fabrics, |id, _| id == connection)
    }

    fn with_unmonitored_route<T>(
        &mut self,
        peer: Peer,
        fabrics: &mut dyn Fabrics,
        act: impl FnOnce(ConnectionId, &mut dyn Fabrics) -> T,
    ) -> T {
        let routes = self.team(peer.team);
        let id = routes.known(peer.node).unwrap_or_else(|| routes.resolve(peer.node, fabrics));
        let result = act(id, fabrics);
        self.release_if_unused(id, fabrics);
        result
    }

    /// Pings each connection that is already open to another node of a new team. Returns whether the caller must wait
    /// for [`Fabrics::probe_finished`].
    ///
    /// Connections outlive teams, and nothing tells one end that the other end gave up during a partition. A team that
    /// posts only after all its agents have finished probing cannot fail on such a half-open connection. Only the first
    /// call for a team probes, since no rank posts before all have joined.
    pub fn probe(&mut self, team: TeamKey, fabrics: &mut dyn Fabrics) -> bool {
        let routes = self.team(team);
        if std::mem::replace(&mut routes.is_probed, true) {
            return false;
        }
        let (team_id, own_node) = (routes.layout.spec().id, routes.own_node);
        for node in (0..routes.layout.node_count()).map(Node).filter(|&node| node != own_node) {
            let id = self.team(team).resolve(node, fabrics);
            if fabrics.is_connected(id) {
                fabrics.send(id, &ping(team_id.0), &[]);
                self.connection(id).add_probe(team_id);
                *self.open_probes.entry(team_id.0).or_default() += 1;
            }
            self.release_if_unused(id, fabrics);
        }
        self.open_probes.contains_key(&team_id.0)
    }
}
