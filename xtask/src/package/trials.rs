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
use crate::lab::{Guest, Plan, Wire};
use crate::tools::{cached, on_loopback, read, require, run, target_dir, workspace};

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

const GUEST_TIME: Duration = Duration::from_mins(30);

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

/// The files of a guest that boots systemd, and has the packages `extra` too.
fn systemd_root(arch: Arch, extra: &[&str]) -> Result<PathBuf> {
    let packages = [&GUEST_ROOT, extra].concat();
    cached(&format!("systemd-{}", arch.name()), &packages, |root| {
        Archive::open(arch)?.unpack_with_dependencies(&packages, root)?;
        for file in ["passwd", "group"] {
            fs::copy(root.join(format!("usr/share/base-passwd/{file}.master")), root.join("etc").join(file))?;
        }
        // An empty file says that this is not the first boot, which would ask questions.
        Ok(fs::write(root.join("etc/machine-id"), "")?)
    })
}

/// A folder to share with guests. It has `script`, the .deb files in `first`, and a later revision of the agent's.
fn guest_folder(arch: Arch, built: &Built<'_>, packages: &[PathBuf], script: &str) -> Result<TempDir> {
    let shared = TempDir::with_prefix_in("service-", target_dir())?;
    let folder = shared.path();
    for deb in packages.iter().filter(|file| file.extension().is_some_and(|kind| kind == "deb")) {
        put(deb, folder.join("first").join(deb.file_name().unwrap_or_default()), "644")?;
    }
    Bundle { name: "outboard-agent", arch, revision: "2", built }.debs(folder)?;
    for name in [script, "guest.sh"] {
        put(Path::new("tests/packages").join(name), folder.join(name), "755")?;
    }
    Ok(shared)
}

/// Installs the arm64 .deb files in a guest that has booted systemd.
pub(super) fn service(built: &Built<'_>, packages: &[PathBuf]) -> Result<()> {
    let (arch, root) = (Arch::Arm64, systemd_root(Arch::Arm64, &[])?);
    let shared = guest_folder(arch, built, packages, "service.sh")?;
    let folder = shared.path();
    run(with_library(&mut compiler("aarch64-linux-gnu-gcc", "rank.c", &folder.join("rank")), built))?;

    let plan = Plan { arch, node: 1, wire: None, folder, script: "./service.sh", interactive: false };
    ensure!(Guest::boot_systemd(&plan, &root)?.wait(GUEST_TIME)? == 0, "the service failed its test");
    Ok(())
}

/// Upgrades this machine's .deb files in two such guests in turn, while jobs run on both.
pub(super) fn upgrade(built: &Built<'_>, packages: &[PathBuf]) -> Result<()> {
    require(&[("mpicc.openmpi", "libopenmpi-dev")])?;
    let (arch, root) = (Arch::NATIVE, systemd_root(Arch::NATIVE, &["openmpi-bin"])?);
    let shared = guest_folder(arch, built, packages, "upgrade.sh")?;
    let folder = shared.path();
    run(with_library(&mut compiler("cc", "steady.c", &folder.join("steady")), built))?;
    run(compiler("mpicc.openmpi", "steady.c", &folder.join("steady-mpi")).arg("-DWITH_MPI"))?;
    read(Command::new(built.folder.join("outboard")).arg("credentials").arg(folder.join("keys")))?;

    let sockets = TempDir::with_prefix("outboard-wire-")?;
    let wire = sockets.path().join("wire");
    let boot = |node, wire| {
        let script = &format!("./upgrade.sh {node}");
        Guest::boot_systemd(&Plan { arch, node, wire: Some(wire), folder, script, interactive: false }, &root)
    };
    let _second = boot(2, Wire::Listen(&wire))?;
    ensure!(boot(1, Wire::Connect(&wire))?.wait(GUEST_TIME)? == 0, "a job did not survive the upgrade");
    Ok(())
}

/// The command that compiles `source`, from `tests/packages`, to `program`.
fn compiler(name: &str, source: &str, program: &Path) -> Command {
    let mut cc = Command::new(name);
    cc.current_dir(workspace()).args(["-O1", "-Wall", "-Wextra", "-Werror", "-o"]).arg(program);
    cc.arg(Path::new("tests/packages").join(source));
    cc
}

fn with_library<'a>(cc: &'a mut Command, built: &Built<'_>) -> &'a mut Command {
    cc.args(["-Ihost-lib/c/include", "-L"])
        .arg(&built.folder)
        .args(["-loutboard", "-Wl,--allow-shlib-undefined"])
}
