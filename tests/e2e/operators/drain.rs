//! `outboard drain`, and SIGTERM.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use outboard::{Context, Op};
use rustix::process::Signal;

use super::{complaint, get, monitored, outboard, printed};
use crate::harness::{Agent, Job, agents, eventually};

/// A job that pauses, and then says whether an allreduce works.
fn paused(agents: &[Agent]) -> Job {
    let job = Job::start(agents, 2, &[], |rank| {
        let (_, team) = rank.join();
        rank.pause();
        let mut one = [1];
        rank.report(team.allreduce(&mut one, Op::Sum).and_then(|()| team.close()).is_ok() && one == [2]);
    });
    job.arrive();
    job
}

/// The error that the last rank of a new job gets when it forms its team. The job has one rank on each agent.
fn newcomer(agents: &[Agent]) -> String {
    let job = Job::start(agents, agents.len(), &[], |rank| {
        rank.report(
            Context::new().unwrap().team_from_env().map_or_else(|error| error.to_string(), |_| "in".into()),
        );
    });
    job.read_line().pop().unwrap()
}

fn exits_well(agent: &mut Agent) {
    eventually("the agent exits", || agent.status().is_some());
    assert!(agent.status().unwrap().success());
}

#[test]
fn drain_refuses_new_teams_and_waits_for_the_current_ones() {
    let (agents, addresses) = monitored(2, &[]);
    let (first, probe) = (&agents[..1], |path| get(&addresses[0], path).0);
    let job = paused(&agents);
    assert_eq!(probe("/readyz"), 200);
    assert!(complaint(&mut outboard(first, &["drain", "--timeout", "100ms"])).contains("still has 1 team"));
    assert_eq!((probe("/healthz"), probe("/readyz")), (200, 503));
    assert!(newcomer(first).contains("draining"));
    assert!(newcomer(&agents).contains("draining"));
    // The agent that took the new team in says why that team has failed.
    eventually("status gives the cause", || {
        printed(&mut outboard(&agents[1..], &["status"])).contains("is draining")
    });
    crate::doctor::Report::of(&first[0].address, &[], &[]).has("agent", "failed", "a0 is draining");

    let mut drain = outboard(first, &["drain"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(drain.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "agent a0 is draining; waiting for 1 team");
    job.proceed();
    assert_eq!(job.read_line(), ["true"; 2]);
    assert!(lines.next().unwrap().contains("is drained") && drain.wait().unwrap().success());

    printed(&mut outboard(first, &["drain", "--cancel"]));
    assert_eq!((probe("/readyz"), newcomer(first).as_str()), (200, "in"));
}

#[test]
fn sigterm_lets_the_current_teams_finish() {
    let mut agents = agents(2, &["--set", "drain_timeout=1h"]);
    let job = paused(&agents);
    agents[0].signal(Signal::TERM);
    eventually("it drains", || agents[0].figures().draining);
    assert!(newcomer(&agents[..1]).contains("draining"));
    job.proceed();
    assert_eq!(job.read_line(), ["true"; 2]);
    exits_well(&mut agents[0]);
}

#[test]
fn the_deadline_or_a_second_signal_ends_the_wait() {
    for second in [None, Some(Signal::TERM), Some(Signal::INT)] {
        let mut agents =
            agents(1, &["--set", if second.is_some() { "drain_timeout=1h" } else { "drain_timeout=0.1s" }]);
        let job = paused(&agents);
        agents[0].signal(Signal::TERM);
        if let Some(second) = second {
            eventually("it drains", || agents[0].figures().draining);
            agents[0].signal(second);
        }
        exits_well(&mut agents[0]);
        job.proceed();
        assert_eq!(job.read_line(), ["false"; 2]);
    }
}
