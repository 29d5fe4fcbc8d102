//! The k-nomial tree: a position's parent is that position without its lowest digit in base k that is not 0.
//!
//! It is the shallowest tree for small data, but its root sends or receives the vector (k - 1) log n times.

use super::tree::{self, TreePattern};
use super::{Cursor, ScheduleContext};
use crate::round::Round;

pub(super) struct Knomial(pub u32);

impl Knomial {
    /// The weight of the lowest digit that is not 0; for the root, the least weight that covers `size`.
    #[inline]
    fn lowest_weight(&self, position: u32, size: u32) -> u32 {
        let mut weight = 1;
        while weight < size && position.is_multiple_of(weight * self.0) {
            weight *= self.0;
        }
        weight
    }
}

impl TreePattern for Knomial {
    #[inline]
    fn parent(&self, position: u32, size: u32) -> u32 {
        position - position % (self.lowest_weight(position, size) * self.0)
    }

    #[inline]
    fn children(&self, position: u32, size: u32, mut visit: impl FnMut(u32)) {
        let mut weight = self.lowest_weight(position, size);
        while weight > 1 {
            weight /= self.0;
            let children = (1..self.0).map(|digit| position + digit * weight);
            children.take_while(|&child| child < size).for_each(&mut visit);
        }
    }
}

pub(super) fn run(context: &ScheduleContext<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    tree::run_over(&Knomial(context.plan.radix), context, cursor, round)
}
