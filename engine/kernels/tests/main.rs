//! The kernels against the reference, with every instruction set that this processor has.

#![allow(unsafe_code)]

use fastrand::Rng;
use half::{bf16, f16};
use outboard_kernels::{Isa, MAX_OUTPUTS, Reduction, partial_bytes};
use outboard_proto::{DataType, DataType::*, Op};
use outboard_reference as reference;

fn pairs() -> impl Iterator<Item = (DataType, Op)> {
    let all = DataType::ALL.iter().flat_map(|&dtype| Op::ALL.iter().map(move |&op| (dtype, op)));
    all.filter(|&(dtype, op)| dtype.supports(op))
}

fn whole(dtype: DataType, op: Op, contributions: usize) -> Reduction {
    Reduction { dtype, op, narrow: false, partial_inputs: 0, finish: Some(contributions as u32) }
}

fn run(isa: Isa, r: &Reduction, inputs: &[&[u8]]) -> Vec<u8> {
    let mut output = vec![0xa5; inputs[0].len() / r.input_bytes(0) * r.output_bytes()];
    isa.reduce_slices(r, inputs, &mut output);
    output
}

#[track_caller]
fn assert_same(found: &[u8], expected: &[u8], what: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len(), "{what:?}");
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count() / 16 * 16;
        let end = found.len().min(at + 16);
        panic!("{what:?}: from byte {at}, {:02x?} should be {:02x?}", &found[at..end], &expected[at..end]);
    }
}

/// The extreme values of a type, as bytes.
fn extremes(dtype: DataType) -> Vec<Vec<u8>> {
    let signed = |bytes: usize, magnitudes: &[u64]| -> Vec<Vec<u8>> {
        let both = magnitudes.iter().flat_map(|&bits| [bits, bits | 1 << (8 * bytes - 1)]);
        both.map(|bits| bits.to_le_bytes()[..bytes].to_vec()).collect()
    };
    let float = |bytes: usize, fraction_bits: u32| {
        let (normal, all) = (1 << fraction_bits, u64::MAX >> (65 - 8 * bytes));
        let infinity = all & !(normal - 1);
        let one = infinity >> 1 & infinity;
        signed(bytes, &[0, 1, normal - 1, normal, one, one + 1, infinity - 1, infinity, infinity + 1, all])
    };
    let join = |firsts: Vec<Vec<u8>>, seconds: &[Vec<u8>]| -> Vec<Vec<u8>> {
        firsts
            .iter()
            .flat_map(|first| seconds.iter().map(move |second| [&first[..], second].concat()))
            .collect()
    };
    let indexes =
        |padding: &[u8]| [i32::MIN, -1, 0, i32::MAX].map(|index| [&index.to_le_bytes(), padding].concat());
    let some = |values: Vec<Vec<u8>>| values.into_iter().step_by(3).collect::<Vec<_>>();
    match dtype {
        F16 => float(2, 10),
        Bf16 => float(2, 7),
        F32 => float(4, 23),
        F64 => float(8, 52),
        ComplexF32 | F32Pair => join(extremes(F32), &some(extremes(F32))),
        ComplexF64 | F64Pair => join(extremes(F64), &some(extremes(F64))),
        I32Index => join(extremes(I32), &indexes(&[])),
        F32Index => join(extremes(F32), &indexes(&[])),
        I64Index => join(extremes(I64), &indexes(&[0xff, 1, 2, 0x80])),
        F64Index => join(extremes(F64), &indexes(&[0xff, 1, 2, 0x80])),
        _ => {
            let max = u64::MAX >> (65 - 8 * dtype.bytes());
            signed(dtype.bytes(), &[0, 1, 2, 3, 1 << (4 * dtype.bytes()), max / 2 + 1, max - 1, max])
        }
    }
}

