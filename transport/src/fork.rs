//! Tells a forked child from the process that created an object, without a system call.
//!
//! A child must leave its parent's objects alone, even when it drops them: it has neither their threads nor their
//! mappings, and it shares their sockets and files with the parent.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The number of forks between this process and its first ancestor that made a [`ForkDetector`].
static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

/// Remembers the process that made it. An object stores one to learn later whether it was inherited through `fork`.
///
/// It relies on `pthread_atfork`, so it does not notice a child that was made by `_Fork` or a raw `clone`.
#[derive(Clone, Copy, Debug)]
pub struct ForkDetector {
    depth: u32,
}

impl ForkDetector {
    /// Makes a detector that belongs to the calling process.
    pub fn for_this_process() -> Self {
        extern "C" fn in_child() {
            FORK_DEPTH.fetch_add(1, Relaxed);
        }
        static HANDLER: Once = Once::new();
        // SAFETY: the handler only adds to an atomic, which the child of a threaded process may do.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self { depth: FORK_DEPTH.load(Relaxed) }
    }

    /// Whether the calling process is a forked descendant of the process that made this detector.
    #[inline]
    pub fn is_forked_child(self) -> bool {
        self.depth != FORK_DEPTH.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::{Pid, WaitOptions, waitpid};

    use super::*;

    #[test]
    #[cfg_attr(miri, ignore = "Miri cannot fork")]
    fn only_a_detector_that_came_through_a_fork_reports_a_child() {
        let inherited = ForkDetector::for_this_process();
        // SAFETY: the child only reads atomics before it exits.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "fork failed");
        let Some(child) = Pid::from_raw(pid) else {
            let is_right = inherited.is_forked_child() && !ForkDetector::for_this_process().is_forked_child();
            // SAFETY: this ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(i32::from(!is_right)) }
        };
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        assert!(!inherited.is_forked_child());
    }
}
