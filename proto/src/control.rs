//! The gRPC control API, and how to reach an agent that serves it.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::{fmt, io};

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tonic::transport::{Channel, Endpoint};

pub use self::generated::*;
use crate::Credentials;

#[allow(missing_docs)]
mod generated {
    tonic::include_proto!("outboard.v1");
}

/// Where an agent listens unless it is told otherwise.
pub const DEFAULT_ADDRESS: &str = "/run/outboard/agent.sock";

/// The port of an address that names a machine and no port.
pub const DEFAULT_PORT: u16 = 7470;

/// The secret in `OUTBOARD_JOB_TOKEN`, with which a job's owner can see its teams. It is empty if there is none.
pub fn job_token() -> String {
    std::env::var_os("OUTBOARD_JOB_TOKEN").unwrap_or_default().to_string_lossy().trim().into()
}

/// The longest trace.
pub const MAX_TRACE_MS: u32 = 600_000;
/// The most operations in a trace.
pub const MAX_TRACE_OPERATIONS: u32 = 100_000;

/// A connection to an agent.
pub type AgentClient = control_client::ControlClient<Channel>;

impl DescribeReply {
    /// Whether the agent serves a library that speaks this version of the protocol.
    pub fn supports_protocol(&self, protocol: u32) -> bool {
        (self.oldest_protocol..=self.newest_protocol).contains(&protocol)
    }
}

/// Where an agent's control service is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// A Unix socket in the file system.
    Path(PathBuf),
    /// `@name`: a Unix socket with no file.
    Abstract(String),
    /// `HOST:PORT`. It may be written with `tcp://` in front, and an IP address or `localhost` needs no port.
    Tcp(String),
    /// `doca:NAME`: a Comch service on this host's BlueField.
    Doca(String),
}

impl From<&str> for Address {
    fn from(text: &str) -> Self {
        let text = text.trim();
        let after = |prefix: &str| {
            let (start, rest) = text.split_at_checked(prefix.len())?;
            start.eq_ignore_ascii_case(prefix).then_some(rest)
        };
        if let Some(name) = after("doca:") {
            Self::Doca(name.into())
        } else if let Some(name) = after("@") {
            Self::Abstract(name.into())
        } else if let Some(path) = after("unix://") {
            Self::Path(path.into())
        } else if let Some(machine) = after("tcp://") {
            Self::tcp(machine.trim_end_matches('/'))
        } else if !text.contains('/')
            && (text.contains(':')
                || text.parse::<IpAddr>().is_ok()
                || text.eq_ignore_ascii_case("localhost"))
        {
            Self::tcp(text)
        } else {
            Self::Path(text.into())
        }
    }
}

impl Address {
    /// The address of a machine, with the default port unless `text` has one.
    fn tcp(text: &str) -> Self {
        Self::Tcp(match text.trim_start_matches('[').trim_end_matches(']').parse() {
            Ok(ip) => SocketAddr::new(ip, DEFAULT_PORT).to_string(),
            Err(_) if text.contains(':') => text.into(),
            Err(_) => format!("{text}:{DEFAULT_PORT}"),
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(formatter),
            Self::Abstract(name) => write!(formatter, "@{name}"),
            Self::Tcp(address) => address.fmt(formatter),
            Self::Doca(name) => write!(formatter, "doca:{name}"),
        }
    }
}

/// Opens a non-blocking stream to the Comch service with this name.
pub trait Comch: FnOnce(&str) -> io::Result<std::os::unix::net::UnixStream> {}
impl<F: FnOnce(&str) -> io::Result<std::os::unix::net::UnixStream>> Comch for F {}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

impl Address {
    async fn open(&self, comch: impl Comch) -> io::Result<(Box<dyn Stream>, Option<OwnedFd>)> {
        let stream = match self {
            Self::Path(path) => UnixStream::connect(path).await.map_err(|error| {
                let name = path.display().to_string();
                let hint = format!("{error}; if that is a machine, write {name}:{DEFAULT_PORT}");
                if name.contains('/') { error } else { io::Error::new(error.kind(), hint) }
            })?,
            Self::Abstract(name) => UnixStream::connect(format!("\0{name}")).await?,
            Self::Doca(name) => return Ok((Box::new(UnixStream::from_std(comch(name)?)?), None)),
            Self::Tcp(address) => {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                let socket = Some(stream.as_fd().try_clone_to_owned()?);
                return Ok(match Credentials::from_env()? {
                    Some(credentials) => (Box::new(credentials.connect(stream).await?), socket),
                    None => (Box::new(stream), socket),
                });
            }
        };
        let socket = stream.as_fd().try_clone_to_owned()?;
        Ok((Box::new(stream), Some(socket)))
    }

    /// Words the error for a connection that opened but then failed, with a hint at the likely cause.
    pub fn explain(&self, cause: impl fmt::Display) -> String {
        let hint = match self {
            Self::Tcp(_) => "; if it has credentials, OUTBOARD_CREDENTIALS must name a file of the same set",
            _ => "",
        };
        format!("it does not answer as an agent ({cause}){hint}")
    }

    /// Connects once, over a network with the credentials in `OUTBOARD_CREDENTIALS`. If the connection ends, later
    /// calls fail.
    pub async fn connect(&self) -> io::Result<AgentClient> {
        const REFUSAL: &str = "Comch is for ranks; run this on the card, or give the agent's network address";
        self.connect_with(|_: &str| Err(io::Error::other(REFUSAL))).await
    }

    /// Like [`Self::connect`], for a caller that can open a DOCA Comch channel.
    pub async fn connect_with(&self, comch: impl Comch) -> io::Result<AgentClient> {
        Ok(self.connect_keeping_socket(comch).await?.0)
    }

    /// Like [`Self::connect_with`], and also returns a copy of the connection's socket, unless Comch carries it. The
    /// connection outlives the client for as long as that copy is open, provided that the runtime is not driven again.
    pub async fn connect_keeping_socket(
        &self,
        comch: impl Comch,
    ) -> io::Result<(AgentClient, Option<OwnedFd>)> {
        let (stream, socket) = self.open(comch).await?;
        let mut stream = Some(TokioIo::new(stream));
        let connector = tower::service_fn(move |_| {
            std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
        });
        let channel = Endpoint::from_static("http://agent").connect_with_connector(connector).await;
        Ok((AgentClient::new(channel.map_err(|error| io::Error::other(self.explain(error)))?), socket))
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for (text, meaning) in [
            ("127.0.0.1", Address::Tcp("127.0.0.1:7470".into())),
            (" localhost", Address::Tcp("localhost:7470".into())),
            ("::1", Address::Tcp("[::1]:7470".into())),
            ("[::1]", Address::Tcp("[::1]:7470".into())),
            ("[::1]:9", Address::Tcp("[::1]:9".into())),
            ("TCP://dpu1:9/", Address::Tcp("dpu1:9".into())),
            ("tcp://dpu1", Address::Tcp("dpu1:7470".into())),
            ("unix:///run/a.sock", Address::Path("/run/a.sock".into())),
            ("agent.sock", Address::Path("agent.sock".into())),
            ("./a:1", Address::Path("./a:1".into())),
            ("@a:1", Address::Abstract("a:1".into())),
            ("DOCA:é", Address::Doca("é".into())),
            ("ééé", Address::Path("ééé".into())),
        ] {
            assert_eq!(Address::from(text), meaning);
        }
    }
}
