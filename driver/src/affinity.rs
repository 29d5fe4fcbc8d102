//! Pins the driver's threads to cores.

use rustix::thread::CpuSet;

/// Whether the calling thread's affinity mask includes `core`.
pub(crate) fn may_run_on(core: usize) -> bool {
    core < CpuSet::MAX_CPU
        && rustix::thread::sched_getaffinity(None).is_ok_and(|allowed| allowed.is_set(core))
}

/// Pins the calling thread to `core`, if one is given.
pub(crate) fn pin(core: Option<usize>) {
    let Some(core) = core else { return };
    let mut set = CpuSet::new();
    set.set(core);
    if let Err(error) = rustix::thread::sched_setaffinity(None, &set) {
        tracing::warn!(core, %error, "cannot pin the thread");
    }
}
