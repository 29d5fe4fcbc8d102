//! Programs that know nothing of the layer, and must give the same answers under it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::job::{Job, Outcome};
use super::library::{Library, Mpi, sources};
use crate::tools::{cached, create_conda, pip_install, read, require, run};

/// The relative difference allowed in a result. The order of a sum differs from MPI's.
const TOLERANCE: f64 = 1e-9;
pub const PYTHON: &str = "/usr/bin/python3";

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    /// With `mpif.h` (77), `mpi` (90) or `mpi_f08` (2008).
    Fortran(u32),
    Mpi4py,
    /// The same program with the mpi4py of PyPI, which is built for every MPI at once.
    PipMpi4py,
    Petsc,
    Hdf5,
    Lammps,
    Mpi4pyFft,
    Heat,
}

impl Program {
    /// Debian's programs are linked to its Open MPI.
    pub fn all_for(mpi: &Mpi) -> Vec<Self> {
        // Neither mpi4py's wheel nor MPICH's Fortran bindings are built for the standard ABI.
        if mpi.library == Library::StandardAbi {
            return Vec::new();
        }
        let mut all = vec![Self::Fortran(77), Self::Fortran(90), Self::Fortran(2008)];
        // The wheel needs libmpi.so.12, and Debian's MPICH has another name.
        if mpi.library != Library::Mpich4 {
            all.push(Self::PipMpi4py);
        }
        if mpi.library == Library::Openmpi4 {
            all.extend([Self::Mpi4py, Self::Petsc, Self::Hdf5, Self::Lammps, Self::Mpi4pyFft, Self::Heat]);
        }
        all
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Fortran(77) => "fortran-mpif.h",
            Self::Fortran(90) => "fortran-mpi",
            Self::Fortran(_) => "fortran-mpi_f08",
            Self::Mpi4py => "mpi4py",
            Self::PipMpi4py => "pip-mpi4py",
            Self::Petsc => "petsc",
            Self::Hdf5 => "hdf5",
            Self::Lammps => "lammps",
            Self::Mpi4pyFft => "mpi4py-fft",
            Self::Heat => "heat",
        }
    }

    /// Whether the quick check leaves it out. That check uses only Debian's packages.
    pub fn is_slow(self, mpi: &Mpi) -> bool {
        let is_debians = matches!(mpi.library, Library::Openmpi4 | Library::Mpich4);
        self.is_application() || (self == Self::PipMpi4py && is_debians)
    }

    /// Whether others have written the code that calls MPI.
    pub fn is_application(self) -> bool {
        matches!(self, Self::Petsc | Self::Hdf5 | Self::Lammps | Self::Mpi4pyFft | Self::Heat)
    }

    /// A short run, or one that is long enough to time.
    pub fn job(self, mpi: &Mpi, is_long: bool) -> Result<Job<'_>> {
        let source = |name: &str| OsString::from(sources().join("programs").join(name));
        let amount = |short: &str, long: &str| OsString::from(if is_long { long } else { short });
        let python = |package: &str, script: &str, amount: OsString| {
            let needs = ["python3-mpi4py", "python3-numpy", package]
                .map(|name| (format!("/usr/share/doc/{name}"), name));
            require(&needs.each_ref().map(|(path, name)| (path.as_str(), *name)))?;
            anyhow::Ok(Job::new(mpi, [PYTHON.into(), source(script), amount]))
        };
        let with_pip_mpi4py = |python: PathBuf, script: &str, amount: OsString| {
            Job::new(mpi, [python.into(), source(script), amount])
                .set(format!("MPI4PY_LIBMPI={}", mpi.shared_library().display()))
        };
        Ok(match self {
            Self::Fortran(binding) => {
                require(&[("gfortran", "gfortran")])?;
                let mut words =
                    vec![source("power.F90"), "-O2".into(), format!("-DBINDING={binding}").into()];
                words.extend((mpi.library == Library::Openmpi4).then(|| "-DOPEN_MPI_4".into()));
                // Without interfaces, the compiler takes buffers of different types for a mistake.
                words.extend(
                    if binding == 2008 { ["-Wall", "-Werror"] } else { ["-fallow-argument-mismatch", "-w"] }
                        .map(Into::into),
                );
                Job::new(mpi, [mpi.compile("mpifort", self.name(), &words)?.into(), amount("6", "300")])
            }
            Self::Mpi4py => python("python3-numpy", "arrays.py", amount("3", "200"))?,
            Self::PipMpi4py => with_pip_mpi4py(python_with_pip_mpi4py()?, "arrays.py", amount("3", "200"))
                .set(format!("LD_LIBRARY_PATH={}", mpi.shared_library().with_file_name("").display())),
            Self::Petsc => python("python3-petsc4py-real", "pipecg.py", amount("24", "300"))?
                .set(format!("PYTHONPATH={}/lib/python3/dist-packages", petsc()?.trim())),
            Self::Hdf5 => python("python3-h5py-mpi", "hdf5.py", amount("2", "20"))?,
            Self::Mpi4pyFft => python("python3-mpi4py-fft", "fft.py", amount("32,2", "128,40"))?,
            Self::Heat => with_pip_mpi4py(python_with_heat()?, "classifier.py", amount("3", "200")),
            Self::Lammps => {
                require(&[("lmp", "lammps")])?;
                let flags = ["lmp", "-log", "none", "-nocite", "-var", "steps"].map(Into::into);
                Job::new(
                    mpi,
                    flags.into_iter().chain([amount("30", "500"), "-in".into(), source("melt.lammps")]),
                )
            }
        })
    }

    /// Runs it on plain MPI, with the default settings, and with all offloaded that can be.
    pub fn compare(self, mpi: &Mpi) -> Result<()> {
        let job = || anyhow::Ok(self.job(mpi, false)?.ranks(4));
        let plain = job()?.run()?;
        let by_default = job()?.core_for_the_agents().with_layer().with_report().run()?;
        same_results(&plain, &by_default)?;
        let has_large_calls = !self.is_application();
        by_default
            .require(by_default.offloaded()?.0 > 0 || !has_large_calls, "the large calls to be offloaded")?;

        let all = job()?.with_layer().with_report().set("OUTBOARD_MPI_MIN_BYTES=0").run()?;
        same_results(&plain, &all)?;
        let (offloaded, calls) = all.offloaded()?;
        eprintln!(
            "{}: offloaded {offloaded} of {calls}, and by default {}",
            self.name(),
            by_default.offloaded()?.0
        );
        let is_enough = if has_large_calls { offloaded == calls } else { offloaded * 2 > calls };
        all.require(offloaded > 0 && is_enough, "more calls to be offloaded").map(drop)
    }
}

