//! Schedules: pure functions from a signature, a vertex and a layout to rounds of steps.
//!
//! Every schedule is free of deadlock for one reason: the transfers of an operation have one order that all
//! vertices follow, and the earliest that is not done never needs more than the reserved slots at either end.

mod binomial_blocks;
mod bruck;
mod choice;
mod direct;
mod double_tree;
mod knomial;
mod packet;
mod radix;
mod recursive_doubling;
mod relay;
mod ring;
mod scan;
mod scatter_gather;
mod single;
mod tables;
mod tree;
mod vector;

pub use choice::{MIN_CHUNK_BYTES, Plan, algorithms, plan};
use outboard_kernels::MAX_INPUTS;
use outboard_proto::{Algorithm, Collective, Misuse, Signature};

use crate::round::{Round, Value};
use crate::{Layout, RESERVED_SLOTS};

/// The most values that a schedule holds while it combines `MAX_INPUTS` others into one more.
const MAX_KEPT: usize = 3;
const _: () = assert!(MAX_KEPT + MAX_INPUTS < RESERVED_SLOTS as usize);

/// Checks that a team of `ranks` can run `signature`.
#[inline]
pub fn validate(signature: &Signature, ranks: u32) -> Result<(), Misuse> {
    let Signature { collective, algorithm, .. } = *signature;
    signature.validate(ranks)?;
    if algorithm == Algorithm::Auto || algorithms(collective).contains(&algorithm) {
        Ok(())
    } else {
        Err(Misuse::Algorithm { collective, algorithm })
    }
}

/// All that a schedule depends on.
pub(crate) struct Shape<'a> {
    pub signature: &'a Signature,
    pub layout: &'a Layout,
    pub vertex: u32,
    pub plan: Plan,
}

impl Shape<'_> {
    /// The ranks of this vertex, by their local numbers.
    #[inline]
    fn ranks(&self) -> &[u32] {
        self.layout.ranks_of(self.vertex)
    }

    #[inline]
    fn locals(&self) -> u32 {
        self.ranks().len() as u32
    }

    #[inline]
    fn root_vertex(&self) -> u32 {
        self.layout.vertex_of(self.signature.root)
    }

    /// The root's local number, if it is one of this vertex's ranks.
    #[inline]
    fn root_local(&self) -> Option<u32> {
        (self.root_vertex() == self.vertex).then(|| self.layout.local_of(self.signature.root))
    }

    /// The vertex `distance` further round the circle, which is at most one turn.
    #[inline]
    fn ahead(&self, distance: u32) -> u32 {
        wrap(self.vertex + distance, self.layout.vertices())
    }

    /// The vertex `distance` back round the circle, which is at most one turn.
    #[inline]
    fn behind(&self, distance: u32) -> u32 {
        self.ahead(self.layout.vertices() - distance)
    }
}

/// `position % size` for a position of less than two turns.
#[inline]
fn wrap(position: u32, size: u32) -> u32 {
    if position >= size { position - size } else { position }
}

/// Names piece `piece` of `item`, which is below 2^36. Tags repeat only after 2^27 pieces of one item.
#[inline]
fn tag(item: u64, piece: u64) -> u64 {
    (piece << 36 ^ item) & !SETUP_TAG
}

/// Marks the transfers that carry lengths instead of data.
const SETUP_TAG: u64 = 1 << 63;

/// How far a schedule has come. Its size is fixed, and it starts at its default.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    /// The counters of up to three nested loops, to which each algorithm gives its own meaning.
    item: u64,
    step: u32,
    chunk: u64,
    kept: [Option<Value>; MAX_KEPT],
    /// The longest block of a `v` collective, once its tables are read and checked.
    longest: Option<u64>,
}

impl Cursor {
    /// Moves on to the next of `chunks`, or back to the first. Says whether there was a next.
    #[inline]
    fn next_chunk(&mut self, chunks: u64) -> bool {
        self.chunk = if self.chunk + 1 < chunks { self.chunk + 1 } else { 0 };
        self.chunk != 0
    }
}

/// Writes the next round, and says whether there are more.
#[inline]
pub(crate) fn next_round(shape: &Shape<'_>, cursor: &mut Cursor, round: &mut Round<'_>) -> bool {
    use {Algorithm::*, Collective::*};
    let (collective, alone) = (shape.signature.collective, shape.layout.vertices() == 1);
    if collective.is_vector() && cursor.longest.is_none() {
        return tables::read(shape, cursor, round);
    }
    match (collective, shape.plan.algorithm) {
        (Barrier | Allreduce | Bcast | Reduce | FanIn | FanOut, _) if alone => {
            single::run(shape, cursor, round)
        }

        (Scan | Exscan, RecursiveDoubling) if !alone => scan::by_doubling(shape, cursor, round),
        (Scan | Exscan, _) => scan::along_ranks(shape, cursor, round),

        (Allgather | Allgatherv, Bruck) if !alone => bruck::allgather(shape, cursor, round),
        // Empty blocks leave no trace in a packet, so they would not synchronise.
        (Alltoall, Bruck) if !alone && shape.signature.bytes == 0 => {
            recursive_doubling::run(shape, cursor, round)
        }
        (Alltoall, Bruck) if !alone => bruck::alltoall(shape, cursor, round),
        (Alltoallv, Bruck) if !alone => relay::alltoallv(shape, cursor, round),
        (Gather | Gatherv, Binomial) if !alone => binomial_blocks::gather(shape, cursor, round),
        (Scatter | Scatterv, Binomial) if !alone => binomial_blocks::scatter(shape, cursor, round),
        (Alltoall | Alltoallv | Gather | Gatherv | Scatter | Scatterv, _) => {
            direct::run(shape, cursor, round)
        }

        (_, RecursiveDoubling) if !alone => recursive_doubling::run(shape, cursor, round),
        (_, Knomial | Binomial) => knomial::run(shape, cursor, round),
        (_, Radix) => radix::run(shape, cursor, round),
        (_, DoubleTree) => double_tree::run(shape, cursor, round),
        (Bcast, ScatterGather) => scatter_gather::bcast(shape, cursor, round),
        (_, ScatterGather) => scatter_gather::allreduce(shape, cursor, round),
        (Bcast | Reduce, _) => ring::chain(shape, cursor, round),
        _ => ring::run(shape, cursor, round),
    }
}
