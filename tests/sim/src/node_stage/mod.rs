//! The ranks of one team running the real node stage, beside the real engines of a [`World`].
//!
//! The ranks take single steps in a drawn order, and other ranks may run in the middle of a step, as if its rank had been
//! stopped there. A rank overwrites its memory as soon as its call has ended, so a stale read gives a wrong result.

mod descriptor;
mod memory;

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use fastrand::Rng;
use outboard_engine::node_stage::{self, Area, Board, Lane, Pattern, Router, Share, StageLimits, Step};
use outboard_engine::{Layout, LocalRank, Nanos, Node, Rank, Side};
use outboard_proto::{Extent, Fault, Opcode};
use zerocopy::FromBytes;

use self::memory::RankMemory;
use crate::{RankPart, RequestIndex, TeamIndex, TeamOperation, TeamSetup, World};

/// Small enough that a test's vectors have many chunks, and that some of them do not fit.
const LIMITS: StageLimits = StageLimits { chunk_bytes: 256, area_bytes: 32 << 10 };
/// How many steps may be interrupted by other ranks at the same time.
const MAX_INTERRUPTED: u32 = 2;

/// What a simulated rank does when its turn comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behaviour {
    /// It posts its calls, and works on them until they end.
    Waits,
    /// It posts its calls, and never enters the library again.
    OnlyPosts,
    /// It posts its calls, and drops each request at a drawn moment.
    Drops,
    /// Nothing.
    Stopped,
    /// Its process is gone.
    Dead,
}

/// A rank's result: its output with the blocks end to end, or `None` if it has dropped the request.
pub type CallResult = Result<Option<Vec<u8>>, Fault>;

struct OpenCall {
    index: usize,
    part: RankPart,
    table: Vec<Extent>,
    /// The lane, and the share unless it is in the middle of a step.
    stage: Option<(Lane, Option<Share>)>,
    request: Option<RequestIndex>,
    /// The memory of the descriptor, as it was posted.
    posted_memory: Vec<u8>,
    /// Whether the agent stores to the lane's result, and not to the rank's memory.
    carries_result: bool,
    agent: Option<Result<(), Fault>>,
    is_dropped: bool,
}

struct SimRank {
    behaviour: Behaviour,
    router: Router,
    unposted: VecDeque<(usize, RankPart)>,
    open: Vec<OpenCall>,
    results: Vec<Option<CallResult>>,
    is_in_step: bool,
}

struct SimNode {
    board: Rc<[AtomicU64]>,
    scratch: HashMap<(usize, Area), Vec<u8>>,
}

/// A team whose ranks have a node stage.
pub struct StageJob {
    /// The agents.
    pub world: World,
    team: TeamIndex,
    layout: Arc<Layout>,
    ranks: Vec<SimRank>,
    nodes: Vec<SimNode>,
    now: Nanos,
    interrupted: u32,
    rng: Rng,
    /// One post in this many asks for the agent's route.
    pub agent_odds: u32,
    /// How many posts took the ranks' route.
    pub staged_posts: u64,
    /// How many bytes the ranks have saved of their inputs.
    pub saved_bytes: u64,
}

impl OpenCall {
    fn rank_call(&self, rank: u32) -> node_stage::RankCall<'_> {
        let call = &self.part.call;
        node_stage::RankCall {
            signature: call.signature,
            rank: Rank(rank),
            input_bytes: call.windows[Side::Input as usize].bytes,
            output_bytes: call.windows[Side::Output as usize].bytes,
            table: &self.table,
            in_place: call.in_place,
        }
    }
}

impl StageJob {
    /// Forms the team of `setup` in a new world, and gives its ranks `operations` to run.
    pub fn new(setup: &TeamSetup, seed: u64, operations: &[TeamOperation]) -> Self {
        let mut world = setup.world(seed);
        let mut job = crate::SimJob::new(&mut world, setup, seed);
        let layout = Arc::new(Layout::new(setup.spec(seed)));
        let parts: Vec<Vec<RankPart>> = operations.iter().map(|operation| job.parts(operation)).collect();
        let rank = |rank: u32| SimRank {
            behaviour: Behaviour::Waits,
            router: Router::new(LocalRank(layout.local_of(rank))),
            unposted: parts.iter().map(|parts| parts[rank as usize].clone()).enumerate().collect(),
            open: Vec::new(),
            results: vec![None; operations.len()],
            is_in_step: false,
        };
        let node = |node: u32| SimNode {
            board: (0..Board::word_count(layout.ranks_of(node).len() as u32)).map(|_| 0.into()).collect(),
            scratch: HashMap::new(),
        };
        Self {
            world,
            team: job.team,
            ranks: (0..setup.ranks()).map(rank).collect(),
            nodes: (0..setup.agents()).map(node).collect(),
            layout,
            now: 0,
            interrupted: 0,
            rng: Rng::with_seed(seed ^ 0x57a9e),
            agent_odds: u32::MAX,
            staged_posts: 0,
            saved_bytes: 0,
        }
    }

