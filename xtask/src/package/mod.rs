//! `cargo xtask install` and `cargo xtask package`: the product as others get it.

mod formats;
mod notices;
mod symbols;
mod tree;
pub mod trials;

use std::path::{Component, Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Result, ensure};

use self::formats::Bundle;
pub use self::notices::third_party_notices;
use self::tree::{Built, Manual};
use crate::cross::{PRODUCT, Toolchain};
use crate::debian::Arch;
use crate::tools::{cargo, require, run, target_dir, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PACKAGES: [&str; 2] = ["outboard", "outboard-agent"];

/// The command that builds the product for this machine, and the folder where it will be.
fn native_build(dev: bool, features: &str) -> (Command, PathBuf) {
    let mut build = cargo("build");
    build.args(PRODUCT.iter().flat_map(|(package, _)| ["--package", package]));
    build.args(["--locked", "--features", features]).args((!dev).then_some("--release"));
    (build, target_dir().join(if dev { "debug" } else { "release" }))
}

/// Build the C library and both programs, and install them. DESTDIR is put before the prefix.
#[derive(clap::Args)]
pub struct Install {
    /// Where to install.
    #[arg(long, value_name = "FOLDER", default_value = "/usr/local")]
    prefix: PathBuf,
    /// The libraries' folder, inside the prefix.
    #[arg(long, value_name = "FOLDER", default_value = "lib")]
    libdir: PathBuf,
    /// Cargo features, such as verbs,doca.
    #[arg(long, default_value = "", hide_default_value = true)]
    features: String,
    /// Build without optimisation, which is quicker.
    #[arg(long)]
    dev: bool,
}

impl Install {
    pub fn run(self) -> Result<ExitCode> {
        let is_inside = self.libdir.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "--libdir is a folder inside the prefix, such as lib64");
        ensure!(!self.prefix.starts_with("~"), "the shell has not expanded the ~ in --prefix; write $HOME");
        let mut prefix = env::var_os("DESTDIR").unwrap_or_default();
        prefix.push(std::path::absolute(&self.prefix)?);
        let prefix = std::path::absolute(prefix)?;

        let (mut build, folder) = native_build(self.dev, &self.features);
        run(&mut build)?;
        let built = Built { manual: &Manual::new(&folder)?, folder };
        built.library(&prefix, &self.libdir)?;
        PACKAGES.iter().try_for_each(|name| built.program(name, &prefix))?;
        println!("installed in {}", prefix.display());
        Ok(ExitCode::SUCCESS)
    }
}

/// Write .deb files, .rpm files and tarballs to dist/.
#[derive(clap::Args)]
pub struct Package {
    /// Only for this architecture. The default is this machine's and the BlueField's.
    #[arg(long, value_enum)]
    arch: Option<Arch>,
    /// Build without optimisation, which is quicker.
    #[arg(long)]
    dev: bool,
    /// Then try them: the .rpm files with the oldest glibc, this machine's outside the checkout and in an
    /// upgrade of two guests with systemd, and the BlueField's in one such guest.
    #[arg(long)]
    test: bool,
}

impl Package {
    /// Everything, optimised and tried.
    pub const TRIED: Self = Self { arch: None, dev: false, test: true };

    pub fn run(self) -> Result<ExitCode> {
        require(&[("dpkg-deb", "dpkg"), ("rpmbuild", "rpm")])?;
        let dist = &workspace().join("dist");
        fs::create_dir_all(dist)?;
        let mut manual = None;
        for arch in Arch::wanted(self.arch)? {
            let folder = Toolchain::for_arch(arch, !self.dev)?.build()?;
            // The manual comes from a program that runs here, whichever packages are wanted.
            let manual = match &mut manual {
                Some(manual) => manual,
                none if arch == Arch::NATIVE => none.insert(Manual::new(&folder)?),
                none => none.insert(Manual::new(&Toolchain::for_arch(Arch::NATIVE, false)?.build()?)?),
            };
            let built = &Built { folder, manual };
            let files = write_all(arch, built, dist)?;
            if self.test {
                trials::with_oldest_glibc(arch, &files)?;
            }
            if self.test && arch == Arch::NATIVE {
                trials::unpacked(&files)?;
                trials::upgrade(built, &files)?;
            }
            if self.test && arch == Arch::Arm64 {
                trials::service(built, &files)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn write_all(arch: Arch, built: &Built<'_>, dist: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for name in PACKAGES {
        let bundle = Bundle { name, arch, revision: "1", built };
        files.extend([bundle.debs(dist)?, bundle.rpms(dist)?].concat());
        files.push(bundle.tarball(dist)?);
    }
    files.iter().for_each(|file| println!("{}", file.display()));
    Ok(files)
}
