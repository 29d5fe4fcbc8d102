//! A team's turn: writes rounds, admits their steps in order, and runs each step when its inputs are ready.

use arrayvec::ArrayVec;
use outboard_kernels::{MAX_INPUTS, Reduction};
use outboard_proto::{Fault, Signature};
use zerocopy::IntoBytes;

use super::TeamContext;
use crate::graph::{StepId, StepKind, StepState};
use crate::ids::{LocalRank, Rank};
use crate::team::telemetry::trace_step;
use crate::{Access, Effects, MAX_OUTPUTS, Outcome, Place, Side};

/// The work of one turn, in bytes moved. After that the driver gets to serve its links, its fabric and other
/// teams.
const TURN_BYTES: u64 = 256 << 10;
/// The fixed cost of a step or a round, counted as if it were this many bytes.
const STEP_BYTES: u64 = 256;

impl<E: Effects> TeamContext<'_, E> {
    /// Does one turn's work, and returns whether there is more to do without a new event.
    pub fn run_steps(&mut self) -> bool {
        debug_assert!(!self.team.phase.is_held(), "a held team starts no step");
        let mut spent = 0;
        while !self.team.phase.has_failed() {
            if spent >= TURN_BYTES {
                return true;
            }
            let id = if let Some(id) = self.team.pipeline.next_ready() {
                id
            } else if let Some(id) = self.team.scheduler.next_step() {
                if !self.place_value(id) {
                    break;
                }
                self.team.scheduler.step_admitted();
                if !self.team.pipeline.admit(self.graph, id) {
                    continue;
                }
                id
            } else if self.write_round() {
                // A round may have no steps for this node, and a long run of such rounds must not keep the
                // turn.
                spent += STEP_BYTES;
                continue;
            } else {
                break;
            };
            spent += STEP_BYTES + self.start_step(id);
        }
        false
    }

    /// Writes the next round, if there is one and the team's window of steps has room.
    #[inline]
    fn write_round(&mut self) -> bool {
        let window =
            self.pool.limits.window_steps.saturating_mul(self.team.operations.members().len() as u32);
        if self.team.pipeline.active_steps() >= window
            || self.team.scheduler.awaits_words()
            || (!self.team.scheduler.is_mid_operation() && !self.may_start_operation())
        {
            return false;
        }
        let team = &mut *self.team;
        let (number, slot_bytes) = (team.scheduler.operation(), self.pool.limits.slot_bytes);
        let rejection =
            team.scheduler.write_round(&team.identity, &mut team.operations, self.graph, slot_bytes);
        while let Some(id) = team.scheduler.next_to_release() {
            team.pipeline.release(self.graph, self.pool, id);
        }
        match rejection {
            Some(fault) => self.fail(fault),
            None => self.complete_if_done(number),
        }
        true
    }

    /// Finds a place for the step's value, if it makes one. False if the step must wait for a slot.
    #[inline]
    fn place_value(&mut self, id: StepId) -> bool {
        if self.graph[id].bytes == 0 || !self.graph[id].kind.makes_value() {
            return true;
        }
        let Some(place) = self.team.placement(self.graph).place_in_buffer(id, self.effects) else {
            let has_slot = self.team.pipeline.assign_slot(self.graph, self.pool, id);
            self.count_staged(if has_slot { self.graph[id].bytes } else { 0 });
            return has_slot;
        };
        self.graph[id].place = place;
        true
    }

    /// Starts a step, and returns how many bytes of work that counts as.
    #[inline]
    fn start_step(&mut self, id: StepId) -> u64 {
        let step = &self.graph[id];
        let (bytes, place) = (step.bytes, step.place);
        let outcome = match step.kind {
            StepKind::Fetch { local, side, offset, .. } => return self.start_copy(id, local, side, offset),
            StepKind::Store { local, offset } => return self.start_copy(id, local, Side::Output, offset),
            StepKind::Recv { from, .. } => {
                self.start_recv(id, from.peer);
                return 0;
            }
            StepKind::Send { to } => {
                return self.start_send(id, to.peer);
            }
            StepKind::Elided | StepKind::Reduce { elements: 0, .. } => {
                self.finish_step(id);
                return 0;
            }
            StepKind::Reduce { partial_inputs, finish, elements } => {
                self.start_reduce(id, partial_inputs, finish, elements)
            }
            StepKind::Join => {
                let mut to = place;
                for (index, input) in step.inputs.iter().enumerate().filter(|(_, input)| input.bytes != 0) {
                    self.effects.copy_now(self.graph.input(id, index), to, input.bytes);
                    to = to.plus(input.bytes.into());
                }
                Outcome::Done
            }
            StepKind::ReadWords { first } => {
                let words = self.team.scheduler.words_to_fill(first, bytes as usize / 8);
                self.effects.read(self.graph.input(id, 0), words.as_mut_bytes());
                Outcome::Done
            }
        };
        self.handle_outcome(id, outcome);
        bytes.into()
    }

    /// Starts a fetch or a store, or parks it if its rank has not posted yet.
    #[inline]
    fn start_copy(&mut self, id: StepId, local: LocalRank, side: Side, offset: u64) -> u64 {
        let step = &self.graph[id];
        let (operation, bytes) = (step.operation, step.bytes);
        let host = match self.team.operations.locate(operation, local, side, offset, bytes) {
            Some(Ok((_, Access::OnHost))) => {
                self.finish_step(id);
                return 0;
            }
            Some(Ok((host, _))) => host,
            Some(Err(fault)) => {
                self.fail(fault);
                return 0;
            }
            None => {
                self.team.pipeline.park(id);
                self.team.operations.step_parked(operation);
                self.complete_if_done(operation);
                return 0;
            }
        };
        let (from, to) =
            if step.inputs.is_empty() { (host, step.place) } else { (self.graph.input(id, 0), host) };
        if from == to || bytes == 0 {
            self.finish_step(id);
            return 0;
        }
        let outcome = self.effects.copy(id, from, to, bytes);
        self.handle_outcome(id, outcome);
        bytes.into()
    }

    /// Starts a kernel. In the same pass the kernel does those stores of its result that go to mapped memory.
    #[inline]
    fn start_reduce(
        &mut self,
        id: StepId,
        partial_inputs: u8,
        finish: Option<u32>,
        elements: u32,
    ) -> Outcome {
        let step = &self.graph[id];
        let Signature { dtype, op, narrow, .. } = self.team.operations.get(step.operation).signature;
        let mut inputs: ArrayVec<Place, MAX_INPUTS> = ArrayVec::new();
        (0..step.inputs.len()).for_each(|index| inputs.push(self.graph.input(id, index)));
        let mut outputs: ArrayVec<Place, MAX_OUTPUTS> = ArrayVec::new();
        outputs.push(step.place);
        let mut consumers = self.graph.consumers(id);
        while let Some((consumer, _)) = consumers.next(self.graph).filter(|_| !outputs.is_full()) {
            if let Some(place) =
                self.team.placement(self.graph).store_destination(id, consumer, Access::Mapped)
            {
                self.graph[consumer].kind = StepKind::Elided;
                if place != outputs[0] {
                    outputs.push(place);
                }
            }
        }
        let reduction = Reduction { dtype, op, narrow, partial_inputs, finish };
        self.effects.reduce(id, &reduction, &inputs, &outputs, elements)
    }

    #[inline]
    fn handle_outcome(&mut self, id: StepId, outcome: Outcome) {
        match outcome {
            Outcome::Done => self.finish_step(id),
            Outcome::Pending => self.team.pipeline.hand_out(self.graph, id, StepState::Working),
            Outcome::Failed | Outcome::Died => {
                let (StepKind::Fetch { local, .. } | StepKind::Store { local, .. }) = self.graph[id].kind
                else {
                    unreachable!("only a copy to or from a rank can fail");
                };
                let Rank(rank) = self.team.operations.member(local).rank();
                self.fail(if outcome == Outcome::Died {
                    Fault::RankDied { rank }
                } else {
                    Fault::Memory { rank }
                });
            }
        }
    }

    /// Handles the end of a copy or a reduction that was pending, or of a put.
    #[inline]
    pub fn on_step_ended(&mut self, id: StepId, outcome: Outcome) {
        self.team.pipeline.take_back(self.graph, id);
        if self.team.phase.has_failed() { self.clean_up() } else { self.handle_outcome(id, outcome) }
    }

    #[inline]
    pub(super) fn finish_step(&mut self, id: StepId) {
        let team = &mut *self.team;
        if team.telemetry.is_traced() {
            trace_step(self.recorder, &team.identity.layout, &self.graph[id], self.now);
        }
        let number = self.graph[id].operation;
        team.pipeline.finish(self.graph, self.pool, id);
        if team.operations.step_done(number) {
            self.complete_if_done(number);
        }
    }
}
