//! Inputs whose reduction has the same bits in whatever order it is done, even with narrow partials.

use half::{bf16, f16};
use outboard_proto::{DataType, Op};

use crate::arithmetic::pair;

/// Fills `out` with the input of `rank`, in a team of `ranks`.
///
/// Each element depends on the seed, the rank and its position, and each rank decides part of the result.
pub fn fill(dtype: DataType, op: Op, rank: u32, ranks: u32, seed: u64, out: &mut [u8]) {
    fill_at(dtype, op, rank, ranks, seed, 0, out);
}

/// Fills `out` with what [`fill`] gives from byte `offset` on.
///
/// # Panics
///
/// If `offset` or the end of `out` is inside an element.
pub fn fill_at(dtype: DataType, op: Op, rank: u32, ranks: u32, seed: u64, offset: u64, out: &mut [u8]) {
    let size = dtype.bytes();
    assert!((offset as usize).is_multiple_of(size) && out.len().is_multiple_of(size), "a split element");
    assert!(rank < ranks, "rank {rank} of {ranks}");
    let team_key = mix(seed ^ 0x243f_6a88_85a3_08d3);
    let source = Source { op, rank, ranks, team_key, rank_key: mix(team_key ^ (u64::from(rank) + 1)) };
    let first = offset / size as u64;
    let s = &source;
    use DataType::*;
    match dtype {
        I8 | U8 if matches!(op, Op::Sum | Op::Avg | Op::Min | Op::Max | Op::Bxor) => s.noise(offset, out),
        I8 | U8 => each(first, out, |at| (s.integer(at) as u8).to_le_bytes()),
        I16 | U16 => each(first, out, |at| (s.integer(at) as u16).to_le_bytes()),
        I32 | U32 => each(first, out, |at| (s.integer(at) as u32).to_le_bytes()),
        I64 | U64 => each(first, out, |at| s.integer(at).to_le_bytes()),
        F16 => {
            let real = s.reals(11);
            each(first, out, |at| f16::from_f32(real(at)).to_le_bytes());
        }
        Bf16 => {
            let real = s.reals(8);
            each(first, out, |at| bf16::from_f32(real(at)).to_le_bytes());
        }
        F32 => {
            let real = s.reals(24);
            each(first, out, |at| real(at).to_le_bytes());
        }
        F64 => {
            let real = s.reals(24);
            each(first, out, |at| f64::from(real(at)).to_le_bytes());
        }
        ComplexF32 => each::<8>(first, out, |at| {
            let [a, b] = s.complex(at);
            pair(&a.to_le_bytes(), &b.to_le_bytes())
        }),
        ComplexF64 => each::<16>(first, out, |at| {
            let [a, b] = s.complex(at).map(f64::from);
            pair(&a.to_le_bytes(), &b.to_le_bytes())
        }),
        I32Index => each::<8>(first, out, |at| pair(&s.tied(at).to_le_bytes(), &s.index(at))),
        I64Index => each::<16>(first, out, |at| pair(&i64::from(s.tied(at)).to_le_bytes(), &s.index(at))),
        F32Index => each::<8>(first, out, |at| pair(&(s.tied(at) as f32).to_le_bytes(), &s.index(at))),
        F64Index => each::<16>(first, out, |at| pair(&f64::from(s.tied(at)).to_le_bytes(), &s.index(at))),
        F32Pair => each::<8>(first, out, |at| {
            pair(&(s.tied(at) as f32).to_le_bytes(), &(s.own(at) as i32 as f32).to_le_bytes())
        }),
        F64Pair => each::<16>(first, out, |at| {
            pair(&f64::from(s.tied(at)).to_le_bytes(), &f64::from(s.own(at) as i32).to_le_bytes())
        }),
        _ => unimplemented!("{dtype}"),
    }
}

#[inline(always)]
fn each<const BYTES: usize>(first: u64, out: &mut [u8], element: impl Fn(u64) -> [u8; BYTES]) {
    for (bytes, at) in out.as_chunks_mut().0.iter_mut().zip(first..) {
        *bytes = element(at);
    }
}

