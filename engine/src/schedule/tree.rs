//! Lays a tree over the nodes, and runs a collective up it, down it, or both.
//!
//! A tree has two levels of the same [`TreePattern`]: one over the topology groups, and one inside each
//! group. So it crosses between groups once for each group but the root's, which is the least that any tree
//! can.

use arrayvec::ArrayVec;
use outboard_proto::{Collective, Extent};

use super::vector::{ChunkedVector, Span};
use super::{Cursor, ScheduleContext, tag, wrap};
use crate::ids::Node;
use crate::round::{Round, Value};

/// More than any node has: the root of the largest team, with the largest radix, on both levels together.
const MAX_CHILDREN: usize = 384;

/// A tree over the positions `0..size`, with its root at 0.
pub(super) trait TreePattern {
    /// The parent of a position other than 0.
    fn parent(&self, position: u32, size: u32) -> u32;

    /// Visits the children, those with the deepest subtrees first.
    fn children(&self, position: u32, size: u32, visit: impl FnMut(u32));

    fn depth(&self, mut position: u32, size: u32) -> u32 {
        let mut depth = 0;
        while position != 0 {
            (position, depth) = (self.parent(position, size), depth + 1);
        }
        depth
    }
}

/// One node's place in a tree.
#[derive(Default)]
pub(super) struct TreeLinks {
    pub parent: Option<Node>,
    pub children: ArrayVec<Node, MAX_CHILDREN>,
    pub depth: u32,
}

/// The numbers `first..first + size`, which are nodes or groups, taken as a ring. `leader` has position 0.
#[derive(Clone, Copy)]
pub(super) struct RingRange {
    pub first: u32,
    pub size: u32,
    pub leader: u32,
}

impl RingRange {
    #[inline]
    pub fn position(self, member: u32) -> u32 {
        wrap(member + self.size - self.leader, self.size)
    }

    #[inline]
    pub fn member(self, position: u32) -> u32 {
        self.first + wrap(self.leader - self.first + position, self.size)
    }
}

impl TreeLinks {
    /// Adds the links of `member` in one tree over `range`. `node_of` gives the node that stands for a
    /// member.
    #[inline]
    pub fn add(
        &mut self,
        pattern: &impl TreePattern,
        range: RingRange,
        member: u32,
        node_of: impl Fn(u32) -> Node,
    ) {
        let (position, size) = (range.position(member), range.size);
        if position != 0 {
            self.parent = Some(node_of(range.member(pattern.parent(position, size))));
        }
        pattern.children(position, size, |child| self.children.push(node_of(range.member(child))));
    }

    /// Fills in this node's links in the two-level tree that has the root's node at its top.
    #[inline]
    pub fn connect(&mut self, pattern: &impl TreePattern, context: &ScheduleContext<'_>) {
        let (layout, Node(root), Node(node)) = (context.layout, context.root_node(), context.node);
        let groups = RingRange { first: 0, size: layout.groups(), leader: layout.group_of(root) };
        let leader = |group: u32| if group == groups.leader { root } else { layout.nodes_of(group).start };
        let group = layout.group_of(node);
        let nodes = layout.nodes_of(group);
        let own = RingRange { first: nodes.start, size: nodes.len() as u32, leader: leader(group) };
        if node == own.leader {
            self.add(pattern, groups, group, |group| Node(leader(group)));
        }
        self.add(pattern, own, node, Node);
        self.depth =
            pattern.depth(groups.position(group), groups.size) + pattern.depth(own.position(node), own.size);
    }

    #[inline]
    pub fn send_down(&self, round: &mut Round<'_>, value: Value, tag: u64) {
        for &child in &self.children {
            round.send(value, child, tag);
        }
    }
}

/// Runs the collective over the one tree of `pattern`.
#[inline]
pub(super) fn run_over(
    pattern: &impl TreePattern,
    context: &ScheduleContext<'_>,
    cursor: &mut Cursor,
    round: &mut Round<'_>,
) -> bool {
    let mut trees = [TreeLinks::default()];
    trees[0].connect(pattern, context);
    run(&trees, context, cursor, round)
}

