//! The tables of `v` collectives: far offsets, lengths that differ between ranks, and garbage.

use fastrand::Rng;
use outboard_engine::Side;
use outboard_proto::Collective::{self, *};
use outboard_proto::{DataType, Extent, Fault, Field, Misuse, Signature};
use outboard_sim::{RankPart, SimJob, TeamOperation, TeamSetup, placement};
use zerocopy::{FromBytes, IntoBytes};

use crate::common::{each_algorithm, operation, signature};

const VECTOR: &[Collective] = &[Allgatherv, ReduceScatterv, Alltoallv, Gatherv, Scatterv];
const RANKS: u32 = 6;

fn setup(seed: u64) -> TeamSetup {
    let placement = placement::interleaved([1, 4, 6][seed as usize % 3], RANKS);
    if seed.is_multiple_of(2) { TeamSetup::tight(placement) } else { TeamSetup::roomy(placement) }
}

/// An operation with `bytes` in every block.
fn even(signature: Signature, bytes: u64) -> TeamOperation {
    let blocks = if signature.collective == Alltoallv { RANKS * RANKS } else { RANKS };
    TeamOperation::new(signature, vec![bytes; blocks as usize], RANKS, 1)
}

fn edit_entry(part: &mut RankPart, entry: usize, edit: impl FnOnce(&mut Extent)) {
    let at = part.call.windows[Side::Table as usize].at + entry * size_of::<Extent>();
    let bytes = &mut part.call.memory[at..][..size_of::<Extent>()];
    let mut extent = Extent::read_from_bytes(bytes).expect("it is one entry");
    edit(&mut extent);
    bytes.copy_from_slice(extent.as_bytes());
}

/// Runs `operation` with some parts changed. Nothing may hang or leak. Returns the fault that ends the team, and
/// whether each rank that succeeded has the output of the unchanged operation.
fn run_changed(
    seed: u64,
    operation: &TeamOperation,
    change: impl FnOnce(&mut SimJob, &mut [RankPart]),
) -> (Option<Fault>, Vec<bool>) {
    let setup = setup(seed);
    let mut world = setup.world(seed);
    let mut job = SimJob::new(&mut world, &setup, seed);
    let mut parts = job.parts(operation);
    change(&mut job, &mut parts);
    let posted = job.post_parts(&mut world, parts);
    world.run();
    let (faults, outputs) = (posted.faults(&world), posted.outputs(&world));
    let fault = job.close(&mut world);
    world.assert_nothing_left();
    let verdicts = faults.iter().zip(outputs).zip(operation.outputs());
    (fault, verdicts.map(|((fault, found), expected)| fault.is_some() || found == expected).collect())
}

#[test]
fn offsets_past_4_gib() {
    for (seed, (collective, algorithm)) in (0..).zip(each_algorithm(VECTOR)) {
        let operation =
            operation(signature(collective, algorithm, 0), RANKS, 20_000, &mut Rng::with_seed(seed));
        let far = [(1 << 32) - 30_000, 5 << 32]
            .map(|displacement| TeamOperation { displacement, ..operation.clone() });
        (0..3).for_each(|variant| drop(SimJob::check(&setup(3 * seed + variant), seed, &far)));
    }
}

#[test]
fn one_rank_or_all_with_nothing() {
    for (seed, (collective, algorithm)) in (0..).zip(each_algorithm(VECTOR)) {
        let signature = signature(collective, algorithm, 0);
        let without = |rank: u32| {
            let mut counts = even(signature, 100).counts;
            for (block, count) in (0..).zip(&mut counts) {
                *count *=
                    u64::from(block % RANKS != rank && (collective != Alltoallv || block / RANKS != rank));
            }
            TeamOperation::new(signature, counts, RANKS, seed)
        };
        let operations: Vec<_> =
            (0..RANKS).map(without).chain([even(signature, 0), even(signature, 3)]).collect();
        (0..3).for_each(|variant| drop(SimJob::check(&setup(3 * seed + variant), seed, &operations)));
    }
}

