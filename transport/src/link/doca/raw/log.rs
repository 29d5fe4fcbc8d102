//! Passes DOCA's own log on to ours. DOCA says nothing until it is given a file to write to.
//!
//! That file is a pipe that never blocks. No thread reads it: it is emptied when a call fails, and before each sleep.

use std::os::fd::{IntoRawFd, OwnedFd};
use std::sync::OnceLock;

use doca_sys::{DOCA_LOG_LEVEL_DEBUG, DOCA_LOG_LEVEL_WARNING};
use rustix::pipe::{PipeFlags, pipe_with};
use tracing::Level;

use super::api;

/// The end to read, or `None` if this DOCA cannot log to a file.
static PIPE: OnceLock<Option<OwnedFd>> = OnceLock::new();

/// Turns DOCA's log on, once the libraries are loaded.
pub(super) fn start() {
    PIPE.get_or_init(|| {
        let functions = &api().experimental;
        functions.doca_log_backend_create_with_fd_sdk.as_ref().ok()?;
        functions.doca_log_backend_set_sdk_level.as_ref().ok()?;
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        let is_verbose = tracing::enabled!(target: "doca", Level::TRACE);
        let level = if is_verbose { DOCA_LOG_LEVEL_DEBUG } else { DOCA_LOG_LEVEL_WARNING };
        // SAFETY: both functions exist, and the backend and its descriptor last as long as the process.
        unsafe {
            let backend =
                call!(experimental.doca_log_backend_create_with_fd_sdk(writer.into_raw_fd(),; _)).ok()?;
            functions.doca_log_backend_set_sdk_level(backend, level);
        }
        Some(reader)
    });
}

/// Logs what DOCA has written since the last call, and returns the last line of it.
pub(super) fn forward() -> Option<String> {
    let (pipe, mut room, mut text) = (PIPE.get()?.as_ref()?, [0; 4096], Vec::new());
    while let Ok(bytes @ 1..) = rustix::io::read(pipe, &mut room) {
        text.extend_from_slice(&room[..bytes]);
    }
    let text = String::from_utf8_lossy(&text);
    text.lines().for_each(|line| tracing::warn!(target: "doca", line, "DOCA reports"));
    text.lines().last().map(Into::into)
}
