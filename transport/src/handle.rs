//! The memory handle, which answers "who can reach this buffer" for ranks, drivers and fabrics alike.

use std::sync::Arc;

use outboard_proto::{Access, BufferRef};

use crate::direct::{DirectKey, KeyPair};
use crate::link::ProcessMemory;
use crate::{Mapping, Span};

/// What the agent may do to a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// It may only read.
    Read,
    /// It may read and write.
    ReadWrite,
}

/// Whatever keeps the access to a range alive: a mapping, a memory region or an export. Dropping it ends the access.
pub trait AccessGuard: Send + Sync {
    /// Whether the access has been taken away although the guard still exists.
    fn is_revoked(&self) -> bool {
        false
    }
}

impl AccessGuard for Mapping {}

#[derive(Clone)]
enum Grant {
    /// The access needs nothing from this process.
    Unguarded,
    Guarded(Arc<dyn AccessGuard>),
    /// The kernel copies to and from another process.
    Process(ProcessMemory),
    Revoked,
}

/// A range of memory, with its keys and with who may touch it.
///
/// A rank gets one by registering memory with its link, and its agent gets another by resolving the
/// [name](Self::name) in a descriptor. A fabric has one for the pool.
///
/// | Who | May touch the range if |
/// |---|---|
/// | A core of the agent | The [access](Self::access) is `Mapped`, or by system calls if it is `Copied` |
/// | The host link's device | The access is `Device`. The link's key is in the name |
/// | The wire | The range has a [wire key](Self::wire_key), or a [direct key](Self::direct_key), or is `Mapped` and the fabric needs no keys |
///
/// Clones share the access, which ends when the last of them is dropped or [revoked](Self::revoke).
#[derive(Clone)]
pub struct MemoryHandle {
    name: BufferRef,
    span: Span,
    access: Access,
    permission: Permission,
    wire_key: Option<u32>,
    direct_key: Option<Arc<DirectKey>>,
    grant: Grant,
}

/// A part of a handle's range, as a fabric takes it.
#[derive(Clone, Copy, Debug)]
pub struct KeyedRange {
    /// The addresses.
    pub span: Span,
    /// The [wire key](MemoryHandle::wire_key) of the memory.
    pub wire_key: Option<u32>,
    /// The keys of a rank's buffer on the direct path. With them, the addresses may be those of the host.
    pub direct_keys: Option<KeyPair>,
}

impl MemoryHandle {
    /// A rank's handle for `span`, which descriptors call `name` and the agent reaches by `access`.
    pub fn registered(name: BufferRef, span: Span, access: Access, permission: Permission) -> Self {
        Self { name, span, access, permission, wire_key: None, direct_key: None, grant: Grant::Unguarded }
    }

    /// An agent's handle for `span`, which lies in `mapping`.
    #[inline]
    pub fn mapped(name: BufferRef, span: Span, mapping: Arc<Mapping>) -> Self {
        Self::registered(name, span, Access::Mapped, Permission::ReadWrite).guarded_by(mapping)
    }

    /// An agent's handle for host memory that only the link's device reaches. The host's side enforces the permission.
    #[cfg(any(feature = "verbs", feature = "doca"))]
    #[inline]
    pub(crate) fn behind_device(name: BufferRef) -> Self {
        Self::registered(name, Span::EMPTY, Access::Device, Permission::ReadWrite)
    }

    /// An agent's handle for the memory of a client on its own machine.
    pub(crate) fn in_process(name: BufferRef, memory: ProcessMemory) -> Self {
        let handle = Self::registered(name, Span::EMPTY, Access::Copied, Permission::ReadWrite);
        Self { grant: Grant::Process(memory), ..handle }
    }

    /// A fabric's handle for the pool.
    pub(crate) fn of_pool(pool: &Arc<Mapping>, wire_key: Option<u32>) -> Self {
        Self { wire_key, ..Self::mapped(BufferRef::default(), pool.span(), pool.clone()) }
    }

    /// Makes the handle keep `guard`.
    #[inline]
    pub fn guarded_by(self, guard: Arc<dyn AccessGuard>) -> Self {
        Self { grant: Grant::Guarded(guard), ..self }
    }

