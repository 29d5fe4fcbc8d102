//! The agent's Comch server, which all its clients share. It sorts their messages into a slot for each client.
//!
//! Accepting a client's offer reserves a slot and a secret. The client then connects and sends the secret as its first
//! message, which binds the connection to the slot.
//!
//! The server belongs to the driver, which polls it once in each turn. The control plane and the clients' ends reach it
//! only through queues and flags, so a poll takes no lock, and costs the same however many clients there are.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_queue::{ArrayQueue, SegQueue};
use rustix::event::EventfdFlags;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use rustix::time::{timerfd_create, timerfd_settime};
use slab::Slab;
use zerocopy::{FromZeros, IntoBytes};

use super::mailbox::{Message, Secret};
use super::raw::{Comch, ComchEvent, ConnectionId, OpenDevice};
use crate::link::{LinkError, SharedEnd};

/// How long a connection may remain without a slot, and a slot without a connection.
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);
/// How often the server is serviced while the driver is too busy to sleep.
const TICK: Duration = Duration::from_millis(100);
/// How often each client's end is told to check that its client is still there. The period is shorter than the longest
/// sleep of the server.
const KEEPALIVE_PERIOD: Duration = Duration::from_millis(150);

/// What the server has for one client's end. Once the driver has both, only its thread uses this.
pub struct ClientInbox {
    /// The messages that the end has not taken yet, with their lengths.
    pub messages: ArrayQueue<(Message, usize)>,
    pub ended: OnceLock<LinkError>,
    pub is_keepalive_due: AtomicBool,
    /// Whether the next message, or the end of the link, must make `event` readable.
    pub is_armed: AtomicBool,
    pub event: OwnedFd,
    is_released: AtomicBool,
}

/// Each method returns whether it has woken the client's end.
impl ClientInbox {
    fn wake_if_armed(&self) -> bool {
        self.is_armed.load(Relaxed) && self.wake()
    }

    fn end(&self, error: LinkError) -> bool {
        self.ended.get_or_init(|| error);
        self.wake_if_armed()
    }

    fn deliver(&self, bytes: &[u8]) -> bool {
        let mut message = Message::new_zeroed();
        let start = message.as_mut_bytes().get_mut(..bytes.len()).filter(|_| bytes.len() >= size_of::<u64>());
        let is_whole = start.map(|start| start.copy_from_slice(bytes)).is_some();
        match is_whole && self.messages.push((message, bytes.len())).is_ok() {
            true => self.wake_if_armed(),
            false => self.end(LinkError::Broken("the client sent a malformed message, or too many".into())),
        }
    }

    fn wake(&self) -> bool {
        self.is_armed.store(false, Relaxed);
        // The write fails only when the counter is full, and then the descriptor is readable anyway.
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        true
    }
}

/// A client's hold on its slot. Dropping it has the server's next poll close the connection.
pub struct Reservation {
    pub inbox: Arc<ClientInbox>,
    requests: Arc<ServerRequests>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.inbox.is_released.store(true, Relaxed);
        self.requests.has_released.store(true, Release);
    }
}

struct ClientSlot {
    secret: Secret,
    /// Its connection, or since when it has had none.
    peer: Result<ConnectionId, Instant>,
    inbox: Arc<ClientInbox>,
}

/// What the others ask of the server, and whether it needs a new channel from them.
#[derive(Default)]
struct ServerRequests {
    new_channels: SegQueue<Comch>,
    new_slots: SegQueue<ClientSlot>,
    has_released: AtomicBool,
    has_failed: AtomicBool,
}

/// Where a client connects.
#[derive(Clone)]
pub struct ServerAddress {
    pub name: String,
    /// How many messages a client may have on their way.
    pub window: u32,
}

/// The control plane's side of the server.
pub struct ServerHandle {
    address: Mutex<ServerAddress>,
    requests: Arc<ServerRequests>,
}

