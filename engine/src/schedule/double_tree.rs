//! Two binary trees that carry half the vector each, after Sanders, Speck and Träff's two-tree algorithms.
//!
//! They share their root, which has one child in each. Every other node is a leaf in at least one of them,
//! so it passes on no more than one vector's worth, as in a chain, but at a depth of log n.

use super::tree::{self, TreeLinks, TreePattern};
use super::{Cursor, ScheduleContext};
use crate::round::Round;

/// The binary tree that is labelled in order from 1, so that the odd labels are leaves. Label 0 is above its
/// top.
struct InOrder {
    /// Whether each position but the root takes the next label, which makes leaves of the inner positions.
    shifted: bool,
}

impl InOrder {
    #[inline]
    fn label(&self, position: u32, size: u32) -> u32 {
        match position {
            1.. if self.shifted => position % (size - 1) + 1,
            _ => position,
        }
    }

    #[inline]
    fn position(&self, label: u32, size: u32) -> u32 {
        match label {
            1 if self.shifted => size - 1,
            2.. if self.shifted => label - 1,
            _ => label,
        }
    }
}

impl TreePattern for InOrder {
    #[inline]
    fn parent(&self, position: u32, size: u32) -> u32 {
        let label = self.label(position, size);
        let height = 1 << label.trailing_zeros();
        let is_left_child = label & (2 * height) == 0 && label + height < size;
        self.position(if is_left_child { label + height } else { label - height }, size)
    }

    #[inline]
    fn children(&self, position: u32, size: u32, mut visit: impl FnMut(u32)) {
        let label = self.label(position, size);
        let mut step = if label == 0 { size.next_power_of_two() } else { 1 << label.trailing_zeros() } / 2;
        if label != 0 && step != 0 {
            visit(self.position(label - step, size));
        }
        while step != 0 && label + step >= size {
            step /= 2;
        }
        if step != 0 {
            visit(self.position(label + step, size));
        }
    }
}

pub(super) fn run(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    let mut trees = [TreeLinks::default(), TreeLinks::default()];
    trees[0].connect(&InOrder { shifted: false }, context);
    trees[1].connect(&InOrder { shifted: true }, context);
    tree::run(&trees, context, cursor, round)
}
