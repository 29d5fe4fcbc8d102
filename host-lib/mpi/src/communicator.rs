//! What the layer keeps for each communicator, as an attribute that MPI deletes with it.
//!
//! Forming a team blocks, so it happens only inside calls that may: the one that makes the communicator, or failing
//! that a blocking collective. A non-blocking call that finds no team goes to MPI.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use outboard::Collective;

use crate::abi::{self, Comm, MPI, SUCCESS};
use crate::arguments::CommRank;
use crate::habits::Habits;
use crate::handle_cache::HandleCache;
use crate::lock;
use crate::policy::{Policy, Thresholds};
use crate::report::Reason;
use crate::teams::{Need, Origin, TeamLease, Teams};

/// After a team has failed to form, the communicator skips this many opportunities before it tries again.
const CHANCES_AFTER_REFUSAL: u32 = 1000;

/// Caches the attributes that were set when their communicator was made, because MPI is certain to delete those. An
/// attribute that is first set during some other call might never be deleted, since that call can come from another
/// attribute's callback while MPI is freeing the communicator.
static HANDLE_CACHE: HandleCache<Communicator> = HandleCache::new();

pub struct Communicator {
    comm: Comm,
    pub size: usize,
    descends_from_world: AtomicBool,
    thresholds: OnceLock<Box<Thresholds>>,
    pub habits: Arc<Habits>,
    /// This rank and the communicator's size, or the reason why no call on the communicator is ever offloaded.
    pub comm_rank: Result<CommRank, Reason>,
    /// Whether a call has been passed to MPI because there was no team. This and `team` change in the same way on every
    /// rank.
    wants_team: AtomicBool,
    team: Mutex<TeamStatus>,
    is_freed: AtomicBool,
}

enum TeamStatus {
    Formed(Arc<TeamLease>),
    Absent { reason: Reason, chances_to_skip: u32 },
}

pub struct Communicators {
    key: c_int,
    world: Arc<Communicator>,
    /// The communicators that have been given a team.
    with_team: Mutex<Vec<Weak<Communicator>>>,
}

impl Communicator {
    fn new(comm: Comm) -> Arc<Self> {
        let size = comm.size();
        let comm_rank = match size {
            _ if comm.is_inter() => Err(Reason::Inter),
            1 => Err(Reason::OneRank),
            _ => Ok(CommRank { rank: comm.rank(), size }),
        };
        let team = Mutex::new(TeamStatus::Absent { reason: Reason::NoTeam, chances_to_skip: 0 });
        Arc::new(Self {
            comm,
            size,
            descends_from_world: (comm == MPI.world).into(),
            thresholds: OnceLock::new(),
            habits: Arc::default(),
            comm_rank,
            wants_team: false.into(),
            team,
            is_freed: false.into(),
        })
    }

    pub fn origin(&self) -> Origin {
        if self.descends_from_world.load(Relaxed) { Origin::World } else { Origin::Unknown }
    }

    /// Records that this new communicator was made from `parent`.
    pub fn inherit_origin(&self, parent: &Self) {
        self.descends_from_world.store(parent.origin() == Origin::World, Relaxed);
    }

    /// The thresholds that apply to an intra-communicator, which depend on where its ranks are.
    #[inline(always)]
    pub fn thresholds(&self, policy: &Policy) -> &Thresholds {
        self.thresholds.get_or_init(|| policy.thresholds(self.comm, self.origin()))
    }

    /// Whether a collective's habit decides about its non-blocking calls on this communicator.
    #[inline(always)]
    pub fn depends_on_habit(&self, policy: &Policy, collective: Collective) -> bool {
        self.comm_rank.is_ok() && self.thresholds(policy).depends_on_habit(collective)
    }

    /// Follows a blocking call that MPI has completed, and returns that call's code. It may itself be a blocking collective call.
    #[inline(always)]
    pub fn review_if_due(&self, policy: &Policy, collective: Collective) -> c_int {
        if !(self.habits.counts_blocking(collective) && self.habits.count_blocking()) {
            return SUCCESS;
        }
        // An error handler may free the communicator.
        let (habits, comm) = (self.habits.clone(), self.comm);
        habits.review(policy.core_use.ranks_per_core, |own| comm.allreduce_max(own)).err().unwrap_or(SUCCESS)
    }

    /// The communicator whose error handler gets the errors. Requests may outlive their own communicator.
    pub fn error_comm(&self) -> Comm {
        if self.is_freed.load(Relaxed) { MPI.world } else { self.comm }
    }

