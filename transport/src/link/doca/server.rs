//! The agent's Comch server, which all its clients share. It sorts their messages into a slot for each client.
//!
//! Accepting a client's offer reserves a slot and a secret. The client then connects and sends the secret as its first
//! message, which binds the connection to the slot.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use rustix::time::{timerfd_create, timerfd_settime};
use slab::Slab;
use zerocopy::{FromZeros, IntoBytes};

use super::mailbox::{Message, Secret};
use super::raw::{Comch, ComchEvent, ConnectionId, OpenDevice};
use crate::link::LinkError;

/// How long a connection may remain without a slot, and a slot without a connection.
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);
/// How often the clients are serviced while the driver is too busy to sleep.
const TICK: Duration = Duration::from_millis(100);

pub struct ClientSlot {
    secret: Secret,
    /// Its connection, or since when it has had none.
    peer: Result<ConnectionId, Instant>,
    /// The messages that the driver has not taken yet, with their lengths.
    pub messages: VecDeque<(Message, usize)>,
    pub ended: Option<LinkError>,
    has_news: Arc<AtomicBool>,
}

/// Tells a client's end, without the server's lock, whether it has anything to do with the server. In a pass over all
/// clients, one polls the server, and the others take the lock only if that poll brought them something.
pub struct SlotWatch {
    pub slot: usize,
    /// Whether the slot has a message or has ended.
    has_news: Arc<AtomicBool>,
    /// The server's count of polls, and its value when this client last looked.
    polls: Arc<AtomicU64>,
    polls_seen: u64,
}

impl SlotWatch {
    /// Whether to [visit](LinkServer::visit) the slot now.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        let polls = self.polls.load(Relaxed);
        let is_due = self.polls_seen == polls || self.has_news.load(Relaxed);
        if !is_due {
            self.polls_seen = polls;
        }
        is_due
    }
}

pub struct LinkServer {
    pub name: String,
    pub channel: Comch,
    pub has_failed: bool,
    pub client_slots: Slab<ClientSlot>,
    /// Each connection's slot, or since when it has had none.
    peers: HashMap<ConnectionId, Result<usize, Instant>>,
    polls: Arc<AtomicU64>,
    /// Readable when the server or the timer is.
    pub events: OwnedFd,
    timer: OwnedFd,
    /// When the timer is set to fire, until that has been serviced.
    due: Option<Instant>,
}

