//! What a launcher tells its ranks.

use outboard_proto::MAX_RANKS;

use crate::settings::{text, variable};
use crate::{Error, Result};

/// Each launcher's name, and its variables for the rank, the size and the local rank. Launchers that usually run inside
/// another come first.
const LAUNCHERS: [[&str; 4]; 5] = [
    ["outboard run", "OUTBOARD_RANK", "OUTBOARD_SIZE", "OUTBOARD_LOCAL_RANK"],
    ["torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
    ["MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
];

/// This process's position in a job that a launcher started.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// `outboard run`, `torchrun`, `Open MPI`, `MPICH` or `srun`.
    pub launcher: &'static str,
    /// This rank's number in the job.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// This rank's number on its machine.
    pub local_rank: usize,
}

impl Launch {
    /// Reads the launcher's environment variables. If launchers are nested, it reports the one that started the most
    /// ranks.
    pub fn detect() -> Result<Option<Self>> {
        let mut found: Option<Self> = None;
        for [launcher, rank_name, size_name, local_name] in LAUNCHERS {
            if text(rank_name).is_none() || text(size_name).is_none() {
                continue;
            }
            let number = |name| variable::<usize>(name, "it must be a whole number");
            let (rank, size) = (number(rank_name)?.unwrap_or(0), number(size_name)?.unwrap_or(0));
            if rank >= size || size > MAX_RANKS as usize {
                let remedy =
                    format!("it must be below {size_name}, which is {size} and may be at most {MAX_RANKS}");
                return Err(Error::Setting { name: rank_name, value: rank.to_string(), remedy });
            }
            if found.as_ref().is_none_or(|found| size > found.size) {
                found = Some(Self { launcher, rank, size, local_rank: number(local_name)?.unwrap_or(rank) });
            }
        }
        Ok(found)
    }
}

/// The job's name, for the agent's logs. It is the same on every rank.
pub(crate) fn job() -> String {
    ["OUTBOARD_JOB", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE"]
        .into_iter()
        .find_map(text)
        .unwrap_or_default()
}
