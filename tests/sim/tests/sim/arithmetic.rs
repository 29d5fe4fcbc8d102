//! Results that do not depend on timing, on the size of a chunk or on where partial results are kept.

use fastrand::Rng;
use outboard_proto::Collective::{self, *};
use outboard_proto::{Algorithm, DataType, Op, Signature};
use outboard_sim::{SimJob, TeamOperation, TeamSetup, placement};
use zerocopy::IntoBytes;

use crate::common::{each_algorithm, operation, signature, with_chunks};

const REDUCING: &[Collective] = &[Allreduce, Reduce, ReduceScatter, Scan];

/// Every rank's output.
fn run(setup: &TeamSetup, seed: u64, operation: &TeamOperation) -> Vec<Vec<u8>> {
    let mut world = setup.world(seed);
    let mut job = SimJob::new(&mut world, setup, seed);
    let posted = job.post(&mut world, operation);
    assert_eq!(job.close(&mut world), None);
    posted.outputs(&world)
}

/// Checks that reducing `inputs`, one for each rank, gives `expected` wherever the whole result ends up: with every
/// algorithm, in and out of place, on one agent, on one for each rank, and interleaved on two.
fn assert_gives(dtype: DataType, op: Op, inputs: &[Vec<u8>], expected: &[u8]) {
    let ranks = inputs.len() as u32;
    for (seed, (collective, algorithm)) in (0..).zip(each_algorithm(REDUCING)) {
        let signature = Signature { dtype, op, ..signature(collective, algorithm, expected.len() as u64) };
        let blocks = if collective == ReduceScatter { inputs.len() } else { 1 };
        let inputs: Vec<Vec<u8>> = inputs.iter().map(|input| input.repeat(blocks)).collect();
        for (agents, in_place) in
            [1, 2, ranks].into_iter().flat_map(|agents| [(agents, false), (agents, true)])
        {
            let operation = TeamOperation { in_place, ..TeamOperation::over(signature, inputs.clone()) };
            let outputs = run(&TeamSetup::roomy(placement::interleaved(agents, ranks)), seed, &operation);
            let whole = match collective {
                Reduce => &outputs[..1],
                Scan => &outputs[outputs.len() - 1..],
                _ => &outputs,
            };
            for output in whole {
                assert_eq!(output, expected, "{signature:?} on {agents} agents, in place: {in_place}");
            }
        }
    }
}

fn each_rank<T: IntoBytes + zerocopy::Immutable>(inputs: impl IntoIterator<Item = T>) -> Vec<Vec<u8>> {
    inputs.into_iter().map(|input| input.as_bytes().to_vec()).collect()
}

#[test]
fn in_place() {
    let inputs = each_rank((0..4).map(|rank| [f64::from(rank), 0.5]));
    assert_gives(DataType::F64, Op::Sum, &inputs, [6.0f64, 2.0].as_bytes());
}

#[test]
fn fewer_elements_than_ranks() {
    assert_gives(DataType::I32, Op::Sum, &each_rank(1..=7i32), 28i32.as_bytes());
}

#[test]
fn integers_wrap() {
    for length in 1..=100 {
        let input = vec![16384i16; length].as_bytes().to_vec();
        assert_gives(DataType::I16, Op::Sum, &[input.clone(), input], vec![i16::MIN; length].as_bytes());
    }
}

#[test]
fn integer_average() {
    assert_gives(DataType::I32, Op::Avg, &each_rank([[2i32; 5], [4; 5]]), [3i32; 5].as_bytes());
}

#[test]
fn nan_propagates_from_each_rank() {
    for (rank, op) in (0..4).flat_map(|rank| [(rank, Op::Min), (rank, Op::Max)]) {
        let mut inputs = [1.0f32, 2.0, 3.0, 4.0];
        inputs[rank] = -f32::NAN;
        assert_gives(DataType::F32, op, &each_rank(inputs), f32::NAN.as_bytes());
    }
}

#[test]
fn narrow_floats_are_rounded_once() {
    let bf16 = |value: f32| (value.to_bits() >> 16) as u16;
    let inputs = each_rank([256.0, 1.0, 1.0, 1.0, 1.0].map(bf16));
    assert_gives(DataType::Bf16, Op::Sum, &inputs, bf16(260.0).as_bytes());
    const F16_40000: u16 = 0x78e2;
    assert_gives(DataType::F16, Op::Avg, &each_rank([F16_40000; 2]), F16_40000.as_bytes());
}

