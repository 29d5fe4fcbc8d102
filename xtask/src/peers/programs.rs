//! Builds the contenders, and makes the command for each.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::tools::{build_with_layer, conda, run, target_dir, workspace};

/// Another library, as its users would run it.
#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    OpenMpi,
    Ucc,
    Mpich,
    MpichThread,
}

impl Peer {
    pub const ALL: [Self; 4] = [Self::OpenMpi, Self::Ucc, Self::Mpich, Self::MpichThread];

    pub fn name(self) -> &'static str {
        ["Open MPI", "UCC", "MPICH", "MPICH with thread"][self as usize]
    }
}

/// An MPI library, and the benchmark program built with it.
struct Mpi {
    prefix: PathBuf,
    bench: PathBuf,
}

impl Mpi {
    fn build(name: &str, packages: &[&str]) -> Result<Self> {
        let (prefix, bench) =
            (conda(name, packages)?, target_dir().join(format!("release/mpi-bench-{name}")));
        let files = fs::read_dir(workspace().join("cli/mpi-bench"))?.flatten().map(|entry| entry.path());
        fs::create_dir_all(target_dir().join("release"))?;
        let mpi = Self { prefix, bench };
        mpi.compile(files.filter(|file| file.extension() == Some("c".as_ref())), &mpi.bench)?;
        Ok(mpi)
    }

    fn compile(&self, sources: impl IntoIterator<Item = PathBuf>, program: &Path) -> Result<()> {
        let mut compile = Command::new(self.compiler());
        compile.envs(SYSTEM_COMPILER).args(["-O2", "-o"]).arg(program);
        run(compile.arg(format!("-Wl,-rpath,{}/lib", self.prefix.display())).args(sources))
    }

    fn compiler(&self) -> PathBuf {
        self.prefix.join("bin/mpicc")
    }

    fn launcher(&self) -> PathBuf {
        self.prefix.join("bin/mpiexec")
    }
}

/// conda-forge's wrappers would look for its own.
const SYSTEM_COMPILER: [(&str, &str); 2] = [("OMPI_CC", "cc"), ("MPICH_CC", "cc")];
const OPEN_MPI: &str = "--allow-run-as-root --host localhost:2 -n 2 --mca pml ob1";

const WITH_UCC: &str = "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100";

pub struct Programs {
    open_mpi: Mpi,
    mpich: Mpi,
    built: PathBuf,
}

impl Programs {
    pub fn build() -> Result<Self> {
        let built = target_dir().join("release");
        let open_mpi = Mpi::build("openmpi", &["openmpi=5", "ucc"])?;
        run(build_with_layer().arg("--release"))?;
        Ok(Self { open_mpi, mpich: Mpi::build("mpich", &["mpich=5"])?, built })
    }

    /// A command in a network namespace of its own, so that nothing leaves loopback. outboard's sockets avoid BBR, which
    /// slows the peers too, so everybody gets Reno.
    pub fn command(program: &Path, words: &str) -> Command {
        let mut command = crate::tools::on_loopback("sh");
        command
            .args(["-c", r#"echo reno > /proc/sys/net/ipv4/tcp_congestion_control && exec "$@""#, "sh"])
            .arg(program);
        command.args(words.split_whitespace());
        command
    }

    /// The MPI benchmark on two ranks, each on a core of its own.
    pub fn peer(&self, peer: Peer, over_tcp: bool, words: &str) -> Command {
        let (btl, tls) =
            if over_tcp { ("tcp --mca btl_tcp_if_include lo", "tcp,self") } else { ("sm", "sm,self") };
        let open_mpi = format!("{OPEN_MPI} --bind-to core --mca btl self,{btl}");
        let (mpi, flags) = match peer {
            Peer::OpenMpi => (&self.open_mpi, open_mpi),
            Peer::Ucc => (&self.open_mpi, format!("{open_mpi} {WITH_UCC}")),
            Peer::Mpich | Peer::MpichThread => (&self.mpich, "-iface lo -n 2 -bind-to core".into()),
        };
        let mut command = Self::command(&mpi.launcher(), &flags);
        command.arg(&mpi.bench).args(words.split_whitespace()).env("UCX_TLS", tls);
        command.envs(over_tcp.then_some(("UCX_NET_DEVICES", "lo")));
        // MPICH has a shared-memory path of its own, ahead of UCX.
        command.envs(over_tcp.then_some(("MPIR_CVAR_NOLOCAL", "1")));
        command.envs((peer == Peer::MpichThread).then_some(("MPIR_CVAR_ASYNC_PROGRESS", "1")));
        command
    }

    /// The MPI benchmark on Open MPI, with or without UCC, for more ranks than there are cores.
    pub fn crowd(&self, peer: Peer, ranks: u32, words: &str) -> Command {
        let ucc = if peer == Peer::Ucc { WITH_UCC } else { "" };
        let flags = format!(
            "--allow-run-as-root --host localhost:{ranks} -n {ranks} --bind-to none --mca pml ob1 --mca btl self,sm \
             --mca mpi_yield_when_idle 1 {ucc}"
        );
        let mut command = Self::command(&self.open_mpi.launcher(), &flags);
        command.arg(&self.open_mpi.bench).args(words.split_whitespace()).env("UCX_TLS", "sm,self");
        command
    }

    pub fn bench(&self, words: &str) -> Command {
        Self::command(&self.built.join("outboard"), &format!("bench --json --progress offload {words}"))
    }

    /// The MPI benchmark on Open MPI under the MPI layer.
    pub fn layer(&self, agent: &str, words: &str) -> Command {
        self.under_layer(agent, &self.open_mpi.bench, words)
    }

    /// Compiles a C file of the workspace with Open MPI.
    pub fn compile(&self, source: &str) -> Result<PathBuf> {
        let source = workspace().join(source);
        let program = self.built.join(source.file_stem().unwrap_or_default());
        self.open_mpi.compile([source], &program).map(|()| program)
    }

    /// A program on two ranks of Open MPI, without the layer.
    pub fn plain(&self, program: &Path, words: &str) -> Command {
        let mut command = Self::command(&self.open_mpi.launcher(), &format!("{OPEN_MPI} --mca btl self,sm"));
        command.arg(program).args(words.split_whitespace());
        command
    }

    /// A program on two ranks of Open MPI, under the MPI layer.
    pub fn under_layer(&self, agent: &str, program: &Path, words: &str) -> Command {
        let mut command = Self::command(&self.built.join("outboard"), &format!("run {agent} --"));
        command.arg(self.open_mpi.launcher()).args(OPEN_MPI.split(' '));
        command.args(["--bind-to", "none", "--mca", "btl", "self,sm", "env", "OUTBOARD_MPI_REQUIRE=1"]);
        command.arg(format!("LD_PRELOAD={}", self.built.join("liboutboard_mpi.so").display()));
        command.arg(program).args(words.split_whitespace());
        command
    }

    /// The same with one more variable, which the launcher passes on to the ranks.
    pub fn layer_with(&self, (name, value): (&str, &str), words: &str) -> Command {
        let mut command = self.layer("", words);
        command.env(name, value);
        command
    }

    pub fn latency(&self) -> Command {
        let mut command =
            Self::command(&self.built.join("outboard"), "run --agent-set cores=[1] -- taskset -c 0");
        command.arg(self.built.join("examples/latency"));
        command
    }

    pub fn limits(&self) -> Command {
        Self::command(&self.built.join("examples/limits"), "")
    }
}
