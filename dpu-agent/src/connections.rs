//! The control connections of one listener. Their number is bounded, so that no caller can crowd out the others.
//!
//! A rank connects only for the length of a call. A listener has room for all the ranks that the agent allows to call at
//! once, however slowly, as when a large job starts on a busy machine. Beyond that, the origin that holds the most
//! connections loses its oldest one.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use outboard_proto::control::control_server::ControlServer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, timeout, timeout_at};

use crate::access::Identity;
use crate::service::Service;

/// The connections that a listener holds in addition to one for each client that the agent allows.
const SPARE_CONNECTIONS: usize = 256;
const MAX_CALLS_EACH: u32 = 2;
/// This is enough for the description of the largest team.
const MAX_MESSAGE_BYTES: usize = 2 << 20;
/// A connection is not dropped before it is this old, even if many others are waiting.
const GRACE: Duration = Duration::from_millis(500);
const OPENING_TIMEOUT: Duration = Duration::from_secs(30);

/// Where a connection comes from, for the purpose of sharing the limit fairly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    User(u32),
    Machine(IpAddr),
    /// Comch does not say which of the host's users is calling.
    Host,
}

/// The open connections. Dropping this closes them all.
pub struct Connections {
    service: Service,
    max_connections: usize,
    tasks: JoinSet<()>,
    /// Oldest first.
    open: Vec<(Origin, Instant, AbortHandle)>,
}

impl Connections {
    pub fn new(service: Service) -> Self {
        let max_connections = service.driver().max_clients() as usize + SPARE_CONNECTIONS;
        Self { service, max_connections, tasks: JoinSet::new(), open: Vec::new() }
    }

    /// Drops an old connection if the limit is reached, and starts to serve the stream that `opening` gives.
    /// `socket` is a copy of the stream's socket. A link may keep it, and then outlives the connection's eviction.
    pub async fn serve<S: AsyncRead + AsyncWrite + Send + Unpin + 'static>(
        &mut self,
        origin: Origin,
        socket: Option<OwnedFd>,
        opening: impl Future<Output = io::Result<(S, Identity)>> + Send + 'static,
    ) {
        self.make_room().await;
        let mut service = self.service.clone();
        service.socket = socket.map(Arc::new);
        let task = self.tasks.spawn(async move {
            let stream;
            (stream, service.identity) =
                match timeout(OPENING_TIMEOUT, opening).await.unwrap_or_else(|e| Err(e.into())) {
                    Ok(opened) => opened,
                    Err(error) => return tracing::info!(?origin, %error, "refused a connection"),
                };
            let service = ControlServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES);
            let mut server = http2::Builder::new(TokioExecutor::new());
            server.max_concurrent_streams(MAX_CALLS_EACH);
            let served = server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
            if let Err(error) = served.await {
                tracing::debug!(?origin, %error, "a control connection broke");
            }
        });
        self.open.push((origin, Instant::now(), task));
    }

    async fn make_room(&mut self) {
        loop {
            while self.tasks.try_join_next().is_some() {}
            self.open.retain(|(.., task)| !task.is_finished());
            if self.open.len() < self.max_connections {
                return;
            }
            let mut held: HashMap<Origin, usize> = HashMap::new();
            self.open.iter().for_each(|(origin, ..)| *held.entry(*origin).or_default() += 1);
            let victim = self.open.iter().rev().max_by_key(|(origin, ..)| held[origin]);
            let (origin, opened, task) = victim.expect("there are many");
            if timeout_at(*opened + GRACE, self.tasks.join_next()).await.is_err() {
                tracing::debug!(?origin, "dropped a control connection to make room");
                task.abort();
                self.tasks.join_next().await;
            }
        }
    }
}
