//! Overlaps an allreduce with computing.
//!
//! ```sh
//! cargo build --release --example overlap --bin outboard
//! target/release/outboard run --agents 2 -n 2 -- target/release/examples/overlap
//! ```

use std::time::Instant;

use outboard::{Context, Error, Op};

fn main() -> Result<(), Error> {
    let context = Context::new()?;
    let team = context.team_from_env()?;
    let mut gradient = context.buffer::<f32>(1 << 20)?;
    gradient.fill(team.rank() as f32);

    let mut request = team.iallreduce(gradient, Op::Sum)?;
    // The agents run the allreduce meanwhile. This rank makes no call to the library.
    let started = Instant::now();
    let pi: f64 = (0..20_000_000).map(|k| if k % 2 == 0 { 4.0 } else { -4.0 } / f64::from(2 * k + 1)).sum();
    let computing = started.elapsed();

    let state = if request.test()? { "had finished" } else { "was still running" };
    let gradient = request.wait()?;
    let expected = (0..team.size()).sum::<usize>() as f32;
    assert!(gradient.iter().all(|&sum| sum == expected));
    println!(
        "rank {}: computed {pi:.6} in {computing:.0?}, and the allreduce {state}: {expected}",
        team.rank()
    );
    team.close()
}
