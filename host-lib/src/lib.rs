//! Non-blocking collectives that a DPU runs while the host computes.
//!
//! A [`Context`] connects a process to its agent. Contexts form a [`Team`], on which each rank posts the same
//! [`Call`]s in the same order. Posting writes one descriptor, and gives a [`Request`] that owns the buffers until
//! the agents have done the work.
//!
//! ```no_run
//! use outboard::{Context, Op};
//!
//! let context = Context::new()?;
//! let team = context.team_from_env()?;
//! let mut gradient = context.buffer::<f32>(1 << 20)?;
//! gradient.fill(1.0);
//! let request = team.iallreduce(gradient, Op::Sum)?;
//! // Compute here.
//! let gradient = request.wait()?;
//! assert_eq!(gradient[0], team.size() as f32);
//! team.close()?;
//! # Ok::<(), outboard::Error>(())
//! ```

mod bootstrap;
mod buffer;
mod cache;
mod call;
mod context;
mod control;
mod core_use;
mod element;
mod error;
mod form;
mod future;
mod handover;
mod join;
mod late_ranks;
mod launcher;
mod local;
mod node_stage;
mod operands;
mod payload;
mod probe;
mod recovery;
mod rendezvous;
mod request;
mod request_state;
mod session;
mod settings;
mod shared_agent;
mod staging;
mod team;
mod together;
mod wait_any;

pub use bootstrap::Bootstrap;
pub use buffer::Buffer;
#[doc(hidden)]
pub use cache::MemoryReport;
pub use call::{Blocks, Call};
pub use context::Context;
#[doc(hidden)]
pub use core_use::CoreUse;
pub use element::{Complex, Element, Indexed};
pub use error::{Error, Result};
pub use future::Awaited;
pub use half::{bf16, f16};
pub use launcher::Launch;
pub use node_stage::Combine;
pub use operands::{Buffers, Memory, RawBuffer, RawBuffers};
pub use outboard_proto::{Algorithm, Collective, DataType, Fault, Field, Misuse, Op, Ranks};
pub use recovery::Quiesced;
pub use rendezvous::Rendezvous;
pub use request::{Failed, Persistent, Request};
pub use settings::{ContextBuilder, Progress, TeamOptions};
pub use team::Team;
pub use wait_any::{AnyRequest, wait_any};

/// The algorithms that `collective` has, besides [`Algorithm::Auto`].
pub fn algorithms(collective: Collective) -> &'static [Algorithm] {
    outboard_engine::schedule::algorithms(collective)
}

/// Locks a mutex whose contents stay valid even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Writes a line to standard error. It takes one write, since many ranks may share the stream, and never fails.
fn warn(message: std::fmt::Arguments<'_>) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("outboard: {message}\n").as_bytes()).ok();
}
