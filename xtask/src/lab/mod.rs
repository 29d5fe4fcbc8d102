//! `cargo xtask lab`: real verbs without an adapter, in QEMU guests with the kernel's Soft-RoCE driver.

mod guest;
mod image;
mod suite;

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

pub use self::guest::{Guest, Plan, Wire};
pub use self::suite::{SETTINGS, Suite};
use crate::debian::Arch;

/// Run the RDMA tests, or a command of yours, on emulated machines with a RoCE device.
#[derive(clap::Args)]
pub struct Lab {
    #[command(flatten)]
    suite: Suite,
    /// The guest that runs COMMAND.
    #[arg(long, value_enum, default_value = Arch::NATIVE.name(), requires = "command")]
    arch: Arch,
    /// What to run in the guest, as root, in the current folder.
    #[arg(last = true)]
    command: Vec<String>,
}

impl Lab {
    pub fn run(self) -> Result<ExitCode> {
        if self.command.is_empty() {
            return self.suite.run().map(|()| ExitCode::SUCCESS);
        }
        let script = &shlex::try_join(self.command.iter().map(String::as_str))?;
        let folder = &env::current_dir()?;
        let plan = Plan { arch: self.arch, node: 1, wire: None, folder, script, interactive: true };
        Ok(Guest::boot(&plan)?.wait(Duration::MAX)?.into())
    }
}
