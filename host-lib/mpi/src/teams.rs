//! The teams of this process. A team that is no longer needed is cached for the next communicator of the same ranks, so
//! that a loop of `MPI_Comm_dup` and `MPI_Comm_free` does not talk to the agent.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use outboard::{Context, Error, Fault, Team, TeamOptions};
use outboard_proto::MAX_RANKS;

use crate::abi::{Comm, MPI};
use crate::fallback::{CallCount, Fallbacks};
use crate::layer::Layer;
use crate::report::Reason;
use crate::{lock, sessions};

/// A new communicator gets a team at once while fewer than this are in use. Each team reserves a part of the agent's
/// pool, so the rest is kept for communicators that turn out to need one.
const EAGER_TEAMS: usize = 48;
const IDLE_TEAMS: usize = 8;

struct FormedTeam {
    /// A positive number that is the same on all the team's ranks, and is never used for another team.
    id: i64,
    /// The members' ranks in `MPI_COMM_WORLD`.
    members: Vec<c_int>,
    team: Team,
}

#[derive(Default)]
struct TeamCache {
    idle: Vec<FormedTeam>,
    in_use: usize,
    ids_proposed: i64,
    refusal: Option<String>,
    is_closed: bool,
}

pub struct Teams {
    pub context: Context,
    fallbacks: Fallbacks,
    options: TeamOptions,
    cache: Arc<Mutex<TeamCache>>,
}

/// The exclusive use of a team by one communicator or one persistent request.
pub struct TeamLease {
    formed: Option<FormedTeam>,
    has_failed: AtomicBool,
    calls: Mutex<CallCount>,
    cache: Arc<Mutex<TeamCache>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// The communicator is new, and may never make a call that is worth offloading.
    Speculative,
    /// A call is waiting for the team.
    Now,
}

/// What the layer knows of where a communicator comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// It descends from `MPI_COMM_WORLD`, and so ends with `MPI_Finalize`.
    World,
    /// It may belong to a [session](sessions).
    Unknown,
}

impl Teams {
    /// This is a blocking collective call on `MPI_COMM_WORLD`.
    pub fn new(context: Context, options: TeamOptions) -> Self {
        Self { context, fallbacks: Fallbacks::new(), options, cache: Arc::default() }
    }

    /// Returns a cached or new team of the ranks of an intra-communicator. This is a blocking collective call on
    /// `comm`, and has the same outcome on every rank.
    pub fn lease(&self, mut comm: Comm, origin: Origin, need: Need) -> Result<Arc<TeamLease>, Reason> {
        if origin == Origin::Unknown && comm.allreduce_max([sessions::any_was_opened().into()]) != Ok([0]) {
            return Err(Reason::Session);
        }
        let members = comm.members().ok_or(Reason::OtherWorld)?;
        let world_rank = MPI.world.rank() as i64;
        let mut cache = lock(&self.cache);
        let matching = (0..cache.idle.len()).filter(|&index| cache.idle[index].members == members);
        let idle = matching.min_by_key(|&index| cache.idle[index].id).map(|index| cache.idle.remove(index));
        cache.ids_proposed += 1;
        let fresh_id = cache.ids_proposed * i64::from(MAX_RANKS) + world_rank;
        let is_full = need == Need::Speculative && cache.in_use >= EAGER_TEAMS;
        drop(cache);

        // Ranks free communicators at different times, so a cached team is reused only if all ranks propose the same
        // one. A rank that has lost its agent proposes none.
        let id = idle.as_ref().filter(|_| self.context.is_connected()).map_or(0, |formed| formed.id);
        let [highest, negated_lowest, fresh_id, any_is_full] =
            comm.allreduce_max([id, -id, fresh_id, is_full.into()]).or(Err(Reason::NoTeam))?;
        let formed = match idle.filter(|_| highest == -negated_lowest && highest != 0) {
            Some(formed) => formed,
            None if any_is_full != 0 => return Err(Reason::NoTeam),
            None => match self.context.team(&mut comm, &self.options) {
                Ok(team) => FormedTeam { id: fresh_id, members, team },
                Err(error) => {
                    lock(&self.cache).refusal = Some(error.to_string());
                    return Err(Reason::NoTeam);
                }
            },
        };
        lock(&self.cache).in_use += 1;
        Ok(Arc::new(TeamLease {
            formed: Some(formed),
            has_failed: false.into(),
            calls: Mutex::default(),
            cache: self.cache.clone(),
        }))
    }

    /// Why a team last failed to form.
    pub fn refusal(&self) -> Option<String> {
        lock(&self.cache).refusal.clone()
    }

    /// Closes the cached teams. From now on, every other team is closed when its lease ends.
    pub fn close(&self) {
        let mut cache = lock(&self.cache);
        cache.is_closed = true;
        cache.idle.clear();
        self.fallbacks.close();
    }
}

impl TeamLease {
    #[inline]
    fn formed(&self) -> &FormedTeam {
        self.formed.as_ref().expect("it is taken only by drop")
    }

    #[inline]
    pub fn team(&self) -> &Team {
        &self.formed().team
    }

    /// The members' ranks in `MPI_COMM_WORLD`.
    pub fn members(&self) -> &[c_int] {
        &self.formed().members
    }

    /// Aborts the team, so that the other ranks fail too instead of waiting for this one.
    #[cold]
    pub fn fail(&self) {
        self.has_failed.store(true, Relaxed);
        self.team().abort();
    }

    /// Records that the team has already failed, so that it is not cached for reuse.
    #[cold]
    pub fn note_failure(&self, layer: &Layer, error: &Error) {
        self.has_failed.store(true, Relaxed);
        if let (Error::Fault(Fault::HandoverFailed { .. }), Some(teams)) = (error, &layer.teams) {
            teams.fallbacks.announce(self.formed().id, self.members(), &mut lock(&self.calls));
        }
    }

    /// Counts a call of the communicator that has this team, and says whether the call [goes to MPI](crate::fallback).
    #[inline]
    pub fn count_call(&self, teams: &Teams) -> Result<(), Reason> {
        let Some((number, announced)) = lock(&self.calls).count() else { return Ok(()) };
        let of_others = teams.fallbacks.most_calls_of_others(self.formed().id, self.members().len());
        if number < announced.max(of_others) { Ok(()) } else { Err(Reason::HandoverFailed) }
    }
}

impl Drop for TeamLease {
    fn drop(&mut self) {
        let mut cache = lock(&self.cache);
        cache.in_use -= 1;
        if !cache.is_closed && !self.has_failed.load(Relaxed) {
            cache.idle.extend(self.formed.take());
        }
        if cache.idle.len() > IDLE_TEAMS {
            cache.idle.remove(0);
        }
    }
}
