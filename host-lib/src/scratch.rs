//! The pool of library buffers that are kept for reuse, because making one takes several system calls.
//!
//! The pool serves the library's own bounce buffers and [`Context::recycled_buffer`](crate::Context::recycled_buffer).
//! Freeing a region takes system calls too, so it never happens while the pool's lock is held.

use std::sync::Mutex;

use outboard_transport::link::Region;

use crate::lock;

/// No region of the pool is smaller than this.
const MIN_REGION_BYTES: usize = 16 << 10;
/// A region up to this size may serve any smaller request. A larger one may be at most twice the size needed.
const SMALL_REGION_BYTES: usize = 128 << 10;
/// The most idle regions. Each counts against the agent's quota of regions for this client.
const MAX_IDLE_REGIONS: usize = 256;
/// The idle bytes that the pool may keep in addition to the most that were ever in use at the same time.
const BASE_IDLE_BYTES: usize = 128 << 20;
/// This many of the newest idle regions, enough for one call's input and output, are kept whatever their size.
const ALWAYS_KEPT_REGIONS: usize = 2;

/// What the pool needs to know of a region. The tests use regions that have no memory.
pub(crate) trait Capacity {
    fn capacity_bytes(&self) -> usize;
}

impl Capacity for Region {
    #[inline]
    fn capacity_bytes(&self) -> usize {
        self.mapping.span().len()
    }
}

/// The idle regions of one session, and the record of use that limits them.
///
/// The limit grows with the peak use, so a program that needs the same temporaries in every step allocates them only
/// in the first step, however large they are.
pub(crate) struct ScratchPool<R = Region>(Mutex<PoolState<R>>);

struct PoolState<R> {
    /// In the order in which they were returned.
    idle: Vec<R>,
    idle_bytes: usize,
    in_use_bytes: usize,
    peak_in_use_bytes: usize,
}

impl<R: Capacity> ScratchPool<R> {
    pub fn new() -> Self {
        Self(Mutex::new(PoolState { idle: Vec::new(), idle_bytes: 0, in_use_bytes: 0, peak_in_use_bytes: 0 }))
    }

    /// Returns a region of at least `bytes`: the newest idle one that fits, or else a new one from `allocate`.
    /// The caller must hand it to [`put_back`](Self::put_back) afterwards.
    pub fn take<E>(&self, bytes: usize, allocate: impl FnOnce(usize) -> Result<R, E>) -> Result<R, E> {
        // Sizes are rounded up by at most an eighth, so that a slowly growing request does not allocate each time.
        let rounded = bytes.next_multiple_of(MIN_REGION_BYTES.max(bytes.next_power_of_two() / 16));
        let fitting = bytes..=rounded.saturating_mul(2).max(SMALL_REGION_BYTES);
        let mut state = lock(&self.0);
        let region = match state.idle.iter().rposition(|region| fitting.contains(&region.capacity_bytes())) {
            Some(index) => state.remove_idle(index),
            None => {
                drop(state);
                let region = allocate(rounded)?;
                state = lock(&self.0);
                region
            }
        };
        state.in_use_bytes += region.capacity_bytes();
        state.peak_in_use_bytes = state.peak_in_use_bytes.max(state.in_use_bytes);
        Ok(region)
    }

    /// Keeps a region from [`take`](Self::take) for reuse, and frees the oldest idle regions if there are too many.
    pub fn put_back(&self, region: R) {
        let mut state = lock(&self.0);
        state.in_use_bytes -= region.capacity_bytes();
        state.idle_bytes += region.capacity_bytes();
        state.idle.push(region);
        let mut evicted = Vec::new();
        while state.is_over_limit() {
            evicted.push(state.remove_idle(0));
        }
        drop(state);
        drop(evicted);
    }

    /// Frees all idle regions.
    pub fn clear(&self) {
        let mut state = lock(&self.0);
        let evicted = std::mem::take(&mut state.idle);
        state.idle_bytes = 0;
        drop(state);
        drop(evicted);
    }
}

impl<R: Capacity> PoolState<R> {
    fn remove_idle(&mut self, index: usize) -> R {
        self.idle_bytes -= self.idle[index].capacity_bytes();
        self.idle.remove(index)
    }

