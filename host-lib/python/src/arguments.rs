//! Reads the arguments that Python passes as names and as seconds.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use outboard::TeamOptions;
use pyo3::prelude::*;

use crate::errors::argument;

/// The one of `choices` that is called `name`, in any letter case. An underscore counts as a hyphen.
pub fn named<T: FromStr + Display>(what: &str, name: &str, choices: &[T]) -> PyResult<T> {
    name.parse().or_else(|_| name.trim().replace('_', "-").parse()).map_err(|_| {
        let choices: Vec<String> = choices.iter().map(T::to_string).collect();
        argument(format!("there is no {what} {name:?}; use one of: {}", choices.join(", ")))
    })
}

/// A timeout in seconds. Infinity never ends.
pub fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(argument(format!("a timeout of {seconds} s is not possible; give seconds, 0 or more")))
    }
}

pub fn team_options(timeout: Option<f64>, fabric: Option<String>) -> PyResult<TeamOptions> {
    let mut options = TeamOptions::default();
    if let Some(timeout) = timeout {
        options = options.timeout(duration(timeout)?);
    }
    Ok(fabric.into_iter().fold(options, TeamOptions::fabric))
}
