//! What two queue pairs tell each other, and the path that follows from it.

use std::net::Ipv6Addr;
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::port::FULL_MEMBER;
use super::{Choice, DEFAULT_SILENCE, Gid, GidKind, RdmaConfig, Unusable};

/// DSCP 26, the usual lossless class of RoCE networks, with ECN.
const ROCE_TRAFFIC_CLASS: u8 = 106;

/// The transport retry count. The largest, 7, would make Soft-RoCE retry for ever.
pub(crate) const RETRIES: u8 = 6;

/// The address of a queue pair, as it is sent to the peer. It has the GID's value, since an index means nothing there.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Endpoint {
    gid: [u8; 16],
    pub queue_pair: u32,
    /// The sequence number of its first packet.
    pub first_packet: u32,
    lid: u16,
    pkey: u16,
    mtu_bytes: u16,
    gid_kind: u8,
    /// How many RDMA READs it can have under way, in either direction.
    reads: u8,
    needs_global_header: u8,
    reserved: [u8; 7],
}

const _: () = assert!(size_of::<Endpoint>() == 40);

impl Endpoint {
    pub fn new(choice: &Choice, queue_pair: u32, first_packet: u32, reads: u8) -> Self {
        Self {
            gid: choice.gid.value.octets(),
            queue_pair,
            first_packet: first_packet & 0xff_ffff,
            lid: choice.port.lid,
            pkey: choice.pkey(),
            mtu_bytes: choice.port.mtu_bytes,
            gid_kind: choice.gid.kind as u8,
            reads,
            needs_global_header: choice.port.needs_global_header.into(),
            reserved: [0; 7],
        }
    }

    pub fn gid(&self) -> Option<Gid> {
        Some(Gid { index: 0, kind: GidKind::from_repr(self.gid_kind)?, value: self.gid.into() })
    }
}

/// How packets reach the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    /// Unused on RoCE.
    pub lid: u16,
    /// The destination in the global header, if packets have one.
    pub global: Option<Ipv6Addr>,
    pub traffic_class: u8,
    pub service_level: u8,
    pub mtu_bytes: u16,
    pub reads: u8,
}

/// The path from `own` to `peer`, which is not trusted. Both ends arrive at the same MTU and read depth.
pub(crate) fn path(own: &Endpoint, peer: &Endpoint, config: &RdmaConfig) -> Result<Path, Unusable> {
    let sane_mtu = peer.mtu_bytes.is_power_of_two() && (256..=4096).contains(&peer.mtu_bytes);
    let sane = sane_mtu && (peer.queue_pair | peer.first_packet) >> 24 == 0 && peer.reads != 0;
    let (Some(from), Some(to), true) = (own.gid(), peer.gid(), sane) else {
        return Err(Unusable(
            "the other end's RDMA address is malformed; use the same release on both".into(),
        ));
    };
    if !from.can_reach(&to) {
        return Err(Unusable(format!(
            "this end uses {} ({}) and the other {} ({}); give both the same `link_layer` and `subnet`",
            from.kind,
            from.address(),
            to.kind,
            to.address()
        )));
    }
    let roce = Path {
        lid: 0,
        global: Some(to.value),
        traffic_class: config.traffic_class.unwrap_or(ROCE_TRAFFIC_CLASS),
        service_level: config.service_level.unwrap_or(0),
        mtu_bytes: own.mtu_bytes.min(peer.mtu_bytes),
        reads: own.reads.min(peer.reads),
    };
    if from.kind != GidKind::InfiniBand {
        return Ok(roce);
    }

    if (own.pkey ^ peer.pkey) & !FULL_MEMBER != 0 || (own.pkey | peer.pkey) & FULL_MEMBER == 0 {
        return Err(Unusable(format!(
            "partition keys {:#06x} and {:#06x} cannot talk; set `pkey` to a partition that both ends are \
             in, at least one as a full member",
            own.pkey, peer.pkey
        )));
    }
    // A GID's 64-bit prefix has three parts: 32 bits of scope, a 16-bit floating LID, and a 16-bit subnet number. The
    // floating LID differs between the switches of one subnet, so it is not compared.
    let (here, there) = (from.value.segments(), to.value.segments());
    let routed = here[3] != there[3];
    if routed && to.floating_lid() == 0 {
        return Err(Unusable(format!(
            "{} is in another InfiniBand subnet and has no floating LID; enable FLIDs in the subnet \
             managers, or set `gid_index` to the entry that has one",
            to.value
        )));
    }
    let global = routed || here[..2] != there[..2] || own.needs_global_header | peer.needs_global_header != 0;
    Ok(Path {
        lid: if routed { to.floating_lid() } else { peer.lid },
        global: global.then_some(to.value),
        traffic_class: config.traffic_class.unwrap_or(0),
        ..roce
    })
}

/// The total retry time that rides out the silence of `config`. The last try has to start after the outage has ended.
pub(crate) fn retry_time_ms(config: &RdmaConfig) -> u32 {
    let silence: Duration = config.silence.unwrap_or(DEFAULT_SILENCE);
    let total = (silence.as_millis() * u128::from(RETRIES + 1)).div_ceil(RETRIES.into());
    total.try_into().unwrap_or(u32::MAX)
}

