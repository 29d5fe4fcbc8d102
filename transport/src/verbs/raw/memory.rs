//! Protection domains, and the memory registered in them.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use outboard_verbs_sys as sys;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::device::{LOCKED_BYTES, lock_limit};
use super::{Adapter, created};
use crate::direct::KeyPair;
use crate::verbs::shortage::RdmaResource;
use crate::{AccessGuard, Mapping, Span};

/// A protection domain. The keys of its memory regions work only on its own queue pairs.
pub(crate) struct ProtectionDomain {
    pub(super) raw: NonNull<sys::ibv_pd>,
    pub adapter: Arc<Adapter>,
}

// SAFETY: libibverbs is thread-safe, and a domain's fields never change.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as for `Send`.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    pub fn new(adapter: Arc<Adapter>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = created(unsafe { sys::ibv_alloc_pd(adapter.device.context()) });
        let raw = raw.map_err(|error| adapter.device.refused(error, RdmaResource::ProtectionDomain))?;
        Ok(Arc::new(Self { raw, adapter }))
    }

    /// Another library's domain, for the port of `like`.
    ///
    /// # Safety
    /// `raw` must be null, or a domain on the device of `like` that lives as long as `lender`.
    #[cfg(feature = "doca")]
    pub unsafe fn borrow(
        raw: *mut sys::ibv_pd,
        like: &Adapter,
        lender: Arc<dyn Send + Sync>,
    ) -> io::Result<Arc<Self>> {
        let missing = || io::Error::other("there is no protection domain");
        let raw = NonNull::new(raw).ok_or_else(missing)?;
        // SAFETY: the caller's promise, and a domain's context outlives it.
        let device =
            unsafe { like.device.through(NonNull::new(raw.read().context).ok_or_else(missing)?, lender) }?;
        Ok(Arc::new(Self { raw, adapter: like.on(device) }))
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        if !self.adapter.device.is_inherited() && !self.adapter.device.is_borrowed() {
            // SAFETY: whatever was made in the domain holds it, so none of that is left.
            unsafe { sys::ibv_dealloc_pd(self.raw.as_ptr()) };
        }
    }
}

/// Who may do what to registered memory. This end's adapter can always read it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    /// This end's READs and receives write it.
    LocalWrite,
    /// Peers read it.
    RemoteRead,
    /// Peers read and write it.
    RemoteReadWrite,
    /// Like `RemoteRead`, for a key that lasts one call.
    RemoteReadOnce,
    /// Like `RemoteReadWrite`, for a key that lasts one call.
    RemoteReadWriteOnce,
    /// Peers write it.
    RemoteWrite,
    /// Peers write it, and no write passes an earlier one, so it can hold flags that are polled.
    RemoteWriteInOrder,
}

impl Access {
    fn flags(self) -> u32 {
        let (read, local) = (sys::IBV_ACCESS_REMOTE_READ, sys::IBV_ACCESS_LOCAL_WRITE);
        let write = sys::IBV_ACCESS_REMOTE_WRITE | local;
        // Without PCIe relaxed ordering, some hosts reach only a part of the link's rate. Completions stay in order.
        let relaxed = sys::IBV_ACCESS_RELAXED_ORDERING;
        match self {
            Self::LocalWrite => local | relaxed,
            Self::RemoteRead => read | relaxed,
            Self::RemoteReadWrite => read | write | relaxed,
            // Some drivers have the firmware make each key with relaxed ordering, and take the others from a cache.
            Self::RemoteReadOnce => read,
            Self::RemoteReadWriteOnce => read | write,
            Self::RemoteWrite => write | relaxed,
            Self::RemoteWriteInOrder => write,
        }
    }
}

/// Registered bytes of this process, with their lkey.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Local {
    pub span: Span,
    pub key: u32,
}

impl Local {
    pub const EMPTY: Self = Self { span: Span::EMPTY, key: 0 };
}

/// An address in another process's registered memory, with its rkey.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Remote {
    pub address: u64,
    pub key: u32,
    reserved: u32,
}

impl Remote {
    #[inline]
    pub fn new(address: u64, key: u32) -> Self {
        Self { address, key, reserved: 0 }
    }

    /// The address `offset` bytes further on. The peer's adapter checks that it is in range.
    #[inline]
    pub fn at(self, offset: usize) -> Self {
        Self::new(self.address.wrapping_add(offset as u64), self.key)
    }
}

