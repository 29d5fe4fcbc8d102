//! The progress loop that joins the engine to host links and fabrics.
//!
//! One thread owns a [`Driver`] and calls [`Driver::turn`]: an agent's progress thread, a rank's own, or a rank
//! inside `test` and `wait`. Other threads reach it through a [`Handle`].

mod clients;
mod config;
mod driver;
mod handle;
mod io;
mod memory;
mod operator;
mod quota;
mod spin;
mod stats;
mod survey;
mod teams;
pub mod tuning;
mod wire;
mod workers;

pub use clients::Token;
pub use config::{Config, DEVICE_CHUNK_BYTES, DEVICE_POOL_BYTES, SetupError};
pub use driver::Driver;
pub use handle::{AttachError, FabricOffer, Handle};
pub use quota::Quota;
pub use spin::Spin;
pub use stats::Stats;
pub use teams::JoinError;
