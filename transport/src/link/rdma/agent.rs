//! The agent's end.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_proto::{BufferRef, Completion, Descriptor, Head, MemoryKind, REQUEST_SLOTS};
use tracing::info;
use zerocopy::IntoBytes;

use super::{GOODBYE_BYTES, HELLO_BYTES, Offer, TIMEOUT_MS, decode};
use crate::link::word::ENTRY_BYTES;
use crate::link::{Acceptor, AgentEnd, Caller, Direction, LinkError, MemoryQuota, Reach};
use crate::verbs::RdmaConfig;
use crate::verbs::raw::{Access, Adapter, Buffer, CompletionQueue, Domain, Done, Operation};
use crate::verbs::raw::{QueuePair, Remote, Shape};
use crate::verbs::sender::Sender;
use crate::verbs::watch::Watch;
use crate::{Mapping, Span};

/// Receives are replaced this many at a time.
const REPOST_EVERY: u32 = 32;

/// There is a receive for every request slot, so a host can post while the agent is stopped.
const SHAPE: Shape =
    Shape { sends: 256, receives: REQUEST_SLOTS as u32 + 2 * REPOST_EVERY, timeout_ms: TIMEOUT_MS };

/// How often the host's adapter is asked whether the client's queue pair is still there.
const PROBE_EVERY: Duration = Duration::from_millis(200);

/// How long a host may take to finish the link. It cannot be probed before.
const HELLO_LIMIT: Duration = Duration::from_secs(60);

/// Request slots and the pool keep the queue far below this, unless a client posts on and takes no completions.
const MAX_BACKLOG: usize = 1 << 18;

/// Where a completion's body starts in its entry.
const BODY_AT: usize = size_of::<u64>();

pub(in crate::link) struct RdmaAcceptor {
    domain: Arc<Domain>,
    pool: Arc<Buffer>,
}

impl RdmaAcceptor {
    pub fn new(config: &RdmaConfig, pool: &Arc<Mapping>) -> io::Result<Self> {
        let domain = Domain::new(Adapter::open(config, None, "the rdma link")?)?;
        Ok(Self { pool: Arc::new(Buffer::of(&domain, pool.clone(), Access::Private)?), domain })
    }
}

impl Acceptor for RdmaAcceptor {
    /// The agent holds none of the client's memory, so there is nothing for the quota to count.
    fn accept(&self, offer: &[u8], _: Caller, _: MemoryQuota) -> io::Result<(Box<dyn AgentEnd>, Vec<u8>)> {
        let (offer, domain): (Offer, _) = (decode(offer)?, &self.domain);
        let completions = CompletionQueue::new(&domain.adapter, SHAPE.completions())?;
        let pair = QueuePair::new(domain, &completions, SHAPE, 0, Some(&offer.endpoint))?;
        let answer = pair.endpoint.as_bytes().to_vec();
        let mut client = Client {
            sender: Sender::new(pair),
            incoming: Buffer::new(domain, SHAPE.receives as usize * ENTRY_BYTES, Access::Private)?,
            outgoing: Buffer::new(domain, REQUEST_SLOTS * ENTRY_BYTES, Access::Private)?,
            pool: self.pool.clone(),
            watch: Watch::new(completions, PROBE_EVERY)?,
            table: offer.table,
            arrived: VecDeque::with_capacity(SHAPE.receives as usize),
            next: 0,
            taken: SHAPE.receives,
            copied: Vec::with_capacity(SHAPE.sends as usize),
            awaits_hello: Some(Instant::now()),
            ended: None,
        };
        client.replace_receives()?;
        client.sender.pair.connect(&offer.endpoint)?;
        Ok((Box::new(client), answer))
    }
}

struct Client {
    /// Dropped before the buffers that its requests name.
    sender: Sender,
    /// A ring of receives.
    incoming: Buffer,
    /// The agent's copy of the completion table, from which the adapter writes the host's.
    outgoing: Buffer,
    pool: Arc<Buffer>,
    watch: Watch,
    table: Remote,
    /// The lengths of the messages that lie in `incoming` from entry `next` on.
    arrived: VecDeque<u32>,
    next: u32,
    /// How many entries before `next` have no receive.
    taken: u32,
    /// Tickets to report.
    copied: Vec<u32>,
    awaits_hello: Option<Instant>,
    ended: Option<LinkError>,
}

