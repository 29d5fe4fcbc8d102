//! Tests with real processes and sockets.
#![allow(unsafe_code)]

mod advise;
mod buffers;
mod c;
mod cli;
mod collectives;
mod compare;
mod deploy;
#[cfg(feature = "verbs")]
mod direct;
#[cfg(feature = "doca")]
mod doca;
mod doctor;
mod failures;
mod harness;
mod hostile;
#[cfg(feature = "verbs")]
#[path = "../lab/e2e/mod.rs"]
mod lab;
mod launchers;
mod memory;
mod mistakes;
mod node_stage;
mod offload;
mod operators;
mod quotas;
#[path = "../release/mod.rs"]
mod release;
mod requests;
mod security;
mod service;
mod soak;
mod teams;
mod tuning;
#[cfg(feature = "verbs")]
#[path = "../verbs/mod.rs"]
mod verbs;
mod wait_any;
