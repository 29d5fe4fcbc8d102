//! Programs and files of the first release must keep working with today's tree.
//!
//! `cargo xtask full release` builds that release and runs these tests, which are part of the `e2e` test program.

mod files;
mod programs;

use std::env;
use std::path::{Path, PathBuf};

use crate::harness::OUTBOARD;

/// A path in the release's folder, which has `source`, `bin/outboard` and `lib/liboutboard.so.1`.
fn released(path: &str) -> PathBuf {
    let folder = env::var_os("OUTBOARD_TEST_RELEASE").expect("run this by `cargo xtask full release`");
    Path::new(&folder).join(path)
}

/// The folder with today's programs and libraries.
fn current_build() -> &'static Path {
    Path::new(OUTBOARD).parent().unwrap()
}
