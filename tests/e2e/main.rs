//! Tests with real processes and sockets.
#![allow(unsafe_code)]

mod cli;
mod collectives;
mod harness;
mod offload;
mod security;
mod tuning;
