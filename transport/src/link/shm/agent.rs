//! The agent's end of the `shm` link.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use outboard_proto::{Access, BufferRef, Completion, Descriptor, MemoryKind, WorkRequestId};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFlags, Timespec};
use rustix::net::Shutdown;
use zerocopy::IntoBytes;

use super::arena::Windows;
use super::handshake::{self, Answer, Offer};
use super::inbox::Inbox;
use super::keys::KeyCache;
use super::layout::Shared;
use super::ring::FIRST_POSITION;
use crate::MemoryHandle;
use crate::direct::{DirectKey, KeyMaker};
use crate::fork::ForkDetector;
use crate::link::process::{Process, is_ready, peer_credentials, peer_pidfd};
use crate::link::{Acceptor, AgentEnd, BufferRefusal, Caller, LinkError, MemoryQuota};

const DOORBELL: u64 = 0;
const HOST_GONE: u64 = 1;

pub(in crate::link) struct ShmAcceptor {
    pub process_copy: bool,
}

impl Acceptor for ShmAcceptor {
    fn may_block(&self) -> bool {
        self.process_copy
    }

    fn accept(
        &self,
        offer: &[u8],
        caller: Caller,
        quota: MemoryQuota,
    ) -> io::Result<(Box<dyn AgentEnd>, Vec<u8>)> {
        let has_own_file = handshake::has_own_file::<Offer>(offer);
        let offer: Offer = handshake::decode(offer)?;
        let called_from = if let Caller::Local { pid, .. } = caller { Process::open(pid) } else { None };
        let inbox = Inbox::open(caller, quota, || handshake::connect(offer.name, called_from.as_deref()))?;
        let socket = inbox.socket();
        // Only the owner of the listening socket gets the link's files. That process is therefore the client, even if
        // the offer came over a network.
        let (pid, uid) = peer_credentials(socket)?;
        if caller != Caller::Remote && caller != (Caller::Local { pid, uid }) {
            let message = "the shm offer was made by another process than the one that called";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        let host = called_from.or_else(|| Process::open(pid));
        let process_copy = self.process_copy
            && host.as_ref().is_some_and(|host| host.probe(uid, offer.probe_address, offer.probe_value));

        let (shared, shared_file) = Shared::create()?;
        let windows = Windows::new(quota)?;
        let doorbell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        // The host shares the doorbell's file flags and could clear O_NONBLOCK. So the agent never reads the doorbell,
        // and watches it edge-triggered.
        epoll::add(&events, &doorbell, EventData::new_u64(DOORBELL), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&events, socket, EventData::new_u64(HOST_GONE), EventFlags::HUP)?;
        // A forked child can keep the socket open after the host has died.
        let foreign_host = if host.is_none() { peer_pidfd(socket) } else { None };
        if let Some(pidfd) = host.as_deref().map(Process::fd).or(foreign_host.as_ref().map(AsFd::as_fd)) {
            epoll::add(&events, pidfd, EventData::new_u64(HOST_GONE), EventFlags::IN)?;
        }

        let secret = handshake::random()?;
        let agent = Process::open(rustix::process::getpid().as_raw_pid());
        let mut files = vec![shared_file.as_fd(), windows.file().as_fd(), doorbell.as_fd()];
        files.extend(agent.as_deref().map(Process::fd));
        handshake::send_files(socket, secret, &files)?;
        let answer = Answer {
            protocol: offer.protocol,
            secret,
            quota_bytes: quota.bytes,
            quota_regions: quota.regions,
            process_copy: process_copy.into(),
        };
        let end = ShmAgent {
            shared,
            head: FIRST_POSITION,
            armed: false,
            completed: false,
            windows: (!has_own_file).then_some(windows),
            keys: (has_own_file && agent.is_some()).then(KeyCache::default),
            host,
            process_copy,
            events,
            inbox,
            _doorbell: doorbell,
            foreign_host,
            fork: ForkDetector::for_this_process(),
        };
        Ok((Box::new(end), [answer.as_bytes(), handshake::OWN_FILE].concat()))
    }
}

struct ShmAgent {
    shared: Shared,
    /// The position of the next descriptor.
    head: u64,
    /// A private copy of the shared flag, which saves a write to shared memory when the flag is already clear.
    armed: bool,
    /// Whether there are completions since the last flush.
    completed: bool,
    /// The library buffers of a host that sends no file of its own.
    windows: Option<Windows>,
    /// `None` if the host cannot have the direct path. It needs a file of its own, and the agent's pidfd to learn when a
    /// killed agent's queue pairs are gone.
    keys: Option<KeyCache>,
    host: Option<Arc<Process>>,
    process_copy: bool,
    events: OwnedFd,
    inbox: Inbox,
    _doorbell: OwnedFd,
    /// The pidfd of a host in another pid namespace.
    foreign_host: Option<OwnedFd>,
    fork: ForkDetector,
}

impl AgentEnd for ShmAgent {
    fn next_descriptor(&mut self, into: &mut Descriptor) -> Result<bool, LinkError> {
        self.shared.ring().pop(&mut self.head, into)
    }

