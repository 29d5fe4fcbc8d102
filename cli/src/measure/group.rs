//! The job's ranks as a team in one progress mode.

use anyhow::{Context as _, Result};
use outboard::{Context, Op, Progress, Team};

/// A team of all ranks, with the context that makes its buffers.
pub struct Group {
    pub team: Team,
    pub context: Context,
}

impl Group {
    /// Forms the team. Without a link or a fabric, the environment and then the agents choose.
    pub fn join(progress: Progress, link: Option<&str>, fabric: Option<&str>) -> Result<Self> {
        let builder = Context::builder().progress(progress);
        let builder = link.into_iter().fold(builder, |builder, link| builder.link(link));
        let builder = fabric.into_iter().fold(builder, |builder, fabric| builder.fabric(fabric));
        let join =
            || builder.build().and_then(|context| Ok(Self { team: context.team_from_env()?, context }));
        join().with_context(|| format!("{progress} progress"))
    }

    pub fn rank(&self) -> u32 {
        self.team.rank() as u32
    }

    pub fn ranks(&self) -> u32 {
        self.team.size() as u32
    }

    /// The greatest of each value over the ranks.
    pub fn max<const N: usize>(&self, mut values: [i64; N]) -> Result<[i64; N]> {
        self.team.allreduce(&mut values, Op::Max)?;
        Ok(values)
    }
}
