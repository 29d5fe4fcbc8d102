//! Owning types over DOCA. Each holds what it was made from, so they can be dropped in any order.
#![allow(unsafe_code)]

/// Calls a function that returns a `doca_error_t`. A last argument of `_` stands for its output.
macro_rules! call {
    ($library:ident . $function:ident ( $($argument:expr,)* ; _ )) => {{
        let mut output = std::mem::zeroed();
        call!($library.$function($($argument,)* &raw mut output)).map(|()| output)
    }};
    ($library:ident . $function:ident ( $($argument:expr),* $(,)? )) => {
        super::status(stringify!($function), api().$library.$function($($argument),*))
    };
}

#[cfg(feature = "verbs")]
mod bridge;
mod comch;
mod device;
mod dma;
mod engine;
mod log;
mod map;

use std::ffi::CStr;
use std::io;

#[cfg(feature = "verbs")]
pub(crate) use bridge::Bridge;
pub(super) use comch::{Comch, ComchEvent, ConnectionId};
pub use device::describe;
pub(super) use device::{OpenDevice, Side};
pub(super) use dma::Dma;
use doca_sys::{Api, DOCA_ERROR_INVALID_VALUE, DOCA_SUCCESS, doca_error_t};
pub(super) use map::MemoryMap;

/// The libraries, for code that has an [`OpenDevice`].
#[inline]
fn api() -> &'static Api {
    Api::get().expect("a device has been opened")
}

#[inline]
fn status(function: &str, code: doca_error_t) -> io::Result<()> {
    if code == DOCA_SUCCESS { Ok(()) } else { Err(failure(function, code)) }
}

#[cold]
fn failure(what: &str, code: doca_error_t) -> io::Error {
    // SAFETY: it returns a static string for any code.
    let name = unsafe { CStr::from_ptr(api().common.doca_error_get_name(code)) }.to_string_lossy();
    let kind =
        if code == DOCA_ERROR_INVALID_VALUE { io::ErrorKind::InvalidInput } else { io::ErrorKind::Other };
    let last_line = log::forward().map_or(String::new(), |line| format!(", after logging {line:?}"));
    io::Error::new(kind, format!("{what} failed with {name}{last_line}"))
}
