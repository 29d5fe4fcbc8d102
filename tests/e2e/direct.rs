//! The scenarios of the direct path, which run both on the stand-in for libibverbs and in the lab.

use std::time::Duration;

use outboard::{Algorithm, Call, Collective, Op, Team};
use outboard_proto::{PayloadCounts, Signature};
use rustix::process::Signal;

use crate::harness::{Agent, Job, Memory, Operation, Rank, eventually};
use crate::offload::floats;

/// Every chunk of a block of this length is a bulk transfer.
const BLOCK_BYTES: u64 = 96 << 10;
const GUARD: u8 = 0x5a;

/// Repeats `collective` until its counts satisfy `is_wanted` on every rank. Keys and queue pairs are made in the
/// background, so the first runs may be staged.
pub fn repeat_until(team: &Team, mut collective: impl FnMut(), is_wanted: impl Fn(PayloadCounts) -> bool) {
    let read = || {
        team.barrier().unwrap();
        let counts = team.payload_counts().unwrap().unwrap();
        team.barrier().map(|()| counts).unwrap()
    };
    eventually("the data takes the expected path", || {
        let before = read();
        collective();
        let PayloadCounts { staged_bytes, direct_bytes } = read();
        let (staged_bytes, direct_bytes) =
            (staged_bytes - before.staged_bytes, direct_bytes - before.direct_bytes);
        let mut all_agree = [u8::from(is_wanted(PayloadCounts { staged_bytes, direct_bytes }))];
        team.allreduce(&mut all_agree, Op::Min).unwrap();
        all_agree == [1]
    });
}

pub fn is_all_direct(counts: PayloadCounts) -> bool {
    counts.staged_bytes == 0 && counts.direct_bytes != 0
}

/// A rank that checks every collective that has data. Its letter in `PATHS` says what its agent must do: `d` to move
/// data without the pool, `s` to stage all of it, or `?` for either.
pub fn checks_every_collective(rank: &Rank) {
    use Collective::*;
    let (context, team) = rank.join();
    let path = rank.setting::<String>("PATHS").as_bytes()[rank.rank];
    // The alltoall opens the routes to all peers.
    let with_data =
        Collective::ALL.iter().filter(|collective| !matches!(collective, Barrier | FanIn | FanOut));
    for (seed, &collective) in (1..).zip([Alltoall].iter().chain(with_data)) {
        // In a ring, every node has chunks to which it adds nothing.
        let algorithm = if collective == Allreduce { Algorithm::Ring } else { Algorithm::Auto };
        let signature = Signature { algorithm, ..floats(collective, BLOCK_BYTES) };
        let mut operation = Operation::new(&context, &team, signature, Memory::Library, seed);
        let mut check = || {
            operation.poison();
            operation.check(&team);
        };
        check();
        repeat_until(&team, check, |counts| match (path, collective) {
            (b's', _) => {
                assert_eq!(counts.direct_bytes, 0);
                true
            }
            (b'd', Bcast | Allgather | Alltoall | Gather | Scatter) => is_all_direct(counts),
            (b'd', Allreduce) => counts.direct_bytes != 0,
            _ => true,
        });
    }
    team.close().unwrap();
}

/// What keeps a peer's put from arriving in time.
#[derive(Clone, Copy)]
pub enum Obstacle<'a> {
    StoppedPeer,
    /// The function cuts the fabric, or with `false` mends it.
    CutLink(&'a dyn Fn(bool)),
}

/// The two ranks of [`check_guard_pattern`]. Rank 0 receives a broadcast, which it gives up as `ENDING` says: by an
/// `abort`, by its `timeout`, or when its agent has had enough `silence`.
pub fn guards_its_buffer(rank: &Rank) {
    let ((context, team), ending) = (rank.join(), rank.setting::<String>("ENDING"));
    let other_team = team.dup().unwrap();
    let mut buffer = Some(context.buffer::<u8>(BLOCK_BYTES as usize).unwrap());
    buffer.as_mut().unwrap().fill(rank.rank as u8);
    repeat_until(
        &team,
        || buffer = team.ibcast(buffer.take().unwrap(), 1).unwrap().wait().ok(),
        is_all_direct,
    );
    let mut other =
        Operation::new(&context, &other_team, floats(Collective::Alltoall, BLOCK_BYTES), Memory::Library, 1);
    repeat_until(&other_team, || other.check(&other_team), is_all_direct);

    let post = |buffer: Option<_>| {
        let call = Call::new(Collective::Bcast).root(1);
        let has_timeout = ending == "timeout" && rank.rank == 0;
        team.post(if has_timeout { call.timeout(Duration::from_secs(1)) } else { call }, buffer.unwrap())
    };
    let request = if rank.rank == 0 {
        let direct_bytes = || team.payload_counts().unwrap().unwrap().direct_bytes;
        let (before, request) = (direct_bytes(), post(buffer));
        eventually("the buffer is cleared for a put", || direct_bytes() > before);
        // The barrier follows the clear-to-send on the shared connection.
        other_team.barrier().unwrap();
        rank.pause();
        if ending == "abort" {
            team.abort();
        }
        request
    } else {
        other_team.barrier().unwrap();
        rank.pause();
        let request = post(buffer);
        rank.report("posted");
        request
    };
    let mut result = Some(request.and_then(outboard::Request::wait));
    let failure = result.as_ref().unwrap().as_ref().err().map(|failed| failed.error().to_string());
    eventually("the buffer is handed back", || {
        result = result.take().map(|result| result.or_else(outboard::Failed::into_buffers));
        matches!(result, Some(Ok(_)))
    });
    let mut buffer = result.unwrap().unwrap();
    buffer.fill(GUARD);
    rank.report(failure.unwrap_or_default());
    rank.read_line();
    if ending != "silence" {
        other.poison();
        repeat_until(&other_team, || other.check(&other_team), is_all_direct);
    }
    assert!(buffer.iter().all(|&byte| byte == GUARD), "the buffer was written after it had been handed back");
}

/// Lets rank 1 of `job`, which runs [`guards_its_buffer`], post only once rank 0 has told agent 1 where to put. The put
/// cannot arrive until rank 0 has its buffer back, and then gets its chance. Returns rank 0's error.
pub fn check_guard_pattern(agents: &[Agent], job: Job, obstacle: Obstacle<'_>) -> String {
    let obstruct = |is_on: bool| match obstacle {
        Obstacle::StoppedPeer if is_on => agents[1].stop(),
        Obstacle::StoppedPeer => agents[1].signal(Signal::CONT),
        Obstacle::CutLink(cut) => cut(is_on),
    };
    job.arrive();
    obstruct(true);
    job.ranks[1].write_line("go");
    assert_eq!(job.ranks[1].read_line(), "posted");
    job.ranks[0].write_line("go");
    let error = job.ranks[0].read_line();
    obstruct(false);
    // Once rank 1 has its buffer too, its agent's put has arrived or never will.
    job.ranks[1].read_line();
    job.proceed();
    job.finish();
    agents.iter().for_each(Agent::empties);
    error
}
