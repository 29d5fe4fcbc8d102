//! Starts the threads that outboard runs inside other people's programs, and reads the kernel's counts of what
//! threads have done.

use std::ffi::{c_int, c_void};
use std::thread::Builder;

/// The stack that a thread has for its own use.
const STACK_BYTES: usize = 2 << 20;

/// A builder for a thread with this name.
///
/// The C library takes a thread's thread-local variables out of its stack. A program may have megabytes of them, as
/// Fortran programs with OpenMP often do, so the stack is made larger by that much.
pub fn builder(name: impl Into<String>) -> Builder {
    Builder::new().name(name.into()).stack_size(STACK_BYTES + thread_local_bytes())
}

/// Runs `spawn` with every signal blocked, so that the thread that it starts never runs a handler of the program's.
#[allow(unsafe_code)]
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: signal sets are plain integers, and both outlive the calls.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        result
    }
}

#[allow(unsafe_code)]
fn usage_of(who: c_int) -> libc::rusage {
    // SAFETY: the structure is plain integers, and the kernel writes only to it.
    unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(who, &mut usage);
        usage
    }
}

/// How many times the calling thread has blocked. Being preempted does not count.
pub fn voluntary_switches() -> u64 {
    usage_of(libc::RUSAGE_THREAD).ru_nvcsw as u64
}

/// How many page faults all threads of the process have had that needed no I/O.
pub fn minor_page_faults() -> u64 {
    usage_of(libc::RUSAGE_SELF).ru_minflt as u64
}

/// The size of the thread-local variables of the program and of all its libraries.
#[allow(unsafe_code)]
fn thread_local_bytes() -> usize {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, total: *mut c_void) -> c_int {
        // SAFETY: the loader describes one object with that many headers, and `total` is the variable below.
        unsafe {
            let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            for header in headers.iter().filter(|header| header.p_type == libc::PT_TLS) {
                *total.cast::<usize>() += (header.p_memsz + header.p_align) as usize;
            }
        }
        0
    }
    let mut total = 0usize;
    // SAFETY: `add` expects this argument.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut total).cast()) };
    total
}
