//! Runs 8 B allreduces on drivers that share one thread, for callgrind to count the instructions inside `serve`.
//!
//! `instructions on|off RANKS AGENTS ITERATIONS` turns telemetry on or off. The checks `telemetry-cost` and
//! `check-cost` of `cargo xtask full` run it.
#![allow(unsafe_code)]

#[path = "../../tests/drivers.rs"]
mod drivers;

use std::error::Error;
use std::sync::atomic::{AtomicI64, Ordering};

use outboard_driver::{Config, Driver};
use outboard_proto::{
    Collective, CompletionStatus, DataType, Descriptor, Head, INLINE_BYTES, Opcode, Signature,
};
use outboard_transport::link::LinkConfig;

/// Takes the C library's place, and moves by a microsecond each time that it is read. On the real clock, valgrind's
/// slowness would multiply the work that timers do for each operation.
#[unsafe(no_mangle)]
extern "C" fn clock_gettime(_clock: i32, time: &mut [i64; 2]) -> i32 {
    static MICROSECONDS: AtomicI64 = AtomicI64::new(0);
    let now = MICROSECONDS.fetch_add(1, Ordering::Relaxed);
    *time = [now / 1_000_000, now % 1_000_000 * 1000];
    0
}

#[inline(never)]
fn serve(driver: &mut Driver) -> bool {
    driver.progress()
}

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [telemetry, ranks, agents, iterations] = args.as_slice() else {
        return Err("give on|off RANKS AGENTS ITERATIONS".into());
    };
    let (ranks, agents, iterations): (u32, u32, u32) = (ranks.parse()?, agents.parse()?, iterations.parse()?);
    let mut config = Config::default();
    config.telemetry = telemetry == "on";
    let mut drivers = (0..agents).map(|_| Driver::new(&config)).collect::<Result<Vec<_>, _>>()?;
    let spec = drivers::spec(&drivers, (0..ranks).map(|rank| rank % agents).collect());
    let mut hosts = Vec::new();
    for rank in 0..ranks {
        hosts.push(drivers::join(
            &mut drivers[(rank % agents) as usize],
            &LinkConfig::ShmSharedOnly,
            &spec,
            rank,
        )?);
    }

    let signature = Signature { dtype: DataType::F64, ..Signature::new(Collective::Allreduce, 8) }.to_wire();
    for generation in 1..=iterations {
        for &(ref host, team) in &hosts {
            let opcode = Opcode::Inline as u8;
            let head = Head { opcode, team, generation, signature, timeout_ms: 600_000, ..Head::default() };
            host.post(&Descriptor::new(head, &f64::from(generation).to_le_bytes()))?;
        }
        let sum = (f64::from(generation) * f64::from(ranks)).to_le_bytes();
        for (host, _) in &hosts {
            while !host.is_complete(0, generation) {
                drivers.iter_mut().for_each(|driver| _ = serve(driver));
            }
            assert_eq!(
                host.completion(0, generation, &mut [0; INLINE_BYTES]),
                Some((CompletionStatus::Done, &sum[..]))
            );
        }
    }
    assert_eq!(drivers[0].engine().records().is_empty(), !config.telemetry);
    Ok(())
}
