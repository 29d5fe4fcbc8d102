//! Gives the shared library its soname.

use std::env;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

/// The number changes only if a program built for an earlier release could break.
const SONAME: &str = "liboutboard.so.1";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The library's threads may outlive a `dlclose`, so it is never unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME},-z,nodelete");
    // The loader looks for the soname, so this lets programs run against the build folder, as with CMake or libtool.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    if let Some(folder) = out.ancestors().nth(3) {
        symlink("liboutboard.so", folder.join(SONAME)).ok();
    }
}
