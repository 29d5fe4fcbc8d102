//! An 8 B allreduce with both ranks driven from one core, so that the agent has the other to itself.
//!
//! `outboard run --agent-set 'cores=[1]' -- taskset -c 0 latency [ITERATIONS]` prints one line of JSON.

use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use outboard::{Bootstrap, Buffer, Context, Op, Team, TeamOptions};

/// The bootstrap by which two threads form a team.
struct PairBootstrap<'a> {
    rank: usize,
    records: &'a Mutex<[Vec<u8>; 2]>,
    barrier: &'a Barrier,
}

impl Bootstrap for PairBootstrap<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        2
    }

    fn allgather(
        &mut self,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let records = || self.records.lock().expect("nobody panics");
        records()[self.rank] = mine.into();
        self.barrier.wait();
        all.copy_from_slice(&records().concat());
        self.barrier.wait();
        Ok(())
    }
}

/// An input and an output.
type BufferPair = (Buffer<f32>, Buffer<f32>);

fn join(mut meeting: PairBootstrap<'_>) -> Result<(Team, BufferPair)> {
    let context = Context::new()?;
    let team = context.team(&mut meeting, &TeamOptions::default())?;
    Ok((team, (context.buffer(2)?, context.buffer(2)?)))
}

fn median_us(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e6
}

fn main() -> Result<()> {
    let iterations: u32 = std::env::args().nth(1).map_or(Ok(200_000), |count| count.parse())?;
    let (records, barrier) = (&Mutex::default(), &Barrier::new(2));
    let [first, second] = thread::scope(|scope| {
        let threads = [0, 1].map(|rank| scope.spawn(move || join(PairBootstrap { rank, records, barrier })));
        threads.map(|thread| thread.join().expect("nobody panics"))
    });
    let ((first, mut a), (second, mut b)) = (first?, second?);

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
    let (time_us, post_us) = (median_us(times), median_us(posts));
    println!(
        r#"{{"collective":"allreduce","bytes":8,"time_us":{time_us},"post_us":{post_us},"verified":true}}"#
    );
    Ok(())
}
