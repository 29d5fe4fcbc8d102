//! The loops that take the samples. `mpi-bench/method.c` follows them step for step.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZero;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use outboard::{Collective, Op};
use rustix::process::getpid;
use rustix::thread::{gettid, set_current_timer_slack};
use rustix::time::ClockId;

use super::cores::CoreSplit;
use super::operation::BenchOperation;
use super::work::{self, ns};
use super::{BenchCase, BenchGroup};
use crate::system;

const FEWEST_ITERATIONS: i64 = 9;
const MOST_ITERATIONS: i64 = 400;
/// How far in the future the ranks schedule the start of an iteration. It is long enough for every rank to learn the
/// time, and short enough that the agents are still polling, as they are between the collectives of a busy program.
const LEAD_NS: i64 = 200_000;

/// What a job measures, and for how long.
#[derive(Clone, Copy, Debug)]
pub struct MeasurePlan {
    /// The time to spend on each figure. It sets the number of iterations, within fixed bounds, unless `iterations` is
    /// given.
    pub budget_ms: u32,
    pub iterations: Option<u32>,
    /// How much a rank computes in a step, in sweeps of the grid. By default the computing lasts as long as the first
    /// measurement of the same collective and size.
    pub sweeps: Option<u64>,
    pub time_only: bool,
    /// Whether to measure the step with one rank late too.
    pub late: bool,
}

impl Default for MeasurePlan {
    fn default() -> Self {
        Self { budget_ms: 80, iterations: None, sweeps: None, time_only: false, late: false }
    }
}

/// One case's measurements, in nanoseconds, with one entry for each iteration of those that were taken.
#[derive(Clone, Debug, Default)]
pub struct Samples {
    /// The slowest rank's time to post and then wait at once.
    pub time: Vec<i64>,
    /// The bytes that crossed the host link of the busiest node in the last of those iterations.
    pub link_bytes: u64,
    /// The most that one agent wrote into its pool for one collective, and the most that one moved on the direct path.
    pub staged_bytes: Option<u64>,
    pub direct_bytes: Option<u64>,
    /// The longest time that a rank spent outside the library between post and wait.
    pub away: Vec<i64>,
    /// The slowest rank's time inside post and wait in those iterations.
    pub exposed: Vec<i64>,
    /// The longest time that a rank spent inside post in those iterations.
    pub post: Vec<i64>,
    /// The busiest rank's CPU time in those iterations.
    pub host_cpu: Vec<i64>,
    /// The time of a step: post, compute, wait.
    pub step: Vec<i64>,
    /// The time of a step while the last rank is late, because it computes once more before it posts. This is the
    /// slowest of the other ranks.
    pub late_step: Vec<i64>,
    /// The time of the step's computing, with no collective.
    pub work: Vec<i64>,
    pub sweeps: Option<u64>,
    /// Whether every rank's output was right every time that it was checked.
    pub verified: bool,
}

/// How a job measures.
pub struct Method {
    /// The cores during the step, if they can be divided.
    pub cores: Option<CoreSplit>,
    /// Whether all ranks read one clock, as on one machine.
    pub one_clock: bool,
    pub plan: MeasurePlan,
    sweeps_per_second: i64,
    /// How much a rank computes in a step, for each collective and size.
    sweeps: HashMap<(Collective, u64), u64>,
    cases: u64,
}

impl Method {
    /// Prepares the calling thread.
    pub fn new(group: &BenchGroup, plan: MeasurePlan) -> Result<Self> {
        set_current_timer_slack(NonZero::new(1))?;
        let mut clock = DefaultHasher::new();
        (fs::read("/proc/sys/kernel/random/boot_id")?, fs::read_link("/proc/self/ns/time").ok())
            .hash(&mut clock);
        let clock = clock.finish() as i64;
        let cores = CoreSplit::find();
        let [greatest, not_least, sweeps_per_second, undivided] =
            group.max([clock, !clock, work::sweeps_per_second(), cores.is_none().into()])?;
        let one_clock = greatest == !not_least;
        let cores = cores.filter(|_| one_clock && undivided == 0);
        Ok(Self { cores, one_clock, plan, sweeps_per_second, sweeps: HashMap::new(), cases: 0 })
    }

