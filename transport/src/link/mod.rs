//! Host links: how a rank and its agent reach each other.
//!
//! A link has two ends. The rank holds a [`HostEnd`], and the driver holds one [`AgentEnd`] for each client.
//! They are made in three steps, whose two messages travel over the control API or the team's allgather:
//! the host's [`dial`] makes an offer, the agent's [`Acceptor`] answers it, and the host [finishes](Dialing).

pub mod doca;
mod process;
#[cfg(feature = "verbs")]
mod rdma;
mod shm;
mod table;
mod word;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use outboard_proto::{
    Access, BufferRef, Completion, CompletionStatus, Descriptor, INLINE_BYTES, Misuse, format_bytes,
};
use thiserror::Error;

pub use self::process::ProcessMemory;
use crate::allocator::SharedFile;
use crate::direct::{DirectKey, KeyMaker};
use crate::verbs::RdmaConfig;
use crate::{Mapping, MemoryHandle, Permission, Span};
use outboard_proto::WorkRequestId;

/// A kind of link, with the settings of one end.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum LinkConfig {
    /// Shared memory, for an agent on the same machine.
    Shm,
    /// [`Shm`](Self::Shm) without cross-process copy: the agent reaches only library buffers.
    ShmSharedOnly,
    /// RDMA, for an agent on a DPU or on another machine. It needs the `verbs` feature.
    Rdma(RdmaConfig),
    /// DOCA Comch and DMA, for an agent on the host's own BlueField. It needs the `doca` feature.
    Doca(doca::DocaConfig),
}

impl LinkConfig {
    /// The name in configs, offers and reports.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Shm | Self::ShmSharedOnly => "shm",
            Self::Rdma(_) => "rdma",
            Self::Doca(_) => "doca",
        }
    }
}

/// What one client may hold on its agent.
#[derive(Clone, Copy, Debug)]
pub struct MemoryQuota {
    /// Bytes of shared or exported memory.
    pub bytes: u64,
    /// The number of regions that they may be in.
    pub regions: u32,
}

impl MemoryQuota {
    /// What each client can have mapped even when the agent [is crowded](Self::is_crowded).
    pub(crate) const SURE_SHARE: Self = Self { bytes: 1 << 35, regions: 16 };
    /// What all clients together can have mapped before that.
    const WHOLE_AGENT: Self = Self { bytes: 1 << 45, regions: 1 << 15 };
    /// What a client is told when it needs more than its sure share of a crowded agent.
    pub const CROWDED: Misuse = Misuse::AgentCrowded {
        all: Self::WHOLE_AGENT.regions,
        all_tib: (Self::WHOLE_AGENT.bytes >> 40) as u32,
        each: Self::SURE_SHARE.regions,
        each_gib: (Self::SURE_SHARE.bytes >> 30) as u32,
    };

    /// Whether a new mapping of `bytes` would take this process near its limits, which are 65,530 mappings and 128 TiB
    /// by default. A process that runs out cannot allocate, so each client then keeps only what its open requests use.
    pub(crate) fn is_crowded(bytes: u64) -> bool {
        let (regions, held) = Mapping::total();
        Self::WHOLE_AGENT.admit(regions, held, bytes).is_err()
    }

    /// Refuses `bytes` more, unless they fit beside `regions` that hold `held` bytes.
    pub(crate) fn admit(&self, regions: usize, held: u64, bytes: u64) -> io::Result<()> {
        if regions < self.regions as usize && bytes <= self.bytes.saturating_sub(held) {
            return Ok(());
        }
        let [bytes, held, most] = [bytes, held, self.bytes].map(format_bytes);
        let message = format!(
            "a buffer of {bytes} is over this client's quota: it holds {held} in {regions} buffers, and the agent \
             allows {most} in {}; free some, or raise quota.memory or quota.regions in the agent's config",
            self.regions,
        );
        Err(io::Error::new(io::ErrorKind::QuotaExceeded, message))
    }
}

