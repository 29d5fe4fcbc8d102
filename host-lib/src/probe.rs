//! Tells host memory from a GPU's, which the host would crash on and no link can reach.
//!
//! A GPU's addresses are reserved in the process, but the kernel cannot read them. Asking it takes a system call, so
//! each 2 MiB that passed is remembered. That is the unit in which GPU drivers reserve addresses. Nothing but this
//! diagnosis rests on the memo: a stale entry only lets a bad pointer fail as it would have without it.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use outboard_transport::Span;

use crate::{Error, Result};

const UNIT_BYTES: usize = 2 << 20;
const MEMO_BITS: u32 = 10;

/// The last address of each unit that passed, by a hash of it.
static PASSED: [AtomicUsize; 1 << MEMO_BITS] = [const { AtomicUsize::new(0) }; 1 << MEMO_BITS];

/// Looks at the last byte, since the first of a `v` collective's buffer may belong to no block.
#[inline]
pub(crate) fn require_host_memory(span: Span) -> Result<()> {
    let Some(last) = span.len().checked_sub(1).map(|offset| span.start().wrapping_add(offset)) else {
        return Ok(());
    };
    let unit = last.addr() | (UNIT_BYTES - 1);
    let memo = &PASSED[(unit / UNIT_BYTES).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - MEMO_BITS)];
    if memo.load(Relaxed) != unit {
        if is_unreadable(last) {
            return Err(Error::NotHostMemory { address: span.start().addr(), bytes: span.len() });
        }
        memo.store(unit, Relaxed);
    }
    Ok(())
}

/// False also where a sandbox forbids the question.
#[cold]
fn is_unreadable(address: *mut u8) -> bool {
    let mut byte = 0u8;
    let [to, from] = [&raw mut byte, address].map(|start| libc::iovec { iov_base: start.cast(), iov_len: 1 });
    // SAFETY: the kernel writes only to `byte`, and checks `address` itself.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
    read < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}
