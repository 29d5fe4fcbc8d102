//! Values as people type them in a config.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use outboard_transport::direct::DirectMode;
use serde::de::{Deserialize, Deserializer, Error, IntoDeserializer};
use toml::Value;

/// A number or a string, as text.
fn text<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(match Value::deserialize(from)? {
        Value::String(text) => text.trim().into(),
        other => other.to_string(),
    })
}

/// `65536`, `"64k"` or `"64 KiB"`.
pub fn size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    outboard_proto::parse_bytes(&text(from)?).map_err(Error::custom)
}

/// The same, for a key that may be left out.
pub fn some_size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    size(from).map(Some)
}

/// `"50us"` or `"4s"`.
pub fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let text = text(from)?;
    let remedy = |_| Error::custom(format!("{text:?} is not a time; write one such as \"50us\" or \"4s\""));
    humantime::parse_duration(&text).map_err(remedy)
}

/// `IP:PORT`, or an address alone for any free port.
pub fn socket<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    let text = text(from)?;
    let remedy = |_| Error::custom(format!("{text:?} is not an address; write IP, IP:PORT or [IPv6]:PORT"));
    text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| (ip, 0).into())).map_err(remedy)
}

/// The same, for a key that may be left out.
pub fn some_socket<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    socket(from).map(Some)
}

/// `"auto"`, `"on"` or `"off"` in any letter case. `true` and `false` stand for the last two.
pub fn direct_mode<'de, D: Deserializer<'de>>(from: D) -> Result<DirectMode, D::Error> {
    match text(from)?.to_lowercase().as_str() {
        "true" => Ok(DirectMode::On),
        "false" => Ok(DirectMode::Off),
        name => DirectMode::deserialize(name.into_deserializer()),
    }
}

/// One of an enum's lower-case names, in any letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AnyCase<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for AnyCase<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        T::deserialize(text(from)?.to_lowercase().into_deserializer()).map(Self)
    }
}
