//! The loops over memory.
//!
//! Each loads a lane or a block from every input before it stores to any output, which is what lets an
//! output be an input. The numbers of inputs and outputs are compiled in only for the commonest operators
//! and numbers, since each pair multiplies the code.

use std::mem::transmute_copy;
use std::ptr;

use crate::isa::{self, Block, Level, REGISTERS, Vector};
use crate::operator::Operator;
use crate::{Isa, MAX_INPUTS, MAX_OUTPUTS, Reduction};

/// The size of the widest block.
const MAX_BLOCK_BYTES: usize = REGISTERS * 64;
/// Up to this many lanes are quicker one by one than padded to a block.
const FEW_LANES: usize = 8;
/// How far ahead a loop with non-temporal stores prefetches its inputs. The processor's own prefetching stops
/// at each page's end.
const PREFETCH_BYTES: usize = 1024;
const LINE_BYTES: usize = 64;

/// The operands of one loop.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    /// Never empty.
    inputs: &'a [*const u8],
    /// At most `MAX_OUTPUTS`.
    outputs: &'a [*mut u8],
    /// For 16-bit floats, bit `i` is set if input `i` holds `f32`.
    wide_inputs: u8,
    /// For 16-bit floats, whether the outputs hold `f32`.
    wide_output: bool,
    finish: Option<u32>,
    /// Whether the vector loop uses non-temporal stores. If so, every output starts a cache line.
    non_temporal: bool,
}

type Loop = unsafe fn(&Operands, usize);

/// One operator's loops.
pub(crate) struct Kernel {
    lane_bytes: usize,
    is_half: bool,
    scalar: Loop,
    #[cfg(target_arch = "x86_64")]
    avx2: Loop,
    #[cfg(target_arch = "x86_64")]
    avx512: Loop,
    #[cfg(target_arch = "aarch64")]
    neon: Loop,
}

impl Kernel {
    pub(crate) const fn of<O: Operator>() -> Self {
        assert!(O::HALF.is_none() || size_of::<O::Lane>() == size_of::<f32>());
        Self {
            lane_bytes: size_of::<O::Lane>(),
            is_half: O::HALF.is_some(),
            scalar: one_by_one::<O>,
            #[cfg(target_arch = "x86_64")]
            avx2: isa::x86::avx2::<O>,
            #[cfg(target_arch = "x86_64")]
            avx512: isa::x86::avx512::<O>,
            #[cfg(target_arch = "aarch64")]
            neon: isa::arm::neon::<O>,
        }
    }

    /// Reduces `lanes` lanes.
    ///
    /// # Safety
    ///
    /// As [`crate::reduce`], with 1 to `MAX_INPUTS` inputs and at most `MAX_OUTPUTS` outputs.
    #[inline]
    pub(crate) unsafe fn run(
        &self,
        isa: Isa,
        r: &Reduction,
        inputs: &[*const u8],
        outputs: &[*mut u8],
        lanes: usize,
        non_temporal: bool,
    ) {
        let non_temporal =
            non_temporal && outputs.iter().all(|output| output.addr().is_multiple_of(LINE_BYTES));
        let wide_inputs = if r.narrow { 0 } else { r.partial_inputs };
        let wide_output = !r.narrow && r.finish.is_none();
        let operands = Operands { inputs, outputs, wide_inputs, wide_output, finish: r.finish, non_temporal };
        // SAFETY: the caller vouches for the memory.
        unsafe {
            if lanes <= FEW_LANES {
                (self.scalar)(&operands, lanes);
            } else {
                self.by_blocks(isa, &operands, lanes);
            }
        }
    }

    /// The size in memory of one lane.
    fn stride(&self, wide: bool) -> usize {
        if self.is_half && !wide { 2 } else { self.lane_bytes }
    }

    /// The operands' inputs from lane `start` on.
    fn inputs_from(&self, operands: &Operands, start: usize) -> [*const u8; MAX_INPUTS] {
        let mut inputs = [ptr::null(); MAX_INPUTS];
        for (index, (to, from)) in inputs.iter_mut().zip(operands.inputs).enumerate() {
            *to = from.wrapping_add(start * self.stride(operands.is_wide(index)));
        }
        inputs
    }

