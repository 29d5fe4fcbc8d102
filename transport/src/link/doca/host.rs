//! The rank's end of the `doca` link.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use outboard_proto::{
    Access, BufferRef, CompletionStatus, Descriptor, HandoverNotice, INLINE_BYTES, MemoryKind,
};
use slab::Slab;
use zerocopy::{FromZeros, IntoBytes};

use super::mailbox::{self, DirectoryEntry, DocaAnswer, DocaOffer, MAX_REGIONS, Message, WORD_BYTES, word};
use super::raw::{Comch, ComchEvent, MemoryMap, OpenDevice, Side};
use super::{DocaConfig, POLLING_SLEEPS};
use crate::backoff::Backoff;
use crate::fork::ForkDetector;
use crate::link::table::{DeviceTable, Table};
use crate::link::word::{store_bytes, words};
use crate::link::{AgentContact, Dialing, HostEnd, KeyLifetime, LinkError, MemoryQuota};
use crate::memory::device_fence;
use crate::{AccessGuard, Mapping, MemoryHandle, Permission, Span};

/// How long a post waits for the device to finish one of the earlier sends.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// How long closing the link waits for the agent to get the descriptors that have been posted.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// The least time between two keepalive messages. Each wakes the agent.
const KEEPALIVE_PERIOD: Duration = Duration::from_millis(200);

#[allow(unsafe_code)]
pub(in crate::link) fn dial(config: &DocaConfig, hint: &[u8]) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
    let device = OpenDevice::open(config, Side::Host)?;
    let mailbox = Mapping::private(mailbox::directory_entry(MAX_REGIONS))?;
    let offer = DocaOffer { mailbox: mailbox.span().start().expose_provenance() as u64 };
    let for_rdma = hint == mailbox::WANTS_RDMA_ACCESS;
    if for_rdma {
        let pattern = mailbox::test_pattern(offer.mailbox);
        store_bytes(words(&mailbox, mailbox::SELF_TEST, pattern.len()), &pattern);
    }
    // SAFETY: the host's end keeps the mailbox, and drops the map before it.
    let (map, export) = unsafe { MemoryMap::export(&device, mailbox.span(), true, for_rdma) }?;
    let link = OpenLink {
        channel: None,
        _mailbox: map,
        regions: Slab::new(),
        exported_bytes: 0,
        key_bases: vec![0; MAX_REGIONS as usize],
        quota: MemoryQuota { bytes: 0, regions: 0 },
    };
    let state = Arc::new(SharedState(Mutex::new(Ok(link)), ForkDetector::for_this_process()));
    let offer = [offer.as_bytes(), &export].concat();
    Arc::new(DocaHostEnd { state, mailbox, device, offer, for_rdma }).redial(AgentContact::default())
}

struct DocaDialing(Arc<DocaHostEnd>);

impl Dialing for DocaDialing {
    fn finish(self: Box<Self>, answer: &[u8]) -> io::Result<Arc<dyn HostEnd>> {
        let (answer, name): (DocaAnswer, _) = mailbox::decode(answer)?;
        let mut comch = Comch::connect(&self.0.device, &String::from_utf8_lossy(name))?;
        comch.send(0, &answer.secret)?;
        let mut state = self.0.state.lock();
        let link = state.as_mut().map_err(|error| io::Error::other(error.clone()))?;
        link.quota =
            MemoryQuota { bytes: answer.quota_bytes, regions: answer.quota_regions.min(MAX_REGIONS) };
        link.channel = Some(Channel {
            comch,
            window: answer.window.into(),
            sent: 0,
            fetched_up_to: None,
            last_keepalive: Instant::now(),
            backoff: Backoff::default(),
        });
        drop(state);
        Ok(self.0)
    }
}

struct DocaHostEnd {
    state: Arc<SharedState>,
    mailbox: Mapping,
    device: Arc<OpenDevice>,
    /// What tells an agent where the mailbox is.
    offer: Vec<u8>,
    /// Whether the agent's queue pairs may use the exported memory, on the direct path.
    for_rdma: bool,
}

/// The link, and the process that made it. Once the link is an error every memory map has been destroyed, so the agent
/// can no longer reach this process. A forked child must not touch it.
struct SharedState(Mutex<Result<OpenLink, LinkError>>, ForkDetector);

struct OpenLink {
    /// It is `None` until the link is finished, and during a handover.
    channel: Option<Channel>,
    _mailbox: MemoryMap,
    /// The exported buffers and their lengths, by index in the directory.
    regions: Slab<(MemoryMap, u64)>,
    exported_bytes: u64,
    /// For each index in the directory, `MAX_REGIONS` times the number of its uses. The key is that plus the index.
    key_bases: Vec<u32>,
    quota: MemoryQuota,
}

