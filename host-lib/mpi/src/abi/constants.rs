//! The values of MPI's constants and the layouts of its types, in each of the three binary interfaces.
//!
//! The C tests in `tests/mpi/layer` are compiled with each library's own `mpi.h`, and so check these tables.

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;

use self::TypeGroup::*;
use super::handles::{self, Comm, Datatype, Errhandler, Handle, Info, Operator, Request};
use crate::library::{self, Abi};

/// The constants of the program's MPI library. They may be used only once the layer has recognised that library.
pub static MPI: LazyLock<Constants> =
    LazyLock::new(|| Constants::new(library::abi().expect("the layer runs only on an MPI that it knows")));

pub struct Constants {
    pub abi: Abi,
    pub in_place: usize,
    /// The address that stands for both `MPI_STATUS_IGNORE` and `MPI_STATUSES_IGNORE`.
    pub no_status: usize,
    pub status_bytes: usize,
    /// The offset of `MPI_ERROR` in a status.
    pub status_error_offset: usize,
    pub world: Comm,
    pub only_self: Comm,
    pub no_comm: Comm,
    pub no_request: Request,
    pub no_info: Info,
    pub errors_return: Errhandler,
    pub no_datatype: Datatype,
    pub byte: Datatype,
    pub int64: Datatype,
    /// In the order of [`OPERATORS`].
    pub operators: [Operator; OPERATORS.len()],
    /// The predefined datatypes that the layer can reduce.
    pub type_groups: Vec<(Datatype, TypeGroup)>,
    pub undefined: c_int,
    pub any_source: c_int,
    pub any_tag: c_int,
    pub no_process: c_int,
    pub err_other: c_int,
    pub err_request: c_int,
    pub err_in_status: c_int,
    /// The combiners of predefined datatypes: named, and the three that Fortran 90 kinds have.
    pub predefined_combiners: [c_int; 4],
    pub combiner_dup: c_int,
    pub combiner_contiguous: c_int,
}

/// The standard's groups of datatypes, for "Predefined Reduction Operations".
#[derive(Clone, Copy)]
pub enum TypeGroup {
    Signed,
    Unsigned,
    FortranInteger,
    Float,
    Complex,
    Logical,
    Byte,
    IntPair,
    FloatPair,
    /// Two floats of one type, of which the second is the index.
    FortranPair,
}

