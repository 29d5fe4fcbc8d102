//! Keeps track of a team's admitted steps: which can run, which are with a worker or the fabric, and their
//! slots.

use std::collections::VecDeque;

use crate::Place;
use crate::graph::{Graph, StepId, StepKind, StepState};
use crate::ids::LocalRank;
use crate::pool::Pool;

#[derive(Default)]
pub(super) struct Pipeline {
    /// Steps whose inputs are ready, in the order in which they became so.
    ready: VecDeque<StepId>,
    /// Stores that wait for a late rank to post its buffer.
    parked: Vec<StepId>,
    /// How many admitted steps are neither done nor parked.
    active: u32,
    slots_held: u32,
    /// How many of the team's steps are in the states `Working`, `Putting` and `AwaitingPut`. Only
    /// [`hand_out`](Self::hand_out) and [`take_back`](Self::take_back) move a step into or out of those
    /// states.
    working: u32,
    putting: u32,
    awaiting_put: u32,
    /// Whether the driver is still closing the direct path of a failed team. Until it has, an adapter may touch any
    /// slot or buffer that a transfer has named, even a cancelled one.
    pub awaits_fence: bool,
}

impl Pipeline {
    #[inline]
    pub fn active_steps(&self) -> u32 {
        self.active
    }

    pub fn slots_held(&self) -> u32 {
        self.slots_held
    }

    /// Whether a worker, a host link or the direct path may be using a rank's buffer.
    #[inline]
    pub fn has_open_work(&self) -> bool {
        self.working != 0 || self.awaits_fence
    }

    pub fn has_open_puts(&self) -> bool {
        self.putting != 0
    }

    /// Whether the fabric may be reading or writing the place of some step.
    #[inline]
    pub fn has_open_transfers(&self) -> bool {
        self.putting + self.awaiting_put != 0
    }

    /// Whether nothing outside the engine is using the place of any step.
    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.has_open_work() && !self.has_open_transfers()
    }

    /// Gives a step's value a slot. False if the team may not have another yet.
    #[inline]
    pub fn assign_slot(&mut self, graph: &mut Graph, pool: &mut Pool, id: StepId) -> bool {
        let assign = |slot: Place| (graph[id].place, graph[id].has_slot) = (slot, true);
        pool.take_slot(&mut self.slots_held).map(assign).is_some()
    }

    /// Admits a step whose value has its place, and returns whether the step can run at once.
    #[inline]
    pub fn admit(&mut self, graph: &mut Graph, id: StepId) -> bool {
        self.active += 1;
        graph[id].blockers -= 1;
        graph[id].blockers == 0
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<StepId> {
        self.ready.pop_front()
    }

    /// Has a send that was waiting for its clear-to-send start again.
    pub fn retry(&mut self, id: StepId) {
        self.ready.push_back(id);
    }

    #[inline]
    fn count_of(&mut self, state: StepState) -> &mut u32 {
        match state {
            StepState::Working => &mut self.working,
            StepState::Putting => &mut self.putting,
            StepState::AwaitingPut => &mut self.awaiting_put,
            _ => unreachable!("a step that is {state:?} has no work outside the engine"),
        }
    }

    /// Notes that a worker, a host link or the fabric now has a step, as `state` says.
    #[inline]
    pub fn hand_out(&mut self, graph: &mut Graph, id: StepId, state: StepState) {
        debug_assert_eq!(graph[id].state, StepState::Waiting);
        graph[id].state = state;
        *self.count_of(state) += 1;
    }

    /// Notes that a step which was handed out has ended there, or was cancelled.
    #[inline]
    pub fn take_back(&mut self, graph: &mut Graph, id: StepId) {
        *self.count_of(std::mem::replace(&mut graph[id].state, StepState::Waiting)) -= 1;
    }

    /// Sets a step aside until its rank posts. It does not count against the team's window meanwhile.
    pub fn park(&mut self, id: StepId) {
        self.parked.push(id);
        self.active -= 1;
    }

    /// Makes the steps ready that waited for `local` to post `operation`, and returns how many they are.
    pub fn unpark(&mut self, graph: &Graph, local: LocalRank, operation: u64) -> u32 {
        let before = self.ready.len();
        self.ready.extend(self.parked.extract_if(.., |&mut id| {
            let step = &graph[id];
            let (StepKind::Store { local: owner, .. } | StepKind::Fetch { local: owner, .. }) = step.kind
            else {
                unreachable!("only a copy to or from a rank is parked");
            };
            (owner, step.operation) == (local, operation)
        }));
        let resumed = (self.ready.len() - before) as u32;
        self.active += resumed;
        resumed
    }

    /// Marks a step as done. Its consumers may become ready, and the values that it has read may be freed.
    #[inline]
    pub fn finish(&mut self, graph: &mut Graph, pool: &mut Pool, id: StepId) {
        let mut consumers = graph.consumers(id);
        while let Some((consumer, _)) = consumers.next(graph) {
            graph[consumer].blockers -= 1;
            if graph[consumer].blockers == 0 {
                self.ready.push_back(consumer);
            }
        }
        for index in 0..graph[id].inputs.len() {
            self.release(graph, pool, graph[id].inputs[index].producer);
        }
        graph[id].state = StepState::Done;
        if graph[id].refs == 0 {
            self.free(graph, pool, id);
        }
        self.active -= 1;
    }

    /// Drops one reference to a step's value, and frees the step if it is done and that was the last.
    #[inline]
    pub fn release(&mut self, graph: &mut Graph, pool: &mut Pool, id: StepId) {
        let step = &mut graph[id];
        step.refs -= 1;
        if step.refs == 0 && step.state == StepState::Done {
            self.free(graph, pool, id);
        }
    }

    #[inline]
    fn free(&mut self, graph: &mut Graph, pool: &mut Pool, id: StepId) {
        if graph[id].has_slot {
            pool.return_slot(&mut self.slots_held, graph[id].place);
        }
        graph.remove(id);
    }

    /// Frees `steps`, which are all that a team has left when it fails or ends, whether they are done or not.
    pub fn discard(&mut self, graph: &mut Graph, pool: &mut Pool, steps: Vec<StepId>) {
        assert!(self.is_idle(), "a slot is freed only when nothing can still write to it");
        steps.into_iter().for_each(|id| self.free(graph, pool, id));
        assert_eq!(self.slots_held, 0, "each slot belongs to a step");
        *self = Self::default();
    }
}