/// Why the agent cannot use a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BufferRefusal {
    /// It does not belong to the client.
    Foreign,
    /// The client's open requests use all the mappings or memory that its quota allows.
    OverQuota,
    /// The agent has no room to map it, unless other clients [release](AgentEnd::release_unused_mappings) mappings. The
    /// value says that in terms which the client's library can decode.
    Crowded(Misuse),
}

/// Why a link is over.
#[derive(Clone, Debug, Error)]
#[non_exhaustive]
pub enum LinkError {
    /// The kernel or the adapter says that the other process is gone, so it has lost all access.
    #[error("the other end has exited")]
    Closed,
    /// The other end broke the rules, or the link failed.
    #[error("{0}")]
    Broken(String),
}

/// The host's first step: an offer for the agent, and what finishes the link.
pub fn dial(config: &LinkConfig) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
    dial_with(config, AgentContact::default())
}

/// What a host has of its agent before it dials. The `shm` link does not use it.
#[derive(Default)]
pub struct AgentContact {
    /// The agent's [`Acceptor::hint`], or nothing.
    pub hint: Vec<u8>,
    /// The socket that will carry the offer. The agent must pass its own end to [`AgentEnd::watch_for_exit`].
    pub socket: Option<OwnedFd>,
}

/// Like [`dial`], for a host that has a connection to the agent's control service.
pub fn dial_with(config: &LinkConfig, agent: AgentContact) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
    match config {
        LinkConfig::Shm => shm::ShmDialing::start(true),
        LinkConfig::ShmSharedOnly => shm::ShmDialing::start(false),
        LinkConfig::Doca(config) => doca::dial(config, &agent.hint),
        #[cfg(feature = "verbs")]
        LinkConfig::Rdma(config) => rdma::dial(config, agent),
        #[cfg(not(feature = "verbs"))]
        LinkConfig::Rdma(_) => Err(crate::verbs::not_built()),
    }
}

/// The agent's side of a kind of link, for a driver whose chunks are staged in `pool`.
pub fn acceptor(config: &LinkConfig, pool: &Arc<Mapping>) -> io::Result<Box<dyn Acceptor>> {
    match config {
        LinkConfig::Shm => Ok(Box::new(shm::ShmAcceptor { process_copy: true })),
        LinkConfig::ShmSharedOnly => Ok(Box::new(shm::ShmAcceptor { process_copy: false })),
        LinkConfig::Doca(config) => doca::acceptor(config, pool),
        #[cfg(feature = "verbs")]
        LinkConfig::Rdma(config) => Ok(Box::new(rdma::RdmaAcceptor::new(config, pool)?)),
        #[cfg(not(feature = "verbs"))]
        LinkConfig::Rdma(_) => Err(crate::verbs::not_built()),
    }
}

/// The host's end of a link while it waits for the agent's answer.
pub trait Dialing: Send {
    /// Finishes the link with the agent's answer. It needs no help from the driver's progress thread.
    fn finish(self: Box<Self>, answer: &[u8]) -> io::Result<Arc<dyn HostEnd>>;
}

/// Who is calling, as far as the control plane has established it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// A process on this machine, from its socket's credentials.
    Local {
        /// Its process id.
        pid: i32,
        /// Its user id.
        uid: u32,
    },
    /// A process elsewhere.
    Remote,
}

/// Answers offers. It runs on the control plane, and never waits for the host to act.
pub trait Acceptor: Send + Sync {
    /// What helps a host to make its offer, if anything does.
    fn hint(&self) -> Option<Vec<u8>> {
        None
    }

    /// Gives away the part that all clients share, if this kind of link has one. Without it no descriptor arrives.
    fn take_shared_end(&mut self) -> Option<Box<dyn SharedEnd>> {
        None
    }

    /// Whether [`accept`](Self::accept) touches the host's memory, and so blocks while the kernel pages that in.
    fn may_block(&self) -> bool {
        false
    }

    /// Says that a fabric makes direct keys for this link's clients.
    fn expect_direct_keys(&mut self) {}

