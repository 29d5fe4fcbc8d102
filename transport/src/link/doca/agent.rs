//! The agent's end of the `doca` link.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use outboard_proto::{BufferRef, Completion, Descriptor, MemoryKind, REQUEST_SLOTS};
use zerocopy::IntoBytes;

use super::DocaConfig;
use super::dma_queue::{CardMemory, CopyPurpose, DmaQueue};
use super::mailbox::{self, DocaAnswer, DocaOffer, MAX_REGIONS, WORD_BYTES, word};
use super::raw::{OpenDevice, Side};
use super::server::{LinkServer, Reservation, ServerAddress, ServerHandle};
use crate::Mapping;
use crate::MemoryHandle;
use crate::direct::{DirectKey, KeyMaker};
use crate::link::table::Table;
use crate::link::word::{ENTRY_BYTES, load_bytes, store_bytes, words};
use crate::link::{
    Acceptor, AgentEnd, BufferRefusal, Caller, CopyRequest, Direction, LinkError, MemoryQuota, SharedEnd,
};
use outboard_proto::WorkRequestId;

pub(in crate::link) fn acceptor(config: &DocaConfig, pool: &Arc<Mapping>) -> io::Result<Box<dyn Acceptor>> {
    let device = OpenDevice::open(config, Side::Card)?;
    let ((server, handle), pool) =
        (LinkServer::new(&device)?, Arc::new(CardMemory::new(&device, pool.clone())?));
    let unclaimed_server = Mutex::new(Some(server));
    Ok(Box::new(DocaAcceptor { unclaimed_server, server: handle, pool, device, expects_direct_keys: false }))
}

struct DocaAcceptor {
    /// The server until the driver has taken it.
    unclaimed_server: Mutex<Option<LinkServer>>,
    server: ServerHandle,
    pool: Arc<CardMemory>,
    device: Arc<OpenDevice>,
    expects_direct_keys: bool,
}

impl Acceptor for DocaAcceptor {
    fn take_shared_end(&mut self) -> Option<Box<dyn SharedEnd>> {
        Some(Box::new(self.unclaimed_server.get_mut().ok()?.take()?))
    }

    fn hint(&self) -> Option<Vec<u8>> {
        self.expects_direct_keys.then(|| mailbox::WANTS_RDMA_ACCESS.into())
    }

    fn expect_direct_keys(&mut self) {
        self.expects_direct_keys = true;
    }

    fn accept(
        &self,
        offer: &[u8],
        _: Caller,
        quota: MemoryQuota,
    ) -> io::Result<(Box<dyn AgentEnd>, Vec<u8>)> {
        let (offer, export): (DocaOffer, _) = mailbox::decode(offer)?;
        let dma_queue = DmaQueue::new(&self.device, self.pool.clone(), offer.mailbox, export)?;
        let (reservation, secret, ServerAddress { name, window }) = self.server.reserve(&self.device)?;
        let answer = DocaAnswer { secret, quota_bytes: quota.bytes, quota_regions: quota.regions, window };
        let client = DocaAgentEnd {
            dma_queue,
            reservation,
            regions: quota.regions,
            taken: mailbox::FIRST_POSITION,
            arrived: 0,
            known: 0,
            is_fetching: false,
            received: 0,
            acknowledged: 0,
            acknowledge_every: window.div_ceil(2).into(),
            is_exchanging: false,
            needs_exchange: false,
            finished: Vec::with_capacity(REQUEST_SLOTS),
            ended: None,
        };
        Ok((Box::new(client), [answer.as_bytes(), name.as_bytes()].concat()))
    }
}

struct DocaAgentEnd {
    dma_queue: DmaQueue,
    reservation: Reservation,
    /// The client's quota of regions, which bounds the number of imported memory maps.
    regions: u32,
    /// The position of the next descriptor.
    taken: u64,
    /// How many descriptors from `taken` on are in the mirror's ring, and how many the host is known to have posted.
    arrived: u64,
    known: u64,
    /// Whether a DMA read of the descriptors after those that have arrived is under way.
    is_fetching: bool,
    /// The number of messages received, and the last such number that was written to the host's mailbox.
    received: u64,
    acknowledged: u64,
    acknowledge_every: u64,
    /// Whether `received` is being written or `posted` read.
    is_exchanging: bool,
    /// Whether to do that again soon, even if few messages have come.
    needs_exchange: bool,
    /// The copies that have finished and have not been reported.
    finished: Vec<WorkRequestId>,
    ended: Option<LinkError>,
}

