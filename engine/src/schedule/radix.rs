//! The k-ary tree, filled level by level. No vertex sends or receives the vector more than k + 1 times in a group.

use super::tree::{self, Pattern};
use super::{Cursor, Shape};
use crate::round::Round;

struct Radix(u32);

impl Pattern for Radix {
    #[inline]
    fn parent(&self, position: u32, _size: u32) -> u32 {
        (position - 1) / self.0
    }

    #[inline]
    fn children(&self, position: u32, size: u32, visit: impl FnMut(u32)) {
        let first = position * self.0 + 1;
        (first..size.min(first + self.0)).for_each(visit);
    }
}

pub(super) fn run(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    tree::run_over(&Radix(shape.plan.radix), shape, cursor, round)
}