    #[inline]
    pub fn wants_team(&self) -> bool {
        self.wants_team.load(Relaxed)
    }

    /// Returns the team if it exists, and otherwise records that one is wanted. It never blocks.
    #[inline]
    pub fn team(&self) -> Result<Arc<TeamLease>, Reason> {
        match &*lock(&self.team) {
            TeamStatus::Formed(lease) => Ok(lease.clone()),
            TeamStatus::Absent { reason, .. } => {
                self.wants_team.store(true, Relaxed);
                Err(*reason)
            }
        }
    }
}

impl Communicators {
    pub fn new() -> Self {
        unsafe extern "C" fn forget(_: Comm, _: c_int, value: *mut c_void, _: *mut c_void) -> c_int {
            // SAFETY: the value is the reference that `find` gave the attribute, and MPI deletes it once.
            let communicator = unsafe { Arc::from_raw(value.cast::<Communicator>()) };
            HANDLE_CACHE.remove(communicator.comm, Arc::as_ptr(&communicator));
            communicator.is_freed.store(true, Relaxed);
            SUCCESS
        }
        Self {
            key: abi::attribute_key(forget),
            world: Communicator::new(MPI.world),
            with_team: Mutex::default(),
        }
    }

    pub fn world(&self) -> &Arc<Communicator> {
        &self.world
    }

    /// The layer's view of `comm`, which the current MPI call is using. `None` if it is not valid.
    #[inline(always)]
    pub fn find(&self, comm: Comm) -> Option<ManuallyDrop<Arc<Communicator>>> {
        let found = match comm == MPI.world {
            true => Arc::as_ptr(&self.world),
            false => HANDLE_CACHE.get(comm).or_else(|| self.attribute(comm))?,
        };
        // SAFETY: the attribute holds a reference until the communicator is freed, which cannot be during a call on it;
        // and this borrows that reference without dropping it.
        Some(ManuallyDrop::new(unsafe { Arc::from_raw(found) }))
    }

    /// Like `find`, for a communicator that has just been made. It also adds the communicator to the handle cache.
    pub fn register_new(&self, comm: Comm) -> Option<ManuallyDrop<Arc<Communicator>>> {
        self.find(comm).inspect(|new| HANDLE_CACHE.insert(comm, Arc::as_ptr(new)))
    }

    #[inline(never)]
    fn attribute(&self, comm: Comm) -> Option<*const Communicator> {
        let (mut value, mut has) = (std::ptr::null_mut(), 0);
        if comm == MPI.no_comm || abi::PMPI_Comm_get_attr(comm, self.key, &mut value, &mut has) != SUCCESS {
            return None;
        }
        if has == 0 {
            value = Arc::into_raw(Communicator::new(comm)).cast_mut().cast();
            // SAFETY: this key's values are such references.
            unsafe { abi::PMPI_Comm_set_attr(comm, self.key, value) };
        }
        Some(value.cast())
    }

    /// Gives a communicator a team if it has none and can get one. It is a blocking collective call.
    pub fn create_team(&self, communicator: &Arc<Communicator>, teams: &Teams, need: Need) {
        communicator.wants_team.store(false, Relaxed);
        match &mut *lock(&communicator.team) {
            TeamStatus::Absent { chances_to_skip: 0, .. } if communicator.comm_rank.is_ok() => {}
            TeamStatus::Absent { chances_to_skip, .. } => {
                return *chances_to_skip = chances_to_skip.saturating_sub(1);
            }
            TeamStatus::Formed(_) => return,
        }
        let status = match teams.lease(communicator.comm, communicator.origin(), need) {
            Ok(lease) => {
                let mut with_team = lock(&self.with_team);
                with_team.retain(|other| other.strong_count() != 0);
                with_team.push(Arc::downgrade(communicator));
                TeamStatus::Formed(lease)
            }
            Err(reason) => TeamStatus::Absent {
                reason,
                chances_to_skip: if need == Need::Now { CHANCES_AFTER_REFUSAL } else { 0 },
            },
        };
        *lock(&communicator.team) = status;
    }

    /// Releases the teams of the communicators that the program never freed.
    pub fn close(&self) {
        for communicator in std::mem::take(&mut *lock(&self.with_team)).iter().filter_map(Weak::upgrade) {
            *lock(&communicator.team) =
                TeamStatus::Absent { reason: Reason::NoTeam, chances_to_skip: u32::MAX };
        }
    }
}
