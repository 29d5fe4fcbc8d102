//! The layer's environment variables.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use outboard_mpi_formats::Rules;
use outboard_transport::backoff::DEFAULT_SPIN_TIME;

#[derive(Default)]
pub struct LayerSettings {
    pub min_bytes: Option<u64>,
    /// The text of the user's rules, which is valid. Only rank 0 has it.
    pub rules: String,
    /// Where the profile goes. Only rank 0 has it.
    pub profile: Option<PathBuf>,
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

/// Whether `OUTBOARD_MPI_REQUIRE` is on.
pub fn is_required() -> bool {
    switch("OUTBOARD_MPI_REQUIRE").unwrap_or(false)
}

/// The text of the rules in `OUTBOARD_MPI_RULES`, or in the file that it names.
fn rules() -> Result<String, String> {
    const MOST_BYTES: u64 = 1 << 20;
    let value = std::env::var_os("OUTBOARD_MPI_RULES").unwrap_or_default();
    let shown = value.to_string_lossy();
    let shown = shown.trim();
    let problem = |problem: &dyn std::fmt::Display| format!("OUTBOARD_MPI_RULES is {shown:?}: {problem}");
    let is_one_word = !shown.contains(char::is_whitespace);
    let text = match (shown.parse::<Rules>(), fs::metadata(&value)) {
        (Ok(_), _) => return Ok(shown.into()),
        (_, Ok(file)) if !file.is_file() || file.len() > MOST_BYTES => {
            return Err(problem(&"a file of rules must be a regular file of at most 1 MiB"));
        }
        (_, Ok(_)) => fs::read_to_string(&value).map_err(|error| problem(&error))?,
        (_, Err(error)) if is_one_word || shown.contains('/') => return Err(problem(&error)),
        (Err(error), Err(_)) => return Err(problem(&error)),
    };
    text.parse::<Rules>().map_err(|error| problem(&error))?;
    Ok(text)
}

/// The file in `OUTBOARD_MPI_PROFILE`. It is checked now, so that a long job does not run for nothing.
fn profile() -> Result<Option<PathBuf>, String> {
    let Some(file) = std::env::var_os("OUTBOARD_MPI_PROFILE").filter(|file| !file.is_empty()) else {
        return Ok(None);
    };
    let check = || {
        // The program may change its working directory.
        let path = std::path::absolute(&file)?;
        let is_new = fs::symlink_metadata(&path).is_err();
        fs::File::options().append(true).create(true).open(&path)?;
        if is_new {
            fs::remove_file(&path)?;
        }
        std::io::Result::Ok(Some(path))
    };
    check()
        .map_err(|error| format!("cannot write the profile {}: {error}; name another file", file.display()))
}

impl LayerSettings {
    pub fn from_env(rank: usize) -> Result<Self, String> {
        let size = |text: &str| outboard_proto::parse_bytes(text).ok();
        Ok(Self {
            min_bytes: variable("OUTBOARD_MPI_MIN_BYTES", "write a size, such as 0, 64K or 16MiB", size)?,
            rules: match rank {
                0 if switch("OUTBOARD_MPI_OFF")? => "never".into(),
                0 => rules()?,
                _ => String::new(),
            },
            profile: if rank == 0 { profile()? } else { None },
            require: switch("OUTBOARD_MPI_REQUIRE")?,
            report: switch("OUTBOARD_MPI_REPORT")?,
            heap: switch(crate::heap::VARIABLE)?,
            spin: duration("OUTBOARD_SPIN")?.unwrap_or(DEFAULT_SPIN_TIME),
            timeout: duration("OUTBOARD_TIMEOUT")?,
        })
    }
}