/// The Comch connection to one agent process.
struct Channel {
    comch: Comch,
    /// The most messages that may be sent beyond the agent's `received` count.
    window: u64,
    /// The number of messages sent, not counting the secret.
    sent: u64,
    /// The position after the last descriptor that the agent may have to fetch from the mailbox.
    fetched_up_to: Option<u64>,
    last_keepalive: Instant,
    /// Reset by each post.
    backoff: Backoff,
}

impl SharedState {
    fn lock(&self) -> MutexGuard<'_, Result<OpenLink, LinkError>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Channel {
    fn poll(&mut self) -> io::Result<()> {
        let mut is_lost = false;
        self.comch.poll(|_, event| is_lost |= matches!(event, ComchEvent::Lost))?;
        if is_lost { Err(io::Error::other("a message was not delivered")) } else { Ok(()) }
    }

    /// Sends a message, unless the window is full. In that case the agent will read the mailbox by itself. This may
    /// wait for the device, but never for the agent. Returns whether the whole message was sent.
    fn notify_agent(&mut self, mailbox: &Mapping, message: &[u8]) -> io::Result<bool> {
        if self.sent.wrapping_sub(word(mailbox, mailbox::RECEIVED).load(Relaxed)) >= self.window {
            return Ok(false);
        }
        let is_whole = message.len() <= self.comch.message_bytes;
        let message = if is_whole { message } else { &message[..WORD_BYTES] };
        let mut since = None;
        while !self.comch.send(0, message)? {
            self.poll()?;
            if since.get_or_insert_with(Instant::now).elapsed() > SEND_TIMEOUT {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        self.sent += 1;
        Ok(is_whole)
    }

    /// Whether the agent may still need the mailbox to get a descriptor.
    fn awaits_fetch(&mut self, mailbox: &Mapping) -> bool {
        let has_arrived =
            |end: &mut u64| word(mailbox, mailbox::ARRIVED).load(Relaxed).wrapping_sub(*end) as i64 >= 0;
        self.fetched_up_to.take_if(has_arrived);
        self.fetched_up_to.is_some()
    }

    /// Fails if the agent has gone: either the Comch context stops, or a keepalive fails and a later call reports that.
    fn check(&mut self, mailbox: &Mapping) -> io::Result<()> {
        self.poll()?;
        if self.last_keepalive.elapsed() >= KEEPALIVE_PERIOD {
            self.last_keepalive = Instant::now();
            self.notify_agent(mailbox, word(mailbox, mailbox::POSTED).load(Relaxed).as_bytes())?;
        }
        Ok(())
    }

    /// Waits until every descriptor has left this host, the link fails, or the time is up.
    fn flush(&mut self, mailbox: &Mapping) {
        let (started, mut backoff) = (Instant::now(), Backoff::default());
        while (self.comch.is_sending() || self.awaits_fetch(mailbox))
            && started.elapsed() < CLOSE_TIMEOUT
            && self.check(mailbox).is_ok()
        {
            thread::sleep(backoff.next_sleep(POLLING_SLEEPS));
        }
    }
}

/// Keeps one entry of the directory exported.
struct ExportGuard {
    state: Arc<SharedState>,
    index: usize,
}

impl AccessGuard for ExportGuard {}

impl Drop for ExportGuard {
    fn drop(&mut self) {
        if !self.state.1.is_forked_child()
            && let Ok(link) = &mut *self.state.lock()
        {
            link.exported_bytes -= link.regions.remove(self.index).1;
        }
    }
}

impl DocaHostEnd {
    /// Works on the channel. If that fails, it ends the link, unless the agent has a successor that needs the exports.
    fn with_channel<T>(&self, work: impl FnOnce(&mut Channel) -> io::Result<T>) -> Result<T, LinkError> {
        let mut state = self.state.lock();
        let link = state.as_mut().map_err(|error| error.clone())?;
        let absent = || LinkError::Broken("the link has not been finished".into());
        work(link.channel.as_mut().ok_or_else(absent)?).map_err(|error| {
            let causes = "it has exited, or has ended the link and its log says why";
            let error =
                LinkError::Broken(format!("the Comch connection to the agent is lost ({error}); {causes}"));
            if !self.is_complete(HandoverNotice::SLOT, HandoverNotice::GENERATION) {
                *state = Err(error.clone());
            }
            error
        })
    }

    /// # Safety
    /// As for [`MemoryMap::export`].
    #[allow(unsafe_code)]
    unsafe fn export(&self, memory: Span, permission: Permission) -> io::Result<MemoryHandle> {
        let (address, bytes) = (memory.start().expose_provenance() as u64, memory.len() as u64);
        let mut buffer = BufferRef { address, bytes, key: 0, kind: MemoryKind::Region as u32 };
        let handle = |name| MemoryHandle::registered(name, memory, Access::Device, permission);
        if memory.is_empty() {
            return Ok(handle(buffer));
        }
        // SAFETY: passed on to the caller.
        let (map, export) = unsafe {
            MemoryMap::export(&self.device, memory, permission == Permission::ReadWrite, self.for_rdma)
        }?;
        let mut state = self.state.lock();
        // If the link has ended, the post that follows reports that, as on the other links.
        let Ok(link) = &mut *state else { return Ok(handle(buffer)) };
        link.quota.admit(link.regions.len(), link.exported_bytes, bytes)?;
        let (index, mut directory_entry) = (link.regions.vacant_key(), DirectoryEntry::new_zeroed());
        let too_long = || io::Error::other(format!("DOCA's export of {} bytes is too long", export.len()));
        directory_entry.export.get_mut(..export.len()).ok_or_else(too_long)?.copy_from_slice(&export);
        link.key_bases[index] = link.key_bases[index].wrapping_add(MAX_REGIONS);
        buffer.key = link.key_bases[index] + index as u32;
        (directory_entry.key, directory_entry.len) = (buffer.key, export.len() as u32);
        store_bytes(
            words(&self.mailbox, mailbox::directory_entry(index as u32), size_of::<DirectoryEntry>()),
            directory_entry.as_bytes(),
        );
        link.regions.insert((map, bytes));
        link.exported_bytes += bytes;
        Ok(handle(buffer).guarded_by(Arc::new(ExportGuard { state: self.state.clone(), index })))
    }
}

impl HostEnd for DocaHostEnd {
    fn plain_access(&self) -> Result<Access, &'static str> {
        Ok(Access::Device)
    }

    #[allow(unsafe_code)]
    unsafe fn register(
        &self,
        memory: Span,
        permission: Permission,
        _: KeyLifetime,
    ) -> io::Result<Option<MemoryHandle>> {
        // SAFETY: the caller's promise.
        unsafe { self.export(memory, permission) }.map(Some)
    }

    fn post(&self, descriptor: &Descriptor) -> Result<(), LinkError> {
        self.with_channel(|channel| {
            let posted = word(&self.mailbox, mailbox::POSTED);
            let position = posted.load(Relaxed);
            let message = Message { posted: position.wrapping_add(1), descriptor: *descriptor };
            let bytes = &message.as_bytes()[..WORD_BYTES + descriptor.used().len()];
            store_bytes(words(&self.mailbox, mailbox::ring_entry(position), bytes.len()), bytes);
            // The device must see the input, the directory and the ring entry before the new `posted`.
            device_fence();
            posted.store(message.posted, Relaxed);
            // The store of `posted` must come before the load of `received` in `notify_agent`.
            device_fence();
            channel.backoff.reset();
            // The agent takes descriptors in order, so it fetches even one that was sent if an earlier one is missing.
            if !channel.notify_agent(&self.mailbox, bytes)? || channel.awaits_fetch(&self.mailbox) {
                channel.fetched_up_to = Some(message.posted);
            }
            Ok(())
        })
    }

    #[inline]
    fn is_complete(&self, slot: u16, generation: u32) -> bool {
        DeviceTable(&self.mailbox).is_complete(slot, generation)
    }

    fn completion<'a>(
        &self,
        slot: u16,
        generation: u32,
        body: &'a mut [u8; INLINE_BYTES],
    ) -> Option<(CompletionStatus, &'a [u8])> {
        DeviceTable(&self.mailbox).read(slot, generation, body)
    }