/// Random bits, with every other element or so an extreme value.
fn mixture(rng: &mut Rng, extremes: &[Vec<u8>], elements: usize) -> Vec<u8> {
    let mut bytes = vec![0; elements * extremes[0].len()];
    rng.fill(&mut bytes);
    for element in bytes.chunks_mut(extremes[0].len()) {
        if let Some(extreme) = extremes.get(rng.usize(..2 * extremes.len())) {
            element.copy_from_slice(extreme);
        }
    }
    bytes
}

fn slices(vectors: &[Vec<u8>]) -> Vec<&[u8]> {
    vectors.iter().map(Vec::as_slice).collect()
}

#[test]
fn the_widest_instruction_set_is_chosen() {
    let names: Vec<_> = Isa::available().map(Isa::name).collect();
    println!("testing {names:?}");
    assert_eq!(names[0], "scalar");
    assert_eq!(Isa::chosen().name(), names[names.len() - 1]);
    assert_eq!(names.contains(&"neon"), cfg!(target_arch = "aarch64"));
}

#[test]
fn every_pair_of_extreme_values() {
    for (dtype, op) in pairs() {
        let values = extremes(dtype);
        let left = values.iter().map(|value| value.repeat(values.len())).collect::<Vec<_>>().concat();
        let right = values.concat().repeat(values.len());
        for inputs in [&[&right[..]][..], &[&left, &right]] {
            let expected = reference::reduce(dtype, op, inputs);
            for isa in Isa::available() {
                assert_same(&run(isa, &whole(dtype, op, inputs.len()), inputs), &expected, (isa, dtype, op));
            }
        }
    }
}

#[test]
fn streaming_gives_the_same_bits() {
    let mut rng = Rng::with_seed(2);
    for (dtype, op) in pairs() {
        let inputs = [(); 2].map(|()| mixture(&mut rng, &extremes(dtype), 1021));
        let expected = reference::reduce(dtype, op, &slices(&inputs));
        for (isa, misalignment) in Isa::available().flat_map(|isa| [(isa, 0), (isa, 16)]) {
            let mut output = vec![0; expected.len() + 128];
            let start = output.as_ptr().align_offset(64) + misalignment;
            let (sources, target) = (inputs.each_ref().map(|input| input.as_ptr()), &mut output[start..]);
            // SAFETY: each buffer holds the elements, and they are apart.
            unsafe { isa.reduce_as(true, &whole(dtype, op, 2), &sources, &[target.as_mut_ptr()], 1021) };
            assert_same(&target[..expected.len()], &expected, (isa, dtype, op));
        }
    }
}

/// Also checks that nothing is written outside the outputs, and that an output may be an input.
#[test]
fn any_length_alignment_and_number_of_operands() {
    const MARGIN: usize = 64;
    let mut rng = Rng::with_seed(1);
    for (dtype, op) in pairs() {
        let values = extremes(dtype);
        let block = 256 / dtype.bytes();
        for elements in (0..20).chain((20..2 * block + 20).step_by(1 + block / 32)).chain([35 * block + 11]) {
            let inputs: Vec<_> =
                (0..rng.usize(1..=4)).map(|_| mixture(&mut rng, &values, elements)).collect();
            let expected = reference::reduce(dtype, op, &slices(&inputs));
            for isa in Isa::available() {
                let fresh = vec![0x5a; expected.len()];
                let spare = std::iter::repeat_n(&fresh, rng.usize(1..=MAX_OUTPUTS));
                let mut buffers: Vec<_> = (inputs.iter().chain(spare))
                    .map(|bytes| (rng.usize(..MARGIN), bytes))
                    .map(|(at, bytes)| (at, [&[0x5a; MARGIN][..at], bytes, &[0x5a; MARGIN]].concat()))
                    .collect();
                let first_output = rng.usize(buffers.len().saturating_sub(MAX_OUTPUTS)..=inputs.len());
                let starts: Vec<_> =
                    buffers.iter_mut().map(|(at, bytes)| bytes[*at..].as_mut_ptr()).collect();
                let sources: Vec<_> = starts[..inputs.len()].iter().map(|start| start.cast_const()).collect();
                let r = whole(dtype, op, inputs.len());
                // SAFETY: each buffer holds the elements from its start, and outputs are inputs or apart.
                unsafe { isa.reduce(&r, &sources, &starts[first_output..], elements) };
                for (index, (at, bytes)) in buffers.iter().enumerate() {
                    let middle = if index < first_output { &inputs[index] } else { &expected };
                    let all = [&[0x5a; MARGIN][..*at], middle, &[0x5a; MARGIN]].concat();
                    assert_same(bytes, &all, (isa, dtype, op, elements, index));
                }
            }
        }
    }
}

