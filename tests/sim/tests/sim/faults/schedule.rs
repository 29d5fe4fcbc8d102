//! Runs one job under drawn faults, and checks its results, its errors and its shrink.
//!
//! Each rank posts some collectives and a barrier. When that fails it shrinks the team, runs an allreduce on the new
//! one, and closes both. One fault is injected during the collectives, and often another during the shrink.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use outboard_engine::{Access, Nanos};
use outboard_proto::{Collective, DataType, Fault, Opcode, Signature};
use outboard_sim::{
    LONGEST_SILENCE, Posted, RankPart, RequestIndex, SILENCE, SimJob, TeamIndex, TeamOperation, TeamReply,
    TeamSetup, World,
};

use crate::common::{draw_signature, each_algorithm, operation};

pub const SECOND: Nanos = 1_000_000_000;
const TIMEOUT_MS: u32 = 20_000;
const SHRINK_TIMEOUT_MS: u32 = 10_000;
/// Later than any shrink ends.
const LONG_AFTER: Nanos = 1000 * SECOND;

#[derive(Clone, Debug, PartialEq)]
pub enum InjectedFault {
    Kill(u32),
    Crash(u32),
    /// A stall and a partition are outages, which last for the given time.
    Stall(u32, Nanos),
    Partition(Vec<u32>, Nanos),
    /// This kind and those below are only injected as the first fault.
    Mismatch(u32),
    Late(u32),
    Abort(u32),
    /// The agent joins the team after the other agents' ranks have begun to post. `rank` is its lowest.
    LateJoin {
        agent: u32,
        rank: u32,
    },
}

impl InjectedFault {
    pub fn draw(setup: &TeamSetup, is_first: bool, rng: &mut Rng) -> Self {
        let (rank, agent) = (rng.u32(..setup.ranks()), rng.u32(..setup.agents()));
        // The root of the control tree is the most interesting victim.
        let agent = if rng.u8(..4) == 0 { 0 } else { agent };
        // In an outage of about the silence limit, some agents give up on a peer and others do not.
        let borderline = rng.u64(SILENCE - (1 << 25)..LONGEST_SILENCE + (1 << 25));
        let lasts = [SILENCE / 2, borderline, rng.u64(..8 * SILENCE), LONG_AFTER, LONG_AFTER];
        let lasts = lasts[rng.usize(..lasts.len())];
        match rng.u8(..if is_first { 10 } else { 6 }) {
            0 => Self::Kill(rank),
            1 | 2 => Self::Crash(agent),
            3 => Self::Stall(agent, lasts),
            4 | 5 => {
                let one_in = rng.u32(2..=5);
                Self::Partition(
                    (0..setup.agents()).filter(|&a| a == agent || rng.u32(..one_in) == 0).collect(),
                    lasts,
                )
            }
            6 => Self::Mismatch(rank),
            7 => Self::Late(rank),
            8 => Self::Abort(rank),
            _ => {
                let rank = setup.placement.iter().position(|&placed| placed == agent).unwrap() as u32;
                Self::LateJoin { agent, rank }
            }
        }
    }

    fn inject(&self, world: &mut World, time: Nanos, team: TeamIndex) {
        match self {
            Self::Kill(rank) => world.kill(time, team, *rank),
            Self::Crash(agent) => world.crash(time, *agent),
            Self::Stall(agent, lasts) => world.stall(time..time + lasts, *agent),
            Self::Partition(side, lasts) => world.partition(time..time + lasts, side.iter().copied()),
            Self::Abort(rank) => drop(world.post_control(time, team, *rank, Opcode::Abort, 0)),
            Self::Mismatch(_) | Self::Late(_) | Self::LateJoin { .. } => {}
        }
    }

    /// How long the fault lasts, if it is an outage.
    fn outage(&self) -> Option<Nanos> {
        match self {
            Self::Stall(_, lasts) | Self::Partition(_, lasts) => Some(*lasts),
            _ => None,
        }
    }

    pub fn silences(&self, agent: u32) -> bool {
        self.outage().is_some() && self.hits(u32::MAX, agent)
    }

