//! `cargo xtask ci` and `cargo xtask full`: the checks beyond `cargo test`.

use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::cross::Toolchain;
use crate::lab::Suite;
use crate::tools::{cargo, ignored_tests, is_root, path_with_sbin, read, require, run, workspace};

/// A check and its name.
type Check = (&'static str, fn() -> Result<()>);

/// What `.ci/run` runs after `cargo test`. All of it has to fit in 40 minutes on two cores.
const QUICK: &[Check] = &[
    ("rustfmt", || run(cargo("fmt").args(["--all", "--check"]))),
    ("clippy", || clippy(&[])),
    ("clippy-all-features", || clippy(&["--all-features"])),
    ("doca-header", crate::doca::check_header),
    ("verbs-header", crate::verbs::check_header),
    ("doca", crate::doca::check),
    ("verbs", crate::verbs::check),
    ("shellcheck", shellcheck),
    ("prometheus", prometheus),
    ("xtask", || run(cargo("test").args(["--package", "xtask"]))),
    ("deny", deny),
    ("partitions", partitions),
    ("launchers", crate::launchers::mpirun),
    ("report", crate::compare::in_a_browser),
    ("compare-mpi", crate::compare::with_mpi),
    ("c-header", crate::c::header_is_current),
    ("other-user", other_user),
    ("aarch64", || Toolchain::find(false)?.test(false)),
    ("lab", || Suite::default().run()),
    ("neon", crate::neon::check),
    ("mpi", crate::mpi::quick),
    ("mpi-python", crate::mpi::check_types),
    ("python-lint", crate::python::lint),
    ("python", crate::python::test),
];

/// What is too slow for that.
const SLOW: &[Check] = &[
    ("release", crate::release::check),
    ("slow-tests", slow_tests),
    ("fuzz", crate::fuzz::check),
    ("check-cost", crate::instructions::check_cost),
    ("c-installed", crate::package::trials::installed),
    ("c-valgrind", crate::c::valgrind),
    ("mpi-programs", crate::mpi::slow),
    ("mpi-newest", crate::mpi::newest),
    ("slurm", crate::launchers::slurm),
    ("packages", || crate::package::Package::TRIED.run().map(drop)),
    ("from-git", crate::package::trials::from_git),
    ("wheel", || crate::python::Wheel::default().run().map(drop)),
    ("pip-from-git", crate::python::from_git),
    ("torch-conformance", crate::python::conformance),
    ("lab-ddp", crate::python::in_the_lab),
    ("lab-mpi", crate::mpi::in_the_lab),
    ("telemetry-cost", crate::instructions::telemetry_cost),
    ("aarch64-simulator", || Toolchain::find(false)?.test(true)),
    ("lab-long", || Suite::only_long().run()),
];

/// Which checks to run.
#[derive(clap::Args)]
pub struct Checks {
    /// Only the checks with these names.
    #[arg(value_name = "NAME")]
    only: Vec<String>,
}

impl Checks {
    pub fn quick(&self) -> Result<ExitCode> {
        self.run(QUICK)
    }

    pub fn full(&self) -> Result<ExitCode> {
        let test: Check = ("test", || run(&mut cargo("test")));
        self.run(&[&[test], QUICK, SLOW].concat())
    }

    /// Runs every check, also after one has failed, and ends with a summary.
    fn run(&self, checks: &[Check]) -> Result<ExitCode> {
        let names: Vec<&str> = checks.iter().map(|(name, _)| *name).collect();
        for name in &self.only {
            ensure!(names.contains(&name.as_str()), "there is no check {name:?}; use {}", names.join(", "));
        }
        let is_wanted = |name: &str| self.only.is_empty() || self.only.iter().any(|only| only == name);
        let mut outcomes = Vec::new();
        for (name, check) in checks.iter().filter(|(name, _)| is_wanted(name)) {
            eprintln!("==> {name}");
            let started = Instant::now();
            outcomes.push((name, check(), started.elapsed().as_secs()));
        }
        for (name, outcome, seconds) in &outcomes {
            match outcome {
                Ok(()) => eprintln!("passed {seconds:>5} s  {name}"),
                Err(error) => eprintln!("FAILED {seconds:>5} s  {name}: {error:#}"),
            }
        }
        Ok(u8::from(outcomes.iter().any(|(_, outcome, _)| outcome.is_err())).into())
    }
}

fn clippy(flags: &[&str]) -> Result<()> {
    run(cargo("clippy").args(["--workspace", "--all-targets"]).args(flags).args(["--", "-D", "warnings"]))
}

fn slow_tests() -> Result<()> {
    /// These take all of the machine's memory or cores, and would make a test beside them miss its timeouts.
    const ALONE: [&str; 2] = ["slow_sizes_past_4_gib", "slow_a_team_of_4096"];
    let test = || {
        let mut test = cargo("test");
        test.args(["--release", "--no-fail-fast", "--", "--ignored"]);
        test
    };
    let together = run(test().arg("slow_").args(ALONE.iter().flat_map(|name| ["--skip", name])));
    together.and(run(test().args(ALONE).arg("--test-threads=1")))
}

/// Lints every tracked file that names a shell on its first line.
fn shellcheck() -> Result<()> {
    require(&[("shellcheck", "shellcheck")])?;
    let mut grep = Command::new("git");
    let found = read(grep.current_dir(workspace()).args(["grep", "--line-number", "-E", "^#!.*sh$"]))?;
    let scripts = found.lines().filter_map(|line| Some(line.split_once(":1:")?.0));
    run(Command::new("shellcheck").current_dir(workspace()).args(scripts))
}

/// Checks the dependencies' licences and origins against `deny.toml`.
fn deny() -> Result<()> {
    let program = match require(&[("cargo-deny", "")]) {
        Ok(()) => "cargo-deny".into(),
        Err(_) => {
            let prefix = crate::tools::conda("cargo-deny", &["cargo-deny=0.19"]);
            prefix.context("run `cargo install --locked cargo-deny`")?.join("bin/cargo-deny")
        }
    };
    run(Command::new(program)
        .current_dir(workspace())
        .args(["--locked", "check", "licenses", "bans", "sources"]))
}

fn prometheus() -> Result<()> {
    require(&[("prometheus", "prometheus"), ("promtool", "prometheus")])?;
    run(&mut ignored_tests("operators::prometheus"))
}

/// Partitions between network namespaces.
fn partitions() -> Result<()> {
    require(&[("ip", "iproute2"), ("nsenter", "util-linux"), ("unshare", "util-linux")])?;
    run(Command::new("unshare").args(["--net", "true"])).context("making network namespaces takes root")?;
    run(ignored_tests("failures::partition").env("PATH", path_with_sbin()))
}

/// Starting an agent as another user or in its own PID namespace takes root, and so does holding its page faults up.
fn other_user() -> Result<()> {
    let mut test = cargo("test");
    if !is_root()? {
        test.args(["--config", "target.'cfg(unix)'.runner='sudo'"]);
    }
    run(test.args([
        "--test",
        "e2e",
        "--",
        "--ignored",
        "when_the_agent_is_another_user",
        "service::isolation",
    ]))
}
