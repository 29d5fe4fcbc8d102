//! The I/O with the ranks: polls each client's link, sends its completions, and handles its disconnection.
//!
//! A client that has been idle for a while is *parked*: its link is armed, as if the driver slept, and is no longer
//! polled. Its next post makes the link's file descriptor readable, and the driver then polls it again.

use outboard_engine::recorder::Label;
use outboard_engine::{Outcome, WorkRequestId};
use outboard_proto::{Completion, REQUEST_SLOTS};
use outboard_transport::link::{AgentEnd, LinkError};

use crate::Driver;
use crate::handover::Absence;
use crate::memory::DeviceCopy;
use crate::poller::EventSource;
use crate::quota::ClientPermit;
use crate::team_handles::{TeamHandle, TeamHandles};

/// The secret that names a client in control calls.
pub type Token = [u8; 16];

/// The most descriptors that are taken from one client before the next client is polled.
const DESCRIPTORS_PER_POLL: usize = 64;

/// Stands for the slot of a detached close, which has given its own slot back.
pub(crate) const NO_SLOT: u16 = u16::MAX;

/// A context of the library that is attached to this driver through a host link.
pub(crate) struct AttachedClient {
    pub token: Token,
    /// The job and the user, for the teams that this client is the first to join.
    pub label: Label,
    pub permit: ClientPermit,
    /// This is `None` if the client disconnected with device copies open, which only dropping the link can stop,
    /// and until it attaches again after a handover.
    link: Option<Box<dyn AgentEnd>>,
    /// Whether the link has closed or failed. The client and its link are kept until its last request has completed:
    /// over shared memory, the host takes the closing of this end to mean that its buffers are no longer touched.
    pub is_disconnected: bool,
    pub teams: TeamHandles,
    /// The id of its process, if that is on this machine.
    pub pid: Option<i32>,
    /// Whether it understands a handover notice.
    pub follows_handovers: bool,
    /// Set from a handover until the client has attached again, and has posted again what it had open.
    pub absence: Option<Box<Absence>>,
    /// The requests that hold one of the client's slots.
    pub open_requests: u32,
    /// The parts of a team's description that have come for the client's next join.
    pub description: Vec<u8>,
    /// The closes that are under way, and whose result the client does not want.
    pub detached_closes: u32,
    pub is_parked: bool,
    /// Whether a request has completed in this parking period.
    was_active: bool,
    /// Whether none has completed since the start of the last one. Such a client is parked as soon as its link has
    /// nothing to do, which also holds after a keepalive has had it polled.
    is_idle: bool,
    /// The copies that the link's device is making.
    open_copies: Vec<WorkRequestId>,
    needs_flush: bool,
}

impl AttachedClient {
    /// A client that has no link yet.
    pub fn new(token: Token, label: Label, pid: Option<i32>, permit: ClientPermit) -> Self {
        Self {
            token,
            label,
            permit,
            link: None,
            is_disconnected: false,
            teams: TeamHandles::default(),
            pid,
            follows_handovers: false,
            absence: None,
            open_requests: 0,
            description: Vec::new(),
            detached_closes: 0,
            is_parked: false,
            was_active: true,
            is_idle: false,
            open_copies: Vec::new(),
            needs_flush: false,
        }
    }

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
        (self.needs_flush, self.was_active, self.is_idle) = (true, true, false);
        if completion.slot == NO_SLOT {
            self.detached_closes -= 1;
            return;
        }
        self.open_requests -= 1;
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
    /// Returns the client's key.
    pub(crate) fn add_client(&mut self, client: AttachedClient) -> usize {
        let key = self.io.clients.insert(client);
        self.polled_clients.push(key);
        key
    }

    /// Gives a client that has no link this one.
    pub(crate) fn connect_client(&mut self, key: usize, link: Box<dyn AgentEnd>) {
        self.unpark(key);
        if let Err(error) = self.poller.register(link.fd(), EventSource::Client(key)) {
            return self.disconnect_client(key, &LinkError::Broken(format!("cannot watch it: {error}")));
        }
        let client = &mut self.io.clients[key];
        tracing::debug!(client = key, job = client.label.job, "client attached");
        client.link = Some(link);
    }

    /// Lets whoever shows `job_token` see the teams that the client with `token` joins from now on.
    pub fn set_job_token(&mut self, token: &Token, job_token: String) {
        if let Some((_, client)) = self.io.clients.iter_mut().find(|(_, client)| client.token == *token) {
            client.label.job_token = Some(job_token);
        }
    }

