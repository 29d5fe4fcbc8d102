//! What the layer keeps for each communicator, as an attribute that MPI deletes with it.
//!
//! Forming a team blocks, so it happens only inside calls that may: the one that makes the communicator, or failing
//! that a blocking collective. A non-blocking call that finds no team goes to MPI.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use crate::abi::{self, Comm, MPI, SUCCESS};
use crate::arguments::Seat;
use crate::known::Known;
use crate::lock;
use crate::report::Reason;
use crate::teams::{Lease, Need, Teams};

/// After a refusal, this many chances to form a team are let go.
const CHANCES_AFTER_REFUSAL: u32 = 1000;

/// The attributes that are certain to be deleted. One that is first set during some other call may not be: that call
/// can come from another attribute's callback, while MPI is freeing the communicator.
static KNOWN: Known<Communicator> = Known::new();

pub struct Communicator {
    comm: Comm,
    /// Or why nothing on it is ever offloaded.
    pub seat: Result<Seat, Reason>,
    /// Whether a call has gone to MPI for want of a team. This and `team` change alike on every rank.
    wants_team: AtomicBool,
    team: Mutex<Standing>,
    is_freed: AtomicBool,
}

enum Standing {
    Formed(Arc<Lease>),
    Absent { reason: Reason, chances_to_skip: u32 },
}

pub struct Communicators {
    key: c_int,
    world: Arc<Communicator>,
    /// Those that have had a team.
    equipped: Mutex<Vec<Weak<Communicator>>>,
}

impl Communicator {
    fn new(comm: Comm) -> Arc<Self> {
        let seat = match comm.size() {
            _ if comm.is_inter() => Err(Reason::Inter),
            1 => Err(Reason::OneRank),
            size => Ok(Seat { rank: comm.rank(), size }),
        };
        let team = Mutex::new(Standing::Absent { reason: Reason::NoTeam, chances_to_skip: 0 });
        Arc::new(Self { comm, seat, wants_team: false.into(), team, is_freed: false.into() })
    }

    /// Where its errors go. Requests may outlive it.
    pub fn error_comm(&self) -> Comm {
        if self.is_freed.load(Relaxed) { MPI.world } else { self.comm }
    }

    #[inline]
    pub fn wants_team(&self) -> bool {
        self.wants_team.load(Relaxed)
    }

    /// Its team, without blocking.
    #[inline]
    pub fn team(&self) -> Result<Arc<Lease>, Reason> {
        match &*lock(&self.team) {
            Standing::Formed(lease) => Ok(lease.clone()),
            Standing::Absent { reason, .. } => {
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
            KNOWN.remove(communicator.comm, Arc::as_ptr(&communicator));
            communicator.is_freed.store(true, Relaxed);
            SUCCESS
        }
        Self {
            key: abi::attribute_key(forget),
            world: Communicator::new(MPI.world),
            equipped: Mutex::default(),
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
            false => KNOWN.get(comm).or_else(|| self.attribute(comm))?,
        };
        // SAFETY: the attribute holds a reference until the communicator is freed, which cannot be during a call on it;
        // and this borrows that reference without dropping it.
        Some(ManuallyDrop::new(unsafe { Arc::from_raw(found) }))
    }

    /// Like `find`, for a communicator that has just been made. From now on it is found quickly.
    pub fn adopt(&self, comm: Comm) -> Option<ManuallyDrop<Arc<Communicator>>> {
        self.find(comm).inspect(|new| KNOWN.insert(comm, Arc::as_ptr(new)))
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
    pub fn equip(&self, communicator: &Arc<Communicator>, teams: &Teams, need: Need) {
        communicator.wants_team.store(false, Relaxed);
        match &mut *lock(&communicator.team) {
            Standing::Absent { chances_to_skip: 0, .. } if communicator.seat.is_ok() => {}
            Standing::Absent { chances_to_skip, .. } => {
                return *chances_to_skip = chances_to_skip.saturating_sub(1);
            }
            Standing::Formed(_) => return,
        }
        let standing = match teams.lease(communicator.comm, need) {
            Ok(lease) => {
                let mut equipped = lock(&self.equipped);
                equipped.retain(|other| other.strong_count() != 0);
                equipped.push(Arc::downgrade(communicator));
                Standing::Formed(lease)
            }
            Err(reason) => Standing::Absent {
                reason,
                chances_to_skip: if need == Need::Now { CHANCES_AFTER_REFUSAL } else { 0 },
            },
        };
        *lock(&communicator.team) = standing;
    }

    /// Takes the teams of the communicators that were never freed.
    pub fn close(&self) {
        for communicator in std::mem::take(&mut *lock(&self.equipped)).iter().filter_map(Weak::upgrade) {
            *lock(&communicator.team) =
                Standing::Absent { reason: Reason::NoTeam, chances_to_skip: u32::MAX };
        }
    }
}