fn random() -> io::Result<Secret> {
    let mut bytes = Secret::default();
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

fn open_channel(device: &Arc<OpenDevice>) -> io::Result<(Comch, ServerAddress)> {
    let name = format!("outboard-link-{:016x}", u128::from_le_bytes(random()?) as u64);
    let channel = Comch::serve(device, &name)?;
    let address = ServerAddress { name, window: channel.window };
    Ok((channel, address))
}

impl ServerHandle {
    /// Reserves a slot, and returns it with the secret that claims it and the address at which to do that. If the server's
    /// channel has failed, this replaces it.
    pub fn reserve(&self, device: &Arc<OpenDevice>) -> io::Result<(Reservation, Secret, ServerAddress)> {
        let mut address = self.address.lock().unwrap_or_else(PoisonError::into_inner);
        if self.requests.has_failed.load(Acquire) {
            let channel;
            (channel, *address) = open_channel(device)?;
            self.requests.has_failed.store(false, Relaxed);
            self.requests.new_channels.push(channel);
        }
        let inbox = Arc::new(ClientInbox {
            messages: ArrayQueue::new(address.window as usize),
            ended: OnceLock::new(),
            is_keepalive_due: false.into(),
            is_armed: false.into(),
            event: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            is_released: false.into(),
        });
        let secret = random()?;
        self.requests.new_slots.push(ClientSlot { secret, peer: Err(Instant::now()), inbox: inbox.clone() });
        Ok((Reservation { inbox, requests: self.requests.clone() }, secret, address.clone()))
    }
}

pub struct LinkServer {
    /// This is `None` after a failure, until the next client attaches.
    channel: Option<Comch>,
    requests: Arc<ServerRequests>,
    client_slots: Slab<ClientSlot>,
    /// Each connection's slot, or since when it has had none.
    peers: HashMap<ConnectionId, Result<usize, Instant>>,
    /// Whether a client's end has been woken since the driver was last told so.
    has_woken: bool,
    /// Readable when the channel or the timer is.
    events: OwnedFd,
    timer: OwnedFd,
    /// When the timer is set to fire, until that has been serviced.
    due: Option<Instant>,
    last_keepalive: Instant,
}

impl LinkServer {
    pub fn new(device: &Arc<OpenDevice>) -> io::Result<(Self, ServerHandle)> {
        let (channel, address) = open_channel(device)?;
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&events, &timer, EventData::new_u64(0), EventFlags::IN)?;
        epoll::add(&events, channel.fd(), EventData::new_u64(0), EventFlags::IN)?;
        let (client_slots, peers, requests) = <(_, _, Arc<ServerRequests>)>::default();
        let mut server = Self {
            channel: Some(channel),
            requests: requests.clone(),
            client_slots,
            peers,
            has_woken: false,
            events,
            timer,
            due: None,
            last_keepalive: Instant::now(),
        };
        server.wake_after(TICK);
        Ok((server, ServerHandle { address: Mutex::new(address), requests }))
    }

    /// Sets the timer, unless it is due sooner already. If it could be postponed, a driver that other work keeps waking
    /// would never notice a dead client.
    fn wake_after(&mut self, sleep_time: Duration) {
        let due = Instant::now() + sleep_time;
        if self.due.is_some_and(|sooner| sooner <= due) {
            return;
        }
        self.due = Some(due);
        let [it_value, it_interval] =
            [sleep_time, TICK].map(|time| Timespec::try_from(time).expect("it is short"));
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &Itimerspec { it_value, it_interval })
            .expect("the timer and the times are valid");
    }

    #[inline]
    fn take_requests(&mut self) {
        if !self.requests.new_slots.is_empty() || self.requests.has_released.load(Relaxed) {
            self.add_and_release_slots();
        }
    }

    #[cold]
    fn add_and_release_slots(&mut self) {
        // Each of these three steps finds all that was asked before what the previous step has found.
        self.requests.has_released.swap(false, Acquire);
        std::iter::from_fn(|| self.requests.new_slots.pop())
            .for_each(|slot| _ = self.client_slots.insert(slot));
        if let Some(channel) = self.requests.new_channels.pop() {
            // If this fails, the timer still has the channel polled.
            let _ = epoll::add(&self.events, channel.fd(), EventData::new_u64(0), EventFlags::IN);
            self.channel = Some(channel);
        }
        self.client_slots.retain(|_, slot| {
            let is_released = slot.inbox.is_released.load(Relaxed);
            if let (true, Ok(peer), Some(channel)) = (is_released, slot.peer, &mut self.channel) {
                self.peers.remove(&peer);
                channel.disconnect(peer);
            }
            !is_released
        });
        if self.channel.is_none() {
            self.fail(&io::Error::other("the agent's Comch server has failed"));
        }
    }

    /// Sorts new messages and events into the slots, and returns whether there were any.
    #[inline]
    fn poll_channel(&mut self) -> bool {
        let Self { channel: Some(channel), client_slots, peers, requests, has_woken, .. } = self else {
            return false;
        };
        let mut unwanted = Vec::new();
        let polled = channel.poll(|peer, event| match (event, peers.get(&peer).copied()) {
            (ComchEvent::Connected, _) => drop(peers.insert(peer, Err(Instant::now()))),
            (ComchEvent::Message(bytes), Some(Ok(key))) => {
                *has_woken |= client_slots[key].inbox.deliver(bytes)
            }
            (ComchEvent::Message(bytes), Some(Err(_))) => {
                // The slot may have been reserved since this poll began.
                std::iter::from_fn(|| requests.new_slots.pop())
                    .for_each(|slot| _ = client_slots.insert(slot));
                match client_slots.iter_mut().find(|(_, slot)| slot.peer.is_err() && slot.secret == bytes) {
                    Some((key, slot)) => {
                        slot.peer = Ok(peer);
                        peers.insert(peer, Ok(key));
                    }
                    None => unwanted.extend(peers.remove(&peer).map(|_| peer)),
                }
            }
            (ComchEvent::Message(_), None) => {}
            (ComchEvent::Lost, _) => {
                if let Some(Ok(key)) = peers.remove(&peer) {
                    *has_woken |= client_slots[key].inbox.end(LinkError::Closed);
                }
            }
        });
        unwanted.into_iter().for_each(|peer| channel.disconnect(peer));
        polled.unwrap_or_else(|error| {
            self.fail(&error);
            true
        })
    }

    /// Ends every client's link, and gives up the channel.
    #[cold]
    fn fail(&mut self, error: &io::Error) {
        for slot in self.client_slots.drain() {
            self.has_woken |= slot.inbox.end(LinkError::Broken(error.to_string()));
        }
        self.peers.clear();
        if let Some(channel) = self.channel.take() {
            let _ = epoll::delete(&self.events, channel.fd());
            drop(channel);
            self.requests.has_failed.store(true, Release);
        }
    }

    /// Gives up on what has been waiting too long, and asks for the keepalives.
    fn on_tick(&mut self) {
        let is_late = |since: Instant| since.elapsed() > HELLO_TIMEOUT;
        if let Some(channel) = &mut self.channel {
            self.peers
                .extract_if(|_, key| key.is_err_and(is_late))
                .for_each(|(peer, _)| channel.disconnect(peer));
        }
        if self.last_keepalive.elapsed() <= KEEPALIVE_PERIOD {
            return;
        }
        self.last_keepalive = Instant::now();
        for (_, ClientSlot { peer, inbox, .. }) in &self.client_slots {
            if peer.is_err_and(is_late) {
                inbox.end(LinkError::Broken("the client never finished its link".into()));
            }
            inbox.is_keepalive_due.store(true, Relaxed);
            self.has_woken = inbox.wake();
        }
    }
}

impl SharedEnd for LinkServer {
    fn poll(&mut self) -> bool {
        self.take_requests();
        if !self.client_slots.is_empty() {
            self.poll_channel();
        }
        std::mem::take(&mut self.has_woken)
    }

    fn arm(&mut self) -> bool {
        self.take_requests();
        if self.client_slots.is_empty() || self.channel.as_ref().is_some_and(Comch::is_armed) {
            return true;
        } else if self.poll_channel() {
            return false;
        }
        if let Some(sleep_time) = self.channel.as_mut().map(Comch::arm) {
            self.wake_after(sleep_time);
        }
        true
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// This polls the channel even if there is no client, which finishes the last one's disconnect.
    fn service(&mut self) {
        self.take_requests();
        self.poll_channel();
        if rustix::io::read(&self.timer, &mut [0; 8]).is_ok() {
            self.due = None;
            self.on_tick();
        }
    }
}

impl Drop for LinkServer {
    /// Closes the connections of the last clients, since a server that has any may refuse to stop.
    fn drop(&mut self) {
        self.service();
    }
}
