//! What one row measures.

use clap::ValueEnum;
use outboard::Call;
use outboard_proto::{Collective, DataType, Signature};
use serde::{Deserialize, Serialize};

use crate::flags::distinct;

/// The kind of memory that holds the input and the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum BufferKind {
    /// Allocated by the library.
    Library,
    /// The program's own, registered once.
    Registered,
    /// The program's own, passed to each call.
    Plain,
}

impl BufferKind {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Library => "library buffers",
            Self::Registered => "registered memory",
            Self::Plain => "malloc memory",
        }
    }
}

/// What one row measures, on a group that gives the progress mode and the fabric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BenchCase {
    /// The operation. Its `bytes` are those of the longest buffer of any rank, before rounding.
    pub signature: Signature,
    pub buffers: BufferKind,
}

impl BenchCase {
    /// The cases for each collective at each size, on f32 with sum and root 0. Sizes that round to the same length in a
    /// team of `ranks` give one case.
    pub fn sweep(collectives: &[Collective], sizes: &[u64], buffers: BufferKind, ranks: u32) -> Vec<Self> {
        let mut cases = Vec::new();
        for &collective in collectives {
            for &bytes in if Self::moves_data(collective) { sizes } else { &[0] } {
                let signature = Signature { dtype: DataType::F32, ..Signature::new(collective, bytes) };
                let bytes = Self { signature, buffers }.bytes(ranks);
                cases.push(Self { signature: Signature { bytes, ..signature }, buffers });
            }
        }
        distinct(cases)
    }

    /// Whether the collective has data at all.
    pub fn moves_data(collective: Collective) -> bool {
        !matches!(collective, Collective::Barrier | Collective::FanIn | Collective::FanOut)
    }

    /// Into how many blocks the longest buffer is divided.
    fn blocks(&self, ranks: u32) -> u64 {
        use Collective::*;
        let whole = matches!(self.signature.collective, Allreduce | Bcast | Reduce | Scan | Exscan);
        if whole { 1 } else { ranks.into() }
    }

    /// The length of the longest buffer, rounded up so that each block is a whole number of elements.
    pub fn bytes(&self, ranks: u32) -> u64 {
        let unit = self.blocks(ranks) * self.signature.dtype.bytes() as u64;
        self.signature.bytes.div_ceil(unit).saturating_mul(unit)
    }

    /// The factor that turns bytes a second into bus bandwidth.
    pub fn bus_factor(&self, ranks: u32) -> f64 {
        use Collective::*;
        let others = f64::from(ranks - 1) / f64::from(ranks);
        match self.signature.collective {
            Allreduce => 2.0 * others,
            Allgather | Allgatherv | ReduceScatter | ReduceScatterv | Alltoall | Alltoallv => others,
            _ => 1.0,
        }
    }

    /// The call, apart from the blocks of a `v` collective.
    pub fn call(&self) -> Call<'static> {
        let Signature { collective, op, root, algorithm, radix, narrow, .. } = self.signature;
        Call::new(collective)
            .op(op)
            .root(root as usize)
            .algorithm(algorithm)
            .radix(radix)
            .narrow_partials(narrow)
    }

    /// The length by which `auto` chooses: see [`Signature::bytes`].
    pub fn signature_bytes(&self, ranks: u32) -> u64 {
        match self.signature.collective {
            Collective::Allgatherv | Collective::ReduceScatterv => self.bytes(ranks),
            collective if collective.is_vector() => 0,
            _ => self.bytes(ranks) / self.blocks(ranks),
        }
    }

    /// The operation as the reference model sees it, which gives its inputs and its expected outputs.
    ///
    /// The blocks of a `v` collective alternate between 1.5 and 0.5 times an equal share.
    pub fn reference(&self, ranks: u32, seed: u64) -> outboard_reference::Case {
        let block = self.bytes(ranks) / self.blocks(ranks);
        let element = self.signature.dtype.bytes() as u64;
        let half = block / element / 2 * element;
        let uneven = |index: u32| match index % 2 {
            0 if index + 1 == ranks => block,
            0 => block + half,
            _ => block - half,
        };
        let all = 0..ranks;
        let counts: Vec<u64> = match self.signature.collective {
            Collective::Alltoallv => {
                all.clone().flat_map(|from| all.clone().map(move |to| uneven((from + to) % ranks))).collect()
            }
            collective if collective.is_vector() => all.map(uneven).collect(),
            _ => Vec::new(),
        };
        let signature = Signature { bytes: block, ..self.signature };
        outboard_reference::Case { signature, ranks, counts, seed }
    }
}
