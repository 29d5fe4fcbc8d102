//! The RDMA tests: they run in a guest like this machine, wired to a Cortex-A72 guest that runs agents.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::guest::{Guest, Plan, Wire};
use crate::cross::{FEATURES, Toolchain};
use crate::debian::Arch;
use crate::tools::{self, cargo, read, require, target_dir};

/// The test programs that need an RDMA device.
const TESTS: [&str; 3] = ["verbs", "e2e", "counts"];

/// An emulated machine is slow to pin memory, has no core to spare for polling, and can stall for seconds.
pub const SETTINGS: &str = "export LAB=1 OUTBOARD_LINK=rdma OUTBOARD_FABRIC=verbs OUTBOARD_POOL=4M OUTBOARD_SPIN=0us \
                        OUTBOARD_RDMA_DEVICE=rxe0 OUTBOARD_RDMA_TIMEOUT_MS=3500\n";
const AGENT_FLAGS: &str =
    "E2E_AGENT_FLAGS=--link rdma --fabric verbs --set pool=4M --set spin=0us --set silence=1min";

/// The ordinary end-to-end tests that the long form repeats over RDMA.
const REPEATED: [&str; 5] = [
    "collectives::three_agents",
    "failures::shrink::a_team_shrinks_down_to_one_rank_as_ranks_and_agents_are_killed",
    "offload::eight_bytes_complete_while_the_ranks_are_stopped",
    "offload::a_rank_has_no_hidden_thread",
    "service::handover::a_job_goes_on_while_two_agents_are_replaced_in_turn",
];

/// The tests give the Arm guest its commands through a shell on the wire, which nothing else can reach.
const ARM_SCRIPT: &str = "exec /run/lab/busybox nc -ll -p 2222 -e /bin/sh";

/// Which tests to run.
#[derive(clap::Args, Default)]
pub struct Suite {
    /// Run the slow tests and the counting benchmark too.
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
    /// What the long form adds to the short one.
    pub fn only_long() -> Self {
        let only = ["::long_", "counts"].into_iter().chain(REPEATED).map(Into::into).collect();
        Self { long: true, only, no_arm: false }
    }

    pub fn run(&self) -> Result<()> {
        require(&[tools::LIBCLANG])?;
        Guest::prepare(Arch::NATIVE)?;
        let mut script = format!("status=0\n{SETTINGS}");
        if !self.no_arm {
            Guest::prepare(Arch::Arm64)?;
            let built = Toolchain::find(false)?.build()?;
            script += &format!("export LAB_ARM_PROGRAMS={}\n", shlex::try_quote(&built.to_string_lossy())?);
        }
        for command in self.commands()? {
            script += &format!("{} || status=1\n", shlex::try_join(command.iter().map(String::as_str))?);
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

    /// What the guest runs, in turn.
    fn commands(&self) -> Result<Vec<Vec<String>>> {
        let programs = self.build()?;
        let is_wanted = |name: &str| {
            let is_chosen = self.only.iter().any(|only| name.contains(only));
            let is_usual = self.only.is_empty() && (self.long || !name.contains("::long_"));
            (is_chosen || is_usual) && !(self.no_arm && name.contains("arm::"))
        };
        let list = |program: &str| -> Result<Vec<String>> {
            let listing = read(Command::new(program).args(["--list", "--format=terse"]))?;
            Ok(listing.lines().filter_map(|line| Some(line.strip_suffix(": test")?.into())).collect())
        };
        let [transport, e2e, counts] = &programs[..] else { unreachable!("there is one for each test") };
        let mut lab = list(e2e)?;
        lab.retain(|name| name.starts_with("lab::"));
        let is_extra = |name: &str| (self.long || !self.only.is_empty()) && is_wanted(name);
        let repeated = REPEATED.into_iter().filter(|name| is_extra(name)).map(Into::into).collect();

        let mut commands = Vec::new();
        for (start, mut names) in
            [(&[&**transport][..], list(transport)?), (&[e2e], lab), (&["env", AGENT_FLAGS, e2e], repeated)]
        {
            names.retain(|name| is_wanted(name));
            let flags = ["--test-threads=1", "--color=never", "--nocapture", "--include-ignored", "--exact"];
            if !names.is_empty() {
                commands.push(start.iter().chain(&flags).map(ToString::to_string).chain(names).collect());
            }
        }
        if is_extra("counts") {
            require(&[("strace", "strace")])?;
            commands.push(vec![counts.clone()]);
        }
        ensure!(!commands.is_empty(), "no test's name contains {}", self.only.join(" or "));
        Ok(commands)
    }

    /// Builds the test programs, and returns their paths.
    fn build(&self) -> Result<Vec<String>> {
        let mut build = cargo("test");
        build.args(["--no-run", "--features", FEATURES, "--message-format", "json-render-diagnostics"]);
        build.args(TESTS.iter().flat_map(|test| ["--test", test]));
        let messages = read(&mut build)?;
        let messages = messages.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        let program = |test: &str| {
            let is_it =
                |message: &&Value| message["target"]["name"] == test && message["executable"].is_string();
            let path = messages.iter().find(is_it).and_then(|message| message["executable"].as_str());
            path.map(Into::into).context("cargo built no test program")
        };
        TESTS.into_iter().map(program).collect()
    }
}
