//! The virtual clock, and the queue of the events that are due.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use outboard_engine::Nanos;
use slab::Slab;

/// Events in the order of their times, and those at the same time in the order in which they were scheduled.
pub(super) struct EventQueue<E> {
    pub now: Nanos,
    scheduled: u64,
    due: BinaryHeap<Reverse<(Nanos, u64, usize)>>,
    events: Slab<E>,
}

impl<E> EventQueue<E> {
    pub fn new() -> Self {
        Self { now: 0, scheduled: 0, due: BinaryHeap::new(), events: Slab::new() }
    }

    pub fn schedule(&mut self, time: Nanos, event: E) {
        self.scheduled += 1;
        self.due.push(Reverse((time.max(self.now), self.scheduled, self.events.insert(event))));
    }

    /// How many events are due.
    pub fn len(&self) -> usize {
        self.due.len()
    }

    /// Moves on to the next event, unless that is after `limit`.
    pub fn next(&mut self, limit: Nanos) -> Option<E> {
        let &Reverse((time, _, key)) = self.due.peek().filter(|next| next.0.0 <= limit)?;
        self.due.pop();
        self.now = time;
        Some(self.events.remove(key))
    }
}
