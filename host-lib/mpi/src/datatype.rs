//! What the layer needs to know of MPI's datatypes and operators.

use outboard::{DataType, Op};

use crate::abi::{Datatype, MPI, Operator, TypeGroup};
use crate::report::Reason;

/// A type that stays usable after the application has freed the one that it was made from.
pub struct Retained(pub Datatype);

impl Retained {
    pub fn new(original: Datatype) -> Self {
        Self(original.contiguous(1))
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        self.0.free();
    }
}

/// Translates a predefined operator.
pub fn predefined_op(operator: Operator) -> Option<Op> {
    use Op::*;
    let ops = [Sum, Prod, Min, Max, Land, Lor, Lxor, Band, Bor, Bxor, Minloc, Maxloc];
    MPI.operators.iter().position(|&known| known == operator).map(|index| ops[index])
}

/// Translates a reduction to outboard's data type and operator. A pair that the standard does not define is passed to
/// MPI, which may or may not accept it.
pub fn reduction(datatype: Datatype, operator: Operator) -> Result<(DataType, Op), Reason> {
    use {DataType::*, Op::*, TypeGroup::*};
    let op = predefined_op(operator).ok_or(Reason::Operator)?;
    let &(_, group) = MPI.type_groups.iter().find(|(known, _)| *known == datatype).ok_or(Reason::Datatype)?;
    let dtype = match (group, datatype.size().unwrap_or(0)) {
        (Signed | FortranInteger, 1) => I8,
        (Signed | FortranInteger, 2) => I16,
        (Signed | FortranInteger, 4) => I32,
        (Signed | FortranInteger, 8) => I64,
        (Unsigned | Logical | Byte, 1) => U8,
        (Unsigned, 2) => U16,
        (Unsigned | Logical, 4) => U32,
        (Unsigned | Logical, 8) => U64,
        (Float, 4) => F32,
        (Float, 8) => F64,
        (Complex, 8) => ComplexF32,
        (Complex, 16) => ComplexF64,
        (IntPair, 8) => I32Index,
        (IntPair, 12) => I64Index,
        (FloatPair, 8) => F32Index,
        (FloatPair, 12) => F64Index,
        (FortranPair, 8) => F32Pair,
        (FortranPair, 16) => F64Pair,
        _ => return Err(Reason::Datatype),
    };
    let is_defined = match group {
        Logical => matches!(op, Land | Lor | Lxor),
        Byte => matches!(op, Band | Bor | Bxor),
        FortranInteger => !matches!(op, Land | Lor | Lxor),
        _ => true,
    };
    if is_defined && dtype.supports(op) { Ok((dtype, op)) } else { Err(Reason::Datatype) }
}
