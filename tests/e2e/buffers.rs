//! Library buffers across `fork`, and those that are recycled.

use std::panic::{AssertUnwindSafe, catch_unwind};

use outboard::Op;

use crate::harness::{run, run_in_every_mode};

/// Forks a child that runs `body` once the parent has run `meanwhile`, and says whether `body` returned.
fn child_succeeds(body: impl FnOnce(), meanwhile: impl FnOnce()) -> bool {
    let (mut reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the child runs only `body`, and exits without running the parent's destructors.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop(writer);
            std::io::copy(&mut reader, &mut std::io::sink()).unwrap();
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        meanwhile();
        drop(writer);
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert!(libc::WIFEXITED(status), "the child crashed");
        libc::WEXITSTATUS(status) == 0
    }
}

#[test]
fn a_forked_child_gets_a_snapshot_that_neither_side_s_writes_cross() {
    run_in_every_mode(1, 1, |rank| {
        let (context, team) = rank.join();
        let mut buffer = context.buffer::<u32>(700_001).unwrap();
        buffer.copy_on_fork();
        let (start, len) = (buffer.as_raw_ptr(), buffer.len());
        // SAFETY: each process uses its own copy, and one slice of it at a time.
        let elements = || unsafe { std::slice::from_raw_parts_mut(start, len) };
        // The second fork reuses the first one's copy, and the third must see zeros in it again.
        for round in [1, 2, 0] {
            buffer.fill(round);
            let in_child = || {
                assert!(buffer.iter().all(|&element| element == round));
                elements().fill(77);
                assert!(child_succeeds(|| assert_eq!(elements()[len - 1], 77), || {}));
            };
            assert!(child_succeeds(in_child, || elements().fill(9)));
            buffer = team.iallreduce(buffer, Op::Sum).unwrap().wait().unwrap();
            assert!(buffer.iter().all(|&element| element == 9));
        }
    });
}

#[test]
fn a_forked_child_panics_on_a_buffer_that_it_does_not_have() {
    run(1, 1, |rank| {
        let (context, _team) = rank.join();
        let (library, registered) =
            (context.buffer::<u8>(8).unwrap(), context.register(vec![3u8; 8]).unwrap());
        assert!(!child_succeeds(|| assert_eq!(library[0], 0), || {}));
        assert!(child_succeeds(|| assert_eq!(registered[0], 3), || {}));
    });
}

#[test]
fn a_recycled_buffer_is_reused_only_once_its_request_has_ended() {
    run(2, 1, |rank| {
        let (context, team) = rank.join();
        let side = team.dup().unwrap();
        let ones = || {
            let mut buffer = context.recycled_buffer::<u32>(100_000).unwrap();
            buffer.fill(1);
            buffer
        };
        let first = ones().as_raw_ptr();
        let buffer = ones();
        assert_eq!(buffer.as_raw_ptr(), first);
        if rank.rank == 0 {
            drop(team.iallreduce(buffer, Op::Sum).unwrap());
            assert_ne!(ones().as_raw_ptr(), first);
            side.barrier().unwrap();
        } else {
            side.barrier().unwrap();
            assert_eq!(*team.iallreduce(buffer, Op::Sum).unwrap().wait().unwrap(), [2; 100_000]);
        }
        team.close().unwrap();
    });
}
