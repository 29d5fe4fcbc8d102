//! Prints the model's error against the TCP runs of `cargo xtask peers`, as Markdown:
//! `cargo run -p outboard-sim --example validate < target/peers.jsonl`.

use std::error::Error;
use std::io;

use outboard_engine::Limits;
use outboard_proto::{Collective, DataType, Signature, format_bytes};
use outboard_sim::{Machine, TeamSetup, placement};
use serde_json::Value;

const LARGE: u64 = 16 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let rows: Vec<Value> =
        serde_json::Deserializer::from_reader(io::stdin()).into_iter().collect::<Result<_, _>>()?;
    let measured_ns = |who: &str, setting: &str, collective: Collective, bytes: u64| {
        let is_it = |row: &&Value| {
            row["who"] == who
                && row["setting"] == setting
                && row["collective"] == collective.to_string()
                && row["bytes"] == bytes
        };
        let mut times: Vec<f64> =
            rows.iter().filter(is_it).filter_map(|row| row["time_us"].as_f64()).collect();
        times.sort_by(f64::total_cmp);
        times
            .get(times.len() / 2)
            .map(|us| us * 1000.0)
            .ok_or("the headline part of `cargo xtask peers` is missing")
    };
    // Loopback has no published rates, so they come from three other measurements.
    let core_rate = 4.0 * LARGE as f64 / measured_ns("limit", "shm", Collective::Allreduce, LARGE)?;
    let machine = Machine {
        link_rate: LARGE as f64 / measured_ns("outboard", "tcp", Collective::Bcast, LARGE)?,
        latency_ns: measured_ns("outboard", "tcp", Collective::Bcast, 8)? as u64,
        host_link_rate: None,
        memory_rate: core_rate,
        cores: 1,
        core_rate,
        step_ns: 100,
    };
    let limits = Limits::within(256 << 20, 128 << 10).expect("the default pool holds a team");
    let setup = TeamSetup { limits, ..TeamSetup::roomy(placement::blocked(2, 1)) };
    println!("| Two agents over TCP | Measured, µs | Model, µs | Error |\n|---|---|---|---|");
    let allreduces = [8, 1 << 20, LARGE].map(|bytes| (Collective::Allreduce, bytes));
    for (collective, bytes) in allreduces.into_iter().chain([(Collective::Bcast, 1 << 20)]) {
        let measured = measured_ns("outboard", "tcp", collective, bytes)? / 1000.0;
        let signature = Signature { dtype: DataType::F32, ..Signature::new(collective, bytes) };
        let model = machine.time(&setup, signature) as f64 / 1000.0;
        let error = 100.0 * (model / measured - 1.0);
        println!("| {collective} {} | {measured:.0} | {model:.0} | {error:+.0}% |", format_bytes(bytes));
    }
    Ok(())
}