    /// Runs the vector loop over the whole blocks, and then reduces the lanes that are left.
    unsafe fn by_blocks(&self, isa: Isa, operands: &Operands, lanes: usize) {
        let (vector, register_bytes) = match isa.0 {
            // SAFETY: the caller vouches for the memory.
            Level::Scalar => return unsafe { (self.scalar)(operands, lanes) },
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => (self.avx2, 32),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => (self.avx512, 64),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => (self.neon, 16),
        };
        let block_lanes = (REGISTERS * register_bytes) >> self.lane_bytes.trailing_zeros();
        let rest = lanes & (block_lanes - 1);
        let whole = lanes - rest;
        // SAFETY: these are whole blocks of the caller's memory, and an `Isa` is one that the processor has.
        unsafe { vector(operands, whole) };
        if rest == 0 {
            return;
        }

        let mut inputs = self.inputs_from(operands, whole);
        let inputs = &mut inputs[..operands.inputs.len()];
        let stride = self.stride(operands.wide_output);
        let mut outputs = [ptr::null_mut(); MAX_OUTPUTS];
        let outputs = &mut outputs[..operands.outputs.len()];
        for (to, from) in outputs.iter_mut().zip(operands.outputs) {
            *to = from.wrapping_add(whole * stride);
        }
        if rest <= FEW_LANES {
            // SAFETY: these are the last lanes of the caller's memory.
            return unsafe { (self.scalar)(&Operands { inputs, outputs, ..*operands }, rest) };
        }
        let mut padded = [[0u8; MAX_BLOCK_BYTES]; MAX_INPUTS];
        let mut result = [0u8; MAX_BLOCK_BYTES];
        // SAFETY: the last lanes of the caller's memory, fewer than a block, go through local blocks.
        unsafe {
            for (index, (input, block)) in inputs.iter_mut().zip(&mut padded).enumerate() {
                ptr::copy_nonoverlapping(
                    *input,
                    block.as_mut_ptr(),
                    rest * self.stride(operands.is_wide(index)),
                );
                *input = block.as_ptr();
            }
            vector(
                &Operands { inputs, outputs: &[result.as_mut_ptr()], non_temporal: false, ..*operands },
                block_lanes,
            );
            for output in outputs {
                ptr::copy_nonoverlapping(result.as_ptr(), *output, rest * stride);
            }
        }
    }
}

impl Operands<'_> {
    #[inline(always)]
    fn is_wide(&self, input: usize) -> bool {
        self.wide_inputs.wrapping_shr(input as u32) & 1 != 0
    }
}

/// The scalar loop. The operands' memory must hold `lanes` lanes.
unsafe fn one_by_one<O: Operator>(operands: &Operands, lanes: usize) {
    let divisor = operands.finish.map(O::divisor);
    for lane in 0..lanes {
        // SAFETY: the lane lies in the operands' memory, and the lanes of 16-bit floats are `f32`.
        unsafe {
            let load = |index: usize| {
                let input = *operands.inputs.get_unchecked(index);
                match O::HALF {
                    Some(half) if !operands.is_wide(index) => {
                        transmute_copy(&half.widen(input.cast::<u16>().add(lane).read_unaligned()))
                    }
                    _ => input.cast::<O::Lane>().add(lane).read_unaligned(),
                }
            };
            let mut value = load(0);
            for index in 1..operands.inputs.len().min(MAX_INPUTS) {
                value = O::combine(value, load(index));
            }
            if let Some(divisor) = &divisor {
                value = O::finish(value, divisor);
            }
            value = O::canonical(value);
            match O::HALF {
                Some(half) if !operands.wide_output => {
                    store(operands, lane * 2, [half.narrow(transmute_copy(&value))], ptr::write_unaligned)
                }
                _ => store(operands, lane * size_of::<O::Lane>(), [value], ptr::write_unaligned),
            }
        }
    }
}

/// The vector loop. The operands' memory must hold `lanes` lanes, which make whole blocks, and the processor
/// must have `V`.
#[inline(always)]
pub(crate) unsafe fn blocks<O: Operator, V: Vector>(operands: &Operands, lanes: usize) {
    // SAFETY: the operands are the caller's.
    unsafe {
        match (operands.inputs, operands.outputs) {
            (&[a, b], &[c]) if O::IS_COMMON => {
                any_blocks::<O, V>(Operands { inputs: &[a, b], outputs: &[c], ..*operands }, lanes)
            }
            (&[a, b], &[c, d]) if O::IS_COMMON => {
                any_blocks::<O, V>(Operands { inputs: &[a, b], outputs: &[c, d], ..*operands }, lanes)
            }
            _ => any_blocks::<O, V>(*operands, lanes),
        }
    }
}

