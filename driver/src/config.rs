//! A driver's settings, and the sizes of its pool and chunks that follow from them.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use outboard_engine::{Limits, RESERVED_SLOTS};
use outboard_proto::{AgentId, MESSAGE_BYTES, REQUEST_SLOTS, format_bytes};
use outboard_transport::direct::DirectConfig;
use outboard_transport::fabric::{FabricConfig, FabricKind};
use outboard_transport::link::{LinkConfig, MemoryQuota};
use thiserror::Error;

use crate::Quota;

const MAX_CHUNK_BYTES: u64 = 16 << 20;
/// The default size of the pool when an RDMA or DMA device moves the data. Such a device pins the whole pool.
const DEVICE_POOL_BYTES: u64 = 256 << 20;
/// The default size of a chunk when such a device moves the data. It is small, as a DPU's cache is.
const DEVICE_CHUNK_BYTES: u64 = 128 << 10;
/// The defaults are larger when the kernel moves all the data, over TCP and shared memory. Then only the pages in use
/// cost memory, and each chunk costs system calls.
const KERNEL_POOL_BYTES: u64 = 1 << 30;
const KERNEL_CHUNK_BYTES: u64 = 512 << 10;
/// A smaller pool gets a smaller chunk by default, so that it has this many slots and holds about fifty teams.
const FEWEST_CHUNKS: u64 = 512;

/// The fabrics that may be opened after the driver has started, when the sizes of its pool and chunks are fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaterFabrics {
    /// No fabric is opened later.
    None,
    /// TCP is expected, but a team may still ask for RDMA, which would pin the pool.
    LikelyTcp,
    /// RDMA is expected.
    LikelyRdma,
}

/// A driver's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The id that the driver takes over from a predecessor. With `None` it draws a new one.
    pub agent_id: Option<AgentId>,
    /// The size of the pool through which chunks flow, which bounds the number of teams. With `None` the driver picks
    /// a size that suits the links and fabrics.
    pub pool_bytes: Option<u64>,
    /// The largest chunk. With `None` the driver picks a size that suits the links, the fabrics and the pool.
    pub chunk_bytes: Option<u64>,
    /// The fabrics, the preferred one first.
    pub fabrics: Vec<FabricConfig>,
    /// The fabrics that [`Driver::add_fabric`](crate::Driver::add_fabric) may add to those.
    pub later_fabrics: LaterFabrics,
    /// The host links, the preferred one first.
    pub links: Vec<LinkConfig>,
    /// The direct path of the `verbs` fabrics. It needs threads, so a driver inside a rank has `None`.
    pub direct: Option<DirectConfig>,
    /// Threads that share large copies and reductions with the progress thread.
    pub workers: usize,
    /// The core of the progress thread, and then of each worker. Threads beyond the list are not pinned.
    pub cores: Vec<usize>,
    /// How long a thread polls after its last work before it sleeps.
    pub spin: Duration,
    /// After this much silence a peer is unreachable. `None` turns heartbeats off. That suits a driver inside a rank,
    /// since its peers are ranks too, and are silent while they compute or are stopped.
    pub silence: Option<Duration>,
    /// What clients may hold.
    pub quota: Quota,
    /// Whether the engine records operations and waiting times. Only an agent can export them.
    pub telemetry: bool,
    /// Whether the driver serves many jobs, and keeps their clients from delaying each other. It then pauses large
    /// collectives for small ones, stops polling idle clients and, once [spawned](crate::Driver::spawn), moves those
    /// whose memory is slow to other threads.
    pub isolates_clients: bool,
}

impl Default for Config {
    fn default() -> Self {
        let memory = MemoryQuota { bytes: 1 << 40, regions: 4096 };
        let listen = (Ipv4Addr::LOCALHOST, 0).into();
        Self {
            agent_id: None,
            pool_bytes: None,
            chunk_bytes: None,
            fabrics: vec![FabricConfig { name: "tcp".into(), listen, kind: FabricKind::Tcp, key: None }],
            later_fabrics: LaterFabrics::None,
            links: vec![LinkConfig::Shm],
            direct: None,
            workers: 0,
            telemetry: false,
            isolates_clients: false,
            cores: Vec::new(),
            spin: Duration::from_millis(1),
            silence: Some(outboard_transport::verbs::DEFAULT_SILENCE),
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
    #[error("cannot reserve a pool of {} ({cause}); set a smaller `pool`, which fits this machine's memory", format_bytes(*.bytes))]
    PoolMemory { bytes: u64, cause: io::Error },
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
    /// Checks all that can be checked without opening anything, and divides the pool into slots.
    pub fn limits(&self) -> Result<Limits, SetupError> {
        let by_kernel = self.fabrics.iter().all(|fabric| matches!(fabric.kind, FabricKind::Tcp))
            && self.links.iter().all(|link| matches!(link, LinkConfig::Shm | LinkConfig::ShmSharedOnly));
        let (pool, largest) = match (by_kernel, self.later_fabrics) {
            (true, LaterFabrics::None) => (KERNEL_POOL_BYTES, KERNEL_CHUNK_BYTES),
            (true, LaterFabrics::LikelyTcp) => (DEVICE_POOL_BYTES, KERNEL_CHUNK_BYTES),
            (true, LaterFabrics::LikelyRdma) | (false, _) => (DEVICE_POOL_BYTES, DEVICE_CHUNK_BYTES),
        };
        let pool = self.pool_bytes.unwrap_or(pool);
        let chunk = self
            .chunk_bytes
            .unwrap_or(1 << (pool / FEWEST_CHUNKS).clamp(DEVICE_CHUNK_BYTES, largest).ilog2());
        if !(1..=MAX_CHUNK_BYTES).contains(&chunk) || !chunk.is_multiple_of(MESSAGE_BYTES as u64) {
            return Err(SetupError::Chunk(chunk));
        }
        let too_small = SetupError::Pool { has: pool, needs: chunk * u64::from(RESERVED_SLOTS) };
        Limits::within(pool, chunk as u32).ok_or(too_small)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_sizes_suit_the_fabrics_that_may_be_opened_later() {
        for (later_fabrics, pool_bytes, chunk_bytes) in [
            (LaterFabrics::None, 1 << 30, 512 << 10),
            (LaterFabrics::LikelyTcp, 256 << 20, 512 << 10),
            (LaterFabrics::LikelyRdma, 256 << 20, 128 << 10),
        ] {
            let limits = Config { later_fabrics, ..Config::default() }.limits().unwrap();
            assert_eq!(Some(limits), Limits::within(pool_bytes, chunk_bytes));
        }
    }
}
