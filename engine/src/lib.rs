//! The schedules of the collectives, and the state machine that runs them. It has no I/O, threads or clock.
//!
//! This crate is internal to outboard and is not an interface: its names and signatures may change in any release.
//!
//! A *driver* owns an [`Engine`]. It reports events through the engine's methods, and does what the engine
//! asks through [`Effects`]. An agent is one such driver, and the simulator is another.
//!
//! # Words
//!
//! | Word | Meaning |
//! |---|---|
//! | node | The ranks of a team that share one agent. An engine is one node of each of its teams. |
//! | local rank | A rank's position among the ranks of its node |
//! | operation | One collective of a team. Operations are numbered in the order in which each rank posts them |
//! | signature | What all ranks must agree on in an operation: collective, length, type, operator, root and algorithm |
//! | [schedule] | A function that turns an operation into rounds of steps for one node |
//! | step | One fetch, receive, reduction, send or store of at most one chunk |
//! | slot | Room for one chunk in the *pool*, the fixed memory that the driver provides |
//!
//! # The modules
//!
//! Each row uses only the rows below it, and the small modules of shared types.
//!
//! | Module | Its job |
//! |---|---|
//! | [`connections`] | The connections to other agents: routes, heartbeats and losses |
//! | [`node_stage`] | The ranks' own part of a collective, which runs in the library and not in a driver |
//! | `engine` | The public events, the list of teams, and whose turn it is |
//! | `time_share` | Pauses large collectives for small ones |
//! | `team` | One team on this node: its phase, its peers and its steps in flight |
//! | `schedule` | One file for each algorithm, and the choice among them |
//! | `round` | The steps that a schedule is written in |
//! | `operations`, `graph`, `pool` | The posts, the steps and the slots that are in use |
//! | `survey` | Asks every node how a team stands, for operators |
//! | `control`, `recorder` | The signature check, timeouts, quiesce, handover and shrink; the records for operators |
#![forbid(unsafe_code)]

mod close;
pub mod connections;
mod control;
mod effects;
mod engine;
mod graph;
mod ids;
mod layout;
pub mod node_stage;
mod operations;
mod pool;
pub mod recorder;
mod round;
pub mod schedule;
pub mod survey;
mod team;
mod time;
mod time_share;

pub use control::handover::{Bookmark, HandoverIntent, HandoverStatus};
pub use effects::{Buffer, CallResult, Effects, Outcome, Peer, Place, Post, Side, Space, TeamKey};
pub use engine::{Engine, JoinError};
pub use ids::{LocalRank, Node, Rank, RequestId};
pub use layout::Layout;
pub use outboard_kernels::MAX_OUTPUTS;
pub use outboard_proto::{Access, WorkRequestId};
pub use pool::{Limits, RESERVED_SLOTS};
pub use time::Nanos;

/// Whether this build checks that all ranks post the same signatures, and enforces the deadlines of
/// collectives.
///
/// Only the cargo feature `unchecked` makes it false. That build exists to measure what the checks cost.
pub const CHECKS_ENABLED: bool = !cfg!(feature = "unchecked");
