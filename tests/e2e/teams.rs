//! How teams form, and that they do not hold each other up.

use std::process::Command;
use std::thread;

use outboard::{Collective, Context, Error, Launch, Op, TeamOptions};

use crate::harness::{Agent, Job, Memory, Operation, agents, eventually, run_in_every_mode};
use crate::offload::floats;

/// Room for two teams, and not a slot more.
const TWO_TEAMS: [&str; 4] = ["--set", "chunk=16K", "--set", "pool=256K"];

#[test]
fn two_teams_posted_in_opposite_orders_complete_in_the_smallest_pool() {
    Job::start(&agents(3, &TWO_TEAMS), 4, &[], |rank| {
        let (context, first) = rank.join();
        let second = first.dup().unwrap();
        let full = first.dup().unwrap_err();
        assert!(full.to_string().contains("larger pool"), "{full}");
        let teams = if rank.rank % 2 == 0 { [&first, &second] } else { [&second, &first] };
        for collective in [Collective::Allreduce, Collective::Bcast, Collective::Alltoall] {
            let running = teams.map(|team| {
                let seed = std::ptr::eq(team, &first).into();
                let mut operation =
                    Operation::new(&context, team, floats(collective, 1 << 20), Memory::Plain, seed);
                (operation.post(team), operation)
            });
            for (request, mut operation) in running {
                request.wait().unwrap();
                operation.verify();
            }
        }
    })
    .finish();
}

#[test]
fn a_stalled_team_does_not_hold_up_another() {
    for flags in [&TWO_TEAMS[..], &[]] {
        Job::start(&agents(3, flags), 3, &[], |rank| {
            let (context, stalled) = rank.join();
            let other = stalled.dup().unwrap();
            let post = |index: u64| {
                let collective = [Collective::Bcast, Collective::Allreduce][index as usize / 20];
                let signature = floats(collective, [8, 4096, 1 << 20][index as usize % 3]);
                let mut operation = Operation::new(&context, &stalled, signature, Memory::Plain, index);
                (operation.post(&stalled), operation)
            };
            let mut running: Vec<_> = (0..40).filter(|_| rank.rank != 1).map(post).collect();
            for bytes in [8, 4 << 20] {
                Operation::new(&context, &other, floats(Collective::Allreduce, bytes), Memory::Plain, 1)
                    .check(&other);
            }
            running.extend((0..40).filter(|_| rank.rank == 1).map(post));
            for (request, mut operation) in running {
                request.wait().unwrap();
                operation.verify();
            }
        })
        .finish();
    }
}

#[test]
fn threads_share_a_context() {
    run_in_every_mode(3, 2, |rank| {
        let (context, world) = rank.join();
        let teams: Vec<_> = (0..4).map(|_| world.dup().unwrap()).collect();
        thread::scope(|scope| {
            for (seed, team) in (0..).zip(teams) {
                let context = &context;
                scope.spawn(move || {
                    for turn in 0..30 {
                        let signature = floats(Collective::Allreduce, [8, 5000, 200_000][turn % 3]);
                        Operation::new(context, &team, signature, Memory::ALL[turn / 10], seed).check(&team);
                    }
                    team.close().unwrap();
                });
            }
        });
        world.close().unwrap();
    });
}

#[test]
fn a_team_splits_by_color_in_the_order_of_keys() {
    run_in_every_mode(5, 2, |rank| {
        let (_, world) = rank.join();
        let color = (rank.rank != 4).then_some(rank.rank as u32 / 3);
        let members = world.split(color, -(rank.rank as i64)).unwrap().map(|team| {
            let mut members = vec![0; team.size()];
            team.run(outboard::Call::new(Collective::Allgather), &[rank.rank as u8], &mut members).unwrap();
            assert_eq!(members[team.rank()], rank.rank as u8);
            team.close().unwrap();
            members
        });
        assert_eq!(members, color.map(|color| [vec![2, 1, 0], vec![3]][color as usize].clone()));
        world.close().unwrap();
    });
}

