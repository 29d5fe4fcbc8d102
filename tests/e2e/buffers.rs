//! Library buffers across `fork`, their reuse, and a rank with a file size limit.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use outboard::{Context, Op};

use crate::harness::{Job, agents, run, run_in_every_mode};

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
fn a_forked_child_keeps_its_copy_beside_buffers_of_its_own_context() {
    run(1, 1, |rank| {
        let (context, _team) = rank.join();
        let mut inherited = context.buffer::<u8>(100_000).unwrap();
        inherited.fill(3);
        let in_child = || {
            let context = Context::new().unwrap();
            let team = context.team_from_env().unwrap();
            let mut own = context.buffer::<u8>(100_000).unwrap();
            own.fill(5);
            assert_eq!(*team.iallreduce(own, Op::Sum).unwrap().wait().unwrap(), [5; 100_000]);
            assert_eq!(*inherited, [3; 100_000]);
        };
        assert!(child_succeeds(in_child, || {}));
        assert_eq!(*context.buffer::<u8>(100_000).unwrap(), [0; 100_000]);
    });
}

#[test]
fn a_rank_with_a_file_size_limit_has_library_buffers() {
    let agents = agents(1, &[]);
    let limited = |_| {
        let mut command = Command::new("sh");
        command.args(["-c", "ulimit -f 1 && exec \"$0\""]).arg(std::env::current_exe().unwrap());
        command.env("OUTBOARD_AGENT", &agents[0].address);
        command
    };
    let body = |rank: &crate::harness::Rank| {
        let (context, team) = rank.join();
        let mut buffer = context.buffer::<u8>(1 << 20).unwrap();
        buffer.fill(1);
        assert!(team.iallreduce(buffer, Op::Sum).unwrap().wait().unwrap().iter().all(|&sum| sum == 2));
    };
    Job::start_with(2, body, limited).finish();
}

#[test]
fn a_buffer_s_memory_is_reused_only_once_its_request_has_ended() {
    run(2, 1, |rank| {
        let (context, team) = rank.join();
        let side = team.dup().unwrap();
        let ones = || {
            let mut buffer = context.unzeroed_buffer::<u32>(100_000).unwrap();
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
