//! The rank's end.
#![allow(unsafe_code)]

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use outboard_proto::{BufferRef, Descriptor, INLINE_BYTES, MemoryKind, REQUEST_SLOTS, Status};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::IntoBytes;

use super::{GOODBYE_BYTES, Offer, TIMEOUT_MS, decode};
use crate::link::table::{DeviceTable, TABLE_BYTES};
use crate::link::word::ENTRY_BYTES;
use crate::link::{Dialing, Exposure, HostEnd, LinkError, Region};
use crate::verbs::RdmaConfig;
use crate::verbs::raw::{Access, Adapter, Buffer, CompletionQueue, Domain, Done, Operation};
use crate::verbs::raw::{QueuePair, Registration, Shape};
use crate::verbs::sender::{SIGNAL_EVERY, Sender};
use crate::{Mapping, Span};

/// Testing a request reads only the table, so the adapter's own completions are cleared after this
/// many posts.
const REAP_EVERY: u32 = 32;

/// Every completion takes a receive, and the agent must not run out while the host is away.
const SHAPE: Shape = Shape {
    sends: 8 * SIGNAL_EVERY,
    receives: REQUEST_SLOTS as u32 + 2 * REAP_EVERY,
    timeout_ms: TIMEOUT_MS,
};

/// How long a farewell may hold up the end of the link. Without it the agent finds out by its probe.
const GOODBYE_LIMIT: Duration = Duration::from_millis(50);

pub(in crate::link) fn dial(config: &RdmaConfig) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
    let domain = Domain::new(Adapter::open(config, None, "the rdma link")?)?;
    let table = Buffer::new(&domain, TABLE_BYTES, Access::PeersWriteInOrder)?;
    let outgoing = Buffer::new(&domain, REQUEST_SLOTS * ENTRY_BYTES, Access::Private)?;
    let completions = CompletionQueue::new(&domain.adapter, SHAPE.completions())?;
    let mut pair = QueuePair::new(&domain, &completions, SHAPE, 0, None)?;
    pair.expect_values(SHAPE.receives)?;
    let offer = Offer { endpoint: pair.endpoint, table: table.registration.remote() };
    let state = State { sender: Ok(Sender::new(pair)), outgoing, unreaped: 0, has_watcher: false };
    let host = Host { state: Mutex::new(state), watcher_woke: Condvar::new(), table, completions, domain };
    Ok((offer.as_bytes().to_vec(), Box::new(host)))
}

struct Host {
    state: Mutex<State>,
    watcher_woke: Condvar,
    table: Buffer,
    completions: Arc<CompletionQueue>,
    domain: Arc<Domain>,
}

struct State {
    /// Once this is an error the queue pair is gone, and the agent's access with it.
    sender: Result<Sender, LinkError>,
    /// A copy of each open request's descriptor, from which the adapter sends it.
    outgoing: Buffer,
    unreaped: u32,
    /// Whether a thread sleeps on the completion channel. Others wait for it.
    has_watcher: bool,
}

impl State {
    /// Works on the queue pair, and ends the link if that fails.
    fn with_sender<T>(&mut self, work: impl FnOnce(&mut Sender) -> io::Result<T>) -> Result<T, LinkError> {
        let sender = self.sender.as_mut().map_err(|error| error.clone())?;
        work(sender).map_err(|error| {
            let error = LinkError::Broken(format!("the RDMA connection to the agent is lost: {error}"));
            self.sender = Err(error.clone());
            error
        })
    }
}

impl Host {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Clears the adapter's completions, replaces the receives that they took, and posts what waits.
    fn reap(&self, sender: &mut Sender) -> io::Result<()> {
        let (mut received, mut failure) = (0, None);
        while self.completions.poll(|finished| match finished.outcome {
            Ok(Done::Sent { id }) => drop(sender.completed(id)),
            Ok(Done::Received { .. }) => received += 1,
            Err(first) => drop(failure.get_or_insert(first)),
        })? {}
        if let Some(failure) = failure {
            let causes = if failure.is_silence() { "; it has exited, or the network is down" } else { "" };
            return Err(io::Error::other(format!("{failure}{causes}")));
        }
        sender.pair.expect_values(received)?;
        sender.flush()
    }

    /// Reaps until `done`. The adapter's timeout bounds the wait.
    fn reap_until(&self, sender: &mut Sender, done: impl Fn(&Sender) -> bool) -> io::Result<()> {
        loop {
            self.reap(sender)?;
            if done(sender) {
                return Ok(());
            }
            thread::sleep(Duration::from_micros(20));
        }
    }