    /// Marks as idle the clients that have completed no request since the last call.
    pub(crate) fn end_parking_period(&mut self) {
        for &key in &self.polled_clients {
            let client = &mut self.io.clients[key];
            client.is_idle = !std::mem::take(&mut client.was_active);
        }
    }

    pub(crate) fn park_idle_clients(&mut self) {
        self.polled_clients.retain(|&key| {
            let client = &mut self.io.clients[key];
            if client.is_idle && client.open_requests == 0 && !client.needs_flush && !client.is_disconnected {
                client.is_parked = client.arm();
                if !client.is_parked {
                    client.disarm();
                }
            }
            !client.is_parked
        });
    }

    /// Looks at the parked clients in turn, one in each call. This finds a client that has written to its ring without
    /// waking the driver, because it was stopped in the middle of a post or has overwritten the link's memory.
    pub(crate) fn check_one_parked_client(&mut self) {
        let first = std::mem::take(&mut self.next_parked_check);
        let mut parked = self.io.clients.iter_mut().filter(|(_, client)| client.is_parked);
        let Some((key, client)) = parked.find(|(key, _)| *key >= first) else { return };
        self.next_parked_check = key + 1;
        if !client.arm() {
            self.unpark(key);
        }
    }

    fn unpark(&mut self, key: usize) {
        let client = &mut self.io.clients[key];
        if std::mem::take(&mut client.is_parked) {
            client.disarm();
            self.polled_clients.push(key);
        }
    }

    /// Takes descriptors and finished copies from every link. Returns whether there were any.
    #[inline]
    pub(crate) fn poll_clients(&mut self) -> bool {
        let mut found = false;
        for index in 0..self.polled_clients.len() {
            let key = self.polled_clients[index];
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
            if self.io.clients[key].absence.is_some() {
                self.count_repeated_posts(key, 1);
            }
        }
        Ok(true)
    }

    /// Handles a link whose file descriptor is readable, or the exit of a client that has not come back from a handover.
    pub(crate) fn on_link_readable(&mut self, key: usize) {
        let Some(client) = self.io.clients.get_mut(key).filter(|client| !client.is_disconnected) else {
            return;
        };
        let Some(link) = client.live_link() else { return self.disconnect_client(key, &LinkError::Closed) };
        let serviced = link.service();
        let client = &mut self.io.clients[key];
        // A link may also wake the driver only for its own keepalives, and then the client stays parked.
        if client.is_parked && (serviced.is_err() || !client.arm()) {
            self.unpark(key);
        }
        if let Err(error) = serviced {
            // The client may have closed its teams just before it exited.
            let _ = self.take_descriptors(key, REQUEST_SLOTS);
            self.disconnect_client(key, &error);
        }
    }

    #[cold]
    pub(crate) fn disconnect_client(&mut self, key: usize, error: &LinkError) {
        self.unpark(key);
        let client = &mut self.io.clients[key];
        match error {
            LinkError::Closed => tracing::debug!(client = key, job = client.label.job, "client left"),
            _ => tracing::warn!(client = key, job = client.label.job, %error, "client dropped"),
        }
        if let Some(link) = &client.link {
            self.poller.deregister(link.fd());
        }
        // Closing an absent client's pidfd takes it out of the poller.
        (client.is_disconnected, client.needs_flush, client.absence) = (true, true, None);
        let copies = std::mem::take(&mut client.open_copies);
        if !copies.is_empty() {
            client.link = None;
        }
        for handle in client.teams.iter().map(|(handle, _)| handle).collect::<Vec<_>>() {
            let teams = &mut self.io.clients[key].teams;
            match teams.get(handle) {
                Some(&TeamHandle::Closing(member, _)) => {
                    self.engine.abandon_close(member.team, member.local, &mut self.io)
                }
                Some(&TeamHandle::Open(member)) => {
                    teams.remove(handle);
                    self.engine.rank_died(member.team, member.local, &mut self.io);
                }
                Some(TeamHandle::Ended(_)) | None => {}
            }
        }
        for work_id in copies {
            self.engine.finished(work_id, Outcome::Died, &mut self.io);
        }
    }

    /// Sends what the links have queued, and removes the disconnected clients that have no open request.
    #[inline]
    pub(crate) fn flush_clients(&mut self) {
        let before = self.io.clients.len();
        for &key in &self.polled_clients {
            let client = &mut self.io.clients[key];
            if !std::mem::take(&mut client.needs_flush) {
            } else if let Some(link) = client.live_link() {
                link.flush();
            } else if client.is_disconnected && client.open_requests == 0 && client.detached_closes == 0 {
                self.io.clients.remove(key);
            }
        }
        if self.io.clients.len() != before {
            self.polled_clients.retain(|&key| self.io.clients.contains(key));
        }
    }
}