#[test]
fn partials_carry_a_fold_across_calls_and_instruction_sets() {
    let mut rng = Rng::with_seed(2);
    for (dtype, op) in pairs() {
        let values = extremes(dtype);
        let owned: Vec<_> = (0..7).map(|_| mixture(&mut rng, &values, 301)).collect();
        let inputs = slices(&owned);
        let partial = Reduction { finish: None, ..whole(dtype, op, 1) };
        let mut first = None;
        for isa in Isa::available() {
            let head = run(isa, &partial, &inputs[..3]);
            assert_eq!(head.len(), 301 * partial_bytes(dtype, false));
            assert_same(&head, first.get_or_insert_with(|| head.clone()), (isa, dtype, op));
            let head = run(isa, &Reduction { partial_inputs: 1, ..partial }, &[&head, inputs[3]]);
            let lone = run(isa, &partial, &inputs[5..6]);
            let last = Reduction { partial_inputs: 0b0101, ..whole(dtype, op, 7) };
            let result = run(isa, &last, &[&head, inputs[4], &lone, inputs[6]]);
            assert_same(&result, &reference::reduce(dtype, op, &inputs), (isa, dtype, op));
        }
    }
}

#[test]
fn the_references_data_is_exact_in_any_order() {
    let mut rng = Rng::with_seed(3);
    for ((dtype, op), ranks) in pairs().flat_map(|pair| [2, 5, 300].map(|ranks| (pair, ranks))) {
        let mut inputs = vec![vec![0; 100 * dtype.bytes()]; ranks];
        for (rank, input) in inputs.iter_mut().enumerate() {
            reference::fill(dtype, op, rank as u32, ranks as u32, 7, input);
        }
        let expected = reference::reduce(dtype, op, &slices(&inputs));
        let mut elements = expected.chunks(dtype.bytes());
        let always_zero = op == Op::Avg && dtype.bytes() == 1 && ranks > 255;
        let varies = elements.any(|element| element != &expected[..dtype.bytes()]);
        assert!(varies || always_zero, "{dtype} {op} is constant");
        while inputs.len() > 1 {
            let [a, b] = [(); 2].map(|()| inputs.swap_remove(rng.usize(..inputs.len())));
            let finish = inputs.is_empty().then_some(ranks as u32);
            inputs.push(run(
                Isa::chosen(),
                &Reduction { dtype, op, narrow: true, partial_inputs: 3, finish },
                &[&a, &b],
            ));
        }
        assert_same(&inputs[0], &expected, (dtype, op, ranks));
    }
}

#[test]
fn integer_averages_divide_toward_zero_by_any_number() {
    let mut rng = Rng::with_seed(4);
    let edges = (2..32).flat_map(|log| [(1 << log) - 1, 1 << log, (1 << log) + 1]);
    for n in (1..40).chain(edges).chain([1000, 641, u32::MAX]) {
        macro_rules! check {
            ($($dtype:ident $type:ty),*) => {$(
                let mut sums = mixture(&mut rng, &extremes($dtype), 100);
                let largest = (<$type>::MAX as i128 / i128::from(n) * i128::from(n)) as $type;
                sums.extend([largest, largest.wrapping_sub(1)].map(<$type>::to_le_bytes).concat());
                let divide = |sum: &[u8; _]| (i128::from(<$type>::from_le_bytes(*sum)) / i128::from(n)) as $type;
                let expected: Vec<u8> = sums.as_chunks().0.iter().map(divide).flat_map(<$type>::to_le_bytes).collect();
                for isa in Isa::available() {
                    assert_same(&run(isa, &whole($dtype, Op::Avg, n as usize), &[&sums]), &expected, (isa, $dtype, n));
                }
            )*};
        }
        check!(I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64);
    }
}