    /// The end for the driver, and the answer for the host. `offer` is not trusted.
    fn accept(
        &self,
        offer: &[u8],
        caller: Caller,
        quota: MemoryQuota,
    ) -> io::Result<(Box<dyn AgentEnd>, Vec<u8>)>;
}

/// The driver's end of a queue through which the posts of all the clients of one kind of link arrive. No method blocks.
pub trait SharedEnd: Send {
    /// Passes what has arrived to the clients' ends. Returns whether that has made the file descriptor of one readable.
    fn poll(&mut self) -> bool;

    /// Prepares for the driver to sleep on [`fd`](Self::fd). False if there is work already.
    fn arm(&mut self) -> bool;

    /// Readable when [`service`](Self::service) is due. The same for this end's life.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Handles whatever made [`fd`](Self::fd) readable.
    fn service(&mut self);
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the host.
    Fetch,
    /// To the host.
    Store,
}

/// The arguments of [`AgentEnd::start_copy`]. Only that method makes one, so its safety contract holds for each.
#[cfg_attr(not(any(feature = "verbs", feature = "doca")), expect(dead_code))]
pub struct CopyRequest {
    direction: Direction,
    host: BufferRef,
    local: Span,
    id: WorkRequestId,
}

/// The driver's end of one client's link. No method blocks, and nothing from the host is trusted.
///
/// Dropping it ends every copy: afterwards neither the pool nor the host's memory is touched.
pub trait AgentEnd: Send {
    /// Copies the next descriptor into `into`, if there is one. It makes no system call when there is none.
    fn next_descriptor(&mut self, into: &mut Descriptor) -> Result<bool, LinkError>;

    /// The handle of a buffer that is not empty.
    fn resolve(&mut self, buffer: &BufferRef) -> Result<MemoryHandle, BufferRefusal>;

    /// Unmaps up to `most` of this client's mappings that no open request uses. Returns whether there were any.
    fn release_unused_mappings(&mut self, _most: usize) -> bool {
        false
    }

    /// The key that `maker` has made or is making for `buffer`, which this link has resolved for an open request. `None`
    /// if the buffer has none so far.
    fn direct_key(&mut self, _buffer: &MemoryHandle, _maker: &KeyMaker) -> Option<Arc<DirectKey>> {
        None
    }

    /// Queues a copy between `local` and `host`, a slice of equal length of a [`Access::Device`] buffer.
    ///
    /// # Safety
    /// `local` must lie in the pool, and be left alone until the id is reported or this end is dropped.
    #[allow(unsafe_code)]
    unsafe fn start_copy(
        &mut self,
        direction: Direction,
        host: BufferRef,
        local: Span,
        work_id: WorkRequestId,
    ) {
        self.queue_copy(CopyRequest { direction, host, local, id: work_id });
    }

    /// What a link with [`Access::Device`] buffers implements for [`start_copy`](Self::start_copy).
    fn queue_copy(&mut self, _copy: CopyRequest) {
        unreachable!("this link has no buffer that a device copies");
    }

    /// Appends the ids of the copies that have finished, in any order. A failed copy ends the link.
    fn finished_copies(&mut self, work_ids: &mut Vec<WorkRequestId>) -> Result<(), LinkError>;

    /// Queues a completion, whose slot is in range. The host sees it after every finished store.
    fn complete(&mut self, completion: &Completion<'_>);

    /// Gives the link the socket on which the client's offer came. A link that cannot otherwise tell an exit from an
    /// outage keeps it, if the client has promised to keep its own end open.
    fn watch_for_exit(&mut self, _socket: OwnedFd) {}

    /// Sends what is queued, and wakes the host if it sleeps.
    fn flush(&mut self);

    /// Goes on sending, and returns whether every queued completion has reached the host or never will.
    fn finish_sending(&mut self) -> bool {
        self.flush();
        true
    }

    /// Has the next post make [`fd`](Self::fd) readable, because the driver will sleep or will poll only other clients.
    /// False if there is work already.
    fn arm(&mut self) -> bool;

    /// Says that the driver is polling again, so the host need not wake it.
    fn disarm(&mut self);

    /// Readable when [`service`](Self::service) is due. The same for the link's life.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Handles whatever made [`fd`](Self::fd) readable. It returns an error if the client has died. The descriptors
    /// that the client posted before can still be read afterwards.
    fn service(&mut self) -> Result<(), LinkError>;
}

/// How long a registration is meant to last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyLifetime {
    /// For one call, so making the key must be quick.
    OneCall,
    /// For many calls, so transfers with the key must be quick.
    ManyCalls,
}

