//! What a launcher tells its ranks: here their positions, and in `job` the job that they belong to.

mod job;

use std::cmp::Reverse;

use outboard_proto::MAX_RANKS;
use strum::VariantArray;

pub(crate) use self::job::{JobIdentity, job_name};
use crate::settings::{text, variable};
use crate::{Error, Result};

/// The variable in which `outboard run` lists the launchers that it was itself started under.
const OUTER_LAUNCHERS: &str = "OUTBOARD_OUTER_LAUNCHERS";

/// The launchers, each before those inside which it is usually run. Only `outboard run` is as often outside the others
/// as inside them, so it records which it is in [`OUTER_LAUNCHERS`].
#[derive(Clone, Copy, PartialEq, Eq, VariantArray)]
enum Launcher {
    OutboardRun,
    Torchrun,
    OpenMpi,
    /// MPICH's `mpiexec`, which is called Hydra, or another launcher that sets the variables of PMI.
    Mpich,
    /// Hydra with `-pmi-port`. It tells the size only to an MPI library, in a dialogue that a process can have once.
    MpichWithPort,
    Srun,
}

/// A launcher's name, and the names of its variables.
struct Names {
    launcher: &'static str,
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
}

impl Launcher {
    fn names(self) -> Names {
        let [launcher, rank, size, local_rank] = match self {
            Self::OutboardRun => ["outboard run", "OUTBOARD_RANK", "OUTBOARD_SIZE", "OUTBOARD_LOCAL_RANK"],
            Self::Torchrun => ["torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"],
            Self::OpenMpi => {
                ["Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"]
            }
            Self::Mpich => ["MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
            Self::MpichWithPort => ["MPICH", "PMI_ID", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"],
            Self::Srun => ["srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
        };
        Names { launcher, rank, size, local_rank }
    }

    /// The launchers whose variables this process has.
    fn present() -> impl Iterator<Item = Self> {
        Self::VARIANTS.iter().copied().filter(|launcher| {
            let Names { rank, size, local_rank, .. } = launcher.names();
            let is_overridden = match launcher {
                // `srun --mpi=pmi2` repeats its own numbers in PMI's variables, and `-pmi-port` leaves them as they were.
                Self::Mpich => {
                    text("PMI_ID").is_some()
                        || text(local_rank).is_none() && text(size) == text(Self::Srun.names().size)
                }
                _ => false,
            };
            text(rank).is_some() && text(size).is_some() && !is_overridden
        })
    }

    /// Whether a script has set this launcher's variables, as scripts often set `RANK` and `WORLD_SIZE`.
    fn is_set_by_hand(self) -> bool {
        match self {
            Self::OutboardRun => text(OUTER_LAUNCHERS).is_none(),
            Self::Torchrun => text("TORCHELASTIC_RUN_ID").is_none(),
            _ => false,
        }
    }

    /// Text that changes when this launcher is run again, further inside.
    fn fingerprint(self) -> String {
        let Names { rank, size, .. } = self.names();
        let run = match self {
            Self::Torchrun => text("TORCHELASTIC_RUN_ID"),
            Self::OpenMpi => text("PMIX_NAMESPACE"),
            Self::Srun => text("SLURM_STEP_ID"),
            _ => None,
        };
        let [number, size, run] = [text(rank), text(size), run].map(Option::unwrap_or_default);
        format!("[{rank}={number}/{size}/{run}]")
    }

    /// The number of ranks, if the launcher gives it and it is a number.
    fn size(self) -> Option<usize> {
        text(self.names().size).filter(|_| self != Self::MpichWithPort)?.parse().ok()
    }

    /// The launchers that may have numbered this process, without those outside an `outboard run`.
    fn candidates() -> impl Iterator<Item = Self> {
        let outer = text(OUTER_LAUNCHERS).unwrap_or_default();
        Self::present().filter(move |launcher| !outer.contains(&launcher.fingerprint()))
    }

    /// The innermost of the launchers that have really run.
    fn innermost() -> Option<Self> {
        let real = Self::candidates().filter(|launcher| !launcher.is_set_by_hand());
        real.min_by_key(|&launcher| launcher == Self::OutboardRun)
    }

    /// The launcher whose numbers count. Nothing tells where variables were set by hand, so they count unless the
    /// innermost launcher has started more ranks than they describe.
    fn chosen() -> Option<Self> {
        let innermost = Self::innermost();
        let launchers =
            Self::candidates().filter(|&launcher| launcher.is_set_by_hand() || Some(launcher) == innermost);
        // A size that is unknown or malformed wins, so that it is reported.
        launchers.min_by_key(|launcher| launcher.size().map(Reverse))
    }

    fn local_rank(self) -> Result<usize> {
        let Names { rank, local_rank, .. } = self.names();
        number(local_rank)?.map_or_else(|| Ok(number(rank)?.unwrap_or(0)), Ok)
    }

    fn launch(self) -> Result<Launch> {
        let names = self.names();
        let rank = number(names.rank)?.unwrap_or(0);
        let invalid = |remedy| Err(Error::Setting { name: names.rank, value: rank.to_string(), remedy });
        if self == Self::MpichWithPort {
            return invalid(
                "with -pmi-port, mpiexec does not say how many ranks it has started; leave that option out"
                    .into(),
            );
        }
        let size = number(names.size)?.unwrap_or(0);
        if rank >= size || size > MAX_RANKS as usize {
            return invalid(format!(
                "it must be below {}, which is {size} and may be at most {MAX_RANKS}",
                names.size
            ));
        }
        Ok(Launch { launcher: names.launcher, rank, size, local_rank: self.local_rank()? })
    }
}

fn number(name: &'static str) -> Result<Option<usize>> {
    variable(name, "it must be a whole number")
}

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
    /// Reads the launcher's environment variables. If launchers are nested, it reports the innermost.
    pub fn detect() -> Result<Option<Self>> {
        Launcher::chosen().map(Launcher::launch).transpose()
    }

    /// The name and value of the variable that tells ranks to ignore the launchers of this process. This is for
    /// `outboard run`.
    #[doc(hidden)]
    pub fn outer_launchers() -> (&'static str, String) {
        let outer = Launcher::present().filter(|&launcher| launcher != Launcher::OutboardRun);
        let list: String = outer.map(Launcher::fingerprint).collect();
        (OUTER_LAUNCHERS, if list.is_empty() { "none".into() } else { list })
    }
}

/// This rank's number on its machine, or 0 without a launcher. It is known even where the job's size is not.
pub(crate) fn local_rank() -> Result<usize> {
    Launcher::chosen().map_or(Ok(0), Launcher::local_rank)
}

/// For a process without a launcher: fails if its variables show that it is nevertheless one of several. As a team of
/// one it would get wrong results, and no error.
pub(crate) fn check_alone() -> Result<()> {
    let is_above = |name, alone| number(name).ok().flatten().is_some_and(|value| value > alone);
    let size = ["OUTBOARD_SIZE", "WORLD_SIZE", "PMI_SIZE"].into_iter().find(|name| is_above(name, 1));
    let ranks = ["OUTBOARD_RANK", "RANK", "LOCAL_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK"];
    let rank = ranks.into_iter().find(|name| is_above(name, 0));
    let Some(name) = size.or(rank).or(text("MASTER_PORT").and(text("MASTER_ADDR")).map(|_| "MASTER_ADDR"))
    else {
        return Ok(());
    };
    let remedy = "that is a sign of a job with several ranks, but no launcher has given this process both its rank \
                  and the job's size; set RANK and WORLD_SIZE in each process, to 0 and 1 if it is to run alone";
    Err(Error::Setting { name, value: text(name).unwrap_or_default(), remedy: remedy.into() })
}
