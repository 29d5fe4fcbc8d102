//! The memory cache, which makes plain memory cheap when a program uses it again.
//!
//! A range that comes back gets huge pages, which the kernel copies and pins much faster. Over a link that registers
//! memory with a device it also keeps its registration, for as long as the [monitor](monitor) vouches for its pages.
//!
//! A request takes an entry out of the cache, and puts it back only after a success. So no two requests share a key, and
//! the key of a failed request can be revoked without harm to another. Deregistering takes system calls, so it never
//! happens while the cache's lock is held.
#![allow(unsafe_code)]

mod history;
mod monitor;
mod report;
mod userfaultfd;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use outboard_proto::Access;
use outboard_transport::link::KeyLifetime;
use outboard_transport::{HUGE_PAGE_BYTES, MemoryHandle, Permission, Span, thread};
use rustix::process::{Resource, getrlimit};

use self::history::History;
use self::monitor::{Monitor, Watch};
pub use self::report::MemoryReport;
use crate::lock;
use crate::session::Session;
use crate::staging::addresses;

/// Up to this size, copying memory costs the host less than registering it with a device for one call.
const COPY_ONCE_BYTES: usize = 256 << 10;
/// The most idle entries. Over `doca` each counts against the agent's quota of regions for this client.
const MAX_ENTRIES: usize = 256;

/// The most idle bytes that a context keeps pinned, unless it is told otherwise. The locked-memory limit is shared with
/// the MPI library, and the machine's memory with the other ranks.
pub(crate) fn default_limit_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    let lockable = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    let bytes = (machine.totalram * u64::from(machine.mem_unit) / 16).min(lockable / 4).min(1 << 30);
    bytes - bytes % (1 << 20)
}

/// How a call uses a range of plain memory.
#[derive(Clone, Copy)]
pub(crate) struct PlainUse {
    pub span: Span,
    pub permission: Permission,
    pub lifetime: KeyLifetime,
    /// Whether whole pages may lie between the call's blocks. They may be unmapped, or change during the call.
    pub has_gaps: bool,
}

/// One request's registration of plain memory.
pub(crate) struct PlainRegistration {
    pub handle: MemoryHandle,
    /// Set if the registration may be cached.
    watch: Option<Watch>,
}

#[derive(Default)]
struct CacheState {
    /// In the order in which they were put back.
    idle: Vec<PlainRegistration>,
    history: History,
}

impl CacheState {
    fn idle_bytes(&self) -> u64 {
        self.idle.iter().map(|entry| entry.handle.span().len() as u64).sum()
    }
}

/// The counts of [`MemoryReport`].
#[derive(Default)]
struct Counters {
    hits: AtomicU64,
    registrations: AtomicU64,
    unwatchable: AtomicU64,
    huge_page_ranges: AtomicU64,
}

/// The cache of one session.
pub(crate) struct MemoryCache {
    /// The most idle bytes that it keeps registered, or `None` if it is off.
    limit_bytes: Option<u64>,
    monitor: OnceLock<Result<Arc<Monitor>, String>>,
    state: Mutex<CacheState>,
    counters: Counters,
}

impl MemoryCache {
    pub fn new(limit_bytes: Option<u64>) -> Self {
        Self { limit_bytes, monitor: OnceLock::new(), state: Mutex::default(), counters: Counters::default() }
    }