fn random() -> io::Result<Secret> {
    let mut bytes = Secret::default();
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

impl LinkServer {
    pub fn new(device: &Arc<OpenDevice>) -> io::Result<Self> {
        let name = format!("outboard-link-{:016x}", u128::from_le_bytes(random()?) as u64);
        let channel = Comch::serve(device, &name)?;
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&events, &timer, EventData::new_u64(0), EventFlags::IN)?;
        epoll::add(&events, channel.fd(), EventData::new_u64(0), EventFlags::IN)?;
        let (client_slots, peers) = Default::default();
        let mut server = Self {
            name,
            channel,
            has_failed: false,
            client_slots,
            peers,
            polls: Arc::default(),
            events,
            timer,
            due: None,
        };
        server.wake_after(TICK);
        Ok(server)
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

    /// A new slot, and the secret that claims it.
    pub fn reserve(&mut self) -> io::Result<(SlotWatch, Secret)> {
        let (secret, messages) = (random()?, VecDeque::with_capacity(self.channel.window as usize));
        let (peer, has_news) = (Err(Instant::now()), Arc::<AtomicBool>::default());
        let slot = self.client_slots.insert(ClientSlot {
            secret,
            peer,
            messages,
            ended: None,
            has_news: has_news.clone(),
        });
        Ok((SlotWatch { slot, has_news, polls: self.polls.clone(), polls_seen: 0 }, secret))
    }

    pub fn release(&mut self, client_slot: usize) {
        if let Ok(peer) = self.client_slots.remove(client_slot).peer {
            self.peers.remove(&peer);
            self.channel.disconnect(peer);
            // This may have been the last client, and then nothing else would poll to finish the disconnect.
            self.poll();
        }
    }

    /// A client's slot, whose messages the caller must take. Comch is polled only if this client has looked since the
    /// last poll, so a pass over all clients polls once.
    #[inline]
    pub fn visit(&mut self, watch: &mut SlotWatch) -> &mut ClientSlot {
        if watch.polls_seen == self.polls.load(Relaxed) {
            self.poll();
        }
        watch.polls_seen = self.polls.load(Relaxed);
        watch.has_news.store(false, Relaxed);
        &mut self.client_slots[watch.slot]
    }

    /// Sorts new messages and events into the slots, and returns whether there were any.
    fn poll(&mut self) -> bool {
        let Self { channel, client_slots, peers, .. } = self;
        let (window, mut unwanted) = (channel.window as usize, Vec::new());
        let polled = channel.poll(|peer, event| match (event, peers.get(&peer).copied()) {
            (ComchEvent::Connected, _) => drop(peers.insert(peer, Err(Instant::now()))),
            (ComchEvent::Message(bytes), Some(Ok(client_slot))) => {
                client_slots[client_slot].deliver(bytes, window)
            }
            (ComchEvent::Message(bytes), Some(Err(_))) => {
                match client_slots
                    .iter_mut()
                    .find(|(_, client_slot)| client_slot.peer.is_err() && client_slot.secret == bytes)
                {
                    Some((key, client_slot)) => {
                        client_slot.peer = Ok(peer);
                        peers.insert(peer, Ok(key));
                    }
                    None => unwanted.extend(peers.remove(&peer).map(|_| peer)),
                }
            }
            (ComchEvent::Message(_), None) => {}
            (ComchEvent::Lost, _) => {
                if let Some(Ok(client_slot)) = peers.remove(&peer) {
                    client_slots[client_slot].end(LinkError::Closed);
                }
            }
        });
        unwanted.into_iter().for_each(|peer| self.channel.disconnect(peer));
        // The lock keeps other writers out, so this needs no atomic addition.
        self.polls.store(self.polls.load(Relaxed) + 1, Relaxed);
        polled.unwrap_or_else(|error| {
            self.has_failed = true;
            for (_, client_slot) in &mut self.client_slots {
                client_slot.end(LinkError::Broken(error.to_string()));
            }
            true
        })
    }

    /// Prepares for sleep. False if something has happened, for any client.
    pub fn arm(&mut self) -> bool {
        if !self.channel.is_armed() {
            if self.poll() {
                return false;
            }
            let sleep_time = self.channel.arm();
            self.wake_after(sleep_time);
        }
        true
    }

    /// Clears what made `events` readable, and gives up on what has been waiting too long.
    pub fn service(&mut self) {
        if self.channel.is_armed() {
            self.poll();
        }
        if rustix::io::read(&self.timer, &mut [0; 8]).is_err() {
            return;
        }
        self.due = None;
        let is_late = |since: Instant| since.elapsed() > HELLO_TIMEOUT;
        for (peer, _) in self.peers.extract_if(|_, client_slot| client_slot.is_err_and(is_late)) {
            self.channel.disconnect(peer);
        }
        for (_, client_slot) in
            self.client_slots.iter_mut().filter(|(_, client_slot)| client_slot.peer.is_err_and(is_late))
        {
            client_slot.end(LinkError::Broken("the client never finished its link".into()));
        }
    }
}

impl ClientSlot {
    fn end(&mut self, error: LinkError) {
        self.ended.get_or_insert(error);
        self.has_news.store(true, Relaxed);
    }

    fn deliver(&mut self, bytes: &[u8], window: usize) {
        let mut message = Message::new_zeroed();
        match message.as_mut_bytes().get_mut(..bytes.len()) {
            Some(start) if bytes.len() >= size_of::<u64>() && self.messages.len() < window => {
                start.copy_from_slice(bytes);
                self.messages.push_back((message, bytes.len()));
                self.has_news.store(true, Relaxed);
            }
            _ => self.end(LinkError::Broken("the client sent a malformed message, or too many".into())),
        }
    }
}
