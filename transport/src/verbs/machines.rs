//! The port tables of typical machines, for tests. They are written from manuals and bug reports, not
//! recorded from hardware.

use std::net::IpAddr;

use super::GidKind::{InfiniBand, RoceV1, RoceV2};
use super::{Gid, GidKind, LinkLayer, Port};

pub fn gid(index: u8, kind: GidKind, address: &str) -> Gid {
    let value = match address.parse().unwrap() {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    Gid { index, kind, value }
}

fn roce(device: &str, gids: Vec<Gid>) -> Port {
    Port {
        device: device.into(),
        number: 1,
        active: true,
        link_layer: LinkLayer::Roce,
        lid: 0,
        mtu_bytes: 4096,
        gigabits: 200,
        needs_global_header: false,
        gids,
        pkeys: vec![0xffff],
    }
}

/// Each address gives a v1 entry and then a v2 one.
fn pairs(addresses: &[(u8, &str)]) -> Vec<Gid> {
    addresses
        .iter()
        .flat_map(|&(at, address)| [gid(at, RoceV1, address), gid(at + 1, RoceV2, address)])
        .collect()
}

/// Both families, and a second IPv4 network.
pub fn roce_host() -> Port {
    roce("mlx5_0", pairs(&[(0, "fe80::7"), (2, "192.0.2.7"), (4, "2001:db8::7"), (6, "203.0.113.7")]))
}

pub fn roce_ipv6_only() -> Port {
    roce("mlx5_0", pairs(&[(0, "fe80::8"), (2, "2001:db8::8")]))
}

/// The entries of other namespaces are holes, and the Ethernet MTU is 1500.
pub fn roce_container() -> Port {
    let mut gids = pairs(&[(4, "fe80::9"), (6, "169.254.0.9"), (10, "198.51.100.9")]);
    gids.insert(0, gid(1, RoceV2, "::"));
    Port { mtu_bytes: 1024, ..roce("mlx5_4", gids) }
}

/// The physical functions have no GIDs, and only one scalable function has an address.
pub fn bluefield_arm() -> Vec<Port> {
    vec![
        roce("mlx5_0", vec![]),
        roce("mlx5_1", vec![]),
        roce("mlx5_2", vec![gid(0, RoceV2, "fe80::106")]),
        roce("mlx5_3", vec![gid(0, RoceV2, "fe80::107"), gid(1, RoceV2, "192.0.2.107")]),
    ]
}

/// A port of an HDR fabric with one subnet.
pub fn hdr(lid: u16) -> Port {
    let gids = vec![gid(0, InfiniBand, &format!("fe80::c42:a103:0:{lid:x}")), gid(1, InfiniBand, "fe80::")];
    Port { link_layer: LinkLayer::InfiniBand, lid, ..roce("mlx5_1", gids) }
}

/// A port in one of several InfiniBand subnets. Its second GID carries the floating LID of its switch.
pub fn routed(lid: u16, subnet: u16, floating_lid: u16) -> Port {
    let entry =
        |index, flid: u16| gid(index, InfiniBand, &format!("fec0:0:{flid:x}:{subnet:x}:c42:a103:0:{lid:x}"));
    Port { gids: vec![entry(0, 0), entry(1, floating_lid)], ..hdr(lid) }
}
