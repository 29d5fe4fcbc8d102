//! Who is calling, and what they may do.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use outboard_proto::{Credentials, Role};
use outboard_transport::fabric::FabricKey;
use outboard_transport::link::Caller;
use tokio::sync::watch;
use tonic::Status;

/// Who is at the other end of a control connection.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub caller: Caller,
    pub is_admin: bool,
}

impl Identity {
    /// A caller that has not been authenticated.
    pub const ANONYMOUS: Self = Self { caller: Caller::Remote, is_admin: false };

    /// A caller on a Unix socket. Root and the agent's own user are admins, because they could stop the agent anyway.
    pub fn local(pid: i32, uid: u32) -> Self {
        Self {
            caller: Caller::Local { pid, uid },
            is_admin: uid == 0 || uid == rustix::process::geteuid().as_raw(),
        }
    }

    pub fn remote(role: Role) -> Self {
        Self { caller: Caller::Remote, is_admin: role == Role::Admin }
    }

    pub fn require_admin(&self) -> Result<(), Status> {
        let remedy = "this is for admins: run it as root on the agent's machine, or with admin.pem in \
                      OUTBOARD_CREDENTIALS";
        self.is_admin.then_some(()).ok_or_else(|| Status::permission_denied(remedy))
    }
}

/// Reads the agent's own credentials.
pub fn load_credentials(file: &Path) -> Result<Credentials> {
    let (credentials, name) = (Credentials::load(file)?, file.display());
    let is_an_agent_s = credentials.role() == Role::Agent && !credentials.fabric_keys().is_empty();
    ensure!(is_an_agent_s, "{name} does not hold an agent's credentials; use agent.pem");
    let is_private = file.metadata()?.permissions().mode() & 0o007 == 0;
    ensure!(is_private, "every user can use {name} and so pose as an agent; run `chmod o= {name}`");
    Ok(credentials)
}

/// The agent's credentials, which a reload replaces for every clone. Connections that are open are not affected.
#[derive(Clone)]
pub struct AgentCredentials {
    current: watch::Sender<Credentials>,
    fabric_key: FabricKey,
}

impl AgentCredentials {
    pub fn new(credentials: Credentials) -> Self {
        let fabric_key = FabricKey::new(&credentials.fabric_keys()[0]);
        fabric_key.replace(credentials.fabric_keys());
        Self { current: watch::Sender::new(credentials), fabric_key }
    }

    pub fn replace(&self, credentials: Credentials) {
        self.fabric_key.replace(credentials.fabric_keys());
        self.current.send_replace(credentials);
    }

    pub fn current(&self) -> Credentials {
        self.current.borrow().clone()
    }

    /// The key for the fabrics, which follows each replacement.
    pub fn fabric_key(&self) -> FabricKey {
        self.fabric_key.clone()
    }

    /// When the certificate expires, in seconds since 1970, if it does.
    pub fn expiry_unix_s(&self) -> Option<u64> {
        Some(self.current.borrow().expiry()?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
    }
}
