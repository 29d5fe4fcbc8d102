//! Checks a config against this machine and this build, by trying what the start would do.
//!
//! The agent may be running meanwhile. So nothing here takes one of its ports, files or service names, and whether
//! those are free is not checked.

use std::net::TcpListener;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use outboard_driver::Driver;
use outboard_proto::control::{Address, DEFAULT_ADDRESS};
use outboard_transport::link::{LinkConfig, doca};

use super::AgentConfig;

/// The pool with which the devices are tried. They lock it, and whoever runs the check may have a lower limit on locked
/// memory than the service has.
const TRIAL_POOL_BYTES: u64 = 64 << 10;
const TRIAL_CHUNK_BYTES: u64 = 4 << 10;

impl AgentConfig {
    pub fn check_machine(&self) -> Result<()> {
        let mut devices = self.driver();
        let mut uses_doca =
            devices.links.extract_if(.., |link| matches!(link, LinkConfig::Doca(_))).count() > 0;
        for text in &self.listen {
            match Address::from(text.as_str()) {
                Address::Path(path) => check_socket_file(&path).with_context(|| format!("listen: {text}"))?,
                Address::Doca(_) => uses_doca = true,
                Address::Abstract(_) | Address::Tcp(_) => {}
            }
        }
        self.check_handover_folder()?;
        for (key, mut address) in self.tcp_addresses() {
            address.set_port(0);
            let remedy = || format!("{key}: {} is not this machine's; see `ip address`", address.ip());
            TcpListener::bind(address).with_context(remedy)?;
        }
        if uses_doca {
            doca::describe().context("cannot use DOCA")?;
        }

        let mut pool_only = self.driver();
        let limits = pool_only.limits()?;
        pool_only.pool_bytes.get_or_insert(limits.pool_bytes());
        pool_only.chunk_bytes = Some(limits.slot_bytes.into());
        (pool_only.links, pool_only.fabrics) = (Vec::new(), Vec::new());
        Driver::new(&pool_only)?;

        (devices.pool_bytes, devices.chunk_bytes) = (Some(TRIAL_POOL_BYTES), Some(TRIAL_CHUNK_BYTES));
        devices.fabrics.iter_mut().for_each(|fabric| fabric.listen.set_port(0));
        Driver::new(&devices)?;
        Ok(())
    }

    /// A missing folder would otherwise show only when the file is written, which is too late for the jobs.
    pub fn check_handover_folder(&self) -> Result<()> {
        let check =
            |file| check_folder_of(file).with_context(|| format!("handover_file: {}", file.display()));
        self.handover_file.as_deref().map_or(Ok(()), check)
    }
}

fn check_socket_file(path: &Path) -> Result<()> {
    let is_socket_or_absent = path.symlink_metadata().map_or(true, |found| found.file_type().is_socket());
    ensure!(is_socket_or_absent, "it is a file and no socket; choose another path");
    check_folder_of(path)
}

fn check_folder_of(path: &Path) -> Result<()> {
    // systemd makes the folder of the default socket when it starts the service.
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let is_absent = |folder: &Path| !folder.is_dir() && Some(folder) != Path::new(DEFAULT_ADDRESS).parent();
    ensure!(!folder.is_some_and(is_absent), "its folder does not exist; make it, or choose another path");
    Ok(())
}
