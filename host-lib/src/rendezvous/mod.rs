//! The built-in bootstrap, for the ranks that a launcher started.
//!
//! Every rank calls rank 0, which refuses the ranks of other jobs and tells the rest whom it still waits for. Rank 0
//! keeps only the connections of its children in the [`tree`]. The other ranks call again from time to time, and once
//! all have arrived each is sent on to its parent. An allgather then goes up the tree and down again, and so does the
//! reason for a failure.

mod address;
mod client;
mod connection;
mod server;
#[cfg(test)]
mod tests;
mod tree;
mod wait;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::{Duration, Instant};

use self::address::Address;
use self::client::{CHOOSE_ANOTHER, Client, Placement};
use self::connection::{Connection, Message};
use self::server::accept_ranks;
use self::wait::Wait;
use crate::launcher::{self, JobIdentity};
use crate::settings::default_timeout;
use crate::{Bootstrap, Error, Launch, Result, TeamOptions};

const MIN_TIMEOUT: Duration = Duration::from_millis(5);
/// A longer timeout could overflow an `Instant`.
const MAX_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);
/// In an allgather, a rank waits this much longer for a peer that may itself be waiting for another rank. The peer then
/// times out first, and names that rank.
const GRACE: Duration = Duration::from_secs(1);

/// The [`Bootstrap`] of the ranks that a [launcher](Launch) started: they meet at a socket of rank 0.
#[derive(Debug)]
pub struct Rendezvous {
    rank: usize,
    size: usize,
    timeout: Duration,
    parent: Option<Peer>,
    children: Vec<Peer>,
}

/// A neighbour in the tree.
#[derive(Debug)]
struct Peer {
    /// The peer's subtree, which starts with the peer.
    subtree: Range<usize>,
    connection: Connection,
}

/// A rank on its way to a rendezvous.
struct Participant {
    rank: usize,
    size: usize,
    job: JobIdentity,
    nonce: u64,
    timeout: Duration,
}

impl Rendezvous {
    /// Waits until all ranks have met at `OUTBOARD_RENDEZVOUS`, for at most the timeout of `options`. Without a launcher,
    /// this process is the only rank.
    pub fn from_env(options: &TeamOptions) -> Result<Self> {
        Self::meet(options.timeout.map_or_else(default_timeout, Ok)?)
    }

    pub(crate) fn meet(timeout: Duration) -> Result<Self> {
        let timeout = timeout.clamp(MIN_TIMEOUT, MAX_TIMEOUT);
        let (rank, size) = match Launch::detect()? {
            Some(launch) => (launch.rank, launch.size),
            None => launcher::check_alone().map(|()| (0, 1))?,
        };
        if size == 1 {
            return Ok(Self { rank, size, timeout, parent: None, children: Vec::new() });
        }
        let address = address::from_env()?;
        let nonce = getrandom::u64().map_err(Error::system("draw a random number"))?;
        Participant { rank, size, job: JobIdentity::from_env(size), nonce, timeout }
            .meet(&address)
            .map_err(|reason| Error::Formation(format!("rank {rank} at the rendezvous {address}: {reason}")))
    }

    fn exchange(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), String> {
        let bytes = |ranks: &Range<usize>| ranks.start * mine.len()..ranks.end * mine.len();
        let (deadline, subtree) = (Instant::now() + self.timeout, tree::locate(self.rank, self.size).1);
        all[bytes(&(self.rank..self.rank + 1))].copy_from_slice(mine);
        for child in &mut self.children {
            let part = &mut all[bytes(&child.subtree)];
            child.receive(part, deadline + GRACE * u32::from(child.subtree.len() > 1))?;
        }
        if let Some(parent) = &mut self.parent {
            parent.send(&all[bytes(&subtree)], deadline + GRACE)?;
            parent.receive(all, deadline + GRACE * 2)?;
        }
        let deadline = Instant::now() + self.timeout;
        self.children.iter_mut().try_for_each(|child| child.send(all, deadline))
    }
}

impl Participant {
    fn meet(&self, address: &str) -> Result<Rendezvous, String> {
        let Self { rank, size, timeout, .. } = *self;
        let address = Address::resolve(address).map_err(|error| format!("{error}; {CHOOSE_ANOTHER}"))?;
        let (parent_rank, subtree) = tree::locate(rank, size);
        let mut client = Client::new(self, &address, 0);
        let (mut parent, listening) = match parent_rank {
            None => (None, Some(client.listen()?)),
            Some(parent_rank) => {
                let connection = self.connect_to_parent(parent_rank, client.join()?)?;
                let parent = Peer { subtree: tree::locate(parent_rank, size).1, connection };
                (Some(parent), client.listener.map(|listener| (listener, Wait::start(rank, timeout))))
            }
        };
        let connections = listening
            .map_or(Ok(Vec::new()), |(listener, wait)| accept_ranks(self, listener, wait))
            .inspect_err(|reason| {
                parent.iter_mut().for_each(|parent| parent.connection.send_failure(reason))
            })?;
        let children = tree::children(&subtree).zip(connections);
        let children = children.map(|(subtree, connection)| Peer { subtree, connection }).collect();
        Ok(Rendezvous { rank, size, timeout, parent, children })
    }

    fn connect_to_parent(&self, parent: usize, placement: Placement) -> Result<Connection, String> {
        match placement {
            Placement::Child(connection) => Ok(connection),
            Placement::Redirected(endpoint) => match Client::new(self, &endpoint.into(), parent).join()? {
                Placement::Child(connection) => Ok(connection),
                Placement::Redirected(_) => {
                    Err(format!("rank {parent} does not take this rank as its child"))
                }
            },
        }
    }
}

impl Peer {
    fn send(&mut self, data: &[u8], deadline: Instant) -> Result<(), String> {
        // A peer that has left may have said why.
        self.connection.send_data(data, deadline).map_err(|error| match self.connection.try_receive(0) {
            Ok(Message::Failed(reason)) => reason,
            _ => self.describe(&error),
        })
    }

    fn receive(&mut self, into: &mut [u8], deadline: Instant) -> Result<(), String> {
        match self.connection.receive(into.len(), deadline) {
            Ok(Message::Data(data)) if data.len() == into.len() => {
                into.copy_from_slice(&data);
                Ok(())
            }
            Ok(Message::Failed(reason)) => Err(reason),
            Ok(_) => Err(self.describe(&ErrorKind::InvalidData.into())),
            Err(error) => Err(self.describe(&error)),
        }
    }

    fn describe(&self, error: &io::Error) -> String {
        let rank = self.subtree.start;
        match error.kind() {
            ErrorKind::TimedOut => format!("timed out waiting for rank {rank}"),
            ErrorKind::InvalidData => format!("rank {rank} passed another length"),
            _ => format!("rank {rank} left"),
        }
    }
}

impl Bootstrap for Rendezvous {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allgather(
        &mut self,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        Ok(self.exchange(mine, all).inspect_err(|reason| {
            for peer in self.parent.iter_mut().chain(&mut self.children) {
                peer.connection.send_failure(reason);
            }
        })?)
    }
}
