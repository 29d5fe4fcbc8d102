//! Builds wheels through pip, as `pip install` would.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use super::Environment;
use crate::cross::{FEATURES, Toolchain};
use crate::debian::Arch;
use crate::glibc;
use crate::package::third_party_notices;
use crate::tools::{run, target_dir, without_cargo_variables, workspace};

const LARGEST_BYTES: u64 = 20_000_000;

/// How a wheel's Rust code is compiled.
#[derive(Clone, Copy)]
pub enum Profile {
    Debug,
    Release,
}

/// Build the Python wheels to hand out, with RDMA and DOCA, into `dist`.
#[derive(clap::Args, Default)]
pub struct Wheel {
    /// Only for this architecture. The default is this machine's and the BlueField's.
    #[arg(long, value_enum)]
    arch: Option<Arch>,
    /// Build without optimisation, which is quicker.
    #[arg(long)]
    dev: bool,
}

impl Wheel {
    pub fn run(self) -> Result<ExitCode> {
        // Maturin installs this folder under the environment's prefix.
        let notices = workspace().join("target/wheel-data/data/share/doc/outboard");
        fs::create_dir_all(&notices)?;
        fs::write(notices.join("third-party.txt"), third_party_notices(&["outboard-python"])?)?;
        fs::create_dir_all(workspace().join("dist"))?;
        let (environment, (major, minor)) = (Environment::conda_forge()?, glibc::OLDEST);
        for arch in Arch::wanted(self.arch)? {
            let toolchain = Toolchain::for_arch(arch, !self.dev)?;
            // The check fails if any file of the wheel needs a newer glibc, or a library, such as libibverbs, that a
            // machine may lack.
            let flags = format!(
                "--target {} --features {FEATURES} --compatibility manylinux_{major}_{minor} --auditwheel check",
                toolchain.target()
            );
            let profile = if self.dev { Profile::Debug } else { Profile::Release };
            let wheel = build_with(&environment, profile, &flags, |pip| toolchain.configure(pip))?;
            let kept = workspace().join("dist").join(wheel.file_name().unwrap_or_default());
            let bytes = fs::copy(wheel, &kept)?;
            ensure!(
                self.dev || bytes < LARGEST_BYTES,
                "the wheel has {bytes} bytes, and must stay under {LARGEST_BYTES}"
            );
            println!("{} ({:.1} MB)", kept.display(), bytes as f64 / 1e6);
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Builds a wheel of the checkout with these flags for maturin, and returns its path.
pub fn build(environment: &Environment, profile: Profile, flags: &str) -> Result<PathBuf> {
    build_with(environment, profile, flags, |pip| pip)
}

fn build_with(
    environment: &Environment,
    profile: Profile,
    flags: &str,
    configure: impl FnOnce(&mut Command) -> &mut Command,
) -> Result<PathBuf> {
    let profile = if matches!(profile, Profile::Debug) { "dev" } else { "release" };
    let folder = target_dir().join(format!("wheel-{profile}"));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let mut pip = without_cargo_variables(Command::new(environment.python()));
    configure(&mut pip)
        .args(["-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir"])
        .arg(&folder);
    run(pip.arg(format!("--config-settings=build-args=--profile {profile} {flags}")).arg(workspace()))?;
    Ok(fs::read_dir(folder)?.next().context("pip built no wheel")??.path())
}
