//! When a team next needs attention without an event.

use outboard_proto::Fault;

use crate::time::{NEVER, Nanos};

pub(super) struct Timers {
    /// No timer of the team is due before this. It may be too early: [`reset`](Self::reset) and the checks
    /// that follow it work out the true time again.
    earliest: Nanos,
    /// When the signature log's next batch is to be sent.
    signatures_due: Nanos,
    /// A fault that fails the team at the given time, unless the team has ended by then.
    deferred_fault: Option<(Nanos, Fault)>,
}

impl Default for Timers {
    fn default() -> Self {
        Self { earliest: NEVER, signatures_due: NEVER, deferred_fault: None }
    }
}

impl Timers {
    #[inline]
    pub fn earliest(&self) -> Nanos {
        self.earliest
    }

    #[inline]
    pub fn wake_at(&mut self, time: Nanos) {
        self.earliest = self.earliest.min(time);
    }

    /// Forgets the wake-up time. Every timer that is still running must then ask for its time again.
    pub fn reset(&mut self) {
        self.earliest = NEVER;
    }

    #[inline]
    pub fn send_signatures_by(&mut self, time: Nanos) {
        self.signatures_due = self.signatures_due.min(time);
        self.wake_at(time);
    }

    /// Stops the signatures' timer and returns true if it is due. Otherwise asks for its time again.
    pub fn take_due_signatures(&mut self, now: Nanos) -> bool {
        let is_due = now >= self.signatures_due;
        if is_due {
            self.signatures_due = NEVER;
        }
        self.wake_at(self.signatures_due);
        is_due
    }

    /// Arranges for the team to fail at `time`, unless another fault is deferred already.
    pub fn defer_fault(&mut self, time: Nanos, fault: Fault) {
        let (due, _) = *self.deferred_fault.get_or_insert((time, fault));
        self.wake_at(due);
    }

    /// Takes the deferred fault if it is due by `now`. Otherwise asks for its time again.
    pub fn take_due_fault(&mut self, now: Nanos) -> Option<Fault> {
        let due = self.deferred_fault.take_if(|(due, _)| *due <= now);
        self.wake_at(self.deferred_fault.as_ref().map_or(NEVER, |(due, _)| *due));
        due.map(|(_, fault)| fault)
    }

    /// Takes the deferred fault before its time.
    pub fn take_deferred_fault(&mut self) -> Option<Fault> {
        self.deferred_fault.take().map(|(_, fault)| fault)
    }
}
