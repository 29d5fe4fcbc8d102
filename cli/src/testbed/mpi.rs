//! Measures the site's MPI library as a configuration.
//!
//! The program in `mpi-bench/` is built with the site's compiler. One copy runs beside each rank for the whole job,
//! because a launcher lets a rank initialise MPI only once. The MPI layer is preloaded into it, and the baseline calls
//! the MPI library directly. Under `mpirun` or `srun`, each rank starts its own copy, which inherits that rank's
//! identity from the environment.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use outboard::{Collective, Launch};
use rustix::net::sockopt::socket_peercred;
use tempfile::TempDir;

use super::child::{ChildProcess, POLL, summarize_errors};
use super::socket_name;
use crate::layer::{LayerArgs, preload_list};
use crate::measure::{BenchCase, BenchGroup, BufferKind, Figures, MeasurePlan};
use crate::report::{BenchMode, Configuration};

const SOURCES: [(&str, &str); 5] = [
    ("bench.h", include_str!("../../mpi-bench/bench.h")),
    ("cores.c", include_str!("../../mpi-bench/cores.c")),
    ("main.c", include_str!("../../mpi-bench/main.c")),
    ("method.c", include_str!("../../mpi-bench/method.c")),
    ("operation.c", include_str!("../../mpi-bench/operation.c")),
];
const PROGRAM: &str = "outboard-mpi-bench";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const CASE_TIMEOUT: Duration = Duration::from_secs(1800);
/// Has Open MPI 4 and 5 start ranks as `outboard run` does: for any user, in any number, bound to no core.
const LIKE_OUTBOARD_RUN: [(&str, &str); 6] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
];

/// Has Open MPI and MPICH send between the ranks of one machine by TCP on loopback.
const OVER_TCP: [&str; 8] = [
    "OMPI_MCA_pml=ob1",
    "OMPI_MCA_btl=self,tcp",
    "OMPI_MCA_btl_tcp_if_include=lo",
    "MPIR_CVAR_NOLOCAL=1",
    "UCX_TLS=tcp,self",
    "UCX_NET_DEVICES=lo",
    "FI_PROVIDER=tcp",
    "FI_TCP_IFACE=lo",
];

#[derive(clap::Args)]
pub struct MpiArgs {
    /// The compiler of the MPI library. With no launcher, the mpirun beside it is used too.
    #[arg(long, env = "MPICC", default_value = "mpicc", value_name = "PROGRAM")]
    mpicc: PathBuf,
    #[command(flatten)]
    pub layer: LayerArgs,
}

/// The MPI layer's file, and the environment that preloads it and makes it offload every call.
pub struct LayerPreload {
    file: PathBuf,
    variables: Vec<OsString>,
}

impl MpiArgs {
    pub fn layer(&self, variables: &[(&str, &str)]) -> Result<LayerPreload> {
        let file = self.layer.file()?;
        let mut preload = OsString::from("LD_PRELOAD=");
        preload.push(preload_list(&file));
        let fixed = [
            ("OUTBOARD_MPI_MIN_BYTES", "0"),
            ("OUTBOARD_MPI_RULES", ""),
            ("OUTBOARD_MPI_REQUIRE", "1"),
            ("OUTBOARD_PROGRESS", "offload"),
        ];
        let variables = fixed.iter().chain(variables).map(|(name, value)| format!("{name}={value}").into());
        Ok(LayerPreload { file: file.canonicalize()?, variables: variables.chain([preload]).collect() })
    }

    fn build(&self, folder: &Path) -> Result<Vec<u8>> {
        SOURCES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
        let mut command = Command::new(&self.mpicc);
        command.args(["-std=gnu11", "-O2", "-o"]).arg(folder.join(PROGRAM));
        command.args(SOURCES[1..].iter().map(|(name, _)| folder.join(name)));
        let mpicc = self.mpicc.display();
        let output = command
            .output()
            .with_context(|| format!("cannot run {mpicc}; load an MPI module or give --mpicc"))?;
        ensure!(
            output.status.success(),
            "{mpicc} cannot build the benchmark: {}",
            summarize_errors(&output.stderr)
        );
        Ok(fs::read(folder.join(PROGRAM))?)
    }

