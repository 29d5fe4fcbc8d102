//! The settings of one RDMA port.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};
use thiserror::Error;

/// How long a peer may be silent before it is given up, unless the agent's settings say otherwise. Ports flap and
/// virtual switches restart, which takes seconds.
pub const DEFAULT_SILENCE: Duration = Duration::from_secs(10);

/// What a port's cable speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, Serialize, Deserialize)]
#[strum(ascii_case_insensitive)]
#[serde(rename_all = "lowercase")]
pub enum LinkLayer {
    /// RDMA over Ethernet.
    #[strum(to_string = "RoCE")]
    #[serde(alias = "RoCE")]
    Roce,
    /// InfiniBand.
    #[serde(alias = "InfiniBand")]
    InfiniBand,
}

/// Which port to use, and how. Whatever is left out is chosen by capability.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RdmaConfig {
    /// A device's name, such as `mlx5_2`.
    pub device: Option<String>,
    /// A port of the device, from 1.
    pub port: Option<u8>,
    /// Only a port of this kind.
    pub link_layer: Option<LinkLayer>,
    /// Only a RoCE address in this range. Unlike an index, it holds when the GID table changes.
    pub subnet: Option<IpNet>,
    /// Only this entry of the GID table.
    pub gid_index: Option<u8>,
    /// The whole ToS byte. The default is 106 (DSCP 26, with ECN) on RoCE, and 0 on InfiniBand.
    pub traffic_class: Option<u8>,
    /// The service level on InfiniBand, or the Ethernet priority on RoCE.
    pub service_level: Option<u8>,
    /// The InfiniBand partition. The default is the first of which the port is a full member.
    pub pkey: Option<u16>,
    /// About how long the adapter retries before it gives a silent peer up.
    pub timeout_ms: Option<NonZeroU32>,
    /// The longest outage to ride out if `timeout_ms` is not set. An agent fills in its own `silence`.
    #[serde(skip)]
    pub silence: Option<Duration>,
}

/// An environment variable that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("{name}={value:?}: {reason}")]
#[non_exhaustive]
pub struct SettingError {
    /// The variable.
    pub name: String,
    /// What it holds.
    pub value: String,
    /// What is wrong with that.
    pub reason: String,
}

const PREFIX: &str = "OUTBOARD_RDMA_";

impl RdmaConfig {
    /// The settings in `OUTBOARD_RDMA_DEVICE`, `OUTBOARD_RDMA_PORT` and so on.
    pub fn from_env() -> Result<Self, SettingError> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::from_variables(std::env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    fn from_variables(variables: impl Iterator<Item = (String, String)>) -> Result<Self, SettingError> {
        let mut config = Self::default();
        for (name, value) in variables {
            if let Some(key) = name.strip_prefix(PREFIX)
                && !value.trim().is_empty()
                && let Err(reason) = config.set(key, value.trim())
            {
                return Err(SettingError { name, value, reason });
            }
        }
        Ok(config)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        fn parse<T: FromStr>(value: &str, expected: impl fmt::Display) -> Result<Option<T>, String> {
            value.parse().map(Some).map_err(|_| format!("expected {expected}"))
        }
        let byte = "a number from 0 to 255";
        match key {
            "DEVICE" => self.device = Some(value.into()),
            "PORT" => self.port = parse(value, "a port's number, such as 1")?,
            "LINK_LAYER" => self.link_layer = parse(value, "roce or infiniband")?,
            "SUBNET" => self.subnet = parse(value, "a range such as 192.0.2.0/24")?,
            "GID_INDEX" => self.gid_index = parse(value, byte)?,
            "TRAFFIC_CLASS" => self.traffic_class = parse(value, byte)?,
            "SERVICE_LEVEL" => self.service_level = parse(value, "a number from 0 to 15")?,
            "PKEY" => self.pkey = Some(parse_int::parse(value).map_err(|_| "expected a key such as 0x8001")?),
            "TIMEOUT_MS" => self.timeout_ms = parse(value, "a number of milliseconds above 0")?,
            _ => {
                return Err(format!(
                    "no such setting; {PREFIX} is followed by DEVICE, PORT, LINK_LAYER, SUBNET, GID_INDEX, \
                     TRAFFIC_CLASS, SERVICE_LEVEL, PKEY or TIMEOUT_MS"
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<RdmaConfig, SettingError> {
        let named = variables.iter().map(|(key, value)| (format!("{PREFIX}{key}"), value.to_string()));
        RdmaConfig::from_variables(named.chain([("PATH".into(), "/bin".into())]))
    }

    #[test]
    fn variables_are_read_as_people_type_them() {
        let typed = [("DEVICE", " mlx5_2\r"), ("LINK_LAYER", "infiniband"), ("PKEY", "0x8001"), ("PORT", "")];
        let expected = RdmaConfig {
            device: Some("mlx5_2".into()),
            link_layer: Some(LinkLayer::InfiniBand),
            pkey: Some(0x8001),
            ..RdmaConfig::default()
        };
        assert_eq!(read(&typed), Ok(expected));
        assert_eq!(read(&[("LINK_LAYER", "ROCE")]).unwrap().link_layer, Some(LinkLayer::Roce));
    }

    #[test]
    fn a_bad_variable_is_named() {
        for bad in [("GID_INDEX", "256"), ("SUBNET", "eth0"), ("TIMEOUT_MS", "0"), ("DEVISE", "mlx5_0")] {
            let error = read(&[bad]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("OUTBOARD_RDMA_{}={:?}: ", bad.0, bad.1)), "{error}");
        }
    }
}
