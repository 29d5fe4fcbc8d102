//! The control service's sockets.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use outboard_proto::control::Address;
use outboard_proto::control::control_server::ControlServer;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_stream::{Stream, StreamExt};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use crate::service::Service;

enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

/// Dropping it removes the sockets' files.
#[derive(Default)]
pub struct Listeners {
    sockets: Vec<(String, Listener)>,
    files: Vec<PathBuf>,
}

impl Listeners {
    pub async fn bind(addresses: &[String]) -> Result<Self> {
        let mut listeners = Self::default();
        for address in addresses {
            listeners.add(address).await.with_context(|| format!("cannot listen on {address}"))?;
        }
        Ok(listeners)
    }

    async fn add(&mut self, text: &str) -> Result<()> {
        let socket = match Address::from(text) {
            Address::Abstract(name) => {
                (text.into(), Listener::Unix(UnixListener::bind(format!("\0{name}"))?))
            }
            Address::Path(path) => {
                let listener = bind_file(&path).await?;
                self.files.push(path);
                (text.into(), Listener::Unix(listener))
            }
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                (listener.local_addr()?.to_string(), Listener::Tcp(listener))
            }
        };
        self.sockets.push(socket);
        Ok(())
    }

    /// As a rank would write them, with the ports that were chosen.
    pub fn addresses(&self) -> Vec<&str> {
        self.sockets.iter().map(|(address, _)| address.as_str()).collect()
    }

    /// Serves until it is dropped.
    pub async fn serve(mut self, service: Service) -> Result<()> {
        let mut servers = JoinSet::new();
        for (_, listener) in self.sockets.drain(..) {
            let (server, service) = (Server::builder(), ControlServer::new(service.clone()));
            match listener {
                Listener::Unix(listener) => servers
                    .spawn(server.serve_with_incoming(service, patient(UnixListenerStream::new(listener)))),
                Listener::Tcp(listener) => {
                    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
                    servers.spawn(server.serve_with_incoming(service, patient(incoming)))
                }
            };
        }
        servers.join_next().await.context("there is nothing to listen on")???;
        bail!("the control service has stopped")
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        for file in &self.files {
            fs::remove_file(file).ok();
        }
    }
}

/// Pauses after a failed accept, which would otherwise repeat at once for as long as files are short.
fn patient<T>(incoming: impl Stream<Item = std::io::Result<T>>) -> impl Stream<Item = std::io::Result<T>> {
    incoming.then(async |accepted| {
        if let Err(error) = &accepted {
            tracing::warn!(%error, "cannot accept a connection");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        accepted
    })
}

/// Binds a socket that every user may connect to, in place of one that a killed agent has left.
async fn bind_file(path: &Path) -> Result<UnixListener> {
    if let Ok(found) = fs::symlink_metadata(path) {
        match UnixStream::connect(path).await {
            _ if !found.file_type().is_socket() => bail!("it is a file and no socket; choose another path"),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            _ => bail!("another agent is there; stop it, or choose another path with --listen"),
        }
    }
    let remedy = "its folder must exist and be writable; or choose another path with --listen";
    let listener = UnixListener::bind(path).context(remedy)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}
