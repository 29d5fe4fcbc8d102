//! The rendezvous address, and the sockets that listen on it and connect to it.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use crate::settings::{text, variable};
use crate::{Error, Result};

/// How many connections may wait to be accepted. The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
/// The shortest timeout that is set on a socket, where zero would mean no timeout.
const MIN_TIMEOUT: Duration = Duration::from_millis(5);

/// The address as the user gave it: `HOST:PORT`, a socket's path or `@name`.
pub fn from_env() -> Result<String> {
    if let Some(address) = text("OUTBOARD_RENDEZVOUS") {
        return Ok(address);
    }
    // torchrun's own store listens on `MASTER_PORT`, so the rendezvous uses the next port.
    let port =
        variable::<u16>("MASTER_PORT", "it must be a port number")?.and_then(|port| port.checked_add(1));
    match (text("MASTER_ADDR"), port) {
        (Some(host), Some(port)) if host.contains(':') && !host.starts_with('[') => {
            Ok(format!("[{host}]:{port}"))
        }
        (Some(host), Some(port)) => Ok(format!("{host}:{port}")),
        _ => {
            let remedy =
                "set it to a free HOST:PORT on the machine of rank 0, or on one machine to @NAME".into();
            Err(Error::Setting { name: "OUTBOARD_RENDEZVOUS", value: String::new(), remedy })
        }
    }
}

/// The address of one socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Endpoint {
    Abstract(String),
    Path(String),
    Tcp(SocketAddr),
}

/// A resolved address.
pub struct Address {
    /// The endpoints, in the order in which they are tried.
    endpoints: Vec<Endpoint>,
    /// Whether the address is a name that means loopback here, though not on other machines. Debian's `/etc/hosts`
    /// gives 127.0.1.1 for the machine's own name. Listeners then accept connections on every interface.
    is_own_name: bool,
}

impl From<Endpoint> for Address {
    fn from(endpoint: Endpoint) -> Self {
        Self { endpoints: vec![endpoint], is_own_name: false }
    }
}

impl Address {
    pub fn resolve(address: &str) -> io::Result<Self> {
        if let Some(name) = address.strip_prefix('@') {
            return Ok(Endpoint::Abstract(name.into()).into());
        }
        if address.contains('/') {
            return Ok(Endpoint::Path(address.into()).into());
        }
        let mut found: Vec<SocketAddr> = address.to_socket_addrs()?.collect();
        let is_own_name = found.iter().any(|socket| socket.ip().is_loopback())
            && address.parse::<SocketAddr>().is_err()
            && !address.to_lowercase().contains("localhost");
        if is_own_name {
            // Other machines are likelier to know the name's IPv4 address.
            found.sort_by_key(SocketAddr::is_ipv6);
        }
        Ok(Self { endpoints: found.into_iter().map(Endpoint::Tcp).collect(), is_own_name })
    }

