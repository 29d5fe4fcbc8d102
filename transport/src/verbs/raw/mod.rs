//! Owning types over libibverbs. Each holds what it was made from, so they can be dropped in any order.
#![allow(unsafe_code)]

mod adapter;
mod completion;
mod device;
mod memory;
mod queue_pair;

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub(crate) use adapter::Adapter;
pub(crate) use completion::{CompletionQueue, Done, Finished};
pub(crate) use device::ports;
pub(crate) use memory::{Access, Buffer, Local, ProtectionDomain, Registration, Remote};
pub(crate) use queue_pair::{CHAIN, QueueCapacity, QueuePair, Request, SendOperation};

/// The outcome of a call that returns 0 or an error number. Some providers return -1 and set `errno`.
fn status(code: libc::c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// The outcome of a call that returns an object, or null with `errno`.
fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}
