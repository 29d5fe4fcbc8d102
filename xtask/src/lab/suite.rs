//! The RDMA tests: they run in a guest like this machine, wired to a Cortex-A72 guest that runs agents.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::guest::{Guest, Plan, Wire};
use crate::cross::Toolchain;
use crate::debian::Arch;
use crate::tools::{self, cargo, read, require, target_dir};

/// The test programs that need an RDMA device, by package.
const TESTS: [(&str, &str); 1] = [("outboard-transport", "verbs")];

/// The tests give the Arm guest its commands through a shell on the wire, which nothing else can reach.
const ARM_SCRIPT: &str = "exec /run/lab/busybox nc -ll -p 2222 -e /bin/sh";

/// Which tests to run.
#[derive(clap::Args, Default)]
pub struct Suite {
    /// Run the slow tests too, with optimised builds.
    #[arg(long, conflicts_with = "command")]
    pub long: bool,
    /// Run only the tests whose names contain this.
    #[arg(long, value_name = "NAME", conflicts_with = "command")]
    pub only: Vec<String>,
    /// Leave out the Arm guest, the cross build and the tests that need them.
    #[arg(long, conflicts_with = "command")]
    pub no_arm: bool,
}

impl Suite {
    pub fn run(&self) -> Result<()> {
        require(&[("/usr/include/infiniband/verbs.h", "libibverbs-dev"), tools::BINDGEN_NEEDS[0]])?;
        Guest::prepare(Arch::NATIVE)?;
        let mut script = String::from("status=0\n");
        let mut arguments = vec!["--test-threads=1", "--color=never", "--nocapture"];
        arguments.extend(self.long.then_some("--include-ignored"));
        arguments.extend(self.only.iter().map(String::as_str));
        if self.no_arm {
            arguments.push("--skip=arm::");
        } else {
            Guest::prepare(Arch::Arm64)?;
            let built = Toolchain::find(self.long)?.build()?;
            script += &format!("export LAB_ARM_PROGRAMS={}\n", shlex::try_quote(&built.to_string_lossy())?);
        }
        for program in self.build()? {
            let words = [program.as_str()].into_iter().chain(arguments.iter().copied());
            script += &format!("{} || status=1\n", shlex::try_join(words)?);
        }
        script += "exit $status";

        let (scratch, folder) = (TempDir::with_prefix("outboard-wire-")?, &target_dir());
        let socket = &scratch.path().join("wire");
        let plan = |arch, node, wire, script| Plan { arch, node, wire, folder, script, interactive: false };
        let arm = plan(Arch::Arm64, 2, Some(Wire::Listen(socket)), ARM_SCRIPT);
        let arm = (!self.no_arm).then(|| Guest::boot(&arm)).transpose()?;
        let host = Guest::boot(&plan(Arch::NATIVE, 1, arm.as_ref().map(|_| Wire::Connect(socket)), &script))?;
        let status = host.wait(Duration::from_mins(if self.long { 120 } else { 30 }))?;
        ensure!(status == 0, "a test in the lab failed");
        Ok(())
    }

    /// Builds the test programs, and returns their paths.
    fn build(&self) -> Result<Vec<String>> {
        let mut build = cargo("test");
        build.args(["--no-run", "--features", "verbs", "--message-format", "json-render-diagnostics"]);
        build.args(TESTS.iter().flat_map(|(package, test)| ["--package", package, "--test", test]));
        let messages = read(build.args(self.long.then_some("--release")))?;
        let messages = messages.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        let program = |test: &str| {
            let is_it =
                |message: &&Value| message["target"]["name"] == test && message["executable"].is_string();
            let path = messages.iter().find(is_it).and_then(|message| message["executable"].as_str());
            path.map(Into::into).context("cargo built no test program")
        };
        TESTS.iter().map(|(_, test)| program(test)).collect()
    }
}
