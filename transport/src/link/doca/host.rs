//! The rank's end.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use outboard_proto::{BufferRef, Descriptor, INLINE_BYTES, MemoryKind, Status};
use rustix::process::{Pid, getpid};
use slab::Slab;
use zerocopy::{FromZeros, IntoBytes};

use super::mailbox::{self, Answer, Listing, MAX_REGIONS, Message, Offer, WORD_BYTES, word};
use super::raw::{Channel, Device, Event, Map, Side};
use super::{DocaConfig, POLLING_SLEEPS};
use crate::backoff::Backoff;
use crate::link::table::DeviceTable;
use crate::link::word::{store_bytes, words};
use crate::link::{Dialing, Exposure, HostEnd, LinkError, MemoryQuota, Region};
use crate::memory::device_fence;
use crate::{Mapping, Span};

/// How long the device may keep all of the send tasks.
const SEND_LIMIT: Duration = Duration::from_secs(10);
/// How often a check sends a message, which wakes the agent.
const ASK_EVERY: Duration = Duration::from_millis(200);

#[allow(unsafe_code)]
pub(in crate::link) fn dial(config: &DocaConfig) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
    let device = Device::open(config, Side::Host)?;
    let mailbox = Mapping::private(mailbox::listing(MAX_REGIONS))?;
    word(&mailbox, mailbox::POSTED).store(mailbox::FIRST_POSITION, Relaxed);
    // SAFETY: wherever the two are kept, the map is dropped first.
    let (map, export) = unsafe { Map::export(&device, mailbox.span(), true) }?;
    let offer = Offer { mailbox: mailbox.span().start().expose_provenance() as u64 };
    Ok(([offer.as_bytes(), &export].concat(), Box::new(Offered { map, mailbox, device })))
}

struct Offered {
    map: Map,
    mailbox: Mapping,
    device: Arc<Device>,
}

impl Dialing for Offered {
    fn finish(self: Box<Self>, answer: &[u8]) -> io::Result<Arc<dyn HostEnd>> {
        let (answer, name): (Answer, _) = mailbox::decode(answer)?;
        let mut channel = Channel::connect(&self.device, &String::from_utf8_lossy(name))?;
        channel.send(0, &answer.secret)?;
        let Self { map, mailbox, device } = *self;
        let live = Live {
            channel,
            _mailbox: map,
            regions: Slab::new(),
            exported_bytes: 0,
            uses: vec![0; MAX_REGIONS as usize],
            window: answer.window.into(),
            sent: 0,
            asked: Instant::now(),
            backoff: Backoff::default(),
        };
        let quota = MemoryQuota { bytes: answer.quota_bytes, regions: answer.quota_regions.min(MAX_REGIONS) };
        Ok(Arc::new(Host { state: Arc::new(State(Mutex::new(Ok(live)), getpid())), mailbox, device, quota }))
    }
}

struct Host {
    state: Arc<State>,
    mailbox: Mapping,
    device: Arc<Device>,
    quota: MemoryQuota,
}

/// Once this is an error every map is gone, and the agent's access with them. A forked child leaves it alone.
struct State(Mutex<Result<Live, LinkError>>, Pid);

struct Live {
    channel: Channel,
    _mailbox: Map,
    /// By index in the directory, with their lengths.
    regions: Slab<(Map, u64)>,
    exported_bytes: u64,
    /// How often each index has been used.
    uses: Vec<u32>,
    window: u64,
    /// Messages since the first.
    sent: u64,
    /// When a check last sent one.
    asked: Instant,
    /// Reset by each post.
    backoff: Backoff,
}

impl State {
    fn lock(&self) -> MutexGuard<'_, Result<Live, LinkError>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Works on the link, and ends it if that fails.
    fn with<T>(&self, work: impl FnOnce(&mut Live) -> io::Result<T>) -> Result<T, LinkError> {
        let mut state = self.lock();
        work(state.as_mut().map_err(|error| error.clone())?).map_err(|error| {
            let causes = "it has exited, or has ended the link and its log says why";
            let error =
                LinkError::Broken(format!("the Comch connection to the agent is lost ({error}); {causes}"));
            *state = Err(error.clone());
            error
        })
    }
}

impl Live {
    fn poll(&mut self) -> io::Result<()> {
        let mut is_lost = false;
        self.channel.poll(|_, event| is_lost |= matches!(event, Event::Lost))?;
        if is_lost { Err(io::Error::other("a message was not delivered")) } else { Ok(()) }
    }

