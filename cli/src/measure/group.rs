//! The job's ranks as a team in one progress mode.

use anyhow::{Result, anyhow};
use outboard::{Bootstrap, Call, Collective, Context, ContextBuilder, Op, Team, TeamOptions};
use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A team of all ranks, with the context that makes its buffers.
pub struct BenchGroup {
    pub team: Team,
    pub context: Context,
    /// The process id of the agent, if this rank has started one.
    pub own_agent: Option<Pid>,
}

/// Returns settings that give a new team the tuning table and rack labels of the team `model`, so that both run the
/// same schedules.
pub fn with_tuning_of(builder: ContextBuilder, model: Option<&BenchGroup>) -> (ContextBuilder, TeamOptions) {
    match model.and_then(|model| Some((model.context.agent()?, model.team.layout().spec()))) {
        Some((agent, spec)) => (builder.group(&agent.group), TeamOptions::default().tuning(&spec.tuning)),
        None => (builder, TeamOptions::default()),
    }
}

impl BenchGroup {
    /// Forms the team at the launcher's rendezvous.
    pub fn join(builder: ContextBuilder, like: Option<&Self>) -> Result<Self> {
        let (builder, options) = with_tuning_of(builder, like);
        let context = builder.build()?;
        Ok(Self { team: context.team_from_env_with(&options)?, context, own_agent: None })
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

    /// The greatest sum of `value` over the ranks of one node.
    pub fn busiest_node(&self, value: u64) -> Result<u64> {
        let mut by_node = vec![0; self.team.agents()];
        by_node[self.team.layout().node_index_of(self.rank()) as usize] = value;
        self.team.allreduce(&mut by_node, Op::Sum)?;
        Ok(by_node.into_iter().max().unwrap_or(0))
    }

    /// Every rank's value.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, mine: &T) -> Result<Vec<T>> {
        let mut mine = serde_json::to_vec(mine)?;
        let [longest] = self.max([mine.len() as i64])?;
        mine.resize(longest as usize, b' ');
        let mut all = vec![0; mine.len() * self.team.size()];
        self.team.run(Call::new(Collective::Allgather), &mine, &mut all)?;
        Ok(all.chunks(mine.len()).map(serde_json::from_slice).collect::<Result<_, _>>()?)
    }

    /// Broadcasts rank 0's bytes.
    pub fn share(&self, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let [length] = self.max([if self.rank() == 0 { bytes.len() as i64 } else { 0 }])?;
        bytes.resize(length as usize, 0);
        self.team.bcast(&mut bytes, 0)?;
        Ok(bytes)
    }

    /// Returns an error on every rank if `mine` is an error on any. The message is that of the lowest such rank.
    pub fn agree<T>(&self, mine: Result<T>) -> Result<T> {
        let reasons = self.gather(&mine.as_ref().err().map(|error| format!("{error:#}")))?;
        match reasons.iter().enumerate().find_map(|(rank, reason)| Some((rank, reason.as_ref()?))) {
            Some((0, reason)) => Err(anyhow!("{reason}")),
            Some((rank, reason)) => Err(anyhow!("rank {rank}: {reason}")),
            None => mine,
        }
    }

    /// Forms another team of the same ranks.
    pub fn form(&self, context: Context, options: &TeamOptions) -> Result<Self> {
        Ok(Self { team: context.team(&mut &*self, options)?, context, own_agent: None })
    }
}

impl Bootstrap for &BenchGroup {
    fn rank(&self) -> usize {
        self.team.rank()
    }

    fn size(&self) -> usize {
        self.team.size()
    }

    fn allgather(
        &mut self,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        Ok(self.team.run(Call::new(Collective::Allgather), mine, all)?)
    }
}
