//! Distinguishes host memory from GPU memory. The host would crash on GPU memory, and no host link can access it.
//!
//! A GPU's addresses are reserved in the process, but the kernel cannot read them. Asking the kernel takes a system
//! call, so each readable 2 MiB unit is cached; GPU drivers reserve addresses in units of that size. The cache serves
//! only this error message: with a stale entry, a bad pointer fails as it would without the check.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use outboard_transport::Span;

use crate::{Error, Result};

const UNIT_BYTES: usize = 2 << 20;
const CACHE_BITS: u32 = 10;

/// The last address of each unit that was readable, indexed by a hash of that address.
static READABLE_UNITS: [AtomicUsize; 1 << CACHE_BITS] = [const { AtomicUsize::new(0) }; 1 << CACHE_BITS];

/// Fails if `span` is not host memory. It checks the last byte, because the first byte of the buffer of a `v`
/// collective, such as alltoallv, may belong to no block.
#[inline]
pub(crate) fn require_host_memory(span: Span) -> Result<()> {
    let Some(last) = span.len().checked_sub(1).map(|offset| span.start().wrapping_add(offset)) else {
        return Ok(());
    };
    let unit = last.addr() | (UNIT_BYTES - 1);
    let cached = &READABLE_UNITS
        [(unit / UNIT_BYTES).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - CACHE_BITS)];
    if cached.load(Relaxed) != unit {
        if is_unreadable(last) {
            return Err(Error::NotHostMemory { address: span.start().addr(), bytes: span.len() });
        }
        cached.store(unit, Relaxed);
    }
    Ok(())
}

/// Whether the kernel cannot read `address`. It returns false if a sandbox forbids the system call.
#[cold]
fn is_unreadable(address: *mut u8) -> bool {
    let mut byte = 0u8;
    let [to, from] = [&raw mut byte, address].map(|start| libc::iovec { iov_base: start.cast(), iov_len: 1 });
    // SAFETY: the kernel writes only to `byte`, and checks `address` itself.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
    read < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}
