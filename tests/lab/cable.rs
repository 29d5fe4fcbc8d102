//! Two more RoCE devices in the guest, joined by a cable that a test can spoil and measure.
//!
//! Packets between two queue pairs of one Soft-RoCE device never reach an interface.

use std::process::{self, Command};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{env, fs};

/// Runs a script, which must succeed. Scripts change the machine's network, so it has to be the lab's guest.
#[track_caller]
pub fn sh(script: &str) {
    assert!(env::var_os("LAB").is_some(), "this runs only in the lab; use `cargo xtask lab`");
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

pub struct Cable {
    /// Each names an interface and its RDMA device.
    pub ends: [String; 2],
}

impl Cable {
    pub fn new(mtus: [u32; 2]) -> Self {
        // A device outlives its interface for a moment, so no name is used twice.
        static CABLES: AtomicU32 = AtomicU32::new(0);
        let serial = CABLES.fetch_add(1, Relaxed);
        let ends = ["a", "b"].map(|end| format!("c{}-{serial}{end}", process::id()));
        let mut script = format!("ip link add {} type veth peer name {}\n", ends[0], ends[1]);
        for ((end, mtu), host) in ends.iter().zip(mtus).zip(1..) {
            // Both ends are this machine's, and it would take the other's packets for forgeries.
            script += &format!(
                "echo 1 >/proc/sys/net/ipv4/conf/{end}/accept_local
                 ip address add 198.51.100.{host}/24 dev {end}
                 ip link set {end} mtu {mtu} up\n"
            );
        }
        ends.iter().for_each(|end| script += &format!("rdma link add {end} type rxe netdev {end}\n"));
        sh(&script);
        Self { ends }
    }

    /// One of the interfaces' statistics, summed over both.
    pub fn total(&self, statistic: &str) -> u64 {
        self.ends.iter().map(|end| interface_count(end, statistic)).sum()
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        sh(&format!("ip link delete {}", self.ends[0]));
    }
}

pub fn interface_count(interface: &str, statistic: &str) -> u64 {
    number(&format!("/sys/class/net/{interface}/statistics/{statistic}"))
}

/// One of an RDMA device's own counters.
pub fn device_count(device: &str, counter: &str) -> u64 {
    number(&format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{counter}"))
}

fn number(file: &str) -> u64 {
    fs::read_to_string(file).unwrap().trim().parse().unwrap()
}
