//! One team in a world: its ranks post at drawn times, and their memory is checked against the reference.

use fastrand::Rng;
use outboard_engine::{Access, Limits, Nanos};
use outboard_proto::{AgentId, Fault, NodeSpec, TeamId, TeamSpec, Tuning};

use crate::{
    AgentSetup, HEARTBEAT_PERIOD, RandomTiming, RankPart, RequestIndex, TeamIndex, TeamOperation, World,
};

/// Ways to place ranks on agents. Each function returns the node index of every rank.
pub mod placement {
    use fastrand::Rng;

    /// `each` consecutive ranks on every agent.
    pub fn blocked(agents: u32, each: u32) -> Vec<u32> {
        (0..agents * each).map(|rank| rank / each).collect()
    }

    /// Ranks dealt to the agents in turn.
    pub fn interleaved(agents: u32, ranks: u32) -> Vec<u32> {
        (0..ranks).map(|rank| rank % agents).collect()
    }

    /// One rank on every agent and `more` on drawn ones, with the ranks of an agent consecutive.
    pub fn uneven(agents: u32, more: u32, rng: &mut Rng) -> Vec<u32> {
        let mut placement = shuffled(agents, more, rng);
        placement.sort_unstable();
        placement
    }

    /// Like [`uneven`], but in no order.
    pub fn shuffled(agents: u32, more: u32, rng: &mut Rng) -> Vec<u32> {
        let crowded = rng.u32(1..=agents);
        let mut placement: Vec<u32> =
            (0..agents).chain((0..more).map(|_| agents - 1 - rng.u32(..crowded))).collect();
        rng.shuffle(&mut placement);
        placement
    }
}

/// A team, and the agents that it runs on. Node `i` of the team is agent `i`.
#[derive(Clone, Debug)]
pub struct TeamSetup {
    /// The node index of each rank.
    pub placement: Vec<u32>,
    /// The group of each node. If it is empty, all nodes are in one group.
    pub groups: Vec<u32>,
    /// The rules by which `auto` chooses an algorithm.
    pub tuning: Tuning,
    /// The sizes of every engine. The team's chunks are as large as the slots.
    pub limits: Limits,
    /// Whether the fabric is like TCP or like RDMA. With `None` it is drawn for each world.
    pub fabric_takes_any_memory: Option<bool>,
    /// How the agents reach the ranks' buffers. With `None` it is drawn for each buffer.
    pub access: Option<Access>,
    /// Whether the agents take the direct path, if the fabric is like RDMA. With `None` that is drawn for each agent, and
    /// so is its quota of queue pairs.
    pub direct: Option<bool>,
}

impl TeamSetup {
    /// The size of a slot, unless a test sets another. A whole chunk is large enough to need a put, and half of one
    /// fits an eager message.
    pub const SLOT_BYTES: u32 = 8192;

    /// Agents that have shared slots for a team to borrow, and room for messages that arrive early.
    pub fn roomy(placement: Vec<u32>) -> Self {
        let limits = Limits {
            shared_slots: 32,
            borrow_slots: 24,
            cells: 128,
            ..Limits::smallest(Self::SLOT_BYTES, 2)
        };
        let (groups, tuning) = (Vec::new(), Tuning::default());
        Self { placement, groups, tuning, limits, fabric_takes_any_memory: None, access: None, direct: None }
    }

    /// The worst case that a schedule must survive. The team has only its reserved slots, every value needs a slot,
    /// there is no room for early messages, and a round starts only when the one before it has finished.
    pub fn tight(placement: Vec<u32>) -> Self {
        let limits = Limits { window_steps: 1, ..Limits::smallest(Self::SLOT_BYTES, 2) };
        Self {
            limits,
            fabric_takes_any_memory: Some(false),
            access: Some(Access::Device),
            direct: Some(false),
            ..Self::roomy(placement)
        }
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.placement.len() as u32
    }

    /// The number of agents.
    pub fn agents(&self) -> u32 {
        self.placement.iter().max().map_or(0, |last| last + 1)
    }

