//! Nobody can take all of an agent, each refusal names its key, and what a dead client held comes back.

use std::process::Command;

use outboard::{Context, Error, Fault, Misuse, Op};
use rustix::process::Signal;

use crate::harness::{Agent, Job, OUTBOARD, agents, eventually};
use crate::hostile::Bare;

#[track_caller]
fn says(error: impl ToString, words: &str) {
    assert!(error.to_string().contains(words), "{}", error.to_string());
}

#[test]
fn a_client_s_quotas_are_refused_by_name_and_come_back() {
    let quotas = ["quota.teams=2", "quota.memory=1M", "quota.regions=3", "quota.requests=4"];
    let agents = agents(1, &quotas.map(|quota| ["--set", quota]).concat());
    Job::start(&agents, 2, &[], |rank| {
        let (context, team) = rank.join();
        says(context.buffer::<u8>(2 << 20).unwrap_err(), "raise quota.memory");
        let mut buffers: Vec<_> = (0..2).map(|_| context.buffer::<u8>(512 << 10).unwrap()).collect();
        says(context.buffer::<u8>(100).unwrap_err(), "allows 1 MiB");
        buffers.clear();
        team.iallreduce(context.buffer::<u8>(1 << 20).unwrap(), Op::Sum).unwrap().wait().unwrap();

        let second = team.dup().unwrap();
        says(team.dup().unwrap_err(), "quota of 2 teams");
        second.close().unwrap();
        let second = team.dup().unwrap();

        if rank.rank == 0 {
            let requests: Vec<_> = (0..5).map(|_| second.iallreduce(vec![1], Op::Sum).unwrap()).collect();
            let misuse = Misuse::RequestQuota { limit: 4 };
            for request in requests {
                let failed = request.wait().unwrap_err();
                assert_eq!(*failed.error(), Error::Fault(Fault::Misuse { rank: 0, misuse: misuse.clone() }));
                says(failed, "quota.requests");
            }
        }
        team.barrier().unwrap();
    })
    .finish();
    agents[0].empties();
}

#[test]
fn one_owner_cannot_take_all_the_teams_or_clients() {
    // Room for four teams. Over TCP each job is an owner.
    let flags = ["--listen", "127.0.0.1:0", "--set", "pool=4M", "--set", "quota.clients=4"];
    let agent = Agent::start("a0", &flags);
    let attach = |job| Bare::attach(&agent, job);
    for _ in 0..2 {
        let greedy = [0; 3].map(|_| attach("greedy").unwrap());
        says(attach("greedy").err().unwrap(), "job \"greedy\" has 3 of the 4 clients");
        says(greedy[0].found(&agent, 1 << 18).unwrap_err(), "places 262144 ranks");
        // Their other ranks never join.
        greedy.iter().for_each(|client| _ = client.found(&agent, 2).unwrap());
        says(greedy[0].found(&agent, 1).unwrap_err(), "3 of the 4 teams");

        let modest = attach("modest").unwrap();
        modest.found(&agent, 1).unwrap();
        says(modest.found(&agent, 1).unwrap_err(), "larger pool");
        says(attach("late").err().unwrap(), "quota.clients");
        drop((greedy, modest));
        agent.empties();
    }
}

#[test]
fn one_user_cannot_take_all_the_agent_s_files() {
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 160 && exec \"$0\" \"$@\"", OUTBOARD]);
    let agent = Agent::start_with(limited, "a0", &[]);
    let context = || Context::builder().agent(&agent.address).build();
    let contexts: Vec<_> = (0..12).map(|_| context().unwrap()).collect();
    says(context().unwrap_err(), &format!("user {} has 12 of the 16", rustix::process::geteuid().as_raw()));
    assert!(agent.files_and_mappings().0 < 100);
    drop(contexts);
    agent.empties();
    context().unwrap();
}

#[test]
fn all_that_a_killed_job_held_is_released() {
    let agents = agents(2, &[]);
    let mut first = None;
    for _ in 0..3 {
        let job = Job::start(&agents, 3, &[], |rank| {
            let (context, team) = rank.join();
            team.iallreduce(context.buffer::<f32>(1 << 18).unwrap(), Op::Sum).unwrap().wait().unwrap();
            let teams = [0; 4].map(|_| team.dup().unwrap());
            // The last rank is late, so the others' requests hold slots and mappings.
            let post =
                |team: &outboard::Team| team.ibcast(context.buffer::<f32>(1 << 20).unwrap(), 0).unwrap();
            let _requests: Vec<_> = teams.iter().filter(|_| rank.rank != 1).map(post).collect();
            rank.pause();
        });
        job.arrive();
        eventually("the requests hold slots", || agents[1].figures().slots_in_use > 0);
        job.ranks.iter().for_each(|rank| rank.signal(Signal::KILL));
        agents.iter().for_each(Agent::empties);
        // The connection between the agents stays, and the last call's may still be closing.
        let held = || agents.iter().map(|agent| agent.files_and_mappings()).collect::<Vec<_>>();
        let most = first.get_or_insert_with(held);
        eventually("files and mappings are closed", || {
            held().iter().zip(&*most).all(|(now, first)| now.0 <= first.0 && now.1 == 0)
        });
    }
}

/// Every request is open at once, because rank 0 posts last.
fn many_requests_share_few_mappings(ranks: usize) {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, ranks, &[], |rank| {
        let (_context, team) = rank.join();
        let post =
            || (0..140).map(|value| team.iallreduce(vec![value; 256], Op::Sum).unwrap()).collect::<Vec<_>>();
        let early = (rank.rank != 0).then(post);
        rank.pause();
        for (value, request) in (0..).zip(early.unwrap_or_else(post)) {
            assert_eq!(request.wait().unwrap(), [value * rank.size as u32; 256]);
        }
        rank.pause();
    });
    job.arrive();
    job.proceed();
    job.arrive();
    // Over `shm`, each client has its rings and a window. Over the other links it has no mapping.
    let mappings = agents[0].files_and_mappings().1;
    assert!(mappings <= 3 * ranks, "{mappings}");
    job.proceed();
    job.finish();
}

#[test]
fn a_client_s_buffers_share_one_mapping_in_the_agent() {
    many_requests_share_few_mappings(3);
}

#[test]
#[ignore = "slow"]
fn slow_128_ranks_with_140_requests_each_do_not_use_up_the_agent_s_mappings() {
    many_requests_share_few_mappings(128);
}
