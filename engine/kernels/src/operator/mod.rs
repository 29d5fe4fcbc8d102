//! The arithmetic, written for one lane and without branches so that it compiles to vector code.

mod float;
mod indexed;
mod integer;

pub(crate) use float::*;
pub(crate) use indexed::*;
pub(crate) use integer::*;

use crate::isa::{Block, Vector};

/// A 16-bit float format, whose lanes are accumulated in `f32`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Half {
    F16,
    Bf16,
}

/// A type for which every bit pattern is a value, with no padding.
///
/// # Safety
///
/// The type must have no padding, and no bit pattern that is invalid.
pub(crate) unsafe trait Lane: Copy {}

macro_rules! lanes {
    ($($type:ty),*) => {
        // SAFETY: these are numbers and arrays of numbers.
        $(unsafe impl Lane for $type {})*
    };
}
lanes!(i8, i16, i32, i64, u8, u16, u32, u64, f32, f64);
// SAFETY: an array adds no padding.
unsafe impl<T: Lane> Lane for [T; 2] {}

/// One operator on one type.
pub(crate) trait Operator {
    /// What is accumulated.
    type Lane: Lane;
    /// The format of raw elements, if it is not `Lane`, which is then `f32`.
    const HALF: Option<Half> = None;
    /// Whether it gets loops of its own for two inputs.
    const IS_COMMON: bool = false;

    /// Folds `b` into `a`.
    fn combine(a: Self::Lane, b: Self::Lane) -> Self::Lane;

    /// Turns the fold of all contributions into the result.
    #[inline(always)]
    fn finish(a: Self::Lane, _contributions: &Divisor) -> Self::Lane {
        a
    }

    /// Prepares to divide by `contributions`.
    #[inline(always)]
    fn divisor(contributions: u32) -> Divisor {
        Divisor::plain(contributions)
    }

    /// Gives each value one bit pattern. It is applied to all that is stored.
    #[inline(always)]
    fn canonical(a: Self::Lane) -> Self::Lane {
        a
    }

    /// `combine` on each lane of a block.
    #[inline(always)]
    fn combine_block<V: Vector>(a: Block<V>, b: Block<V>) -> Block<V> {
        a.zip(b, Self::combine)
    }

    /// `canonical` on each lane of a block.
    #[inline(always)]
    fn canonical_block<V: Vector>(a: Block<V>) -> Block<V> {
        a.map(Self::canonical)
    }
}

/// The number of contributions, and for integers what replaces a division by it.
#[derive(Clone, Copy)]
pub(crate) struct Divisor {
    value: u32,
    multiplier: u64,
    shifts: [u32; 2],
}

impl Divisor {
    #[inline(always)]
    fn plain(value: u32) -> Self {
        Self { value, multiplier: 0, shifts: [0; 2] }
    }
}
