//! The types that collectives work on.

use half::{bf16, f16};
use outboard_proto::DataType;

mod sealed {
    /// The type has no padding, and every bit pattern is one of its values.
    pub trait Plain {}

    /// A value that can carry an index.
    pub trait Indexable {
        type Padding: Copy + Default + PartialEq + std::fmt::Debug + Send + Sync;
    }
}

/// A type that collectives work on.
pub trait Element: sealed::Plain + Copy + Send + Sync + Unpin + 'static {
    /// The data type that describes it in a call.
    const TYPE: DataType;
}

/// A complex number, laid out as in C and Fortran.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

/// A value and where it came from, for [`Op::Minloc`](crate::Op) and [`Op::Maxloc`](crate::Op).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Indexed<T: sealed::Indexable> {
    /// The value that is compared.
    pub value: T,
    /// The index that accompanies the value, such as its rank.
    pub index: i32,
    padding: T::Padding,
}

impl<T: sealed::Indexable> Indexed<T> {
    /// A value and its index.
    pub fn new(value: T, index: i32) -> Self {
        Self { value, index, padding: Default::default() }
    }
}

macro_rules! elements {
    ($($type:ty => $name:ident),*) => {$(
        impl sealed::Plain for $type {}
        impl Element for $type {
            const TYPE: DataType = DataType::$name;
        }
        const _: () = assert!(size_of::<$type>() == DataType::$name.bytes());
    )*};
}

macro_rules! indexable {
    ($($type:ty => $padding:ty),*) => {$(
        impl sealed::Indexable for $type {
            type Padding = $padding;
        }
    )*};
}

indexable!(i32 => (), f32 => (), i64 => u32, f64 => u32);
elements! {
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64, Complex<f32> => ComplexF32, Complex<f64> => ComplexF64,
    Indexed<i32> => I32Index, Indexed<i64> => I64Index, Indexed<f32> => F32Index, Indexed<f64> => F64Index
}