/// Runs the collective over `trees`, each of which carries an equal part of the vector.
pub(super) fn run(
    trees: &[TreeLinks],
    context: &ScheduleContext<'_>,
    cursor: &mut Cursor,
    round: &mut Round<'_>,
) -> bool {
    let vector = &ChunkedVector::new(context);
    let mut more = false;
    for (index, links) in (0..).zip(trees) {
        let part = vector.part(vector.whole, index, trees.len() as u32);
        let tree_part = TreePart { vector, links, part, index };
        let rounds = match context.signature.collective {
            Collective::Bcast | Collective::FanOut => tree_part.bcast(round, cursor.chunk),
            Collective::Reduce | Collective::FanIn => tree_part.reduce(round, cursor.chunk),
            _ => tree_part.allreduce(round, cursor.chunk, &mut cursor.kept[index as usize]),
        };
        more |= cursor.chunk + 1 < rounds;
    }
    cursor.chunk += 1;
    more
}

/// The part of the vector that one tree carries. Each collective's method writes one round, and returns how
/// many rounds there are.
struct TreePart<'a> {
    vector: &'a ChunkedVector<'a>,
    links: &'a TreeLinks,
    part: Extent,
    index: u32,
}

impl TreePart<'_> {
    fn chunks(&self) -> u64 {
        self.vector.chunks.count(self.part.bytes)
    }

    fn span(&self, chunk: u64) -> Option<Span> {
        self.vector.chunks.get(self.part, chunk)
    }

    fn tag(&self, chunk: u64) -> u64 {
        tag(self.index.into(), chunk)
    }

    fn bcast(&self, round: &mut Round<'_>, round_index: u64) -> u64 {
        if let Some(span) = self.span(round_index) {
            let value = match self.links.parent {
                Some(parent) => round.recv(parent, self.tag(round_index), span.bytes),
                None => self.vector.fetch_root(round, span),
            };
            self.links.send_down(round, value, self.tag(round_index));
            self.vector.deliver(round, value, span);
        }
        self.chunks()
    }

    /// Sends a chunk of the subtree's partial results to the parent. The root gets the result instead.
    fn up(&self, round: &mut Round<'_>, chunk: u64) -> Option<(Value, Span)> {
        let span = self.span(chunk)?;
        let mut fold = self.vector.fold_locals(round, span);
        for &child in self.links.children.iter().rev() {
            fold.add(round, |round| self.vector.recv_partial(round, child, self.tag(chunk), span));
        }
        let Some(parent) = self.links.parent else {
            return Some((fold.end(round, self.vector.finish()), span));
        };
        let partial = fold.end(round, None);
        round.send(partial, parent, self.tag(chunk));
        None
    }

    fn reduce(&self, round: &mut Round<'_>, round_index: u64) -> u64 {
        if let Some((value, span)) = self.up(round, round_index) {
            self.vector.deliver(round, value, span);
        }
        self.chunks()
    }

    /// Results come down one round later for each level, so that a deep node does not hold slots for them
    /// during the whole trip to the root and back. Both ends of a transfer still write it in the same round.
    fn allreduce(&self, round: &mut Round<'_>, round_index: u64, kept: &mut Option<Value>) -> u64 {
        let (links, chunks) = (self.links, self.chunks());
        let lag = |depth: u32| u64::from(depth).min(chunks - 1);
        let (recv_lag, send_lag) = (lag(links.depth.saturating_sub(1)), lag(links.depth));
        if let Some(value) = kept.take() {
            links.send_down(round, value, self.tag(round_index - send_lag));
        }
        let result = self.up(round, round_index).or_else(|| {
            let chunk = round_index.checked_sub(recv_lag)?;
            let span = self.span(chunk)?;
            Some((round.recv(links.parent?, self.tag(chunk), span.bytes), span))
        });
        let forwards_later = send_lag > recv_lag && !links.children.is_empty();
        if let Some((value, span)) = result {
            if forwards_later {
                *kept = Some(round.keep(value, &links.children));
            } else {
                links.send_down(round, value, self.tag(round_index - recv_lag));
            }
            self.vector.deliver(round, value, span);
        }
        chunks + recv_lag + u64::from(forwards_later)
    }
}
