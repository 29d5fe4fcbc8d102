//! Waiting for the first of several requests.

use std::time::Duration;

use outboard::{Error, Fault, Op, Request, wait_any};

use crate::harness::run_in_every_mode;

#[test]
fn the_request_that_ends_is_found_behind_those_that_are_stalled() {
    run_in_every_mode(2, 2, |rank| {
        let (_, team) = rank.join();
        // The third team is in a context of its own, so the requests use two links.
        let teams = [team.dup().unwrap(), team.dup().unwrap(), rank.join().1];
        let post = |index: usize| teams[index].iallreduce(vec![index as u32; 5000], Op::Sum).unwrap();
        assert_eq!(wait_any(&mut Vec::<Request<()>>::new(), Duration::MAX), None);
        if rank.rank == 0 {
            let mut requests: Vec<_> = (0..3).map(post).collect();
            assert_eq!(wait_any(&mut requests, Duration::from_millis(60)), None);
            for index in [2, 1] {
                team.barrier().unwrap();
                assert_eq!(wait_any(&mut requests, Duration::MAX), Some(index));
                assert_eq!(requests.remove(index).wait().unwrap(), [2 * index as u32; 5000]);
            }
            team.barrier().unwrap();
            assert_eq!(wait_any(&mut requests, Duration::MAX), Some(0));
            assert_eq!(requests[0].test(), Err(Error::Fault(Fault::Aborted { rank: 1 })));
        } else {
            for index in [2, 1] {
                team.barrier().unwrap();
                post(index).wait().unwrap();
            }
            team.barrier().unwrap();
            teams[0].abort();
        }
        team.close().unwrap();
    });
}