    fn hits(&self, rank: u32, agent: u32) -> bool {
        match self {
            Self::Kill(victim) | Self::Late(victim) => *victim == rank,
            Self::Crash(victim) | Self::Stall(victim, _) | Self::LateJoin { agent: victim, .. } => {
                *victim == agent
            }
            Self::Partition(side, _) => side.contains(&agent),
            Self::Mismatch(_) | Self::Abort(_) => false,
        }
    }

    fn is_named_by(&self, fault: &Fault) -> bool {
        let is = |name: &str, agent: &u32| name == format!("agent{agent}");
        match (self, fault) {
            (Self::Kill(victim), Fault::RankDied { rank })
            | (Self::LateJoin { rank: victim, .. }, Fault::RankLeft { rank, .. })
            | (Self::Abort(victim), Fault::Aborted { rank }) => victim == rank,
            (Self::Crash(victim), Fault::AgentDied { agent, .. })
            | (Self::Stall(victim, _), Fault::AgentUnreachable { agent, .. }) => is(agent, victim),
            (Self::Partition(side, _), Fault::AgentUnreachable { agent, .. }) => {
                side.iter().any(|a| is(agent, a))
            }
            (Self::Mismatch(victim), Fault::Mismatch { ranks, .. }) => ranks.contains(victim),
            (Self::Late(victim), Fault::Timeout { late, .. }) => late.lowest() == [*victim],
            _ => false,
        }
    }
}

pub struct FaultSchedule {
    pub setup: TeamSetup,
    pub seed: u64,
    pub operations: Vec<TeamOperation>,
    pub first: InjectedFault,
    pub second: Option<InjectedFault>,
}

/// What became of one rank.
#[derive(Default)]
struct RankOutcome {
    /// The time and the result of its barrier.
    barrier: Option<(Nanos, Result<(), Fault>)>,
    shrink: Option<RequestIndex>,
    /// Its allreduce on the shrunk team.
    sum: Option<(RequestIndex, RankPart)>,
}

fn draw_delay(rng: &mut Rng) -> Nanos {
    let bits = rng.u32(0..=23);
    rng.u64(..1 << bits)
}

pub fn draw_operation(ranks: u32, rng: &mut Rng) -> TeamOperation {
    let (collective, algorithm) = rng.choice(each_algorithm(Collective::ALL).collect::<Vec<_>>()).unwrap();
    let signature = draw_signature(collective, algorithm, ranks, rng);
    let bytes = [0, 8, 800, 40_000 / u64::from(ranks), 80_000 / u64::from(ranks * ranks)][rng.usize(..5)];
    operation(signature, ranks, bytes / signature.dtype.bytes() as u64, rng)
}

pub fn sum(ranks: u32) -> TeamOperation {
    let signature = Signature { dtype: DataType::I32, ..Signature::new(Collective::Allreduce, 16) };
    TeamOperation::new(signature, Vec::new(), ranks, 1)
}

