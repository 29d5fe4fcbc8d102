//! How a team fails, tells its peers, and gives back what it holds.
//!
//! A failed team lets go in two stages. Its requests get the fault once no worker or host link is using their
//! buffers, and the driver has [fenced](Effects::fence) the direct path. Its slots go back to the pool later,
//! once the fabric has finished with them and no peer can still write to them.
//!
//! A peer promises to put nothing more by sending `ControlMessage::Failed` or `FrameKind::LeaveNotice`. So a node that
//! gets `Failed` always answers with its own, which lets the other end free its slots.

use outboard_proto::{Fault, FrameKind, Header};

use super::TeamContext;
use crate::Effects;
use crate::control::shrink::Loss;
use crate::control::{ControlMessage, Tombstone, tree};
use crate::graph::{Step, StepKind, StepState};
use crate::ids::{LocalRank, Node, Rank};
use crate::recorder::RankState;
use crate::team::Team;
use crate::time::{MILLISECOND, Nanos};

/// How long a team goes on after a rank with nothing in flight has exited without closing it. That lets the
/// other ranks finish their last operation.
const EXIT_GRACE: Nanos = 300 * MILLISECOND;
/// How long a close goes on after a peer has finished it and all local ranks have exited. Only a faulty peer
/// makes a close last that long.
const CLOSE_GRACE: Nanos = 10_000 * MILLISECOND;

/// How long a team goes on after its direct path has broken. The usual cause is another fault, such as a rank's death
/// that revokes its keys, and the ranks should be told of that one.
const BROKEN_PATH_GRACE: Nanos = 1000 * MILLISECOND;

/// The tag of the leave notice that a node sends as it leaves. One without this tag answers a message for an unknown
/// team.
const LEAVING_TAG: u64 = 1;

