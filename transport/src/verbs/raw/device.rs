//! Finds and opens devices, and reads their events.

use std::ffi::CStr;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{io, slice};

use outboard_verbs_sys as sys;
use rustix::process::{Pid, Resource, getpid, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use tracing::{debug, error, info, warn};

use super::{created, set_nonblocking, status};
use crate::verbs::port::{Hints, choose_with};
use crate::verbs::shortage::{RdmaResource, ResourceUsage, explain};
use crate::verbs::{Choice, Gid, GidKind, LinkLayer, Port, RdmaConfig, choose};

/// What this process holds on all devices together, for explaining a refusal.
pub(super) static LOCKED_BYTES: AtomicU64 = AtomicU64::new(0);
pub(super) static QUEUE_PAIRS: AtomicUsize = AtomicUsize::new(0);

/// Every port of every device. A device that cannot be opened is an error only if none can.
pub(crate) fn ports() -> io::Result<Vec<Port>> {
    let names = match with_devices(|devices| devices.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>())
    {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(Vec::new()),
        names => names?,
    };
    let (mut ports, mut failure) = (Vec::new(), None);
    for name in names {
        let found = Device::open(&name).and_then(|device| {
            (1..=device.limits.phys_port_cnt).map(|port| device.port(port)).collect::<io::Result<Vec<_>>>()
        });
        match found {
            Ok(found) => ports.extend(found),
            Err(error) => {
                debug!(%error, "passing over an RDMA device");
                failure = Some(error);
            }
        }
    }
    failure.filter(|_| ports.is_empty()).map_or(Ok(ports), Err)
}

/// Loads libibverbs, and calls `body` with the name and the handle of each device. The handles last until it returns.
fn with_devices<T>(body: impl FnOnce(&[(String, *mut sys::ibv_device)]) -> T) -> io::Result<T> {
    sys::load().map_err(|reason| io::Error::new(io::ErrorKind::Unsupported, reason))?;
    let mut count = 0;
    // SAFETY: the library is loaded, and the list has `count` devices, each with a name.
    unsafe {
        let list = created(sys::ibv_get_device_list(&mut count))?.as_ptr();
        let named =
            |&device| (CStr::from_ptr(sys::ibv_get_device_name(device)).to_string_lossy().into(), device);
        let result = body(&slice::from_raw_parts(list, count as usize).iter().map(named).collect::<Vec<_>>());
        sys::ibv_free_device_list(list);
        Ok(result)
    }
}

/// An open device.
pub(super) struct Device {
    context: NonNull<sys::ibv_context>,
    pub name: String,
    pub limits: sys::ibv_device_attr,
    owner: Pid,
}

// SAFETY: libibverbs is thread-safe, and the context's fields never change.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

impl Device {
    fn open(name: &str) -> io::Result<Self> {
        let context = with_devices(|devices| {
            let (_, device) =
                devices.iter().find(|(known, _)| known == name).ok_or(io::ErrorKind::NotFound)?;
            // SAFETY: the library is loaded and the device is listed. An open device outlives the list.
            unsafe {
                // Before Linux 5.12 a fork takes registered pages from the parent unless the library is told
                // first. That call fails, harmlessly, if the application has already registered memory.
                if sys::ibv_is_fork_initialized() == sys::IBV_FORK_DISABLED {
                    sys::ibv_fork_init();
                }
                created(sys::ibv_open_device(*device))
            }
        })?;
        let context = context.map_err(|error| {
            let advice = "this user needs to read and write /dev/infiniband/uverbs*, and to lock memory \
                          (`ulimit -l`)";
            io::Error::new(error.kind(), format!("cannot open {name} ({error}): {advice}"))
        })?;
        let mut device = Self { context, name: name.into(), limits: Default::default(), owner: getpid() };
        // SAFETY: the context is open, and the attributes are ours to fill.
        status(unsafe { sys::ibv_query_device(context.as_ptr(), &mut device.limits) })?;
        set_nonblocking(device.events_fd())?;
        Ok(device)
    }

    pub fn context(&self) -> *mut sys::ibv_context {
        self.context.as_ptr()
    }

    /// The provider's functions for posting and polling. libibverbs exports no symbols for them.
    #[inline]
    pub fn ops(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open, and its table is fixed.
        unsafe { &(*self.context()).ops }
    }

    /// Whether this is a forked child. It shares the parent's objects, and must not destroy them.
    pub fn is_inherited(&self) -> bool {
        self.owner != getpid()
    }

    fn events_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns the descriptor until it is closed.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }

    fn port_attributes(&self, number: u8) -> io::Result<sys::ibv_port_attr> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and the attributes are ours to fill.
        status(unsafe { sys::ibv_query_port(self.context(), number, &mut port) })?;
        Ok(port)
    }

    fn port(&self, number: u8) -> io::Result<Port> {
        let port = self.port_attributes(number)?;
        let pkey = |index: u16| {
            let mut pkey = 0;
            // SAFETY: the context is open, and the key is ours to fill. It stays 0 on failure.
            unsafe { sys::ibv_query_pkey(self.context(), number, index.into(), &mut pkey) };
            u16::from_be(pkey)
        };
        let is_ethernet = u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        Ok(Port {
            device: self.name.clone(),
            number,
            active: port.state == sys::IBV_PORT_ACTIVE,
            link_layer: if is_ethernet { LinkLayer::Roce } else { LinkLayer::InfiniBand },
            lid: port.lid,
            mtu_bytes: 128 << port.active_mtu,
            needs_global_header: u32::from(port.flags) & sys::IBV_QPF_GRH_REQUIRED != 0,
            gids: self.gids(number)?,
            pkeys: (0..port.pkey_tbl_len).map(pkey).collect(),
        })
    }

    /// The valid GIDs of a port. The query returns those of all ports, and leaves out other network namespaces.
    fn gids(&self, number: u8) -> io::Result<Vec<Gid>> {
        let lengths = (1..=self.limits.phys_port_cnt).map(|port| Ok(self.port_attributes(port)?.gid_tbl_len));
        // The kernel takes a buffer of under 64 KiB.
        let room = lengths.sum::<io::Result<i32>>()?.clamp(1, 2047) as usize;
        let (mut table, size) = (vec![sys::ibv_gid_entry::default(); room], size_of::<sys::ibv_gid_entry>());
        // SAFETY: the table has room for as many entries as the call is told.
        let count = unsafe { sys::_ibv_query_gid_table(self.context(), table.as_mut_ptr(), room, 0, size) };
        table.truncate(usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(-count as i32))?);
        let gid = |entry: &sys::ibv_gid_entry| {
            let value = entry.gid.raw.into();
            let kind = GidKind::from_repr(entry.gid_type as u8)?;
            Some(Gid { index: entry.gid_index.try_into().ok()?, kind, value })
        };
        Ok(table.iter().filter(|entry| entry.port_num == number.into()).filter_map(gid).collect())
    }

    /// Adds the likely cause and its remedy to a refusal.
    pub fn refused(&self, error: io::Error, wanted: RdmaResource) -> io::Error {
        let exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        let usage = ResourceUsage {
            locked_bytes: LOCKED_BYTES.load(Relaxed),
            lock_limit: getrlimit(Resource::Memlock).current.filter(|_| !exempt),
            queue_pairs: QUEUE_PAIRS.load(Relaxed),
        };
        explain(error, &self.name, wanted, usage)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: everything made from the context holds the device, so none of it is left.
            unsafe { sys::ibv_close_device(self.context()) };
        }
    }
}

