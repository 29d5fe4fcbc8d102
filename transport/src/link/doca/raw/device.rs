//! Finds and opens a device, and on the card the representor of the host's function.

use std::ffi::CStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, ptr, slice};

use doca_sys::*;

use super::{api, log};
use crate::link::doca::{DocaConfig, DocaDevice, DocaReport};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Host,
    Card,
}

pub struct OpenDevice {
    pub(super) raw: *mut doca_dev,
    /// Null on the host, and for the RDMA bridge.
    pub(super) representor: *mut doca_dev_rep,
}

// SAFETY: a device is only passed to calls that make or end other objects, which any thread may do.
unsafe impl Send for OpenDevice {}
// SAFETY: as for `Send`.
unsafe impl Sync for OpenDevice {}

/// DOCA shares one counted object between all who open a device, and does not promise that threads may open and close
/// it at once. So whoever lists, opens or closes devices holds this lock.
fn lock_devices() -> MutexGuard<'static, ()> {
    static DEVICES: Mutex<()> = Mutex::new(());
    DEVICES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One of DOCA's lists, whose entries die with it.
struct List<T> {
    start: *mut *mut T,
    count: u32,
    destroy: unsafe extern "C" fn(*mut *mut T) -> doca_error_t,
}

impl<T> List<T> {
    fn entries(&self) -> &[*mut T] {
        // SAFETY: DOCA made the list with this many entries.
        if self.count == 0 { &[] } else { unsafe { slice::from_raw_parts(self.start, self.count as usize) } }
    }
}

impl<T> Drop for List<T> {
    fn drop(&mut self) {
        // SAFETY: this is the function for this kind of list, and no entry is used again.
        unsafe { (self.destroy)(self.start) };
    }
}

fn devices() -> io::Result<List<doca_devinfo>> {
    let destroy = Api::get().map_err(|reason| io::Error::new(io::ErrorKind::NotFound, reason))?;
    let (destroy, mut start) = (destroy.common.doca_devinfo_destroy_list, ptr::null_mut());
    log::start();
    // SAFETY: both arguments are outputs.
    let count = unsafe { call!(common.doca_devinfo_create_list(&raw mut start,; _)) }?;
    Ok(List { start, count, destroy })
}

/// The string that `fill` writes, given room for the longest name or address.
fn text(fill: impl FnOnce(*mut std::ffi::c_char, u32) -> io::Result<()>) -> io::Result<String> {
    let mut room = [0u8; 65];
    fill(room.as_mut_ptr().cast(), 64)?;
    Ok(CStr::from_bytes_until_nul(&room).unwrap_or_default().to_string_lossy().into())
}

/// # Safety
/// `info` must be an entry of a live list.
unsafe fn about(info: *mut doca_devinfo) -> io::Result<DocaDevice> {
    // SAFETY: the caller's promise, and `text` gives enough room.
    unsafe {
        Ok(DocaDevice {
            address: text(|room, _| call!(common.doca_devinfo_get_pci_addr_str(info, room)))?,
            name: text(|room, bytes| call!(common.doca_devinfo_get_ibdev_name(info, room, bytes)))?,
            suits_host: call!(comch.doca_comch_cap_client_is_supported(info)).is_ok()
                && call!(common.doca_mmap_cap_is_export_pci_supported(info,; _)).is_ok_and(|yes| yes != 0),
            suits_card: call!(comch.doca_comch_cap_server_is_supported(info)).is_ok()
                && call!(dma.doca_dma_cap_task_memcpy_is_supported(info)).is_ok()
                && call!(common.doca_mmap_cap_is_create_from_export_pci_supported(info,; _))
                    .is_ok_and(|yes| yes != 0),
        })
    }
}

/// Loads DOCA, and lists the devices that answer its queries.
pub fn describe() -> io::Result<DocaReport> {
    let _devices = lock_devices();
    // SAFETY: the list lives to the end of the statement.
    let devices = devices()?.entries().iter().filter_map(|&info| unsafe { about(info) }.ok()).collect();
    Ok(DocaReport { version: api().version.clone(), devices })
}

/// Whether `typed` is this PCI address, with or without its domain.
fn is_address(address: &str, typed: &str) -> bool {
    let short = address.strip_prefix("0000:").unwrap_or(address);
    [address, short].iter().any(|form| form.eq_ignore_ascii_case(typed.trim()))
}

