//! An 8 B allreduce with both ranks driven from one core, so that the agent has the other to itself.
//!
//! `outboard run --agent-set 'cores=[1]' -- taskset -c 0 latency [ITERATIONS]` prints one line of JSON.

mod pair;

use std::time::Instant;

use anyhow::{Result, ensure};
use outboard::Op;

use self::pair::percentile_us;

fn main() -> Result<()> {
    let iterations: u32 = std::env::args().nth(1).map_or(Ok(200_000), |count| count.parse())?;
    let [(first, mut a), (second, mut b)] = pair::form(2)?;

    let (mut times, mut posts) = (Vec::new(), Vec::new());
    for turn in 0..iterations {
        let value = (turn % 1000) as f32;
        a.0.fill(value);
        b.0.fill(1.0);
        let started = Instant::now();
        let requests = (first.iallreduce(a, Op::Sum)?, second.iallreduce(b, Op::Sum)?);
        let posted = Instant::now();
        (a, b) = (requests.0.wait()?, requests.1.wait()?);
        times.push(started.elapsed());
        posts.push((posted - started) / 2);
        ensure!(*a.1 == [value + 1.0; 2] && *b.1 == *a.1, "wrong result");
    }
    let (time_us, post_us) = (percentile_us(&mut times, 50), percentile_us(&mut posts, 50));
    println!(
        r#"{{"collective":"allreduce","bytes":8,"time_us":{time_us},"post_us":{post_us},"verified":true}}"#
    );
    Ok(())
}
