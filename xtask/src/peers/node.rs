//! The part `node`: the node stage under the MPI layer's defaults, and with many ranks. Its two-rank cases are set
//! beside the peers' runs of the parts `headline` and `others`.

use anyhow::Result;

use super::programs::{Peer, Programs};
use super::table::{Point, Rows, Target};
use super::{OF_BLOCKS, OF_VECTORS, OURS, Plan};

const BLOCKING: &str = "node, blocking";
const WITH_HEAP: &str = "node, blocking with the heap";
const WAITED: &str = "node, waited for at once";
const DUP: &str = "dup";
const COSTS: &str = "node, costs";
const MIB: u64 = 1 << 20;
const CROWDS: [u32; 4] = [2, 8, 32, 64];

pub fn plan(plan: &mut Plan, programs: &Programs) -> Result<()> {
    for cases in ["allreduce --sizes 16M", "alltoall --sizes 32M"] {
        let words = format!("{cases} --time-only --call blocking");
        plan.add(OURS, BLOCKING, programs.layer("", &words));
        plan.add(OURS, WITH_HEAP, programs.layer_with(("OUTBOARD_MPI_HEAP", "1"), &words));
    }
    for cases in
        [format!("allreduce,bcast,{OF_VECTORS} --sizes 1M,16M"), format!("{OF_BLOCKS} --sizes 2M,32M")]
    {
        plan.add(OURS, WAITED, programs.layer("", &format!("{cases} --time-only --call nonblocking")));
    }
    for ranks in CROWDS {
        let (setting, words) = (format!("{ranks} ranks"), "allreduce --sizes 2M --time-only --iters 9");
        for peer in [Peer::OpenMpi, Peer::Ucc] {
            plan.add(peer.name(), &setting, programs.crowd(peer, ranks, &format!("{words} --call blocking")));
        }
        let mut ours =
            programs.bench(&format!("{words} --agents 1 -n {ranks} --buffers plain --combine auto"));
        ours.env("OUTBOARD_MEMORY_CACHE", "1");
        plan.add(OURS, &setting, ours);
    }
    for combine in ["agent", "host"] {
        plan.add(
            OURS,
            COSTS,
            programs.bench(&format!("-n 8 --agents 2 --sizes 4M --iters 9 --combine {combine}")),
        );
    }
    let dup = programs.compile("tests/mpi/dup.c")?;
    plan.add("Open MPI", DUP, programs.plain(&dup, ""));
    plan.add(OURS, DUP, programs.under_layer("", &dup, ""));
    Ok(())
}

/// Prints more lines of the table of contests.
pub fn print(rows: &Rows<'_>) {
    let line = |case: String, settings, point, times| {
        rows.contest(&case, settings, point, "time_us", Target::Times(times))
    };
    for (collective, blocks) in [("allreduce", 1), ("alltoall", 2)] {
        let point = Point(collective, 16 * blocks * MIB);
        line(format!("Blocking {collective} 16 MiB"), ["shm", BLOCKING], point, 1.4);
        line(format!("Blocking {collective} 16 MiB, with the heap"), ["shm", WITH_HEAP], point, 2.0);
    }
    for (collectives, blocks) in [("allreduce,bcast", 1), (OF_VECTORS, 1), (OF_BLOCKS, 2)] {
        for (collective, each) in collectives.split(',').flat_map(|name| [(name, 1), (name, 16)]) {
            let point = Point(collective, each * blocks * MIB);
            line(format!("Waited for at once, {collective} {each} MiB"), ["shm", WAITED], point, 1.0);
        }
    }
    for ranks in CROWDS {
        let (case, setting) = (format!("{ranks} ranks, allreduce 2 MiB"), format!("{ranks} ranks"));
        rows.contest(
            &case,
            [&setting; 2].map(String::as_str),
            Point("allreduce", 2 * MIB),
            "time_us",
            Target::Times(1.0),
        );
    }
    line("A kept `MPI_Comm_dup`".into(), [DUP; 2], Point(DUP, 0), 1.0 / 3.0);
}

/// Prints what each way to combine costs.
pub fn print_costs(rows: &Rows<'_>) {
    let fields = ["time_us", "post_us", "host_cpu_us", "step_us", "link_bytes"];
    rows.series("Allreduce of 4 MiB, eight ranks on two agents:", COSTS, "combine", &fields);
}
