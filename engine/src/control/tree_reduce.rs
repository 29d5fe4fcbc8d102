//! An allreduce of one small value over the control tree.
//!
//! A node sends each neighbour the combination of its own value with those from all its other neighbours, as
//! soon as it has them. That takes two messages on each edge, no root, and as many hops as the longest path
//! has.

use crate::ids::Node;

/// A value of which any number can be combined, in any order.
pub(crate) trait Merge: Clone {
    fn merge(&mut self, other: &Self);
}

struct TreeEdge<T> {
    neighbour: Node,
    /// The combined value of all the nodes on the neighbour's side of this edge.
    received: Option<T>,
    is_sent: bool,
}

/// One node's part in one such allreduce.
pub(crate) struct TreeReduce<T> {
    own: Option<T>,
    edges: Vec<TreeEdge<T>>,
}

impl<T: Merge> TreeReduce<T> {
    pub fn new(neighbours: impl Iterator<Item = Node>) -> Self {
        let edge = |neighbour| TreeEdge { neighbour, received: None, is_sent: false };
        Self { own: None, edges: neighbours.map(edge).collect() }
    }

    pub fn has_contributed(&self) -> bool {
        self.own.is_some()
    }

    /// Supplies this node's own value.
    pub fn contribute(&mut self, value: T) {
        assert!(self.own.replace(value).is_none(), "a node contributes once");
    }

    /// Takes a neighbour's value. A second value from it, or one from a node that is no neighbour, is
    /// ignored.
    pub fn on_value(&mut self, from: Node, value: T) {
        if let Some(edge) = self.edges.iter_mut().find(|edge| edge.neighbour == from) {
            edge.received.get_or_insert(value);
        }
    }

    /// The neighbours whose values have not come.
    pub fn missing(&self) -> Vec<Node> {
        self.edges.iter().filter(|edge| edge.received.is_none()).map(|edge| edge.neighbour).collect()
    }

    /// The combination of the values of all nodes but those on the side of `neighbour`, once they have arrived.
    pub fn total_without(&self, neighbour: Option<Node>) -> Option<T> {
        let mut total = self.own.clone()?;
        for edge in self.edges.iter().filter(|edge| Some(edge.neighbour) != neighbour) {
            total.merge(edge.received.as_ref()?);
        }
        Some(total)
    }

    /// The next value that can be sent, and the neighbour that it is for.
    pub fn next_to_send(&mut self) -> Option<(Node, T)> {
        let mut unsent = self.edges.iter().enumerate().filter(|(_, edge)| !edge.is_sent);
        let (index, value) =
            unsent.find_map(|(i, edge)| Some((i, self.total_without(Some(edge.neighbour))?)))?;
        self.edges[index].is_sent = true;
        Some((self.edges[index].neighbour, value))
    }

    /// The combination of every node's value, once all have arrived.
    pub fn total(&self) -> Option<T> {
        self.total_without(None)
    }
}
