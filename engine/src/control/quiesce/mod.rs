//! Quiesce and resume: brings a team to a point where nothing moves, and later lets it go on.
//!
//! One quiesce with its resume has four stages. Each stage ends with a [`TreeReduce`] over all nodes, which
//! serves as a barrier and carries the [`OperationCounts`].
//!
//! 1. *Agree*. A node contributes once all its ranks have called quiesce. The least number of operations that
//!    any rank has posted is then known everywhere, and those operations can finish without another post.
//! 2. *Drain*. A node finishes those operations. From then on it is *held*: it starts no step and sends no
//!    data. When its puts have finished it sends `Flush` to each peer, and it contributes once all have
//!    acknowledged that.
//! 3. *Count*. No data is in flight anywhere, so the counts of completed operations are final. The ranks'
//!    calls of quiesce return them.
//! 4. *Resume*. A node contributes once all its ranks have called resume. Every node stays held until the
//!    last has.
//!
//! Stages are numbered over the whole life of the team, so the second quiesce has stages 4 to 7.

use outboard_proto::{Misuse, QuiesceReport};
use serde::{Deserialize, Serialize};

use super::tree;
use super::tree_reduce::{Merge, TreeReduce};
use crate::ids::{LocalRank, Node, RequestId};
use crate::time::{Nanos, after_ms};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Agree,
    Drain,
    Count,
    Resume,
}

const STAGES: [Stage; 4] = [Stage::Agree, Stage::Drain, Stage::Count, Stage::Resume];

/// How many operations some ranks have posted and completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OperationCounts {
    pub least_posted: u64,
    pub most_posted: u64,
    pub most_completed: u64,
}

impl OperationCounts {
    /// The counts of the ranks of `self` and `other` together.
    pub fn combined(self, other: Self) -> Self {
        Self {
            least_posted: self.least_posted.min(other.least_posted),
            most_posted: self.most_posted.max(other.most_posted),
            most_completed: self.most_completed.max(other.most_completed),
        }
    }
}

