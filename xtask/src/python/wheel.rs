//! Builds wheels through pip, as `pip install` would.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use super::Environment;
use crate::package::third_party_notices;
use crate::tools::{LIBCLANG, require, run, target_dir, without_cargo_variables, workspace};

const LARGEST_BYTES: u64 = 20_000_000;

/// How a wheel's Rust code is compiled.
#[derive(Clone, Copy)]
pub enum Profile {
    Debug,
    Release,
}

/// Build the Python wheel to hand out, with RDMA and DOCA, into `dist`.
#[derive(clap::Args)]
pub struct Wheel {}

impl Wheel {
    pub fn run(self) -> Result<ExitCode> {
        require(&[LIBCLANG])?;
        // Maturin installs this folder under the environment's prefix.
        let notices = workspace().join("target/wheel-data/data/share/doc/outboard");
        fs::create_dir_all(&notices)?;
        fs::write(notices.join("third-party.txt"), third_party_notices(&["outboard-python"])?)?;
        // The check fails if any file of the wheel needs a library, such as libibverbs, that a machine may lack.
        let flags = "--features verbs,doca --compatibility pypi --auditwheel check";
        let wheel = build(&Environment::conda_forge()?, Profile::Release, flags)?;
        let kept = workspace().join("dist").join(wheel.file_name().unwrap_or_default());
        fs::create_dir_all(workspace().join("dist"))?;
        let bytes = fs::copy(wheel, &kept)?;
        ensure!(bytes < LARGEST_BYTES, "the wheel has {bytes} bytes, and must stay under {LARGEST_BYTES}");
        println!("{} ({:.1} MB)", kept.display(), bytes as f64 / 1e6);
        Ok(ExitCode::SUCCESS)
    }
}

/// Builds a wheel of the checkout with these flags for maturin, and returns its path.
pub fn build(environment: &Environment, profile: Profile, flags: &str) -> Result<PathBuf> {
    let profile = if matches!(profile, Profile::Debug) { "dev" } else { "release" };
    let folder = target_dir().join(format!("wheel-{profile}"));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let mut pip = without_cargo_variables(Command::new(environment.python()));
    pip.args(["-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir"])
        .arg(&folder);
    run(pip.arg(format!("--config-settings=build-args=--profile {profile} {flags}")).arg(workspace()))?;
    Ok(fs::read_dir(folder)?.next().context("pip built no wheel")??.path())
}
