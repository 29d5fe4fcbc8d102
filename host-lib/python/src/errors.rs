//! Turns the library's errors into the exceptions of `outboard._errors`.

use outboard::{Error, Fault};
use pyo3::prelude::*;

/// The ranks that a fault names.
fn culprits(fault: &Fault) -> Vec<u32> {
    match fault {
        Fault::Mismatch { ranks, .. } => ranks.to_vec(),
        Fault::Misuse { rank, .. }
        | Fault::RankDied { rank }
        | Fault::RankLeft { rank, .. }
        | Fault::Aborted { rank }
        | Fault::Memory { rank } => vec![*rank],
        Fault::AgentDied { ranks, .. }
        | Fault::AgentUnreachable { ranks, .. }
        | Fault::Timeout { late: ranks, .. }
        | Fault::QuiesceTimeout { late: ranks, .. } => ranks.lowest().to_vec(),
        _ => Vec::new(),
    }
}

/// The exception for `error`.
pub fn raise(error: Error) -> PyErr {
    let (cause, ranks) = match &error {
        Error::Fault(fault) => (fault.into(), culprits(fault)),
        Error::Misuse(_) | Error::NotHostMemory { .. } | Error::Running => ("argument", Vec::new()),
        Error::Setting { .. } => ("setting", Vec::new()),
        Error::NoAgent { .. } => ("no_agent", Vec::new()),
        Error::Refused { .. } => ("refused", Vec::new()),
        Error::AgentLost { .. } => ("agent_lost", Vec::new()),
        Error::Formation(_) => ("formation", Vec::new()),
        Error::TooManyRequests { .. } => ("too_many_requests", Vec::new()),
        Error::Forked => ("forked", Vec::new()),
        _ => ("system", Vec::new()),
    };
    exception(cause, error.to_string(), ranks)
}

/// The exception for a call that was refused before anything was posted.
pub fn argument(message: impl Into<String>) -> PyErr {
    exception("argument", message.into(), Vec::new())
}

fn exception(cause: &str, message: String, ranks: Vec<u32>) -> PyErr {
    Python::attach(|py| {
        let made = py
            .import("outboard._errors")
            .and_then(|errors| errors.call_method1("make", (cause, message, ranks)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}
