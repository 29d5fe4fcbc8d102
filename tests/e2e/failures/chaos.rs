//! Rounds in which a random process gets SIGKILL or SIGSTOP in the middle of collectives, beside a job that must not
//! notice.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use outboard::{Call, Op};
use rustix::process::Signal;

use super::{checked_sum, wait_until_empty};
use crate::harness::{Agent, Job, Rank, agents};

const AGENTS: usize = 4;
const RANKS: usize = 6;

/// Runs allreduces until one fails, and prints the error. Then shrinks the team, computes on it, and prints the
/// survivors or the reason why this rank is not among them.
pub fn survivor(rank: &Rank) {
    let (_, team) = rank.join();
    let limit = Duration::from_millis(rank.setting("LIMIT_MS"));
    let call = Call::allreduce(Op::Sum);
    checked_sum(&team, call, 1, 0).unwrap();
    rank.report("here");
    let step =
        |step: u64| checked_sum(&team, call.timeout(limit), [1, 900, 40_000][step as usize % 3], step).err();
    rank.report((1..).find_map(step).unwrap());
    match team.shrink_within(limit) {
        Ok(shrunk) => {
            checked_sum(&shrunk, call, 40_000, 1).unwrap();
            let former = format!("{:?}", shrunk.former_ranks().unwrap());
            shrunk.close().unwrap();
            rank.report(former);
        }
        Err(error) => rank.report(error),
    }
}

