//! The link to an agent on the same machine, through shared memory.
//!
//! Neither side makes a system call for a request unless the other sleeps. The agent makes every file that
//! the two share and takes none from the host, so all that a host can do to it is write bytes.

mod agent;
mod arena;
mod handshake;
mod host;
mod inbox;
mod keys;
mod layout;
#[cfg(test)]
mod model;
mod outbox;
mod ring;
#[cfg(test)]
mod tests;
mod wake;

pub(super) use agent::ShmAcceptor;
pub(super) use host::ShmDialing;
