//! Processes that die in the middle of a collective. A queue pair says nothing of that, but a socket does.

use rustix::process::Signal;

use super::{agents, checks_sizes, reduces_until_it_fails};
use crate::harness::{Agent, Job};

#[test]
#[ignore = "needs the lab"]
fn a_killed_rank_and_a_killed_agent_are_named() {
    let agents = agents(2, &[]);
    let job = Job::start(&agents, 3, &[], reduces_until_it_fails);
    job.arrive();
    job.ranks[2].signal(Signal::KILL);
    for survivor in &job.ranks[..2] {
        let error = survivor.read_line();
        assert!(error.contains("rank 2 exited or was killed"), "{error}");
    }
    drop(job);
    agents.iter().for_each(Agent::empties);

    let job = Job::start(&agents, 2, &[], reduces_until_it_fails);
    job.arrive();
    agents[1].signal(Signal::KILL);
    let errors = job.read_line();
    assert!(errors[0].contains("agent a1, which serves rank 1, has died"), "{errors:?}");
    assert!(errors[1].contains("lost agent a1"), "{errors:?}");
    Job::start(&agents[..1], 2, &[("SIZES", "20K")], checks_sizes).finish();
}