    /// How descriptors name the range.
    #[inline]
    pub fn name(&self) -> BufferRef {
        self.name
    }

    /// How descriptors name `part`, if it lies inside the range.
    #[inline]
    pub fn name_of(&self, part: Span) -> Option<BufferRef> {
        self.span.offset_of(part).map(|offset| self.name.slice(offset as u64, part.len() as u64))
    }

    /// The range's addresses in this process. In an agent it is empty unless the access is `Mapped`.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    /// How the agent reaches the range.
    #[inline]
    pub fn access(&self) -> Access {
        self.access
    }

    /// What the agent may do to the range.
    #[inline]
    pub fn permission(&self) -> Permission {
        self.permission
    }

    /// The key with which a fabric's adapter reaches the range, if the range is registered with one.
    #[inline]
    pub fn wire_key(&self) -> Option<u32> {
        self.wire_key
    }

    /// The key of a rank's buffer for the direct path, once the agent has asked for one.
    #[inline]
    pub fn direct_key(&self) -> Option<&DirectKey> {
        self.direct_key.as_deref()
    }

    /// Makes the handle keep `key`.
    pub fn set_direct_key(&mut self, key: Option<Arc<DirectKey>>) {
        self.direct_key = key;
    }

    /// The `bytes` bytes at `offset`, if they lie inside the range, and are mapped or have direct keys.
    #[inline]
    pub fn keyed_range(&self, offset: usize, bytes: usize) -> Option<KeyedRange> {
        let on_host = || {
            Span::new(std::ptr::without_provenance_mut(self.name.address as usize), self.name.bytes as usize)
        };
        let named = if self.access == Access::Device { on_host() } else { self.span };
        let direct_keys = self.direct_key.as_ref().and_then(|key| key.keys_for(named));
        let span = if direct_keys.is_some() { named } else { self.span }.get(offset, bytes)?;
        Some(KeyedRange { span, wire_key: self.wire_key, direct_keys })
    }

    /// What keeps the access alive, if anything must.
    pub(crate) fn guard(&self) -> Option<&Arc<dyn AccessGuard>> {
        if let Grant::Guarded(guard) = &self.grant { Some(guard) } else { None }
    }

    /// What an agent copies through, if the access is `Copied`.
    #[inline]
    pub fn process_memory(&self) -> Option<&ProcessMemory> {
        if let Grant::Process(memory) = &self.grant { Some(memory) } else { None }
    }

    /// Gives up this handle's share of the access now.
    pub fn revoke(&mut self) {
        self.grant = Grant::Revoked;
    }

    /// Whether a new descriptor must no longer name the range. The end of a whole link is reported by the link.
    #[inline]
    pub fn is_revoked(&self) -> bool {
        match &self.grant {
            Grant::Unguarded | Grant::Process(_) => false,
            Grant::Guarded(guard) => guard.is_revoked(),
            Grant::Revoked => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_names_only_parts_of_its_own_range() {
        let mapping = Arc::new(Mapping::private(4096).unwrap());
        let part = |offset, bytes| mapping.span().get(offset, bytes).unwrap();
        let name = BufferRef { address: 1000, bytes: 200, key: 7, kind: 1 };
        let handle = MemoryHandle::mapped(name, part(100, 200), mapping.clone());
        assert!(handle.name_of(part(150, 150)) == Some(BufferRef { address: 1050, bytes: 150, ..name }));
        assert!(handle.name_of(part(99, 2)).is_none() && handle.name_of(part(150, 151)).is_none());
        assert_eq!(handle.keyed_range(50, 150).unwrap().span.start(), part(150, 1).start());
        assert!(handle.keyed_range(50, 151).is_none());
    }

    #[test]
    fn the_access_ends_when_the_last_clone_is_revoked_or_dropped() {
        let mapping = Arc::new(Mapping::private(1).unwrap());
        let mut handle = MemoryHandle::of_pool(&mapping, Some(9));
        let clone = handle.clone();
        handle.revoke();
        assert!(handle.is_revoked() && !clone.is_revoked() && Arc::strong_count(&mapping) == 2);
        drop(clone);
        assert_eq!(Arc::strong_count(&mapping), 1);
    }
}
