//! AVX2 with F16C, and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{REGISTERS, Vector};
use crate::operator::{Half, Lane, Operator};
use crate::pass::{self, Operands};

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub(super) fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

/// [`pass::blocks`] with AVX2.
#[target_feature(enable = "avx2,f16c")]
pub(crate) unsafe fn avx2<O: Operator>(operands: &Operands, lanes: usize) {
    // SAFETY: the contract is the same.
    unsafe { pass::blocks::<O, __m256>(operands, lanes) }
}

/// [`pass::blocks`] with AVX-512.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub(crate) unsafe fn avx512<O: Operator>(operands: &Operands, lanes: usize) {
    // SAFETY: the contract is the same.
    unsafe { pass::blocks::<O, __m512>(operands, lanes) }
}

/// The methods that differ between the two widths only in the names of their intrinsics.
macro_rules! shuffles {
    ($shuffle:ident, $low_32:ident, $high_32:ident, $low_64:ident, $high_64:ident, $to_64:ident, $to_32:ident) => {
        #[inline(always)]
        fn unzip([a, b]: [Self; 2], lane_bytes: usize) -> [Self; 2] {
            match lane_bytes {
                // SAFETY: a register exists, so the processor has its instructions.
                4 => unsafe { [$shuffle::<0b10_00_10_00>(a, b), $shuffle::<0b11_01_11_01>(a, b)] },
                _ => Self::zip([a, b], lane_bytes),
            }
        }

        #[inline(always)]
        fn zip([a, b]: [Self; 2], lane_bytes: usize) -> [Self; 2] {
            // SAFETY: a register exists, so the processor has its instructions.
            unsafe {
                match lane_bytes {
                    4 => [$low_32(a, b), $high_32(a, b)],
                    _ => [$to_32($low_64($to_64(a), $to_64(b))), $to_32($high_64($to_64(a), $to_64(b)))],
                }
            }
        }
    };
}

/// These `min` and `max` instructions give their second operand for a NaN or for two zeros. So both
/// orders are tried, and the union of the bits is a NaN if either was, and -0 if either was.
macro_rules! extreme {
    ($min_32:ident, $min_64:ident, $or:ident, $xor:ident, $splat:ident, $to_64:ident, $to_32:ident) => {
        #[inline(always)]
        fn extreme<const MAX: bool>(self, other: Self, lane_bytes: usize) -> Self {
            // SAFETY: a register exists, so the processor has its instructions.
            unsafe {
                // The greatest is minus the least of the negations.
                let signs = if lane_bytes == 4 { 0x8000_0000_8000_0000 } else { 1 << 63 };
                let flip = $to_32($splat(f64::from_bits(if MAX { signs } else { 0 })));
                let (a, b) = ($xor(self, flip), $xor(other, flip));
                let least = if lane_bytes == 4 {
                    $or($min_32(a, b), $min_32(b, a))
                } else {
                    let (a, b) = ($to_64(a), $to_64(b));
                    $or($to_32($min_64(a, b)), $to_32($min_64(b, a)))
                };
                $xor(least, flip)
            }
        }
    };
}

// SAFETY: a register is plain bits.
unsafe impl Lane for __m256 {}

impl Vector for __m256 {
    #[inline(always)]
    unsafe fn store_non_temporal(to: *mut Self, value: Self) {
        // SAFETY: the contract is the same, and a register exists, so the processor has its instructions.
        unsafe { _mm256_stream_ps(to.cast(), value) }
    }

    #[inline(always)]
    fn opaque(self) -> Self {
        #[inline]
        #[target_feature(enable = "avx")]
        fn hide(mut value: __m256) -> __m256 {
            // SAFETY: there is no instruction.
            unsafe { asm!("/* {} */", inout(ymm_reg) value, options(pure, nomem, nostack, preserves_flags)) };
            value
        }
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe { hide(self) }
    }

