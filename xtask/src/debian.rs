//! Unpacks Debian packages of any architecture into a folder, without root and without installing them.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::tools::{read, require, run};

/// An architecture that the project runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Arch {
    /// x86-64, as in a host.
    Amd64,
    /// aarch64, as in a BlueField.
    Arm64,
}

impl Arch {
    /// This machine's.
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// Debian's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// The kernel's name for it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// The name of a program of GCC or binutils for it, such as `strip`.
    pub fn tool(self, name: &str) -> String {
        format!("{}-linux-gnu-{name}", self.machine())
    }

    /// The architectures to build for: `only`, or else this machine's and the BlueField's.
    pub fn wanted(only: Option<Self>) -> Result<Vec<Self>> {
        ensure!(only != Some(Self::Amd64) || Self::NATIVE == Self::Amd64, "build for amd64 on amd64");
        let mut all = only.map_or(vec![Self::NATIVE, Self::Arm64], |only| vec![only]);
        all.dedup();
        Ok(all)
    }
}

/// The machine's package sources, seen through a private apt state in which nothing is installed.
pub struct Archive {
    arch: Arch,
    state: TempDir,
}

impl Archive {
    /// Downloads the package lists for `arch`.
    pub fn open(arch: Arch) -> Result<Self> {
        require(&[("apt-get", "apt"), ("dpkg-deb", "dpkg")])
            .context("the lab takes its files from Debian; use a Debian 12 container")?;
        let archive = Self { arch, state: TempDir::with_prefix("outboard-apt-")? };
        fs::create_dir_all(archive.state.path().join("lists/partial"))?;
        run(archive.apt("apt-get").args(["-qq", "update"]))?;
        Ok(archive)
    }

    fn apt(&self, program: &str) -> Command {
        let (arch, state) = (self.arch.name(), self.state.path().display());
        let mut command = Command::new(program);
        for option in [
            format!("APT::Architecture={arch}"),
            format!("APT::Architectures={arch}"),
            format!("Dir::State::Lists={state}/lists"),
            format!("Dir::Cache={state}"),
            "Dir::State::status=/dev/null".into(),
            "Debug::NoLocking=true".into(),
            // Root would otherwise download as a user that cannot write to the private state.
            "APT::Sandbox::User=root".into(),
        ] {
            command.args(["-o", &option]);
        }
        command
    }

    /// The package of the newest long-term kernel.
    pub fn kernel(&self) -> Result<String> {
        let arch = self.arch.name();
        // Debian 12 offers 6.12 beside its default 6.1, whose Soft-RoCE driver lacks many fixes.
        let names = [format!("linux-image-6.12-{arch}"), format!("linux-image-{arch}")];
        let depends = read(self.apt("apt-cache").arg("depends").args(&names))?;
        let kernel = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        kernel.map(Into::into).with_context(|| format!("apt has no {}; the lab needs Debian", names[1]))
    }

    /// Unpacks `packages` alone into `root`.
    pub fn unpack(&self, packages: &[&str], root: &Path) -> Result<()> {
        let debs = TempDir::new_in(&self.state)?;
        run(self.apt("apt-get").args(["-qq", "download"]).args(packages).current_dir(&debs))?;
        extract(debs.path(), root)
    }

    /// Unpacks `packages` and all that they depend on into `root`.
    pub fn unpack_with_dependencies(&self, packages: &[&str], root: &Path) -> Result<()> {
        let debs = TempDir::new_in(&self.state)?;
        fs::create_dir(debs.path().join("partial"))?;
        run(self
            .apt("apt-get")
            .args(["-o", &format!("Dir::Cache::archives={}", debs.path().display())])
            .args(["-qq", "install", "--download-only", "--no-install-recommends"])
            .args(packages)
            .stdout(Stdio::null()))?;
        extract(debs.path(), root)
    }
}

fn extract(debs: &Path, root: &Path) -> Result<()> {
    fs::create_dir_all(root)?;
    for entry in fs::read_dir(debs)? {
        let deb = entry?.path();
        if deb.extension().is_some_and(|extension| extension == "deb") {
            run(Command::new("dpkg-deb").arg("--extract").args([&deb, root]))?;
            record(&deb, &root.join("var/lib/dpkg"))?;
        }
    }
    keep_links_inside(root, Path::new("."))
}

/// Enters a package in dpkg's database, so that packages which depend on it can be installed in the tree.
fn record(deb: &Path, database: &Path) -> Result<()> {
    let control = read(Command::new("dpkg-deb").arg("--field").arg(deb))?;
    let name = control.lines().find_map(|line| line.strip_prefix("Package: ")).context("no package name")?;
    fs::create_dir_all(database.join("info"))?;
    fs::write(database.join(format!("info/{name}.list")), "")?;
    let mut status = fs::File::options().create(true).append(true).open(database.join("status"))?;
    Ok(writeln!(status, "{control}Status: install ok installed\n")?)
}

/// Makes the absolute links under `folder` relative, so that they hold with or without a chroot.
/// `to_root` leads from `folder` to the top of the tree.
fn keep_links_inside(folder: &Path, to_root: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let (path, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
        if kind.is_dir() {
            keep_links_inside(&path, &to_root.join(".."))?;
        } else if kind.is_symlink()
            && let Ok(target) = fs::read_link(&path)?.strip_prefix("/")
        {
            fs::remove_file(&path)?;
            symlink(to_root.join(target), &path)?;
        }
    }
    Ok(())
}
