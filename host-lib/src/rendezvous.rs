//! The built-in bootstrap: the ranks that a launcher started connect to a socket of rank 0, and exchange data through
//! it.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use outboard_proto::Ranks;
use outboard_transport::backoff::{Backoff, SleepRange};
use rustix::net::SocketFlags;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::launcher::job;
use crate::settings::{default_timeout, text, variable};
use crate::{Bootstrap, Error, Launch, Result, TeamOptions};

/// The shortest timeout that is set on a socket, where zero would mean no timeout.
const MIN_TIMEOUT: Duration = Duration::from_millis(5);
/// The sleeps between attempts to connect to rank 0, which may not be listening yet.
const CONNECT_SLEEPS: SleepRange = SleepRange::new(Duration::from_millis(5), Duration::from_millis(500), 4);
/// How long a new connection may take to send its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// The [`Bootstrap`] of the ranks that a [launcher](Launch) started: an allgather through a socket of rank 0.
#[derive(Debug)]
pub struct Rendezvous {
    rank: usize,
    size: usize,
    /// On rank 0, the connections to the other ranks, in rank order. On the other ranks, the connection to rank 0. A
    /// Unix socket is also held as a `TcpStream`, whose reads and writes work on any socket.
    streams: Vec<TcpStream>,
}

fn address() -> Result<String> {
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

fn unix_address(address: &str) -> Option<io::Result<SocketAddr>> {
    match address.strip_prefix('@') {
        Some(name) => Some(SocketAddr::from_abstract_name(name)),
        None => address.contains('/').then(|| SocketAddr::from_pathname(address)),
    }
}

/// The first message that `rank` sends. It includes the job's name, to keep out the ranks of another job that was given
/// the same address.
fn handshake(rank: usize, size: usize) -> [u8; 80] {
    let mut handshake = [0; 80];
    let fields =
        [&(rank as u32).to_le_bytes()[..], b"outboard", &(size as u32).to_le_bytes(), job().as_bytes()]
            .concat();
    handshake.iter_mut().zip(fields).for_each(|(to, byte)| *to = byte);
    handshake
}

impl Rendezvous {
    /// Waits until all ranks have met at `OUTBOARD_RENDEZVOUS`, for at most the timeout of `options`. Without a launcher,
    /// this process is the only rank.
    pub fn from_env(options: &TeamOptions) -> Result<Self> {
        Self::meet(options.timeout.map_or_else(default_timeout, Ok)?)
    }

    pub(crate) fn meet(timeout: Duration) -> Result<Self> {
        let Some(Launch { rank, size, .. }) = Launch::detect()?.filter(|launch| launch.size > 1) else {
            return Ok(Self { rank: 0, size: 1, streams: Vec::new() });
        };
        let address = address()?;
        let timeout = timeout.clamp(MIN_TIMEOUT, Duration::from_secs(u32::MAX.into()));
        let deadline = Instant::now() + timeout;
        let meet = || -> io::Result<Vec<TcpStream>> {
            let streams = if rank == 0 {
                listen_for_ranks(&address, size, deadline)?
            } else {
                vec![connect_to_root(&address, rank, size, deadline)?]
            };
            for stream in &streams {
                stream.set_read_timeout(Some(timeout))?;
                stream.set_write_timeout(Some(timeout))?;
            }
            Ok(streams)
        };
        let streams = meet()
            .map_err(|error| Error::Formation(format!("rank {rank} at the rendezvous {address}: {error}")))?;
        Ok(Self { rank, size, streams })
    }
}

fn listen_for_ranks(address: &str, size: usize, deadline: Instant) -> io::Result<Vec<TcpStream>> {
    let unix = unix_address(address).transpose()?;
    let listener: OwnedFd = match &unix {
        Some(unix) => UnixListener::bind_addr(unix)?.into(),
        None => TcpListener::bind(address)?.into(),
    };
    let streams = accept_ranks(&listener, size, deadline);
    if let Some(path) = unix.as_ref().and_then(SocketAddr::as_pathname) {
        std::fs::remove_file(path)?;
    }
    streams
}

fn accept_ranks(listener: &OwnedFd, size: usize, deadline: Instant) -> io::Result<Vec<TcpStream>> {
    let mut streams: Vec<Option<TcpStream>> = (1..size).map(|_| None).collect();
    let mut missing = size - 1;
    while missing > 0 {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else {
            let late: Ranks =
                (1..).zip(&streams).filter(|(_, stream)| stream.is_none()).map(|(rank, _)| rank).collect();
            return Err(io::Error::other(format!("timed out waiting for {late}")));
        };
        set_socket_timeout(listener, Timeout::Recv, Some(left.max(MIN_TIMEOUT)))?;
        let mut stream = match rustix::net::accept_with(listener, SocketFlags::CLOEXEC) {
            Ok(socket) => TcpStream::from(socket),
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR | rustix::io::Errno::CONNABORTED) => {
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        let mut received = [0; 80];
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        let rank = stream.read_exact(&mut received).map_or(0, |()| {
            u32::from_le_bytes([received[0], received[1], received[2], received[3]]) as usize
        });
        if let Some(entry @ None) =
            streams.get_mut(rank.wrapping_sub(1)).filter(|_| received == handshake(rank, size))
        {
            *entry = Some(stream);
            missing -= 1;
        }
    }
    Ok(streams.into_iter().flatten().collect())
}

fn connect_to_root(address: &str, rank: usize, size: usize, deadline: Instant) -> io::Result<TcpStream> {
    let unix = unix_address(address).transpose()?;
    let mut backoff = Backoff::default();
    loop {
        let attempt = match &unix {
            Some(unix) => UnixStream::connect_addr(unix).map(|stream| OwnedFd::from(stream).into()),
            None => TcpStream::connect(address),
        };
        match attempt {
            Ok(mut stream) => return stream.write_all(&handshake(rank, size)).map(|()| stream),
            Err(error)
                if !matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound) =>
            {
                return Err(error);
            }
            Err(error) if Instant::now() > deadline => {
                return Err(io::Error::other(format!("rank 0 never listened: {error}")));
            }
            Err(_) => std::thread::sleep(backoff.next_sleep(CONNECT_SLEEPS)),
        }
    }
}

impl Bootstrap for Rendezvous {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allgather(
        &mut self,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let lost = |rank: usize| {
            move |error: io::Error| {
                format!("rank {rank} left, belongs to another job, or timed out ({error})")
            }
        };
        if self.rank != 0 {
            let stream = &mut self.streams[0];
            return Ok(stream.write_all(mine).and_then(|()| stream.read_exact(all)).map_err(lost(0))?);
        }
        all[..mine.len()].copy_from_slice(mine);
        for (rank, stream) in (1..).zip(&mut self.streams) {
            stream.read_exact(&mut all[rank * mine.len()..][..mine.len()]).map_err(lost(rank))?;
        }
        Ok((1..)
            .zip(&mut self.streams)
            .try_for_each(|(rank, stream)| stream.write_all(all).map_err(lost(rank)))?)
    }
}