#[test]
fn every_narrow_float_meets_others() {
    let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let near: Vec<u8> = (0..=u16::MAX).flat_map(|bits| (bits ^ 0x0481).to_le_bytes()).collect();
    for (dtype, op) in pairs().filter(|(dtype, _)| matches!(dtype, F16 | Bf16)) {
        let expected = reference::reduce(dtype, op, &[&all, &near]);
        for isa in Isa::available() {
            assert_same(&run(isa, &whole(dtype, op, 2), &[&all, &near]), &expected, (isa, dtype, op));
        }
    }
}

/// Checks that one element for each rank reduces to `expected`, at lengths from 1 to 100.
#[track_caller]
fn known<T: AsRef<[u8]>>(dtype: DataType, op: Op, ranks: &[T], expected: T) {
    for elements in 1..=100 {
        let inputs: Vec<_> = ranks.iter().map(|element| element.as_ref().repeat(elements)).collect();
        let expected = expected.as_ref().repeat(elements);
        assert_same(&reference::reduce(dtype, op, &slices(&inputs)), &expected, "the reference");
        for isa in Isa::available() {
            let partial = Reduction { finish: None, ..whole(dtype, op, 1) };
            let mut fold = run(isa, &partial, &[&inputs[0]]);
            for input in &inputs[1..] {
                fold = run(isa, &Reduction { partial_inputs: 1, ..partial }, &[&fold, input]);
            }
            let last = Reduction { partial_inputs: 1, ..whole(dtype, op, ranks.len()) };
            assert_same(&run(isa, &last, &[&fold]), &expected, (isa, elements));
        }
    }
}

#[test]
fn integers_wrap_and_logic_gives_zero_or_one() {
    known(I16, Op::Sum, &[16384; 2].map(i16::to_le_bytes), (-32768i16).to_le_bytes());
    known(I32, Op::Avg, &[2, 4].map(i32::to_le_bytes), 3i32.to_le_bytes());
    known(I32, Op::Avg, &[-2, -5].map(i32::to_le_bytes), (-3i32).to_le_bytes());
    known(I8, Op::Avg, &[100, 100].map(i8::to_le_bytes), (-28i8).to_le_bytes());
    known(U8, Op::Land, &[[2], [4]], [1]);
    known(U8, Op::Lxor, &[[2], [4]], [0]);
    known(U8, Op::Lor, &[[128]], [1]);
}

#[test]
fn nan_propagates_and_zeros_are_ordered() {
    for (place, op) in (0..4).flat_map(|place| [(place, Op::Min), (place, Op::Max)]) {
        let mut values = [1.0, 2.0, 3.0, 4.0];
        values[place] = f32::from_bits(0xff80_1234);
        known(F32, op, &values.map(f32::to_le_bytes), 0x7fc0_0000u32.to_le_bytes());
    }
    for zeros in [[0.0, -0.0], [-0.0, 0.0]] {
        known(F64, Op::Min, &zeros.map(f64::to_le_bytes), (-0.0f64).to_le_bytes());
        known(F64, Op::Max, &zeros.map(f64::to_le_bytes), 0.0f64.to_le_bytes());
    }
}

