//! Tries the product as others get it. The steps are the scripts in `tests/packages`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::Install;
use super::formats::Bundle;
use super::tree::{Built, put};
use crate::debian::{Arch, Archive};
use crate::glibc;
use crate::lab::{Guest, Plan};
use crate::tools::{cached, on_loopback, require, run, target_dir, workspace};

const INSTALLED_NEEDS: [(&str, &str); 5] = [
    ("pkg-config", "pkg-config"),
    ("cmake", "cmake"),
    ("make", "make"),
    ("c++", "g++"),
    ("valgrind", "valgrind"),
];

/// A small Debian with a service manager, and what the packages depend on.
const GUEST_ROOT: [&str; 15] = [
    "base-files",
    "base-passwd",
    "coreutils",
    "dash",
    "diffutils",
    "dpkg",
    "grep",
    "ibverbs-providers",
    "iproute2",
    "libc-bin",
    "libgcc-s1",
    "mount",
    "sed",
    "systemd",
    "util-linux",
];

/// Runs a script in an empty folder outside the checkout, without cargo's way to the libraries.
fn script(name: &str, prepare: impl FnOnce(&mut Command) -> &mut Command) -> Result<()> {
    let folder = TempDir::with_prefix("outboard-trial-")?;
    let mut command = Command::new(workspace().join("tests/packages").join(name));
    run(prepare(command.current_dir(&folder).env_remove("LD_LIBRARY_PATH")))
}

/// Builds and runs the C example against what `cargo xtask install` gives.
pub fn installed() -> Result<()> {
    require(&INSTALLED_NEEDS)?;
    let prefix = TempDir::with_prefix("outboard-prefix-")?;
    Install { prefix: prefix.path().into(), libdir: "lib".into(), features: String::new(), dev: true }
        .run()?;
    script("installed.sh", |script| script.arg(prefix.path()))
}

/// The same from this machine's packages in each format.
pub fn unpacked(packages: &[PathBuf]) -> Result<()> {
    require(&[&INSTALLED_NEEDS[..], &[("cpio", "cpio")]].concat())?;
    script("unpacked.sh", |script| script.args(packages))
}

/// Installs the .rpm files of any architecture into a root with the oldest glibc, and runs the product there.
pub fn with_oldest_glibc(arch: Arch, packages: &[PathBuf]) -> Result<()> {
    require(&[("rpm", "rpm"), ("ip", "iproute2"), ("qemu-aarch64-static", "qemu-user-static")])?;
    let folder = TempDir::with_prefix("outboard-trial-")?;
    let mut unshare = on_loopback("unshare");
    unshare.arg("--mount").arg(workspace().join("tests/packages/oldest-glibc.sh"));
    unshare.arg(glibc::sysroot(arch)?).arg(arch.machine()).args(packages);
    run(unshare.current_dir(&folder).env_remove("LD_LIBRARY_PATH"))
}

/// Installs the programs from the last commit by its URL, and builds a new crate on it.
pub fn from_git() -> Result<()> {
    script("from-git.sh", |script| script.arg(workspace()).env("CARGO_TARGET_DIR", target_dir()))
}

/// Installs the arm64 .deb files in a guest that has booted systemd.
pub(super) fn service(built: &Built<'_>, packages: &[PathBuf]) -> Result<()> {
    let root = cached("systemd-arm64", GUEST_ROOT, |root| {
        Archive::open(Arch::Arm64)?.unpack_with_dependencies(&GUEST_ROOT, root)?;
        for file in ["passwd", "group"] {
            fs::copy(root.join(format!("usr/share/base-passwd/{file}.master")), root.join("etc").join(file))?;
        }
        // An empty file says that this is not the first boot, which would ask questions.
        Ok(fs::write(root.join("etc/machine-id"), "")?)
    })?;
    let shared = TempDir::with_prefix_in("service-", target_dir())?;
    let folder = shared.path();
    for deb in packages.iter().filter(|file| file.extension().is_some_and(|kind| kind == "deb")) {
        put(deb, folder.join("first").join(deb.file_name().unwrap_or_default()), "644")?;
    }
    Bundle { name: "outboard-agent", arch: Arch::Arm64, revision: "2", built }.debs(folder)?;
    put("tests/packages/service.sh", folder.join("service.sh"), "755")?;
    compile_rank(&built.folder, &folder.join("rank"))?;

    let plan =
        Plan { arch: Arch::Arm64, node: 1, wire: None, folder, script: "./service.sh", interactive: false };
    ensure!(
        Guest::boot_systemd(&plan, &root)?.wait(Duration::from_mins(30))? == 0,
        "the service failed its test"
    );
    Ok(())
}

fn compile_rank(libraries: &Path, program: &Path) -> Result<()> {
    let mut cc = Command::new("aarch64-linux-gnu-gcc");
    cc.current_dir(workspace()).args([
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Ihost-lib/c/include",
        "tests/packages/rank.c",
    ]);
    cc.arg("-L").arg(libraries).args(["-loutboard", "-Wl,--allow-shlib-undefined", "-o"]);
    run(cc.arg(program))
}