/// The port that a fabric or a link uses.
pub(crate) struct Adapter {
    pub(super) device: Device,
    pub(super) port: u8,
    pub config: RdmaConfig,
    /// The longest transfer of one request.
    pub max_message_bytes: u32,
    own_address: Option<IpAddr>,
}

impl Adapter {
    /// Opens the best port that `config` allows, and logs the choice for `purpose`.
    pub fn open(config: &RdmaConfig, own_address: Option<IpAddr>, purpose: &str) -> io::Result<Arc<Self>> {
        let choice = choose(&ports()?, config, own_address).map_err(io::Error::other)?;
        info!("{purpose} uses {choice}");
        let (device, port) = (Device::open(&choice.port.device)?, choice.port.number);
        let max_message_bytes = device.port_attributes(port)?.max_msg_sz.min(1 << 30);
        Ok(Arc::new(Self { device, port, config: config.clone(), max_message_bytes, own_address }))
    }

    /// Chooses the GID and the partition for a new connection, afresh because the tables change.
    pub fn address(&self, peer: Option<Gid>) -> io::Result<Choice> {
        let hints = Hints { own: self.own_address, peer };
        choose_with(&[self.device.port(self.port)?], &self.config, hints).map_err(io::Error::other)
    }

    /// Whether this process is a forked child of the one that opened it.
    pub fn is_inherited(&self) -> bool {
        self.device.is_inherited()
    }

    /// Readable when [`read_events`](Self::read_events) is due.
    pub fn events_fd(&self) -> BorrowedFd<'_> {
        self.device.events_fd()
    }

    /// Reads the device's events, and fails if one of them may leave requests that never complete.
    ///
    /// A queue pair's own errors also show in its completions. A port that goes down breaks only the
    /// connections whose retries it outlasts, and changed tables are read by the next connection.
    pub fn read_events(&self) -> io::Result<()> {
        let (device, mut event, mut outcome) = (&self.device.name, sys::ibv_async_event::default(), Ok(()));
        // SAFETY: the context is open, and the event is ours to fill.
        while unsafe { sys::ibv_get_async_event(self.device.context(), &mut event) } == 0 {
            // SAFETY: the event was just read, and its name is a static string.
            let name = unsafe {
                sys::ibv_ack_async_event(&mut event);
                CStr::from_ptr(sys::ibv_event_type_str(event.event_type)).to_string_lossy()
            };
            match event.event_type {
                sys::IBV_EVENT_DEVICE_FATAL | sys::IBV_EVENT_CQ_ERR => {
                    error!(device, event = %name, "the RDMA device has failed");
                    outcome = Err(io::Error::other(format!("{device} has failed ({name})")));
                }
                sys::IBV_EVENT_PORT_ERR
                | sys::IBV_EVENT_QP_FATAL
                | sys::IBV_EVENT_QP_REQ_ERR
                | sys::IBV_EVENT_QP_ACCESS_ERR => warn!(device, event = %name, "RDMA event"),
                sys::IBV_EVENT_COMM_EST => {}
                _ => info!(device, event = %name, "RDMA event"),
            }
        }
        outcome
    }
}