    /// Listens on the first endpoint that this machine has.
    pub fn listen(&self) -> io::Result<Listener> {
        let mut result = Err(ErrorKind::AddrNotAvailable.into());
        for endpoint in &self.endpoints {
            result = Listener::bind(self.widen(endpoint.clone()));
            if result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::AddrInUse) {
                break;
            }
        }
        result
    }

    /// Listens on a new endpoint that the other ranks can reach, given this rank's connection to rank 0.
    pub fn listen_beside(&self, to_root: &Connection, nonce: u64) -> io::Result<Listener> {
        Listener::bind(match &self.endpoints[0] {
            Endpoint::Abstract(_) => Endpoint::Abstract(format!("outboard-{nonce:016x}")),
            Endpoint::Path(path) => Endpoint::Path(format!("{path}.{nonce:x}")),
            Endpoint::Tcp(_) => {
                let mut socket = to_root.stream.local_addr()?;
                socket.set_port(0);
                self.widen(Endpoint::Tcp(socket))
            }
        })
    }

    fn widen(&self, endpoint: Endpoint) -> Endpoint {
        match endpoint {
            Endpoint::Tcp(socket) if self.is_own_name => {
                let any: IpAddr = if socket.is_ipv4() {
                    Ipv4Addr::UNSPECIFIED.into()
                } else {
                    Ipv6Addr::UNSPECIFIED.into()
                };
                Endpoint::Tcp((any, socket.port()).into())
            }
            endpoint => endpoint,
        }
    }

    /// Connects to the first endpoint that accepts. The error is `ConnectionRefused` if nothing listens yet, and
    /// `TimedOut` if there was no answer.
    pub fn connect(&self, deadline: Instant) -> io::Result<Connection> {
        let mut errors = Vec::new();
        for endpoint in &self.endpoints {
            match endpoint.connect(deadline) {
                Ok(socket) => return Connection::new(socket),
                Err(Errno::NOENT | Errno::CONNRESET) => errors.push(Errno::CONNREFUSED),
                Err(Errno::INPROGRESS | Errno::AGAIN | Errno::INTR) => errors.push(Errno::TIMEDOUT),
                Err(error) => errors.push(error),
            }
        }
        let passing = [Errno::TIMEDOUT, Errno::CONNREFUSED].into_iter().find(|error| errors.contains(error));
        Err(passing.or(errors.pop()).unwrap_or(Errno::ADDRNOTAVAIL).into())
    }
}

impl Endpoint {
    /// The endpoint as this rank reaches it. One that is open on every interface is on the machine of rank 0.
    pub fn seen_through(self, to_root: &Connection) -> Self {
        match (self, to_root.stream.peer_addr()) {
            (Self::Tcp(socket), Ok(root)) if socket.ip().is_unspecified() => {
                Self::Tcp((root.ip(), socket.port()).into())
            }
            (endpoint, _) => endpoint,
        }
    }

    fn socket(&self) -> Result<(OwnedFd, SocketAddrAny), Errno> {
        let address: SocketAddrAny = match self {
            Self::Abstract(name) => SocketAddrUnix::new_abstract_name(name.as_bytes())?.into(),
            Self::Path(path) => SocketAddrUnix::new(path.as_str())?.into(),
            Self::Tcp(socket) => (*socket).into(),
        };
        let family = address.address_family();
        let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        if family != AddressFamily::UNIX {
            sockopt::set_socket_reuseaddr(&socket, true)?;
        }
        Ok((socket, address))
    }

    fn connect(&self, deadline: Instant) -> Result<OwnedFd, Errno> {
        let (socket, address) = self.socket()?;
        let timeout = deadline.saturating_duration_since(Instant::now()).max(MIN_TIMEOUT);
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(timeout))?;
        rustix::net::connect(&socket, &address)?;
        // While nothing listens on a port, the kernel may give it to a caller, which is then connected to itself.
        if rustix::net::getsockname(&socket)? == address {
            return Err(Errno::CONNREFUSED);
        }
        Ok(socket)
    }
}

/// A listening socket that never blocks. Dropping it removes its file, if it has one.
pub struct Listener {
    pub socket: OwnedFd,
    pub endpoint: Endpoint,
}

impl Listener {
    fn bind(endpoint: Endpoint) -> io::Result<Self> {
        let (socket, address) = endpoint.socket()?;
        rustix::net::bind(&socket, &address)?;
        let mut listener = Self { socket, endpoint };
        rustix::net::listen(&listener.socket, BACKLOG)?;
        rustix::io::ioctl_fionbio(&listener.socket, true)?;
        if let Endpoint::Tcp(bound) = &mut listener.endpoint {
            *bound = rustix::net::getsockname(&listener.socket)?.try_into()?;
        }
        Ok(listener)
    }

    /// The next connection, if one is waiting.
    pub fn accept(&self) -> io::Result<Option<Connection>> {
        match rustix::net::accept_with(&self.socket, SocketFlags::CLOEXEC) {
            Ok(socket) => Connection::new(socket).map(Some),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Endpoint::Path(path) = &self.endpoint {
            std::fs::remove_file(path).ok();
        }
    }
}
