//! Sets up the node stage while a team forms. A node has one only if all its ranks can share memory; otherwise its
//! agent does everything, with the same results.

use std::os::fd::RawFd;
use std::sync::{Arc, LazyLock, Mutex};

use outboard_engine::node_stage::{Board, MAX_LOCAL_RANKS, Router};
use outboard_engine::{LocalRank, Node};
use outboard_proto::Opcode;
use outboard_transport::local_peer::{PeerProcess, SparseFile};
use serde::{Deserialize, Serialize};

use super::choice::Chooser;
use super::memory::TeamMemory;
use super::{Combine, NodeStage};
use crate::context::ContextState;
use crate::team::TeamState;

/// The word by which peers recognise this process.
static MARK: LazyLock<u64> = LazyLock::new(|| getrandom::u64().unwrap_or_default());

/// What a rank that wants a node stage tells the other ranks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// Ranks can share memory only if this is the same. It stands for the machine, the pid namespace and the user.
    neighbourhood: u64,
    process: (i32, u64, u64),
    /// The rank's file for the board and the scratch. That of a node's lowest rank is used.
    file: (RawFd, u64),
}

impl Offer {
    fn process(&self) -> PeerProcess {
        let (pid, mark_address, mark) = self.process;
        PeerProcess { pid, mark_address, mark }
    }
}

/// How far one rank's set-up has come. A node has the least of its ranks'.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Readiness {
    NoStage,
    /// The rank can map its peers' library memory, but may not read their plain memory.
    SharesFiles,
    ReadsPlainMemory,
}

/// One rank's state between the exchanges of a formation.
pub(crate) struct Preparation {
    combine: Combine,
    /// The file stays open until the formation ends, since peers open it through this rank's descriptor.
    own: Option<(SparseFile, Offer)>,
    stage: Option<NodeStage>,
}

/// This rank's node, and its ranks.
fn local_ranks(team: &TeamState) -> (Node, &[u32]) {
    let node = team.layout.node_index_of(team.rank);
    (Node(node), team.layout.ranks_of(node))
}

impl Preparation {
    pub fn new(context: &ContextState, combine: Combine) -> Self {
        let make_offer = || {
            let (file, own) = (SparseFile::create().ok()?, PeerProcess::own(&MARK));
            let namespace = std::fs::read_link("/proc/self/ns/pid").ok()?;
            let neighbourhood =
                crate::context::hash((context.machine, namespace, rustix::process::geteuid()));
            let offer = Offer {
                neighbourhood,
                process: (own.pid, own.mark_address, own.mark),
                file: file.name().ok()?,
            };
            Some((file, offer))
        };
        let is_wanted = combine != Combine::Agent && context.driver_knows(Opcode::NodeStage);
        Self { combine, own: is_wanted.then(make_offer).flatten(), stage: None }
    }

    pub fn offer(&self) -> Option<Offer> {
        self.own.as_ref().map(|(_, offer)| *offer)
    }

    /// Maps the node's board. `offer_of` gives the offer of each rank of `team`.
    pub fn open(&mut self, team: &TeamState, offer_of: impl Fn(u32) -> Option<Offer>) -> Readiness {
        self.stage = self.try_open(team, offer_of);
        match &self.stage {
            None => Readiness::NoStage,
            Some(stage) if stage.reads_plain_memory => Readiness::ReadsPlainMemory,
            Some(_) => Readiness::SharesFiles,
        }
    }

    fn try_open(&self, team: &TeamState, offer_of: impl Fn(u32) -> Option<Offer>) -> Option<NodeStage> {
        let ((node, ranks), own) = (local_ranks(team), self.offer()?);
        let local_count = Some(ranks.len() as u32).filter(|count| (2..=MAX_LOCAL_RANKS).contains(count))?;
        let neighbour = |&rank: &u32| offer_of(rank).filter(|offer| offer.neighbourhood == own.neighbourhood);
        let offers: Vec<Offer> = ranks.iter().map(neighbour).collect::<Option<_>>()?;
        let peers: Vec<PeerProcess> = offers.iter().map(Offer::process).collect();
        let file = SparseFile::open(&peers[0], offers[0].file).ok()?;
        let board = file.map_words(Board::word_count(local_count)).ok()?;
        let (local, has_other_nodes) =
            (LocalRank(team.layout.local_of(team.rank)), team.layout.node_count() > 1);
        let reads_plain_memory = peers.iter().all(PeerProcess::is_readable);
        let memory = TeamMemory::new(file, peers, local, team.context.peer_files.clone());
        // Between nodes, the agent fetches from the scratch and stores to it.
        if has_other_nodes && team.session.link.plain_access().is_err() {
            return None;
        }
        Some(NodeStage {
            fork: team.context.fork,
            node,
            local_count,
            board,
            reads_plain_memory,
            chooser: Chooser::new(self.combine, local_count, has_other_nodes, team.context.link() == "shm"),
            router: Mutex::new(Router::new(local)),
            memory: Mutex::new(memory),
            runs: Mutex::default(),
            posted: 0.into(),
        })
    }

    /// Gives `team` its node stage if every rank of the node is ready for one.
    pub fn finish(self, team: &TeamState, readiness_of: impl Fn(u32) -> Readiness) {
        let least = local_ranks(team).1.iter().map(|&rank| readiness_of(rank)).min();
        if let (Some(stage), Some(least @ (Readiness::SharesFiles | Readiness::ReadsPlainMemory))) =
            (self.stage, least)
        {
            let reads_plain_memory = least == Readiness::ReadsPlainMemory;
            team.node_stage.get_or_init(|| Arc::new(NodeStage { reads_plain_memory, ..stage }));
        }
    }
}
