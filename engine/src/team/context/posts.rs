//! Takes the ranks' posts, decides when an operation may start, and completes its requests.

use outboard_proto::{Collective, Extent, Fault, Misuse, Signature};

use super::TeamContext;
use crate::close::closing_signature;
use crate::control::SignatureError;
use crate::ids::{LocalRank, Node, Rank, RequestId};
use crate::node_stage::{partial_length, sends_only};
use crate::operations::OpenOperation;
use crate::recorder::RankState;
use crate::time::{MILLISECOND, Nanos};
use crate::{Access, Buffer, CHECKS_ENABLED, Effects, Post, Side, schedule};

/// How long a broadcast waits for this node's ranks before it is forwarded without them. Forwarding keeps the
/// data in the pool, so ranks that are only a little apart are better served by waiting.
const LATE_RANK_GRACE: Nanos = MILLISECOND;
/// The most broadcasts that are forwarded ahead of a late rank. The pool stops others much sooner, but an
/// empty broadcast takes no slot.
const MAX_FORWARDED: u64 = 1024;
/// How long signatures collect in the log before they are sent as one batch.
const SIGNATURE_DELAY: Nanos = MILLISECOND;

fn validate(post: &Post, Rank(rank): Rank, ranks: u32) -> Result<(), Misuse> {
    let signature = &post.signature;
    schedule::validate(signature, ranks)?;
    let [input, output, table] = post.buffers.map(|buffer| buffer.bytes);
    // The input that a node stage gives the agent holds partial results.
    let is_combined = post.has_node_stage
        && signature.collective.reduces()
        && post.buffers[Side::Input as usize].access != Access::OnHost;
    let in_form =
        |(input, output)| (if is_combined { partial_length(signature, input) } else { input }, output);
    match signature.lengths(rank, ranks).map(in_form) {
        Some((needs, _)) if input != needs => Err(Misuse::InputLength { has: input, needs }),
        Some((_, needs)) if output != needs => Err(Misuse::OutputLength { has: output, needs }),
        Some(_) if *signature == closing_signature() => Err(Misuse::Malformed),
        Some(_) => Ok(()),
        None => {
            let needs = signature.table_entries(rank, ranks);
            let has = table / size_of::<Extent>() as u64;
            if has == needs { Ok(()) } else { Err(Misuse::TableLength { has, needs }) }
        }
    }
}

/// The fault for two ranks that have posted different signatures as `operation`.
#[cold]
fn mismatch(operation: u64, a: (Rank, Signature), b: (Rank, Signature)) -> Fault {
    let [a, b] = if a.0 <= b.0 { [a, b] } else { [b, a] };
    let (field, values) = a.1.difference(&b.1).expect("the signatures differ");
    match [a, b].into_iter().find(|(_, signature)| *signature == closing_signature()) {
        Some((Rank(rank), _)) => Fault::RankLeft { rank, operation },
        None => Fault::Mismatch { operation, field, ranks: [a, b].map(|(Rank(rank), _)| rank), values },
    }
}

