//! One descriptor on which to sleep for a completion queue, its device's events and a timer.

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

const COMPLETIONS: u64 = 0;
const DEVICE: u64 = 1;
const TIMER: u64 = 2;
const OTHER: u64 = 3;

pub(crate) struct Watch {
    pub completions: Arc<CompletionQueue>,
    epoll: OwnedFd,
    timer: OwnedFd,
    /// Whether the next completion gives a notice, or one has and is unread.
    armed: bool,
}

impl Watch {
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

    /// Has `fd`, which its owner serves, end the sleep too.
    pub fn include(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(OTHER), EventFlags::IN)?)
    }

    /// Prepares for sleep. The caller must poll the completion queue once more.
    pub fn arm(&mut self) -> io::Result<()> {
        if !self.armed {
            self.completions.arm(false)?;
            self.armed = true;
        }
        Ok(())
    }

    /// Clears what made [`fd`](Self::fd) readable, and says whether a period has passed. It fails if the
    /// device has.
    pub fn service(&mut self) -> io::Result<bool> {
        let mut room = [MaybeUninit::uninit(); 4];
        let ready = match epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) {
            Err(Errno::INTR) => return Ok(false),
            ready => ready?.0,
        };
        let mut ticked = false;
        for event in ready {
            match event.data.u64() {
                COMPLETIONS => self.armed &= !self.completions.take_notice(),
                DEVICE => self.completions.adapter().read_events()?,
                TIMER => ticked = rustix::io::read(&self.timer, &mut [0; 8]).is_ok(),
                _ => {}
            }
        }
        Ok(ticked)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