impl FaultSchedule {
    /// Runs and checks the schedule. Returns the world, and the names of the rare things that happened.
    pub fn run(&self) -> (World, BTreeSet<&'static str>) {
        let (setup, rng) = (&self.setup, &mut Rng::with_seed(!self.seed));
        let mut world = setup.world(self.seed);
        let injected_at = draw_delay(rng);
        if let InjectedFault::LateJoin { agent, .. } = self.first {
            world.join_next_team_late(injected_at, agent);
        }
        let mut job = SimJob::new(&mut world, setup, self.seed);
        let team = job.team;
        if let InjectedFault::Late(rank) = self.first {
            job.clocks[rank as usize] = LONG_AFTER;
        }
        self.first.inject(&mut world, injected_at, team);

        let barrier =
            TeamOperation::new(Signature::new(Collective::Barrier, 0), Vec::new(), setup.ranks(), 0);
        let odd = rng.usize(..self.operations.len());
        let mut posted: Vec<Posted> = Vec::new();
        for (index, operation) in self.operations.iter().enumerate() {
            let mut parts = job.parts(operation);
            if let (InjectedFault::Mismatch(rank), true) = (&self.first, index == odd) {
                // The reference for a drawn operation would take long on a large team.
                let draw =
                    || if setup.ranks() > 64 { barrier.clone() } else { draw_operation(setup.ranks(), rng) };
                let others = std::iter::repeat_with(draw);
                let other = others.take(99).find(|other| other.signature != operation.signature).unwrap();
                parts[*rank as usize] = job.parts(&other).swap_remove(*rank as usize);
            }
            parts.iter_mut().for_each(|part| part.call.timeout_ms = TIMEOUT_MS);
            posted.push(job.post_parts(&mut world, parts));
        }
        job.clocks.iter_mut().for_each(|clock| *clock = (injected_at + 1).max(*clock));
        let mut parts = job.parts(&barrier);
        parts.iter_mut().for_each(|part| part.call.timeout_ms = TIMEOUT_MS);
        let barriers = job.post_parts(&mut world, parts).requests;

        let outcomes = self.play_ranks(&mut world, team, &barriers, rng);
        world.assert_nothing_left();
        for (index, (posted, operation)) in posted.iter().zip(&self.operations).enumerate() {
            let (faults, outputs) = (posted.faults(&world), operation.outputs());
            let is_odd = |rank: usize| index == odd && self.first == InjectedFault::Mismatch(rank as u32);
            for rank in (0..faults.len()).filter(|&rank| faults[rank].is_none() && !is_odd(rank)) {
                assert_eq!(posted.compare_rank(&world, rank, &outputs[rank]), Ok(()));
            }
        }
        self.check_culprit(&outcomes, odd as u64, injected_at);
        let seen = self.check_shrink(&world, &outcomes);
        (world, seen)
    }

    /// Makes each rank's next call as its earlier one ends, until nothing more happens.
    fn play_ranks(
        &self,
        world: &mut World,
        team: TeamIndex,
        barriers: &[RequestIndex],
        rng: &mut Rng,
    ) -> Vec<RankOutcome> {
        let mut outcomes: Vec<RankOutcome> = barriers.iter().map(|_| RankOutcome::default()).collect();
        let (mut second, mut sums) = (self.second.as_ref(), BTreeMap::new());
        while let Some(id) = world.next_ended() {
            let (request, soon) = (world.request(id), world.now() + draw_delay(rng));
            let (rank, reply, ended) = (request.rank, request.reply, request.ended.clone().unwrap());
            let outcome = &mut outcomes[rank as usize];
            if id == barriers[rank as usize] {
                let is_hit = self.first.hits(rank, request.agent);
                if ended.1.is_ok() {
                    world.close(soon, team, rank);
                } else {
                    outcome.shrink =
                        Some(world.post_control(soon, team, rank, Opcode::Shrink, SHRINK_TIMEOUT_MS));
                    let later = if rng.u8(..8) == 0 { rng.u64(..3 * SILENCE) } else { draw_delay(rng) };
                    second
                        .take_if(|_| !is_hit)
                        .inspect(|injected| injected.inject(world, soon + later, team));
                }
                outcome.barrier = Some(ended);
            } else if outcome.shrink == Some(id) {
                world.close(soon, team, rank);
                if let Some(TeamReply::Shrunk { team, rank }) = reply {
                    let sum = sums.entry(team).or_insert_with(|| sum(world.layout(team).ranks()));
                    let mut part = sum.part(rank, [Access::Mapped; 3], rng);
                    part.call.timeout_ms = TIMEOUT_MS;
                    outcome.sum = Some((world.post(world.now(), team, rank, part.call.clone()), part));
                    world.close(soon, team, rank);
                }
            }
        }
        outcomes
    }

    fn is_hit(&self, rank: u32) -> bool {
        self.injected_faults().any(|injected| injected.hits(rank, self.setup.placement[rank as usize]))
    }

    fn is_late_join(&self) -> bool {
        matches!(self.first, InjectedFault::LateJoin { .. })
    }

    fn injected_faults(&self) -> impl Iterator<Item = &InjectedFault> {
        [&self.first].into_iter().chain(&self.second)
    }

