//! Handover: pauses a team at a *cut*, so that one of its agents can be replaced, and lets it go on afterwards.
//!
//! Every operation before the cut has finished on every node, and no node has started one after it. No rank takes part.
//! The nodes go through numbered *rounds*, each of which is a [`TreeReduce`] over all of them:
//!
//! 1. *Roll call*. It shows that every node has the team and knows this protocol. Until it ends, nothing changes.
//! 2. *Agree*, as many rounds as it takes. A node now starts only operations that every rank has posted, and each round
//!    finds how many those are. The team is *settled* once the operations that had started before are among them: it
//!    can then reach a cut without another post. The last round is the first in which it is settled and a node asks to
//!    leave.
//! 3. *Drain*. A node finishes the operations before the cut, falls silent, and flushes its connections.
//! 4. *Pause*. No message is in flight, so each node resets its channels and its signature log, and stops depending on
//!    its connections. Its state is now only its ranks' posts and a [`Bookmark`].
//! 5. *Return*. A node that leaves does not contribute. Its successor starts here, from the bookmark.
//! 6. *Commit*. A node that has given up waiting for the successor never contributes. So if any node reports that the
//!    handover has failed, no node has started an operation after the cut.
//!
//! An agent asks to leave only once all its teams are settled. Otherwise a paused team could block the very rank whose
//! post another team needs in order to reach its cut.
//!
//! A message is lost if its receiver has not joined the team yet, or is being replaced. A node therefore polls the
//! neighbours whose tallies it lacks, and answers polls for its present round and for the one before.

mod message;

use serde::{Deserialize, Serialize};

pub(crate) use self::message::HandoverMessage;
use self::message::{Leaver, Tally};
use super::tree;
use super::tree_reduce::TreeReduce;
use crate::ids::Node;
use crate::time::{MILLISECOND, NEVER, Nanos, after_ms};

const POLL_PERIOD: Nanos = 100 * MILLISECOND;
/// How long a round of the agree stage waits for this node's ranks to post more.
const AGREE_PERIOD: Nanos = 10 * MILLISECOND;
/// How long the agree stage puts off a quiesce. The agent may be unable to leave until that quiesce has been made.
const QUIESCE_DELAY: Nanos = 1000 * MILLISECOND;

/// What an agent wants of one of its teams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandoverIntent {
    /// It takes part in the handovers of other agents only.
    Stay,
    /// It wants the team to settle. The team goes on running.
    Prepare,
    /// It wants the team to pause, and to wait for its successor.
    Leave {
        /// How long the team's other nodes wait.
        timeout_ms: u32,
    },
}

/// How close a team is to letting this node's agent go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandoverStatus {
    /// It has failed, and cannot be handed over.
    Failed,
    /// It has not answered the roll call: it is still forming, or one of its agents is too old or out of reach.
    Unanswered,
    /// It cannot pause until a rank posts or resumes, or until another agent has come back. Or it is in a shrink.
    Unsettled,
    /// It can pause without any rank's help.
    Settled,
    /// It has paused, and stays so until a successor has been given this bookmark.
    Paused(Bookmark),
}

/// All that the successor of a node needs to know of a paused team, besides its description.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    /// The number of operations that have finished. Each rank posts again what it had posted after those.
    pub cut: u64,
    round: u64,
    leaver: Leaver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    RollCall,
    Agree,
    Drain,
    Pause,
    Return,
    Commit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HandoverAction {
    /// If `is_monitored`, the team fails when the connection is lost.
    Send { to: Node, message: HandoverMessage, is_monitored: bool },
    /// Reset all that this node shares with the others, and stop depending on any connection.
    Pause,
    /// Send and run again. The node has been silent since `silent_at`.
    Resume { silent_at: Nanos },
    /// Fail the team, because the agent of this node has not come back.
    GiveUp(Node),
}

/// How far the team has come on this node.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NodeProgress {
    /// Whether all local ranks have joined.
    pub has_formed: bool,
    pub least_posted: u64,
    /// One more than the last operation that has had a step, or has completed for any local rank.
    pub started: u64,
    /// How many operations have finished here, and have had their signatures checked with the neighbours.
    pub finished: u64,
    pub is_quiescing: bool,
}

