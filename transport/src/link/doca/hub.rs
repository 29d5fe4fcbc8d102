//! The agent's Comch server, which all its clients share. It sorts their messages into seats.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use rustix::time::{timerfd_create, timerfd_settime};
use slab::Slab;
use zerocopy::{FromZeros, IntoBytes};

use super::mailbox::{Message, Secret};
use super::raw::{Channel, Device, Event, Peer};
use crate::link::LinkError;

/// How long a connection may go without a seat, and a seat without a connection.
const HELLO_LIMIT: Duration = Duration::from_secs(60);
/// How often the ends are serviced while the driver is too busy to sleep.
const TICK: Duration = Duration::from_millis(100);

pub struct Seat {
    secret: Secret,
    /// Its connection, or since when it has had none.
    peer: Result<Peer, Instant>,
    /// With their lengths.
    pub messages: VecDeque<(Message, usize)>,
    pub ended: Option<LinkError>,
    /// The hub's count of polls when this seat was last looked at.
    polls: u64,
}

pub struct Hub {
    pub name: String,
    pub channel: Channel,
    pub has_failed: bool,
    pub seats: Slab<Seat>,
    /// Each connection's seat, or since when it has had none.
    peers: HashMap<Peer, Result<usize, Instant>>,
    polls: u64,
    /// Readable when the server or the timer is.
    pub events: OwnedFd,
    timer: OwnedFd,
    /// When the timer was asked to fire, until that has been serviced.
    due: Option<Instant>,
}

fn random() -> io::Result<Secret> {
    let mut bytes = Secret::default();
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

impl Hub {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let name = format!("outboard-link-{:016x}", u128::from_le_bytes(random()?) as u64);
        let channel = Channel::serve(device, &name)?;
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&events, &timer, EventData::new_u64(0), EventFlags::IN)?;
        epoll::add(&events, channel.fd(), EventData::new_u64(0), EventFlags::IN)?;
        let (seats, peers) = Default::default();
        let mut hub =
            Self { name, channel, has_failed: false, seats, peers, polls: 0, events, timer, due: None };
        hub.wake_after(TICK);
        Ok(hub)
    }

    /// It never puts a wake off, or a driver that others keep waking would not find a dead client.
    fn wake_after(&mut self, nap: Duration) {
        let due = Instant::now() + nap;
        if self.due.is_some_and(|sooner| sooner <= due) {
            return;
        }
        self.due = Some(due);
        let [it_value, it_interval] = [nap, TICK].map(|time| Timespec::try_from(time).expect("it is short"));
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &Itimerspec { it_value, it_interval })
            .expect("the timer and the times are valid");
    }

    /// A new seat, and the secret that claims it.
    pub fn reserve(&mut self) -> io::Result<(usize, Secret)> {
        let (secret, messages) = (random()?, VecDeque::with_capacity(self.channel.window as usize));
        Ok((
            self.seats.insert(Seat { secret, peer: Err(Instant::now()), messages, ended: None, polls: 0 }),
            secret,
        ))
    }

    pub fn release(&mut self, seat: usize) {
        if let Ok(peer) = self.seats.remove(seat).peer {
            self.peers.remove(&peer);
            self.channel.disconnect(peer);
            // No end may be left to poll again.
            self.poll();
        }
    }

    /// A seat, up to date. The server is polled once for each round of visits.
    #[inline]
    pub fn visit(&mut self, seat: usize) -> &mut Seat {
        if self.seats[seat].polls == self.polls {
            self.poll();
        }
        let seat = &mut self.seats[seat];
        seat.polls = self.polls;
        seat
    }

    /// True if anything happened.
    fn poll(&mut self) -> bool {
        let Self { channel, seats, peers, .. } = self;
        let (window, mut unwanted) = (channel.window as usize, Vec::new());
        let polled = channel.poll(|peer, event| match (event, peers.get(&peer).copied()) {
            (Event::Connected, _) => drop(peers.insert(peer, Err(Instant::now()))),
            (Event::Message(bytes), Some(Ok(seat))) => seats[seat].deliver(bytes, window),
            (Event::Message(bytes), Some(Err(_))) => {
                match seats.iter_mut().find(|(_, seat)| seat.peer.is_err() && seat.secret == bytes) {
                    Some((key, seat)) => {
                        seat.peer = Ok(peer);
                        peers.insert(peer, Ok(key));
                    }
                    None => unwanted.extend(peers.remove(&peer).map(|_| peer)),
                }
            }
            (Event::Message(_), None) => {}
            (Event::Lost, _) => {
                if let Some(Ok(seat)) = peers.remove(&peer) {
                    seats[seat].ended.get_or_insert(LinkError::Closed);
                }
            }
        });
        unwanted.into_iter().for_each(|peer| self.channel.disconnect(peer));
        self.polls += 1;
        polled.unwrap_or_else(|error| {
            self.has_failed = true;
            for (_, seat) in &mut self.seats {
                seat.ended.get_or_insert(LinkError::Broken(error.to_string()));
            }
            true
        })
    }

    /// Prepares for sleep. False if something has happened, to any seat.
    pub fn arm(&mut self) -> bool {
        let nap = self.channel.arm();
        self.wake_after(nap);
        !self.poll()
    }

    /// Clears what made `events` readable, and gives up on what has been waiting too long.
    pub fn service(&mut self) {
        self.channel.clear();
        if rustix::io::read(&self.timer, &mut [0; 8]).is_err() {
            return;
        }
        self.due = None;
        let is_late = |since: Instant| since.elapsed() > HELLO_LIMIT;
        for (peer, _) in self.peers.extract_if(|_, seat| seat.is_err_and(is_late)) {
            self.channel.disconnect(peer);
        }
        for (_, seat) in self.seats.iter_mut().filter(|(_, seat)| seat.peer.is_err_and(is_late)) {
            seat.ended.get_or_insert(LinkError::Broken("the client never finished its link".into()));
        }
    }
}

impl Seat {
    fn deliver(&mut self, bytes: &[u8], window: usize) {
        let mut message = Message::new_zeroed();
        match message.as_mut_bytes().get_mut(..bytes.len()) {
            Some(start) if bytes.len() >= size_of::<u64>() && self.messages.len() < window => {
                start.copy_from_slice(bytes);
                self.messages.push_back((message, bytes.len()));
            }
            _ => {
                self.ended =
                    Some(LinkError::Broken("the client sent a malformed message, or too many".into()))
            }
        }
    }
}