    /// The set-up of each agent. What this set-up leaves open is drawn from `seed`.
    pub fn agent_setups(&self, seed: u64) -> Vec<AgentSetup> {
        let (limits, mut rng) = (self.limits, Rng::with_seed(!seed));
        let fabric_takes_any_memory = self.fabric_takes_any_memory.unwrap_or(rng.bool());
        let agent = |_| AgentSetup {
            limits,
            fabric_takes_any_memory,
            has_keys: self.direct.unwrap_or_else(|| rng.u8(..4) != 0),
            queue_pairs: if self.direct.is_none() && rng.u8(..4) == 0 { rng.u32(..3) } else { u32::MAX },
            clock_offset: rng.u64(..HEARTBEAT_PERIOD),
        };
        (0..self.agents()).map(agent).collect()
    }

    /// A world of the agents, with delays drawn from `seed`.
    pub fn world(&self, seed: u64) -> World {
        World::new(&self.agent_setups(seed), RandomTiming::new(seed))
    }

    /// The team's description.
    pub fn spec(&self, id: u64) -> TeamSpec {
        let node = |node: u32| NodeSpec {
            agent: AgentId(node.into()),
            name: format!("agent{node}").as_str().try_into().expect("the name is short"),
            address: String::new(),
            group: self.groups.get(node as usize).copied().unwrap_or(0),
        };
        TeamSpec {
            id: TeamId(id),
            secret: [0; 16],
            fabric: "simulated".into(),
            nodes: (0..self.agents()).map(node).collect(),
            placement: self.placement.clone(),
            chunk_bytes: self.limits.slot_bytes,
            tuning: self.tuning.clone(),
        }
    }
}

/// The ranks of one team.
pub struct SimJob {
    /// The team in its world.
    pub team: TeamIndex,
    /// When each rank last posted. Raise an entry to make that rank late.
    pub clocks: Vec<Nanos>,
    /// Before each post a rank pauses for a drawn time, which is below 2 to this power in nanoseconds.
    pub pause_bits: u32,
    access: Option<Access>,
    rng: Rng,
}

impl SimJob {
    /// Forms the team of `setup` in `world`. The teams of one world need different seeds.
    pub fn new(world: &mut World, setup: &TeamSetup, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed ^ 0x5eed);
        // Pauses of milliseconds let a broadcast pass through the agent of a late rank.
        let pause_bits = [0, 12, 16, 23][rng.usize(..4)];
        // Most shortcuts need all buffers to be reached in one way, which would seldom be so if each buffer's access were
        // drawn.
        let access = setup.access.or([Some(Access::Mapped), None, Some(Access::Device)][rng.usize(..5) / 2]);
        let (team, clocks) = (world.add_team(setup.spec(seed)), vec![0; setup.placement.len()]);
        Self { team, clocks, pause_bits, access, rng }
    }

    /// Runs `operations` in a new world, checks them, and closes the team.
    pub fn check(setup: &TeamSetup, seed: u64, operations: &[TeamOperation]) -> World {
        let mut world = setup.world(seed);
        let mut job = Self::new(&mut world, setup, seed);
        let posted: Vec<Posted> =
            operations.iter().map(|operation| job.post(&mut world, operation)).collect();
        world.run();
        for (posted, operation) in posted.iter().zip(operations) {
            if let Err(problem) = posted.compare(&world, &operation.outputs()) {
                let TeamOperation { signature, in_place, .. } = operation;
                let TeamSetup { placement, groups, limits, .. } = setup;
                panic!(
                    "{problem}\nseed {seed}, in place: {in_place}, {signature:?}\n{placement:?} in {groups:?}, {limits:?}"
                );
            }
        }
        assert_eq!(job.close(&mut world), None, "seed {seed}");
        world.assert_nothing_left();
        world
    }

    /// Each rank's part of `operation`, for a test that changes some before they are posted.
    pub fn parts(&mut self, operation: &TeamOperation) -> Vec<RankPart> {
        let part = |rank: u32| {
            let drawn =
                |_| [Access::Mapped, Access::Mapped, Access::Copied, Access::Device][self.rng.usize(..4)];
            let access = self.access.map_or_else(|| [(); 3].map(drawn), |access| [access; 3]);
            operation.part(rank, access, &mut self.rng)
        };
        (0..self.clocks.len() as u32).map(part).collect()
    }

    /// Has every rank post its part of `operation`.
    pub fn post(&mut self, world: &mut World, operation: &TeamOperation) -> Posted {
        let parts = self.parts(operation);
        self.post_parts(world, parts)
    }

    /// Has every rank post one of `parts`.
    pub fn post_parts(&mut self, world: &mut World, parts: Vec<RankPart>) -> Posted {
        let post = |(rank, part): (u32, &RankPart)| {
            let time = self.pause(world, rank);
            world.post(time, self.team, rank, part.call.clone())
        };
        Posted { requests: (0..).zip(&parts).map(post).collect(), parts }
    }

    /// Has every rank close the team, runs the world, and returns the first fault that a rank got, if any.
    pub fn close(mut self, world: &mut World) -> Option<Fault> {
        let ranks = self.clocks.len() as u32;
        let close = |rank: u32| {
            let time = self.pause(world, rank);
            world.close(time, self.team, rank)
        };
        let requests: Vec<RequestIndex> = (0..ranks).map(close).collect();
        world.run();
        requests.iter().find_map(|&id| world.request(id).ended.clone().expect("a close ends").1.err())
    }

    fn pause(&mut self, world: &World, rank: u32) -> Nanos {
        let (bits, clock) = (self.rng.u32(0..=self.pause_bits), &mut self.clocks[rank as usize]);
        *clock = world.now().max(*clock) + self.rng.u64(0..1 << bits);
        *clock
    }
}

