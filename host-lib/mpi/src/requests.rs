//! The `MPI_Request`s of offloaded calls.
//!
//! Each handle is a real persistent request of MPI's that is never started. So the handle is unique, it converts to and
//! from Fortran, and MPI's own Wait and Test calls skip it in an array. Handles are kept for reuse.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::abi::{MPI, Request};
use crate::errors::MpiError;
use crate::layer::Layer;
use crate::lock;
use crate::offloaded_call::OffloadedCall;
use crate::report::Reason;

/// One handle, and the offloaded call that currently uses it. Only the thread that owns the request ever waits for the
/// lock. [`RequestTable::collect_finished`] only tries the lock, and holds it briefly.
pub struct RequestEntry {
    handle: Request,
    /// Started, and not yet reported complete.
    is_active: AtomicBool,
    is_persistent: AtomicBool,
    offloaded: Mutex<Option<OffloadedCall>>,
}

#[derive(Default)]
struct TableState {
    entries: BTreeMap<Request, &'static RequestEntry>,
    unused: Vec<&'static RequestEntry>,
    /// The persistent collectives that were passed to MPI, with the reason. They are recorded only if the report is on.
    passed: BTreeMap<Request, Reason>,
}

/// All of the layer's requests. The counts let MPI calls skip the table's lock while the layer has no such request. A
/// thread that was handed a request has synchronised with the thread that made it, so it sees a count that includes
/// that request.
#[derive(Default)]
pub struct RequestTable {
    table: Mutex<TableState>,
    active: AtomicUsize,
    persistent: AtomicUsize,
}

/// Whether a persistent collective was offloaded or passed to MPI.
pub enum PersistentKind {
    Offloaded(&'static RequestEntry),
    Passed(Reason),
}

impl RequestTable {
    #[inline]
    pub fn any_is_active(&self) -> bool {
        self.active.load(Relaxed) != 0
    }

    #[inline]
    pub fn any_is_persistent(&self) -> bool {
        self.persistent.load(Relaxed) != 0
    }

    #[inline]
    pub fn active(&self, handle: Request) -> Option<&'static RequestEntry> {
        lock(&self.table).entries.get(&handle).copied().filter(|entry| entry.is_active.load(Relaxed))
    }

    pub fn persistent(&self, handle: Request) -> Option<PersistentKind> {
        let table = lock(&self.table);
        let entry = table.entries.get(&handle).filter(|entry| entry.is_persistent.load(Relaxed));
        entry.map(|entry| PersistentKind::Offloaded(entry)).or(table
            .passed
            .get(&handle)
            .copied()
            .map(PersistentKind::Passed))
    }

    /// Gives a call a handle, and starts the call unless it is persistent.
    #[inline]
    pub fn add(
        &self,
        layer: &Layer,
        offloaded: OffloadedCall,
        is_persistent: bool,
    ) -> Result<Request, MpiError> {
        let unused = lock(&self.table).unused.pop();
        let Some(entry) = unused.or_else(|| self.new_entry(layer)) else {
            return Err(offloaded.refuse("MPI cannot make another request"));
        };
        *lock(&entry.offloaded) = Some(offloaded);
        if is_persistent {
            entry.is_persistent.store(true, Relaxed);
            self.persistent.fetch_add(1, Relaxed);
        } else {
            entry.start(layer).inspect_err(|_| self.recycle(entry))?;
        }
        Ok(entry.handle)
    }

    #[cold]
    fn new_entry(&self, layer: &Layer) -> Option<&'static RequestEntry> {
        let handle = Request::inactive(layer.only_self)?;
        let entry = RequestEntry {
            handle,
            is_active: false.into(),
            is_persistent: false.into(),
            offloaded: Mutex::default(),
        };
        let entry = &*Box::leak(Box::new(entry));
        lock(&self.table).entries.insert(handle, entry);
        Some(entry)
    }

    #[inline]
    fn recycle(&self, entry: &'static RequestEntry) {
        entry.clear();
        lock(&self.table).unused.push(entry);
    }

    /// Ends a request that has its result, and returns what the application's handle becomes.
    #[inline]
    pub fn complete(&self, entry: &'static RequestEntry) -> Request {
        entry.is_active.store(false, Relaxed);
        self.active.fetch_sub(1, Relaxed);
        if entry.is_persistent.load(Relaxed) {
            return entry.handle;
        }
        self.recycle(entry);
        MPI.no_request
    }

    pub fn note_passed(&self, handle: Request, reason: Reason) {
        if lock(&self.table).passed.insert(handle, reason).is_none() {
            self.persistent.fetch_add(1, Relaxed);
        }
    }

    /// Implements `MPI_Request_free`, or returns `None` if MPI itself must free the request.
    pub fn free(&self, handle: Request) -> Option<Result<(), MpiError>> {
        if let Some(entry) = self.active(handle) {
            // The standard forbids freeing an active collective request, since nothing could then tell when its buffers
            // are free.
            return Some(Err(entry.with(|offloaded| offloaded.failure(MPI.err_request))));
        }
        let found = self.persistent(handle)?;
        self.persistent.fetch_sub(1, Relaxed);
        let PersistentKind::Offloaded(entry) = found else {
            lock(&self.table).passed.remove(&handle);
            return None;
        };
        entry.is_persistent.store(false, Relaxed);
        self.recycle(entry);
        Some(Ok(()))
    }

    /// Frees the agent's slots of all finished requests, for a program that posts many calls before it waits for any.
    pub fn collect_finished(&self) {
        for entry in lock(&self.table).entries.values().filter(|entry| entry.is_active.load(Relaxed)) {
            if let Ok(Some(offloaded)) = entry.offloaded.try_lock().as_deref_mut() {
                offloaded.collect();
            }
        }
    }

    /// Frees the unused handles; the program must free the others. A request that the program never completed keeps its
    /// call, since the agent may still be using the packed copies.
    pub fn close(&self) {
        let table = std::mem::take(&mut *lock(&self.table));
        for entry in table.entries.values().filter(|entry| !entry.is_active.load(Relaxed)) {
            entry.clear();
        }
        table.unused.iter().for_each(|entry| entry.handle.free());
    }
}

impl RequestEntry {
    /// Drops the call. That may free a library buffer, so the lock is released first.
    #[inline]
    fn clear(&self) {
        let offloaded = lock(&self.offloaded).take();
        drop(offloaded);
    }

    #[inline]
    fn with<T>(&self, act: impl FnOnce(&mut OffloadedCall) -> T) -> T {
        act(lock(&self.offloaded).as_mut().expect("a request in use has its call"))
    }

    #[inline]
    pub fn start(&self, layer: &Layer) -> Result<(), MpiError> {
        self.with(|offloaded| match self.is_active.load(Relaxed) {
            true => Err(offloaded.failure(MPI.err_request)),
            false => offloaded.start(layer),
        })?;
        self.is_active.store(true, Relaxed);
        layer.requests.active.fetch_add(1, Relaxed);
        Ok(())
    }

    #[inline]
    pub fn poll(&self, layer: &Layer) -> Option<Result<(), MpiError>> {
        self.with(|offloaded| offloaded.poll(layer))
    }

    #[inline]
    pub fn wait(&self, layer: &Layer) -> Result<(), MpiError> {
        self.with(|offloaded| offloaded.wait(layer))
    }

    pub fn sleep(&self, time: Duration) {
        self.with(|offloaded| offloaded.sleep(time));
    }
}
