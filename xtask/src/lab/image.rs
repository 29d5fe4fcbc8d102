//! What a guest boots from: Debian's kernel, the modules that it needs, and a root file system.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::debian::{Arch, Archive};
use crate::tools::{cached, path_with_sbin, read, require, run};

/// Soft-RoCE asks for `crc32_generic` at run time, so it is not among its dependencies.
const MODULES: [&str; 11] = [
    "virtio_pci",
    "virtio_net",
    "9pnet_virtio",
    "9p",
    "overlay",
    "crc32_generic",
    "rdma_rxe",
    "rdma_ucm",
    "dummy",
    "veth",
    "sch_netem",
];

/// The user space of a guest that cannot run this machine's own.
const FOREIGN_ROOT: [&str; 6] =
    ["busybox-static", "dash", "ibverbs-providers", "ibverbs-utils", "iproute2", "libgcc-s1"];

/// The files of one architecture's guests.
pub struct Image {
    pub kernel: PathBuf,
    /// The part of the initial file system that is the same for every boot.
    pub initrd: PathBuf,
    /// What the guest sees as `/`. Its writes there stay in its own memory.
    pub root: PathBuf,
}

impl Image {
    /// Finds the image in the cache, or makes it.
    pub fn get(arch: Arch) -> Result<Self> {
        let native = arch == Arch::NATIVE;
        let folder = cached(&format!("guest-{}", arch.name()), (MODULES, FOREIGN_ROOT, native), |folder| {
            require(&[("depmod", "kmod"), ("xz", "xz-utils")])?;
            let archive = Archive::open(arch)?;
            let unpacked = folder.join("unpacked");
            archive.unpack(&[&archive.kernel()?, "busybox-static"], &unpacked)?;
            take_boot_files(&unpacked, folder)?;
            fs::remove_dir_all(unpacked)?;
            if !native {
                archive.unpack_with_dependencies(&FOREIGN_ROOT, &folder.join("root"))?;
            }
            Ok(())
        })?;
        let root = if native { "/".into() } else { folder.join("root") };
        Ok(Self { kernel: folder.join("vmlinuz"), initrd: folder.join("initrd"), root })
    }
}

fn take_boot_files(unpacked: &Path, folder: &Path) -> Result<()> {
    // Debian 13 has moved the kernel's modules and busybox under /usr.
    let base = if unpacked.join("lib/modules").exists() { unpacked.into() } else { unpacked.join("usr") };
    let version = fs::read_dir(base.join("lib/modules"))?.next().context("the kernel has no modules")??;
    let version = version.file_name();
    fs::rename(unpacked.join(format!("boot/vmlinuz-{}", version.display())), folder.join("vmlinuz"))?;

    let initrd = folder.join("initrd");
    fs::create_dir_all(initrd.join("modules"))?;
    fs::copy(base.join("bin/busybox"), initrd.join("busybox"))?;

    let kmod = |program: &str| {
        let mut command = Command::new(program);
        command.env("PATH", path_with_sbin());
        command
    };
    run(kmod("depmod").arg("--basedir").arg(&base).arg(&version))?;
    let mut modprobe = kmod("modprobe");
    modprobe.arg("--dirname").arg(&base).arg("--set-version").arg(&version);
    let plan = read(modprobe.args(["--config", "/dev/null", "--show-depends", "--all"]).args(MODULES))?;
    let mut taken = Vec::new();
    for module in plan.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
        if !taken.contains(&module) {
            let plain = fs::File::create(initrd.join(format!("modules/{:02}.ko", taken.len())))?;
            run(Command::new("xz").args(["--decompress", "--stdout", "--force", module]).stdout(plain))?;
            taken.push(module);
        }
    }
    Ok(())
}
