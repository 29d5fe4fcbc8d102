//! Prints what the model projects for 60 nodes, as Markdown: `cargo run -p outboard-sim --example project`.

use outboard_engine::Limits;
use outboard_engine::schedule::algorithms;
use outboard_proto::{Algorithm, Collective, DataType, Signature, format_bytes};
use outboard_sim::{Machine, TeamSetup, placement};

const NODES: u32 = 60;
const SIZES: [u64; 4] = [8, 64 << 10, 1 << 20, 16 << 20];

/// The host's figures are assumed.
fn machines(gigabits: f64, ranks: u32) -> [(&'static str, Machine); 3] {
    let card = Machine::bluefield_3(gigabits);
    let host = Machine {
        host_link_rate: None,
        memory_rate: 200.0,
        cores: ranks,
        core_rate: 25.0,
        step_ns: 100,
        ..card
    };
    [("BlueField-2", Machine::bluefield_2(gigabits)), ("BlueField-3", card), ("Host", host)]
}

fn setup(ranks: u32) -> TeamSetup {
    let limits = Limits::within(256 << 20, 128 << 10).expect("the default pool holds a team");
    TeamSetup { limits, ..TeamSetup::roomy(placement::blocked(NODES, ranks)) }
}

fn microseconds(
    machine: &Machine,
    ranks: u32,
    collective: Collective,
    algorithm: Algorithm,
    bytes: u64,
) -> f64 {
    let signature = Signature { algorithm, dtype: DataType::F32, ..Signature::new(collective, bytes) };
    machine.time(&setup(ranks), signature) as f64 / 1000.0
}

fn heading(columns: &[String]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

fn main() {
    println!("A MODEL of {NODES} nodes, not a measurement. Times are in microseconds.");
    let dpus = [0, 1].into_iter().flat_map(|dpu| [100.0, 200.0].map(|rate| (rate, machines(rate, 1)[dpu])));
    let dpus: Vec<_> = dpus.collect();

    for collective in [Collective::Allreduce, Collective::Bcast] {
        let names = dpus.iter().map(|(rate, (name, _))| format!("{name}, {rate} Gb/s"));
        let sizes = SIZES.map(format_bytes).join(" / ");
        heading(
            &[format!("{collective} of {sizes}, one rank a node")]
                .into_iter()
                .chain(names)
                .collect::<Vec<_>>(),
        );
        for &algorithm in [Algorithm::Auto].iter().chain(algorithms(collective)) {
            let cell = |(_, (_, machine)): &(f64, (&str, Machine))| {
                SIZES
                    .map(|bytes| format!("{:.0}", microseconds(machine, 1, collective, algorithm, bytes)))
                    .join(" / ")
            };
            println!("| `{algorithm}` | {} |", dpus.iter().map(cell).collect::<Vec<_>>().join(" | "));
        }
    }

    let columns =
        ["allreduce of 16 MiB, ranks a node", "Gb/s", "Combine", "BlueField-2", "BlueField-3", "Host"];
    heading(&columns.into_iter().chain(["The ranks' share"]).map(String::from).collect::<Vec<_>>());
    let allreduce = Signature { dtype: DataType::F32, ..Signature::new(Collective::Allreduce, 16 << 20) };
    for (ranks, rate) in [1, 2, 8, 32].into_iter().flat_map(|ranks| [(ranks, 100.0), (ranks, 200.0)]) {
        let (machines, setup) = (machines(rate, ranks).map(|(_, machine)| machine), setup(ranks));
        let print = |combine: &str, times: [u64; 3], share: u64| {
            let times = times.map(|time| ((time + share + 500) / 1000).to_string()).join(" | ");
            println!("| {ranks} | {rate} | `{combine}` | {times} | {} |", (share + 500) / 1000);
        };
        print("agent", machines.map(|machine| machine.time(&setup, allreduce)), 0);
        if ranks > 1 {
            let times = machines.map(|machine| machine.time_after_node_stage(&setup, allreduce));
            print("host", times, machines[2].node_stage_time(allreduce.bytes));
        }
    }
    print_direct_path();
}

/// Compares each card's two paths with the host. A rank's longest buffer is 16 MiB.
fn print_direct_path() {
    use {Algorithm::*, Collective::*};
    let cards = ["BlueField-2, staged", "BlueField-2, direct", "BlueField-3, staged", "BlueField-3, direct"];
    let columns = ["16 MiB at 200 Gb/s, one rank a node"].into_iter().chain(cards).chain(["Host"]);
    heading(&columns.map(String::from).collect::<Vec<_>>());
    let [second, third, host] = machines(200.0, 1).map(|(_, machine)| machine);
    for (collective, algorithm) in
        [(Alltoall, Auto), (Allgather, Auto), (Bcast, Auto), (Allreduce, Auto), (Allreduce, DoubleTree)]
    {
        let blocks = if matches!(collective, Alltoall | Allgather) { NODES } else { 1 };
        let time = |machine: &Machine, algorithm, direct| {
            let signature = Signature::new(collective, (16 << 20) / u64::from(blocks));
            let signature = Signature {
                algorithm,
                dtype: if collective.reduces() { DataType::F32 } else { DataType::U8 },
                ..signature
            };
            machine.time(&TeamSetup { direct: Some(direct), ..setup(1) }, signature) as f64 / 1000.0
        };
        let on_host = time(&host, Auto, false);
        let cells =
            [(&second, false), (&second, true), (&third, false), (&third, true)].map(|(card, direct)| {
                let time = time(card, algorithm, direct);
                format!("{time:.0} ({:.2})", time / on_host)
            });
        println!("| {collective}, `{algorithm}` on the card | {} | {on_host:.0} |", cells.join(" | "));
    }
}
