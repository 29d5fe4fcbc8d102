//! What the MPI layer and the `outboard` command exchange: the [rules](Rules) that say which calls to offload, and the
//! [profile](Profile) of a job.

mod profile;
mod rules;

use outboard_proto::Collective;
pub use profile::{CallSite, Profile, ProfileError, ProfileRow, Route};
pub use rules::{Placement, RuleError, Rules, Threshold};
use serde::{Deserialize, Serialize};

/// How a collective is called.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Form {
    /// Such as `MPI_Allreduce`.
    Blocking,
    /// Such as `MPI_Iallreduce`.
    #[strum(to_string = "nonblocking", serialize = "non-blocking")]
    Nonblocking,
    /// Such as `MPI_Allreduce_init`.
    Persistent,
}

impl Form {
    /// Every form.
    pub const ALL: [Self; 3] = [Self::Blocking, Self::Nonblocking, Self::Persistent];

    /// The name of the MPI call for a collective in this form.
    pub fn call_name(self, collective: Collective) -> String {
        let name = match collective {
            Collective::ReduceScatter => "reduce_scatter_block".into(),
            Collective::ReduceScatterv => "reduce_scatter".into(),
            other => other.to_string(),
        };
        let capitalised = name[..1].to_uppercase() + &name[1..];
        match self {
            Self::Blocking => format!("MPI_{capitalised}"),
            Self::Nonblocking => format!("MPI_I{name}"),
            Self::Persistent => format!("MPI_{capitalised}_init"),
        }
    }
}

/// Whether every rank knows the size of the whole call. Where they do not, a threshold can apply only to a size that
/// the ranks have agreed on beforehand.
#[inline]
pub fn has_agreed_size(collective: Collective) -> bool {
    !matches!(collective, Collective::Gatherv | Collective::Scatterv | Collective::Alltoallv)
}
