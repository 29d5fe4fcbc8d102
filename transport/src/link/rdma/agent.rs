//! The agent's end of the `rdma` link.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_proto::{BufferRef, Completion, Descriptor, Head, MemoryKind, REQUEST_SLOTS};
use tracing::info;
use zerocopy::IntoBytes;

use super::{AnswerExtension, GOODBYE_BYTES, HELLO_BYTES, MAX_MTU_BYTES, OfferExtension, RdmaOffer};
use super::{UNWATCHED_RETRY_MS, decode, hang_up, has_hung_up};
use crate::Mapping;
use crate::MemoryHandle;
use crate::link::word::ENTRY_BYTES;
use crate::link::{
    Acceptor, AgentEnd, BufferRefusal, Caller, CopyRequest, Direction, LinkError, MemoryQuota,
};
use crate::verbs::event_set::EventSet;
use crate::verbs::raw::{Access, Adapter, Buffer, CompletionQueue, Done, ProtectionDomain, SendOperation};
use crate::verbs::raw::{QueueCapacity, QueuePair, Remote};
use crate::verbs::send_queue::{SendQueue, Signal};
use crate::verbs::{Endpoint, RdmaConfig, retry_time_ms};
use outboard_proto::WorkRequestId;

/// Consumed receives are posted again this many at a time.
const REPOST_EVERY: u32 = 32;

/// There is a receive for every request slot, so a host can post while the agent is stopped.
const CAPACITY: QueueCapacity =
    QueueCapacity { sends: 256, receives: REQUEST_SLOTS as u32 + 2 * REPOST_EVERY };

/// How often a keepalive checks that the client's queue pair still exists.
const KEEPALIVE_PERIOD: Duration = Duration::from_millis(200);

/// How long a host may take to finish the link. Until it has, its queue pair would not answer a keepalive.
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);

/// Request slots and the pool keep the queue far below this, unless a client keeps posting and accepts no completions.
const MAX_BACKLOG: usize = 1 << 18;

/// Where a completion's body starts in its entry.
const BODY_AT: usize = size_of::<u64>();

pub(in crate::link) struct RdmaAcceptor {
    domain: Arc<ProtectionDomain>,
    pool: Buffer,
    /// See [`AnswerExtension`].
    hello_source: Buffer,
    hello_sink: Buffer,
}

impl RdmaAcceptor {
    pub fn new(config: &RdmaConfig, pool: &Arc<Mapping>) -> io::Result<Self> {
        let domain = ProtectionDomain::new(Adapter::open(config, None, None, "the rdma link")?)?;
        Ok(Self {
            pool: Buffer::of(&domain, pool.clone(), Access::LocalWrite)?,
            hello_source: Buffer::new(&domain, MAX_MTU_BYTES, Access::RemoteRead)?,
            hello_sink: Buffer::new(&domain, MAX_MTU_BYTES, Access::RemoteWrite)?,
            domain,
        })
    }
}

impl Acceptor for RdmaAcceptor {
    /// The agent's port and its best GID, against which the host chooses its own.
    fn hint(&self) -> Option<Vec<u8>> {
        let choice = self.domain.adapter.address(None).ok()?;
        Some(Endpoint::new(&choice, 0, 0, 0).as_bytes().to_vec())
    }

    /// The agent holds none of the client's memory, so there is nothing for the quota to count.
    fn accept(&self, offer: &[u8], _: Caller, _: MemoryQuota) -> io::Result<(Box<dyn AgentEnd>, Vec<u8>)> {
        let ((offer, extension), domain) = (decode::<RdmaOffer, OfferExtension>(offer)?, &self.domain);
        let keeps_socket = extension.is_some_and(|extension| extension.keeps_socket == 1);
        let retry_ms = if keeps_socket { retry_time_ms(&domain.adapter.config) } else { UNWATCHED_RETRY_MS };
        let completions = CompletionQueue::new(&domain.adapter, CAPACITY.completions())?;
        let incoming = Buffer::new(domain, CAPACITY.receives as usize * ENTRY_BYTES, Access::LocalWrite)?;
        let outgoing = Buffer::new(domain, REQUEST_SLOTS * ENTRY_BYTES, Access::LocalWrite)?;
        let buffers = [&self.pool, &outgoing, &incoming];
        let pair = QueuePair::new(domain, &completions, CAPACITY, &buffers, 0, Some(&offer.endpoint))?;
        let (hello_source, hello_sink) = (self.hello_source.remote(), self.hello_sink.remote());
        let extension = AnswerExtension { hello_source, hello_sink, retry_ms, reserved: 0 };
        let answer = [pair.endpoint.as_bytes(), extension.as_bytes()].concat();
        let mut client = RdmaAgentEnd {
            send_queue: SendQueue::new(pair),
            incoming,
            outgoing,
            events: EventSet::new(completions, KEEPALIVE_PERIOD)?,
            table: offer.table,
            arrived: VecDeque::with_capacity(CAPACITY.receives as usize),
            next: 0,
            consumed: CAPACITY.receives,
            finished: Vec::with_capacity(CAPACITY.sends as usize),
            awaits_hello: Some(Instant::now()),
            keeps_socket,
            socket: None,
            ended: None,
        };
        client.repost_receives()?;
        client.send_queue.pair.connect(&offer.endpoint, retry_ms)?;
        Ok((Box::new(client), answer))
    }
}

