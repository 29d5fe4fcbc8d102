//! What each operator means.

use half::{bf16, f16};
use outboard_proto::{DataType, Op};

/// Reduces `inputs`, folding from left to right.
///
/// # Panics
///
/// If there is no input, if their lengths differ, or if the type does not support the operator.
pub fn reduce(dtype: DataType, op: Op, inputs: &[&[u8]]) -> Vec<u8> {
    assert!(dtype.supports(op), "{op} is not defined on {dtype}");
    assert!(inputs.iter().all(|input| input.len() == inputs[0].len()), "the inputs differ in length");
    assert!(inputs[0].len().is_multiple_of(dtype.bytes()), "the inputs end inside an element");
    let n = inputs.len();

    macro_rules! integer {
        ($type:ty) => {
            fold(
                inputs,
                <$type>::from_le_bytes,
                |a, b| match op {
                    Op::Sum | Op::Avg => a.wrapping_add(b),
                    Op::Prod => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::Land => (a != 0 && b != 0).into(),
                    Op::Lor => (a != 0 || b != 0).into(),
                    Op::Lxor => ((a != 0) != (b != 0)).into(),
                    Op::Band => a & b,
                    Op::Bor => a | b,
                    Op::Bxor => a ^ b,
                    _ => unreachable!(),
                },
                |a| match op {
                    Op::Avg => ((i128::from(a) / n as i128) as $type).to_le_bytes(),
                    Op::Land | Op::Lor | Op::Lxor => <$type>::from(a != 0).to_le_bytes(),
                    _ => a.to_le_bytes(),
                },
            )
        };
    }
    macro_rules! float {
        ($type:ty, $read:expr, $write:expr) => {
            fold(
                inputs,
                $read,
                |a: $type, b: $type| match op {
                    Op::Sum | Op::Avg => a + b,
                    Op::Prod => a * b,
                    _ if a.is_nan() || b.is_nan() => <$type>::NAN,
                    Op::Min => std::cmp::min_by(a, b, <$type>::total_cmp),
                    Op::Max => std::cmp::max_by(a, b, <$type>::total_cmp),
                    _ => unreachable!(),
                },
                |a| $write(if op == Op::Avg { a / n as $type } else { a }),
            )
        };
    }
    macro_rules! complex {
        ($type:ty, $bytes:literal, $write:expr) => {
            fold::<$bytes, _>(
                inputs,
                |bytes| {
                    (
                        <$type>::from_le_bytes(part(&bytes, 0)),
                        <$type>::from_le_bytes(part(&bytes, $bytes / 2)),
                    )
                },
                |(a, b), (c, d)| if op == Op::Prod { (a * c - b * d, a * d + b * c) } else { (a + c, b + d) },
                |(a, b)| {
                    let (a, b) = if op == Op::Avg { (a / n as $type, b / n as $type) } else { (a, b) };
                    pair(&$write(a), &$write(b))
                },
            )
        };
    }
    macro_rules! indexed {
        ($type:ty, $bytes:literal, $is_nan:expr, $compare:expr, $write:expr) => {
            indexed!($type, $bytes, $is_nan, $compare, $write, i32, i32::cmp)
        };
        ($type:ty, $bytes:literal, $is_nan:expr, $compare:expr, $write:expr, $index:ty, $compare_indices:expr) => {
            fold::<$bytes, _>(
                inputs,
                |bytes| {
                    (
                        <$type>::from_le_bytes(part(&bytes, 0)),
                        <$index>::from_le_bytes(part(&bytes, $bytes / 2)),
                    )
                },
                |a, b| {
                    let by_value = match ($is_nan(a.0), $is_nan(b.0)) {
                        (false, false) if op == Op::Minloc => $compare(&a.0, &b.0),
                        (false, false) => $compare(&b.0, &a.0),
                        (a_is_nan, b_is_nan) => bool::cmp(&b_is_nan, &a_is_nan),
                    };
                    if by_value.then($compare_indices(&a.1, &b.1)).is_le() { a } else { b }
                },
                |(value, index)| pair(&$write(value), &index.to_le_bytes()),
            )
        };
    }

    match dtype {
        DataType::I8 => integer!(i8),
        DataType::I16 => integer!(i16),
        DataType::I32 => integer!(i32),
        DataType::I64 => integer!(i64),
        DataType::U8 => integer!(u8),
        DataType::U16 => integer!(u16),
        DataType::U32 => integer!(u32),
        DataType::U64 => integer!(u64),
        DataType::F16 => float!(f32, |bytes| f16::from_le_bytes(bytes).to_f32(), write_f16),
        DataType::Bf16 => float!(f32, |bytes| bf16::from_le_bytes(bytes).to_f32(), write_bf16),
        DataType::F32 => float!(f32, f32::from_le_bytes, write_f32),
        DataType::F64 => float!(f64, f64::from_le_bytes, write_f64),
        DataType::ComplexF32 => complex!(f32, 8, write_f32),
        DataType::ComplexF64 => complex!(f64, 16, write_f64),
        DataType::I32Index => indexed!(i32, 8, |_| false, i32::cmp, i32::to_le_bytes),
        DataType::I64Index => indexed!(i64, 16, |_| false, i64::cmp, i64::to_le_bytes),
        DataType::F32Index => indexed!(f32, 8, f32::is_nan, f32::total_cmp, write_f32),
        DataType::F64Index => indexed!(f64, 16, f64::is_nan, f64::total_cmp, write_f64),
        DataType::F32Pair => indexed!(f32, 8, f32::is_nan, f32::total_cmp, write_f32, f32, f32::total_cmp),
        DataType::F64Pair => indexed!(f64, 16, f64::is_nan, f64::total_cmp, write_f64, f64, f64::total_cmp),
        _ => unimplemented!("{dtype}"),
    }
}

fn fold<const BYTES: usize, T: Copy>(
    inputs: &[&[u8]],
    read: impl Fn([u8; BYTES]) -> T,
    combine: impl Fn(T, T) -> T,
    write: impl Fn(T) -> [u8; BYTES],
) -> Vec<u8> {
    let mut values: Vec<T> = inputs[0].as_chunks().0.iter().map(|bytes| read(*bytes)).collect();
    for input in &inputs[1..] {
        for (value, bytes) in values.iter_mut().zip(input.as_chunks().0) {
            *value = combine(*value, read(*bytes));
        }
    }
    values.into_iter().map(write).collect::<Vec<_>>().into_flattened()
}

fn part<const BYTES: usize>(bytes: &[u8], offset: usize) -> [u8; BYTES] {
    std::array::from_fn(|index| bytes[offset + index])
}

/// An element of two parts, padded with zeros.
#[inline]
pub(crate) fn pair<const BYTES: usize>(first: &[u8], second: &[u8]) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    bytes[..first.len()].copy_from_slice(first);
    bytes[first.len()..][..second.len()].copy_from_slice(second);
    bytes
}

fn write_f16(value: f32) -> [u8; 2] {
    if value.is_nan() { 0x7e00 } else { f16::from_f32(value).to_bits() }.to_le_bytes()
}

fn write_bf16(value: f32) -> [u8; 2] {
    if value.is_nan() { 0x7fc0 } else { bf16::from_f32(value).to_bits() }.to_le_bytes()
}

fn write_f32(value: f32) -> [u8; 4] {
    if value.is_nan() { 0x7fc0_0000 } else { value.to_bits() }.to_le_bytes()
}

fn write_f64(value: f64) -> [u8; 8] {
    if value.is_nan() { 0x7ff8_0000_0000_0000 } else { value.to_bits() }.to_le_bytes()
}
