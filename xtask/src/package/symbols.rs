//! Moves a package's debug information to a package of its own.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::tree::files;
use crate::debian::Arch;
use crate::tools::{read, run};

/// Takes the debug information out of every program and library under `root`, and leaves the names of their functions.
/// It goes to `debug_root`, at the paths where debuggers and profilers look it up by build id. That of a static library
/// is dropped, since it has no build id.
pub fn split(arch: Arch, root: &Path, debug_root: &Path) -> Result<()> {
    for file in files(root)?.into_iter().map(|file| root.join(file)) {
        let mut magic = Vec::new();
        File::open(&file)?.take(4).read_to_end(&mut magic)?;
        if magic == b"\x7fELF" {
            let notes = read(Command::new("readelf").arg("--notes").arg(&file).env("LC_ALL", "C"))?;
            let id = notes.lines().find_map(|line| line.trim().strip_prefix("Build ID: "));
            let (start, rest) =
                id.with_context(|| format!("{} has no build id", file.display()))?.split_at(2);
            let folder = debug_root.join("usr/lib/debug/.build-id").join(start);
            run(Command::new("install").arg("--directory").arg(&folder))?;
            let debug = folder.join(format!("{rest}.debug"));
            run(Command::new(arch.tool("objcopy")).arg("--only-keep-debug").args([&file, &debug]))?;
            fs::set_permissions(debug, fs::Permissions::from_mode(0o644))?;
        } else if magic != b"!<ar" {
            continue;
        }
        run(Command::new(arch.tool("strip")).arg("--strip-debug").arg(&file))?;
    }
    Ok(())
}
