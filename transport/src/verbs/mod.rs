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
mod probe;
#[cfg(feature = "verbs")]
pub(crate) mod raw;
#[cfg(feature = "verbs")]
pub(crate) mod send_queue;
#[cfg(any(test, feature = "verbs"))]
mod shortage;

use std::io;

pub use config::{DEFAULT_SILENCE, LinkLayer, RdmaConfig, SettingError};
#[cfg(feature = "verbs")]
pub(crate) use path::{Endpoint, retry_time_ms};
pub use port::{Choice, Gid, GidKind, Port, Unusable, choose};
#[cfg(feature = "verbs")]
pub use probe::try_queue_pairs;

/// How to make RoCE carry large packets between a host and a BlueField. Raising only the host's MTU breaks the link.
pub const MTU_REMEDY: &str = "every interface on the path needs the same MTU, so set it on the card first: on the uplink \
    (p0), the host's representor (pf0hpf), the scalable function (enp3s0f0s0), its representor (en3f0pf0sf0) and the \
    OVS bridge (ovsbr1); then on the switch and the host";

/// The ports of the devices that `config` allows. A device without a GID table is listed by its first port alone.
pub fn ports(config: &RdmaConfig) -> io::Result<Vec<Port>> {
    #[cfg(feature = "verbs")]
    return raw::ports(config);
    #[cfg(not(feature = "verbs"))]
    return Err((config, not_built()).1);
}

/// The device and the number of each port that this process has open for a link or a fabric.
pub fn ports_in_use() -> Vec<(String, u8)> {
    #[cfg(feature = "verbs")]
    return raw::Adapter::all().iter().map(|adapter| adapter.port_name()).collect();
    #[cfg(not(feature = "verbs"))]
    Vec::new()
}

/// Fails if a device that this process has open has failed. Such a device never works again until it is opened anew.
pub fn check_devices() -> io::Result<()> {
    #[cfg(feature = "verbs")]
    raw::Adapter::all().iter().try_for_each(|adapter| adapter.read_events())?;
    Ok(())
}

/// What asking for RDMA gives in a build without it.
#[cfg(not(feature = "verbs"))]
pub(crate) fn not_built() -> io::Error {
    let text = "this build of outboard has no RDMA; install a package, or build with `--features verbs`";
    io::Error::new(io::ErrorKind::Unsupported, text)
}
