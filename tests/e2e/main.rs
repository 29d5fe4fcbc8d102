//! Tests with real processes and sockets.
#![allow(unsafe_code)]

mod c;
mod cli;
mod collectives;
mod deploy;
#[cfg(feature = "doca")]
mod doca;
mod harness;
mod mistakes;
mod offload;
mod operators;
mod requests;
mod security;
mod teams;
mod tuning;
