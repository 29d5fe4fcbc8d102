//! The part `heap`: `malloc` memory with the MPI layer's heap beside the peers, and `MPI_Alloc_mem` beside `malloc`.

use anyhow::Result;

use super::programs::{Peer, Programs};
use super::table::{Point, Rows, Target};
use super::{OURS, Plan};

const HEAP: &str = "heap";
const ALLOCATE: &str = "allocate";
const MIB: u64 = 1 << 20;

pub fn plan(plan: &mut Plan, programs: &Programs) -> Result<()> {
    for cases in ["allreduce,bcast --sizes 1M,16M", "allgather,alltoall --sizes 2M,32M"] {
        let words = |call| format!("{cases} --buffers malloc --time-only --call {call}");
        for peer in [Peer::OpenMpi, Peer::Ucc, Peer::Mpich] {
            for call in ["blocking", "nonblocking"] {
                plan.add(&format!("{}, {call}", peer.name()), HEAP, programs.peer(peer, false, &words(call)));
            }
        }
        let mut command = programs.layer("", &words("nonblocking"));
        command.env("OUTBOARD_MPI_HEAP", "1");
        plan.add(OURS, HEAP, command);
    }
    let allocate = programs.compile("tests/mpi/allocate.c")?;
    plan.add("`malloc`", ALLOCATE, programs.plain(&allocate, "malloc"));
    plan.add(OURS, ALLOCATE, programs.under_layer("", &allocate, "alloc-mem"));
    Ok(())
}

/// Prints more lines of the table of contests.
pub fn print(rows: &Rows<'_>) {
    // The size of an allgather or an alltoall is that of a block for each of the two ranks.
    for (collective, blocks, times) in
        [("allreduce", 1, 2.0), ("bcast", 1, 1.0), ("allgather", 2, 1.0), ("alltoall", 2, 1.0)]
    {
        for each in [1, 16] {
            let case = format!("`malloc` memory with the heap, {collective} {each} MiB");
            rows.contest(
                &case,
                [HEAP; 2],
                Point(collective, each * blocks * MIB),
                "time_us",
                Target::Times(times),
            );
        }
    }
    for kib in [8, 64, 512, 4096] {
        let case = format!("`MPI_Alloc_mem`, fill and free, {kib} KiB");
        rows.contest(&case, [ALLOCATE; 2], Point(ALLOCATE, kib << 10), "time_us", Target::Times(0.5));
    }
}
