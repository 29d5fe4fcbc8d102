//! The steps that have been scheduled and are still needed, with the values that flow between them.

use std::ops::{Index, IndexMut};

use arrayvec::ArrayVec;
use outboard_kernels::MAX_INPUTS;

use crate::ids::{LocalRank, Node, Rank};
use crate::{Place, Side, TeamKey, WorkRequestId};

/// A step's index, which is also the [`WorkRequestId`] of its work.
pub(crate) type StepId = WorkRequestId;

/// Input `i` of step `n`, as `n * MAX_INPUTS + i`.
pub(crate) type Edge = u32;
const NO_EDGE: Edge = Edge::MAX;

/// The other end of a send or a receive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub peer: Node,
    pub tag: u64,
    /// If this is the first piece of a block whose length the receiver must check, that length. Otherwise 0.
    pub extent: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum StepKind {
    /// Reads from a rank's buffer. A `snapshot` is always copied, and never left in that buffer.
    Fetch {
        local: LocalRank,
        side: Side,
        offset: u64,
        snapshot: bool,
    },
    /// `ranks` are the sender and the receiver, which a fault names if they differ on `extent`.
    Recv {
        from: Transfer,
        ranks: [Rank; 2],
    },
    Reduce {
        partial_inputs: u8,
        finish: Option<u32>,
        elements: u32,
    },
    /// Concatenates its inputs.
    Join,
    Send {
        to: Transfer,
    },
    /// Writes its first input to a rank's output. A second input only makes it wait.
    Store {
        local: LocalRank,
        offset: u64,
    },
    /// Copies its input into the schedule's words, from word `first` on.
    ReadWords {
        first: usize,
    },
    /// A store that the reduction before it has done already.
    Elided,
}

impl StepKind {
    /// Whether the step has a value of its own, which needs a place.
    #[inline]
    pub fn makes_value(&self) -> bool {
        matches!(self, Self::Fetch { .. } | Self::Recv { .. } | Self::Reduce { .. } | Self::Join)
    }