#[test]
fn floats_fold_from_the_left_and_narrow_ones_round_once() {
    let inputs = [1e8, 1.0, -1e8, 1.0].map(f32::to_le_bytes);
    known(F32, Op::Sum, &inputs, 1f32.to_le_bytes());
    assert_eq!(
        run(Isa::chosen(), &whole(F32, Op::Sum, 4), &inputs.each_ref().map(|x| &x[..])),
        1f32.to_le_bytes()
    );
    let brain = |value: f32| bf16::from_f32(value).to_le_bytes();
    known(Bf16, Op::Sum, &[256.0, 1.0, 1.0, 1.0, 1.0].map(brain), brain(260.0));
    let large = f16::from_f32(40000.0).to_le_bytes();
    known(F16, Op::Avg, &[large; 2], large);
}

#[test]
fn complex_products_are_not_fused() {
    let complex = |parts: [f32; 2]| parts.map(f32::to_le_bytes).concat();
    known(ComplexF32, Op::Prod, &[[1.0, 2.0], [3.0, 4.0]].map(complex), complex([-5.0, 10.0]));
    // Fused, the real part would be the rounding error of the square.
    let x = 1.0 + f32::EPSILON;
    known(ComplexF32, Op::Prod, &[[x, x]; 2].map(complex), complex([0.0, 2.0 * (x * x)]));
}

#[test]
fn locations_prefer_nan_then_the_lowest_index() {
    let at = |value: f64, index: i32, pad: u8| {
        [&value.to_le_bytes()[..], &index.to_le_bytes(), &[pad; 4]].concat()
    };
    let nan = f64::from_bits(0x7ff8 << 48);
    known(F64Index, Op::Minloc, &[at(1.0, 7, 9), at(1.0, -3, 9), at(2.0, -9, 9)], at(1.0, -3, 0));
    known(F64Index, Op::Maxloc, &[at(2.0, 7, 9), at(2.0, 3, 9), at(1.0, 0, 9)], at(2.0, 3, 0));
    known(F64Index, Op::Maxloc, &[at(f64::INFINITY, 0, 9), at(nan, 5, 9), at(-nan, 4, 9)], at(nan, 4, 0));
    let pair = |value: f64, index: f64| [value.to_le_bytes(), index.to_le_bytes()].concat();
    known(F64Pair, Op::Maxloc, &[pair(2.0, -0.5), pair(2.0, -1e300), pair(1.0, -2e300)], pair(2.0, -1e300));
}

#[test]
fn subnormals_survive_a_caller_that_flushes_them() {
    fn flush(on: bool) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: only this thread is affected, and it does no arithmetic that depends on the mode.
        unsafe {
            std::arch::asm!("ldmxcsr [{}]", in(reg) &if on { 0x9fc0u32 } else { 0x1f80 });
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("msr fpcr, {}", in(reg) u64::from(on) << 24);
        }
    }
    let least = 1u32.to_le_bytes().repeat(70);
    for isa in Isa::available() {
        flush(true);
        let sum = run(isa, &whole(F32, Op::Sum, 2), &[&least, &least]);
        let [a, b] = std::hint::black_box([f32::from_bits(1); 2]);
        let afterwards = std::hint::black_box(a + b);
        flush(false);
        assert_eq!(sum, 2u32.to_le_bytes().repeat(70), "{isa:?}");
        assert_eq!(afterwards.to_bits(), 0, "the caller's mode comes back");
    }
}

#[test]
fn a_copy_is_right_at_every_distance_within_a_page_and_when_it_overlaps() {
    let original: Vec<u8> = (0..20_000u32).map(|index| (index % 251) as u8).collect();
    for (to, bytes) in (0..40).flat_map(|shift| [(shift, 5001), (4096 + shift, 5001), (8192 + shift, 5001)]) {
        let (mut memory, mut expected) = (original.clone(), original.clone());
        expected.copy_within(..bytes, to);
        let start = memory.as_mut_ptr();
        // SAFETY: both ranges lie inside the vector.
        unsafe { outboard_kernels::copy(start, start.add(to), bytes) };
        assert!(memory == expected, "to {to}");
    }
}