/// A predefined handle: the object whose address it is in Open MPI, its value in MPICH, and its value in the standard
/// ABI.
type Predefined = (&'static CStr, usize, usize);

/// Sum, prod, min, max, land, lor, lxor, band, bor, bxor, minloc and maxloc.
const OPERATORS: [Predefined; 12] = [
    (c"ompi_mpi_op_sum", 0x5800_0003, 0x21),
    (c"ompi_mpi_op_prod", 0x5800_0004, 0x24),
    (c"ompi_mpi_op_min", 0x5800_0002, 0x22),
    (c"ompi_mpi_op_max", 0x5800_0001, 0x23),
    (c"ompi_mpi_op_land", 0x5800_0005, 0x30),
    (c"ompi_mpi_op_lor", 0x5800_0007, 0x31),
    (c"ompi_mpi_op_lxor", 0x5800_0009, 0x32),
    (c"ompi_mpi_op_band", 0x5800_0006, 0x28),
    (c"ompi_mpi_op_bor", 0x5800_0008, 0x29),
    (c"ompi_mpi_op_bxor", 0x5800_000a, 0x2a),
    (c"ompi_mpi_op_minloc", 0x5800_000b, 0x38),
    (c"ompi_mpi_op_maxloc", 0x5800_000c, 0x39),
];

const CHAR_GROUP: TypeGroup = if c_char::MIN == 0 { Unsigned } else { Signed };

/// The commonest datatypes come first, because the table is searched in order.
const DATATYPES: &[(TypeGroup, Predefined)] = &[
    (Float, (c"ompi_mpi_double", 0x4c00_080b, 0x214)),
    (Float, (c"ompi_mpi_float", 0x4c00_040a, 0x210)),
    (Float, (c"ompi_mpi_dblprec", 0x4c00_081f, 0x21c)),
    (Float, (c"ompi_mpi_real", 0x4c00_041c, 0x21a)),
    (Float, (c"ompi_mpi_real4", 0x4c00_0427, 0x2d2)),
    (Float, (c"ompi_mpi_real8", 0x4c00_0829, 0x2da)),
    (Signed, (c"ompi_mpi_int", 0x4c00_0405, 0x209)),
    (Signed, (c"ompi_mpi_long", 0x4c00_0807, 0x20a)),
    (Signed, (c"ompi_mpi_long_long_int", 0x4c00_0809, 0x20b)),
    (Signed, (c"ompi_mpi_short", 0x4c00_0203, 0x208)),
    (Signed, (c"ompi_mpi_signed_char", 0x4c00_0118, 0x244)),
    (Signed, (c"ompi_mpi_int8_t", 0x4c00_0137, 0x240)),
    (Signed, (c"ompi_mpi_int16_t", 0x4c00_0238, 0x248)),
    (Signed, (c"ompi_mpi_int32_t", 0x4c00_0439, 0x250)),
    (Signed, (c"ompi_mpi_int64_t", 0x4c00_083a, 0x258)),
    (CHAR_GROUP, (c"ompi_mpi_char", 0x4c00_0101, 0x243)),
    (Unsigned, (c"ompi_mpi_unsigned", 0x4c00_0406, 0x20d)),
    (Unsigned, (c"ompi_mpi_unsigned_long", 0x4c00_0808, 0x20e)),
    (Unsigned, (c"ompi_mpi_unsigned_long_long", 0x4c00_0819, 0x20f)),
    (Unsigned, (c"ompi_mpi_unsigned_short", 0x4c00_0204, 0x20c)),
    (Unsigned, (c"ompi_mpi_unsigned_char", 0x4c00_0102, 0x245)),
    (Unsigned, (c"ompi_mpi_uint8_t", 0x4c00_013b, 0x241)),
    (Unsigned, (c"ompi_mpi_uint16_t", 0x4c00_023c, 0x249)),
    (Unsigned, (c"ompi_mpi_uint32_t", 0x4c00_043d, 0x251)),
    (Unsigned, (c"ompi_mpi_uint64_t", 0x4c00_083e, 0x259)),
    (FortranInteger, (c"ompi_mpi_aint", 0x4c00_0843, 0x201)),
    (FortranInteger, (c"ompi_mpi_offset", 0x4c00_0844, 0x203)),
    (FortranInteger, (c"ompi_mpi_count", 0x4c00_0845, 0x202)),
    (FortranInteger, (c"ompi_mpi_integer", 0x4c00_041b, 0x219)),
    (FortranInteger, (c"ompi_mpi_integer1", 0x4c00_012d, 0x2c1)),
    (FortranInteger, (c"ompi_mpi_integer2", 0x4c00_022f, 0x2c9)),
    (FortranInteger, (c"ompi_mpi_integer4", 0x4c00_0430, 0x2d1)),
    (FortranInteger, (c"ompi_mpi_integer8", 0x4c00_0831, 0x2d9)),
    (Complex, (c"ompi_mpi_c_float_complex", 0x4c00_0840, 0x212)),
    (Complex, (c"ompi_mpi_c_double_complex", 0x4c00_1041, 0x216)),
    (Complex, (c"ompi_mpi_cxx_cplex", 0x4c00_0834, 0x213)),
    (Complex, (c"ompi_mpi_cxx_dblcplex", 0x4c00_1035, 0x217)),
    (Complex, (c"ompi_mpi_cplex", 0x4c00_081e, 0x21b)),
    (Complex, (c"ompi_mpi_dblcplex", 0x4c00_1022, 0x21d)),
    (Complex, (c"ompi_mpi_complex8", 0x4c00_0828, 0x2db)),
    (Complex, (c"ompi_mpi_complex16", 0x4c00_102a, 0x2e3)),
    (Logical, (c"ompi_mpi_c_bool", 0x4c00_013f, 0x238)),
    (Logical, (c"ompi_mpi_cxx_bool", 0x4c00_0133, 0x239)),
    (Logical, (c"ompi_mpi_logical", 0x4c00_041d, 0x218)),
    (Byte, (c"ompi_mpi_byte", 0x4c00_010d, 0x247)),
    (IntPair, (c"ompi_mpi_2int", 0x4c00_0816, 0x22b)),
    (IntPair, (c"ompi_mpi_long_int", 0x8c00_0002, 0x22a)),
    (IntPair, (c"ompi_mpi_2integer", 0x4c00_0820, 0x232)),
    (FloatPair, (c"ompi_mpi_float_int", 0x8c00_0000, 0x228)),
    (FloatPair, (c"ompi_mpi_double_int", 0x8c00_0001, 0x229)),
    (FortranPair, (c"ompi_mpi_2real", 0x4c00_0821, 0x230)),
    (FortranPair, (c"ompi_mpi_2dblprec", 0x4c00_1023, 0x231)),
];

impl Abi {
    /// Picks this interface's value from those of Open MPI, MPICH and the standard ABI.
    fn pick<T: Copy>(self, values: [T; 3]) -> T {
        values[self as usize]
    }

    /// The handle is 0 if Open MPI was built without the object, as it may be without Fortran's types.
    fn handle<T: Handle>(self, (object, mpich, standard): Predefined) -> T {
        T::from_bits(match self {
            Self::OpenMpi => library::object(object),
            Self::Mpich => mpich,
            Self::Standard => standard,
        })
    }
}

impl Constants {
    fn new(abi: Abi) -> Self {
        if abi == Abi::Mpich {
            handles::use_int_handles();
        }
        Self {
            abi,
            in_place: abi.pick([1, usize::MAX, 1]),
            no_status: abi.pick([0, 1, 0]),
            status_bytes: abi.pick([24, 20, 32]),
            status_error_offset: abi.pick([8, 16, 8]),
            world: abi.handle((c"ompi_mpi_comm_world", 0x4400_0000, 0x101)),
            only_self: abi.handle((c"ompi_mpi_comm_self", 0x4400_0001, 0x102)),
            no_comm: abi.handle((c"ompi_mpi_comm_null", 0x0400_0000, 0x100)),
            no_request: abi.handle((c"ompi_request_null", 0x2c00_0000, 0x180)),
            no_info: abi.handle((c"ompi_mpi_info_null", 0x1c00_0000, 0x130)),
            errors_return: abi.handle((c"ompi_mpi_errors_return", 0x5400_0001, 0x143)),
            no_datatype: abi.handle((c"ompi_mpi_datatype_null", 0x0c00_0000, 0x200)),
            byte: abi.handle((c"ompi_mpi_byte", 0x4c00_010d, 0x247)),
            int64: abi.handle((c"ompi_mpi_int64_t", 0x4c00_083a, 0x258)),
            operators: OPERATORS.map(|operator| abi.handle(operator)),
            type_groups: DATATYPES.iter().map(|&(group, datatype)| (abi.handle(datatype), group)).collect(),
            undefined: -32766,
            any_source: abi.pick([-1, -2, -1]),
            any_tag: abi.pick([-1, -1, -2]),
            no_process: abi.pick([-2, -1, -3]),
            err_other: abi.pick([16, 15, 16]),
            err_request: abi.pick([7, 19, 7]),
            err_in_status: abi.pick([18, 17, 19]),
            predefined_combiners: abi.pick([[0, 14, 15, 16], [1, 15, 16, 17], [101, 113, 114, 115]]),
            combiner_dup: abi.pick([1, 2, 102]),
            combiner_contiguous: abi.pick([2, 3, 103]),
        }
    }
}
