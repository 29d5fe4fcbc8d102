//! Feeds the [handover](crate::control::handover) with events, and carries out the actions that it returns.

use outboard_proto::{Fault, FrameKind, HANDOVER_TAG, Header};

use super::TeamContext;
use crate::control::SignatureLog;
use crate::control::handover::{Bookmark, HandoverAction, HandoverMessage, NodeProgress};
use crate::control::quiesce::Quiesce;
use crate::ids::{LocalRank, Node};
use crate::recorder::RankState;
use crate::team::Team;
use crate::{CHECKS_ENABLED, Effects};

impl<E: Effects> TeamContext<'_, E> {
    /// Makes a team that has just been added the successor of the one that paused at `bookmark`.
    pub fn restore(&mut self, bookmark: Bookmark) {
        self.team.operations.skip_to(bookmark.cut);
        self.team.scheduler.skip_to(bookmark.cut);
        self.team.handover.restore(bookmark, self.now);
        self.reset_shared_state();
    }

    #[cold]
    pub fn on_handover_message(&mut self, from: Node, payload: &[u8]) {
        if self.team.phase.has_failed() {
            // The sender may be a successor, whose predecessor was gone when the fault was spread.
            self.send_fault(from);
        } else if let Ok(message) = postcard::from_bytes(payload) {
            let actions = self.team.handover.on_message(from, message);
            self.apply_handover_actions(actions);
        }
    }

    /// The handover's part of a turn. Returns whether there is more to do without a new event.
    pub(super) fn advance_handover(&mut self) -> bool {
        let Team { phase, operations, scheduler, pipeline, peers, signature_log, handover, .. } = self.team;
        if phase.has_failed() || !handover.is_active() {
            return false;
        }
        let (counts, limit) = (operations.counts(), handover.limit());
        let checked = if CHECKS_ENABLED { signature_log.front() } else { u64::MAX };
        let progress = NodeProgress {
            has_formed: operations.members().iter().all(|member| member.state() != RankState::Absent),
            least_posted: counts.least_posted,
            started: counts
                .most_completed
                .max(scheduler.operation() + u64::from(scheduler.is_mid_operation())),
            finished: if pipeline.is_idle() { operations.oldest().min(checked) } else { 0 },
            is_quiescing: phase.is_quiescing(),
        };
        let actions = handover.advance(progress, peers.reachable(), self.now);
        self.apply_handover_actions(actions);
        self.team.timers.wake_at(self.team.handover.deadline());
        self.take_up_deferred_quiesces() | (self.team.handover.limit() != limit)
    }

    /// Makes the calls of quiesce that a handover has put off, once it allows them.
    fn take_up_deferred_quiesces(&mut self) -> bool {
        if self.team.defers_quiesce() || self.team.deferred_quiesces.is_empty() {
            return false;
        }
        for (local, request, timeout_ms) in std::mem::take(&mut self.team.deferred_quiesces) {
            self.on_quiesce_call(local, false, request, timeout_ms);
        }
        true
    }

    fn apply_handover_actions(&mut self, actions: Vec<HandoverAction>) {
        for action in actions {
            match action {
                _ if self.team.phase.has_failed() => {}
                HandoverAction::Send { to, message, is_monitored } => {
                    self.send_handover_message(to, message, is_monitored)
                }
                HandoverAction::Pause => {
                    self.reset_shared_state();
                    self.effects.forget_connections(self.team.identity.key);
                }
                HandoverAction::Resume { silent_at } => {
                    self.team.operations.extend_deadlines(silent_at, self.now);
                    self.team.timers.send_signatures_by(self.now);
                }
                HandoverAction::GiveUp(node) => {
                    self.fail(Fault::HandoverFailed { agent: self.team.identity.layout.agent_name(node) })
                }
            }
        }
    }

    /// The message is sent as a heartbeat, which an agent of the first release ignores. It carries no credits.
    fn send_handover_message(&mut self, to: Node, message: HandoverMessage, is_monitored: bool) {
        let (identity, payload) =
            (&self.team.identity, postcard::to_stdvec(&message).expect("a vector can grow"));
        let header = Header {
            kind: FrameKind::Heartbeat as u8,
            tag: HANDOVER_TAG,
            team: identity.team_id(),
            from: identity.node.0,
            extent: to.0.into(),
            bytes: payload.len() as u32,
            ..Header::default()
        };
        match is_monitored {
            true => self.effects.send(identity.peer(to), &header, &payload),
            false => self.effects.send_unmonitored(identity.peer(to), &header, &payload),
        }
    }

    /// Puts all that this node has in common with the others into the state in which a successor starts. The posts after
    /// the cut are kept.
    fn reset_shared_state(&mut self) {
        let Team { identity, phase, operations, peers, signature_log, quiesce, .. } = self.team;
        peers.channels().for_each(|channel| channel.clear(self.pool));
        operations.restart_digests(identity.team_id());
        *signature_log = SignatureLog::new(identity.neighbours(), operations.oldest());
        for number in (operations.oldest()..operations.end()).filter(|_| CHECKS_ENABLED) {
            let operation = operations.get(number);
            let verdict = signature_log.on_local(operation.wire_signature, operation.first_rank);
            debug_assert!(verdict.is_ok(), "an empty log has nothing to differ from");
        }
        // Only a faulty peer can have begun a quiesce by now.
        if !phase.is_quiescing() {
            *quiesce = Quiesce::new(identity.node, identity.layout.node_count(), operations.members().len());
            let members = LocalRank::counting().zip(operations.members());
            let closing = members.filter(|(_, member)| member.state() == RankState::Closing);
            closing.for_each(|(local, _)| quiesce.on_close(local));
        }
    }
}
