//! The `doca` link, for a host and its BlueField with no network between them.
//!
//! The host exports a region of its memory, the [mailbox](mailbox), and connects to the agent's Comch server. It sends
//! each descriptor as a Comch message, and the agent moves data and writes completions by DMA. A descriptor that cannot
//! be sent at once is read from the mailbox instead, so the host never waits for the agent and never has to send
//! anything later.
//!
//! Control calls are a byte [stream](stream) over another Comch server. Only `raw` calls DOCA.

#[cfg(feature = "doca")]
mod agent;
#[cfg(feature = "doca")]
mod dma_queue;
#[cfg(feature = "doca")]
mod host;
#[cfg(feature = "doca")]
mod mailbox;
#[cfg(feature = "doca")]
mod raw;
#[cfg(feature = "doca")]
mod server;
#[cfg(feature = "doca")]
mod stream;

#[cfg(feature = "doca")]
pub(super) use agent::acceptor;
#[cfg(feature = "doca")]
pub(super) use host::dial;
#[cfg(not(feature = "doca"))]
pub use not_built::{Connector, describe, listen, try_server};
#[cfg(not(feature = "doca"))]
pub(super) use not_built::{acceptor, dial};
#[cfg(all(feature = "doca", feature = "verbs"))]
pub(crate) use raw::Bridge;
use serde::{Deserialize, Serialize};
#[cfg(feature = "doca")]
pub use {raw::describe, stream::Connector, stream::listen, stream::try_server};

/// The sleeps of a wait that no event will end. Each is an eighth of the time since anything last happened.
#[cfg(feature = "doca")]
const POLLING_SLEEPS: crate::backoff::SleepRange = {
    use std::time::Duration;
    crate::backoff::SleepRange::new(Duration::from_micros(20), Duration::from_millis(50), 8)
};

/// Which device to use. Whatever is left out is chosen by capability.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DocaConfig {
    /// A PCI address such as `03:00.0`, or a verbs name such as `mlx5_0`.
    pub device: Option<String>,
    /// On the card: the host's PCI address of the function to serve.
    pub representor: Option<String>,
}

impl DocaConfig {
    /// The host's setting, from `OUTBOARD_DOCA_DEVICE`.
    pub fn from_env() -> Self {
        let device = std::env::var_os("OUTBOARD_DOCA_DEVICE").map(|name| name.to_string_lossy().into_owned());
        Self { device: device.filter(|name| !name.trim().is_empty()), representor: None }
    }
}

/// The DOCA of this machine.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DocaReport {
    /// The version of the DOCA libraries.
    pub version: String,
    /// The devices that DOCA lists.
    pub devices: Vec<DocaDevice>,
}

/// One device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DocaDevice {
    /// Its PCI address.
    pub address: String,
    /// Its verbs name.
    pub name: String,
    /// Whether it can be a Comch client and export memory.
    pub suits_host: bool,
    /// Whether it can be a Comch server, import memory and copy.
    pub suits_card: bool,
}

#[cfg(not(feature = "doca"))]
mod not_built {
    use std::io;
    use std::os::unix::net::UnixStream;
    use std::sync::Arc;

    use super::{DocaConfig, DocaReport};
    use crate::Mapping;
    use crate::link::{Acceptor, Dialing};

    fn refuse<T>() -> io::Result<T> {
        let text = "this build of outboard has no DOCA; install a package, or build with `--features doca`";
        Err(io::Error::new(io::ErrorKind::Unsupported, text))
    }

    pub fn dial(_: &DocaConfig, _: &[u8]) -> io::Result<(Vec<u8>, Box<dyn Dialing>)> {
        refuse()
    }

    pub fn acceptor(_: &DocaConfig, _: &Arc<Mapping>) -> io::Result<Box<dyn Acceptor>> {
        refuse()
    }

    /// Fails: it needs the `doca` feature.
    pub fn describe() -> io::Result<DocaReport> {
        refuse()
    }

    /// Fails: it needs the `doca` feature.
    pub fn try_server(_: &DocaConfig, _: &str) -> io::Result<()> {
        refuse()
    }

    /// Would make streams to Comch services.
    pub struct Connector;

    impl Connector {
        /// A connector that refuses.
        pub fn new(_: DocaConfig) -> Self {
            Self
        }

        /// Fails: it needs the `doca` feature.
        pub fn connect(&mut self, _: &str) -> io::Result<UnixStream> {
            refuse()
        }
    }

    /// Fails: it needs the `doca` feature.
    pub fn listen(_: &DocaConfig, _: &str, _: impl FnMut(UnixStream) + Send + 'static) -> io::Result<()> {
        refuse()
    }
}