    /// Gives the agent of `session` access to plain memory. `None` if the memory must be, or is better, copied.
    ///
    /// # Safety
    /// The memory that the call uses must stay valid for that access until the result is put back or dropped, which must
    /// not happen while a request that names it is open.
    pub unsafe fn acquire(
        &self,
        session: &Session,
        usage: PlainUse,
    ) -> io::Result<Option<PlainRegistration>> {
        let PlainUse { span, permission, mut lifetime, has_gaps } = usage;
        let Ok(access) = session.link.plain_access() else { return Ok(None) };
        let (is_pinned, mut watch) = (access == Access::Device, None);
        if let Some(limit_bytes) = self.limit_bytes.filter(|_| !has_gaps) {
            if let Some(entry) = self.take_entry(span, permission) {
                return Ok(Some(entry));
            }
            // Pinned pages cannot be collapsed, so this comes before the registration.
            let is_worth_keeping = self.record_use(span);
            if is_pinned && is_worth_keeping && span.len() as u64 <= limit_bytes {
                watch = self.watch(span);
            }
        }
        if watch.is_some() {
            lifetime = KeyLifetime::ManyCalls;
        } else if is_pinned && lifetime == KeyLifetime::OneCall && span.len() <= COPY_ONCE_BYTES {
            return Ok(None);
        }
        // SAFETY: the caller's promise. A cached handle is named again only while its range has the same pages.
        let handle = unsafe {
            match has_gaps {
                // A device refuses a range with a hole, and then the blocks are copied one by one.
                true => session.link.register(span, permission, lifetime).ok().flatten(),
                false => session.register(span, permission, lifetime)?,
            }
        };
        self.counters.registrations.fetch_add((is_pinned && handle.is_some()).into(), Relaxed);
        Ok(handle.map(|handle| PlainRegistration { handle, watch }))
    }

    /// Counts a use of `span` that found no entry, and gives it huge pages if it has come back. Returns whether a
    /// registration of it would be worth keeping.
    pub fn record_use(&self, span: Span) -> bool {
        if self.limit_bytes.is_none() {
            return false;
        }
        let page_faults = (span.len() >= HUGE_PAGE_BYTES).then(thread::minor_page_faults);
        let advice = lock(&self.state).history.record_miss(addresses(span), page_faults);
        if advice.use_huge_pages && span.collapse_resident_pages() {
            self.counters.huge_page_ranges.fetch_add(1, Relaxed);
        }
        advice.keep_registration
    }

    fn watch(&self, span: Span) -> Option<Watch> {
        let watch = self.monitor.get_or_init(Monitor::get).as_ref().ok()?.watch(addresses(span));
        self.counters.unwatchable.fetch_add(watch.is_none().into(), Relaxed);
        watch
    }

    /// Takes the newest entry that holds `span` with exactly `permission`, and drops those whose pages have changed.
    fn take_entry(&self, span: Span, permission: Permission) -> Option<PlainRegistration> {
        let is_current = self.monitor.get()?.as_ref().ok()?.catch_up();
        let mut state = lock(&self.state);
        let is_stale = |entry: &mut PlainRegistration| !entry.watch.as_ref().is_some_and(Watch::is_intact);
        let stale: Vec<PlainRegistration> = state.idle.extract_if(.., is_stale).collect();
        let fits = |PlainRegistration { handle, .. }: &PlainRegistration| {
            is_current && handle.permission() == permission && handle.name_of(span).is_some()
        };
        let entry = state.idle.iter().rposition(fits).map(|index| state.idle.remove(index));
        if entry.is_some() {
            state.history.record_hit(&addresses(span));
            self.counters.hits.fetch_add(1, Relaxed);
        }
        drop(state);
        drop(stale);
        entry
    }

    /// Whether the pages of a watched registration, which a persistent request has kept, may have been replaced.
    pub fn has_changed(&self, registration: &PlainRegistration) -> bool {
        let is_current = || matches!(self.monitor.get(), Some(Ok(monitor)) if monitor.catch_up());
        registration.watch.as_ref().is_some_and(|watch| !(is_current() && watch.is_intact()))
    }

    /// Keeps the registration of a request that has succeeded if it is watched, and otherwise ends it.
    pub fn put_back(&self, registration: PlainRegistration) {
        let Some(limit_bytes) = self.limit_bytes.filter(|_| registration.watch.is_some()) else { return };
        let mut state = lock(&self.state);
        state.idle.push(registration);
        let mut evicted = Vec::new();
        while state.idle.len() > MAX_ENTRIES || state.idle_bytes() > limit_bytes {
            evicted.push(state.idle.remove(0));
        }
        drop(state);
        drop(evicted);
    }

    /// Ends all idle registrations.
    pub fn clear(&self) {
        let evicted = std::mem::take(&mut lock(&self.state).idle);
        drop(evicted);
    }
}