    /// A DMA write raises no event on the host, so this polls.
    fn sleep(&self, done: &dyn Fn() -> bool, timeout: Duration) {
        let started = Instant::now();
        while !done()
            && let Some(left) = timeout.checked_sub(started.elapsed())
            && let Ok(pause) = self.with_channel(|channel| Ok(channel.backoff.next_sleep(POLLING_SLEEPS)))
        {
            thread::sleep(pause.min(left));
        }
    }

    fn check(&self) -> Result<(), LinkError> {
        self.with_channel(|channel| channel.check(&self.mailbox))
    }

    /// The directory and the exports stay as they are, and the successor imports them afresh.
    fn redial(self: Arc<Self>, _: AgentContact) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
        self.state.lock().as_mut().map_err(|error| io::Error::other(error.clone()))?.channel = None;
        Table::at_start_of(&self.mailbox).clear_notice();
        let first = mailbox::FIRST_POSITION;
        for (offset, value) in [(mailbox::POSTED, first), (mailbox::ARRIVED, first), (mailbox::RECEIVED, 0)] {
            word(&self.mailbox, offset).store(value, Relaxed);
        }
        device_fence();
        Ok((self.offer.clone(), Box::new(DocaDialing(self))))
    }

    fn disconnect(&self) -> bool {
        if self.state.1.is_forked_child() {
            return true;
        }
        let mut state = self.state.lock();
        if let Ok(link) = &mut *state {
            link.channel.iter_mut().for_each(|channel| channel.flush(&self.mailbox));
            *state = Err(LinkError::Broken("this process has closed its link to the agent".into()));
        }
        true
    }
}

impl Drop for DocaHostEnd {
    fn drop(&mut self) {
        self.disconnect();
        if self.state.1.is_forked_child() {
            std::mem::forget((self.state.clone(), self.device.clone()));
        }
    }
}
