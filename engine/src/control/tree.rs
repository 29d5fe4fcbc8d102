//! The control tree: a fixed 4-ary tree over the nodes of a team, with node 0 at its root.
//!
//! Control messages follow this tree whatever algorithms the collectives use, so a node needs at most five
//! connections for them as long as no node is lost. After a loss they also go around the lost node.

use crate::ids::Node;

const RADIX: u32 = 4;

pub(crate) const ROOT: Node = Node(0);

pub(crate) fn parent(node: Node) -> Option<Node> {
    node.0.checked_sub(1).map(|below_root| Node(below_root / RADIX))
}

pub(crate) fn children(node: Node, node_count: u32) -> impl Iterator<Item = Node> {
    let first = node.0 * RADIX + 1;
    (first..node_count.min(first + RADIX)).map(Node)
}

/// The parent of `node`, and then its children.
pub(crate) fn neighbours(node: Node, node_count: u32) -> impl Iterator<Item = Node> {
    parent(node).into_iter().chain(children(node, node_count))
}
