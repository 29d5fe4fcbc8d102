//! What the tasks share: running programs, and where things are kept.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The top of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Where cargo puts what it builds.
pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// A cargo command at the top of the checkout.
pub fn cargo(subcommand: &str) -> Command {
    cargo_at(env::var_os("CARGO").unwrap_or("cargo".into()).as_ref(), subcommand)
}

/// Runs the end-to-end tests with `name` in theirs that `cargo test` leaves out.
pub fn ignored_tests(name: &str) -> Command {
    let mut test = cargo("test");
    test.args(["--test", "e2e", "--", "--ignored", name]);
    test
}

/// Builds the programs, the examples and the MPI layer. This selection gives the dependencies the features that they
/// have in `cargo test`, so nothing is compiled twice.
pub fn build_with_layer() -> Command {
    let mut build = cargo("build");
    build.args([
        "--workspace",
        "--exclude",
        "doca-sys",
        "--exclude",
        "outboard-python",
        "--exclude",
        "outboard-verbs-sys",
        "--exclude",
        "xtask",
        "--lib",
        "--bins",
        "--examples",
    ]);
    build
}

/// A cargo command with the cargo of another toolchain.
pub fn cargo_at(program: &Path, subcommand: &str) -> Command {
    let mut command = without_cargo_variables(Command::new(program));
    command.current_dir(workspace()).arg(subcommand);
    command
}

/// Hides what cargo tells this program of itself, which would make `ring`, and all above it, build again.
pub fn without_cargo_variables(mut command: Command) -> Command {
    let is_own = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_own)) {
        command.env_remove(name);
    }
    command
}

/// Runs a command, which must succeed.
pub fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().to_owned();
    let status = command.status().with_context(|| format!("cannot start {}", name.display()))?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}

/// Runs a command, which must succeed, and returns what it printed.
pub fn read(command: &mut Command) -> Result<String> {
    let name = command.get_program().to_owned();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {}", name.display()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

pub fn is_root() -> Result<bool> {
    Ok(read(Command::new("id").arg("-u"))?.trim() == "0")
}

/// The search path, with the folders that an ordinary user's often lacks.
pub fn path_with_sbin() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

/// A command in a network namespace of its own, so that nothing leaves loopback.
pub fn on_loopback(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--net", "--map-root-user", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]);
    command.arg(program).env("PATH", path_with_sbin());
    command
}

/// Fails with the command that installs whatever is missing. Each need is a program or an absolute path,
/// and the Debian package that has it.
pub fn require(needs: &[(&str, &str)]) -> Result<()> {
    let path = path_with_sbin();
    let is_missing = |name: &str| !env::split_paths(&path).any(|folder| folder.join(name).exists());
    let (names, mut packages): (Vec<_>, Vec<_>) =
        needs.iter().copied().filter(|(name, _)| is_missing(name)).unzip();
    packages.dedup();
    ensure!(
        names.is_empty(),
        "cannot find {}; on Debian, run:\n    sudo apt-get install {}",
        names.join(", "),
        packages.join(" ")
    );
    Ok(())
}

/// What building with the `doca` feature needs, for any target.
pub const LIBCLANG: (&str, &str) = ("/usr/share/doc/libclang-dev", "libclang-dev");

/// A folder of the user's cache, which `fill` makes the first time that `recipe` is asked for.
pub fn cached(name: &str, recipe: impl Hash, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let home = env::home_dir().map(|home| home.join(".cache"));
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or(home);
    let cache = cache.context("there is no cache folder; set HOME or XDG_CACHE_HOME")?.join("outboard");
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;

    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let folder = cache.join(format!("{name}-{:08x}", hasher.finish() as u32));
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    let stamp = folder.join(".complete");
    if !stamp.exists() {
        eprintln!("preparing {} (once)", folder.display());
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fill(&folder)?;
        File::create(stamp)?;
    }
    Ok(folder)
}

/// A cached folder with these packages of conda-forge.
pub fn conda(name: &str, packages: &[impl AsRef<OsStr> + Hash]) -> Result<PathBuf> {
    cached(name, packages, |prefix| create_conda(prefix, packages))
}

/// Installs packages of conda-forge in a new folder.
pub fn create_conda(prefix: &Path, packages: &[impl AsRef<OsStr>]) -> Result<()> {
    let create = ["create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix"];
    run(Command::new("micromamba").args(create).arg(prefix).args(packages))
        .with_context(|| format!("cannot make {} from conda-forge; that needs micromamba", prefix.display()))
}

/// Installs packages into the Python environment at `prefix`.
pub fn pip_install(prefix: &Path) -> Command {
    let mut pip = Command::new(prefix.join("bin/python"));
    pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"])
        .env("PIP_ROOT_USER_ACTION", "ignore");
    pip
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_tools_are_named_with_their_packages() {
        let needs = [("sh", "dash"), ("no-such-tool", "one"), ("/no/such/file", "two")];
        let error = require(&needs).unwrap_err().to_string();
        assert!(
            error.contains("no-such-tool, /no/such/file") && error.ends_with("install one two"),
            "{error}"
        );
        require(&needs[..1]).unwrap();
    }
}
