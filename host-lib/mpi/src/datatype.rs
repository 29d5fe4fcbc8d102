//! What the layer needs to know of MPI's datatypes and operators.

use outboard::{DataType, Op};

use crate::abi::{self, Datatype, MPI, Operator};
use crate::report::Reason;

/// The standard's groups of datatypes for reductions. The values must match `enum group` in `abi.c`.
#[derive(Clone, Copy, strum::FromRepr)]
#[repr(i32)]
enum TypeGroup {
    Signed = 1,
    Unsigned,
    FortranInteger,
    Float,
    Complex,
    Logical,
    Byte,
    IntPair,
    FloatPair,
}

impl Datatype {
    /// The bytes of data in one element.
    #[inline]
    pub fn size(self) -> Option<u64> {
        let mut size = -1;
        if self != MPI.no_datatype {
            abi::PMPI_Type_size_x(self, &mut size);
        }
        size.try_into().ok()
    }

    /// The distance between elements.
    pub fn extent(self) -> i64 {
        let mut extent = 0;
        abi::PMPI_Type_get_extent_x(self, &mut 0, &mut extent);
        extent
    }

    /// Whether an array of this type is contiguous and in order, so that packing would not change it.
    pub fn is_dense(self) -> bool {
        abi::outboard_mpi_is_dense(self) != 0
    }
}

/// A type that stays usable after the application has freed the one that it was made from.
pub struct Retained(pub Datatype);

impl Retained {
    pub fn new(original: Datatype) -> Self {
        let mut copy = MPI.no_datatype;
        abi::PMPI_Type_contiguous(1, original, &mut copy);
        abi::PMPI_Type_commit(&mut copy);
        Self(copy)
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        abi::PMPI_Type_free(&mut self.0);
    }
}

/// Translates a reduction to outboard's data type and operator. A pair that the standard does not define is passed to
/// MPI, which may or may not accept it.
pub fn reduction(datatype: Datatype, operator: Operator) -> Result<(DataType, Op), Reason> {
    use {DataType::*, Op::*, TypeGroup::*};
    let ops = [Sum, Prod, Min, Max, Land, Lor, Lxor, Band, Bor, Bxor, Minloc, Maxloc];
    let op = ops[MPI.operators.iter().position(|&known| known == operator).ok_or(Reason::Operator)?];
    let group = TypeGroup::from_repr(abi::outboard_mpi_group(datatype)).ok_or(Reason::Datatype)?;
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
