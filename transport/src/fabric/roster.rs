//! The nodes that a fabric knows, and the numbers that it has given them.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};

use outboard_proto::NodeId;
use slab::Slab;

use super::PeerId;
use super::setup::Setup;

/// What every fabric knows of a node.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    /// Its [name on this fabric](Setup::name).
    pub node: NodeId,
    /// Unknown for a node that called before any team here had it.
    pub address: Option<SocketAddr>,
    /// Whether the driver holds the number.
    pub wanted: bool,
}

/// Holds a `Peer`, the fabric's own state, for each node.
pub(super) struct Roster<Peer> {
    entries: Slab<(Identity, Peer)>,
    numbers: HashMap<NodeId, PeerId>,
    /// Numbers that may be free.
    unused: Vec<PeerId>,
}

impl<Peer> Roster<Peer> {
    pub fn new() -> Self {
        Self { entries: Slab::new(), numbers: HashMap::new(), unused: Vec::new() }
    }

    /// The number of `node`, whose state comes from `make` if it had none.
    pub fn number(&mut self, node: NodeId, make: impl FnOnce() -> Peer) -> PeerId {
        *self.numbers.entry(node).or_insert_with(|| {
            PeerId(self.entries.insert((Identity { node, address: None, wanted: false }, make())) as u32)
        })
    }

    /// The number of a node that is being dialled or probed.
    pub fn dialled(&self, node: NodeId) -> PeerId {
        self.numbers[&node]
    }

    /// [`Fabric::peer`](super::Fabric::peer).
    pub fn want(&mut self, node: NodeId, address: SocketAddr, make: impl FnOnce() -> Peer) -> PeerId {
        let node = Setup::name(node, address);
        let id = self.number(node, make);
        self.entries[id.0 as usize].0 = Identity { node, address: Some(address), wanted: true };
        id
    }

    /// [`Fabric::forget`](super::Fabric::forget).
    pub fn forget(&mut self, id: PeerId) {
        self.entries[id.0 as usize].0.wanted = false;
        self.unused.push(id);
    }

    /// Notes that the connection with `id` is lost.
    pub fn lost(&mut self, id: PeerId) {
        self.unused.push(id);
    }

    /// Frees the numbers that have neither a user nor a connection. Call it as a poll begins: a number outlives the
    /// poll that reports its loss, since the driver may answer earlier events.
    #[inline]
    pub fn release(&mut self, is_idle: impl Fn(&Peer) -> bool) {
        while let Some(PeerId(id)) = self.unused.pop() {
            if self.entries.get(id as usize).is_some_and(|(who, peer)| !who.wanted && is_idle(peer)) {
                self.numbers.remove(&self.entries.remove(id as usize).0.node);
            }
        }
    }

    pub fn identity(&self, id: PeerId) -> Identity {
        self.entries[id.0 as usize].0
    }

    /// `None` if the number has been freed.
    #[inline]
    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.entries.get_mut(id.0 as usize).map(|(_, peer)| peer)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (PeerId, &Peer)> {
        self.entries.iter().map(|(id, (_, peer))| (PeerId(id as u32), peer))
    }
}

impl<Peer> Index<PeerId> for Roster<Peer> {
    type Output = Peer;

    #[inline]
    fn index(&self, id: PeerId) -> &Peer {
        &self.entries[id.0 as usize].1
    }
}

impl<Peer> IndexMut<PeerId> for Roster<Peer> {
    #[inline]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.entries[id.0 as usize].1
    }
}
