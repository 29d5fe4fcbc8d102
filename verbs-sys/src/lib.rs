//! The parts of libibverbs that outboard calls. This crate is not a public interface.
//!
//! The library is loaded at run time, and its ABI is declared here. So one build, such as the Python wheel, starts on a
//! machine without libibverbs and uses RDMA on a machine with it, and building needs neither headers nor libclang.
//! `cargo xtask ci verbs-header` compares every declaration with the installed `infiniband/verbs.h`.
//!
//! The names are the C names, and the manual pages of rdma-core document them.
#![allow(unsafe_code, missing_docs, non_camel_case_types)]

mod functions;
#[cfg(test)]
mod header;
mod types;

pub use functions::*;
pub use types::*;
