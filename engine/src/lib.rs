//! Schedules and the state machine that runs them. No I/O, threads or clock.
//!
//! A [schedule](schedule) turns a collective into rounds of steps. The [`Engine`] admits those steps in
//! order as pool slots allow, and runs each when its inputs are ready. Events enter through its methods;
//! everything that it wants done leaves through [`Effects`].
#![forbid(unsafe_code)]

pub mod connections;
mod control;
mod effects;
mod engine;
mod graph;
mod layout;
mod pool;
pub mod recorder;
mod round;
pub mod schedule;
pub mod survey;
mod team;

pub use effects::{
    Access, Answer, Buffer, Effects, MAX_OUTPUTS, Outcome, Peer, Place, Post, Side, Space, TeamKey, Ticket,
};
pub use engine::{Engine, JoinError, Nanos};
pub use layout::Layout;
pub use pool::{Limits, RESERVED_SLOTS};

/// Whether this build checks that all ranks post the same signatures, and enforces the deadlines of collectives.
///
/// Only the cargo feature `unchecked` makes it false. That build exists to measure what the checks cost.
pub const CHECKS_ENABLED: bool = !cfg!(feature = "unchecked");