    /// Changes what `rank` does from now on.
    pub fn set_behaviour(&mut self, rank: u32, behaviour: Behaviour) {
        self.ranks[rank as usize].behaviour = behaviour;
        if behaviour == Behaviour::Dead {
            self.world.kill(self.now, self.team, rank);
        }
    }

    /// Has `rank` abort the team, and take all its memory back at once.
    pub fn abort(&mut self, rank: u32) {
        let fault = Fault::Aborted { rank };
        while !self.ranks[rank as usize].open.is_empty() {
            self.end(rank, 0, Err(fault.clone()));
        }
        self.world.post_control(self.now, self.team, rank, Opcode::Abort, 0);
    }

    /// The result of operation `index` on `rank`, once it has one.
    pub fn result(&self, rank: u32, index: usize) -> Option<&CallResult> {
        self.ranks[rank as usize].results[index].as_ref()
    }

    /// Runs until every rank that waits has all its results, for at most `turns`. Returns whether they all have.
    pub fn run(&mut self, turns: u64) -> bool {
        let is_done = |job: &Self| {
            job.ranks
                .iter()
                .all(|rank| rank.behaviour != Behaviour::Waits || rank.results.iter().all(Option::is_some))
        };
        (0..turns).any(|_| {
            self.turn();
            is_done(self)
        })
    }

    /// Lets some time pass, and lets one drawn rank do a few things.
    fn turn(&mut self) {
        let bits = self.rng.u32(8..=17);
        self.now += self.rng.u64(..1 << bits);
        self.world.run_until(self.now);
        self.collect_completions();
        let rank = self.rng.u32(..self.ranks.len() as u32);
        for _ in 0..self.rng.u32(1..=8) {
            let SimRank { behaviour, unposted, open, is_in_step, .. } = &self.ranks[rank as usize];
            if *is_in_step || matches!(behaviour, Behaviour::Stopped | Behaviour::Dead) {
                return;
            } else if !unposted.is_empty() && (open.is_empty() || self.rng.u32(..40) == 0) {
                self.post(rank);
            } else if !open.is_empty() && *behaviour != Behaviour::OnlyPosts {
                let position = self.rng.usize(..open.len());
                self.advance(rank, position);
            }
        }
    }

    fn node_of(&self, rank: u32) -> usize {
        self.layout.node_index_of(rank) as usize
    }

    /// Runs `act` on the share of one of the open calls of `rank`.
    fn with_share<T>(
        &mut self,
        rank: u32,
        position: usize,
        act: impl FnOnce(&mut Share, Board<'_>, &mut RankMemory<'_>) -> T,
    ) -> T {
        let node = self.node_of(rank);
        let (words, count) = (self.nodes[node].board.clone(), self.layout.ranks_of(node as u32).len() as u32);
        let own = &mut self.ranks[rank as usize];
        let (lane, share) = own.open[position].stage.as_mut().expect("the call is on the ranks' route");
        let (lane, mut share) = (*lane, share.take().expect("a rank takes one step at a time"));
        own.is_in_step = true;
        let result =
            act(&mut share, Board::new(&words, count), &mut RankMemory::new(self, rank, position, lane));
        let own = &mut self.ranks[rank as usize];
        (own.is_in_step, own.open[position].stage) = (false, Some((lane, Some(share))));
        result
    }