impl<E: Effects> TeamContext<'_, E> {
    #[inline]
    pub fn on_post(&mut self, local: LocalRank, post: &Post) {
        let member = self.team.operations.member(local);
        let verdict = match member.state() {
            RankState::Joined => validate(post, member.rank(), self.team.identity.layout.ranks()),
            _ => Err(Misuse::UnknownTeam),
        };
        // An invalid post fails the whole team. The rank counts it as an operation, so its later posts would
        // otherwise be matched with the wrong posts of the other ranks.
        if let Err(misuse) = verdict {
            self.fail(Fault::Misuse { rank: member.rank().0, misuse });
        }
        self.add_post(local, post);
    }

    pub fn on_close(&mut self, local: LocalRank, request: RequestId, timeout_ms: u32) {
        self.cancel_shrink_call(local);
        // A rank that has not joined has no process whose death would be noticed, so the close might never
        // end.
        let has_formed =
            self.team.operations.members().iter().all(|member| member.state() != RankState::Absent);
        let awaits_quiesce = self.team.quiesce.has_open_call(local)
            || self.team.deferred_quiesces.iter().any(|&(caller, ..)| caller == local);
        if !has_formed || awaits_quiesce {
            self.abort(self.team.operations.member(local).rank());
        }
        self.team.quiesce.on_close(local);
        let state = if self.team.phase.has_failed() { RankState::Left } else { RankState::Closing };
        self.team.operations.set_state(local, state);
        let signature = closing_signature();
        self.add_post(
            local,
            &Post {
                request,
                signature,
                timeout_ms,
                buffers: Default::default(),
                in_place: false,
                has_node_stage: false,
            },
        );
    }

    #[inline]
    fn add_post(&mut self, local: LocalRank, post: &Post) {
        if let Some(fault) = self.team.phase.fault() {
            return self.effects.complete(post.request, Err(fault));
        }
        let operations = &mut self.team.operations;
        let (rank, number) = (operations.member(local).rank(), operations.posted_by(local));
        operations.add_part(local, post);
        if number == operations.end() {
            self.open_operation(post.signature, rank);
            if self.team.phase.has_failed() {
                return;
            }
        }
        let team = &mut *self.team;
        let operation = team.operations.get(number);
        if CHECKS_ENABLED && operation.signature != post.signature {
            let fault = mismatch(number, (operation.first_rank, operation.signature), (rank, post.signature));
            return self.fail(fault);
        }
        if operation.has_node_stage == Some(!post.has_node_stage) {
            return self.fail(Fault::Misuse { rank: rank.0, misuse: Misuse::Malformed });
        }
        if let Some(deadline) = team.operations.accept_post(number, rank, post, self.now) {
            team.timers.wake_at(deadline);
        }
        if post.has_node_stage {
            self.add_node_stage_post(number, local, post);
        }
        let team = &mut *self.team;
        // A broadcast may have started without this rank.
        if number < team.scheduler.operation() || team.scheduler.is_mid_operation() {
            team.operations.steps_unparked(number, team.pipeline.unpark(self.graph, local, number));
            if !team.phase.is_held() {
                self.complete_if_done(number);
            }
        }
    }

    /// Notes a post with a node stage. If its rank only sends, and only to its own node, the request completes at once, so
    /// that the rank need not wait for late ranks.
    fn add_node_stage_post(&mut self, number: u64, local: LocalRank, post: &Post) {
        let team = &mut *self.team;
        let is_root_here = team.identity.layout.node_of(Rank(post.signature.root)) == team.identity.node;
        team.operations.accept_node_stage(number, local, post, is_root_here);
        let is_unused = |buffer: &Buffer| buffer.bytes == 0 || buffer.access == Access::OnHost;
        if sends_only(&post.signature, team.operations.member(local).rank())
            && post.buffers.iter().all(is_unused)
            && !team.phase.is_quiescing()
            && !team.handover.is_limiting()
            && let Some(request) = team.operations.take_request(number, local)
        {
            self.effects.complete(request, Ok(()));
        }
    }

    /// Opens the next operation, which `rank` has posted here or on another node.
    #[inline]
    fn open_operation(&mut self, signature: Signature, rank: Rank) {
        let team = &mut *self.team;
        let wire_signature =
            team.operations.open(signature, rank, team.identity.fabric_takes_any_memory, self.now);
        if CHECKS_ENABLED {
            let verdict = team.signature_log.on_local(wire_signature, rank);
            self.after_signatures(verdict, self.team.identity.node);
        }
    }

    /// Acts on what the signature log has made of signatures from `source`.
    #[inline]
    pub(super) fn after_signatures(&mut self, verdict: Result<(), SignatureError>, source: Node) {
        match verdict {
            Ok(()) => {
                let Some(is_urgent) = self.team.signature_log.urgency() else { return };
                self.team.timers.send_signatures_by(self.now + if is_urgent { 0 } else { SIGNATURE_DELAY });
            }
            Err(SignatureError::Mismatch { operation, known, new }) => {
                match (known.signature.decode(), new.signature.decode()) {
                    (Some(a), Some(b)) => self.fail(mismatch(operation, (known.rank, a), (new.rank, b))),
                    _ => self.fail_on_protocol(source),
                }
            }
            Err(SignatureError::Protocol) => self.fail_on_protocol(source),
        }
    }

    /// Whether the scheduler's next operation may have its first round now.
    ///
    /// An operation starts when all local ranks have posted it. The exception is a broadcast, which other
    /// nodes may be waiting to get through this one.
    #[inline]
    pub(super) fn may_start_operation(&mut self) -> bool {
        let number = self.team.scheduler.operation();
        if number >= self.team.handover.limit()
            || (CHECKS_ENABLED && !self.team.signature_log.has_room_for(number))
            || (number == self.team.operations.end() && !self.open_remote_bcast())
        {
            return false;
        }
        let (operations, layout) = (&self.team.operations, &self.team.identity.layout);
        let &OpenOperation { signature, missing_posts, opened_at, .. } = operations.get(number);
        if missing_posts == 0 {
            // A close starts only after all earlier operations have retired here. So when it has finished on
            // any node, all earlier operations have finished on every node.
            return number == operations.oldest() || signature != closing_signature();
        }
        if signature.collective != Collective::Bcast
            || layout.node_count() == 1
            || number - operations.oldest() >= MAX_FORWARDED
        {
            return false;
        }
        let root = Rank(signature.root);
        if layout.node_of(root) == self.team.identity.node
            && operations.posted_by(layout.local_rank(root)) <= number
        {
            return false;
        }
        let due = opened_at + LATE_RANK_GRACE;
        if self.now < due {
            self.team.timers.wake_at(due);
        }
        self.now >= due
    }

    /// Opens the next operation before any local rank has posted it, if the signature log shows it to be a
    /// broadcast.
    fn open_remote_bcast(&mut self) -> bool {
        let ranks = self.team.identity.layout.ranks();
        let remote = self.team.signature_log.next_posted_remotely();
        let remote = remote.and_then(|run| Some((run.signature.decode()?, run.rank)));
        let is_valid_bcast = |(signature, _): &(Signature, Rank)| {
            signature.collective == Collective::Bcast && schedule::validate(signature, ranks).is_ok()
        };
        let Some((signature, rank)) = remote.filter(is_valid_bcast) else { return false };
        self.open_operation(signature, rank);
        true
    }

    /// Completes the posted requests of an operation that has nothing left to do for them, and retires what
    /// it can.
    #[inline]
    pub(super) fn complete_if_done(&mut self, number: u64) {
        let team = &mut *self.team;
        let complete = |request| self.effects.complete(request, Ok(()));
        team.operations.complete_if_done(number, complete, |number, operation| {
            if let Some(recorder) = self.recorder {
                team.telemetry.record(recorder, &team.identity.layout, number, operation, self.now);
            }
        });
    }
}
