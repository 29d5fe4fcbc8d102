//! Offloads the collectives of unmodified MPI programs. See `docs/mpi.md`.
//!
//! Three rules hold throughout:
//!
//! - Whether a call is offloaded depends only on values that are equal on every rank. Timing plays a part only
//!   where it cannot change the result.
//! - An offloaded call is posted before it returns, so it needs no later call to finish.
//! - No lock that another request could want is held during a call to MPI, which may call back into the layer.

mod abi;
mod agent_buffer;
mod aliasing;
mod arguments;
mod communicator;
mod datatype;
mod errors;
mod exports;
mod fallback;
mod habit_sample;
mod habits;
mod handle_cache;
mod heap;
mod idle;
mod layer;
mod library;
mod memory;
mod offload_plan;
mod offloaded_call;
mod pack_buffer;
mod policy;
mod profile;
mod report;
mod request_timer;
mod requests;
mod sessions;
mod settings;
mod stall;
mod teams;
mod waiter;

use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex. None is ever poisoned, since a panic ends the process at the C boundary.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Prints to standard error in one write, so that the launcher does not mix it with other ranks' output.
fn print_message(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("outboard: {message}\n").as_bytes());
}
