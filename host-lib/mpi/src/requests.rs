//! The `MPI_Request`s of offloaded calls.
//!
//! Each handle is a real generalized request of MPI's, so it is unique and converts to and from Fortran. The layer's own
//! Wait and Test calls hide it from MPI. If it reaches MPI by some other road, MPI calls [`query`], which waits for the
//! offloaded call. So such a request never looks complete before it is. Handles are kept for reuse.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::abi::{Handle, MPI, Request, SUCCESS, Statuses};
use crate::errors::MpiError;
use crate::layer::{self, Layer};
use crate::library::Abi;
use crate::lock;
use crate::offloaded_call::OffloadedCall;
use crate::report::Reason;

/// One handle, and the offloaded call that currently uses it. Only the thread that owns the request ever waits for the
/// lock. [`RequestTable::collect_finished`] only tries the lock, and holds it briefly.
pub struct RequestEntry {
    /// The bits of the handle. They are those of `MPI_REQUEST_NULL` once MPI has freed it.
    handle: AtomicUsize,
    /// Whether the handle is a collective request that is never started. See [`needs_collective_handle`].
    has_collective_handle: bool,
    /// Started, and not yet reported complete.
    is_active: AtomicBool,
    is_persistent: AtomicBool,
    offloaded: Mutex<Option<OffloadedCall>>,
}

#[derive(Default)]
struct TableState {
    entries: BTreeMap<Request, &'static RequestEntry>,
    unused: Vec<&'static RequestEntry>,
    /// The persistent collectives that were passed to MPI, with the reason. They are recorded only for a report or a profile.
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

/// Whether a request must be one of Open MPI's own collective requests. Its Fortran bindings attach a call's arrays to a
/// persistent request, by writing to fields that only those have. MPI takes such a handle for an inactive request.
fn needs_collective_handle(offloaded: &OffloadedCall, is_persistent: bool) -> bool {
    is_persistent && MPI.abi == Abi::OpenMpi && offloaded.collective.is_vector()
}

/// MPI calls this when it is asked about one of the layer's requests. It waits for the call, and returns its code.
unsafe extern "C" fn query(state: *const c_void, status: Statuses) -> c_int {
    // SAFETY: the state is an entry, and entries are never freed.
    let entry = unsafe { &*state.cast::<RequestEntry>() };
    let Some(layer) = layer::running() else { return MPI.err_request };
    // SAFETY: MPI passes one status.
    unsafe { status.set(0, &layer.empty_status) };
    match entry.is_active().then(|| entry.wait(layer)) {
        Some(Err(error)) => error.code,
        _ => SUCCESS,
    }
}

/// MPI calls this when it frees one of the layer's requests. It may hold its own lock, so this makes no call to MPI.
unsafe extern "C" fn on_free(state: *const c_void) -> c_int {
    if let Some(layer) = layer::running() {
        // SAFETY: the state is an entry, and entries are never freed.
        layer.requests.forget_handle(unsafe { &*state.cast::<RequestEntry>() });
    }
    SUCCESS
}

impl RequestTable {
    /// Whether the program holds any request that concerns the layer.
    #[inline]
    pub fn any_is_in_use(&self) -> bool {
        self.active.load(Relaxed) != 0 || self.any_is_persistent()
    }

