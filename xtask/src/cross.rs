//! `cargo xtask cross`, the build for a BlueField's Arm cores, and the toolchain that the packages and wheels share with
//! it.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::debian::Arch;
use crate::glibc;
use crate::tools::{self, read, require, run, target_dir};

/// Where Debian keeps the libraries with which the emulator runs programs for aarch64.
const ARM_LIBRARIES: &str = "/usr/aarch64-linux-gnu";

/// The toolchain for machines whose own has no standard library for the target.
const CONDA_RUST: &str = "1.94.0";

/// The programs and libraries of the product, by package.
pub const PRODUCT: [(&str, &str); 4] = [
    ("outboard-cli", "outboard"),
    ("outboard-agent", "outboard-agent"),
    ("outboard-c", "liboutboard.so"),
    ("outboard-mpi", "liboutboard_mpi.so"),
];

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

/// A compiler whose programs run on any processor of an architecture, and with [`glibc::OLDEST`].
pub struct Toolchain {
    arch: Arch,
    /// The folder of `cargo` and `rustc`, unless they are the ones in use.
    bin: Option<PathBuf>,
    sysroot: PathBuf,
    release: bool,
}

impl Toolchain {
    /// Finds or downloads what the build for aarch64 needs.
    pub fn find(release: bool) -> Result<Self> {
        Self::for_arch(Arch::Arm64, release)
    }

    /// Finds or downloads what the build for `arch` needs.
    pub fn for_arch(arch: Arch, release: bool) -> Result<Self> {
        require(&[tools::LIBCLANG])?;
        if arch != Arch::NATIVE {
            require(&[
                ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
                ("/usr/aarch64-linux-gnu/include/stdio.h", "libc6-dev-arm64-cross"),
            ])?;
        }
        let mut toolchain = Self { arch, bin: None, sysroot: glibc::sysroot(arch)?, release };
        let target = toolchain.target();
        let libraries = read(Command::new("rustc").args(["--print", "target-libdir", "--target", &target]))?;
        if !Path::new(libraries.trim()).exists() {
            toolchain.bin = Some(conda_rust(&target)?.join("bin"));
        }
        Ok(toolchain)
    }

    /// Rust's name for the target.
    pub fn target(&self) -> String {
        format!("{}-unknown-linux-gnu", self.arch.machine())
    }

    /// Makes every cargo that `command` runs build with this toolchain.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let (target, sysroot) = (self.target(), self.sysroot.display());
        // These replace any flags that are meant for this machine, such as its CPU. Rust's default for aarch64 is
        // Armv8.0, and the Cortex-A72 of BlueField-1 and -2 has nothing newer. Frame pointers are for perf.
        let flags = [
            "-Cforce-frame-pointers=yes".into(),
            format!("-Clink-arg=--sysroot={sysroot}"),
            // Debian's gcc looks for start-up files and libraries in its own folders first, even with a sysroot.
            format!("-Clink-arg=-B{sysroot}/usr/lib64"),
            format!("-Clink-arg=-L{sysroot}/usr/lib64"),
        ];
        let prefix = format!("CARGO_TARGET_{}", target.to_uppercase().replace('-', "_"));
        command
            .env("CARGO_BUILD_TARGET", &target)
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env(format!("BINDGEN_EXTRA_CLANG_ARGS_{target}"), format!("'--sysroot={sysroot}'"))
            .env("STRIP", self.arch.tool("strip"));
        if self.arch != Arch::NATIVE {
            command
                .env(format!("{prefix}_LINKER"), self.arch.tool("gcc"))
                .env(format!("{prefix}_RUNNER"), "qemu-aarch64-static -cpu cortex-a72")
                .env("QEMU_LD_PREFIX", ARM_LIBRARIES);
        }
        if let Some(bin) = &self.bin {
            command.envs(["cargo", "rustc", "rustdoc"].map(|name| (name.to_uppercase(), bin.join(name))));
        }
        command
    }

    /// A cargo command for the target.
    pub fn cargo(&self, subcommand: &str) -> Command {
        let mut command = match &self.bin {
            None => tools::cargo(subcommand),
            Some(bin) => tools::cargo_at(&bin.join("cargo"), subcommand),
        };
        self.configure(&mut command).args(self.release.then_some("--release"));
        command
    }

    /// Builds the product, checks it, and returns the folder that has it.
    pub fn build(&self) -> Result<PathBuf> {
        let packages = PRODUCT.iter().flat_map(|(package, _)| ["--package", package]);
        run(self.cargo("build").args(packages).args(["--locked", "--features", FEATURES]))?;
        let folder = target_dir().join(self.target()).join(if self.release { "release" } else { "debug" });
        PRODUCT.iter().try_for_each(|(_, file)| glibc::check(&folder.join(file)))?;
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

fn conda_rust(target: &str) -> Result<PathBuf> {
    let packages = [format!("rust={CONDA_RUST}"), format!("rust-std-{target}={CONDA_RUST}")];
    tools::conda("rust", &packages)
        .with_context(|| format!("Rust has no library for {target}; run `rustup target add {target}`"))
}