/// The rank's end of its link. It has no thread, and any thread may call it.
pub trait HostEnd: Send + Sync {
    /// Commits pages of an allocator's block, and gives the agent access to them for many calls. `file` is the
    /// allocator's, if it has one. This does not wait for the driver's progress thread.
    ///
    /// # Safety
    /// As for [`register`](Self::register), with writing.
    #[allow(unsafe_code)]
    unsafe fn register_block(
        &self,
        pages: Span,
        _file: Option<&Arc<SharedFile>>,
    ) -> io::Result<MemoryHandle> {
        crate::allocator::commit(pages)?;
        // SAFETY: the caller's promise.
        let handle = unsafe { self.register(pages, Permission::ReadWrite, KeyLifetime::ManyCalls) }?;
        handle.ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// How the agent reaches the application's own memory at present, or why it cannot.
    fn plain_access(&self) -> Result<Access, &'static str>;

    /// Gives the agent access to the application's own memory. `None` if that cannot be reached over this link, and
    /// has to be copied through a library buffer.
    ///
    /// # Safety
    /// `memory` must be valid for that access whenever a request that names it is open, and the handle must not be
    /// dropped while one is. A device keeps the pages that were mapped at this call until the handle is dropped.
    #[allow(unsafe_code)]
    unsafe fn register(
        &self,
        memory: Span,
        permission: Permission,
        lifetime: KeyLifetime,
    ) -> io::Result<Option<MemoryHandle>>;

    /// Posts a descriptor, whose slot is free. It wakes the agent if that sleeps, and never waits for it.
    ///
    /// After an error the request's buffers are handed back, so an error is allowed only if the agent cannot have seen
    /// the descriptor, or has lost all access. After any other failure the link ends, and `check` reports that.
    fn post(&self, descriptor: &Descriptor) -> Result<(), LinkError>;

    /// Whether `generation` of `slot` has ended. If so, its results are visible. Until then this reads one word.
    fn is_complete(&self, slot: u16, generation: u32) -> bool;

    /// The status and body of a request that is complete.
    fn completion<'a>(
        &self,
        slot: u16,
        generation: u32,
        body: &'a mut [u8; INLINE_BYTES],
    ) -> Option<(CompletionStatus, &'a [u8])>;

    /// Sleeps until `done`, which looks at completions, may have become true, or for `timeout`. It can
    /// return early, and many threads may sleep at once.
    fn sleep(&self, done: &dyn Fn() -> bool, timeout: Duration);

    /// Asks the kernel or the adapter whether the link is still up. It costs a system call.
    fn check(&self) -> Result<(), LinkError>;

    /// A copy of the socket that hangs up when the present agent exits or this end is dropped, if the link has one.
    fn agent_socket(&self) -> Option<OwnedFd> {
        None
    }

    /// Starts to link this end to the successor of an agent that has written a handover notice, and clears the notice.
    /// Finishing gives this same end back, with its completions and with every name of memory still valid. Nothing may be
    /// posted meanwhile. After a failure it may be called again.
    fn redial(self: Arc<Self>, agent: AgentContact) -> io::Result<(Vec<u8>, Box<dyn Dialing>)>;

    /// Disconnects, and returns whether the agent has thereby lost all access to this process's memory.
    fn disconnect(&self) -> bool;
}
