//! The part `memory`: `malloc` memory through the MPI layer, beside the peers on the same memory.

use super::programs::{Peer, Programs};
use super::table::{Point, Rows, Target};
use super::{OURS, Plan};

const PEERS: &str = "memory, peers";
const DEFAULT: &str = "memory, default";
const OVERLAPPED: &str = "memory, overlapped";
const UNCACHED: &str = "memory, uncached";

pub fn plan(plan: &mut Plan, programs: &Programs) {
    let words = "allreduce --sizes 16M --buffers malloc";
    for (peer, call) in [Peer::OpenMpi, Peer::Ucc, Peer::Mpich]
        .into_iter()
        .flat_map(|peer| [(peer, "blocking"), (peer, "nonblocking")])
    {
        let command = programs.peer(peer, false, &format!("{words} --call {call}"));
        plan.add(&format!("{}, {call}", peer.name()), PEERS, command);
    }
    let posted = format!("{words} --call nonblocking");
    plan.add(OURS, DEFAULT, programs.layer("", &format!("{posted} --time-only")));
    plan.add(OURS, OVERLAPPED, programs.layer("", &posted));
    plan.add(
        OURS,
        UNCACHED,
        programs.layer_with(("OUTBOARD_MEMORY_CACHE", "0"), &format!("{posted} --time-only")),
    );
}

/// Prints more lines of the table of contests.
pub fn print(rows: &Rows<'_>) {
    let line = |case: &str, setting, field, target| {
        let case = format!("`malloc` memory, allreduce 16 MiB, {case}");
        rows.contest(&case, [PEERS, setting], Point("allreduce", 16 << 20), field, target);
    };
    line("default", DEFAULT, "time_us", Target::Times(0.7));
    line("cache off", UNCACHED, "time_us", Target::Times(0.7));
    line("host CPU when overlapped", OVERLAPPED, "host_cpu_us", Target::Microseconds(50.0));
}
