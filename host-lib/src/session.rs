//! A rank's connection to one driver, which is either an agent or a driver inside a rank. The session owns the host
//! link, the request slots, the registrations of library memory, the memory cache, and the detached requests.

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use outboard_driver::Token;
use outboard_proto::{Descriptor, HandoverNotice, Misuse, Opcode};
use outboard_transport::allocator::{Allocator, Contents, Region, Registrar};
use outboard_transport::link::{HostEnd, KeyLifetime, LinkError};
use outboard_transport::{MemoryHandle, Permission, Span};

use crate::cache::MemoryCache;
use crate::handover::{Follower, Journal, RETRY_PERIOD, Watcher};
use crate::settings::Settings;
use crate::staging::PinnedResources;
use crate::{Error, Result, lock};

/// The number of request slots that collectives leave free, so that teams can still be aborted and closed.
const RESERVED_SLOTS: usize = 63;
/// The slots before that of the handover notice, which is the last.
const USABLE_SLOTS: u16 = HandoverNotice::SLOT;
const TOO_MANY_REQUESTS: Error = Error::TooManyRequests { limit: USABLE_SLOTS as usize - RESERVED_SLOTS };

/// How often a close or an abort that has found no free slot looks for one again.
const SLOT_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// How long dropping a context waits for the agent to read a detached close, or to say that it has handed over instead.
const CLOSING_TIME: Duration = Duration::from_secs(3);

/// Identifies a posted request by its slot in the completion table, and by which use of that slot it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestSlot {
    pub slot: u16,
    pub generation: u32,
}

/// A request that was dropped while it ran. Its memory is freed once the agent has finished with it, and is leaked if
/// that never becomes known.
pub(crate) struct DetachedRequest {
    pub request_id: RequestSlot,
    pub pinned: PinnedResources,
    pub owned: Option<Box<dyn Any + Send + Sync>>,
    /// Dropping the context waits for the request until this time, so that the other ranks get their results.
    pub deadline: Option<Instant>,
}

struct Slots {
    /// This is a stack, so that a rank that waits for each request keeps using one cache line of the completion table.
    free: Vec<RequestSlot>,
    detached: Vec<DetachedRequest>,
    journal: Journal,
}

pub(crate) struct Session {
    pub id: u64,
    pub token: Token,
    /// The name of the agent or driver, for error messages.
    pub agent: String,
    pub link: Arc<dyn HostEnd>,
    /// A driver inside a rank has no handover, and so no follower.
    pub follower: Option<Follower>,
    watcher: Option<Watcher>,
    slots: Mutex<Slots>,
    blocks: Registrar,
    /// It is locked while the parts of a join are posted, so that those of two threads do not mix.
    pub joining: Mutex<()>,
    pub cache: MemoryCache,
}

