//! `cargo xtask cross`: the build for a BlueField's Arm cores.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::debian::{Arch, Archive};
use crate::tools::{self, cached, read, require, run, target_dir, workspace};

const TARGET: &str = "aarch64-unknown-linux-gnu";

/// EL9's, the oldest among the BlueField images that are supported.
const NEWEST_GLIBC: (u32, u32) = (2, 34);

/// The toolchain for machines whose own has no standard library for the target.
const CONDA_RUST: &str = "1.94.0";

/// The programs and libraries of the product, by package.
pub const PRODUCT: [(&str, &str); 3] =
    [("outboard-cli", "outboard"), ("outboard-agent", "outboard-agent"), ("outboard-c", "liboutboard.so")];

/// The features of the packages.
pub const FEATURES: &str = "verbs,doca";

/// Build the agent, the command and the library for aarch64, with RDMA.
#[derive(clap::Args)]
pub struct Cross {
    /// Build without optimisation, which is quicker.
    #[arg(long)]
    dev: bool,
    /// Run the tests of the kernels, the engine and the simulator on an emulated Cortex-A72, instead of building.
    #[arg(long)]
    test: bool,
}

impl Cross {
    pub fn run(self) -> Result<ExitCode> {
        let toolchain = Toolchain::find(!self.dev)?;
        if self.test {
            toolchain.test(true)?;
        } else {
            toolchain.build()?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A compiler for aarch64, and the libraries to link with.
pub struct Toolchain {
    /// The folder of `cargo` and `rustc`, unless they are the ones in use.
    bin: Option<PathBuf>,
    sysroot: PathBuf,
    release: bool,
}

impl Toolchain {
    /// Finds or downloads what the build needs.
    pub fn find(release: bool) -> Result<Self> {
        require(&[
            ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
            ("/usr/aarch64-linux-gnu/include/stdio.h", "libc6-dev-arm64-cross"),
            tools::LIBCLANG,
        ])?;
        let libraries = read(Command::new("rustc").args(["--print", "target-libdir", "--target", TARGET]))?;
        let bin = if Path::new(libraries.trim()).exists() { None } else { Some(conda_rust()?.join("bin")) };
        let packages: Vec<&str> = include_str!("../../cross/sysroot.txt").split_whitespace().collect();
        let sysroot = cached("sysroot-arm64", &packages, |root| {
            Archive::open(Arch::Arm64)?.unpack_with_dependencies(&packages, root)
        })?;
        Ok(Self { bin, sysroot, release })
    }

    /// A cargo command for the target.
    pub fn cargo(&self, subcommand: &str) -> Command {
        let mut command = match &self.bin {
            None => tools::cargo(subcommand),
            Some(bin) => {
                let mut command = tools::cargo_at(&bin.join("cargo"), subcommand);
                command.env("RUSTC", bin.join("rustc")).env("RUSTDOC", bin.join("rustdoc"));
                command
            }
        };
        let sysroot = format!("--sysroot={}", self.sysroot.display());
        let flags = [
            format!("-Clink-arg={sysroot}"),
            format!("-L{}/usr/lib/aarch64-linux-gnu", self.sysroot.display()),
        ];
        command
            .arg("--config")
            .arg(workspace().join("cross/aarch64.toml"))
            .args(["--config", &format!("target.{TARGET}.rustflags={flags:?}")])
            .args(self.release.then_some("--release"))
            // Flags meant for this machine, such as its CPU, would replace the target's.
            .env_remove("RUSTFLAGS")
            .env_remove("CARGO_ENCODED_RUSTFLAGS")
            .env(format!("BINDGEN_EXTRA_CLANG_ARGS_{TARGET}"), format!("'{sysroot}'"))
            .env("QEMU_LD_PREFIX", &self.sysroot);
        command
    }

    /// Builds the product, checks it, and returns the folder that has it.
    pub fn build(&self) -> Result<PathBuf> {
        let packages = PRODUCT.iter().flat_map(|(package, _)| ["--package", package]);
        run(self.cargo("build").args(packages).args(["--features", FEATURES]))?;
        let folder = target_dir().join(TARGET).join(if self.release { "release" } else { "debug" });
        for file in PRODUCT.map(|(_, file)| folder.join(file)) {
            let needed = needed_glibc(&file)?;
            let needs = format!("{} needs glibc {}.{}", file.display(), needed.0, needed.1);
            ensure!(
                needed <= NEWEST_GLIBC,
                "{needs}, and some BlueField images have only {}.{}; build on Debian 12",
                NEWEST_GLIBC.0,
                NEWEST_GLIBC.1
            );
            println!("{needs}");
        }
        Ok(folder)
    }

    /// Runs the tests of the code whose results must not depend on the processor.
    /// The simulator's take minutes, so unless `all` is set only those of arithmetic run.
    pub fn test(&self, all: bool) -> Result<()> {
        require(&[("qemu-aarch64-static", "qemu-user-static")])?;
        let test = |targets: &[&str]| {
            let packages = ["outboard-kernels", "outboard-engine", "outboard-sim"];
            run(self.cargo("test").args(packages.iter().flat_map(|name| ["--package", name])).args(targets))
        };
        test(&["--lib", "--test", "main"])?;
        test(if all { &["--test", "sim"] } else { &["--test", "sim", "arithmetic::"] })
    }
}

fn conda_rust() -> Result<PathBuf> {
    let packages = [format!("rust={CONDA_RUST}"), format!("rust-std-{TARGET}={CONDA_RUST}")];
    tools::conda("rust", &packages)
        .with_context(|| format!("Rust has no library for aarch64; run `rustup target add {TARGET}`"))
}

/// The oldest glibc that can run a program or library, of any architecture.
pub fn needed_glibc(file: &Path) -> Result<(u32, u32)> {
    let versions = read(Command::new("readelf").arg("--version-info").arg(file))?;
    newest_glibc(&versions).context("readelf lists no glibc version")
}

/// The highest `GLIBC_x.y` in the output of `readelf --version-info`.
fn newest_glibc(versions: &str) -> Option<(u32, u32)> {
    let version = |word: &str| {
        let mut numbers = word.strip_prefix("GLIBC_")?.split('.').map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    };
    versions.split_whitespace().filter_map(version).max()
}

#[cfg(test)]
mod tests {
    #[test]
    fn glibc_versions_compare_as_numbers() {
        let listing =
            "Name: GLIBC_2.9  Flags: none\nName: GLIBC_2.34\nName: GLIBC_2.2.5 GLIBC_PRIVATE GCC_4.2.0";
        assert_eq!(super::newest_glibc(listing), Some((2, 34)));
        assert_eq!(super::newest_glibc("No version information found"), None);
    }
}
