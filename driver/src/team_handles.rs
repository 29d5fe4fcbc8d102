//! The handles by which one client names its teams.

use outboard_engine::RequestId;
use outboard_proto::Fault;
use slab::Slab;

use crate::teams::Membership;

/// What a handle stands for.
#[derive(Clone)]
pub(crate) enum TeamHandle {
    Open(Membership),
    /// The client has posted this close. The handle is not reused until that has ended, so that a handover finds only one
    /// team for each descriptor that it holds.
    Closing(Membership, RequestId),
    /// A team that did not survive a handover. Every request gets this fault.
    Ended(Box<Fault>),
}

#[derive(Default)]
pub(crate) struct TeamHandles {
    handles: Slab<TeamHandle>,
    closing: usize,
}

impl TeamHandles {
    #[inline]
    pub fn get(&self, handle: u32) -> Option<&TeamHandle> {
        self.handles.get(handle as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &TeamHandle)> {
        self.handles.iter().map(|(handle, team)| (handle as u32, team))
    }

    /// How many count against the client's quota.
    pub fn open_count(&self) -> usize {
        self.handles.len() - self.closing
    }

    pub fn insert(&mut self, member: Membership) -> u32 {
        self.handles.insert(TeamHandle::Open(member)) as u32
    }

    /// Frees a handle that is not closing.
    pub fn remove(&mut self, handle: u32) {
        self.handles.remove(handle as usize);
    }

    pub fn start_close(&mut self, handle: u32, member: Membership, request_id: RequestId) {
        self.handles[handle as usize] = TeamHandle::Closing(member, request_id);
        self.closing += 1;
    }

    /// Frees `handle` if the request that has just ended is its close.
    #[inline]
    pub fn on_completion(&mut self, handle: u32, request_id: RequestId) {
        if self.closing != 0
            && matches!(self.get(handle), Some(&TeamHandle::Closing(_, close)) if close == request_id)
        {
            self.handles.remove(handle as usize);
            self.closing -= 1;
        }
    }
}

/// None of the handles may be closing.
impl FromIterator<(u32, TeamHandle)> for TeamHandles {
    fn from_iter<T: IntoIterator<Item = (u32, TeamHandle)>>(handles: T) -> Self {
        Self {
            handles: handles.into_iter().map(|(handle, team)| (handle as usize, team)).collect(),
            closing: 0,
        }
    }
}
