//! How other threads reach a driver.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crossbeam_channel::Sender;
use outboard_engine::recorder::Label;
use outboard_proto::AgentId;
use outboard_transport::direct::DirectOffer;
use outboard_transport::link::{Acceptor, Caller, MemoryQuota};
use thiserror::Error;

use crate::clients::AttachedClient;
use crate::poller::ProgressWaker;
use crate::quota::ClientCounts;
use crate::{Driver, Token};

pub(crate) type DriverCommand = Box<dyn FnOnce(&mut Driver) + Send>;

/// A fabric that teams may pick.
#[derive(Clone, Debug)]
pub struct FabricOffer {
    /// The name by which a team picks the fabric.
    pub name: String,
    /// The transport, `tcp` or `verbs`.
    pub kind: &'static str,
    /// Where peers connect.
    pub address: SocketAddr,
    /// The host links whose data takes the direct path, and why that of the others does not. Both are empty over `tcp`.
    pub direct: DirectOffer,
}

/// Why a client is refused.
#[derive(Debug, Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum AttachError {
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

/// What all the handles of one driver share.
pub(crate) struct HandleState {
    pub agent: AgentId,
    pub chunk_bytes: u32,
    pub fabrics: Vec<FabricOffer>,
    pub acceptors: Vec<(&'static str, Box<dyn Acceptor>)>,
    pub memory_quota: MemoryQuota,
    pub client_counts: ClientCounts,
    pub commands: Sender<DriverCommand>,
    pub waker: Arc<ProgressWaker>,
}

/// Reaches a driver from any thread.
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<HandleState>);

impl Handle {
    /// The driver's identity.
    pub fn agent_id(&self) -> AgentId {
        self.0.agent
    }

    /// The largest chunk that a slot of the pool holds.
    pub fn chunk_bytes(&self) -> u32 {
        self.0.chunk_bytes
    }

    /// The most clients that may be attached at once.
    pub fn max_clients(&self) -> u32 {
        self.0.client_counts.limits().0
    }

    /// The driver's fabrics, the preferred one first.
    pub fn fabrics(&self) -> &[FabricOffer] {
        &self.0.fabrics
    }

    /// The driver's host links, the preferred one first.
    pub fn links(&self) -> Vec<&'static str> {
        self.0.acceptors.iter().map(|(name, _)| *name).collect()
    }

    /// By the name of each host link that has one: what helps a host to make its offer.
    pub fn link_hints(&self) -> impl Iterator<Item = (String, Vec<u8>)> {
        self.0.acceptors.iter().filter_map(|(name, acceptor)| Some((name.to_string(), acceptor.hint()?)))
    }

    /// Gives a client's link the socket on which the client attached. See `AgentEnd::watch_for_exit`.
    pub fn watch_for_exit(&self, token: Token, socket: OwnedFd) {
        self.call(move |driver| {
            let client = driver.io.clients.iter_mut().find(|(_, client)| client.token == token);
            if let Some(link) = client.and_then(|(_, client)| client.live_link()) {
                link.watch_for_exit(socket);
            }
        });
    }

    /// Has the progress thread run `command` between two turns, after all earlier commands. If the driver is gone,
    /// the command is dropped.
    pub fn call(&self, command: impl FnOnce(&mut Driver) + Send + 'static) {
        if self.0.commands.send(Box::new(command)).is_ok() {
            self.0.waker.wake();
        }
    }

    /// Whether an [attach](Self::attach) over `link` can block for as long as the client likes.
    pub fn attach_may_block(&self, link: &str) -> bool {
        self.0.acceptors.iter().any(|(name, acceptor)| *name == link && acceptor.may_block())
    }

    /// Attaches a client, given the `offer` that its end of the host link has made. Returns the new client's token, and
    /// the answer with which the host finishes setting up the link.
    pub fn attach(
        &self,
        link: &str,
        offer: &[u8],
        caller: Caller,
        job: &str,
        follows_handovers: bool,
    ) -> Result<(Token, Vec<u8>), AttachError> {
        let acceptor = self.acceptor(link)?;
        let job: String = job.chars().take(128).collect();
        let permit = self.0.client_counts.admit(caller, &job)?;
        let (agent_end, answer) = acceptor.accept(offer, caller, self.0.memory_quota)?;
        let mut token = Token::default();
        getrandom::fill(&mut token).map_err(|error| io::Error::other(error.to_string()))?;
        let (pid, user) =
            if let Caller::Local { pid, uid } = caller { Some((pid, uid)) } else { None }.unzip();
        let mut client = AttachedClient::new(token, Label { job, user, ..Label::default() }, pid, permit);
        client.follows_handovers = follows_handovers;
        self.call(move |driver| {
            let key = driver.add_client(client);
            driver.connect_client(key, agent_end);
        });
        Ok((token, answer))
    }

    /// Gives a link to the client that [`Driver::awaits_client`] has found for `token`, and returns the answer for the host.
    /// The client is about to post `held_requests` descriptors again.
    pub fn attach_again(
        &self,
        link: &str,
        offer: &[u8],
        caller: Caller,
        token: Token,
        held_requests: u32,
    ) -> Result<Vec<u8>, AttachError> {
        let (agent_end, answer) = self.acceptor(link)?.accept(offer, caller, self.0.memory_quota)?;
        self.call(move |driver| driver.on_client_returned(&token, agent_end, held_requests));
        Ok(answer)
    }

    fn acceptor(&self, link: &str) -> Result<&dyn Acceptor, AttachError> {
        let unknown = || AttachError::NoSuchLink {
            asked: link.chars().take(32).collect(),
            offered: self.links().join(", "),
        };
        Ok(&*self.0.acceptors.iter().find(|(name, _)| *name == link).ok_or_else(unknown)?.1)
    }
}
