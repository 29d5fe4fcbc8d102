//! The steps that a schedule is written in.
//!
//! A schedule is a sequence of rounds, and a round is a short list of steps. The engine *admits* steps
//! strictly in that order. A step that makes a value takes a slot of the pool when it is admitted, unless the
//! value can live in a rank's mapped buffer, and gives the slot back when its last consumer is done. An
//! admitted step runs as soon as its inputs are ready, so many rounds are under way at once. A send may not
//! finish until the peer has admitted its receive.
//!
//! To be free of deadlock, a schedule must finish in the worst case: it has only
//! [`RESERVED_SLOTS`](crate::RESERVED_SLOTS) slots, every value takes one, and a round is admitted only after
//! the round before it has finished. More room can never stop a schedule, so one such run in the simulator
//! proves a case.

use std::collections::VecDeque;

use outboard_kernels::partial_bytes;
use outboard_proto::{Fault, MESSAGE_BYTES, Signature};

use crate::graph::{Graph, StepId, StepKind, StepState, Transfer};
use crate::ids::{LocalRank, Node, Rank};
use crate::operations::OperationQueue;
use crate::{Access, Place, Side, Space, TeamKey};

/// The result of a step, or a piece of it: at most one chunk of bytes. Only its own round may use it, unless
/// it is [kept](Round::keep).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Value {
    step: StepId,
    offset: u32,
    bytes: u32,
    /// Whether it holds partial results, which for `f16` and `bf16` are wider than elements.
    partial: bool,
}

impl Value {
    /// A piece of it. That costs nothing, but the whole value stays while any piece is in use.
    #[inline]
    pub fn slice(self, offset: u32, bytes: u32) -> Self {
        assert!(offset + bytes <= self.bytes);
        Self { offset: self.offset + offset, bytes, ..self }
    }

    /// The same bytes, taken as partial results. A receive cannot know which form the peer has sent.
    #[inline]
    pub fn as_partial(self) -> Self {
        Self { partial: true, ..self }
    }
}

/// What the rounds of a team produce. It is reused from round to round, so writing a round allocates nothing.
#[derive(Default)]
pub(crate) struct RoundOutput {
    /// Steps that are not yet admitted, in order.
    pub steps: VecDeque<StepId>,
    /// Values that are held for the next round.
    pub kept: Vec<StepId>,
    /// Each of those, with each node that the next round sends it to.
    pub later_sends: Vec<(StepId, Node)>,
    /// Values that are held only until this round is written: those that the round before kept, and fetches
    /// that needed no step.
    pub to_release: Vec<StepId>,
    /// What the `ReadWords` steps of this operation have read.
    pub words: Vec<u64>,
    /// How many `ReadWords` steps are not done. The next round waits for them.
    pub open_reads: u32,
    pub rejection: Option<Fault>,
}

/// Collects the steps of one round.
pub(crate) struct Round<'a> {
    pub(crate) graph: &'a mut Graph,
    pub(crate) output: &'a mut RoundOutput,
    pub(crate) operations: &'a OperationQueue,
    pub(crate) team: TeamKey,
    pub(crate) operation: u64,
    pub(crate) signature: &'a Signature,
    pub(crate) slot_bytes: u32,
    /// Whether steps may read a mapped input where it lies. That needs every consumer to reach such memory,
    /// and every local rank to have posted, since no buffer then goes back to its rank before the operation
    /// is over.
    pub(crate) reads_buffers: bool,
}

