//! The k-ary tree, filled level by level. No node sends or receives the vector more than k + 1 times in a
//! group.

use super::tree::{self, TreePattern};
use super::{Cursor, ScheduleContext};
use crate::round::Round;

struct Radix(u32);

impl TreePattern for Radix {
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

pub(super) fn run(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    tree::run_over(&Radix(context.plan.radix), context, cursor, round)
}
