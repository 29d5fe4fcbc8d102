//! Shares an allocator's blocks with the agent. The agent gets the allocator's file once, and maps what descriptors
//! name in it, so sharing a block takes no message.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use outboard_proto::{Access, BufferRef, MemoryKind, format_bytes};
use zerocopy::IntoBytes;

use super::handshake;
use super::layout::Shared;
use crate::allocator::{SharedFile, commit, forbidden_by_limit};
use crate::fork::ForkDetector;
use crate::{AccessGuard, MemoryHandle, Permission, Span};

pub(super) struct Outbox {
    quota_bytes: u64,
    books: Arc<Books>,
}

/// The parts of a connection through which memory is shared.
pub(super) struct WayToAgent {
    pub shared: Arc<Shared>,
    pub doorbell: Arc<OwnedFd>,
    pub socket: Arc<OwnedFd>,
}

/// Counts what is shared, and logs it for the agent's [keys](super::keys).
struct Books {
    shared_bytes: AtomicU64,
    /// The way to the present agent, and the file if that agent has it. The lock lets one thread at a time write the log.
    agent: Mutex<(WayToAgent, Option<Arc<SharedFile>>)>,
}

impl Books {
    fn agent(&self) -> MutexGuard<'_, (WayToAgent, Option<Arc<SharedFile>>)> {
        self.agent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A range of the file that is shared, and counts against the quota, until this is dropped.
struct Share {
    range: Range<u64>,
    books: Weak<Books>,
    fork: ForkDetector,
}

impl AccessGuard for Share {}

impl Drop for Share {
    fn drop(&mut self) {
        // A forked child does not have the link's memory.
        let Some(books) = self.books.upgrade().filter(|_| !self.fork.is_forked_child()) else { return };
        books.shared_bytes.fetch_sub(self.range.end - self.range.start, Relaxed);
        let (way, _) = &*books.agent();
        way.shared.share_log().push(&self.range);
        if way.shared.agent().pins_memory.load(SeqCst) != 0 {
            let _ = rustix::io::write(&way.doorbell, 1u64.as_bytes());
        }
    }
}

impl Outbox {
    pub fn new(quota_bytes: u64, way: WayToAgent) -> Self {
        let books = Books { shared_bytes: AtomicU64::new(0), agent: Mutex::new((way, None)) };
        Self { quota_bytes, books: Arc::new(books) }
    }

    /// Shares all that is shared so far with the agent's successor.
    pub fn renew(&self, successor: WayToAgent) -> io::Result<()> {
        let (way, sent) = &mut *self.books.agent();
        if let Some(file) = sent {
            send_file(&successor.socket, file)?;
            // An agent makes keys only once the log has an entry.
            successor.shared.share_log().push(&(0..0));
        }
        *way = successor;
        Ok(())
    }

    pub fn share(&self, pages: Span, file: Option<&Arc<SharedFile>>) -> io::Result<MemoryHandle> {
        let file = file.ok_or_else(forbidden_by_limit)?;
        let (address, bytes) = (file.locate(pages).offset, pages.len() as u64);
        let share = self.admit(address, bytes)?;
        self.send_once(file)?;
        commit(pages)?;
        self.books.agent().0.shared.share_log().push(&share.range);
        let name = BufferRef { address, bytes, key: 0, kind: MemoryKind::Region as u32 };
        Ok(MemoryHandle::registered(name, pages, Access::Mapped, Permission::ReadWrite)
            .guarded_by(Arc::new(share)))
    }

    fn admit(&self, address: u64, bytes: u64) -> io::Result<Share> {
        let add = |held: u64| held.checked_add(bytes).filter(|&total| total <= self.quota_bytes);
        self.books.shared_bytes.fetch_update(Relaxed, Relaxed, add).map_err(|held| {
            let [bytes, held, most] = [bytes, held, self.quota_bytes].map(format_bytes);
            let message = format!(
                "a buffer of {bytes} is over this client's quota: it holds {held}, and the agent allows {most}; \
                 free some, or raise quota.memory in the agent's config"
            );
            io::Error::new(io::ErrorKind::QuotaExceeded, message)
        })?;
        let (books, fork) = (Arc::downgrade(&self.books), ForkDetector::for_this_process());
        Ok(Share { range: address..address + bytes, books, fork })
    }

    fn send_once(&self, file: &Arc<SharedFile>) -> io::Result<()> {
        let (way, sent) = &mut *self.books.agent();
        match sent {
            Some(sent) if Arc::ptr_eq(sent, file) => Ok(()),
            Some(_) => Err(io::Error::other("a link shares the memory of only one allocator")),
            None => send_file(&way.socket, file).map(|()| *sent = Some(file.clone())),
        }
    }
}

fn send_file(socket: &OwnedFd, file: &SharedFile) -> io::Result<()> {
    match handshake::send_files(socket, [0; 2], &[file.fd()?]) {
        // If the link has ended, the post that follows reports that, as on the other links.
        Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {
            Ok(())
        }
        result => result,
    }
}
