//! Watches ranges of this process's memory, and tells whether each still has the pages that it had.
//!
//! One thread for the whole process sleeps on the kernel's events, from the first watch on. A thread that unmaps
//! watched memory waits for it, perhaps with the allocator's lock held. So the monitor's thread never allocates, frees
//! or takes a lock: it only marks the entries of a fixed table.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread;

use outboard_transport::fork::ForkDetector;

use super::userfaultfd::Userfaultfd;
use crate::lock;

/// The most ranges that a process watches at once.
const MAX_WATCHES: usize = 1024;
/// How often a caller yields to an unmapping thread and to the monitor's, before it does without the cache.
const MAX_YIELDS: usize = 32;

const FREE: u8 = 0;
const CLAIMED: u8 = 1;
const INTACT: u8 = 2;
const CHANGED: u8 = 3;

#[derive(Default)]
struct WatchSlot {
    state: AtomicU8,
    start: AtomicUsize,
    end: AtomicUsize,
}

pub(super) struct Monitor {
    events: Userfaultfd,
    slots: Box<[WatchSlot]>,
    /// Odd while the thread may have read an event that it has not applied to the table yet.
    reads: AtomicU64,
    /// Whether the thread is in its loop.
    is_running: AtomicBool,
}

/// One watched range.
pub(super) struct Watch {
    monitor: Arc<Monitor>,
    index: usize,
}

impl Monitor {
    /// The process's monitor, which the first call starts, or the reason why the kernel cannot vouch for pages.
    pub fn get() -> Result<Arc<Self>, String> {
        type Started = (ForkDetector, Result<Arc<Monitor>, String>);
        static MONITOR: Mutex<Option<Started>> = Mutex::new(None);
        let mut monitor = lock(&MONITOR);
        // A forked child has neither its parent's thread nor its parent's registered ranges.
        std::mem::forget(monitor.take_if(|(fork, _)| fork.is_forked_child()));
        monitor.get_or_insert_with(|| (ForkDetector::for_this_process(), Self::start())).1.clone()
    }

    fn start() -> Result<Arc<Self>, String> {
        let slots = (0..MAX_WATCHES).map(|_| WatchSlot::default()).collect();
        let monitor =
            Arc::new(Self { events: Userfaultfd::open()?, slots, reads: 0.into(), is_running: false.into() });
        let (own, builder) = (monitor.clone(), outboard_transport::thread::builder("outboard-unmap"));
        let thread = outboard_transport::thread::without_signals(|| builder.spawn(move || own.run()))
            .map_err(|error| format!("no thread can be started to watch for unmaps: {error}"))?;
        // Starting a thread allocates, so nothing may be watched before it is in its loop.
        while !monitor.is_running.load(SeqCst) && !thread.is_finished() {
            thread::yield_now();
        }
        Ok(monitor)
    }

    fn run(&self) {
        self.is_running.store(true, SeqCst);
        let mut is_open = true;
        while is_open && self.events.wait() {
            self.reads.fetch_add(1, SeqCst);
            match self.events.next_change() {
                Ok(changed) => changed.into_iter().for_each(|range| self.invalidate(&range)),
                Err(_) => is_open = false,
            }
            self.reads.fetch_add(1, SeqCst);
        }
        self.is_running.store(false, SeqCst);
    }

    fn invalidate(&self, changed: &Range<usize>) {
        for slot in self.slots.iter().filter(|slot| slot.state.load(SeqCst) == INTACT) {
            // If the slot is reused meanwhile, the worst result is that a good entry is dropped.
            if slot.start.load(SeqCst) < changed.end && changed.start < slot.end.load(SeqCst) {
                let _ = slot.state.compare_exchange(INTACT, CHANGED, SeqCst, SeqCst);
            }
        }
    }

    /// Waits briefly until the table shows every change that took effect before this call. Returns whether it does.
    pub fn catch_up(&self) -> bool {
        let mut yields = 0..MAX_YIELDS;
        let mut wait_until = |holds: &dyn Fn() -> bool| {
            while !holds() {
                yields.next()?;
                thread::yield_now();
            }
            Some(())
        };
        if wait_until(&|| self.events.is_quiet()).is_none() {
            return false;
        }
        let reads = self.reads.load(SeqCst);
        wait_until(&|| reads.is_multiple_of(2) || self.reads.load(SeqCst) != reads).is_some()
            && self.is_running.load(SeqCst)
    }

    /// Starts to watch `range`, all of which must stay mapped during the call. Returns `None` if the kernel cannot vouch
    /// for it. The pages of a file or of shared memory can be taken away by another process, with no event here.
    pub fn watch(self: &Arc<Self>, range: Range<usize>) -> Option<Watch> {
        let maps = BufReader::new(File::open("/proc/self/maps").ok()?);
        // Registering a part of a mapping would split it, and the program's `mremap` of the whole would then fail.
        let mappings = private_anonymous_mappings(maps.split(b'\n').map_while(Result::ok), &range)?;
        let claim = |slot: &WatchSlot| slot.state.compare_exchange(FREE, CLAIMED, SeqCst, SeqCst).is_ok();
        let watch = Watch { index: self.slots.iter().position(claim)?, monitor: self.clone() };
        let slot = watch.slot();
        slot.start.store(range.start, SeqCst);
        slot.end.store(range.end, SeqCst);
        slot.state.store(INTACT, SeqCst);
        (self.is_running.load(SeqCst) && self.events.register(mappings).is_ok()).then_some(watch)
    }
}

impl Watch {
    fn slot(&self) -> &WatchSlot {
        &self.monitor.slots[self.index]
    }

    /// Whether the range has kept its pages, as of the last successful [`Monitor::catch_up`].
    pub fn is_intact(&self) -> bool {
        self.slot().state.load(SeqCst) == INTACT
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.slot().state.store(FREE, SeqCst);
    }
}

/// The bounds of the mappings that hold `range`, if they cover it and are all private and anonymous. `maps` is the
/// lines of `/proc/self/maps`, whose file names need not be text.
fn private_anonymous_mappings(
    maps: impl Iterator<Item = Vec<u8>>,
    range: &Range<usize>,
) -> Option<Range<usize>> {
    let (mut first, mut covered) = (None, range.start);
    for line in maps {
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let (start, end) = (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
        if end <= covered {
            continue;
        }
        let (permissions, inode) = (fields.next()?, fields.nth(2)?);
        if start > covered || !permissions.ends_with('p') || inode != "0" {
            return None;
        }
        let first = *first.get_or_insert(start);
        if end >= range.end {
            return Some(first..end);
        }
        covered = end;
    }
    None
}

#[cfg(test)]
mod tests;
