//! `minloc` and `maxloc`. Each value maps to an integer sort key, and the least (key, index) wins.

use std::hint::select_unpredictable;

use super::{NAN_32, NAN_64, Operator};
use crate::isa::{Block, Vector};

/// A 32-bit value, then its index, which is an `i32` or an `f32`.
pub(crate) struct Loc32<const FLOAT: bool, const MAX: bool, const FLOAT_INDEX: bool>;
/// A 64-bit value, then a word whose low half is its index, or which is an `f64` index.
pub(crate) struct Loc64<const FLOAT: bool, const MAX: bool, const FLOAT_INDEX: bool>;

macro_rules! key {
    ($name:ident, $bits:ty, $signed:ty, $float:ty) => {
        #[inline(always)]
        fn $name<const FLOAT: bool, const MAX: bool>(bits: $bits) -> $signed {
            let signed = bits as $signed;
            // Negative floats sort backwards until all but their sign is inverted.
            let ascending = if FLOAT {
                signed ^ ((signed >> (<$bits>::BITS - 1)) as $bits >> 1) as $signed
            } else {
                signed
            };
            let key = if MAX { !ascending } else { ascending };
            if FLOAT && <$float>::from_bits(bits).is_nan() { <$signed>::MIN } else { key }
        }
    };
}
key!(rank_32, u32, i32, f32);
key!(rank_64, u64, i64, f64);

/// For an `i32` value, key and index fit one integer together.
#[inline(always)]
fn pick<const MAX: bool>(a: u64, b: u64) -> u64 {
    let flip = if MAX { 0xffff_ffff_8000_0000 } else { 0x8000_0000 };
    select_unpredictable(((b.rotate_left(32) ^ flip) as i64) < (a.rotate_left(32) ^ flip) as i64, b, a)
}

macro_rules! locate {
    ($name:ident, $bits:ty, $signed:ty, $float:ty, $nan:expr, $key:ident) => {
        impl<const FLOAT: bool, const MAX: bool, const FLOAT_INDEX: bool> Operator
            for $name<FLOAT, MAX, FLOAT_INDEX>
        {
            type Lane = [$bits; 2];

            #[inline(always)]
            fn combine(a: Self::Lane, b: Self::Lane) -> Self::Lane {
                const PADDING: u32 = <$bits>::BITS - 32;
                let (rank_a, rank_b) = ($key::<FLOAT, MAX>(a[0]), $key::<FLOAT, MAX>(b[0]));
                let index_key = |bits: $bits| match FLOAT_INDEX {
                    // This is IEEE 754's total order, in which no two different indices tie.
                    true => (bits ^ ((bits as $signed >> (<$bits>::BITS - 1)) as $bits >> 1)) as $signed,
                    false => (bits << PADDING) as $signed,
                };
                let lower_index = index_key(b[1]) < index_key(a[1]);
                let second = (rank_b < rank_a) | (rank_b == rank_a) & lower_index;
                [select_unpredictable(second, b[0], a[0]), select_unpredictable(second, b[1], a[1])]
            }

            #[inline(always)]
            fn canonical([value, index]: Self::Lane) -> Self::Lane {
                let is_nan = FLOAT && <$float>::from_bits(value).is_nan();
                let index = if FLOAT_INDEX { index } else { index & <$bits>::from(u32::MAX) };
                [if is_nan { $nan } else { value }, index]
            }

            #[inline(always)]
            fn combine_block<V: Vector>(a: Block<V>, b: Block<V>) -> Block<V> {
                if FLOAT || <$bits>::BITS == 64 {
                    a.zip_pairs(b, Self::combine)
                } else {
                    a.zip(b, pick::<MAX>)
                }
            }

            #[inline(always)]
            fn canonical_block<V: Vector>(a: Block<V>) -> Block<V> {
                // An index can look like a NaN too, which only costs time.
                if <$bits>::BITS == 32 && !(FLOAT && V::any_nan(a.0, 4)) {
                    return a;
                }
                a.zip_pairs(
                    a,
                    #[inline(always)]
                    |a, _| Self::canonical(a),
                )
            }
        }
    };
}
locate!(Loc32, u32, i32, f32, NAN_32, rank_32);
locate!(Loc64, u64, i64, f64, NAN_64, rank_64);
