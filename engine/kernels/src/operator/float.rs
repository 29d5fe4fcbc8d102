//! Operators on real and complex floats. Rust never fuses a multiplication with an addition.

use std::marker::PhantomData;

use super::{Divisor, Half, Operator};
use crate::isa::{Block, Vector};

pub(crate) struct F16;
pub(crate) struct Bf16;

pub(crate) struct FloatSum<T>(PhantomData<T>);
pub(crate) struct FloatProd<T>(PhantomData<T>);
pub(crate) struct FloatMin<T>(PhantomData<T>);
pub(crate) struct FloatMax<T>(PhantomData<T>);
pub(crate) struct FloatAvg<T>(PhantomData<T>);
pub(crate) struct ComplexProd<T>(PhantomData<T>);

/// The one NaN of each width: positive and quiet, with no payload. Narrowing keeps it so.
pub(super) const NAN_32: u32 = 0x7fc0_0000;
pub(super) const NAN_64: u64 = 0x7ff8_0000_0000_0000;

macro_rules! operator {
    ($name:ty, $lane:ty, $half:expr, $nan:expr, |$a:ident, $b:ident| $combine:expr $(, $more:item)*) => {
        impl Operator for $name {
            type Lane = $lane;
            const HALF: Option<Half> = $half;

            #[inline(always)]
            fn combine($a: $lane, $b: $lane) -> $lane {
                $combine
            }

            #[inline(always)]
            fn canonical(a: $lane) -> $lane {
                if a.is_nan() { <$lane>::from_bits($nan) } else { a }
            }

            #[inline(always)]
            fn canonical_block<V: Vector>(a: Block<V>) -> Block<V> {
                if V::any_nan(a.0, size_of::<$lane>()) { a.map(Self::canonical) } else { a }
            }

            $($more)*
        }
    };
}

macro_rules! real {
    ($type:ty, $lane:ty, $half:expr, $nan:expr) => {
        operator!(FloatSum<$type>, $lane, $half, $nan, |a, b| a + b, const IS_COMMON: bool = true;);
        operator!(FloatProd<$type>, $lane, $half, $nan, |a, b| a * b);
        operator!(
            FloatMin<$type>,
            $lane,
            $half,
            $nan,
            |a, b| if b.is_nan() || !a.is_nan() && b.total_cmp(&a).is_lt() { b } else { a },
            #[inline(always)]
            fn combine_block<V: Vector>(a: Block<V>, b: Block<V>) -> Block<V> {
                a.extreme::<false>(b, size_of::<$lane>())
            }
        );
        operator!(
            FloatMax<$type>,
            $lane,
            $half,
            $nan,
            |a, b| if b.is_nan() || !a.is_nan() && b.total_cmp(&a).is_gt() { b } else { a },
            #[inline(always)]
            fn combine_block<V: Vector>(a: Block<V>, b: Block<V>) -> Block<V> {
                a.extreme::<true>(b, size_of::<$lane>())
            }
        );
        operator!(
            FloatAvg<$type>,
            $lane,
            $half,
            $nan,
            |a, b| a + b,
            #[inline(always)]
            fn finish(a: $lane, n: &Divisor) -> $lane {
                a / n.value as $lane
            }
        );
    };
}

real!(F16, f32, Some(Half::F16), NAN_32);
real!(Bf16, f32, Some(Half::Bf16), NAN_32);
real!(f32, f32, None, NAN_32);
real!(f64, f64, None, NAN_64);

macro_rules! complex {
    ($part:ty) => {
        impl Operator for ComplexProd<$part> {
            type Lane = [$part; 2];

            #[inline(always)]
            fn combine([a, b]: Self::Lane, [c, d]: Self::Lane) -> Self::Lane {
                [a * c - b * d, b * c + a * d]
            }

            #[inline(always)]
            fn canonical([a, b]: Self::Lane) -> Self::Lane {
                [FloatSum::<$part>::canonical(a), FloatSum::<$part>::canonical(b)]
            }

            #[inline(always)]
            fn combine_block<V: Vector>(a: Block<V>, b: Block<V>) -> Block<V> {
                if size_of::<$part>() == 4 { a.zip_pairs(b, Self::combine) } else { a.zip(b, Self::combine) }
            }

            #[inline(always)]
            fn canonical_block<V: Vector>(a: Block<V>) -> Block<V> {
                FloatSum::<$part>::canonical_block(a)
            }
        }
    };
}

complex!(f32);
complex!(f64);

impl Half {
    #[inline(always)]
    pub(crate) fn widen(self, bits: u16) -> f32 {
        match self {
            Self::F16 => half::f16::from_bits(bits).to_f32_const(),
            Self::Bf16 => f32::from_bits(u32::from(bits) << 16),
        }
    }

    /// Rounds to nearest, ties to even. A NaN must be canonical.
    #[inline(always)]
    pub(crate) fn narrow(self, value: f32) -> u16 {
        match self {
            Self::F16 => half::f16::from_f32_const(value).to_bits(),
            Self::Bf16 => round_to_bf16(value.to_bits()) as u16,
        }
    }
}

/// The bits of the nearest `bf16`, in the low half. A NaN must be canonical.
#[inline(always)]
pub(crate) fn round_to_bf16(bits: u32) -> u32 {
    bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16
}