#[test]
fn lengths_that_two_ranks_give_differently_name_both() {
    let lengths = [(0, 1), (1, 0), (8, 9), (4096, 4097), (4097, 4096), (30_000, 20_000), (20_000, 30_000)];
    let mut seed = 0;
    for (collective, algorithm) in each_algorithm(&[Alltoallv, Gatherv, Scatterv]) {
        for ((sent, awaited), other) in
            lengths.into_iter().flat_map(|pair| [0, 2, 3, 5].map(|other| (pair, other)))
        {
            // The root shares its agent with rank 5 in one placement, and is furthest from rank 0 in another.
            let signature =
                Signature { root: u32::from(collective != Alltoallv), ..signature(collective, algorithm, 0) };
            let (ranks, block) = match collective {
                Gatherv => ([other, 1], other),
                Scatterv => ([1, other], other),
                _ => ([1, other], RANKS + other),
            };
            let [senders, receivers] = [sent, awaited].map(|bytes| {
                let mut counts = even(signature, 50).counts;
                counts[block as usize] = bytes;
                TeamOperation::new(signature, counts, RANKS, 1)
            });
            seed += 1;
            let (fault, right) = run_changed(seed, &senders, |job, parts| {
                parts[ranks[1] as usize] = job.parts(&receivers).swap_remove(ranks[1] as usize);
            });
            let expected =
                Fault::Mismatch { operation: 0, field: Field::Bytes, ranks, values: [sent, awaited] };
            assert_eq!(fault, Some(expected), "{collective} {algorithm}, seed {seed}");
            assert!(right.iter().all(|&right| right), "{collective} {algorithm}, seed {seed}");
        }
    }
}

#[test]
fn counts_that_differ_with_the_same_total_name_two_ranks() {
    for (seed, (collective, algorithm)) in (0..).zip(each_algorithm(&[Allgatherv, ReduceScatterv])) {
        let signature = signature(collective, algorithm, 0);
        let odd = TeamOperation::new(signature, vec![10, 9, 11, 10, 10, 10], RANKS, 1);
        let (fault, right) =
            run_changed(seed, &even(signature, 10), |job, parts| parts[4] = job.parts(&odd).swap_remove(4));
        let is_named =
            matches!(fault, Some(Fault::Mismatch { field: Field::Counts, ranks, .. }) if ranks.contains(&4));
        assert!(is_named && right.iter().all(|&right| right), "{collective} {algorithm}: {fault:?}");
    }
}

#[test]
fn a_bad_table_names_its_rank_and_the_cause() {
    let mut seed = 0;
    let mut misuse = |operation: &TeamOperation, entry: usize, edit: fn(&mut Extent)| {
        seed += 1;
        match run_changed(seed, operation, |_, parts| edit_entry(&mut parts[0], entry, edit)).0 {
            Some(Fault::Misuse { rank: 0, misuse }) => misuse,
            other => panic!("{:?}: {other:?}", operation.signature),
        }
    };
    for (collective, algorithm) in each_algorithm(VECTOR) {
        let operation = even(signature(collective, algorithm, 0), 16);
        for offset in [|e: &mut Extent| e.offset = 1000, |e: &mut Extent| e.offset = u64::MAX - 3] {
            assert!(matches!(misuse(&operation, 3, offset), Misuse::Block { .. }));
        }
        assert!(matches!(misuse(&operation, 0, |extent| extent.bytes = u64::MAX), Misuse::Block { .. }));
        if matches!(collective, Allgatherv | ReduceScatterv) {
            assert_eq!(misuse(&operation, 5, |extent| extent.bytes -= 1), Misuse::Malformed);
        }
        if collective == ReduceScatterv {
            assert_eq!(misuse(&operation, 2, |extent| extent.offset -= 1), Misuse::Malformed);
            let mut split = TeamOperation::new(operation.signature, vec![8, 7, 9, 8, 8, 8], RANKS, 1);
            split.signature.dtype = DataType::U16;
            let setup = setup(0);
            let mut world = setup.world(0);
            let mut job = SimJob::new(&mut world, &setup, 0);
            job.post(&mut world, &split);
            let fault = job.close(&mut world);
            assert!(matches!(
                fault,
                Some(Fault::Misuse { misuse: Misuse::PartialElement { bytes: 7, .. }, .. })
            ));
        }
    }
}

/// Whatever one entry says, every request ends and nothing outside the buffers is touched.
#[test]
fn garbage_in_a_table_never_hangs_or_panics() {
    for (collective, algorithm) in each_algorithm(VECTOR) {
        let operation = even(signature(collective, algorithm, 0), 5000);
        let failures = (0..60).filter(|&seed| {
            let rng = &mut Rng::with_seed(seed);
            let rank = if collective.is_rooted() { 0 } else { rng.usize(..RANKS as usize) };
            let entry = rng.usize(..operation.signature.table_entries(rank as u32, RANKS) as usize);
            let wild =
                [rng.u64(..), rng.u64(..5000), u64::MAX - rng.u64(..9), 1 << rng.u32(..64)][rng.usize(..4)];
            let edit = |extent: &mut Extent| {
                *if seed % 5 < 2 { &mut extent.offset } else { &mut extent.bytes } = wild
            };
            run_changed(seed, &operation, |_, parts| edit_entry(&mut parts[rank], entry, edit)).0.is_some()
        });
        assert!(failures.count() >= 36, "{collective} {algorithm}");
    }
}
