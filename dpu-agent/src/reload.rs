//! SIGHUP, on which a running agent reads its config and the files that the config names again.

use anyhow::{Result, bail};
use tokio::signal::unix::Signal;

use crate::Flags;
use crate::config::AgentConfig;
use crate::logs::LogFilter;
use crate::service::Service;

pub struct Reloader<'a> {
    pub flags: &'a Flags,
    pub started_with: &'a AgentConfig,
    pub service: &'a Service,
    pub log_filter: LogFilter,
}

impl Reloader<'_> {
    /// Reloads after each signal, for as long as the runtime lasts.
    pub async fn run(self, mut hang_up: Signal) {
        while hang_up.recv().await.is_some() {
            let outcome = match self.reload() {
                Ok(()) => "done",
                Err(error) => {
                    tracing::error!(error = format!("{error:#}"), "cannot reload, so nothing has changed");
                    "failed"
                }
            };
            metrics::counter!("outboard_reloads_total", "outcome" => outcome).increment(1);
        }
    }

    /// Applies the log level, the tuning table and the credentials: all of them, or none if any is wrong.
    fn reload(&self) -> Result<()> {
        let config = self.flags.load_config()?;
        match (self.service.credentials(), config.load_credentials()?) {
            (Some(current), Some(new)) => current.replace(new),
            (None, None) => {}
            _ => bail!("adding or removing `credentials` takes a restart"),
        }
        self.service.set_tuning(&config.tuning);
        self.log_filter.set(&config);
        if config.differs_beyond_reload(self.started_with) {
            tracing::warn!("keys other than log, tuning and credentials have changed, which takes a restart");
        }
        tracing::info!("reloaded");
        Ok(())
    }
}
