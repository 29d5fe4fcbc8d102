//! The exchange of hellos on one non-blocking TCP socket.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use zerocopy::{FromZeros, IntoBytes};

use super::hello::Hello;

/// A silent machine is given up after `KEEPALIVE_IDLE + KEEPALIVE_PROBES * KEEPALIVE_INTERVAL`. The kernel of a
/// stopped process still request.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(10);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const KEEPALIVE_PROBES: u32 = 10;

pub(super) struct Handshake {
    pub stream: TcpStream,
    pub started: Instant,
    unsent: Option<Hello>,
    pub sent: Option<Hello>,
    hello: Hello,
    received: usize,
}

impl Handshake {
    /// Starts to connect, and to send `hello`.
    pub fn dial(address: SocketAddr, hello: Hello) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket =
            net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(Self { unsent: Some(hello), ..Self::new(socket.into())? }),
            Err(error) => Err(error.into()),
        }
    }

    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        // BBR paces bursts and periodically slows down to measure the round trip, which delays collectives. Every
        // kernel has Reno.
        if sockopt::tcp_congestion(&stream).is_ok_and(|name| name.starts_with("bbr")) {
            let _ = sockopt::set_tcp_congestion(&stream, "reno");
        }
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_IDLE)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
        sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES)?;
        Ok(Self {
            stream,
            started: Instant::now(),
            unsent: None,
            sent: None,
            hello: Hello::new_zeroed(),
            received: 0,
        })
    }

    /// The other side's hello, once it is whole. Nothing after it is read.
    pub fn advance(&mut self) -> io::Result<Option<Hello>> {
        match self.exchange() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            result => result.map(|()| Some(self.hello)),
        }
    }

    fn exchange(&mut self) -> io::Result<()> {
        if let Some(hello) = &self.unsent {
            send(&self.stream, hello)?;
            self.sent = self.unsent.take();
        }
        while self.received < size_of::<Hello>() {
            match self.stream.read(&mut self.hello.as_mut_bytes()[self.received..])? {
                0 => return Err(io::ErrorKind::ConnectionReset.into()),
                read => self.received += read,
            }
        }
        Ok(())
    }
}

/// Sends the first bytes of a connection, which always fit its buffer.
pub(super) fn send(stream: &TcpStream, hello: &Hello) -> io::Result<()> {
    let sent = net::send(stream, hello.as_bytes(), SendFlags::NOSIGNAL)?;
    if sent == size_of::<Hello>() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}
