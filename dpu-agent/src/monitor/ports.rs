//! The RDMA ports' own counters, as the kernel lists them.

use std::fs;
use std::path::{Path, PathBuf};

/// A host with many virtual functions can have hundreds of devices.
const MAX_PORTS: usize = 16;
const MAX_COUNTERS: usize = 128;

pub struct PortCounter {
    pub device: String,
    pub port: String,
    pub name: String,
    pub value: u64,
}

/// The entries of a folder and their names, the shorter names first so that `mlx5_2` comes before `mlx5_10`.
fn list(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect();
    entries.sort_by_key(|(name, _): &(String, _)| (name.len(), name.clone()));
    entries
}

/// Reads the counters of the ports `in_use`, or of each device's first port if there are none. Counters that the adapter
/// does not keep cannot be read, or are not numbers, and are left out.
pub fn read(sysfs: &Path, mut in_use: Vec<(String, u8)>) -> Vec<PortCounter> {
    let devices = sysfs.join("class/infiniband");
    if in_use.is_empty() {
        in_use.extend(list(&devices).into_iter().map(|(device, _)| (device, 1)));
    }
    in_use.sort_by_key(|(device, port)| (device.len(), device.clone(), *port));
    in_use.dedup();
    let mut counters = Vec::new();
    for (device, port) in in_use.into_iter().take(MAX_PORTS) {
        let port = port.to_string();
        let folder = devices.join(&device).join("ports").join(&port);
        let files = ["hw_counters", "counters"].into_iter().flat_map(|kind| list(&folder.join(kind)));
        // `lifespan` is a setting: how long the kernel caches the others.
        for (name, file) in files.filter(|(name, _)| name != "lifespan").take(MAX_COUNTERS) {
            if let Some(value) = fs::read_to_string(file).ok().and_then(|text| text.trim().parse().ok()) {
                counters.push(PortCounter { device: device.clone(), port: port.clone(), name, value });
            }
        }
    }
    counters
}
