//! Records whether the program uses MPI sessions.
//!
//! A session's communicators can outlive `MPI_Finalize`, where the layer ends, so their calls must not be offloaded.
//! MPI cannot say whether a communicator belongs to a session. So once a session has been opened, only communicators
//! that the layer has seen descend from `MPI_COMM_WORLD` get a team.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static ANY_WAS_OPENED: AtomicBool = AtomicBool::new(false);

pub fn note_opened() {
    ANY_WAS_OPENED.store(true, Relaxed);
}

pub fn any_was_opened() -> bool {
    ANY_WAS_OPENED.load(Relaxed)
}
