//! Runs the schedules of a team's operations, one round at a time and one operation after another.

use outboard_proto::{Fault, WireSignature};

use super::TeamIdentity;
use crate::graph::{Graph, StepId};
use crate::ids::Node;
use crate::operations::OperationQueue;
use crate::round::{Round, RoundOutput};
use crate::schedule::{self, Cursor, Plan, ScheduleContext};

#[derive(Default)]
pub(super) struct Scheduler {
    /// The operation that gets the next round. All earlier ones have had their last.
    operation: u64,
    /// That operation's plan and how far its schedule has come, once it has had a round.
    started: Option<(Plan, Cursor)>,
    /// The plan of the last signature. Applications repeat signatures, so this saves a search of the tuning
    /// rules.
    cached_plan: Option<(WireSignature, Plan)>,
    output: RoundOutput,
}

impl Scheduler {
    /// The number of the operation that gets the next round.
    #[inline]
    pub fn operation(&self) -> u64 {
        self.operation
    }

    /// Makes a scheduler that has had no operation start with this one.
    pub fn skip_to(&mut self, operation: u64) {
        self.operation = operation;
    }

    /// Whether that operation has had a round already.
    #[inline]
    pub fn is_mid_operation(&self) -> bool {
        self.started.is_some()
    }

    /// Whether the next round depends on words that a step has yet to read.
    #[inline]
    pub fn awaits_words(&self) -> bool {
        self.output.open_reads != 0
    }

    /// The next step to admit.
    #[inline]
    pub fn next_step(&self) -> Option<StepId> {
        self.output.steps.front().copied()
    }

    /// The values of the round being admitted that the next round sends, each with its receiver.
    #[inline]
    pub fn later_sends(&self) -> &[(StepId, Node)] {
        &self.output.later_sends
    }

    /// Notes that the [next step](Self::next_step) has been admitted.
    #[inline]
    pub fn step_admitted(&mut self) {
        self.output.steps.pop_front();
    }

    /// Counts a `ReadWords` step as done, and returns the `count` words from `first` on, for the caller to
    /// fill.
    pub fn words_to_fill(&mut self, first: usize, count: usize) -> &mut [u64] {
        self.output.open_reads -= 1;
        &mut self.output.words[first..][..count]
    }

    /// Adds the steps of the next round to `graph`, and returns the fault if the schedule has rejected the
    /// operation. The caller must then release each of [`next_to_release`](Self::next_to_release).
    #[inline]
    pub fn write_round(
        &mut self,
        identity: &TeamIdentity,
        operations: &mut OperationQueue,
        graph: &mut Graph,
        slot_bytes: u32,
    ) -> Option<Fault> {
        debug_assert!(self.output.steps.is_empty(), "a round is admitted before the next is written");
        let (number, layout) = (self.operation, &*identity.layout);
        let operation = operations.get(number);
        let signature = &operation.signature;
        let (plan, cursor) = self.started.get_or_insert_with(|| {
            let cached = self.cached_plan.filter(|(planned, _)| *planned == operation.wire_signature);
            let plan = cached.map_or_else(|| schedule::plan(signature, layout), |(_, plan)| plan);
            self.cached_plan = Some((operation.wire_signature, plan));
            self.output.words.clear();
            (plan, Cursor::default())
        });
        std::mem::swap(&mut self.output.to_release, &mut self.output.kept);
        self.output.later_sends.clear();
        let context = ScheduleContext { signature, layout, node: identity.node, plan: *plan };
        let mut round = Round {
            graph,
            output: &mut self.output,
            operations,
            team: identity.key,
            operation: number,
            signature,
            slot_bytes,
            reads_buffers: operation.takes_any_memory && operation.missing_posts == 0,
        };
        let is_last = !schedule::next_round(&context, cursor, &mut round);
        operations.add_round(number, self.output.steps.len() as u32, is_last);
        if is_last {
            self.output.to_release.append(&mut self.output.kept);
            (self.operation, self.started) = (number + 1, None);
        }
        self.output.rejection.take()
    }

    /// The next value that was held only so that the round just written could use it.
    #[inline]
    pub fn next_to_release(&mut self) -> Option<StepId> {
        self.output.to_release.pop()
    }
}
