//! The driver inside a rank, for the `host` and `thread` modes.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use outboard_driver::{Config, Driver, Handle, LaterFabrics};
use outboard_transport::backoff::Backoff;
use outboard_transport::fabric::{FabricConfig, FabricKind};
use outboard_transport::verbs::LinkLayer;

use crate::form::DriverInfo;
use crate::session::Session;
use crate::settings::{Settings, rdma_port, text};
use crate::{Error, Progress, Result, lock};

/// A thread can sleep on only one source of events. One that must watch two, such as its driver and a session, wakes
/// this often to check the other.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

enum Runner {
    Callers(Box<Mutex<Driver>>),
    Thread(Option<JoinHandle<()>>),
}

pub(crate) struct LocalDriver {
    pub handle: Handle,
    runner: Runner,
    group: String,
    listen: IpAddr,
    /// The names and addresses of the fabrics that teams have asked for so far.
    fabrics: Mutex<Vec<(String, String)>>,
    spin: Duration,
    /// Whether the last wait found its core shared. A poll of the driver makes system calls, so the tight polls of a new
    /// back-off would keep the other rank off the core for many times a small collective's latency.
    shares_core: AtomicBool,
    /// How long dropping the driver waits for the other ranks to close their teams.
    close_timeout: Duration,
}

/// Parses a fabric's name. A driver inside a rank has no config file to define names, so the name is the kind of
/// fabric.
fn fabric_kind(name: &str) -> Result<FabricKind> {
    let layer = match (name, name.parse::<LinkLayer>()) {
        ("tcp", _) => return Ok(FabricKind::Tcp),
        ("verbs", _) => None,
        (_, Ok(layer)) => Some(layer),
        _ => {
            let remedy = "in the host and thread modes, use tcp, verbs, roce or infiniband".into();
            return Err(Error::Setting { name: "the fabric", value: name.into(), remedy });
        }
    };
    let mut port = rdma_port()?;
    port.link_layer = layer.or(port.link_layer);
    Ok(FabricKind::Verbs(port))
}

impl LocalDriver {
    pub fn start(settings: &Settings) -> Result<Self> {
        let mut config = Config::default();
        config.silence = None;
        // A fabric is opened only when a team asks for it.
        config.fabrics.clear();
        config.later_fabrics = match &settings.fabric {
            Some(name) if name != FabricKind::Tcp.name() => LaterFabrics::LikelyRdma,
            _ => LaterFabrics::LikelyTcp,
        };
        if let Some(value) = text("OUTBOARD_POOL") {
            let wrong =
                |remedy: String| Error::Setting { name: "OUTBOARD_POOL", value: value.clone(), remedy };
            config.pool_bytes =
                Some(outboard_proto::parse_bytes(&value).map_err(|error| wrong(error.to_string()))?);
            config.limits().map_err(|error| wrong(error.to_string()))?;
        }
        let driver = Driver::new(&config).map_err(Error::system("run collectives in this rank"))?;
        let handle = driver.handle().clone();
        let runner = match settings.progress {
            Progress::Thread => {
                Runner::Thread(Some(driver.spawn().map_err(Error::system("start the progress thread"))?))
            }
            _ => Runner::Callers(Box::new(Mutex::new(driver))),
        };
        Ok(Self {
            handle,
            runner,
            shares_core: false.into(),
            listen: settings.listen,
            fabrics: Mutex::default(),
            group: settings.group.clone(),
            spin: config.spin,
            close_timeout: settings.timeout,
        })
    }

    /// Describes this driver for a team that will use `fabric`, and opens that fabric if this is its first use.
    pub fn describe(&self, rank: u32, fabric: Option<&str>) -> Result<DriverInfo> {
        Ok(DriverInfo {
            agent: self.handle.agent_id(),
            last_opcode: outboard_proto::Opcode::LAST as u32,
            name: format!("in rank {rank} (pid {})", std::process::id()),
            group: self.group.clone(),
            chunk_bytes: self.handle.chunk_bytes(),
            fabrics: vec![self.fabric(fabric.unwrap_or(FabricKind::Tcp.name()))?],
            tuning: Vec::new(),
            host_cores: Vec::new(),
        })
    }

    fn fabric(&self, name: &str) -> Result<(String, String)> {
        let mut open = lock(&self.fabrics);
        if let Some(found) = open.iter().find(|(known, _)| known == name) {
            return Ok(found.clone());
        }
        let config = FabricConfig {
            name: name.into(),
            listen: (self.listen, 0).into(),
            kind: fabric_kind(name)?,
            key: None,
        };
        let offer = self.call(move |driver| driver.add_fabric(&config))?;
        let offer = offer.map_err(Error::system("run collectives in this rank"))?;
        let opened = (offer.name, offer.address.to_string());
        open.push(opened.clone());
        Ok(opened)
    }

    /// Calls `act` with the driver. Returns `None` if a progress thread owns the driver, or if another thread is using
    /// it.
    #[inline]
    fn try_with<T>(&self, act: impl FnOnce(&mut Driver) -> T) -> Option<T> {
        let Runner::Callers(driver) = &self.runner else { return None };
        Some(act(&mut *driver.try_lock().ok()?))
    }

    /// Runs `command` on the thread that runs the driver, and waits for its result.
    pub fn call<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Driver) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, result) = mpsc::channel();
        self.handle.call(move |driver| drop(reply.send(command(driver))));
        loop {
            self.try_with(Driver::run_commands);
            match result.recv_timeout(POLL_INTERVAL) {
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                result => return result.map_err(Error::system("reach the progress thread")),
            }
        }
    }

    #[inline]
    pub fn progress(&self) -> bool {
        self.try_with(Driver::progress) == Some(true)
    }

    /// Runs the driver until `done` returns true, or for about `timeout`. `is_own` says whether this driver serves
    /// `session`.
    pub fn drive(
        &self,
        session: &Session,
        is_own: bool,
        done: &dyn Fn() -> bool,
        timeout: Duration,
        spin_first: bool,
    ) {
        let started = Instant::now();
        let mut backoff = Backoff::new(if spin_first { self.spin } else { Duration::ZERO })
            .on_shared_core(self.shares_core.load(Relaxed));
        loop {
            let busy = self.progress();
            let left = timeout.saturating_sub(started.elapsed());
            if done() || left.is_zero() {
                return self.shares_core.store(backoff.shares_core(), Relaxed);
            } else if busy {
                backoff = Backoff::new(self.spin).on_shared_core(backoff.shares_core());
            } else if !backoff.spin() {
                // Another thread may have completed the request since `done` was last called.
                let sleep = |driver: &mut Driver| (!done()).then(|| driver.sleep(left));
                if !is_own || self.try_with(sleep).is_none() {
                    session.link.sleep(done, left.min(POLL_INTERVAL));
                }
            }
        }
    }
}

impl Drop for LocalDriver {
    /// Other ranks depend on this driver until they have closed their teams too.
    fn drop(&mut self) {
        let started = Instant::now();
        while !std::thread::panicking()
            && started.elapsed() < self.close_timeout
            && self.call(Driver::is_finished) == Ok(false)
        {
            if !self.progress() && self.try_with(|driver| driver.sleep(POLL_INTERVAL)).is_none() {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        if let Runner::Thread(thread) = &mut self.runner {
            self.handle.call(Driver::stop);
            // A panic there has been printed already.
            let _ = thread.take().map(JoinHandle::join);
        }
    }
}
