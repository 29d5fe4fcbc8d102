//! One collective of a whole team: each rank's call, and what its memory should hold afterwards.

use std::ops::Range;

use fastrand::Rng;
use outboard_engine::{Access, Side};
use outboard_proto::{Collective, Extent, Signature};
use outboard_reference::{Case, outputs_v};
use zerocopy::IntoBytes;

use crate::{BufferLayout, RankCall};

/// One collective of a whole team.
#[derive(Clone, Debug)]
pub struct TeamOperation {
    /// What every rank posts.
    pub signature: Signature,
    /// The lengths of the blocks of a `v` collective, as in [`Case::counts`].
    pub counts: Vec<u64>,
    /// The input of each rank. Blocks lie end to end here, wherever they lie in the calls.
    pub inputs: Vec<Vec<u8>>,
    /// Whether the input and the output share memory, where the collective allows it.
    pub in_place: bool,
    /// This is added to every offset in a `v` collective's table, where the collective allows gaps.
    pub displacement: u64,
}

/// One rank's call, and where its result goes.
#[derive(Clone, Debug)]
pub struct RankPart {
    /// The call.
    pub call: RankCall,
    /// The blocks of the output, in rank order, in the call's memory.
    pub results: Vec<Range<usize>>,
}

impl TeamOperation {
    /// An operation on the reference's inputs, whose result does not depend on the order of reduction.
    pub fn new(mut signature: Signature, counts: Vec<u64>, ranks: u32, seed: u64) -> Self {
        if matches!(signature.collective, Collective::Allgatherv | Collective::ReduceScatterv) {
            signature = signature.with_blocks(counts.iter().copied());
        }
        let case = Case { signature, ranks, counts, seed };
        let input = |rank: u32| {
            let mut input = vec![0; case.lengths(rank).0 as usize];
            case.input(rank, 0, &mut input);
            input
        };
        Self {
            inputs: (0..ranks).map(input).collect(),
            counts: case.counts,
            ..Self::over(signature, Vec::new())
        }
    }

    /// An operation on given inputs.
    pub fn over(signature: Signature, inputs: Vec<Vec<u8>>) -> Self {
        Self { signature, counts: Vec::new(), inputs, in_place: false, displacement: 0 }
    }

    /// Every rank's output, by the reference.
    pub fn outputs(&self) -> Vec<Vec<u8>> {
        outputs_v(&self.signature, &self.counts, &self.inputs)
    }

    /// The lengths of the blocks in one of a rank's buffers, if that buffer has a block for each rank.
    fn blocks(&self, rank: u32, side: Side) -> Option<Vec<u64>> {
        use Collective::*;
        let (ranks, is_root) = (self.inputs.len(), rank == self.signature.root);
        let has_blocks = match (self.signature.collective, side) {
            (Gather | Gatherv, Side::Output) | (Scatter | Scatterv, Side::Input) => is_root,
            (Allgather | Allgatherv, Side::Output) | (ReduceScatter | ReduceScatterv, Side::Input) => true,
            (collective, _) => matches!(collective, Alltoall | Alltoallv),
        };
        let length = |other: usize| match (self.signature.collective, side) {
            (Alltoallv, Side::Input) => self.counts[rank as usize * ranks + other],
            (Alltoallv, _) => self.counts[other * ranks + rank as usize],
            _ => self.counts.get(other).copied().unwrap_or(self.signature.bytes),
        };
        has_blocks.then(|| (0..ranks).map(length).collect())
    }

    /// The call of `rank`. Where its table allows, its blocks are shuffled and have gaps between them.
    pub fn part(&self, rank: u32, mut access: [Access; 3], rng: &mut Rng) -> RankPart {
        use Collective::*;
        let Signature { collective, .. } = self.signature;
        let case = Case {
            signature: self.signature,
            ranks: self.inputs.len() as u32,
            counts: self.counts.clone(),
            seed: 0,
        };
        let (input_bytes, output_bytes) = case.lengths(rank);
        let blocks = [Side::Input, Side::Output].map(|side| self.blocks(rank, side));
        let has_blocks = [blocks[0].is_some(), blocks[1].is_some()];

        let (mut windows, mut table, mut end) = ([BufferLayout::default(); 3], Vec::new(), 0);
        let mut extents = [Vec::new(), Vec::new()];
        for (side, (blocks, bytes)) in blocks.into_iter().zip([input_bytes, output_bytes]).enumerate() {
            let in_table = collective.is_vector() && blocks.is_some();
            let is_free = in_table && collective != ReduceScatterv;
            let hole = if is_free { self.displacement } else { 0 };
            let (placed, bytes) =
                place(&blocks.unwrap_or(vec![bytes]), hole, (is_free && rng.bool()).then_some(rng));
            windows[side] = BufferLayout { bytes, hole, at: end, access: access[side] };
            end += (bytes - hole) as usize;
            table.extend_from_slice(if in_table { placed.as_bytes() } else { &[] });
            extents[side] = placed;
        }
        let range = |window: BufferLayout, extent: &Extent| {
            let start = window.at + (extent.offset - window.hole) as usize;
            start..start + extent.bytes as usize
        };

        let in_place = self.in_place && input_bytes != 0 && output_bytes != 0 && has_blocks != [true; 2];
        if in_place {
            let (outer, inner) = if has_blocks[1] { (1, 0) } else { (0, 1) };
            let own = &extents[outer][if has_blocks[outer] { rank as usize } else { 0 }];
            access[inner] = access[outer];
            windows[inner] = BufferLayout {
                at: range(windows[outer], own).start,
                access: access[inner],
                ..windows[inner]
            };
        }
        windows[2] = BufferLayout { bytes: table.len() as u64, hole: 0, at: end, access: access[2] };

        let mut memory = vec![0xa5; end];
        memory.extend(table);
        let mut input = &self.inputs[rank as usize][..];
        for extent in &extents[0] {
            memory[range(windows[0], extent)]
                .copy_from_slice(input.split_off(..extent.bytes as usize).expect("it fits"));
        }
        let results = extents[1].iter().map(|extent| range(windows[1], extent)).collect();
        RankPart {
            call: RankCall {
                signature: self.signature,
                timeout_ms: 0,
                memory,
                windows,
                in_place,
                has_node_stage: false,
            },
            results,
        }
    }
}

/// Lays blocks out from `start`, end to end or as `rng` draws, and returns them with the end of the last.
fn place(lengths: &[u64], start: u64, mut rng: Option<&mut Rng>) -> (Vec<Extent>, u64) {
    let mut order: Vec<usize> = (0..lengths.len()).collect();
    if let Some(rng) = &mut rng {
        rng.shuffle(&mut order);
    }
    let (mut extents, mut end) = (vec![Extent::default(); lengths.len()], start);
    for index in order {
        let offset = end + rng.as_mut().map_or(0, |rng| rng.u64(0..3));
        extents[index] = Extent { offset, bytes: lengths[index] };
        end = offset + lengths[index];
    }
    (extents, end)
}
