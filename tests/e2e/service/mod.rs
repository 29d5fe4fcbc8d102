//! The agent as a service that many jobs share for months.

mod config;
pub mod handover;
pub mod isolation;
mod log;
mod memory;
mod reload;
