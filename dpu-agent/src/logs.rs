//! Where the agent's log goes.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

use crate::config::Config;

pub fn start(config: &Config) {
    let logs = tracing_subscriber::fmt().with_env_filter(EnvFilter::new(&config.log));
    logs.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).with_target(false).init();
}
