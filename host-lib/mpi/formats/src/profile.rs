//! The profile of a job, which is one JSON object. Users keep these files, so within a version a field is only ever
//! added, and with a default.

use outboard_proto::Collective;
use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::Form;

/// What a job's collectives cost. Every count and time is a sum over all ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The version of the format, which also marks the file as a profile.
    pub outboard_profile: u32,
    /// Rank 0's program and its arguments.
    pub command: Vec<String>,
    /// The MPI library's name and release.
    pub library: String,
    /// When `MPI_Init` returned, in RFC 3339.
    pub started: String,
    /// The size of `MPI_COMM_WORLD`.
    pub ranks: u32,
    /// The number of machines.
    pub hosts: u32,
    /// The time from the end of `MPI_Init` to the start of `MPI_Finalize`.
    pub seconds: f64,
    /// The calls, in groups.
    pub rows: Vec<ProfileRow>,
}

/// What the layer did with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Route {
    /// An agent ran it.
    Offloaded,
    /// MPI ran it, but with agents and other rules it could be offloaded.
    Passed,
    /// MPI ran it, and the layer cannot offload such a call.
    Unsupported,
}

/// The calls of one collective, form, communicator size and size class that took the same route for the same reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProfileRow {
    /// The collective.
    pub collective: Collective,
    /// How it was called.
    pub form: Form,
    /// The size of the communicator.
    pub comm_size: u32,
    /// The size class: 0, or a power of two. Each call has at least this size, and less than twice as much.
    pub size_class: u64,
    /// Whether the calls have datatypes with gaps, which the layer must pack in order to offload them.
    #[serde(default)]
    pub packed: bool,
    /// What the layer did.
    pub route: Route,
    /// Why the calls were passed to MPI.
    pub reason: Option<String>,
    /// The number of calls. A persistent collective counts each time that it is started.
    pub calls: u64,
    /// The sum of the calls' sizes.
    pub bytes: u64,
    /// The time inside the calls, and inside the Wait and Test calls for their requests.
    pub seconds: f64,
    /// An estimate of the part of `seconds` in which a rank waited for others to arrive.
    pub late_seconds: f64,
    /// The time between post and completion that was spent outside those Wait and Test calls.
    pub between_seconds: f64,
    /// The places in the program that account for the most time, the greatest first.
    pub sites: Vec<CallSite>,
}

/// A place in the program that calls a collective.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallSite {
    /// The program or library file.
    pub file: String,
    /// The address of the call in that file, as `addr2line` takes it.
    pub address: u64,
    /// The function, if the file exports it.
    pub function: Option<String>,
    /// Its part of the row's time, from 0 to 1, as estimated from samples.
    pub share: f64,
}

/// Why a file is not a usable profile.
#[derive(Debug, Error)]
pub enum ProfileError {
    /// It is some other file, or a damaged one.
    #[error("it is not a profile ({0}); make one with `outboard exec --profile FILE -- PROGRAM`")]
    Malformed(String),
    /// A later release wrote it.
    #[error("it has version {0} of the profile format, and this release reads version {v}; upgrade outboard", v = Profile::VERSION)]
    Version(u32),
}

impl Profile {
    /// The version of the format that this release writes.
    pub const VERSION: u32 = 1;

    /// Reads and checks a profile.
    pub fn parse(text: &str) -> Result<Self, ProfileError> {
        #[derive(Deserialize)]
        struct Head {
            outboard_profile: u32,
        }
        let text = text.trim_start_matches('\u{feff}');
        let malformed = |error: serde_json::Error| ProfileError::Malformed(error.to_string());
        match serde_json::from_str::<Head>(text).map_err(malformed)?.outboard_profile {
            Self::VERSION => {}
            other => return Err(ProfileError::Version(other)),
        }
        let profile: Self = serde_json::from_str(text).map_err(malformed)?;
        let is_sound = |row: &ProfileRow| {
            row.calls > 0 && row.between_seconds >= 0.0 && (0.0..=row.seconds).contains(&row.late_seconds)
        };
        if (1..=profile.ranks).contains(&profile.hosts)
            && profile.seconds > 0.0
            && profile.rows.iter().all(is_sound)
        {
            Ok(profile)
        } else {
            Err(ProfileError::Malformed("a count or a time in it is impossible".into()))
        }
    }
}
