//! The meeting at rank 0 by which a launcher's ranks form a team.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use outboard_proto::Ranks;
use rustix::net::SocketFlags;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::launcher::job;
use crate::settings::{default_timeout, text, variable};
use crate::{Bootstrap, Error, Launch, Result, TeamOptions};

const RETRY: Duration = Duration::from_millis(5);
/// How long a connection may take to say who it is.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// The [`Bootstrap`] of the ranks that a [launcher](Launch) started: an allgather through a socket of rank 0.
#[derive(Debug)]
pub struct Rendezvous {
    rank: usize,
    size: usize,
    /// At rank 0, the others in order; elsewhere, rank 0. Unix sockets are held as `TcpStream`s too, whose reads and
    /// writes suit any socket.
    streams: Vec<TcpStream>,
}

fn address() -> Result<String> {
    if let Some(address) = text("OUTBOARD_RENDEZVOUS") {
        return Ok(address);
    }
    // torchrun's own store has the port itself.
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

/// What `rank` says first. The job's name keeps out the ranks of another job that was given the same address.
fn greeting(rank: usize, size: usize) -> [u8; 80] {
    let mut greeting = [0; 80];
    let fields =
        [&(rank as u32).to_le_bytes()[..], b"outboard", &(size as u32).to_le_bytes(), job().as_bytes()]
            .concat();
    greeting.iter_mut().zip(fields).for_each(|(to, byte)| *to = byte);
    greeting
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
        let timeout = timeout.clamp(RETRY, Duration::from_secs(u32::MAX.into()));
        let deadline = Instant::now() + timeout;
        let meet = || -> io::Result<Vec<TcpStream>> {
            let streams = if rank == 0 {
                gather(&address, size, deadline)?
            } else {
                vec![call(&address, rank, size, deadline)?]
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

fn gather(address: &str, size: usize, deadline: Instant) -> io::Result<Vec<TcpStream>> {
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
        set_socket_timeout(listener, Timeout::Recv, Some(left.max(RETRY)))?;
        let mut stream = match rustix::net::accept_with(listener, SocketFlags::CLOEXEC) {
            Ok(socket) => TcpStream::from(socket),
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR | rustix::io::Errno::CONNABORTED) => {
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        let mut said = [0; 80];
        stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let rank = stream
            .read_exact(&mut said)
            .map_or(0, |()| u32::from_le_bytes([said[0], said[1], said[2], said[3]]) as usize);
        if let Some(place @ None) =
            streams.get_mut(rank.wrapping_sub(1)).filter(|_| said == greeting(rank, size))
        {
            *place = Some(stream);
            missing -= 1;
        }
    }
    Ok(streams.into_iter().flatten().collect())
}

fn call(address: &str, rank: usize, size: usize, deadline: Instant) -> io::Result<TcpStream> {
    let unix = unix_address(address).transpose()?;
    let mut pause = RETRY;
    loop {
        let attempt = match &unix {
            Some(unix) => UnixStream::connect_addr(unix).map(|stream| OwnedFd::from(stream).into()),
            None => TcpStream::connect(address),
        };
        match attempt {
            Ok(mut stream) => return stream.write_all(&greeting(rank, size)).map(|()| stream),
            Err(error)
                if !matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound) =>
            {
                return Err(error);
            }
            Err(error) if Instant::now() > deadline => {
                return Err(io::Error::other(format!("rank 0 never listened: {error}")));
            }
            Err(_) => std::thread::sleep(pause),
        }
        pause = (pause * 5 / 4).min(Duration::from_millis(500));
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
