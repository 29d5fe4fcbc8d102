//! The reference against results worked out from the definitions. Its arithmetic is tested with the kernels.

use outboard_proto::{Collective, Collective::*, DataType, Op, Signature};
use outboard_reference::{Case, Mismatch, fill, fill_at, outputs_v};

#[test]
fn each_collective_on_three_ranks() {
    type Ranks<'a> = [&'a [u8]; 3];
    let check = |collective: Collective, counts: &[u64], inputs: Ranks, expected: Ranks| {
        let signature = Signature { root: 1, ..Signature::new(collective, 1) };
        assert_eq!(outputs_v(&signature, counts, &inputs.map(<[u8]>::to_vec)), expected, "{collective}");
    };
    let (one, three): (Ranks, Ranks) = ([&[1], &[2], &[4]], [&[1, 2, 3], &[10, 20, 30], &[100, 110, 120]]);
    let (uneven, at_root): (Ranks, Ranks) = ([&[1, 2], &[], &[3]], [&[], &[1, 2, 3], &[]]);
    check(Barrier, &[], [&[]; 3], [&[]; 3]);
    check(Allreduce, &[], one, [&[7]; 3]);
    check(Bcast, &[], [&[], &[9], &[]], [&[9], &[], &[9]]);
    check(Reduce, &[], one, [&[], &[7], &[]]);
    check(Scan, &[], one, [&[1], &[3], &[7]]);
    check(Exscan, &[], one, [&[], &[1], &[3]]);
    check(Allgather, &[], one, [&[1, 2, 4]; 3]);
    check(Gather, &[], one, [&[], &[1, 2, 4], &[]]);
    check(Scatter, &[], at_root, [&[1], &[2], &[3]]);
    check(ReduceScatter, &[], three, [&[111], &[132], &[153]]);
    check(Alltoall, &[], three, [&[1, 10, 100], &[2, 20, 110], &[3, 30, 120]]);
    check(Allgatherv, &[2, 0, 1], uneven, [&[1, 2, 3]; 3]);
    check(Gatherv, &[2, 0, 1], uneven, at_root);
    check(Scatterv, &[2, 0, 1], at_root, uneven);
    check(ReduceScatterv, &[2, 0, 1], three, [&[111, 132], &[], &[153]]);
    check(Alltoallv, &[0, 2, 1, 3, 0, 0, 1, 1, 1], three, [&[10, 20, 30, 100], &[1, 2, 110], &[3, 120]]);
}

#[test]
fn pieces_agree_with_the_whole_and_a_wrong_bit_is_found() {
    for &collective in Collective::ALL {
        let signature = Signature { dtype: DataType::F32, root: 2, ..Signature::new(collective, 40_000) };
        let case = Case { signature, ranks: 3, counts: (0..9).map(|n| n % 4 * 20_004).collect(), seed: 5 };
        let mut inputs: Vec<_> = (0..3).map(|rank| vec![0; case.lengths(rank).0 as usize]).collect();
        (0..).zip(&mut inputs).for_each(|(rank, input)| case.input(rank, 0, input));
        for (rank, mut output) in (0..).zip(outputs_v(&signature, &case.counts, &inputs)) {
            assert_eq!(case.lengths(rank).1, output.len() as u64);
            assert!(signature.lengths(rank, 3).is_none_or(|lengths| lengths == case.lengths(rank)));
            assert_eq!(case.verify(rank, 0, &output), Ok(()), "{collective}");
            if let Some(last) = output.len().checked_sub(1) {
                let expected = output[last];
                output[last] ^= 1;
                let wrong = Mismatch { rank, offset: last as u64, found: expected ^ 1, expected };
                assert_eq!(case.verify(rank, 12, &output[12..]), Err(wrong));
            }
        }
    }
}

#[test]
fn data_depends_on_position_rank_and_seed_but_not_on_the_piece() {
    for &dtype in DataType::ALL {
        for &op in Op::ALL.iter().filter(|&&op| dtype.supports(op)) {
            let data = |rank, seed| {
                let mut bytes = vec![0; 200 * dtype.bytes()];
                fill(dtype, op, rank, 3, seed, &mut bytes);
                bytes
            };
            let whole = data(1, 1);
            assert!(whole != data(2, 1) && whole != data(1, 2), "{dtype} {op}");
            for (start, end) in [(3, 5), (3, 150), (16, 200)] {
                let range = start * dtype.bytes()..end * dtype.bytes();
                let mut piece = vec![0; range.len()];
                fill_at(dtype, op, 1, 3, 1, range.start as u64, &mut piece);
                assert_eq!(piece, whole[range], "{dtype} {op}");
            }
        }
    }
}
