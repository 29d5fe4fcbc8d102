//! Quiesce and resume.
//!
//! They are four steps, each a [`Tally`] over the control tree, so no vertex waits for another before it speaks:
//!
//! 1. *Agree*: once its ranks have called, a vertex says how many operations they have posted.
//! 2. *Drain*: it finishes those that all ranks have posted. Then it is *held*: it starts no step and sends no
//!    data. It reports when all that it has sent has arrived.
//! 3. *Count*: nothing moves any more, so it can say what its ranks have completed. The quiesce ends.
//! 4. *Resume*: once its ranks have called, it says so. It stays held until every rank has.

use outboard_proto::{Fault, Misuse, QuiesceReport};

use super::{MILLISECOND, NEVER, Standing, Team, Turn};
use crate::control::{Counts, Merge, Message, Tally};
use crate::graph::{State, Step};
use crate::{Answer, Effects, Nanos};

const AGREE: u64 = 0;
const DRAIN: u64 = 1;
const COUNT: u64 = 2;
const STEPS: u64 = 4;

/// A local rank.
#[derive(Clone, Copy, Default)]
struct Caller {
    /// Its calls of quiesce and of resume, which alternate.
    calls: u64,
    request: Option<u32>,
    since: Nanos,
    timeout_ms: u32,
}

#[derive(Default)]
pub(super) struct Pause {
    /// Whether anything is under way.
    pub active: bool,
    /// Counted over the team's life.
    step: u64,
    /// Every quiesce that starts before this step has been announced to the neighbours.
    announced: u64,
    /// For this step and for the next, which a neighbour may have reached.
    tallies: [Option<Tally<Counts>>; 2],
    /// By local rank. Empty until the first quiesce.
    callers: Vec<Caller>,
    drained: u64,
    agreed_at: Nanos,
    held_at: Nanos,
    /// The peers that have not answered `Flush`, or `None` before it is sent.
    unflushed: Option<Vec<u32>>,
}

impl Pause {
    pub fn calls(&self, local: usize) -> u64 {
        self.callers.get(local).map_or(0, |caller| caller.calls)
    }

    pub fn flushed(&mut self, vertex: u32) {
        self.unflushed.iter_mut().for_each(|peers| peers.retain(|&other| other != vertex));
    }

    pub fn is_calling(&self, local: usize) -> bool {
        self.callers.get(local).is_some_and(|caller| caller.request.is_some())
    }

    pub fn take_requests(&mut self) -> impl Iterator<Item = u32> {
        self.callers.iter_mut().filter_map(|caller| caller.request.take())
    }

    /// A rank that closes a quiesced team has resumed it.
    pub fn close(&mut self, local: usize) {
        if let Some(caller) = self.callers.get_mut(local) {
            caller.calls = caller.calls.next_multiple_of(2);
        }
    }

    /// The earliest deadline of a call, the call's number and its timeout.
    pub fn deadline(&self) -> Option<(Nanos, u64, u32)> {
        let timed = self.callers.iter().filter(|caller| caller.request.is_some() && caller.timeout_ms != 0);
        timed.map(|c| (c.since + Nanos::from(c.timeout_ms) * MILLISECOND, c.calls - 1, c.timeout_ms)).min()
    }
}

impl Team {
    fn tally(&mut self, ahead: usize) -> &mut Tally<Counts> {
        let neighbours = self.neighbours();
        self.pause.tallies[ahead].get_or_insert_with(|| Tally::new(neighbours))
    }

    fn counts(&self) -> Counts {
        let of = |member: &super::Member| {
            let ahead =
                member.parts.iter().rposition(|part| part.request.is_none()).map_or(0, |last| last + 1);
            let (posted, most_completed) = (member.posted(), member.first + ahead as u64);
            Counts { least_posted: posted, most_posted: posted, most_completed }
        };
        let mut counts = of(&self.members[0]);
        self.members.iter().for_each(|member| counts.merge(&of(member)));
        counts
    }
}

