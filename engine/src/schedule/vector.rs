//! What the algorithms that treat every input as one vector share: cutting it, folding it and delivering it.

use arrayvec::ArrayVec;
use outboard_kernels::{MAX_INPUTS, partial_bytes};
use outboard_proto::{Collective, Extent};

use super::ScheduleContext;
use super::tables::Blocks;
use crate::Side;
use crate::ids::{LocalRank, Node};
use crate::round::{Round, Value};

/// At most one chunk of a vector or a block, counted in the bytes of its elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub offset: u64,
    pub bytes: u32,
}

/// Cuts extents into chunks.
#[derive(Clone, Copy)]
pub(super) struct Chunks(pub u32);

impl Chunks {
    /// How many chunks `bytes` make. Zero bytes make one empty chunk.
    #[inline]
    pub fn count(self, bytes: u64) -> u64 {
        if bytes <= self.0.into() { 1 } else { bytes.div_ceil(self.0.into()) }
    }

    /// Chunk `index` of `extent`, if it has that many.
    #[inline]
    pub fn get(self, extent: Extent, index: u64) -> Option<Span> {
        let done = index.saturating_mul(self.0.into());
        (index == 0 || done < extent.bytes).then(|| Span {
            offset: extent.offset + done,
            bytes: (extent.bytes - done).min(self.0.into()) as u32,
        })
    }
}

/// The vector of one operation, as one node sees it.
pub(super) struct ChunkedVector<'a> {
    context: &'a ScheduleContext<'a>,
    pub whole: Extent,
    /// Small enough that the partial results of a chunk fit a slot.
    pub chunks: Chunks,
    element_bytes: u32,
    /// Partial results are `1 << widening` times as long as their elements.
    widening: u32,
}

impl<'a> ChunkedVector<'a> {
    #[inline]
    pub fn new(context: &'a ScheduleContext<'a>) -> Self {
        use Collective::*;
        let signature = context.signature;
        let bytes = match signature.collective {
            Barrier | FanIn | FanOut => 0,
            ReduceScatter => signature.bytes * u64::from(context.layout.ranks()),
            _ => signature.bytes,
        };
        let element_bytes = signature.dtype.bytes();
        let wide = signature.collective.reduces()
            && partial_bytes(signature.dtype, signature.narrow) > element_bytes;
        Self {
            context,
            whole: Extent { offset: 0, bytes },
            chunks: Chunks(context.plan.chunk_bytes >> u32::from(wide)),
            element_bytes: element_bytes as u32,
            widening: wide.into(),
        }
    }

    /// Whether partial results are longer than elements.
    #[inline]
    pub fn is_wide(&self) -> bool {
        self.widening != 0
    }

    #[inline]
    pub fn partial_bytes(&self, bytes: u32) -> u32 {
        bytes << self.widening
    }

    /// Part `index` of `parts` nearly equal parts of `extent`, in whole elements. The first is the longest.
    #[inline]
    pub fn part(&self, extent: Extent, index: u32, parts: u32) -> Extent {
        let shift = self.element_bytes.trailing_zeros();
        let (elements, index, parts) = (extent.bytes >> shift, u64::from(index), u64::from(parts));
        let (each, longer) = (elements / parts, elements % parts);
        Extent {
            offset: extent.offset + ((each * index + index.min(longer)) << shift),
            bytes: (each + u64::from(index < longer)) << shift,
        }
    }

    /// What a reduction's last step passes as `finish`.
    #[inline]
    pub fn finish(&self) -> Option<u32> {
        Some(self.context.layout.ranks())
    }

    /// Starts a fold with the inputs of this node's ranks, in rank order, or with what the node stage has made of them.
    #[inline]
    pub fn fold_locals(&self, round: &mut Round<'_>, span: Span) -> Fold {
        let mut fold = Fold::default();
        if let Some(carrier) = round.carrier().filter(|_| span.bytes != 0) {
            let (offset, bytes) = (span.offset << self.widening, self.partial_bytes(span.bytes));
            fold.add(round, |round| round.fetch(carrier, Side::Input, offset, bytes).as_partial());
            return fold;
        }
        for local in LocalRank::range(0..if span.bytes == 0 { 0 } else { self.context.local_count() }) {
            fold.add(round, |round| round.fetch(local, Side::Input, span.offset, span.bytes));
        }
        fold
    }

    #[inline]
    pub fn recv_partial(&self, round: &mut Round<'_>, node: Node, tag: u64, span: Span) -> Value {
        round.recv(node, tag, self.partial_bytes(span.bytes)).as_partial()
    }

    /// Reads the input of a broadcast, at the root's node.
    #[inline]
    pub fn fetch_root(&self, round: &mut Round<'_>, span: Span) -> Value {
        round.fetch(self.context.layout.local_rank(self.context.root()), Side::Input, span.offset, span.bytes)
    }

    /// Stores a piece of the result for each local rank that gets any of it.
    #[inline]
    pub fn deliver(&self, round: &mut Round<'_>, value: Value, span: Span) {
        use Collective::*;
        let signature = self.context.signature;
        if span.bytes == 0 {
            return;
        }
        for (local, &rank) in LocalRank::counting().zip(self.context.ranks()) {
            match signature.collective {
                Bcast if rank == self.context.root() => {}
                Reduce if rank != self.context.root() => {}
                ReduceScatter | ReduceScatterv => {
                    let block = Blocks::new(self.context).outgoing(round, local, rank);
                    let start = block.offset.max(span.offset);
                    let end = (block.offset + block.bytes).min(span.offset + u64::from(span.bytes));
                    if start < end {
                        let piece = value.slice((start - span.offset) as u32, (end - start) as u32);
                        round.store(piece, local, start - block.offset);
                    }
                }
                _ => round.store(value, local, span.offset),
            }
        }
    }
}

/// Reduces any number of values from left to right, and holds at most `MAX_INPUTS` of them at a time.
#[derive(Default)]
pub(super) struct Fold(ArrayVec<Value, MAX_INPUTS>);

impl Fold {
    /// Adds the value that `make` makes, once there is room for it.
    #[inline]
    pub fn add(&mut self, round: &mut Round<'_>, make: impl FnOnce(&mut Round<'_>) -> Value) {
        if self.0.is_full() {
            self.0[0] = round.reduce(&self.0, None);
            self.0.truncate(1);
        }
        self.0.push(make(round));
    }

    /// The result, as [`Round::reduce`] gives it. With no values it is an empty value.
    #[inline]
    pub fn end(&self, round: &mut Round<'_>, finish: Option<u32>) -> Value {
        if self.0.is_empty() { round.join(&[]) } else { round.reduce(&self.0, finish) }
    }
}
