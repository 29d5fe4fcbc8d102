//! A checkpoint between quiesce and resume.

use std::thread::sleep;
use std::time::Duration;

use outboard::{Call, Op};

use super::checked_sum;
use crate::harness::{Job, agents, run_in_every_mode};

const COUNT: usize = 300_000;

#[test]
fn a_quiesce_drains_what_all_have_posted_and_holds_the_rest() {
    run_in_every_mode(4, 3, |rank| {
        let (context, team) = rank.join();
        let post = || {
            let mut buffer = context.buffer::<u32>(COUNT).unwrap();
            buffer.fill(rank.rank as u32);
            team.iallreduce(buffer, Op::Sum).unwrap()
        };
        let mut first = post();
        let second = (rank.rank != 2).then(post);
        let state = team.quiesce().unwrap();
        assert_eq!((state.drained, state.most_posted, state.most_completed), (1, 2, 1));
        assert!(first.test().unwrap());

        let mut second = second.unwrap_or_else(post);
        assert!(!second.wait_timeout(Duration::from_millis(200)).unwrap());
        team.resume().unwrap();
        for request in [first, second] {
            assert!(request.wait().unwrap().iter().all(|&sum| sum == 6));
        }

        assert_eq!(team.quiesce().unwrap().drained, 2);
        team.close().unwrap();
    });
}

#[test]
fn a_late_rank_s_delay_is_reported_as_the_time_to_agree() {
    const DELAY: Duration = Duration::from_millis(300);
    let agents = agents(2, &[]);
    let job = Job::start(&agents, 2, &[], |rank| {
        let (_, team) = rank.join();
        rank.pause();
        let state = team.quiesce().unwrap();
        assert!(rank.rank == 1 || state.agree_time >= DELAY, "{state:?}");
        team.resume().unwrap();
        checked_sum(&team, Call::allreduce(Op::Sum), 3, 1).unwrap();
        team.close().unwrap();
    });
    job.arrive();
    job.ranks[0].write_line("go");
    crate::harness::eventually("rank 0 has called", || agents[0].figures().requests_posted == 1);
    sleep(DELAY);
    job.ranks[1].write_line("go");
    job.finish();
}