impl<E: Effects> TeamContext<'_, E> {
    /// Fails the team, unless it has failed already.
    #[cold]
    pub fn fail(&mut self, fault: Fault) {
        self.fail_with_culprit(fault, None);
    }

    fn fail_with_culprit(&mut self, fault: Fault, culprit: Option<(Node, Loss)>) {
        if self.team.phase.has_failed() {
            return;
        }
        self.team.phase.fail(fault, culprit);
        self.team.pipeline.awaits_fence = !self.effects.fence(self.team.identity.key);
        self.team.peers.channels().for_each(|channel| channel.clear(self.pool));
        self.cancel_transfers(None);
        self.spread_fault();
        self.clean_up();
    }

    #[cold]
    pub(super) fn fail_on_protocol(&mut self, node: Node) {
        self.fail(Fault::Protocol { agent: self.team.identity.layout.agent_name(node) });
    }

    /// Aborts the team on behalf of `rank`. If a rank's death is already pending, reports that instead.
    pub fn abort(&mut self, Rank(rank): Rank) {
        let fault = self.team.timers.take_deferred_fault().unwrap_or(Fault::Aborted { rank });
        self.fail(fault);
    }

    /// Sends the fault to the neighbours in the control tree, to the neighbours of a neighbour that is lost,
    /// and to every peer that the team has had contact with. A node that is cut off by more losses than that
    /// finds one of them itself as soon as it has work.
    fn spread_fault(&mut self) {
        let Team { identity, peers, .. } = self.team;
        for neighbour in identity.neighbours() {
            let beyond =
                peers.loss_of(neighbour).map(|_| tree::neighbours(neighbour, identity.layout.node_count()));
            for node in beyond.into_iter().flatten().chain([neighbour]) {
                if node != identity.node && peers.loss_of(node).is_none() {
                    peers.contact(node);
                }
            }
        }
        self.reachable_peers().into_iter().for_each(|node| self.send_fault(node));
    }

    /// Sends a peer the fault of this failed team, unless it has been sent on the present connection.
    pub(super) fn send_fault(&mut self, to: Node) {
        let failure = self.team.phase.failure().expect("the team has failed");
        if self.team.peers.contact(to).needs_fault() {
            let message = ControlMessage::Failed(failure.fault.clone(), failure.culprit);
            self.send_control(to, &message);
        }
    }

    /// Takes back the transfers that the fabric is willing to give up. With `disconnected`, takes back all
    /// transfers with that peer instead, which have ended with its connection.
    fn cancel_transfers(&mut self, disconnected: Option<Node>) {
        let Team { identity, peers, pipeline, .. } = self.team;
        if !pipeline.has_open_transfers() {
            return;
        }
        for id in self.graph.steps_of(identity.key) {
            let Some(transfer) = self.graph[id].kind.transfer() else { continue };
            let peer_is_done = !peers.contact(transfer.peer).state().may_put();
            let is_on_fabric = matches!(self.graph[id].state, StepState::Putting | StepState::AwaitingPut);
            let has_ended = match disconnected {
                _ if !is_on_fabric => false,
                Some(node) => node == transfer.peer,
                None => self.effects.cancel(identity.peer(transfer.peer), id, peer_is_done),
            };
            if has_ended {
                pipeline.take_back(self.graph, id);
            }
        }
    }

    /// Completes the requests and frees the slots of a failed team, as far as that is safe by now.
    pub(super) fn clean_up(&mut self) {
        let Team { identity, phase, operations, pipeline, quiesce, deferred_quiesces, .. } = self.team;
        let fault = phase.fault().expect("the team has failed");
        if pipeline.has_open_work() {
            return;
        }
        operations.fail_requests(|request| self.effects.complete(request, Err(fault)));
        let deferred = deferred_quiesces.drain(..).map(|(_, request, _)| request);
        quiesce
            .take_requests()
            .chain(deferred)
            .for_each(|request| self.effects.complete(request, Err(fault)));
        if pipeline.is_idle() {
            let steps = self.graph.steps_of(identity.key);
            pipeline.discard(self.graph, self.pool, steps);
        }
    }

    /// Handles the end of a fence that was not done at once.
    pub fn on_fenced(&mut self) {
        assert!(std::mem::take(&mut self.team.pipeline.awaits_fence), "a team is fenced once");
        self.clean_up();
    }

    /// Handles the failure of the direct path to `node`, whose transfers will never end by themselves.
    pub fn on_direct_path_broken(&mut self, node: Node) {
        let Team { identity, operations, timers, .. } = self.team;
        let copying_rank = |id| match self.graph[id] {
            Step { kind: StepKind::Store { local, .. }, state: StepState::Working, .. }
                if node == identity.node =>
            {
                Some(operations.member(local).rank())
            }
            _ => None,
        };
        let fault = match self.graph.steps_of(identity.key).into_iter().find_map(copying_rank) {
            Some(Rank(rank)) => Fault::Memory { rank },
            None => {
                let layout = &identity.layout;
                Fault::AgentUnreachable {
                    agent: layout.agent_name(node),
                    ranks: layout.ranks_for_fault(node),
                }
            }
        };
        timers.defer_fault(self.now + BROKEN_PATH_GRACE, fault);
    }

    /// Handles a peer's report that the team has failed.
    pub(super) fn on_failure_report(&mut self, from: Node, fault: Fault, culprit: Option<(Node, Loss)>) {
        let Team { identity, phase, peers, .. } = self.team;
        // Only the first report's culprit is believed. Otherwise a node that returns from a partition could
        // have the nodes that gave it up fenced in turn.
        let is_other_node = |node: Node| node != identity.node && node.0 < identity.layout.node_count();
        let culprit = culprit.filter(|&(node, _)| !phase.has_failed() && is_other_node(node));
        if let Some((node, loss)) = culprit {
            peers.fence(node, loss);
        }
        peers.contact(from).on_failure_report();
        self.fail_after_peer_stopped(fault, culprit);
        self.send_fault(from);
    }

    /// Fails the team if it has not failed yet, and frees what waited for a peer that has now stopped
    /// putting.
    fn fail_after_peer_stopped(&mut self, fault: Fault, culprit: Option<(Node, Loss)>) {
        self.fail_with_culprit(fault, culprit);
        self.cancel_transfers(None);
        self.clean_up();
    }

    /// Handles a `FrameKind::LeaveNotice`: the peer has left the team, or never knew it.
    #[cold]
    pub(super) fn on_peer_left(&mut self, from: Node, tag: u64, payload: &[u8]) {
        let Team { identity, phase, operations, peers, .. } = self.team;
        let tombstone: Option<Tombstone> = postcard::from_bytes(payload).ok();
        let is_dead = tombstone.as_ref().is_some_and(|tombstone| tombstone.shrunk_team.is_none());
        let was_gone = peers.contact(from).on_gone(if is_dead { Loss::Dead } else { Loss::Unreachable });
        let never_joined = !was_gone && tag != LEAVING_TAG;
        let all_are_closing = operations.members().iter().all(|member| member.state() == RankState::Closing);
        let Rank(rank) = identity.layout.node_ranks(from)[0];
        if let Some(Tombstone { fault, shrunk_team }) = tombstone {
            self.fail_after_peer_stopped(fault.unwrap_or(Fault::RankDied { rank }), None);
            shrunk_team.into_iter().for_each(|id| self.on_shrink_decided(id));
        } else if never_joined || phase.has_failed() || !all_are_closing {
            // A close ends on a node only after every rank has posted it, so this peer has not left by a
            // normal close.
            let operation = operations.oldest();
            self.fail_after_peer_stopped(Fault::RankLeft { rank, operation }, None);
        } else {
            self.limit_abandoned_close();
        }
    }

    /// Handles the exit of a local rank whose close is under way.
    pub fn on_close_abandoned(&mut self, local: LocalRank) {
        self.team.operations.set_exited(local);
        self.limit_abandoned_close();
    }

    /// Keeps a close that has no timeout, and that no local rank waits for, from holding the team for good.
    fn limit_abandoned_close(&mut self) {
        let Team { identity, operations, peers, timers, .. } = self.team;
        let all_have_exited = operations.members().iter().all(|member| member.has_exited());
        if let Some(gone) = peers.first_gone().filter(|_| all_have_exited) {
            let Rank(rank) = identity.layout.node_ranks(gone)[0];
            timers.defer_fault(
                self.now + CLOSE_GRACE,
                Fault::RankLeft { rank, operation: operations.oldest() },
            );
        }
    }

    /// Handles the end of the connection to `node`, which has also ended every transfer with that node.
    pub fn on_peer_lost(&mut self, node: Node, loss: Loss) {
        // An agent that has left a paused team may come back, so a shrink must not count it as dead.
        let loss = if self.team.handover.is_paused() { Loss::Unreachable } else { loss };
        let peer = self.team.peers.contact(node);
        let was_gone = peer.on_gone(loss);
        peer.on_connection_lost();
        if was_gone && !self.team.pipeline.has_open_transfers() {
            return;
        }
        let layout = &self.team.identity.layout;
        let (agent, ranks) = (layout.agent_name(node), layout.ranks_for_fault(node));
        let fault = match loss {
            Loss::Dead => Fault::AgentDied { agent, ranks },
            Loss::Unreachable => Fault::AgentUnreachable { agent, ranks },
        };
        self.cancel_transfers(Some(node));
        self.fail_after_peer_stopped(fault, Some((node, loss)));
        // If the team had failed before, the lost node may not have passed the fault on.
        self.spread_fault();
    }

    /// Handles the death of a local rank's process.
    pub fn on_rank_died(&mut self, local: LocalRank) {
        self.cancel_shrink_call(local);
        let Team { phase, operations, timers, .. } = self.team;
        let member = operations.member(local);
        let (Rank(rank), open_requests) = (member.rank(), member.open_requests());
        match member.state() {
            RankState::Joined => operations.set_state(local, RankState::Dead),
            // A close can go on without its rank, but the collectives before it cannot.
            RankState::Closing if open_requests > 1 => {}
            _ => return,
        }
        let is_awaited = operations.posted_by(local) < operations.end();
        if open_requests > 0 || is_awaited || phase.is_quiescing() {
            self.fail(Fault::RankDied { rank });
        } else {
            timers.defer_fault(self.now + EXIT_GRACE, Fault::RankDied { rank });
        }
    }

    /// Tells the peers and the driver that this team, which is over, is gone. Returns its tombstone if it has
    /// failed.
    pub fn leave(&mut self) -> Option<Tombstone> {
        let shrunk_team = self.team.shrunk_id();
        let Team { identity, phase, peers, pipeline, .. } = self.team;
        // Steps are left only if a faulty peer has announced a broadcast after the close.
        let steps = self.graph.steps_of(identity.key);
        pipeline.discard(self.graph, self.pool, steps);
        peers.channels().for_each(|channel| channel.clear(self.pool));
        let tombstone = phase.fault().map(|fault| Tombstone { fault: Some(fault.clone()), shrunk_team });
        let payload = tombstone.as_ref().map(Tombstone::encode).unwrap_or_default();
        // A team that has failed has contacted its neighbours already, unless they are lost.
        if tombstone.is_none() {
            for node in identity.neighbours() {
                peers.contact(node);
            }
        }
        for node in self.reachable_peers() {
            self.send_message(
                node,
                FrameKind::LeaveNotice,
                Header { tag: LEAVING_TAG, ..Header::default() },
                &payload,
            );
        }
        self.effects.removed(self.team.identity.key);
        tombstone
    }
}
