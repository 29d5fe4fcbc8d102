//! Deadlines, and the census that finds out who is late before a timeout fails the team.

use outboard_proto::{Fault, Ranks};

use super::{MILLISECOND, NEVER, Turn};
use crate::control::{Message, Overdue, Tally};
use crate::{Effects, Nanos};

/// A neighbour that has not joined the census by now is taken to be late itself: its driver may be inside a rank
/// that makes no calls.
const JOIN_PATIENCE: Nanos = 2000 * MILLISECOND;
/// After this long the census ends with what it has.
const REPORT_PATIENCE: Nanos = 6000 * MILLISECOND;

pub(super) struct Census {
    overdue: Overdue,
    timeout_ms: u32,
    since: Nanos,
    /// Whether a deadline here started it.
    is_own: bool,
    /// The neighbours that have not said that they take part.
    mute: Vec<u32>,
    late: Tally<Ranks>,
}

impl<E: Effects> Turn<'_, E> {
    pub(super) fn check_deadlines(&mut self) {
        let team = &mut *self.team;
        if let Some((due, fault)) = team.doom.clone() {
            if due <= self.now {
                return self.fail(fault);
            }
            team.wake_at(due);
        }
        if team.census.is_some() {
            return self.move_census();
        }
        // The clocks of held operations stand still.
        let running = if team.held { 0 } else { team.operations.len() as u64 };
        for operation in team.oldest..team.oldest + running {
            let (deadline, timeout_ms) =
                (team.operation(operation).deadline, team.operation(operation).timeout_ms);
            let is_open =
                |member: &super::Member| member.part(operation).is_some_and(|p| p.request.is_some());
            if !team.members.iter().any(is_open) {
                team.operation_mut(operation).deadline = NEVER;
            } else if deadline <= self.now {
                return self.start_census(Overdue::Operation(operation), timeout_ms, None);
            } else {
                team.wake_at(deadline);
            }
        }
        match self.team.pause.deadline() {
            Some((due, call, timeout_ms)) if due <= self.now => {
                self.start_census(Overdue::Pause(call), timeout_ms, None)
            }
            Some((due, ..)) => self.team.wake_at(due),
            None => {}
        }
    }

    /// Starts a census, or joins that of a neighbour. The one for the earliest operation displaces the others.
    #[cold]
    pub(super) fn start_census(&mut self, overdue: Overdue, timeout_ms: u32, from: Option<u32>) {
        let team = &mut *self.team;
        if team.census.as_ref().is_none_or(|census| overdue < census.overdue) {
            let is_late = |local: &usize| match overdue {
                Overdue::Operation(operation) => team.members[*local].posted() <= operation,
                Overdue::Pause(call) => team.pause.calls(*local) <= call,
            };
            let mut late = Tally::new(team.neighbours());
            late.own = Some((0..team.members.len()).filter(is_late).map(|l| team.members[l].rank).collect());
            let mute = team.neighbours().collect();
            team.census = Some(Box::new(Census {
                overdue,
                timeout_ms,
                since: self.now,
                is_own: from.is_none(),
                mute,
                late,
            }));
            for vertex in team.neighbours() {
                self.tell(vertex, &Message::Overdue(overdue, timeout_ms));
            }
        }
        if let Some(census) = self.team.census.as_mut().filter(|census| census.overdue == overdue) {
            census.mute.retain(|&vertex| Some(vertex) != from);
        }
        self.move_census();
    }

    pub(super) fn hear_late(&mut self, from: u32, overdue: Overdue, ranks: Ranks) {
        if let Some(census) = self.team.census.as_mut().filter(|census| census.overdue == overdue) {
            census.late.hear(from, ranks);
            self.move_census();
        }
    }

    fn move_census(&mut self) {
        let Some(mut census) = self.team.census.take() else { return };
        let Census { overdue, timeout_ms, since, .. } = *census;
        if self.now >= since + JOIN_PATIENCE {
            for vertex in census.mute.drain(..) {
                census.late.hear(vertex, self.team.layout.served_by(vertex));
            }
        }
        if self.now >= since + REPORT_PATIENCE {
            self.team.neighbours().for_each(|vertex| census.late.hear(vertex, Ranks::default()));
        }
        // A vertex that finds nobody late may have been the late one, and the others' verdict is then on its way.
        let is_final =
            |late: &Ranks| late.count() > 0 || census.is_own || self.now >= since + REPORT_PATIENCE;
        if let Some(late) = census.late.total().filter(is_final) {
            return self.fail(match overdue {
                Overdue::Operation(operation) => Fault::Timeout { operation, timeout_ms, late },
                Overdue::Pause(call) => Fault::QuiesceTimeout { resuming: call % 2 == 1, timeout_ms, late },
            });
        }
        while let Some((vertex, late)) = census.late.next_report() {
            self.tell(vertex, &Message::Late(overdue, late));
        }
        self.team.wake_at(since + if census.mute.is_empty() { REPORT_PATIENCE } else { JOIN_PATIENCE });
        self.team.census = Some(census);
    }
}