/// Runs allreduces until rank 0 is told to stop.
pub fn bystander(rank: &Rank) {
    let (_, team) = rank.join();
    rank.report("here");
    thread::scope(|scope| {
        let told = (rank.rank == 0).then(|| scope.spawn(|| rank.read_line()));
        for step in 0.. {
            let mut stop = [u8::from(told.as_ref().is_some_and(|told| told.is_finished()))];
            team.bcast(&mut stop, 0).unwrap();
            checked_sum(&team, Call::allreduce(Op::Sum), 2000, step).unwrap();
            if stop == [1] {
                break;
            }
            thread::sleep(Duration::from_millis(10));
        }
    });
    team.close().unwrap();
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Disruption {
    KillRank,
    KillAgent,
    StopRank,
    StopAgent,
}

const DISRUPTIONS: [Disruption; 4] =
    [Disruption::KillRank, Disruption::KillAgent, Disruption::StopRank, Disruption::StopAgent];

/// Agents that serve one round after another. Those that are killed are started again.
struct ChaosAgents {
    agents: Vec<Agent>,
    /// Both the agents' `silence`, and the timeout that finds a stopped rank.
    limit: Duration,
    /// What the struck job has as `OUTBOARD_COMBINE`.
    combine: &'static str,
}

fn list(ranks: impl Iterator<Item = usize>) -> impl fmt::Display {
    ranks.map(|rank| rank as u32).collect::<outboard::Ranks>()
}

impl ChaosAgents {
    fn flag(limit: Duration) -> String {
        format!("silence={}ms", limit.as_millis())
    }

    fn new(count: usize, limit: Duration, combine: &'static str) -> Self {
        Self { agents: agents(count, &["--set", &Self::flag(limit)]), limit, combine }
    }

    /// Returns how long it took until every survivor had its error.
    fn round(&mut self, disruption: Disruption, victim: usize, delay: Duration) -> Duration {
        let (count, agent) = (self.agents.len(), victim % self.agents.len());
        let hits_agent = matches!(disruption, Disruption::KillAgent | Disruption::StopAgent);
        let is_hit = |rank: &usize| if hits_agent { rank % count == agent } else { *rank == victim };
        let survivors: Vec<usize> = (0..RANKS).filter(|rank| !is_hit(rank)).collect();
        let limit_ms =
            if disruption == Disruption::StopRank { self.limit.as_millis() } else { 600_000 }.to_string();
        let shared = if count == AGENTS && (agent < 2) == hits_agent { 2..4 } else { 0..count.min(2) };
        let other = Job::start(&self.agents[shared], 2, &[], bystander);
        let variables = [("LIMIT_MS", &*limit_ms), ("OUTBOARD_COMBINE", self.combine)];
        let job = Job::start(&self.agents, RANKS, &variables, survivor);
        other.arrive();
        job.arrive();
        thread::sleep(delay);

        let process = if hits_agent { &self.agents[agent] } else { &job.ranks[victim] };
        let kills = matches!(disruption, Disruption::KillRank | Disruption::KillAgent);
        process.signal(if kills { Signal::KILL } else { Signal::STOP });
        let (struck, served) = (Instant::now(), list((0..RANKS).filter(is_hit)));
        let culprit = match disruption {
            Disruption::KillRank => format!("rank {victim} exited or was killed without closing the team"),
            Disruption::KillAgent => format!("agent a{agent}, which serves {served}, has died"),
            Disruption::StopRank => format!("late, but not known to be dead: rank {victim}"),
            Disruption::StopAgent => format!("agent a{agent}, which serves {served}, is unreachable"),
        };
        for error in survivors.iter().map(|&rank| job.ranks[rank].read_line()) {
            assert!(error.ends_with(&culprit), "{disruption:?} {victim}: {error}");
        }
        let took = struck.elapsed();
        for former in survivors.iter().map(|&rank| job.ranks[rank].read_line()) {
            assert_eq!(former, format!("{survivors:?}"), "{disruption:?} {victim}");
        }
        if !kills {
            process.signal(Signal::CONT);
            for rank in (0..RANKS).filter(is_hit).map(|rank| &job.ranks[rank]) {
                let (_, refusal) = (rank.read_line(), rank.read_line());
                assert!(refusal.contains("without this rank"), "{disruption:?} {victim}: {refusal}");
            }
        }
        other.ranks[0].write_line("stop");
        other.finish();
        drop(job);
        if disruption == Disruption::KillAgent {
            self.agents[agent] = Agent::start(&format!("a{agent}"), &["--set", &Self::flag(self.limit)]);
        }
        wait_until_empty(&self.agents);
        took
    }
}

/// Runs `rounds` on each of four sets of agents at once, and returns the longest time to an error for each of
/// [`DISRUPTIONS`].
fn run_rounds(rounds: usize, limit: Duration) -> [Duration; 4] {
    let run_set = |set: usize| {
        let (mut chaos, mut longest) = (ChaosAgents::new(AGENTS, limit, "agent"), [Duration::ZERO; 4]);
        let mut rng = fastrand::Rng::with_seed(set as u64);
        for round in 0..rounds {
            let kind = if round == 0 { set } else { rng.usize(..4) };
            let took =
                chaos.round(DISRUPTIONS[kind], rng.usize(..RANKS), Duration::from_micros(rng.u64(..20_000)));
            longest[kind] = longest[kind].max(took);
        }
        longest
    };
    let sets = thread::scope(|scope| {
        [0, 1, 2, 3].map(|index| scope.spawn(move || run_set(index))).map(|thread| thread.join().unwrap())
    });
    [0, 1, 2, 3].map(|kind| sets.iter().map(|longest| longest[kind]).max().unwrap())
}

#[test]
fn each_kind_of_blow_names_its_culprit_and_leaves_a_team_that_works() {
    run_rounds(1, Duration::from_secs(3));
}

/// Kills and stops ranks that share the work of their node, on one agent and on two.
fn run_node_stage_rounds(rounds: u64, limit: Duration) {
    thread::scope(|scope| {
        for set in 0..4 {
            scope.spawn(move || {
                let mut chaos = ChaosAgents::new(1 + set % 2, limit, "host");
                let (disruption, mut rng) = (
                    [Disruption::KillRank, Disruption::StopRank][set / 2],
                    fastrand::Rng::with_seed(set as u64),
                );
                for _ in 0..rounds {
                    chaos.round(disruption, rng.usize(..RANKS), Duration::from_micros(rng.u64(..20_000)));
                }
            });
        }
    });
}

#[test]
fn a_rank_that_is_killed_or_stopped_in_the_node_stage_harms_nobody() {
    run_node_stage_rounds(1, Duration::from_secs(3));
}

#[test]
#[ignore = "slow"]
fn slow_500_jobs_with_a_node_stage_and_a_rank_killed_or_stopped() {
    run_node_stage_rounds(125, Duration::from_millis(700));
}

#[test]
#[ignore = "slow"]
fn slow_200_rounds_of_kills_and_stops() {
    let (second, limit) = (Duration::from_secs(1), Duration::from_secs(2));
    let longest = run_rounds(50, limit);
    println!(
        "the longest times until every survivor knew: {:?}",
        DISRUPTIONS.iter().zip(longest).collect::<Vec<_>>()
    );
    let promised = [second, second, limit + second, limit + second];
    assert!(longest.iter().zip(promised).all(|(took, promised)| *took < promised), "{longest:?}");
}
