//! One epoll descriptor on which to sleep for a completion queue, the device's asynchronous events and a periodic
//! timer.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use rustix::time::{timerfd_create, timerfd_settime};

use super::raw::CompletionQueue;

/// Epoll tokens, above those of the added descriptors.
const COMPLETIONS: u64 = 1 << 32;
const DEVICE: u64 = COMPLETIONS + 1;
const TIMER: u64 = COMPLETIONS + 2;

pub(crate) struct EventSet {
    pub completions: Arc<CompletionQueue>,
    epoll: OwnedFd,
    timer: OwnedFd,
    /// Whether a completion event has been requested and has not been read yet.
    armed: bool,
}

impl EventSet {
    pub fn new(completions: Arc<CompletionQueue>, period: Duration) -> io::Result<Self> {
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let period = Timespec::try_from(period).map_err(io::Error::other)?;
        timerfd_settime(
            &timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: period, it_value: period },
        )?;
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let events = completions.adapter().events_fd();
        for (fd, source) in [(completions.fd(), COMPLETIONS), (events, DEVICE), (timer.as_fd(), TIMER)] {
            epoll::add(&epoll, fd, EventData::new_u64(source), EventFlags::IN)?;
        }
        Ok(Self { completions, epoll, timer, armed: false })
    }

    /// Adds a descriptor of the caller, for which [`service`](Self::service) reports `token`.
    pub fn add(&self, fd: BorrowedFd<'_>, token: u32) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(token.into()), EventFlags::IN)?)
    }

    pub fn remove(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Prepares for sleep. The caller must poll the completion queue once more.
    pub fn arm(&mut self) -> io::Result<()> {
        if !self.armed {
            self.completions.arm(false)?;
            self.armed = true;
        }
        Ok(())
    }

    /// Clears what made [`fd`](Self::fd) readable, and returns whether the timer has fired. It fails if the
    /// device has failed. `ready` gets the token of each added descriptor that is readable.
    pub fn service(&mut self, mut ready: impl FnMut(u32)) -> io::Result<bool> {
        let mut room = [MaybeUninit::uninit(); 32];
        let events = match epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) {
            Err(Errno::INTR) => return Ok(false),
            events => events?.0,
        };
        let mut ticked = false;
        for event in events {
            match event.data.u64() {
                COMPLETIONS => self.armed &= !self.completions.take_event(),
                DEVICE => self.completions.adapter().read_events()?,
                TIMER => ticked = rustix::io::read(&self.timer, &mut [0; 8]).is_ok(),
                token => ready(token as u32),
            }
        }
        Ok(ticked)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