/// Scrambles a counter, by folding a 128-bit product.
#[inline]
fn mix(value: u64) -> u64 {
    let value = value.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let product = u128::from(value) * u128::from(value ^ 0xd1b5_4a32_d192_ed03);
    (product >> 64) as u64 ^ product as u64
}

/// Scales the high half of `random` to `0..bound`.
#[inline]
fn below(random: u64, bound: u32) -> u32 {
    (((random >> 32) * u64::from(bound)) >> 32) as u32
}

struct Source {
    op: Op,
    rank: u32,
    ranks: u32,
    team_key: u64,
    rank_key: u64,
}

impl Source {
    /// Random bits that only this rank has.
    #[inline]
    fn own(&self, at: u64) -> u64 {
        mix(self.rank_key.wrapping_add(at))
    }

    /// Random bits that all ranks share.
    #[inline]
    fn shared(&self, at: u64) -> u64 {
        mix(self.team_key.wrapping_add(at))
    }

    /// This rank's place in a line of all ranks that starts with another at each position.
    #[inline]
    fn turn(&self, at: u64) -> u32 {
        let first = below(self.shared(at), self.ranks);
        if self.rank >= first { self.rank - first } else { self.ranks - first + self.rank }
    }

    /// Random bytes, eight at a time.
    fn noise(&self, offset: u64, out: &mut [u8]) {
        let byte = |at: u64| [self.own(at / 8).to_le_bytes()[at as usize % 8]];
        let (head, rest) = out.split_at_mut((offset.wrapping_neg() as usize % 8).min(out.len()));
        let (words, tail) = rest.split_at_mut(rest.len() / 8 * 8);
        let start = offset + head.len() as u64;
        each(offset, head, byte);
        each(start / 8, words, |at| self.own(at).to_le_bytes());
        each(start + words.len() as u64, tail, byte);
    }

    /// Uniform bits would drive products and most logic to a constant in a large team.
    #[inline]
    fn integer(&self, at: u64) -> u64 {
        let own = self.own(at);
        let (coin, not_zero) = (own >> 63 == 1, own | 0x10);
        match self.op {
            Op::Prod => own | 1,
            Op::Land if coin && self.turn(at) == 0 => 0,
            Op::Land => not_zero,
            Op::Lor if coin && self.turn(at) == 0 => not_zero,
            Op::Lxor if coin => not_zero,
            Op::Lor | Op::Lxor => 0,
            Op::Band if self.turn(at) != 0 => own | self.shared(at),
            Op::Bor if self.turn(at) != 0 => own & self.shared(at),
            _ => own,
        }
    }

    /// Numbers of which every partial result is exact with `digits` binary digits.
    #[inline]
    fn reals(&self, digits: u32) -> impl Fn(u64) -> f32 {
        let exact = 1 << digits;
        let limit = if matches!(self.op, Op::Min | Op::Max) { exact } else { (exact / self.ranks).max(1) };
        move |at| {
            let own = self.own(at);
            match self.op {
                Op::Prod => {
                    let size = if self.turn(at) < 4 { [0.5, 1.5, 2.0, 3.0][own as usize & 3] } else { 1.0 };
                    if own & 4 == 0 { size } else { -size }
                }
                _ if self.ranks > exact && self.turn(at) >= exact => 0.0,
                _ => (below(own, 2 * limit + 1) as i32 - limit as i32) as f32,
            }
        }
    }

    #[inline]
    fn complex(&self, at: u64) -> [f32; 2] {
        if self.op != Op::Prod {
            let real = self.reals(24);
            return [real(2 * at), real(2 * at + 1)];
        }
        // The sign of a zero depends on the order, so no part of a result may be zero: rank 0, which
        // every prefix of a scan includes, has a number off the axes, and the others rotate it.
        let own = self.own(at);
        match self.rank {
            0 => [f32::from(own as u8) + 1.0, f32::from((own >> 8) as u8) + 1.0],
            _ => [[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]][own as usize & 3],
        }
    }

    /// A value from so few that ranks often tie.
    #[inline]
    fn tied(&self, at: u64) -> i32 {
        i32::from(self.shared(at) as i16) + below(self.own(at), self.ranks.min(1 << 16) + 1) as i32
    }

    #[inline]
    fn index(&self, at: u64) -> [u8; 4] {
        (self.own(at) as i32).to_le_bytes()
    }
}
