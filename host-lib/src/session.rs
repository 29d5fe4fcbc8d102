//! One link to one driver: its request slots, its scratch, and the requests that their owners have let go.

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use outboard_driver::Token;
use outboard_proto::{Descriptor, Misuse, Opcode, REQUEST_SLOTS};
use outboard_transport::link::{HostEnd, LinkError, Region};

use crate::scratch::ScratchPool;
use crate::staging::Held;
use crate::{Error, Result, lock};

/// Slots that collectives leave free, so that teams can still be aborted and closed.
const SPARE_SLOTS: usize = 64;

/// One use of a request slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub slot: u16,
    pub generation: u32,
}

/// A request that nobody waits for. What it holds is dropped once the agent is done with it, and otherwise never.
pub(crate) struct Orphan {
    pub ticket: Ticket,
    pub held: Held,
    pub owned: Option<Box<dyn Any + Send + Sync>>,
    /// Until when the context's end waits for it, so that the other ranks get their results.
    pub patience: Option<Instant>,
}

struct Slots {
    /// A stack, so that a rank that waits for each request keeps to one cache line of the table.
    free: Vec<Ticket>,
    orphans: Vec<Orphan>,
}

pub(crate) struct Session {
    pub id: u64,
    pub token: Token,
    /// What messages call the other end.
    pub agent: String,
    pub link: Arc<dyn HostEnd>,
    slots: Mutex<Slots>,
    pub scratch: ScratchPool,
}

impl Session {
    pub fn new(token: Token, agent: String, link: Arc<dyn HostEnd>) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        // Generations start just below their limit, so that every run crosses it.
        let free =
            (0..REQUEST_SLOTS as u16).rev().map(|slot| Ticket { slot, generation: u32::MAX - 2 }).collect();
        let slots = Mutex::new(Slots { free, orphans: Vec::new() });
        Arc::new(Self {
            id: IDS.fetch_add(1, Relaxed),
            token,
            agent,
            link,
            slots,
            scratch: ScratchPool::new(),
        })
    }

    /// Posts on a team unless it is `closed`, which a close sets. The agent reuses a closed team's handle.
    #[inline]
    pub fn post(&self, descriptor: &mut Descriptor, closed: &AtomicBool) -> Result<Ticket> {
        let is = |opcode: Opcode| descriptor.head.opcode == opcode as u8;
        let (closes, spare) =
            (is(Opcode::Close), if is(Opcode::Collective) || is(Opcode::Inline) { SPARE_SLOTS } else { 0 });
        let mut slots = lock(&self.slots);
        if !slots.orphans.is_empty() {
            self.reap(slots);
            slots = lock(&self.slots);
        }
        if closed.load(Relaxed) {
            return Err(Misuse::UnknownTeam.into());
        } else if slots.free.len() <= spare {
            return Err(Error::TooManyRequests { limit: REQUEST_SLOTS - SPARE_SLOTS });
        }
        let ticket = slots.free.pop().expect("there is a free slot");
        (descriptor.head.slot, descriptor.head.generation) = (ticket.slot, ticket.generation);
        closed.store(closes, Relaxed);
        self.link.post(descriptor).map_err(|error| self.lost(&error))?;
        Ok(ticket)
    }

    #[inline]
    pub fn is_complete(&self, ticket: Ticket) -> bool {
        self.link.is_complete(ticket.slot, ticket.generation)
    }

    /// Frees the slot of a request that is complete.
    #[inline]
    pub fn retire(&self, ticket: Ticket) {
        lock(&self.slots).free.push(next_use(ticket));
    }

    pub fn adopt(&self, orphan: Orphan) {
        lock(&self.slots).orphans.push(orphan);
    }

    /// Frees the slots of the detached requests that are complete, and then their memory. The lock is released first,
    /// because freeing a region is slow, and dropping a request's buffers runs the application's code, which may post.
    #[cold]
    fn reap(&self, mut slots: MutexGuard<'_, Slots>) {
        let complete: Vec<_> =
            slots.orphans.extract_if(.., |orphan| self.is_complete(orphan.ticket)).collect();
        slots.free.extend(complete.iter().map(|orphan| next_use(orphan.ticket)));
        drop(slots);
        for orphan in complete {
            orphan.held.release(self);
        }
    }

    /// An orphan that is still worth waiting for.
    pub fn awaited_orphan(&self) -> Option<Ticket> {
        let awaited = |orphan: &&Orphan| {
            orphan.patience.is_some_and(|end| Instant::now() < end) && !self.is_complete(orphan.ticket)
        };
        lock(&self.slots).orphans.iter().find(awaited).map(|orphan| orphan.ticket)
    }

    pub fn lost(&self, error: &LinkError) -> Error {
        let cause = if matches!(error, LinkError::Closed) {
            "it has exited or was killed".into()
        } else {
            error.to_string()
        };
        Error::AgentLost { agent: self.agent.clone(), cause }
    }

    /// Takes a region of at least `bytes` from the scratch pool, to which the caller must return it.
    pub fn take_scratch(&self, bytes: usize) -> Result<Region> {
        self.scratch
            .take(bytes, |bytes| self.allocate(bytes))
            .map_err(Error::system("allocate a library buffer"))
    }

    /// Makes a library buffer. If that fails, for example at the quota, it frees the idle scratch and tries again.
    pub fn allocate(&self, bytes: usize) -> std::io::Result<Region> {
        self.link.allocate(bytes).or_else(|_| {
            self.scratch.clear();
            self.link.allocate(bytes)
        })
    }
}

#[inline]
fn next_use(ticket: Ticket) -> Ticket {
    Ticket { generation: ticket.generation.wrapping_add(1), ..ticket }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.reap(lock(&self.slots));
        let slots = self.slots.get_mut().unwrap_or_else(PoisonError::into_inner);
        slots
            .orphans
            .retain(|orphan| orphan.patience.is_some() || orphan.owned.is_some() || !orphan.held.is_empty());
        if !slots.orphans.is_empty() && !self.link.sever() {
            std::mem::forget(std::mem::take(&mut slots.orphans));
        }
    }
}
