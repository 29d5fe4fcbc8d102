//! The allocator on real memory. `tests/e2e/buffers.rs` covers `fork`, and `link/shm/tests.rs` the registrations.

use std::io::ErrorKind;
use std::os::fd::AsFd;

use super::*;
use crate::link::MemoryQuota;

const MIB: usize = 1 << 20;

fn committed_bytes(allocator: &Allocator) -> usize {
    let file = allocator.lock().file.clone().unwrap();
    rustix::fs::fstat(file.fd().unwrap()).unwrap().st_blocks as usize * 512
}

fn fill(span: Span, byte: u8) {
    // SAFETY: each caller owns the block.
    unsafe { span.start().write_bytes(byte, span.len()) }
}

/// Looks at one byte of each page, and at the last byte.
fn holds(span: Span, byte: u8) -> bool {
    // SAFETY: each caller owns the block.
    (0..span.len())
        .step_by(4096)
        .chain([span.len() - 1])
        .all(|at| unsafe { span.start().add(at).read() } == byte)
}

fn filled(allocator: &Arc<Allocator>, bytes: usize) -> Block {
    let block = allocator.block(bytes, Contents::Any).unwrap();
    fill(block.span(), 1);
    block
}

#[test]
fn threads_get_aligned_blocks_that_keep_their_contents() {
    let allocator = &Allocator::default();
    std::thread::scope(|scope| {
        for seed in 0..3 {
            scope.spawn(move || {
                let (mut random, mut held) = (fastrand::Rng::with_seed(seed), Vec::<(Span, u8)>::new());
                for _ in 0..1500 {
                    let most = 2usize << random.u32(..21);
                    let (bytes, mark) = (random.usize(1..most), random.u8(1..));
                    let span = if held.len() < random.usize(..40) {
                        let (alignment, is_zeroed) = (1 << random.u32(..23), random.bool());
                        let contents = if is_zeroed { Contents::Zeros } else { Contents::Any };
                        let span = allocator.allocate(bytes, alignment, contents).unwrap();
                        assert!(span.len() >= bytes && span.start().addr().is_multiple_of(alignment));
                        assert!(!is_zeroed || holds(span, 0));
                        span
                    } else if !held.is_empty() {
                        let (span, old_mark) = held.swap_remove(random.usize(..held.len()));
                        assert!(
                            holds(span, old_mark) && allocator.block_bytes(span.start()) == Some(span.len())
                        );
                        if random.u8(..4) != 0 {
                            // SAFETY: this thread owns the block.
                            assert!(unsafe { allocator.free(span.start()) });
                            continue;
                        }
                        let kept = bytes.min(span.len());
                        // SAFETY: as above.
                        let moved = unsafe { allocator.relocate(span.start(), kept, bytes) }.unwrap();
                        assert!(holds(moved.get(0, kept).unwrap(), old_mark));
                        moved
                    } else {
                        continue;
                    };
                    fill(span, mark);
                    held.push((span, mark));
                }
            });
        }
    });
}

#[test]
fn only_the_pages_that_are_touched_are_committed_even_when_a_block_moves() {
    let allocator = Allocator::default();
    let span = allocator.allocate(1 << 30, 1, Contents::Zeros).unwrap();
    assert_eq!(committed_bytes(&allocator), 0);
    let middle = |span: Span| span.get(500 * MIB + 3, 1).unwrap();
    fill(middle(span), 7);
    // SAFETY: the test owns the block.
    let moved = unsafe { allocator.relocate(span.start(), span.len(), 1100 * MIB) }.unwrap();
    assert!(holds(middle(moved), 7) && committed_bytes(&allocator) <= 2 * MIB);
}

#[test]
fn at_most_a_gibibyte_is_kept_however_often_it_is_needed_again() {
    let kept_mib = |blocks: usize, bytes: usize| {
        let allocator = Arc::<Allocator>::default();
        for _ in 0..3 {
            drop((0..blocks).map(|_| allocator.block(bytes, Contents::Any).unwrap()).collect::<Vec<_>>());
        }
        allocator.lock().spare_bytes() / MIB
    };
    assert_eq!(kept_mib(3, 256 * MIB), 768);
    assert!((1024..=1028).contains(&kept_mib(16, 256 * MIB)));
    assert!(kept_mib(1, 4096 * MIB) <= 4);
}

#[test]
fn memory_goes_back_to_the_kernel_unless_it_has_been_needed_again() {
    let allocator = Arc::<Allocator>::default();
    let step = || drop([0; 4].map(|_| filled(&allocator, 10 * MIB)));
    step();
    assert!(committed_bytes(&allocator) <= 6 * MIB);
    step();
    assert!(committed_bytes(&allocator) >= 40 * MIB);
    let blocks = [0; 4].map(|_| allocator.block(10 * MIB, Contents::Any).unwrap());
    assert!(blocks.iter().all(|block| holds(block.span(), 1)));
}

#[test]
fn freed_neighbours_serve_a_larger_block_and_an_empty_segment_is_unmapped() {
    let allocator = Arc::<Allocator>::default();
    let first = [0; 8].map(|_| filled(&allocator, MIB / 4))[0].span().start();
    let joined = allocator.block(2 * MIB, Contents::Any).unwrap();
    assert!(joined.span().start() == first && holds(joined.span(), 1));
    drop(allocator.block(200 * MIB, Contents::Zeros).unwrap());
    drop(allocator.block(300 * MIB, Contents::Zeros).unwrap());
    assert!(allocator.lock().segments.len() <= 2);
}

#[test]
fn what_is_no_block_is_neither_freed_nor_located() {
    let allocator = Allocator::default();
    let span = allocator.allocate(MIB, 1, Contents::Any).unwrap();
    let past_the_end = Span::new(span.start().wrapping_add(1), MIB);
    assert!(allocator.locate(past_the_end).is_none() && allocator.locate(Span::new(&mut 0, 1)).is_none());
    // SAFETY: the test owns the only block.
    let freed = [4096, 0, 0].map(|offset| unsafe { allocator.free(span.start().wrapping_add(offset)) });
    assert!(freed == [false, true, false] && allocator.locate(span).is_none());
    for bytes in [1 << 46, usize::MAX / 2, usize::MAX] {
        assert_eq!(allocator.allocate(bytes, 1, Contents::Any).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn a_block_is_found_at_its_location_through_proc() {
    let allocator = Arc::<Allocator>::default();
    let block = filled(&allocator, MIB);
    let part = block.span().get(5000, 9000).unwrap();
    fill(part, 8);
    let Location { fd, file_id, offset } = allocator.locate(part).unwrap();
    let file = std::fs::File::options().read(true).write(true).open(format!("/proc/self/fd/{fd}")).unwrap();
    assert_eq!(rustix::fs::fstat(file.as_fd()).unwrap().st_ino, file_id);
    let mut windows = FileWindows::new(file.into(), MemoryQuota::SURE_SHARE).unwrap();
    let (seen, _mapping) = windows.span(offset, 9000).unwrap();
    assert!(holds(seen, 8) && seen.start() != part.start());
}