impl DocaAgentEnd {
    fn mirror(&self) -> &Mapping {
        &self.dma_queue.mirror.mapping
    }

    fn status(&self) -> Result<(), LinkError> {
        self.ended.clone().map_or(Ok(()), Err)
    }

    /// Does `step` unless the link has ended, and ends it if that fails.
    #[inline]
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<(), LinkError>) {
        if self.ended.is_none() {
            self.ended = step(self).err();
        }
    }

    /// Raises `known` from a value of the host's `posted`, which may be stale. Returns how far that is past `taken`.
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
        let inbox = &*self.reservation.inbox;
        // The first test spares an empty queue the fence in `pop`.
        while !inbox.messages.is_empty()
            && let Some((message, len)) = inbox.messages.pop()
        {
            self.received += 1;
            let is_next = Self::note_posted(self.taken, &mut self.known, message.posted)? == self.arrived + 1;
            if is_next && !self.is_fetching && len >= WORD_BYTES + message.descriptor.used().len() {
                let entry = mailbox::ring_entry(self.taken.wrapping_add(self.arrived));
                store_bytes(words(self.mirror(), entry, len), &message.as_bytes()[..len]);
                self.arrived += 1;
            }
        }
        inbox.ended.get().cloned().map_or(Ok(()), Err)
    }

    /// Handles the copies that have finished, and starts those that are due.
    #[inline]
    fn advance(&mut self) -> Result<(), LinkError> {
        while let Some(purpose) = self.dma_queue.next_finished()? {
            match purpose {
                CopyPurpose::Data { id, .. } => self.finished.push(id),
                CopyPurpose::Body(slot) => self.store_word(slot),
                CopyPurpose::Received => self.read_posted(),
                CopyPurpose::Posted => {
                    let posted = word(self.mirror(), mailbox::POSTED).load(Relaxed);
                    Self::note_posted(self.taken, &mut self.known, posted)?;
                    self.is_exchanging = false;
                }
                CopyPurpose::Ring(count) => {
                    (self.arrived, self.is_fetching, self.needs_exchange) =
                        (self.arrived + count, false, true);
                }
                CopyPurpose::Word | CopyPurpose::DirectoryEntry(_) => {}
            }
        }
        if self.known > self.arrived && !self.is_fetching {
            let first = self.taken.wrapping_add(self.arrived);
            let count = (self.known - self.arrived).min(REQUEST_SLOTS as u64 - first % REQUEST_SLOTS as u64);
            let (offset, bytes) = (mailbox::ring_entry(first), count as usize * ENTRY_BYTES);
            self.dma_queue.copy_mailbox(CopyPurpose::Ring(count), Direction::Fetch, offset, bytes);
            self.is_fetching = true;
        }
        if self.is_exchange_due() && !self.is_exchanging {
            word(self.mirror(), mailbox::RECEIVED).store(self.received, Relaxed);
            word(self.mirror(), mailbox::ARRIVED).store(self.taken.wrapping_add(self.arrived), Relaxed);
            self.dma_queue.copy_mailbox(
                CopyPurpose::Received,
                Direction::Store,
                mailbox::RECEIVED,
                2 * WORD_BYTES,
            );
            (self.acknowledged, self.is_exchanging, self.needs_exchange) = (self.received, true, false);
        }
        self.dma_queue.submit()
    }

    #[inline]
    fn is_exchange_due(&self) -> bool {
        self.needs_exchange || self.received - self.acknowledged >= self.acknowledge_every
    }

    fn read_posted(&mut self) {
        self.dma_queue.copy_mailbox(CopyPurpose::Posted, Direction::Fetch, mailbox::POSTED, WORD_BYTES);
    }

    fn store_word(&mut self, slot: u16) {
        self.dma_queue.copy_mailbox(
            CopyPurpose::Word,
            Direction::Store,
            usize::from(slot) * ENTRY_BYTES,
            WORD_BYTES,
        );
    }
}

