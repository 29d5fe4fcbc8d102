//! The ring, the table and both ways of sleeping, under every ordering that loom can find.

use std::array;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex};
use loom::thread;
use outboard_proto::{Completion, CompletionStatus, Descriptor, Head, INLINE_BYTES};
use zerocopy::FromZeros;

use super::ring::{FIRST_POSITION, Ring};
use super::wake::{Armed, Sleepers};
use crate::link::table::Table;
use crate::link::word::Entry;

struct Link {
    ring: Vec<Entry<AtomicU64>>,
    table: Vec<Entry<AtomicU64>>,
    tail: AtomicU64,
    armed: Armed<AtomicU64>,
    sleepers: Sleepers<AtomicU64>,
    futex: (Mutex<()>, Condvar),
}

/// Runs `test` on a link of two slots.
fn model(test: fn(&std::sync::Arc<Link>)) {
    let entry = |_| Entry { word: AtomicU64::new(0), payload: array::from_fn(|_| AtomicU64::new(0)) };
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let link = Link {
            ring: (0..2).map(entry).collect(),
            table: (0..2).map(entry).collect(),
            tail: AtomicU64::new(FIRST_POSITION),
            armed: Armed(AtomicU64::new(0)),
            sleepers: Sleepers(AtomicU64::new(0)),
            futex: (Mutex::new(()), Condvar::new()),
        };
        Ring(&link.ring).clear();
        test(&link.into());
    });
}

fn spawn<T: 'static>(link: &std::sync::Arc<Link>, run: fn(&Link) -> T) -> thread::JoinHandle<T> {
    let link = link.clone();
    thread::spawn(move || run(&link))
}

impl Link {
    fn post(&self, slot: u16, generation: u32) {
        let head = Head { slot, generation, ..Head::default() };
        Ring(&self.ring).push(&self.tail, &Descriptor::new(head, &[generation as u8; 3]));
    }

    /// Echoes the next descriptor, which must be whole, and returns its generation.
    fn serve(&self, head: &mut u64) -> Option<u32> {
        let mut got = Descriptor::new_zeroed();
        Ring(&self.ring).pop(head, &mut got).unwrap().then(|| {
            let Head { slot, generation, .. } = got.head;
            assert_eq!(got.body(), [generation as u8; 3]);
            self.complete(slot, generation);
            generation
        })
    }

    fn complete(&self, slot: u16, generation: u32) {
        let body = &[generation as u8; 3];
        Table(&self.table).write(&Completion { slot, generation, status: CompletionStatus::Done, body });
    }

    fn has_ended(&self, slot: u16, generation: u32) -> bool {
        let mut body = [0; INLINE_BYTES];
        let read = Table(&self.table).read(slot, generation, &mut body);
        read.inspect(|read| assert_eq!(*read, (CompletionStatus::Done, &[generation as u8; 3][..]))).is_some()
    }

    /// A lost wake shows as a deadlock.
    fn sleep_until_ended(&self, slot: u16, generation: u32) {
        loop {
            let value = self.sleepers.announce();
            if self.has_ended(slot, generation) {
                return;
            }
            let guard = self.futex.0.lock().unwrap();
            if self.sleepers.0.load(Relaxed) == value {
                drop(self.futex.1.wait(guard));
            }
        }
    }

    fn wake(&self) {
        if self.sleepers.take() {
            drop(self.futex.0.lock());
            self.futex.1.notify_all();
        }
    }
}

#[test]
fn descriptors_from_two_threads_arrive_whole_and_once() {
    model(|link| {
        let other = spawn(link, |link| link.post(1, 2));
        let agent = spawn(link, |link| {
            let mut head = FIRST_POSITION;
            (link.serve(&mut head), head)
        });
        link.post(0, 1);
        other.join().unwrap();
        let (first, mut head) = agent.join().unwrap();
        let mut all: Vec<u32> =
            first.into_iter().chain(std::iter::from_fn(|| link.serve(&mut head))).collect();
        all.sort_unstable();
        assert_eq!(all, [1, 2]);
    });
}

#[test]
fn an_entry_is_reused_only_after_it_was_read() {
    model(|link| {
        link.post(0, 1);
        let agent = spawn(link, |link| assert_eq!(link.serve(&mut FIRST_POSITION.clone()), Some(1)));
        let other = spawn(link, |link| link.post(1, 2));
        if link.has_ended(0, 1) {
            link.post(0, 3);
        }
        agent.join().unwrap();
        other.join().unwrap();
    });
}

#[test]
fn the_agent_sees_a_post_or_is_rung_exactly_once() {
    model(|link| {
        let posts = [
            spawn(link, |link| (link.post(0, 1), link.armed.take()).1),
            spawn(link, |link| (link.post(1, 2), link.armed.take()).1),
        ];
        link.armed.set();
        let sleeps = Ring(&link.ring).is_empty(FIRST_POSITION);
        let rings = posts.into_iter().map(|post| usize::from(post.join().unwrap())).sum::<usize>();
        assert!(rings == 1 || (rings == 0 && !sleeps), "{rings} rings");
    });
}

#[test]
fn a_completion_wakes_every_thread_that_waits_for_it() {
    model(|link| {
        let sleepers = [(); 2].map(|()| spawn(link, |link| link.sleep_until_ended(0, 1)));
        link.complete(0, 1);
        link.wake();
        sleepers.into_iter().for_each(|sleeper| sleeper.join().unwrap());
    });
}

#[test]
fn a_thread_woken_for_another_slot_is_woken_again_for_its_own() {
    model(|link| {
        let sleeper = spawn(link, |link| link.sleep_until_ended(1, 2));
        for (slot, generation) in [(0, 1), (1, 2)] {
            link.complete(slot, generation);
            link.wake();
        }
        sleeper.join().unwrap();
    });
}