    /// The entries of those `handles` that are the layer's, with their indices.
    #[inline]
    pub fn entries_among(
        &self,
        handles: impl Iterator<Item = Request>,
    ) -> Vec<(usize, &'static RequestEntry)> {
        let table = lock(&self.table);
        handles
            .enumerate()
            .filter_map(|(index, handle)| Some((index, *table.entries.get(&handle)?)))
            .collect()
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

    /// Whether a request, the layer's or MPI's, has finished or is inactive.
    pub fn is_finished(&self, handle: Request) -> bool {
        let entry = lock(&self.table).entries.get(&handle).copied();
        entry.map_or_else(|| handle.is_finished(), |entry| !entry.is_active())
    }

    /// Gives a call a handle, and starts the call unless it is persistent.
    #[inline]
    pub fn add(
        &self,
        layer: &Layer,
        offloaded: OffloadedCall,
        is_persistent: bool,
    ) -> Result<Request, MpiError> {
        let Some(entry) = self.take_entry(layer, needs_collective_handle(&offloaded, is_persistent)) else {
            return Err(offloaded.refuse("MPI cannot make another request"));
        };
        entry.replace(Some(offloaded));
        if is_persistent {
            entry.is_persistent.store(true, Relaxed);
            self.persistent.fetch_add(1, Relaxed);
        } else {
            entry.start(layer).inspect_err(|_| self.recycle(entry))?;
        }
        Ok(entry.handle())
    }

    /// Takes an unused entry or makes a new one, and sees that it has a handle.
    #[inline]
    fn take_entry(&self, layer: &Layer, has_collective_handle: bool) -> Option<&'static RequestEntry> {
        let mut table = lock(&self.table);
        let found =
            table.unused.iter().rposition(|entry| entry.has_collective_handle == has_collective_handle);
        let unused = found.map(|index| table.unused.swap_remove(index));
        drop(table);
        let entry = unused.unwrap_or_else(|| Box::leak(Box::new(RequestEntry::new(has_collective_handle))));
        if entry.handle() == MPI.no_request {
            let handle = if has_collective_handle {
                let _guard = lock(&layer.only_self_lock);
                Request::inactive_collective(layer.only_self)?
            } else {
                // SAFETY: the callbacks expect an entry, and entries are never freed.
                unsafe { Request::with_callbacks(query, on_free, std::ptr::from_ref(entry).cast())? }
            };
            entry.handle.store(handle.bits(), Relaxed);
            lock(&self.table).entries.insert(handle, entry);
        }
        Some(entry)
    }

    /// Ends a request whose handle MPI has freed. The entry keeps its call until it is used again, and for good if the
    /// agent may still be working on it.
    #[cold]
    fn forget_handle(&self, entry: &'static RequestEntry) {
        let has_result = lock(&entry.offloaded).as_ref().is_some_and(OffloadedCall::has_result);
        let mut table = lock(&self.table);
        table.entries.remove(&entry.handle());
        entry.handle.store(MPI.no_request.bits(), Relaxed);
        let flags = [(&entry.is_active, &self.active), (&entry.is_persistent, &self.persistent)];
        let were_set =
            flags.map(|(flag, count)| flag.swap(false, Relaxed) && count.fetch_sub(1, Relaxed) != 0);
        if has_result && were_set.contains(&true) {
            table.unused.push(entry);
        }
    }

    #[inline]
    fn recycle(&self, entry: &'static RequestEntry) {
        entry.replace(None);
        lock(&self.table).unused.push(entry);
    }

    /// Ends a request that has its result, and returns what the application's handle becomes.
    #[inline]
    pub fn complete(&self, entry: &'static RequestEntry) -> Request {
        entry.is_active.store(false, Relaxed);
        self.active.fetch_sub(1, Relaxed);
        if entry.is_persistent.load(Relaxed) {
            return entry.handle();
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
            entry.replace(None);
        }
        for entry in &table.unused {
            entry.replace(None);
            Some(entry.handle())
                .filter(|handle| *handle != MPI.no_request)
                .into_iter()
                .for_each(Request::free);
        }
    }
}

impl RequestEntry {
    fn new(has_collective_handle: bool) -> Self {
        Self {
            handle: MPI.no_request.bits().into(),
            has_collective_handle,
            is_active: false.into(),
            is_persistent: false.into(),
            offloaded: Mutex::default(),
        }
    }

    #[inline]
    fn handle(&self) -> Request {
        Request::from_bits(self.handle.load(Relaxed))
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    /// Replaces the call. Dropping the old one may free a library buffer, so the lock is released first.
    #[inline]
    fn replace(&self, offloaded: Option<OffloadedCall>) {
        let old = std::mem::replace(&mut *lock(&self.offloaded), offloaded);
        drop(old);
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

    pub fn note_wait(&self) {
        self.with(OffloadedCall::note_wait);
    }

    pub fn sleep(&self, time: Duration) {
        self.with(|offloaded| offloaded.sleep(time));
    }
}