/// One node's part in the handovers of a team. Each event returns the actions that follow from it.
pub(crate) struct Handover {
    node: Node,
    node_count: u32,
    intent: HandoverIntent,
    stage: Stage,
    /// Whether a handover is under way. A team that has none waits in the roll call of the next.
    is_active: bool,
    round: u64,
    /// For the round before the present one, for the present one, and for the next, which a neighbour may have reached.
    reductions: [Option<TreeReduce<Tally>>; 3],
    /// No operation from this number on may start. From the drain stage on, it is the cut.
    limit: u64,
    is_settled: bool,
    /// From this time on, a quiesce may begin in the agree stage.
    quiesce_at: Nanos,
    /// Whether one may begin now. This node's next tally then reports it, which keeps the team from pausing.
    allows_quiesce: bool,
    leaver: Leaver,
    /// When this node last resumed after a pause.
    resumed_at: Option<Nanos>,
    /// When this node fell silent, and the peers that have yet to acknowledge its flush.
    silent_at: Option<Nanos>,
    unflushed: Vec<Node>,
    contribute_at: Nanos,
    poll_at: Nanos,
    give_up_at: Nanos,
}

impl Handover {
    pub fn new(node: Node, node_count: u32) -> Self {
        Self {
            node,
            node_count,
            intent: HandoverIntent::Stay,
            stage: Stage::RollCall,
            is_active: false,
            round: 0,
            reductions: [None, None, None],
            limit: u64::MAX,
            is_settled: false,
            quiesce_at: NEVER,
            allows_quiesce: false,
            leaver: Leaver::default(),
            resumed_at: None,
            silent_at: None,
            unflushed: Vec::new(),
            contribute_at: NEVER,
            poll_at: NEVER,
            give_up_at: NEVER,
        }
    }

    /// Makes this node, whose team is new, the successor of the one that left at `bookmark`.
    pub fn restore(&mut self, bookmark: Bookmark, now: Nanos) {
        // The predecessor saw the pause round end, but its own tallies may not have arrived.
        let pause = self.reduction(0);
        pause.contribute(Tally::default());
        pause.missing().into_iter().for_each(|neighbour| pause.on_value(neighbour, Tally::default()));
        self.reductions.rotate_left(1);
        (self.stage, self.is_active, self.silent_at) = (Stage::Return, true, Some(now));
        (self.round, self.limit, self.leaver) = (bookmark.round, bookmark.cut, bookmark.leaver);
        (self.poll_at, self.give_up_at) = (now, after_ms(now, bookmark.leaver.timeout_ms));
    }

    pub fn set_intent(&mut self, intent: HandoverIntent) {
        if std::mem::replace(&mut self.intent, intent) != intent && self.stage == Stage::RollCall {
            self.await_roll_call();
        }
    }

