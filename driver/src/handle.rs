//! How other threads reach a driver.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use crossbeam_channel::Sender;
use outboard_proto::{NodeId, PROTOCOL};
use outboard_transport::link::{Acceptor, Caller, MemoryQuota};
use rustix::event::EventfdFlags;
use thiserror::Error;

use crate::quota::Census;
use crate::{Driver, Token};

pub(crate) type Command = Box<dyn FnOnce(&mut Driver) + Send>;

/// Wakes the progress thread, at no cost while it is awake.
pub(crate) struct Alarm {
    sleeping: AtomicBool,
    event: OwnedFd,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { sleeping: AtomicBool::new(false), event })
    }

    /// Call after queueing work.
    pub fn ring(&self) {
        // Orders the push before the load, as `set_sleeping` orders its store before the look at the queues.
        fence(Ordering::SeqCst);
        if self.sleeping.load(Ordering::Relaxed) {
            // It fails only when the counter is full, and then the thread is woken anyway.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    pub fn set_sleeping(&self, sleeping: bool) {
        self.sleeping.store(sleeping, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.event, &mut [0u8; 8]);
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// A fabric that teams may pick.
#[derive(Clone, Debug)]
pub struct FabricOffer {
    /// The name by which they pick it.
    pub name: String,
    /// What carries the data.
    pub kind: &'static str,
    /// Where peers connect.
    pub address: SocketAddr,
}

/// Why a client is refused.
#[derive(Debug, Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum AttachError {
    #[error(
        "the library speaks protocol {0} and the agent speaks {PROTOCOL}; install the same release of both"
    )]
    Protocol(u32),
    #[error("there is no host link {asked:?} here; use one of: {offered}")]
    NoSuchLink { asked: String, offered: String },
    #[error(
        "it has all the {clients} clients that it allows; end a job, or raise quota.clients and its limit of {files} \
         open files"
    )]
    Full { clients: u32, files: u64 },
    #[error(
        "{owner} has {held} of the {most} clients that it allows, which is one user's share; drop a context, or \
         raise quota.user_percent, or quota.clients and its limit on open files"
    )]
    Share { owner: String, held: u32, most: u32 },
    #[error("cannot set up the host link: {0}")]
    Link(#[from] io::Error),
}

pub(crate) struct Shared {
    pub node: NodeId,
    pub chunk_bytes: u32,
    pub fabrics: Vec<FabricOffer>,
    pub acceptors: Vec<(&'static str, Box<dyn Acceptor>)>,
    pub memory_quota: MemoryQuota,
    pub census: Census,
    pub commands: Sender<Command>,
    pub alarm: Arc<Alarm>,
}

/// Reaches a driver from any thread.
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<Shared>);

impl Handle {
    /// The driver's identity.
    pub fn node(&self) -> NodeId {
        self.0.node
    }

    /// The largest chunk that it can hold.
    pub fn chunk_bytes(&self) -> u32 {
        self.0.chunk_bytes
    }

    /// Its fabrics, the preferred one first.
    pub fn fabrics(&self) -> &[FabricOffer] {
        &self.0.fabrics
    }

    /// Its host links, the preferred one first.
    pub fn links(&self) -> Vec<&'static str> {
        self.0.acceptors.iter().map(|(name, _)| *name).collect()
    }

    /// Has the driver's own thread run `command` between two turns, after all earlier ones. If the driver is gone,
    /// the command is dropped.
    pub fn call(&self, command: impl FnOnce(&mut Driver) + Send + 'static) {
        if self.0.commands.send(Box::new(command)).is_ok() {
            self.0.alarm.ring();
        }
    }

    /// Accepts a host's offer. Returns the new client's token and the answer for the host.
    pub fn attach(
        &self,
        protocol: u32,
        link: &str,
        offer: &[u8],
        caller: Caller,
        job: &str,
    ) -> Result<(Token, Vec<u8>), AttachError> {
        if protocol != PROTOCOL {
            return Err(AttachError::Protocol(protocol));
        }
        let unknown = || AttachError::NoSuchLink {
            asked: link.chars().take(32).collect(),
            offered: self.links().join(", "),
        };
        let (_, acceptor) = self.0.acceptors.iter().find(|(name, _)| *name == link).ok_or_else(unknown)?;
        let job: String = job.chars().take(128).collect();
        let admission = self.0.census.admit(caller, &job)?;
        let (end, answer) = acceptor.accept(offer, caller, self.0.memory_quota)?;
        let mut token = Token::default();
        getrandom::fill(&mut token).map_err(|error| io::Error::other(error.to_string()))?;
        let user = if let Caller::Local { uid, .. } = caller { Some(uid) } else { None };
        self.call(move |driver| driver.add_client(token, end, job, user, admission));
        Ok((token, answer))
    }
}
