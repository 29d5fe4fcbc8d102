//! Sends a communicator's later calls to MPI once an agent has not come back from a handover.
//!
//! Every call after the handover's cut fails on every rank, but the ranks may have posted different numbers of calls by the
//! time that they find out. Each then tells all the others how many it has posted. The calls up to the highest of those
//! numbers fail on all ranks, and the rest go to MPI. A rank needs the others' numbers only when it makes another call,
//! which therefore waits for them even if it is non-blocking.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::abi::{Comm, MPI, PMPI_Abort, PMPI_Comm_free};
use crate::{lock, print_message};

const WARNING_DELAY: Duration = Duration::from_secs(10);
/// A rank whose team has failed for another reason first never answers, so the wait has a limit.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Carries the ranks' numbers, for all communicators.
pub struct Fallbacks {
    /// The layer's own duplicate of `MPI_COMM_WORLD`.
    world: Comm,
    /// By the id of a team: how many other ranks have sent their number, and the highest of those.
    heard: Mutex<BTreeMap<i64, (usize, i64)>>,
}

/// Counts one rank's calls on a team.
#[derive(Default)]
pub struct CallCount {
    made: i64,
    /// How many calls had been made when this rank found that the handover had failed.
    announced: Option<i64>,
}

impl CallCount {
    /// Counts a call. After a failed handover it returns the call's number, and the number that this rank has announced.
    #[inline]
    pub fn count(&mut self) -> Option<(i64, i64)> {
        self.made += 1;
        self.announced.map(|announced| (self.made - 1, announced))
    }
}

impl Fallbacks {
    /// This is a blocking collective call on `MPI_COMM_WORLD`.
    pub fn new() -> Self {
        Self { world: MPI.world.dup(), heard: Mutex::default() }
    }

    /// Tells the other `members` of `team` how many calls this rank has made, unless it has done so.
    pub fn announce(&self, team: i64, members: &[c_int], calls: &mut CallCount) {
        if calls.announced.is_none() {
            let message = Box::leak(Box::new([team, *calls.announced.insert(calls.made)]));
            let own = MPI.world.rank() as c_int;
            members.iter().filter(|&&rank| rank != own).for_each(|&rank| self.world.post_pair(rank, message));
        }
    }

    /// Frees the communicator, after taking the messages that no call has needed.
    pub fn close(&self) {
        self.receive();
        PMPI_Comm_free(&mut { self.world });
    }

    /// Takes the numbers that have arrived.
    fn receive(&self) {
        let mut heard = lock(&self.heard);
        while let Some([team, calls]) = self.world.take_pair() {
            let (ranks, most) = heard.entry(team).or_default();
            (*ranks, *most) = (*ranks + 1, calls.max(*most));
        }
    }

    /// Waits for the numbers of the other ranks of `team`, which has `size` ranks, and returns the highest.
    #[cold]
    pub fn most_calls_of_others(&self, team: i64, size: usize) -> i64 {
        let (started, mut has_warned) = (Instant::now(), false);
        loop {
            self.receive();
            let (ranks, most) = lock(&self.heard).get(&team).copied().unwrap_or_default();
            if ranks + 1 >= size {
                return most;
            }
            let is_overdue = started.elapsed() > TIMEOUT;
            if is_overdue || (started.elapsed() > WARNING_DELAY && !std::mem::replace(&mut has_warned, true))
            {
                print_message(format!(
                    "rank {} of MPI_COMM_WORLD has waited {} s for {} other ranks to reach the collective from which they \
                     go on without their agents, and {}",
                    MPI.world.rank(),
                    started.elapsed().as_secs(),
                    size - 1 - ranks,
                    if is_overdue { "ends the job" } else { "goes on waiting" },
                ));
            }
            if is_overdue {
                PMPI_Abort(MPI.world, 1);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
