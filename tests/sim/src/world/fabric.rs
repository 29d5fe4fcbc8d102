//! The fabric of one simulated agent. It stands where TCP or verbs would, below the real connection table.

use std::collections::BTreeMap;

use outboard_engine::connections::{ConnectionId, Fabrics};
use outboard_engine::{Nanos, Space, WorkRequestId};
use outboard_proto::{FrameKind, Header, NodeSpec, TeamId};
use slab::Slab;

use super::network::{KernelNotice, SimFrame};
use super::{Environment, SimEvent};

struct EndpointState {
    agent: u32,
    /// Whether anything has been sent or received since the last loss was reported.
    is_connected: bool,
}

/// The numbers that one agent's fabric has given to other agents. Like a real fabric, it reuses them.
#[derive(Default)]
pub(super) struct EndpointTable {
    entries: Slab<EndpointState>,
    by_agent: BTreeMap<u32, u32>,
    /// The agents that the connection table has disconnected, whose loss is yet to be reported.
    pub disconnected: Vec<u32>,
}

impl EndpointTable {
    /// The agent at the other end of `connection`. Panics if its number has been released.
    pub fn agent(&self, connection: ConnectionId) -> u32 {
        self.entries[connection.endpoint as usize].agent
    }

    /// Records whether there is a connection with `agent`, and returns its id.
    pub fn set_connected(&mut self, agent: u32, is_connected: bool) -> ConnectionId {
        let endpoint = self.number(agent);
        self.entries[endpoint as usize].is_connected = is_connected;
        ConnectionId { fabric: 0, endpoint }
    }

    fn number(&mut self, agent: u32) -> u32 {
        let insert = || self.entries.insert(EndpointState { agent, is_connected: false }) as u32;
        *self.by_agent.entry(agent).or_insert_with(insert)
    }
}

/// The network as the agent `id` sees it.
pub(super) struct SimFabric<'a> {
    pub id: u32,
    pub env: &'a mut Environment,
}

impl SimFabric<'_> {
    pub fn endpoints(&mut self) -> &mut EndpointTable {
        &mut self.env.agents[self.id as usize].endpoints
    }

    /// Opens `connection` if it is not open, and returns the agent at its other end.
    pub fn connect(&mut self, connection: ConnectionId) -> u32 {
        let endpoint = &mut self.endpoints().entries[connection.endpoint as usize];
        endpoint.is_connected = true;
        endpoint.agent
    }

    /// Puts a frame on its connection, where it arrives at `earliest` unless earlier frames delay it. Returns its key.
    pub fn transmit(&mut self, frame: SimFrame, earliest: Nanos) -> usize {
        let (env, SimFrame { to, header, .. }) = (&mut *self.env, &frame);
        let is_data = matches!(
            FrameKind::from_repr(header.kind),
            Some(FrameKind::Eager | FrameKind::ClearedData | FrameKind::Put)
        );
        let (to, data_bytes) = (*to, if is_data { header.bytes.into() } else { 0 });
        env.counters.transfers += u64::from(is_data);
        let (key, arrives) = env.network.accept(frame, earliest, data_bytes);
        env.queue.schedule(arrives, (to, SimEvent::Arrives { from: self.id }));
        key
    }

    /// Transmits a frame whose payload is in it already, with the delay of a transfer of `bytes`.
    fn transmit_now(&mut self, frame: SimFrame, bytes: usize) {
        let transit = self.env.timing.transfer(self.id, frame.to, self.env.queue.now, bytes as u64);
        self.transmit(frame, transit.arrives);
    }

    /// Sends what this agent's kernel tells the other end of a connection.
    pub fn notify(&mut self, to: u32, notice: KernelNotice) {
        self.transmit_now(
            SimFrame { notice: Some(notice), ..SimFrame::new(self.id, to, &Header::default()) },
            0,
        );
    }

    /// Reads the source of a put into its frame, unless that has been done.
    pub fn read_put(&mut self, work_id: WorkRequestId) {
        let Environment { network, memory, .. } = &mut *self.env;
        let put = network.puts.get_mut(&(self.id, work_id)).expect("the put is open");
        if let Some((source, key)) = put.unread.take() {
            let frame = &mut network.frames[key];
            frame.payload = memory.read(self.id, source, frame.header.payload_bytes()).to_vec();
        }
    }

    /// Ends a put whose source has been read. If it was held back, it now follows all that was sent meanwhile.
    pub fn end_put(&mut self, work_id: WorkRequestId) {
        let put = self.env.network.puts.remove(&(self.id, work_id)).expect("the put is open");
        if let Some(key) = put.held_back {
            let frame = self.env.network.frames.remove(key);
            self.transmit_now(frame, 0);
        }
    }

    /// Ends every put to `peer` and every receive that is posted for it. With `None` it does so for all agents.
    pub fn end_transfers(&mut self, peer: Option<u32>) {
        let (id, network) = (self.id, &mut self.env.network);
        let ends = |agent: u32, other: u32| agent == id && peer.is_none_or(|peer| peer == other);
        network.receives.retain(|&(agent, _), receive| !ends(agent, receive.from));
        let puts = network.puts.iter().filter(|(key, put)| ends(key.0, put.to));
        for work_id in puts.map(|(&(_, work_id), _)| work_id).collect::<Vec<_>>() {
            self.read_put(work_id);
            self.env.network.cancel_put(id, work_id);
        }
    }
}

