//! The memory that a host and its agent both map. Either may write any of it at any time.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use outboard_proto::REQUEST_SLOTS;
use rustix::thread::futex;

use super::arena::MAX_REGIONS;
use super::keys::ShareLog;
use super::ring::Ring;
use super::wake::{Armed, Sleepers};
use crate::Mapping;
use crate::link::table::{TABLE_BYTES, Table};
use crate::link::word::Entry;

#[repr(C)]
struct Layout {
    table: [Entry; REQUEST_SLOTS],
    ring: [Entry; REQUEST_SLOTS],
    agent: AgentState,
    host: HostState,
    regions: [AtomicU64; MAX_REGIONS],
    share_log: ShareLog,
}

const _: () = assert!(REQUEST_SLOTS.is_power_of_two());

/// The agent's flags, which each post reads. They have their own cache lines, and do not change while the agent polls.
#[repr(C, align(128))]
pub(super) struct AgentState {
    pub armed: Armed,
    /// Not zero once the agent has ended the link of its own accord.
    pub dropped: AtomicU64,
    /// Not zero once the kernel has stopped letting the agent copy to and from the host's plain memory.
    pub copy_refused: AtomicU64,
    /// Not zero once the agent has pinned library memory, and so wants to be woken when some is no longer shared.
    pub pins_memory: AtomicU64,
}

/// The host's flag, which the agent reads after completions. It does not change while the host spins.
#[repr(C, align(128))]
struct HostState {
    sleepers: Sleepers,
}

/// One side's mapping of the [`Layout`].
pub(super) struct Shared(Mapping);

impl Shared {
    /// Makes the shared memory, and returns the file from which the host maps it.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::shared(size_of::<Layout>())?;
        let shared = Self::new(mapping)?;
        shared.ring().clear();
        Ok((shared, file))
    }

    /// Maps the agent's file.
    pub fn from_untrusted_file(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::new(Mapping::from_untrusted_file(file)?)
    }

    fn new(mapping: Mapping) -> io::Result<Self> {
        if mapping.span().len() < size_of::<Layout>() {
            return Err(super::handshake::incompatible());
        }
        mapping.prefault(2 * TABLE_BYTES)?;
        Ok(Self(mapping))
    }

    #[inline]
    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned, long enough, and lives as long as `self`. A layout is only
        // atomics, which hold any bits and may change at any time.
        unsafe { &*self.0.span().start().cast() }
    }

    #[inline]
    pub fn table(&self) -> Table<'_> {
        Table::at_start_of(&self.0)
    }

    #[inline]
    pub fn ring(&self) -> Ring<'_> {
        Ring(&self.layout().ring)
    }

    #[inline]
    pub fn agent(&self) -> &AgentState {
        &self.layout().agent
    }

    /// A released library's list of its library buffers.
    #[inline]
    pub fn regions(&self) -> &[AtomicU64] {
        &self.layout().regions
    }

    pub fn share_log(&self) -> &ShareLog {
        &self.layout().share_log
    }

    /// Sleeps, unless `done`, until the agent wakes the host or for `timeout`.
    pub fn sleep(&self, done: &dyn Fn() -> bool, timeout: Duration) {
        let value = self.layout().host.sleepers.announce();
        if !done() {
            // An error only makes the caller poll again. A timeout too long to express is no timeout.
            let timeout = timeout.try_into().ok();
            let _ = futex::wait(self.futex(), futex::Flags::empty(), value as u32, timeout.as_ref());
        }
    }

    /// Wakes the host's threads, if any sleeps.
    #[inline]
    pub fn wake(&self) {
        if self.layout().host.sleepers.take() {
            let _ = futex::wake(self.futex(), futex::Flags::empty(), i32::MAX as u32);
        }
    }

    fn futex(&self) -> &AtomicU32 {
        // SAFETY: this is the low half of a live, aligned atomic, and only the kernel reads it at this size.
        unsafe { AtomicU32::from_ptr(self.layout().host.sleepers.0.as_ptr().cast()) }
    }
}
