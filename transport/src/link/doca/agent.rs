//! The agent's end.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use outboard_proto::{BufferRef, Completion, Descriptor, MemoryKind, REQUEST_SLOTS};
use zerocopy::IntoBytes;

use super::DocaConfig;
use super::hub::Hub;
use super::mailbox::{self, Answer, MAX_REGIONS, Offer, WORD_BYTES, word};
use super::raw::{Device, Side};
use super::transfers::{Local, Purpose, Transfers};
use crate::Mapping;
use crate::link::table::Table;
use crate::link::word::{ENTRY_BYTES, load_bytes, store_bytes, words};
use crate::link::{Acceptor, AgentEnd, Caller, CopyRequest, Direction, LinkError, MemoryQuota, Reach};
use crate::transfer_id::TransferId;

/// How often the mailbox is read unasked, which fails once the client has gone. It is under the longest nap.
const PROBE_EVERY: Duration = Duration::from_millis(150);

/// Only an attach ever contends with the driver's thread for the hub.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(in crate::link) fn acceptor(config: &DocaConfig, pool: &Arc<Mapping>) -> io::Result<Box<dyn Acceptor>> {
    let device = Device::open(config, Side::Card)?;
    let (hub, pool) =
        (Arc::new(Mutex::new(Hub::new(&device)?)), Arc::new(Local::new(&device, pool.clone())?));
    Ok(Box::new(DocaAcceptor { hub: Mutex::new(hub), pool, device }))
}

struct DocaAcceptor {
    /// Replaced if it fails.
    hub: Mutex<Arc<Mutex<Hub>>>,
    pool: Arc<Local>,
    device: Arc<Device>,
}

impl Acceptor for DocaAcceptor {
    fn accept(
        &self,
        offer: &[u8],
        _: Caller,
        quota: MemoryQuota,
    ) -> io::Result<(Box<dyn AgentEnd>, Vec<u8>)> {
        let (offer, export): (Offer, _) = mailbox::decode(offer)?;
        let transfers = Transfers::new(&self.device, self.pool.clone(), offer.mailbox, export)?;
        let mut shared = lock(&self.hub);
        if lock(&shared).has_failed {
            *shared = Arc::new(Mutex::new(Hub::new(&self.device)?));
        }
        let mut hub = lock(&shared);
        let (events, window) = (hub.events.try_clone()?, hub.channel.window);
        let (seat, secret) = hub.reserve()?;
        let answer = Answer { secret, quota_bytes: quota.bytes, quota_regions: quota.regions, window };
        let client = Client {
            transfers,
            hub: shared.clone(),
            seat,
            events,
            regions: quota.regions,
            taken: mailbox::FIRST_POSITION,
            arrived: 0,
            known: 0,
            is_fetching: false,
            heard: 0,
            told: 0,
            tell_every: window.div_ceil(2).into(),
            is_exchanging: false,
            probed: Instant::now(),
            copied: Vec::with_capacity(REQUEST_SLOTS),
            ended: None,
        };
        Ok((Box::new(client), [answer.as_bytes(), hub.name.as_bytes()].concat()))
    }
}

struct Client {
    transfers: Transfers,
    hub: Arc<Mutex<Hub>>,
    seat: usize,
    events: OwnedFd,
    /// The quota, which bounds the imports.
    regions: u32,
    /// The position of the next descriptor.
    taken: u64,
    /// How many from there on are in the mirror's ring, and how many are known to be posted.
    arrived: u64,
    known: u64,
    /// Whether the next to arrive are being read from the ring.
    is_fetching: bool,
    /// Messages taken, and how many of them the host has been told of.
    heard: u64,
    told: u64,
    tell_every: u64,
    /// Whether `heard` is being written or `posted` read.
    is_exchanging: bool,
    probed: Instant,
    /// The copies that have finished and have not been reported.
    copied: Vec<TransferId>,
    ended: Option<LinkError>,
}

impl Client {
    fn mirror(&self) -> &Mapping {
        &self.transfers.mirror.mapping
    }

    fn standing(&self) -> Result<(), LinkError> {
        self.ended.clone().map_or(Ok(()), Err)
    }

