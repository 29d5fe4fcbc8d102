//! The system calls by which the kernel reports that this process's pages are unmapped, moved or discarded.
//!
//! Ranges are registered in write-protect mode and are never protected. So no page fault ever comes here, and only the
//! events do. The thread that causes an event waits until the event has been read.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_REMAP, UFFD_EVENT_REMOVE, UFFD_EVENT_UNMAP, UFFD_FEATURE_EVENT_REMAP,
    UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP, UFFD_FEATURE_EXACT_ADDRESS, UFFD_USER_MODE_ONLY,
    UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api, uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use outboard_transport::Mapping;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::mm::UserfaultfdFlags;

use crate::staging::addresses;

/// Before this release the kernel kept a flag instead of a count of unread events, so it lost track of concurrent ones.
const OLDEST_KERNEL: [u32; 2] = [5, 15];

pub(super) struct Userfaultfd {
    fd: OwnedFd,
    /// A registered page on which [`is_quiet`](Self::is_quiet) makes its call.
    probe: Mapping,
}

impl Userfaultfd {
    /// On failure it says why the kernel cannot vouch for pages.
    pub fn open() -> Result<Self, String> {
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        let refused = |error: io::Error| format!("the kernel or a sandbox refuses userfaultfd: {error}");
        // SAFETY: no range is ever protected or registered for missing pages, so no memory access changes its meaning.
        let fd = unsafe { rustix::mm::userfaultfd(flags) }.map_err(|error| refused(error.into()))?;
        let this = Self { fd, probe: Mapping::private(1).map_err(refused)? };
        let features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        let mut api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
        // SAFETY: the argument has the request's type.
        unsafe { this.ioctl(UFFDIO_API, &mut api) }.map_err(refused)?;
        // A vendor's kernel with an older number has the count if it has this later feature.
        let has_backport = api.features & u64::from(UFFD_FEATURE_EXACT_ADDRESS) != 0;
        if !has_backport && !is_new_enough(&rustix::system::uname().release().to_string_lossy()) {
            return Err("the kernel is older than Linux 5.15".into());
        }
        this.register(addresses(this.probe.span()))
            .map_err(|error| format!("the kernel's userfaultfd has no write-protect mode: {error}"))?;
        Ok(this)
    }

    /// # Safety
    /// `T` must be the argument type of `request`.
    unsafe fn ioctl<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        // SAFETY: the caller's promise.
        match unsafe { libc::ioctl(self.fd.as_raw_fd(), request as _, std::ptr::from_mut(argument)) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Asks for the events of whole pages. It fails if another userfaultfd has any of them.
    pub fn register(&self, pages: Range<usize>) -> io::Result<()> {
        let mut register =
            uffdio_register { range: to_range(pages), mode: UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
        // SAFETY: the argument has the request's type.
        unsafe { self.ioctl(UFFDIO_REGISTER, &mut register) }
    }

    /// Whether every change to a registered range so far has had its event read.
    ///
    /// `munmap` frees the addresses before it queues its event, so another thread can be using them again by then. But
    /// the kernel counts such a change from before it takes effect until its event has been read, and meanwhile refuses
    /// to change protections.
    pub fn is_quiet(&self) -> bool {
        let mut unprotect = uffdio_writeprotect { range: to_range(addresses(self.probe.span())), mode: 0 };
        // SAFETY: the argument has the request's type, and the page is not protected in the first place.
        unsafe { self.ioctl(UFFDIO_WRITEPROTECT, &mut unprotect) }.is_ok()
    }

    /// Sleeps until there may be an event. It returns false if the program has closed the file.
    pub fn wait(&self) -> bool {
        let mut fds = [PollFd::new(&self.fd, PollFlags::IN)];
        match rustix::event::poll(&mut fds, None) {
            Ok(_) => !fds[0].revents().intersects(PollFlags::NVAL | PollFlags::ERR | PollFlags::HUP),
            Err(_) => true,
        }
    }

    /// Reads one event, if there is one, and returns the addresses whose pages have gone. It does not allocate.
    pub fn next_change(&self) -> Result<Option<Range<usize>>, Errno> {
        let mut bytes = [0u8; size_of::<uffd_msg>()];
        match rustix::io::read(&self.fd, &mut bytes) {
            Ok(read) if read == bytes.len() => {}
            Ok(_) => return Err(Errno::IO),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(error) => return Err(error),
        }
        // SAFETY: a message and each member of its union are plain integers, for which any bits are valid.
        let (event, remove, remap) = unsafe {
            let message = bytes.as_ptr().cast::<uffd_msg>().read_unaligned();
            (message.event, message.arg.remove, message.arg.remap)
        };
        match u32::from(event) {
            UFFD_EVENT_UNMAP | UFFD_EVENT_REMOVE => Ok(Some(remove.start as usize..remove.end as usize)),
            UFFD_EVENT_REMAP => Ok(Some(remap.from as usize..(remap.from + remap.len) as usize)),
            _ => Err(Errno::IO),
        }
    }
}

impl Drop for Userfaultfd {
    /// Unmapping a registered page waits for a reader for as long as the file is open, which it may be in a forked child.
    fn drop(&mut self) {
        // SAFETY: the argument has the request's type.
        let _ = unsafe { self.ioctl(UFFDIO_UNREGISTER, &mut to_range(addresses(self.probe.span()))) };
    }
}

fn to_range(pages: Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

fn is_new_enough(release: &str) -> bool {
    let numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse::<u32>().ok());
    numbers.take(2).ge(OLDEST_KERNEL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_as_numbers() {
        for (release, expected) in [
            ("5.15.0-91-generic", true),
            ("6.1-rc2", true),
            ("5.9.16", false),
            ("4.18.0-553.el8", false),
            ("", false),
        ] {
            assert_eq!(is_new_enough(release), expected, "{release}");
        }
    }
}