    fn resolve(&mut self, buffer: &BufferRef) -> Result<MemoryHandle, BufferRefusal> {
        match MemoryKind::from_repr(buffer.kind).ok_or(BufferRefusal::Foreign)? {
            MemoryKind::Region => match &mut self.windows {
                Some(windows) => windows.resolve(self.shared.regions(), buffer),
                // Two keys for the same bytes would hide an overlap.
                None if buffer.key != 0 => Err(BufferRefusal::Foreign),
                None => {
                    let windows = self.inbox.windows().ok_or(BufferRefusal::Foreign)?;
                    let (span, mapping) = windows.span(buffer.address, buffer.bytes)?;
                    Ok(MemoryHandle::mapped(*buffer, span, mapping))
                }
            },
            MemoryKind::Process if self.process_copy => {
                let memory = self.host.as_ref().and_then(|host| host.range(buffer.address, buffer.bytes));
                Ok(MemoryHandle::in_process(*buffer, memory.ok_or(BufferRefusal::Foreign)?))
            }
            _ => Err(BufferRefusal::Foreign),
        }
    }

    fn release_unused_mappings(&mut self, most: usize) -> bool {
        match &mut self.windows {
            Some(windows) => windows.release_unused(most),
            None => self.inbox.release_unused(most),
        }
    }

    fn direct_key(&mut self, buffer: &MemoryHandle, maker: &KeyMaker) -> Option<Arc<DirectKey>> {
        let is_served = buffer.access() == Access::Mapped && maker.serves("shm", buffer.name().bytes);
        let keys = self.keys.as_mut().filter(|_| is_served)?;
        if self.shared.agent().pins_memory.load(Relaxed) == 0 {
            self.shared.agent().pins_memory.store(1, SeqCst);
        }
        keys.key_for(buffer, self.inbox.windows()?.file(), self.shared.share_log(), maker)
    }

    fn finished_copies(&mut self, _: &mut Vec<WorkRequestId>) -> Result<(), LinkError> {
        Ok(())
    }

    fn complete(&mut self, completion: &Completion<'_>) {
        if self.process_copy && self.host.as_ref().is_some_and(|host| host.is_refused()) {
            self.shared.agent().copy_refused.store(1, Relaxed);
        }
        self.shared.table().write(completion);
        self.completed = true;
    }

    fn flush(&mut self) {
        if std::mem::take(&mut self.completed) {
            self.shared.wake();
        }
    }

    fn arm(&mut self) -> bool {
        self.armed = true;
        self.shared.agent().armed.set();
        self.shared.ring().is_empty(self.head)
    }

    fn disarm(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.shared.agent().armed.clear();
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    fn service(&mut self) -> Result<(), LinkError> {
        self.keys.iter_mut().for_each(|keys| keys.drop_stale(self.shared.share_log()));
        let mut space = [MaybeUninit::uninit(); 3];
        match epoll::wait(&self.events, &mut space, Some(&Timespec::default())) {
            Ok((events, _)) if events.iter().any(|event| { event.data }.u64() == HOST_GONE) => {
                Err(LinkError::Closed)
            }
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(LinkError::Broken(format!("cannot watch the client: {error}"))),
        }
    }
}

impl Drop for ShmAgent {
    fn drop(&mut self) {
        // A driver inside a rank can be dropped by that rank's forked child.
        if self.fork.is_forked_child() {
            return;
        }
        if let Some(host) = &self.host {
            host.revoke();
        }
        self.shared.agent().dropped.store(1, SeqCst);
        let _ = rustix::net::shutdown(self.inbox.socket(), Shutdown::Both);
        self.shared.wake();
        if let Some(windows) = self.windows.take() {
            let pidfd = self.host.as_deref().map(Process::fd).or(self.foreign_host.as_ref().map(AsFd::as_fd));
            windows.release(pidfd.is_some_and(|pidfd| is_ready(pidfd, PollFlags::IN).unwrap_or(false)));
        }
    }
}
