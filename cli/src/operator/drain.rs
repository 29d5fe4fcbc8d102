//! `outboard drain`: stops agents taking new teams, and waits for those that they have.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use outboard_proto::control::{DescribeRequest, DrainRequest, StatusRequest};

use super::{Agents, REPLY_TIMEOUT, all, call, print};
use crate::words::{plural, printable};

const POLL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct DrainArgs {
    #[command(flatten)]
    agents: Agents,
    /// Fail if teams remain after this long. The agent goes on draining [default: no limit].
    #[arg(long, value_name = "TIME", value_parser = super::time::<{ u32::MAX }>)]
    timeout: Option<Duration>,
    /// Return without waiting for the teams.
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
    /// Take new teams again.
    #[arg(long, conflicts_with_all = ["timeout", "no_wait"])]
    cancel: bool,
}

pub fn main(args: &DrainArgs) -> Result<ExitCode> {
    let DrainArgs { timeout, no_wait, cancel, .. } = *args;
    let jobs = args.agents.addresses().into_iter().map(|address| async move {
        let result = drain(&address, cancel, no_wait, timeout).await;
        result.inspect_err(|error| eprintln!("outboard: {error:#}")).is_ok()
    });
    let succeeded = super::block_on(async { Ok(all(jobs).await) })?;
    Ok(u8::from(succeeded.contains(&false)).into())
}

async fn drain(address: &str, cancel: bool, no_wait: bool, timeout: Option<Duration>) -> Result<()> {
    let about = call(address, REPLY_TIMEOUT, |mut client| async move {
        client.drain(DrainRequest { cancel }).await?;
        client.describe(DescribeRequest {}).await
    });
    let (name, started) = (printable(&about.await?.get_ref().name), Instant::now());
    let say = |news: &str| Ok(print(&format!("agent {name} {news}\n")).map(drop)?);
    if cancel {
        return say("takes new teams");
    }
    let mut reported_missing = 0;
    loop {
        let figures =
            call(address, REPLY_TIMEOUT, |mut client| async move { client.status(StatusRequest {}).await });
        let figures = figures.await?.into_inner();
        let teams = plural(figures.team_count, "team");
        if !figures.draining {
            bail!("agent {name} takes new teams again: the drain was cancelled, or the agent has restarted");
        } else if figures.team_count == 0 {
            return say("is drained; `outboard drain --cancel` puts it back to work");
        } else if no_wait {
            return say(&format!("is draining, and has {teams}"));
        } else if timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
            bail!("agent {name} still has {teams}, and goes on draining; `outboard status` shows them");
        } else if std::mem::replace(&mut reported_missing, figures.team_count) != figures.team_count {
            say(&format!("is draining; waiting for {teams}"))?;
        }
        tokio::time::sleep(POLL).await;
    }
}
