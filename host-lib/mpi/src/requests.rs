//! The `MPI_Request`s of offloaded calls.
//!
//! Each is a real persistent request that is never started. So its handle is unique and converts to and from Fortran,
//! and MPI's own Wait and Test calls pass over it in an array. Handles are kept for reuse.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::abi::{MPI, Request};
use crate::errors::Failure;
use crate::layer::Layer;
use crate::lock;
use crate::operation::Operation;
use crate::report::Reason;

/// One handle, and what it stands for now. Only the thread that has the request waits for its lock, apart from a
/// moment in [`Requests::collect_finished`].
pub struct Slot {
    handle: Request,
    /// Started, and not yet reported complete.
    is_active: AtomicBool,
    is_persistent: AtomicBool,
    operation: Mutex<Option<Operation>>,
}

#[derive(Default)]
struct Table {
    slots: BTreeMap<Request, &'static Slot>,
    unused: Vec<&'static Slot>,
    /// MPI's own persistent collectives, if calls are being counted.
    passed: BTreeMap<Request, Reason>,
}

/// The counts let calls that concern none of these requests skip the table. A thread that was handed a request has
/// synchronised with the one that made it, so it sees a count that includes it.
#[derive(Default)]
pub struct Requests {
    table: Mutex<Table>,
    active: AtomicUsize,
    persistent: AtomicUsize,
}

/// What a persistent request is to the layer.
pub enum Persistent {
    Offloaded(&'static Slot),
    Passed(Reason),
}

impl Requests {
    #[inline]
    pub fn any_is_active(&self) -> bool {
        self.active.load(Relaxed) != 0
    }

    #[inline]
    pub fn any_is_persistent(&self) -> bool {
        self.persistent.load(Relaxed) != 0
    }

    #[inline]
    pub fn active(&self, handle: Request) -> Option<&'static Slot> {
        lock(&self.table).slots.get(&handle).copied().filter(|slot| slot.is_active.load(Relaxed))
    }

    pub fn persistent(&self, handle: Request) -> Option<Persistent> {
        let table = lock(&self.table);
        let slot = table.slots.get(&handle).filter(|slot| slot.is_persistent.load(Relaxed));
        slot.map(|slot| Persistent::Offloaded(slot)).or(table
            .passed
            .get(&handle)
            .copied()
            .map(Persistent::Passed))
    }

    /// Gives an operation a handle, and starts it unless it is persistent.
    #[inline]
    pub fn add(&self, layer: &Layer, operation: Operation, is_persistent: bool) -> Result<Request, Failure> {
        let unused = lock(&self.table).unused.pop();
        let Some(slot) = unused.or_else(|| self.new_slot(layer)) else {
            return Err(operation.refuse("MPI cannot make another request"));
        };
        *lock(&slot.operation) = Some(operation);
        if is_persistent {
            slot.is_persistent.store(true, Relaxed);
            self.persistent.fetch_add(1, Relaxed);
        } else {
            slot.start(layer).inspect_err(|_| self.recycle(slot))?;
        }
        Ok(slot.handle)
    }

    #[cold]
    fn new_slot(&self, layer: &Layer) -> Option<&'static Slot> {
        let handle = Request::inactive(layer.only_self)?;
        let slot = Slot {
            handle,
            is_active: false.into(),
            is_persistent: false.into(),
            operation: Mutex::default(),
        };
        let slot = &*Box::leak(Box::new(slot));
        lock(&self.table).slots.insert(handle, slot);
        Some(slot)
    }

    #[inline]
    fn recycle(&self, slot: &'static Slot) {
        slot.clear();
        lock(&self.table).unused.push(slot);
    }

    /// Ends a request that has its result, and returns what the application's handle becomes.
    #[inline]
    pub fn complete(&self, slot: &'static Slot) -> Request {
        slot.is_active.store(false, Relaxed);
        self.active.fetch_sub(1, Relaxed);
        if slot.is_persistent.load(Relaxed) {
            return slot.handle;
        }
        self.recycle(slot);
        MPI.no_request
    }

    pub fn note_passed(&self, handle: Request, reason: Reason) {
        if lock(&self.table).passed.insert(handle, reason).is_none() {
            self.persistent.fetch_add(1, Relaxed);
        }
    }

    /// `MPI_Request_free`, or `None` if that is for MPI to do.
    pub fn free(&self, handle: Request) -> Option<Result<(), Failure>> {
        if let Some(slot) = self.active(handle) {
            // The standard forbids it, since nothing could tell when the buffers are free.
            return Some(Err(slot.with(|operation| operation.failure(MPI.err_request))));
        }
        let found = self.persistent(handle)?;
        self.persistent.fetch_sub(1, Relaxed);
        let Persistent::Offloaded(slot) = found else {
            lock(&self.table).passed.remove(&handle);
            return None;
        };
        slot.is_persistent.store(false, Relaxed);
        self.recycle(slot);
        Some(Ok(()))
    }

    /// Makes room at the agent, for a program that posts many calls before it waits for any.
    pub fn collect_finished(&self) {
        for slot in lock(&self.table).slots.values().filter(|slot| slot.is_active.load(Relaxed)) {
            if let Ok(Some(operation)) = slot.operation.try_lock().as_deref_mut() {
                operation.collect();
            }
        }
    }

    /// Gives the unused handles back to MPI; the others are the program's to free. A request that it never completed
    /// keeps its operation, since the agent may still be using the copies.
    pub fn close(&self) {
        let table = std::mem::take(&mut *lock(&self.table));
        for slot in table.slots.values().filter(|slot| !slot.is_active.load(Relaxed)) {
            slot.clear();
        }
        table.unused.iter().for_each(|slot| slot.handle.free());
    }
}

impl Slot {
    /// Drops the operation. That may free a library buffer, so the lock is released first.
    #[inline]
    fn clear(&self) {
        let operation = lock(&self.operation).take();
        drop(operation);
    }

    #[inline]
    fn with<T>(&self, act: impl FnOnce(&mut Operation) -> T) -> T {
        act(lock(&self.operation).as_mut().expect("a request in use has its operation"))
    }

    #[inline]
    pub fn start(&self, layer: &Layer) -> Result<(), Failure> {
        self.with(|operation| match self.is_active.load(Relaxed) {
            true => Err(operation.failure(MPI.err_request)),
            false => operation.start(layer),
        })?;
        self.is_active.store(true, Relaxed);
        layer.requests.active.fetch_add(1, Relaxed);
        Ok(())
    }

    #[inline]
    pub fn poll(&self, layer: &Layer) -> Option<Result<(), Failure>> {
        self.with(|operation| operation.poll(layer))
    }

    #[inline]
    pub fn wait(&self, layer: &Layer) -> Result<(), Failure> {
        self.with(|operation| operation.wait(layer))
    }

    pub fn nap(&self, time: Duration) {
        self.with(|operation| operation.nap(time));
    }
}
