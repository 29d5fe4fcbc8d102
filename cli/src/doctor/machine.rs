//! The checks that need no agent. Missing hardware or software is only noted, because no host link needs all of it.

use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use outboard_proto::{PROTOCOL, format_bytes};
use outboard_transport::link::doca;
use outboard_transport::verbs::{self, LinkLayer, MTU_REMEDY, RdmaConfig};
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::report::Checklist;
use super::{DoctorArgs, card};

const DEFAULT_CONFIG: &str = "/etc/outboard/agent.toml";
const SERVICE_USER: &str = "outboard";
/// The PCI device ids of the network function of BlueField-1, -2 and -3.
const BLUEFIELDS: [&str; 3] = ["0xa2d2", "0xa2d6", "0xa2dc"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MachineRole {
    Host,
    Card,
}

/// `root` is where `sys` and `etc` are.
pub fn check(report: &mut Checklist, root: &Path, args: &DoctorArgs) -> MachineRole {
    let (system, version) = (rustix::system::uname(), env!("CARGO_PKG_VERSION"));
    let features = [("verbs", cfg!(feature = "verbs")), ("doca", cfg!(feature = "doca"))];
    let features = features.map(|(name, built)| format!("{} {name}", if built { "with" } else { "without" }));
    report.ok("version", format!("outboard {version}, protocol {PROTOCOL}, {}", features.join(", ")));
    let [kernel, machine] = [system.release(), system.machine()].map(|text| text.to_string_lossy());
    let page = format_bytes(rustix::param::page_size() as u64);
    report.ok("system", format!("Linux {kernel} on {machine}, pages of {page}"));
    let side = check_mode(report, root, |address| {
        let query = Command::new("mlxconfig").args(["-d", address, "query"]).output().ok()?;
        String::from_utf8(query.stdout).ok()
    });
    let (has_rdma, has_doca) = (check_rdma(report), check_doca(report, side));
    if side == MachineRole::Card {
        card::check_mtus(report, root);
    }
    if has_doca && (side == MachineRole::Card || args.service_user.is_some()) {
        card::check_comch_server(report, args.service_user.as_deref().unwrap_or(SERVICE_USER));
    }
    check_locked_memory(report, has_rdma || has_doca);
    super::credentials::check_own(report);
    check_config(report, args.config.as_deref());
    side
}

/// `settings` gives what mlxconfig says of a PCI address.
fn check_mode(report: &mut Checklist, root: &Path, settings: impl Fn(&str) -> Option<String>) -> MachineRole {
    let read = |file: &Path| fs::read_to_string(root.join(file)).unwrap_or_default().trim().to_owned();
    if let Some(product) = outboard_agent::card::identify(root) {
        report.ok("mode", format!("this is a BlueField's Arm side: {product}"));
        return MachineRole::Card;
    }
    let devices = fs::read_dir(root.join("sys/bus/pci/devices")).into_iter().flatten().flatten();
    let mut cards: Vec<(String, usize)> = devices
        .filter(|device| read(&device.path().join("vendor")) == "0x15b3")
        .filter_map(|device| {
            let generation = BLUEFIELDS.iter().position(|id| *id == read(&device.path().join("device")))?;
            Some((device.file_name().to_string_lossy().into(), generation + 1))
        })
        .collect();
    cards.sort();
    if cards.is_empty() {
        report.note("mode", "this is a host with no BlueField, so its agent takes a core of its own");
    }
    for (address, generation) in cards {
        let card = format!("this is a host with a BlueField-{generation} at {address}");
        let settings = settings(&address).unwrap_or_default();
        if let Some(line) = settings.lines().find(|line| line.contains("PCI_WR_ORDERING")) {
            report.note(
                "firmware",
                format!("{address}: {}", line.split_whitespace().collect::<Vec<_>>().join(" ")),
            );
        }
        match settings.lines().find(|line| line.contains("INTERNAL_CPU_OFFLOAD_ENGINE")) {
            Some(line) if line.contains("DISABLED") => report.fail(
                "mode",
                format!("{card}, in NIC mode, where no agent can run on it"),
                &format!(
                    "run `mlxconfig -d {address} set INTERNAL_CPU_OFFLOAD_ENGINE=0`, and power-cycle the host"
                ),
            ),
            Some(_) => report.ok("mode", format!("{card}, set to DPU mode")),
            None => {
                report.note("mode", format!("{card}; its mode shows only to root, with mlxconfig installed"))
            }
        }
    }
    MachineRole::Host
}

/// Checks the RDMA devices, and returns whether there is one.
fn check_rdma(report: &mut Checklist) -> bool {
    let config = RdmaConfig::from_env().unwrap_or_else(|error| {
        report.fail("rdma", error, "correct the variable, or unset it");
        RdmaConfig::default()
    });
    let mut all = config.clone();
    all.device = None;
    let started = Instant::now();
    let ports = match verbs::ports(&all) {
        Ok(ports) if !ports.is_empty() => ports,
        absent => {
            report.note(
                "rdma",
                absent.err().map_or("there is no RDMA device".into(), |error| error.to_string()),
            );
            return false;
        }
    };
    report.note("rdma", format!("listing the ports took {:.1?}", started.elapsed()));
    for port in &ports {
        let gid = |gid: &verbs::Gid| format!("{}: {} {}", gid.index, gid.kind, gid.value.to_canonical());
        let gids = port.gids.iter().map(gid).collect::<Vec<_>>().join(", ");
        let (name, state) = (&port.device, if port.active { "active" } else { "down" });
        let (number, layer, mtu) = (port.number, port.link_layer, port.mtu_bytes);
        let speed = port.gigabits;
        report.note(
            "rdma port",
            format!("{name} port {number}: {layer}, {state}, {speed} Gb/s, MTU {mtu}, GIDs [{gids}]"),
        );
    }
    let chosen = verbs::choose(&ports, &config, None);
    #[cfg(feature = "verbs")]
    if chosen.is_ok() {
        check_queue_pairs(report, &config);
    }
    match chosen {
        Ok(choice) if choice.port.link_layer == LinkLayer::Roce && choice.gid.value.is_unicast_link_local() => report.warn(
            "rdma",
            format!("{choice}; that address is only link-local"),
            "give the interface an IP address; on a BlueField that is the scalable function, often enp3s0f0s0",
        ),
        Ok(choice) if choice.port.link_layer == LinkLayer::Roce && choice.port.mtu_bytes < 4096 => report
            .warn(
                "rdma",
                format!("{choice}; small packets cost bandwidth"),
                &format!("use an MTU of 4200 or more; with a BlueField, {MTU_REMEDY}"),
            ),
        Ok(choice) => report.ok("rdma", choice),
        Err(error) => report.warn(
            "rdma",
            error,
            "bring a port up with an address; on a BlueField, RoCE needs a scalable function",
        ),
    }
    true
}

#[cfg(feature = "verbs")]
fn check_queue_pairs(report: &mut Checklist, config: &RdmaConfig) {
    /// About what an agent needs for the ranks of a large host, and for its peers.
    const COUNT: usize = 160;
    match verbs::try_queue_pairs(config, COUNT) {
        Ok(()) => report.ok("queue pairs", format!("the port allows at least {COUNT}")),
        Err(error) => report.warn("queue pairs", error, "raise the limit, or run fewer ranks on each host"),
    }
}

/// Checks the DOCA devices, and returns whether there is one.
fn check_doca(report: &mut Checklist, side: MachineRole) -> bool {
    let Ok(found) = doca::describe().inspect_err(|error| report.note("doca", error)) else { return false };
    let suits = |device: &&doca::DocaDevice| {
        if side == MachineRole::Card { device.suits_card } else { device.suits_host }
    };
    let names =
        found.devices.iter().filter(suits).map(|device| format!("{} ({})", device.address, device.name));
    match names.collect::<Vec<_>>().join(", ").as_str() {
        "" => report.warn(
            "doca",
            format!("DOCA {}: none of its {} devices has Comch and DMA", found.version, found.devices.len()),
            "put the BlueField in DPU mode, or use the rdma link",
        ),
        names => report.ok("doca", format!("DOCA {}, with Comch and DMA on {names}", found.version)),
    }
    !found.devices.is_empty()
}

fn check_locked_memory(report: &mut Checklist, is_needed: bool) {
    let is_exempt =
        rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current.filter(|_| !is_exempt).map(format_bytes) {
        None => report.ok("locked memory", "no limit"),
        Some(limit) if is_needed => report.warn(
            "locked memory",
            format!("at most {limit}, and every buffer of an rdma or doca link counts"),
            "raise it with `ulimit -l unlimited` (memlock in /etc/security/limits.conf)",
        ),
        Some(limit) => report.note("locked memory", format!("at most {limit}; shm and tcp lock none")),
    }
}

fn check_config(report: &mut Checklist, named: Option<&Path>) {
    let file = named.unwrap_or(DEFAULT_CONFIG.as_ref());
    if named.is_none() && !file.exists() {
        return;
    }
    let check = |program| Command::new(program).args(["agent", "--check-config"]).arg(file).output();
    let error = match env::current_exe().and_then(check) {
        Ok(output) if output.status.success() => {
            return report.ok("config", format!("{} is valid", file.display()));
        }
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    if named.is_none() && error.contains("Permission denied") {
        report.note("config", format!("only root can check {}", file.display()));
    } else {
        report.fail("config", error, "correct the file, and restart the agent");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::report::Severity;

    #[test]
    fn the_side_and_the_mode_are_told_from_the_system_s_files() {
        let card = [
            ("sys/bus/pci/devices/0000:b1:00.0/vendor", "0x15b3\n"),
            ("sys/bus/pci/devices/0000:b1:00.0/device", "0xa2dc\n"),
        ];
        let adapter = [card[0], (card[1].0, "0x1021\n")];
        let arm = [card[0], card[1], ("etc/mlnx-release", "bf-bundle-2.9.1\n")];
        for (files, settings, side, status, words) in [
            (&adapter[..], None, MachineRole::Host, Severity::Note, "no BlueField"),
            (&card, None, MachineRole::Host, Severity::Note, "BlueField-3 at 0000:b1:00.0"),
            (
                &card,
                Some("INTERNAL_CPU_OFFLOAD_ENGINE  ENABLED(0)"),
                MachineRole::Host,
                Severity::Ok,
                "DPU mode",
            ),
            (
                &card,
                Some("INTERNAL_CPU_OFFLOAD_ENGINE  DISABLED(1)"),
                MachineRole::Host,
                Severity::Failed,
                "NIC mode",
            ),
            (&arm, None, MachineRole::Card, Severity::Ok, "bf-bundle-2.9.1"),
        ] {
            let (root, mut report) = (tempfile::tempdir().unwrap(), Checklist::new(true));
            for (name, text) in files {
                let file = root.path().join(name);
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                fs::write(file, text).unwrap();
            }
            assert_eq!(check_mode(&mut report, root.path(), |_| settings.map(Into::into)), side);
            let [finding] = &report.findings[..] else { panic!("{:?}", report.findings) };
            assert!(finding.status == status && finding.detail.contains(words), "{finding:?}");
        }
    }
}