    fn check_culprit(&self, outcomes: &[RankOutcome], odd: u64, injected_at: Nanos) {
        let outage = self.first.outage();
        for (rank, outcome) in (0..).zip(outcomes).filter(|(rank, _)| !self.is_hit(*rank)) {
            let (time, result) = outcome.barrier.as_ref().unwrap();
            let Err(fault) = result else {
                // A late join does no harm if it comes before the first message to its agent.
                let is_harmless =
                    self.is_late_join() || outage.is_some_and(|lasts| lasts < LONGEST_SILENCE + SECOND);
                assert!(is_harmless || self.setup.ranks() == 1, "rank {rank} noticed nothing");
                continue;
            };
            assert!(
                outage.is_none_or(|lasts| lasts >= SILENCE),
                "rank {rank} failed on a short outage: {fault}"
            );
            // An agent that returns just as it is given up may accuse another first, and the ranks may be told that.
            if outage.is_some_and(|lasts| lasts < LONGEST_SILENCE + SECOND) || self.second.is_some() {
                continue;
            }
            assert!(self.first.is_named_by(fault), "rank {rank} was told: {fault}");
            let limit = match fault {
                Fault::AgentUnreachable { .. } => LONGEST_SILENCE + SECOND,
                Fault::Timeout { .. } => Nanos::from(TIMEOUT_MS) * 1_000_000 + SECOND,
                _ => SECOND,
            };
            assert!(*time < injected_at + limit, "rank {rank} was told only at {time}");
            assert!(!matches!(fault, Fault::Mismatch { operation, .. } if *operation != odd), "{fault}");
        }
    }

    fn check_shrink(&self, world: &World, outcomes: &[RankOutcome]) -> BTreeSet<&'static str> {
        let agent = |rank: u32| self.setup.placement[rank as usize];
        let (mut shrunk_teams, mut seen, mut sums) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        for (rank, outcome) in (0..).zip(outcomes) {
            let Some((id, part)) = &outcome.sum else { continue };
            let request = world.request(*id);
            if !self.injected_faults().any(|injected| *injected == InjectedFault::Crash(agent(rank))) {
                shrunk_teams.insert(request.team);
            }
            if request.ended.as_ref().unwrap().1.is_ok() {
                let ranks = world.layout(request.team).ranks();
                let expected = sums.entry(ranks).or_insert_with(|| sum(ranks).outputs().swap_remove(0));
                assert_eq!(request.call.memory[part.results[0].clone()], **expected);
                seen.insert("a shrunk team computed");
            } else {
                seen.insert("a shrunk team failed");
            }
        }
        assert!(shrunk_teams.len() <= 1, "one team became two");

        let unaffected: Vec<u32> = (0..self.setup.ranks()).filter(|&rank| !self.is_hit(rank)).collect();
        let voters = unaffected.iter().map(|&rank| agent(rank)).collect::<BTreeSet<_>>().len() as u32;
        let outages: Vec<Nanos> = self.injected_faults().filter_map(InjectedFault::outage).collect();
        // An agent that does not know the team counts as unreachable, so the others need a majority.
        let must_succeed = (outages.is_empty() && !self.is_late_join())
            || (outages.iter().all(|&lasts| lasts == LONG_AFTER) && 2 * voters > self.setup.agents());
        for (position, &rank) in (0..).zip(&unaffected) {
            let Some(shrink) = outcomes[rank as usize].shrink.map(|id| world.request(id)) else { continue };
            match &shrink.ended.as_ref().unwrap().1 {
                Err(fault) if must_succeed => panic!("rank {rank} could not shrink: {fault}"),
                Err(Fault::NoQuorum { .. }) => drop(seen.insert("no quorum")),
                Err(fault) => assert_eq!(*fault, Fault::Excluded),
                Ok(()) if must_succeed && self.second.is_none() => {
                    let sum = world.request(outcomes[rank as usize].sum.as_ref().unwrap().0);
                    assert_eq!(
                        (sum.rank, world.layout(sum.team).ranks()),
                        (position, unaffected.len() as u32)
                    );
                    assert_eq!(sum.ended.as_ref().unwrap().1, Ok(()));
                }
                Ok(()) => {}
            }
        }
        let results = outcomes.iter().filter_map(|outcome| world.request(outcome.shrink?).ended.as_ref());
        if results.into_iter().any(|(time, result)| *time >= LONG_AFTER && *result == Err(Fault::Excluded)) {
            seen.insert("a rank returned and was excluded");
        }
        seen
    }
}