impl OpenDevice {
    /// Opens the device that `config` names, or the first that suits `side` and can be opened.
    pub fn open(config: &DocaConfig, side: Side) -> io::Result<Arc<Self>> {
        let _devices = lock_devices();
        let (list, mut seen) = (devices()?, Vec::new());
        for &info in list.entries() {
            // SAFETY: the list is alive.
            let DocaDevice { address, name, suits_host, suits_card } = match unsafe { about(info) } {
                Ok(device) => device,
                Err(error) => {
                    seen.push(format!("one that does not answer ({error})"));
                    continue;
                }
            };
            let is_named = |typed: &str| is_address(&address, typed) || name == typed.trim();
            let suits = if side == Side::Host { suits_host } else { suits_card };
            let remark = match (suits, config.device.as_deref().is_none_or(is_named)) {
                (false, _) => ", unsuitable".into(),
                (true, false) => String::new(),
                // SAFETY: as above.
                (true, true) => match unsafe { Self::open_listed(info, config, side) } {
                    Ok(device) => return Ok(Arc::new(device)),
                    Err(error) => format!(": {error}"),
                },
            };
            seen.push(format!("{address} ({name}{remark})"));
        }
        let wanted = config.device.as_ref().map_or(String::new(), |typed| format!(" called {typed:?}"));
        let setting = if side == Side::Host { "OUTBOARD_DOCA_DEVICE" } else { "doca.device" };
        let text = format!(
            "no DOCA device{wanted} offers Comch and DMA; the devices are [{}]; check {setting}, and that the \
             BlueField is in DPU mode",
            seen.join(", ")
        );
        Err(io::Error::new(io::ErrorKind::NotFound, text))
    }

    /// Opens the card's device with this verbs name, without a representor. It must be able to import the host's memory.
    #[cfg(feature = "verbs")]
    pub(super) fn open_for_bridge(name: &str) -> io::Result<Arc<Self>> {
        let _devices = lock_devices();
        let list = devices()?;
        // SAFETY: the list is alive.
        unsafe {
            let info =
                list.entries().iter().find(|&&info| about(info).is_ok_and(|device| device.name == name));
            let info = *info
                .ok_or_else(|| io::Error::other(format!("DOCA does not list the fabric's device {name}")))?;
            if call!(common.doca_mmap_cap_is_create_from_export_pci_supported(info,; _))? == 0 {
                return Err(io::Error::other(format!(
                    "the fabric's device {name} cannot import the host's memory"
                )));
            }
            Self::open_listed(info, &DocaConfig::default(), Side::Host).map(Arc::new)
        }
    }

    /// # Safety
    /// `info` must be an entry of a live list.
    unsafe fn open_listed(info: *mut doca_devinfo, config: &DocaConfig, side: Side) -> io::Result<Self> {
        // SAFETY: the caller's promise. Nothing has been made from a device that is closed here.
        unsafe {
            let raw = call!(common.doca_dev_open(info,; _))?;
            let representor = match side {
                Side::Host => ptr::null_mut(),
                Side::Card => Self::open_representor(raw, config.representor.as_deref())
                    .inspect_err(|_| _ = api().common.doca_dev_close(raw))?,
            };
            Ok(Self { raw, representor })
        }
    }

    /// # Safety
    /// `device` must be open.
    unsafe fn open_representor(device: *mut doca_dev, wanted: Option<&str>) -> io::Result<*mut doca_dev_rep> {
        let (mut start, mut seen, filter) = (ptr::null_mut(), Vec::new(), DOCA_DEVINFO_REP_FILTER_NET as i32);
        // SAFETY: the device is open, entries are used only while the list lives, and `text` gives enough room.
        unsafe {
            let count = call!(common.doca_devinfo_rep_create_list(device, filter, &raw mut start,; _))?;
            let list = List { start, count, destroy: api().common.doca_devinfo_rep_destroy_list };
            for &info in list.entries() {
                let address = text(|room, _| call!(common.doca_devinfo_rep_get_pci_addr_str(info, room)))?;
                let kind = call!(common.doca_devinfo_rep_get_pci_func_type(info,; _))?;
                if wanted.map_or(kind == DOCA_PCI_FUNC_TYPE_PF, |typed| is_address(&address, typed)) {
                    return call!(common.doca_dev_rep_open(info,; _));
                }
                seen.push(address);
            }
        }
        let text = format!(
            "it represents the host's functions [{}]; set doca.representor to one of them, or \
             doca.device to another device",
            seen.join(", ")
        );
        Err(io::Error::new(io::ErrorKind::NotFound, text))
    }

    pub(super) fn info(&self) -> *mut doca_devinfo {
        // SAFETY: the device is open.
        unsafe { api().common.doca_dev_as_devinfo(self.raw) }
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        let _devices = lock_devices();
        // SAFETY: whatever was made from the device held it until it was destroyed.
        unsafe {
            if !self.representor.is_null() {
                api().common.doca_dev_rep_close(self.representor);
            }
            api().common.doca_dev_close(self.raw);
        }
    }
}
