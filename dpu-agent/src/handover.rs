//! SIGUSR2, on which the agent hands its jobs over to the next one that starts with the same `handover_file`.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use outboard_driver::{HandoverLimits, HandoverState};
use serde::{Deserialize, Serialize};

use crate::service::Service;

/// The version of the file's format.
const VERSION: u32 = 1;
const POLL_PERIOD: Duration = Duration::from_millis(2);

/// The file, which is JSON.
#[derive(Serialize, Deserialize)]
pub struct HandoverFile {
    version: u32,
    /// Ranks and peers may have given up after this time, so a later start must not take over.
    valid_until: SystemTime,
    state: HandoverState,
}

/// Returns when the driver is ready to hand over.
pub async fn pause_teams(service: &Service, limits: HandoverLimits) {
    tracing::info!("pausing the teams for a handover");
    while service
        .call_driver(move |driver| driver.advance_handover(limits))
        .await
        .is_ok_and(|is_ready| !is_ready)
    {
        tokio::time::sleep(POLL_PERIOD).await;
    }
}

impl HandoverFile {
    /// Sends the clients to the successor, and stops the driver. The control service must no longer be listening.
    pub async fn take_from(service: &Service, limits: HandoverLimits) -> Result<Self> {
        let valid_until = SystemTime::now() + limits.timeout;
        let state = service.call_driver(move |driver| driver.hand_over(limits)).await?;
        Ok(Self { version: VERSION, valid_until, state })
    }

    /// Writes the file, which only the agent's user may read.
    pub fn write(&self, path: &Path) -> Result<()> {
        let write = || -> Result<()> {
            remove(path)?;
            let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
            Ok(file.write_all(&serde_json::to_vec(self)?)?)
        };
        write().with_context(|| format!("cannot write {}, so the jobs are lost", path.display()))
    }

    /// What a predecessor has left at `path`, if this agent can take that over. `config` is then adapted to it.
    pub fn read(path: &Path, config: &mut outboard_driver::Config) -> Option<HandoverState> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            bytes => bytes,
        };
        let open = || -> Result<HandoverState> {
            let Self { version, valid_until, state } = serde_json::from_slice(&bytes?)?;
            ensure!(version <= VERSION, "a later release has written it");
            ensure!(SystemTime::now() < valid_until, "its `handover_timeout` has passed");
            state.adapt(config).map_err(anyhow::Error::msg)?;
            Ok(state)
        };
        let warn = |error: &anyhow::Error| {
            tracing::warn!(file = %path.display(), %error, "cannot take over the jobs of the last agent");
        };
        open().inspect_err(warn).ok()
    }
}

/// Removes the file, so that no later start goes back to the same cut.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}
