//! What a client may hold, and what all the clients of one user may hold together.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use outboard_transport::link::{Caller, MemoryQuota};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::AttachError;

/// Each client is budgeted more than the six file descriptors that a link may take, so that 40% of the process's
/// limit stays free for fabric and control connections.
const FILES_FOR_EACH_CLIENT: u64 = 10;

/// What clients may hold.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    /// The most teams that one client may be a rank of.
    pub teams: u32,
    /// The most requests that one client may have in flight, which cannot exceed `REQUEST_SLOTS`.
    pub requests: u32,
    /// The limits on one client's library buffers and registered memory.
    pub memory: MemoryQuota,
    /// The most clients of all users together. The limit on open files may lower it.
    pub clients: u32,
    /// One user's share of those clients, and of the teams that the pool holds.
    pub user_percent: u32,
}

impl Quota {
    pub(crate) fn share_of(&self, all: u32) -> u32 {
        (u64::from(all) * u64::from(self.user_percent)).div_ceil(100) as u32
    }
}

/// Whose share a client counts against. The user of a client on another machine is unknown, so its job name is used.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum QuotaOwner {
    User(u32),
    Job(String),
}

impl fmt::Display for QuotaOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(uid) => write!(f, "user {uid}"),
            Self::Job(name) => write!(f, "job {name:?}"),
        }
    }
}

type CountsByOwner = Arc<Mutex<HashMap<QuotaOwner, u32>>>;

/// Counts the attached clients of each owner, and refuses those beyond the quota.
pub(crate) struct ClientCounts {
    quota: Quota,
    counts: CountsByOwner,
}

/// Counts as one client in the [`ClientCounts`] until it is dropped.
pub(crate) struct ClientPermit {
    pub owner: QuotaOwner,
    counts: CountsByOwner,
}

impl ClientCounts {
    pub fn new(quota: Quota) -> Self {
        Self { quota, counts: CountsByOwner::default() }
    }

    /// The most clients of all users together, and the limit on open files from which that may follow.
    pub fn limits(&self) -> (u32, u64) {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        ((files / FILES_FOR_EACH_CLIENT).min(self.quota.clients.into()) as u32, files)
    }

    pub fn admit(&self, caller: Caller, job: &str) -> Result<ClientPermit, AttachError> {
        let owner = match caller {
            Caller::Local { uid, .. } => QuotaOwner::User(uid),
            Caller::Remote => QuotaOwner::Job(job.into()),
        };
        let (most, files) = self.limits();
        let mut counts = self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        let held = counts.get(&owner).copied().unwrap_or(0);
        if counts.values().sum::<u32>() >= most {
            return Err(AttachError::Full { clients: most, files });
        } else if held >= self.quota.share_of(most) {
            return Err(AttachError::Share { owner: owner.to_string(), held, most });
        }
        counts.insert(owner.clone(), held + 1);
        Ok(ClientPermit { owner, counts: self.counts.clone() })
    }

    /// Counts a client that the agent's predecessor has admitted, whatever the quota is now.
    pub fn take_over(&self, owner: QuotaOwner) -> ClientPermit {
        *self.counts.lock().unwrap_or_else(PoisonError::into_inner).entry(owner.clone()).or_default() += 1;
        ClientPermit { owner, counts: self.counts.clone() }
    }
}

impl Drop for ClientPermit {
    fn drop(&mut self) {
        let mut counts = self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(held @ 2..) = counts.remove(&self.owner) {
            counts.insert(self.owner.clone(), held - 1);
        }
    }
}
