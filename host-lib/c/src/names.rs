//! The codes of collectives, types, operators and algorithms.
//!
//! Where there is no sensible default they start at 1, so that a field that was left at zero is an error.
#![allow(dead_code)] // They are for C; the library converts by arithmetic.

use outboard::{Algorithm, Collective, DataType, Op};

use crate::status::{CallError, Result};

/// What a team does together: OUTBOARD_BARRIER to OUTBOARD_EXSCAN.
pub type outboard_collective = i32;

/// Nobody leaves before everybody has entered.
pub const OUTBOARD_BARRIER: outboard_collective = 1;
/// Every rank gets the reduction of all inputs.
pub const OUTBOARD_ALLREDUCE: outboard_collective = 2;
/// Every rank gets the root's buffer.
pub const OUTBOARD_BCAST: outboard_collective = 3;
/// The root gets the reduction of all inputs.
pub const OUTBOARD_REDUCE: outboard_collective = 4;
/// Every rank gets every rank's block.
pub const OUTBOARD_ALLGATHER: outboard_collective = 5;
/// OUTBOARD_ALLGATHER with a length for each rank.
pub const OUTBOARD_ALLGATHERV: outboard_collective = 6;
/// Rank i gets block i of the reduction.
pub const OUTBOARD_REDUCE_SCATTER: outboard_collective = 7;
/// OUTBOARD_REDUCE_SCATTER with a length for each rank.
pub const OUTBOARD_REDUCE_SCATTERV: outboard_collective = 8;
/// Rank i gets block i of every rank.
pub const OUTBOARD_ALLTOALL: outboard_collective = 9;
/// OUTBOARD_ALLTOALL with a length for each pair of ranks.
pub const OUTBOARD_ALLTOALLV: outboard_collective = 10;
/// The root gets every rank's block.
pub const OUTBOARD_GATHER: outboard_collective = 11;
/// OUTBOARD_GATHER with a length for each rank.
pub const OUTBOARD_GATHERV: outboard_collective = 12;
/// Rank i gets block i of the root.
pub const OUTBOARD_SCATTER: outboard_collective = 13;
/// OUTBOARD_SCATTER with a length for each rank.
pub const OUTBOARD_SCATTERV: outboard_collective = 14;
/// The root does not leave before everybody has entered.
pub const OUTBOARD_FAN_IN: outboard_collective = 15;
/// Nobody leaves before the root has entered.
pub const OUTBOARD_FAN_OUT: outboard_collective = 16;
/// Rank i gets the reduction of ranks 0 to i.
pub const OUTBOARD_SCAN: outboard_collective = 17;
/// Rank i gets the reduction of ranks 0 to i - 1; rank 0's output is left alone.
pub const OUTBOARD_EXSCAN: outboard_collective = 18;

/// The type of an element: OUTBOARD_I8 to OUTBOARD_F64_PAIR.
pub type outboard_dtype = i32;

/// int8_t.
pub const OUTBOARD_I8: outboard_dtype = 1;
/// int16_t.
pub const OUTBOARD_I16: outboard_dtype = 2;
/// int32_t.
pub const OUTBOARD_I32: outboard_dtype = 3;
/// int64_t.
pub const OUTBOARD_I64: outboard_dtype = 4;
/// uint8_t.
pub const OUTBOARD_U8: outboard_dtype = 5;
/// uint16_t.
pub const OUTBOARD_U16: outboard_dtype = 6;
/// uint32_t.
pub const OUTBOARD_U32: outboard_dtype = 7;
/// uint64_t.
pub const OUTBOARD_U64: outboard_dtype = 8;
/// IEEE half precision.
pub const OUTBOARD_F16: outboard_dtype = 9;
/// bfloat16.
pub const OUTBOARD_BF16: outboard_dtype = 10;
/// float.
pub const OUTBOARD_F32: outboard_dtype = 11;
/// double.
pub const OUTBOARD_F64: outboard_dtype = 12;
/// float _Complex.
pub const OUTBOARD_COMPLEX_F32: outboard_dtype = 13;
/// double _Complex.
pub const OUTBOARD_COMPLEX_F64: outboard_dtype = 14;
/// struct { int32_t value; int32_t index; }
pub const OUTBOARD_I32_INDEX: outboard_dtype = 15;
/// struct { int64_t value; int32_t index; }
pub const OUTBOARD_I64_INDEX: outboard_dtype = 16;
/// struct { float value; int32_t index; }
pub const OUTBOARD_F32_INDEX: outboard_dtype = 17;
/// struct { double value; int32_t index; }
pub const OUTBOARD_F64_INDEX: outboard_dtype = 18;
/// struct { float value; float index; }
pub const OUTBOARD_F32_PAIR: outboard_dtype = 19;
/// struct { double value; double index; }
pub const OUTBOARD_F64_PAIR: outboard_dtype = 20;

/// A reduction operator: OUTBOARD_SUM to OUTBOARD_MAXLOC.
pub type outboard_op = i32;