struct RdmaAgentEnd {
    send_queue: SendQueue,
    /// A ring of receive buffers, each for one descriptor.
    incoming: Buffer,
    /// The agent's copy of the completion table, from which the adapter writes the host's.
    outgoing: Buffer,
    events: EventSet,
    /// The host's completion table.
    table: Remote,
    /// The lengths of the messages that lie in `incoming` from entry `next` on.
    arrived: VecDeque<u32>,
    next: u32,
    /// How many entries before `next` have been read, and wait for their receives to be posted again.
    consumed: u32,
    /// The copies that have finished and have not been reported.
    finished: Vec<WorkRequestId>,
    /// When the link was accepted, until the host's first message arrives.
    awaits_hello: Option<Instant>,
    /// Whether the host keeps the control socket open until it exits, and the agent's end of that socket.
    keeps_socket: bool,
    socket: Option<OwnedFd>,
    ended: Option<LinkError>,
}

impl RdmaAgentEnd {
    fn fail_on(&mut self, result: io::Result<()>) {
        if let Err(error) = result {
            self.ended.get_or_insert(LinkError::Broken(error.to_string()));
        }
    }

    fn status(&self) -> Result<(), LinkError> {
        self.ended.clone().map_or(Ok(()), Err)
    }

    /// Handles every work completion that the adapter has.
    fn poll_completions(&mut self) {
        let Self { send_queue, arrived, finished, awaits_hello, socket, ended, .. } = self;
        let mut poll = || {
            self.events.poll(|completion| match completion.result {
                Ok(Done::Sent { id }) => finished.extend(send_queue.on_completion(id)),
                Ok(Done::Received { bytes, .. }) => {
                    *awaits_hello = None;
                    arrived.push_back(bytes);
                    if bytes as usize == GOODBYE_BYTES {
                        ended.get_or_insert(LinkError::Closed);
                    }
                }
                Err(_) if ended.is_some() => {}
                Err(_) if has_hung_up(socket.as_ref()) => *ended = Some(LinkError::Closed),
                Err(failure) if failure.is_retry_exceeded() && socket.is_some() => {
                    let cause =
                        "its process is not known to have exited, so check its host, the link and the MTU";
                    *ended = Some(LinkError::Broken(format!("{failure}; {cause}")));
                }
                Err(failure) if failure.is_retry_exceeded() => {
                    info!("a client has exited, or its host is out of reach: {failure}");
                    *ended = Some(LinkError::Closed);
                }
                Err(failure) => *ended = Some(LinkError::Broken(failure.to_string())),
            })
        };
        let result = loop {
            match poll() {
                Ok(true) => {}
                last => break last.map(drop),
            }
        };
        self.fail_on(result);
        // The completions have made room in the send queue, and the driver may not flush again soon.
        self.flush();
    }

    fn repost_receives(&mut self) -> io::Result<()> {
        let entries = (0..self.consumed)
            .map(|nth| (self.next + CAPACITY.receives - self.consumed + nth) % CAPACITY.receives);
        let spans =
            entries.map(|entry| self.incoming.span(entry as usize * ENTRY_BYTES, size_of::<Descriptor>()));
        let result = self.send_queue.pair.post_receives(spans);
        self.consumed = 0;
        result
    }
}

impl AgentEnd for RdmaAgentEnd {
    fn next_descriptor(&mut self, into: &mut Descriptor) -> Result<bool, LinkError> {
        if self.arrived.is_empty() {
            self.poll_completions();
        }
        while let Some(bytes) = self.arrived.pop_front() {
            let bytes = (bytes as usize).min(size_of::<Descriptor>());
            self.incoming.read(self.next as usize * ENTRY_BYTES, &mut into.as_mut_bytes()[..bytes]);
            (self.next, self.consumed) = ((self.next + 1) % CAPACITY.receives, self.consumed + 1);
            if self.consumed == REPOST_EVERY {
                let result = self.repost_receives();
                self.fail_on(result);
            }
            match bytes {
                HELLO_BYTES | GOODBYE_BYTES => {}
                _ if bytes >= size_of::<Head>() && bytes >= into.used().len() => return Ok(true),
                _ => {
                    self.arrived.clear();
                    self.ended =
                        Some(LinkError::Broken("the client sent a descriptor that is cut short".into()));
                }
            }
        }
        self.status().map(|()| false)
    }