impl Fabrics for SimFabric<'_> {
    fn resolve(&mut self, _fabric: u32, node: &NodeSpec) -> u32 {
        assert_ne!(node.agent.0, u64::from(self.id), "a node took itself for a peer");
        self.endpoints().number(node.agent.0 as u32)
    }

    fn release(&mut self, connection: ConnectionId) {
        if !self.is_connected(connection) {
            let endpoints = self.endpoints();
            endpoints.by_agent.remove(&endpoints.entries.remove(connection.endpoint as usize).agent);
        }
    }

    fn is_connected(&self, connection: ConnectionId) -> bool {
        self.env.agents[self.id as usize].endpoints.entries[connection.endpoint as usize].is_connected
    }

    fn send(&mut self, connection: ConnectionId, header: &Header, payload: &[u8]) {
        let to = self.connect(connection);
        if header.kind == FrameKind::Heartbeat as u8 {
            self.env.on_heartbeat_sent(self.id, to);
        }
        let frame = SimFrame { payload: payload.to_vec(), ..SimFrame::new(self.id, to, header) };
        self.transmit_now(frame, payload.len());
    }

    fn disconnect(&mut self, connection: ConnectionId) {
        let peer = self.endpoints().agent(connection);
        self.env.network.connections.entry((self.id, peer)).or_default().epoch += 1;
        self.notify(peer, KernelNotice::Reset);
        self.endpoints().disconnected.push(peer);
    }

    /// TCP cancels anything. RDMA cancels what is on the direct path, and a receive that the peer has said it will not
    /// fill.
    fn cancel(&mut self, _connection: ConnectionId, work_id: WorkRequestId, peer_is_done: bool) -> bool {
        let key = (self.id, work_id);
        let is_tcp = self.env.agents[self.id as usize].setup.fabric_takes_any_memory;
        self.env.direct.puts.remove(&key);
        let network = &mut self.env.network;
        if let Some(receive) = network.receives.get(&key) {
            let can_cancel = is_tcp || peer_is_done || receive.into.space != Space::Pool;
            return can_cancel && network.receives.remove(&key).is_some();
        } else if is_tcp && network.puts.contains_key(&key) {
            self.read_put(work_id);
            self.env.network.cancel_put(self.id, work_id);
        }
        !self.env.network.puts.contains_key(&key)
    }

    fn probe_finished(&mut self, team: TeamId) {
        let earlier = self.env.finished_probes.insert((team.0, self.id), self.env.queue.now);
        assert_eq!(earlier, None, "agent {} finished a probe twice", self.id);
    }
}
