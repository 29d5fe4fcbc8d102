//! The description of a collective call, and the checks of a rank's buffers against it.

use std::time::Duration;

use outboard_engine::schedule;
use outboard_proto::{Algorithm, Collective, DataType, Extent, Misuse, Op, Signature};

use crate::{RawBuffer, RawBuffers};

/// Where each rank's block lies in a buffer, in elements.
#[derive(Clone, Copy, Debug, Default)]
pub struct Blocks<'a> {
    counts: &'a [usize],
    offsets: Option<&'a [usize]>,
}

impl<'a> Blocks<'a> {
    /// Blocks that lie end to end.
    pub fn packed(counts: &'a [usize]) -> Self {
        Self { counts, offsets: None }
    }

    /// Blocks that start at `offsets`.
    pub fn at(counts: &'a [usize], offsets: &'a [usize]) -> Self {
        Self { counts, offsets: Some(offsets) }
    }

    /// Appends the blocks of `buffer` to `table`, in bytes.
    fn extents(
        &self,
        dtype: DataType,
        ranks: u32,
        buffer: &RawBuffer,
        table: &mut Vec<Extent>,
    ) -> Result<(), Misuse> {
        let lengths = [self.counts.len(), self.offsets.map_or(ranks as usize, <[usize]>::len)];
        if let Some(has) = lengths.into_iter().find(|&has| has != ranks as usize) {
            return Err(Misuse::TableLength { has: has as u64, needs: ranks.into() });
        }
        let to_bytes = |elements: usize| (elements as u64).saturating_mul(dtype.bytes() as u64);
        let mut end = 0;
        for (rank, &count) in self.counts.iter().enumerate() {
            let extent = Extent {
                offset: self.offsets.map_or(end, |offsets| to_bytes(offsets[rank])),
                bytes: to_bytes(count),
            };
            end = extent.offset.saturating_add(extent.bytes);
            if extent.bytes != 0 && end > buffer.bytes() {
                return Err(Misuse::Block { end, has: buffer.bytes() });
            }
            table.push(extent);
        }
        Ok(())
    }
}

/// A collective and its arguments, apart from the buffers, whose lengths give the counts.
///
/// Every rank must make the same calls in the same order.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call<'a> {
    signature: Signature,
    pub(crate) timeout: Option<Duration>,
    pub(crate) is_blocking: bool,
    input_blocks: Blocks<'a>,
    output_blocks: Blocks<'a>,
}

/// One rank's part of a call, after it has been checked.
#[derive(Clone)]
pub(crate) struct ResolvedCall {
    pub signature: Signature,
    pub input: RawBuffer,
    pub output: RawBuffer,
    pub table: Vec<Extent>,
}

impl<'a> Call<'a> {
    /// Describes any collective. The operator is `Sum`, the root is 0 and there are no blocks, until other methods set
    /// them.
    #[inline]
    pub fn new(collective: Collective) -> Self {
        Self {
            signature: Signature::new(collective, 0),
            timeout: None,
            is_blocking: false,
            input_blocks: Blocks::default(),
            output_blocks: Blocks::default(),
        }
    }

    /// An allreduce.
    #[inline]
    pub fn allreduce(op: Op) -> Self {
        Self::new(Collective::Allreduce).op(op)
    }

    /// A broadcast. It normally takes one buffer. Given a pair, it uses the input on the root and the output on the
    /// other ranks.
    #[inline]
    pub fn bcast(root: usize) -> Self {
        Self::new(Collective::Bcast).root(root)
    }

    /// Sets the operator, if the collective has one.
    #[inline]
    pub fn op(mut self, op: Op) -> Self {
        if self.signature.collective.reduces() {
            self.signature.op = op;
        }
        self
    }

    /// Sets the root, if the collective has one.
    #[inline]
    pub fn root(mut self, root: usize) -> Self {
        if self.signature.collective.is_rooted() {
            self.signature.root = u32::try_from(root).unwrap_or(u32::MAX);
        }
        self
    }

    /// Sets the blocks of the input, for `Alltoallv`, `ReduceScatterv` (where they must be packed) and the root of
    /// `Scatterv`.
    pub fn input_blocks(self, input_blocks: Blocks<'a>) -> Self {
        Self { input_blocks, ..self }
    }

    /// Sets the blocks of the output, for `Alltoallv` (in place, of the input too), `Allgatherv` and the root of
    /// `Gatherv`.
    pub fn output_blocks(self, output_blocks: Blocks<'a>) -> Self {
        Self { output_blocks, ..self }
    }

