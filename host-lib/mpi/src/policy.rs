//! Decides which sizes are worth offloading. `cargo xtask mpi --bench sizes` measures the thresholds.

use outboard::Collective;

use crate::report::Reason;

/// Non-blocking and persistent calls are offloaded from this size, unless the tuning file has another. Below it,
/// MPI sends a message eagerly, and there is little to overlap.
const MIN_BYTES: u64 = 32 << 10;
/// A blocking call overlaps nothing, so it is offloaded only from this size, and only if it is one of
/// [`FASTER_BLOCKING`]. Library buffers gain sooner, but a rank cannot know what memory the others have.
const BLOCKING_MIN_BYTES: u64 = 32 << 20;
const FASTER_BLOCKING: &[Collective] = &[Collective::Allreduce];

/// The thresholds for offloading, which are the same on every rank.
pub struct Policy {
    min_bytes: u64,
    /// Whether the user gave the size, which then holds for blocking calls too.
    is_explicit: bool,
}

impl Policy {
    pub fn new(from_variable: Option<u64>, from_tuning: Option<u64>) -> Self {
        Self {
            min_bytes: from_variable.or(from_tuning).unwrap_or(MIN_BYTES),
            is_explicit: from_variable.is_some(),
        }
    }

    pub fn min_bytes(&self) -> u64 {
        self.min_bytes
    }

    /// Succeeds if the call is worth offloading. `bytes` is `None` for gatherv, scatterv and alltoallv, where the ranks
    /// do not all know the size of the whole call.
    #[inline]
    pub fn admit(&self, collective: Collective, bytes: Option<u64>, blocks: bool) -> Result<(), Reason> {
        let pays = match bytes {
            Some(bytes) if bytes < self.min_bytes => return Err(Reason::Small),
            None if self.min_bytes == u64::MAX => return Err(Reason::Small),
            _ if !blocks => true,
            Some(bytes) => {
                self.is_explicit || (bytes >= BLOCKING_MIN_BYTES && FASTER_BLOCKING.contains(&collective))
            }
            None => self.is_explicit && self.min_bytes == 0,
        };
        if pays { Ok(()) } else { Err(Reason::Blocking) }
    }
}
