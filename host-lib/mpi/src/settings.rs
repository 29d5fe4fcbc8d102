//! The layer's environment variables.

use std::time::Duration;

use outboard_transport::backoff::DEFAULT_SPIN_TIME;

#[derive(Default)]
pub struct LayerSettings {
    pub min_bytes: Option<u64>,
    pub require: bool,
    pub report: bool,
    pub heap: bool,
    pub spin: Duration,
    pub timeout: Option<Duration>,
}

/// The value of a variable, unless it is unset or blank.
fn variable<T>(name: &str, remedy: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, String> {
    let value = std::env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    match value.trim() {
        "" => Ok(None),
        text => parse(text).map(Some).ok_or_else(|| format!("{name} is {text:?}; {remedy}")),
    }
}

pub fn switch(name: &str) -> Result<bool, String> {
    let parse = |text: &str| match text.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    };
    Ok(variable(name, "write 1 or 0", parse)?.unwrap_or(false))
}

fn duration(name: &str) -> Result<Option<Duration>, String> {
    let remedy = "write a time with its unit, such as 50us, 30s or 10min";
    variable(name, remedy, |text| humantime::parse_duration(text).ok())
}

impl LayerSettings {
    pub fn from_env() -> Result<Self, String> {
        let size = |text: &str| outboard_proto::parse_bytes(text).ok();
        Ok(Self {
            min_bytes: variable("OUTBOARD_MPI_MIN_BYTES", "write a size, such as 0, 64K or 16MiB", size)?,
            require: switch("OUTBOARD_MPI_REQUIRE")?,
            report: switch("OUTBOARD_MPI_REPORT")?,
            heap: switch(crate::heap::VARIABLE)?,
            spin: duration("OUTBOARD_SPIN")?.unwrap_or(DEFAULT_SPIN_TIME),
            timeout: duration("OUTBOARD_TIMEOUT")?,
        })
    }
}
