//! Chooses a port, a GID and a partition from what the devices report.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use strum::{Display, FromRepr};
use thiserror::Error;

use super::{LinkLayer, RdmaConfig};

/// Set in a partition key whose holder may talk to every member.
pub(super) const FULL_MEMBER: u16 = 0x8000;

/// The protocol that a GID stands for, numbered as in `ibv_gid_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, FromRepr)]
#[repr(u8)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, which no router forwards.
    #[strum(to_string = "RoCE v1")]
    RoceV1,
    /// RoCE v2, over UDP.
    #[strum(to_string = "RoCE v2")]
    RoceV2,
}

/// A valid entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the table, which has holes and changes when a link flaps.
    pub index: u8,
    /// Its protocol.
    pub kind: GidKind,
    /// Its value. On RoCE that is an IP address.
    pub value: Ipv6Addr,
}

impl Gid {
    pub(super) fn address(&self) -> IpAddr {
        self.value.to_canonical()
    }

    /// The LID by which InfiniBand routers reach it from other subnets, or 0.
    pub(super) fn floating_lid(&self) -> u16 {
        self.value.segments()[2]
    }

    /// Whether packets can pass between the two at all.
    pub(super) fn can_reach(&self, other: &Self) -> bool {
        self.kind == other.kind && self.address().is_ipv4() == other.address().is_ipv4()
    }

    /// How likely the two are on one network: the whole bytes that they share, up to the length of a usual subnet.
    fn nearness(&self, other: &Self) -> u32 {
        self.shared_bits(other).min(if self.address().is_ipv4() { 120 } else { 64 }) / 8
    }

    fn shared_bits(&self, other: &Self) -> u32 {
        let is_address = self.kind != GidKind::InfiniBand;
        if is_address { (self.value.to_bits() ^ other.value.to_bits()).leading_zeros() } else { 0 }
    }

    /// Lower is better: RoCE v2 before v1, and in each IPv4, then IPv6, then link-local addresses.
    fn rank(&self) -> u8 {
        let scope = match self.address() {
            IpAddr::V4(address) if address.is_link_local() => 2,
            IpAddr::V4(_) => 0,
            IpAddr::V6(address) if address.is_unicast_link_local() => 2,
            IpAddr::V6(_) => 1,
        };
        match self.kind {
            GidKind::InfiniBand => (self.floating_lid() == 0).into(),
            GidKind::RoceV2 => scope,
            GidKind::RoceV1 => 3 + scope,
        }
    }
}

/// One port of an RDMA device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// The device's name.
    pub device: String,
    /// Its number on the device, from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub active: bool,
    /// What its cable speaks.
    pub link_layer: LinkLayer,
    /// Its InfiniBand address, or 0.
    pub lid: u16,
    /// The largest payload of a packet.
    pub mtu_bytes: u16,
    /// Its speed in Gb/s, or 0 if that is not known.
    pub gigabits: u32,
    /// Whether every packet needs the global header, as on an InfiniBand virtual function.
    pub needs_global_header: bool,
    /// The valid entries of its GID table.
    pub gids: Vec<Gid>,
    /// Its partition table, which may end early with a key that the settings accept as a full member.
    pub pkeys: Vec<u16>,
}

/// A port, and the entries of its tables that a connection uses.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// The port.
    pub port: Port,
    /// The source address.
    pub gid: Gid,
    /// The place of the partition in the port's table.
    pub pkey_index: u16,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { port, gid, .. } = self;
        write!(
            f,
            "{} port {}, GID {} ({}, {})",
            port.device,
            port.number,
            gid.index,
            gid.kind,
            gid.address()
        )?;
        if port.link_layer == LinkLayer::InfiniBand {
            write!(f, ", LID {}, pkey {:#06x}", port.lid, self.pkey())?;
        }
        write!(f, ", MTU {}", port.mtu_bytes)
    }
}

impl Choice {
    pub(super) fn pkey(&self) -> u16 {
        self.port.pkeys[usize::from(self.pkey_index)]
    }
}

