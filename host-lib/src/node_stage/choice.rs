//! Decides whether a rank wants a collective on the ranks' route. Both routes give the same bits, so the choice may
//! depend on how the program has behaved so far.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use outboard_proto::Collective;

use crate::CoreUse;

/// Who does the part of a collective that stays inside a node. The result's bits are the same with each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Combine {
    /// The agent does it, and a rank's work does not grow with the data.
    #[default]
    Agent,
    /// The ranks do it, inside `post`, `test` and `wait`.
    Host,
    /// The ranks do it in calls that they wait for at once, and the agent in calls that they overlap with other work.
    Auto,
}

/// With `Auto`, a call is left to the agent if the buffers of all the node's ranks together are shorter than this. The
/// agent is then done before the ranks have met.
const AUTO_MIN_NODE_BYTES: u64 = 512 << 10;
/// With `Auto`, a node with fewer ranks leaves a collective between nodes to an agent that shares their memory. There is
/// no PCIe to spare then, and too few cores to make up for the node stage's extra copies.
const AUTO_MIN_RANKS_OVER_SHM: u32 = 4;
/// With `Auto`, a node with this many ranks copies for itself even while it overlaps, rather than have a card move the
/// same bytes over PCIe once for each rank.
const AUTO_ALWAYS_COPY_RANKS: u32 = 8;
/// A rank that is away from a request for no longer than this has had no time for other work.
const AT_ONCE: Duration = Duration::from_micros(100);

/// The kind of a call, for which a program usually keeps its habit: the collective, and the power of two of its size.
#[derive(Clone, Copy)]
pub(super) struct CallKind {
    collective: Collective,
    size_bit: u64,
}

impl CallKind {
    pub fn new(collective: Collective, longest_bytes: u64) -> Self {
        Self { collective, size_bit: 1 << longest_bytes.max(1).ilog2() }
    }
}

pub(super) struct Chooser {
    combine: Combine,
    local_count: u32,
    has_other_nodes: bool,
    is_over_shm: bool,
    /// By collective, a bit for each size at which this rank last waited at once.
    waits_at_once: [AtomicU64; 32],
}

impl Chooser {
    pub fn new(combine: Combine, local_count: u32, has_other_nodes: bool, is_over_shm: bool) -> Self {
        Self { combine, local_count, has_other_nodes, is_over_shm, waits_at_once: Default::default() }
    }

    /// Whether the ranks should do their part of a call. `is_blocking` says that the caller will wait for it at once.
    pub fn wants_ranks(&self, kind: CallKind, is_blocking: bool) -> bool {
        if self.combine != Combine::Auto {
            return self.combine == Combine::Host;
        }
        let is_small_node =
            self.is_over_shm && self.has_other_nodes && self.local_count < AUTO_MIN_RANKS_OVER_SHM;
        let only_copies = !kind.collective.reduces();
        kind.size_bit.saturating_mul(self.local_count.into()) >= AUTO_MIN_NODE_BYTES
            && !is_small_node
            && (is_blocking
                || self.waits_at_once[kind.collective as usize].load(Relaxed) & kind.size_bit != 0
                || (only_copies && !self.is_over_shm && self.local_count >= AUTO_ALWAYS_COPY_RANKS))
    }

    pub fn learn(&self, kind: CallKind, waits_at_once: bool) {
        let sizes = &self.waits_at_once[kind.collective as usize];
        match waits_at_once {
            true => sizes.fetch_or(kind.size_bit, Relaxed),
            false => sizes.fetch_and(!kind.size_bit, Relaxed),
        };
    }
}

/// Finds out whether a request is waited for at once, from the first looks that the program takes at it.
///
/// It is if the thread that posted it calls `wait` at once, or calls `test` twice in a row. One test followed by other
/// work is how programs drive an MPI library, and a wait by another thread leaves the posting thread free.
pub(super) struct Observer {
    thread: ThreadId,
    /// When the program last left the library.
    left: Instant,
    at_once: Duration,
    has_tested: bool,
}

impl Observer {
    pub fn after_post(core_use: CoreUse) -> Self {
        // Ranks that share a core work in turn, and an agent on a spare core has the time of all their turns.
        let turns = if core_use.an_agent_lacks_a_core { 1 } else { core_use.ranks_per_core };
        Self {
            thread: std::thread::current().id(),
            left: Instant::now(),
            at_once: AT_ONCE / turns,
            has_tested: false,
        }
    }

    /// Notes the start of a test or a wait. Returns whether the request is waited for at once, if that is now known.
    pub fn on_look(&mut self, is_wait: bool) -> Option<bool> {
        let is_prompt = self.left.elapsed() <= self.at_once && std::thread::current().id() == self.thread;
        (!is_prompt || is_wait || std::mem::replace(&mut self.has_tested, true)).then_some(is_prompt)
    }

    /// Notes the end of a call to the library that has not decided it.
    pub fn on_return(&mut self) {
        self.left = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use Collective::*;

    use super::*;

    #[test]
    fn auto_follows_the_last_call_of_the_same_collective_and_size() {
        let (chooser, large) =
            (Chooser::new(Combine::Auto, 2, false, true), CallKind::new(Allreduce, 1 << 20));
        let wants = |collective, bytes| chooser.wants_ranks(CallKind::new(collective, bytes), false);
        assert!(!wants(Allreduce, 1 << 20) && chooser.wants_ranks(large, true));
        chooser.learn(large, true);
        assert!(wants(Allreduce, 1 << 20) && wants(Allreduce, 3 << 19));
        assert!(!wants(Allreduce, 2 << 20) && !wants(Reduce, 1 << 20));
        chooser.learn(large, false);
        assert!(!wants(Allreduce, 1 << 20) && !chooser.wants_ranks(CallKind::new(Allreduce, 1024), true));
    }

    #[test]
    fn a_crowded_node_with_a_card_copies_for_itself_but_folds_only_while_it_waits() {
        let chooser = Chooser::new(Combine::Auto, 32, true, false);
        let wants = |collective| chooser.wants_ranks(CallKind::new(collective, 1 << 20), false);
        assert!(wants(Bcast) && !wants(Allreduce));
    }

    #[test]
    fn ranks_that_take_turns_beside_a_spare_core_need_less_work_to_overlap() {
        let core_use = CoreUse { an_agent_lacks_a_core: false, ranks_per_core: 4 };
        let mut observer = Observer { left: Instant::now() - AT_ONCE / 2, ..Observer::after_post(core_use) };
        assert_eq!(observer.on_look(true), Some(false));
        assert_eq!(
            Observer::after_post(CoreUse { an_agent_lacks_a_core: true, ..core_use }).at_once,
            AT_ONCE
        );
    }

    #[test]
    fn a_late_look_or_another_threads_is_not_a_wait_at_once() {
        let mut late =
            Observer { left: Instant::now() - 2 * AT_ONCE, ..Observer::after_post(CoreUse::default()) };
        assert_eq!(late.on_look(true), Some(false));
        let prompt = || Observer {
            left: Instant::now() + Duration::from_secs(60),
            ..Observer::after_post(CoreUse::default())
        };
        let (mut tested, mut moved) = (prompt(), prompt());
        assert_eq!([tested.on_look(false), tested.on_look(false)], [None, Some(true)]);
        assert_eq!(std::thread::spawn(move || moved.on_look(true)).join().unwrap(), Some(false));
    }
}