    /// How many ranks share a core during the step, as far as is known.
    pub fn sharing(&self, ranks: u32) -> usize {
        self.cores.as_ref().map_or(1, |cores| (ranks as usize).div_ceil(cores.ranks.len()))
    }

    pub fn measure(&mut self, group: &BenchGroup, case: &BenchCase) -> Result<Samples> {
        // Each case gets new data, so that the previous case's output cannot pass as a result.
        self.cases += 1;
        let operation = BenchOperation::new(group, case, self.cases)?;
        let mut run = CaseRun { group, operation, one_clock: self.one_clock, iterations: 1, wrong: false };

        run.phase(CaseRun::time)?;
        run.iterations = 3;
        let pilot = median(&run.repeat(CaseRun::time)?[0]);
        let budget_ns = i64::from(self.plan.budget_ms) * 1_000_000;
        let fitting = (budget_ns / (pilot as i64 + LEAD_NS)).clamp(FEWEST_ITERATIONS, MOST_ITERATIONS);
        run.iterations = self.plan.iterations.unwrap_or(fitting as u32);

        let [time] = run.phase(CaseRun::time)?;
        let link_bytes = group.busiest_node(run.operation.link_bytes)?;
        let mut samples = Samples { time, link_bytes, ..Samples::default() };
        if !self.plan.time_only {
            self.overlap_and_step(&mut run, case, &mut samples)?;
        }
        [samples.staged_bytes, samples.direct_bytes] = run.count_payload()?;
        let [wrong] = group.max([run.wrong.into()])?;
        Ok(Samples { verified: wrong == 0 && !run.wrong, ..samples })
    }

    fn overlap_and_step(&mut self, run: &mut CaseRun, case: &BenchCase, samples: &mut Samples) -> Result<()> {
        let (group, time_ns) = (run.group, median(&samples.time));
        [samples.away, samples.exposed, samples.post, samples.host_cpu] =
            run.overlap(Duration::from_nanos(time_ns as u64))?;

        // Ranks that share a core share its time.
        let sharing = self.sharing(group.ranks());
        let as_long = (time_ns * 1e-9 * self.sweeps_per_second as f64) as u64 / sharing as u64;
        let known = self.sweeps.entry((case.signature.collective, case.bytes(group.ranks())));
        let sweeps = self.plan.sweeps.unwrap_or(*known.or_insert(as_long));
        let pinned = self.cores.as_ref().map(|cores| cores.pin(group)).transpose();
        let pinned = pinned.context("cannot pin the ranks and the agents to their cores")?;
        let compute = || {
            if sharing > 1 {
                // Let the other ranks on this core post before the computing occupies it.
                thread::yield_now();
            }
            work::compute(sweeps);
        };
        let step = run.phase(|run| span(|| run.operation.run(compute)))?;
        if self.plan.late && group.ranks() > 1 {
            let is_late = group.rank() == group.ranks() - 1;
            [samples.late_step] = run.phase(|run| {
                if is_late {
                    compute();
                }
                let [length, ..] = span(|| run.operation.run(compute))?;
                Ok([if is_late { 0 } else { length }])
            })?;
        }
        run.iterations = run.iterations.min(FEWEST_ITERATIONS as u32);
        let work = run.repeat(|_| {
            span(|| {
                compute();
                Ok(())
            })
        })?;
        drop(pinned);

        [samples.step, samples.work] = [step, work].map(|spans| self.lengths(spans));
        samples.sweeps = Some(sweeps);
        Ok(())
    }

    /// The duration of each iteration. With one clock it runs from the first rank's start to the last rank's end,
    /// because ranks that share a core cannot start together.
    fn lengths(&self, [slowest, minus_first_start, last_end]: [Vec<i64>; 3]) -> Vec<i64> {
        if self.one_clock {
            minus_first_start.iter().zip(last_end).map(|(a, b)| a + b).collect()
        } else {
            slowest
        }
    }
}

/// One case under way.
struct CaseRun<'a> {
    group: &'a BenchGroup,
    operation: BenchOperation<'a>,
    one_clock: bool,
    iterations: u32,
    /// Whether this rank has had a wrong result.
    wrong: bool,
}

