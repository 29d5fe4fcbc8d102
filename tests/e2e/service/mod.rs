//! The agent as a service that many jobs share for months.

mod config;
mod isolation;
mod log;
mod memory;
mod reload;
