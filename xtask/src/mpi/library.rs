//! An MPI library, with the test programs built for it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use crate::tools::{build_with_layer, conda, require, run, target_dir, workspace};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Library {
    /// Debian's.
    Openmpi4,
    /// Debian's.
    Mpich4,
    /// conda-forge's.
    Openmpi5,
    /// conda-forge's.
    Mpich5,
    /// conda-forge's MPICH, through the MPI 5 standard ABI.
    StandardAbi,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Profile {
    Debug,
    Release,
}

pub struct Mpi {
    pub library: Library,
    /// Where its commands are, and what their names end with.
    commands: (PathBuf, &'static str),
    /// What is built for it goes here.
    pub folder: PathBuf,
    pub outboard: PathBuf,
}

/// conda-forge's wrappers would look for compilers of its own.
const SYSTEM_COMPILERS: [(&str, &str); 4] =
    [("OMPI_CC", "cc"), ("MPICH_CC", "cc"), ("OMPI_FC", "gfortran"), ("MPICH_FC", "gfortran")];

pub fn sources() -> PathBuf {
    workspace().join("tests/mpi")
}

impl Mpi {
    pub fn build(library: Library, profile: Profile) -> Result<Self> {
        require(&[("unshare", "util-linux"), ("ip", "iproute2")])?;
        let debian = |suffix, packages: [&str; 2]| {
            let needs = [
                (format!("mpiexec{suffix}"), packages[0]),
                (format!("/usr/share/doc/{}", packages[1]), packages[1]),
            ];
            require(&needs.each_ref().map(|(name, package)| (name.as_str(), *package)))
                .map(|()| ("/usr/bin".into(), suffix))
        };
        let commands = match library {
            Library::Openmpi4 => debian(".openmpi", ["openmpi-bin", "libopenmpi-dev"])?,
            Library::Mpich4 => debian(".mpich", ["mpich", "libmpich-dev"])?,
            Library::Openmpi5 => (conda("openmpi", &["openmpi=5", "ucc"])?.join("bin"), ""),
            Library::Mpich5 | Library::StandardAbi => (conda("mpich", &["mpich=5"])?.join("bin"), ""),
        };
        let built = target_dir().join(if profile == Profile::Release { "release" } else { "debug" });
        let mut mpi = Self { library, commands, folder: built.join("mpi"), outboard: built.join("outboard") };
        mpi.folder.push(mpi.name());
        // An earlier run's programs may be out of date.
        if mpi.folder.exists() {
            fs::remove_dir_all(&mpi.folder)?;
        }
        fs::create_dir_all(&mpi.folder)?;
        run(build_with_layer().args((profile == Profile::Release).then_some("--release")))?;
        Ok(mpi)
    }

    pub fn name(&self) -> String {
        self.library.to_possible_value().expect("none is hidden").get_name().into()
    }

    pub fn is_open_mpi(&self) -> bool {
        matches!(self.library, Library::Openmpi4 | Library::Openmpi5)
    }

    pub fn command(&self, name: &str) -> PathBuf {
        let suffix =
            if self.library == Library::StandardAbi && name == "mpicc" { "_abi" } else { self.commands.1 };
        self.commands.0.join(format!("{name}{suffix}"))
    }

    pub fn layer(&self) -> PathBuf {
        self.outboard.with_file_name("liboutboard_mpi.so")
    }

    /// The MPI library's own file, as `dlopen` takes it.
    pub fn shared_library(&self) -> PathBuf {
        let in_conda = |name: &str| self.commands.0.with_file_name("lib").join(name);
        match self.library {
            Library::Openmpi4 => "libmpi.so.40".into(),
            Library::Mpich4 => "libmpich.so.12".into(),
            Library::Openmpi5 | Library::Mpich5 => in_conda("libmpi.so"),
            Library::StandardAbi => in_conda("libmpi_abi.so"),
        }
    }

    /// Compiles a program, the first time that it is asked for.
    pub fn compile(&self, compiler: &str, name: &str, words: &[impl AsRef<OsStr>]) -> Result<PathBuf> {
        let program = self.folder.join(name);
        if !program.exists() {
            let mut command = Command::new(self.command(compiler));
            command.envs(SYSTEM_COMPILERS);
            if matches!(self.library, Library::Mpich5 | Library::StandardAbi) {
                // Its wrappers do not record where the library is.
                command.arg(format!("-Wl,-rpath,{}/../lib", self.commands.0.display()));
                if compiler == "mpifort" {
                    // Debian's compiler is too old to read its modules.
                    command.env("MPICH_FC", conda("gfortran", &["gfortran"])?.join("bin/gfortran"));
                }
            }
            run(command.current_dir(&self.folder).arg("-o").arg(&program).args(words))?;
        }
        Ok(program)
    }

    /// Compiles one C file, or those of a folder.
    pub fn compile_c(&self, name: &str, source: &Path, flags: &[&str]) -> Result<PathBuf> {
        let mut words: Vec<PathBuf> = match fs::read_dir(source) {
            Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
            Err(_) => vec![source.into()],
        };
        words.retain(|file| file.extension() == Some("c".as_ref()));
        words.extend(["-Wall", "-Wextra", "-Werror", "-pthread"].iter().chain(flags).map(PathBuf::from));
        self.compile("mpicc", name, &words)
    }
}