/// The least acknowledgement timeout with which all the tries together last `total_ms`. A code of n
/// stands for 4.096 µs times 2 to the n, and 0 for no limit.
pub(crate) fn timeout_code(total_ms: u32) -> u8 {
    let units = (u64::from(total_ms) * 1_000_000).div_ceil(4096 * (u64::from(RETRIES) + 1));
    units.next_power_of_two().ilog2().clamp(1, 31) as u8
}

#[cfg(test)]
mod tests {
    use super::super::machines::*;
    use super::super::{Port, choose};
    use super::*;

    fn end(port: Port) -> Endpoint {
        Endpoint::new(&choose(&[port], &RdmaConfig::default(), None).unwrap(), 17, u32::MAX, 16)
    }

    fn between(own: Port, peer: Port) -> Result<Path, Unusable> {
        path(&end(own), &end(peer), &RdmaConfig::default())
    }

    #[test]
    fn each_kind_of_network_gets_its_address() {
        let virtual_function = |lid| Port { needs_global_header: true, ..hdr(lid) };
        let cases = [
            (hdr(3), hdr(9), 9, None, 0),
            (virtual_function(3), hdr(9), 9, Some("fe80::c42:a103:0:9"), 0),
            (hdr(3), virtual_function(9), 9, Some("fe80::c42:a103:0:9"), 0),
            (routed(3, 1, 0x4001), routed(9, 1, 0x4002), 9, None, 0),
            (routed(3, 1, 0x4001), routed(9, 2, 0x5001), 0x5001, Some("fec0:0:5001:2:c42:a103:0:9"), 0),
            (roce_host(), roce_container(), 0, Some("::ffff:198.51.100.9"), 106),
            (roce_host(), bluefield_arm().remove(3), 0, Some("::ffff:192.0.2.107"), 106),
            (roce_ipv6_only(), roce_ipv6_only(), 0, Some("2001:db8::8"), 106),
        ];
        for (own, peer, lid, global, class) in cases {
            let path = between(own, peer).unwrap();
            let global = global.map(|gid| gid.parse().unwrap());
            assert_eq!((path.lid, path.global, path.traffic_class), (lid, global, class));
        }
    }

    #[test]
    fn both_ends_take_the_smaller_mtu_and_read_depth() {
        let (large, small) = (end(roce_host()), Endpoint { reads: 4, ..end(roce_container()) });
        for (own, peer) in [(&large, &small), (&small, &large)] {
            let path = path(own, peer, &RdmaConfig::default()).unwrap();
            assert_eq!((path.mtu_bytes, path.reads), (1024, 4));
        }
    }

    #[test]
    fn the_class_and_the_level_are_passed_on() {
        let config = RdmaConfig { traffic_class: Some(160), service_level: Some(5), ..RdmaConfig::default() };
        for port in [hdr(3), roce_host()] {
            let path = path(&end(port.clone()), &end(port), &config).unwrap();
            assert_eq!((path.traffic_class, path.service_level), (160, 5));
        }
    }

    #[test]
    fn ends_that_cannot_talk_are_refused_before_any_packet() {
        let member = |pkey| Port { pkeys: vec![pkey], ..hdr(3) };
        for (own, peer, expected) in [
            (hdr(3), roce_host(), "this end uses InfiniBand"),
            (roce_host(), roce_ipv6_only(), "the other RoCE v2 (2001:db8::8)"),
            (member(0x8001), member(0x8002), "0x8001 and 0x8002"),
            (member(0x0001), member(0x0001), "full member"),
            (routed(3, 1, 0x4001), routed(9, 2, 0), "no floating LID"),
        ] {
            let error = between(own, peer).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
        between(member(0x0001), member(0x8001)).unwrap();
    }

    #[test]
    fn a_malformed_endpoint_is_refused() {
        let good = end(roce_host());
        for bad in [
            Endpoint { mtu_bytes: 0, ..good },
            Endpoint { mtu_bytes: 1500, ..good },
            Endpoint { gid_kind: 3, ..good },
            Endpoint { queue_pair: 1 << 24, ..good },
            Endpoint { reads: 0, ..good },
        ] {
            assert!(path(&good, &bad, &RdmaConfig::default()).unwrap_err().0.contains("malformed"));
        }
    }

    #[test]
    fn the_last_retry_comes_after_the_silence() {
        for silence in [100, 470, 3700, 10_000, 14_000, 3_600_000].map(Duration::from_millis) {
            let config = RdmaConfig { silence: Some(silence), ..RdmaConfig::default() };
            let last_retry =
                Duration::from_nanos(4096 << timeout_code(retry_time_ms(&config))) * RETRIES.into();
            assert!((silence..=2 * silence).contains(&last_retry), "{silence:?}: {last_retry:?}");
        }
    }

    #[test]
    fn a_timeout_is_rounded_up_and_is_never_endless() {
        assert_eq!([0, 1, 469, 470, 3700, u32::MAX].map(timeout_code), [1, 6, 14, 15, 17, 31]);
    }
}
