//! Runs the [node stage](outboard_engine::node_stage) on real memory: the ranks of a node do their part of a collective
//! inside their own calls.

mod choice;
mod memory;
mod request;
mod run;
mod setup;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use outboard_engine::Node;
use outboard_engine::node_stage::{Board, Router};
use outboard_proto::{Collective, Fault};
use outboard_transport::fork::ForkDetector;
use outboard_transport::local_peer::SharedWords;

pub use self::choice::Combine;
use self::choice::{CallKind, Chooser};
pub(crate) use self::memory::PeerFiles;
use self::memory::TeamMemory;
pub(crate) use self::request::StageRequest;
use self::run::Run;
pub(crate) use self::setup::{Offer, Preparation, Readiness};
use crate::lock;
use crate::session::Session;

/// One rank's node stage for one team.
pub(crate) struct NodeStage {
    fork: ForkDetector,
    node: Node,
    local_count: u32,
    board: SharedWords,
    /// Whether every rank of the node may read the plain memory of every other.
    reads_plain_memory: bool,
    chooser: Chooser,
    /// It is locked for the whole of a post.
    router: Mutex<Router>,
    memory: Mutex<TeamMemory>,
    /// The collectives on the ranks' route that this rank may not have finished.
    runs: Mutex<Vec<Weak<Mutex<Run>>>>,
    /// How many collectives this rank has posted to the team.
    posted: AtomicU64,
}

impl NodeStage {
    fn board(&self) -> Board<'_> {
        Board::new(self.board.get(), self.local_count)
    }

    /// Whether this rank would ask for a lane for a call that has a pattern and fits one.
    pub fn wants_ranks(&self, collective: Collective, longest_bytes: u64, is_blocking: bool) -> bool {
        self.chooser.wants_ranks(CallKind::new(collective, longest_bytes), is_blocking)
    }

    /// Counts a collective that has been posted, on any route.
    #[inline]
    pub fn count_post(&self) {
        self.posted.fetch_add(1, Relaxed);
    }

    fn add_run(&self, run: &Arc<Mutex<Run>>) {
        let mut runs = lock(&self.runs);
        runs.retain(|run| run.strong_count() > 0);
        runs.push(Arc::downgrade(run));
    }

    /// Finishes this rank's share of each collective that the agent has completed. A quiesce needs this, since the agent
    /// counts those collectives as complete.
    pub fn drain(&self, session: &Session) -> Result<(), Fault> {
        let runs: Vec<_> = lock(&self.runs).iter().filter_map(Weak::upgrade).collect();
        runs.iter().try_for_each(|run| lock(run).drain(session))
    }
}
