//! Writes rounds, admits their steps in order, and runs each when its inputs are ready.

use arrayvec::ArrayVec;
use outboard_kernels::{MAX_INPUTS, Reduction};
use outboard_proto::{Fault, MESSAGE_BYTES, Misuse};
use zerocopy::IntoBytes;

use super::{Team, Turn};
use crate::effects::MAX_OUTPUTS;
use crate::graph::{Graph, NodeId, State, Step};
use crate::round::Round;
use crate::schedule::{self, Cursor, Shape};
use crate::{Access, Effects, Outcome, Place, Side, Space};

/// The work of one turn, in bytes moved. Then the driver gets to serve its links, its fabric and other teams.
const TURN_BYTES: u64 = 256 << 10;
/// What a step counts for beyond its bytes.
const STEP_BYTES: u64 = 256;

impl Team {
    /// The `bytes` at `offset` of a rank's buffer and how they are reached, or `None` before it has posted.
    #[inline]
    fn locate(
        &self,
        operation: u64,
        local: u32,
        side: Side,
        offset: u64,
        bytes: u32,
    ) -> Option<Result<(Place, Access), Fault>> {
        let member = &self.members[local as usize];
        let part = member.part(operation)?;
        let (buffer, end) = (part.buffers[side as usize], offset.saturating_add(bytes.into()));
        Some(match part.request {
            _ if bytes == 0 => Ok((Place::pool(0), Access::Mapped)),
            Some(request) if end <= buffer.bytes => {
                Ok((Place { space: Space::Host(request, side), offset }, buffer.access))
            }
            _ => Err(Fault::Misuse { rank: member.rank, misuse: Misuse::Block { end, has: buffer.bytes } }),
        })
    }