#[inline(always)]
unsafe fn any_blocks<O: Operator, V: Vector>(operands: Operands, lanes: usize) {
    let divisor = operands.finish.map(O::divisor);
    let mut lane = 0;
    while lane < lanes {
        // SAFETY: the block lies in the operands' memory.
        unsafe {
            let mut block = load_block::<O, V>(&operands, 0, lane);
            let mut index = 1;
            while index < operands.inputs.len() {
                block = O::combine_block(block, load_block::<O, V>(&operands, index, lane));
                index += 1;
            }
            if let Some(divisor) = &divisor {
                block = block.map(
                    #[inline(always)]
                    |a| O::finish(a, divisor),
                );
            }
            block = O::canonical_block(block);
            match O::HALF {
                Some(half) if !operands.wide_output => store_block(&operands, lane * 2, block.narrow(half)),
                _ => store_block(&operands, lane * size_of::<O::Lane>(), block.0),
            }
        }
        lane += size_of::<Block<V>>() / size_of::<O::Lane>();
    }
    if operands.non_temporal {
        isa::fence_non_temporal();
    }
}

#[inline(always)]
unsafe fn store_block<V: Vector, const N: usize>(operands: &Operands, offset: usize, values: [V; N]) {
    // SAFETY: the caller names a place in every output, and those are aligned for non-temporal stores.
    unsafe {
        if operands.non_temporal {
            store(operands, offset, values, V::store_non_temporal);
        } else {
            store(operands, offset, values, ptr::write_unaligned);
        }
    }
}

#[inline(always)]
unsafe fn load_block<O: Operator, V: Vector>(operands: &Operands, index: usize, lane: usize) -> Block<V> {
    // SAFETY: the caller names an input, and a block that lies in it.
    unsafe {
        let input = *operands.inputs.get_unchecked(index);
        match O::HALF {
            Some(half) if !operands.is_wide(index) => {
                let (at, step) = (input.add(lane * 2), size_of::<V>() / 2);
                prefetch(operands, at, size_of::<Block<V>>() / 2);
                Block([
                    V::load_half(half, at),
                    V::load_half(half, at.add(step)),
                    V::load_half(half, at.add(2 * step)),
                    V::load_half(half, at.add(3 * step)),
                ])
            }
            _ => {
                let at = input.cast::<O::Lane>().add(lane).cast::<V>();
                prefetch(operands, at.cast(), size_of::<Block<V>>());
                Block([
                    at.read_unaligned(),
                    at.add(1).read_unaligned(),
                    at.add(2).read_unaligned(),
                    at.add(3).read_unaligned(),
                ])
            }
        }
    }
}

/// Prefetches `bytes` from `PREFETCH_BYTES` beyond `at`. That slows a loop with ordinary stores, so those do
/// not do it.
#[inline(always)]
fn prefetch(operands: &Operands, at: *const u8, bytes: usize) {
    let mut line = 0;
    while operands.non_temporal && line < bytes {
        isa::prefetch(at.wrapping_add(PREFETCH_BYTES + line));
        line += LINE_BYTES;
    }
}

/// Writes `values` to each output. The loop over the outputs is unrolled by hand, because its cost would
/// show.
#[inline(always)]
unsafe fn store<T: Copy, const N: usize>(
    operands: &Operands,
    offset: usize,
    values: [T; N],
    put: unsafe fn(*mut T, T),
) {
    const _: () = assert!(MAX_OUTPUTS == 4);
    macro_rules! outputs {
        ($($index:literal)*) => {$(
            let Some(&output) = operands.outputs.get($index) else { return };
            let mut index = 0;
            while index < N {
                // SAFETY: the caller names a place that lies in every output.
                unsafe { put(output.add(offset).cast::<T>().add(index), values[index]) };
                index += 1;
            }
        )*};
    }
    outputs!(0 1 2 3);
}
