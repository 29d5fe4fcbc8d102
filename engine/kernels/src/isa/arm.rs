//! NEON as Armv8.0 has it.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{REGISTERS, Vector};
use crate::operator::{Half, Lane, Operator};
use crate::pass::{self, Operands};

/// [`pass::blocks`] with NEON.
#[target_feature(enable = "neon")]
pub(crate) unsafe fn neon<O: Operator>(operands: &Operands, lanes: usize) {
    // SAFETY: the contract is the same.
    unsafe { pass::blocks::<O, uint32x4_t>(operands, lanes) }
}

// SAFETY: a register is plain bits.
unsafe impl Lane for uint32x4_t {}

// The `f16` conversions are in assembly so that they cannot bring in Armv8.2's half-precision extension.
impl Vector for uint32x4_t {
    #[inline(always)]
    fn opaque(mut self) -> Self {
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {:v} */", inout(vreg) self, options(pure, nomem, nostack, preserves_flags)) };
        self
    }

    #[inline(always)]
    fn any_nan(block: [Self; REGISTERS], lane_bytes: usize) -> bool {
        // SAFETY: a register exists, so the processor has its instructions. Its maximum propagates NaN.
        unsafe {
            if lane_bytes == 4 {
                let [a, b, c, d] = block.map(|register| vreinterpretq_f32_u32(register));
                return vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, b), vmaxq_f32(c, d))).is_nan();
            }
            let [a, b, c, d] = block.map(|register| vreinterpretq_f64_u32(register));
            vmaxvq_f64(vmaxq_f64(vmaxq_f64(a, b), vmaxq_f64(c, d))).is_nan()
        }
    }

    #[inline(always)]
    fn extreme<const MAX: bool>(self, other: Self, lane_bytes: usize) -> Self {
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe {
            if lane_bytes == 4 {
                let (a, b) = (vreinterpretq_f32_u32(self), vreinterpretq_f32_u32(other));
                return vreinterpretq_u32_f32(if MAX { vmaxq_f32(a, b) } else { vminq_f32(a, b) });
            }
            let (a, b) = (vreinterpretq_f64_u32(self), vreinterpretq_f64_u32(other));
            vreinterpretq_u32_f64(if MAX { vmaxq_f64(a, b) } else { vminq_f64(a, b) })
        }
    }

    #[inline(always)]
    unsafe fn load_half(half: Half, from: *const u8) -> Self {
        // SAFETY: the caller vouches for the memory and the processor.
        unsafe {
            let bits = from.cast::<uint16x4_t>().read_unaligned();
            match half {
                Half::F16 => {
                    let wide;
                    asm!(
                        "fcvtl {0:v}.4s, {1:v}.4h",
                        lateout(vreg) wide,
                        in(vreg) bits,
                        options(pure, nomem, nostack),
                    );
                    wide
                }
                Half::Bf16 => vshll_n_u16::<16>(bits),
            }
        }
    }

    #[inline(always)]
    fn to_f16([a, b]: [Self; 2]) -> Self {
        let narrow;
        // SAFETY: the instructions touch only these registers.
        unsafe {
            asm!(
                "fcvtn {0:v}.4h, {1:v}.4s",
                "fcvtn2 {0:v}.8h, {2:v}.4s",
                out(vreg) narrow,
                in(vreg) a,
                in(vreg) b,
                options(pure, nomem, nostack),
            );
        }
        narrow
    }

    #[inline(always)]
    fn pack([a, b]: [Self; 2]) -> Self {
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe { vreinterpretq_u32_u16(vuzp1q_u16(vreinterpretq_u16_u32(a), vreinterpretq_u16_u32(b))) }
    }

    #[inline(always)]
    fn unzip([a, b]: [Self; 2], lane_bytes: usize) -> [Self; 2] {
        match lane_bytes {
            // SAFETY: a register exists, so the processor has its instructions.
            4 => unsafe { [vuzp1q_u32(a, b), vuzp2q_u32(a, b)] },
            _ => Self::zip([a, b], lane_bytes),
        }
    }

    #[inline(always)]
    fn zip([a, b]: [Self; 2], lane_bytes: usize) -> [Self; 2] {
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe {
            if lane_bytes == 4 {
                return [vzip1q_u32(a, b), vzip2q_u32(a, b)];
            }
            let (a, b) = (vreinterpretq_u64_u32(a), vreinterpretq_u64_u32(b));
            [vreinterpretq_u32_u64(vzip1q_u64(a, b)), vreinterpretq_u32_u64(vzip2q_u64(a, b))]
        }
    }
}
