//! Shrink: the survivors of a failed team agree on a new team without the ranks that are gone.
//!
//! Each surviving rank calls shrink. Nodes may disagree on who has failed, and more may fail meanwhile, yet
//! there must never be two different shrunk teams with live ranks. So the nodes run single-decree Paxos
//! (Lamport, "Paxos Made Simple"). Every node is an acceptor, and the value that they choose is a
//! [`Proposal`]: the new team's id and ranks.
//!
//! # When nothing else fails
//!
//! 1. **Find a proposer.** A node that has a call of shrink, or any message of one, sends `RequestBallot` to
//!    its nearest ancestor in the control tree that is not [lost](Loss). If all are lost, it tries a few other
//!    lower nodes. A node with nobody to ask, normally node 0, starts a ballot.
//! 2. **Prepare.** `Prepare` goes down the control tree. A node promises once its subtree has, its own live
//!    ranks have called shrink, and it has no copy or transfer of the old team left. The promises are merged
//!    on the way up, so the proposer learns the number of voters and all ranks that have called.
//! 3. **Accept.** If the voters are a [quorum](Votes::is_quorum), the proposer proposes those ranks. If a
//!    voter has accepted an earlier proposal, it must propose that one instead. `Accept` goes down the tree
//!    and `Accepted` comes up.
//! 4. **Decide.** If the voters are a quorum again, the proposal is chosen. Each node that learns so sends
//!    `Decided` to all the peers that it has had contact with. A node joins the new team only if that is the
//!    last proposal that it accepted. Its callers that are not in the proposal get `Fault::Excluded`.
//!
//! If either phase lacks a quorum, `NoQuorum` spreads in the same way and the callers get `Fault::NoQuorum`.
//!
//! # When nodes are lost, or ranks do not call
//!
//! - A node whose child is lost sends to that child's children itself, so a lost node does not cut off its
//!   subtree.
//! - A node's *leaders* are the nodes that it waits for from above: those that sent it the present `Prepare`
//!   or `Accept`, or before any ballot the one that it asked for a ballot. If it loses them all, it starts a
//!   higher ballot itself, or asks the next candidate if it has seen no ballot yet.
//! - A call of shrink may have a timeout, and the earliest deadline of any caller applies to the whole team.
//!   After it, nodes promise without the ranks that have not called, and count a node that ignores `Ping` as
//!   unreachable.
//!
//! # Why there is only one shrunk team
//!
//! A quorum that shares a node with an earlier one hears of what that one has accepted, and proposes it again.
//! [`Votes::is_quorum`] says when two quorums share a node, and `docs/architecture.md` has the whole argument.
//!
//! # Why it ends
//!
//! A node waits only for its leaders and for the nodes that it has queried. A loss is never taken back, so
//! there are only so many ballots. No node ignores the highest ballot, so that one ends. A node that knows
//! the outcome, or leaves the team, tells all the peers that it has had contact with, and those include every
//! node that may wait for it.

mod message;

use std::iter::successors;
use std::sync::Arc;

use outboard_proto::{Fault, Misuse};

use self::message::{Ballot, Votes};
pub(crate) use self::message::{Loss, Proposal, ShrinkMessage};
use super::tree;
use crate::Layout;
use crate::ids::{LocalRank, Node, Rank, RequestId};
use crate::time::{MILLISECOND, NEVER, Nanos, after_ms};

/// After the deadline, a node that is waited for must answer a ping within this time. A driver that runs
/// inside a rank has no heartbeats and stops whenever its rank does, so nothing else would show that it has
/// stopped.
const PING_PERIOD: Nanos = 5000 * MILLISECOND;

/// A deadline that is earlier by less than this is not passed on to other nodes.
const DEADLINE_SLACK: Nanos = 100 * MILLISECOND;

#[derive(Debug, PartialEq)]
pub(crate) enum ShrinkAction {
    Send(Node, ShrinkMessage),
    /// Send this to every peer that the team has had contact with and that is not gone.
    SendToPeers(ShrinkMessage),
    /// Count this node as unreachable from now on.
    Fence(Node),
    /// Complete a rank's call of shrink with a fault.
    FailCall(RequestId, Fault),
}

/// What the team knows of each node's loss. The team must apply each [`ShrinkAction::Fence`] before the next
/// event.
pub(crate) type LossOf<'a> = &'a dyn Fn(Node) -> Option<Loss>;

/// A shrunk team that has ranks on this node.
pub(crate) struct ShrunkTeam {
    pub proposal: Proposal,
    /// For each of its local ranks, the call of shrink to answer, or `None` if the rank has died since it
    /// called.
    pub requests: Vec<Option<RequestId>>,
}