    /// Whether [`advance`](Self::advance) must be called after every event.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active
    }

    /// The number of the first operation that may not start.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Whether the team keeps to the limit. Nothing may then complete ahead of its operation.
    #[inline]
    pub fn is_limiting(&self) -> bool {
        self.stage != Stage::RollCall
    }

    /// Whether a quiesce that began now could keep a team from pausing that has been found to be settled.
    pub fn defers_quiesce(&self) -> bool {
        self.is_limiting() && !self.allows_quiesce
    }

    /// Whether this node sends nothing but this protocol's messages and faults. Timeouts do not run meanwhile.
    pub fn is_silent(&self) -> bool {
        self.silent_at.is_some()
    }

    /// The last time at which this node was silent, if it ever was.
    pub fn last_silent_at(&self, now: Nanos) -> Option<Nanos> {
        if self.is_silent() { Some(now) } else { self.resumed_at }
    }

    /// Whether an agent of the team may be gone, and yet come back.
    pub fn is_paused(&self) -> bool {
        matches!(self.stage, Stage::Pause | Stage::Return)
    }

    pub fn status(&self) -> HandoverStatus {
        match self.stage {
            Stage::RollCall => HandoverStatus::Unanswered,
            Stage::Agree if self.is_settled => HandoverStatus::Settled,
            Stage::Drain | Stage::Pause => HandoverStatus::Settled,
            Stage::Return if !self.has_contributed() => {
                HandoverStatus::Paused(Bookmark { cut: self.limit, round: self.round, leaver: self.leaver })
            }
            Stage::Agree | Stage::Return | Stage::Commit => HandoverStatus::Unsettled,
        }
    }

    /// When [`advance`](Self::advance) is next due without an event.
    pub fn deadline(&self) -> Nanos {
        self.contribute_at.min(self.poll_at).min(self.give_up_at)
    }

    pub fn on_message(&mut self, from: Node, message: HandoverMessage) -> Vec<HandoverAction> {
        let mut actions = Vec::new();
        match message {
            HandoverMessage::Poll(round) if round == self.round => {
                self.send_tally(from, round, &mut actions);
                // Only the nodes that want a handover poll on a timer in the roll call. The others pass those polls on.
                if self.stage == Stage::RollCall {
                    self.is_active = true;
                    self.poll(Some(from), &mut actions);
                }
            }
            HandoverMessage::Poll(round) if round == self.round.wrapping_sub(1) => {
                self.send_tally(from, round, &mut actions)
            }
            HandoverMessage::Poll(round) if round == self.round.wrapping_add(1) => {
                if self.stage == Stage::RollCall {
                    self.poll(None, &mut actions);
                }
            }
            HandoverMessage::Poll(_) => {}
            HandoverMessage::Tally(round, tally) => {
                if let ahead @ (0 | 1) = round.wrapping_sub(self.round) {
                    self.reduction(ahead as usize).on_value(from, tally);
                }
            }
            HandoverMessage::Flush => actions.push(self.send(from, HandoverMessage::FlushAck)),
            HandoverMessage::FlushAck => self.unflushed.retain(|&peer| peer != from),
        }
        actions
    }

    /// Goes through as many rounds as `progress` and the messages so far allow. `peers` are all the nodes to which this
    /// one may have sent anything.
    pub fn advance(
        &mut self,
        progress: NodeProgress,
        mut peers: impl Iterator<Item = Node>,
        now: Nanos,
    ) -> Vec<HandoverAction> {
        let mut actions = Vec::new();
        while self.is_active {
            if !self.has_contributed() && self.do_stage(progress, &mut peers, now, &mut actions) {
                let tally = self.own_tally(progress);
                self.reduction(0).contribute(tally);
                (self.contribute_at, self.allows_quiesce) = (NEVER, false);
            }
            while let Some((node, tally)) = self.reduction(0).next_to_send() {
                actions.push(self.send(node, HandoverMessage::Tally(self.round, tally)));
            }
            let Some(total) = self.reduction(0).total() else { break };
            self.end_round(total, progress, now, &mut actions);
            if self.allows_quiesce {
                break;
            }
        }
        if now >= self.give_up_at {
            actions.push(HandoverAction::GiveUp(Node(self.leaver.node.min(self.node_count - 1))));
        } else if now >= self.poll_at {
            self.poll_at = now + POLL_PERIOD;
            self.poll(None, &mut actions);
        }
        actions
    }

    fn reduction(&mut self, rounds_ahead: usize) -> &mut TreeReduce<Tally> {
        let neighbours = tree::neighbours(self.node, self.node_count);
        self.reductions[1 + rounds_ahead].get_or_insert_with(|| TreeReduce::new(neighbours))
    }

    fn has_contributed(&self) -> bool {
        self.reductions[1].as_ref().is_some_and(TreeReduce::has_contributed)
    }

    fn send(&self, to: Node, message: HandoverMessage) -> HandoverAction {
        let is_monitored = matches!(self.stage, Stage::Agree | Stage::Drain | Stage::Commit);
        HandoverAction::Send { to, message, is_monitored }
    }

    /// Sends a neighbour its tally of the present round or of the one before, if this node has that yet.
    fn send_tally(&self, to: Node, round: u64, actions: &mut Vec<HandoverAction>) {
        let reduction = self.reductions[usize::from(round == self.round)].as_ref();
        let tally = reduction.and_then(|reduction| reduction.total_without(Some(to)));
        // The neighbour may still be paused, and then its agent may leave.
        let send = |tally| HandoverAction::Send {
            to,
            message: HandoverMessage::Tally(round, tally),
            is_monitored: false,
        };
        actions.extend(tally.map(send));
    }

    /// Polls each neighbour whose tally is missing, and repeats this node's tally for it.
    fn poll(&mut self, except: Option<Node>, actions: &mut Vec<HandoverAction>) {
        for neighbour in self.reduction(0).missing().into_iter().filter(|&node| Some(node) != except) {
            self.send_tally(neighbour, self.round, actions);
            actions.push(self.send(neighbour, HandoverMessage::Poll(self.round)));
        }
    }

    fn await_roll_call(&mut self) {
        let wants_handover = self.intent != HandoverIntent::Stay;
        self.is_active = wants_handover;
        self.poll_at = if wants_handover { 0 } else { NEVER };
    }

    fn own_tally(&self, progress: NodeProgress) -> Tally {
        let leaver = match self.intent {
            HandoverIntent::Leave { timeout_ms } => Some(Leaver { node: self.node.0, timeout_ms }),
            HandoverIntent::Stay | HandoverIntent::Prepare => None,
        };
        let NodeProgress { least_posted, is_quiescing, .. } = progress;
        Tally { least_posted, most_started: self.limit, is_quiescing, leaver }
    }

    /// Does this node's own part of the present round, and says whether that part is finished.
    fn do_stage(
        &mut self,
        progress: NodeProgress,
        peers: impl Iterator<Item = Node>,
        now: Nanos,
        actions: &mut Vec<HandoverAction>,
    ) -> bool {
        match self.stage {
            Stage::RollCall => progress.has_formed,
            Stage::Agree => progress.least_posted > self.limit || now >= self.contribute_at,
            Stage::Drain => {
                if self.silent_at.is_none() && progress.finished >= self.limit && !progress.is_quiescing {
                    (self.silent_at, self.unflushed) = (Some(now), peers.collect());
                    actions
                        .extend(self.unflushed.iter().map(|&peer| self.send(peer, HandoverMessage::Flush)));
                }
                self.silent_at.is_some() && self.unflushed.is_empty()
            }
            Stage::Return => !matches!(self.intent, HandoverIntent::Leave { .. }),
            Stage::Pause | Stage::Commit => true,
        }
    }

    /// Acts on the `total` of a round that every node has finished, and moves to the next round.
    fn end_round(
        &mut self,
        total: Tally,
        progress: NodeProgress,
        now: Nanos,
        actions: &mut Vec<HandoverAction>,
    ) {
        self.reductions = [self.reductions[1].take(), self.reductions[2].take(), None];
        (self.round, self.poll_at) = (self.round.wrapping_add(1), now + POLL_PERIOD);
        match self.stage {
            Stage::RollCall => {
                (self.stage, self.is_settled, self.quiesce_at) = (Stage::Agree, false, now + QUIESCE_DELAY);
                (self.limit, self.contribute_at) = (progress.started, now);
            }
            Stage::Agree => {
                self.is_settled = total.most_started <= total.least_posted && !total.is_quiescing;
                // All that every rank has posted is finished, which leaves the ranks the least to post again.
                self.limit = self.limit.max(total.most_started).max(total.least_posted);
                match total.leaver.filter(|_| self.is_settled) {
                    Some(leaver) => (self.stage, self.leaver) = (Stage::Drain, leaver),
                    None => {
                        (self.contribute_at, self.allows_quiesce) =
                            (now + AGREE_PERIOD, now >= self.quiesce_at)
                    }
                }
            }
            Stage::Drain => {
                (self.stage, self.give_up_at) = (Stage::Pause, after_ms(now, self.leaver.timeout_ms));
                actions.push(HandoverAction::Pause);
            }
            Stage::Pause => self.stage = Stage::Return,
            Stage::Return => (self.stage, self.give_up_at) = (Stage::Commit, NEVER),
            Stage::Commit => {
                (self.stage, self.limit, self.resumed_at) = (Stage::RollCall, u64::MAX, Some(now));
                actions.extend(self.silent_at.take().map(|silent_at| HandoverAction::Resume { silent_at }));
                self.await_roll_call();
            }
        }
    }
}
