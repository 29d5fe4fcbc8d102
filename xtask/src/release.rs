//! The check `release`: builds the released commit, and runs the tests in `tests/release` against it.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools::{cargo, ignored_tests, run, target_dir, workspace};

/// The commit of release 0.1.0.
const COMMIT: &str = "38d97c193ac237658a14c336be6e3b4ce9a9476c";

pub fn check() -> Result<()> {
    let release = target_dir().join(format!("released-{}", &COMMIT[..7]));
    let stamp = release.join(".complete");
    let needs_build = !stamp.exists();
    if needs_build {
        unpack(&release)?;
    }
    run(&mut build())?;
    if needs_build {
        build_release(&release)?;
        File::create(stamp)?;
    }
    run(ignored_tests("release::").env("OUTBOARD_TEST_RELEASE", &release))
}

/// Builds the libraries and programs. Selecting an example gives the dependencies the features that they have in
/// `cargo test`, so they are not compiled again.
fn build() -> Command {
    let mut build = cargo("build");
    build.args(["--locked", "--lib", "--bins", "--example", "overlap"]);
    build
}

/// Empties the folder `release`, and writes the commit's files to `source` in it.
fn unpack(release: &Path) -> Result<()> {
    let git = || {
        let mut git = Command::new("git");
        git.current_dir(workspace());
        git
    };
    let lookup = git().args(["cat-file", "-e", COMMIT]).output().context("cannot start git")?;
    ensure!(
        lookup.status.success(),
        "this checkout does not have the released commit {COMMIT}; in a shallow clone, run `git fetch --unshallow`"
    );
    if release.exists() {
        fs::remove_dir_all(release)?;
    }
    let (source, archive) = (release.join("source"), release.join("source.tar"));
    fs::create_dir_all(&source)?;
    run(git().args(["archive", COMMIT, "--output"]).arg(&archive))?;
    run(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(&source))?;
    Ok(fs::remove_file(archive)?)
}

/// Builds the unpacked release, and keeps its `outboard` command and its C library in `bin` and `lib`.
///
/// The release cannot share today's target folder, because cargo gives the crates of both trees the same file names
/// and would take one for the other. It gets a temporary one, which starts with copies of the third-party crates.
fn build_release(release: &Path) -> Result<()> {
    let target = tempfile::tempdir_in(release)?;
    let debug = target.path().join("debug");
    copy_dependencies(&target_dir().join("debug"), &debug)?;
    // Cargo runs in today's checkout. Inside `source` it would add up the compiler flags of both trees, and then
    // compile every dependency again.
    let mut build = build();
    build
        .arg("--manifest-path")
        .arg(release.join("source/Cargo.toml"))
        .arg("--target-dir")
        .arg(target.path());
    for package in ["engine", "sim"] {
        build.args(["--config", &format!("profile.dev.package.outboard-{package}.opt-level=0")]);
    }
    run(&mut build)?;
    for (built, folder, name) in
        [("outboard", "bin", "outboard"), ("liboutboard.so", "lib", "liboutboard.so.1")]
    {
        fs::create_dir_all(release.join(folder))?;
        fs::copy(debug.join(built), release.join(folder).join(name))?;
    }
    Ok(())
}

/// Copies the compiled third-party crates, with the modification times by which cargo knows that they are current.
fn copy_dependencies(from: &Path, to: &Path) -> Result<()> {
    for folder in [".fingerprint", "build", "deps"] {
        let mut copy = Command::new("cp");
        copy.current_dir(from.join(folder)).args(["--archive", "--reflink=auto", "--"]);
        for entry in fs::read_dir(from.join(folder))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let is_ours = name.contains("outboard") || name.contains("doca");
            // The rest of `deps` is test programs and object files, which are large.
            let is_library = [".rlib", ".rmeta", ".so", ".d"].iter().any(|suffix| name.ends_with(suffix));
            if !is_ours && (folder != "deps" || is_library) {
                copy.arg(name);
            }
        }
        fs::create_dir_all(to.join(folder))?;
        run(copy.arg(to.join(folder)))?;
    }
    Ok(())
}