    /// Where `consumer` would put the value of `id`, if it plainly stores all of it to mapped memory.
    #[inline]
    fn mapped_target(&self, graph: &Graph, id: NodeId, consumer: NodeId) -> Option<Place> {
        let node = &graph[consumer];
        match node.step {
            Step::Store { local, offset } if node.inputs.len() == 1 && node.bytes == graph[id].bytes => {
                match self.locate(node.operation, local, Side::Output, offset, node.bytes)? {
                    Ok((place, Access::Mapped)) => Some(place),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// Whether a consumer of `id`, present or future, may be a device that reaches only the pool.
    fn needs_pool(&self, graph: &Graph, id: NodeId) -> bool {
        let mut consumers = graph.consumers(id);
        while let Some((consumer, _)) = consumers.next(graph) {
            let node = &graph[consumer];
            let by_device = match node.step {
                Step::Send { .. } => !self.fabric_takes_any_memory && node.bytes as usize > MESSAGE_BYTES,
                Step::Store { local, offset } => {
                    matches!(
                        self.locate(node.operation, local, Side::Output, offset, node.bytes),
                        Some(Ok((_, Access::Device)))
                    )
                }
                _ => false,
            };
            if by_device {
                return true;
            }
        }
        graph[id].kept
    }

    /// A place in a rank's buffer where the value of `id` can live without a slot.
    #[inline]
    fn home(&self, graph: &Graph, id: NodeId) -> Option<Place> {
        let node = &graph[id];
        let operation = self.operation(node.operation);
        // While a rank is missing, the others get their buffers back before the value is finished with.
        if operation.missing != 0 || (!operation.any_memory && self.needs_pool(graph, id)) {
            return None;
        }
        match node.step {
            Step::Fetch { local, side, offset, snapshot } => {
                match self.locate(node.operation, local, side, offset, node.bytes)?.ok()? {
                    _ if snapshot => return None,
                    (place, Access::Mapped) => return Some(place),
                    (_, Access::Device) => return None,
                    (_, Access::Copied) => {}
                }
            }
            Step::Recv { .. } if !self.fabric_takes_any_memory && node.bytes as usize > MESSAGE_BYTES => {
                return None;
            }
            _ => {}
        }
        self.stored_at(graph, id).map(|(place, _)| place).or_else(|| self.reduced_at(graph, id))
    }

    /// The first mapped place that all of the value of `id` is stored to, and the store.
    #[inline]
    fn stored_at(&self, graph: &Graph, id: NodeId) -> Option<(Place, NodeId)> {
        let mut consumers = graph.consumers(id);
        while let Some((consumer, _)) = consumers.next(graph) {
            if let Some(place) = self.mapped_target(graph, id, consumer) {
                return Some((place, consumer));
            }
        }
        None
    }

    /// Where the result goes, if `id` receives only the last input of a reduction that may overwrite it. The result's
    /// lines are then in the cache already.
    #[inline]
    fn reduced_at(&self, graph: &Graph, id: NodeId) -> Option<Place> {
        let node = &graph[id];
        if !matches!(node.step, Step::Recv { .. }) || node.refs != 1 {
            return None;
        }
        let (consumer, index) = graph.consumers(id).next(graph)?;
        let reduce = &graph[consumer];
        let overwrites = matches!(reduce.step, Step::Reduce { .. })
            && index + 1 == reduce.inputs.len()
            && [reduce.inputs[index].bytes, reduce.bytes] == [node.bytes; 2];
        let (place, store) = overwrites.then(|| self.stored_at(graph, consumer))??;
        let Step::Store { local, .. } = graph[store].step else { return None };
        (!self.members[local as usize].part(node.operation)?.in_place).then_some(place)
    }
}

impl<E: Effects> Turn<'_, E> {
    /// Does one turn's work, and says whether there is more that needs no event.
    pub fn advance(&mut self) -> bool {
        let mut spent = 0;
        while self.team.fault.is_none() {
            if spent >= TURN_BYTES {
                return true;
            }
            let id = if let Some(id) = self.team.ready.pop_front() {
                id
            } else if let Some(&id) = self.team.script.steps.front() {
                if !self.admit(id) {
                    break;
                } else if self.graph[id].waiting != 0 {
                    continue;
                }
                id
            } else if self.write_round() {
                // A round may have no steps for this vertex, and a long run of those must not keep the turn.
                spent += STEP_BYTES;
                continue;
            } else {
                break;
            };
            spent += STEP_BYTES + self.run(id);
        }
        false
    }

    /// Writes the next round, if its time has come.
    #[inline]
    fn write_round(&mut self) -> bool {
        let window = self.pool.limits.window_steps.saturating_mul(self.team.members.len() as u32);
        if self.team.active >= window
            || self.team.script.learning != 0
            || (self.team.started.is_none() && !self.may_start())
        {
            return false;
        }
        let team = &mut *self.team;
        let number = team.writing;
        let operation = &mut team.operations[(number - team.oldest) as usize];
        let (plan, cursor) = team.started.get_or_insert_with(|| {
            let cached = team.last_plan.filter(|(wire, _)| *wire == operation.wire);
            let plan =
                cached.map_or_else(|| schedule::plan(&operation.signature, &team.layout), |(_, plan)| plan);
            team.last_plan = Some((operation.wire, plan));
            team.script.words.clear();
            (plan, Cursor::default())
        });
        std::mem::swap(&mut team.script.held, &mut team.script.kept);
        let signature = &operation.signature;
        let shape = Shape { signature, layout: &team.layout, vertex: team.vertex, plan: *plan };
        let mut round = Round {
            graph: self.graph,
            script: &mut team.script,
            members: &team.members,
            team: team.key,
            operation: number,
            signature,
            slot_bytes: self.pool.limits.slot_bytes,
            reads_buffers: operation.any_memory && operation.missing == 0,
        };
        let more = schedule::next_round(&shape, cursor, &mut round);
        operation.open += team.script.steps.len() as u32;
        if !more {
            operation.written = true;
            team.script.held.append(&mut team.script.kept);
            team.started = None;
            team.writing += 1;
        }
        while let Some(id) = self.team.script.held.pop() {
            self.release(id);
        }
        match self.team.script.rejected.take() {
            Some(fault) => self.fail(fault),
            None => self.settle(number),
        }
        true
    }

    /// Finds the step's value a place. False if that must wait for a slot.
    #[inline]
    fn admit(&mut self, id: NodeId) -> bool {
        let node = &self.graph[id];
        if node.bytes != 0
            && matches!(node.step, Step::Fetch { .. } | Step::Recv { .. } | Step::Reduce { .. } | Step::Join)
        {
            let home = self.team.home(self.graph, id);
            let Some(place) = home.or_else(|| self.pool.take_slot(&mut self.team.slots)) else {
                return false;
            };
            let node = &mut self.graph[id];
            (node.place, node.has_slot) = (place, home.is_none());
        }
        self.team.script.steps.pop_front();
        self.team.active += 1;
        self.graph[id].waiting -= 1;
        true
    }

    #[inline]
    fn unblock(&mut self, id: NodeId) {
        self.graph[id].waiting -= 1;
        if self.graph[id].waiting == 0 {
            self.team.ready.push_back(id);
        }
    }

    /// Starts a step, and returns the bytes that it moved itself.
    #[inline]
    fn run(&mut self, id: NodeId) -> u64 {
        let node = &self.graph[id];
        let (bytes, place) = (node.bytes, node.place);
        let outcome = match node.step {
            Step::Fetch { local, side, offset, .. } => return self.copy_host(id, local, side, offset),
            Step::Store { local, offset } => return self.copy_host(id, local, Side::Output, offset),
            Step::Recv { from, .. } => {
                self.start_recv(id, from.vertex);
                return 0;
            }
            Step::Send { to } => {
                self.start_send(id, to.vertex);
                return 0;
            }
            Step::Elided | Step::Reduce { elements: 0, .. } => {
                self.finish(id);
                return 0;
            }
            Step::Reduce { partial_inputs, finish, elements } => {
                self.reduce(id, partial_inputs, finish, elements)
            }
            Step::Join => {
                let mut to = place;
                for (index, input) in node.inputs.iter().enumerate().filter(|(_, input)| input.bytes != 0) {
                    self.effects.copy_now(self.graph.input(id, index), to, input.bytes);
                    to = to.plus(input.bytes.into());
                }
                Outcome::Done
            }
            Step::Learn { word } => {
                let script = &mut self.team.script;
                let words = &mut script.words[word..][..bytes as usize / 8];
                self.effects.read(self.graph.input(id, 0), words.as_mut_bytes());
                script.learning -= 1;
                Outcome::Done
            }
        };
        self.conclude(id, outcome);
        bytes.into()
    }

    /// Runs a fetch or a store.
    #[inline]
    fn copy_host(&mut self, id: NodeId, local: u32, side: Side, offset: u64) -> u64 {
        let node = &self.graph[id];
        let (operation, bytes) = (node.operation, node.bytes);
        let host = match self.team.locate(operation, local, side, offset, bytes) {
            Some(Ok((host, _))) => host,
            Some(Err(fault)) => {
                self.fail(fault);
                return 0;
            }
            None => {
                self.team.parked.push(id);
                self.team.active -= 1;
                self.team.operation_mut(operation).parked += 1;
                self.settle(operation);
                return 0;
            }
        };
        let (from, to) =
            if node.inputs.is_empty() { (host, node.place) } else { (self.graph.input(id, 0), host) };
        if from == to || bytes == 0 {
            self.finish(id);
            return 0;
        }
        let outcome = self.effects.copy(id, from, to, bytes);
        self.conclude(id, outcome);
        bytes.into()
    }

    /// Resumes the stores that waited for this post.
    pub(super) fn unpark(&mut self, local: u32, operation: u64) {
        let team = &mut *self.team;
        let before = team.ready.len();
        team.ready.extend(team.parked.extract_if(.., |&mut id| {
            let node = &self.graph[id];
            let owner = matches!(node.step, Step::Store { local: l, .. } | Step::Fetch { local: l, .. } if l == local);
            owner && node.operation == operation
        }));
        let resumed = (team.ready.len() - before) as u32;
        team.active += resumed;
        team.operation_mut(operation).parked -= resumed;
    }

    /// Runs a kernel, which also does in the same pass the stores that it can.
    #[inline]
    fn reduce(&mut self, id: NodeId, partial_inputs: u8, finish: Option<u32>, elements: u32) -> Outcome {
        let node = &self.graph[id];
        let operation = self.team.operation(node.operation);
        let (dtype, op, narrow) =
            (operation.signature.dtype, operation.signature.op, operation.signature.narrow);
        let mut inputs: ArrayVec<Place, MAX_INPUTS> = ArrayVec::new();
        (0..node.inputs.len()).for_each(|index| inputs.push(self.graph.input(id, index)));
        let mut outputs: ArrayVec<Place, MAX_OUTPUTS> = ArrayVec::new();
        outputs.push(node.place);
        let mut consumers = self.graph.consumers(id);
        while let Some((consumer, _)) = consumers.next(self.graph).filter(|_| !outputs.is_full()) {
            if let Some(place) = self.team.mapped_target(self.graph, id, consumer) {
                self.graph[consumer].step = Step::Elided;
                if place != outputs[0] {
                    outputs.push(place);
                }
            }
        }
        self.effects.reduce(
            id,
            &Reduction { dtype, op, narrow, partial_inputs, finish },
            &inputs,
            &outputs,
            elements,
        )
    }

    #[inline]
    fn conclude(&mut self, id: NodeId, outcome: Outcome) {
        match outcome {
            Outcome::Done => self.finish(id),
            Outcome::Pending => {
                self.graph[id].state = State::Working;
                self.team.working += 1;
            }
            Outcome::Failed | Outcome::Died => {
                let (Step::Fetch { local, .. } | Step::Store { local, .. }) = self.graph[id].step else {
                    unreachable!("only a copy with the host can fail");
                };
                let rank = self.team.members[local as usize].rank;
                self.fail(if outcome == Outcome::Died {
                    Fault::RankDied { rank }
                } else {
                    Fault::Memory { rank }
                });
            }
        }
    }

    /// Takes back a step from a worker, a link or the fabric.
    #[inline]
    pub fn finished(&mut self, id: NodeId, outcome: Outcome) {
        match std::mem::replace(&mut self.graph[id].state, State::Waiting) {
            State::Working => self.team.working -= 1,
            State::OnWire => self.team.on_wire -= 1,
            state => unreachable!("ticket {id} was {state:?}"),
        }
        if self.team.fault.is_some() { self.wind_down() } else { self.conclude(id, outcome) }
    }

    #[inline]
    pub(super) fn finish(&mut self, id: NodeId) {
        if self.team.watch.is_traced {
            self.trace_step(id);
        }
        let mut consumers = self.graph.consumers(id);
        while let Some((consumer, _)) = consumers.next(self.graph) {
            self.unblock(consumer);
        }
        for index in 0..self.graph[id].inputs.len() {
            self.release(self.graph[id].inputs[index].node);
        }
        let node = &mut self.graph[id];
        let number = node.operation;
        node.state = State::Done;
        if node.refs == 0 {
            self.free(id);
        }
        self.team.active -= 1;
        let operation = self.team.operation_mut(number);
        operation.open -= 1;
        if operation.written {
            self.settle(number);
        }
    }

    #[inline]
    fn release(&mut self, id: NodeId) {
        let node = &mut self.graph[id];
        node.refs -= 1;
        if node.refs == 0 && node.state == State::Done {
            self.free(id);
        }
    }

    #[inline]
    pub(super) fn free(&mut self, id: NodeId) {
        if self.graph[id].has_slot {
            self.pool.return_slot(&mut self.team.slots, self.graph[id].place);
        }
        self.graph.remove(id);
    }
}
