//! The teams of this process. One that is no longer needed waits for the next communicator of the same ranks, so
//! that a loop of dup and free does not talk to the agent.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use outboard::{Context, Team, TeamOptions};
use outboard_proto::MAX_RANKS;

use crate::abi::{Comm, MPI};
use crate::lock;
use crate::report::Reason;

/// A new communicator gets a team at once while fewer than this are in use. Each team reserves a part of the agent's
/// pool, so the rest is kept for communicators that turn out to need one.
const EAGER_TEAMS: usize = 48;
const IDLE_TEAMS: usize = 8;

struct Formed {
    /// Positive, the same on all its ranks, and never used again.
    id: i64,
    /// Their ranks in `MPI_COMM_WORLD`.
    members: Vec<c_int>,
    team: Team,
}

#[derive(Default)]
struct Stock {
    idle: Vec<Formed>,
    in_use: usize,
    ids_proposed: i64,
    refusal: Option<String>,
    is_closed: bool,
}

pub struct Teams {
    pub context: Context,
    options: TeamOptions,
    stock: Arc<Mutex<Stock>>,
}

/// The sole use of a team, by one communicator or one persistent request.
pub struct Lease {
    formed: Option<Formed>,
    has_failed: AtomicBool,
    stock: Arc<Mutex<Stock>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Perhaps,
    Now,
}

impl Teams {
    pub fn new(context: Context, options: TeamOptions) -> Self {
        Self { context, options, stock: Arc::default() }
    }

    /// A team of the ranks of an intra-communicator. It is a blocking collective call on `comm`, with the same outcome
    /// on every rank.
    pub fn lease(&self, mut comm: Comm, need: Need) -> Result<Arc<Lease>, Reason> {
        let members = comm.members().ok_or(Reason::OtherWorld)?;
        let world_rank = MPI.world.rank() as i64;
        let mut stock = lock(&self.stock);
        let matching = (0..stock.idle.len()).filter(|&index| stock.idle[index].members == members);
        let idle = matching.min_by_key(|&index| stock.idle[index].id).map(|index| stock.idle.remove(index));
        stock.ids_proposed += 1;
        let fresh_id = stock.ids_proposed * i64::from(MAX_RANKS) + world_rank;
        let is_full = need == Need::Perhaps && stock.in_use >= EAGER_TEAMS;
        drop(stock);

        // Ranks free things at different times, so a team is taken again only if all of them propose it.
        let id = idle.as_ref().map_or(0, |formed| formed.id);
        let [highest, negated_lowest, fresh_id, any_is_full] =
            comm.greatest([id, -id, fresh_id, is_full.into()]).ok_or(Reason::NoTeam)?;
        let formed = match idle.filter(|_| highest == -negated_lowest) {
            Some(formed) => formed,
            None if any_is_full != 0 => return Err(Reason::NoTeam),
            None => match self.context.team(&mut comm, &self.options) {
                Ok(team) => Formed { id: fresh_id, members, team },
                Err(error) => {
                    lock(&self.stock).refusal = Some(error.to_string());
                    return Err(Reason::NoTeam);
                }
            },
        };
        lock(&self.stock).in_use += 1;
        Ok(Arc::new(Lease { formed: Some(formed), has_failed: false.into(), stock: self.stock.clone() }))
    }

    /// Why a team last failed to form.
    pub fn refusal(&self) -> Option<String> {
        lock(&self.stock).refusal.clone()
    }

    /// Closes the idle teams, and from now on each other one as its lease ends.
    pub fn close(&self) {
        let mut stock = lock(&self.stock);
        stock.is_closed = true;
        stock.idle.clear();
    }
}

impl Lease {
    #[inline]
    pub fn team(&self) -> &Team {
        &self.formed.as_ref().expect("it is taken only by drop").team
    }

    /// Makes sure that the other ranks fail too, instead of waiting for this one.
    #[cold]
    pub fn fail(&self) {
        self.has_failed.store(true, Relaxed);
        self.team().abort();
    }

    /// Notes that the team has failed already.
    pub fn note_failure(&self) {
        self.has_failed.store(true, Relaxed);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut stock = lock(&self.stock);
        stock.in_use -= 1;
        if !stock.is_closed && !self.has_failed.load(Relaxed) {
            stock.idle.extend(self.formed.take());
        }
        if stock.idle.len() > IDLE_TEAMS {
            stock.idle.remove(0);
        }
    }
}
