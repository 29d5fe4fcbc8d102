//! Two binary trees that carry half the vector each, after Sanders, Speck and Träff's two-tree algorithms.
//!
//! They share their root, which has one child in each. Every other vertex is a leaf in at least one of them,
//! so it passes on no more than one vector's worth, as in a chain, but at a depth of log n.

use super::tree::{self, Links, Pattern};
use super::{Cursor, Shape};
use crate::round::Round;

/// The binary tree whose nodes are numbered in order from 1, so that the odd ones are leaves.
struct InOrder {
    /// Whether each position but the root takes the node of the next.
    shifted: bool,
}

impl InOrder {
    #[inline]
    fn node(&self, position: u32, size: u32) -> u32 {
        match position {
            1.. if self.shifted => position % (size - 1) + 1,
            _ => position,
        }
    }

    #[inline]
    fn position(&self, node: u32, size: u32) -> u32 {
        match node {
            1 if self.shifted => size - 1,
            2.. if self.shifted => node - 1,
            _ => node,
        }
    }
}

impl Pattern for InOrder {
    #[inline]
    fn parent(&self, position: u32, size: u32) -> u32 {
        let node = self.node(position, size);
        let height = 1 << node.trailing_zeros();
        let is_left_child = node & (2 * height) == 0 && node + height < size;
        self.position(if is_left_child { node + height } else { node - height }, size)
    }

    #[inline]
    fn children(&self, position: u32, size: u32, mut visit: impl FnMut(u32)) {
        let node = self.node(position, size);
        let mut step = if node == 0 { size.next_power_of_two() } else { 1 << node.trailing_zeros() } / 2;
        if node != 0 && step != 0 {
            visit(self.position(node - step, size));
        }
        while step != 0 && node + step >= size {
            step /= 2;
        }
        if step != 0 {
            visit(self.position(node + step, size));
        }
    }
}

pub(super) fn run(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let mut trees = [Links::default(), Links::default()];
    trees[0].connect(&InOrder { shifted: false }, shape);
    trees[1].connect(&InOrder { shifted: true }, shape);
    tree::run(&trees, shape, cursor, round)
}