    /// The other end, if it is a send or a receive.
    #[inline]
    pub fn transfer(&self) -> Option<Transfer> {
        match *self {
            Self::Send { to: transfer } | Self::Recv { from: transfer, .. } => Some(transfer),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StepState {
    /// The entry holds no step.
    Free,
    /// It waits in the engine: for admission, for its inputs, for its turn or for its peer.
    Waiting,
    /// A small receive for which a clear-to-send has gone to the peer.
    Cleared,
    /// A worker or a host link is running it.
    Working,
    /// A send whose value the fabric is reading.
    Putting,
    /// A receive whose place the peer may be writing.
    AwaitingPut,
    /// Its value stays until its last consumer is done too.
    Done,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct StepInput {
    pub producer: StepId,
    pub offset: u32,
    pub bytes: u32,
    /// The next consumer of the same value.
    next: Edge,
}

#[derive(Debug)]
pub(crate) struct Step {
    pub team: TeamKey,
    pub operation: u64,
    pub kind: StepKind,
    pub state: StepState,
    /// The length of its value; for a step that makes none, of its first input.
    pub bytes: u32,
    /// Where its value lives, from admission on.
    pub place: Place,
    /// Whether `place` is a slot that it holds.
    pub has_slot: bool,
    /// How many of its inputs are not done, plus one until it is admitted. It can run when this is 0.
    pub blockers: u8,
    /// How many of its consumers are not done, plus one for each hold on it by the schedule.
    pub refs: u32,
    pub inputs: ArrayVec<StepInput, MAX_INPUTS>,
    first_consumer: Edge,
    last_consumer: Edge,
}

impl Step {
    #[inline(always)]
    fn new(team: TeamKey, operation: u64, kind: StepKind, bytes: u32) -> Self {
        Self {
            team,
            operation,
            kind,
            state: StepState::Waiting,
            bytes,
            place: Place::pool(0),
            has_slot: false,
            blockers: 1,
            refs: 0,
            inputs: ArrayVec::new(),
            first_consumer: NO_EDGE,
            last_consumer: NO_EDGE,
        }
    }
}

/// The steps of every team. Freed steps are reused, so it stops growing once every team's window of steps is
/// full.
#[derive(Default)]
pub(crate) struct Graph {
    steps: Vec<Step>,
    free: Vec<StepId>,
}

/// Walks the consumers of a step in the order in which they were added. Those added after it was done are not
/// listed.
pub(crate) struct Consumers(Edge);

impl Consumers {
    /// The next consumer, and which of its inputs the value is.
    #[inline]
    pub fn next(&mut self, graph: &Graph) -> Option<(StepId, usize)> {
        (self.0 != NO_EDGE).then(|| {
            let (step, input) = split(self.0);
            self.0 = graph[step].inputs[input].next;
            (step, input)
        })
    }
}

#[inline]
fn split(edge: Edge) -> (StepId, usize) {
    (WorkRequestId(edge / MAX_INPUTS as u32), edge as usize % MAX_INPUTS)
}

impl Graph {
    #[inline(always)]
    pub fn add(&mut self, team: TeamKey, operation: u64, kind: StepKind, bytes: u32) -> StepId {
        let id = self.free.pop().unwrap_or_else(|| self.grow());
        self[id] = Step::new(team, operation, kind, bytes);
        id
    }

    #[cold]
    fn grow(&mut self) -> StepId {
        self.steps.push(Step::new(TeamKey(0), 0, StepKind::Join, 0));
        WorkRequestId(self.steps.len() as u32 - 1)
    }

    /// Makes a piece of the value of `producer` the next input of `consumer`.
    #[inline]
    pub fn connect(&mut self, producer: StepId, offset: u32, bytes: u32, consumer: StepId) {
        let edge = consumer.0 * MAX_INPUTS as u32 + self[consumer].inputs.len() as u32;
        self[consumer].inputs.push(StepInput { producer, offset, bytes, next: NO_EDGE });
        let source = &mut self[producer];
        assert!(source.state != StepState::Free, "a schedule used a value that it did not keep");
        source.refs += 1;
        if source.state == StepState::Done {
            return;
        }
        match std::mem::replace(&mut source.last_consumer, edge) {
            NO_EDGE => source.first_consumer = edge,
            last => {
                let (step, input) = split(last);
                self[step].inputs[input].next = edge;
            }
        }
        self[consumer].blockers += 1;
    }

    #[inline]
    pub fn consumers(&self, id: StepId) -> Consumers {
        Consumers(self[id].first_consumer)
    }

    /// Where input `index` of `id` lives.
    #[inline]
    pub fn input(&self, id: StepId, index: usize) -> Place {
        let input = &self[id].inputs[index];
        self[input.producer].place.plus(input.offset.into())
    }

    #[inline]
    pub fn remove(&mut self, id: StepId) {
        self[id].state = StepState::Free;
        self.free.push(id);
    }

    /// The steps of one team. It looks at every step, so it is only for a team that fails or ends.
    pub fn steps_of(&self, team: TeamKey) -> Vec<StepId> {
        let ids = (0..self.steps.len() as u32).map(WorkRequestId);
        ids.filter(|&id| self[id].state != StepState::Free && self[id].team == team).collect()
    }

    /// The team and the peer of each send or receive that waits only for that peer. It looks at every step.
    pub fn open_transfers(&self) -> impl Iterator<Item = (TeamKey, Node)> {
        let is_open =
            |step: &&Step| step.blockers == 0 && !matches!(step.state, StepState::Free | StepState::Done);
        self.steps.iter().filter(is_open).filter_map(|step| Some((step.team, step.kind.transfer()?.peer)))
    }

    pub fn len(&self) -> usize {
        self.steps.len() - self.free.len()
    }
}

impl Index<StepId> for Graph {
    type Output = Step;

    #[inline]
    fn index(&self, id: StepId) -> &Step {
        &self.steps[id.index()]
    }
}

impl IndexMut<StepId> for Graph {
    #[inline]
    fn index_mut(&mut self, id: StepId) -> &mut Step {
        &mut self.steps[id.index()]
    }
}
