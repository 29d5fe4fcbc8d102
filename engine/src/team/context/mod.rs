//! Takes each event of a team to the team's parts, and carries out what they decide.
//!
//! | File | Its events |
//! |---|---|
//! | `posts` | A rank posts a collective or a close |
//! | `steps` | The team gets a turn to run steps, or a step ends |
//! | `transfers` | A send or a receive starts, or data, a clear-to-send or credits arrive |
//! | `protocols` | A control message arrives, a timer fires, or a rank calls quiesce, resume or shrink |
//! | `handover` | An agent of the team is about to be replaced, or has been |
//! | `failure` | A rank or a peer is lost, or the team fails or is left |
//!
//! Almost any of these can fail the team. Code that goes on after such a call must check the phase again.

mod failure;
mod handover;
mod posts;
mod protocols;
mod steps;
mod transfers;

use outboard_proto::{FrameKind, Header};

use super::Team;
use super::channel::is_small;
use super::phase::Phase;
use crate::graph::Graph;
use crate::ids::Node;
use crate::pool::Pool;
use crate::recorder::Recorder;
use crate::{Effects, Nanos, Place, Space};

/// A team together with what it shares with the engine's other teams, for the length of one event.
pub(crate) struct TeamContext<'a, E: Effects> {
    pub team: &'a mut Team,
    pub graph: &'a mut Graph,
    pub pool: &'a mut Pool,
    pub effects: &'a mut E,
    pub now: Nanos,
    pub recorder: &'a mut Option<Box<Recorder>>,
}

impl<E: Effects> TeamContext<'_, E> {
    /// The turn of a team that does more than run collectives. Returns whether there is more to do without a new
    /// event.
    #[cold]
    pub fn advance_recovery(&mut self) -> bool {
        let has_more = match self.team.phase {
            Phase::Running => self.run_steps(),
            Phase::Draining | Phase::Held => self.advance_quiesce(),
            Phase::Failed(_) => false,
            Phase::Shrinking(..) => self.advance_shrink(),
        };
        self.advance_handover() | has_more
    }

    /// Fires the timers that are due. Those of a shrink fire in the turn that follows.
    pub fn on_timer(&mut self) {
        self.team.timers.reset();
        if !self.team.phase.has_failed() {
            self.send_due_signatures();
            self.check_deadlines();
        }
    }

    /// Handles a message from the node that its header names. `payload` is as long as the header says.
    #[inline]
    pub fn on_message(&mut self, header: &Header, payload: &[u8]) {
        let from = Node(header.from);
        match FrameKind::from_repr(header.kind) {
            Some(FrameKind::Control) => self.on_control(from, header, payload),
            Some(FrameKind::LeaveNotice) => self.on_peer_left(from, header.tag, payload),
            _ if self.team.phase.has_failed() => {}
            Some(FrameKind::ClearToSend) => self.on_clear_to_send(from, header),
            Some(kind @ (FrameKind::Eager | FrameKind::ClearedData)) if is_small(header.bytes) => {
                self.on_small_value(from, kind == FrameKind::Eager, header, payload)
            }
            Some(FrameKind::Credit) => {}
            _ => self.fail_on_protocol(from),
        }
        self.on_credits(from, header.credits);
    }

    /// Completes a header for a peer. Every header returns the eager credits that are free.
    #[inline]
    fn address(&mut self, to: Node, kind: FrameKind, header: Header) -> Header {
        let credits = self.team.peers.channel(to).receiver.take_free_credits();
        let identity = &self.team.identity;
        Header { kind: kind as u8, credits, team: identity.team_id(), from: identity.node.0, ..header }
    }

    fn send_message(&mut self, to: Node, kind: FrameKind, header: Header, payload: &[u8]) {
        let header = self.address(to, kind, Header { bytes: payload.len() as u32, ..header });
        self.effects.send(self.team.identity.peer(to), &header, payload);
    }

    /// Counts bytes that are written into the pool.
    #[inline]
    fn count_staged(&mut self, bytes: u32) {
        self.team.payload.staged_bytes += u64::from(bytes);
        self.pool.payload.staged_bytes += u64::from(bytes);
    }

    /// Counts a bulk transfer from or to `place`, if it takes the direct path at this end.
    #[inline]
    fn count_if_direct(&mut self, place: Place, bytes: u32) {
        if place.space != Space::Pool && !self.team.identity.fabric_takes_any_memory {
            self.team.payload.direct_bytes += u64::from(bytes);
            self.pool.payload.direct_bytes += u64::from(bytes);
        }
    }

    /// The peers that an announcement goes to.
    fn reachable_peers(&self) -> Vec<Node> {
        self.team.peers.reachable().collect()
    }
}
