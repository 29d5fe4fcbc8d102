//! Small changes to bytes, which favour the values at which code breaks.

use fastrand::Rng;

/// A small number, or one beside a power of two.
pub fn interesting(rng: &mut Rng) -> u64 {
    match rng.u8(..4) {
        0 => rng.u64(..20),
        1 => u64::MAX - rng.u64(..20),
        2 => (1u64 << rng.u32(..64)).wrapping_add_signed(rng.i64(-1..=1)),
        _ => rng.u64(..) >> rng.u32(..64),
    }
}

/// Changes one to three aligned fields.
pub fn mutate(rng: &mut Rng, bytes: &mut [u8]) {
    for _ in 0..rng.choice([1, 1, 2, 3]).unwrap() {
        let width = rng.choice([1, 1, 4, 8]).unwrap();
        let Some(field) = rng.choice(bytes.chunks_mut(width)) else { return };
        let mut old = [0; 8];
        old[..field.len()].copy_from_slice(field);
        let old = u64::from_le_bytes(old);
        let new = match rng.u8(..3) {
            0 => old.wrapping_add_signed(rng.i64(-8..=8)),
            1 => old ^ 1 << rng.usize(..8 * field.len()),
            _ => interesting(rng),
        };
        field.copy_from_slice(&new.to_le_bytes()[..field.len()]);
    }
}