/// The sum. Integers wrap.
pub const OUTBOARD_SUM: outboard_op = 1;
/// The product. Integers wrap.
pub const OUTBOARD_PROD: outboard_op = 2;
/// The least. NaN propagates, and -0 is less than +0.
pub const OUTBOARD_MIN: outboard_op = 3;
/// The greatest. NaN propagates, and +0 is greater than -0.
pub const OUTBOARD_MAX: outboard_op = 4;
/// The sum divided by the number of contributions; for integers, toward zero.
pub const OUTBOARD_AVG: outboard_op = 5;
/// 1 if no input is zero, else 0.
pub const OUTBOARD_LAND: outboard_op = 6;
/// 1 if any input is not zero, else 0.
pub const OUTBOARD_LOR: outboard_op = 7;
/// 1 if an odd number of inputs are not zero, else 0.
pub const OUTBOARD_LXOR: outboard_op = 8;
/// Bitwise and.
pub const OUTBOARD_BAND: outboard_op = 9;
/// Bitwise or.
pub const OUTBOARD_BOR: outboard_op = 10;
/// Bitwise exclusive or.
pub const OUTBOARD_BXOR: outboard_op = 11;
/// The least value with its index; of equal values, the lowest index.
pub const OUTBOARD_MINLOC: outboard_op = 12;
/// The greatest value with its index; of equal values, the lowest index.
pub const OUTBOARD_MAXLOC: outboard_op = 13;

/// How the agents run a collective: an OUTBOARD_ALGORITHM_ code.
pub type outboard_algorithm = i32;

/// Chosen by size and team, from the team's tuning table.
pub const OUTBOARD_ALGORITHM_AUTO: outboard_algorithm = 0;
/// A k-nomial tree.
pub const OUTBOARD_ALGORITHM_KNOMIAL: outboard_algorithm = 1;
/// OUTBOARD_ALGORITHM_KNOMIAL with k = 2.
pub const OUTBOARD_ALGORITHM_BINOMIAL: outboard_algorithm = 2;
/// A k-ary tree.
pub const OUTBOARD_ALGORITHM_RADIX: outboard_algorithm = 3;
/// Two binary trees that carry half the data each.
pub const OUTBOARD_ALGORITHM_DOUBLE_TREE: outboard_algorithm = 4;
/// Each node sends to the next. A node is the ranks of a team that share one agent.
pub const OUTBOARD_ALGORITHM_RING: outboard_algorithm = 5;
/// Exchanges over distances 1, 2, 4 and so on.
pub const OUTBOARD_ALGORITHM_RECURSIVE_DOUBLING: outboard_algorithm = 6;
/// Scatters or reduce-scatters, then allgathers.
pub const OUTBOARD_ALGORITHM_SCATTER_GATHER: outboard_algorithm = 7;
/// Each block goes straight to the node that needs it.
pub const OUTBOARD_ALGORITHM_DIRECT: outboard_algorithm = 8;
/// Blocks are forwarded over distances that are powers of two.
pub const OUTBOARD_ALGORITHM_BRUCK: outboard_algorithm = 9;

#[inline]
fn decode<T: Copy>(all: &[T], first: i32, code: i32, field: &str, example: &str) -> Result<T> {
    let found = usize::try_from(code.wrapping_sub(first)).ok().and_then(|index| all.get(index));
    found
        .copied()
        .ok_or_else(|| CallError::argument(format!("{field} is {code}; use a code such as {example}")))
}

#[inline]
pub(crate) fn collective(code: outboard_collective) -> Result<Collective> {
    decode(Collective::ALL, 1, code, "collective", "OUTBOARD_ALLREDUCE")
}

#[inline]
pub(crate) fn dtype(code: outboard_dtype) -> Result<DataType> {
    decode(DataType::ALL, 1, code, "dtype", "OUTBOARD_F32")
}

#[inline]
pub(crate) fn op(code: outboard_op) -> Result<Op> {
    decode(Op::ALL, 1, code, "op", "OUTBOARD_SUM")
}

#[inline]
pub(crate) fn algorithm(code: outboard_algorithm) -> Result<Algorithm> {
    decode(Algorithm::ALL, 0, code, "algorithm", "OUTBOARD_ALGORITHM_AUTO")
}

#[cfg(test)]
mod tests {
    use std::fmt::{Debug, Display};

    use super::*;

    fn check<T: Display + Debug + PartialEq + Copy>(all: &[T], prefix: &str, decode: fn(i32) -> Result<T>) {
        for &value in all {
            let name = value.to_string().to_uppercase().replace('-', "_");
            let start = format!("#define OUTBOARD_{prefix}{name} ");
            let code =
                include_str!("../include/outboard.h").lines().find_map(|line| line.strip_prefix(&start));
            assert_eq!(decode(code.expect(&start).parse().unwrap()).ok(), Some(value));
        }
        assert!([i32::MIN, -1, all.len() as i32 + 1, i32::MAX].iter().all(|&code| decode(code).is_err()));
    }

    #[test]
    fn the_header_has_a_code_for_every_value_and_it_means_that_value() {
        check(Collective::ALL, "", collective);
        check(DataType::ALL, "", dtype);
        check(Op::ALL, "", op);
        check(Algorithm::ALL, "ALGORITHM_", algorithm);
    }
}
