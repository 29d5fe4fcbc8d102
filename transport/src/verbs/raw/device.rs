//! Finds and opens devices, and queries their ports.
//!
//! On mlx5 each query of a port or of a partition key is a firmware command. So no device is opened that the settings
//! exclude, and nothing is asked twice.

use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{io, slice};

use outboard_verbs_sys as sys;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use tracing::debug;

use super::{created, set_nonblocking, status};
use crate::fork::ForkDetector;
use crate::verbs::port::{FULL_MEMBER, is_wanted_partition};
use crate::verbs::shortage::{RdmaResource, ResourceUsage, explain};
use crate::verbs::{Gid, GidKind, LinkLayer, Port, RdmaConfig};

/// What this process holds on all devices together, for explaining a refusal.
pub(super) static LOCKED_BYTES: AtomicU64 = AtomicU64::new(0);
pub(super) static QUEUE_PAIRS: AtomicUsize = AtomicUsize::new(0);

/// The limit on locked memory, if there is one and it binds this process.
pub(super) fn lock_limit() -> Option<u64> {
    let exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}

/// See [`crate::verbs::ports`].
pub(crate) fn ports(config: &RdmaConfig) -> io::Result<Vec<Port>> {
    Ok(open_devices(config)?.1)
}

/// Opens the devices that `config` allows, and queries their ports. One that cannot be opened is an error only if none
/// can.
pub(super) fn open_devices(config: &RdmaConfig) -> io::Result<(Vec<Device>, Vec<Port>)> {
    let names = match with_devices(|devices| devices.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>())
    {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Vec::new(),
        names => names?,
    };
    if let Some(wanted) = config.device.as_ref().filter(|wanted| !names.is_empty() && !names.contains(wanted))
    {
        let text = format!("there is no RDMA device {wanted}; set `device` to one of {}", names.join(", "));
        return Err(io::Error::new(io::ErrorKind::NotFound, text));
    }
    let (mut devices, mut ports, mut failure) = (Vec::new(), Vec::new(), None);
    for name in names.iter().filter(|name| config.device.as_ref().is_none_or(|wanted| wanted == *name)) {
        match Device::open(name).and_then(|device| Ok((device.ports(config)?, device))) {
            Ok((found, device)) => {
                ports.extend(found);
                devices.push(device);
            }
            Err(error) => {
                debug!(%error, "passing over an RDMA device");
                failure = Some(error);
            }
        }
    }
    failure.filter(|_| ports.is_empty()).map_or(Ok((devices, ports)), Err)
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
    fork: ForkDetector,
    /// What owns the context, if another library has opened it.
    lender: Option<Arc<dyn Send + Sync>>,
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
        let mut device = Self {
            context,
            name: name.into(),
            limits: Default::default(),
            fork: ForkDetector::for_this_process(),
            lender: None,
        };
        // SAFETY: the context is open, and the attributes are ours to fill.
        status(unsafe { sys::ibv_query_device(context.as_ptr(), &mut device.limits) })?;
        set_nonblocking(device.events_fd())?;
        Ok(device)
    }

    /// The same device through another library's context.
    ///
    /// # Safety
    /// `context` must be an open context of this device, for as long as `lender` lives.
    #[cfg(feature = "doca")]
    pub unsafe fn through(
        &self,
        context: NonNull<sys::ibv_context>,
        lender: Arc<dyn Send + Sync>,
    ) -> io::Result<Self> {
        let (name, limits, fork) = (self.name.clone(), self.limits, self.fork);
        let device = Self { context, name, limits, fork, lender: Some(lender) };
        set_nonblocking(device.events_fd()).map(|()| device)
    }

    /// Whether the context, and the one protection domain that is used with it, belong to another library.
    pub fn is_borrowed(&self) -> bool {
        self.lender.is_some()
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
        self.fork.is_forked_child()
    }

    pub fn events_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns the descriptor until it is closed.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }

    pub fn port_attributes(&self, number: u8) -> io::Result<sys::ibv_port_attr> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and the attributes are ours to fill.
        status(unsafe { sys::ibv_query_port(self.context(), number, &mut port) })?;
        Ok(port)
    }

    /// The device's ports, with their tables.
    fn ports(&self, config: &RdmaConfig) -> io::Result<Vec<Port>> {
        let (mut ports, mut gids) = (Vec::new(), None);
        for number in 1..=self.limits.phys_port_cnt {
            let attributes = self.port_attributes(number)?;
            // In switchdev mode a physical function has no GID table, and a port for each of up to 255 representors.
            if number == 1 && attributes.gid_tbl_len == 0 {
                return Ok(vec![self.port_without_tables(number, &attributes)]);
            }
            let gids = match &mut gids {
                Some(gids) => gids,
                None => gids.insert(self.gids(&attributes)?),
            };
            ports.push(self.port(number, &attributes, gids, config));
        }
        Ok(ports)
    }

    pub fn port_without_tables(&self, number: u8, attributes: &sys::ibv_port_attr) -> Port {
        let is_ethernet = u32::from(attributes.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        Port {
            device: self.name.clone(),
            number,
            active: attributes.state == sys::IBV_PORT_ACTIVE,
            link_layer: if is_ethernet { LinkLayer::Roce } else { LinkLayer::InfiniBand },
            lid: attributes.lid,
            mtu_bytes: 128 << attributes.active_mtu,
            gigabits: gigabits(attributes),
            needs_global_header: u32::from(attributes.flags) & sys::IBV_QPF_GRH_REQUIRED != 0,
            gids: Vec::new(),
            pkeys: Vec::new(),
        }
    }

    /// A port with its share of `gids`. Its partition table is read only as far as the key that `config` would choose.
    pub fn port(
        &self,
        number: u8,
        attributes: &sys::ibv_port_attr,
        gids: &[(u32, Gid)],
        config: &RdmaConfig,
    ) -> Port {
        let mut port = self.port_without_tables(number, attributes);
        port.gids.extend(gids.iter().filter(|(owner, _)| *owner == number.into()).map(|(_, gid)| gid));
        for index in (0..attributes.pkey_tbl_len).take_while(|_| port.active) {
            let mut pkey = 0;
            // SAFETY: the context is open, and the key is ours to fill. It stays 0 on failure.
            unsafe { sys::ibv_query_pkey(self.context(), number, index.into(), &mut pkey) };
            let pkey = u16::from_be(pkey);
            port.pkeys.push(pkey);
            if pkey & FULL_MEMBER != 0 && is_wanted_partition(pkey, config) {
                break;
            }
        }
        port
    }

    /// The valid GIDs of all ports, each with its port's number. Those of other network namespaces are left out.
    pub fn gids(&self, any_port: &sys::ibv_port_attr) -> io::Result<Vec<(u32, Gid)>> {
        // The kernel takes a buffer of under 64 KiB.
        let room =
            any_port.gid_tbl_len.saturating_mul(self.limits.phys_port_cnt.into()).clamp(1, 2047) as usize;
        let (mut table, size) = (vec![sys::ibv_gid_entry::default(); room], size_of::<sys::ibv_gid_entry>());
        // SAFETY: the table has room for as many entries as the call is told.
        let count = unsafe { sys::_ibv_query_gid_table(self.context(), table.as_mut_ptr(), room, 0, size) };
        table.truncate(usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(-count as i32))?);
        let gid = |entry: &sys::ibv_gid_entry| {
            let value = entry.gid.raw.into();
            let kind = GidKind::from_repr(entry.gid_type as u8)?;
            Some((entry.port_num, Gid { index: entry.gid_index.try_into().ok()?, kind, value }))
        };
        Ok(table.iter().filter_map(gid).collect())
    }

    /// Adds the likely cause and its remedy to a refusal.
    pub fn refused(&self, error: io::Error, wanted: RdmaResource) -> io::Error {
        let usage = ResourceUsage {
            locked_bytes: LOCKED_BYTES.load(Relaxed),
            lock_limit: lock_limit(),
            queue_pairs: QUEUE_PAIRS.load(Relaxed),
        };
        explain(error, &self.name, wanted, usage)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if !self.is_inherited() && !self.is_borrowed() {
            // SAFETY: everything made from the context holds the device, so none of it is left.
            unsafe { sys::ibv_close_device(self.context()) };
        }
    }
}

/// A port's speed. Ethernet ports use InfiniBand's codes too, each of which is one bit.
fn gigabits(port: &sys::ibv_port_attr) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const LANE_MEGABITS: [u32; 8] = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let decode = |table: &[u32], code: u8| table.get(code.trailing_zeros() as usize).copied().unwrap_or(0);
    decode(&LANES, port.active_width) * decode(&LANE_MEGABITS, port.active_speed) / 1000
}
