//! Shields the kernels from the calling thread's floating-point mode.
//!
//! With host progress they run on an application's thread, where one library linked with `-ffast-math`
//! is enough to have subnormals flushed to zero.

/// While this lives, the thread rounds to nearest, keeps subnormals and traps nothing.
pub(crate) struct Standard {
    /// The mode to go back to, if it was another.
    saved: Option<register::Word>,
}

impl Standard {
    #[inline]
    pub(crate) fn enter() -> Self {
        let mode = register::read();
        let saved = (mode & register::CONTROL != register::STANDARD).then_some(mode);
        if saved.is_some() {
            register::write(register::STANDARD);
        }
        Self { saved }
    }
}

impl Drop for Standard {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = self.saved {
            register::write(mode);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Word = u32;
    /// All of MXCSR but its six exception flags.
    pub const CONTROL: Word = !0x3f;
    pub const STANDARD: Word = 0x1f80;

    #[inline]
    pub fn read() -> Word {
        let mut mode = 0;
        // SAFETY: it writes four bytes, to `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    #[inline]
    pub fn write(mode: Word) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Word = u64;
    pub const CONTROL: Word = !0;
    pub const STANDARD: Word = 0;

    #[inline]
    pub fn read() -> Word {
        let mode;
        // SAFETY: reading FPCR has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    #[inline]
    pub fn write(mode: Word) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller came with.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags)) };
    }
}
