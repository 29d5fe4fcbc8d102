//! The peers that a fabric knows, each under a small [`EndpointId`].

use std::collections::HashMap;
use std::net::{SocketAddr, TcpStream};
use std::ops::{Index, IndexMut};

use outboard_proto::AgentId;
use slab::Slab;

use super::EndpointId;
use super::backend::Backend;
use super::connections::Build;
use super::setup::Setup;

/// The state of the connection with one peer. [`connections`](super::connections) describes the transitions.
pub(super) enum ConnectionState<C> {
    Idle,
    /// This agent's end is being made or connected.
    Building(Build),
    /// This agent has dialled, and holds its own end of the connection until the peer replies.
    Connecting(C),
    /// The stream is the one over which the two agents exchanged their hellos.
    Open(C, TcpStream),
    /// The connection is gone, and the driver has not been told yet.
    Closing,
}

/// What a fabric keeps for one other agent.
pub(super) struct Peer<B: Backend> {
    /// The agent's [name on this fabric](Setup::name).
    pub agent: AgentId,
    /// Unknown if the agent connected to this one before the driver asked for it.
    pub address: Option<SocketAddr>,
    /// Whether the driver holds the peer's id.
    pub is_in_use: bool,
    pub state: ConnectionState<B::Connection>,
    /// Identifies the current connection, or the next one if there is none. Each loss changes it.
    pub epoch: u32,
    /// What waits to be sent.
    pub queue: B::Queue,
    /// Whether the peer is on the list for the next flush.
    pub needs_flush: bool,
}

pub(super) struct PeerTable<B: Backend> {
    peers: Slab<Peer<B>>,
    ids: HashMap<AgentId, EndpointId>,
    /// Peers that have lost their user or their connection since the last [`release_unused`](Self::release_unused).
    maybe_unused: Vec<EndpointId>,
    last_epoch: u32,
}

impl<B: Backend> PeerTable<B> {
    pub fn new() -> Self {
        Self { peers: Slab::new(), ids: HashMap::new(), maybe_unused: Vec::new(), last_epoch: 0 }
    }

    /// The id of the agent whose name on this fabric is `agent`. An unknown agent is added as an idle peer.
    pub fn find_or_add(&mut self, agent: AgentId) -> EndpointId {
        *self.ids.entry(agent).or_insert_with(|| {
            self.last_epoch = self.last_epoch.wrapping_add(1);
            let peer = Peer {
                agent,
                address: None,
                is_in_use: false,
                state: ConnectionState::Idle,
                epoch: self.last_epoch,
                queue: B::Queue::default(),
                needs_flush: false,
            };
            EndpointId(self.peers.insert(peer) as u32)
        })
    }

    /// The id of an agent that is being dialled or probed. Such an agent is not idle, so it is in the table.
    pub fn id_of(&self, agent: AgentId) -> EndpointId {
        self.ids[&agent]
    }

    /// Gives the driver an id for `agent`, which stays valid until [`release`](Self::release).
    pub fn acquire(&mut self, agent: AgentId, address: SocketAddr) -> EndpointId {
        let id = self.find_or_add(Setup::name(agent, address));
        (self[id].address, self[id].is_in_use) = (Some(address), true);
        id
    }

    pub fn release(&mut self, id: EndpointId) {
        self[id].is_in_use = false;
        self.maybe_unused.push(id);
    }

    /// Makes a peer idle after the loss of its connection, with an empty queue and a new epoch.
    pub fn reset(&mut self, id: EndpointId) {
        self.last_epoch = self.last_epoch.wrapping_add(1);
        let peer = &mut self.peers[id.0 as usize];
        (peer.state, peer.epoch, peer.queue) = (ConnectionState::Idle, self.last_epoch, B::Queue::default());
        self.maybe_unused.push(id);
    }

    /// Removes the idle peers that the driver does not hold. Call it at the start of a poll and not at the end: the
    /// driver may still reply to a peer while it handles the events that came before that peer's loss.
    #[inline]
    pub fn release_unused(&mut self) {
        while let Some(id) = self.maybe_unused.pop() {
            if let Some(Peer { is_in_use: false, state: ConnectionState::Idle, .. }) = self.get_mut(id) {
                self.ids.remove(&self.peers.remove(id.0 as usize).agent);
            }
        }
    }

    /// `None` if the id has been released.
    #[inline]
    pub fn get_mut(&mut self, id: EndpointId) -> Option<&mut Peer<B>> {
        self.peers.get_mut(id.0 as usize)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (EndpointId, &Peer<B>)> {
        self.peers.iter().map(|(id, peer)| (EndpointId(id as u32), peer))
    }

    pub fn ids_where(&self, holds: impl Fn(&Peer<B>) -> bool) -> Vec<EndpointId> {
        self.iter().filter(|(_, peer)| holds(peer)).map(|(id, _)| id).collect()
    }
}

impl<B: Backend> Peer<B> {
    /// Whether the backend holds resources, such as a queue pair, for this peer.
    pub fn has_resources(&self) -> bool {
        !matches!(self.state, ConnectionState::Idle | ConnectionState::Closing)
    }

    /// Whether nothing that was queued for the peer can still be on its way.
    pub fn is_drained(&self) -> bool {
        match &self.state {
            ConnectionState::Open(connection, stream) => B::is_drained(connection, stream, &self.queue),
            ConnectionState::Building(_) | ConnectionState::Connecting(_) => false,
            ConnectionState::Idle | ConnectionState::Closing => true,
        }
    }
}

impl<B: Backend> Index<EndpointId> for PeerTable<B> {
    type Output = Peer<B>;

    #[inline]
    fn index(&self, id: EndpointId) -> &Peer<B> {
        &self.peers[id.0 as usize]
    }
}

impl<B: Backend> IndexMut<EndpointId> for PeerTable<B> {
    #[inline]
    fn index_mut(&mut self, id: EndpointId) -> &mut Peer<B> {
        &mut self.peers[id.0 as usize]
    }
}
