//! The control service's sockets.

use std::fs::{self, Permissions};
use std::future::ready;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use outboard_proto::control::Address;
use outboard_transport::link::doca::{self, DocaConfig};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::access::{AgentCredentials, Identity};
use crate::connections::{Connections, Origin};
use crate::service::Service;

enum ControlListener {
    Unix(UnixListener),
    Tcp(TcpListener),
    Doca(mpsc::UnboundedReceiver<std::os::unix::net::UnixStream>),
}

/// The listening sockets. Dropping this removes their files.
#[derive(Default)]
pub struct Listeners {
    sockets: Vec<(String, ControlListener)>,
    files: Vec<PathBuf>,
}

impl Listeners {
    pub async fn bind(addresses: &[String], doca: &DocaConfig) -> Result<Self> {
        let mut listeners = Self::default();
        for address in addresses {
            listeners.add(address, doca).await.with_context(|| format!("cannot listen on {address}"))?;
        }
        Ok(listeners)
    }

    async fn add(&mut self, text: &str, config: &DocaConfig) -> Result<()> {
        let socket = match Address::from(text) {
            Address::Abstract(name) => {
                (text.into(), ControlListener::Unix(UnixListener::bind(format!("\0{name}"))?))
            }
            Address::Path(path) => {
                let listener = bind_file(&path).await?;
                self.files.push(path);
                (text.into(), ControlListener::Unix(listener))
            }
            Address::Doca(name) => {
                // The channel needs no bound, because the device limits the number of clients.
                let (accepted, streams) = mpsc::unbounded_channel();
                doca::listen(config, &name, move |stream| drop(accepted.send(stream)))?;
                (text.into(), ControlListener::Doca(streams))
            }
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                (listener.local_addr()?.to_string(), ControlListener::Tcp(listener))
            }
        };
        self.sockets.push(socket);
        Ok(())
    }

    /// The addresses in the form that `OUTBOARD_AGENT` takes, with the ports that the system has chosen.
    pub fn addresses(&self) -> Vec<&str> {
        self.sockets.iter().map(|(address, _)| address.as_str()).collect()
    }

    /// Serves until it is dropped. With credentials, every TCP connection is mutual TLS.
    pub async fn serve(mut self, service: Service) {
        let mut servers = JoinSet::new();
        for (_, mut listener) in self.sockets.drain(..) {
            let (service, credentials) = (service.clone(), service.credentials().cloned());
            servers.spawn(async move {
                let mut connections = Connections::new(service);
                loop {
                    if let Err(error) = listener.accept(&mut connections, credentials.as_ref()).await {
                        tracing::warn!(%error, "cannot accept a connection");
                        // Wait before the next accept, which would fail at once for as long as no file descriptor is
                        // free.
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                }
            });
        }
        servers.join_all().await;
    }
}

impl ControlListener {
    async fn accept(
        &mut self,
        connections: &mut Connections,
        credentials: Option<&AgentCredentials>,
    ) -> io::Result<()> {
        match self {
            Self::Unix(listener) => {
                let (stream, _) = listener.accept().await?;
                let process = stream.peer_cred()?;
                let identity = Identity::local(process.pid().unwrap_or(0), process.uid());
                let socket = Some(stream.as_fd().try_clone_to_owned()?);
                connections.serve(Origin::User(process.uid()), socket, ready(Ok((stream, identity)))).await;
            }
            Self::Doca(streams) => {
                let stream = UnixStream::from_std(streams.recv().await.ok_or(ErrorKind::BrokenPipe)?)?;
                connections.serve(Origin::Host, None, ready(Ok((stream, Identity::ANONYMOUS)))).await;
            }
            Self::Tcp(listener) => {
                let (stream, address) = listener.accept().await?;
                let origin = Origin::Machine(address.ip());
                stream.set_nodelay(true)?;
                let socket = Some(stream.as_fd().try_clone_to_owned()?);
                let Some(credentials) = credentials.map(AgentCredentials::current) else {
                    connections.serve(origin, socket, ready(Ok((stream, Identity::ANONYMOUS)))).await;
                    return Ok(());
                };
                let opening = async move {
                    let (stream, role) = credentials.accept(stream).await?;
                    Ok((stream, Identity::remote(role)))
                };
                connections.serve(origin, socket, opening).await;
            }
        }
        Ok(())
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        for file in &self.files {
            fs::remove_file(file).ok();
        }
    }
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
