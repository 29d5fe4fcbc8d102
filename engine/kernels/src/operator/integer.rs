//! Operators on integers.

use std::hint::select_unpredictable;
use std::marker::PhantomData;

use super::{Divisor, Operator};

pub(crate) struct IntSum<T>(PhantomData<T>);
pub(crate) struct IntProd<T>(PhantomData<T>);
pub(crate) struct IntMin<T>(PhantomData<T>);
pub(crate) struct IntMax<T>(PhantomData<T>);
pub(crate) struct IntAvg<T>(PhantomData<T>);
pub(crate) struct Land<T>(PhantomData<T>);
pub(crate) struct Lor<T>(PhantomData<T>);
pub(crate) struct Lxor<T>(PhantomData<T>);
pub(crate) struct Band;
pub(crate) struct Bor;
pub(crate) struct Bxor;

macro_rules! operator {
    ($name:ty, $lane:ty, |$a:ident, $b:ident| $combine:expr $(, $more:item)*) => {
        impl Operator for $name {
            type Lane = $lane;

            #[inline(always)]
            fn combine($a: $lane, $b: $lane) -> $lane {
                $combine
            }

            $(#[inline(always)] $more)*
        }
    };
}

/// In the partials of a logical operator, anything but zero is true.
macro_rules! logical {
    ($name:ty, $lane:ty, |$a:ident, $b:ident| $combine:expr) => {
        operator!(
            $name,
            $lane,
            |$a, $b| $combine,
            fn finish(a: $lane, _: &Divisor) -> $lane {
                (a != 0).into()
            }
        );
    };
}

macro_rules! width {
    ($signed:ty, $unsigned:ty, $double:ty) => {
        operator!(IntSum<$unsigned>, $unsigned, |a, b| a.wrapping_add(b));
        operator!(IntProd<$unsigned>, $unsigned, |a, b| a.wrapping_mul(b));
        operator!(IntMin<$unsigned>, $unsigned, |a, b| a.min(b));
        operator!(IntMax<$unsigned>, $unsigned, |a, b| a.max(b));
        operator!(IntMin<$signed>, $signed, |a, b| a.min(b));
        operator!(IntMax<$signed>, $signed, |a, b| a.max(b));
        logical!(Land<$unsigned>, $unsigned, |a, b| a.min(b));
        logical!(Lor<$unsigned>, $unsigned, |a, b| a | b);
        logical!(Lxor<$unsigned>, $unsigned, |a, b| select_unpredictable((a == 0) == (b == 0), 0, !0));

        // No vector unit divides integers. This is the exact method of Granlund and Montgomery,
        // "Division by Invariant Integers using Multiplication", section 4.
        operator!(
            IntAvg<$unsigned>,
            $unsigned,
            |a, b| a.wrapping_add(b),
            fn divisor(value: u32) -> Divisor {
                const BITS: u32 = <$unsigned>::BITS;
                if u64::from(value) > <$unsigned>::MAX as u64 {
                    // Every quotient is zero: shift all the bits out.
                    return Divisor { value, multiplier: 0, shifts: [1, BITS - 1] };
                }
                let log = u64::from(value).next_power_of_two().trailing_zeros();
                let excess = (1 << log) - value as $double;
                let multiplier = ((excess << BITS) / value as $double + 1) as u64;
                Divisor { value, multiplier, shifts: [log.min(1), log.saturating_sub(1)] }
            },
            fn finish(a: $unsigned, n: &Divisor) -> $unsigned {
                let product = a as $double * (n.multiplier as $unsigned) as $double;
                let high = (product >> <$unsigned>::BITS) as $unsigned;
                a.wrapping_sub(high).wrapping_shr(n.shifts[0]).wrapping_add(high).wrapping_shr(n.shifts[1])
            }
        );
        operator!(
            IntAvg<$signed>,
            $signed,
            |a, b| a.wrapping_add(b),
            fn divisor(value: u32) -> Divisor {
                IntAvg::<$unsigned>::divisor(value)
            },
            fn finish(a: $signed, n: &Divisor) -> $signed {
                let magnitude = IntAvg::<$unsigned>::finish(a.unsigned_abs(), n) as $signed;
                let sign = a >> (<$signed>::BITS - 1);
                (magnitude ^ sign).wrapping_sub(sign)
            }
        );
    };
}

width!(i8, u8, u16);
width!(i16, u16, u32);
width!(i32, u32, u64);
width!(i64, u64, u128);
operator!(Band, u8, |a, b| a & b);
operator!(Bor, u8, |a, b| a | b);
operator!(Bxor, u8, |a, b| a ^ b);
