//! Cached Python environments that have torch and the tools for testing.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::wheel::{self, Profile};
use crate::tools::{cached, create_conda, pip_install, run};

const FROM_CONDA_FORGE: [&str; 4] = ["python=3.12", "pytorch-cpu=2.13", "numpy", "pip"];
/// The linters are pinned, so that a new release of one cannot fail a commit that passed. torchft 0.2 cannot
/// import later releases of OpenTelemetry.
const FROM_PYPI: [&str; 9] = [
    "maturin",
    "pytest",
    "expecttest",
    "torchft",
    "opentelemetry-sdk==1.39.*",
    "opentelemetry-exporter-otlp-proto-http==1.39.*",
    "transformers",
    "ruff==0.17.*",
    "mypy==2.5.*",
];

/// A folder with a Python in it.
pub struct Environment {
    prefix: PathBuf,
}

impl Environment {
    /// The oldest torch that the package supports, built for CPUs.
    pub fn conda_forge() -> Result<Self> {
        let prefix = cached("torch-conda-forge", (FROM_CONDA_FORGE, FROM_PYPI), |prefix| {
            create_conda(prefix, &FROM_CONDA_FORGE)?;
            run(pip_install(prefix).args(FROM_PYPI))
        })?;
        Ok(Self { prefix })
    }

    /// The newest torch. With the CUDA libraries that it brings, this takes about 6 GB.
    pub fn newest_of_pypi() -> Result<Self> {
        let prefix = cached("torch-pypi", FROM_PYPI, |prefix| {
            run(Command::new("python3").args(["-m", "venv"]).arg(prefix))?;
            run(pip_install(prefix).args(FROM_PYPI))
        })?;
        run(pip_install(&prefix).args(["--upgrade", "torch"]))?;
        Ok(Self { prefix })
    }

    /// Builds a wheel of the checkout, and installs it in place of any earlier one.
    pub fn with(self, profile: Profile) -> Result<Self> {
        let wheel = wheel::build(&self, profile, "")?;
        run(pip_install(&self.prefix).args(["--force-reinstall", "--no-deps"]).arg(wheel))?;
        Ok(self)
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.prefix.join("bin").join(name)
    }

    pub fn python(&self) -> PathBuf {
        self.program("python")
    }
}
