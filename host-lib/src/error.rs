//! The library's errors.

use outboard_proto::{Fault, Misuse};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a request failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// The call was refused before anything was posted, so the team is unharmed.
    #[error(transparent)]
    Misuse(#[from] Misuse),
    /// The team has failed, on every rank.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// An environment variable or an option has a value that cannot be used.
    #[error("{name} is {value:?}; {remedy}")]
    Setting { name: &'static str, value: String, remedy: String },
    /// No agent answered.
    #[error(
        "cannot reach an agent at {address}: {cause}; start outboard-agent and name it in OUTBOARD_AGENT, \
         or run the program under `outboard run`"
    )]
    NoAgent { address: String, cause: String },
    /// The agent answered, but refused the request.
    #[error("agent {agent} refused: {reason}")]
    Refused { agent: String, reason: String },
    /// This rank's own agent has died, has disconnected the rank, or has stopped answering.
    #[error("lost agent {agent}: {cause}")]
    AgentLost { agent: String, cause: String },
    /// The team could not form. Every rank gets this, unless the bootstrap itself failed.
    #[error("the team cannot form: {0}")]
    Formation(String),
    /// The context has too many requests in flight. Nothing was posted.
    #[error("this context has {limit} requests in flight already; wait for one first")]
    TooManyRequests { limit: usize },
    /// A persistent request was started, or its buffers were asked for, while it was running.
    #[error("the request is still running; wait for it first")]
    Running,
    /// The context, team or request was made by the parent of this forked process.
    #[error("this handle belongs to the parent process; make a new context after a fork")]
    Forked,
    /// The memory is a GPU's, or is not mapped. Nothing was posted.
    #[error(
        "the {bytes} bytes at {address:#x} are GPU memory, or are not mapped; outboard works only on host memory, \
         so copy the data there first"
    )]
    NotHostMemory { address: usize, bytes: usize },
    /// The system refused a resource.
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: String },
}

impl Error {
    /// Returns a function for `map_err` that reports the failure of `action`.
    pub(crate) fn system<E: ToString>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action, cause: cause.to_string() }
    }
}
