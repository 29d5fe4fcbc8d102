//! Shares an allocator's blocks with the agent. The agent gets the allocator's file once, and maps what descriptors
//! name in it, so sharing a block takes no message.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use outboard_proto::{Access, BufferRef, MemoryKind, format_bytes};
use zerocopy::IntoBytes;

use super::handshake;
use super::layout::Shared;
use crate::allocator::{SharedFile, commit, forbidden_by_limit};
use crate::fork::ForkDetector;
use crate::{AccessGuard, MemoryHandle, Permission, Span};

pub(super) struct Outbox {
    sent: Mutex<Option<Arc<SharedFile>>>,
    quota_bytes: u64,
    books: Arc<Books>,
}

/// Counts what is shared, and logs it for the agent's [keys](super::keys).
struct Books {
    shared_bytes: AtomicU64,
    /// The lock lets one thread at a time write the log.
    link_memory: Mutex<Arc<Shared>>,
    doorbell: Arc<OwnedFd>,
}

impl Books {
    /// Returns whether the agent has pinned any memory.
    fn log(&self, range: &Range<u64>) -> bool {
        let memory = self.link_memory.lock().unwrap_or_else(PoisonError::into_inner);
        memory.share_log().push(range);
        memory.agent().pins_memory.load(SeqCst) != 0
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
        if books.log(&self.range) {
            let _ = rustix::io::write(&books.doorbell, 1u64.as_bytes());
        }
    }
}

impl Outbox {
    pub fn new(quota_bytes: u64, link_memory: Arc<Shared>, doorbell: Arc<OwnedFd>) -> Self {
        let books = Books { shared_bytes: AtomicU64::new(0), link_memory: Mutex::new(link_memory), doorbell };
        Self { sent: Mutex::default(), quota_bytes, books: Arc::new(books) }
    }

    pub fn share(
        &self,
        socket: &OwnedFd,
        pages: Span,
        file: Option<&Arc<SharedFile>>,
    ) -> io::Result<MemoryHandle> {
        let file = file.ok_or_else(forbidden_by_limit)?;
        let (address, bytes) = (file.locate(pages).offset, pages.len() as u64);
        let share = self.admit(address, bytes)?;
        self.send_once(socket, file)?;
        commit(pages)?;
        self.books.log(&share.range);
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

    fn send_once(&self, socket: &OwnedFd, file: &Arc<SharedFile>) -> io::Result<()> {
        let mut sent = self.sent.lock().unwrap_or_else(PoisonError::into_inner);
        match &*sent {
            Some(sent) if Arc::ptr_eq(sent, file) => return Ok(()),
            Some(_) => return Err(io::Error::other("a link shares the memory of only one allocator")),
            None => {}
        }
        match handshake::send_files(socket, [0; 2], &[file.fd()?]) {
            // If the link has ended, the post that follows reports that, as on the other links.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {}
            result => result?,
        }
        *sent = Some(file.clone());
        Ok(())
    }
}
