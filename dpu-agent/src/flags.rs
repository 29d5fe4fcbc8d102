//! The command line. Most flags stand for a key of the config, and override the file.

use std::path::PathBuf;

use anyhow::{Context, Result};
use toml::{Table, Value};

use crate::config::AgentConfig;

/// What `--version` prints after the name of either program.
pub const VERSION: &str = if outboard_engine::CHECKS_ENABLED {
    env!("CARGO_PKG_VERSION")
} else {
    concat!(env!("CARGO_PKG_VERSION"), " (unchecked: built without the checks of signatures and deadlines)")
};

/// Runs collectives for the ranks of one host.
#[derive(clap::Parser)]
#[command(name = "outboard-agent", version = VERSION)]
pub struct Flags {
    /// The config file.
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Check that the agent could start on this machine with this config file, and exit.
    #[arg(long, value_name = "FILE", conflicts_with = "config")]
    pub(crate) check_config: Option<PathBuf>,
    /// Where ranks connect: a socket's path, @NAME, IP:PORT or doca:NAME. May be repeated.
    #[arg(long, value_name = "ADDRESS")]
    listen: Vec<String>,
    /// What errors and reports call this agent [default: the machine's name].
    #[arg(long)]
    name: Option<String>,
    /// The host links to offer, the preferred one first.
    #[arg(long, value_name = "LINK", value_delimiter = ',')]
    link: Vec<String>,
    /// The fabrics to offer, the preferred one first.
    #[arg(long, value_name = "[NAME=]KIND[@IP:PORT]", value_delimiter = ',')]
    fabric: Vec<String>,
    /// What to log: error, warn, info, debug, or a list of MODULE=LEVEL.
    #[arg(long, value_name = "FILTER")]
    log: Option<String>,
    /// Any other key of the config, such as workers=2 or quota.teams=16. May be repeated.
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Print `ready` and the addresses on standard output once ranks can connect, and then `metrics` and
    /// its address if there is one.
    #[arg(long)]
    pub(crate) ready: bool,
    /// Stop when standard input ends, so as not to outlive the program that started it.
    #[arg(long)]
    pub(crate) exit_with_stdin: bool,
}

impl Flags {
    /// Reads the config file, if one is named, and lays the flags over it.
    pub(crate) fn load_config(&self) -> Result<AgentConfig> {
        AgentConfig::load(self.check_config.as_deref().or(self.config.as_deref()), &self.settings()?)
    }

    /// The keys of the config that the flags set, in dotted form, with their values.
    pub(crate) fn settings(&self) -> Result<Vec<(String, Value)>> {
        let fabrics: Vec<Table> = self.fabric.iter().map(|text| fabric(text)).collect();
        let named = [
            ("listen", (!self.listen.is_empty()).then(|| self.listen.clone().into())),
            ("links", (!self.link.is_empty()).then(|| self.link.clone().into())),
            ("fabric", (!fabrics.is_empty()).then(|| fabrics.into())),
            ("name", self.name.clone().map(Value::from)),
            ("log", self.log.clone().map(Value::from)),
        ];
        let named = named.into_iter().filter_map(|(key, value)| Some(Ok((key.into(), value?))));
        named.chain(self.set.iter().map(|text| setting(text))).collect()
    }
}

fn fabric(text: &str) -> Table {
    let (text, listen) = text.split_once('@').map_or((text, None), |(text, listen)| (text, Some(listen)));
    let (name, kind) = text.split_once('=').map_or((None, text), |(name, kind)| (Some(name), kind));
    let keys = [("name", name), ("kind", Some(kind)), ("listen", listen)];
    keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?.trim().into()))).collect()
}

/// Text needs no quotes here.
fn setting(text: &str) -> Result<(String, Value)> {
    let (key, value) = text.split_once('=').with_context(|| format!("--set {text}: write KEY=VALUE"))?;
    Ok((key.trim().into(), value.trim().parse().unwrap_or_else(|_| value.trim().into())))
}