    /// Chooses one of the collective's [`algorithms`](crate::algorithms) instead of `Auto`.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.signature.algorithm = algorithm;
        self
    }

    /// Sets the k of a k-nomial or k-ary tree, from 2 to 64.
    pub fn radix(mut self, radix: u8) -> Self {
        self.signature.radix = radix;
        self
    }

    /// Lets partial results of `f16` and `bf16` travel in their own type instead of `f32`. That halves the bytes sent,
    /// but rounds at each hop.
    pub fn narrow_partials(mut self, narrow: bool) -> Self {
        self.signature.narrow = narrow && self.signature.collective.reduces();
        self
    }

    /// Replaces the team's timeout. `Duration::MAX` waits for ever.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Says that the caller will wait for the request at once. With [`Combine::Auto`](crate::Combine::Auto) the ranks then
    /// do their part of it themselves. The ranks need not agree on this.
    #[inline]
    pub fn blocking(self, is_blocking: bool) -> Self {
        Self { is_blocking, ..self }
    }

    /// The signature for vectors or blocks of `bytes`.
    #[inline]
    pub(crate) fn signature(&self, dtype: DataType, bytes: u64) -> Signature {
        let dtype = if self.signature.collective.reduces() { dtype } else { DataType::U8 };
        Signature { dtype, bytes, ..self.signature }
    }

    /// Works out which memory `rank` reads and writes, and makes all the checks that need no other rank.
    #[inline]
    pub(crate) fn resolve(
        &self,
        dtype: DataType,
        buffers: RawBuffers,
        rank: u32,
        ranks: u32,
    ) -> Result<ResolvedCall, Misuse> {
        let (input, output, in_place) = match buffers {
            RawBuffers::One(buffer) => (buffer.clone(), buffer, true),
            RawBuffers::Two(input, output) => (input, output, false),
        };
        let mut resolved =
            ResolvedCall { signature: self.signature(dtype, 0), input, output, table: Vec::new() };
        schedule::validate(&resolved.signature, ranks)?;
        if self.signature.collective.is_vector() {
            self.place_blocks(&mut resolved, dtype, in_place, rank, ranks)?;
        } else {
            resolved.place_evenly(dtype, in_place, rank, ranks)?;
        }
        let [input, output] = [resolved.input.span, resolved.output.span]
            .map(|span| span.start().addr()..span.start().addr() + span.len());
        // The blocks of an `Alltoallv` may interleave in one array.
        let may_overlap = in_place || self.signature.collective == Collective::Alltoallv;
        if !may_overlap && input.start.max(output.start) < input.end.min(output.end) {
            return Err(Misuse::Overlap);
        }
        Ok(resolved)
    }

    fn place_blocks(
        &self,
        resolved: &mut ResolvedCall,
        dtype: DataType,
        in_place: bool,
        rank: u32,
        ranks: u32,
    ) -> Result<(), Misuse> {
        use Collective::*;
        let ResolvedCall { signature, input, output, table } = resolved;
        let (collective, is_root) = (signature.collective, signature.root == rank);
        let gathers = matches!(collective, Allgatherv | Gatherv);
        let (blocks, whole, own) =
            if gathers { (self.output_blocks, output, input) } else { (self.input_blocks, input, output) };
        match collective {
            Alltoallv => {
                let blocks = if in_place { self.output_blocks } else { blocks };
                blocks.extents(dtype, ranks, whole, table)?;
                return self.output_blocks.extents(dtype, ranks, own, table);
            }
            Gatherv | Scatterv if !is_root => {
                *whole = RawBuffer::EMPTY;
                return Ok(());
            }
            ReduceScatterv => {
                Blocks::packed(blocks.counts).extents(dtype, ranks, whole, table)?;
                // The input is the vector that is reduced, so it has the same length on every rank.
                *whole = whole.part(0, table.iter().map(|block| block.bytes).sum())?;
            }
            _ => blocks.extents(dtype, ranks, whole, table)?,
        }
        if !collective.is_rooted() {
            *signature = signature.with_blocks(table.iter().map(|extent| extent.bytes));
        }
        let (Extent { offset, bytes: needs }, has) = (table[rank as usize], own.bytes());
        match () {
            () if in_place => *own = whole.part(offset, needs)?,
            () if has == needs => {}
            () if gathers => return Err(Misuse::InputLength { has, needs }),
            () => return Err(Misuse::OutputLength { has, needs }),
        }
        Ok(())
    }
}

impl ResolvedCall {
    #[inline]
    fn place_evenly(&mut self, dtype: DataType, in_place: bool, rank: u32, ranks: u32) -> Result<(), Misuse> {
        use Collective::*;
        let Self { signature, input, output, .. } = self;
        let is_root = signature.root == rank;
        // A length that does not divide is rounded up, so that the check below names the length needed.
        let block_of = |all: &RawBuffer| {
            all.bytes().div_ceil(u64::from(ranks) * dtype.bytes() as u64) * dtype.bytes() as u64
        };
        let bytes = match signature.collective {
            Barrier | FanIn | FanOut => 0,
            Bcast | Scatter if !is_root => output.bytes(),
            Gather if !is_root => input.bytes(),
            Alltoall | ReduceScatter | Scatter => block_of(input),
            Allgather | Gather if in_place => block_of(output),
            _ => input.bytes(),
        };
        signature.bytes = bytes;
        signature.validate(ranks)?;
        let (input_needs, output_needs) = signature.lengths(rank, ranks).ok_or(Misuse::Malformed)?;
        let longer = input_needs.max(output_needs);
        let fit = |buffer: &mut RawBuffer, needs: u64| {
            match buffer.bytes() {
                has if has == needs => {}
                _ if needs == 0 && (bytes != 0 || in_place) => *buffer = RawBuffer::EMPTY,
                has if in_place && has == longer => {
                    *buffer = buffer.part(u64::from(rank) * needs, needs).map_err(|_| has)?
                }
                has => return Err(has),
            }
            Ok(())
        };
        let needs = |side: u64| if in_place { longer } else { side };
        fit(input, input_needs).map_err(|has| Misuse::InputLength { has, needs: needs(input_needs) })?;
        fit(output, output_needs).map_err(|has| Misuse::OutputLength { has, needs: needs(output_needs) })
    }
}
