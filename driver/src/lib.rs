//! The progress loop that joins the engine to host links and fabrics.
//!
//! This crate is internal to outboard and is not an interface: its names and signatures may change in any release.
//!
//! One thread owns a [`Driver`] and calls [`Driver::progress`]. It is an agent's progress thread, a progress thread
//! inside a rank, or a rank that is inside `test` or `wait`. Other threads reach the driver through a [`Handle`].
//!
//! The driver does the I/O, and the engine makes the decisions. Descriptors enter in `descriptors`, what the fabrics
//! report enters in `fabrics`, and all that the engine asks for is carried out in `io`. The only `unsafe` code is in
//! `memory::access`.

mod affinity;
mod buffers;
mod clients;
mod config;
mod descriptors;
mod direct;
mod driver;
mod fabrics;
mod handle;
mod handover;
mod io;
mod joining;
mod memory;
mod operator;
mod poller;
mod process_copies;
mod quota;
mod stats;
mod survey;
mod team_handles;
mod teams;
pub mod tuning;
mod watchdog;
mod workers;

pub use clients::Token;
pub use config::{Config, LaterFabrics, SetupError};
pub use driver::Driver;
pub use handle::{AttachError, FabricOffer, Handle};
pub use handover::{HandoverLimits, HandoverState};
pub use joining::CONNECTION_CHECK_TIMEOUT;
pub use quota::Quota;
pub use stats::Stats;
pub use teams::JoinTeamError;
