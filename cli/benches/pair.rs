//! A team whose two ranks are both driven by one thread, so that a measurement needs few cores.

use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result};
use outboard::{Bootstrap, Buffer, Context, Team, TeamOptions};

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
pub type BufferPair = (Buffer<f32>, Buffer<f32>);

/// Forms the team, and gives each rank buffers of `count` elements. Rank 0 uses the first agent of `OUTBOARD_AGENT`, and
/// rank 1 the last.
pub fn form(count: usize) -> Result<[(Team, BufferPair); 2]> {
    let list = std::env::var("OUTBOARD_AGENT").context("start this program with `outboard run`")?;
    let agents: Vec<&str> = list.split(',').collect();
    let (records, barrier) = (&Mutex::default(), &Barrier::new(2));
    let join = |rank: usize| -> Result<(Team, BufferPair)> {
        let context = Context::builder().agent(agents[rank * (agents.len() - 1)]).build()?;
        let team = context.team(&mut PairBootstrap { rank, records, barrier }, &TeamOptions::default())?;
        Ok((team, (context.buffer(count)?, context.buffer(count)?)))
    };
    let [first, second] = thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || join(rank))).map(|thread| thread.join().expect("nobody panics"))
    });
    Ok([first?, second?])
}

/// The time in microseconds that `percent` of `times` do not exceed.
pub fn percentile_us(times: &mut [Duration], percent: usize) -> f64 {
    times.sort_unstable();
    times[times.len() * percent / 100].as_secs_f64() * 1e6
}