    /// The launcher that belongs to the compiler: `mpirun.mpich` for `mpicc.mpich`, and so on.
    fn mpirun(&self) -> PathBuf {
        let suffix = self.mpicc.file_name().and_then(|name| name.to_str()?.strip_prefix("mpicc"));
        self.mpicc.with_file_name(format!("mpirun{}", suffix.unwrap_or_default()))
    }
}

pub struct MpiBench {
    pub library: String,
    /// Why the layer is not loaded.
    pub no_layer: Option<String>,
    stream: BufReader<UnixStream>,
    /// This rank's copy of the program. In a job of `outboard run`, rank 0 has `mpirun` here and the others have
    /// nothing.
    child: Option<ChildProcess>,
}

impl MpiBench {
    pub fn has(collective: Collective) -> bool {
        !matches!(collective, Collective::FanIn | Collective::FanOut)
    }

    pub fn start(
        args: &MpiArgs,
        control: &BenchGroup,
        launch: &Launch,
        layer: Result<LayerPreload>,
        over_tcp: bool,
    ) -> Result<Self> {
        ensure!(launch.launcher != "torchrun", "torchrun cannot start an MPI job; use mpirun or srun");
        // The folder is removed once the program is running. Compute nodes may have no compiler, so only rank 0 builds.
        let folder =
            control.agree(TempDir::with_prefix("outboard-").context("cannot make a temporary folder"))?;
        let built =
            control.agree(if launch.rank == 0 { args.build(folder.path()) } else { Ok(Vec::new()) })?;
        let program = folder.path().join(PROGRAM);
        let saved = fs::write(&program, control.share(built)?);
        let saved = saved.and_then(|()| fs::set_permissions(&program, fs::Permissions::from_mode(0o700)));
        control.agree(saved.with_context(|| format!("cannot write {}", program.display())))?;

        let mpirun = (launch.launcher == "outboard run").then(|| args.mpirun());
        let run = |layer| Self::run(control, mpirun.as_deref(), &program, layer, over_tcp);
        let no_layer = match layer.as_ref().map(|layer| run(Some(layer))) {
            Ok(Err(error)) if mpirun.is_some() => format!("{error:#}"),
            Ok(started) => return started,
            Err(error) => format!("{error:#}"),
        };
        Ok(Self { no_layer: Some(no_layer), ..run(None)? })
    }

    fn run(
        control: &BenchGroup,
        mpirun: Option<&Path>,
        program: &Path,
        layer: Option<&LayerPreload>,
        over_tcp: bool,
    ) -> Result<Self> {
        let name = socket_name(control)?;
        let listen = || {
            let address = SocketAddr::from_abstract_name(format!("{name}-{}", control.rank()))?;
            let listener = UnixListener::bind_addr(&address)?;
            listener.set_nonblocking(true)?;
            Ok(listener)
        };
        let listener = control.agree(listen())?;
        let mut command = Command::new(mpirun.unwrap_or("env".as_ref()));
        if mpirun.is_some() {
            command.args(["-np", &control.ranks().to_string(), "env"]).envs(LIKE_OUTBOARD_RUN);
            command.env_remove("OUTBOARD_RANK").env_remove("OUTBOARD_SIZE").env_remove("OUTBOARD_LOCAL_RANK");
        }
        command.args(OVER_TCP.iter().filter(|_| over_tcp));
        command.args(layer.iter().flat_map(|layer| &layer.variables)).arg(program).args(["--serve", &name]);
        command.stdin(Stdio::null()).stdout(Stdio::null());
        let starts = mpirun.is_none() || control.rank() == 0;
        let mut child = control.agree(starts.then(|| ChildProcess::start(&mut command)).transpose())?;

        let (started, mut found) = (Instant::now(), None);
        while control.max([found.is_none().into()])? == [1] {
            thread::sleep(POLL);
            let mut look = || {
                match found.is_none().then(|| listener.accept()) {
                    Some(Ok((stream, _))) => found = Some(read_hello(stream, control.ranks(), layer)?),
                    Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                    _ => {}
                }
                if let Some(child) = &mut child
                    && child.ends_within(Duration::ZERO)
                {
                    bail!("the MPI program did not start: {}", child.error_output());
                }
                ensure!(
                    started.elapsed() < START_TIMEOUT,
                    "the MPI program did not start in {START_TIMEOUT:?}"
                );
                Ok(())
            };
            control.agree(look())?;
        }
        let mpi = found.expect("every rank has been called");
        let no_layer = control.gather(&mpi.no_layer)?.into_iter().flatten().next();
        Ok(Self { child, no_layer, ..mpi })
    }