impl<E: Effects> Turn<'_, E> {
    /// Takes a rank's call of quiesce or of resume.
    pub fn pause(&mut self, local: u32, resumes: bool, request: u32, timeout_ms: u32) {
        let team = &mut *self.team;
        if let Some(fault) = &team.fault {
            return self.effects.complete(request, Err(fault));
        }
        team.pause.callers.resize(team.members.len(), Caller::default());
        let caller = &mut team.pause.callers[local as usize];
        if caller.request.is_some() || caller.calls % 2 != u64::from(resumes) {
            let rank = team.members[local as usize].rank;
            return self.effects.complete(request, Err(&Fault::Misuse { rank, misuse: Misuse::OutOfTurn }));
        }
        *caller = Caller { calls: caller.calls + 1, request: Some(request), since: self.now, timeout_ms };
        team.wake_at(team.pause.deadline().map_or(NEVER, |(due, ..)| due));
        if !resumes {
            self.announce_pause(self.team.pause.step);
        }
    }

    /// Spreads word of a quiesce, so that a vertex whose ranks have closed instead can object.
    pub(super) fn announce_pause(&mut self, step: u64) {
        let pause = &mut self.team.pause;
        if (pause.announced..=pause.step + 1).contains(&step) {
            (pause.announced, pause.active) = (step + 1, true);
            for vertex in self.team.neighbours() {
                self.tell(vertex, &Message::Pausing(step));
            }
        }
    }

    pub(super) fn hear_counts(&mut self, from: u32, step: u64, counts: Counts) {
        match step.checked_sub(self.team.pause.step) {
            Some(ahead @ (0 | 1)) => self.team.tally(ahead as usize).hear(from, counts),
            _ => self.fail_on_protocol(from),
        }
    }

    /// A turn of a team that is in a quiesce. True if there is more that needs no event.
    #[cold]
    pub(super) fn advance_pause(&mut self) -> bool {
        let more = !self.team.held && self.advance();
        if self.team.fault.is_some() {
            return false;
        }
        if self.team.tally(0).own.is_none() && self.has_done_step() {
            self.team.tally(0).own = Some(self.team.counts());
        }
        while let Some((vertex, counts)) = self.team.tally(0).next_report() {
            self.tell(vertex, &Message::Paused(self.team.pause.step, counts));
        }
        let Some(total) = self.team.tally(0).total() else { return more };
        self.end_step(total);
        true
    }

    fn has_done_step(&mut self) -> bool {
        let team = &mut *self.team;
        let calls = team.pause.step / STEPS * 2;
        let have_called = |calls: u64| (0..team.members.len()).all(|local| team.pause.calls(local) >= calls);
        match team.pause.step % STEPS {
            AGREE => {
                let has_closed = |(local, member): &(usize, &super::Member)| {
                    member.standing == Standing::Closing && team.pause.calls(*local) <= calls
                };
                let Some((_, closed)) = team.members.iter().enumerate().find(has_closed) else {
                    return have_called(calls + 1);
                };
                let fault = Fault::RankLeft { rank: closed.rank, operation: closed.posted() - 1 };
                self.fail(fault);
                false
            }
            DRAIN => self.drain(),
            COUNT => true,
            _ => have_called(calls + 2),
        }
    }

    fn drain(&mut self) -> bool {
        if !self.team.held && self.team.oldest >= self.team.pause.drained {
            (self.team.held, self.team.pause.held_at) = (true, self.now);
            self.team.pause.unflushed = None;
        }
        let is_sending =
            |id| self.graph[id].state == State::OnWire && matches!(self.graph[id].step, Step::Send { .. });
        // `Flush` could pass a put that has not finished.
        if self.team.held
            && self.team.pause.unflushed.is_none()
            && !self.graph.of_team(self.team.key).into_iter().any(is_sending)
        {
            self.team.pause.unflushed = Some(self.team.listeners());
            for vertex in self.team.listeners() {
                self.tell(vertex, &Message::Flush);
            }
        }
        self.team.held
            && self.team.pause.unflushed.as_ref().is_some_and(Vec::is_empty)
            && self.team.working == 0
    }

    fn end_step(&mut self, total: Counts) {
        let team = &mut *self.team;
        let pause = &mut team.pause;
        pause.tallies = [pause.tallies[1].take(), None];
        pause.step += 1;
        match (pause.step - 1) % STEPS {
            AGREE => (pause.drained, pause.agreed_at) = (total.least_posted, self.now),
            DRAIN => {}
            COUNT => {
                for caller in &mut pause.callers {
                    let report = QuiesceReport {
                        drained: pause.drained,
                        most_posted: total.most_posted,
                        most_completed: total.most_completed,
                        agree_ns: pause.agreed_at.saturating_sub(caller.since),
                        drain_ns: self.now - pause.agreed_at,
                    };
                    if let Some(request) = caller.request.take() {
                        self.effects.answer(request, Answer::Quiesced(report));
                    }
                }
            }
            _ => {
                pause.take_requests().for_each(|request| self.effects.complete(request, Ok(())));
                (pause.active, team.held) = (pause.announced > pause.step, false);
                for operation in &mut team.operations {
                    let held_for = self.now - pause.held_at.max(operation.since);
                    operation.deadline = operation.deadline.saturating_add(held_for);
                }
                team.wake_at(self.now);
                for number in team.oldest..team.writing {
                    if number >= self.team.oldest {
                        self.settle(number);
                    }
                }
                self.resume_channels();
            }
        }
    }
}
