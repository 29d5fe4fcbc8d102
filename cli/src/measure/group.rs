//! The job's ranks as a team in one progress mode.

use anyhow::Result;
use outboard::{Context, ContextBuilder, Op, Team, TeamOptions};

/// A team of all ranks, with the context that makes its buffers.
pub struct Group {
    pub team: Team,
    pub context: Context,
}

/// Gives a team the tuning table and the rack labels of the agents of `model`, so that both run the same schedules.
pub fn choosing_like(builder: ContextBuilder, model: Option<&Group>) -> (ContextBuilder, TeamOptions) {
    match model.and_then(|model| Some((model.context.agent()?, model.team.layout().spec()))) {
        Some((agent, spec)) => (builder.group(&agent.group), TeamOptions::default().tuning(&spec.tuning)),
        None => (builder, TeamOptions::default()),
    }
}

impl Group {
    /// Forms the team at the launcher's rendezvous.
    pub fn join(builder: ContextBuilder, like: Option<&Self>) -> Result<Self> {
        let (builder, options) = choosing_like(builder, like);
        let context = builder.build()?;
        Ok(Self { team: context.team_from_env_with(&options)?, context })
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