/// Why RDMA cannot be used as asked.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("{0}")]
pub struct Unusable(pub(super) String);

/// What is known of a connection beyond the settings. Hints only decide among the ports that the settings allow.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hints {
    /// The address at which this end is known to its peers.
    pub own: Option<IpAddr>,
    /// The GID that the other end has chosen.
    pub peer: Option<Gid>,
}

/// The best of `ports` that `config` allows. One that has `own_address` is preferred.
pub fn choose(ports: &[Port], config: &RdmaConfig, own_address: Option<IpAddr>) -> Result<Choice, Unusable> {
    choose_with(ports, config, Hints { own: own_address, peer: None })
}

pub(crate) fn choose_with(ports: &[Port], config: &RdmaConfig, hints: Hints) -> Result<Choice, Unusable> {
    if ports.is_empty() {
        return Err(Unusable(
            "this machine has no RDMA device; load the adapter's driver and install ibverbs-providers, \
             and in a container pass /dev/infiniband in"
                .into(),
        ));
    }
    if let Some(level @ 16..) = config.service_level {
        return Err(Unusable(format!("service level {level} is out of range; use 0 to 15")));
    }
    let (mut usable, mut reasons) = (Vec::new(), Vec::new());
    for port in ports {
        match examine(port, config, hints) {
            Ok(choice) => usable.push(choice),
            Err(reason) => reasons.push(format!("{} port {} {reason}", port.device, port.number)),
        }
    }
    let best = usable.into_iter().min_by_key(|choice| preference(&choice.port, &choice.gid, hints));
    best.ok_or_else(|| Unusable(format!("no RDMA port can be used: {}", reasons.join("; "))))
}

/// Lower is better.
fn preference(port: &Port, gid: &Gid, hints: Hints) -> impl Ord + use<> {
    let reaches_peer = hints.peer.is_some_and(|peer| gid.can_reach(&peer));
    let is_infiniband = |gid: &Gid| gid.kind == GidKind::InfiniBand;
    let has_other_layer = hints.peer.is_some_and(|peer| is_infiniband(&peer) != is_infiniband(gid));
    let is_own =
        gid.kind == GidKind::RoceV2 && hints.own.map(|own| own.to_canonical()) == Some(gid.address());
    let (nearness, shared_bits) =
        hints.peer.map(|peer| (gid.nearness(&peer), gid.shared_bits(&peer))).unzip();
    // A port with only RoCE v1 or a link-local address has probably not been set up, however fast it is.
    let is_last_resort = gid.rank() >= 2;
    let fit = (!reaches_peer, has_other_layer, !is_own, Reverse(nearness));
    (fit, is_last_resort, Reverse(port.gigabits), Reverse(shared_bits), gid.rank())
}

/// Whether `pkey` is a valid key of a partition that `config` allows.
pub(super) fn is_wanted_partition(pkey: u16, config: &RdmaConfig) -> bool {
    pkey & !FULL_MEMBER != 0 && config.pkey.is_none_or(|wanted| (pkey ^ wanted) & !FULL_MEMBER == 0)
}

