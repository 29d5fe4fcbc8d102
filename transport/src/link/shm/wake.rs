//! How each side says that it sleeps, so that the other makes a system call only then.
//!
//! In both directions the sleeper sets a flag and then looks for work, and the waker publishes work and
//! then looks at the flag. A full fence between the two steps on each side means that at least one of them
//! sees the other's write.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::link::word::Word;

/// Whether the agent waits for its doorbell.
#[repr(transparent)]
pub(super) struct Armed<W = AtomicU64>(pub W);

impl<W: Word> Armed<W> {
    /// The agent calls this before it checks the ring for the last time and sleeps.
    pub fn set(&self) {
        self.0.store(1, Relaxed);
        W::fence(SeqCst);
    }

    /// The agent is polling again.
    pub fn clear(&self) {
        self.0.store(0, Relaxed);
    }

    /// The host calls this after each post. It returns true for the one post that must ring the doorbell.
    #[inline]
    pub fn take(&self) -> bool {
        W::fence(SeqCst);
        self.0.load(Relaxed) != 0 && self.0.swap(0, Relaxed) != 0
    }
}

/// The futex on which the host's threads sleep. It is odd while one may be asleep, and each wake adds one.
#[repr(transparent)]
pub(super) struct Sleepers<W = AtomicU64>(pub W);

impl<W: Word> Sleepers<W> {
    /// A host thread calls this before it checks for its completion for the last time. It may then sleep for as
    /// long as the futex has the value returned.
    pub fn announce(&self) -> u64 {
        let value = self.0.fetch_or(1, Relaxed) | 1;
        W::fence(SeqCst);
        value
    }

    /// The agent calls this after it has written completions. It returns whether to wake all sleepers.
    #[inline]
    pub fn take(&self) -> bool {
        W::fence(SeqCst);
        let asleep = self.0.load(Relaxed) & 1 != 0;
        if asleep {
            self.0.fetch_add(1, Relaxed);
        }
        asleep
    }
}
