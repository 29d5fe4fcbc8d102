//! Resolves the buffers that a client names, and makes room to map them.
//!
//! A link keeps a mapping after its request has ended, for the next one. Those mappings give way when another client
//! needs the room, so only open requests can use it up.

use outboard_proto::{BufferRef, Misuse};
use outboard_transport::MemoryHandle;
use outboard_transport::link::{BufferRefusal, MemoryQuota};
use slab::Slab;

use crate::Quota;
use crate::clients::AttachedClient;

/// How many mappings are released before the next try. Each takes a system call on the progress thread.
const RELEASED_AT_ONCE: usize = 16;

/// The handle of a buffer of the client `key`, or what to tell that client.
#[inline]
pub(crate) fn resolve_buffer(
    clients: &mut Slab<AttachedClient>,
    key: usize,
    buffer: &BufferRef,
    quota: &Quota,
) -> Result<MemoryHandle, Misuse> {
    loop {
        match clients[key].live_link().ok_or(Misuse::Malformed)?.resolve(buffer) {
            Ok(handle) => return Ok(handle),
            Err(BufferRefusal::Foreign) => return Err(Misuse::ForeignBuffer),
            Err(BufferRefusal::OverQuota) => {
                return Err(Misuse::MappingQuota { limit: quota.memory.regions });
            }
            Err(BufferRefusal::Crowded(_)) if release_unused_mappings(clients) => {}
            Err(BufferRefusal::Crowded(misuse)) => {
                tracing::warn!(job = clients[key].label.job, reason = %MemoryQuota::CROWDED, "refused a buffer");
                return Err(misuse);
            }
        }
    }
}

/// Releases a few unused mappings, of an idle client if possible. Returns whether there were any.
#[cold]
fn release_unused_mappings(clients: &mut Slab<AttachedClient>) -> bool {
    [true, false].into_iter().any(|is_parked| {
        let candidates = clients.iter_mut().filter(|(_, client)| client.is_parked == is_parked);
        let mut links = candidates.filter_map(|(_, client)| client.live_link());
        links.any(|link| link.release_unused_mappings(RELEASED_AT_ONCE))
    })
}
