//! Tells a forked child from its parent, without a system call.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made something. A child must leave its parent's things alone: it lacks their threads and
/// mappings, and shares their sockets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Maker(u32);

impl Maker {
    pub fn this_process() -> Self {
        extern "C" fn count() {
            FORKS.fetch_add(1, Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only adds to an atomic, which a child of a threaded process may do.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_parent(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}
