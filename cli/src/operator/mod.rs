//! The commands that look at running agents: `status`, `top`, `trace` and `drain`.

pub mod drain;
mod gather;
mod screen;
pub mod status;
mod text;
mod timeline;
pub mod top;
pub mod trace;

use std::error::Error;
use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use anyhow::{Result, anyhow};
use outboard_proto::control::{Address, AgentClient, DEFAULT_ADDRESS};
use tokio::time::timeout;

use crate::words::printable;

/// How long an agent has to answer, in addition to any time that the request tells it to wait.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// This is enough for the largest trace.
const MAX_REPLY_BYTES: usize = 256 << 20;

/// Which agents to ask.
#[derive(clap::Args)]
pub struct Agents {
    /// The agents: socket paths, @NAME or HOST:PORT, separated by commas.
    #[arg(long, short, value_name = "ADDRESS", env = "OUTBOARD_AGENT", value_delimiter = ',')]
    #[arg(default_value = DEFAULT_ADDRESS)]
    agent: Vec<String>,
}

impl Agents {
    pub fn addresses(&self) -> Vec<String> {
        let mut addresses: Vec<String> = Vec::new();
        for address in self.agent.iter().flat_map(|list| list.lines()).map(str::trim) {
            if !address.is_empty() && !addresses.iter().any(|known| known == address) {
                addresses.push(address.into());
            }
        }
        if addresses.is_empty() { vec![DEFAULT_ADDRESS.into()] } else { addresses }
    }
}

/// Makes calls to one agent, and turns any failure into a message for the user.
async fn call<T, F: Future<Output = Result<T, tonic::Status>>>(
    address: &str,
    time_limit: Duration,
    calls: impl FnOnce(AgentClient) -> F,
) -> Result<T> {
    let agent = Address::from(address);
    let absent = |cause: String| anyhow!("cannot reach an agent at {address}: {cause}");
    let all = async {
        let remedy = |error| absent(format!("{error}; name a running one with --agent"));
        let client = agent.connect().await.map_err(remedy)?.max_decoding_message_size(MAX_REPLY_BYTES);
        calls(client).await.map_err(|status| match status.source() {
            Some(cause) => absent(agent.explain(cause)),
            None => anyhow!("the agent at {address} refuses: {}", printable(status.message())),
        })
    };
    let stuck =
        |_| absent(format!("no answer in {time_limit:?}; it may be stopped or stuck, so ask another"));
    timeout(time_limit, all).await.map_err(stuck)?
}

/// Runs the futures concurrently, and returns their results in order.
async fn all<T: Send + 'static>(
    jobs: impl Iterator<Item = impl Future<Output = T> + Send + 'static>,
) -> Vec<T> {
    let mut results = Vec::new();
    for task in jobs.map(tokio::spawn).collect::<Vec<_>>() {
        results.push(task.await.expect("a call does not panic"));
    }
    results
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Prints `text`. Returns false if the reader has gone, as after `| head`.
fn print(text: &str) -> io::Result<bool> {
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true),
    }
}

/// Parses a time of at most `MOST_MS` milliseconds.
fn time<const MOST_MS: u32>(text: &str) -> Result<Duration, String> {
    let most = Duration::from_millis(MOST_MS.into());
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match seconds.or_else(|| humantime::parse_duration(text.trim()).ok()) {
        Some(time) if time <= most => Ok(time),
        Some(_) => Err(format!("the most is {}", humantime::format_duration(most))),
        None => Err("write a time such as 500ms, 2s or 10m".into()),
    }
}
