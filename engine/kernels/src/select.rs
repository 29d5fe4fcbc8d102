//! Which kernel serves a type and an operator. Pairs that compute the same bits share one kernel.

use outboard_proto::{DataType, Op};

use crate::operator::{
    Band, Bf16, Bor, Bxor, ComplexProd, F16, FloatAvg, FloatMax, FloatMin, FloatProd, FloatSum, IntAvg,
    IntMax, IntMin, IntProd, IntSum, Land, Loc32, Loc64, Lor, Lxor,
};
use crate::pass::Kernel;

/// The kernel, and how many of its lanes make one element.
#[inline]
pub(crate) fn kernel(dtype: DataType, op: Op) -> (&'static Kernel, usize) {
    #[cold]
    fn unsupported(dtype: DataType, op: Op) -> ! {
        panic!("{op} is not defined on {dtype}")
    }
    macro_rules! of {
        ($operator:ty) => {
            &const { Kernel::of::<$operator>() }
        };
    }
    macro_rules! integer {
        ($type:ty, $bits:ty) => {
            match op {
                Op::Sum => of!(IntSum<$bits>),
                Op::Prod => of!(IntProd<$bits>),
                Op::Min => of!(IntMin<$type>),
                Op::Max => of!(IntMax<$type>),
                Op::Avg => of!(IntAvg<$type>),
                Op::Land => of!(Land<$bits>),
                Op::Lor => of!(Lor<$bits>),
                Op::Lxor => of!(Lxor<$bits>),
                Op::Band => return (of!(Band), size_of::<$bits>()),
                Op::Bor => return (of!(Bor), size_of::<$bits>()),
                Op::Bxor => return (of!(Bxor), size_of::<$bits>()),
                _ => unsupported(dtype, op),
            }
        };
    }
    macro_rules! float {
        ($type:ty) => {
            match op {
                Op::Sum => of!(FloatSum<$type>),
                Op::Prod => of!(FloatProd<$type>),
                Op::Min => of!(FloatMin<$type>),
                Op::Max => of!(FloatMax<$type>),
                Op::Avg => of!(FloatAvg<$type>),
                _ => unsupported(dtype, op),
            }
        };
    }
    macro_rules! complex {
        ($type:ty) => {
            match op {
                Op::Sum => return (of!(FloatSum<$type>), 2),
                Op::Avg => return (of!(FloatAvg<$type>), 2),
                Op::Prod => of!(ComplexProd<$type>),
                _ => unsupported(dtype, op),
            }
        };
    }
    macro_rules! indexed {
        ($operator:ident, $is_float:literal, $has_float_index:literal) => {
            match op {
                Op::Minloc => of!($operator<$is_float, false, $has_float_index>),
                Op::Maxloc => of!($operator<$is_float, true, $has_float_index>),
                _ => unsupported(dtype, op),
            }
        };
    }
    let kernel: &Kernel = match dtype {
        DataType::I8 => integer!(i8, u8),
        DataType::I16 => integer!(i16, u16),
        DataType::I32 => integer!(i32, u32),
        DataType::I64 => integer!(i64, u64),
        DataType::U8 => integer!(u8, u8),
        DataType::U16 => integer!(u16, u16),
        DataType::U32 => integer!(u32, u32),
        DataType::U64 => integer!(u64, u64),
        DataType::F16 => float!(F16),
        DataType::Bf16 => float!(Bf16),
        DataType::F32 => float!(f32),
        DataType::F64 => float!(f64),
        DataType::ComplexF32 => complex!(f32),
        DataType::ComplexF64 => complex!(f64),
        DataType::I32Index => indexed!(Loc32, false, false),
        DataType::F32Index => indexed!(Loc32, true, false),
        DataType::I64Index => indexed!(Loc64, false, false),
        DataType::F64Index => indexed!(Loc64, true, false),
        DataType::F32Pair => indexed!(Loc32, true, true),
        DataType::F64Pair => indexed!(Loc64, true, true),
        _ => unsupported(dtype, op),
    };
    (kernel, 1)
}
