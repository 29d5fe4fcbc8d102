//! The C interface: `liboutboard.so` and `liboutboard.a`. `include/outboard.h` is made from this source.
//!
//! Each exported function trusts its caller for the rules at the top of that header, and for nothing else: it takes
//! C's enums as integers, checks for null, and runs inside [`status::guard`], which stops a panic.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

// The header lists things in the order of these modules.
mod version;

mod status;

mod names;

mod context;

mod buffer;

mod team;

mod recovery;

mod call;

mod request;

mod arguments;
