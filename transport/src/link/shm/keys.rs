//! The keys of a client's library memory for the direct path, and how the agent learns that one is stale.
//!
//! A key holds the pages that the client's file had when it was made. The client frees pages by punching holes, so the
//! same range can have other pages later. It never does so inside a range that it has shared, and it logs each range when
//! it starts to share it, before any descriptor names it. The agent reads that log before each use of its cache. The
//! client also logs a range when it stops sharing it, which only serves to unpin the pages.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::direct::{DirectKey, KeyMaker};
use crate::{AccessGuard, MemoryHandle, Span};

const LOG_ENTRIES: usize = 256;
/// The most keys that are kept for one client. The one that has been idle for longest goes first.
const MOST_KEYS: usize = 256;
/// A key that was refused is asked for again after this time.
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// The last ranges of its file that the client has started or stopped sharing. It lies in shared memory.
#[repr(C, align(128))]
pub(super) struct ShareLog {
    /// How many ranges have been logged.
    count: AtomicU64,
    /// The start and the end of each.
    ranges: [[AtomicU64; 2]; LOG_ENTRIES],
}

impl ShareLog {
    /// Only one thread may do this at a time.
    pub fn push(&self, range: &Range<u64>) {
        let count = self.count.load(SeqCst);
        let [start, end] = &self.ranges[count as usize % LOG_ENTRIES];
        start.store(range.start, SeqCst);
        end.store(range.end, SeqCst);
        self.count.store(count.wrapping_add(1), SeqCst);
    }

    /// Visits the ranges that follow the first `seen`, and advances that number. If some have been overwritten, it also
    /// visits the whole file.
    fn read(&self, seen: &mut u64, mut visit: impl FnMut(Range<u64>)) {
        let (first, count) = (*seen, self.count.load(SeqCst));
        for ahead in 0..count.wrapping_sub(first).min(LOG_ENTRIES as u64) {
            let [start, end] = &self.ranges[first.wrapping_add(ahead) as usize % LOG_ENTRIES];
            visit(start.load(SeqCst)..end.load(SeqCst));
        }
        // The client may be in the middle of writing the entry after the last one that it has counted.
        if self.count.load(SeqCst).wrapping_sub(first) >= LOG_ENTRIES as u64 {
            visit(0..u64::MAX);
        }
        *seen = count;
    }
}

struct CachedKey {
    /// The pages' offsets in the client's file.
    pages: Range<u64>,
    /// The window through which they were registered, whose addresses the key goes by.
    window: Weak<dyn AccessGuard>,
    key: Arc<DirectKey>,
    asked_at: Instant,
}

/// The agent's keys for one client.
#[derive(Default)]
pub(super) struct KeyCache {
    /// The one that was used last comes last.
    keys: Vec<CachedKey>,
    seen: u64,
}

impl KeyCache {
    /// Forgets the keys of the ranges that the client has logged since the last call.
    pub fn drop_stale(&mut self, log: &ShareLog) {
        log.read(&mut self.seen, |range| {
            self.keys.retain(|cached| cached.pages.end <= range.start || range.end <= cached.pages.start);
        });
    }

    /// The key for `buffer`, which lies in a window on `file`. It covers only the pages that the buffer touches.
    pub fn key_for(
        &mut self,
        buffer: &MemoryHandle,
        file: &Arc<OwnedFd>,
        log: &ShareLog,
        maker: &KeyMaker,
    ) -> Option<Arc<DirectKey>> {
        self.drop_stale(log);
        // A library that keeps no log could free the pages unnoticed.
        let window = buffer.guard().filter(|_| self.seen != 0)?;
        let (name, page) = (buffer.name(), rustix::param::page_size() as u64);
        let pages = name.address / page * page..(name.address + name.bytes).next_multiple_of(page);
        let is_alike = |cached: &CachedKey| {
            maker.has_made(&cached.key) && std::ptr::addr_eq(cached.window.as_ptr(), Arc::as_ptr(window))
        };
        let covers =
            |outer: &Range<u64>, inner: &Range<u64>| outer.start <= inner.start && inner.end <= outer.end;
        let found = self.keys.iter().rposition(|cached| covers(&cached.pages, &pages) && is_alike(cached));
        let found = found.map(|index| self.keys.remove(index));
        let is_worth_keeping =
            |cached: &CachedKey| !cached.key.is_refused() || cached.asked_at.elapsed() < RETRY_AFTER;
        let cached = found.filter(is_worth_keeping).unwrap_or_else(|| {
            self.keys.retain(|cached| !(covers(&pages, &cached.pages) && is_alike(cached)));
            self.keys.drain(..self.keys.len().saturating_sub(MOST_KEYS - 1));
            let start = buffer.span().start().wrapping_sub((name.address - pages.start) as usize);
            let span = Span::new(start, (pages.end - pages.start) as usize);
            let key = register(maker, span, pages.clone(), window.clone(), file.clone());
            CachedKey { pages, window: Arc::downgrade(window), key, asked_at: Instant::now() }
        });
        let key = cached.key.clone();
        self.keys.push(cached);
        Some(key)
    }
}

