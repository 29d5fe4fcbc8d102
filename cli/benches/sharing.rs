//! An 8 B allreduce and another team's of 64 MiB, each alone and then side by side on the same agents.
//!
//! `outboard run --agents K -n 1 -- sharing [ROUNDS]` prints a line of JSON for small allreduces that follow each other
//! at once, and another for those with a gap between them.

mod pair;

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use outboard::{Op, Team};

use self::pair::{BufferPair, percentile_us};

const LARGE_BYTES: usize = 64 << 20;
/// How long each of a round's three parts lasts.
const PART_TIME: Duration = Duration::from_millis(300);
const GAPS: [Duration; 2] = [Duration::ZERO, Duration::from_micros(500)];

struct Job {
    teams: [Team; 2],
    /// Taken while an allreduce runs.
    buffers: Option<(BufferPair, BufferPair)>,
}

impl Job {
    fn new(bytes: usize) -> Result<Self> {
        let [(first, mut a), (second, mut b)] = pair::form(bytes / size_of::<f32>())?;
        a.0.fill(1.0);
        b.0.fill(2.0);
        Ok(Self { teams: [first, second], buffers: Some((a, b)) })
    }

    /// Runs allreduces that are `gap` apart until `is_over`, and appends their times.
    fn run(&mut self, gap: Duration, times: &mut Vec<Duration>, is_over: impl Fn() -> bool) -> Result<()> {
        let (mut a, mut b) = self.buffers.take().expect("no allreduce has failed");
        while !is_over() {
            let started = Instant::now();
            let requests = (self.teams[0].iallreduce(a, Op::Sum)?, self.teams[1].iallreduce(b, Op::Sum)?);
            (a, b) = (requests.0.wait()?, requests.1.wait()?);
            times.push(started.elapsed());
            thread::sleep(gap);
        }
        self.buffers = Some((a, b));
        Ok(())
    }

    fn is_verified(&self) -> bool {
        self.buffers.as_ref().is_some_and(|(a, b)| a.1.iter().chain(&*b.1).all(|&sum| sum == 3.0))
    }
}

/// Tells when a part that starts now is over.
fn part_timer() -> impl Fn() -> bool {
    let started = Instant::now();
    move || started.elapsed() > PART_TIME
}

fn main() -> Result<()> {
    let rounds: u32 = std::env::args().nth(1).map_or(Ok(10), |count| count.parse())?;
    ensure!(rounds > 0, "there must be at least one round");
    let (mut small, mut large) = (Job::new(8)?, Job::new(LARGE_BYTES)?);
    for gap in GAPS {
        let [mut small_alone, mut large_alone, mut small_beside, mut large_beside] =
            [const { Vec::new() }; 4];
        for _ in 0..rounds {
            small.run(gap, &mut small_alone, part_timer())?;
            large.run(Duration::ZERO, &mut large_alone, part_timer())?;
            // The small job runs for exactly as long as the large one.
            let has_ended = AtomicBool::new(false);
            thread::scope(|scope| {
                let small =
                    scope.spawn(|| small.run(gap, &mut small_beside, || has_ended.load(Ordering::Relaxed)));
                let result = large.run(Duration::ZERO, &mut large_beside, part_timer());
                has_ended.store(true, Ordering::Relaxed);
                result.and(small.join().expect("nobody panics"))
            })?;
        }
        let [alone_us, beside_us, large_alone_us, large_beside_us] =
            [&mut small_alone, &mut small_beside, &mut large_alone, &mut large_beside]
                .map(|times| percentile_us(times, 50));
        let mean_us = small_beside.iter().sum::<Duration>().as_secs_f64() * 1e6 / small_beside.len() as f64;
        let row = serde_json::json!({
            "gap_us": gap.as_micros() as u64,
            "alone_us": alone_us,
            "beside_us": beside_us,
            "ratio": beside_us / alone_us,
            "beside_mean_us": mean_us,
            "beside_p99_us": percentile_us(&mut small_beside, 99),
            "large_alone_us": large_alone_us,
            "large_ratio": large_beside_us / large_alone_us,
            "verified": small.is_verified() && large.is_verified(),
        });
        println!("{row}");
    }
    Ok(())
}