    fn post(&mut self, rank: u32) {
        let (node, layout) = (self.node_of(rank), self.layout.clone());
        let (index, part) = self.ranks[rank as usize].unposted.pop_front().expect("it has a call to post");
        let window = part.call.windows[Side::Table as usize];
        let table = part.call.memory[window.at..][..window.bytes as usize].chunks(size_of::<Extent>());
        let table = table.map(|entry| Extent::read_from_bytes(entry).expect("it is a whole entry")).collect();
        let mut open = OpenCall {
            index,
            part,
            table,
            stage: None,
            request: None,
            posted_memory: Vec::new(),
            carries_result: false,
            agent: None,
            is_dropped: false,
        };
        let call = open.rank_call(rank);
        let pattern = Pattern::of(&call.signature, &layout, Node(node as u32));
        let board = Board::new(&self.nodes[node].board, layout.ranks_of(node as u32).len() as u32);
        let router = &mut self.ranks[rank as usize].router;
        let lane = pattern.and_then(|pattern| {
            let is_wanted = pattern.fits(&call, &layout, LIMITS) && self.rng.u32(..self.agent_odds) != 0;
            let lane = router.route(board, is_wanted);
            router.advance(lane);
            lane
        });
        let share = lane.zip(pattern).map(|(lane, pattern)| {
            (
                lane,
                Some(Share::new(
                    &call,
                    pattern,
                    &layout,
                    lane,
                    [index as u64, 0, 0, 0],
                    index as u64,
                    LIMITS,
                )),
            )
        });
        open.stage = share;
        let position = self.ranks[rank as usize].open.len();
        self.ranks[rank as usize].open.push(open);
        let Some(pattern) = pattern.filter(|_| lane.is_some()) else {
            return self.post_descriptor(rank, position, None);
        };

        self.staged_posts += 1;
        let is_readable = self.rng.u32(..8) != 0;
        let is_last = self.with_share(rank, position, |share, board, memory| {
            let is_last = share.post(board, memory, is_readable)?;
            if !is_last || pattern != Pattern::Combine {
                return Ok(is_last);
            }
            loop {
                match share.step(board, memory, false, memory.now())? {
                    Step::Worked(_) => {}
                    Step::AwaitsPeers => memory.let_others_run(),
                    _ => return Ok(true),
                }
            }
        });
        match is_last {
            Ok(is_last) => self.post_descriptor(rank, position, Some((pattern, is_last))),
            Err(fault) => self.end(rank, position, Err(fault)),
        }
    }

    /// Does what one test of a request does, with a single step.
    fn advance(&mut self, rank: u32, position: usize) {
        let OpenCall { stage, agent, is_dropped, .. } = &self.ranks[rank as usize].open[position];
        let (has_share, agent, is_dropped) = (stage.is_some(), agent.clone(), *is_dropped);
        let step = match agent.clone() {
            Some(Err(fault)) => Err(fault),
            _ if !has_share || is_dropped => Ok(Step::Done),
            _ if self.ranks[rank as usize].behaviour == Behaviour::Drops && self.rng.u32(..6) == 0 => {
                let detached =
                    self.with_share(rank, position, |share, board, memory| share.detach(board, memory));
                let open = &mut self.ranks[rank as usize].open[position];
                open.is_dropped = true;
                open.part.call.memory.fill(0xdd);
                detached.map(|()| Step::Done)
            }
            _ => self.with_share(rank, position, |share, board, memory| {
                share.step(board, memory, agent.is_some(), memory.now())
            }),
        };
        assert!(agent.is_none() || step != Ok(Step::AwaitsPost), "the agent is done, and a post is missing");
        match step {
            Ok(Step::Done) if agent.is_some() => self.end(rank, position, Ok(())),
            Ok(_) => {}
            Err(fault) => self.end(rank, position, Err(fault)),
        }
    }

    /// Ends a call, whose memory is gone from then on.
    fn end(&mut self, rank: u32, position: usize, result: Result<(), Fault>) {
        let node = self.node_of(rank);
        let board = Board::new(&self.nodes[node].board, self.layout.ranks_of(node as u32).len() as u32);
        let own = &mut self.ranks[rank as usize];
        let OpenCall { index, part, stage, is_dropped, agent, .. } = own.open.remove(position);
        match (stage, &result) {
            (Some((lane, _)), Ok(())) => board.leave(lane, own.router.local()),
            (Some((_, share)), Err(fault)) => {
                share.expect("the rank is not in a step").withdraw(board, fault);
                if !matches!(agent, Some(Err(_))) {
                    self.world.post_control(self.now, self.team, rank, Opcode::Abort, 0);
                }
            }
            (None, _) => {}
        }
        let output =
            || part.results.iter().flat_map(|block| &part.call.memory[block.clone()]).copied().collect();
        own.results[index] = Some(result.map(|()| (!is_dropped).then(output)));
    }
}