    /// # Safety
    /// As for [`Registration::new`].
    unsafe fn register(&self, memory: Span, access: Access) -> io::Result<Exposure> {
        let mut buffer =
            BufferRef { bytes: memory.len() as u64, kind: MemoryKind::Rdma as u32, ..Default::default() };
        if memory.is_empty() {
            return Ok(Exposure { buffer, guard: None });
        }
        // SAFETY: passed on to the caller.
        let registration = unsafe { Registration::new(&self.domain, memory, access) }?;
        (buffer.address, buffer.key) = (registration.remote().address, registration.remote().key);
        Ok(Exposure { buffer, guard: Some(Box::new(registration)) })
    }
}

impl Dialing for Host {
    fn finish(self: Box<Self>, answer: &[u8]) -> io::Result<Arc<dyn HostEnd>> {
        let greeted = self.state().with_sender(|sender| {
            sender.pair.connect(&decode(answer)?)?;
            // The agent's adapter acknowledges it, which proves the path in both directions.
            sender.push_empty(Operation::Send);
            self.reap_until(sender, Sender::is_idle)
        });
        greeted.map_err(io::Error::other)?;
        Ok(Arc::<Self>::from(self))
    }
}

impl HostEnd for Host {
    fn allocate(&self, bytes: usize) -> io::Result<Region> {
        let mapping = Mapping::private(bytes)?;
        // SAFETY: a region drops its exposure before its mapping.
        let exposure = unsafe { self.register(mapping.span(), Access::PeersReadWrite) }?;
        Ok(Region { exposure, mapping })
    }

    unsafe fn expose(&self, memory: Span, writable: bool) -> io::Result<Option<Exposure>> {
        let access = if writable { Access::PeersReadWrite } else { Access::PeersRead };
        // SAFETY: the caller keeps the memory valid for that access while the exposure lives.
        unsafe { self.register(memory, access) }.map(Some)
    }

    fn post(&self, descriptor: &Descriptor) -> Result<(), LinkError> {
        let mut state = self.state();
        let (at, bytes) =
            (usize::from(descriptor.head.slot) % REQUEST_SLOTS * ENTRY_BYTES, descriptor.used());
        state.outgoing.write(at, bytes);
        let local = state.outgoing.local(at, bytes.len());
        state.unreaped = (state.unreaped + 1) % REAP_EVERY;
        let is_due = state.unreaped == 0;
        state.with_sender(|sender| {
            // SAFETY: the buffer outlives the sender, and this entry stays until its request has ended.
            unsafe { sender.push(Operation::Send, local, None) };
            sender.flush()?;
            // A full send queue waits for the agent's adapter, never for the agent.
            if is_due || sender.has_waiting() {
                self.reap_until(sender, |sender| !sender.has_waiting())?;
            }
            Ok(())
        })
    }

    #[inline]
    fn is_complete(&self, slot: u16, generation: u32) -> bool {
        DeviceTable(&self.table.mapping).is_complete(slot, generation)
    }

    fn completion<'a>(
        &self,
        slot: u16,
        generation: u32,
        body: &'a mut [u8; INLINE_BYTES],
    ) -> Option<(Status, &'a [u8])> {
        DeviceTable(&self.table.mapping).read(slot, generation, body)
    }

    fn sleep(&self, done: &dyn Fn() -> bool, timeout: Duration) {
        // Arming and looking both happen under the lock. A completion after any sleeper's look therefore
        // wakes the watcher, which needs the lock to wake the rest.
        let mut state = self.state();
        if state.has_watcher {
            if !done() {
                drop(self.watcher_woke.wait_timeout(state, timeout));
            }
            return;
        }
        if state.with_sender(|sender| self.completions.arm(true).and_then(|()| self.reap(sender))).is_err()
            || done()
        {
            return;
        }
        state.has_watcher = true;
        drop(state);
        let mut channel = [PollFd::from_borrowed_fd(self.completions.fd(), PollFlags::IN)];
        if poll(&mut channel, Timespec::try_from(timeout).ok().as_ref()) == Ok(1) {
            self.completions.take_notice();
        }
        self.state().has_watcher = false;
        self.watcher_woke.notify_all();
    }

    /// An agent that has gone fails the probe of one call, and a later call reports it.
    fn check(&self) -> Result<(), LinkError> {
        self.state().with_sender(|sender| {
            self.domain.adapter.read_events()?;
            self.reap(sender)?;
            sender.probe()
        })
    }

    fn sever(&self) -> bool {
        if self.domain.adapter.is_inherited() {
            return true;
        }
        let mut state = self.state();
        let (goodbye, start) = (state.outgoing.local(0, GOODBYE_BYTES), Instant::now());
        let said = state.with_sender(|sender| {
            // SAFETY: the buffer outlives the sender, and the byte's value means nothing.
            unsafe { sender.push(Operation::Send, goodbye, Some(0)) };
            self.reap_until(sender, |sender| sender.is_idle() || start.elapsed() > GOODBYE_LIMIT)
        });
        if said.is_ok() {
            state.sender = Err(LinkError::Broken("this process has closed its link to the agent".into()));
        }
        true
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.sever();
    }
}