fn examine(port: &Port, config: &RdmaConfig, hints: Hints) -> Result<Choice, String> {
    if let Some(device) = config.device.as_ref().filter(|device| **device != port.device) {
        return Err(format!("is not on the device asked for, {device}"));
    }
    if let Some(number) = config.port.filter(|number| *number != port.number) {
        return Err(format!("is not the port asked for, {number}"));
    }
    if let Some(layer) = config.link_layer.filter(|layer| *layer != port.link_layer) {
        return Err(format!("is {}, not {layer}", port.link_layer));
    }
    if !port.active {
        return Err(match port.link_layer {
            LinkLayer::Roce => "is down (check the cable, and bring its interface up)".into(),
            LinkLayer::InfiniBand => "is not active (check the cable and the subnet manager)".into(),
        });
    }

    // An unassigned InfiniBand entry keeps the subnet's prefix, and has a zero GUID.
    let is_assigned = |gid: &&Gid| match gid.kind {
        GidKind::InfiniBand => gid.value.to_bits() as u64 != 0,
        _ => !gid.value.is_unspecified(),
    };
    let allowed = port
        .gids
        .iter()
        .filter(is_assigned)
        .filter(|gid| config.gid_index.is_none_or(|index| index == gid.index))
        .filter(|gid| config.subnet.is_none_or(|subnet| subnet.contains(&gid.address())));
    let gid = *allowed.min_by_key(|gid| preference(port, gid, hints)).ok_or_else(|| {
        match (config.gid_index, config.subnet) {
            (Some(index), Some(subnet)) => format!("has no GID {index} in {subnet}"),
            (Some(index), None) => format!("has no GID {index}"),
            (None, Some(subnet)) => format!("has no address in {subnet}"),
            (None, None) => "has no GID (give its interface an IP address; on a BlueField's Arm side, use \
                             a scalable function)"
                .into(),
        }
    })?;

    let members = (0..).zip(&port.pkeys).filter(|(_, pkey)| is_wanted_partition(**pkey, config));
    let (pkey_index, _) = members.min_by_key(|(_, pkey)| **pkey & FULL_MEMBER == 0).ok_or_else(|| {
        config.pkey.map_or("is in no partition".into(), |pkey| format!("is not in partition {pkey:#06x}"))
    })?;
    Ok(Choice { port: port.clone(), gid, pkey_index })
}

#[cfg(test)]
mod tests {
    use super::super::machines::*;
    use super::*;

    fn config(change: impl FnOnce(&mut RdmaConfig)) -> RdmaConfig {
        let mut config = RdmaConfig::default();
        change(&mut config);
        config
    }

    fn subnet(text: &str) -> RdmaConfig {
        config(|config| config.subnet = text.parse().ok())
    }