/// Where one local rank is in the shrink.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ShrinkCaller {
    NotCalled,
    /// Its call has this request number.
    Waiting(RequestId),
    Answered,
}

impl ShrinkCaller {
    fn take_request(&mut self) -> Option<RequestId> {
        let Self::Waiting(request) = *self else { return None };
        *self = Self::Answered;
        Some(request)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ShrinkOutcome {
    /// The proposal with this id was chosen.
    Decided(u64),
    /// The ballot had only this many voters.
    NoQuorum(u32),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum PaxosPhase {
    #[default]
    Prepare,
    Accept,
}

/// The votes of this node's subtree in one phase of the ballot that it has promised.
#[derive(Default)]
struct VoteCollection {
    phase: PaxosPhase,
    /// The nodes that were queried, and have not answered for their subtrees.
    awaited: Vec<Node>,
    votes: Votes,
    /// Whether `votes` has the whole subtree's, this node's own included.
    is_complete: bool,
    /// The nodes that have queried this one and have had no answer. There are several if one has bypassed
    /// another.
    waiting_parents: Vec<Node>,
}

/// One node's part in a shrink. Events queue actions, which [`take_actions`](Self::take_actions) returns.
pub(crate) struct Shrink {
    layout: Arc<Layout>,
    node: Node,
    /// By local rank.
    callers: Vec<ShrinkCaller>,
    /// When the ranks that have not called are left out.
    deadline: Nanos,
    leaders: Vec<Node>,
    /// The highest ballot that this node has seen. `collection` belongs to it.
    promised: Option<Ballot>,
    accepted: Option<(Ballot, Proposal)>,
    collection: VoteCollection,
    /// It never changes once it is set.
    outcome: Option<ShrinkOutcome>,
    /// Whether [`take_shrunk_team`](Self::take_shrunk_team) has returned a team.
    is_handed_over: bool,
    next_ping: Nanos,
    /// The nodes that have sent nothing since the last ping.
    pinged: Vec<Node>,
    actions: Vec<ShrinkAction>,
}

/// The events.
impl Shrink {
    pub fn new(layout: Arc<Layout>, node: Node) -> Self {
        Self {
            callers: vec![ShrinkCaller::NotCalled; layout.node_ranks(node).len()],
            layout,
            node,
            deadline: NEVER,
            leaders: Vec::new(),
            promised: None,
            accepted: None,
            collection: VoteCollection::default(),
            outcome: None,
            is_handed_over: false,
            next_ping: 0,
            pinged: Vec::new(),
            actions: Vec::new(),
        }
    }

    pub fn take_actions(&mut self) -> Vec<ShrinkAction> {
        std::mem::take(&mut self.actions)
    }

    /// Takes a rank's call of shrink. A `timeout_ms` of 0 waits for ever for the other ranks to call.
    pub fn on_call(&mut self, local: LocalRank, request: RequestId, timeout_ms: u32, now: Nanos) {
        if self.has_called(local) {
            let rank = self.layout.node_ranks(self.node)[local.index()].0;
            let fault = Fault::Misuse { rank, misuse: Misuse::OutOfTurn };
            return self.actions.push(ShrinkAction::FailCall(request, fault));
        }
        self.callers[local.index()] = ShrinkCaller::Waiting(request);
        self.shorten_deadline((timeout_ms != 0).then_some(timeout_ms), now);
    }

    /// Ends the call, if there is one, of a rank that has died or has closed the team.
    pub fn on_rank_gone(&mut self, local: LocalRank) {
        let request = self.callers[local.index()].take_request();
        self.actions.extend(request.map(|request| ShrinkAction::FailCall(request, Fault::Excluded)));
    }

    pub fn on_message(&mut self, from: Node, message: ShrinkMessage, loss_of: LossOf<'_>, now: Nanos) {
        use ShrinkMessage::*;
        self.pinged.retain(|&node| node != from);
        let VoteCollection { phase, is_complete, .. } = self.collection;
        let promised = self.promised;
        match (message, self.outcome) {
            (Decided(id), _) => self.on_decided(id),
            (NoQuorum(ballot, voters), None) if promised == Some(ballot) => self.give_up(ballot, voters),
            (NoQuorum(..) | Decline, _) => self.actions.push(ShrinkAction::Fence(from)),
            (_, Some(ShrinkOutcome::Decided(id))) => self.send(from, Decided(id)),
            (_, Some(ShrinkOutcome::NoQuorum(_))) => self.send(from, Decline),
            _ if loss_of(from).is_some() => self.send(from, Decline),
            (Ping, _) => self.send(from, Pong),
            (Pong, _) => {}
            (RequestBallot { timeout_ms }, _) => self.shorten_deadline(timeout_ms, now),
            // A lower ballot gets no answer. Its sender is told the outcome when the higher ballot ends.
            (Prepare { ballot, .. } | Accept(ballot, _), _)
                if promised.is_some_and(|promised| promised.beats(ballot)) => {}
            (Prepare { ballot, timeout_ms }, _) if promised != Some(ballot) => {
                self.shorten_deadline(timeout_ms, now);
                self.start_phase(ballot, None, loss_of, now);
                self.add_parent(from);
            }
            // The same query comes again from a node that has bypassed this one's parent.
            (Prepare { .. }, _) if phase == PaxosPhase::Accept => {}
            (Prepare { .. }, _) => self.add_parent(from),
            (Accept(ballot, _), _) if promised == Some(ballot) && phase == PaxosPhase::Accept => {
                self.add_parent(from)
            }
            (Accept(ballot, proposal), _) if promised == Some(ballot) && is_complete => {
                self.start_phase(ballot, Some(proposal), loss_of, now);
                self.add_parent(from);
            }
            // The proposal was made without this node's promise.
            (Accept(..), _) => self.send(from, Decline),
            (Promised(ballot, votes), _) => self.on_votes(from, ballot, PaxosPhase::Prepare, votes),
            (Accepted(ballot, votes), _) => self.on_votes(from, ballot, PaxosPhase::Accept, votes),
        }
    }

    /// Takes the news that the proposal with this id was chosen. A tombstone, or a message that is sent in
    /// the new team, proves that as well as `Decided` does.
    pub fn on_decided(&mut self, id: u64) {
        self.end(ShrinkOutcome::Decided(id), ShrinkMessage::Decided(id));
    }

    /// When [`on_timer`](Self::on_timer) and [`advance`](Self::advance) are next due without an event.
    pub fn next_timer(&self) -> Nanos {
        if self.outcome.is_some() { NEVER } else { self.deadline.max(self.next_ping) }
    }

    /// If pings are due, fences the nodes that have ignored the last ones and pings every node that is waited
    /// for.
    pub fn on_timer(&mut self, now: Nanos) {
        if now >= self.next_timer() {
            self.next_ping = now + PING_PERIOD;
            let awaited = self.awaited();
            let silent = std::mem::replace(&mut self.pinged, awaited.clone());
            self.actions.extend(silent.into_iter().map(ShrinkAction::Fence));
            awaited.into_iter().for_each(|node| self.send(node, ShrinkMessage::Ping));
        }
    }

    /// Does what the events and the losses so far allow, and says whether it should be called again at once.
    ///
    /// `is_ready` says that all live local ranks have called, and that the old team has no work or transfer
    /// left here. Once the outcome is known this fails the open calls, so call
    /// [`take_shrunk_team`](Self::take_shrunk_team) first.
    pub fn advance(&mut self, is_ready: bool, loss_of: LossOf<'_>, now: Nanos) -> bool {
        if let Some(outcome) = self.outcome {
            self.fail_remaining_calls(outcome);
            return false;
        }
        self.find_leader(loss_of, now);
        let Some(ballot) = self.promised else { return false };
        for node in std::mem::take(&mut self.collection.awaited) {
            match loss_of(node) {
                Some(_) => self.query_subtree(node, ballot, loss_of, now),
                None => self.collection.awaited.push(node),
            }
        }
        if !self.collection.is_complete {
            if !self.collection.awaited.is_empty() || !(is_ready || now >= self.deadline) {
                return false;
            }
            self.add_own_vote();
        }
        let parents = std::mem::take(&mut self.collection.waiting_parents);
        let votes = self.collection.votes.clone();
        if ballot.proposer == self.node {
            self.end_phase_as_proposer(ballot, votes, loss_of, now);
            return true;
        }
        let answer = match self.collection.phase {
            PaxosPhase::Prepare => ShrinkMessage::Promised(ballot, votes),
            PaxosPhase::Accept => ShrinkMessage::Accepted(ballot, votes),
        };
        parents.into_iter().for_each(|node| self.send(node, answer.clone()));
        false
    }

    /// Returns the shrunk team once, if it is decided, is the proposal that this node accepted, and has ranks
    /// here.
    pub fn take_shrunk_team(&mut self) -> Option<ShrunkTeam> {
        self.decided_id().filter(|&id| self.has_accepted(id))?;
        let (_, proposal) = self.accepted.as_ref()?;
        let callers = self.layout.node_ranks(self.node).iter().zip(&mut self.callers);
        let survivors = callers.filter(|(rank, _)| proposal.ranks.contains(**rank));
        let requests: Vec<_> = survivors.map(|(_, caller)| caller.take_request()).collect();
        self.is_handed_over = !requests.is_empty();
        self.is_handed_over.then(|| ShrunkTeam { proposal: proposal.clone(), requests })
    }
}

/// What the team may ask.
impl Shrink {
    pub fn has_called(&self, local: LocalRank) -> bool {
        self.callers[local.index()] != ShrinkCaller::NotCalled
    }

    /// The id of the shrunk team, if this node knows it.
    pub fn decided_id(&self) -> Option<u64> {
        match self.outcome? {
            ShrinkOutcome::Decided(id) => Some(id),
            ShrinkOutcome::NoQuorum(_) => None,
        }
    }

    /// Whether the last proposal that this node accepted has this id, and has not been handed over yet.
    pub fn has_accepted(&self, id: u64) -> bool {
        !self.is_handed_over && self.accepted.as_ref().is_some_and(|(_, proposal)| proposal.id == id)
    }

    /// The proposal that [`take_shrunk_team`](Self::take_shrunk_team) has returned.
    pub fn handed_over(&self) -> Option<&Proposal> {
        self.accepted.as_ref().filter(|_| self.is_handed_over).map(|(_, proposal)| proposal)
    }
}

/// The steps of the protocol.
impl Shrink {
    fn send(&mut self, node: Node, message: ShrinkMessage) {
        assert_ne!(node, self.node, "a node sends no message to itself");
        self.actions.push(ShrinkAction::Send(node, message));
    }

    /// Every node that this one is waiting for.
    fn awaited(&self) -> Vec<Node> {
        [&self.leaders[..], &self.collection.awaited].concat()
    }

    fn shorten_deadline(&mut self, timeout_ms: Option<u32>, now: Nanos) {
        let deadline = timeout_ms.map_or(NEVER, |timeout_ms| after_ms(now, timeout_ms));
        let is_much_earlier = deadline.saturating_add(DEADLINE_SLACK) < self.deadline;
        self.deadline = self.deadline.min(deadline);
        // This node may have forwarded `Prepare` with a longer timeout or with none, so it sends the shorter
        // one.
        if is_much_earlier && self.outcome.is_none() {
            for node in self.awaited() {
                self.send(node, ShrinkMessage::RequestBallot { timeout_ms });
            }
        }
    }

    fn remaining_ms(&self, now: Nanos) -> Option<u32> {
        (self.deadline != NEVER).then(|| (self.deadline.saturating_sub(now) / MILLISECOND) as u32)
    }

    /// The nodes that this one may ask for a ballot, best first: its ancestors in the control tree, and then
    /// those in a binomial tree. Without the second kind, siblings that are cut off from the root would each
    /// start a ballot.
    fn candidate_proposers(&self) -> impl Iterator<Item = Node> {
        let binomial = successors(Some(self.node.0), |&n| Some(n & n.checked_sub(1)?)).skip(1).map(Node);
        successors(tree::parent(self.node), |&node| tree::parent(node)).chain(binomial)
    }

    /// Makes sure that this node has a leader that is not lost, or else is a proposer.
    fn find_leader(&mut self, loss_of: LossOf<'_>, now: Nanos) {
        self.leaders.retain(|&leader| loss_of(leader).is_none());
        if !self.leaders.is_empty() || self.promised.is_some_and(|ballot| ballot.proposer == self.node) {
            return;
        }
        let candidate = self.candidate_proposers().find(|&node| loss_of(node).is_none());
        if let (None, Some(candidate)) = (self.promised, candidate) {
            self.leaders.push(candidate);
            self.send(candidate, ShrinkMessage::RequestBallot { timeout_ms: self.remaining_ms(now) });
        } else {
            let round = self.promised.map_or(0, |ballot| ballot.round.saturating_add(1));
            self.start_phase(Ballot { round, proposer: self.node }, None, loss_of, now);
        }
    }

    /// Notes that `node` has sent the present query, and so is a leader and waits for this subtree's votes.
    fn add_parent(&mut self, node: Node) {
        for list in [&mut self.leaders, &mut self.collection.waiting_parents] {
            list.extend((!list.contains(&node)).then_some(node));
        }
    }

    /// Promises `ballot`, or accepts its `proposal`, and forwards the query to this node's subtree. A
    /// proposer also queries the root, which covers the rest of the tree.
    fn start_phase(&mut self, ballot: Ballot, proposal: Option<Proposal>, loss_of: LossOf<'_>, now: Nanos) {
        let phase = if proposal.is_some() { PaxosPhase::Accept } else { PaxosPhase::Prepare };
        (self.promised, self.leaders) = (Some(ballot), Vec::new());
        self.collection = VoteCollection { phase, ..VoteCollection::default() };
        if let Some(proposal) = proposal {
            self.accepted = Some((ballot, proposal));
        }
        let root = (ballot.proposer == self.node).then_some(tree::ROOT);
        for node in root.into_iter().chain(tree::children(self.node, self.layout.node_count())) {
            self.query_subtree(node, ballot, loss_of, now);
        }
    }

    /// Sends the present `Prepare` or `Accept` to `node`, or to its children if it is lost.
    fn query_subtree(&mut self, node: Node, ballot: Ballot, loss_of: LossOf<'_>, now: Nanos) {
        // Skip the proposer: it queries its own subtree.
        if node == ballot.proposer {
            return;
        }
        if let Some(loss) = loss_of(node) {
            let votes = &mut self.collection.votes;
            votes.dead = votes.dead.saturating_add((loss == Loss::Dead).into());
            let children = tree::children(node, self.layout.node_count());
            return children.for_each(|child| self.query_subtree(child, ballot, loss_of, now));
        }
        self.collection.awaited.push(node);
        let query = match (&self.accepted, self.collection.phase) {
            (Some((_, proposal)), PaxosPhase::Accept) => ShrinkMessage::Accept(ballot, proposal.clone()),
            _ => ShrinkMessage::Prepare { ballot, timeout_ms: self.remaining_ms(now) },
        };
        self.send(node, query);
    }

    /// Counts the votes of a subtree, if they answer the present query and have not been counted.
    fn on_votes(&mut self, from: Node, ballot: Ballot, phase: PaxosPhase, votes: Votes) {
        let collection = &mut self.collection;
        if (self.promised, collection.phase) == (Some(ballot), phase)
            && let Some(index) = collection.awaited.iter().position(|&node| node == from)
        {
            collection.awaited.swap_remove(index);
            collection.votes.merge(votes);
        }
    }

    fn add_own_vote(&mut self) {
        let mut own = Votes { voters: 1, ..Votes::default() };
        if self.collection.phase == PaxosPhase::Prepare {
            let callers = self.layout.node_ranks(self.node).iter().zip(&self.callers);
            let if_waiting =
                |(&rank, caller): (&Rank, _)| matches!(caller, &ShrinkCaller::Waiting(_)).then_some(rank);
            (own.ranks, own.accepted) = (callers.filter_map(if_waiting).collect(), self.accepted.clone());
        }
        self.collection.votes.merge(own);
        self.collection.is_complete = true;
    }

    /// Acts on the votes of the whole tree.
    fn end_phase_as_proposer(&mut self, ballot: Ballot, votes: Votes, loss_of: LossOf<'_>, now: Nanos) {
        if !votes.is_quorum(self.layout.node_count()) {
            self.give_up(ballot, votes.voters);
        } else if self.collection.phase == PaxosPhase::Accept {
            let (_, proposal) = self.accepted.as_ref().expect("a proposer accepts its own proposal");
            self.on_decided(proposal.id);
        } else {
            let proposal = match votes.accepted {
                Some((_, earlier)) => earlier,
                None => Proposal::new(self.layout.spec(), ballot, votes.ranks),
            };
            self.start_phase(ballot, Some(proposal), loss_of, now);
        }
    }

    fn give_up(&mut self, ballot: Ballot, voters: u32) {
        // Its callers are about to fail, so it must not join a team that another proposer decides on.
        self.accepted = None;
        self.end(ShrinkOutcome::NoQuorum(voters), ShrinkMessage::NoQuorum(ballot, voters));
    }

    fn end(&mut self, outcome: ShrinkOutcome, announcement: ShrinkMessage) {
        if self.outcome.is_none() {
            self.outcome = Some(outcome);
            self.actions.push(ShrinkAction::SendToPeers(announcement));
        }
    }

    fn fail_remaining_calls(&mut self, outcome: ShrinkOutcome) {
        let fault = match outcome {
            ShrinkOutcome::NoQuorum(reached) => Fault::NoQuorum { reached, agents: self.layout.node_count() },
            ShrinkOutcome::Decided(_) => Fault::Excluded,
        };
        let requests = self.callers.iter_mut().filter_map(ShrinkCaller::take_request);
        self.actions.extend(requests.map(|request| ShrinkAction::FailCall(request, fault.clone())));
    }
}

#[cfg(test)]
mod tests;
