//! How the progress thread sleeps, and how other threads wake it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::Duration;

use rustix::event::EventfdFlags;
use rustix::event::epoll::{self, EventData, EventFlags};

/// Longer timeouts are cut to this.
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// The owner of a file descriptor that the driver sleeps on.
#[derive(Clone, Copy)]
pub(crate) enum EventSource {
    Waker,
    Fabric,
    /// The part of a kind of link that all its clients share.
    SharedEnd,
    /// The link of the client with this key.
    Client(usize),
}

/// An epoll instance over the waker, the fabrics and the clients' links.
pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    pub fn register(&self, file: BorrowedFd<'_>, source: EventSource) -> io::Result<()> {
        let code = match source {
            EventSource::Waker => 0,
            EventSource::Fabric => 1,
            EventSource::SharedEnd => 2,
            EventSource::Client(key) => key as u64 + 3,
        };
        Ok(epoll::add(&self.0, file, EventData::new_u64(code), EventFlags::IN)?)
    }

    pub fn deregister(&self, file: BorrowedFd<'_>) {
        epoll::delete(&self.0, file).expect("the file is registered");
    }

    /// Waits for at most `timeout`, and returns the sources that are readable.
    pub fn wait<'a>(
        &self,
        events: &'a mut [MaybeUninit<epoll::Event>; 64],
        timeout: Duration,
    ) -> impl Iterator<Item = EventSource> + use<'a> {
        // The timeout is rounded up to milliseconds, since a finer one needs a newer kernel than some cards have.
        let timeout = Duration::from_millis(timeout.min(LONGEST_SLEEP).as_nanos().div_ceil(1_000_000) as u64);
        let timeout = timeout.try_into().expect("an hour fits");
        // The call fails only when a signal interrupts it.
        let ready = epoll::wait(&self.0, events, Some(&timeout)).map(|(ready, _)| ready).unwrap_or_default();
        ready.iter().map(|event| match event.data.u64() {
            0 => EventSource::Waker,
            1 => EventSource::Fabric,
            2 => EventSource::SharedEnd,
            code => EventSource::Client(code as usize - 3),
        })
    }
}

/// Wakes the progress thread. It makes no system call while that thread is awake.
pub(crate) struct ProgressWaker {
    is_sleeping: AtomicBool,
    event: OwnedFd,
}

impl ProgressWaker {
    pub fn new() -> io::Result<Self> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { is_sleeping: AtomicBool::new(false), event })
    }

    /// Call this after queueing work for the progress thread.
    pub fn wake(&self) {
        // This fence orders the caller's push before the load of the flag. The one in `set_sleeping` orders the store
        // of the flag before the progress thread's last look at the queues. So one thread sees the other's write.
        fence(Ordering::SeqCst);
        if self.is_sleeping.load(Ordering::Relaxed) {
            // The write fails only when the counter is full, and then the thread is woken anyway.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    pub fn set_sleeping(&self, is_sleeping: bool) {
        self.is_sleeping.store(is_sleeping, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Consumes the wake-ups so far, so that the file descriptor is no longer readable.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.event, &mut [0u8; 8]);
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
