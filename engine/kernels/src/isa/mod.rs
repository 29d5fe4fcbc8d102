//! The instruction sets: which this processor has, and the little that is written for each.

#[cfg(target_arch = "aarch64")]
pub(crate) mod arm;
mod block;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

use std::sync::LazyLock;

pub(crate) use block::{Block, REGISTERS, Vector};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    /// Those that this processor has, from the scalar one to the widest.
    pub fn available() -> impl Iterator<Item = Self> {
        let levels = [
            (Level::Scalar, true),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, x86::has_avx2()),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, x86::has_avx512()),
            #[cfg(target_arch = "aarch64")]
            (Level::Neon, std::arch::is_aarch64_feature_detected!("neon")),
        ];
        levels.into_iter().filter_map(|(level, present)| present.then_some(Self(level)))
    }

    /// The one that [`reduce`](crate::reduce) uses: the widest.
    #[inline]
    pub fn chosen() -> Self {
        static CHOSEN: LazyLock<Isa> =
            LazyLock::new(|| Isa::available().last().unwrap_or(Isa(Level::Scalar)));
        *CHOSEN
    }

    /// `scalar`, `avx2`, `avx512` or `neon`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "neon",
        }
    }
}

/// Prefetches the cache line at `address`, which need not be valid. Arm's cores prefetch well enough by
/// themselves.
#[inline(always)]
pub(crate) fn prefetch(_address: *const u8) {
    // SAFETY: it is only a hint, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// Orders the stores of [`Vector::store_non_temporal`] before later ones, such as the one that says that they
/// are done.
#[inline(always)]
pub(crate) fn fence_non_temporal() {
    // SAFETY: every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
