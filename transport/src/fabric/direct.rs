//! What a driver calls to use a fabric's [direct path](crate::direct).

use outboard_proto::{Header, WorkRequestId};

use super::EndpointId;
use crate::KeyedRange;
use crate::direct::{DirectOffer, KeyMaker};

/// The two ends of one of a team's own queue pairs.
#[derive(Clone, Copy, Debug)]
pub struct TeamRoute {
    /// The team's id.
    pub team: u64,
    /// This agent's node in the team.
    pub own_node: u32,
    /// The other agent, or `None` for the *loopback*, which copies between two buffers of this agent's ranks.
    pub peer: Option<EndpointId>,
}

/// The queue pairs that teams have of their own. No method blocks.
///
/// Once a route is open, [`Fabric::post_receive`](super::Fabric::post_receive) and [`Fabric::put`](super::Fabric::put)
/// take ranges with direct keys for it. Any put that has such a range at either end travels on the team's queue pair.
/// A peer's adapter may then write the team's buffers and slots, and this one may read them, until the team has been
/// fenced. Neither cancelling a transfer nor the loss of the shared connection ends that.
pub trait DirectPath {
    /// Which host links it serves.
    fn offer(&self) -> &DirectOffer;

    /// What makes its keys.
    fn key_maker(&self) -> &KeyMaker;

    /// Whether the route is open. If it is not, this starts to open it, provided that both agents have a queue pair to
    /// spare.
    fn open(&mut self, route: TeamRoute) -> bool;

    /// Handles a `FrameKind::DirectSetup` message from the other end of `route`. It is not trusted.
    fn on_setup_message(&mut self, route: TeamRoute, header: &Header, payload: &[u8]);

    /// Starts a copy over the open loopback of `team`, which ends with [`Event::Copied`](super::Event::Copied).
    ///
    /// # Safety
    /// The ranges must be equally long, and stay valid for that access until the event.
    #[allow(unsafe_code)]
    unsafe fn copy(&mut self, team: u64, work_id: WorkRequestId, from: KeyedRange, to: KeyedRange);

    /// Destroys the queue pairs of `team`, and refuses it new ones. Returns true if it has none. Otherwise
    /// [`Event::Fenced`](super::Event::Fenced) says when they are gone.
    fn fence(&mut self, team: u64) -> bool;

    /// Forgets a team that has been fenced or has no open transfer.
    fn remove(&mut self, team: u64);

    /// Forgets the routes to a peer whose shared connection is lost. The teams that had an open transfer with it must
    /// have been fenced. The others may open their routes again, to the peer's successor.
    fn forget_peer(&mut self, peer: EndpointId);
}
