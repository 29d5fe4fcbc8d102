//! Moves bytes: between a rank and its agent over a [host link](link), and between agents over a [fabric].
//!
//! This crate is internal to outboard and is not an interface: its names and signatures may change in any release.

pub mod allocator;
pub mod backoff;
pub mod cores;
mod device_thread;
pub mod direct;
pub mod fabric;
pub mod fork;
mod handle;
pub mod link;
pub mod local_peer;
mod memory;
pub mod thread;
pub mod verbs;

pub use handle::{AccessGuard, KeyedRange, MemoryHandle, Permission};
pub use memory::{HUGE_PAGE_BYTES, Mapping, Span};