    /// Does `step` unless the link has ended, and ends it if that fails.
    #[inline]
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<(), LinkError>) {
        if self.ended.is_none() {
            self.ended = step(self).err();
        }
    }

    /// Notes a value that the host's count has had, and returns how far that is past `taken`.
    fn note_posted(taken: u64, known: &mut u64, posted: u64) -> Result<u64, LinkError> {
        match posted.wrapping_sub(taken) as i64 {
            ..=0 => Ok(0),
            ahead if ahead as usize <= REQUEST_SLOTS => {
                *known = (ahead as u64).max(*known);
                Ok(ahead as u64)
            }
            _ => Err(LinkError::Broken("the client has overwritten its descriptor ring".into())),
        }
    }

    #[inline]
    fn take_messages(&mut self) -> Result<(), LinkError> {
        let mut hub = lock(&self.hub);
        let seat = hub.visit(self.seat);
        while let Some((message, len)) = seat.messages.pop_front() {
            self.heard += 1;
            let is_next = Self::note_posted(self.taken, &mut self.known, message.posted)? == self.arrived + 1;
            if is_next && !self.is_fetching && len >= WORD_BYTES + message.descriptor.used().len() {
                let entry = mailbox::ring_entry(self.taken.wrapping_add(self.arrived));
                store_bytes(words(self.mirror(), entry, len), &message.as_bytes()[..len]);
                self.arrived += 1;
            }
        }
        seat.ended.clone().map_or(Ok(()), Err)
    }

    /// Takes in the transfers that have ended, and starts those that are due.
    #[inline]
    fn advance(&mut self) -> Result<(), LinkError> {
        while let Some(purpose) = self.transfers.next_ended()? {
            match purpose {
                Purpose::Data { id, .. } => self.copied.push(id),
                Purpose::Body(slot) => self.store_word(slot),
                Purpose::Heard => self.read_posted(),
                Purpose::Posted => {
                    let posted = word(self.mirror(), mailbox::POSTED).load(Relaxed);
                    Self::note_posted(self.taken, &mut self.known, posted)?;
                    self.is_exchanging = false;
                }
                Purpose::Ring(count) => (self.arrived, self.is_fetching) = (self.arrived + count, false),
                Purpose::Word | Purpose::Listing(_) => {}
            }
        }
        if self.known > self.arrived && !self.is_fetching {
            let first = self.taken.wrapping_add(self.arrived);
            let count = (self.known - self.arrived).min(REQUEST_SLOTS as u64 - first % REQUEST_SLOTS as u64);
            let (offset, bytes) = (mailbox::ring_entry(first), count as usize * ENTRY_BYTES);
            self.transfers.mail(Purpose::Ring(count), Direction::Fetch, offset, bytes);
            self.is_fetching = true;
        }
        if self.heard - self.told >= self.tell_every && !self.is_exchanging {
            word(self.mirror(), mailbox::HEARD).store(self.heard, Relaxed);
            self.transfers.mail(Purpose::Heard, Direction::Store, mailbox::HEARD, WORD_BYTES);
            (self.told, self.is_exchanging) = (self.heard, true);
        }
        self.transfers.submit()
    }

    fn read_posted(&mut self) {
        self.transfers.mail(Purpose::Posted, Direction::Fetch, mailbox::POSTED, WORD_BYTES);
        self.is_exchanging = true;
    }

    fn store_word(&mut self, slot: u16) {
        self.transfers.mail(Purpose::Word, Direction::Store, usize::from(slot) * ENTRY_BYTES, WORD_BYTES);
    }
}

impl AgentEnd for Client {
    fn next_descriptor(&mut self, into: &mut Descriptor) -> Result<bool, LinkError> {
        if self.arrived == 0 {
            self.attempt(|this| this.take_messages().and_then(|()| this.advance()));
        }
        if self.arrived == 0 {
            return self.standing().map(|()| false);
        }
        let descriptor = mailbox::ring_entry(self.taken) + WORD_BYTES;
        load_bytes(words(self.mirror(), descriptor, size_of::<Descriptor>()), into.as_mut_bytes());
        (self.taken, self.arrived, self.known) =
            (self.taken.wrapping_add(1), self.arrived - 1, self.known - 1);
        Ok(true)
    }

    /// The key is looked up, and DOCA checks the range, when the first copy starts.
    fn reach(&mut self, buffer: &BufferRef) -> Option<Reach> {
        buffer.address.checked_add(buffer.bytes)?;
        let is_listed = buffer.kind == MemoryKind::Region as u32 && buffer.key % MAX_REGIONS < self.regions;
        is_listed.then_some(Reach::Device)
    }

    fn queue_copy(&mut self, copy: CopyRequest) {
        if copy.local.is_empty() {
            return self.copied.push(copy.id);
        }
        self.transfers.data(copy);
    }

    fn finished_copies(&mut self, tickets: &mut Vec<u32>) -> Result<(), LinkError> {
        self.attempt(Self::advance);
        tickets.extend(self.copied.drain(..).map(|id| id.0));
        // The descriptors that came before the end are read first.
        if self.arrived == 0 { self.standing() } else { Ok(()) }
    }

    /// Copies land in any order, so the word starts only once the body has landed.
    fn complete(&mut self, completion: &Completion<'_>) {
        Table::at_start_of(self.mirror()).write(completion);
        let (slot, bytes) = (completion.slot, completion.body.len());
        match bytes {
            0 => self.store_word(slot),
            _ => {
                let body = usize::from(slot) * ENTRY_BYTES + WORD_BYTES;
                self.transfers.mail(Purpose::Body(slot), Direction::Store, body, bytes);
            }
        }
    }

    fn flush(&mut self) {
        self.attempt(Self::advance);
    }

    /// A copy takes microseconds, so the driver polls while there is one.
    fn arm(&mut self) -> bool {
        if !self.transfers.is_idle() || !lock(&self.hub).arm() {
            return false;
        }
        let hub = lock(&self.hub);
        let seat = &hub.seats[self.seat];
        let is_quiet = seat.messages.is_empty() && seat.ended.is_none() && self.ended.is_none();
        is_quiet && self.known == 0 && self.copied.is_empty() && self.heard - self.told < self.tell_every
    }

    /// The handle disarms itself when it is cleared.
    fn disarm(&mut self) {}

    fn fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    fn service(&mut self) -> Result<(), LinkError> {
        lock(&self.hub).service();
        if self.probed.elapsed() > PROBE_EVERY && !self.is_exchanging {
            self.probed = Instant::now();
            self.read_posted();
        }
        self.attempt(|this| this.take_messages().and_then(|()| this.advance()));
        self.standing()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        lock(&self.hub).release(self.seat);
    }
}
