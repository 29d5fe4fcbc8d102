//! The steps that a schedule is written in.
//!
//! A schedule is a sequence of rounds, and a round is a short list of steps. The engine *admits* steps
//! strictly in that order. A step that makes a value takes a pool slot when it is admitted (unless the
//! value can live in a rank's mapped buffer) and gives it back when its last consumer is done. Admitted
//! steps run as soon as their inputs are ready, so many rounds are under way at once. A send finishes only
//! after the peer has admitted the matching receive.
//!
//! A schedule must therefore finish when it has only [`RESERVED_SLOTS`](crate::RESERVED_SLOTS) slots, every
//! value takes one, and a round is admitted only after the one before it has finished. More room can never
//! stop it, so one such run in the simulator proves a case free of deadlock.

use std::collections::VecDeque;

use outboard_kernels::partial_bytes;
use outboard_proto::{Fault, MESSAGE_BYTES, Signature};

use crate::graph::{Graph, NodeId, State, Step, Transfer};
use crate::team::Member;
use crate::{Access, Place, Side, Space, TeamKey};

/// At most one chunk of bytes, or a piece of one. It lasts for its round, unless it is [kept](Round::keep).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Value {
    node: NodeId,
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

    /// The same bytes, taken as partial results. For a received value.
    #[inline]
    pub fn as_partial(self) -> Self {
        Self { partial: true, ..self }
    }
}

/// What a round leaves behind in its team.
#[derive(Default)]
pub(crate) struct Script {
    /// Steps that are not yet admitted, in order.
    pub steps: VecDeque<NodeId>,
    /// Values held for the next round.
    pub kept: Vec<NodeId>,
    /// Values held until the round is written: those that the round before it kept, and those that need no step.
    pub held: Vec<NodeId>,
    /// What `learn` steps have read.
    pub words: Vec<u64>,
    /// `learn` steps that are not done. The next round waits for them.
    pub learning: u32,
    pub rejected: Option<Fault>,
}

/// Collects the steps of one round.
pub(crate) struct Round<'a> {
    pub(crate) graph: &'a mut Graph,
    pub(crate) script: &'a mut Script,
    pub(crate) members: &'a [Member],
    pub(crate) team: TeamKey,
    pub(crate) operation: u64,
    pub(crate) signature: &'a Signature,
    pub(crate) slot_bytes: u32,
    /// Whether every consumer can read a mapped buffer, and every such buffer stays until the operation is over.
    pub(crate) reads_buffers: bool,
}