    #[test]
    fn each_machine_gets_its_routable_entry() {
        let any = RdmaConfig::default;
        let cases = [
            (vec![roce_host()], any(), "mlx5_0 port 1, GID 3 (RoCE v2, 192.0.2.7), MTU 4096"),
            (vec![roce_container()], any(), "mlx5_4 port 1, GID 11 (RoCE v2, 198.51.100.9), MTU 1024"),
            (vec![roce_ipv6_only()], any(), "mlx5_0 port 1, GID 3 (RoCE v2, 2001:db8::8), MTU 4096"),
            (bluefield_arm(), any(), "mlx5_3 port 1, GID 1 (RoCE v2, 192.0.2.107), MTU 4096"),
            (
                vec![hdr(12)],
                any(),
                "mlx5_1 port 1, GID 0 (InfiniBand, fe80::c42:a103:0:c), LID 12, pkey 0xffff, MTU 4096",
            ),
            (
                vec![routed(12, 1, 0x4001)],
                any(),
                "mlx5_1 port 1, GID 1 (InfiniBand, fec0:0:4001:1:c42:a103:0:c), LID 12, pkey 0xffff, MTU 4096",
            ),
            (
                vec![roce_host()],
                subnet("2001:db8::/32"),
                "mlx5_0 port 1, GID 5 (RoCE v2, 2001:db8::7), MTU 4096",
            ),
            (
                vec![roce_host()],
                config(|config| config.gid_index = Some(2)),
                "mlx5_0 port 1, GID 2 (RoCE v1, 192.0.2.7), MTU 4096",
            ),
        ];
        for (ports, config, expected) in cases {
            assert_eq!(choose(&ports, &config, None).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn one_machine_gives_a_port_of_each_link_layer() {
        for (layer, device) in [(LinkLayer::Roce, "mlx5_0"), (LinkLayer::InfiniBand, "mlx5_1")] {
            let config = config(|config| config.link_layer = Some(layer));
            assert_eq!(choose(&[roce_host(), hdr(3)], &config, None).unwrap().port.device, device);
        }
    }

    #[test]
    fn the_address_that_peers_know_picks_the_port_and_the_entry() {
        let pick = |own: &str| {
            let choice = choose(&[hdr(3), roce_host()], &RdmaConfig::default(), own.parse().ok()).unwrap();
            (choice.port.device, choice.gid.index)
        };
        assert_eq!(pick("203.0.113.7"), ("mlx5_0".into(), 7));
        assert_eq!(pick("2001:db8::7"), ("mlx5_0".into(), 5));
        assert_eq!(pick("127.0.0.1"), ("mlx5_0".into(), 3));
    }

    #[test]
    fn the_answering_end_follows_the_peers_family_and_network() {
        for (kind, peer, index) in [
            (GidKind::RoceV2, "2001:db8::8", 5),
            (GidKind::RoceV2, "203.0.113.99", 7),
            (GidKind::RoceV2, "fe80::9", 1),
            (GidKind::RoceV1, "192.0.2.8", 2),
        ] {
            let hints = Hints { own: None, peer: Some(gid(0, kind, peer)) };
            assert_eq!(choose_with(&[roce_host()], &RdmaConfig::default(), hints).unwrap().gid.index, index);
        }
    }

    #[test]
    fn a_port_is_chosen_against_the_peer_and_then_by_speed() {
        let port = |name: &str, gigabits, address| Port {
            device: name.into(),
            gigabits,
            gids: vec![gid(0, GidKind::RoceV2, address)],
            ..roce_host()
        };
        let ports = [
            port("management", 25, "192.0.2.7"),
            port("slow", 100, "198.51.100.106"),
            port("fast", 200, "198.51.100.7"),
            port("unconfigured", 800, "fe80::7"),
            Port { device: "ndr".into(), gigabits: 400, ..hdr(3) },
        ];
        for (peer, expected) in [
            (None, "ndr"),
            (Some(hdr(9).gids[0]), "ndr"),
            (Some(gid(0, GidKind::RoceV2, "192.0.2.107")), "management"),
            (Some(gid(0, GidKind::RoceV2, "198.51.100.107")), "fast"),
            (Some(gid(0, GidKind::RoceV2, "fe80::107")), "unconfigured"),
            (Some(gid(0, GidKind::RoceV1, "10.0.0.1")), "fast"),
        ] {
            let choice = choose_with(&ports, &RdmaConfig::default(), Hints { own: None, peer }).unwrap();
            assert_eq!(choice.port.device, expected, "{peer:?}");
        }
    }

    #[test]
    fn a_partition_is_found_by_value_and_full_membership_wins() {
        let port = Port { pkeys: vec![0x7fff, 0, 0x0005, 0x8002, 0x8005, 0x8000], ..hdr(3) };
        for (pkey, index) in [(None, 3), (Some(5), 4), (Some(0x8005), 4), (Some(0xffff), 0)] {
            let config = config(|config| config.pkey = pkey);
            assert_eq!(choose(std::slice::from_ref(&port), &config, None).unwrap().pkey_index, index);
        }
    }

    #[test]
    fn a_refusal_says_what_is_wrong_with_each_port() {
        let any = RdmaConfig::default;
        let cases = [
            (vec![], any(), "no RDMA device"),
            (bluefield_arm()[..2].to_vec(), any(), "mlx5_1 port 1 has no GID (give its interface"),
            (vec![Port { active: false, ..hdr(0) }], any(), "subnet manager"),
            (vec![roce_container()], config(|config| config.gid_index = Some(3)), "has no GID 3"),
            (vec![roce_host()], subnet("10.0.0.0/8"), "has no address in 10.0.0.0/8"),
            (vec![hdr(3)], config(|config| config.device = Some("mlx5_9".into())), "mlx5_1 port 1 is not on"),
            (vec![hdr(3)], config(|config| config.pkey = Some(0x8009)), "is not in partition 0x8009"),
            (vec![hdr(3)], config(|config| config.service_level = Some(16)), "use 0 to 15"),
        ];
        for (ports, config, expected) in cases {
            let error = choose(&ports, &config, None).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
