//! `outboard trace`: captures the phases of each collective on each agent, for Perfetto.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use outboard_proto::control::{
    DescribeRequest, MAX_TRACE_MS, MAX_TRACE_OPERATIONS, TraceReply, TraceRequest,
};

use super::{Agents, REPLY_TIMEOUT, all, call, timeline};
use crate::words::{plural, printable};

#[derive(clap::Args)]
pub struct TraceArgs {
    #[command(flatten)]
    agents: Agents,
    /// The file to write, in Trace Event JSON.
    #[arg(long, short, value_name = "FILE", default_value = "outboard-trace.json")]
    out: PathBuf,
    /// How long to capture.
    #[arg(long, short, value_name = "TIME", default_value = "2s", value_parser = super::time::<MAX_TRACE_MS>)]
    duration: Duration,
    /// Capture nothing, and take the operations that the flight recorders hold.
    #[arg(long, conflicts_with_all = ["duration", "max_operations"])]
    recent: bool,
    /// The most operations to capture on each agent.
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_TRACE_OPERATIONS)))]
    max_operations: u32,
}

async fn capture(address: String, request: TraceRequest) -> Result<(String, TraceReply)> {
    let time_limit = Duration::from_millis(request.duration_ms.into()) + 3 * REPLY_TIMEOUT;
    let calls = call(&address, time_limit, |mut client| async move {
        let name = client.describe(DescribeRequest {}).await?.into_inner().name;
        Ok((name, client.trace(request).await?.into_inner()))
    });
    calls.await
}

pub fn main(args: &TraceArgs) -> Result<ExitCode> {
    // The temporary file is created before the capture, so that a bad path wastes no capture. It is renamed at the end,
    // so that a failure keeps an older trace.
    let cannot = || format!("cannot write {}; choose another file with --out", args.out.display());
    let is_file = args.out.metadata().map_or(true, |found| found.is_file());
    ensure!(is_file, "{} is not a plain file; choose another with --out", args.out.display());
    let draft =
        || tempfile::NamedTempFile::new_in(args.out.parent().unwrap_or(Path::new("."))).with_context(cannot);
    draft()?;

    let duration_ms = if args.recent { 0 } else { (args.duration.as_millis() as u32).max(1) };
    let request = TraceRequest { duration_ms, max_operations: args.max_operations };
    let jobs = args.agents.addresses().into_iter().map(|address| capture(address, request));
    let results = super::block_on(async { Ok(all(jobs).await) })?;
    let asked = results.len();
    let report = |result: Result<_>| result.inspect_err(|error| eprintln!("outboard: {error:#}")).ok();
    let captures: Vec<(String, TraceReply)> = results.into_iter().filter_map(report).collect();
    if captures.is_empty() {
        return Ok(ExitCode::FAILURE);
    }
    let file = draft()?;
    let mut writer = BufWriter::new(file.as_file());
    timeline::write(&captures, &mut writer).and_then(|()| writer.flush()).with_context(cannot)?;
    drop(writer);
    file.persist(&args.out).with_context(cannot)?;

    for (name, _) in captures.iter().filter(|(_, reply)| reply.truncated) {
        eprintln!("outboard: agent {} stopped early; raise --max-operations to see more", printable(name));
    }
    let operations =
        plural(captures.iter().map(|(_, reply)| reply.operations.len()).sum::<usize>(), "operation");
    let (agents, out) = (plural(captures.len(), "agent"), args.out.display());
    super::print(&format!("wrote {operations} of {agents} to {out}; open it in Perfetto\n"))?;
    Ok(u8::from(captures.len() < asked).into())
}
