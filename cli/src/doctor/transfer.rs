//! Real allreduces, with every element checked. Even in a team of one rank, the agent fetches the input and stores the
//! output.

use std::error::Error;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use outboard::{Bootstrap, Context, Memory, Op, Team, TeamOptions};
use outboard_proto::format_bytes;

use super::DoctorArgs;

/// An inline payload, an eager message and several chunks take different paths, and each path can fail alone.
const SMALLER_BYTES: [u64; 3] = [8, 4000, 300_000];

/// The bootstrap of ranks that are threads of this process. If a rank gives up, the others stop waiting for it.
pub struct ChannelBootstrap {
    rank: usize,
    /// A channel to each rank.
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

impl Bootstrap for ChannelBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn allgather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        self.to.iter().try_for_each(|rank| rank.send(mine.to_vec()))?;
        all.copy_from_slice(&self.from.iter().map(Receiver::recv).collect::<Result<Vec<_>, _>>()?.concat());
        Ok(())
    }
}

/// A bootstrap for each rank of a team of `size`.
pub fn bootstraps(size: usize) -> Vec<ChannelBootstrap> {
    let mut ranks: Vec<_> =
        (0..size).map(|rank| ChannelBootstrap { rank, to: vec![], from: vec![] }).collect();
    for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
        let (sender, receiver) = channel();
        ranks[from].to.push(sender);
        ranks[to].from.push(receiver);
    }
    ranks
}

/// Forms a team with a rank on each context, and says what it has moved.
pub fn run(contexts: &[Context], fabric: Option<&str>, args: &DoctorArgs) -> Result<String> {
    let options = TeamOptions::default().timeout(args.timeout);
    let options = fabric.into_iter().fold(options, TeamOptions::fabric);
    let ranks = bootstraps(contexts.len());
    let times: Result<Vec<Duration>> = thread::scope(|scope| {
        let options = &options;
        let start =
            |(context, mut rank)| scope.spawn(move || be_rank(context, &mut rank, options, args.bytes));
        let threads: Vec<_> = contexts.iter().zip(ranks).map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("a rank does not panic")).collect()
    });
    let (seconds, size) = (times?[0].as_secs_f64(), format_bytes(args.bytes));
    let rate = args.bytes as f64 / seconds / 1e9;
    Ok(format!(
        "8 B to {size} verified, in library and plain memory; {size} took {:.1} ms ({rate:.2} GB/s)",
        seconds * 1e3
    ))
}

/// Runs one rank's allreduces. Returns the time of the largest one in library buffers.
fn be_rank(
    context: &Context,
    rank: &mut ChannelBootstrap,
    options: &TeamOptions,
    largest: u64,
) -> Result<Duration> {
    let (team, mut time) = (context.team(rank, options)?, Duration::ZERO);
    for bytes in SMALLER_BYTES.into_iter().filter(|&bytes| bytes < largest).chain([largest]) {
        let count = bytes as usize / size_of::<u64>();
        let mut both = || -> Result<()> {
            allreduce(&team, vec![0; count], vec![0; count]).context("in plain memory")?;
            time = allreduce(&team, context.buffer(count)?, context.buffer(count)?)?;
            Ok(())
        };
        both().with_context(|| format!("an allreduce of {} failed", format_bytes(bytes)))?;
    }
    team.close()?;
    Ok(time)
}

pub fn allreduce<M: Memory<Element = u64>>(team: &Team, mut input: M, output: M) -> Result<Duration> {
    // Every element differs from all others, in this call and in the earlier ones.
    let (count, ranks) = (input.len() as u64, team.size() as u64);
    let value = |index: u64| (count << 32 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    for (index, element) in (0..).zip(input.iter_mut()) {
        *element = value(index).wrapping_mul(team.rank() as u64 + 1);
    }
    team.barrier()?;
    let started = Instant::now();
    let request = team.iallreduce((input, output), Op::Sum).map_err(outboard::Error::from)?;
    let (_, output) = request.wait().map_err(outboard::Error::from)?;
    let time = started.elapsed();
    let weight = ranks * (ranks + 1) / 2;
    for (index, &element) in (0..).zip(output.iter()) {
        ensure!(element == value(index).wrapping_mul(weight), "the data is corrupt at byte {}", index * 8);
    }
    Ok(time)
}
