//! The parts of NVIDIA DOCA that outboard calls.
//!
//! This crate is internal to outboard and is not an interface: its names and signatures may change in any release.
//!
//! The libraries are loaded at run time, so a program builds without the SDK and runs without DOCA.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

pub use self::generated::*;

#[allow(missing_docs, non_camel_case_types, unsafe_op_in_unsafe_fn, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/types.rs"));
    include!(concat!(env!("OUT_DIR"), "/Common.rs"));
    include!(concat!(env!("OUT_DIR"), "/Comch.rs"));
    include!(concat!(env!("OUT_DIR"), "/Dma.rs"));
    include!(concat!(env!("OUT_DIR"), "/Experimental.rs"));
}

/// The three libraries, all of one major version. They are never unloaded.
pub struct Api {
    /// `libdoca_common`.
    pub common: Common,
    /// `libdoca_comch`.
    pub comch: Comch,
    /// `libdoca_dma`.
    pub dma: Dma,
    /// The functions of `libdoca_common` that a release may lack. Call one only if its field is `Ok`.
    pub experimental: Experimental,
    /// The release, or the library's name if it does not say.
    pub version: String,
}

impl Api {
    /// Loads the libraries the first time, or says why they cannot be used.
    pub fn get() -> Result<&'static Self, &'static str> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, String> {
        let sdk = format!("/opt/mellanox/doca/lib/{}-linux-gnu/", std::env::consts::ARCH);
        let mut first_error = None;
        for folder in ["", &sdk, "/opt/mellanox/doca/lib64/"] {
            for suffix in [".so.3", ".so.2", ".so"] {
                let file = |name: &str| format!("{folder}libdoca_{name}{suffix}");
                // SAFETY: these are DOCA's libraries, whose initialisers need nothing from the caller.
                match unsafe { libloading::Library::new(file("common")) } {
                    Ok(common) => {
                        return Self::bind(common, &file).map_err(|error| {
                            format!("this DOCA cannot be used ({error}); install 2.9 to 3.x")
                        });
                    }
                    Err(error) => drop(first_error.get_or_insert(error.to_string())),
                }
            }
        }
        Err(format!(
            "DOCA is not installed ({}); install its runtime, 2.9 to 3.x, or name its folder in LD_LIBRARY_PATH",
            first_error.unwrap_or_default()
        ))
    }

    fn bind(common: libloading::Library, file: &dyn Fn(&str) -> String) -> Result<Self, libloading::Error> {
        // SAFETY: the header gives each function its real type. The version's call is experimental, so it may
        // be absent; it returns a static string.
        unsafe {
            let version = common.get::<unsafe extern "C" fn() -> *const c_char>(b"doca_version_runtime");
            let version = version.map(|call| CStr::from_ptr(call()).to_string_lossy().into());
            Ok(Self {
                version: version.unwrap_or_else(|_| file("common")),
                common: Common::from_library(common)?,
                comch: Comch::new(file("comch"))?,
                dma: Dma::new(file("dma"))?,
                experimental: Experimental::new(file("common"))?,
            })
        }
    }
}