impl AgentEnd for DocaAgentEnd {
    fn next_descriptor(&mut self, into: &mut Descriptor) -> Result<bool, LinkError> {
        if self.arrived == 0 {
            self.attempt(|this| this.take_messages().and_then(|()| this.advance()));
        }
        if self.arrived == 0 {
            return self.status().map(|()| false);
        }
        let descriptor = mailbox::ring_entry(self.taken) + WORD_BYTES;
        load_bytes(words(self.mirror(), descriptor, size_of::<Descriptor>()), into.as_mut_bytes());
        (self.taken, self.arrived, self.known) =
            (self.taken.wrapping_add(1), self.arrived - 1, self.known - 1);
        Ok(true)
    }

    /// The key is looked up, and DOCA checks the range, when the first copy starts.
    fn resolve(&mut self, buffer: &BufferRef) -> Result<MemoryHandle, BufferRefusal> {
        buffer.address.checked_add(buffer.bytes).ok_or(BufferRefusal::Foreign)?;
        let is_listed = buffer.kind == MemoryKind::Region as u32 && buffer.key % MAX_REGIONS < self.regions;
        is_listed.then(|| MemoryHandle::behind_device(*buffer)).ok_or(BufferRefusal::Foreign)
    }

    fn direct_key(&mut self, buffer: &MemoryHandle, maker: &KeyMaker) -> Option<Arc<DirectKey>> {
        let name = buffer.name();
        maker.serves("doca", name.bytes).then(|| self.dma_queue.direct_key(name.key, maker))?
    }

    fn queue_copy(&mut self, copy: CopyRequest) {
        if copy.local.is_empty() {
            return self.finished.push(copy.id);
        }
        self.dma_queue.copy_data(copy);
    }

    fn finished_copies(&mut self, work_ids: &mut Vec<WorkRequestId>) -> Result<(), LinkError> {
        self.attempt(Self::advance);
        work_ids.append(&mut self.finished);
        // The end of the link is reported only after the driver has read every descriptor that arrived before it.
        if self.arrived == 0 { self.status() } else { Ok(()) }
    }

    /// DMA copies finish in any order, so the completion's word is written only after the copy of its body has
    /// finished.
    fn complete(&mut self, completion: &Completion<'_>) {
        Table::at_start_of(self.mirror()).write(completion);
        let (slot, bytes) = (completion.slot, completion.body.len());
        match bytes {
            0 => self.store_word(slot),
            _ => {
                let body = usize::from(slot) * ENTRY_BYTES + WORD_BYTES;
                self.dma_queue.copy_mailbox(CopyPurpose::Body(slot), Direction::Store, body, bytes);
            }
        }
    }

    fn flush(&mut self) {
        self.attempt(Self::advance);
    }

    fn finish_sending(&mut self) -> bool {
        self.flush();
        self.ended.is_some() || self.dma_queue.is_idle()
    }

    /// A copy takes microseconds, so the driver polls while there is one.
    fn arm(&mut self) -> bool {
        let inbox = &self.reservation.inbox;
        inbox.is_armed.store(true, Relaxed);
        let is_quiet = inbox.messages.is_empty() && inbox.ended.get().is_none() && self.ended.is_none();
        is_quiet
            && self.dma_queue.is_idle()
            && self.known == 0
            && self.finished.is_empty()
            && !self.is_exchange_due()
    }

    fn disarm(&mut self) {
        self.reservation.inbox.is_armed.store(false, Relaxed);
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.reservation.inbox.event.as_fd()
    }

    /// The keepalive is to write and read the mailbox, which fails once the client has gone.
    fn service(&mut self) -> Result<(), LinkError> {
        let inbox = &self.reservation.inbox;
        // The read fails only if there is no event to clear.
        let _ = rustix::io::read(&inbox.event, &mut [0; 8]);
        self.needs_exchange |= inbox.is_keepalive_due.swap(false, Relaxed);
        self.attempt(|this| this.take_messages().and_then(|()| this.advance()));
        self.status()
    }
}
