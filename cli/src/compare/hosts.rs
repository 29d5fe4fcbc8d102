//! Collects the hardware and kernel of each host of a job.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::flags::distinct;
use crate::measure::BenchGroup;
use crate::report::{HostInfo, PortInfo};

fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().into()
}

fn ports() -> Vec<PortInfo> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut ports = Vec::new();
    for device in entries("/sys/class/infiniband".as_ref()) {
        for port in entries(&device.path().join("ports"))
            .filter(|port| read(port.path().join("state")).contains("ACTIVE"))
        {
            ports.push(PortInfo {
                name: format!("{}:{}", device.file_name().display(), port.file_name().display()),
                link_layer: read(port.path().join("link_layer")),
                rate: read(port.path().join("rate")),
                software: ["rxe", "Software iWARP stack"]
                    .contains(&read(device.path().join("node_desc")).as_str()),
            });
        }
    }
    ports.sort_by(|a, b| a.name.cmp(&b.name));
    ports
}

fn this_host() -> HostInfo {
    let (system, cpus) = (rustix::system::uname(), read("/proc/cpuinfo"));
    let model =
        cpus.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    HostInfo {
        name: system.nodename().to_string_lossy().into(),
        cpu: model.map_or_else(|| system.machine().to_string_lossy().into(), Into::into),
        cores: cpus.lines().filter(|line| line.starts_with("processor")).count(),
        kernel: system.release().to_string_lossy().into(),
        ports: ports(),
    }
}

/// Describes each host of the group once, in the order of the hosts' lowest ranks.
pub fn gather(group: &BenchGroup) -> Result<Vec<HostInfo>> {
    let all = group.gather(&(read("/proc/sys/kernel/random/boot_id"), this_host()))?;
    Ok(distinct(all).into_iter().map(|(_, host)| host).collect())
}

/// What is emulated, as the start of a sentence.
pub fn emulation(hosts: &[HostInfo], uses_rdma: bool) -> Option<String> {
    let cpu = hosts.iter().any(|host| host.cpu.starts_with("QEMU TCG"));
    let rdma = uses_rdma && hosts.iter().flat_map(|host| &host.ports).any(|port| port.software);
    match (cpu, rdma) {
        (true, true) => Some("The processor is QEMU's emulation, and RDMA is done in software".into()),
        (true, false) => Some("The processor is QEMU's emulation".into()),
        (false, true) => Some("RDMA is done in software, with no adapter".into()),
        (false, false) => None,
    }
}