    pub fn measure(
        &mut self,
        configuration: &Configuration,
        case: &BenchCase,
        plan: &MeasurePlan,
    ) -> Result<Figures> {
        let (collective, bytes) = (case.signature.collective, case.signature.bytes);
        let mut words = vec![format!("{collective} --sizes {bytes} --budget-ms {}", plan.budget_ms)];
        words.extend(plan.iterations.map(|iterations| format!("--iters {iterations}")));
        words.extend(plan.sweeps.map(|sweeps| format!("--work {sweeps}")));
        let flags = [
            ("--time-only", plan.time_only),
            ("--late", plan.late),
            ("--pin", configuration.pinned),
            ("--bypass", configuration.progress != BenchMode::MpiLayer),
            ("--call blocking", configuration.progress == BenchMode::MpiBlocking),
            ("--buffers alloc-mem", case.buffers == BufferKind::Library),
        ];
        words.extend(flags.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag.into()));
        let mut line = String::new();
        let asked = writeln!(self.stream.get_mut(), "{}", words.join(" "));
        if !matches!(asked.and_then(|()| self.stream.read_line(&mut line)), Ok(1..)) {
            let words = self.child.as_mut().map_or("see rank 0".into(), ChildProcess::error_output);
            bail!("the MPI program stopped answering: {words}");
        }
        Ok(serde_json::from_str(&line)?)
    }

    /// Lets the program reach `MPI_Finalize`. Without that, the launcher would report the job as failed.
    pub fn finish(self) {
        drop(self.stream);
        self.child.map(|mut child| child.ends_within(START_TIMEOUT));
    }
}

fn read_hello(stream: UnixStream, ranks: u32, layer: Option<&LayerPreload>) -> Result<MpiBench> {
    let peer = socket_peercred(&stream)?;
    ensure!(peer.uid == rustix::process::geteuid(), "another user's process answered for the MPI program");
    stream.set_read_timeout(Some(CASE_TIMEOUT))?;
    let (mut stream, mut line) = (BufReader::new(stream), String::new());
    stream.read_line(&mut line)?;
    let (size, library) = line.trim().split_once(' ').context("the MPI program ended at once")?;
    ensure!(
        size == ranks.to_string(),
        "{library} sees {size} of the {ranks} ranks; use its own launcher, or srun with --mpi=pmix or --mpi=pmi2"
    );
    // The loader only warns of a library that it cannot preload.
    let maps = fs::read_to_string(format!("/proc/{}/maps", peer.pid.as_raw_pid()))?;
    let unloaded = layer.map(|layer| layer.file.to_string_lossy()).filter(|file| !maps.contains(&**file));
    let no_layer = unloaded.map(|file| format!("{file} cannot be preloaded"));
    Ok(MpiBench { library: library.replace(" Version:", ""), no_layer, stream, child: None })
}
