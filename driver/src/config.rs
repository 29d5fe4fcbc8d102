//! What a driver is made from.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use outboard_engine::{Limits, RESERVED_SLOTS};
use outboard_proto::{MESSAGE_BYTES, REQUEST_SLOTS, format_bytes};
use outboard_transport::fabric::{FabricConfig, FabricKind};
use outboard_transport::link::{LinkConfig, MemoryQuota};
use thiserror::Error;

use crate::Quota;

const MAX_CHUNK_BYTES: u64 = 16 << 20;

/// A driver's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The memory through which chunks flow. It bounds the number of teams.
    pub pool_bytes: u64,
    /// The largest chunk.
    pub chunk_bytes: u64,
    /// The fabrics, the preferred one first.
    pub fabrics: Vec<FabricConfig>,
    /// The host links, the preferred one first.
    pub links: Vec<LinkConfig>,
    /// Threads that share large copies and reductions with the progress thread.
    pub workers: usize,
    /// The core of the progress thread, and then of each worker. Threads beyond the list are not pinned.
    pub cores: Vec<usize>,
    /// How long a thread polls after its last work before it sleeps.
    pub spin: Duration,
    /// After this much silence a peer is unreachable. `None` for a driver inside a rank, whose peers are ranks
    /// and may be stopped or computing.
    pub silence: Option<Duration>,
    /// What clients may hold.
    pub quota: Quota,
    /// Whether it records operations and waits. Only an agent has anybody to show them to.
    pub telemetry: bool,
}

impl Default for Config {
    fn default() -> Self {
        let memory = MemoryQuota { bytes: 1 << 40, regions: 4096 };
        let listen = (Ipv4Addr::LOCALHOST, 0).into();
        Self {
            pool_bytes: 256 << 20,
            chunk_bytes: 128 << 10,
            fabrics: vec![FabricConfig { name: "tcp".into(), listen, kind: FabricKind::Tcp, key: None }],
            links: vec![LinkConfig::Shm],
            workers: 0,
            telemetry: false,
            cores: Vec::new(),
            spin: Duration::from_millis(1),
            silence: Some(Duration::from_secs(4)),
            quota: Quota {
                teams: 128,
                requests: REQUEST_SLOTS as u32,
                memory,
                clients: u32::MAX,
                user_percent: 100,
            },
        }
    }
}

/// Why a driver cannot start.
#[derive(Debug, Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum SetupError {
    #[error("a chunk of {} is not allowed; use a multiple of 4 KiB, up to 16 MiB", format_bytes(*.0))]
    Chunk(u64),
    #[error("a pool of {} cannot hold one team; it needs at least {}", format_bytes(*.has), format_bytes(*.needs))]
    Pool { has: u64, needs: u64 },
    #[error("cannot open fabric {name}: {cause}")]
    Fabric { name: String, cause: io::Error },
    #[error("cannot offer host link {name}: {cause}")]
    Link { name: &'static str, cause: io::Error },
    #[error("core {0} is not one that this process may run on; see `taskset -p` for those that are")]
    Core(usize),
    #[error("cannot start the progress loop: {0}")]
    System(#[from] io::Error),
}

impl Config {
    /// Checks all that can be checked without opening anything, and divides the pool.
    pub fn limits(&self) -> Result<Limits, SetupError> {
        let chunk = self.chunk_bytes;
        if !(1..=MAX_CHUNK_BYTES).contains(&chunk) || !chunk.is_multiple_of(MESSAGE_BYTES as u64) {
            return Err(SetupError::Chunk(chunk));
        }
        let too_small = SetupError::Pool { has: self.pool_bytes, needs: chunk * u64::from(RESERVED_SLOTS) };
        Limits::within(self.pool_bytes, chunk as u32).ok_or(too_small)
    }
}
