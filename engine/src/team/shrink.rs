//! The survivors of a failed team agree on its heir: the team without the ranks that are gone.
//!
//! It is single-decree Paxos (Lamport, "Paxos Made Simple"), with every vertex an acceptor. A ballot's questions go
//! down the control tree and the answers are combined on the way up; whoever loses a vertex asks that vertex's
//! children itself. See [`Votes::is_quorum`] for what is enough. A vertex joins an heir only if it is the last
//! proposal that it accepted.
//!
//! No wait is endless. A vertex waits only for those it has asked and for a *leader*: whoever asked it, or before
//! any ballot a lower vertex that it has woken. One that loses its leaders starts a higher ballot, and losses are
//! final, so there are only so many ballots. The highest is ignored by nobody, and ends. A vertex that knows the
//! outcome, or leaves, tells every vertex that it has dealt with, which takes in all who may be waiting for it.

use std::iter::successors;

use outboard_proto::{Fault, Misuse};

use super::{MILLISECOND, NEVER, Standing, Team, Turn};
use crate::control::{self, Ballot, Loss, Message, Proposal, RankSet, Vote, Votes};
use crate::{Effects, Nanos};

/// Once the patience has run out, a vertex that is waited for must answer a ping within this time. Drivers inside
/// ranks have no heartbeats, and stand still with their rank.
const PING_PERIOD: Nanos = 5000 * MILLISECOND;

/// A patience that is shorter by less than this is not passed on.
const PATIENCE_STEP: Nanos = 100 * MILLISECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Decided(u64),
    /// The ballot had this many voters.
    Refused(u32),
}

/// This vertex's share in one phase of the ballot that it has promised.
#[derive(Default)]
struct Phase {
    accepting: bool,
    /// Vertices whose subtrees have not answered.
    awaited: Vec<u32>,
    votes: Votes,
    /// Whether `votes` is whole, this vertex's own included.
    is_whole: bool,
    /// Who has asked, and has had no answer. There are several if one has gone around another.
    askers: Vec<u32>,
}

pub(super) struct Shrink {
    /// By local rank: whether it has called, and its request while that is open.
    callers: Vec<(bool, Option<u32>)>,
    /// When ranks that have not called are left out.
    patience_ends: Nanos,
    leaders: Vec<u32>,
    promised: Option<Ballot>,
    accepted: Option<(Ballot, Proposal)>,
    phase: Phase,
    outcome: Option<Outcome>,
    /// Whether the heir has been handed to the engine, and with it this team's reserve of slots.
    bequeathed: bool,
    ping_due: Nanos,
    pinged: Vec<u32>,
}

impl Shrink {
    /// Every vertex that this one is waiting for.
    fn awaited(&self) -> Vec<u32> {
        [&self.leaders[..], &self.phase.awaited].concat()
    }
}

/// A shrunk team that has ranks here.
pub(crate) struct Heir {
    pub proposal: Proposal,
    pub fabric_takes_any_memory: bool,
    /// The request of each of its local ranks, or `None` for one that has died since it called.
    pub requests: Vec<Option<u32>>,
}

impl Team {
    fn shrinking(&mut self) -> &mut Shrink {
        let locals = self.members.len();
        self.shrink.get_or_insert_with(|| {
            Box::new(Shrink {
                callers: vec![(false, None); locals],
                patience_ends: NEVER,
                leaders: Vec::new(),
                promised: None,
                accepted: None,
                phase: Phase::default(),
                outcome: None,
                bequeathed: false,
                ping_due: 0,
                pinged: Vec::new(),
            })
        })
    }

    /// The id of its heir, if that is known here.
    pub(super) fn heir_id(&self) -> Option<u64> {
        match self.shrink.as_ref()?.outcome? {
            Outcome::Decided(id) => Some(id),
            Outcome::Refused(_) => None,
        }
    }

    /// Whether this vertex has accepted, as its heir, a team with this id.
    pub fn expects_heir(&self, id: u64) -> bool {
        let Some(shrink) = &self.shrink else { return false };
        !shrink.bequeathed && shrink.accepted.as_ref().is_some_and(|(_, proposal)| proposal.id == id)
    }

    /// The ranks of its heir as bits, or nothing unless this vertex is in the heir.
    pub fn survivors(&self) -> &[u8] {
        let shrink = self.shrink.as_ref().filter(|shrink| shrink.bequeathed);
        shrink.and_then(|shrink| shrink.accepted.as_ref()).map_or(&[], |(_, proposal)| &proposal.ranks.0)
    }

    /// False once it has an heir and holds no slot, so that the heir fits even a full pool.
    pub fn holds_reserve(&self) -> bool {
        self.slots > 0 || self.shrink.as_ref().is_none_or(|shrink| !shrink.bequeathed)
    }