fn python_with_pip_mpi4py() -> Result<PathBuf> {
    const PACKAGES: [&str; 2] = ["mpi4py>=4.1", "numpy"];
    let prefix = cached("mpi4py-pypi", PACKAGES, |prefix| {
        run(Command::new("python3").args(["-m", "venv"]).arg(prefix))?;
        run(pip_install(prefix).arg("--only-binary=:all:").args(PACKAGES))
    })?;
    Ok(prefix.join("bin/python"))
}

/// torch comes from conda-forge, whose build for CPUs is far smaller than PyPI's.
fn python_with_heat() -> Result<PathBuf> {
    const FROM_CONDA_FORGE: [&str; 5] = ["python=3.12", "pytorch-cpu=2.10", "torchvision", "scipy", "pip"];
    const FROM_PYPI: [&str; 2] = ["heat==1.8.*", "mpi4py>=4.1"];
    let prefix = cached("heat", (FROM_CONDA_FORGE, FROM_PYPI), |prefix| {
        create_conda(prefix, &FROM_CONDA_FORGE)?;
        run(pip_install(prefix).args(FROM_PYPI))
    })?;
    Ok(prefix.join("bin/python"))
}

/// Debian keeps each release of PETSc in a folder of its own, which Python does not search.
fn petsc() -> Result<String> {
    read(Command::new("sh").args(["-c", "ls -d /usr/lib/petscdir/petsc*/*-real | tail -n 1"]))
}

/// Compares the lines that start with `result`.
pub fn same_results(plain: &Outcome, layered: &Outcome) -> Result<()> {
    fn words(outcome: &Outcome) -> Result<Vec<&str>> {
        let lines = outcome.success()?.output.lines().filter(|line| line.starts_with("result "));
        let words: Vec<&str> = lines.flat_map(str::split_whitespace).collect();
        outcome.require(!words.is_empty(), "results").map(|_| words)
    }
    let agree = |(a, b): (&&str, &&str)| match (a.parse::<f64>(), b.parse::<f64>()) {
        (Ok(a), Ok(b)) => (a - b).abs() <= TOLERANCE * a.abs(),
        _ => a == b,
    };
    let (expected, got) = (words(plain)?, words(layered)?);
    let is_same = expected.len() == got.len() && expected.iter().zip(&got).all(agree);
    layered.require(is_same, &format!("plain MPI's {}", expected.join(" "))).map(drop)
}