    #[inline(always)]
    fn any_nan([a, b, c, d]: [Self; REGISTERS], lane_bytes: usize) -> bool {
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe {
            if lane_bytes == 4 {
                let found =
                    _mm256_or_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(a, b), _mm256_cmp_ps::<_CMP_UNORD_Q>(c, d));
                return _mm256_movemask_ps(found) != 0;
            }
            let first = _mm256_cmp_pd::<_CMP_UNORD_Q>(_mm256_castps_pd(a), _mm256_castps_pd(b));
            let second = _mm256_cmp_pd::<_CMP_UNORD_Q>(_mm256_castps_pd(c), _mm256_castps_pd(d));
            _mm256_movemask_pd(_mm256_or_pd(first, second)) != 0
        }
    }

    #[inline(always)]
    unsafe fn load_half(half: Half, from: *const u8) -> Self {
        // SAFETY: the caller vouches for the memory and the processor.
        unsafe {
            let bits = _mm_loadu_si128(from.cast());
            match half {
                Half::F16 => _mm256_cvtph_ps(bits),
                Half::Bf16 => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(bits))),
            }
        }
    }

    #[inline(always)]
    fn to_f16([a, b]: [Self; 2]) -> Self {
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe {
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a);
            let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(b);
            _mm256_castsi256_ps(_mm256_set_m128i(high, low))
        }
    }

    #[inline(always)]
    fn pack([a, b]: [Self; 2]) -> Self {
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe {
            let interleaved = _mm256_packus_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b));
            _mm256_castsi256_ps(_mm256_permute4x64_epi64::<0b11_01_10_00>(interleaved))
        }
    }

    extreme!(
        _mm256_min_ps,
        _mm256_min_pd,
        _mm256_or_ps,
        _mm256_xor_ps,
        _mm256_set1_pd,
        _mm256_castps_pd,
        _mm256_castpd_ps
    );

    shuffles!(
        _mm256_shuffle_ps,
        _mm256_unpacklo_ps,
        _mm256_unpackhi_ps,
        _mm256_unpacklo_pd,
        _mm256_unpackhi_pd,
        _mm256_castps_pd,
        _mm256_castpd_ps
    );
}

// SAFETY: a register is plain bits.
unsafe impl Lane for __m512 {}

impl Vector for __m512 {
    #[inline(always)]
    unsafe fn store_non_temporal(to: *mut Self, value: Self) {
        // SAFETY: the contract is the same, and a register exists, so the processor has its instructions.
        unsafe { _mm512_stream_ps(to.cast(), value) }
    }

    #[inline(always)]
    fn opaque(self) -> Self {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn hide(mut value: __m512) -> __m512 {
            // SAFETY: there is no instruction.
            unsafe { asm!("/* {} */", inout(zmm_reg) value, options(pure, nomem, nostack, preserves_flags)) };
            value
        }
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe { hide(self) }
    }

    #[inline(always)]
    fn any_nan([a, b, c, d]: [Self; REGISTERS], lane_bytes: usize) -> bool {
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe {
            if lane_bytes == 4 {
                return _mm512_cmpunord_ps_mask(a, b) | _mm512_cmpunord_ps_mask(c, d) != 0;
            }
            let first = _mm512_cmpunord_pd_mask(_mm512_castps_pd(a), _mm512_castps_pd(b));
            first | _mm512_cmpunord_pd_mask(_mm512_castps_pd(c), _mm512_castps_pd(d)) != 0
        }
    }

    #[inline(always)]
    unsafe fn load_half(half: Half, from: *const u8) -> Self {
        // SAFETY: the caller vouches for the memory and the processor.
        unsafe {
            let bits = _mm256_loadu_si256(from.cast());
            match half {
                Half::F16 => _mm512_cvtph_ps(bits),
                Half::Bf16 => _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bits))),
            }
        }
    }

    #[inline(always)]
    fn to_f16([a, b]: [Self; 2]) -> Self {
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe { join(_mm512_cvtps_ph::<NEAREST>(a), _mm512_cvtps_ph::<NEAREST>(b)) }
    }

    #[inline(always)]
    fn pack([a, b]: [Self; 2]) -> Self {
        // SAFETY: a register exists, so the processor has its instructions.
        unsafe {
            join(_mm512_cvtepi32_epi16(_mm512_castps_si512(a)), _mm512_cvtepi32_epi16(_mm512_castps_si512(b)))
        }
    }

    extreme!(
        _mm512_min_ps,
        _mm512_min_pd,
        _mm512_or_ps,
        _mm512_xor_ps,
        _mm512_set1_pd,
        _mm512_castps_pd,
        _mm512_castpd_ps
    );

    shuffles!(
        _mm512_shuffle_ps,
        _mm512_unpacklo_ps,
        _mm512_unpackhi_ps,
        _mm512_unpacklo_pd,
        _mm512_unpackhi_pd,
        _mm512_castps_pd,
        _mm512_castpd_ps
    );
}

#[inline]
#[target_feature(enable = "avx512f")]
fn join(low: __m256i, high: __m256i) -> __m512 {
    _mm512_castsi512_ps(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high))
}