#[test]
fn a_split_that_only_some_teams_fit_fails_alike_on_every_rank() {
    let agents = agents(1, &TWO_TEAMS);
    let job = Job::start(&agents, 7, &[], |rank| {
        let (_, world) = rank.join();
        rank.report(world.split((rank.rank != 6).then_some(rank.rank as u32 / 2), 0).unwrap_err());
        // The pair that had found room gives it back.
        eventually("there is room again", || world.dup().is_ok());
    });
    let errors = job.read_line();
    assert!(
        errors[0].contains("larger pool") && errors.iter().all(|error| *error == errors[0]),
        "{errors:?}"
    );
    job.finish();
}

#[test]
fn several_jobs_share_the_agents_and_leave_nothing_there() {
    let agents = agents(2, &[]);
    let jobs = [2, 3, 4].map(|ranks| {
        Job::start(&agents, ranks, &[], |rank| {
            let (context, team) = rank.join();
            for seed in 0..20 {
                Operation::new(
                    &context,
                    &team,
                    floats(Collective::Allreduce, 100_000),
                    Memory::Library,
                    seed,
                )
                .check(&team);
            }
        })
    });
    jobs.into_iter().for_each(Job::finish);
    agents.iter().for_each(Agent::empties);
}

#[test]
fn each_launcher_s_variables_form_a_team() {
    let agents = agents(1, &[]);
    // A socket that is bound and does not listen keeps the port from other tests, and lets rank 0 listen on it.
    let holder = tokio::net::TcpSocket::new_v4().unwrap();
    holder.set_reuseaddr(true).and_then(|()| holder.bind(([127, 0, 0, 1], 0).into())).unwrap();
    let port = holder.local_addr().unwrap().port();
    for (launcher, rank_name, size_name) in [
        ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("MPICH", "PMI_RANK", "PMI_SIZE"),
        ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("torchrun", "RANK", "WORLD_SIZE"),
    ] {
        let body = |rank: &crate::harness::Rank| {
            let (_, team) = rank.join();
            let mut ranks = [team.rank() as u32];
            team.allreduce(&mut ranks, Op::Sum).unwrap();
            rank.report(format!("{} {}", Launch::detect().unwrap().unwrap().launcher, ranks[0]));
        };
        let job = Job::start_with(3, body, |rank| {
            // As under `outboard run -- LAUNCHER`, which has started one copy.
            let mut command = Command::new("env");
            command.args(["OUTBOARD_RANK=0", "OUTBOARD_SIZE=1"]).arg(std::env::current_exe().unwrap());
            command
                .env("OUTBOARD_AGENT", &agents[0].address)
                .env(rank_name, rank.to_string())
                .env(size_name, "3");
            if launcher == "torchrun" {
                command.env("OUTBOARD_RENDEZVOUS", "").env("MASTER_ADDR", "127.0.0.1");
                command.env("MASTER_PORT", (port - 1).to_string());
            }
            command
        });
        assert_eq!(job.read_line(), vec![format!("{launcher} 3"); 3]);
        job.finish();
    }
}

#[test]
fn each_team_picks_its_fabric_by_name() {
    let agents = agents(2, &["--fabric", "four=tcp,Six=tcp@[::1]:0"]);
    Job::start(&agents, 2, &[], |rank| {
        let context = Context::new().unwrap();
        let on = |fabric| context.team_from_env_with(&TeamOptions::default().fabric(fabric));
        for (team, name) in [(context.team_from_env().unwrap(), "four"), (on("SIX").unwrap(), "six")] {
            assert_eq!(team.fabric(), name);
            team.close().unwrap();
        }
        for (fabric, words) in
            [("eight", "it offers: four, six"), (["four", "six"][rank.rank], "on every rank")]
        {
            assert!(matches!(on(fabric), Err(Error::Formation(cause)) if cause.contains(words)));
        }
    })
    .finish();
}
