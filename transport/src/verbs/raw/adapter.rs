//! The port that a fabric or a link uses, and the events of its device.

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use outboard_verbs_sys as sys;
use tracing::{error, info, warn};

use super::device::{Device, open_devices};
use crate::verbs::port::{Hints, choose_with};
use crate::verbs::{Choice, Gid, Port, RdmaConfig};

/// Every adapter that this process has opened.
static ADAPTERS: Mutex<Vec<Weak<Adapter>>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Adapter {
    pub(super) device: Device,
    pub(super) port: u8,
    pub config: RdmaConfig,
    /// The longest transfer of one request.
    pub max_message_bytes: u32,
    own_address: Option<IpAddr>,
    /// The port with its GID and partition tables, or `None` if an event may have changed them.
    tables: Mutex<Option<Port>>,
    /// Why the device has failed. Only one thread reads the event, so the others learn of it here.
    failure: OnceLock<String>,
}

impl Adapter {
    /// Opens the best port that `config` allows, and logs the choice for `purpose`. `own` is the address at which this
    /// end is known to its peers, and `peer` the GID of the other end.
    pub fn open(
        config: &RdmaConfig,
        own: Option<IpAddr>,
        peer: Option<Gid>,
        purpose: &str,
    ) -> io::Result<Arc<Self>> {
        let (devices, ports) = open_devices(config)?;
        let choose = |own| choose_with(&ports, config, Hints { own, peer }).map_err(io::Error::other);
        let (choice, fastest) = (choose(own)?, choose(None)?);
        info!("{purpose} uses {choice}");
        if fastest.port.gigabits > choice.port.gigabits {
            warn!(
                "{purpose} follows its address to a port of {} Gb/s, although {} has {}; set `device` to choose",
                choice.port.gigabits, fastest.port.device, fastest.port.gigabits
            );
        }
        let device =
            devices.into_iter().find(|device| device.name == choice.port.device).expect("it has the port");
        Ok(Self::list(Self {
            max_message_bytes: device.port_attributes(choice.port.number)?.max_msg_sz.min(1 << 30),
            device,
            port: choice.port.number,
            config: config.clone(),
            own_address: own,
            tables: Mutex::new(Some(choice.port)),
            failure: OnceLock::new(),
        }))
    }

    /// The same port, on another context of its device.
    #[cfg(feature = "doca")]
    pub(super) fn on(&self, device: Device) -> Arc<Self> {
        let (config, tables) = (self.config.clone(), Mutex::new(lock(&self.tables).clone()));
        Self::list(Self { device, config, tables, failure: OnceLock::new(), ..*self })
    }

    /// Adds an adapter to those that [`all`](Self::all) returns.
    fn list(self) -> Arc<Self> {
        let adapter = Arc::new(self);
        let mut all = lock(&ADAPTERS);
        all.retain(|adapter| adapter.strong_count() > 0);
        all.push(Arc::downgrade(&adapter));
        adapter
    }

    /// The adapters that this process has open.
    pub fn all() -> Vec<Arc<Self>> {
        lock(&ADAPTERS).iter().filter_map(Weak::upgrade).filter(|adapter| !adapter.is_inherited()).collect()
    }

    /// The device's name and the port's number.
    pub fn port_name(&self) -> (String, u8) {
        (self.device.name.clone(), self.port)
    }

    /// The most entries that a completion queue may have.
    pub fn max_completions(&self) -> u32 {
        self.device.limits.max_cqe as u32
    }

    /// Chooses the GID and the partition for a new connection. The tables are read again only after an event. The port
    /// is queried each time, because a change of its MTU raises none.
    pub fn address(&self, peer: Option<Gid>) -> io::Result<Choice> {
        self.read_events()?;
        let attributes = self.device.port_attributes(self.port)?;
        let mut tables = lock(&self.tables);
        let port = match tables.take() {
            Some(Port { gids, pkeys, active: true, .. }) => {
                Port { gids, pkeys, ..self.device.port_without_tables(self.port, &attributes) }
            }
            _ => self.device.port(self.port, &attributes, &self.device.gids(&attributes)?, &self.config),
        };
        let ports = std::slice::from_ref(tables.insert(port));
        choose_with(ports, &self.config, Hints { own: self.own_address, peer }).map_err(io::Error::other)
    }

    /// Whether this process is a forked child of the one that opened it.
    pub fn is_inherited(&self) -> bool {
        self.device.is_inherited()
    }

    /// Readable when [`read_events`](Self::read_events) is due, and for ever once the driver has been restarted.
    pub fn events_fd(&self) -> BorrowedFd<'_> {
        self.device.events_fd()
    }

    /// Fails if an earlier [`read_events`](Self::read_events) has, on any thread.
    pub fn status(&self) -> io::Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(io::Error::other(failure.clone())))
    }

    fn fail(&self, cause: &str) {
        let device = &self.device.name;
        if self.failure.set(format!("the RDMA device {device} has failed ({cause})")).is_ok() {
            error!(device, event = cause, "the RDMA device has failed");
        }
    }

    /// Reads the device's events. It fails from the first one on that may leave requests that never complete.
    ///
    /// A queue pair's own errors also show in its completions. A port that goes down breaks only the connections whose
    /// retries it outlasts.
    pub fn read_events(&self) -> io::Result<()> {
        let (device, mut event) = (&self.device.name, sys::ibv_async_event::default());
        // SAFETY: the context is open, and the event is ours to fill.
        while unsafe { sys::ibv_get_async_event(self.device.context(), &mut event) } == 0 {
            // SAFETY: the event was just read, and its name is a static string.
            let name = unsafe {
                sys::ibv_ack_async_event(&mut event);
                CStr::from_ptr(sys::ibv_event_type_str(event.event_type)).to_string_lossy()
            };
            match event.event_type {
                sys::IBV_EVENT_DEVICE_FATAL | sys::IBV_EVENT_CQ_ERR => self.fail(&name),
                sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
                    warn!(device, event = %name, "RDMA event");
                }
                sys::IBV_EVENT_COMM_EST => {}
                // The rest concern the port: its state, its addresses, its partitions or its subnet manager.
                kind => {
                    *lock(&self.tables) = None;
                    match kind {
                        sys::IBV_EVENT_PORT_ERR => warn!(device, event = %name, "RDMA event"),
                        _ => info!(device, event = %name, "RDMA event"),
                    }
                }
            }
        }
        // Once the driver has been unloaded, every read fails with EIO.
        let error = io::Error::last_os_error();
        if !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) {
            self.fail(&format!("its events cannot be read: {error}"));
        }
        self.status()
    }
}
