//! RDMA, as the `verbs` fabric and the `rdma` host link share it.
//!
//! Choosing a port and addressing a peer are pure functions of what the devices report, and are tested
//! without the `verbs` feature too. Only `raw` calls libibverbs.

mod config;
#[cfg(feature = "verbs")]
pub(crate) mod event_set;
#[cfg(test)]
mod machines;
#[cfg(any(test, feature = "verbs"))]
mod path;
mod port;
#[cfg(feature = "verbs")]
pub(crate) mod raw;
#[cfg(feature = "verbs")]
pub(crate) mod send_queue;
#[cfg(any(test, feature = "verbs"))]
mod shortage;

use std::io;

pub use config::{LinkLayer, RdmaConfig, SettingError};
#[cfg(feature = "verbs")]
pub(crate) use path::Endpoint;
pub use port::{Choice, Gid, GidKind, Port, Unusable, choose};

/// Every port of every RDMA device of this machine.
pub fn ports() -> io::Result<Vec<Port>> {
    #[cfg(feature = "verbs")]
    return raw::ports();
    #[cfg(not(feature = "verbs"))]
    Err(not_built())
}

/// What asking for RDMA gives in a build without it.
#[cfg(not(feature = "verbs"))]
pub(crate) fn not_built() -> io::Error {
    let text = "this build of outboard has no RDMA; install a package, or build with `--features verbs`";
    io::Error::new(io::ErrorKind::Unsupported, text)
}
