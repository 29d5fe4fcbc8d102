//! Adds one non-blocking call to the [habits](crate::habits) of its communicator.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use outboard::Collective;
use outboard_mpi_formats::{Form, has_agreed_size};

use crate::abi::Request;
use crate::arguments::Arguments;
use crate::communicator::Communicator;
use crate::habits::Habits;
use crate::layer::Layer;
use crate::request_timer::Post;

pub struct HabitSample {
    habits: Arc<Habits>,
    collective: Collective,
    bytes: u64,
    /// When the call began, if it is large enough for its overlap to matter.
    start: Option<Instant>,
}

impl HabitSample {
    /// Returns `None` if the collective's habit decides nothing.
    ///
    /// # Safety
    /// The arguments must be those of a non-blocking call on `communicator` that is being made.
    #[inline]
    pub unsafe fn begin(layer: &Layer, arguments: &Arguments, communicator: &Communicator) -> Option<Self> {
        let collective = arguments.collective;
        let comm_rank = communicator
            .comm_rank
            .ok()
            .filter(|_| communicator.depends_on_habit(&layer.policy, collective))?;
        // SAFETY: the caller's promise, and only an intra-communicator has a `CommRank`.
        let bytes = unsafe { arguments.flow(comm_rank) }.map_or(0, |flow| flow.bytes(collective));
        let (habits, thresholds) = (communicator.habits.clone(), communicator.thresholds(&layer.policy));
        // This rank's part of a large call may be small.
        let usual =
            habits.get(collective).filter(|_| !has_agreed_size(collective)).map_or(0, |habit| habit.bytes);
        let is_timed = thresholds.depends_on_overlap(collective)
            && bytes.max(usual) >= thresholds.get(collective, Form::Nonblocking).0;
        Some(Self { habits, collective, bytes, start: is_timed.then(Instant::now) })
    }

    /// Counts the call, which was offloaded or has been accepted by MPI, and times it further if it has a request.
    #[inline]
    pub fn end(self, layer: &Layer, is_offloaded: bool, request: Option<Request>) {
        self.habits.count(self.collective, self.bytes, is_offloaded);
        if let Some((start, request)) = self.start.zip(request) {
            let post = Post { request, is_persistent: false, start, end: Instant::now() };
            layer.habit_timer.record_post(post, (self.habits, self.collective));
        }
    }
}
