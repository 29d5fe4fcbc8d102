//! Feeds the state machines of [`control`](crate::control) with events, and carries out the actions that they
//! return.

use outboard_proto::{Fault, FrameKind, Header, MESSAGE_BYTES};
use zerocopy::IntoBytes;

use super::TeamContext;
use crate::control::late_ranks::{LateRankAction, Overdue};
use crate::control::quiesce::{LocalProgress, QuiesceAction, QuiesceMessage};
use crate::control::shrink::{Loss, LossOf, Shrink, ShrinkAction, ShrinkMessage};
use crate::control::{ControlMessage, FRAGMENT_TAG, MESSAGE_TAG, SIGNATURES_TAG};
use crate::ids::{LocalRank, Node, Rank, RequestId};
use crate::recorder::RankState;
use crate::team::{Team, TeamIdentity};
use crate::{CallResult, Effects, Nanos};

impl<E: Effects> TeamContext<'_, E> {
    // Control messages and the signature log.

    /// Sends a control message, in several fragments if it is long.
    pub(super) fn send_control(&mut self, to: Node, message: &ControlMessage) {
        let encoded = postcard::to_stdvec(message).expect("a vector can grow");
        let mut fragments = encoded.chunks(MESSAGE_BYTES).peekable();
        while let Some(fragment) = fragments.next() {
            let tag = if fragments.peek().is_some() { FRAGMENT_TAG } else { MESSAGE_TAG };
            self.send_message(to, FrameKind::Control, Header { tag, ..Header::default() }, fragment);
        }
    }

    #[inline]
    pub(super) fn on_control(&mut self, from: Node, header: &Header, payload: &[u8]) {
        let peer = self.team.peers.contact(from);
        if header.tag != SIGNATURES_TAG {
            if let Some(encoded) = peer.reassemble(payload, header.tag == MESSAGE_TAG) {
                self.on_control_message(from, &encoded);
            }
        } else if !self.team.phase.has_failed() {
            let verdict = self.team.signature_log.on_batch(from, header.seq, payload);
            self.after_signatures(verdict, from);
        }
    }

    #[cold]
    fn on_control_message(&mut self, from: Node, encoded: &[u8]) {
        use ControlMessage::*;
        match (postcard::from_bytes(encoded), self.team.phase.has_failed()) {
            (Ok(Failed(fault, culprit)), _) => self.on_failure_report(from, fault, culprit),
            (Ok(Shrink(message)), true) => {
                self.drive_shrink(|shrink, loss_of, now| shrink.on_message(from, message, loss_of, now))
            }
            // A node sends the team's fault ahead of its first message of a shrink.
            (Ok(Shrink(_)), false) | (Err(_), _) => {
                self.team.peers.fence(from, Loss::Unreachable);
                self.fail_on_protocol(from);
            }
            (Ok(_), true) => {}
            (Ok(LateRankQuery(overdue, timeout_ms)), false) => {
                self.on_overdue(Some(from), overdue, timeout_ms)
            }
            (Ok(LateRankReport(overdue, late)), false) => {
                let actions = self.team.late_rank_query.on_report(from, overdue, late, self.now);
                self.apply_late_rank_actions(actions);
            }
            (Ok(QuiesceAnnounce(stage)), false) => {
                self.on_quiesce_message(from, QuiesceMessage::Announce(stage))
            }
            (Ok(QuiesceStageDone(stage, counts)), false) => {
                self.on_quiesce_message(from, QuiesceMessage::StageDone(stage, counts))
            }
            (Ok(Flush), false) => self.on_quiesce_message(from, QuiesceMessage::Flush),
            (Ok(FlushAck), false) => self.on_quiesce_message(from, QuiesceMessage::FlushAck),
        }
    }

    pub(super) fn send_due_signatures(&mut self) {
        if self.team.timers.take_due_signatures(self.now) && !self.team.handover.is_silent() {
            while let Some((to, batch)) = self.team.signature_log.next_batch() {
                let header = Header { tag: SIGNATURES_TAG, seq: batch.front, ..Header::default() };
                self.send_message(to, FrameKind::Control, header, batch.runs.as_bytes());
            }
        }
    }

    // Deadlines and the late-rank query.

    /// Acts on the first deadline that it finds to have passed. If none has, asks to be woken for the
    /// earliest.
    pub(super) fn check_deadlines(&mut self) {
        let team = &mut *self.team;
        if let Some(fault) = team.timers.take_due_fault(self.now) {
            return self.fail(fault);
        }
        if team.late_rank_query.is_open() {
            let actions = team.late_rank_query.on_timer(self.now);
            return self.apply_late_rank_actions(actions);
        }
        // The time for which an operation is held does not count against its timeout.
        if !team.phase.is_held()
            && !team.handover.is_silent()
            && let Some((number, timeout_ms)) =
                team.operations.find_overdue(self.now, |due| team.timers.wake_at(due))
        {
            return self.on_overdue(None, Overdue::Operation(number), timeout_ms);
        }
        match team.quiesce.deadline() {
            Some((due, call, timeout_ms)) if due <= self.now => {
                self.on_overdue(None, Overdue::QuiesceCall(call), timeout_ms)
            }
            Some((due, ..)) => team.timers.wake_at(due),
            None => {}
        }
    }

    #[cold]
    fn on_overdue(&mut self, from: Option<Node>, overdue: Overdue, timeout_ms: u32) {
        let Team { operations, quiesce, late_rank_query, .. } = self.team;
        let late_here = operations.late_ranks(|local| match overdue {
            Overdue::Operation(number) => operations.posted_by(local) <= number,
            Overdue::QuiesceCall(call) => quiesce.calls(local) <= call,
        });
        let actions = late_rank_query.on_overdue(from, overdue, timeout_ms, late_here, self.now);
        self.apply_late_rank_actions(actions);
    }

    fn apply_late_rank_actions(&mut self, actions: Vec<LateRankAction>) {
        for action in actions {
            match action {
                LateRankAction::Send(to, message) => self.send_control(to, &message.into()),
                LateRankAction::Fail(fault) => self.fail(fault),
            }
        }
        self.team.timers.wake_at(self.team.late_rank_query.deadline());
    }

    // Quiesce and resume.

    /// Takes a rank's call of quiesce, or else of resume.
    pub fn on_quiesce_call(&mut self, local: LocalRank, resumes: bool, request: RequestId, timeout_ms: u32) {
        let team = &mut *self.team;
        if let Some(fault) = team.phase.fault() {
            return self.effects.complete(request, Err(fault));
        } else if !resumes && team.defers_quiesce() {
            return team.deferred_quiesces.push((local, request, timeout_ms));
        }
        match team.quiesce.on_call(local, resumes, request, timeout_ms, self.now) {
            Ok(actions) => {
                team.quiesce.deadline().inspect(|&(due, ..)| team.timers.wake_at(due));
                self.apply_quiesce_actions(actions);
            }
            Err(misuse) => {
                let Rank(rank) = team.operations.member(local).rank();
                self.effects.complete(request, Err(&Fault::Misuse { rank, misuse }));
            }
        }
    }

    fn on_quiesce_message(&mut self, from: Node, message: QuiesceMessage) {
        let actions = self.team.quiesce.on_message(from, message);
        self.apply_quiesce_actions(actions);
    }

    /// The turn of a team that is draining or held. Returns whether there is more to do without a new event.
    pub(super) fn advance_quiesce(&mut self) -> bool {
        let has_more_steps = !self.team.phase.is_held() && self.run_steps();
        let Team { phase, operations, pipeline, peers, quiesce, .. } = self.team;
        if phase.has_failed() {
            return false;
        }
        let progress = LocalProgress {
            counts: operations.counts(),
            retired: operations.oldest(),
            has_open_puts: pipeline.has_open_puts(),
            has_open_work: pipeline.has_open_work(),
        };
        let actions = quiesce.advance(progress, peers.reachable(), self.now);
        let is_released = actions.iter().any(|action| matches!(action, QuiesceAction::Release { .. }));
        self.apply_quiesce_actions(actions);
        has_more_steps || is_released
    }

    fn apply_quiesce_actions(&mut self, actions: Vec<QuiesceAction>) {
        for action in actions {
            match action {
                QuiesceAction::CompleteQuiesce { request, report } => {
                    self.effects.complete_call(request, CallResult::Quiesced(report))
                }
                QuiesceAction::CompleteResume { request } => self.effects.complete(request, Ok(())),
                // An earlier action has failed the team.
                _ if self.team.phase.has_failed() => {}
                QuiesceAction::Send(to, message) => self.send_control(to, &message.into()),
                QuiesceAction::Begin => self.team.phase.begin_quiesce(),
                QuiesceAction::Hold => self.team.phase.hold(),
                QuiesceAction::Release { held_at } => self.release(held_at),
                QuiesceAction::FailOnClose(local) => {
                    let operations = &self.team.operations;
                    let (Rank(rank), operation) =
                        (operations.member(local).rank(), operations.posted_by(local) - 1);
                    self.fail(Fault::RankLeft { rank, operation });
                }
                QuiesceAction::FailOnProtocol(node) => self.fail_on_protocol(node),
            }
        }
    }

    /// Ends the hold of a quiesce, and catches up on what was put off meanwhile.
    fn release(&mut self, held_at: Nanos) {
        let team = &mut *self.team;
        team.phase.release();
        team.operations.extend_deadlines(held_at, self.now);
        team.timers.wake_at(self.now);
        for number in team.operations.oldest()..team.scheduler.operation() {
            // Completing one operation may retire later ones too.
            if number >= self.team.operations.oldest() {
                self.complete_if_done(number);
            }
        }
        self.resume_transfers();
    }

    // Shrink.

    /// Takes a rank's call of shrink, which fails the team if nothing else has.
    pub fn on_shrink_call(&mut self, local: LocalRank, request: RequestId, timeout_ms: u32) {
        self.abort(self.team.operations.member(local).rank());
        self.drive_shrink(|shrink, _, now| shrink.on_call(local, request, timeout_ms, now));
    }

    /// Ends the call of shrink, if there is one, of a rank that has died or is closing the team.
    pub(super) fn cancel_shrink_call(&mut self, local: LocalRank) {
        if self.team.phase.shrink().is_some() {
            self.drive_shrink(|shrink, _, _| shrink.on_rank_gone(local));
        }
    }

    /// Takes the news that the shrunk team has this id.
    pub fn on_shrink_decided(&mut self, id: u64) {
        self.drive_shrink(|shrink, _, _| shrink.on_decided(id));
    }

    /// The turn of a team that is shrinking. Returns whether there is more to do without a new event.
    pub(super) fn advance_shrink(&mut self) -> bool {
        self.drive_shrink(|shrink, _, now| shrink.on_timer(now));
        let shrink = self.team.phase.shrink().expect("the team is shrinking");
        self.team.timers.wake_at(shrink.next_timer());
        let all_have_called = LocalRank::counting()
            .zip(self.team.operations.members())
            .all(|(local, member)| shrink.has_called(local) || member.state() != RankState::Joined);
        let is_ready = all_have_called && self.team.pipeline.is_idle();
        self.drive_shrink(|shrink, loss_of, now| shrink.advance(is_ready, loss_of, now))
    }

    /// Gives the shrink of a failed team an event, and carries out its actions. The first event starts the
    /// shrink.
    fn drive_shrink<T>(&mut self, event: impl FnOnce(&mut Shrink, LossOf<'_>, Nanos) -> T) -> T {
        let Team { identity: TeamIdentity { layout, node, .. }, phase, peers, .. } = self.team;
        let shrink = phase.begin_shrink(|| Shrink::new(layout.clone(), *node));
        let result = event(shrink, &|node| peers.loss_of(node), self.now);
        for action in shrink.take_actions() {
            match action {
                ShrinkAction::Send(to, message) => self.send_shrink_message(to, message),
                ShrinkAction::SendToPeers(message) => self
                    .reachable_peers()
                    .into_iter()
                    .for_each(|to| self.send_shrink_message(to, message.clone())),
                ShrinkAction::Fence(node) => self.team.peers.fence(node, Loss::Unreachable),
                ShrinkAction::FailCall(request, fault) => self.effects.complete(request, Err(&fault)),
            }
        }
        result
    }

    fn send_shrink_message(&mut self, to: Node, message: ShrinkMessage) {
        self.send_fault(to);
        self.send_control(to, &ControlMessage::Shrink(message));
    }
}
