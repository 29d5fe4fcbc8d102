//! Keeps ranks and local agents on separate cores for the step, as a DPU would.

use std::io;

use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::BenchGroup;
use crate::{local, system};

/// How the cores of one machine are divided.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CoreSplit {
    pub ranks: Vec<usize>,
    pub agents: Vec<usize>,
}

impl CoreSplit {
    /// Gives the local agents a core each, but at most half. `None` if the agents are not this job's own
    /// or there is only one core.
    pub fn find() -> Option<Self> {
        let agents = local::agent_pids();
        // A launcher may have bound this rank, but not the agents.
        let mut ranks = outboard_transport::cores::of(Some(*agents.first()?)).ok()?;
        let agents = ranks.split_off(ranks.len() - agents.len().min(ranks.len() / 2));
        (!agents.is_empty()).then_some(Self { ranks, agents })
    }

    /// Pins this rank's threads and those of an agent that it has started, and for rank 0 the local agents' too.
    pub fn pin(&self, group: &BenchGroup) -> io::Result<Pinned> {
        let mut pinned = Pinned(Vec::new());
        pinned.add(getpid(), &self.ranks)?;
        if let Some(agent) = group.own_agent {
            pinned.add(agent, &self.agents)?;
        }
        if group.rank() == 0 {
            for agent in local::agent_pids() {
                pinned.add(agent, &self.agents)?;
            }
        }
        Ok(pinned)
    }
}

/// Threads, with the cores that they get back when this is dropped.
pub struct Pinned(Vec<(Pid, CpuSet)>);

impl Pinned {
    fn add(&mut self, process: Pid, cores: &[usize]) -> io::Result<()> {
        let mut set = CpuSet::new();
        cores.iter().for_each(|&core| set.set(core));
        for thread in system::threads(process)? {
            match sched_getaffinity(Some(thread))
                .and_then(|old| sched_setaffinity(Some(thread), &set).map(|()| old))
            {
                Ok(old) => self.0.push((thread, old)),
                // The thread has just ended.
                Err(rustix::io::Errno::SRCH) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        for (thread, old) in &self.0 {
            let _ = sched_setaffinity(Some(*thread), old);
        }
    }
}
