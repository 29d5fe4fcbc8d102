//! Turns errors and panics into a code and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};

use outboard::{Error, Fault};

/// OUTBOARD_OK, or an OUTBOARD_ERROR_ code. Later releases may add codes.
pub type outboard_status = i32;

/// Success.
pub const OUTBOARD_OK: outboard_status = 0;
/// An argument is wrong. Nothing was posted, and the team is unharmed.
pub const OUTBOARD_ERROR_ARGUMENT: outboard_status = 1;
/// An environment variable or a parameter has a value that cannot be used.
pub const OUTBOARD_ERROR_SETTING: outboard_status = 2;
/// The memory is a GPU's, or is not mapped. Nothing was posted.
pub const OUTBOARD_ERROR_NOT_HOST_MEMORY: outboard_status = 3;
/// The request is still running, or another thread is using it, or too many are in flight. Try again later.
pub const OUTBOARD_ERROR_BUSY: outboard_status = 4;
/// The handle belongs to the parent process.
pub const OUTBOARD_ERROR_FORKED: outboard_status = 5;
/// The system or a quota refused a resource.
pub const OUTBOARD_ERROR_SYSTEM: outboard_status = 6;
/// No agent answered.
pub const OUTBOARD_ERROR_NO_AGENT: outboard_status = 7;
/// The agent answered, but refused the request.
pub const OUTBOARD_ERROR_REFUSED: outboard_status = 8;
/// This rank's own agent has died, has disconnected the rank, or has stopped answering. Make a new context.
pub const OUTBOARD_ERROR_AGENT_LOST: outboard_status = 9;
/// The team could not form.
pub const OUTBOARD_ERROR_FORMATION: outboard_status = 10;
/// The team has failed: the ranks' calls do not match.
pub const OUTBOARD_ERROR_MISMATCH: outboard_status = 11;
/// The team has failed: a rank or its agent has died, left or become unreachable.
pub const OUTBOARD_ERROR_PEER_LOST: outboard_status = 12;
/// The team has failed: a rank is late.
pub const OUTBOARD_ERROR_TIMEOUT: outboard_status = 13;
/// The team has failed: a rank aborted it.
pub const OUTBOARD_ERROR_ABORTED: outboard_status = 14;
/// The team has failed for another reason.
pub const OUTBOARD_ERROR_TEAM_FAILED: outboard_status = 15;
/// A shrink has left this rank out, or may have done so: the rank called too late, or its agent cannot reach a
/// majority of the agents.
pub const OUTBOARD_ERROR_EXCLUDED: outboard_status = 16;
/// A fault in the library itself. Do not use the call's handles again, and please report the message.
pub const OUTBOARD_ERROR_INTERNAL: outboard_status = 17;

pub(crate) struct CallError {
    status: outboard_status,
    message: String,
}

pub(crate) type Result<T = ()> = std::result::Result<T, CallError>;

impl CallError {
    #[cold]
    pub(crate) fn new(status: outboard_status, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    #[cold]
    pub(crate) fn argument(message: impl ToString) -> Self {
        Self::new(OUTBOARD_ERROR_ARGUMENT, message)
    }
}

impl From<Error> for CallError {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Misuse(_) => OUTBOARD_ERROR_ARGUMENT,
            Error::Setting { .. } => OUTBOARD_ERROR_SETTING,
            Error::NotHostMemory { .. } => OUTBOARD_ERROR_NOT_HOST_MEMORY,
            Error::Running | Error::TooManyRequests { .. } => OUTBOARD_ERROR_BUSY,
            Error::Forked => OUTBOARD_ERROR_FORKED,
            Error::NoAgent { .. } => OUTBOARD_ERROR_NO_AGENT,
            Error::Refused { .. } => OUTBOARD_ERROR_REFUSED,
            Error::AgentLost { .. } => OUTBOARD_ERROR_AGENT_LOST,
            Error::Formation(_) => OUTBOARD_ERROR_FORMATION,
            Error::Fault(Fault::Mismatch { .. }) => OUTBOARD_ERROR_MISMATCH,
            Error::Fault(
                Fault::RankDied { .. }
                | Fault::RankLeft { .. }
                | Fault::AgentDied { .. }
                | Fault::AgentUnreachable { .. }
                | Fault::HandoverFailed { .. },
            ) => OUTBOARD_ERROR_PEER_LOST,
            Error::Fault(Fault::Timeout { .. } | Fault::QuiesceTimeout { .. }) => OUTBOARD_ERROR_TIMEOUT,
            Error::Fault(Fault::Aborted { .. }) => OUTBOARD_ERROR_ABORTED,
            Error::Fault(Fault::NoQuorum { .. } | Fault::Excluded) => OUTBOARD_ERROR_EXCLUDED,
            Error::Fault(_) => OUTBOARD_ERROR_TEAM_FAILED,
            _ => OUTBOARD_ERROR_SYSTEM,
        };
        Self::new(status, error)
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function, and turns its error or panic into a status and a message.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result) -> outboard_status {
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => OUTBOARD_OK,
        Ok(Err(failure)) => report(failure),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            report(CallError::new(OUTBOARD_ERROR_INTERNAL, format!("a fault in outboard itself: {text}")))
        }
    }
}

#[cold]
fn report(failure: CallError) -> outboard_status {
    let message = CString::new(failure.message.replace('\0', " ")).unwrap_or_default();
    // This fails only in a thread that is exiting, whose thread-local storage is gone.
    MESSAGE.try_with(|kept| kept.replace(message)).ok();
    failure.status
}

/// Returns a message that says what went wrong in this thread's last failed call, and what to do about it. The
/// pointer is never NULL, and is valid until the thread's next failed call or until the thread exits.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_error_message() -> *const c_char {
    MESSAGE.try_with(|kept| kept.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The name of a code, such as "OUTBOARD_ERROR_TIMEOUT". It is never NULL, and is always valid.
#[unsafe(no_mangle)]
pub extern "C" fn outboard_status_name(status: outboard_status) -> *const c_char {
    macro_rules! name_of {
        ($($code:ident)*) => {
            match status {
                $($code => concat!(stringify!($code), "\0"),)*
                _ => "unknown\0",
            }
        };
    }
    let name = name_of! {
        OUTBOARD_OK OUTBOARD_ERROR_ARGUMENT OUTBOARD_ERROR_SETTING OUTBOARD_ERROR_NOT_HOST_MEMORY
        OUTBOARD_ERROR_BUSY OUTBOARD_ERROR_FORKED OUTBOARD_ERROR_SYSTEM OUTBOARD_ERROR_NO_AGENT
        OUTBOARD_ERROR_REFUSED OUTBOARD_ERROR_AGENT_LOST OUTBOARD_ERROR_FORMATION OUTBOARD_ERROR_MISMATCH
        OUTBOARD_ERROR_PEER_LOST OUTBOARD_ERROR_TIMEOUT OUTBOARD_ERROR_ABORTED OUTBOARD_ERROR_TEAM_FAILED
        OUTBOARD_ERROR_EXCLUDED OUTBOARD_ERROR_INTERNAL
    };
    name.as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code_and_a_message() {
        assert_eq!(
            guard(|| panic!("index {} is\0past the end", std::hint::black_box(7))),
            OUTBOARD_ERROR_INTERNAL
        );
        let message = MESSAGE.with_borrow(|message| message.to_str().unwrap().to_owned());
        assert_eq!(message, "a fault in outboard itself: index 7 is past the end");
    }
}