/// Starts to register `span`, which is where `window` maps the `pages` of `file`.
#[allow(unsafe_code)]
fn register(
    maker: &KeyMaker,
    span: Span,
    pages: Range<u64>,
    window: Arc<dyn AccessGuard>,
    file: Arc<OwnedFd>,
) -> Arc<DirectKey> {
    maker.make(move |domain| {
        // Registering a hole would commit its pages, at the agent's expense. The library commits all that it shares.
        if rustix::fs::seek(&file, rustix::fs::SeekFrom::Hole(pages.start))? < pages.end {
            return Err(io::Error::other("the client has not committed its pages"));
        }
        // SAFETY: the window maps whole pages of a client's memory, and is held until the call has returned.
        let grant = unsafe { domain.register(span) };
        drop(window);
        grant
    })
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;
    use crate::allocator::FileWindows;
    use crate::direct::{DirectMode, KeyDomain, KeyGrant, KeyPair, PATTERN_BYTES};
    use crate::link::MemoryQuota;

    /// Gives each region its length in pages as its key.
    struct Lengths;

    impl KeyDomain for Lengths {
        #[allow(unsafe_code)]
        unsafe fn register(&self, span: Span) -> io::Result<KeyGrant> {
            let local = (span.len() / rustix::param::page_size()) as u32;
            Ok(KeyGrant { keys: KeyPair { local, remote: 0 }, span, guard: Box::new(()) })
        }

        fn import(&self, _: &[u8]) -> io::Result<KeyGrant> {
            unreachable!()
        }

        fn test(&self, _: &KeyGrant, _: u64, _: &[u8; PATTERN_BYTES]) -> io::Result<()> {
            unreachable!()
        }
    }

    #[test]
    #[cfg_attr(miri, ignore = "Miri has no memfd")]
    fn a_key_covers_only_committed_pages_and_lasts_until_its_range_is_logged() {
        let page = rustix::param::page_size() as u64;
        let file = crate::memory::sealed_file(1 << 30).unwrap();
        rustix::io::pwrite(&file, &vec![1; 8 * page as usize], 0).unwrap();
        let mut windows = FileWindows::new(file, MemoryQuota::SURE_SHARE).unwrap();
        let log = ShareLog { count: 0.into(), ranges: FromZeros::new_zeroed() };
        let maker = KeyMaker::start(Arc::new(Lengths), DirectMode::On, vec!["shm"]).unwrap();
        let mut cache = KeyCache::default();
        let mut key_for = |address: u64, bytes: u64| {
            let (span, mapping) = windows.span(address, bytes).unwrap();
            let name = outboard_proto::BufferRef { address, bytes, ..Default::default() };
            let key =
                cache.key_for(&MemoryHandle::mapped(name, span, mapping), windows.file(), &log, &maker)?;
            while key.keys_for(span).is_none() && !key.is_refused() {
                std::thread::yield_now();
            }
            Some((key.keys_for(span).map(|keys| keys.local), key))
        };
        assert!(key_for(0, page).is_none(), "nothing has been logged");
        log.push(&(0..8 * page));
        let (pages, first) = key_for(page + 1, 3 * page).unwrap();
        assert_eq!(pages, Some(4));
        assert_eq!(key_for(6 * page, 3 * page).unwrap().0, None, "it reaches into a hole");

        log.push(&(5 * page..6 * page));
        assert!(Arc::ptr_eq(&key_for(2 * page, 10).unwrap().1, &first));
        log.push(&(4 * page..5 * page));
        let (pages, second) = key_for(2 * page, 10).unwrap();
        assert_eq!(pages, Some(1));
        log.push(&(2 * page..3 * page));
        (0..LOG_ENTRIES).for_each(|_| log.push(&(7 * page..8 * page)));
        assert!(!Arc::ptr_eq(&key_for(2 * page, 10).unwrap().1, &second), "the log has overflowed");
    }
}
