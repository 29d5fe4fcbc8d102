//! `cargo xtask wheel`, and the checks of the Python package.

mod environment;
mod wheel;

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

pub use self::environment::Environment;
pub use self::wheel::{Profile, Wheel};
use crate::debian::Arch;
use crate::lab::{Guest, Plan, SETTINGS};
use crate::tools::{on_loopback, require, run, target_dir, workspace};

/// Lints all Python code, and checks the types of all that is not a test.
pub fn lint() -> Result<()> {
    let environment = Environment::conda_forge()?;
    ["ruff check", "ruff format --check", "mypy"].into_iter().try_for_each(|words| {
        run(Command::new(environment.python()).current_dir(workspace()).arg("-m").args(words.split(' ')))
    })
}

/// Runs the package's own tests, against a wheel that is installed as a user's would be.
pub fn test() -> Result<()> {
    pytest(&Environment::conda_forge()?.with(Profile::Debug)?, "tests")
}

/// Runs torch's `DistributedTest` on conda-forge's torch, and that and the package's own tests on PyPI's newest.
pub fn conformance() -> Result<()> {
    pytest(&Environment::conda_forge()?.with(Profile::Debug)?, "conformance")?;
    let newest = Environment::newest_of_pypi()?.with(Profile::Debug)?;
    pytest(&newest, "conformance").and(pytest(&newest, "tests"))
}

fn pytest(environment: &Environment, folder: &str) -> Result<()> {
    require(&[("mpirun.mpich", "mpich"), ("g++", "g++"), ("ip", "iproute2")])?;
    let mut pytest = on_loopback(environment.python());
    pytest.current_dir(workspace()).args(["-m", "pytest", "-ra", &format!("host-lib/python/{folder}")]);
    run(&mut pytest)
}

/// Trains with DDP over RDMA, in a guest of the lab.
pub fn in_the_lab() -> Result<()> {
    let environment = Environment::conda_forge()?.with(Profile::Debug)?;
    let [outboard, python, program] =
        [environment.program("outboard"), environment.python(), workspace().join("tests/lab/ddp.py")]
            .map(|path| path.display().to_string());
    let agents = "run --agents 2 --link rdma --fabric verbs --agent-set pool=4M --agent-set spin=0us \
                  --agent-set silence=1min --";
    let words = [&*outboard].into_iter().chain(agents.split_whitespace()).chain([&*python, &*program]);
    let script = &format!("{SETTINGS}GLOO_SOCKET_IFNAME=lo {}", shlex::try_join(words)?);
    let folder = &target_dir();
    let guest =
        Guest::boot(&Plan { arch: Arch::NATIVE, node: 1, wire: None, folder, script, interactive: false })?;
    ensure!(guest.wait(Duration::from_mins(30))? == 0, "DDP failed in the lab");
    Ok(())
}

/// Installs the last commit by its git URL into a new virtual environment, and runs the README's command there.
pub fn from_git() -> Result<()> {
    let folder = tempfile::TempDir::with_prefix("outboard-pip-")?;
    let mut script = Command::new("sh");
    script.arg(workspace().join("tests/packages/pip.sh")).arg(workspace());
    run(script.current_dir(folder.path()).env("CARGO_TARGET_DIR", target_dir()))
}
