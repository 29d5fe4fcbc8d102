//! The byte layouts and the control API of outboard.
//!
//! This crate is internal to outboard, and is published only because the crate `outboard` depends on it. Its Rust
//! interface may change in any release, except for the items that `outboard` re-exports.
//!
//! Records on the path of a collective are fixed-size and little-endian. Records off that path (faults,
//! team descriptions) are [postcard](https://postcard.jamesmunns.com/wire-format) encodings, whose enums
//! only ever gain variants at the end. [`PROTOCOL`] versions both.

mod completion;
#[cfg(feature = "control")]
pub mod control;
#[cfg(feature = "control")]
mod credentials;
mod descriptor;
mod fabric;
mod fault;
mod names;
mod signature;
mod team;
mod tuning;
mod units;

pub use completion::{
    Completion, CompletionStatus, HandoverNotice, PayloadCounts, QuiesceReport, ShrinkReport,
};
#[cfg(feature = "control")]
pub use credentials::{Credentials, FABRIC_KEY_LABEL, Role};
pub use descriptor::{
    Access, BufferRef, DETACHED_CLOSE, Descriptor, Extent, Head, INLINE_BYTES, MAX_JOIN_BYTES, MemoryKind,
    Opcode, REQUEST_SLOTS,
};
pub use fabric::{FrameKind, HANDOVER_TAG, Header, MESSAGE_BYTES, RemoteDescriptor, Seq, WorkRequestId};
pub use fault::{Fault, Field, Misuse, Ranks};
pub use names::{Algorithm, Collective, DataType, Op};
pub use signature::{MAX_RADIX, Signature, WireSignature};
pub use team::{AgentId, MAX_RANKS, NodeSpec, SpecError, TeamId, TeamSpec};
pub use tuning::{Rule, Tuning};
pub use units::{SizeError, format_bytes, parse_bytes};

/// The version of every layout in this crate, and of the schedules and the built-in table that agents must share.
pub const PROTOCOL: u32 = 1;

/// The oldest [`PROTOCOL`] of a library that an agent still serves.
///
/// Hosts and cards are upgraded on different days, so raising `PROTOCOL` does not raise this. The agent must then go on
/// accepting the older layouts, which `cargo xtask full release` checks with the released library.
pub const OLDEST_PROTOCOL: u32 = 1;
const _: () = assert!(OLDEST_PROTOCOL <= PROTOCOL);

// The layouts use native integers, and sizes are converted between `u64` and `usize` freely.
const _: () = assert!(cfg!(target_endian = "little") && size_of::<usize>() == 8);
