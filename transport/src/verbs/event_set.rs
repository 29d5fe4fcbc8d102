//! One epoll descriptor on which to sleep for completion queues, the device's asynchronous events and a periodic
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

use super::raw::{Adapter, CompletionQueue, Finished};

/// Epoll tokens, above those of the added descriptors. A completion queue's is `QUEUES` plus its index.
const DEVICE: u64 = 1 << 32;
const TIMER: u64 = DEVICE + 1;
const QUEUES: u64 = DEVICE + 2;

pub(crate) struct EventSet {
    /// Each completion queue, and whether a completion event has been requested and has not been read yet.
    queues: Vec<(Arc<CompletionQueue>, bool)>,
    adapter: Arc<Adapter>,
    epoll: OwnedFd,
    timer: OwnedFd,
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
        let adapter = completions.adapter().clone();
        for (fd, source) in [(adapter.events_fd(), DEVICE), (timer.as_fd(), TIMER)] {
            epoll::add(&epoll, fd, EventData::new_u64(source), EventFlags::IN)?;
        }
        let mut set = Self { queues: Vec::new(), adapter, epoll, timer };
        set.add_queue(completions).map(|()| set)
    }

    pub fn add_queue(&mut self, queue: Arc<CompletionQueue>) -> io::Result<()> {
        epoll::add(
            &self.epoll,
            queue.fd(),
            EventData::new_u64(QUEUES + self.queues.len() as u64),
            EventFlags::IN,
        )?;
        self.queues.push((queue, false));
        Ok(())
    }

    /// A completion queue that fewer than `most` queue pairs use. They are all that hold one, apart from this set.
    pub fn queue_with_room(&self, most: usize) -> Option<Arc<CompletionQueue>> {
        self.queues.iter().map(|(queue, _)| queue).find(|queue| Arc::strong_count(queue) - 1 < most).cloned()
    }

    /// Hands one batch of each queue's completions to `handle`, and says whether there may be more.
    #[inline]
    pub fn poll(&self, mut handle: impl FnMut(Finished)) -> io::Result<bool> {
        self.queues.iter().try_fold(false, |more, (queue, _)| Ok(queue.poll(&mut handle)? | more))
    }

    /// Adds a socket, for which [`service`](Self::service) reports `token` once the other end has closed it.
    pub fn add_hangup(&self, socket: BorrowedFd<'_>, token: u32) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(token.into()), EventFlags::RDHUP)?)
    }

    /// Adds a descriptor of the caller, for which [`service`](Self::service) reports `token`.
    pub fn add(&self, fd: BorrowedFd<'_>, token: u32) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(token.into()), EventFlags::IN)?)
    }

    pub fn remove(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Prepares for sleep. The caller must poll once more.
    pub fn arm(&mut self) -> io::Result<()> {
        for (queue, is_armed) in self.queues.iter_mut().filter(|(_, is_armed)| !is_armed) {
            queue.arm(false)?;
            *is_armed = true;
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
                DEVICE => drop(self.adapter.read_events()),
                TIMER => ticked = rustix::io::read(&self.timer, &mut [0; 8]).is_ok(),
                token @ QUEUES.. => {
                    let (queue, is_armed) = &mut self.queues[(token - QUEUES) as usize];
                    *is_armed &= !queue.take_event();
                }
                token => ready(token as u32),
            }
        }
        self.adapter.status().map(|()| ticked).inspect_err(|_| {
            // The files of a failed device can stay readable for ever, which would keep the caller from sleeping.
            self.remove(self.adapter.events_fd());
            self.queues.iter().for_each(|(queue, _)| self.remove(queue.fd()));
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
