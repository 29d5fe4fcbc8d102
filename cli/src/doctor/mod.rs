//! `outboard doctor`: checks this machine and its agent, and says what to do about each failure.

mod agent;
mod machine;
mod report;
mod transfer;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use self::machine::MachineRole;
use self::report::Checklist;
use crate::operator::Agents;

const MOST_BYTES: u64 = 4 << 30;

#[derive(clap::Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    agents: Agents,
    /// Another agent, to which each common fabric is tested. May be repeated.
    #[arg(long, value_name = "ADDRESS")]
    peer: Vec<String>,
    /// The agent's config, to be checked [default: /etc/outboard/agent.toml, if it is there].
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The size of the largest transfer.
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = size)]
    bytes: u64,
    /// How long each call or transfer may take.
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Print one JSON object, to attach to a bug report. It holds no secret.
    #[arg(long)]
    json: bool,
}

fn size(text: &str) -> anyhow::Result<u64> {
    let bytes = outboard_proto::parse_bytes(text)?;
    anyhow::ensure!((8..=MOST_BYTES).contains(&bytes), "use 8 bytes to 4 GiB");
    Ok(bytes)
}

pub fn main(args: &DoctorArgs) -> anyhow::Result<ExitCode> {
    let mut report = Checklist::new(args.json);
    let side = machine::check(&mut report, Path::new("/"), args);
    for address in &args.agents.addresses() {
        let Some(own) = agent::describe(&mut report, "agent", address, args) else { continue };
        let link = agent::check_links(&mut report, &own, side == MachineRole::Card, args);
        for peer in &args.peer {
            if let Some(peer) = agent::describe(&mut report, "peer", peer.trim(), args) {
                agent::check_fabrics(&mut report, &own, link.as_deref(), &peer, args);
            }
        }
    }
    report.finish()
}
