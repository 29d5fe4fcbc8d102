//! Shares an allocator's blocks with the agent. The agent gets the allocator's file once, and maps what descriptors
//! name in it, so sharing a block takes no message.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use outboard_proto::{Access, BufferRef, MemoryKind, format_bytes};

use super::handshake;
use crate::allocator::{SharedFile, commit, forbidden_by_limit};
use crate::{AccessGuard, MemoryHandle, Permission, Span};

pub(super) struct Outbox {
    sent: Mutex<Option<Arc<SharedFile>>>,
    quota_bytes: u64,
    shared_bytes: Arc<AtomicU64>,
}

/// Counts `bytes` against the quota until it is dropped.
struct QuotaShare {
    bytes: u64,
    shared_bytes: Arc<AtomicU64>,
}

impl AccessGuard for QuotaShare {}

impl Drop for QuotaShare {
    fn drop(&mut self) {
        self.shared_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Outbox {
    pub fn new(quota_bytes: u64) -> Self {
        Self { sent: Mutex::default(), quota_bytes, shared_bytes: Arc::default() }
    }

    pub fn share(
        &self,
        socket: &OwnedFd,
        pages: Span,
        file: Option<&Arc<SharedFile>>,
    ) -> io::Result<MemoryHandle> {
        let file = file.ok_or_else(forbidden_by_limit)?;
        let share = self.admit(pages.len() as u64)?;
        self.send_once(socket, file)?;
        commit(pages)?;
        let (address, kind) = (file.locate(pages).offset, MemoryKind::Region as u32);
        let name = BufferRef { address, bytes: share.bytes, key: 0, kind };
        Ok(MemoryHandle::registered(name, pages, Access::Mapped, Permission::ReadWrite)
            .guarded_by(Arc::new(share)))
    }

    fn admit(&self, bytes: u64) -> io::Result<QuotaShare> {
        let add = |held: u64| held.checked_add(bytes).filter(|&total| total <= self.quota_bytes);
        self.shared_bytes.fetch_update(Relaxed, Relaxed, add).map_err(|held| {
            let [bytes, held, most] = [bytes, held, self.quota_bytes].map(format_bytes);
            let message = format!(
                "a buffer of {bytes} is over this client's quota: it holds {held}, and the agent allows {most}; \
                 free some, or raise quota.memory in the agent's config"
            );
            io::Error::new(io::ErrorKind::QuotaExceeded, message)
        })?;
        Ok(QuotaShare { bytes, shared_bytes: self.shared_bytes.clone() })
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