impl Round<'_> {
    // Inlined so that the step is built in the graph. Copying it there would stall on the stores that made
    // it.
    #[inline(always)]
    fn add(&mut self, kind: StepKind, bytes: u32, inputs: &[Value]) -> Value {
        assert!(bytes <= self.slot_bytes, "a schedule made a value that is larger than a chunk");
        let step = self.graph.add(self.team, self.operation, kind, bytes);
        for input in inputs {
            self.graph.connect(input.step, input.offset, input.bytes, step);
        }
        self.output.steps.push_back(step);
        Value { step, offset: 0, bytes, partial: false }
    }

    /// Reads from a buffer of a local rank. Reading past its end fails the team, naming the rank.
    ///
    /// The value may be the rank's memory itself. If the call is in place, a store to the same bytes must
    /// therefore depend, through any chain of steps and nodes, on every consumer of the value.
    #[inline]
    pub fn fetch(&mut self, local: LocalRank, side: Side, offset: u64, bytes: u32) -> Value {
        let kind = StepKind::Fetch { local, side, offset, snapshot: false };
        let Some(place) = self.mapped(local, side, offset, bytes) else { return self.add(kind, bytes, &[]) };
        // The value stays in the buffer, so the step is done from the start. It is held while the round is
        // written.
        let id = self.graph.add(self.team, self.operation, kind, bytes);
        let step = &mut self.graph[id];
        (step.state, step.place, step.refs) = (StepState::Done, place, 1);
        self.output.to_release.push(id);
        Value { step: id, offset: 0, bytes, partial: false }
    }

    /// The place of some bytes of a rank's buffer, if steps can read them there.
    #[inline]
    fn mapped(&self, local: LocalRank, side: Side, offset: u64, bytes: u32) -> Option<Place> {
        let part = self.operations.part(local, self.operation).filter(|_| self.reads_buffers)?;
        let buffer = part.buffers[side as usize];
        let is_mapped =
            buffer.access == Access::Mapped && offset.saturating_add(bytes.into()) <= buffer.bytes;
        is_mapped.then_some(Place { space: Space::Host(part.request?, side), offset })
    }

    /// Reads a rank's input so that, once the value is ready, a store in place cannot change it.
    #[inline]
    pub fn snapshot(&mut self, local: LocalRank, offset: u64, bytes: u32) -> Value {
        if !self.is_in_place(local) {
            return self.fetch(local, Side::Input, offset, bytes);
        }
        self.add(StepKind::Fetch { local, side: Side::Input, offset, snapshot: true }, bytes, &[])
    }

    /// Receives what `peer` sends with `tag`. No other transfer of the operation from that peer may have the
    /// same tag.
    #[inline]
    pub fn recv(&mut self, peer: Node, tag: u64, bytes: u32) -> Value {
        self.add(StepKind::Recv { from: Transfer { peer, tag, extent: 0 }, ranks: [Rank(0); 2] }, bytes, &[])
    }

    /// Sends a value.
    #[inline]
    pub fn send(&mut self, value: Value, peer: Node, tag: u64) {
        self.add(StepKind::Send { to: Transfer { peer, tag, extent: 0 } }, value.bytes, &[value]);
    }

    /// Receives the first piece of a block whose length, `extent`, the sending and the receiving rank each
    /// gave in their own table. If the lengths differ, the team fails with a fault that names `ranks`: the
    /// sender and the receiver.
    ///
    /// The piece must fit a message, and an empty block has an empty piece. The send and the receive then
    /// match whatever lengths the ranks gave.
    pub fn recv_checked(&mut self, peer: Node, tag: u64, bytes: u32, extent: u64, ranks: [Rank; 2]) -> Value {
        assert!(bytes as usize <= MESSAGE_BYTES);
        self.add(StepKind::Recv { from: Transfer { peer, tag, extent }, ranks }, bytes, &[])
    }

    /// The other end of [`recv_checked`](Self::recv_checked).
    pub fn send_checked(&mut self, value: Value, peer: Node, tag: u64, extent: u64) {
        assert!(value.bytes as usize <= MESSAGE_BYTES);
        self.add(StepKind::Send { to: Transfer { peer, tag, extent } }, value.bytes, &[value]);
    }

    /// Folds up to `MAX_INPUTS` values, left to right. With `finish`, the number of contributions, it gives
    /// the final result, and otherwise partial results. A single input that is a valid partial result needs
    /// no step.
    #[inline(always)]
    pub fn reduce(&mut self, inputs: &[Value], finish: Option<u32>) -> Value {
        let element = self.signature.dtype.bytes() as u32;
        let partial = partial_bytes(self.signature.dtype, self.signature.narrow) as u32;
        if let ([only], None) = (inputs, finish)
            && (only.partial || partial == element)
        {
            return only.as_partial();
        }
        let count =
            |value: &Value| value.bytes >> if value.partial { partial } else { element }.trailing_zeros();
        let elements = count(&inputs[0]);
        assert!(inputs.iter().all(|input| count(input) == elements));
        let partial_inputs = inputs.iter().rev().fold(0, |mask, input| mask << 1 | u8::from(input.partial));
        let bytes = elements * if finish.is_some() { element } else { partial };
        let value = self.add(StepKind::Reduce { partial_inputs, finish, elements }, bytes, inputs);
        Value { partial: finish.is_none(), ..value }
    }

    /// Concatenates up to `MAX_INPUTS` values. The result waits for empty inputs too, so a schedule can use
    /// those to order its steps. With no inputs the result is empty, and ready at once.
    #[inline]
    pub fn join(&mut self, inputs: &[Value]) -> Value {
        let value = self.add(StepKind::Join, inputs.iter().map(|input| input.bytes).sum(), inputs);
        Value { partial: inputs.iter().any(|input| input.partial), ..value }
    }

    /// Writes a value to the output of a local rank. A schedule may write each byte of an output only once.
    ///
    /// If this stores the whole of a value from the same round, and the buffer is mapped, the value is made
    /// in the buffer and nothing is copied.
    #[inline]
    pub fn store(&mut self, value: Value, local: LocalRank, offset: u64) {
        self.add(StepKind::Store { local, offset }, value.bytes, &[value]);
    }

    /// Like [`store`](Self::store), but not before `after` is ready.
    pub fn store_after(&mut self, value: Value, local: LocalRank, offset: u64, after: Value) {
        self.add(StepKind::Store { local, offset }, value.bytes, &[value, after]);
    }

    /// Holds a value of this round for the next, which may only send all of it, and only to `receivers`. The engine
    /// must know them now, because they decide where the value can live.
    #[inline]
    pub fn keep(&mut self, value: Value, receivers: &[Node]) -> Value {
        self.graph[value.step].refs += 1;
        self.output.later_sends.extend(receivers.iter().map(|&node| (value.step, node)));
        self.output.kept.push(value.step);
        value
    }

    /// Copies a value of whole 8-byte words into [`words`](Self::words), from word `first` on. The next round
    /// is not written until that is done. The words come from ranks and peers, so they are not trusted.
    pub fn read_words(&mut self, value: Value, first: usize) {
        assert!(value.bytes.is_multiple_of(8));
        let end = first + value.bytes as usize / 8;
        if self.output.words.len() < end {
            self.output.words.resize(end, 0);
        }
        self.output.open_reads += 1;
        self.add(StepKind::ReadWords { first }, value.bytes, &[value]);
    }

    /// What earlier rounds of this operation have read with [`read_words`](Self::read_words).
    pub fn words(&self) -> &[u64] {
        &self.output.words
    }

    /// The length of a local rank's buffer. Only a broadcast runs before all local ranks have posted.
    pub fn buffer_bytes(&self, local: LocalRank, side: Side) -> u64 {
        self.operations.part(local, self.operation).map_or(0, |part| part.buffers[side as usize].bytes)
    }

    /// Whether a local rank's input and output share memory.
    pub fn is_in_place(&self, local: LocalRank) -> bool {
        self.operations.part(local, self.operation).is_some_and(|part| part.in_place)
    }

    /// Whether the local ranks do their part in the [node stage](crate::node_stage).
    #[inline]
    pub fn has_node_stage(&self) -> bool {
        self.operations.get(self.operation).has_node_stage == Some(true)
    }

    /// The local rank whose input holds the partial results of all local ranks, if the node stage has folded them.
    #[inline]
    pub fn carrier(&self) -> Option<LocalRank> {
        self.operations.get(self.operation).carrier
    }

    /// The operation's number in its team, for a fault.
    pub fn operation(&self) -> u64 {
        self.operation
    }

    /// Fails the team instead of running this round.
    pub fn reject(&mut self, fault: Fault) {
        self.output.rejection.get_or_insert(fault);
    }
}
