//! `outboard doctor`: checks this machine and its agent, and says what to do about each failure.

mod agent;
mod card;
mod credentials;
mod hardware;
mod machine;
mod report;
mod revocation;
mod transfer;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;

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
    /// Also write the JSON to this file.
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Add the findings of `outboard doctor --json` on this host's card, from a file or from - for standard input.
    #[arg(long, value_name = "FILE")]
    card_report: Option<PathBuf>,
    /// The user as which a Comch server is tested [default: outboard, and only on a card].
    #[arg(long, value_name = "USER")]
    service_user: Option<String>,
    /// Be the rank that the doctor kills, on this link.
    #[arg(long, hide = true)]
    victim: Option<String>,
    /// Only start and stop a Comch server.
    #[arg(long, hide = true)]
    comch_server: bool,
}

fn size(text: &str) -> anyhow::Result<u64> {
    let bytes = outboard_proto::parse_bytes(text)?;
    anyhow::ensure!((8..=MOST_BYTES).contains(&bytes), "use 8 bytes to 4 GiB");
    Ok(bytes)
}

pub fn main(args: &DoctorArgs) -> anyhow::Result<ExitCode> {
    if let Some(link) = &args.victim {
        return hardware::be_victim(&args.agents.addresses()[0], link, args).map(|()| ExitCode::SUCCESS);
    } else if args.comch_server {
        return card::be_comch_server().map(|()| ExitCode::SUCCESS);
    }
    let mut report = Checklist::new(args.json);
    if let Some(file) = &args.card_report {
        report.include_card(file)?;
    }
    let create =
        |file: &PathBuf| File::create(file).with_context(|| format!("cannot write {}", file.display()));
    let output = args.output.as_ref().map(create).transpose()?;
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
    report.finish(output)
}
