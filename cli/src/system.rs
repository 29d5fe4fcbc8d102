//! The few calls into the system that have no safe wrapper.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};

/// Has the kernel kill the child when the calling thread ends, however that happens.
pub fn die_with_parent(command: &mut Command) {
    let parent = getpid();
    let arrange = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the signal was requested.
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arrange) };
}

/// The threads of a process.
pub fn threads(process: Pid) -> io::Result<Vec<Pid>> {
    let entries = fs::read_dir(format!("/proc/{}/task", process.as_raw_pid()))?;
    Ok(entries.filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?)).collect())
}

/// The CPU time of one of this process's threads, unless it has ended.
///
/// The process's own clock would not do: it lags by up to a tick for threads running on other cores.
pub fn thread_cpu_ns(thread: Pid) -> Option<i64> {
    // What `pthread_getcpuclockid` gives: the kernel's per-thread scheduler clock.
    let clock = !thread.as_raw_pid() << 3 | 6;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only to `time`.
    let found = unsafe { libc::clock_gettime(clock, &raw mut time) } == 0;
    found.then_some(time.tv_sec * 1_000_000_000 + time.tv_nsec)
}

/// The load average of the last minute, divided by the number of cores.
pub fn load_per_core() -> f64 {
    let mut load = 0.0;
    // SAFETY: the first call writes at most one number, and the second only reads a setting.
    let cores = unsafe {
        libc::getloadavg(&raw mut load, 1);
        libc::sysconf(libc::_SC_NPROCESSORS_ONLN)
    };
    load / cores.max(1) as f64
}

/// The size of this machine's memory.
pub fn memory_bytes() -> u64 {
    // SAFETY: it only reads a setting.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    (pages as u64).saturating_mul(rustix::param::page_size() as u64)
}

/// Replaces the C library's `hypotf`, which the charts need for dashed lines. The C library's version needs glibc 2.35,
/// which EL9 lacks.
// SAFETY: it has that function's signature and meaning, and no square of an `f32` overflows an `f64`.
#[unsafe(no_mangle)]
extern "C" fn hypotf(x: f32, y: f32) -> f32 {
    (f64::from(x).powi(2) + f64::from(y).powi(2)).sqrt() as f32
}