impl CaseRun<'_> {
    fn time(&mut self) -> Result<[i64; 1]> {
        let start = now();
        self.operation.run(|| {})?;
        Ok([now() - start])
    }

    /// Runs the collective once more, and returns what the agents have staged and moved directly for it. The barriers
    /// carry no payload, and keep that of other collectives out of the counts.
    fn count_payload(&mut self) -> Result<[Option<u64>; 2]> {
        let team = &self.group.team;
        let read = || {
            team.barrier()?;
            let counts = team.payload_counts()?;
            team.barrier().map(|()| counts.map(|counts| [counts.staged_bytes, counts.direct_bytes]))
        };
        let before = read()?;
        self.operation.run(|| {})?;
        let added = before
            .zip(read()?)
            .map(|(before, after)| [0, 1].map(|kind| after[kind].saturating_sub(before[kind]) as i64));
        Ok(self.group.max(added.unwrap_or([-1; 2]))?.map(|bytes| bytes.try_into().ok()))
    }

    fn overlap(&mut self, absence: Duration) -> Result<[Vec<i64>; 4]> {
        let mut others = system::threads(getpid())?;
        others.retain(|&thread| thread != gettid());
        let others_cpu = || others.iter().filter_map(|&thread| system::thread_cpu_ns(thread)).sum::<i64>();
        // Reading a CPU clock is a system call, so each reading lies outside the timed intervals.
        self.phase(|run| {
            let (mut post, mut away, mut away_cpu) = (0, 0, 0);
            let cpu_start = others_cpu() + ns(ClockId::ThreadCPUTime);
            let start = now();
            run.operation.run(|| {
                let (left, left_cpu) = (now(), ns(ClockId::ThreadCPUTime));
                thread::sleep(absence);
                away_cpu = ns(ClockId::ThreadCPUTime) - left_cpu;
                (post, away) = (left - start, now() - left);
            })?;
            let overall = now() - start;
            let cpu = ns(ClockId::ThreadCPUTime) + others_cpu() - cpu_start;
            Ok([away, overall - away, post, cpu - away_cpu])
        })
    }

    /// [`Self::repeat`], with the output poisoned before the last iteration and checked after it.
    fn phase<const N: usize>(
        &mut self,
        mut once: impl FnMut(&mut Self) -> Result<[i64; N]>,
    ) -> Result<[Vec<i64>; N]> {
        let samples = self.iterate(true, &mut once)?;
        if let Err(mismatch) = self.operation.verify() {
            if !self.wrong {
                eprintln!("outboard: wrong result: {mismatch}");
            }
            self.wrong = true;
        }
        Ok(samples)
    }

    /// Runs `once` in each iteration. For each figure that it returns, gives the maximum over the ranks in each
    /// iteration.
    fn repeat<const N: usize>(
        &mut self,
        mut once: impl FnMut(&mut Self) -> Result<[i64; N]>,
    ) -> Result<[Vec<i64>; N]> {
        self.iterate(false, &mut once)
    }

    fn iterate<const N: usize>(
        &mut self,
        poison: bool,
        once: &mut dyn FnMut(&mut Self) -> Result<[i64; N]>,
    ) -> Result<[Vec<i64>; N]> {
        let mut samples = Vec::with_capacity(self.iterations as usize);
        for left in (0..self.iterations).rev() {
            if poison && left == 0 {
                self.operation.poison();
            }
            self.start_together()?;
            samples.push(once(self)?);
        }
        self.group.team.allreduce(samples.as_flattened_mut(), Op::Max)?;
        Ok(std::array::from_fn(|figure| samples.iter().map(|sample| sample[figure]).collect()))
    }

    /// Synchronises the start of an iteration. Ranks leave a barrier at different times, and the early ones would be
    /// charged for waiting. So ranks that share a clock agree on an instant instead, and are all awake for it.
    fn start_together(&self) -> Result<()> {
        let [last_arrival] = self.group.max([now()])?;
        while self.one_clock && now() < last_arrival + LEAD_NS {
            thread::yield_now();
        }
        Ok(())
    }
}

fn now() -> i64 {
    ns(ClockId::Monotonic)
}

/// Returns the duration of `body`, its start time negated, and its end time. The negation lets a maximum over the ranks
/// find the earliest start.
fn span(body: impl FnOnce() -> Result<()>) -> Result<[i64; 3]> {
    let start = now();
    body()?;
    let end = now();
    Ok([end - start, -start, end])
}

/// The median of samples, of which there is at least one.
pub fn median(samples: &[i64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) as f64 / 2.0
}
