//! The reduction kernels: every type and operator, in one pass over up to four inputs.
//!
//! This crate is internal to outboard and is not an interface: its names and signatures may change in any release.
//!
//! A reduction that spans several calls passes *partials* between them. A partial has the element's own
//! type, so that a raw element is a valid partial, except that `f16` and `bf16` have `f32` partials
//! unless [`Reduction::narrow`] is set. Within one call they are always accumulated in `f32`.
//!
//! Each operator is written once, for one element (`operator`). The same loops (`pass`) are then
//! compiled for each instruction set (`isa`), so all give the same bits, for partials too.

#![allow(unsafe_code)]

mod float_mode;
mod isa;
mod operator;
mod pass;
mod select;

pub use isa::Isa;
use outboard_proto::{DataType, Op};

/// The most inputs that one call combines.
pub const MAX_INPUTS: usize = 4;
/// The most outputs that one call writes. More streams of stores than this, at the same offset in their
/// pages, would evict each other from the cache.
pub const MAX_OUTPUTS: usize = 4;

/// A rank's output of this size and more is best written with [non-temporal stores](Isa::reduce_as), since the buffers of
/// even two such ranks fill a last-level cache.
pub const NON_TEMPORAL_BYTES: u64 = 8 << 20;

/// What one call computes.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    /// The type of the elements.
    pub dtype: DataType,
    /// The operator, which `dtype` must support.
    pub op: Op,
    /// Whether partials of `f16` and `bf16` keep that type.
    pub narrow: bool,
    /// Bit `i` is set if input `i` holds partials.
    pub partial_inputs: u8,
    /// `Some(n)` if the output is the final result of `n` contributions, `None` if it holds partials.
    pub finish: Option<u32>,
}

impl Reduction {
    /// Gives the bytes of its one input.
    pub const COPY: Self =
        Self { dtype: DataType::U8, op: Op::Bor, narrow: false, partial_inputs: 0, finish: Some(1) };

    /// The size of one element of input `index`.
    #[inline]
    pub const fn input_bytes(&self, index: usize) -> usize {
        partial_bytes(self.dtype, self.narrow || self.partial_inputs >> index & 1 == 0)
    }

    /// The size of one element of the output.
    #[inline]
    pub const fn output_bytes(&self) -> usize {
        partial_bytes(self.dtype, self.narrow || self.finish.is_some())
    }
}

/// The size of one element in partial form.
#[inline]
pub const fn partial_bytes(dtype: DataType, narrow: bool) -> usize {
    match dtype {
        DataType::F16 | DataType::Bf16 if !narrow => 4,
        _ => dtype.bytes(),
    }
}

/// Folds `inputs` from left to right and writes the same `elements` results to each of `outputs`.
///
/// No reference to the memory is formed and nothing depends on its contents, so another process that
/// writes to it meanwhile can only spoil the values.
///
/// # Safety
///
/// Each input must be readable, and each output writable, for `elements` elements of its form, at any
/// alignment. An output may have exactly the address of an input whose elements have the same size, and
/// must not overlap an input otherwise.
///
/// # Panics
///
/// If there are no inputs or more than [`MAX_INPUTS`], if there are more than [`MAX_OUTPUTS`] outputs, if the
/// type does not support the operator, or if `finish` is `Some(0)`.
#[inline]
pub unsafe fn reduce(r: &Reduction, inputs: &[*const u8], outputs: &[*mut u8], elements: usize) {
    // SAFETY: the contract is the same.
    unsafe { Isa::chosen().reduce(r, inputs, outputs, elements) }
}

/// [`reduce`] over slices.
///
/// # Panics
///
/// As [`reduce`], and if the slices do not all hold the same whole number of elements.
pub fn reduce_slices(r: &Reduction, inputs: &[&[u8]], output: &mut [u8]) {
    Isa::chosen().reduce_slices(r, inputs, output);
}

impl Isa {
    /// [`reduce`] with this instruction set.
    ///
    /// # Safety
    ///
    /// As [`reduce`].
    #[inline]
    pub unsafe fn reduce(self, r: &Reduction, inputs: &[*const u8], outputs: &[*mut u8], elements: usize) {
        // SAFETY: the contract is the same.
        unsafe { self.reduce_as(false, r, inputs, outputs, elements) }
    }

    /// [`reduce`](Self::reduce). With `non_temporal` it uses non-temporal stores, which neither read the
    /// outputs first nor keep them in the cache. That suits a piece of a vector that is too large for the
    /// cache.
    ///
    /// # Safety
    ///
    /// As [`reduce`].
    pub unsafe fn reduce_as(
        self,
        non_temporal: bool,
        r: &Reduction,
        inputs: &[*const u8],
        outputs: &[*mut u8],
        elements: usize,
    ) {
        assert!((1..=MAX_INPUTS).contains(&inputs.len()), "a reduction takes 1 to {MAX_INPUTS} inputs");
        assert!(outputs.len() <= MAX_OUTPUTS, "a reduction writes at most {MAX_OUTPUTS} outputs");
        assert!(r.finish != Some(0), "a result has at least one contribution");
        let (kernel, lanes_per_element) = select::kernel(r.dtype, r.op);
        let is_integer = r.dtype <= DataType::U64;
        let _mode = (!is_integer).then(float_mode::Standard::enter);
        // SAFETY: the caller vouches for the memory, and the kernel's lanes tile the elements exactly.
        unsafe { kernel.run(self, r, inputs, outputs, elements * lanes_per_element, non_temporal) }
    }

    /// [`reduce_slices`] with this instruction set.
    pub fn reduce_slices(self, r: &Reduction, inputs: &[&[u8]], output: &mut [u8]) {
        assert!(inputs.len() <= MAX_INPUTS, "a reduction takes 1 to {MAX_INPUTS} inputs");
        let elements = output.len() / r.output_bytes();
        assert_eq!(output.len(), elements * r.output_bytes(), "the output ends inside an element");
        let mut pointers = [std::ptr::null(); MAX_INPUTS];
        for (index, input) in inputs.iter().enumerate() {
            assert_eq!(input.len(), elements * r.input_bytes(index), "the length of input {index}");
            pointers[index] = input.as_ptr();
        }
        // SAFETY: the lengths were checked, and the borrows rule out overlap.
        unsafe { self.reduce(r, &pointers[..inputs.len()], &[output.as_mut_ptr()], elements) }
    }
}

/// Does what [`std::ptr::copy`] does, but avoids a case in which that is very slow.
///
/// The C library and the kernel make long copies with `rep movsb`. On AMD's Zen cores that takes up to 16 times as long
/// if the destination lies 1 to 31 bytes further into its page than the source does. Large blocks from `malloc` start 16
/// bytes into a page, so this is the usual case of a copy from library memory.
///
/// # Safety
///
/// As for [`std::ptr::copy`].
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    let is_slow = cfg!(target_arch = "x86_64")
        && bytes >= 2048
        && (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % 4096))
        && to.addr().abs_diff(from.addr()) >= bytes;
    // SAFETY: the caller's promise, and the kernel is given only ranges that do not overlap.
    unsafe {
        if is_slow {
            Isa::chosen().reduce(&Reduction::COPY, &[from], &[to], bytes)
        } else {
            std::ptr::copy(from, to, bytes)
        }
    }
}