impl Round<'_> {
    // Inlined so that the step is built in its node: a copy of it stalls on the stores that have just made it.
    #[inline(always)]
    fn add(&mut self, step: Step, bytes: u32, inputs: &[Value]) -> Value {
        assert!(bytes <= self.slot_bytes, "a schedule made a value that is larger than a chunk");
        let node = self.graph.add(self.team, self.operation, step, bytes);
        for input in inputs {
            self.graph.connect(input.node, input.offset, input.bytes, node);
        }
        self.script.steps.push_back(node);
        Value { node, offset: 0, bytes, partial: false }
    }

    /// Reads from a buffer of a local rank. Reading past its end fails the team, naming the rank.
    ///
    /// The value may be the rank's memory itself. If the call is in place, a store to the same bytes must
    /// therefore depend, through any chain of steps and vertices, on every consumer of the value.
    #[inline]
    pub fn fetch(&mut self, local: u32, side: Side, offset: u64, bytes: u32) -> Value {
        let step = Step::Fetch { local, side, offset, snapshot: false };
        let Some(place) = self.mapped(local, side, offset, bytes) else { return self.add(step, bytes, &[]) };
        // There is nothing to admit or to run, so it is done, and is only held while the round is written.
        let id = self.graph.add(self.team, self.operation, step, bytes);
        let node = &mut self.graph[id];
        (node.state, node.place, node.refs) = (State::Done, place, 1);
        self.script.held.push(id);
        Value { node: id, offset: 0, bytes, partial: false }
    }

    /// The place of some bytes of a rank's buffer, if steps can read them there.
    #[inline]
    fn mapped(&self, local: u32, side: Side, offset: u64, bytes: u32) -> Option<Place> {
        let part = self.members[local as usize].part(self.operation).filter(|_| self.reads_buffers)?;
        let buffer = part.buffers[side as usize];
        let is_mapped =
            buffer.access == Access::Mapped && offset.saturating_add(bytes.into()) <= buffer.bytes;
        is_mapped.then_some(Place { space: Space::Host(part.request?, side), offset })
    }

    /// Reads a rank's input so that, once the value is ready, a store in place cannot change it.
    #[inline]
    pub fn snapshot(&mut self, local: u32, offset: u64, bytes: u32) -> Value {
        if !self.is_in_place(local) {
            return self.fetch(local, Side::Input, offset, bytes);
        }
        self.add(Step::Fetch { local, side: Side::Input, offset, snapshot: true }, bytes, &[])
    }

    /// Receives what `vertex` sends with `tag`, which is unique in the operation for that direction.
    #[inline]
    pub fn recv(&mut self, vertex: u32, tag: u64, bytes: u32) -> Value {
        self.add(Step::Recv { from: Transfer { vertex, tag, extent: 0 }, ranks: [0; 2] }, bytes, &[])
    }

    /// Sends a value.
    #[inline]
    pub fn send(&mut self, value: Value, vertex: u32, tag: u64) {
        self.add(Step::Send { to: Transfer { vertex, tag, extent: 0 } }, value.bytes, &[value]);
    }

    /// Receives the first piece of a block whose length, `extent`, the two ends were told separately. If they
    /// differ the team fails, naming `ranks`: the sender and the receiver. The piece is a message on both
    /// ends whatever they were told, so they always meet; an empty block has an empty piece.
    pub fn recv_checked(&mut self, vertex: u32, tag: u64, bytes: u32, extent: u64, ranks: [u32; 2]) -> Value {
        assert!(bytes as usize <= MESSAGE_BYTES);
        self.add(Step::Recv { from: Transfer { vertex, tag, extent }, ranks }, bytes, &[])
    }

    /// The other end of [`recv_checked`](Self::recv_checked).
    pub fn send_checked(&mut self, value: Value, vertex: u32, tag: u64, extent: u64) {
        assert!(value.bytes as usize <= MESSAGE_BYTES);
        self.add(Step::Send { to: Transfer { vertex, tag, extent } }, value.bytes, &[value]);
    }

    /// Folds up to `MAX_INPUTS` values, left to right. With `finish`, the number of contributions, it gives the
    /// final result; otherwise partial results. One input that is partial already, or could be, costs nothing.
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
        let value = self.add(Step::Reduce { partial_inputs, finish, elements }, bytes, inputs);
        Value { partial: finish.is_none(), ..value }
    }

    /// Lays up to `MAX_INPUTS` values end to end. Empty values only delay it, and with no inputs it is an
    /// empty value that is ready at once.
    #[inline]
    pub fn join(&mut self, inputs: &[Value]) -> Value {
        let value = self.add(Step::Join, inputs.iter().map(|input| input.bytes).sum(), inputs);
        Value { partial: inputs.iter().any(|input| input.partial), ..value }
    }

    /// Writes a value to the output of a local rank, which is written at most once for each byte.
    ///
    /// If this stores the whole of a value from the same round, the value is made in that buffer.
    #[inline]
    pub fn store(&mut self, value: Value, local: u32, offset: u64) {
        self.add(Step::Store { local, offset }, value.bytes, &[value]);
    }

    /// Like [`store`](Self::store), but not before `after` is ready.
    pub fn store_after(&mut self, value: Value, local: u32, offset: u64, after: Value) {
        self.add(Step::Store { local, offset }, value.bytes, &[value, after]);
    }

    /// Holds a value for the next round, which may use it or keep it again.
    #[inline]
    pub fn keep(&mut self, value: Value) -> Value {
        let node = &mut self.graph[value.node];
        node.kept = true;
        node.refs += 1;
        self.script.kept.push(value.node);
        value
    }

    /// Copies a value of whole 8-byte words into [`learned`](Self::learned), from `word` on. The next round
    /// is not written until that is done. The words come from ranks and peers, so they are not trusted.
    pub fn learn(&mut self, value: Value, word: usize) {
        assert!(value.bytes.is_multiple_of(8));
        let end = word + value.bytes as usize / 8;
        if self.script.words.len() < end {
            self.script.words.resize(end, 0);
        }
        self.script.learning += 1;
        self.add(Step::Learn { word }, value.bytes, &[value]);
    }

    /// What earlier rounds of this operation have learnt.
    pub fn learned(&self) -> &[u64] {
        &self.script.words
    }

    /// The length of a local rank's buffer. Only a broadcast runs before all local ranks have posted.
    pub fn buffer_bytes(&self, local: u32, side: Side) -> u64 {
        self.members[local as usize].part(self.operation).map_or(0, |part| part.buffers[side as usize].bytes)
    }

    /// Whether a local rank's input and output share memory.
    pub fn is_in_place(&self, local: u32) -> bool {
        self.members[local as usize].part(self.operation).is_some_and(|part| part.in_place)
    }

    /// The operation's number in its team, for a fault.
    pub fn operation(&self) -> u64 {
        self.operation
    }

    /// Fails the team instead of running this round.
    pub fn reject(&mut self, fault: Fault) {
        self.script.rejected.get_or_insert(fault);
    }
}
