//! A few registers' worth of lanes.
//!
//! Values are kept in the register types, and taken apart into lanes only around one step of arithmetic,
//! which the compiler then turns back into vector instructions.

use crate::operator::{Half, Lane, round_to_bf16};

/// The registers in a block: enough to hide the branches that are taken once for each block.
pub(crate) const REGISTERS: usize = 4;

/// A vector register. A value of such a type exists only where the processor has its instruction set.
pub(crate) trait Vector: Lane {
    /// Loads as many 16-bit floats as a register has `f32` lanes.
    ///
    /// # Safety
    ///
    /// They must be readable, and the processor must have the instruction set.
    unsafe fn load_half(half: Half, from: *const u8) -> Self;

    /// Stores it with a non-temporal store if the instruction set has one, and otherwise with an ordinary
    /// store.
    ///
    /// # Safety
    ///
    /// `to` must be writable and aligned, and [`super::fence_non_temporal`] must follow.
    #[inline(always)]
    unsafe fn store_non_temporal(to: *mut Self, value: Self) {
        // SAFETY: the caller's promise.
        unsafe { to.write(value) }
    }

    /// The same value, which the optimiser must take as one register and cannot see through. Otherwise
    /// it mixes the lanes of one step into the next, and fails to put the registers back together.
    fn opaque(self) -> Self;

    /// Whether any lane of the block, each `lane_bytes` (4 or 8) wide, is a NaN.
    fn any_nan(block: [Self; REGISTERS], lane_bytes: usize) -> bool;

    /// The least or greatest of each pair of float lanes: some NaN if either is one, and -0 below +0.
    fn extreme<const MAX: bool>(self, other: Self, lane_bytes: usize) -> Self;

    /// Rounds the `f32` lanes of two registers to `f16`.
    fn to_f16(pair: [Self; 2]) -> Self;

    /// Packs the 32-bit lanes of two registers, all below 2^16, into 16-bit lanes.
    fn pack(pair: [Self; 2]) -> Self;

    /// Separates the even lanes from the odd, each `lane_bytes` (4 or 8) wide, in any order.
    fn unzip(pair: [Self; 2], lane_bytes: usize) -> [Self; 2];

    /// The inverse of `unzip`.
    fn zip(pair: [Self; 2], lane_bytes: usize) -> [Self; 2];
}

#[derive(Clone, Copy)]
pub(crate) struct Block<V>(pub [V; REGISTERS]);

/// Applies `f` to the lanes at each position of the registers in `from`.
#[inline(always)]
fn lanewise<V: Vector, T: Lane, const IN: usize, const OUT: usize>(
    mut from: [V; IN],
    f: impl Fn([T; IN]) -> [T; OUT],
) -> [V; OUT] {
    const { assert!(size_of::<V>().is_multiple_of(size_of::<T>()) && align_of::<V>() >= align_of::<T>()) };
    for register in &mut from {
        *register = register.opaque();
    }
    let mut to = [from[0]; OUT];
    let lanes = size_of::<V>() / size_of::<T>();
    let (source, target) = (from.as_ptr().cast::<T>(), to.as_mut_ptr().cast::<T>());
    let mut lane = 0;
    while lane < lanes {
        // SAFETY: the lanes tile the registers, and any bits are valid for both types.
        unsafe {
            let mut arguments = [source.add(lane).read(); IN];
            let mut register = 1;
            while register < IN {
                arguments[register] = source.add(register * lanes + lane).read();
                register += 1;
            }
            let results = f(arguments);
            target.add(lane).write(results[0]);
            target.add((OUT - 1) * lanes + lane).write(results[OUT - 1]);
        }
        lane += 1;
    }
    for register in &mut to {
        *register = register.opaque();
    }
    to
}

impl<V: Vector> Block<V> {
    #[inline(always)]
    pub fn map<T: Lane>(mut self, f: impl Fn(T) -> T) -> Self {
        for register in &mut self.0 {
            [*register] = lanewise(
                [*register],
                #[inline(always)]
                |[a]| [f(a)],
            );
        }
        self
    }

    #[inline(always)]
    pub fn zip<T: Lane>(mut self, other: Self, f: impl Fn(T, T) -> T) -> Self {
        for index in 0..REGISTERS {
            [self.0[index]] = lanewise(
                [self.0[index], other.0[index]],
                #[inline(always)]
                |[a, b]| [f(a, b)],
            );
        }
        self
    }

    #[inline(always)]
    pub fn extreme<const MAX: bool>(mut self, other: Self, lane_bytes: usize) -> Self {
        for index in 0..REGISTERS {
            self.0[index] = self.0[index].extreme::<MAX>(other.0[index], lane_bytes);
        }
        self
    }

    /// `zip` for lanes that are pairs, with their first and second parts in separate registers.
    #[inline(always)]
    pub fn zip_pairs<T: Lane>(mut self, other: Self, f: impl Fn([T; 2], [T; 2]) -> [T; 2]) -> Self {
        macro_rules! pair {
            ($first:literal, $second:literal) => {
                let [a, b] = V::unzip([self.0[$first], self.0[$second]], size_of::<T>());
                let [c, d] = V::unzip([other.0[$first], other.0[$second]], size_of::<T>());
                let parts = lanewise(
                    [a, b, c, d],
                    #[inline(always)]
                    |[a, b, c, d]| f([a, b], [c, d]),
                );
                [self.0[$first], self.0[$second]] = V::zip(parts, size_of::<T>());
            };
        }
        pair!(0, 1);
        pair!(2, 3);
        self
    }

    /// Rounds `f32` lanes, whose NaNs are canonical, to 16 bits.
    #[inline(always)]
    pub fn narrow(self, half: Half) -> [V; REGISTERS / 2] {
        match half {
            Half::F16 => {
                let [a, b, c, d] = self.0;
                [V::to_f16([a, b]), V::to_f16([c, d])]
            }
            Half::Bf16 => {
                let [a, b, c, d] = self.map(round_to_bf16).0;
                [V::pack([a, b]), V::pack([c, d])]
            }
        }
    }
}
