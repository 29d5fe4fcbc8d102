//! The collectives, types, operators and algorithms, with their names and wire codes.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, FromRepr, VariantArray};

/// Declares an enum whose discriminants are wire codes and whose names parse in any letter case.
macro_rules! named {
    ($(#[$meta:meta])* $name:ident { $($body:tt)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[derive(Display, EnumString, FromRepr, VariantArray)]
        #[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
        #[serde(rename_all = "kebab-case")]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum $name { $($body)* }

        impl $name {
            /// Every value, in the order of their codes.
            pub const ALL: &[Self] = <Self as VariantArray>::VARIANTS;
        }
    };
}

named! {
    /// What a team does together.
    Collective {
        /// Nobody leaves before everybody has entered.
        Barrier,
        /// Every rank gets the reduction of all inputs.
        Allreduce,
        /// Every rank gets the root's buffer.
        Bcast,
        /// The root gets the reduction of all inputs.
        Reduce,
        /// Every rank gets every rank's block.
        Allgather,
        /// `Allgather` with a length for each rank.
        Allgatherv,
        /// Rank `i` gets block `i` of the reduction.
        ReduceScatter,
        /// `ReduceScatter` with a length for each rank.
        ReduceScatterv,
        /// Rank `i` gets block `i` of every rank.
        Alltoall,
        /// `Alltoall` with a length for each pair of ranks.
        Alltoallv,
        /// The root gets every rank's block.
        Gather,
        /// `Gather` with a length for each rank.
        Gatherv,
        /// Rank `i` gets block `i` of the root.
        Scatter,
        /// `Scatter` with a length for each rank.
        Scatterv,
        /// The root does not leave before everybody has entered.
        FanIn,
        /// Nobody leaves before the root has entered.
        FanOut,
        /// Rank `i` gets the reduction of ranks `0..=i`.
        Scan,
        /// Rank `i` gets the reduction of ranks `0..i`; rank 0's output is left alone.
        Exscan,
    }
}

impl Collective {
    /// Whether it applies an operator.
    pub fn reduces(self) -> bool {
        use Collective::*;
        matches!(self, Allreduce | Reduce | ReduceScatter | ReduceScatterv | Scan | Exscan)
    }

    /// Whether it has a root.
    pub fn is_rooted(self) -> bool {
        use Collective::*;
        matches!(self, Bcast | Reduce | Gather | Gatherv | Scatter | Scatterv | FanIn | FanOut)
    }

    /// Whether its blocks differ in length.
    pub fn is_vector(self) -> bool {
        use Collective::*;
        matches!(self, Allgatherv | ReduceScatterv | Alltoallv | Gatherv | Scatterv)
    }
}

named! {
    /// The type of an element.
    #[allow(missing_docs)]
    DataType {
        I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64,
        /// Two `f32`: the real part, then the imaginary.
        ComplexF32,
        /// Two `f64`: the real part, then the imaginary.
        ComplexF64,
        /// An `i32` value, then an `i32` index.
        I32Index,
        /// An `i64` value, an `i32` index, then four bytes of padding.
        I64Index,
        /// An `f32` value, then an `i32` index.
        F32Index,
        /// An `f64` value, an `i32` index, then four bytes of padding.
        F64Index,
        /// An `f32` value, then an `f32` index, as in Fortran.
        F32Pair,
        /// An `f64` value, then an `f64` index, as in Fortran.
        F64Pair,
    }
}

impl DataType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        use DataType::*;
        match self {
            I8 | U8 => 1,
            I16 | U16 | F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | ComplexF32 | I32Index | F32Index | F32Pair => 8,
            ComplexF64 | I64Index | F64Index | F64Pair => 16,
        }
    }

    /// Whether `op` is defined on this type.
    pub fn supports(self, op: Op) -> bool {
        use {DataType::*, Op::*};
        match self {
            I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64 => !matches!(op, Minloc | Maxloc),
            F16 | Bf16 | F32 | F64 => matches!(op, Sum | Prod | Min | Max | Avg),
            ComplexF32 | ComplexF64 => matches!(op, Sum | Prod | Avg),
            I32Index | I64Index | F32Index | F64Index | F32Pair | F64Pair => matches!(op, Minloc | Maxloc),
        }
    }
}

named! {
    /// A reduction operator.
    Op {
        /// The sum. Integers wrap.
        Sum,
        /// The product. Integers wrap.
        Prod,
        /// The least. NaN propagates, and -0 is less than +0.
        Min,
        /// The greatest. NaN propagates, and +0 is greater than -0.
        Max,
        /// The sum divided by the number of contributions; for integers, toward zero.
        Avg,
        /// 1 if no input is zero, else 0.
        Land,
        /// 1 if any input is not zero, else 0.
        Lor,
        /// 1 if an odd number of inputs are not zero, else 0.
        Lxor,
        /// Bitwise and.
        Band,
        /// Bitwise or.
        Bor,
        /// Bitwise exclusive or.
        Bxor,
        /// The least value with its index; of equal values, the lowest index.
        Minloc,
        /// The greatest value with its index; of equal values, the lowest index.
        Maxloc,
    }
}

named! {
    /// How the agents run a collective among themselves.
    #[derive(Default)]
    Algorithm {
        /// Chosen by size and team, from the team's tuning table.
        #[default]
        Auto,
        /// A k-nomial tree.
        Knomial,
        /// `Knomial` with k = 2.
        Binomial,
        /// A k-ary tree.
        Radix,
        /// Two binary trees that carry half the data each.
        DoubleTree,
        /// Each node sends to the next.
        Ring,
        /// Exchanges over distances 1, 2, 4 and so on.
        RecursiveDoubling,
        /// Scatters or reduce-scatters, then allgathers.
        ScatterGather,
        /// Each block goes straight to the node that wants it.
        Direct,
        /// Blocks are forwarded over distances that are powers of two.
        Bruck,
    }
}
