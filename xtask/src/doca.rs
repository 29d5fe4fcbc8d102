//! The checks of the `doca` link, and `cargo xtask doca`, which runs any command on the stand-in.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::cross::FEATURES;
use crate::tools::{LIBCLANG, cargo, is_root, require, run, target_dir, workspace};

const SDK_HEADERS: &str = "/opt/mellanox/doca/include";

/// The end-to-end tests that run over the link, by the start of their names.
const OVER_THE_LINK: &[&str] = &[
    "collectives::",
    "failures::a_rank_that_exits",
    "failures::quiesce",
    "failures::shrink",
    "hostile::memory",
    "memory::a_collective_gets",
    "memory::the_blocks",
    "offload::",
    "quotas::",
    "requests::",
    "service::handover",
    "service::isolation::idle_clients",
    "teams::",
];

const AS_ROOT: &str = "doca::as_root";

/// Those that also run with the stand-in's other extremes: wide limits, and no notification of anything. An idle
/// agent then has to poll, and costs more than the idle test allows.
const AGAIN: &[&str] = &[
    "collectives::two_agents",
    "offload::one_mebibyte",
    "requests::hundreds",
    "service::isolation::idle_clients",
];
const OTHER_EXTREMES: &str =
    "message_bytes=4080,queue=8192,sends=1024,dma_tasks=1024,dma_bytes=2097152,notify=0,quiet=1";

/// Run a command with the stand-in for DOCA in place of its libraries.
#[derive(clap::Args)]
pub struct Doca {
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Doca {
    pub fn run(&self) -> Result<ExitCode> {
        let mut command = Command::new(&self.command[0]);
        run(command.args(&self.command[1..]).env("LD_LIBRARY_PATH", stand_in(true)?))?;
        Ok(ExitCode::SUCCESS)
    }
}

fn compiler() -> Command {
    let mut cc = Command::new("cc");
    cc.current_dir(workspace()).args(["-std=gnu11", "-Wall", "-Wextra", "-Werror"]);
    cc
}

/// Builds the stand-in, and returns the folder in which it has the names of DOCA's libraries.
pub fn stand_in(has_experimental: bool) -> Result<PathBuf> {
    let folder = target_dir().join(if has_experimental { "doca-stand-in" } else { "doca-stand-in-stable" });
    fs::remove_dir_all(&folder).ok();
    fs::create_dir_all(&folder)?;
    let sources = ["core", "comch", "dma", "bridge"].map(|name| format!("tests/doca/{name}.c"));
    let flags = ["-O1", "-g", "-shared", "-fPIC", "-Idoca-sys/include", "-o"];
    let defines = (!has_experimental).then_some("-DWITHOUT_EXPERIMENTAL");
    run(compiler().args(defines).args(sources).args(flags).arg(folder.join("libdoca_common.so.3")))?;
    for name in ["libdoca_comch.so.3", "libdoca_dma.so.3"] {
        symlink("libdoca_common.so.3", folder.join(name))?;
    }
    Ok(folder)
}

/// Runs the end-to-end tests on the stand-in.
pub fn check() -> Result<()> {
    // With every feature, so that the lab uses the same build.
    require(&[LIBCLANG])?;
    // Most tests run without the experimental functions, since an armed progress engine then does nothing.
    let folder = stand_in(false)?;
    let tests = |filters: &[&str]| {
        let mut test = cargo("test");
        test.args(["--features", FEATURES, "--test", "e2e", "--"]).args(filters);
        test.env("LD_LIBRARY_PATH", &folder);
        test
    };
    let over_the_link = [("E2E_AGENT_FLAGS", "--link doca"), ("OUTBOARD_LINK", "doca")];
    let whole = stand_in(true)?;
    run(tests(&["--ignored", "doca::", "--skip", AS_ROOT]).env("LD_LIBRARY_PATH", &whole))?;
    let mut as_root = cargo("test");
    if !is_root()? {
        as_root.args(["--config", "target.'cfg(unix)'.runner='sudo --preserve-env=DOCA_STAND_IN_FOLDER'"]);
    }
    as_root.args(["--features", FEATURES, "--test", "e2e", "--", "--ignored", AS_ROOT]);
    run(as_root.env("DOCA_STAND_IN_FOLDER", whole))?;
    run(tests(OVER_THE_LINK)
        .args(["--skip", "a_large_vector_needs", "--skip", "collectives::with"])
        .envs(over_the_link))?;
    run(tests(AGAIN).envs(over_the_link).env("DOCA_STAND_IN", OTHER_EXTREMES))
}

/// Where the SDK is installed, compiles our declarations after its own.
pub fn check_header() -> Result<()> {
    let mut cc = compiler();
    if Path::new(SDK_HEADERS).join("doca_comch.h").exists() {
        cc.args(["-DOUTBOARD_DOCA_SDK", "-DDOCA_ALLOW_EXPERIMENTAL_API", "-isystem", SDK_HEADERS]);
    } else {
        eprintln!("there is no DOCA SDK in {SDK_HEADERS}, so the header is only compiled alone");
    }
    run(cc.args(["-fsyntax-only", "-xc", "doca-sys/include/doca.h"]))
}
