//! The I/O with the ranks: polls each client's link, sends its completions, and handles its disconnection.

use outboard_engine::{Outcome, WorkRequestId};
use outboard_proto::{Completion, REQUEST_SLOTS};
use outboard_transport::link::{AgentEnd, LinkError};
use slab::Slab;

use crate::Driver;
use crate::memory::DeviceCopy;
use crate::poller::EventSource;
use crate::quota::ClientPermit;
use crate::teams::Membership;

/// The secret that names a client in control calls.
pub type Token = [u8; 16];

/// The most descriptors that are taken from one client before the next client is polled.
const DESCRIPTORS_PER_POLL: usize = 64;

/// A context of the library that is attached to this driver through a host link.
pub(crate) struct AttachedClient {
    pub token: Token,
    pub job: String,
    /// The client's user id, if it is on this machine.
    pub user: Option<u32>,
    pub permit: ClientPermit,
    /// This is `None` if the client disconnected with device copies open, which only dropping the link can stop.
    link: Option<Box<dyn AgentEnd>>,
    /// Whether the link has closed or failed. The client and its link are kept until its last request has completed:
    /// over shared memory, the host takes the closing of this end to mean that its buffers are no longer touched.
    pub is_disconnected: bool,
    /// Indexed by the handle that the client's descriptors give for the team.
    pub memberships: Slab<Membership>,
    /// The memberships whose close is under way, each with the request slot of that close.
    pub closing: Vec<(u16, Membership)>,
    pub open_requests: u32,
    /// The parts of a team's description that have come for the client's next join.
    pub description: Vec<u8>,
    /// The copies that the link's device is making.
    open_copies: Vec<WorkRequestId>,
    needs_flush: bool,
}

impl AttachedClient {
    #[inline]
    pub fn live_link(&mut self) -> Option<&mut (dyn AgentEnd + 'static)> {
        self.link.as_deref_mut().filter(|_| !self.is_disconnected)
    }

    #[inline]
    pub fn start_copy(&mut self, work_id: WorkRequestId, copy: DeviceCopy) -> Outcome {
        let Some(link) = self.live_link() else { return Outcome::Died };
        copy.start(link, work_id);
        self.open_copies.push(work_id);
        self.needs_flush = true;
        Outcome::Pending
    }

    #[inline]
    pub fn complete(&mut self, completion: &Completion<'_>) {
        self.open_requests -= 1;
        self.closing.retain(|&(slot, _)| slot != completion.slot);
        self.needs_flush = true;
        if let Some(link) = self.live_link() {
            link.complete(completion);
        }
    }

    /// Prepares the link for the driver to sleep. Returns false if there is work already.
    pub fn arm(&mut self) -> bool {
        self.live_link().is_none_or(|link| link.arm())
    }

    pub fn disarm(&mut self) {
        if let Some(link) = self.live_link() {
            link.disarm();
        }
    }
}

impl Driver {
    pub(crate) fn add_client(
        &mut self,
        token: Token,
        link: Box<dyn AgentEnd>,
        job: String,
        user: Option<u32>,
        permit: ClientPermit,
    ) {
        let entry = self.io.clients.vacant_entry();
        if let Err(error) = self.poller.register(link.fd(), EventSource::Client(entry.key())) {
            return tracing::error!(%error, job, "cannot watch a new client");
        }
        tracing::debug!(client = entry.key(), job, "client attached");
        entry.insert(AttachedClient {
            token,
            job,
            user,
            permit,
            link: Some(link),
            is_disconnected: false,
            memberships: Slab::new(),
            closing: Vec::new(),
            open_requests: 0,
            description: Vec::new(),
            open_copies: Vec::new(),
            needs_flush: false,
        });
        self.refresh_client_keys();
    }

    fn refresh_client_keys(&mut self) {
        self.client_keys.clear();
        self.client_keys.extend(self.io.clients.iter().map(|(key, _)| key));
    }

    /// Takes descriptors and finished copies from every link. Returns whether there were any.
    #[inline]
    pub(crate) fn poll_clients(&mut self) -> bool {
        let mut found = false;
        for index in 0..self.client_keys.len() {
            let key = self.client_keys[index];
            match self
                .take_copies(key)
                .and_then(|copies| Ok(self.take_descriptors(key, DESCRIPTORS_PER_POLL)? | copies))
            {
                Ok(any) => found |= any,
                Err(error) => {
                    self.disconnect_client(key, &error);
                    found = true;
                }
            }
        }
        found
    }

    #[inline]
    fn take_copies(&mut self, key: usize) -> Result<bool, LinkError> {
        let client = &mut self.io.clients[key];
        let Some(link) = client.link.as_deref_mut().filter(|_| !client.open_copies.is_empty()) else {
            return Ok(false);
        };
        self.finished_copies.clear();
        link.finished_copies(&mut self.finished_copies)?;
        client.open_copies.retain(|work_id| !self.finished_copies.contains(work_id));
        for &work_id in &self.finished_copies {
            self.engine.finished(work_id, Outcome::Done, &mut self.io);
        }
        Ok(!self.finished_copies.is_empty())
    }

    #[inline]
    fn take_descriptors(&mut self, key: usize, limit: usize) -> Result<bool, LinkError> {
        for taken in 0..limit {
            let Some(link) = self.io.clients[key].live_link() else { return Ok(false) };
            if !link.next_descriptor(&mut self.descriptor)? {
                return Ok(taken > 0);
            }
            self.on_descriptor(key)?;
        }
        Ok(true)
    }

    /// Handles a link whose file descriptor is readable.
    pub(crate) fn on_link_readable(&mut self, key: usize) {
        let Some(link) = self.io.clients.get_mut(key).and_then(AttachedClient::live_link) else { return };
        if let Err(error) = link.service() {
            // The client may have closed its teams just before it exited.
            let _ = self.take_descriptors(key, REQUEST_SLOTS);
            self.disconnect_client(key, &error);
        }
    }

    #[cold]
    fn disconnect_client(&mut self, key: usize, error: &LinkError) {
        let client = &mut self.io.clients[key];
        match error {
            LinkError::Closed => tracing::debug!(client = key, job = client.job, "client left"),
            _ => tracing::warn!(client = key, job = client.job, %error, "client dropped"),
        }
        if let Some(link) = &client.link {
            self.poller.deregister(link.fd());
        }
        (client.is_disconnected, client.needs_flush) = (true, true);
        let (copies, memberships) =
            (std::mem::take(&mut client.open_copies), std::mem::take(&mut client.memberships));
        if !copies.is_empty() {
            client.link = None;
        }
        while let Some((_, member)) = self.io.clients[key].closing.pop() {
            self.engine.abandon_close(member.team, member.local, &mut self.io);
        }
        for (_, member) in memberships {
            self.engine.rank_died(member.team, member.local, &mut self.io);
        }
        for work_id in copies {
            self.engine.finished(work_id, Outcome::Died, &mut self.io);
        }
    }

    /// Sends what the links have queued, and removes the disconnected clients that have no open request.
    #[inline]
    pub(crate) fn flush_clients(&mut self) {
        let before = self.io.clients.len();
        for &key in &self.client_keys {
            let client = &mut self.io.clients[key];
            if !std::mem::take(&mut client.needs_flush) {
            } else if let Some(link) = client.live_link() {
                link.flush();
            } else if client.open_requests == 0 {
                self.io.clients.remove(key);
            }
        }
        if self.io.clients.len() != before {
            self.refresh_client_keys();
        }
    }
}