    /// The heir, once, if it is decided and has ranks here.
    pub fn bequeath(&mut self) -> Option<Heir> {
        self.heir_id().filter(|&id| self.expects_heir(id))?;
        let shrink = self.shrink.as_mut()?;
        let (_, proposal) = shrink.accepted.as_ref()?;
        let callers = self.members.iter().zip(&mut shrink.callers);
        let stayers = callers.filter(|(member, _)| proposal.ranks.contains(member.rank));
        let requests: Vec<_> = stayers.map(|(_, (_, request))| request.take()).collect();
        shrink.bequeathed = !requests.is_empty();
        let fabric_takes_any_memory = self.fabric_takes_any_memory;
        shrink.bequeathed.then(|| Heir { proposal: proposal.clone(), fabric_takes_any_memory, requests })
    }

    /// The vertices that may start a ballot for this one, best first. Its ancestors in a binomial tree come
    /// last; they keep a block of vertices that is cut off from the root from all starting their own.
    fn superiors(&self) -> impl Iterator<Item = u32> + use<> {
        let binomial = successors(Some(self.vertex), |&v| Some(v & v.checked_sub(1)?)).skip(1);
        successors(control::parent(self.vertex), |&v| control::parent(v)).chain(binomial)
    }
}

impl<E: Effects> Turn<'_, E> {
    /// Takes a rank's call of shrink. A `patience_ms` of 0 waits for ever.
    pub fn shrink(&mut self, local: u32, request: u32, patience_ms: u32) {
        let rank = self.team.members[local as usize].rank;
        self.abort(rank);
        let caller = &mut self.team.shrinking().callers[local as usize];
        if caller.0 {
            return self.effects.complete(request, Err(&Fault::Misuse { rank, misuse: Misuse::OutOfTurn }));
        }
        *caller = (true, Some(request));
        self.limit_patience((patience_ms != 0).then_some(patience_ms));
    }

    /// Ends the shrink of a rank that has died or closed the team.
    pub(super) fn withdraw_from_shrink(&mut self, local: u32) {
        if let Some(request) = self.team.shrink.as_mut().and_then(|s| s.callers[local as usize].1.take()) {
            self.effects.complete(request, Err(&Fault::Excluded));
        }
    }

    fn limit_patience(&mut self, patience_ms: Option<u32>) {
        let ends = patience_ms.map_or(NEVER, |ms| self.now + Nanos::from(ms) * MILLISECOND);
        let shrink = self.team.shrinking();
        let is_news = ends.saturating_add(PATIENCE_STEP) < shrink.patience_ends;
        shrink.patience_ends = shrink.patience_ends.min(ends);
        // The ballot may have passed here with more, or with no limit.
        if is_news && shrink.outcome.is_none() {
            shrink.awaited().into_iter().for_each(|vertex| self.say(vertex, Vote::Wake { patience_ms }));
        }
    }

    fn patience_ms(&mut self) -> Option<u32> {
        let ends = self.team.shrinking().patience_ends;
        (ends != NEVER).then(|| (ends.saturating_sub(self.now) / MILLISECOND) as u32)
    }

    fn say(&mut self, vertex: u32, vote: Vote) {
        self.tell_of_fault(vertex);
        self.tell(vertex, &Message::Shrink(vote));
    }

    pub(super) fn receive_vote(&mut self, from: u32, vote: Vote) {
        let is_fenced = self.team.contacts.lost(from).is_some();
        let shrink = self.team.shrinking();
        let (promised, phase) = (shrink.promised, &mut shrink.phase);
        shrink.pinged.retain(|&vertex| vertex != from);
        match (vote, shrink.outcome) {
            (Vote::Decided(id), _) => self.learn_of_heir(id),
            (Vote::Refused(ballot, voters), None) if promised == Some(ballot) => self.give_up(ballot, voters),
            (Vote::Refused(..) | Vote::Out, _) => self.team.contacts.lose(from, Loss::Unreachable),
            (_, Some(Outcome::Decided(id))) => self.say(from, Vote::Decided(id)),
            (_, Some(Outcome::Refused(_))) => self.say(from, Vote::Out),
            _ if is_fenced => self.say(from, Vote::Out),
            (Vote::Ping, _) => self.say(from, Vote::Pong),
            (Vote::Pong, _) => {}
            (Vote::Wake { patience_ms }, _) => self.limit_patience(patience_ms),
            // The sender of a lower ballot hears from this vertex when the higher one has ended.
            (Vote::Prepare { ballot, .. } | Vote::Accept(ballot, _), _)
                if promised.is_some_and(|promised| promised.beats(ballot)) => {}
            (Vote::Prepare { ballot, patience_ms }, _) if promised != Some(ballot) => {
                self.limit_patience(patience_ms);
                self.start_phase(ballot, None);
                self.follow(from);
            }
            (Vote::Prepare { .. }, _) if phase.accepting => {}
            (Vote::Prepare { .. }, _) => self.follow(from),
            (Vote::Accept(ballot, _), _) if promised == Some(ballot) && phase.accepting => self.follow(from),
            (Vote::Accept(ballot, proposal), _) if promised == Some(ballot) && phase.is_whole => {
                self.start_phase(ballot, Some(proposal));
                self.follow(from);
            }
            // The proposal was made without this vertex's promise.
            (Vote::Accept(..), _) => self.say(from, Vote::Out),
            (Vote::Promised(ballot, votes), _) => self.count(from, ballot, false, votes),
            (Vote::Accepted(ballot, votes), _) => self.count(from, ballot, true, votes),
        }
    }

    fn follow(&mut self, vertex: u32) {
        let shrink = self.team.shrinking();
        for list in [&mut shrink.leaders, &mut shrink.phase.askers] {
            list.extend((!list.contains(&vertex)).then_some(vertex));
        }
    }

    fn count(&mut self, from: u32, ballot: Ballot, accepting: bool, votes: Votes) {
        let Shrink { promised, phase, .. } = self.team.shrinking();
        let is_current = (*promised, phase.accepting) == (Some(ballot), accepting);
        if let Some(index) = phase.awaited.iter().position(|&vertex| vertex == from).filter(|_| is_current) {
            phase.awaited.swap_remove(index);
            phase.votes.merge(votes);
        }
    }

    /// Promises `ballot`, or accepts its `proposal`, and passes the question on.
    fn start_phase(&mut self, ballot: Ballot, proposal: Option<Proposal>) {
        let (vertex, vertices) = (self.team.vertex, self.team.layout.vertices());
        let shrink = self.team.shrinking();
        (shrink.promised, shrink.leaders) = (Some(ballot), Vec::new());
        shrink.phase = Phase { accepting: proposal.is_some(), ..Phase::default() };
        if let Some(proposal) = proposal {
            shrink.accepted = Some((ballot, proposal));
        }
        let root = (ballot.vertex == vertex).then_some(0);
        for vertex in root.into_iter().chain(control::children(vertex, vertices)) {
            self.ask(vertex, ballot);
        }
    }

    /// Puts the phase's question to the subtree of `vertex`. That of the ballot's own vertex is asked by it.
    fn ask(&mut self, vertex: u32, ballot: Ballot) {
        if vertex == ballot.vertex {
            return;
        }
        if let Some(loss) = self.team.contacts.lost(vertex) {
            let votes = &mut self.team.shrinking().phase.votes;
            votes.dead = votes.dead.saturating_add((loss == Loss::Dead).into());
            let children = control::children(vertex, self.team.layout.vertices());
            return children.for_each(|child| self.ask(child, ballot));
        }
        let patience_ms = self.patience_ms();
        let shrink = self.team.shrinking();
        shrink.phase.awaited.push(vertex);
        let question = match &shrink.accepted {
            Some((_, proposal)) if shrink.phase.accepting => Vote::Accept(ballot, proposal.clone()),
            _ => Vote::Prepare { ballot, patience_ms },
        };
        self.say(vertex, question);
    }

    /// Does what the events since the last turn allow. True if there is more that needs no event.
    #[cold]
    pub(super) fn advance_shrink(&mut self) -> bool {
        if self.team.shrinking().outcome.is_some() {
            self.turn_away();
            return false;
        }
        self.ping();
        self.find_leader();
        let Some(ballot) = self.team.shrinking().promised else { return false };
        for vertex in std::mem::take(&mut self.team.shrinking().phase.awaited) {
            match self.team.contacts.lost(vertex) {
                Some(_) => self.ask(vertex, ballot),
                None => self.team.shrinking().phase.awaited.push(vertex),
            }
        }
        if !self.complete_votes() {
            return false;
        }
        let phase = &mut self.team.shrinking().phase;
        let (accepting, askers, votes) =
            (phase.accepting, std::mem::take(&mut phase.askers), phase.votes.clone());
        if ballot.vertex == self.team.vertex {
            self.conclude_phase(ballot, accepting, votes);
            return true;
        }
        let answer = if accepting { Vote::Accepted(ballot, votes) } else { Vote::Promised(ballot, votes) };
        askers.into_iter().for_each(|vertex| self.say(vertex, answer.clone()));
        false
    }

    fn ping(&mut self) {
        let shrink = self.team.shrinking();
        if self.now >= shrink.patience_ends.max(shrink.ping_due) {
            shrink.ping_due = self.now + PING_PERIOD;
            let awaited = shrink.awaited();
            for vertex in std::mem::replace(&mut shrink.pinged, awaited.clone()) {
                self.team.contacts.lose(vertex, Loss::Unreachable);
            }
            awaited.into_iter().for_each(|vertex| self.say(vertex, Vote::Ping));
        }
        let shrink = self.team.shrinking();
        let due = shrink.patience_ends.max(shrink.ping_due);
        self.team.wake_at(due);
    }

    fn find_leader(&mut self) {
        let (vertex, mut leaders) = (self.team.vertex, std::mem::take(&mut self.team.shrinking().leaders));
        leaders.retain(|&leader| self.team.contacts.lost(leader).is_none());
        let superior = self.team.superiors().find(|&superior| self.team.contacts.lost(superior).is_none());
        let shrink = self.team.shrinking();
        shrink.leaders = leaders;
        match (shrink.promised, superior) {
            _ if !shrink.leaders.is_empty() => {}
            (Some(ballot), _) if ballot.vertex == vertex => {}
            (None, Some(superior)) => {
                shrink.leaders.push(superior);
                let patience_ms = self.patience_ms();
                self.say(superior, Vote::Wake { patience_ms });
            }
            (promised, _) => {
                let round = promised.map_or(0, |ballot| ballot.round.saturating_add(1));
                self.start_phase(Ballot { round, vertex }, None);
            }
        }
    }

    /// Adds this vertex's vote, once its subtree has answered, its ranks have called and it holds no slot; or
    /// without the last two when the patience has ended. True if the votes are whole.
    fn complete_votes(&mut self) -> bool {
        let team = &mut *self.team;
        let Some(Shrink { callers, patience_ends, accepted, phase, .. }) = team.shrink.as_deref_mut() else {
            return false;
        };
        let mut ranks = team.members.iter().zip(&*callers);
        let have_called = ranks.all(|(member, (called, _))| *called || member.standing != Standing::Joined);
        let is_ready = (have_called && team.working + team.on_wire == 0) || self.now >= *patience_ends;
        if !phase.is_whole && phase.awaited.is_empty() && is_ready {
            let mut own = Votes { voters: 1, ..Votes::default() };
            if !phase.accepting {
                own.accepted = accepted.clone();
                let waiting =
                    team.members.iter().zip(&*callers).filter(|(_, (_, request))| request.is_some());
                waiting.for_each(|(member, _)| own.ranks.insert(member.rank));
            }
            phase.votes.merge(own);
            phase.is_whole = true;
        }
        phase.is_whole
    }

    fn conclude_phase(&mut self, ballot: Ballot, accepting: bool, votes: Votes) {
        if !votes.is_quorum(self.team.layout.vertices()) {
            self.give_up(ballot, votes.voters);
        } else if let (true, Some((_, Proposal { id, .. }))) = (accepting, &self.team.shrinking().accepted) {
            let id = *id;
            self.learn_of_heir(id);
        } else {
            let fresh = |ranks: RankSet| Proposal::new(self.team.layout.spec(), ballot, ranks);
            let proposal = votes.accepted.map_or_else(|| fresh(votes.ranks), |(_, proposal)| proposal);
            self.start_phase(ballot, Some(proposal));
        }
    }

    /// Takes word that the proposal with this id is the heir.
    pub fn learn_of_heir(&mut self, id: u64) {
        self.end_shrink(Outcome::Decided(id), Vote::Decided(id));
    }

    fn give_up(&mut self, ballot: Ballot, voters: u32) {
        self.team.shrinking().accepted = None;
        self.end_shrink(Outcome::Refused(voters), Vote::Refused(ballot, voters));
    }

    fn end_shrink(&mut self, outcome: Outcome, word: Vote) {
        if self.team.shrinking().outcome.is_none() {
            self.team.shrinking().outcome = Some(outcome);
            self.team.listeners().into_iter().for_each(|vertex| self.say(vertex, word.clone()));
        }
    }

    /// Answers the ranks that get no heir.
    fn turn_away(&mut self) {
        let agents = self.team.layout.vertices();
        let shrink = self.team.shrinking();
        let fault = match shrink.outcome {
            Some(Outcome::Refused(reached)) => Fault::NoQuorum { reached, agents },
            _ => Fault::Excluded,
        };
        for request in shrink.callers.iter_mut().filter_map(|(_, request)| request.take()) {
            self.effects.complete(request, Err(&fault));
        }
    }
}
