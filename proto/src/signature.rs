//! What all ranks must agree on for one operation.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Algorithm, Collective, DataType, Field, Misuse, Op};

/// The largest k of a k-nomial or k-ary tree.
pub const MAX_RADIX: u8 = 64;

/// What all ranks must agree on for one operation.
///
/// Fields that a collective does not use keep the values that [`Signature::new`] gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// The collective.
    pub collective: Collective,
    /// The type of the elements. Collectives that only move bytes use `U8`.
    pub dtype: DataType,
    /// The operator.
    pub op: Op,
    /// The algorithm as the caller asked for it, so possibly `Auto`.
    pub algorithm: Algorithm,
    /// The k of a tree, or 0 for the default.
    pub radix: u8,
    /// Whether partial results of `f16` and `bf16` travel in their own type instead of `f32`.
    pub narrow: bool,
    /// The root's rank.
    pub root: u32,
    /// For `Allgatherv` and `ReduceScatterv`, a digest of the block lengths.
    pub shape: u32,
    /// The length of the vector; of one block where each rank has an equal one; of all blocks together
    /// for `Allgatherv` and `ReduceScatterv`; and 0 where ranks do not know each other's lengths.
    pub bytes: u64,
}

/// A [`Signature`] in the fixed layout that descriptors and headers carry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct WireSignature([u64; 3]);

impl Signature {
    /// The signature of `collective` over `bytes` bytes, with everything else at its default.
    pub fn new(collective: Collective, bytes: u64) -> Self {
        Self {
            collective,
            dtype: DataType::U8,
            op: Op::Sum,
            algorithm: Algorithm::Auto,
            radix: 0,
            narrow: false,
            root: 0,
            shape: 0,
            bytes,
        }
    }

    /// Sets `bytes` and `shape` of an `Allgatherv` or a `ReduceScatterv` from the length in bytes of each
    /// rank's block. The agent refuses a table that does not give the same two values.
    #[must_use]
    pub fn with_blocks(self, lengths: impl IntoIterator<Item = u64>) -> Self {
        let (bytes, digest) = lengths.into_iter().fold((0, 1), |(bytes, digest): (u64, u64), length| {
            let mixed = (digest ^ length).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (bytes.saturating_add(length), mixed ^ mixed >> 32)
        });
        Self { bytes, shape: digest as u32, ..self }
    }

    /// Checks the fields against each other and against a team of `ranks`.
    #[inline]
    pub fn validate(&self, ranks: u32) -> Result<(), Misuse> {
        let Self { dtype, op, root, radix, bytes, .. } = *self;
        if root >= ranks {
            Err(Misuse::Root { root, ranks })
        } else if !dtype.supports(op) {
            Err(Misuse::Operator { op, dtype })
        } else if bytes & (dtype.bytes() as u64 - 1) != 0 {
            Err(Misuse::PartialElement { bytes, dtype })
        } else if radix == 1 || radix > MAX_RADIX {
            Err(Misuse::Radix { radix })
        } else if bytes.saturating_mul(ranks.into()) > i64::MAX as u64 {
            Err(Misuse::TooLarge { bytes })
        } else {
            Ok(())
        }
    }

    /// The bytes of input that `rank` supplies and of output that it receives, in a team of `ranks`.
    ///
    /// The root of a broadcast has only input, and the others only output. `None` for the collectives
    /// whose lengths are in a table. The signature must be valid.
    #[inline]
    pub fn lengths(&self, rank: u32, ranks: u32) -> Option<(u64, u64)> {
        use Collective::*;
        let (one, all) = (self.bytes, self.bytes * u64::from(ranks));
        let at_root = |bytes: u64| if rank == self.root { bytes } else { 0 };
        Some(match self.collective {
            Barrier | FanIn | FanOut => (0, 0),
            Allreduce | Scan => (one, one),
            Exscan => (one, if rank == 0 { 0 } else { one }),
            Bcast => (at_root(one), one - at_root(one)),
            Reduce => (one, at_root(one)),
            Allgather => (one, all),
            ReduceScatter => (all, one),
            Alltoall => (all, all),
            Gather => (one, at_root(all)),
            Scatter => (at_root(all), one),
            Allgatherv | ReduceScatterv | Alltoallv | Gatherv | Scatterv => return None,
        })
    }

    /// The entries of the [`Extent`](crate::Extent) table that `rank` passes, in a team of `ranks`.
    pub fn table_entries(&self, rank: u32, ranks: u32) -> u64 {
        use Collective::*;
        u64::from(ranks)
            * match self.collective {
                Alltoallv => 2,
                Allgatherv | ReduceScatterv => 1,
                Gatherv | Scatterv => u64::from(rank == self.root),
                _ => 0,
            }
    }

    /// The first field in which the two differ, with both values.
    pub fn difference(&self, other: &Self) -> Option<(Field, [u64; 2])> {
        let fields = |s: &Self| {
            [
                (Field::Collective, s.collective as u64),
                (Field::DataType, s.dtype as u64),
                (Field::Operator, s.op as u64),
                (Field::Root, s.root.into()),
                (Field::Bytes, s.bytes),
                (Field::Counts, s.shape.into()),
                (Field::Algorithm, s.algorithm as u64),
                (Field::Radix, s.radix.into()),
                (Field::Narrow, s.narrow.into()),
            ]
        };
        let mut pairs = fields(self).into_iter().zip(fields(other));
        pairs.find(|(a, b)| a != b).map(|((field, a), (_, b))| (field, [a, b]))
    }

    /// Encodes the signature for a descriptor or a header.
    #[inline]
    pub fn to_wire(&self) -> WireSignature {
        let codes = [
            self.collective as u8,
            self.dtype as u8,
            self.op as u8,
            self.algorithm as u8,
            self.radix,
            self.narrow.into(),
            0,
            0,
        ];
        let root_and_shape = u64::from(self.root) | u64::from(self.shape) << 32;
        WireSignature([u64::from_le_bytes(codes), root_and_shape, self.bytes])
    }
}

impl WireSignature {
    /// Decodes the signature, unless it holds a code that this version does not know.
    #[inline]
    pub fn decode(&self) -> Option<Signature> {
        let [codes, root_and_shape, bytes] = self.0;
        let [collective, dtype, op, algorithm, radix, narrow @ (0 | 1), 0, 0] = codes.to_le_bytes() else {
            return None;
        };
        Some(Signature {
            collective: Collective::from_repr(collective)?,
            dtype: DataType::from_repr(dtype)?,
            op: Op::from_repr(op)?,
            algorithm: Algorithm::from_repr(algorithm)?,
            radix,
            narrow: narrow == 1,
            root: root_and_shape as u32,
            shape: (root_and_shape >> 32) as u32,
            bytes,
        })
    }

    /// Adds this signature to `digest`, which covers all earlier operations of a team.
    #[inline]
    pub fn chain(&self, digest: u64) -> u64 {
        // Each step is a bijection of the digest, so two histories that differ in a single word never get the same
        // digest.
        self.0
            .iter()
            .fold(digest, |digest, word| (digest ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
    }
}