#[test]
fn logical_results_are_zero_or_one_even_from_one_rank() {
    for (seed, (collective, algorithm)) in (0..).zip(each_algorithm(&[Allreduce, Scan, Exscan])) {
        let signature =
            Signature { dtype: DataType::U16, op: Op::Lor, ..signature(collective, algorithm, 2) };
        for ranks in 1..=3 {
            let operation = TeamOperation::over(signature, each_rank(vec![0x700u16; ranks as usize]));
            let outputs = run(&TeamSetup::roomy(placement::blocked(ranks, 1)), seed, &operation);
            assert!(outputs.iter().all(|output| output.is_empty() || output == &[1, 0]), "{signature:?}");
        }
    }
}

#[test]
fn order_of_addition_ignores_arrival() {
    for (collective, algorithm) in each_algorithm(&[Allreduce]) {
        let signature = Signature { dtype: DataType::F32, ..signature(collective, algorithm, 4) };
        let operation = TeamOperation::over(signature, each_rank([1e8f32, 1.0, -1e8, 1.0]));
        for agents in 1..=4 {
            let setup = TeamSetup::roomy(placement::interleaved(agents, 4));
            let first = run(&setup, 0, &operation).swap_remove(0);
            for seed in 0..24 {
                assert_eq!(run(&setup, seed, &operation), vec![first.clone(); 4], "{algorithm}, seed {seed}");
            }
        }
    }
}

/// The inputs round at nearly every addition, so any change in the order would show.
#[test]
fn same_bits_whatever_the_seed_the_pool_and_the_chunk() {
    let rng = &mut Rng::with_seed(7);
    let forms = [(DataType::F32, false), (DataType::Bf16, false), (DataType::Bf16, true)];
    for (collective, algorithm) in each_algorithm(&[Allreduce, Reduce, ReduceScatter, Scan, Exscan]) {
        for (agents, (dtype, narrow)) in [2, 3, 4, 7, 8, 13].into_iter().zip(forms.into_iter().cycle()) {
            let placement = placement::shuffled(agents, 6, rng);
            let ranks = placement.len();
            let (bytes, blocks) = if collective == ReduceScatter { (604, ranks) } else { (10_004, 1) };
            // Both halves of each word are numbers near 1 as `bf16`, and so is the word as `f32`.
            let word = |_| rng.u32(..) & 0x81ff_81ff | 0x3e00_3e00;
            let words: Vec<u32> = (0..ranks * blocks * bytes / 4).map(word).collect();
            let inputs = words.as_bytes().chunks(blocks * bytes).map(<[u8]>::to_vec).collect();
            let signature = Signature { dtype, narrow, ..signature(collective, algorithm, bytes as u64) };
            let operation = TeamOperation::over(signature, inputs);

            let first = run(&TeamSetup::roomy(placement.clone()), 0, &operation);
            assert!(
                collective != Allreduce || first.iter().all(|output| *output == first[0]),
                "{signature:?}"
            );
            for (seed, chunk_bytes) in [(1, 256), (2, 1088), (3, 4160)] {
                let setup = if seed == 2 { TeamSetup::tight } else { TeamSetup::roomy }(placement.clone());
                let operation = TeamOperation { in_place: seed != 1, ..operation.clone() };
                let again = run(&with_chunks(setup, chunk_bytes), seed, &operation);
                assert!(again == first, "{signature:?} in chunks of {chunk_bytes} on {placement:?}");
            }
        }
    }
}

/// Along the ranks, a scan adds in exactly the reference's order.
#[test]
fn scan_keeps_rank_order_under_any_placement() {
    let rng = &mut Rng::with_seed(8);
    for (seed, collective) in (0..16).zip([Scan, Exscan].into_iter().cycle()) {
        let setup = TeamSetup::roomy(placement::shuffled(rng.u32(1..=6), 8, rng));
        let inputs = each_rank((0..setup.ranks()).map(|_| [(); 32].map(|()| rng.f32() - 0.5)));
        let signature = Signature { dtype: DataType::F32, ..signature(collective, Algorithm::Ring, 128) };
        SimJob::check(&setup, seed, &[TeamOperation::over(signature, inputs)]);
    }
}

#[test]
fn every_type_and_operator() {
    let rng = &mut Rng::with_seed(9);
    for (seed, (collective, algorithm)) in (0..).zip(each_algorithm(REDUCING)) {
        let setup = with_chunks(TeamSetup::roomy(placement::uneven(3, 4, rng)), 256);
        let pairs = DataType::ALL.iter().flat_map(|&dtype| Op::ALL.iter().map(move |&op| (dtype, op)));
        let operations: Vec<TeamOperation> = pairs
            .filter(|(dtype, op)| dtype.supports(*op))
            .map(|(dtype, op)| {
                operation(Signature { dtype, op, ..signature(collective, algorithm, 0) }, 7, 37, rng)
            })
            .collect();
        SimJob::check(&setup, seed, &operations);
    }
}