impl Merge for OperationCounts {
    fn merge(&mut self, other: &Self) {
        *self = self.combined(*other);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QuiesceMessage {
    /// Some rank has called the quiesce that starts with this stage. The message is flooded over the tree, so
    /// that a node whose ranks have closed the team instead can fail it.
    Announce(u64),
    /// Every node on the sender's side of the control tree has finished this stage.
    StageDone(u64, OperationCounts),
    /// Asks for a `FlushAck`, which proves that the sender's earlier messages and finished puts have arrived.
    Flush,
    FlushAck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QuiesceAction {
    Send(Node, QuiesceMessage),
    /// A quiesce has been announced. Call [`Quiesce::advance`] after every event from now on.
    Begin,
    /// Start no more steps and send no more data.
    Hold,
    /// Complete this call of quiesce.
    CompleteQuiesce {
        request: RequestId,
        report: QuiesceReport,
    },
    /// Complete this call of resume.
    CompleteResume {
        request: RequestId,
    },
    /// Run steps again. The node has been held since `held_at`.
    Release {
        held_at: Nanos,
    },
    /// Fail the team, because this rank has closed it while other ranks quiesce it.
    FailOnClose(LocalRank),
    /// Fail the team, because this node has broken the protocol.
    FailOnProtocol(Node),
}

/// How far the collectives have come on this node.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LocalProgress {
    /// The counts of the local ranks.
    pub counts: OperationCounts,
    /// How many operations have finished altogether, for all local ranks.
    pub retired: u64,
    pub has_open_puts: bool,
    /// Whether a copy or a reduction is running.
    pub has_open_work: bool,
}

/// One local rank.
#[derive(Clone, Copy, Default)]
struct QuiesceCaller {
    /// How many calls of quiesce and of resume it has made. The two alternate.
    calls: u64,
    has_closed: bool,
    /// Its call that has not completed, with the time and the timeout of that call.
    request: Option<RequestId>,
    called_at: Nanos,
    timeout_ms: u32,
}

/// This node's progress through the drain stage.
enum DrainState {
    /// It is finishing the operations that all ranks have posted.
    Finishing,
    /// It is held, and waits for its puts to finish, because `Flush` could pass them.
    AwaitingPuts,
    /// It has sent `Flush`, and these peers have not acknowledged it.
    Flushing(Vec<Node>),
}

/// One node's part in the quiesces of a team. Each event returns the actions that follow from it.
pub(crate) struct Quiesce {
    node: Node,
    node_count: u32,
    /// By local rank.
    callers: Vec<QuiesceCaller>,
    /// The number of the present stage.
    stage: u64,
    /// Every quiesce that starts before this stage has been announced to the neighbours.
    announced: u64,
    /// For the present stage and for the next, which a neighbour may have reached already.
    reductions: [Option<TreeReduce<OperationCounts>>; 2],
    drain: DrainState,
    /// How many operations all ranks had posted when they agreed, and when that was.
    agreed_operations: u64,
    agreed_at: Nanos,
    held_at: Nanos,
}

impl Quiesce {
    pub fn new(node: Node, node_count: u32, local_count: usize) -> Self {
        Self {
            node,
            node_count,
            callers: vec![QuiesceCaller::default(); local_count],
            stage: 0,
            announced: 0,
            reductions: [None, None],
            drain: DrainState::Finishing,
            agreed_operations: 0,
            agreed_at: 0,
            held_at: 0,
        }
    }

    /// How many calls of quiesce and of resume a rank has made.
    pub fn calls(&self, local: LocalRank) -> u64 {
        self.callers[local.index()].calls
    }

    pub fn has_open_call(&self, local: LocalRank) -> bool {
        self.callers[local.index()].request.is_some()
    }

    /// The earliest deadline of an open call, with the number and the timeout of that call.
    pub fn deadline(&self) -> Option<(Nanos, u64, u32)> {
        let timed = self.callers.iter().filter(|caller| caller.request.is_some() && caller.timeout_ms != 0);
        timed.map(|c| (after_ms(c.called_at, c.timeout_ms), c.calls - 1, c.timeout_ms)).min()
    }

    /// Gives up the open calls, for a team that has failed.
    pub fn take_requests(&mut self) -> impl Iterator<Item = RequestId> {
        self.callers.iter_mut().filter_map(|caller| caller.request.take())
    }

    /// Takes a rank's call of quiesce, or else of resume. A call out of turn is refused, and changes nothing.
    pub fn on_call(
        &mut self,
        local: LocalRank,
        resumes: bool,
        request: RequestId,
        timeout_ms: u32,
        now: Nanos,
    ) -> Result<Vec<QuiesceAction>, Misuse> {
        let caller = &mut self.callers[local.index()];
        if caller.request.is_some() || caller.calls % 2 != u64::from(resumes) {
            return Err(Misuse::OutOfTurn);
        }
        *caller = QuiesceCaller {
            calls: caller.calls + 1,
            request: Some(request),
            called_at: now,
            timeout_ms,
            ..*caller
        };
        Ok(if resumes { Vec::new() } else { self.announce(self.stage) })
    }

    /// Notes that a rank has closed the team. Closing a quiesced team counts as resuming it.
    pub fn on_close(&mut self, local: LocalRank) {
        let caller = &mut self.callers[local.index()];
        (caller.calls, caller.has_closed) = (caller.calls.next_multiple_of(2), true);
    }

    pub fn on_message(&mut self, from: Node, message: QuiesceMessage) -> Vec<QuiesceAction> {
        match message {
            QuiesceMessage::Announce(stage) => return self.announce(stage),
            QuiesceMessage::StageDone(stage, counts) => match stage.checked_sub(self.stage) {
                Some(ahead @ (0 | 1)) => self.reduction(ahead as usize).on_value(from, counts),
                _ => return vec![QuiesceAction::FailOnProtocol(from)],
            },
            QuiesceMessage::Flush => return vec![QuiesceAction::Send(from, QuiesceMessage::FlushAck)],
            QuiesceMessage::FlushAck => {
                if let DrainState::Flushing(peers) = &mut self.drain {
                    peers.retain(|&peer| peer != from);
                }
            }
        }
        Vec::new()
    }

    /// Goes through as many stages as `progress` and the messages so far allow, but stops after a
    /// [`Release`](QuiesceAction::Release). `peers` are all the nodes to which this one may have sent data.
    pub fn advance(
        &mut self,
        progress: LocalProgress,
        mut peers: impl Iterator<Item = Node>,
        now: Nanos,
    ) -> Vec<QuiesceAction> {
        let mut actions = Vec::new();
        loop {
            if !self.reduction(0).has_contributed() && self.do_stage(progress, &mut peers, now, &mut actions)
            {
                self.reduction(0).contribute(progress.counts);
            }
            while let Some((node, counts)) = self.reduction(0).next_to_send() {
                actions.push(QuiesceAction::Send(node, QuiesceMessage::StageDone(self.stage, counts)));
            }
            let Some(total) = self.reduction(0).total() else { return actions };
            self.end_stage(total, now, &mut actions);
            if self.present_stage() == Stage::Agree {
                return actions;
            }
        }
    }

    fn present_stage(&self) -> Stage {
        STAGES[self.stage as usize % STAGES.len()]
    }

    fn reduction(&mut self, stages_ahead: usize) -> &mut TreeReduce<OperationCounts> {
        let neighbours = tree::neighbours(self.node, self.node_count);
        self.reductions[stages_ahead].get_or_insert_with(|| TreeReduce::new(neighbours))
    }

    /// Passes on the announcement of the quiesce that starts with `stage`, the first time that it is seen.
    fn announce(&mut self, stage: u64) -> Vec<QuiesceAction> {
        if !(self.announced..=self.stage + 1).contains(&stage) {
            return Vec::new();
        }
        self.announced = stage + 1;
        let send = |node| QuiesceAction::Send(node, QuiesceMessage::Announce(stage));
        tree::neighbours(self.node, self.node_count).map(send).chain([QuiesceAction::Begin]).collect()
    }

    /// Does this node's own part of the present stage, and says whether that part is finished.
    fn do_stage(
        &mut self,
        progress: LocalProgress,
        peers: impl Iterator<Item = Node>,
        now: Nanos,
        actions: &mut Vec<QuiesceAction>,
    ) -> bool {
        let earlier_calls = self.stage / STAGES.len() as u64 * 2;
        let all_have_made = |calls: u64| self.callers.iter().all(|caller| caller.calls >= calls);
        match self.present_stage() {
            Stage::Agree => {
                let will_not_call =
                    |caller: &QuiesceCaller| caller.has_closed && caller.calls <= earlier_calls;
                let closed =
                    LocalRank::counting().zip(&self.callers).find(|(_, caller)| will_not_call(caller));
                actions.extend(closed.map(|(local, _)| QuiesceAction::FailOnClose(local)));
                all_have_made(earlier_calls + 1)
            }
            Stage::Drain => {
                if matches!(self.drain, DrainState::Finishing) && progress.retired >= self.agreed_operations {
                    (self.drain, self.held_at) = (DrainState::AwaitingPuts, now);
                    actions.push(QuiesceAction::Hold);
                }
                if matches!(self.drain, DrainState::AwaitingPuts) && !progress.has_open_puts {
                    let peers: Vec<Node> = peers.collect();
                    actions
                        .extend(peers.iter().map(|&peer| QuiesceAction::Send(peer, QuiesceMessage::Flush)));
                    self.drain = DrainState::Flushing(peers);
                }
                matches!(&self.drain, DrainState::Flushing(peers) if peers.is_empty())
                    && !progress.has_open_work
            }
            Stage::Count => true,
            Stage::Resume => all_have_made(earlier_calls + 2),
        }
    }

    /// Acts on the `total` of a stage that every node has finished, and moves to the next stage.
    fn end_stage(&mut self, total: OperationCounts, now: Nanos, actions: &mut Vec<QuiesceAction>) {
        let ended = self.present_stage();
        self.reductions = [self.reductions[1].take(), None];
        self.stage += 1;
        match ended {
            Stage::Agree => (self.agreed_operations, self.agreed_at) = (total.least_posted, now),
            Stage::Drain => self.drain = DrainState::Finishing,
            Stage::Count => {
                for caller in &mut self.callers {
                    let report = QuiesceReport {
                        drained: self.agreed_operations,
                        most_posted: total.most_posted,
                        most_completed: total.most_completed,
                        agree_ns: self.agreed_at.saturating_sub(caller.called_at),
                        drain_ns: now - self.agreed_at,
                    };
                    let complete = |request| QuiesceAction::CompleteQuiesce { request, report };
                    actions.extend(caller.request.take().map(complete));
                }
            }
            Stage::Resume => {
                actions.extend(self.take_requests().map(|request| QuiesceAction::CompleteResume { request }));
                actions.push(QuiesceAction::Release { held_at: self.held_at });
                // A neighbour that resumed a moment sooner may have announced the next quiesce already.
                actions.extend((self.announced > self.stage).then_some(QuiesceAction::Begin));
            }
        }
    }
}

#[cfg(test)]
mod tests;