/// A memory region: pinned memory with its keys. Dropping it revokes the keys.
pub(crate) struct Registration {
    raw: NonNull<sys::ibv_mr>,
    span: Span,
    local_key: u32,
    remote_key: u32,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe, and a region's fields never change.
unsafe impl Send for Registration {}
// SAFETY: as for `Send`.
unsafe impl Sync for Registration {}

impl Registration {
    /// Registers exactly `span`, which is not empty.
    ///
    /// # Safety
    /// It must be mapped, and its pages must be fit for what `access` lets the adapter do to them while this lives.
    pub unsafe fn new(domain: &Arc<ProtectionDomain>, span: Span, access: Access) -> io::Result<Self> {
        let (start, bytes) = (span.start(), span.len());
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        let raw = created(unsafe {
            sys::ibv_reg_mr_iova2(domain.raw.as_ptr(), start.cast(), bytes, start as u64, access.flags())
        });
        let raw =
            raw.map_err(|error| domain.adapter.device.refused(error, RdmaResource::Memory(bytes as u64)))?;
        LOCKED_BYTES.fetch_add(bytes as u64, Relaxed);
        // SAFETY: the region was just made.
        let sys::ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        Ok(Self { raw, span, local_key: lkey, remote_key: rkey, domain: domain.clone() })
    }

    /// Refuses `bytes` that the process can do without, unless a quarter of its limit on locked memory would be left for
    /// the clients and connections that it cannot do without.
    pub fn require_spare_room(bytes: u64) -> io::Result<()> {
        let needed = LOCKED_BYTES.load(Relaxed) + bytes;
        let Some(limit) = lock_limit().filter(|limit| needed > limit / 4 * 3) else { return Ok(()) };
        let [needed, limit] = [needed, limit].map(outboard_proto::format_bytes);
        Err(io::Error::other(format!(
            "that would lock {needed} in all, which is too near the limit of {limit}; raise it with `ulimit -l \
             unlimited`, or LimitMEMLOCK=infinity for a service"
        )))
    }

    pub fn keys(&self) -> KeyPair {
        KeyPair { local: self.local_key, remote: self.remote_key }
    }

    /// `span` with its lkey, if it lies inside the region.
    #[inline]
    pub(super) fn local(&self, span: Span) -> Option<Local> {
        let offset = span.start().addr().checked_sub(self.span.start().addr())?;
        self.span.get(offset, span.len()).map(|span| Local { span, key: self.local_key })
    }

    /// The start of the region, as a peer's work requests name it.
    #[inline]
    pub fn remote(&self) -> Remote {
        Remote::new(self.span.start() as u64, self.remote_key)
    }
}

impl AccessGuard for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.domain.adapter.device.is_inherited() {
            // SAFETY: the region is this value's own. A request that still names it fails.
            unsafe { sys::ibv_dereg_mr(self.raw.as_ptr()) };
            LOCKED_BYTES.fetch_sub(self.span.len() as u64, Relaxed);
        }
    }
}

/// A mapping and its memory region. Every queue pair whose work requests may name it holds a reference.
pub(super) struct RegisteredMapping {
    /// Dropped before the mapping.
    pub registration: Registration,
    mapping: Arc<Mapping>,
}

/// Registered memory that an adapter may write at any time. The processor reaches it only by copies.
#[derive(Clone)]
pub(crate) struct Buffer(pub(super) Arc<RegisteredMapping>);

impl Buffer {
    /// New, zeroed memory.
    pub fn new(domain: &Arc<ProtectionDomain>, bytes: usize, access: Access) -> io::Result<Self> {
        Self::of(domain, Arc::new(Mapping::private(bytes)?), access)
    }

    /// Registers an existing mapping, such as the pool.
    pub fn of(domain: &Arc<ProtectionDomain>, mapping: Arc<Mapping>, access: Access) -> io::Result<Self> {
        // SAFETY: the buffer keeps the mapping, to whose bytes no reference is ever formed.
        let registration = unsafe { Registration::new(domain, mapping.span(), access) }?;
        Ok(Self(Arc::new(RegisteredMapping { registration, mapping })))
    }

    #[inline]
    pub fn mapping(&self) -> &Mapping {
        &self.0.mapping
    }

    /// The start of the buffer, as a peer's work requests name it.
    pub fn remote(&self) -> Remote {
        self.0.registration.remote()
    }

    /// The `bytes` at `offset`.
    #[inline]
    pub fn span(&self, offset: usize, bytes: usize) -> Span {
        self.0.registration.span.get(offset, bytes).expect("the range is in the buffer")
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let to = self.span(offset, bytes.len()).start();
        // SAFETY: the range is in the mapping, which no slice can overlap.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
    }

    /// Fills `into` from `offset`.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let from = self.span(offset, into.len()).start();
        // SAFETY: as in `write`. Whatever the adapter has put there is a valid `u8`.
        unsafe { ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len()) };
    }

    /// Appends the `bytes` at `offset` to `onto`.
    #[inline]
    pub fn append(&self, offset: usize, bytes: usize, onto: &mut Vec<u8>) {
        let from = self.span(offset, bytes).start();
        onto.reserve(bytes);
        // SAFETY: as in `read`, into room that was just reserved.
        unsafe {
            ptr::copy_nonoverlapping(from, onto.as_mut_ptr().add(onto.len()), bytes);
            onto.set_len(onto.len() + bytes);
        }
    }
}