    fn is_over_limit(&self) -> bool {
        let exempt_bytes: usize =
            self.idle.iter().rev().take(ALWAYS_KEPT_REGIONS).map(R::capacity_bytes).sum();
        self.idle.len() > MAX_IDLE_REGIONS
            || self.idle_bytes - exempt_bytes > BASE_IDLE_BYTES + self.peak_in_use_bytes
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::{Rc, Weak};

    use super::*;

    const MIB: usize = 1 << 20;

    /// Checks, when it is freed, that the pool is not locked.
    struct FakeRegion {
        bytes: usize,
        fixture: Weak<Fixture>,
    }

    impl Capacity for FakeRegion {
        fn capacity_bytes(&self) -> usize {
            self.bytes
        }
    }

    impl Drop for FakeRegion {
        fn drop(&mut self) {
            if let Some(fixture) = self.fixture.upgrade() {
                assert!(fixture.pool.0.try_lock().is_ok(), "a region was freed under the pool's lock");
                fixture.freed.borrow_mut().push(self.bytes);
            }
        }
    }

    struct Fixture {
        pool: ScratchPool<FakeRegion>,
        allocations: Cell<usize>,
        freed: std::cell::RefCell<Vec<usize>>,
    }

    impl Fixture {
        fn new() -> Rc<Self> {
            Rc::new(Self { pool: ScratchPool::new(), allocations: Cell::new(0), freed: Vec::new().into() })
        }

        fn take(self: &Rc<Self>, bytes: usize) -> FakeRegion {
            let allocate = |bytes| {
                assert!(self.pool.0.try_lock().is_ok(), "a region was allocated under the pool's lock");
                self.allocations.set(self.allocations.get() + 1);
                Ok::<_, ()>(FakeRegion { bytes, fixture: Rc::downgrade(self) })
            };
            self.pool.take(bytes, allocate).unwrap()
        }

        /// Holds regions of all these sizes at the same time, and then returns them.
        fn use_together(self: &Rc<Self>, sizes: &[usize]) {
            let regions: Vec<_> = sizes.iter().map(|&bytes| self.take(bytes)).collect();
            regions.into_iter().for_each(|region| self.pool.put_back(region));
        }
    }

    #[test]
    fn temporaries_that_are_in_use_together_are_allocated_only_in_the_first_step() {
        let fixture = Fixture::new();
        for _step in 0..3 {
            fixture.use_together(&[20 * MIB; 20]);
            fixture.use_together(&[4 * MIB; 25]);
        }
        assert_eq!(fixture.allocations.get(), 45);
        assert!(fixture.freed.borrow().is_empty());
    }

    #[test]
    fn the_oldest_regions_are_freed_beyond_the_base_and_the_peak() {
        let fixture = Fixture::new();
        // Each phase has 256 MiB in use, in regions that are too small for the next phase.
        fixture.use_together(&[8 * MIB; 32]);
        fixture.use_together(&[32 * MIB; 8]);
        // Of the 512 MiB, the pool keeps the base of 128, the peak of 256, and the newest two regions.
        assert_eq!(*fixture.freed.borrow(), [8 * MIB; 8]);
    }

    #[test]
    fn the_number_of_idle_regions_is_limited() {
        let fixture = Fixture::new();
        fixture.use_together(&[1; MAX_IDLE_REGIONS + 3]);
        assert_eq!(*fixture.freed.borrow(), [MIN_REGION_BYTES; 3]);
    }

    #[test]
    fn a_region_serves_only_requests_of_about_its_size() {
        let fixture = Fixture::new();
        let capacities = [8 * MIB, 5 * MIB, 3 * MIB, 8 * MIB + 1].map(|bytes| {
            let region = fixture.take(bytes);
            let capacity = region.bytes;
            fixture.pool.put_back(region);
            capacity
        });
        assert_eq!(capacities, [8 * MIB, 8 * MIB, 3 * MIB, 9 * MIB]);
    }

    #[test]
    fn clearing_frees_only_idle_regions_and_a_failed_allocation_does_not_count() {
        let fixture = Fixture::new();
        let in_use = fixture.take(2 * MIB);
        fixture.use_together(&[MIB]);
        assert!(fixture.pool.take(1 << 30, |_| Err(())).is_err());
        fixture.pool.clear();
        fixture.pool.put_back(in_use);
        assert_eq!(*fixture.freed.borrow(), [MIB]);
        let state = lock(&fixture.pool.0);
        assert_eq!((state.idle_bytes, state.in_use_bytes, state.peak_in_use_bytes), (2 * MIB, 0, 3 * MIB));
    }
}
