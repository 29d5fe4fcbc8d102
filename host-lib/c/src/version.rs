//! The library's version.

use std::ffi::c_char;

/// The release of this header: major * 1000000 + minor * 1000 + patch.
pub const OUTBOARD_VERSION: u32 = 1000;

/// The release of the library that is loaded, in the form of OUTBOARD_VERSION.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_version() -> u32 {
    OUTBOARD_VERSION
}

/// The release of the library that is loaded, as text such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn outboard_version_string() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
