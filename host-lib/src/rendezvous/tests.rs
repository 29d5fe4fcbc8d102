//! The rendezvous with a thread for each rank, on real sockets.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;

use super::*;

const LONG: Duration = Duration::from_secs(300);
/// Enough ranks for a tree with a second level.
const DEEP: usize = tree::MAX_CHILDREN + 6;

fn unique_address() -> String {
    format!("@outboard-test-{:016x}", getrandom::u64().unwrap())
}

fn participant(job: &str, rank: usize, size: usize, timeout: Duration) -> Participant {
    Participant { rank, size, job: JobIdentity::named(job, size), nonce: getrandom::u64().unwrap(), timeout }
}

/// Runs `body` on a thread for each of `ranks`.
fn each<T: Send>(ranks: impl IntoIterator<Item = usize>, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let body = &body;
    thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|rank| scope.spawn(move || body(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Allgathers `bytes` from each rank, and checks the result.
fn allgather(rendezvous: &mut Rendezvous, bytes: usize, salt: u8) -> Result<(), String> {
    let part = |rank: usize| vec![rank as u8 ^ salt; bytes];
    let mut all = vec![0; bytes * rendezvous.size];
    rendezvous.allgather(&part(rendezvous.rank), &mut all).map_err(|error| error.to_string())?;
    assert!(all == (0..rendezvous.size).map(part).collect::<Vec<_>>().concat());
    Ok(())
}

#[test]
fn every_rank_has_one_place_in_the_tree_and_few_children() {
    for size in [1, 2, 65, 66, 1100, 4096, 4162] {
        for rank in 0..size {
            let (parent, subtree) = tree::locate(rank, size);
            assert_eq!((subtree.start, parent.is_none()), (rank, rank == 0));
            let children: Vec<_> = tree::children(&subtree).collect();
            assert!(children.len() <= tree::MAX_CHILDREN);
            assert!(children.iter().cloned().flatten().eq(rank + 1..subtree.end));
            assert!(children.into_iter().all(|child| tree::locate(child.start, size) == (Some(rank), child)));
        }
    }
}

#[test]
fn ranks_meet_again_and_again_at_each_kind_of_address() {
    // A socket that is bound and does not listen keeps the port from other tests, and lets rank 0 listen on it.
    let holder = tokio::net::TcpSocket::new_v4().unwrap();
    holder.set_reuseaddr(true).and_then(|()| holder.bind(([127, 0, 0, 1], 0).into())).unwrap();
    let folder = std::env::temp_dir().join(&unique_address()[1..]);
    std::fs::create_dir(&folder).unwrap();
    let path = folder.join("socket").display().to_string();
    for address in [unique_address(), path, holder.local_addr().unwrap().to_string()] {
        each(0..DEEP, |rank| {
            drop(participant("", rank, DEEP, LONG).meet(&address).unwrap());
            let mut rendezvous = participant("", rank, DEEP, LONG).meet(&address).unwrap();
            for bytes in [0, 3, 8 << 10] {
                allgather(&mut rendezvous, bytes, 0).unwrap();
            }
        });
    }
    std::fs::remove_dir(folder).expect("no socket file is left");
}

#[test]
fn jobs_that_share_an_address_take_turns() {
    let address = unique_address();
    each(0..12, |index| {
        let job = index % 4;
        let mut rendezvous = participant(&job.to_string(), index / 4, 3, LONG).meet(&address).unwrap();
        allgather(&mut rendezvous, 4, job as u8 * 16).unwrap();
    });
}

#[test]
fn a_second_process_with_a_rank_fails_the_rendezvous() {
    for ranks in [[0, 0], [1, 1]] {
        let address = unique_address();
        let processes = ranks.into_iter().chain((ranks[0] != 0).then_some(0));
        for error in each(processes, |rank| participant("", rank, 3, LONG).meet(&address).unwrap_err()) {
            assert!(error.starts_with(&format!("two processes are rank {}", ranks[0])), "{error}");
        }
    }
}

#[test]
fn every_rank_names_a_rank_that_leaves_before_an_allgather() {
    for leaver in [0, 3, 4] {
        let address = unique_address();
        let everybody_has_met = std::sync::Barrier::new(DEEP);
        each(0..DEEP, |rank| {
            let mut rendezvous = participant("", rank, DEEP, LONG).meet(&address).unwrap();
            everybody_has_met.wait();
            if rank != leaver {
                assert_eq!(allgather(&mut rendezvous, 8, 0), Err(format!("rank {leaver} left")));
            }
        });
    }
}

#[test]
fn silent_and_garbling_callers_hold_nobody_up() {
    let address = unique_address();
    let root = participant("", 0, 2, LONG);
    let (listener, wait) = Client::new(&root, &Address::resolve(&address).unwrap(), 0).listen().unwrap();
    let call = || Address::resolve(&address).unwrap().connect(Instant::now() + LONG).unwrap();
    let mut strangers: Vec<_> = (0..100).map(|_| call()).collect();
    strangers[0].stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| participant("", 1, 2, LONG).meet(&address).unwrap());
        assert_eq!(accept_ranks(&root, listener, wait).unwrap().len(), 1);
    });
}

#[test]
fn another_program_at_the_address_is_sent_nothing_and_the_error_gives_the_remedy() {
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = other.local_addr().unwrap().to_string();
    for error in
        each(0..2, |rank| participant("", rank, 2, Duration::from_secs(1)).meet(&address).unwrap_err())
    {
        assert!(error.contains("set OUTBOARD_RENDEZVOUS on every rank"), "{error}");
    }
    assert_eq!(other.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
}