/// An operation that every rank was told to post.
pub struct Posted {
    /// The request of each rank.
    pub requests: Vec<RequestIndex>,
    parts: Vec<RankPart>,
}

impl Posted {
    /// Each rank's fault, or `None` if it has succeeded. Every request must have ended.
    pub fn faults(&self, world: &World) -> Vec<Option<Fault>> {
        self.requests
            .iter()
            .map(|&id| world.request(id).ended.clone().expect("no request hangs").1.err())
            .collect()
    }

    /// Each rank's output, with its blocks end to end.
    pub fn outputs(&self, world: &World) -> Vec<Vec<u8>> {
        let output = |(&id, part): (&RequestIndex, &RankPart)| {
            let memory = &world.request(id).call.memory;
            part.results.iter().map(|block| &memory[block.clone()]).collect::<Vec<_>>().concat()
        };
        self.requests.iter().zip(&self.parts).map(output).collect()
    }

    /// Checks that every rank has succeeded with its own entry of `outputs`.
    pub fn compare(&self, world: &World, outputs: &[Vec<u8>]) -> Result<(), String> {
        (0..).zip(outputs).try_for_each(|(rank, output)| self.compare_rank(world, rank, output))
    }

    /// Checks that `rank` has succeeded with `output`, and that the rest of its memory is as it was.
    pub fn compare_rank(&self, world: &World, rank: usize, mut output: &[u8]) -> Result<(), String> {
        let (request, RankPart { call, results }) = (world.request(self.requests[rank]), &self.parts[rank]);
        match &request.ended {
            None => return Err(format!("rank {rank} hangs")),
            Some((_, Err(fault))) => return Err(format!("rank {rank} failed: {fault}")),
            Some((_, Ok(()))) => {}
        }
        let mut expected = call.memory.clone();
        for block in results {
            expected[block.clone()]
                .copy_from_slice(output.split_off(..block.len()).expect("the output is whole"));
        }
        if expected == request.call.memory {
            return Ok(());
        }
        let at = expected.iter().zip(&request.call.memory).take_while(|(a, b)| a == b).count();
        Err(format!("rank {rank} has a wrong byte at {at} of its memory, which holds {:?}", call.windows))
    }
}