    /// The host's adapter checks the key and the range.
    fn resolve(&mut self, buffer: &BufferRef) -> Result<MemoryHandle, BufferRefusal> {
        buffer.address.checked_add(buffer.bytes).ok_or(BufferRefusal::Foreign)?;
        let is_registered = buffer.kind == MemoryKind::Rdma as u32;
        is_registered.then(|| MemoryHandle::behind_device(*buffer)).ok_or(BufferRefusal::Foreign)
    }

    fn queue_copy(&mut self, copy: CopyRequest) {
        let CopyRequest { direction, host, local, id } = copy;
        let remote = Remote::new(host.address, host.key);
        let operation = match direction {
            Direction::Fetch => SendOperation::Read(remote),
            Direction::Store => SendOperation::Write(remote),
        };
        self.send_queue.push(operation, local, Signal::Completes(id));
    }

    fn finished_copies(&mut self, work_ids: &mut Vec<WorkRequestId>) -> Result<(), LinkError> {
        self.poll_completions();
        work_ids.append(&mut self.finished);
        // The end of the link is reported only after the driver has read every descriptor that arrived before it.
        if self.arrived.is_empty() { self.status() } else { Ok(()) }
    }

    fn complete(&mut self, completion: &Completion<'_>) {
        let (at, body) = (usize::from(completion.slot) * ENTRY_BYTES, completion.body);
        self.outgoing.write(at, &completion.word().to_le_bytes());
        self.outgoing.write(at + BODY_AT, body);
        // The bytes of one WRITE may arrive in any order. The word therefore has its own WRITE, for a library of the
        // first release, which trusts the word alone. The entry is not overwritten meanwhile: the host reuses the slot
        // only after it has seen the word.
        if !body.is_empty() {
            let write = SendOperation::Write(self.table.at(at + BODY_AT));
            self.send_queue.push(write, self.outgoing.span(at + BODY_AT, body.len()), Signal::Optional);
        }
        let write = SendOperation::WriteWithImmediate(self.table.at(at), completion.slot.into());
        self.send_queue.push(write, self.outgoing.span(at, BODY_AT), Signal::Optional);
    }

    fn watch_for_exit(&mut self, socket: OwnedFd) {
        if self.keeps_socket {
            let result = self.events.add_hangup(self.socket.insert(socket).as_fd(), 0);
            self.fail_on(result);
        }
    }

    fn flush(&mut self) {
        if self.send_queue.has_waiting() && self.ended.is_none() {
            let result = match self.send_queue.backlog() {
                ..=MAX_BACKLOG => self.send_queue.flush(),
                _ => Err(io::Error::other("the client takes no completions")),
            };
            self.fail_on(result);
        }
    }

    /// The last work requests may be unsignalled, so a keepalive follows them.
    fn finish_sending(&mut self) -> bool {
        self.poll_completions();
        let has_finished = self.ended.is_some() || self.send_queue.is_idle();
        if !has_finished && self.awaits_hello.is_none() {
            let result = self.send_queue.send_keepalive();
            self.fail_on(result);
        }
        has_finished
    }

    fn arm(&mut self) -> bool {
        let result = self.events.arm();
        self.fail_on(result);
        self.poll_completions();
        self.arrived.is_empty() && self.finished.is_empty() && self.ended.is_none()
    }

    /// A request for a completion event cannot be taken back, and lapses with the next completion.
    fn disarm(&mut self) {}

    fn fd(&self) -> BorrowedFd<'_> {
        self.events.fd()
    }

    fn service(&mut self) -> Result<(), LinkError> {
        let mut has_exited = false;
        let ticked = self.events.service(|_| has_exited = true);
        self.poll_completions();
        if has_exited {
            self.ended.get_or_insert(LinkError::Closed);
        }
        let result = ticked.and_then(|ticked| match self.awaits_hello {
            Some(since) if since.elapsed() > HELLO_TIMEOUT => {
                Err(io::Error::other("the client never finished its link"))
            }
            None if ticked && self.ended.is_none() => self.send_queue.send_keepalive(),
            _ => Ok(()),
        });
        self.fail_on(result);
        self.status()
    }
}

impl Drop for RdmaAgentEnd {
    fn drop(&mut self) {
        hang_up(self.socket.as_ref());
    }
}