impl Session {
    pub fn new(
        token: Token,
        agent: String,
        link: Arc<dyn HostEnd>,
        follower: Option<Follower>,
        settings: &Settings,
    ) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        // Generations start just below their limit, so that every run exercises the wrap-around.
        let free =
            (0..USABLE_SLOTS).rev().map(|slot| RequestSlot { slot, generation: u32::MAX - 2 }).collect();
        let slots = Mutex::new(Slots { free, detached: Vec::new(), journal: Journal::default() });
        let is_watched = follower.is_some() && settings.watches_for_handovers;
        Arc::new_cyclic(|session| Self {
            id: IDS.fetch_add(1, Relaxed),
            token,
            agent,
            blocks: Registrar::new(link.clone(), Allocator::global().clone()),
            link,
            follower,
            watcher: is_watched.then(|| Watcher::new(session.clone())),
            slots,
            joining: Mutex::default(),
            cache: MemoryCache::new(settings.cache_limit_bytes),
        })
    }

    /// Gives `descriptor` a request slot and posts it. `closed` is the team's flag, which posting a close sets. Nothing
    /// may be posted after that, because the agent reuses the handle of a closed team.
    #[inline]
    pub fn post(&self, descriptor: &mut Descriptor, closed: &AtomicBool) -> Result<RequestSlot> {
        self.post_into(self.current_slots(), descriptor, closed)
    }

    /// Like [`post`](Self::post), for a caller that holds a lock. It frees no detached request, and so runs none of the
    /// application's code.
    pub fn post_under_lock(&self, descriptor: &mut Descriptor, closed: &AtomicBool) -> Result<RequestSlot> {
        self.post_into(lock(&self.slots), descriptor, closed)
    }

    #[inline]
    fn post_into(
        &self,
        mut slots: MutexGuard<'_, Slots>,
        descriptor: &mut Descriptor,
        closed: &AtomicBool,
    ) -> Result<RequestSlot> {
        let is = |opcode: Opcode| descriptor.head.opcode == opcode as u8;
        let (closes, reserved) = (
            is(Opcode::Close),
            if is(Opcode::Collective) || is(Opcode::Inline) || is(Opcode::NodeStage) {
                RESERVED_SLOTS
            } else {
                0
            },
        );
        if closed.load(Relaxed) {
            return Err(Misuse::UnknownTeam.into());
        } else if slots.free.len() <= reserved {
            return Err(TOO_MANY_REQUESTS);
        }
        if let Some(watcher) = self.watcher.as_ref().filter(|_| reserved != 0) {
            watcher.start();
        }
        let has_agent = !self.is_handed_over() || self.follow(&mut slots)?;
        let request_id = slots.free.pop().expect("there is a free slot");
        (descriptor.head.slot, descriptor.head.generation) = (request_id.slot, request_id.generation);
        closed.store(closes, Relaxed);
        if self.follower.is_some() {
            slots.journal.record(descriptor);
        }
        match has_agent.then(|| self.link.post(descriptor)) {
            Some(Err(error)) if !self.is_handed_over() => Err(self.lost(&error)),
            _ => Ok(request_id),
        }
    }

    /// Whether the agent has left in a handover, and no successor has the session yet.
    #[inline]
    pub fn is_handed_over(&self) -> bool {
        self.follower.as_ref().is_some_and(Follower::is_handed_over)
    }

    /// See [`Follower::follow`].
    fn follow(&self, slots: &mut Slots) -> Result<bool> {
        self.follower.as_ref().map_or(Ok(true), |follower| follower.follow(&mut slots.journal))
    }

    /// Fails if the agent is lost. During a handover it tries to attach to the successor. It costs a system call.
    pub fn check(&self) -> Result<()> {
        if !self.is_handed_over() && self.link.check().is_ok() {
            return Ok(());
        }
        // The lock keeps other threads from starting or finishing a handover between these steps.
        let mut slots = lock(&self.slots);
        match self.follow(&mut slots)?.then(|| self.link.check()) {
            Some(Err(error)) if !self.is_handed_over() => Err(self.lost(&error)),
            _ => Ok(()),
        }
    }

    /// As [`HostEnd::sleep`]. During a handover it returns when it is time for another [`check`](Self::check).
    pub fn sleep(&self, done: &dyn Fn() -> bool, timeout: Duration) {
        if self.is_handed_over() {
            std::thread::sleep(timeout.min(RETRY_PERIOD));
        } else {
            self.link.sleep(&|| done() || self.is_handed_over(), timeout);
        }
    }

    /// The time since `start`, or since a handover last held this session's requests up if that was later.
    pub fn waited_since(&self, start: Instant) -> Duration {
        self.follower
            .as_ref()
            .and_then(Follower::last_pause)
            .map_or(start, |pause| pause.max(start))
            .elapsed()
    }

    /// Fails if a collective could not be posted now for want of a request slot.
    pub fn require_free_slot(&self) -> Result<()> {
        (self.current_slots().free.len() > RESERVED_SLOTS).then_some(()).ok_or(TOO_MANY_REQUESTS)
    }

    /// Locks the slots, after freeing those of the detached requests that are complete.
    #[inline]
    fn current_slots(&self) -> MutexGuard<'_, Slots> {
        let slots = lock(&self.slots);
        if slots.detached.is_empty() {
            return slots;
        }
        self.free_completed_detached(slots);
        lock(&self.slots)
    }

    #[inline]
    pub fn is_complete(&self, request_id: RequestSlot) -> bool {
        self.link.is_complete(request_id.slot, request_id.generation)
    }

    /// Posts an abort or a detached close, whose result nobody waits for. The agent completes these as it reads them,
    /// so if earlier ones hold all the reserved slots, this waits for the agent alone. If the agent reads none within
    /// `timeout`, the link is ended, which fails the team too. `make_progress` runs a driver inside this rank.
    pub fn post_detached(
        &self,
        mut descriptor: Descriptor,
        closed: &AtomicBool,
        timeout: Duration,
        make_progress: impl Fn(),
    ) {
        let started = Instant::now();
        let request_id = loop {
            match self.post(&mut descriptor, closed) {
                Ok(request_id) => break request_id,
                Err(Error::TooManyRequests { .. })
                    if started.elapsed() >= timeout && !self.is_handed_over() =>
                {
                    self.link.disconnect();
                    return;
                }
                Err(Error::TooManyRequests { .. }) if self.check().is_ok() => make_progress(),
                // The team has been closed, or has ended with the link.
                Err(_) => return,
            }
            std::thread::sleep(SLOT_POLL_INTERVAL);
        };
        // A close may be the process's last call, and a successor that never gets it would take the rank for dead.
        let must_arrive = descriptor.head.opcode == Opcode::Close as u8 && self.follower.is_some();
        let deadline = must_arrive.then(|| Instant::now() + CLOSING_TIME);
        self.detach(DetachedRequest { request_id, pinned: Default::default(), owned: None, deadline });
        make_progress();
        while must_arrive && self.is_handed_over() && self.check().is_ok() {
            self.sleep(&|| true, RETRY_PERIOD);
        }
    }

    /// Frees the slot of a request that is complete.
    #[inline]
    pub fn retire(&self, request_id: RequestSlot) {
        lock(&self.slots).free.push(next_use(request_id));
    }

    pub fn detach(&self, request: DetachedRequest) {
        lock(&self.slots).detached.push(request);
    }

    /// Frees the slots of the detached requests that are complete, and then their memory. The lock is released first,
    /// because freeing a region is slow, and dropping a request's buffers runs the application's code, which may post.
    #[cold]
    fn free_completed_detached(&self, mut slots: MutexGuard<'_, Slots>) {
        let complete: Vec<_> =
            slots.detached.extract_if(.., |request| self.is_complete(request.request_id)).collect();
        slots.free.extend(complete.iter().map(|request| next_use(request.request_id)));
        drop(slots);
        for request in complete {
            request.pinned.release(self);
        }
    }

    /// Returns a detached request that is still running and whose deadline has not passed.
    pub fn pending_detached_request(&self) -> Option<RequestSlot> {
        let awaited = |request: &&DetachedRequest| {
            request.deadline.is_some_and(|end| Instant::now() < end) && !self.is_complete(request.request_id)
        };
        lock(&self.slots).detached.iter().find(awaited).map(|request| request.request_id)
    }

    fn lost(&self, error: &LinkError) -> Error {
        let cause = if matches!(error, LinkError::Closed) {
            "it has exited or was killed".into()
        } else {
            error.to_string()
        };
        Error::AgentLost { agent: self.agent.clone(), cause }
    }

    /// Allocates a bounce buffer of at least `bytes`.
    pub fn take_scratch(&self, bytes: usize) -> Result<Region> {
        self.allocate(bytes, Contents::Any).map_err(Error::system("allocate a library buffer"))
    }

    /// Makes a library buffer.
    pub fn allocate(&self, bytes: usize, contents: Contents) -> std::io::Result<Region> {
        self.with_room(|| self.blocks.allocate(bytes, contents))
    }

    /// A handle that covers `span`, if that lies in a block of the allocator and can be registered.
    #[inline]
    pub fn block_handle(&self, span: Span) -> Option<MemoryHandle> {
        self.with_room(|| self.blocks.register(span)).ok()?
    }

    /// Notes that the node stage uses `span`, so that it gets huge pages as it would if the agent used it.
    pub fn note_use(&self, span: Span) {
        if self.block_handle(span).is_none() {
            self.cache.record_use(span);
        }
    }

    /// Gives the agent access to the application's own memory.
    ///
    /// # Safety
    /// As for [`HostEnd::register`].
    #[allow(unsafe_code)]
    pub unsafe fn register(
        &self,
        memory: Span,
        permission: Permission,
        lifetime: KeyLifetime,
    ) -> std::io::Result<Option<MemoryHandle>> {
        // SAFETY: the caller's promise.
        self.with_room(|| unsafe { self.link.register(memory, permission, lifetime) })
    }

    /// If `attempt` fails, for example at the quota, ends the registrations that are not in use and tries again.
    fn with_room<T>(&self, attempt: impl Fn() -> std::io::Result<T>) -> std::io::Result<T> {
        attempt().or_else(|_| {
            self.blocks.release_unused();
            self.cache.clear();
            attempt()
        })
    }
}

#[inline]
fn next_use(request_id: RequestSlot) -> RequestSlot {
    RequestSlot { generation: request_id.generation.wrapping_add(1), ..request_id }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.free_completed_detached(lock(&self.slots));
        let slots = self.slots.get_mut().unwrap_or_else(PoisonError::into_inner);
        slots.detached.retain(|request| {
            request.deadline.is_some() || request.owned.is_some() || !request.pinned.is_empty()
        });
        if !slots.detached.is_empty() && !self.link.disconnect() {
            std::mem::forget(std::mem::take(&mut slots.detached));
        }
    }
}
