//! What a client may hold, and what all the clients of one user may hold together.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use outboard_transport::link::{Caller, MemoryQuota};
use rustix::process::{Resource, getrlimit};

use crate::AttachError;

/// Twice the most files that a link takes, so that half of them stay free for peers and control connections.
const FILES_FOR_EACH_CLIENT: u64 = 10;

/// What clients may hold.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    /// Teams that one client is a rank of.
    pub teams: u32,
    /// Its requests in flight, at most `REQUEST_SLOTS`.
    pub requests: u32,
    /// Its library buffers and registered memory.
    pub memory: MemoryQuota,
    /// The clients of all users. The limit on open files may lower it.
    pub clients: u32,
    /// One user's share of those clients, and of the teams that the pool holds.
    pub user_percent: u32,
}

impl Quota {
    pub(crate) fn share_of(&self, all: u32) -> u32 {
        (u64::from(all) * u64::from(self.user_percent)).div_ceil(100) as u32
    }
}

/// Whom a client counts against. Nothing tells the user of a client on another machine, so its job stands in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Owner {
    User(u32),
    Job(String),
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(uid) => write!(f, "user {uid}"),
            Self::Job(name) => write!(f, "job {name:?}"),
        }
    }
}

type Counts = Arc<Mutex<HashMap<Owner, u32>>>;

/// Counts the clients.
pub(crate) struct Census {
    quota: Quota,
    counts: Counts,
}

/// One client's place in the census, until it is dropped.
pub(crate) struct Admission {
    pub owner: Owner,
    counts: Counts,
}

impl Census {
    pub fn new(quota: Quota) -> Self {
        Self { quota, counts: Counts::default() }
    }

    pub fn admit(&self, caller: Caller, job: &str) -> Result<Admission, AttachError> {
        let owner = match caller {
            Caller::Local { uid, .. } => Owner::User(uid),
            Caller::Remote => Owner::Job(job.into()),
        };
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most = (files / FILES_FOR_EACH_CLIENT).min(self.quota.clients.into()) as u32;
        let mut counts = self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        let held = counts.get(&owner).copied().unwrap_or(0);
        if counts.values().sum::<u32>() >= most {
            return Err(AttachError::Full { clients: most, files });
        } else if held >= self.quota.share_of(most) {
            return Err(AttachError::Share { owner: owner.to_string(), held, most });
        }
        counts.insert(owner.clone(), held + 1);
        Ok(Admission { owner, counts: self.counts.clone() })
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut counts = self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(held @ 2..) = counts.remove(&self.owner) {
            counts.insert(self.owner.clone(), held - 1);
        }
    }
}