impl Client {
    fn end_on(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            self.ended.get_or_insert(LinkError::Broken(error.to_string()));
        }
    }

    fn standing(&self) -> Result<(), LinkError> {
        self.ended.clone().map_or(Ok(()), Err)
    }

    /// Takes in the adapter's completions.
    fn reap(&mut self) {
        let Self { sender, arrived, copied, awaits_hello, ended, .. } = self;
        let mut poll = || {
            self.watch.completions.poll(|finished| match finished.outcome {
                Ok(Done::Sent { id }) => copied.extend(sender.completed(id)),
                Ok(Done::Received { bytes, .. }) => {
                    *awaits_hello = None;
                    arrived.push_back(bytes);
                    if bytes as usize == GOODBYE_BYTES {
                        ended.get_or_insert(LinkError::Closed);
                    }
                }
                Err(_) if ended.is_some() => {}
                Err(failure) if failure.is_silence() => {
                    info!("a client has exited, or its host is out of reach: {failure}");
                    *ended = Some(LinkError::Closed);
                }
                Err(failure) => *ended = Some(LinkError::Broken(failure.to_string())),
            })
        };
        let outcome = loop {
            match poll() {
                Ok(true) => {}
                last => break last.map(drop),
            }
        };
        self.end_on(outcome);
        // What the adapter had no room for must not wait for the driver's next request.
        self.flush();
    }

    fn replace_receives(&mut self) -> io::Result<()> {
        let entries =
            (0..self.taken).map(|nth| (self.next + SHAPE.receives - self.taken + nth) % SHAPE.receives);
        let places =
            entries.map(|entry| self.incoming.local(entry as usize * ENTRY_BYTES, size_of::<Descriptor>()));
        // SAFETY: the buffer outlives the queue pair, and an entry is read only once its receive is done.
        let outcome = unsafe { self.sender.pair.receive(places) };
        self.taken = 0;
        outcome
    }
}

impl AgentEnd for Client {
    fn next_descriptor(&mut self, into: &mut Descriptor) -> Result<bool, LinkError> {
        if self.arrived.is_empty() {
            self.reap();
        }
        while let Some(bytes) = self.arrived.pop_front() {
            let bytes = (bytes as usize).min(size_of::<Descriptor>());
            self.incoming.read(self.next as usize * ENTRY_BYTES, &mut into.as_mut_bytes()[..bytes]);
            (self.next, self.taken) = ((self.next + 1) % SHAPE.receives, self.taken + 1);
            if self.taken == REPOST_EVERY {
                let outcome = self.replace_receives();
                self.end_on(outcome);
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
        self.standing().map(|()| false)
    }

    /// The host's adapter checks the key and the range.
    fn reach(&mut self, buffer: &BufferRef) -> Option<Reach> {
        buffer.address.checked_add(buffer.bytes)?;
        (buffer.kind == MemoryKind::Rdma as u32).then_some(Reach::Device)
    }

    unsafe fn start_copy(&mut self, direction: Direction, host: BufferRef, local: Span, ticket: u32) {
        let remote = Remote::new(host.address, host.key);
        let operation = match direction {
            Direction::Fetch => Operation::Read(remote),
            Direction::Store => Operation::Write(remote),
        };
        // SAFETY: the caller leaves this part of the pool alone until the ticket is reported.
        unsafe { self.sender.push(operation, self.pool.registration.local(local), Some(ticket)) };
    }

    fn finished_copies(&mut self, tickets: &mut Vec<u32>) -> Result<(), LinkError> {
        self.reap();
        tickets.append(&mut self.copied);
        // The descriptors that came before the end are read first.
        if self.arrived.is_empty() { self.standing() } else { Ok(()) }
    }

    fn complete(&mut self, completion: &Completion<'_>) {
        let (at, body) = (usize::from(completion.slot) * ENTRY_BYTES, completion.body);
        self.outgoing.write(at, &completion.word().to_le_bytes());
        self.outgoing.write(at + BODY_AT, body);
        // The bytes of one write may land in any order, so the word has a write of its own, which cannot
        // pass the body or an earlier store.
        // SAFETY: the buffer outlives the sender, and the slot has no new request until the word is there.
        unsafe {
            if !body.is_empty() {
                let to = Operation::Write(self.table.at(at + BODY_AT));
                self.sender.push(to, self.outgoing.local(at + BODY_AT, body.len()), None);
            }
            self.sender.push(
                Operation::WriteAndTell(self.table.at(at), 0),
                self.outgoing.local(at, BODY_AT),
                None,
            );
        }
    }

    fn flush(&mut self) {
        if self.sender.has_waiting() && self.ended.is_none() {
            let outcome = match self.sender.backlog() {
                ..=MAX_BACKLOG => self.sender.flush(),
                _ => Err(io::Error::other("the client takes no completions")),
            };
            self.end_on(outcome);
        }
    }

    fn arm(&mut self) -> bool {
        let outcome = self.watch.arm();
        self.end_on(outcome);
        self.reap();
        self.arrived.is_empty() && self.copied.is_empty() && self.ended.is_none()
    }

    /// The adapter disarms itself at its next completion.
    fn disarm(&mut self) {}

    fn fd(&self) -> BorrowedFd<'_> {
        self.watch.fd()
    }

    fn service(&mut self) -> Result<(), LinkError> {
        let ticked = self.watch.service(drop);
        self.reap();
        let outcome = ticked.and_then(|ticked| match self.awaits_hello {
            Some(since) if since.elapsed() > HELLO_LIMIT => {
                Err(io::Error::other("the client never finished its link"))
            }
            None if ticked && self.ended.is_none() => self.sender.probe(),
            _ => Ok(()),
        });
        self.end_on(outcome);
        self.standing()
    }
}
