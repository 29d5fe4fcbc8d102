//! The HTTP endpoint for Prometheus and for health checks.

mod page;
mod ports;
mod series;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use outboard_driver::Driver;
use outboard_transport::verbs;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{sleep, timeout};

use self::page::Page;
use crate::access::AgentCredentials;
use crate::config::AgentConfig;
use crate::service::Service;

/// A progress thread that takes longer to answer is stuck.
pub const STUCK_AFTER: Duration = Duration::from_secs(3);
/// Each connection carries one request.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 64;

pub struct Monitor {
    service: Service,
    name: String,
    group: String,
    sysfs: PathBuf,
    /// The counters that the control plane keeps itself.
    counted: Arc<Page>,
}

impl Monitor {
    /// Serves for as long as the runtime lives, if the config asks for it. Returns the address.
    pub async fn start(config: &AgentConfig, service: &Service) -> Result<Option<SocketAddr>> {
        let Some(address) = config.metrics.listen else { return Ok(None) };
        let remedy = || format!("cannot listen on {address}; choose another address in metrics.listen");
        let listener = TcpListener::bind(address).await.with_context(remedy)?;
        let (address, counted) = (listener.local_addr()?, Arc::new(Page::default()));
        metrics::set_global_recorder(counted.clone()).expect("there is one monitor");
        series::start_counting();
        let (name, group, sysfs) = (config.name.clone(), config.group.clone(), config.metrics.sysfs.clone());
        tokio::spawn(
            Arc::new(Self { service: service.clone(), name, group, sysfs, counted }).serve(listener),
        );
        tracing::info!(%address, "serving metrics");
        Ok(Some(address))
    }

    /// Accepts every connection at once. When there are too many, the oldest that has sent no request is dropped, or
    /// else the oldest of all, so that idle connections cannot delay a health check.
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut open: VecDeque<(JoinHandle<()>, Arc<AtomicBool>)> = VecDeque::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Wait before the next accept, which would fail at once for as long as no file descriptor is free.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            open.retain(|(task, _)| !task.is_finished());
            if open.len() == MAX_CONNECTIONS {
                let idle = open.iter().position(|(_, has_request)| !has_request.load(Relaxed));
                open.remove(idle.unwrap_or(0)).expect("there are many").0.abort();
            }
            let has_request = Arc::<AtomicBool>::default();
            open.push_back((tokio::spawn(self.clone().serve_one(stream, has_request.clone())), has_request));
            // This lets the connection read its request before a burst of later ones can push it out.
            yield_now().await;
        }
    }

    async fn serve_one(self: Arc<Self>, stream: TcpStream, has_request: Arc<AtomicBool>) {
        let (monitor, has_request) = (&*self, &*has_request);
        let answer = service_fn(move |request| async move {
            has_request.store(true, Relaxed);
            Ok::<_, Infallible>(monitor.answer(request.method(), request.uri().path()).await)
        });
        let served = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), answer);
        timeout(CONNECTION_TIMEOUT, served).await.ok();
    }

    /// Runs `command` on the progress thread. Returns `None` if that thread is stuck.
    async fn call_driver<T: Send + 'static>(&self, command: fn(&mut Driver) -> T) -> Option<T> {
        timeout(STUCK_AFTER, self.service.call_driver(command)).await.ok()?.ok()
    }

    async fn answer(&self, method: &Method, path: &str) -> Response<String> {
        let (status, body) = match path {
            _ if method != Method::GET && method != Method::HEAD => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
            }
            "/metrics" => (StatusCode::OK, self.scrape().await),
            "/healthz" | "/readyz" => match self.call_driver(|driver| driver.is_draining()).await {
                None => (StatusCode::SERVICE_UNAVAILABLE, "the progress thread is stuck\n".into()),
                Some(true) if path == "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "draining\n".into()),
                Some(_) => (StatusCode::OK, "ok\n".into()),
            },
            _ => (StatusCode::NOT_FOUND, "use /metrics, /healthz or /readyz\n".into()),
        };
        let response = Response::builder().status(status);
        response
            .header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
            .body(body)
            .expect("it is valid")
    }

    /// Each scrape starts from a blank page, so the series of a team end with it.
    async fn scrape(&self) -> String {
        let sysfs = self.sysfs.clone();
        // Reading these files queries the adapter's firmware, which is slow, so it happens on another thread.
        let ports = tokio::task::spawn_blocking(move || ports::read(&sysfs, verbs::ports_in_use()));
        let (snapshot, ports) =
            tokio::join!(self.call_driver(series::Snapshot::take), timeout(STUCK_AFTER, ports));
        let page = Page::default();
        metrics::with_local_recorder(&page, || {
            series::identity(&self.name, &self.group, snapshot.is_some());
            series::log(crate::logs::lost_lines());
            self.service
                .credentials()
                .and_then(AgentCredentials::expiry_unix_s)
                .into_iter()
                .for_each(series::expiry);
            snapshot.iter().for_each(|snapshot| snapshot.publish(&page));
            ports.into_iter().flatten().for_each(|counters| series::ports(&counters));
        });
        page.render() + &self.counted.render()
    }
}
