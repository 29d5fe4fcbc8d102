//! What a node knows of the other nodes of one team.

use outboard_proto::{MAX_RANKS, MESSAGE_BYTES};

use super::channel::Channel;
use crate::control::shrink::Loss;
use crate::ids::Node;

/// The longest control message holds two sets of ranks.
const LONGEST_MESSAGE: usize = MAX_RANKS as usize / 4 + MESSAGE_BYTES;

/// What is known of a peer. A peer only ever moves down this list, so one that returns after a loss stays
/// shut out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PeerState {
    /// Nothing is known to be wrong with it.
    Active,
    /// It has reported that the team has failed, and so will start no more puts. It can still take part in a
    /// shrink.
    Failed,
    /// It counts as lost in a shrink, because another node has reported it lost, or because it has stopped
    /// answering or has broken the protocol. It is still sent messages, and may still put unless it has
    /// reported the failure.
    Fenced { loss: Loss, has_reported_failure: bool },
    /// Its connection has ended, or it has sent `FrameKind::LeaveNotice`. It puts nothing more, and is left out of
    /// announcements.
    Gone(Loss),
}

impl PeerState {
    pub fn loss(self) -> Option<Loss> {
        match self {
            Self::Active | Self::Failed => None,
            Self::Fenced { loss, .. } | Self::Gone(loss) => Some(loss),
        }
    }

    /// Whether it might still write to a slot that it was cleared to send to.
    pub fn may_put(self) -> bool {
        matches!(self, Self::Active | Self::Fenced { has_reported_failure: false, .. })
    }

    pub fn is_gone(self) -> bool {
        matches!(self, Self::Gone(_))
    }

    /// The stronger of `loss` and what is known already.
    fn worst_loss(self, loss: Loss) -> Loss {
        self.loss().map_or(loss, |known| known.max(loss))
    }
}

pub(super) struct PeerEntry {
    node: Node,
    state: PeerState,
    /// Whether the team has exchanged anything with it, or means to. It is false for a node that is known
    /// only from another node's report of its loss, so that not every node of a large team dials the lost
    /// one.
    is_contacted: bool,
    /// Whether it has been sent the team's fault on the present connection.
    was_sent_fault: bool,
    /// The fragments so far of a control message from it.
    fragments: Vec<u8>,
    pub channel: Channel,
}

impl PeerEntry {
    #[inline]
    pub fn state(&self) -> PeerState {
        self.state
    }

    pub fn on_failure_report(&mut self) {
        self.state = match self.state {
            PeerState::Active | PeerState::Failed => PeerState::Failed,
            PeerState::Fenced { loss, .. } => PeerState::Fenced { loss, has_reported_failure: true },
            gone @ PeerState::Gone(_) => gone,
        };
    }

    /// Notes that the peer is gone, and returns whether that was known already.
    pub fn on_gone(&mut self, loss: Loss) -> bool {
        let gone = PeerState::Gone(self.state.worst_loss(loss));
        std::mem::replace(&mut self.state, gone).is_gone()
    }

    /// Forgets the messages, in either direction, that may have been cut short with the connection.
    pub fn on_connection_lost(&mut self) {
        (self.was_sent_fault, self.fragments) = (false, Vec::new());
    }

    /// Returns true once for each connection. The caller must then send the team's fault.
    pub fn needs_fault(&mut self) -> bool {
        !std::mem::replace(&mut self.was_sent_fault, true)
    }

    /// Adds a fragment of a control message, and returns the message if it is whole or cannot be any longer.
    pub fn reassemble(&mut self, fragment: &[u8], is_last: bool) -> Option<Vec<u8>> {
        self.fragments.extend_from_slice(fragment);
        (is_last || self.fragments.len() >= LONGEST_MESSAGE).then(|| std::mem::take(&mut self.fragments))
    }
}

/// The peers that a team knows anything of, sorted by node. In a large team those are few.
#[derive(Default)]
pub(super) struct Peers(Vec<PeerEntry>);

impl Peers {
    #[inline]
    fn entry(&mut self, node: Node) -> &mut PeerEntry {
        let index = self.0.binary_search_by_key(&node, |peer| peer.node);
        let index = index.unwrap_or_else(|index| self.insert(index, node));
        &mut self.0[index]
    }

    #[cold]
    fn insert(&mut self, index: usize, node: Node) -> usize {
        let (state, fragments, channel) = (PeerState::Active, Vec::new(), Channel::default());
        self.0.insert(
            index,
            PeerEntry { node, state, is_contacted: false, was_sent_fault: false, fragments, channel },
        );
        index
    }

    /// The entry of a peer that the team is exchanging something with. It is [reachable](Self::reachable)
    /// from now on.
    #[inline]
    pub fn contact(&mut self, node: Node) -> &mut PeerEntry {
        let peer = self.entry(node);
        peer.is_contacted = true;
        peer
    }

    #[inline]
    pub fn channel(&mut self, node: Node) -> &mut Channel {
        &mut self.contact(node).channel
    }

    pub fn channels(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.0.iter_mut().map(|peer| &mut peer.channel)
    }

    /// Counts a node as lost in a shrink, without any news from that node itself.
    pub fn fence(&mut self, node: Node, loss: Loss) {
        let state = &mut self.entry(node).state;
        let loss = state.worst_loss(loss);
        *state = match state {
            PeerState::Gone(_) => PeerState::Gone(loss),
            _ => PeerState::Fenced { loss, has_reported_failure: !state.may_put() },
        };
    }

    pub fn loss_of(&self, node: Node) -> Option<Loss> {
        let index = self.0.binary_search_by_key(&node, |peer| peer.node).ok()?;
        self.0[index].state.loss()
    }

    /// The peers that the team has had contact with and that are not gone. Announcements go to these.
    pub fn reachable(&self) -> impl Iterator<Item = Node> {
        self.0.iter().filter(|peer| peer.is_contacted && !peer.state.is_gone()).map(|peer| peer.node)
    }

    pub fn first_gone(&self) -> Option<Node> {
        self.0.iter().find(|peer| peer.state.is_gone()).map(|peer| peer.node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: Node = Node(3);

    #[test]
    fn a_fenced_peer_may_put_until_it_reports_the_failure_itself() {
        let mut peers = Peers::default();
        peers.fence(PEER, Loss::Unreachable);
        assert_eq!(peers.reachable().count(), 0);
        assert!(peers.contact(PEER).state().may_put());
        assert!(peers.reachable().eq([PEER]));
        peers.contact(PEER).on_failure_report();
        peers.fence(PEER, Loss::Unreachable);
        assert!(!peers.contact(PEER).state().may_put());
    }

    #[test]
    fn a_loss_is_never_taken_back_or_weakened() {
        let mut peers = Peers::default();
        peers.fence(PEER, Loss::Dead);
        assert!(!peers.contact(PEER).on_gone(Loss::Unreachable));
        peers.contact(PEER).on_failure_report();
        peers.fence(PEER, Loss::Unreachable);
        assert_eq!(peers.contact(PEER).state(), PeerState::Gone(Loss::Dead));
        assert_eq!(peers.reachable().count(), 0);
    }
}
