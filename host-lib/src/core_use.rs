//! Works out from the affinity masks of a job's ranks and agents whether they have to share cores.
//!
//! Masks say only where a process may run. They do not show other jobs, or the threads that a rank starts.
//! The agents of one machine may share a core, as long as no rank needs it.

use std::collections::HashMap;

/// Where one rank and its agent may run. The sets of cores are [masks](outboard_transport::cores::mask).
#[derive(Clone, Copy)]
pub(crate) struct Affinity<'a> {
    pub machine: u64,
    pub rank_cores: &'a [u64],
    /// It is empty if the agent is not known to use the machine's cores.
    pub agent_cores: &'a [u64],
}

/// How a job's ranks and agents share their machines' cores. This is for the MPI layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CoreUse {
    /// Whether some agent can run only by taking a core from a rank. Every rank has the same answer.
    pub an_agent_lacks_a_core: bool,
    /// How many ranks there are for each of the ranks' cores on this rank's machine, rounded up.
    pub ranks_per_core: u32,
}

impl Default for CoreUse {
    fn default() -> Self {
        Self { an_agent_lacks_a_core: false, ranks_per_core: 1 }
    }
}

/// The ranks of one machine.
#[derive(Default)]
struct Machine {
    ranks: u32,
    cores: Vec<u64>,
}

/// The words of the union of two masks.
fn union<'a>(a: &'a [u64], b: &'a [u64]) -> impl Iterator<Item = u64> + 'a {
    (0..a.len().max(b.len())).map(|index| a.get(index).unwrap_or(&0) | b.get(index).unwrap_or(&0))
}

impl Machine {
    /// How many cores the ranks and a process with the mask `other` have between them.
    fn cores_with(&self, other: &[u64]) -> u32 {
        union(&self.cores, other).map(u64::count_ones).sum()
    }

    /// How many cores the ranks keep busy, at one each.
    fn busy_cores(&self) -> u32 {
        self.ranks.min(self.cores_with(&[]))
    }
}

impl CoreUse {
    /// `affinities` has one entry for each rank of the job.
    pub(crate) fn of<'a>(
        mut affinities: impl Iterator<Item = Affinity<'a>> + Clone,
        own_machine: u64,
    ) -> Self {
        let mut machines = HashMap::<u64, Machine>::new();
        for affinity in affinities.clone() {
            let machine = machines.entry(affinity.machine).or_default();
            machine.ranks += 1;
            machine.cores = union(&machine.cores, affinity.rank_cores).collect();
        }
        Self {
            an_agent_lacks_a_core: affinities.any(|Affinity { machine, agent_cores, .. }| {
                let machine = &machines[&machine];
                !agent_cores.is_empty() && machine.cores_with(agent_cores) == machine.busy_cores()
            }),
            ranks_per_core: machines
                .get(&own_machine)
                .filter(|own| own.busy_cores() != 0)
                .map_or(1, |own| own.ranks.div_ceil(own.busy_cores())),
        }
    }
}

#[cfg(test)]
mod tests {
    use outboard_transport::cores::mask;

    use super::*;

    /// Each entry is a machine, the rank's cores and the agent's. The answer is that of a rank on machine 0.
    fn lacks_and_shares(affinities: &[(u64, &[usize], &[usize])]) -> (bool, u32) {
        let masks = affinities
            .iter()
            .map(|(machine, rank, agent)| (*machine, mask(rank.to_vec()), mask(agent.to_vec())));
        let masks: Vec<_> = masks.collect();
        let affinities = masks.iter().map(|(machine, rank_cores, agent_cores)| Affinity {
            machine: *machine,
            rank_cores,
            agent_cores,
        });
        let found = CoreUse::of(affinities, 0);
        (found.an_agent_lacks_a_core, found.ranks_per_core)
    }

    #[test]
    fn an_agent_has_a_core_if_no_rank_may_use_it_or_there_are_more_cores_than_ranks() {
        assert_eq!(lacks_and_shares(&[(0, &[0], &[0, 1]), (0, &[1], &[0, 1])]), (true, 1));
        assert_eq!(lacks_and_shares(&[(0, &[0, 1][..], &[1][..]); 3]), (true, 2));
        assert_eq!(lacks_and_shares(&[(0, &[0][..], &[70][..]); 2]), (false, 2));
        assert_eq!(lacks_and_shares(&[(0, &[0, 1, 130][..], &[1][..]); 2]), (false, 1));
    }

    #[test]
    fn one_full_machine_decides_for_the_job_and_a_card_needs_no_core() {
        assert_eq!(lacks_and_shares(&[(0, &[0], &[1]), (1, &[1], &[1]), (1, &[1], &[1])]), (true, 1));
        assert_eq!(lacks_and_shares(&[(0, &[0], &[]), (1, &[0], &[])]), (false, 1));
    }
}
