//! What each collective means: where each part of a rank's output comes from.

use std::ops::Range;

use outboard_proto::{Collective, Signature};
use thiserror::Error;

use crate::{fill_at, reduce};

/// How much of an output is made and compared at a time.
const PIECE_BYTES: usize = 32 << 10;

/// Every rank's output, as long as [`Signature::lengths`] says, given every rank's input.
///
/// # Panics
///
/// If an input has the wrong length, or the collective is a `v` one.
pub fn outputs(signature: &Signature, inputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
    outputs_v(signature, &[], inputs)
}

/// [`outputs`] for any collective. See [`Case::counts`] for `counts`.
pub fn outputs_v(signature: &Signature, counts: &[u64], inputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let case = Case { signature: *signature, ranks: inputs.len() as u32, counts: counts.to_vec(), seed: 0 };
    let mut outputs: Vec<Vec<u8>> = Vec::new();
    for rank in 0..case.ranks {
        assert_eq!(inputs[rank as usize].len() as u64, case.lengths(rank).0, "the input of rank {rank}");
        if rank > 0 && case.parts(rank) == case.parts(0) {
            outputs.push(outputs[0].clone());
            continue;
        }
        let mut output = Vec::new();
        for Part { sources, offset, bytes } in case.parts(rank) {
            let blocks = sources.map(|source| &inputs[source as usize][offset as usize..][..bytes as usize]);
            output.extend_from_slice(&case.combine(&blocks.collect::<Vec<_>>()));
        }
        outputs.push(output);
    }
    outputs
}

/// One operation of a team, on inputs that follow from a seed.
#[derive(Clone, Debug)]
pub struct Case {
    /// The operation. The `v` collectives do not use its `bytes`.
    pub signature: Signature,
    /// The size of the team.
    pub ranks: u32,
    /// For the `v` collectives, the bytes in each rank's block; for `Alltoallv`, the bytes that `from`
    /// sends to `to` at `from * ranks + to`. Blocks lie one after the other, in rank order.
    pub counts: Vec<u64>,
    /// Chooses the inputs.
    pub seed: u64,
}

/// The first wrong byte of an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[error("rank {rank}: byte {offset} of the output is {found:#04x} and should be {expected:#04x}")]
pub struct Mismatch {
    /// Whose output it is.
    pub rank: u32,
    /// Where in the whole output.
    pub offset: u64,
    /// What is there.
    pub found: u8,
    /// What should be.
    pub expected: u8,
}

/// A range of an output: the same range of the inputs of `sources`, combined.
#[derive(PartialEq)]
struct Part {
    sources: Range<u32>,
    offset: u64,
    bytes: u64,
}

impl Case {
    /// The bytes of input that `rank` supplies and of output that it receives.
    pub fn lengths(&self, rank: u32) -> (u64, u64) {
        use Collective::*;
        let at_root = |bytes: u64| if rank == self.signature.root { bytes } else { 0 };
        let input = match self.signature.collective {
            Barrier | FanIn | FanOut => 0,
            Allreduce | Reduce | Scan | Exscan | Allgather | Allgatherv | Gather | Gatherv => {
                self.block(rank, rank)
            }
            Bcast => at_root(self.signature.bytes),
            ReduceScatter | ReduceScatterv | Alltoall | Alltoallv => self.before(rank, self.ranks),
            Scatter | Scatterv => at_root(self.before(rank, self.ranks)),
            other => unimplemented!("{other}"),
        };
        (input, self.parts(rank).iter().map(|part| part.bytes).sum())
    }

    /// Fills `out` with the input of `rank` from byte `offset` on.
    pub fn input(&self, rank: u32, offset: u64, out: &mut [u8]) {
        fill_at(self.signature.dtype, self.signature.op, rank, self.ranks, self.seed, offset, out);
    }

    /// Fills `out` with the right output of `rank` from byte `offset` on.
    ///
    /// # Panics
    ///
    /// If that splits an element or runs past the end of the output.
    pub fn output(&self, rank: u32, offset: u64, mut out: &mut [u8]) {
        let mut skip = offset;
        for part in self.parts(rank) {
            while skip < part.bytes && !out.is_empty() {
                let bytes = PIECE_BYTES.min(out.len()).min((part.bytes - skip) as usize);
                let mut blocks = vec![0; bytes * part.sources.len()];
                for (source, block) in part.sources.clone().zip(blocks.chunks_mut(bytes)) {
                    self.input(source, part.offset + skip, block);
                }
                let (piece, rest) = out.split_at_mut(bytes);
                piece.copy_from_slice(&self.combine(&blocks.chunks(bytes).collect::<Vec<_>>()));
                out = rest;
                skip += bytes as u64;
            }
            skip = skip.saturating_sub(part.bytes);
        }
        assert!(out.is_empty(), "{} bytes past the end of the output of rank {rank}", out.len());
    }

    /// Checks `found`, which is the output of `rank` from byte `offset` on.
    pub fn verify(&self, rank: u32, offset: u64, found: &[u8]) -> Result<(), Mismatch> {
        let mut expected = vec![0; PIECE_BYTES.min(found.len())];
        for (found, offset) in found.chunks(PIECE_BYTES).zip((offset..).step_by(PIECE_BYTES)) {
            let expected = &mut expected[..found.len()];
            self.output(rank, offset, expected);
            if found != expected {
                let at = found.iter().zip(&*expected).take_while(|(a, b)| a == b).count();
                return Err(Mismatch {
                    rank,
                    offset: offset + at as u64,
                    found: found[at],
                    expected: expected[at],
                });
            }
        }
        Ok(())
    }

    fn combine(&self, blocks: &[&[u8]]) -> Vec<u8> {
        let Signature { collective, dtype, op, .. } = self.signature;
        if collective.reduces() { reduce(dtype, op, blocks) } else { blocks[0].to_vec() }
    }

    /// The length of the block that goes from one rank to another.
    fn block(&self, from: u32, to: u32) -> u64 {
        use Collective::*;
        match self.signature.collective {
            Allgatherv | Gatherv => self.counts[from as usize],
            ReduceScatterv | Scatterv => self.counts[to as usize],
            Alltoallv => self.counts[from as usize * self.ranks as usize + to as usize],
            _ => self.signature.bytes,
        }
    }

    /// Where that block starts, in an input that has one for each rank.
    fn before(&self, from: u32, to: u32) -> u64 {
        (0..to).map(|earlier| self.block(from, earlier)).sum()
    }

    fn parts(&self, rank: u32) -> Vec<Part> {
        use Collective::*;
        let (root, all) = (self.signature.root, 0..self.ranks);
        let whole = |sources: Range<u32>| Part { offset: 0, bytes: self.block(sources.start, rank), sources };
        let share = |sources: Range<u32>| Part { offset: self.before(sources.start, rank), ..whole(sources) };
        let only = |source: u32| source..source + 1;
        match self.signature.collective {
            Barrier | FanIn | FanOut => vec![],
            Bcast if rank == root => vec![],
            Reduce | Gather | Gatherv if rank != root => vec![],
            Exscan if rank == 0 => vec![],
            Bcast => vec![whole(only(root))],
            Allreduce | Reduce => vec![whole(all)],
            Scan => vec![whole(0..rank + 1)],
            Exscan => vec![whole(0..rank)],
            Allgather | Allgatherv | Gather | Gatherv => all.map(only).map(whole).collect(),
            ReduceScatter | ReduceScatterv => vec![share(all)],
            Alltoall | Alltoallv => all.map(only).map(share).collect(),
            Scatter | Scatterv => vec![share(only(root))],
            other => unimplemented!("{other}"),
        }
    }
}