    /// Sends a message, unless the window is full. It waits for the device, never for the agent.
    fn tell(&mut self, mailbox: &Mapping, message: &[u8]) -> io::Result<()> {
        if self.sent.wrapping_sub(word(mailbox, mailbox::HEARD).load(Relaxed)) >= self.window {
            return Ok(());
        }
        let message =
            if message.len() <= self.channel.message_bytes { message } else { &message[..WORD_BYTES] };
        let mut since = None;
        while !self.channel.send(0, message)? {
            self.poll()?;
            if since.get_or_insert_with(Instant::now).elapsed() > SEND_LIMIT {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        self.sent += 1;
        Ok(())
    }
}

/// Keeps one entry of the directory exported.
struct Guard {
    state: Arc<State>,
    index: usize,
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.state.1 == getpid()
            && let Ok(live) = &mut *self.state.lock()
        {
            live.exported_bytes -= live.regions.remove(self.index).1;
        }
    }
}

impl Host {
    /// # Safety
    /// As for [`Map::export`].
    #[allow(unsafe_code)]
    unsafe fn export(&self, memory: Span, writable: bool) -> io::Result<Exposure> {
        let (address, bytes) = (memory.start().expose_provenance() as u64, memory.len() as u64);
        let mut buffer = BufferRef { address, bytes, key: 0, kind: MemoryKind::Region as u32 };
        if memory.is_empty() {
            return Ok(Exposure { buffer, guard: None });
        }
        // SAFETY: passed on to the caller.
        let (map, export) = unsafe { Map::export(&self.device, memory, writable) }?;
        let mut state = self.state.lock();
        // The post that follows reports the link's end, as it does on every link.
        let Ok(live) = &mut *state else { return Ok(Exposure { buffer, guard: None }) };
        self.quota.admit(live.regions.len(), live.exported_bytes, bytes)?;
        let (index, mut listing) = (live.regions.vacant_key(), Listing::new_zeroed());
        let too_long = || io::Error::other(format!("DOCA's export of {} bytes is too long", export.len()));
        listing.export.get_mut(..export.len()).ok_or_else(too_long)?.copy_from_slice(&export);
        live.uses[index] = live.uses[index].wrapping_add(MAX_REGIONS);
        buffer.key = live.uses[index] + index as u32;
        (listing.key, listing.len) = (buffer.key, export.len() as u32);
        store_bytes(
            words(&self.mailbox, mailbox::listing(index as u32), size_of::<Listing>()),
            listing.as_bytes(),
        );
        live.regions.insert((map, bytes));
        live.exported_bytes += bytes;
        Ok(Exposure { buffer, guard: Some(Box::new(Guard { state: self.state.clone(), index })) })
    }
}

impl HostEnd for Host {
    #[allow(unsafe_code)]
    fn allocate(&self, bytes: usize) -> io::Result<Region> {
        if let Ok(live) = &*self.state.lock() {
            self.quota.admit(live.regions.len(), live.exported_bytes, bytes as u64)?;
        }
        let mapping = Mapping::private(bytes)?;
        // SAFETY: a region drops its exposure before its mapping.
        Ok(Region { exposure: unsafe { self.export(mapping.span(), true) }?, mapping })
    }

    #[allow(unsafe_code)]
    unsafe fn expose(&self, memory: Span, writable: bool) -> io::Result<Option<Exposure>> {
        // SAFETY: the caller keeps the memory valid for that access while the exposure lives.
        unsafe { self.export(memory, writable) }.map(Some)
    }

    fn post(&self, descriptor: &Descriptor) -> Result<(), LinkError> {
        self.state.with(|live| {
            let posted = word(&self.mailbox, mailbox::POSTED);
            let position = posted.load(Relaxed);
            let message = Message { posted: position.wrapping_add(1), descriptor: *descriptor };
            let bytes = &message.as_bytes()[..WORD_BYTES + descriptor.used().len()];
            store_bytes(words(&self.mailbox, mailbox::ring_entry(position), bytes.len()), bytes);
            // The input, the directory and the entry all come before the count.
            device_fence();
            posted.store(message.posted, Relaxed);
            // The count comes before the look at `heard`.
            device_fence();
            live.backoff.reset();
            live.tell(&self.mailbox, bytes)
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
    ) -> Option<(Status, &'a [u8])> {
        DeviceTable(&self.mailbox).read(slot, generation, body)
    }

    /// DMA raises no event on the host.
    fn sleep(&self, done: &dyn Fn() -> bool, timeout: Duration) {
        let started = Instant::now();
        while !done()
            && let Some(left) = timeout.checked_sub(started.elapsed())
            && let Ok(pause) = self.state.with(|live| Ok(live.backoff.next_sleep(POLLING_SLEEPS)))
        {
            thread::sleep(pause.min(left));
        }
    }

    /// An agent that has gone stops the context, or fails the message of one call, which a later call reports.
    fn check(&self) -> Result<(), LinkError> {
        self.state.with(|live| {
            live.poll()?;
            if live.asked.elapsed() < ASK_EVERY {
                return Ok(());
            }
            live.asked = Instant::now();
            live.tell(&self.mailbox, word(&self.mailbox, mailbox::POSTED).load(Relaxed).as_bytes())
        })
    }

    fn sever(&self) -> bool {
        if self.state.1 == getpid()
            && let state @ Ok(_) = &mut *self.state.lock()
        {
            *state = Err(LinkError::Broken("this process has closed its link to the agent".into()));
        }
        true
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.sever();
        if self.state.1 != getpid() {
            std::mem::forget((self.state.clone(), self.device.clone()));
        }
    }
}
