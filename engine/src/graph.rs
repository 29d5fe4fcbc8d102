//! The steps that have been scheduled and are still needed, with the values that flow between them.

use std::ops::{Index, IndexMut};

use arrayvec::ArrayVec;
use outboard_kernels::MAX_INPUTS;

use crate::{Place, Side, TeamKey};

/// A node's index, which is also the ticket of its work.
pub(crate) type NodeId = u32;

/// Input `i` of node `n`, as `n * MAX_INPUTS + i`.
pub(crate) type Edge = u32;
const NO_EDGE: Edge = Edge::MAX;

/// The other end of a send or a receive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub vertex: u32,
    pub tag: u64,
    /// The length of the block that this piece opens, for the receiver to check; otherwise 0.
    pub extent: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Fetch {
        local: u32,
        side: Side,
        offset: u64,
        snapshot: bool,
    },
    /// `ranks` are the sender and the receiver, for naming a difference in `extent`.
    Recv {
        from: Transfer,
        ranks: [u32; 2],
    },
    Reduce {
        partial_inputs: u8,
        finish: Option<u32>,
        elements: u32,
    },
    Join,
    Send {
        to: Transfer,
    },
    /// A second input, if any, only delays it.
    Store {
        local: u32,
        offset: u64,
    },
    Learn {
        word: usize,
    },
    /// A store that the step before it has done already.
    Elided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Free,
    /// Not yet under way anywhere but in the engine.
    Waiting,
    /// A small receive that has granted its message.
    Granted,
    /// With a worker or a host link.
    Working,
    /// With the fabric, as a put or an expect.
    OnWire,
    Done,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Input {
    pub node: NodeId,
    pub offset: u32,
    pub bytes: u32,
    /// The next consumer of the same value.
    next: Edge,
}

#[derive(Debug)]
pub(crate) struct Node {
    pub team: TeamKey,
    pub operation: u64,
    pub step: Step,
    pub state: State,
    /// The length of its value; for a step that makes none, of its first input.
    pub bytes: u32,
    /// Where its value lives, from admission on.
    pub place: Place,
    /// Whether `place` is a slot that it holds.
    pub has_slot: bool,
    /// Whether a later round may add consumers.
    pub kept: bool,
    /// Inputs that are not done, plus one until it is admitted.
    pub waiting: u8,
    /// Consumers that are not done, plus holds by the schedule.
    pub refs: u32,
    pub inputs: ArrayVec<Input, MAX_INPUTS>,
    first_consumer: Edge,
    last_consumer: Edge,
}

impl Node {
    #[inline(always)]
    fn new(team: TeamKey, operation: u64, step: Step, bytes: u32) -> Self {
        Self {
            team,
            operation,
            step,
            state: State::Waiting,
            bytes,
            place: Place::pool(0),
            has_slot: false,
            kept: false,
            waiting: 1,
            refs: 0,
            inputs: ArrayVec::new(),
            first_consumer: NO_EDGE,
            last_consumer: NO_EDGE,
        }
    }
}

/// The nodes of every team. Freed nodes are reused, so it stops growing once the windows are full.
#[derive(Default)]
pub(crate) struct Graph {
    nodes: Vec<Node>,
    free: Vec<NodeId>,
}

/// Walks the consumers that were added before a node was done, in the order they were added.
pub(crate) struct Consumers(Edge);

impl Consumers {
    /// The next consumer, and which of its inputs the value is.
    #[inline]
    pub fn next(&mut self, graph: &Graph) -> Option<(NodeId, usize)> {
        (self.0 != NO_EDGE).then(|| {
            let (node, input) = split(self.0);
            self.0 = graph[node].inputs[input].next;
            (node, input)
        })
    }
}

#[inline]
fn split(edge: Edge) -> (NodeId, usize) {
    (edge / MAX_INPUTS as u32, edge as usize % MAX_INPUTS)
}

impl Graph {
    #[inline(always)]
    pub fn add(&mut self, team: TeamKey, operation: u64, step: Step, bytes: u32) -> NodeId {
        let id = self.free.pop().unwrap_or_else(|| self.grow());
        self[id] = Node::new(team, operation, step, bytes);
        id
    }

    #[cold]
    fn grow(&mut self) -> NodeId {
        self.nodes.push(Node::new(TeamKey(0), 0, Step::Join, 0));
        self.nodes.len() as NodeId - 1
    }

    /// Makes a piece of the value of `producer` the next input of `consumer`.
    #[inline]
    pub fn connect(&mut self, producer: NodeId, offset: u32, bytes: u32, consumer: NodeId) {
        let edge = consumer * MAX_INPUTS as u32 + self[consumer].inputs.len() as u32;
        self[consumer].inputs.push(Input { node: producer, offset, bytes, next: NO_EDGE });
        let source = &mut self[producer];
        assert!(source.state != State::Free, "a schedule used a value that it did not keep");
        source.refs += 1;
        if source.state == State::Done {
            return;
        }
        match std::mem::replace(&mut source.last_consumer, edge) {
            NO_EDGE => source.first_consumer = edge,
            last => {
                let (node, input) = split(last);
                self[node].inputs[input].next = edge;
            }
        }
        self[consumer].waiting += 1;
    }

    #[inline]
    pub fn consumers(&self, id: NodeId) -> Consumers {
        Consumers(self[id].first_consumer)
    }

    /// Where input `index` of `id` lives.
    #[inline]
    pub fn input(&self, id: NodeId, index: usize) -> Place {
        let input = &self[id].inputs[index];
        self[input.node].place.plus(input.offset.into())
    }

    #[inline]
    pub fn remove(&mut self, id: NodeId) {
        self[id].state = State::Free;
        self.free.push(id);
    }

    /// The nodes of one team. It looks at every node, so it is for failures only.
    pub fn of_team(&self, team: TeamKey) -> Vec<NodeId> {
        let ids = 0..self.nodes.len() as NodeId;
        ids.filter(|&id| self[id].state != State::Free && self[id].team == team).collect()
    }

    /// The team and the peer of each send or receive that waits only for that peer. It looks at every node.
    pub fn open_transfers(&self) -> impl Iterator<Item = (TeamKey, u32)> {
        let is_open = |node: &&Node| node.waiting == 0 && !matches!(node.state, State::Free | State::Done);
        self.nodes.iter().filter(is_open).filter_map(|node| match node.step {
            Step::Send { to: peer } | Step::Recv { from: peer, .. } => Some((node.team, peer.vertex)),
            _ => None,
        })
    }

    pub fn len(&self) -> usize {
        self.nodes.len() - self.free.len()
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }
}

impl IndexMut<NodeId> for Graph {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}
